"""Normal factors that tie a Gaussian region to other beliefs, by variational messages.

A tie's mean is affine in real unknowns, for each state of its discrete ones. Its `summary` holds what the data and the
weights of those states say, from which `message` makes a factor for the region.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fgdsl.arrays import Floats, Mask, Shape, contracted, with_rank
from fgdsl.errors import DataError
from fgdsl.regions import gaussian
from fgdsl.regions.gaussian.independent import ldl
from fgdsl.regions.gaussian.linear import Linear, as_linear
from fgdsl.rules import normal, plates
from fgdsl.rules.distributions import Normal
from fgdsl.rules.messages import Marginal
from fgdsl.rules.normal import Noise
from fgdsl.tracing import INVERSE, RECIPROCAL, plain, statistic

Summary = tuple[Floats, Floats]  # weights, and weighted values

FIRST_REACH, REACH = 3.0, 50.0  # how far from the mean a matched value may lie
UNIT_NOISE = normal.variance(1.0)
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(12)
_HERMITE = np.polynomial.hermite_e.hermevander(_NODES, 4).T * _WEIGHTS / _WEIGHTS.sum()  # gives expected derivatives


class Message:
    """exp(−(u − centre)ᵀ precision (u − centre) / 2), for scalars or, if `full`, for vectors."""

    def __init__(self, u: Linear, centre: Floats, precision: Floats, full: bool, factors: Any = None) -> None:
        self.centre, self.precision, self.full = centre, precision, full
        unit, scalars = factors or (ldl(precision) if full else (None, precision))
        self.potential = gaussian.potential(u - centre if unit is None else np.vecmat(u - centre, unit), scalars, 0.0)

    @classmethod
    def pulled(cls, u: Linear, pull: Floats, precision: Floats) -> Message:
        """For vectors, from the precision times the centre. The precision may be singular."""
        repeats = tuple(slice(None) if stride else slice(1) for stride in precision.strides[:-2])
        unit, scalars = ldl(precision[repeats])
        inverse = np.linalg.inv(unit)
        peaks = np.divide(np.matvec(inverse, pull), scalars, out=np.zeros(pull.shape), where=scalars > 0)
        return cls(u, np.vecmat(peaks, inverse), precision, True, (unit, scalars))

    def log_weight(self, belief: Marginal) -> float:
        """Its expected log."""
        error = belief.mean - self.centre
        squares = error[..., None] * error[..., None, :] + belief.cov() if self.full else error**2 + belief.var
        return -0.5 * float(np.sum(self.precision * squares))


class Tie:
    """`axes` of the mean are a value's own. With `full`, a matrix ties the entries of the last."""

    def __init__(self, mean: Any, axes: int = 0, full: bool = False) -> None:
        mean = as_linear(mean)
        self.shape, self.axes, self.full = mean.shape, axes, full
        self.offset, self.unknown = mean.offset, mean.without_offset().compact(int(full))
        self.query = gaussian.query(self.unknown, vector=full)

    def _less_offset(self, value: Any) -> Floats:
        if self.offset.size > 1 or self.offset.any():
            return np.asarray(value - self.offset)
        return with_rank(np.asarray(value, float), max(np.ndim(value), self.offset.ndim))

    def weighted(self, value: Any, weights: Any) -> Summary:
        """The weight of each entry, and its value less the offset. A missing value has no weight."""
        target, missing = self._less_offset(value), np.isnan(value)
        weights = np.asarray(weights)[(..., *[None] * self.axes)]
        if missing.any():
            weights, target = weights * ~missing, np.where(missing, 0.0, target)
        return weights, target

    def summary(self, value: Any, noise: Noise, weights: Any = 1.0) -> Summary:
        """Summed over the axes along which neither the unknowns nor the noise vary. Vectors with gaps stay apart."""
        weights, target = self.weighted(value, weights)
        if self._has_gaps(value):
            return np.broadcast_to(weights, np.broadcast_shapes(weights.shape, target.shape)), weights * target
        shape = np.broadcast_shapes(self.unknown.shape, noise.spread.shape[: -1 if self.full else None])
        full = np.broadcast_shapes(self.shape, shape, weights.shape, target.shape)
        counts = contracted(weights, np.ones(()), full, shape)
        return counts[..., :1] if self.full else counts, contracted(weights, target, full, shape)

    def message(self, summary: Summary, noise: Noise) -> Message:
        counts, totals = summary
        counts = np.maximum(counts, 0)
        centre = np.divide(totals, counts, out=np.zeros(totals.shape), where=counts > 1e-300)
        precision = precision_of(noise)
        if not self.full or counts.shape[-1] == 1:
            return Message(self.unknown, centre, precision * (counts[..., None] if self.full else counts), self.full)
        seen = counts > 1e-300
        each = precision @ _completion(precision, ~seen) * (seen[..., None] & seen[..., None, :])
        weights, full = counts.max(axis=-1, keepdims=True), np.broadcast_shapes(self.shape, each.shape[:-1])
        precision = contracted(weights[..., None], each, (*full, full[-1]), (*self.unknown.shape, full[-1]))
        return Message.pulled(
            self.unknown, contracted(weights, np.matvec(each, centre), full, self.unknown.shape), precision
        )

    def _has_gaps(self, value: Any) -> bool:
        """Whether some vector with correlated noise is seen in part."""
        if not self.full or not (missing := np.isnan(value)).any():
            return False
        return bool(np.any(missing.any(axis=-1) & ~missing.all(axis=-1)))

    def mean(self, belief: Marginal) -> Marginal:
        return belief._replace(mean=belief.mean + self.offset)

    def log_density(self, value: Any, noise: Noise, belief: Marginal) -> Any:
        """Expected under the belief in its `query`."""
        doubt = belief.cov() if self.full else belief.var
        if self._has_gaps(value):  # a missing entry follows the mean
            follows = _completion(precision_of(noise), np.isnan(value))
            doubt = follows @ doubt @ follows.mT
        value = self._less_offset(value)
        shape = np.broadcast_shapes(self.shape[len(self.shape) - self.axes :], value.shape)
        return normal.log_density(np.broadcast_to(value, shape), belief.mean, noise, self.axes, doubt)


def _completion(precision: Floats, missing: Mask) -> Floats:
    """The matrices that replace the missing entries of a noise vector by their regression on the others."""
    lost, identity = missing[..., None] & missing[..., None, :], np.eye(missing.shape[-1])
    return identity - (np.linalg.inv(np.where(lost, precision, identity)) * lost) @ precision


def precision_of(noise: Noise) -> Floats:
    try:
        precision = plain(statistic(noise.spread, INVERSE if noise.full else RECIPROCAL))
    except np.linalg.LinAlgError:
        precision = np.inf
    if not np.isfinite(precision).all():
        raise DataError("a variance must be positive where the mean depends on several kinds of unknown")
    return np.asarray(precision)


class _Entries(Normal):
    """Vectors of which only the entries' own variances are known."""

    def covariance(self) -> None:  # type: ignore[override]
        return None


def predictive(mean: Marginal, noise: Noise, axes: int, seen: Floats | None = None) -> Normal:
    """The Normal with the moments of the mean plus the expected noise, given a vector's `seen` entries."""
    noise, cov = Noise(plain(noise.spread), noise.full), mean.cov() if axes else None
    if cov is None:
        return _Entries(mean.mean, normal.variance(noise.spread + mean.var), axes)
    belief = normal.forward(mean, noise, seen if noise.full else None)
    return Normal(belief.mean, normal.covariance(belief.cov()), axes)


def _at_nodes(
    mean: Marginal | None, shape: Shape, log_factor: Callable[..., Any], parameters: Any
) -> tuple[Floats, Floats, Floats]:
    centre = plates.rows(mean.mean if mean else 0.0, shape)  # with no belief yet, a standard one
    deviation = np.sqrt(np.maximum(plates.rows(mean.var if mean else 1.0, shape), 1e-8))
    logs = log_factor(centre + deviation * _NODES[:, None], *parameters) + np.zeros((len(_NODES), 1))
    if not np.isfinite(logs).all():
        raise DataError("a factor of a product or a choice of real unknowns must be positive everywhere")
    return centre, deviation, logs


def bends(mean: Marginal, shape: Shape, log_factor: Callable[..., Any], *parameters: Any) -> Floats:
    """The expected third and fourth derivatives of a smooth factor's log."""
    _, deviation, logs = _at_nodes(mean._replace(var=np.maximum(mean.var, 1e-4)), shape, log_factor, parameters)
    return (_HERMITE[3:] @ logs / [deviation**3, deviation**4]).reshape(2, *shape)


def matched(
    mean: Marginal | None, shape: Shape, log_factor: Callable[..., Any], *parameters: Any
) -> tuple[Floats, Floats, Floats]:
    """A smooth factor of a tie's mean: its expected log, and the value and precision of a Normal like it."""
    centre, deviation, logs = _at_nodes(mean, shape, log_factor, parameters)
    expected, slope, bend = _HERMITE[:3] @ logs
    precision = np.maximum(-bend, np.maximum(slope**2 * (bend > 0), 1e-9)) / deviation**2
    precision = np.maximum(precision, np.abs(slope) / deviation / (REACH if mean else FIRST_REACH))
    value = centre + slope / deviation / precision
    return expected.reshape(shape), value.reshape(shape), precision.reshape(shape)


def first_summary(tie: Tie, shape: Shape, log_factor: Callable[..., Any], *parameters: Any) -> Summary:
    _, value, precision = matched(None, shape, log_factor, *parameters)
    return tie.summary(value, UNIT_NOISE, precision)
