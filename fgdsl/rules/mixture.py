"""A factor of one projection and of discrete unknowns: one site for each of their states, mixed."""

from __future__ import annotations

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.rules.messages import Moments, Tilted


def repeat(cavity: Moments, states: int) -> Moments:
    return Moments(np.tile(cavity.mean, states), np.tile(cavity.var, states))


def backward(cavity: Moments, each: Tilted, log_weights: Floats) -> Tilted:
    """`each` holds the rows of every state in turn, and `log_weights` is the message that weighs those states."""
    if not len(cavity.mean):
        return each
    log_weight, slopes, curvatures, shrinks = (part.reshape(-1, len(cavity.mean)) for part in each)
    log_weight = log_weight + log_weights.reshape(log_weight.shape)
    total = np.logaddexp.reduce(log_weight, axis=0)
    shares = np.exp(log_weight - total, out=np.full(log_weight.shape, 1 / len(slopes)), where=total > -np.inf)
    slope = np.vecdot(shares.T, slopes.T)
    between = np.vecdot(shares.T, (slopes - slope).T ** 2)
    curvature, shrink = np.vecdot(shares.T, curvatures.T), np.vecdot(shares.T, shrinks.T)
    return Tilted(total, slope, curvature - between, shrink + cavity.var * between)
