"""Gives the particles new values of static unknowns, of which resampling has left only a few.

The move is Liu and West's, about the regression on all else that a particle holds. So it keeps every mean and
covariance, in units where the unknowns have no bounds.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.random import Generator
from scipy import special

from fgdsl.regions.sequential.components import Components
from fgdsl.regions.sequential.timeline import Timeline

THIN = 0.05  # of the particles, in the effective number of distinct values
STRIDE = 0.5  # deviations
_CHARTS = {
    "real": (np.positive, np.positive),
    "positive": (np.log, np.exp),
    "probability": (special.logit, special.expit),
}


def refresh(belief: Components, timeline: Timeline, step: int, rng: Generator) -> float:
    """Move particles of equal weight, if they need it. Gives the error variance that this fixes in place, or 0."""
    charts = {
        slot: _CHARTS[variable.moves]
        for variable, elements in timeline.movable
        for slot in timeline.slot[elements[(timeline.first[elements] <= step) & (timeline.last[elements] > step)]]
    }
    even = np.full(len(belief), 1 / len(belief)) if charts else np.empty(0)
    fewest = min((belief.distinct(slot, even) for slot in charts), default=math.inf)
    if fewest > THIN * len(belief):
        return 0.0
    free = np.nan_to_num(
        [unbound(belief.points[slot]) for slot, (unbound, _) in charts.items()], neginf=-745, posinf=37
    )
    others = np.setdiff1d(timeline.points.kept(step), list(charts))
    rest = np.vstack([belief.points[others], belief.mean.T[timeline.gaussians.kept(step)]])
    rest, errors = (each - each.mean(axis=1, keepdims=True) for each in (rest[np.ptp(rest, axis=1) > 0], free))
    rest /= np.sqrt(np.vecdot(rest, rest))[:, None]
    errors -= errors @ rest.T @ np.linalg.pinv(rest @ rest.T, 1e-10) @ rest
    variances, turn = np.linalg.eigh(errors @ errors.T / len(belief))
    noise = turn * np.sqrt(variances.clip(0)) @ turn.T @ rng.standard_normal(free.shape)
    free += STRIDE * noise - (1 - math.sqrt(1 - STRIDE**2)) * errors
    for values, (slot, (_, bound)) in zip(free, charts.items(), strict=True):
        belief.points[slot] = bound(values)
    return 1 / fewest
