"""Normal(mean, noise): value = mean + noise."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, Mask
from fgdsl.errors import DataError
from fgdsl.rules.messages import Marginal


class Noise(NamedTuple):
    """Zero-mean Gaussian noise, which broadcasts against what it is added to. It may be zero or singular."""

    spread: Floats  # variances, or covariance matrices (..., d, d) along the last axis
    full: bool  # which of the two


def variance(value: Array | float) -> Noise:
    return Noise(np.asarray(value, dtype=float), full=False)


def covariance(value: Array) -> Noise:
    return Noise(np.asarray(value, dtype=float), full=True)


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


def log_density(value: Floats, mean: Floats, noise: Noise, axes: int) -> Floats:
    """Summed over the last `axes` axes, leaving out NaN values. A variance of zero makes the mean certain."""
    missing = np.isnan(value)
    if noise.full:
        return np.sum(_vector_log_density(value, mean, noise.spread, missing), axis=tuple(range(1 - axes, 0)))
    variance = noise.spread
    terms = np.square(np.subtract(value, mean)) * (-0.5 / variance)
    terms -= 0.5 * np.log(2 * np.pi * variance)
    if not variance.all():
        terms = np.where(variance == 0, np.log(value == mean), terms)
    terms = np.where(missing, 0.0, terms) if missing.any() else terms
    return terms.sum(axis=tuple(range(-axes, 0))) if axes else terms


def _vector_log_density(value: Floats, mean: Floats, covariance: Floats, missing: Mask) -> Floats:
    length = value.shape[-1]
    residual = value - mean
    if missing.any():  # a missing entry becomes an independent one, observed at its mean, of density 1
        residual = np.where(missing, 0.0, residual)
        covariance = np.where(missing[..., None] | missing[..., None, :], np.eye(length) / (2 * np.pi), covariance)
    try:
        root = np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        raise DataError("a singular covariance gives no density by which to weigh discrete states") from None
    white = np.einsum("...ij,...j->...i", np.linalg.inv(root), residual, optimize=True)
    log_scale = np.log(np.diagonal(root, axis1=-2, axis2=-1)).sum(axis=-1) + length * np.log(2 * np.pi) / 2
    return -0.5 * np.einsum("...i,...i", white, white) - log_scale


def root(covariance: Floats) -> Floats:
    """R with R Rᵀ = covariance, which may be singular."""
    values, vectors = np.linalg.eigh(covariance)
    return vectors * np.sqrt(np.maximum(values, 0))[..., None, :]
