"""Gradient messages from the factors and sites of a Gaussian region to the learned inputs in them.

The gradient of the log evidence is the expected gradient of each factor's log density. For a site at EP's fixed point,
it is that of the tilted log weights with the cavities held still. Where it cannot be had, a factor sends NaN, which
tells the optimiser to take differences for the inputs that it reaches.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fgdsl.arrays import Floats, Shape, contracted, summed_to
from fgdsl.regions import gaussian
from fgdsl.regions.gaussian.factors import Definition
from fgdsl.regions.gaussian.linear import Linear, Term, as_linear
from fgdsl.rules import interval, normal, plates
from fgdsl.rules.messages import Marginal, Moments, Site, Tilted
from fgdsl.rules.normal import Noise
from fgdsl.rules.piecewise import Pieces
from fgdsl.tracing import INVERSE, LOG, LOG_DET, RECIPROCAL, Flow, Traced, plain, statistic

Seeds = list[tuple[Any, Flow]]

ILL_CONDITIONED = 1e9  # beyond it, the inverse of a correlation matrix would amplify the rounding of the moments
STEP = 1e-4  # of a central difference, relative


class Factor:
    """value = mean + noise, where the value may be unknown. Its `query` belongs in the region's plan."""

    def __init__(self, value: Any, mean: Any, noise: Noise, definition: Definition | None = None) -> None:
        self.noise, self.definition, self.seen = noise, definition, np.asarray(True)
        if not isinstance(value, Linear) and np.isnan(plain(value)).any():
            self.seen = ~np.isnan(value)
            value = np.where(self.seen, value, 0.0)
        self.error = as_linear(mean) - value
        self.traced = [term for term in self.error.terms if isinstance(term.coefficients, Traced)]
        self.is_vector = noise.full or bool(self.traced)
        error = self.error.untraced()
        if self.traced:
            error = plates.join(error if noise.full else error[..., None], *map(self._read, self.traced))
        self.query = gaussian.query(error, self.is_vector, noise_of=None if self.traced else definition)

    def _read(self, term: Term) -> Linear:
        """The unknowns that a term multiplies, as one vector for each value."""
        shape = (*term.positions.shape[:-1], max(term.positions.shape[-1], term.coefficients.shape[-1]))
        positions = np.broadcast_to(term.positions, shape).reshape(*shape[: -1 - self.noise.full], -1, 1)
        ones = (1,) * positions.ndim
        return Linear(positions.shape[:-1], (Term(term.variable, np.ones(ones), positions),), np.zeros(ones[1:]))

    def messages(self, region: gaussian.Solution) -> Seeds:
        spread = self.noise.spread
        if self.noise.full:
            return self._without_density(region) if _is_singular(plain(spread)) else self._of_vectors(region)
        belief = region.marginal(self.query)
        variance, mean, var = plain(spread), belief.mean, belief.var
        precision = np.where(self.seen, np.where(variance > 0, 1 / variance, np.nan), 0.0)
        mean, var = (mean[..., 0], var[..., 0]) if self.traced else (mean, var)
        counted = self.seen & (variance > 0)
        # Counting the error's variance against the cases, not with the squares, keeps the gradient. It turns EM's step
        # into that of MacKay, Fellner and Schall, which is as much longer as the data say little of each error.
        squares = contracted(mean if counted.all() else mean * counted, mean, self.error.shape, variance.shape)
        cases = summed_to(np.where(counted, 1 - var * precision, 0.0), variance.shape)
        return _to_variance(spread, squares, cases) + self._to_mean(belief, precision, 0.0)

    def _without_density(self, region: gaussian.Solution) -> Seeds:
        """More noise blurs the evidence as a function of the mean, so its gradient follows from the mean's."""
        spread, offset, definition = self.noise.spread, self.error.offset, self.definition
        score = region.score(definition) if definition and isinstance(region, gaussian.Solution) else None
        unknown = [term.coefficients for term in self.traced] + ([] if score else [spread, offset])
        seeds = [(array, Flow(np.full(array.shape, np.nan))) for array in unknown]
        if score:
            slope, curvature = score
            seeds += [(offset, Flow(slope)), (spread, Flow((slope[..., None] * slope[..., None, :] - curvature) / 2))]
        return seeds

    def _of_vectors(self, region: gaussian.Solution) -> Seeds:
        spread, length, belief = self.noise.spread, self.error.shape[-1], region.marginal(self.query)
        covariance, seen = plain(spread), np.broadcast_to(self.seen, self.error.shape)
        precision, squares = np.linalg.inv(covariance), _second_moments(belief)[..., :length, :length]
        if not seen.all():  # the missing entries' noise is filled in, given the others'
            pairs = seen[..., None] & seen[..., None, :]
            precision = np.linalg.inv(np.where(pairs, covariance, np.eye(length))) * pairs
            gain = covariance @ precision
            squares = covariance + gain @ (squares - covariance) @ gain.mT
        counts = np.asarray(seen.any(axis=-1), float)
        seeds = [
            (statistic(spread, INVERSE), Flow(-summed_to(squares * counts[..., None, None], covariance.shape) / 2)),
            (statistic(spread, LOG_DET), Flow(-counts / 2)),
        ]
        return seeds + self._to_mean(belief, precision, 0.0)

    def _to_mean(self, belief: Marginal, precision: Floats, weighted_mean: Any) -> Seeds:
        """The factor is exp(weighted_mean·error − errorᵀ·precision·error/2)."""
        if not (self.traced or isinstance(self.error.offset, Traced)):
            return []
        full, mean = self.noise.full, belief.mean if self.is_vector else belief.mean[..., None]
        length = self.error.shape[-1] if full else 1
        precision = precision if full else precision[..., None, None]
        weight = np.broadcast_to(precision.diagonal(0, -2, -1), (*mean.shape[:-1], length))
        tilt, errors = np.asarray(weighted_mean)[..., None], mean[..., :length]
        to_offset = Flow(tilt - np.matvec(precision, errors), tilt - weight * errors, weight)
        seeds = [(self.error.offset, to_offset if full else Flow(*(part[..., 0] for part in to_offset)))]
        moments, start = _second_moments(belief) if self.traced else mean, length
        for term in self.traced:
            stop = start + self._read(term).shape[-1]
            slopes = tilt[..., None] * mean[..., None, start:stop] - precision @ moments[..., :length, start:stop]
            weights = weight[..., None] * moments.diagonal(0, -2, -1)[..., None, start:stop]
            if full and term.positions.shape[-2] > 1:  # each entry reads its own unknowns
                blocks = (part.reshape(*part.shape[:-1], length, -1) for part in (slopes, weights))
                slopes, weights = (block.diagonal(0, -3, -2).mT for block in blocks)
            flow = (
                Flow(slopes, slopes, weights)
                if full
                else Flow(slopes[..., 0, :], slopes[..., 0, :], weights[..., 0, :])
            )
            if stop - start == term.coefficients.shape[-1] > 1 and np.all(weight >= 0):
                pulls = (
                    tilt[..., None] * mean[..., None, start:stop]
                    - weight[..., None] * moments[..., :length, start:stop]
                )
                squares = weight[..., None, None], moments[..., None, start:stop, start:stop]
                if not full:
                    pulls, squares = pulls[..., 0, :], (squares[0][..., 0, :, :], squares[1][..., 0, :, :])
                flow = _least_squares(flow, pulls, *squares, term.coefficients.shape)
            seeds.append((term.coefficients, flow))
            start = stop
        return seeds


class Projection(Factor):
    """What a site reads, through noise of this variance. At EP's fixed point, the site may stand in for its factor."""

    def __init__(self, projection: Linear, variance: Any = 0.0) -> None:
        super().__init__(0.0, projection, normal.variance(variance))

    def messages_from(self, region: gaussian.Solution, site: Site) -> Seeds:
        belief, spread = region.marginal(self.query), self.noise.spread
        precision, weighted_mean = (part.reshape(self.error.shape) for part in site)
        to_mean = self._to_mean(belief, precision, weighted_mean)
        seeds = [(array, flow._replace(weight=np.abs(flow.weight))) for array, flow in to_mean]
        if isinstance(spread, Traced):
            mean, var = (belief.mean[..., 0], belief.var[..., 0]) if self.traced else belief[:2]
            slope, curvature = weighted_mean - precision * mean, precision * (1 - precision * var)
            seeds += _to_variance(spread, (spread.value * slope) ** 2, spread.value * curvature)
        return seeds


def to_cut(cut: Traced, plate: Shape, axes: int, cavity: Moments, pieces: Pieces) -> tuple[Traced, Flow]:
    """The tilted density's drop across a step. It is NaN where several steps coincide."""
    places = plates.rows(cut.value, plate, axes)
    own, columns = places.shape[1:], places.reshape(len(places), math.prod(places.shape[1:])).T
    before, after = (compare(pieces.cuts[:, None], columns).sum(axis=0) for compare in (np.less, np.less_equal))
    log_density = -((columns - cavity.mean) ** 2 / cavity.var + np.log(2 * np.pi * cavity.var)) / 2
    log_density -= interval.tilt(cavity, *pieces).log_weight
    left, right = (np.exp(np.take_along_axis(pieces.log_weights, side, 0) + log_density) for side in (before, after))
    return cut, Flow(np.where(after == before + 1, left - right, np.nan).T.reshape(plate + own))


def to_scale(scale: Traced, plate: Shape, tilt: Callable[[Floats], Tilted]) -> tuple[Traced, Flow]:
    """A positive parameter of a function that is integrated numerically: each row's own central difference."""
    rows = plates.rows(scale.value, plate)
    above, below = (tilt(rows * (1 + step)).log_weight for step in (STEP, -STEP))
    return scale, Flow(((above - below) / (2 * STEP * rows)).reshape(plate))


def _to_variance(variance: Any, squares: Floats, cases: Floats) -> Seeds:
    return [(statistic(variance, RECIPROCAL), Flow(-squares / 2)), (statistic(variance, LOG), Flow(-cases / 2))]


def _least_squares(flow: Flow, pulls: Floats, weights: Floats, moments: Floats, shape: Shape) -> Flow:
    """The flow that moves each row of coefficients to its joint optimum, if many values share that row."""
    if pulls.size < shape[-1] * math.prod(shape):
        return flow
    curvature = contracted(weights, moments, (*pulls.shape, shape[-1]), (*shape, shape[-1]))
    if not np.isfinite(curvature).all():
        return flow
    diagonal = curvature.diagonal(0, -2, -1)
    move = np.matvec(np.linalg.pinv(curvature, hermitian=True), summed_to(pulls, shape))
    return Flow(summed_to(flow.slope, shape), move * diagonal, diagonal)


def _is_singular(covariance: Floats) -> bool:
    scales = np.sqrt(covariance.diagonal(0, -2, -1))
    if not scales.all():
        return True
    correlations = covariance / scales[..., None] / scales[..., None, :]
    try:
        np.linalg.cholesky(correlations - np.eye(correlations.shape[-1]) * correlations.shape[-1] / ILL_CONDITIONED)
    except np.linalg.LinAlgError:
        return True
    return False


def _second_moments(belief: Marginal) -> Floats:
    return belief.cov() + belief.mean[..., None] * belief.mean[..., None, :]
