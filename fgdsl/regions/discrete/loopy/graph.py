"""The flat factor graph that belief propagation runs on, and the order of its updates. No weight is read here.

Tables that share two nodes would form the shortest and most harmful kind of cycle, as a trellis's transition and
output do. So each row of a table, site or query is a *member* of a factor that spans it, and such rows share one.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgdsl.arrays import MEMORY_LIMIT, Integers, Mask
from fgdsl.caching import cached_property
from fgdsl.kernels import borrowing, short_loops
from fgdsl.regions.discrete.form import Checks, Counts, Form, flattened, starts_of

EXTRA_NODES = 2  # that a factor may gain by merging
GROWTH = 4  # of its table, at most
CANDIDATES = 32  # of a node's latest factors are considered for merging
CODE_CYCLES = 32  # a parity graph with fewer independent cycles is no code


class Wiring(NamedTuple):
    """Factor f has the edges `starts[f]:starts[f + 1]`. Tables come first, then parity checks, then counts."""

    starts: Integers
    nodes: Integers  # of each edge
    slots: Integers  # edge e's message is `slots[e]:slots[e + 1]` of an array over all messages
    offsets: Integers  # node n's states are `offsets[n]:offsets[n + 1]`
    entries: Integers  # of each table


class Members(NamedTuple):
    """Member m has the nodes `nodes[starts[m]:starts[m + 1]]` and lies in the factor `hosts[m]`."""

    starts: Integers
    nodes: Integers
    hosts: Integers
    host_starts: Integers  # factor f's members are `by_host[host_starts[f]:host_starts[f + 1]]`
    by_host: Integers


class Graph:
    def __init__(self, form: Form) -> None:
        self.sizes, self.node_count = form.sizes, form.node_count
        self.scopes = [*(block.nodes for block in form.tables), *form.sites, *form.queries]
        joint = sorted((s for s, scope in enumerate(self.scopes) if len(scope) > 1), key=lambda s: -len(self.scopes[s]))
        bounds = starts_of([len(self.scopes[s][0]) for s in joint])
        self.rows = {s: slice(int(bounds[k]), int(bounds[k + 1])) for k, s in enumerate(joint)}  # a scope's members
        member_starts, member_nodes = flattened([self.scopes[s] for s in joint])
        hosts, self.founders, starts, nodes, entries = _merge(member_starts, member_nodes, form.sizes)
        counts = np.bincount(hosts, minlength=len(entries))
        self.members = Members(member_starts, member_nodes, hosts, starts_of(counts), np.argsort(hosts, kind="stable"))
        self.merged = np.flatnonzero(counts > 1)
        self.table_count, self.check_count = len(entries), len(form.checks.starts) - 1
        self.count_count = sum(len(counts.starts) - 1 for counts in form.counts)
        wides: list[Checks | Counts] = [form.checks, *form.counts]
        for wide in wides:
            starts, nodes = np.concatenate([starts, starts[-1] + wide.starts[1:]]), np.concatenate([nodes, wide.nodes])
        self.wiring = Wiring(starts, nodes, starts_of(form.sizes[nodes]), form.offsets, entries)
        self._group_bounds = np.searchsorted(self.founders, bounds)
        self._least_cycles = len(nodes) - form.node_count - (len(starts) - 1)

    @cached_property
    def neighbours(self) -> tuple[Integers, Integers]:
        """Node n's factors are `factors[starts[n]:starts[n + 1]]`."""
        starts, nodes = self.wiring.starts, self.wiring.nodes
        factors = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        return starts_of(self.degrees), factors[np.argsort(nodes, kind="stable")]

    @cached_property
    def degrees(self) -> Integers:
        return np.bincount(self.wiring.nodes, minlength=self.node_count)

    @cached_property
    def message_states(self) -> Integers:
        """The state that each entry of the messages is about."""
        _, nodes, slots, offsets, _ = self.wiring
        return np.arange(slots[-1]) + np.repeat(offsets[nodes] - slots[:-1], np.diff(slots))

    @cached_property
    def _traversal(self) -> tuple[Integers, int]:
        return _breadth_first(self.wiring.starts, self.wiring.nodes, *self.neighbours)

    def _has_cycles(self, count: int) -> bool:
        return self._least_cycles >= count or self._least_cycles + self._traversal[1] >= count

    @property
    def is_forest(self) -> bool:
        return not self._has_cycles(1)

    @property
    def is_code(self) -> bool:
        """Only parity checks, with so many cycles that beliefs which satisfy them go on to certainty."""
        return not self.table_count + self.count_count and self._has_cycles(max(CODE_CYCLES, self.node_count // 4))

    @cached_property
    def schedule(self) -> Integers:
        """One iteration. In a forest: from the leaves and back. Otherwise: forward and back along each plate."""
        if self.is_forest:
            outward = self._traversal[0]
            return np.concatenate([outward[:0:-1], outward])
        groups = map(np.arange, self._group_bounds[:-1], self._group_bounds[1:])
        sweeps = [part for group in groups for part in (group, group[-2::-1])]
        return np.concatenate([*sweeps, self.table_count + np.arange(self.check_count + self.count_count)])

    @cached_property
    def decision_order(self) -> Integers:
        """The nodes, factor by factor, so that each decision is next to earlier ones."""
        starts, nodes = self.wiring.starts, self.wiring.nodes
        ranks = np.argsort(self._traversal[0]) if self.is_forest else np.arange(len(starts) - 1)
        earliest = np.full(self.node_count, len(starts))
        np.minimum.at(earliest, nodes, np.repeat(ranks, np.diff(starts)))
        return np.argsort(earliest, kind="stable")


def _merge(starts: Integers, nodes: Integers, sizes: Integers) -> tuple[Integers, ...]:
    """Each member's factor; and each factor's first member, edges, nodes and number of entries."""
    count = len(starts) - 1
    hosts, arities, entries = np.zeros((3, count), np.intp)
    spans = np.full(len(nodes) + EXTRA_NODES * count, -1, np.intp)
    links = np.empty((len(spans), 2), np.intp)
    latest, marks, degrees = np.full((3, len(sizes)), -1, np.intp)
    if count:
        _find_hosts(starts, nodes, sizes, hosts, arities, entries, spans, links, latest, marks, degrees)
    founders = np.flatnonzero(arities)
    numbers = np.cumsum(arities > 0) - 1
    return numbers[hosts], founders, starts_of(arities[founders]), spans[spans >= 0], entries[founders]


@borrowing
def _find_hosts(
    starts: Integers,
    nodes: Integers,
    sizes: Integers,
    hosts: Integers,
    arities: Integers,
    entries: Integers,
    spans: Integers,
    links: Integers,
    latest: Integers,
    marks: Integers,
    degrees: Integers,
) -> None:
    """A factor is known by its first member h, and lists its nodes in `spans` from `starts[h] + EXTRA_NODES·h`.

    `latest` and `links` chain each node's factors, as (factor, previous link).
    """
    short_loops()
    used, budget = 0, MEMORY_LIMIT // 64  # entries of merged tables
    for member in range(len(hosts)):
        own_entries, busiest = 1, nodes[starts[member]]
        for edge in range(starts[member], starts[member + 1]):
            node = nodes[edge]
            marks[node] = member
            own_entries *= sizes[node]
            busiest = node if degrees[node] > degrees[busiest] else busiest
        host, most_shared, host_entries = member, 1, own_entries
        for edge in range(starts[member], starts[member + 1]):
            link = -1 if nodes[edge] == busiest else latest[nodes[edge]]
            for _ in range(CANDIDATES):
                if link < 0:
                    break
                other, link = links[link, 0], links[link, 1]
                shared, missing, founded = 0, own_entries, 1
                for k in range(arities[other]):
                    node = spans[starts[other] + EXTRA_NODES * other + k]
                    shared += marks[node] == member
                if shared <= most_shared:
                    continue
                arity = starts[other + 1] - starts[other]
                for k in range(arities[other]):
                    node = spans[starts[other] + EXTRA_NODES * other + k]
                    missing //= sizes[node] if marks[node] == member else 1
                    founded *= sizes[node] if k < arity else 1
                grown = entries[other] * missing
                room = arity + EXTRA_NODES - arities[other]
                if starts[member + 1] - starts[member] - shared <= room and grown <= min(GROWTH * founded, budget):
                    host, most_shared, host_entries = other, shared, grown
        hosts[member], entries[host] = host, host_entries
        budget -= host_entries if host != member else 0
        first = starts[host] + EXTRA_NODES * host
        for k in range(arities[host]):
            marks[spans[first + k]] = -1
        for edge in range(starts[member], starts[member + 1]):
            node = nodes[edge]
            if marks[node] == member:
                spans[first + arities[host]] = node
                arities[host] += 1
                links[used, 0], links[used, 1], latest[node] = host, latest[node], used
                degrees[node] += 1
                used += 1


def _breadth_first(starts: Integers, nodes: Integers, node_starts: Integers, factors: Integers) -> tuple[Integers, int]:
    """The factors from each component's root outward, and the number of components."""
    order, seen = np.empty(len(starts) - 1, np.intp), np.zeros(len(starts) - 1, np.bool_)
    unvisited = np.diff(node_starts) > 0
    isolated = len(unvisited) - int(unvisited.sum())
    return order, isolated + _visit(starts, nodes, node_starts, factors, order, seen, unvisited)


@borrowing
def _visit(
    starts: Integers,
    nodes: Integers,
    node_starts: Integers,
    factors: Integers,
    order: Integers,
    seen: Mask,
    unvisited: Mask,
) -> int:
    done = found = components = 0
    for root in range(len(order)):
        if not seen[root]:
            order[found], seen[root] = root, True
            found += 1
            components += 1
        while done < found:
            for edge in range(starts[order[done]], starts[order[done] + 1]):
                node = nodes[edge]
                if unvisited[node]:
                    unvisited[node] = False
                    for k in range(node_starts[node], node_starts[node + 1]):
                        if not seen[factors[k]]:
                            order[found], seen[factors[k]] = factors[k], True
                            found += 1
            done += 1
    return components
