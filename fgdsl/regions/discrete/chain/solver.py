"""The back end for nodes of one size that pair tables join into paths.

All paths of all copies are laid end to end, joined by flat tables. Two threads start at the ends and meet in the
middle, so one T×K array holds first the messages and then the marginals.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np
from numpy.random import Generator

from fgdsl.arrays import Array, Floats, Integers
from fgdsl.kernels import both, split
from fgdsl.regions.discrete.chain import kernels
from fgdsl.regions.discrete.chain.kernels import Chain
from fgdsl.regions.discrete.form import Block, Exact, Form, Impossible, Options, Scope, Unsuitable, clamp_weights
from fgdsl.regions.discrete.semiring import FINE, LOG, MAX, SCALED

THREADED_WORK = 400_000  # multiplications that are worth a second thread
LANES = (32, 8, 5, 4, 3, 2, 1)  # vector lengths, each with its own compiled kernels
CACHED_ENTRIES = 1 << 15


class Solver:
    def __init__(self, form: Form) -> None:
        self.form = form
        self.size = next(run.states for run in form.runs if run.length)
        self.length = form.batch * form.node_count
        self.summary = f"chain of {self.length} steps with {self.size} states"
        self.pairs = _merged([block for block in form.tables if len(block.nodes) == 2])
        self.singles = [block for block in form.tables if len(block.nodes) == 1]
        if form.clamps is not None:
            self.singles.append(Block((np.arange(form.node_count),), clamp_weights(self.size), form.clamps + 1))
        self.position: Integers | None = None  # of each node, unless they are in order already
        if sum(len(block.nodes[0]) for block in self.pairs) >= form.node_count:
            raise Unsuitable
        if not self._link():
            self._reorder()
        if not all(map(self._is_link, form.queries)) or not self._runs_with_time():
            raise Unsuitable

    def solve(self, options: Options, sites: Sequence[Block]) -> _Best | _Sum:
        if self.form.task == "max":
            return _Best(self, MAX)
        try:
            return _Sum(self, SCALED)
        except _Underflow:
            return _Sum(self, LOG)

    def positions(self, nodes: Integers) -> Integers:
        return _plain(nodes) if self.position is None else self.position[nodes]

    def by_node(self, array: Array) -> Array:
        """From (T, ...) to (batch, nodes, ...)."""
        array = array.reshape(self.form.batch, self.form.node_count, *array.shape[1:])
        return array if self.position is None else array.take(self.position, axis=1)

    def chain(self, mode: int) -> Chain:
        size, pairs = self.size, _aligned((2 + 2 * _distinct(self.pairs), self.size, self.size), 0.0)
        first = 2
        for block in self.pairs:
            stop = first + 2 * block.log_weights.shape[-1]
            pairs[first:stop:2], pairs[first + 1 : stop : 2] = block.log_weights.transpose(2, 0, 1), block.log_weights.T
            first = stop
        emit, singles = self._singles()
        pair_shifts = _shift(mode, pairs.reshape(-1, size * size))
        return Chain(self.link, pairs, pair_shifts, emit, singles, _shift(mode, singles), _lanes(size))

    def _singles(self) -> tuple[Array, Floats]:
        batch, used = self.form.batch, 1 + _distinct(self.singles)
        meetings = min(self.length, batch * sum(len(block.nodes[0]) for block in self.singles) // 2)
        emit, singles = np.zeros(self.length, np.int32), np.empty((used + meetings, self.size))
        singles[0], first, given = 0.0, 1, used
        for nodes, log_weights, which in self.singles:
            _in_stretches(partial(_copy, singles[first:], log_weights.T), log_weights.T.shape)
            used = kernels.place_singles(
                emit, batch, self.positions(nodes[0]), _plain(which), first, singles, given, used
            )
            first += log_weights.shape[-1]
        return emit, singles[:used]

    def _link(self) -> bool:
        self.link, first = np.zeros(self.length + 1, np.int32), 1
        for nodes, log_weights, which in self.pairs:
            if not kernels.place_pairs(self.link, self.form.batch, *map(self.positions, nodes), _plain(which), first):
                return False
            first += log_weights.shape[-1]
        return True

    def _reorder(self) -> None:
        left, right = (np.concatenate([block.nodes[port] for block in self.pairs]) for port in (0, 1))
        self.position = np.full(self.form.node_count, -1)
        if not (
            kernels.walk_paths(left, right, np.full((self.form.node_count, 2), -1), self.position) and self._link()
        ):
            raise Unsuitable

    def _is_link(self, scope: Scope) -> bool:
        if len(scope) == 1:
            return True
        left, right = map(self.positions, scope)
        return bool((abs(left - right) == 1).all() and self.link[np.maximum(left, right)].all())

    def _runs_with_time(self) -> bool:
        """Whether the forward messages hold just what a filter is given."""
        times = self.form.times
        if times is None:
            return True
        for block, arrival in zip(self.form.tables, times.tables, strict=True):
            latest = times.nodes[block.nodes[0]]
            if len(block.nodes) == 2:
                other, ahead = times.nodes[block.nodes[1]], np.subtract(*map(self.positions, block.nodes))
                if not np.array_equal(np.sign(latest - other), ahead):
                    return False
                latest = np.maximum(latest, other)
            if not np.array_equal(latest, arrival):
                return False
        return True


class _Underflow(Exception):
    pass


class _Passes(Exact):
    """The sweeps that sums and maxima share."""

    def __init__(self, solver: Solver, mode: int) -> None:
        self.solver, self.mode, self.chain = solver, mode, solver.chain(mode)
        self.length, self.middle = solver.length, solver.length // 2
        self.one = 1.0 if mode == SCALED else 0.0
        self.sweep = kernels.sweep_scaled if mode == SCALED else partial(kernels.sweep_logs, mode)

    @cached_property
    def store(self) -> Floats:
        return np.empty((self.length, self.solver.size))

    def start(self) -> Floats:
        """A flat message and room to work."""
        return _aligned((3, self.solver.size), self.one)

    def run(self, one: Callable[[], Any], other: Callable[[], Any]) -> tuple[Any, Any]:
        work = self.length * (self.solver.size**2 + 32)
        return both(one, other) if work > THREADED_WORK else (one(), other())

    def check(self, *statuses: int) -> None:
        if all(status == FINE for status in statuses):
            return
        if self.mode == SCALED:
            raise _Underflow
        _, t = self.sweep(self.chain, 0, self.length, 1, self.start(), self.store, False)
        copy, at = divmod(t, self.solver.form.node_count)
        position = self.solver.position
        raise Impossible(copy, at if position is None else int(np.argmax(position == at)))

    def inward(self) -> None:
        self.ahead, self.behind = self.start(), self.start()
        (self.log_scale, status), (_, other) = self.run(
            partial(self.sweep, self.chain, 0, self.middle, 1, self.ahead, self.store, False),
            partial(self.sweep, self.chain, self.length - 1, self.middle - 1, -1, self.behind, self.store, False),
        )
        self.check(status, other)

    def outward(self) -> None:
        (log_scale, status), (_, other) = self.run(
            partial(self.sweep, self.chain, self.middle, self.length, 1, self.ahead, self.store, True),
            partial(self.sweep, self.chain, self.middle - 1, -1, -1, self.behind, self.store, True),
        )
        self.check(status, other)
        self.log_scale += log_scale


class _Sum(_Passes):
    def __init__(self, solver: Solver, mode: int) -> None:
        super().__init__(solver, mode)
        self.halfway = 0, self.start()  # a position, and the forward message into it
        if solver.form.task == "filter":
            self.store[:], self.ahead = self.one, self.start()
            self.log_scale, status = self.sweep(self.chain, 0, self.length, 1, self.ahead, self.store, True)
            self.check(status)
        else:
            self.inward()
            self.halfway[1][:], self.halfway = self.ahead, (self.middle, self.halfway[1])
            self.outward()
        total = self.ahead[0, 0]  # the flat table at the end has summed over the last position
        self.log_weight = self.log_scale + float(np.log(total) if mode == SCALED else total)

    @cached_property
    def _by_node(self) -> Floats:
        return self.solver.by_node(self.store)

    @cached_property
    def _forward(self) -> Floats:
        messages = np.empty_like(self.store)
        self.run(
            partial(self.sweep, self.chain, 0, self.halfway[0], 1, self.start(), messages, False),
            partial(self.sweep, self.chain, self.halfway[0], self.length, 1, self.halfway[1], messages, False),
        )
        return messages

    def marginals(self) -> Floats:
        return self._by_node.reshape(self.solver.form.batch, -1)

    def sample(self, count: int, rng: Generator) -> Integers:
        states = np.empty((self.length, count), np.intp)
        kernels.draw(self.mode, self.chain, self._forward, rng.random(states.shape), self.start(), states)
        return self.solver.by_node(states).transpose(2, 0, 1)

    def joint(self, query: int) -> Floats:
        scope, batch = self.solver.form.queries[query], self.solver.form.batch
        if len(scope) == 1:
            return self._by_node.take(scope[0], axis=1).transpose(2, 0, 1)
        rows = batch * len(scope[0])
        beliefs = self._pair_beliefs(scope, np.arange(rows).reshape(batch, -1), rows)
        return beliefs.reshape((*beliefs.shape[:2], batch, -1))

    def counts(self, table: int) -> Floats:
        block = self.solver.form.tables[table]
        if len(block.nodes) == 1:
            positions, counts = self.solver.positions(block.nodes[0]), np.empty(block.log_weights.shape)
            counts[:] = 0  # fresh zeros would be fresh pages
            batch, which = self.solver.form.batch, _plain(block.which)
            kernels.add_beliefs(self.store, batch, positions, which, counts, self.chain.lanes)
            return counts
        return self._pair_beliefs(block.nodes, block.which, block.log_weights.shape[-1])

    def _pair_beliefs(self, scope: Scope, slots: Integers, count: int) -> Floats:
        """(K, K, count): the rows' beliefs, each added to its slot."""
        solver = self.solver
        left, right = map(solver.positions, scope)
        at = np.arange(0, self.length, solver.form.node_count)[:, None] + np.maximum(left, right)
        slots, beliefs = np.broadcast_to(slots, at.shape), np.zeros((count, solver.size, solver.size))
        for rows, out in ((left < right, False), (left > right, True)):
            if rows.any():
                chosen = [_plain(array if rows.all() else array[:, rows]).ravel() for array in (at, slots)]
                beliefs = beliefs.transpose(0, 2, 1).copy() if out else beliefs
                add = partial(kernels.add_pair_beliefs, self.mode, self.chain, self._forward, self.store)
                half = len(chosen[0]) // 2 * (beliefs.size < CACHED_ENTRIES)
                spare = _aligned(beliefs.shape if half else (0, *beliefs.shape[1:]), 0.0)
                self.run(
                    partial(add, *(array[half:] for array in chosen), self.start(), beliefs),
                    partial(add, *(array[:half] for array in chosen), self.start(), spare),
                )
                beliefs[: len(spare)] += spare
                beliefs = beliefs.transpose(0, 2, 1) if out else beliefs
        return beliefs.transpose(1, 2, 0)


class _Best(_Passes):
    def __init__(self, solver: Solver, mode: int) -> None:
        super().__init__(solver, mode)
        chain, middle, ahead, behind = self.chain, self.middle, self.start(), self.start()
        sources, self.states = np.empty((self.length, solver.size), np.uint16), np.empty(self.length, np.intp)
        (left, status), (right, other) = self.run(
            partial(kernels.sweep_best, chain, 0, middle, 1, ahead, sources),
            partial(kernels.sweep_best, chain, self.length - 1, middle, -1, behind, sources),
        )
        self.check(status, other)
        meeting = ahead[0] + chain.singles[chain.emit[middle]] + behind[0]
        self.states[middle] = state = meeting.argmax()
        self.check(middle if meeting[state] == -np.inf else FINE)
        self.log_weight = float(left + right + meeting[state] + chain.single_shifts[chain.emit[middle]])
        self.run(
            partial(kernels.trace, sources, middle + 1, self.length, 1, self.states),
            partial(kernels.trace, sources, middle - 1, -1, -1, self.states),
        )

    @cached_property
    def _max_marginals(self) -> Floats:
        self.inward()
        self.outward()
        np.add(self.store, self.log_weight, out=self.store)
        return self.solver.by_node(self.store).reshape(self.solver.form.batch, -1)

    def marginals(self) -> Floats:
        return self._max_marginals

    def best(self) -> Integers:
        return self.solver.by_node(self.states)


def _merged(pairs: list[Block]) -> list[Block]:
    """Add a block's tables to those of an earlier one on the same links, where one of the two has a single table."""
    merged: list[Block] = []
    for block in pairs:
        for number, other in enumerate(merged):
            if (total := _sum_of(other, block)) is not None:
                merged[number] = total
                break
        else:
            merged.append(block)
    return merged


def _sum_of(one: Block, other: Block) -> Block | None:
    one, other = sorted((one, other), key=lambda block: block.log_weights.shape[-1])
    if one.log_weights.shape[-1] == 1:
        for nodes, log_weights in ((one.nodes, one.log_weights), (one.nodes[::-1], one.log_weights.swapaxes(0, 1))):
            if all(map(np.array_equal, nodes, other.nodes)):
                return other._replace(log_weights=other.log_weights + log_weights)
    return None


def _aligned(shape: tuple[int, ...], value: float) -> Floats:
    """An array that starts a cache line, so that vectors do not straddle two, and shares none with another thread."""
    size = prod(shape)
    room = np.full(size + 24, value)
    first = 8 + -room.ctypes.data % 64 // 8
    return room[first : first + size].reshape(shape)


def _lanes(size: int) -> tuple[int, ...]:
    return (0,) * next(count for count in LANES if count <= size)


def _plain(array: Integers) -> Integers:
    """In the one layout that the kernels are compiled for."""
    return array if array.flags.carray else np.array(array, order="C")


def _distinct(blocks: list[Block]) -> int:
    return sum(block.log_weights.shape[-1] for block in blocks)


def _copy(target: Floats, source: Floats, rows: slice) -> None:
    target[rows] = source[rows]


def _shift(mode: int, tables: Floats) -> Floats:
    """Bring each row's largest log weight to 0, and the rows into the mode's arithmetic. Gives what was taken off."""
    shifts, floor = np.empty(len(tables)), kernels.LOG_FLOOR if mode == SCALED else -np.inf

    def convert(rows: slice) -> None:
        kernels.shift_tables(tables[rows], shifts[rows], floor, _lanes(tables.shape[1]))
        if mode == SCALED:
            np.exp(tables[rows], out=tables[rows])

    _in_stretches(convert, tables.shape)
    return shifts


def _in_stretches(job: Callable[[slice], None], shape: tuple[int, ...]) -> None:
    """Run `job` over the rows of a matrix, in stretches that fit the cache."""
    rows, step = shape[0], max(1, CACHED_ENTRIES // shape[1])

    def stretch(start: int, stop: int) -> None:
        for first in range(start, stop, step):
            job(slice(first, min(stop, first + step)))

    if rows > 4 * step:
        split(stretch, rows)
    else:
        job(slice(0, rows))
