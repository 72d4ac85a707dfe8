"""The numbers of some copies of a graph, laid out for belief propagation."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, Integers
from fgdsl.caching import cached_property
from fgdsl.kernels import borrowing, nested, short_loops
from fgdsl.regions.discrete.form import Block, Form
from fgdsl.regions.discrete.loopy.graph import Graph, Members, Wiring


class Pool(NamedTuple):
    """Tables end to end. In copy c, table t starts at `logs[places[c, t]]`; `places` may have one row for all."""

    logs: Floats
    places: Integers


class Weights:
    """`blocks` are the form's tables and then its sites. Those of one node are summed into `evidence`."""

    def __init__(self, form: Form, graph: Graph, blocks: Sequence[Block], copies: Integers) -> None:
        self.form, self.graph, self.blocks, self.copies = form, graph, blocks, copies
        self.odd = np.ascontiguousarray(self.own(form.checks.odd), np.uint8)
        self.evidence = self.clamps()
        for nodes, log_weights, which in blocks:
            if len(nodes) == 1:
                _add_evidence(self.evidence, copies, form.offsets, nodes[0], log_weights, which)

    def clamps(self) -> Floats:
        """The observations as log weights of each state."""
        form = self.form
        if form.clamps is None:
            return np.zeros((len(self.copies), form.offsets[-1]))
        observed = np.repeat(form.clamps[self.copies], form.sizes, axis=1)
        states = np.arange(form.offsets[-1]) - np.repeat(form.offsets[:-1], form.sizes)
        return np.where((observed >= 0) & (observed != states), -np.inf, 0.0)

    def own(self, array: Array) -> Array:
        """These copies' rows of an array that has a row for each copy, or one for all."""
        return array[self.copies] if len(array) > 1 else array

    @cached_property
    def members(self) -> Pool:
        graph = self.graph
        varying = any(len(self.blocks[s].which) > 1 for s in graph.rows if s < len(self.blocks))
        places = np.empty((len(self.copies) if varying else 1, len(graph.members.hosts)), np.intp)
        parts, used = [np.zeros(0)], 0
        for scope, rows in graph.rows.items():
            if scope < len(self.blocks):
                _, log_weights, which = self.blocks[scope]
                which, size = self.own(which), prod(log_weights.shape[:-1])
                tables = np.moveaxis(log_weights, -1, 0)
                if which.size < len(tables):
                    tables, which = tables[which.ravel()], np.arange(which.size).reshape(which.shape)
                places[:, rows] = used + size * which
            else:  # a query weighs nothing
                tables = np.zeros([graph.sizes[port[0]] for port in graph.scopes[scope]])
                places[:, rows] = used
            parts.append(tables.ravel())
            used += tables.size
        return Pool(np.concatenate(parts), places)

    @cached_property
    def tables(self) -> Pool:
        """Each factor's table: that of its only member, or the sum of its members'."""
        graph, (logs, member_places) = self.graph, self.members
        places = member_places.take(graph.founders, axis=1)
        if not len(graph.merged):
            return Pool(logs, places)
        entries = np.tile(graph.wiring.entries[graph.merged], len(places))
        places[:, graph.merged] = (len(logs) + np.cumsum(entries) - entries).reshape(len(places), -1)
        pool = Pool(np.concatenate([logs, np.zeros(entries.sum())]), places)
        shared = np.flatnonzero(np.isin(graph.members.hosts, graph.merged))
        _add_members(graph.wiring, graph.members, shared, self.members, pool, self._index())
        return pool

    @cached_property
    def counts(self) -> Pool:
        """Each counting factor's table."""
        blocks = self.form.counts
        rows = len(self.copies) if any(len(block.which) > 1 for block in blocks) else 1
        parts, places = [np.zeros(0)], [np.zeros((rows, 0), np.intp)]
        for _, _, log_weights, which in blocks:
            own = sum(map(len, parts)) + len(log_weights) * self.own(which)
            places.append(np.broadcast_to(own, (rows, which.shape[1])))
            parts.append(log_weights.T.ravel())
        return Pool(np.concatenate(parts), np.ascontiguousarray(np.hstack(places)))

    def log_weight_of(self, states: Integers, copy: int) -> float:
        """The true log weight of one configuration."""
        wiring, (logs, places), tables = self.graph.wiring, self.tables, self.graph.table_count
        odd, places = self.odd[copy % len(self.odd)], places[copy % len(places)]
        total = self.evidence[copy, wiring.offsets[:-1] + states].sum()
        if self.graph.count_count:
            ones = np.add.reduceat(states[wiring.nodes], wiring.starts[tables + len(odd) : -1])
            total += self.counts.logs[self.counts.places[copy % len(self.counts.places)] + ones].sum()
        return float(total + _weigh(wiring, logs, places[:tables], odd, states))

    def member_beliefs(self, scope: int, cavities: Floats, *, without_own: bool) -> Floats:
        """Log beliefs (K1, ..., Kn, copies, rows), up to a constant per row, from what the nodes tell their factors."""
        graph, rows = self.graph, self.graph.rows[scope]
        shape = [graph.sizes[port[0]] for port in graph.scopes[scope]]
        beliefs = np.full((len(self.copies), rows.stop - rows.start, prod(shape)), -np.inf)
        index = self._index()
        arrays = self.members, self.tables, cavities, beliefs, index, np.empty(len(index))
        _member_beliefs(graph.wiring, graph.members, rows.start, without_own, *arrays)
        return np.moveaxis(beliefs, -1, 0).reshape(*shape, *beliefs.shape[:2])

    def _index(self) -> Integers:
        return np.empty(self.graph.wiring.entries.max(), np.intp)


@borrowing
def _add_evidence(
    evidence: Floats, copies: Integers, offsets: Integers, nodes: Integers, log_weights: Floats, which: Integers
) -> None:
    short_loops()
    step = np.uintp(which.shape[1] > 1)
    for c in range(len(copies)):
        choice, own = which[copies[c] if len(which) > 1 else 0], evidence[c]
        for row in range(np.uintp(len(nodes))):
            first, table = np.uintp(offsets[np.uintp(nodes[row])]), np.uintp(choice[row * step])
            for state in range(np.uintp(len(log_weights))):
                own[first + state] += log_weights[state, table]


@nested
def _locate(wiring: Wiring, members: Members, member: int, index: Integers) -> None:
    """For each entry of the member's factor, the member's own entry."""
    host, size = members.hosts[member], 1
    index[0] = 0
    for edge in range(wiring.starts[host + 1] - 1, wiring.starts[host] - 1, -1):
        stride = 0
        for port in range(members.starts[member], members.starts[member + 1]):
            node = members.nodes[port]
            stride = 1 if node == wiring.nodes[edge] else stride * (wiring.offsets[node + 1] - wiring.offsets[node])
        states = wiring.slots[edge + 1] - wiring.slots[edge]
        for entry in range(size, states * size):
            index[entry] = index[entry - size] + stride
        size *= states


@borrowing
def _add_members(wiring: Wiring, members: Members, chosen: Integers, parts: Pool, sums: Pool, index: Integers) -> None:
    for member in chosen:
        host = members.hosts[member]
        _locate(wiring, members, member, index)
        for copy in range(len(sums.places)):
            source, target = parts.places[copy, member], sums.places[copy, host]
            for entry in range(wiring.entries[host]):
                sums.logs[target + entry] += parts.logs[source + index[entry]]


@borrowing
def _member_beliefs(
    wiring: Wiring,
    members: Members,
    first: int,
    without_own: bool,
    parts: Pool,
    sums: Pool,
    cavities: Floats,
    beliefs: Floats,
    index: Integers,
    joint: Floats,
) -> None:
    short_loops()
    for copy in range(len(beliefs)):
        place = copy % len(sums.places)
        for row in range(beliefs.shape[1]):
            member = first + row
            host, size = members.hosts[member], 1
            joint[0] = 0.0
            for edge in range(wiring.starts[host + 1] - 1, wiring.starts[host] - 1, -1):
                for state in range(wiring.slots[edge + 1] - wiring.slots[edge] - 1, -1, -1):
                    for entry in range(size):
                        joint[state * size + entry] = joint[entry] + cavities[copy, wiring.slots[edge] + state]
                size *= wiring.slots[edge + 1] - wiring.slots[edge]
            if without_own:
                for k in range(members.host_starts[host], members.host_starts[host + 1]):
                    other = members.by_host[k]
                    if other != member:
                        _locate(wiring, members, other, index)
                        for entry in range(size):
                            joint[entry] += parts.logs[parts.places[place, other] + index[entry]]
            else:
                for entry in range(size):
                    joint[entry] += sums.logs[sums.places[place, host] + entry]
            _locate(wiring, members, member, index)
            for entry in range(size):
                beliefs[copy, row, index[entry]] = np.logaddexp(beliefs[copy, row, index[entry]], joint[entry])


@borrowing
def _weigh(wiring: Wiring, logs: Floats, places: Integers, odd: Array, states: Integers) -> float:
    short_loops()
    total = 0.0
    for factor in range(len(places) + len(odd)):
        entry = 0
        for edge in range(wiring.starts[factor], wiring.starts[factor + 1]):
            radix = wiring.slots[edge + 1] - wiring.slots[edge] if factor < len(places) else 1
            entry = entry * radix + states[wiring.nodes[edge]]
        if factor < len(places):
            total += logs[places[factor] + entry]
        elif entry % 2 != odd[factor - len(places)]:
            return -np.inf
    return total
