"""Normal(mean, noise): value = mean + noise."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats


class Noise(NamedTuple):
    """Zero-mean Gaussian noise, which broadcasts against what it is added to. It may be zero or singular."""

    spread: Floats  # variances, or covariance matrices (..., d, d) along the last axis
    full: bool  # which of the two


def variance(value: Array | float) -> Noise:
    return Noise(np.asarray(value, dtype=float), full=False)


def covariance(value: Array) -> Noise:
    return Noise(np.asarray(value, dtype=float), full=True)


NO_NOISE = variance(0.0)
