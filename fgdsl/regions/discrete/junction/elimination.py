"""Greedy elimination orders. Each step removes a node and joins its neighbours, which are its separator."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, Integers, Mask
from fgdsl.kernels import borrowing, nested, short_loops

# Which node goes next: the smallest separator; the same among the nodes next to those gone; the fewest new edges.
SMALLEST, SWEEP, FEWEST = 0, 1, 2
DONE, TOO_COSTLY, FULL = 0, 1, 2

# What is kept for each node. A weight is a log of a number of states, in eighths of a bit.
ARC, DEGREE, WEIGHT, AROUND, TOUCHED, GONE, SCORE, BEFORE, AFTER = range(9)
HEAVY = 8 * 32  # no separator can weigh this much
LAST = 2 * HEAVY  # the score of a node that cannot go yet
SAMPLED = 16_000  # with more nodes, a part is tried first: it is quick, and no part is harder than the whole
OVERHEAD = 16  # of a clique, in table entries


class Order(NamedTuple):
    """Clique c is `members[starts[c]:starts[c + 1]]`: the node that goes at step c, then its separator."""

    starts: Integers
    members: Integers
    work: float  # entries in all cliques


class Graph(NamedTuple):
    nodes: Array  # (nodes, fields)
    arcs: Array  # (2 · capacity + 1, 2): a neighbour, and the node's next arc; row 0 counts those in use
    edges: Integers  # an open hash table
    queue: Array  # the first node of each score; the last entry is a lower bound on the scores


def best_order(
    starts: Integers, nodes: Integers, sizes: Integers, along: Floats, budget: float, repeats: int
) -> Order | None:
    """The cheapest order found within `budget`, searching harder when the answer will be used for more work.

    `along` is each node's place in its variable, from 0 to 1. The part that is tried first holds the start of each.
    """
    best, count = None, len(sizes)
    if count > SAMPLED and len(nodes):
        part = along <= 1 / 8
        if best_order(*_restricted(starts, nodes, part), sizes[part], 8 * along[part], budget, 0) is None:
            return None
    for rule, effort in ((SMALLEST, 0), (SWEEP, 100), (FEWEST, 2000)):
        if best is not None and best.work * repeats < effort * count:
            break
        if best is None and rule == FEWEST and count > 2000:  # it costs much, and would not make up the distance
            break
        best = _order(starts, nodes, sizes, rule, budget if best is None else best.work - 1) or best
    return best


def _restricted(starts: Integers, nodes: Integers, part: Mask) -> tuple[Integers, Integers]:
    """The same factors on a part of the nodes, which are numbered afresh."""
    kept = np.flatnonzero(part[nodes])
    factor = np.searchsorted(starts, kept, side="right")
    return np.flatnonzero(np.diff(factor, prepend=-1, append=-1)), (np.cumsum(part) - 1)[nodes[kept]]


def _order(starts: Integers, nodes: Integers, sizes: Integers, rule: int, budget: float) -> Order | None:
    count, capacity = len(sizes), 4 * max(0, len(nodes) - len(starts)) + 1024
    while True:
        fields = np.zeros((count, 9), np.int32)
        fields[:, WEIGHT] = np.ceil(8 * np.log2(sizes))
        edges = np.zeros(1 << (3 * capacity // 2).bit_length(), np.intp)
        graph = Graph(fields, np.zeros((2 * capacity + 1, 2), np.int32), edges, np.full(LAST + 2, -1, np.int32))
        bounds, members = np.zeros(count + 1, np.intp), np.empty(count + capacity, np.intp)
        status, work = _eliminate(graph, starts, nodes, sizes, rule, float(budget), bounds, members)
        if status != FULL:
            return Order(bounds, members[: bounds[-1]], work) if status == DONE else None
        capacity *= 4


@nested
def _slot(edges: Integers, a: int, b: int) -> tuple[int, int]:
    """Where the edge is or would be in the hash table, and its key."""
    key = (max(a, b) << 32) | min(a, b)
    slot = ((key * 0x2545F4914F6CDD1D) >> 32) & (len(edges) - 1)
    while edges[slot] != 0 and edges[slot] != key:
        slot = (slot + 1) & (len(edges) - 1)
    return slot, key


@nested
def _join(nodes: Array, arcs: Array, edges: Integers, group: Integers) -> bool:
    """Join every two nodes of `group`, but for those with one state. False if the graph is full."""
    short_loops()
    for i in range(len(group)):
        for j in range(i):
            a, b = group[i], group[j]
            slot, key = _slot(edges, a, b)
            if edges[slot] == key or nodes[a, WEIGHT] == 0 or nodes[b, WEIGHT] == 0:
                continue
            if arcs[0, 0] + 2 >= len(arcs):
                return False
            edges[slot] = key
            for node, other in ((a, b), (b, a)):
                arcs[0, 0] = arc = arcs[0, 0] + 1
                arcs[arc, 0], arcs[arc, 1], nodes[node, ARC] = other, nodes[node, ARC], arc
                nodes[node, DEGREE] += 1
                nodes[node, AROUND] = min(nodes[node, AROUND] + nodes[other, WEIGHT], 1 << 30)
    return True


@nested
def _missing_edges(nodes: Array, arcs: Array, edges: Integers, node: int) -> int:
    missing, arc = 0, nodes[node, ARC]
    while arc:
        later = 0 if nodes[arcs[arc, 0], GONE] else arcs[arc, 1]
        while later:
            if nodes[arcs[later, 0], GONE] == 0:
                missing += edges[_slot(edges, np.intp(arcs[arc, 0]), np.intp(arcs[later, 0]))[0]] == 0
            later = arcs[later, 1]
        arc = arcs[arc, 1]
        while arc and nodes[arcs[arc, 0], GONE]:
            arc = arcs[arc, 1]
    return missing


@nested
def _enqueue(nodes: Array, arcs: Array, edges: Integers, queue: Array, rule: int, node: int) -> None:
    short_loops()
    score = nodes[node, AROUND]
    if score >= HEAVY:
        score = LAST
    elif rule == FEWEST:
        score = min(4 * _missing_edges(nodes, arcs, edges, node) + score // 32, LAST - 1)
    elif rule == SWEEP and nodes[node, DEGREE] > 1 and not nodes[node, TOUCHED]:
        score += HEAVY
    elif rule == SWEEP and nodes[node, DEGREE] <= 1:
        score = 0
    nodes[node, SCORE], nodes[node, BEFORE], nodes[node, AFTER] = score, -1, queue[score]
    if queue[score] >= 0:
        nodes[queue[score], BEFORE] = node
    queue[score], queue[-1] = node, max(0, min(queue[-1], score))


@nested
def _dequeue(nodes: Array, queue: Array, node: int) -> None:
    before, after = nodes[node, BEFORE], nodes[node, AFTER]
    if before >= 0:
        nodes[before, AFTER] = after
    else:
        queue[nodes[node, SCORE]] = after
    if after >= 0:
        nodes[after, BEFORE] = before


@borrowing
def _eliminate(
    graph: Graph,
    starts: Integers,
    scopes: Integers,
    sizes: Integers,
    rule: int,
    budget: float,
    bounds: Integers,
    members: Integers,
) -> tuple[int, float]:
    short_loops()
    nodes, arcs, edges, queue = graph
    for factor in range(len(starts) - 1):
        if not _join(nodes, arcs, edges, scopes[starts[factor] : starts[factor + 1]]):
            return FULL, 0.0
    for first in range(len(nodes) - 1, -1, -1):
        _enqueue(nodes, arcs, edges, queue, rule, first)
    work = 0.0
    for step in range(len(nodes)):
        while queue[queue[-1]] < 0:
            queue[-1] += 1
        node = np.intp(queue[queue[-1]])
        _dequeue(nodes, queue, node)
        nodes[node, GONE], members[bounds[step]] = 1, node
        end, entries, arc = bounds[step] + 1, float(sizes[node]), nodes[node, ARC]
        while arc:
            other, arc = arcs[arc, 0], arcs[arc, 1]
            if not nodes[other, GONE]:
                members[end] = other
                end += 1
                entries *= sizes[other]
        work += entries + OVERHEAD
        if work > budget:
            return TOO_COSTLY, work
        bounds[step + 1] = end
        separator = members[bounds[step] + 1 : end]
        if not _join(nodes, arcs, edges, separator):
            return FULL, work
        for i in range(len(separator)):
            other = separator[i]
            nodes[other, DEGREE] -= 1
            nodes[other, AROUND] -= nodes[node, WEIGHT]
            nodes[other, TOUCHED] |= len(separator) > 1 or nodes[node, TOUCHED]
            _dequeue(nodes, queue, other)
            _enqueue(nodes, arcs, edges, queue, rule, other)
    return DONE, work
