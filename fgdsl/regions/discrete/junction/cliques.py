"""Junction trees: which cliques there are, and what each takes in. No weight is read here."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, Integers, Mask
from fgdsl.kernels import borrowing, nested, short_loops
from fgdsl.regions.discrete.form import NEVER, Form, Scope, Unsuitable, flattened, starts_of
from fgdsl.regions.discrete.junction.elimination import OVERHEAD, best_order


class Factors(NamedTuple):
    """Every row of the tables, then of the queries, then of the sites. Row f meets `nodes[starts[f]:starts[f + 1]]`."""

    starts: Integers
    nodes: Integers
    block: Integers
    first_query: int
    first_site: int


class Tree(NamedTuple):
    """Children come before their parents. Clique c is `members[starts[c]:starts[c + 1]]`."""

    starts: Integers
    members: Integers
    own: Integers  # how many of the first members are summed out here; the rest are the separator
    first_input: Integers
    inputs: Integers  # for each clique its factors in order, then its children, numbered after the factors
    slots: Integers  # where each clique's message lies
    alone: Mask  # it hears nothing from its parent
    home: Integers  # the clique that gives each node's marginal


class Cliques(NamedTuple):
    factors: Factors
    tree: Tree
    work: float  # entries in all cliques
    largest: int  # entries in one clique
    scratch: int  # entries that the busiest clique needs at once


def by_elimination(form: Form, sizes: Integers, budget: float, repeats: int) -> Cliques:
    """One clique for each node. Nodes whose size is given as 1 are left out of the others' cliques."""
    factors = _factors(form)
    along = np.concatenate([np.arange(1, run.length + 1) / run.length for run in form.runs])
    order = best_order(factors.starts, factors.nodes, sizes, along, budget, repeats)
    if order is None:
        raise Unsuitable
    count = len(sizes)
    step = np.empty(count, np.intp)
    step[order.members[order.starts[:-1]]] = np.arange(count)
    taker = np.empty(len(factors.block) + count, np.intp)
    _assign(factors.starts, factors.nodes, order.starts, order.members, step, sizes, taker)
    alone = taker[len(factors.block) :] < 0
    return _cliques(factors, order.starts, order.members, np.ones(count, np.intp), taker, alone, step, sizes)


def by_time(form: Form, budget: float) -> Cliques:
    """A path of cliques that takes in one factor at a time, in which nothing is heard from a later time.

    Each clique holds the nodes that have been met and will be met again. Asking for a marginal counts as a meeting.
    """
    assert form.times is not None
    factors, times, sizes = _factors(form), form.times, form.sizes
    own = np.where(times.nodes == NEVER, -1, times.nodes)
    asked = [np.max([own[port] for port in scope], axis=0) for scope in form.queries]
    time = np.concatenate([*times.tables, *asked, *times.sites, own])
    nodes = np.concatenate([factors.nodes, np.arange(len(sizes))])
    starts = np.concatenate([factors.starts, factors.starts[-1] + 1 + np.arange(len(sizes))])
    step, alone = _schedule(starts, nodes, time, len(sizes))

    first, last, met = np.full(len(sizes), len(step)), np.zeros_like(sizes), np.repeat(step, np.diff(starts))
    np.minimum.at(first, nodes, met)
    np.maximum.at(last, nodes, met)

    def present(weights: Array | None) -> Array:
        return np.cumsum(np.bincount(first, weights, len(step) + 1) - np.bincount(last + 1, weights))[:-1]

    if np.exp(np.minimum(present(np.log(sizes)), 100)).sum() > budget:
        raise Unsuitable
    bounds = starts_of(present(None))
    members = np.empty(bounds[-1], np.intp)
    _fill(first, last, np.argsort(last, kind="stable"), bounds[:-1].copy(), members)
    taker = np.concatenate([step[: len(factors.block)], np.arange(1, len(step)), [-1]])
    leaving = np.bincount(last, minlength=len(step))
    return _cliques(factors, bounds, members, leaving, taker, alone, step[len(factors.block) :], sizes)


def _schedule(starts: Integers, nodes: Integers, time: Integers, count: int) -> tuple[Integers, Mask]:
    """Each meeting's step, and the steps that end a time. Connected parts take turns.

    Within a time, the meetings of a node that is then finished with stay together, so that it leaves early.
    """
    part = np.arange(count)
    _label_parts(starts, nodes, part)
    part, when = part[nodes[starts[:-1]]], np.repeat(time, np.diff(starts))
    finished = np.full(count, -1)
    np.maximum.at(finished, nodes, when)
    rank = np.bincount(nodes) * count + np.arange(count)
    leaver = np.minimum.reduceat(np.where(finished[nodes] == when, rank[nodes], NEVER), starts[:-1])
    order = np.lexsort((leaver, time, part))
    step = np.empty_like(order)
    step[order] = np.arange(len(order))
    return step, np.append((np.diff(time[order]) != 0) | (np.diff(part[order]) != 0), True)


def _factors(form: Form) -> Factors:
    scopes: list[Scope] = [*(block.nodes for block in form.tables), *form.queries, *form.sites]
    rows = [len(scope[0]) for scope in scopes]
    (starts, nodes), block = flattened(scopes), np.repeat(np.arange(len(scopes)), np.array(rows, np.intp))
    first_query = sum(rows[: len(form.tables)])
    return Factors(starts, nodes, block, first_query, first_query + sum(len(scope[0]) for scope in form.queries))


def _cliques(
    factors: Factors,
    starts: Integers,
    members: Integers,
    own: Integers,
    taker: Integers,
    alone: Mask,
    home: Integers,
    sizes: Integers,
) -> Cliques:
    """`taker` is the clique that takes in each factor and each clique's message, or -1."""
    count = len(own)
    first_input = np.cumsum(np.bincount(taker + 1, minlength=count + 1))
    inputs, entries, messages = np.empty_like(taker), np.empty(count), np.zeros(count + 1, np.intp)
    _group(taker, np.concatenate([[0], first_input]), inputs)
    _measure(starts, members, own, sizes, entries, messages[1:])
    levels = np.ceil(np.log2(np.maximum(np.diff(first_input), 1))) + 1
    tree = Tree(starts, members, own, first_input, inputs, np.cumsum(messages), alone, home)
    return Cliques(factors, tree, entries.sum() + OVERHEAD * count, int(entries.max()), int((levels * entries).max()))


@borrowing
def _assign(
    starts: Integers,
    nodes: Integers,
    bounds: Integers,
    members: Integers,
    step: Integers,
    sizes: Integers,
    taker: Integers,
) -> None:
    """Give each factor and message to the first of its nodes to go, and put each separator in that order."""
    short_loops()
    for factor in range(len(starts) - 1):
        earliest = len(step)
        for node in nodes[starts[factor] : starts[factor + 1]]:
            earliest = min(earliest, step[node]) if sizes[node] > 1 else earliest
        taker[factor] = earliest if earliest < len(step) else step[nodes[starts[factor]]]
    for clique in range(len(step)):
        separator = members[bounds[clique] + 1 : bounds[clique + 1]]
        for i in range(1, len(separator)):
            while i and step[separator[i - 1]] > step[separator[i]]:
                separator[i - 1], separator[i] = separator[i], separator[i - 1]
                i -= 1
        taker[len(starts) - 1 + clique] = step[separator[0]] if len(separator) else -1


@borrowing
def _group(taker: Integers, free: Integers, inputs: Integers) -> None:
    for item in range(len(taker)):
        inputs[free[taker[item] + 1]] = item
        free[taker[item] + 1] += 1


@borrowing
def _measure(
    starts: Integers, members: Integers, own: Integers, sizes: Integers, entries: Floats, messages: Integers
) -> None:
    short_loops()
    for clique in range(len(own)):
        entries[clique] = messages[clique] = 1
        for i in range(starts[clique], starts[clique + 1]):
            entries[clique] *= sizes[members[i]]
            messages[clique] *= sizes[members[i]] if i >= starts[clique] + own[clique] else 1


@borrowing
def _fill(first: Integers, last: Integers, nodes: Integers, free: Integers, members: Integers) -> None:
    for node in nodes:
        for clique in range(first[node], last[node] + 1):
            members[free[clique]] = node
            free[clique] += 1


@nested
def _root(part: Integers, node: int) -> int:
    while part[node] != node:
        part[node] = part[part[node]]
        node = part[node]
    return node


@borrowing
def _label_parts(starts: Integers, nodes: Integers, part: Integers) -> None:
    for factor in range(len(starts) - 1):
        for i in range(starts[factor] + 1, starts[factor + 1]):
            a, b = _root(part, nodes[i - 1]), _root(part, nodes[i])
            part[max(a, b)] = min(a, b)
    for node in range(len(part)):
        part[node] = _root(part, node)
