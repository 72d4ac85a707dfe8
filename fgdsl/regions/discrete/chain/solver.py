"""Sums and maxima along a chain.

On a long one, two threads start at the ends and meet in the middle. One T×K array holds first the messages and then
the marginals.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import log
from typing import Any, TypeVar

import numpy as np
from numpy.random import Generator

from fgdsl.arrays import Array, Floats, Integers, aligned, keep_freed_memory
from fgdsl.caching import cached_property
from fgdsl.regions.discrete.chain import kernels
from fgdsl.regions.discrete.chain.kernels import Chain
from fgdsl.regions.discrete.chain.paths import Paths
from fgdsl.regions.discrete.chain.vectors import lanes_for
from fgdsl.regions.discrete.form import (
    Block,
    Exact,
    Form,
    Impossible,
    Options,
    Scope,
    Unsuitable,
    clamp_weights,
    for_kernels,
)
from fgdsl.regions.discrete.memory import REMEMBERED_ELEMENTS
from fgdsl.regions.discrete.semiring import FINE, LOG, MAX, SCALED
from fgdsl.threads import both, split

T = TypeVar("T")

THREADED_WORK = 400_000  # multiplications that are worth a second thread
CACHED_ENTRIES = 1 << 15


class Solver:
    def __init__(self, form: Form) -> None:
        self.form, self.length = form, form.batch * form.node_count
        self.pairs: list[Block] = []
        self.singles: list[Block] = []
        links_vary = False
        for block in form.tables:
            (self.pairs if len(block.nodes) == 2 else self.singles).append(block)
            links_vary |= len(block.nodes) == 2 and block.log_weights.shape[-1] > 1
        if not links_vary and self.length <= REMEMBERED_ELEMENTS:
            self.paths = form.memory.structural("paths", Paths, form, self.pairs)
        else:
            self.paths = _per_fit(form, "paths", partial(Paths, form), self.pairs)
        if not self.paths.is_chain:
            raise Unsuitable
        self.size = self.paths.size
        self.is_long = self.length * (self.size**2 + 32) > THREADED_WORK
        self.summary = f"chain of {self.length} steps with {self.size} states"
        if self.is_long:
            keep_freed_memory()
        if form.clamps is not None:
            self.singles.append(Block((np.arange(form.node_count),), clamp_weights(self.size), form.clamps + 1))
        self.emissions = _per_fit(form, "emissions", self.paths.place_singles, self.singles)

    def solve(self, options: Options, sites: Sequence[Block]) -> _Best | _Sum:
        if self.form.task == "max":
            return _Best(self, MAX)
        try:
            return _Sum(self, SCALED)
        except _Underflow:
            return _Sum(self, LOG)

    def chain(self, mode: int) -> Chain:
        pairs, singles = self._pair_tables(), self._single_tables()
        pair_shifts, single_shifts = _shift(mode, pairs.reshape(len(pairs), -1)), _shift(mode, singles)
        return Chain(
            self.paths.link, pairs, pair_shifts, self.emissions.emit, singles, single_shifts, lanes_for(self.size)
        )

    def zeros(self, *shape: int) -> Floats:
        return aligned(*shape, zeroed=True) if self.is_long else np.zeros(shape)

    def _pair_tables(self) -> Floats:
        tables, first = self.zeros(2 * self.paths.tables, self.size, self.size), 2
        for host, guests in self.paths.guests.items():
            log_weights = self.pairs[host].log_weights
            for guest, back in guests:
                log_weights = log_weights + self.pairs[guest].log_weights.swapaxes(0, int(back))
            stop = first + 2 * log_weights.shape[-1]
            tables[first:stop:2], tables[first + 1 : stop : 2] = log_weights.transpose(2, 0, 1), log_weights.T
            first = stop
        return tables

    def _single_tables(self) -> Floats:
        tables = np.empty((self.emissions.tables, self.size))
        tables[0], first = 0.0, 1
        for block in self.singles:
            stop = first + block.log_weights.shape[-1]
            _in_stretches(np.copyto, tables[first:stop], block.log_weights.T)
            first = stop
        kernels.add_tables(tables, self.emissions.sums)
        return tables


class _Underflow(Exception):
    pass


class _Passes(Exact):
    """The sweeps that sums and maxima share."""

    def __init__(self, solver: Solver, mode: int) -> None:
        self.solver, self.mode, self.chain = solver, mode, solver.chain(mode)
        self.paths, self.length = solver.paths, solver.length
        self.middle = self.length // 2 if solver.is_long else self.length
        self.sweep = kernels.sweep_scaled if mode == SCALED else partial(kernels.sweep_logs, mode)

    def new_store(self) -> Floats:
        return np.empty((self.length, self.solver.size))

    def start(self) -> Floats:
        """A flat message and room to work."""
        work = self.solver.zeros(3, self.solver.size)
        work.fill(self.mode == SCALED)
        return work

    def run(self, kernel: Callable[..., Any], one: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[Any, Any]:
        """Call a kernel with each of two sets of arguments."""
        if self.solver.is_long:
            return both(partial(kernel, *one), partial(kernel, *other))
        return kernel(*one), kernel(*other)

    def check(self, *statuses: int) -> None:
        if statuses.count(FINE) == len(statuses):
            return
        if self.mode == SCALED:
            raise _Underflow
        _, t = self.sweep(self.chain, 0, self.length, 1, self.start(), self.new_store(), False)
        copy, at = divmod(t, self.solver.form.node_count)
        position = self.paths.position
        raise Impossible(copy, at if position is None else int(np.argmax(position == at)))

    def there_and_back(self) -> tuple[Floats, float]:
        """The marginals, and for a sum its log."""
        chain, middle, last, store = self.chain, self.middle, self.length - 1, self.new_store()
        ahead, behind = self.start(), self.start()
        if middle > last:
            log_scale, status = self.sweep(chain, 0, middle, 1, ahead, store, False)
            self.check(status)
            self.check(self.sweep(chain, last, -1, -1, behind, store, True)[1])
        else:
            inward = (chain, 0, middle, 1, ahead, store, False), (chain, last, middle - 1, -1, behind, store, False)
            (first_half, status), (_, other) = self.run(self.sweep, *inward)
            self.check(status, other)
            self.halfway = ahead[0].copy()  # the forward message into the middle
            outward = (chain, middle, last + 1, 1, ahead, store, True), (chain, middle - 1, -1, -1, behind, store, True)
            (second_half, status), (_, other) = self.run(self.sweep, *outward)
            self.check(status, other)
            log_scale = first_half + second_half
        return store, log_scale + self.log_total(ahead)

    def log_total(self, work: Floats) -> float:
        """Of a message that has passed the flat table at the end, which sums over the last position."""
        return log(work[0, 0]) if self.mode == SCALED else float(work[0, 0])


class _Sum(_Passes):
    def __init__(self, solver: Solver, mode: int) -> None:
        super().__init__(solver, mode)
        if solver.form.task == "filter":
            self.store, self.middle, ahead = self.new_store(), self.length, self.start()
            self.store.fill(mode == SCALED)
            log_scale, status = self.sweep(self.chain, 0, self.length, 1, ahead, self.store, True)
            self.check(status)
            self.log_weight = log_scale + self.log_total(ahead)
        else:
            self.store, self.log_weight = self.there_and_back()
        self._by_node = self.paths.by_node(self.store)

    @cached_property
    def _forward(self) -> Floats:
        chain, middle, messages, later = self.chain, self.middle, self.new_store(), self.start()
        if middle < self.length:
            later[0] = self.halfway
        halves = (
            (chain, 0, middle, 1, self.start(), messages, False),
            (chain, middle, self.length, 1, later, messages, False),
        )
        self.run(self.sweep, *halves)
        return messages

    def marginals(self) -> Floats:
        return self._by_node.reshape(self.solver.form.batch, -1)

    def sample(self, count: int, rng: Generator) -> Integers:
        states = np.empty((self.length, count), np.intp)
        kernels.draw(self.mode, self.chain, self._forward, rng.random(states.shape), self.start(), states)
        return self.paths.by_node(states).transpose(2, 0, 1)

    def joint(self, query: int) -> Floats:
        scope, batch = self.solver.form.queries[query], self.solver.form.batch
        if len(scope) == 1:
            return self._by_node.take(scope[0], axis=1).transpose(2, 0, 1)
        rows = batch * len(scope[0])
        beliefs = self._pair_beliefs(("query", query), scope, np.arange(rows).reshape(batch, -1), rows)
        return beliefs.reshape((*beliefs.shape[:2], batch, -1))

    def counts(self, table: int) -> Floats:
        block = self.solver.form.tables[table]
        if len(block.nodes) == 1:
            positions, counts = self.paths.positions(block.nodes[0]), np.empty(block.log_weights.shape)
            counts[:] = 0  # fresh zeros would be fresh pages
            batch, which = self.solver.form.batch, for_kernels(block.which)
            kernels.add_beliefs(self.store, batch, positions, which, counts, self.chain.lanes)
            return counts
        return self._pair_beliefs(("table", table), block.nodes, block.which, block.log_weights.shape[-1])

    def _pair_beliefs(self, key: Hashable, scope: Scope, slots: Integers, count: int) -> Floats:
        """(K, K, count): the rows' beliefs, each added to its slot."""
        solver, given = self.solver, (self.mode, self.chain, self._forward, self.store)
        beliefs = np.zeros((count, solver.size, solver.size))
        for back, at, own in solver.form.memory.per_fit(key, partial(self.paths.pair_rows, scope, slots), slots):
            beliefs = beliefs.transpose(0, 2, 1).copy() if back else beliefs
            half = len(at) // 2 * (beliefs.size < CACHED_ENTRIES)
            spare = solver.zeros(count if half else 0, solver.size, solver.size)
            self.run(
                kernels.add_pair_beliefs,
                (*given, at[half:], own[half:], self.start(), beliefs),
                (*given, at[:half], own[:half], self.start(), spare),
            )
            beliefs[: len(spare)] += spare
            beliefs = beliefs.transpose(0, 2, 1) if back else beliefs
        return beliefs.transpose(1, 2, 0)


class _Best(_Passes):
    def __init__(self, solver: Solver, mode: int) -> None:
        super().__init__(solver, mode)
        chain, middle, last, ahead, behind = self.chain, self.length // 2, self.length - 1, self.start(), self.start()
        sources, states = np.empty((self.length, solver.size), np.uint16), np.empty(self.length, np.intp)
        (left, status), (right, other) = self.run(
            kernels.sweep_best, (chain, 0, middle, 1, ahead, sources), (chain, last, middle, -1, behind, sources)
        )
        states[middle], weight = kernels.meet(chain, middle, ahead, behind)
        self.check(status, other, middle if weight == -np.inf else FINE)
        self.run(kernels.trace, (sources, middle + 1, last + 1, 1, states), (sources, middle - 1, -1, -1, states))
        self.log_weight, self._best = left + right + weight, self.paths.by_node(states)

    @cached_property
    def _max_marginals(self) -> Floats:
        store, _ = self.there_and_back()
        store += self.log_weight
        return self.paths.by_node(store).reshape(self.solver.form.batch, -1)

    def marginals(self) -> Floats:
        return self._max_marginals

    def best(self) -> Integers:
        return self._best


def _per_fit(form: Form, key: str, place: Callable[[list[Block]], T], blocks: list[Block]) -> T:
    shapes = tuple([block.log_weights.shape for block in blocks])
    return form.memory.per_fit((key, shapes), partial(place, blocks), *[block.which for block in blocks])


def _shift(mode: int, tables: Floats) -> Floats:
    """Bring each row's largest log weight to 0, and the rows into the mode's arithmetic. Gives what was taken off."""
    shifts = np.empty(len(tables))
    _in_stretches(_scale if mode == SCALED else _lower, tables, shifts)
    return shifts


def _scale(tables: Floats, shifts: Floats) -> None:
    _lower(tables, shifts, kernels.LOG_FLOOR)
    np.exp(tables, out=tables)


def _lower(tables: Floats, shifts: Floats, floor: float = -np.inf) -> None:
    kernels.shift_tables(tables, shifts, floor, lanes_for(tables.shape[1]))


def _in_stretches(job: Callable[[Array, Array], None], matrix: Array, other: Array) -> None:
    """Run `job` over the same rows of two arrays, in stretches that fit the cache."""
    if matrix.size <= 4 * CACHED_ENTRIES:
        return job(matrix, other)
    step = max(1, CACHED_ENTRIES // matrix.shape[1])

    def stretch(start: int, stop: int) -> None:
        for first in range(start, stop, step):
            rows = slice(first, min(stop, first + step))
            job(matrix[rows], other[rows])

    split(stretch, len(matrix))
    return None
