"""Laws with their unknown parameters averaged out. Each is itself a law, so that they nest."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy import special

from fgdsl.arrays import Array, Floats, Shape
from fgdsl.errors import InferenceError
from fgdsl.rules import interval, normal, piecewise, plates, quadrature
from fgdsl.rules.distributions import Law, Probit
from fgdsl.rules.messages import Marginal, Moments

DRAWS = 1 << 16  # for one row; many rows share the budget, down to FEWEST_DRAWS each
FEWEST_DRAWS = 1 << 12
BUDGET = 1 << 22


@dataclass
class Mixture(Law):
    """`law` varies along `leading` axes of cases, which `weights` weigh. Its values have `axes` axes of their own."""

    weights: Floats
    law: Law
    leading: int
    axes: int = 0

    def _average(self, values: Any, axes: int) -> Floats:
        weights = self.weights[(..., *[None] * axes)]
        return np.where(weights > 0, weights * values, 0.0).sum(axis=tuple(range(self.leading)))

    def log_density(self, value: Any) -> Floats:
        return np.log(self._average(np.exp(self.law.log_density(value)), 0))

    def moments(self) -> tuple[Any, Any]:
        means, variances = self.law.moments()
        mean = self._average(means, self.axes)
        return mean, self._average(variances + (means - mean) ** 2, self.axes)

    def covariance(self) -> Floats | None:
        within = self.law.covariance()
        if within is None or not self.axes:
            return None
        offsets = self.law.moments()[0] - self.moments()[0]
        return self._average(within + offsets[..., None] * offsets[..., None, :], self.axes + 1)

    def draw(self, rng: Generator, shape: Shape) -> Array:
        cases, plate = self.weights.shape[: self.leading], self.weights.shape[self.leading :]
        totals = np.cumsum(self.weights.reshape(math.prod(cases), *plate), axis=0)
        chosen = np.sum(totals < rng.random(plate) * totals[-1], axis=0)
        each = self.law.draw(rng, cases + shape).reshape(len(totals), *shape)
        return np.take_along_axis(each, chosen[(None, ..., *[None] * self.axes)], axis=0)[0]

    def support(self) -> Array:
        return self.law.support()


@dataclass
class _OnPlate(Law):
    """A law over rows, seen along the axes that those rows flatten."""

    law: Law
    plate: Shape

    def _spread(self, values: Any) -> Floats:
        return np.broadcast_to(values, math.prod(self.plate)).reshape(self.plate)

    def log_density(self, value: Any) -> Floats:
        return self._spread(self.law.log_density(value))

    def moments(self) -> tuple[Any, Any]:
        mean, variance = self.law.moments()
        return self._spread(mean), self._spread(variance)

    def draw(self, rng: Generator, shape: Shape) -> Array:
        return self._spread(self.law.draw(rng, (math.prod(self.plate),)))

    def support(self) -> Array:
        return self.law.support()


@dataclass
class _Integrated(Law):
    belief: Moments
    cuts: Floats | None
    law: Callable[..., Law]
    parameters: tuple[Any, ...]
    name: str

    def log_density(self, value: Any) -> Floats:
        def log_factor(*arguments: Any) -> Floats:
            return self.law(*arguments).log_density(value)

        return quadrature.tilt(self.belief, log_factor, *self.parameters, cuts=self.cuts).log_weight

    def moments(self) -> tuple[Any, Any]:
        def conditional(*arguments: Any) -> tuple[Any, Any]:
            return self.law(*arguments).moments()

        try:
            return quadrature.moments(self.belief, conditional, *self.parameters, cuts=self.cuts)
        except InferenceError as error:
            raise InferenceError(f"{self.name} has no mean (leave it out with query=), since {error}") from None

    def draw(self, rng: Generator, shape: Shape) -> Array:
        return self.law(rng.normal(self.belief.mean, np.sqrt(self.belief.var)), *self.parameters).draw(rng, shape)


@dataclass
class _Sampled(Law):
    mean: Floats  # (rows, projections)
    root: Floats
    law: Callable[..., Law]
    parameters: tuple[Any, ...]

    def _parts(self) -> Iterator[Mixture]:
        """A few rows at a time, on one scrambled Sobol sequence."""
        from scipy.stats import qmc

        rows, width = self.mean.shape
        count = max(FEWEST_DRAWS, DRAWS >> max(rows * width // 16, 1).bit_length() - 1)
        white = special.ndtri(qmc.Sobol(width, seed=0).random(count) + 2.0**-31)
        step = max(1, BUDGET // (count * width))
        for start in range(0, max(rows, 1), step):
            part = slice(start, start + step)
            draws = self.mean[part] + np.moveaxis(white @ self.root[part].mT, 0, 1)
            law = self.law(draws, *(parameter[part] for parameter in self.parameters))
            yield Mixture(np.full(draws.shape[:2], 1 / count), law, 1)

    def log_density(self, value: Any) -> Floats:
        return np.concatenate([part.log_density(value) for part in self._parts()])

    def moments(self) -> tuple[Any, Any]:
        mean, variance = zip(*(part.moments() for part in self._parts()), strict=True)
        return np.concatenate(mean), np.concatenate(variance)

    def draw(self, rng: Generator, shape: Shape) -> Array:
        projections = self.mean + np.matvec(self.root, rng.standard_normal(self.mean.shape))
        return self.law(projections, *self.parameters).draw(rng, shape)

    def support(self) -> Array:
        return np.unique(np.concatenate([part.support() for part in self._parts()]))


def _rows(belief: Marginal, plate: Shape) -> Moments:
    return Moments(plates.rows(belief.mean, plate), plates.rows(belief.var, plate))


def smooth(
    belief: Marginal, plate: Shape, cuts: Floats | None, law: Callable[..., Law], *parameters: Any, name: str
) -> Law:
    """`law(u, *parameters)` averaged over the belief in u, by quadrature."""
    return _OnPlate(_Integrated(_rows(belief, plate), cuts, law, parameters, name), plate)


def stepped(belief: Marginal, plate: Shape, cuts: Floats, law: Callable[..., Law], *parameters: Any) -> Law:
    """The same for a law that is constant between cuts, in closed form."""
    mean, var = _rows(belief, plate)
    weights = np.exp(interval.forward(Moments(mean, np.minimum(var, 1e200)), cuts))  # a filter may know nothing yet
    return _OnPlate(Mixture(weights, law(piecewise.points(cuts), *parameters), 1), plate)


def sampled(belief: Marginal, plate: Shape, law: Callable[..., Law], *parameters: Any) -> Law:
    """The same for a vector u, over quasi-random draws."""
    mean, root = (
        plates.rows(belief.mean, plate, 1),
        plates.rows(normal.root(belief.cov()) * (belief.var > 0)[..., None], plate, 2),
    )
    return _OnPlate(_Sampled(mean, root, law, parameters), plate)


def probit(belief: Marginal) -> Law:
    return Probit(belief.mean / np.sqrt(1 + belief.var))
