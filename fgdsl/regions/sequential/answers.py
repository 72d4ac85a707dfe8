"""Sums up the components of a step into the answers to its questions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy import special

from fgdsl.arrays import MEMORY_LIMIT, Array, Floats, Integers
from fgdsl.errors import InferenceError
from fgdsl.kernels import kernel
from fgdsl.regions.sequential.components import Components, filled
from fgdsl.regions.sequential.factors import Factor, Predict, Query, Variable
from fgdsl.regions.sequential.timeline import Placed, Timeline
from fgdsl.rules import distributions, normal
from fgdsl.rules.messages import Marginal

DRAWS, FEWEST_DRAWS = 4096, 128  # quasi-random ones from the Gaussians of a step, and from each of them


class Answers:
    """For each row of each question: probabilities, or means and covariances along the last axis."""

    def __init__(self, factors: Sequence[Factor]) -> None:
        questions = [factor for factor in factors if isinstance(factor, Predict)]
        self.first = {q: np.zeros((len(q.time), *((q.states,) if q.states else q.own or (1,)))) for q in questions}
        self.second = {q: np.zeros(a.shape + a.shape[-1:]) for q, a in self.first.items() if not q.states}
        self.listed = {q: np.empty(len(q.time), object) for q in questions if q.lists_values}
        self.rng = np.random.default_rng(0)
        self.most_averaged = DRAWS // 8  # components, beyond which each gets only one random pair of draws
        self.is_random = False

    def record(self, rows: Sequence[tuple[Placed, int]], belief: Components, weights: Floats) -> None:
        """`weights` add up to 1."""
        for placed, row in rows:
            question = placed.factor
            if not isinstance(question, Query):
                self._predict(placed, row, *self._cloud(placed, row, belief, weights))
                continue
            (variable, slots), first = placed.arguments[0], self.first[question][row]
            slots = slots[row : row + 1].ravel()
            if question.states:
                first[:] = np.bincount(belief.points[slots[0]].astype(np.intp), weights, question.states)
            elif variable and variable.is_gaussian:
                _moments(weights, belief.mean.T.copy(), slots, first, self.second[question][row])
                self.second[question][row] += np.einsum("k,kij->ij", weights, belief.cov[:, slots[:, None], slots])
            else:
                _moments(weights, belief.points, slots, first, self.second[question][row])

    def keep(self, step: int, paths: Components) -> None:
        """Takes joint draws of a step's elements."""

    def _cloud(self, placed: Placed, row: int, belief: Components, weights: Floats) -> tuple[list[Any], Floats]:
        """Arguments for a row's function, and their weights (draws, K)."""
        slots = placed.inputs[row]
        if not len(slots):
            return list(belief.arguments(placed, row)), weights[None]
        if len(belief) <= self.most_averaged:
            white = _white(len(slots), max(DRAWS >> (len(belief) - 1).bit_length(), FEWEST_DRAWS))[:, None]
        else:
            self.is_random = True
            white = np.multiply.outer([1, -1], self.rng.standard_normal((len(belief), len(slots))))
        inputs = belief.mean[:, slots] + np.matvec(belief.sigma_points(slots)[0], white)
        return list(belief.arguments(placed, row, inputs)), filled(weights / len(white), inputs.shape[:-1])

    def _predict(self, placed: Placed, row: int, arguments: list[Any], weights: Floats) -> None:
        question, held = placed.factor, weights > 0
        first, chosen = self.first[question][row], weights[held]
        if question.states:
            table = question.function(np.arange(question.states)[:, None, None], *arguments)
            first[:] = np.exp(np.broadcast_to(table, (question.states, *weights.shape))[:, held]) @ chosen
            return
        law, length = question.function(*arguments), first.shape[-1]
        mean, var = law.moments()
        mean = np.broadcast_to(mean, weights.shape + question.own)
        if question.lists_values:
            self.listed[question][row] = _tally(mean[held].reshape(len(chosen), -1), chosen)
        cov = law.covariance() if question.own and not isinstance(law, distributions.Normal) else None
        if isinstance(law, distributions.Normal) and question.own:
            certain = Marginal(mean, np.zeros(length), lambda: np.zeros((length, length)))
            given = normal.forward(certain, law.noise, None if question.seen is None else question.seen[row])
            mean, cov = given.mean, given.cov()
        if cov is None:
            cov = np.asarray(var)[(..., None) if question.own else (..., None, None)] * np.eye(length)
        mean = mean[held].reshape(len(chosen), *first.shape)
        first[...] = np.tensordot(chosen, mean, 1)
        cov = np.broadcast_to(cov, (*weights.shape, *first.shape, length))[held]
        spread = (mean - first)[..., None] * (mean - first)[..., None, :]
        self.second[question][row] = np.tensordot(chosen, cov + spread, 1)


class Quantiles(Answers):
    """Answers some questions with quantiles."""

    def __init__(self, questions: Sequence[Predict], levels: Sequence[float]) -> None:
        super().__init__(questions)
        self.levels, self.found = levels, {q: np.zeros((len(levels), *own.shape)) for q, own in self.first.items()}

    def record(self, rows: Sequence[tuple[Placed, int]], belief: Components, weights: Floats) -> None:
        for placed, row in (each for each in rows if each[0].factor in self.found):
            question = placed.factor
            arguments, cloud = self._cloud(placed, row, belief, weights)
            values = question.function(*arguments)
            if not isinstance(question, Query):
                cloud = np.broadcast_to(cloud, (math.ceil(DRAWS / cloud.size), *cloud.shape))
                values = values.draw(self.rng, cloud.shape + question.own)
            columns = filled(values, cloud.shape + question.own).reshape(cloud.size, -1).T
            for found, level in zip(self.found[question][:, row], self.levels, strict=True):
                found.flat = [_quantile(column.copy(), cloud.flatten(), level) for column in columns]


class Paths(Answers):
    """Joint draws of all elements."""

    def __init__(self, timeline: Timeline, count: int, rng: Generator) -> None:
        super().__init__([])
        if 8 * len(timeline.first) * count > MEMORY_LIMIT:
            raise InferenceError(f"{count:,} draws of the whole chain are too many for memory")
        self.timeline, self.count, self.rng = timeline, count, rng
        self._values, self._chosen = np.zeros((len(timeline.first), count)), np.empty(0, np.intp)
        order = np.argsort(timeline.first)
        self._born = np.split(order, np.searchsorted(timeline.first[order], np.arange(timeline.steps)))[1:]

    def record(self, rows: Sequence[tuple[Placed, int]], belief: Components, weights: Floats) -> None:
        pass

    def keep(self, step: int, paths: Components) -> None:
        if self.timeline.closes[step]:
            self._chosen = self.rng.permutation(max(self.count, len(paths)))[: self.count] % len(paths)
        for element in self._born[step]:
            values = paths.mean.T if self.timeline.is_gaussian[element] else paths.points
            self._values[element] = values[self.timeline.slot[element], self._chosen]

    def of(self, variable: Variable) -> Array:
        values = np.moveaxis(self._values[self.timeline.numbers(variable.whole())], -1, 0)
        return values if variable.states is None else values.astype(np.intp)


def _tally(values: Floats, weights: Floats) -> list[tuple[Any, Any]]:
    """For each column, the values that occur and their weights."""
    found = (np.unique(column, return_inverse=True) for column in values.T)
    return [(distinct, np.bincount(which, weights)) for distinct, which in found]


@lru_cache(16)
def _white(size: int, count: int) -> Floats:
    """Evenly spread normal points, whose mean and covariance are exact."""
    from scipy.stats import qmc

    count = max(count, 4 << size.bit_length())
    points = special.ndtri(qmc.Sobol(size, scramble=False).random(count) + 0.5 / count)
    return np.asarray(np.linalg.solve(np.linalg.cholesky(points.T @ points / count), points.T).T)


@kernel
def _quantile(values: Floats, weights: Floats, level: float) -> float:
    """The least value with that share of the weight up to it, by selection. Both arrays are overwritten."""
    count, wanted = 0, 0.0
    for k in range(len(values)):
        values[count], weights[count], wanted = values[k], weights[k], wanted + level * weights[k]
        count += weights[count] > 0
    while True:
        pivot, below, at, kept = values[count // 2], 0.0, 0.0, 0
        for k in range(count):
            below += weights[k] * (values[k] < pivot)
            at += weights[k] * (values[k] == pivot)
        if below < wanted <= below + at:
            return pivot
        side = -1.0 if wanted <= below else 1.0
        wanted -= (below + at) * (side > 0)
        for k in range(count):
            values[kept], weights[kept] = values[k], weights[k]
            kept += side * (values[k] - pivot) > 0
        if not kept:
            return pivot
        count = kept


@kernel
def _moments(weights: Floats, values: Floats, slots: Integers, mean: Floats, cov: Floats) -> None:
    for i in range(len(slots)):
        one, total = values[slots[i]], 0.0
        for k in range(len(weights)):
            total += weights[k] * (one[k] - one[0])
        mean[i] = centre = one[0] + total
        for j in range(i + 1):
            other, other_centre, total = values[slots[j]], mean[j], 0.0
            for k in range(len(weights)):
                total += weights[k] * (one[k] - centre) * (other[k] - other_centre)
            cov[i, j] = cov[j, i] = total
