"""The order of a chain's nodes, and which table lies on each node and link. No weight is read here.

All paths of all copies are laid end to end, joined by flat tables.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Integers
from fgdsl.kernels import borrowing
from fgdsl.regions.discrete.form import Block, Form, Scope, for_kernels


class Emissions(NamedTuple):
    emit: Array  # the table on each position
    sums: Array  # (sums, 3): in turn, a table becomes the sum of two
    tables: int


class Paths:
    """A block of pairs with one table is a guest of any other on the same links, to whose tables it is added."""

    def __init__(self, form: Form, pairs: Sequence[Block]) -> None:
        self.batch, self.node_count = form.batch, form.node_count
        self.size = next(run.states for run in form.runs if run.length)
        self.position: Integers | None = None  # of each node, unless they are in order already
        self.guests = _guests(pairs)
        hosts = [pairs[host] for host in self.guests]
        self.tables = 1 + sum(block.log_weights.shape[-1] for block in hosts)
        self.is_chain = (
            sum(len(block.nodes[0]) for block in hosts) < form.node_count
            and (self._link(hosts) or (self._reorder(hosts) and self._link(hosts)))
            and all(map(self._is_link, form.queries))
            and self._runs_with_time(form)
        )

    def positions(self, nodes: Integers) -> Integers:
        return for_kernels(nodes) if self.position is None else self.position[nodes]

    def by_node(self, array: Array) -> Array:
        """From (T, ...) to (batch, nodes, ...)."""
        array = array.reshape(self.batch, self.node_count, *array.shape[1:])
        return array if self.position is None else array.take(self.position, axis=1)

    def place_singles(self, singles: Sequence[Block]) -> Emissions:
        """The blocks' tables are numbered from 1, and those that are sums of others after them."""
        rows, used = 0, 1
        for nodes, log_weights, _ in singles:
            rows, used = rows + len(nodes[0]), used + log_weights.shape[-1]
        emit, sums = np.zeros(self.batch * self.node_count, np.int32), np.empty((self.batch * rows, 3), np.int32)
        first, given, count = 1, used, 0
        for nodes, log_weights, which in singles:
            at = self.positions(nodes[0])
            used, count = _place_singles(emit, self.batch, at, for_kernels(which), first, sums, count, given, used)
            first += log_weights.shape[-1]
        return Emissions(emit, sums[:count], used)

    def pair_rows(self, scope: Scope, slots: Integers) -> list[tuple[bool, Integers, Integers]]:
        """For the rows that point forward, and those that point back: the later position of each, and its slot."""
        left, right = map(self.positions, scope)
        at = self.node_count * np.arange(self.batch)[:, None] + np.maximum(left, right)
        slots, found = np.broadcast_to(slots, at.shape), []
        for back, rows in ((False, left < right), (True, left > right)):
            if rows.any():
                own_at, own_slots = (at, slots) if rows.all() else (at[:, rows], slots[:, rows])
                found.append((back, for_kernels(own_at).ravel(), for_kernels(own_slots).ravel()))
        return found

    def _link(self, pairs: Sequence[Block]) -> bool:
        self.link, first = np.zeros(self.batch * self.node_count + 1, np.int32), 1
        for nodes, log_weights, which in pairs:
            if not _place_pairs(self.link, self.batch, *map(self.positions, nodes), for_kernels(which), first):
                return False
            first += log_weights.shape[-1]
        return True

    def _reorder(self, pairs: Sequence[Block]) -> bool:
        left, right = (np.concatenate([block.nodes[port] for block in pairs]) for port in (0, 1))
        self.position = np.full(self.node_count, -1)
        return bool(_walk(left, right, np.full((self.node_count, 2), -1), self.position))

    def _is_link(self, scope: Scope) -> bool:
        if len(scope) == 1:
            return True
        left, right = map(self.positions, scope)
        return bool((abs(left - right) == 1).all() and self.link[np.maximum(left, right)].all())

    def _runs_with_time(self, form: Form) -> bool:
        """Whether the forward messages hold just what a filter is given."""
        times = form.times
        if times is None:
            return True
        for block, arrival in zip(form.tables, times.tables, strict=True):
            latest = times.nodes[block.nodes[0]]
            if len(block.nodes) == 2:
                other, ahead = times.nodes[block.nodes[1]], np.subtract(*map(self.positions, block.nodes))
                if not np.array_equal(np.sign(latest - other), ahead):
                    return False
                latest = np.maximum(latest, other)
            if not np.array_equal(latest, arrival):
                return False
        return True


def _guests(pairs: Sequence[Block]) -> dict[int, list[tuple[int, bool]]]:
    """For each host its guests, and whether they point the other way."""
    guests: dict[int, list[tuple[int, bool]]] = {}
    for number in sorted(range(len(pairs)), key=lambda number: pairs[number].log_weights.shape[-1] == 1):
        nodes, log_weights, _ = pairs[number]
        for host, back in product(guests if log_weights.shape[-1] == 1 else (), (False, True)):
            if all(map(np.array_equal, nodes[::-1] if back else nodes, pairs[host].nodes)):
                guests[host].append((number, back))
                break
        else:
            guests[number] = []
    return guests


@borrowing
def _walk(left: Integers, right: Integers, neighbours: Integers, position: Integers) -> bool:
    """Number the nodes along the paths that the edges form, if they do. Both outputs start as -1."""
    for edge in range(len(left)):
        for node, other in ((left[edge], right[edge]), (right[edge], left[edge])):
            if neighbours[node, 1] >= 0:
                return False
            neighbours[node, 0 if neighbours[node, 0] < 0 else 1] = other
    count = 0
    for end in range(len(position)):
        previous, node = -1, end if position[end] < 0 and neighbours[end, 1] < 0 else -1
        while node >= 0:
            position[node] = count
            count += 1
            previous, node = node, neighbours[node, 1 if neighbours[node, 0] == previous else 0]
    return count == len(position)


@borrowing
def _place_pairs(link: Array, batch: int, left: Integers, right: Integers, which: Integers, first: int) -> bool:
    """Enter a block's tables in `link`, if each row joins neighbouring positions that are not yet joined."""
    length, step = (len(link) - 1) // batch, np.uintp(which.shape[1] > 1)
    for copy in range(batch):
        choice, own = which[min(copy, len(which) - 1)], link[copy * length :]
        for row in range(np.uintp(len(left))):
            a, b = left[row], right[row]
            t = np.uintp(max(a, b))
            if abs(a - b) != 1 or own[t] != 0:
                return False
            own[t] = 2 * (first + choice[row * step]) + (a > b)
    return True


@borrowing
def _place_singles(
    emit: Array,
    batch: int,
    positions: Integers,
    which: Integers,
    first: int,
    sums: Array,
    count: int,
    given: int,
    used: int,
) -> tuple[int, int]:
    """Enter a block's tables in `emit`. Tables that meet are listed in `sums`, to make one after those `given`."""
    length, step = len(emit) // batch, np.uintp(which.shape[1] > 1)
    for copy in range(batch):
        choice = which[min(copy, len(which) - 1)]
        for row in range(np.uintp(len(positions))):
            t, table = np.uintp(copy * length + positions[row]), first + choice[row * step]
            old = emit[t]
            if old == 0:
                emit[t] = table
                continue
            if old < given:
                emit[t] = used
                used += 1
            sums[count, 0], sums[count, 1], sums[count, 2] = emit[t], old, table
            count += 1
    return used, count
