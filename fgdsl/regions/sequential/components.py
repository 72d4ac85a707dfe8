"""The belief at one step, and what each kind of statement does to it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from fgdsl.arrays import Array, Floats, Integers, Shape
from fgdsl.errors import InferenceError
from fgdsl.regions.ending import Part
from fgdsl.regions.sequential import gaussians
from fgdsl.regions.sequential.factors import Choose, Normal, Resume, Weigh
from fgdsl.regions.sequential.timeline import Placed, Timeline


def filled(values: Any, shape: Shape) -> Floats:
    array = np.empty(shape)
    array[...] = values
    return array


def workspace(size: int) -> Floats:
    return np.zeros((3, size + 1, size + 1))


def diversity(labels: Integers, weights: Floats) -> float:
    """The effective number of labels."""
    return 1 / float(np.square(np.bincount(labels, weights)).sum())


def pick(log_weights: Floats, rng: Generator) -> Integers:
    """One entry of each column, by flat position; the first where none has weight."""
    count = log_weights.shape[1]
    log_weights = np.fmax(log_weights, -np.inf)
    totals = np.exp(log_weights - log_weights.max(axis=0))
    for row in range(1, len(totals)):
        totals[row] += totals[row - 1]
    return np.asarray((totals[:-1] <= rng.random(count) * totals[-1]).sum(axis=0) * count + np.arange(count))


@dataclass
class Components:
    log_weights: Floats  # (K,)
    points: Floats  # (slots, K); a discrete unknown holds the number of its state
    mean: Floats  # (K, slots)
    cov: Floats
    origin: Integers  # each one's parent, among those of the step before
    misfits: float = 0.0  # how many rows of this step a line has fitted badly

    @classmethod
    def start(cls, timeline: Timeline, count: int) -> Components:
        points, mean = np.zeros((timeline.points.width, count)), np.zeros((count, timeline.size))
        return cls(np.zeros(count), points, mean, np.zeros((*mean.shape, timeline.size)), np.arange(count))

    def __len__(self) -> int:
        return len(self.log_weights)

    def take(self, chosen: Integers, *, as_parents: bool = False) -> Components:
        """Copies of some. With `as_parents` they begin a new step, with equal weights."""
        count, size = len(chosen), self.mean.shape[1]
        return Components(
            np.zeros(count) if as_parents else self.log_weights[chosen],
            self.points.take(chosen, axis=1),
            self.mean.take(chosen, axis=0) if size else np.empty((count, 0)),
            self.cov.take(chosen, axis=0) if size else np.empty((count, 0, 0)),
            chosen if as_parents else self.origin[chosen],
            self.misfits,
        )

    def arguments(self, placed: Placed, row: int, inputs: Any = None) -> Iterator[Any]:
        """For a row's function. `inputs` (..., K, n) are values for the Gaussian unknowns that it reads."""
        start = 0
        for variable, rows in placed.arguments:
            own = rows[row]
            if variable is None:
                yield own
            elif variable.is_gaussian:
                yield inputs[..., start : start + own.size].reshape(inputs.shape[:-1] + own.shape)
                start += own.size
            else:
                values = np.moveaxis(self.points[own], -1, 0) if own.ndim else self.points[own]
                yield values if variable.states is None else values.astype(np.intp)

    def distinct(self, slot: int, weights: Floats) -> float:
        """The effective number of values that a point has."""
        return diversity(np.unique(self.points[slot], return_inverse=True)[1], weights)

    def sigma_points(self, slots: Integers) -> tuple[Floats, Floats]:
        """The roots (K, n, n) of the covariances of some slots, and the points (2n + 1, K, n)."""
        count, n = len(self), len(slots)
        roots, points = np.zeros((count, n, n)), np.empty((2 * n + 1, count, n))
        gaussians.sigma_points(self.mean, self.cov, slots, roots, points)
        return roots, points

    def condition(self, slots: Integers, values: Array) -> None:
        values = filled(values, (len(self), len(slots)))
        gaussians.condition(self.mean, self.cov, slots, values, False, self.log_weights)

    def realise(self, slots: Integers, rng: Generator) -> None:
        """Draw values for Gaussian slots."""
        white = rng.standard_normal((len(self), len(slots)))
        gaussians.condition(self.mean, self.cov, slots, white, True, self.log_weights)

    def apply(self, placed: Placed, row: int, rng: Generator | None, given: Any = None) -> Components:
        """Take in one row. Without `rng`, states branch. `given` (K, n) are values that the target must take."""
        factor = placed.factor
        if isinstance(factor, Weigh):
            self.log_weights += factor.function(*self.arguments(placed, row))
            return self
        if isinstance(factor, Resume):
            return self._resume(placed, rng)
        if given is None and factor.seen is not None and not np.isnan(factor.seen[row]).all():
            given = factor.seen[row].reshape(1, -1)
        if isinstance(factor, Choose):
            return self._choose(placed, row, rng, given)
        (self._define if isinstance(factor, Normal) else self._draw)(placed, row, rng, given)
        return self

    def _resume(self, placed: Placed, rng: Generator | None) -> Components:
        """A mixture pairs each of its components with each of the part's. A particle takes one of them."""
        part, belief, slots = placed.factor.part, self, placed.target[0]
        chosen = np.arange(size := len(part.log_weights))
        if rng is None:
            chosen, own = np.divmod(np.arange(size * len(self)), len(self))
            belief = self.take(own)
            belief.log_weights += part.log_weights[chosen]
        elif size == len(self):
            self.log_weights += part.log_weights + math.log(size)
        else:
            chosen = part.chosen(len(self), rng)
        is_gaussian = np.concatenate([np.full(own.size, v.is_gaussian) for v, own in placed.targets])
        is_drawn = rng is not None and (part.is_gaussian & ~is_gaussian).any()
        values = part.drawn(chosen, rng) if rng and is_drawn else part.values[chosen]
        belief.points[slots[~is_gaussian]] = values[:, ~is_gaussian].T
        belief.mean[:, slots[is_gaussian]] = values[:, is_gaussian]
        belief.cov[:, slots[is_gaussian]] = belief.cov[:, :, slots[is_gaussian]] = 0
        if not is_drawn:
            belief.cov[:, slots[part.is_gaussian, None], slots[part.is_gaussian]] = part.cov[chosen]
        return belief

    def part(self, timeline: Timeline, step: int, window: int) -> Part:
        """What a later run needs of the last step of a series."""
        elements = timeline.held[step]
        slots, is_gaussian = timeline.slot[elements], timeline.is_gaussian[elements]
        values, own = np.empty((len(self), len(slots))), slots[is_gaussian]
        values[:, is_gaussian], values[:, ~is_gaussian] = self.mean[:, own], self.points[slots[~is_gaussian]].T
        log_weights = self.log_weights - self.log_weights.max()
        log_weights -= math.log(np.exp(log_weights).sum())
        cov = self.cov.take(own, 1).take(own, 2)
        return Part(timeline.places(elements, window), log_weights, values, is_gaussian, cov)

    def _choose(self, placed: Placed, row: int, rng: Generator | None, given: Any) -> Components:
        count, slot = placed.factor.target.variable.states, placed.target[row, 0]
        states = np.arange(count)[:, None] if given is None else given[:, 0].astype(np.intp)
        table = placed.factor.function(states, *self.arguments(placed, row))
        if given is not None:
            self.points[slot] = states
            self.log_weights += table
            return self
        table = filled(table, (count, len(self)))
        if rng is None:
            state, parent = np.nonzero(table != -np.inf)
            children = self.take(parent)
            children.points[slot] = state
            children.log_weights += table[state, parent]
            return children
        top = np.maximum(table.max(axis=0), -1e300)
        totals = np.exp(table - top)
        for number in range(1, count):
            totals[number] += totals[number - 1]
        self.points[slot] = (totals[:-1] <= rng.random(len(self)) * totals[-1]).sum(axis=0)
        self.log_weights += top + np.log(totals[-1])
        return self

    def _draw(self, placed: Placed, row: int, rng: Any, given: Any) -> None:
        factor = placed.factor
        law, shape = factor.function(*self.arguments(placed, row)), (len(self), *factor.own)
        if given is not None:
            values = given.reshape(len(given), *factor.own)
            terms = law.log_density(values)
            self.log_weights += terms.sum(axis=tuple(range(1, terms.ndim)))
        else:
            try:
                values = law.draw(rng, shape)
            except ValueError as error:
                raise InferenceError(f"`{factor.label}` has invalid parameters for some particles: {error}") from None
            if not math.isfinite(values.sum()):
                self.log_weights[~np.isfinite(values.reshape(len(self), -1)).all(axis=1)] = np.nan
        self.points[placed.target[row]] = values.reshape(len(values), -1).T

    def _define(self, placed: Placed, row: int, rng: Any, given: Any) -> None:
        factor, outputs = placed.factor, placed.outputs[row]
        misfits, noise = self._fit_line(placed, row, self)
        self.misfits += misfits
        if given is not None:
            if (
                factor.is_bent
                and rng is None
                and gaussians.is_sharp(self.cov, outputs, filled(given, given.shape), noise)
            ):
                self._fit_about_posterior(placed, row, given)
            self.condition(outputs, given)
        if factor.target is not None and not placed.is_gaussian:
            self.realise(outputs, rng)
            self.points[placed.target[row]] = self.mean[:, outputs].T

    def _fit_line(self, placed: Placed, row: int, about: Components) -> tuple[float, Floats]:
        """Set a Normal's outputs, by sigma points of `about`. Gives the share of bad fits, and the noise."""
        factor, slots, outputs, count = placed.factor, placed.inputs[row], placed.outputs[row], len(self)
        roots, points = about.sigma_points(slots)
        mean, noise = factor.function(*self.arguments(placed, row, points))
        values = filled(mean, (len(points), count, *factor.own)).reshape(len(points), count, factor.size)
        noise = filled(noise, (count, *factor.noise_shape)).reshape(count, factor.size, factor.width)
        work = workspace(max(len(slots), factor.size))
        if not math.isfinite(values.sum() + noise.sum()):
            self.log_weights[~np.isfinite(values.sum(axis=(0, 2)) + noise.sum(axis=(1, 2)))] = np.nan
        return gaussians.define(self.mean, self.cov, slots, outputs, roots, points, values, noise, work), noise

    def _fit_about_posterior(self, placed: Placed, row: int, given: Floats) -> None:
        about, slots = self.take(everyone := np.arange(len(self))), placed.inputs[row]
        for turn in range(gaussians.MOST_TURNS - 1):
            posterior = self.take(everyone)
            posterior.condition(placed.outputs[row], given)
            if gaussians.follow(posterior.mean, posterior.cov, self.cov, slots, about.mean, about.cov, turn):
                return
            self._fit_line(placed, row, about)
        self.misfits += gaussians.UNSETTLED
