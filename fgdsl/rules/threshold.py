"""The factor that gives u ≤ 0 one weight and u > 0 another."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import log_ndtr, ndtr

from fgdsl.arrays import Floats, smallest
from fgdsl.rules.messages import Many, Moments, Tilted

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
SMALL_MASS = 1e-5  # below it the direct formulas cancel; the step is then over four deviations away
FRACTION_DEPTH = 36  # enough for full precision from four deviations on
OUT_OF_REACH = 1e100  # deviations; their square is still finite


def forward(cavity: Moments) -> Floats:
    """Log probabilities of u ≤ 0 and u > 0: (2, n)."""
    with np.errstate(divide="ignore", invalid="ignore"):
        score = np.where(cavity.var > 0, cavity.mean / np.sqrt(cavity.var), np.where(cavity.mean > 0, np.inf, -np.inf))
    return log_ndtr(np.stack([-score, score]))


@np.errstate(all="ignore")
def tilt(cavity: Moments, log_weights: Floats) -> Tilted:
    """`log_weights` (2, n) weighs u ≤ 0 and u > 0.

    Over the larger weight, the factor is a floor plus a step of height 1 − floor, so Z = floor + (1 − floor)·Φ(score).
    """
    mean, var = cavity
    below, above = log_weights[0], log_weights[1]
    log_odds = above - below
    scale = np.copysign(1.0 / np.sqrt(var), log_odds)
    score = mean * scale
    ratio = np.exp(-0.5 * score * score - LOG_ROOT_TWO_PI)
    if isinstance(cavity, Many):
        from fgdsl.rules import threshold_kernels

        threshold_kernels.ndtr(score, ratio, mass := np.empty(len(score)))
    else:
        mass = ndtr(score)
    if np.count_nonzero(np.isinf(log_odds)) < log_odds.size:
        floor = np.exp(-np.abs(log_odds))
        height = 1 - floor
        mass = floor + height * mass
        ratio = ratio * height
    ratio /= mass
    narrowing = ratio * (ratio + score)
    tilted = Tilted(np.log(mass) + np.maximum(below, above), ratio * scale, narrowing / var, 1.0 - narrowing)
    if not mass.size or (smallest(mass) >= SMALL_MASS and math.isfinite(np.vdot(narrowing, narrowing))):
        return tilted
    hard = (mass < SMALL_MASS) | ~np.isfinite(narrowing)
    mended = _hard_rows(*(np.broadcast_to(column, hard.shape)[hard] for column in (mean, var, below, above)))
    tilted = Tilted(*map(np.asarray, tilted))
    for column, rows in zip(tilted, mended, strict=True):
        column[hard] = rows
    return tilted


def _hard_rows(mean: Floats, var: Floats, below: Floats, above: Floats) -> Tilted:
    """Rows far on the lighter side, as a mixture of the cavity and its far tail; certain rows; impossible rows."""
    log_floor = -np.abs(above - below)
    scale = np.copysign(1 / np.sqrt(var), above - below)
    distance = -mean * scale
    ratio, tail_var = _tail(distance)
    log_step = np.log(-np.expm1(log_floor)) - 0.5 * distance * distance - LOG_ROOT_TWO_PI - np.log(ratio)
    log_mass = np.logaddexp(log_floor, log_step)
    share, rest = np.exp(log_step - log_mass), np.exp(log_floor - log_mass)
    between = share * rest * ratio * ratio
    regular = (distance > 0) & (distance < OUT_OF_REACH)
    return Tilted(
        np.where(regular, log_mass + np.maximum(below, above), np.where(mean > 0, above, below)),
        np.where(regular, share * ratio * scale, 0.0),
        np.where(regular, (share * (1 - tail_var) - between) / var, 0.0),
        np.where(regular, rest + share * tail_var + between, 1.0),
    )


def _tail(distance: Floats) -> tuple[Floats, Floats]:
    """The mean and variance of a standard normal beyond `distance`, by Laplace's continued fraction."""
    second = np.zeros_like(distance)
    for depth in range(FRACTION_DEPTH, 1, -1):
        second = depth / (distance + second)
    excess = 1 / (distance + second)
    return distance + excess, excess * (second - excess)
