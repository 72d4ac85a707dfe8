"""Scalar Gaussian noise between a projection and the factor that reads it: value = u + noise."""

from __future__ import annotations

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.rules.messages import Moments, Tilted


def forward(cavity: Moments, var: Floats | float) -> Moments:
    return type(cavity)(cavity.mean, cavity.var + var)


def backward(cavity: Moments, var: Floats | float, tilted: Tilted) -> Tilted:
    """Carry `tilted`, computed on the noisy cavity, back to `cavity`. Z(m) is the same, so only `shrink` changes."""
    total = cavity.var + var
    if isinstance(var, float) and var > 0:
        shrink = (var + cavity.var * tilted.shrink) / total
    else:
        shrink = np.divide(var + cavity.var * tilted.shrink, total, out=np.ones_like(tilted.shrink), where=total > 0)
    return Tilted(tilted.log_weight, tilted.slope, tilted.curvature, shrink)


def share(tilted: Tilted, scale: Floats, mean: Floats, var: Floats) -> Moments:
    """The belief in one term of the noise, which has these moments and is added `scale` times."""
    return Moments(mean + scale * var * tilted.slope, var * np.maximum(1 - scale**2 * var * tilted.curvature, 0))


def posterior(cavity: Moments, tilted: Tilted) -> Moments:
    """The mean and variance of the cavity times the factor."""
    return Moments(cavity.mean + cavity.var * tilted.slope, cavity.var * tilted.shrink)
