"""Normal(mean, noise): value = mean + noise."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, folded, summed_to, unfolded
from fgdsl.errors import DataError
from fgdsl.rules.messages import Marginal
from fgdsl.tracing import INVERSE, LOG, LOG_DET, RECIPROCAL, Flow, floats, node, plain, statistic, times

LOG_TWO_PI = math.log(2 * math.pi)


class Noise(NamedTuple):
    """Zero-mean Gaussian noise, which broadcasts against what it is added to. It may be zero or singular."""

    spread: Floats  # variances, or covariance matrices (..., d, d) along the last axis
    full: bool  # which of the two


def variance(value: Array | float) -> Noise:
    return Noise(floats(value), full=False)


def covariance(value: Array) -> Noise:
    return Noise(floats(value), full=True)


NO_NOISE = variance(0.0)


def matrices(noise: Noise, length: int) -> Floats:
    return noise.spread if noise.full else noise.spread[..., None] * np.eye(length)


def forward(mean: Marginal, noise: Noise, seen: Floats | None = None) -> Marginal:
    """The belief in mean + noise. Where entries of a vector are `seen`, correlated noise tells of the others."""
    if seen is None or np.isnan(seen).all():
        variances = np.diagonal(noise.spread, axis1=-2, axis2=-1) if noise.full else noise.spread
        return Marginal(mean.mean, mean.var + variances, lambda: mean.cov() + matrices(noise, mean.mean.shape[-1]))
    present, length = ~np.isnan(seen), seen.shape[-1]
    spread = matrices(noise, length)
    gain = present[..., None] * np.eye(length)
    if noise.full:
        regression = spread @ np.linalg.pinv(spread * (present[..., None] & present[..., None, :]), hermitian=True)
        gain = np.where(present[..., None], gain, regression * present[..., None, :])
    rest = np.eye(length) - gain
    cov = rest @ (mean.cov() + spread) @ rest.mT
    centre = np.matvec(rest, mean.mean) + np.matvec(gain, np.where(present, seen, 0.0))
    return Marginal(centre, np.maximum(np.diagonal(cov, axis1=-2, axis2=-1), 0), lambda: cov)


def log_density(value: Floats, mean: Any, noise: Noise, axes: int, doubt: Floats | None = None) -> Any:
    """Summed over the last `axes` axes, leaving out NaN values. A variance of zero makes the mean certain.

    `doubt` is the variance of the mean, or its covariance if the noise is full; the result is then the expected log
    density. The mean and the noise may be traced.
    """
    if noise.full:
        terms, axes = _of_vectors(value, mean, noise.spread, doubt), axes - 1
    else:
        terms = _of_scalars(value, mean, noise.spread, doubt)
    return terms.sum(axis=tuple(range(-axes, 0))) if axes else terms


def _of_scalars(value: Floats, mean: Any, variance: Any, doubt: Floats | None) -> Any:
    precision, log_variance = statistic(variance, RECIPROCAL), statistic(variance, LOG)
    missing = np.isnan(value)
    gaps, error = missing.any(), np.subtract(value, plain(mean))
    error = np.where(missing, 0.0, error) if gaps else error
    squares = np.square(error) if doubt is None else np.square(error) + doubt
    terms = squares * (-0.5 * plain(precision))
    terms -= 0.5 * (plain(log_variance) + LOG_TWO_PI)
    if (certain := np.isinf(plain(precision))).any():
        terms = np.where(certain, np.log(squares == 0), terms)

    def counted(flow: Flow) -> Floats:
        return np.where(missing | certain, 0.0, flow.slope) if gaps or certain.any() else flow.slope

    def to_mean(flow: Flow) -> Flow:
        weight = times(counted(flow), plain(precision))
        slope = summed_to(weight * error, mean.shape)
        return Flow(slope, slope, weight)

    return node(
        np.where(missing, 0.0, terms) if gaps else terms,
        (mean, to_mean),
        (precision, lambda flow: Flow(-0.5 * summed_to(counted(flow) * squares, precision.shape))),
        (log_variance, lambda flow: Flow(-0.5 * summed_to(counted(flow), log_variance.shape))),
    )


def _of_vectors(value: Floats, mean: Any, covariance: Any, doubt: Floats | None) -> Any:
    length, missing = covariance.shape[-1], np.isnan(value)
    if missing.any():  # a missing entry becomes an independent one, observed at its mean, of density 1
        value, mean = np.where(missing, 0.0, value), np.where(missing, 0.0, mean)
        covariance = np.where(missing[..., None] | missing[..., None, :], np.eye(length) / (2 * np.pi), covariance)
    try:
        precision, log_det = statistic(covariance, INVERSE), statistic(covariance, LOG_DET)
        root = np.linalg.cholesky(plain(precision))
    except np.linalg.LinAlgError:
        raise DataError("a singular covariance gives no density, which is needed here") from None
    centres = np.asarray(plain(mean), dtype=float)
    full = np.broadcast_shapes(value.shape[:-1], centres.shape[:-1], root.shape[:-2])
    layout = root.shape[:-2], full
    errors = np.subtract(folded(np.atleast_1d(value), *layout), folded(centres, *layout), order="C")
    errors = np.broadcast_to(errors, (math.prod(layout[0]), length, errors.shape[2]))
    white = root.reshape(-1, length, length).mT @ errors
    constant = plain(log_det) + length * LOG_TWO_PI
    if doubt is not None:
        constant = constant + np.sum(plain(precision) * doubt, axis=(-2, -1))
    terms = unfolded(np.einsum("kdn,kdn->kn", white, white)[:, None], *layout)[..., 0] + constant
    terms *= -0.5

    def weighted(flow: Flow) -> Floats:
        return errors * folded(flow.slope[..., None], *layout)

    def to_mean(flow: Flow) -> Flow:
        shape = np.broadcast_shapes(mean.shape, root.shape[:-1])
        sums, diagonal = summed_to(unfolded(weighted(flow), *layout), shape), plain(precision).diagonal(0, -2, -1)
        counts = summed_to(flow.slope[..., None], (*shape[:-1], 1))
        return Flow(np.matvec(plain(precision), sums), diagonal * sums, diagonal * counts)

    def to_precision(flow: Flow) -> Flow:
        squares = (weighted(flow) @ errors.mT).reshape(root.shape)
        if doubt is not None:
            counts = summed_to(flow.slope, np.broadcast_shapes(doubt.shape[:-2], root.shape[:-2]))
            squares = squares + summed_to(counts[..., None, None] * doubt, root.shape)
        return Flow(-0.5 * squares)

    def to_log_det(flow: Flow) -> Flow:
        return Flow(-0.5 * summed_to(flow.slope, log_det.shape))

    return node(terms, (mean, to_mean), (precision, to_precision), (log_det, to_log_det))


def root(covariance: Floats) -> Floats:
    """R with R Rᵀ = covariance, which may be singular."""
    values, vectors = np.linalg.eigh(covariance)
    return vectors * np.sqrt(np.maximum(values, 0))[..., None, :]
