"""The chain back end: a square-root filter and smoother over whichever elements are in play.

The form becomes small operations (`chain_batches`), put in an order that holds few elements at once (`chain_order`,
`chain_schedule`). A forward pass runs them (`chain_filter`) and a backward pass undoes it (`chain_smoother`).
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fgdsl.arrays import MEMORY_LIMIT, Floats
from fgdsl.errors import InferenceError
from fgdsl.regions.gaussian import chain_filter, chain_order, chain_scalar, chain_schedule, chain_smoother
from fgdsl.regions.gaussian.belief import Improper, Sites
from fgdsl.regions.gaussian.chain_batches import (
    OBSERVE,
    SITE,
    Batch,
    Elements,
    Factor,
    Unsuitable,
    is_timed,
    lower,
    projection_of,
)
from fgdsl.regions.gaussian.chain_smoother import Results
from fgdsl.regions.gaussian.chain_sources import CONTRADICTED, FOOTER, IMPROPER, TAPE_FULL
from fgdsl.regions.gaussian.chain_vectors import aligned
from fgdsl.regions.gaussian.factors import Form, Observation, Port, Query
from fgdsl.rules.messages import Marginal, Moments

# Flops per row: fixed, per element read, and per square of the number of elements held.
ROW_COST, READ_COST, WIDTH_COST = 200, 10, 20
SCALAR_ROW_COST = 50


def prepare(form: Form, budget: float, filtering: bool = False) -> ChainSolver | None:
    """None if one solve would take more than `budget` flops, or too much memory."""
    factors: list[Factor] = [*form.definitions, *form.observations, *form.ports, *form.queries]
    cost, memory = _least_needs(factors)
    if cost > budget or memory + 48 * form.size > MEMORY_LIMIT or len(factors) >= 1 << 15:
        return None
    try:
        solver = ChainSolver(form, filtering and any(map(is_timed, factors)))
    except Unsuitable:
        return None
    return solver if solver.cost <= budget and memory + solver.memory <= MEMORY_LIMIT else None


def _least_needs(factors: list[Factor]) -> tuple[float, float]:
    """The flops and bytes that these factors need in any order, from their shapes alone."""
    cost = memory = 0.0
    for factor in factors:
        linear = projection_of(factor)
        reads = sum(term.positions.shape[-1] for term in linear.terms)
        shared = sum(term.positions.size for term in linear.terms if term.positions.size == term.positions.shape[-1])
        is_vector = factor.vector if isinstance(factor, Query) else not isinstance(factor, Port) and factor.noise.full
        rows = linear.shape[-1] if is_vector and linear.shape else 1
        width = max(rows, min(shared, linear.size))
        cost += linear.size * (SCALAR_ROW_COST + READ_COST * max(reads - 1, 0) + WIDTH_COST / 3 * (width**2 - 1))
        memory += linear.size * 24 * (reads + rows)
    return cost, memory


class ChainSolver:
    name = "chain"
    exact = True

    def __init__(self, form: Form, filtering: bool) -> None:
        elements = Elements(form.variables)
        self.filtering = filtering
        self.batches, order = chain_order.arrange(lower(form, elements, filtering), elements, filtering)
        self.operations = chain_schedule.pack(self.batches)
        definer = chain_schedule.definers(self.batches, len(order))
        self.sequence = chain_schedule.as_early_as_possible(self.batches, self.operations, definer, order)
        self.times = np.empty(0, np.intp)
        if filtering:
            wanted, self.times = chain_order.in_order_of_time(self.sequence, self.batches, elements, order)
            self.sequence, _ = chain_schedule.with_parents_first(wanted, self.operations, definer)
        self.slots = slots = chain_schedule.allot(self.sequence, self.operations, definer)
        self.numbers = chain_schedule.numbers(self.batches)
        is_single = slots.width <= 1 and not filtering and definer[1:].min(initial=0) >= 0
        self.is_scalar = is_single and all(map(chain_scalar.serves, self.batches))
        self.places, self.result_sizes = _places(self.batches)

        rows = sum(len(batch) * batch.rows for batch in self.batches)
        stride = chain_filter.stride_for(slots.width)
        self.tape_length = int(3 * slots.load + 4 * FOOTER * rows + 16 * slots.total * (stride + FOOTER))
        self.tape = np.empty(0)
        self.memory = 0 if self.is_scalar else 8 * (self.tape_length + 4 * stride * stride)
        self.cost = SCALAR_ROW_COST * rows if self.is_scalar else ROW_COST * rows + WIDTH_COST * slots.squared_load
        self.detail = f"{len(self.sequence):,} steps, state width {slots.width}"

    def solve(self, sites: Sites) -> ChainBelief:
        ported = [batch for batch in self.batches if batch.kind == SITE]
        parameters = np.zeros((2, sum(map(len, ported))))
        for port, site in sites.items():
            if port in self.places:
                parameters[0, self.places[port][0]], parameters[1, self.places[port][0]] = site
        solve = self._solve_scalar if self.is_scalar else self._solve
        return ChainBelief(self.places, *solve(parameters))

    def _new_results(self) -> Results:
        rows, entries = self.result_sizes
        return Results(np.empty(rows), np.empty(rows), np.empty(entries))

    def _solve_scalar(self, sites: Floats) -> tuple[float, Results, Results]:
        results = self._new_results()
        arguments = self.sequence, self.operations.layouts, self.operations.batch, self.numbers, sites, *results[:2]
        log_normaliser = chain_scalar.forward(*arguments)
        if log_normaliser == math.inf:
            raise Improper
        chain_scalar.backward(*arguments)
        return log_normaliser, results, results

    def _solve(self, sites: Floats) -> tuple[float, Results, Results]:
        log_normaliser, tape = self._filter(sites)

        def smooth(filtering: bool) -> Results:
            results = self._new_results()
            if results.means.size:
                chain_smoother.run(tape, chain_filter.stride_for(self.slots.width), sites.size > 0, filtering, results)
            return results

        timed = smooth(self.filtering)
        return log_normaliser, timed, smooth(False) if self.filtering and not all(map(is_timed, self.places)) else timed

    def _filter(self, sites: Floats) -> tuple[float, Floats]:
        noiseless = any(batch.kind == OBSERVE and not batch.noise.all() for batch in self.batches)
        while True:
            if len(self.tape) < self.tape_length:
                self.tape = aligned(self.tape_length)
            plan = self.sequence, self.operations, self.slots
            tally = chain_filter.run(*plan, self.numbers, sites, self.times, self.tape, noiseless)
            if tally["status"] != TAPE_FULL:
                break
            self.tape_length *= 2
        if tally["status"] == IMPROPER:
            raise Improper
        if tally["status"] == CONTRADICTED:
            culprit = self.batches[self.operations.batch[tally["culprit"]]].factor
            assert isinstance(culprit, Observation)
            raise InferenceError(f"{culprit.label} has no noise, and contradicts the rest of the model and the data")
        return float(tally["log_normaliser"]), self.tape[: tally["written"]]


def _places(batches: list[Batch]) -> tuple[dict[Factor, tuple[slice, slice]], tuple[int, int]]:
    """Where each port's and query's rows and covariances are among the results, and how many there are of both."""
    places, rows, entries = {}, 0, 0
    for batch in batches:
        own_rows, own_entries = (len(batch) * size for size in chain_schedule.result_sizes(batch))
        if own_rows and batch.factor is not None:
            places[batch.factor] = slice(rows, rows + own_rows), slice(entries, entries + own_entries)
        rows, entries = rows + own_rows, entries + own_entries
    return places, (rows, entries)


@dataclass(frozen=True, eq=False)
class ChainBelief:
    places: dict[Factor, tuple[slice, slice]]
    log_normaliser: float
    timed: Results
    untimed: Results  # differs only when filtering

    def cavity(self, port: Port) -> Moments:
        return Moments(*self._results(port)[:2])

    def marginal(self, query: Query) -> Marginal:
        means, variances, covariances = self._results(query)
        shape = query.projection.shape

        def cov() -> Floats:
            return (covariances if covariances.size else variances).reshape(shape + shape[-1:])

        return Marginal(means.reshape(shape), variances.reshape(shape), cov)

    def _results(self, factor: Port | Query) -> Results:
        rows, entries = self.places[factor] if factor.projection.size else (slice(0), slice(0))
        means, variances, covariances = self.timed if is_timed(factor) else self.untimed
        return Results(means[rows], variances[rows], covariances[entries])
