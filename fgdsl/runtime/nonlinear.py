"""Smooth functions of several real unknowns, replaced by their tangents at the mode: damped Gauss-Newton steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np

from fgdsl.arrays import Floats, Shape
from fgdsl.errors import InferenceError
from fgdsl.regions import gaussian
from fgdsl.regions.gaussian.linear import Linear
from fgdsl.rules import averages, plates
from fgdsl.rules.distributions import Law
from fgdsl.rules.messages import Marginal
from fgdsl.runtime.options import Options

STEP = 1e-6  # of a central difference, relative to the size of its argument
BEND = 0.3  # how far a function may leave its tangent within one step, beside the change along it
NEAR = 1e-4  # deviations, over which a prediction's slope is taken
HALVINGS = 60
REACHES = (0.1, -0.1, 1.0, -1.0, 2.0, -2.0)  # of the starts, in pairs that lie opposite each other
PROBE = 0.01  # deviations, over which the slope of the evidence is taken
MOST_DRIFT, MOST_LONE_DRIFT = 0.5, 0.3  # in deviations; the latter where each row has an unknown of its own
MOST_AVERAGED = 2000  # projections whose correlation is measured
SLOW, MOST_LOST = 30, 2  # a climb into a funnel is given up after so many iterations; the search, after so many climbs


class Curve:
    """`function(u, *parameters)` for each turn of the plate, where u is a vector of projections.

    `funnel` is the statement, if in it a curve multiplies a plate of unknowns.
    """

    def __init__(
        self, u: Linear, plate: Shape, label: str, function: Callable[..., Any], *parameters: Any, funnel: str = ""
    ) -> None:
        self.u, self.plate, self.label, self.funnel = u.broadcast((*plate, 1)), plate, label, funnel
        self.query = gaussian.query(u.compact(1), vector=bool(funnel))
        self.queries = [self.query]
        if funnel and 0 < self.query.projection.size <= MOST_AVERAGED:
            average: Any = self.query.projection
            for length in average.shape[-2::-1]:
                average = np.vecmat(np.full(length, 1 / length), average)
            self.queries.append(gaussian.query(average))
        self._function, self._parameters = function, parameters

    def at(self, u: Floats) -> Floats:
        """(rows, *own)"""
        return np.asarray(self._function(plates.rows(u, self.plate, 1), *self._parameters), dtype=float)

    def slopes(self, u: Floats) -> Floats:
        """(rows, *own, projections)"""
        sizes = np.abs(u).reshape(-1, u.shape[-1]).max(axis=0, initial=0)
        steps = np.diag(STEP * np.where(sizes > 0, sizes, 1))
        return np.stack([(self.at(u + step) - self.at(u - step)) / (2 * step.max()) for step in steps], axis=-1)

    def unknowns_in(self, column: int) -> int:
        pairs = (np.broadcast_arrays(t.positions, t.coefficients) for t in self.query.projection[..., column].terms)
        return sum(len(np.unique(positions[coefficients != 0])) for positions, coefficients in pairs)

    def is_defined(self, u: Floats) -> bool:
        return bool(np.isfinite(self.slopes(u)).all())

    def tangent(self, u: Floats, is_level: bool) -> Linear:
        value, slopes = self.at(u), self.slopes(u)
        if is_level:
            value, slopes = np.where(np.isfinite(value) & (value > 0), value, 0.5), np.zeros(slopes.shape)
        if not (np.isfinite(value).all() and np.isfinite(slopes).all()):
            raise InferenceError(f"{self.label} is undefined where the search for its mode starts; give it a prior")
        own = value.shape[1:]
        offsets: Any = (self.u - u)[(..., *[None] * len(own), slice(None))]
        return np.vecdot(slopes.reshape(self.plate + slopes.shape[1:]), offsets) + value.reshape(self.plate + own)

    def is_straight(self, u: Floats, step: Floats) -> bool:
        slopes, rows = self.slopes(u), plates.rows(step, self.plate, 1)
        rows = rows[(slice(None), *[None] * (slopes.ndim - 2))]
        before = self.at(u)
        bend = np.linalg.norm(self.at(u + step) - before - np.vecdot(slopes, rows))
        return self.is_defined(u + step) and bool(
            bend <= BEND * np.linalg.norm(np.vecdot(np.abs(slopes), np.abs(rows))) + 1e-9 * np.linalg.norm(before)
        )


def along_tangent(belief: Marginal, plate: Shape, law: Callable[..., Any], *parameters: Any) -> Law:
    """`averages.sampled`, with the location of a Normal or certain law replaced by its tangent at the mean."""

    def straight(u: Floats, centre: Floats, *parameters: Any) -> Law:
        own, near, at = (law(centre + share * (u - centre), *parameters) for share in (1, NEAR, 0))
        location = fields(own)[0].name
        near, at = getattr(near, location), getattr(at, location)
        return replace(own, **{location: at + (near - at) / NEAR})

    return averages.sampled(belief, plate, straight, plates.rows(belief.mean, plate, 1), *parameters)


class Loop:
    """Climbs from several starts around the prior mean, and ends at the mode with the most evidence.

    The first turn leaves out all curves, to find that mean, unless some unknown has no prior.
    """

    def __init__(self, options: Options, has_prior: bool = True) -> None:
        self._options, self._is_blind = options, has_prior
        self._points: dict[Curve, Floats] = {}
        self._beliefs: dict[Curve, Any] = {}
        self._regions: dict[Curve, Any] = {}
        self._noise: dict[Any, Floats] = {}
        self._log_evidence: dict[Curve, float] = {}
        self._rng = np.random.default_rng(options.rng)
        self._funnel: Curve | None = None
        self._lost = 0  # climbs that were given up
        self.converged, self.iterations = False, 0

    @property
    def approximations(self) -> list[str]:
        """A funnel is refused only here, in a result, since a fit or a grid may pass through one."""
        if self._funnel:
            raise InferenceError(
                f"in `{self._funnel.funnel}` a curve multiplies unknowns that have too few observations each, so the "
                "tangent at the mode would be far off. Multiply by a Normal unknown, as in a[q] * z[p] with "
                "`constrain a[q] > 0`, or put a scale in the spread, as in y[t] ~ Normal(0, var=exp(h[t]))."
            )
        return [f"{curve.label} is replaced by its tangent at the mode." for curve in self._points]

    def tangent(self, curve: Curve) -> Linear:
        if curve not in self._points:
            self._points[curve] = curve.query.projection.at(lambda variable: 1 + 0.1 * self._jitter(variable))
        return curve.tangent(self._points[curve], self._is_blind)

    def seen(self, value: Any) -> Any:
        return np.full(np.shape(value), np.nan) if self._is_blind else value

    def update(self, curve: Curve, belief: Any, log_evidence: float) -> None:
        self._beliefs[curve], self._log_evidence[curve] = belief.marginal(curve.query), log_evidence
        self._regions[curve] = belief

    def _jitter(self, variable: Any) -> Floats:
        return self._noise.setdefault(variable, self._rng.standard_normal(variable.shape))

    def __iter__(self) -> Iterator[Loop]:
        found = []
        if self._is_blind:
            yield self
            centres = {curve: (mean, np.minimum(np.sqrt(var), 1)) for curve, (mean, var, _) in self._beliefs.items()}
            self._is_blind = False
        else:
            found.append((yield from self._climb()))
            centres = {curve: (np.zeros(point.shape), np.ones(point.shape)) for curve, point in self._points.items()}
        for reach in REACHES if self._options.tol else REACHES[: not found]:
            self._noise = {} if reach > 0 else self._noise
            for curve, (mean, scale) in centres.items():
                self._points[curve] = mean + reach * scale * np.tanh(
                    curve.query.projection.without_offset().at(self._jitter)
                )
            if self._lost < MOST_LOST and all(curve.is_defined(point) for curve, point in self._points.items()):
                found.append((yield from self._climb()))
        if not found:
            raise InferenceError(f"{next(iter(centres)).label} is undefined near the prior mean; move the prior")
        self.converged, _, self.iterations, self._points = max(found, key=lambda each: (each[0], round(each[1], 3)))
        yield self
        self._funnel = yield from self._find_funnel()

    def _find_funnel(self) -> Generator[Loop, None, Curve | None]:
        """A curve whose mean lies far from its mode. It follows a turn at the present points, and ends with one.

        At the mode, the evidence changes with the points only through the volume of the posterior. That slope, times
        the covariance, is how far the mean drifts.
        """
        found, evidence, beliefs = None, dict(self._log_evidence), dict(self._beliefs)
        curves = [curve for curve in self._points if curve.funnel]
        averages = {curve: self._regions[curve].marginal(curve.queries[-1]).var for curve in curves}
        for curve in curves:
            point, var, cov = self._points[curve], beliefs[curve].var, beliefs[curve].cov()
            cov = var[..., None] * np.eye(point.shape[-1]) if cov is None else cov
            counts = [curve.unknowns_in(column) for column in range(point.shape[-1])]
            most = MOST_LONE_DRIFT if max(counts) >= math.prod(curve.plate) else MOST_DRIFT
            for column, count in enumerate(counts):
                if len(curve.queries) > 1 and count:  # correlated unknowns drift together, as fewer would
                    count = min(count, var[..., column].mean() / max(averages[curve][column], 1e-300))
                moved = point + PROBE * cov[..., column] / np.sqrt(var[..., column, None] + 1e-300)
                if count and curve.is_defined(moved):
                    self._points[curve] = moved
                    yield self
                    found = curve if abs(self._log_evidence[curve] - evidence[curve]) > most * PROBE * count else found
            self._points[curve] = point
        if curves:
            yield self
        return found

    def _climb(self) -> Generator[Loop, None, tuple[bool, float, int, dict[Curve, Floats]]]:
        """Gives whether it converged, the evidence, the iterations and the points."""
        share, last, converged, iterations = 1.0, None, False, 0
        while not converged and iterations < self._options.max_iterations:
            yield self
            iterations += 1
            if iterations % SLOW == 0 and (yield from self._find_funnel()):
                self._lost += 1
                break
            steps = {curve: belief.mean - self._points[curve] for curve, belief in self._beliefs.items()}
            units = (np.sqrt(b.var) + 1e-2 * np.abs(b.mean).max(initial=0) + 1e-150 for b in self._beliefs.values())
            step = np.concatenate([(own / unit).ravel() for own, unit in zip(steps.values(), units, strict=True)])
            converged = bool(np.abs(step).max(initial=0) < self._options.tol)
            if last is not None and last.any():  # the share at which the last step would have left nothing along it
                share = min(max(share / (1 - min(step @ last / (last @ last), 0.5)), 1e-3), 1.0)
            for _ in range(HALVINGS):
                if all(curve.is_straight(self._points[curve], share * own) for curve, own in steps.items()):
                    self._points = {curve: self._points[curve] + share * own for curve, own in steps.items()}
                    break
                share /= 2
            last = step
        return converged, sum(self._log_evidence.values()), iterations, dict(self._points)
