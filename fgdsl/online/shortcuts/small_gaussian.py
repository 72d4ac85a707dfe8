"""A small linear-Gaussian region, laid out once as a table whose numbers each batch overwrites.

A row is an offset, plus a weighted sum of other rows, plus noise. The carried elements come first, then the other
unknowns and the observations, and last the queries.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate
from typing import Any

import numpy as np

from fgdsl.arrays import EPSILON, Floats, Integers
from fgdsl.kernels import kernel
from fgdsl.online.blocks import GaussianBlock
from fgdsl.online.shortcuts.residual import Fill, Unfit
from fgdsl.regions.gaussian.factors import Definition, Observation, Query
from fgdsl.regions.gaussian.linear import Linear, Variable, as_linear
from fgdsl.rules.messages import Marginal
from fgdsl.rules.normal import LOG_TWO_PI, NO_NOISE, Noise
from fgdsl.runtime.axes import Along
from fgdsl.runtime.beliefs import Real

MOST_WORK = 3_000_000  # multiplications, beyond which a whole run is as quick
VALUE, OFFSET, NOISE = range(3)  # the table's columns; the weights follow the noise
REDUNDANT = 1e-11  # an observation with less of its terms' variance left needs the care of a whole run
ROUNDING = 1e-26  # of a variance, relative to the squares of the terms that it came from


class Region:
    def __init__(
        self,
        factors: Sequence[Any],
        asked: Mapping[str, tuple[Query, Real]],
        block: GaussianBlock,
        moved: Sequence[Integers],
    ) -> None:
        """Each query comes with an earlier answer. `moved` holds the places of what is carried on."""
        if not len(block.mean) or not all(isinstance(factor, Definition | Observation | Query) for factor in factors):
            raise Unfit
        noisy = [factor for factor in factors if not isinstance(factor, Query)]
        projections = [_last(query.projection, like.shape) for query, like in asked.values()]
        means = [factor.mean for factor in noisy] + projections
        starts = list(accumulate((mean.size for mean in means), initial=len(block.mean)))
        self._carried, self._sources, count = starts[0], starts[len(noisy)], starts[-1]
        width = max(sum(term.positions.shape[-1] for term in mean.terms) for mean in means) if means else 0
        observed = sum(factor.mean.size for factor in noisy if isinstance(factor, Observation))
        if self._sources * (self._sources * (2 * observed + self._carried) + count * width) > MOST_WORK:
            raise Unfit
        span = max((factor.mean.shape[-1] for factor in noisy if factor.noise.full), default=1)
        self._table, self._reads = np.zeros((count, NOISE + span + width)), np.zeros((count, width), np.intp)
        self._table[:, VALUE] = np.nan
        self._spans = np.zeros(self._sources, np.intp)  # of each noise vector, at its first row
        self._spans[0] = self._carried
        row_of, self._kept = _numbered(factors, starts, block, moved)
        self.fills: dict[Any, Fill] = {}
        for factor, start in zip(noisy, starts, strict=False):
            rows = _Rows(self._table, self._reads, start, factor.mean, factor.noise, row_of)
            length = factor.mean.shape[-1] if factor.noise.full else 1
            self._spans[start : start + factor.mean.size : max(length, 1)] = length
            self.fills[factor], rows.is_ordered = rows.fill, isinstance(factor, Definition)
            rows.fill(value=getattr(factor, "value", None))
        self._answers = {}
        for name, projection, start in zip(asked, projections, starts[len(noisy) :], strict=False):
            _Rows(self._table, self._reads, start, projection, NO_NOISE, row_of)
            own = slice(start - self._sources, start - self._sources + projection.size)
            self._answers[name] = own, projection.shape, asked[name][1].vector
        self._order = self._ordered(starts, noisy)
        self._shapes = self._carried, (self._carried, self._carried), (2 + self._sources, count - self._sources)

    def advance(self, belief: Mapping[str, Floats]) -> tuple[float, dict[str, Floats], Floats]:
        spread = belief["spread"]
        before = np.ascontiguousarray(spread) if spread.ndim == 2 else np.diag(spread)
        mean, cov, found = map(np.empty, self._shapes)
        layout = self._table, self._reads, self._spans, self._order, self._kept
        return _advance(belief["mean"], before, *layout, mean, cov, found), {"mean": mean, "spread": cov}, found

    def answer(self, name: str, found: Floats, along: Sequence[Along]) -> Real:
        own, shape, vector = self._answers[name]

        def cov() -> Floats:
            loadings = found[2:, own].T.reshape(*shape, len(found) - 2)
            return loadings @ loadings.mT

        return Real(Marginal(found[0, own].reshape(shape), found[1, own].reshape(shape), cov), along, vector)

    def _ordered(self, starts: Sequence[int], noisy: Sequence[Definition | Observation]) -> Integers:
        """Each row after those that it reads."""
        defined, observed = (
            [row for n, each in enumerate(noisy) if isinstance(each, kind) for row in range(starts[n], starts[n + 1])]
            for kind in (Definition, Observation)
        )
        try:
            order = list(TopologicalSorter({row: self._reads[row].tolist() for row in defined}).static_order())
        except CycleError:  # through weights of zero
            raise Unfit from None
        return np.array([row for row in order if row >= self._carried] + observed, np.intp)


def _last(projection: Linear, shape: tuple[int, ...]) -> Linear:
    return projection[tuple(slice(size - n, None) for size, n in zip(projection.shape, shape, strict=True))]


def _numbered(
    factors: Sequence[Any], starts: Sequence[int], block: GaussianBlock, moved: Sequence[Integers]
) -> tuple[dict[Variable, Integers], Integers]:
    """The row of each unknown, or -1; and the rows that are carried on."""
    linears = (getattr(factor, part, None) for factor in factors for part in ("target", "mean", "projection"))
    variables = {term.variable for linear in linears if linear is not None for term in linear.terms}
    row_of = {variable: np.full(variable.size, -1, np.intp) for variable in variables}
    for factor, start in zip((f for f in factors if not isinstance(f, Query)), starts, strict=False):
        if isinstance(factor, Definition):
            ((variable, _, positions),) = factor.target.terms
            positions = np.broadcast_to(positions[..., 0], factor.mean.shape).ravel()
            row_of[variable][positions] = start + np.arange(len(positions))
    named, start, kept = {variable.name: variable for variable in variables}, 0, []
    if not named.keys() >= set(block.names):
        raise Unfit
    for name, old, new in zip(block.names, block.places, moved, strict=True):
        rows = row_of[named[name]].reshape(named[name].shape)
        rows[*old] = np.arange(start, start := start + old.shape[1]).reshape(np.shape(rows[*old]))
        kept.append(np.ravel(rows[*new]))
    if (np.concatenate(kept) < 0).any():
        raise Unfit
    return row_of, np.concatenate(kept)


class _Rows:
    """One factor's part of the table."""

    def __init__(
        self, table: Floats, reads: Integers, start: int, mean: Linear, noise: Noise, row_of: dict[Variable, Integers]
    ) -> None:
        def view(array: Any, columns: int | slice) -> Any:
            part = array[start : start + mean.size, columns]
            return part.reshape(mean.shape + part.shape[1:], copy=False)

        self.is_ordered = False  # the order of the rows depends on what it reads
        self._value, self._offset = view(table, VALUE), view(table, OFFSET)
        self._noise = view(table, slice(NOISE, NOISE + mean.shape[-1]) if noise.full else NOISE)
        ends = list(accumulate((term.positions.shape[-1] for term in mean.terms), initial=0))
        weights = table[:, table.shape[1] - reads.shape[1] :]
        spans = map(slice, ends, ends[1:])
        self._terms = [
            (view(weights, own), view(reads, own), term.positions.shape)
            for own, term in zip(spans, mean.terms, strict=True)
        ]
        self._row_of, self._positions = row_of, [b""] * len(mean.terms)
        self.fill(mean=mean, noise=noise)

    def fill(self, value: Any = None, mean: Any = None, noise: Noise | None = None) -> None:
        if value is not None:
            self._value[...] = value
        if noise is not None:
            self._noise[...] = noise.spread
        if mean is None:
            return
        mean = as_linear(mean)
        self._offset[...] = mean.offset
        for number, (variable, coefficients, positions) in enumerate(mean.terms):
            weights, reads, shape = self._terms[number]
            if positions.shape != shape:
                raise Unfit
            if (marks := positions.tobytes()) != self._positions[number]:
                rows = self._row_of[variable][positions]
                if self.is_ordered or (rows < 0).any():
                    raise Unfit
                reads[...], self._positions[number] = rows, marks
            weights[...] = coefficients


@kernel
def _advance(
    mean: Floats,
    cov: Floats,
    table: Floats,
    reads: Integers,
    spans: Integers,
    order: Integers,
    kept: Integers,
    new_mean: Floats,
    new_cov: Floats,
    found: Floats,
) -> float:
    """Writes each row as a mean and loadings on standard normal sources, and projects the observed rows out of all.

    A query's column of `found` gets its mean, its variance and its loadings.
    """
    carried, sources, weights = len(mean), len(spans), table.shape[1] - reads.shape[1]
    means, loadings, scales = np.zeros(len(table)), np.zeros((len(table), sources)), np.zeros(len(table))
    total = 0.0  # of all numbers; not finite if one of them is not
    for row in range(len(table)):
        means[row] = mean[row] if row < carried else table[row, OFFSET]
        for column in range(OFFSET, table.shape[1]):
            total += abs(table[row, column])
    for row in range(sources):
        if spans[row]:
            _root(table if row else cov, row, NOISE if row else 0, spans[row], loadings, scales)
    for row in range(sources):
        scales[row] = _dot(loadings, row, row)
    for row in order:
        _add_terms(row, table, weights, reads, means, loadings, scales)
    log_evidence = 0.0
    for seen in range(carried, sources):
        if np.isnan(table[seen, VALUE]):
            continue
        variance, error = _dot(loadings, seen, seen), table[seen, VALUE] - means[seen]
        if not variance > REDUNDANT * scales[seen] + ROUNDING * means[seen] ** 2:
            return math.nan
        log_evidence -= (LOG_TWO_PI + math.log(variance) + error * error / variance) / 2
        for row in range(sources):
            if row != seen:
                gain = _dot(loadings, row, seen) / variance
                means[row] += gain * error
                for k in range(sources):
                    loadings[row, k] -= gain * loadings[seen, k]
    for row in range(len(table)):
        if row >= sources:
            _add_terms(row, table, weights, reads, means, loadings, scales)
        variance = _dot(loadings, row, row)
        total += abs(means[row]) + variance
        if variance < ROUNDING * scales[row]:
            variance = 0.0
            for k in range(sources):
                loadings[row, k] = 0.0
        if row >= sources:
            found[0, row - sources], found[1, row - sources] = means[row], variance
            for k in range(sources):
                found[2 + k, row - sources] = loadings[row, k]
    for i in range(carried):
        new_mean[i] = means[kept[i]]
        for j in range(i + 1):
            new_cov[i, j] = new_cov[j, i] = _dot(loadings, kept[i], kept[j])
    return log_evidence if total < math.inf else math.nan


@kernel
def _dot(rows: Floats, one: int, other: int) -> float:
    total = 0.0
    for k in range(rows.shape[1]):
        total += rows[one, k] * rows[other, k]
    return total


@kernel
def _add_terms(
    row: int, table: Floats, weights: int, reads: Integers, means: Floats, loadings: Floats, scales: Floats
) -> None:
    for n in range(reads.shape[1]):
        weight, read = table[row, weights + n], reads[row, n]
        if weight != 0:
            means[row] += weight * means[read]
            scales[row] += weight * weight * scales[read]
            for k in range(loadings.shape[1]):
                loadings[row, k] += weight * loadings[read, k]


@kernel
def _root(matrix: Floats, start: int, column: int, size: int, loadings: Floats, left: Floats) -> None:
    """A pivoted Cholesky factor of the covariance at `matrix[start, column]`, at `loadings[start, start]`."""
    for i in range(size):
        left[start + i] = matrix[start + i, column + i]
    for k in range(start, start + size):
        pivot, largest = -1, 2 * size * EPSILON
        for i in range(start, start + size):
            variance = matrix[i, column + i - start]
            if left[i] > largest * variance:
                pivot, largest = i, left[i] / variance
        if pivot < 0:
            return
        root, left[pivot] = math.sqrt(left[pivot]), 0.0
        for i in range(start, start + size):
            if left[i] > 0:
                loadings[i, k] = (matrix[i, column + pivot - start] - _dot(loadings, i, pivot)) / root
                left[i] -= loadings[i, k] ** 2
        loadings[pivot, k] = root
