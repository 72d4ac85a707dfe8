"""The factor that is constant between cuts: interval k is cuts[k−1] < u ≤ cuts[k], and the outer two are unbounded."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr

from fgdsl.arrays import Floats, Mask
from fgdsl.rules import threshold
from fgdsl.rules.messages import Moments, Tilted

CHUNK = 16384  # intervals handled at once
FAR = 4.0  # deviations; further out the direct formulas cancel
NARROW = 0.1  # deviations; so they do in a shorter interval
NODES, WEIGHTS = np.polynomial.legendre.leggauss(10)
ABOVE_ONLY = np.array([[-np.inf], [0.0]])


def forward(cavity: Moments, cuts: Floats) -> Floats:
    """Log probabilities of the intervals: (C + 1, n), for sorted `cuts` (C, n) or (C, 1)."""
    log_probabilities = np.empty((len(cuts) + 1, len(cavity.mean)))
    with np.errstate(all="ignore"):
        for rows in _chunks(*log_probabilities.shape):
            edges = edges_of(_columns(cuts, rows))
            log_probabilities[:, rows] = _truncate(cavity.mean[rows], cavity.var[rows], edges[:-1], edges[1:])[0]
    return log_probabilities


def tilt(cavity: Moments, cuts: Floats, log_weights: Floats) -> Tilted:
    """`cuts` (C, n) are sorted and may tie or be infinite; `log_weights` are (C + 1, n). Either may have one column."""
    mean, var = cavity
    if len(cuts) == 1:
        return threshold.tilt(type(cavity)(mean - cuts[0], var), log_weights)
    tilted = np.empty((4, len(mean)))
    with np.errstate(all="ignore"):
        for rows in _chunks(len(log_weights), len(mean)):
            edges, weights = edges_of(_columns(cuts, rows)), _columns(log_weights, rows)
            rule = _one_interval if np.count_nonzero(weights > -np.inf, axis=0).max() <= 1 else _mixture
            tilted[:, rows] = rule(mean[rows], var[rows], edges, weights)
    return Tilted(*tilted)


def _chunks(intervals: int, n: int) -> list[slice]:
    step = max(1, CHUNK // intervals)
    return [slice(start, start + step) for start in range(0, n, step)]


def _columns(table: Floats, rows: slice) -> Floats:
    return table if table.shape[1] == 1 else table[:, rows]


def edges_of(cuts: Floats) -> Floats:
    """The cuts between −∞ and ∞."""
    edges = np.empty((len(cuts) + 2, cuts.shape[1]))
    edges[0], edges[1:-1], edges[-1] = -np.inf, cuts, np.inf
    return edges


def _one_interval(mean: Floats, var: Floats, edges: Floats, log_weights: Floats) -> Tilted:
    log_weight = log_weights.max(axis=0)
    chosen, column = log_weights.argmax(axis=0), np.arange(edges.shape[1])
    log_mass, shift, narrowing, shrink = _truncate(mean, var, edges[chosen, column], edges[chosen + 1, column])
    log_weight = log_weight + log_mass
    return _in_cavity_units(log_weight, shift, narrowing, shrink, var, flat=log_weight == -np.inf)


def _mixture(mean: Floats, var: Floats, edges: Floats, log_weights: Floats) -> Tilted:
    log_mass, shifts, narrowings, shrinks = _truncate(mean, var, edges[:-1], edges[1:])
    log_mass = log_mass + log_weights
    top = log_mass.max(axis=0)
    shares = np.exp(log_mass - top)
    total = shares.sum(axis=0)
    shares /= total
    shift = (shares * shifts).sum(axis=0)
    between = (shares * (shifts - shift) ** 2).sum(axis=0)
    narrowing, shrink = (shares * narrowings).sum(axis=0) - between, (shares * shrinks).sum(axis=0) + between
    flat = (top == -np.inf) | (log_weights == log_weights[0]).all(axis=0)
    log_weight = np.where(flat, np.where(top == -np.inf, top, log_weights[0]), top + np.log(total))
    return _in_cavity_units(log_weight, shift, narrowing, shrink, var, flat)


def _in_cavity_units(
    log_weight: Floats, shift: Floats, narrowing: Floats, shrink: Floats, var: Floats, flat: Mask
) -> Tilted:
    flat = flat | (var == 0)
    slope, curvature = np.where(flat, 0.0, shift / np.sqrt(var)), np.where(flat, 0.0, narrowing / var)
    return Tilted(log_weight, slope, curvature, np.where(flat, 1.0, shrink))


def _truncate(mean: Floats, var: Floats, lower: Floats, upper: Floats) -> Tilted:
    """The standardised cavity times the indicator of lower < u ≤ upper."""
    sd = np.sqrt(var)
    start, end, width = (lower - mean) / sd, (upper - mean) / sd, (upper - lower) / sd
    sign = np.where(start + end < 0, -1.0, 1.0)  # mirrored, so that the start is the nearer to the mean
    start, end = np.maximum(start, -end), np.minimum(np.maximum(end, -start), threshold.OUT_OF_REACH)
    start = np.maximum(start, -threshold.OUT_OF_REACH)
    pieces = _directly(start, end)
    hard = ~((start <= FAR) & (width >= NARROW) & (sd > 0))
    if hard.any():
        certain = np.broadcast_to((lower < mean) & (mean <= upper), hard.shape)[hard]
        for column, rows in zip(pieces, _hard_rows(start[hard], width[hard], certain), strict=True):
            column[hard] = rows
    return pieces._replace(slope=sign * pieces.slope)


def _directly(start: Floats, end: Floats) -> Tilted:
    beyond, outside = ndtr(-end), ndtr(-np.abs(start))
    mass = np.where(start < 0, 1 - outside, outside) - beyond
    at_start = np.exp(-0.5 * start * start - threshold.LOG_ROOT_TWO_PI) / mass
    at_end = np.exp(-0.5 * end * end - threshold.LOG_ROOT_TWO_PI) / mass
    shift = at_start - at_end
    narrowing = at_start * (shift - start) + at_end * (end - shift)
    return Tilted(np.where(start < 0, np.log1p(-outside - beyond), np.log(mass)), shift, narrowing, 1 - narrowing)


def _hard_rows(start: Floats, width: Floats, holds_mean: Mask) -> Floats:
    """Short intervals and far ones. An empty interval, or any under a certain cavity, is left flat."""
    pieces = np.zeros((4, len(start)))
    pieces[0], pieces[3] = np.where(holds_mean, 0.0, -np.inf), 1.0
    reachable = (width > 0) & (np.abs(start) < threshold.OUT_OF_REACH)
    short = width * (np.abs(start) + width) < 2
    for rule, rows in (_short, reachable & short), (_far, reachable & ~short):
        if rows.any():
            pieces[:, rows] = rule(start[rows], width[rows])
    return pieces


def _short(start: Floats, width: Floats) -> Tilted:
    """By Gauss-Legendre quadrature about the middle, where the density varies little."""
    middle, offsets = start + width / 2, NODES[:, None] * (width / 2)
    density = np.exp(-offsets * (middle + offsets / 2))
    mass = WEIGHTS @ density
    offset = WEIGHTS @ (density * offsets) / mass
    shrink = WEIGHTS @ (density * offsets * offsets) / mass - offset * offset
    log_mass = np.log(mass * width / 2) - 0.5 * middle * middle - threshold.LOG_ROOT_TWO_PI
    return Tilted(log_mass, middle + offset, 1 - shrink, shrink)


def _far(start: Floats, width: Floats) -> Tilted:
    """The tail beyond the start less the tail beyond the end: a mixture with one negative share."""
    width = np.minimum(width, 100 / start)  # no mass lies further out
    distances = np.stack([start, start + width])
    log_mass, shift, narrowing, shrink = threshold.tilt(Moments(-distances, np.ones_like(distances)), ABOVE_ONLY)
    excess = narrowing / shift  # of a tail's mean over its distance
    gap = width + excess[1] - excess[0]
    lost = np.exp(-width * (start + width / 2)) * shift[0] / shift[1]
    odds = lost / (1 - lost)
    narrowed = shrink[0] + odds * (shrink[0] - shrink[1] - (1 + odds) * gap * gap)
    return Tilted(log_mass[0] + np.log1p(-lost), shift[0] - odds * gap, 1 - narrowed, narrowed)
