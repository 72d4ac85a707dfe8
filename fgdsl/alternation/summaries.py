"""Beliefs from the draws of several chains, with how well those have mixed."""

from __future__ import annotations

import numpy as np
from scipy import fft

from fgdsl.arrays import Array, Floats
from fgdsl.runtime.forward import Drawn
from fgdsl.runtime.results import Discrete, Real
from fgdsl.runtime.sampling import belief_from


def summary(draws: Array, like: Real | Discrete) -> Real | Discrete:
    """`draws` is (chains, draws, ...): values, or state numbers."""
    pooled = draws.reshape(draws.shape[0] * draws.shape[1], *draws.shape[2:])
    belief = belief_from(Drawn(pooled, getattr(like, "states", None), like.along, getattr(like, "vector", False)))
    belief.r_hat, belief.ess = diagnostics(draws)
    return belief


def diagnostics(draws: Array) -> tuple[Floats, Floats]:
    """Split R-hat, and the effective sample size of the mean by Geyer's initial monotone sequence."""
    length = draws.shape[1] // 2
    halves = np.concatenate([draws[:, :length], draws[:, -length:]]) - draws[:1, :1].astype(float)
    means = halves.mean(axis=1)
    power = np.zeros((length + 1, *means.shape[1:]))
    for half, mean in zip(halves, means, strict=True):
        power += np.abs(fft.rfft(half - mean, 2 * length, axis=0)) ** 2
    lagged = fft.irfft(power, axis=0)[:length] / (length * len(halves))
    within, total = lagged[0] * length / (length - 1), lagged[0] + means.var(axis=0, ddof=1)
    varies, count = total > 0, len(halves) * length
    correlations = 1 - (within - lagged) / np.where(varies, total, 1)
    pairs = correlations[: length // 2 * 2].reshape(length // 2, 2, *total.shape).sum(axis=1)
    time = 2 * np.maximum(np.minimum.accumulate(pairs), 0).sum(axis=0) - 1
    r_hat = np.sqrt(np.where(varies, total / np.maximum(within, 1e-6 * total + 1e-300), 1.0))
    return r_hat[()], np.where(varies, count / np.maximum(time, 1 / np.log10(count)), count)[()]
