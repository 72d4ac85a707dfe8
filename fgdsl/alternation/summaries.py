"""Beliefs from the draws of several chains, with how well those have mixed."""

from __future__ import annotations

import numpy as np
from scipy import fft

from fgdsl.arrays import Array, Floats
from fgdsl.rules.predict import Estimate
from fgdsl.runtime.results import Discrete, Real


def summary(draws: Array, like: Real | Discrete) -> Real | Discrete:
    """`draws` is (chains, draws, ...): values, or state numbers."""
    pooled = draws.reshape(draws.shape[0] * draws.shape[1], *draws.shape[2:])
    belief: Real | Discrete
    if isinstance(like, Discrete):
        probs = np.stack([(pooled == code).mean(axis=0) for code in range(len(like.states))], axis=-1)
        belief = Discrete(probs, like.states, like.along)
    else:
        mean = pooled[0] + (pooled - pooled[0]).mean(axis=0)

        def cov() -> Floats:
            return np.einsum("n...i,n...j->...ij", pooled - mean, pooled - mean) / len(pooled)

        var = np.mean((pooled - mean) ** 2, axis=0)
        estimate = Estimate(
            mean, var, cov, lambda rng: rng.choice(pooled), lambda share: np.quantile(pooled, share, axis=0)
        )
        belief = Real(estimate, like.along, like.vector)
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
