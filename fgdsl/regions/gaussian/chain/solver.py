"""A form's schedule, and the choice among the passes that run it."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fgdsl.arrays import MEMORY_LIMIT, Floats, aligned
from fgdsl.caching import cached_property
from fgdsl.errors import InferenceError
from fgdsl.regions.gaussian.belief import Improper, Sites
from fgdsl.regions.gaussian.chain import (
    continuation,
    flats,
    inputs,
    ordering,
    root_filter,
    root_smoother,
    scalar,
    schedule,
)
from fgdsl.regions.gaussian.chain.batches import OBSERVE, Batch, Elements, Unsuitable, is_timed, lower
from fgdsl.regions.gaussian.chain.root_smoother import Results
from fgdsl.regions.gaussian.chain.root_sources import CONTRADICTED, FOOTER, IMPROPER, TAPE_FULL
from fgdsl.regions.gaussian.factors import Factor, Form, Observation, Port, Query, projection_of
from fgdsl.rules.messages import Marginal, Moments

# Flops per row: fixed, per element read, and per square of the number of elements held.
ROW_COST, READ_COST, WIDTH_COST = 200, 10, 20
SCALAR_ROW_COST = 50
LONG = 2e7  # flops, from which on the covariance form is tried
START = 32  # it leaves one operation in so many, and a few steps more, to the square-root form


def prepare(form: Form, budget: float, filtering: bool = False) -> ChainSolver | None:
    """None if one solve would take more than `budget` flops, or too much memory."""
    factors = form.factors
    cost, memory = _least_needs(factors)
    if cost > budget or memory + 48 * form.size > MEMORY_LIMIT or len(factors) >= 1 << 15:
        return None
    try:
        solver = ChainSolver(form, filtering and any(map(is_timed, factors)))
    except Unsuitable:
        return None
    return solver if solver.cost <= budget and memory + solver.memory <= MEMORY_LIMIT else None


def _least_needs(factors: Sequence[Factor]) -> tuple[float, float]:
    """The flops and bytes that these factors need in any order, from their shapes alone."""
    cost = memory = 0.0
    for factor in factors:
        linear = projection_of(factor)
        reads = linear.reads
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
        form, self._log_scale = (form, 0.0) if filtering else flats.defined(form)
        form = inputs.absorb(form)
        elements = Elements(form.variables)
        self.filtering = filtering
        batches = lower(form, elements, filtering)
        self._arrangement = ordering.arrange(batches, elements, filtering)
        batches, order = self._arrangement.applied(batches)
        self.operations = schedule.pack(batches)
        self._definer = schedule.definers(batches, len(order))
        self.sequence = schedule.as_early_as_possible(batches, self.operations, self._definer, order)
        self.times = np.empty(0, np.intp)
        if filtering:
            wanted, self.times = ordering.in_order_of_time(self.sequence, batches, elements, order)
            self.sequence, _ = schedule.with_parents_first(wanted, self.operations, self._definer)
        self._tapes, self._cancels = _Tapes(), False
        self._bind(batches)

        rows = sum(len(batch) * batch.rows for batch in batches)
        width, self.memory, self.cost = 1, 0, float(SCALAR_ROW_COST * rows)
        if not self.is_scalar:
            width = self.slots.width
            self.memory = 8 * (self._tape_length(1.0) + 4 * root_filter.stride_for(width) ** 2)
            self.cost = ROW_COST * rows + WIDTH_COST * self.slots.squared_load
        self.detail = f"{len(self.sequence):,} steps, state width {width}"

    def renewed(self, form: Form) -> ChainSolver | None:
        """Keeps the schedule, if that fits."""
        form, log_scale = flats.defined(form)
        form = inputs.absorb(form)
        elements = Elements(form.variables)
        if self.filtering or elements.count != len(self._arrangement.order):
            return None
        batches, _ = self._arrangement.applied(lower(form, elements, False))
        if len(batches) != len(self.batches) or not all(map(Batch.fits, batches, self.batches)):
            return None
        solver = copy.copy(self)
        solver.operations = self.operations._replace(layouts=schedule.layouts(batches))
        solver._log_scale = log_scale
        solver._bind(batches)
        return solver

    def _bind(self, batches: list[Batch]) -> None:
        self.batches, self.numbers = batches, schedule.numbers(batches)
        self.places, self.result_sizes = _places(batches)
        has_scalars = not self.filtering and all(map(scalar.serves, batches))
        self.is_scalar = has_scalars and scalar.holds_one(self.sequence, self.operations)

    @cached_property
    def slots(self) -> schedule.Slots:
        return schedule.allot(self.sequence, self.operations, self._definer)

    def solve(self, sites: Sites) -> ChainBelief:
        ends = [rows.stop for asker, (rows, _) in self.places.items() if isinstance(asker, Port)]
        parameters = np.zeros((2, max(ends, default=0)))  # each site at the place of its cavity
        for port, site in sites.items():
            if port in self.places:
                parameters[0, self.places[port][0]], parameters[1, self.places[port][0]] = site
        if self.is_scalar:
            belief = self._by_scalars(parameters)
        else:
            belief = self._by_covariances(parameters) or self._by_square_roots(parameters)
        belief.log_normaliser += self._log_scale
        return belief

    def _new_results(self) -> Results:
        rows, entries = self.result_sizes
        return Results(np.empty(rows), np.empty(rows), np.empty(entries))

    def _by_scalars(self, sites: Floats) -> ChainBelief:
        results = self._new_results()
        log_normaliser = scalar.run(self.sequence, self.operations, self.numbers, sites, *results[:2])
        if log_normaliser == math.inf:
            raise Improper
        return ChainBelief(self.places, log_normaliser, results, results)

    def _by_covariances(self, no_sites: Floats) -> ChainBelief | None:
        """Square roots for the start of the sequence, and covariances for the rest."""
        width, load = self.slots.width, self.slots.squared_load
        start = len(self.sequence) // START + 16 * width
        is_steady = len(self.sequence) * (width**2 - 16) <= 8 * load  # or most of the matrix would lie idle
        if self.cost < LONG or 2 * start > len(self.sequence) or not is_steady:
            return None
        if self.filtering or self._cancels or not all(map(continuation.serves, self.batches)):
            return None
        tally, means, loadings = self._filter(no_sites, start)
        if tally["flats"]:
            return None
        results = self._new_results()
        passes = continuation.Passes(self.batches, self.operations, self.slots, self._tapes.of, results)
        later = passes.run(self.sequence[start:], means, loadings)
        if later is None:
            self._cancels = True  # and will again under a renewed solver's similar numbers
            return None
        self._smooth(tally, False, False, results, later.mean, later.covariance)
        return ChainBelief(self.places, float(tally["log_normaliser"]) + later.log_normaliser, results, results)

    def _by_square_roots(self, sites: Floats) -> ChainBelief:
        tally = self._filter(sites, len(self.sequence)).tally
        timed = untimed = self._smooth(tally, sites.size > 0, self.filtering, self._new_results())
        if self.filtering and not all(map(is_timed, self.places)):
            untimed = self._smooth(tally, sites.size > 0, False, self._new_results())
        return ChainBelief(self.places, float(tally["log_normaliser"]), timed, untimed)

    def _tape_length(self, share: float) -> int:
        """An estimate, for this share of the sequence."""
        rows = sum(len(batch) * batch.rows for batch in self.batches)
        margin = 16 * (self.slots.width + 2) * (root_filter.stride_for(self.slots.width) + FOOTER)
        return int(share * (3 * self.slots.load + 4 * FOOTER * rows)) + margin

    def _filter(self, sites: Floats, count: int) -> root_filter.Filtered:
        noiseless = any(batch.kind == OBSERVE and not batch.noise.all() for batch in self.batches)
        plan, length = (
            (self.sequence[:count], self.operations, self.slots),
            self._tape_length(count / len(self.sequence)),
        )
        while True:
            tape = self._tapes.of("roots", length)
            filtered = root_filter.run(*plan, self.numbers, sites, self.times, tape, noiseless)
            if (status := filtered.tally["status"]) != TAPE_FULL:
                break
            length = 2 * len(tape)
        if status == IMPROPER:
            raise Improper
        if status == CONTRADICTED:
            culprit = self.batches[self.operations.batch[filtered.tally["culprit"]]].factor
            assert isinstance(culprit, Observation)
            raise InferenceError(
                f"{culprit.label} has no noise, and contradicts the rest of the model and the data; if it agrees with"
                " them, rounding has grown from step to step, and a little noise will stop that"
            )
        return filtered

    def _smooth(self, tally: Any, has_sites: bool, filtering: bool, results: Results, *last: Floats) -> Results:
        if results.means.size:
            tape, stride = self._tapes["roots"][: tally["written"]], root_filter.stride_for(self.slots.width)
            root_smoother.run(tape, stride, has_sites, filtering, results, *last)
        return results


class _Tapes(dict[str, Floats]):
    """Memory that one solve after another reuses, since touching fresh pages is dear."""

    def of(self, name: str, length: int) -> Floats:
        if name not in self or len(self[name]) < length:
            self[name] = aligned(length)
        return self[name]


def _places(batches: list[Batch]) -> tuple[dict[Factor, tuple[slice, slice]], tuple[int, int]]:
    """Where each port's and query's rows and covariances are among the results, and how many there are of both."""
    places, rows, entries = {}, 0, 0
    for batch in batches:
        own_rows, own_entries = (len(batch) * size for size in schedule.result_sizes(batch))
        if batch.answers and batch.factor:
            places[batch.noise_query or batch.factor] = (
                slice(rows, rows + own_rows),
                slice(entries, entries + own_entries),
            )
        rows, entries = rows + own_rows, entries + own_entries
    return places, (rows, entries)


@dataclass(eq=False)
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
