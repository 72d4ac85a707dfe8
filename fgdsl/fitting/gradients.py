"""Gradient messages from the factors of a Gaussian region to the learned inputs in their means and noises.

The gradient of the log evidence is the expected gradient of each factor's log density. A factor without a density sends
NaN, which tells the optimiser to take differences for the inputs that it reaches.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fgdsl.arrays import Floats, Shape, contracted, summed_to
from fgdsl.regions import gaussian
from fgdsl.regions.gaussian.factors import Definition
from fgdsl.regions.gaussian.linear import Linear, Term, as_linear
from fgdsl.rules import plates
from fgdsl.rules.messages import Marginal, Site
from fgdsl.rules.normal import Noise
from fgdsl.tracing import INVERSE, LOG, LOG_DET, RECIPROCAL, Flow, Traced, plain, statistic

Seeds = list[tuple[Any, Flow]]

ILL_CONDITIONED = 1e9  # beyond it, the inverse of a correlation matrix would amplify the rounding of the moments


class Factor:
    """value = mean + noise, where the value may be unknown. Its `query` belongs in the region's plan."""

    def __init__(self, value: Any, mean: Any, noise: Noise, definition: Definition | None = None) -> None:
        self.noise, self.seen = noise, np.asarray(True)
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

    def messages(self, belief: Marginal) -> Seeds:
        spread = self.noise.spread
        if self.noise.full:
            return self._of_vectors(belief)
        variance, mean, var = plain(spread), belief.mean, belief.var
        precision = np.where(self.seen, np.where(variance > 0, 1 / variance, np.nan), 0.0)
        mean, var = (mean[..., 0], var[..., 0]) if self.traced else (mean, var)
        counted = self.seen & (variance > 0)
        # Counting the error's variance against the cases, not with the squares, keeps the gradient. It turns EM's step
        # into that of MacKay, Fellner and Schall, which is as much longer as the data say little of each error.
        squares = contracted(mean if counted.all() else mean * counted, mean, self.error.shape, variance.shape)
        cases = summed_to(np.where(counted, 1 - var * precision, 0.0), variance.shape)
        to_noise = [(statistic(spread, RECIPROCAL), Flow(-squares / 2)), (statistic(spread, LOG), Flow(-cases / 2))]
        return to_noise + self._to_mean(belief, precision, 0.0)

    def _of_vectors(self, belief: Marginal) -> Seeds:
        spread, length = self.noise.spread, self.error.shape[-1]
        covariance, seen = plain(spread), np.broadcast_to(self.seen, self.error.shape)
        scales: Floats = np.sqrt(covariance.diagonal(0, -2, -1))
        if not scales.all() or _is_singular(covariance / scales[..., None] / scales[..., None, :]):
            arrays = spread, self.error.offset, *(term.coefficients for term in self.traced)
            return [(array, Flow(np.full(array.shape, np.nan))) for array in arrays]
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
    """What a site reads. At EP's fixed point, the site may stand in for its factor."""

    def __init__(self, projection: Linear) -> None:
        super().__init__(0.0, projection, Noise(np.zeros(()), full=False))

    def messages_from(self, belief: Marginal, site: Site) -> Seeds:
        precision, weighted_mean = (part.reshape(self.error.shape) for part in site)
        seeds = self._to_mean(belief, precision, weighted_mean)
        return [(array, flow._replace(weight=np.abs(flow.weight))) for array, flow in seeds]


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


def _is_singular(correlations: Floats) -> bool:
    try:
        np.linalg.cholesky(correlations - np.eye(correlations.shape[-1]) * correlations.shape[-1] / ILL_CONDITIONED)
    except np.linalg.LinAlgError:
        return True
    return False


def _second_moments(belief: Marginal) -> Floats:
    return belief.cov() + belief.mean[..., None] * belief.mean[..., None, :]
