"""A rule for a factor that is straight in logarithms but for one bend, as a link function is under a vague belief.

The bend is found by zooming in. The points crowd round it and thin out geometrically, so that two hundred of
them resolve both the bend and a cavity that is thousands of times wider.
"""

from __future__ import annotations

import numpy as np

from fgdsl.arrays import Floats, Mask
from fgdsl.rules.quadrature.integrand import Integrand
from fgdsl.rules.quadrature.smooth import REACH, grid_rule
from fgdsl.rules.threshold import LOG_ROOT_TWO_PI

WIDE = 4.0  # the deviation from which a cavity is too wide for a uniform grid to resolve a link
VIEW = np.arange(-8.0, 9.0)  # steps, of which the next view spans two
HORIZON = 9.5  # deviations
SPAN = 2.5  # deviations from the bend, beyond which the points are evenly spaced
RESOLVED = 0.5  # a second difference of the log factor
LONE = 0.9  # the share of all bending that the sharpest point holds, at least half of which may be its neighbour's
ZOOMS = 10
RULE = grid_rule(REACH, 225)
LINE = np.stack([np.ones_like(RULE.nodes), RULE.nodes / REACH], axis=1)
CHUNK = 64  # rows


def bend_tilt(factor: Integrand) -> tuple[Floats, Mask]:
    tilted, passed = np.empty((4, factor.size)), np.zeros(factor.size, dtype=bool)
    (rows,) = (factor.sd > WIDE).nonzero()
    if len(rows) and not factor.cuts.size:
        place, step, found = _bend(factor.take(rows))
        rows, place, step = rows[found], place[found], step[found]
        for chunk, part in factor.take(rows).chunks(CHUNK):
            tilted[:, rows[chunk]], passed[rows[chunk]] = _tilt_around(part, place[chunk], 2 * step[chunk])
    return tilted, passed


def _bend(factor: Integrand) -> tuple[Floats, Floats, Mask]:
    """Where each row bends most, the step that resolves that, and whether it bends downwards and there alone."""

    def view() -> Floats:
        return -np.diff(factor.at(place + VIEW[:, None] * step), 2, axis=0)

    place, step = factor.mean, factor.sd * (HORIZON / VIEW[-2])
    bending = view()
    lone = 2 * bending.max(axis=0) > LONE * np.abs(bending).sum(axis=0)
    for _ in range(ZOOMS):
        sharp = lone & (bending.max(axis=0) > RESOLVED)
        place = place + VIEW[1 + bending.argmax(axis=0)] * step
        if not sharp.any():
            break
        step = np.where(sharp, step / VIEW[-1], step)
        bending = view()
    return place, step, lone & ~sharp


def _tilt_around(factor: Integrand, place: Floats, unit: Floats) -> tuple[Floats, Mask]:
    """From the points place + span·asinh(unit / span · sinh(t)), for evenly spaced t."""
    start, ratio = (place - factor.mean) / factor.sd, unit / (SPAN * factor.sd)
    lower, upper = (np.arcsinh(np.sinh((end - start) / SPAN) / ratio) for end in (-HORIZON, HORIZON))
    growth = np.exp(LINE.dot(np.array([upper + lower, upper - lower]) / 2))
    sine = (growth - 1 / growth) * (ratio / 2)
    offset = SPAN * np.arcsinh(sine)  # deviations
    log_density = factor.at(place + factor.sd * offset) - 0.5 * (start + offset) ** 2
    peak = log_density.max(axis=0)
    density = np.exp(np.maximum(log_density - peak, -100.0))  # underflow is slow
    density *= (growth * ratio - sine) / np.sqrt(1 + sine * sine)
    mass = RULE.weights.dot(density)
    middle = RULE.weights.dot(density * offset) / mass
    squares = density * (offset - middle) ** 2
    spread = RULE.weights.dot(squares)
    passed = np.abs(RULE.checks.dot(density)).max(axis=0) <= mass
    passed &= np.abs(RULE.checks.dot(squares)).max(axis=0) <= 30 * spread  # the checks favour the tails themselves
    log_weight = peak + np.log(mass * SPAN * (upper - lower) / (2 * REACH)) - LOG_ROOT_TWO_PI
    shrink = spread / mass
    return np.array([log_weight, (start + middle) / factor.sd, (1 - shrink) / factor.sd**2, shrink]), passed
