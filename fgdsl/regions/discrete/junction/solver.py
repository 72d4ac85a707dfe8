"""The back end for any graph whose treewidth allows: Shafer-Shenoy propagation on a junction tree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from fgdsl.arrays import MEMORY_LIMIT, Floats, Integers
from fgdsl.caching import cached_property
from fgdsl.regions.discrete.form import SHARED, Block, Exact, Form, Impossible, Options, Scope, Unsuitable
from fgdsl.regions.discrete.junction import cliques, kernels
from fgdsl.regions.discrete.junction.cliques import Cliques
from fgdsl.regions.discrete.junction.kernels import ANSWERS, ENTRIES, ROWS, WEIGHTS, Answers, Choices, Numbers, Work
from fgdsl.regions.discrete.junction.parity_tables import without_checks
from fgdsl.regions.discrete.semiring import FINE, LOG, MAX, SCALED, UNDERFLOW
from fgdsl.threads import CORES, split

AFFORDABLE_WORK = 2e8  # clique entries over all copies: a few seconds
AFFORDABLE_RATIO = 2048  # or clique entries for each entry of the tables, however many those are
THREADED_WORK = 50_000
SPARSE_ENTRIES, SPARSE_SHARE = 64, 0.25  # a table this large with at most this share not 0 is listed
REUSES = 1000  # how often a small structure is expected to be solved


class Solver:
    def __init__(self, form: Form) -> None:
        self.node_count, self.form = form.node_count, without_checks(form)
        self.sizes, self.offsets = self.form.sizes, self.form.offsets
        found, clamps = form.memory.structural("cliques", self._cliques, self.sizes), self.form.clamps
        if clamps is not None and (found is None or found.work * form.batch > 2000 * len(self.sizes) + 1e6):
            observed = clamps.min(axis=0) >= 0  # these cut the graph
            if observed.any():
                cut = partial(self._cliques, np.where(observed, 1, self.sizes), found)
                found = form.memory.per_fit("cut cliques", cut, observed) or found
        if found is None:
            raise Unsuitable
        self.cliques: Cliques = found
        self.threaded = (
            form.batch > 1 and found.work * form.batch > THREADED_WORK and CORES * _bytes(found) < MEMORY_LIMIT
        )
        self.summary = f"junction tree of {len(found.tree.own)} cliques, the largest with {found.largest} entries"

    def solve(self, options: Options, sites: Sequence[Block]) -> _Solution:
        return _Solution(self, sites)

    def _cliques(self, sizes: Integers, rival: Cliques | None = None) -> Cliques | None:
        form = self.form
        given = len(sizes) + sum(len(b.nodes[0]) * (b.log_weights.size // b.log_weights.shape[-1]) for b in form.tables)
        budget = max(AFFORDABLE_WORK / form.batch, AFFORDABLE_RATIO * given) if rival is None else rival.work
        try:
            if form.times is not None:
                found = cliques.by_time(form, budget)
            else:
                found = cliques.by_elimination(form, sizes, budget, form.batch * (REUSES if len(sizes) < 1000 else 1))
        except Unsuitable:
            return None
        return found if _bytes(found) < MEMORY_LIMIT else None


class _Solution(Exact):
    def __init__(self, solver: Solver, sites: Sequence[Block]) -> None:
        self.solver, self.form, self.sites = solver, solver.form, sites
        self.mode = MAX if self.form.task == "max" else SCALED
        self.numbers = self._numbers()
        if self.mode == MAX:
            self._best = self._backtrack(np.zeros((self.form.batch, len(solver.sizes), 1)))[0]
        else:
            self.answers = self._propagate()

    @cached_property
    def _max_marginals(self) -> Floats:
        return self._propagate().marginals + self.log_weight

    @cached_property
    def _counts(self) -> Floats:
        return self._propagate(counts=True).counts

    def marginals(self) -> Floats:
        marginals = self._max_marginals if self.mode == MAX else self.answers.marginals
        return marginals[:, : self.solver.offsets[self.solver.node_count]]

    def best(self) -> Integers:
        return self._best

    def sample(self, count: int, rng: Generator) -> Integers:
        return self._backtrack(rng.random((self.form.batch, len(self.solver.sizes), count)))

    def joint(self, query: int) -> Floats:
        return self._beliefs(len(self.form.tables) + query, self.form.queries[query])

    def cavity(self, site: int) -> Floats:
        beliefs = self._beliefs(len(self.form.tables) + len(self.form.queries) + site, self.form.sites[site])
        with np.errstate(divide="ignore"):
            return np.log(beliefs) if self.mode == SCALED else beliefs

    def counts(self, table: int) -> Floats:
        start, weights = self.numbers.blocks[table, WEIGHTS], self.form.tables[table].log_weights
        return self._counts[start : start + weights.size].reshape(weights.shape)

    def _beliefs(self, block: int, scope: Scope) -> Floats:
        start, entries, rows = self.numbers.blocks[block, [ANSWERS, ENTRIES, ROWS]]
        beliefs = self.answers.beliefs[start : start + entries * self.form.batch * rows]
        return beliefs.reshape(*self._shape(scope), self.form.batch, rows)

    def _shape(self, scope: Scope) -> list[int]:
        return [int(self.solver.sizes[port[0]]) for port in scope]

    def _numbers(self) -> Numbers:
        form, nothing = self.form, SHARED[:0]
        queries = [Block(scope, np.zeros((*self._shape(scope), 1)), SHARED) for scope in form.queries]
        blocks = [*form.tables, *queries, *self.sites]
        fields: list[int] = []
        first, weights_at, shifts_at, which_at, answers_at = 0, 0, 0, 0, 0
        supports, supports_at = [nothing], 0
        for number, (nodes, log_weights, which) in enumerate(blocks):
            rows, distinct, (copies, chosen) = len(nodes[0]), log_weights.shape[-1], which.shape
            entries = log_weights.size // distinct
            fields += (first, rows, entries, distinct, weights_at, shifts_at, which_at)
            fields += (chosen if copies > 1 else 0, 1 if chosen > 1 else 0, answers_at)
            support = _support(log_weights) if entries >= SPARSE_ENTRIES and number < len(form.tables) else None
            fields += (0, 0) if support is None else (supports_at, support.shape[1])
            if support is not None:
                supports.append(support)
                supports_at += support.size
            first, weights_at, shifts_at = first + rows, weights_at + entries * distinct, shifts_at + distinct
            which_at += copies * chosen
            answers_at += entries * form.batch * rows if number >= len(form.tables) else 0
        self.belief_count, self.supports = answers_at, np.concatenate(supports, axis=None)
        numbers = Numbers(
            np.array(fields, np.intp).reshape(-1, 12),
            np.concatenate([nothing, *[block.which for block in blocks]], axis=None),
            np.concatenate([np.empty(0), *[block.log_weights for block in blocks]], axis=None),
            np.empty(shifts_at),
            np.empty(shifts_at),
            nothing if form.clamps is None else form.clamps,
        )
        kernels.shift_tables(numbers.blocks, numbers.weights, numbers.shifts, numbers.lows)
        np.exp(numbers.lows, out=numbers.lows)
        if self.mode == SCALED:
            np.exp(numbers.weights, out=numbers.weights)
        return numbers

    def _work(self) -> Work:
        found, sizes = self.solver.cliques, self.solver.sizes
        nodes = np.full((len(sizes), 4), -1, np.intp)
        nodes[:, kernels.STATES], nodes[:, kernels.STRIDE] = sizes, 0
        states, fields = int(sizes.max()), self.numbers.blocks.max(axis=0, initial=0)
        places = np.empty((2, max(16 * states, kernels.INNER, found.largest // 16, fields[kernels.LISTED])), np.intp)
        sums = np.empty((2, max(states, fields[ENTRIES], found.largest)))
        up, down = np.empty((2, found.tree.slots[-1]))
        listed, lows = np.zeros(32, np.intp)[16:17], np.empty((len(found.tree.own), 3))
        return Work(nodes, self.supports, listed, places, np.empty(found.scratch), sums, up, down, lows)

    def _propagate(self, counts: bool = False) -> Answers:
        offsets, counted = self.solver.offsets, len(self.numbers.weights) if counts else 0
        marginals = np.empty((self.form.batch, offsets[-1]))
        answers = Answers(offsets, marginals, np.zeros(self.belief_count), np.zeros(counted))
        if self._run(kernels.propagate, lambda: answers, self.solver.threaded and not counts):
            return answers
        self.mode = LOG
        self.numbers = self._numbers()
        return self._propagate(counts)

    def _backtrack(self, uniforms: Floats) -> Integers:
        """(count, batch, nodes). Nothing underflows: this is a maximum, or the same sum has been done before."""
        states, count = np.empty(uniforms.shape, np.intp), uniforms.shape[-1]

        def choices() -> Choices:
            waiting = np.empty(self.solver.cliques.largest, np.intp)
            return Choices(states, uniforms, np.empty(count), waiting, np.empty(count, np.intp))

        self._run(kernels.backtrack, choices, self.solver.threaded)
        return states[:, : self.solver.node_count].transpose(2, 0, 1)

    def _run(self, kernel: Callable[..., Any], output: Callable[[], Answers | Choices], threaded: bool) -> bool:
        """Run a kernel on all copies. False if it underflowed."""
        factors, tree = self.solver.cliques[:2]

        def stretch(start: int, stop: int) -> tuple[float, int, int]:
            return kernel(self.mode, factors, tree, self.numbers, self._work(), output(), start, stop)

        ends = split(stretch, self.form.batch) if threaded else [stretch(0, self.form.batch)]
        for _, status, copy in ends:
            if status == UNDERFLOW:
                return False
            if status != FINE:
                raise Impossible(copy, status if status < self.solver.node_count else None)
        self.log_weight = sum(log_weight for log_weight, _, _ in ends)
        return True


def _support(log_weights: Floats) -> Integers | None:
    """(ports, entries): the states that some table of a block allows, if they are few."""
    allowed = log_weights.max(axis=-1) > -np.inf
    return np.array(allowed.nonzero()) if 0 < np.count_nonzero(allowed) <= SPARSE_SHARE * allowed.size else None


def _bytes(found: Cliques) -> int:
    """That one thread works in."""
    return 8 * (2 * int(found.tree.slots[-1]) + found.scratch + 2 * found.largest)
