"""An observation as scalar rows with independent noise."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Floats, Mask
from fgdsl.regions.gaussian.linear import Linear
from fgdsl.rules.normal import Noise

CANCELLED = 1e-14  # a conditional variance this small beside the plain one is zero


class Residuals(NamedTuple):
    """Each entry of `error` is N(0, var) by itself. The variance is 0 without noise, and infinite without a value."""

    error: Linear
    var: Floats  # broadcasts to its shape


def residuals(value: Floats, mean: Linear, noise: Noise) -> Residuals:
    """Correlated entries are taken given the earlier ones that were seen, which leaves the density as it is."""
    missing = np.isnan(value)
    gaps = missing.any()
    error = Linear(mean.shape, mean.terms, np.asarray(mean.offset - (np.where(missing, 0, value) if gaps else value)))
    var = noise.spread
    if noise.full and error.size:
        unit, var = ldl(_seen_part(noise.spread, missing) if gaps else noise.spread)
        error = np.matvec(np.tril(np.linalg.inv(unit)), error)  # type: ignore[call-overload]
    elif noise.full:
        var = np.ones(())
    return Residuals(error, np.where(missing, np.inf, var) if gaps else var)


def log_peak(var: Floats, size: int) -> float:
    """The log density at 0 of the noisy rows among `size`, to which `var` broadcasts."""
    noisy = var[(var > 0) & (var < np.inf)]
    return -0.5 * float(np.log(2 * math.pi * noisy).sum()) * size / max(var.size, 1)


def precision_of(var: Floats) -> Floats:
    """0 for the rows without noise or without a value."""
    return np.divide(1, var, out=np.zeros(var.shape), where=var > 0)


def _seen_part(cov: Floats, missing: Mask) -> Floats:
    return np.where(missing[..., None] | missing[..., None, :], np.eye(cov.shape[-1]), cov)


def ldl(cov: Floats) -> tuple[Floats, Floats]:
    """Unit lower triangles L and variances D with cov = L diag(D) Lᵀ."""
    width = cov.shape[-1]
    zero = CANCELLED * width * cov.diagonal(0, -2, -1)
    try:
        root = np.linalg.cholesky(cov)
        deviations = root.diagonal(0, -2, -1)
        if (deviations**2 > zero).all():
            return root / deviations[..., None, :], deviations**2
    except np.linalg.LinAlgError:
        pass
    unit, var = np.zeros(cov.shape), np.zeros(cov.shape[:-1])
    for j in range(width):
        column = cov[..., j:, j] - np.matvec(unit[..., j:, :j], unit[..., j, :j] * var[..., :j])
        var[..., j] = np.where(column[..., 0] > zero[..., j], column[..., 0], 0)
        unit[..., j:, j] = column * precision_of(var[..., j, None])
        unit[..., j, j] = 1
    return unit, var
