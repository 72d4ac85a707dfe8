"""Adaptive quadrature of any function under a Gaussian, in logarithms and for many rows at once.

The line is cut into panels, at the known cuts too. A panel is quartered while its error matters to its row's mass or
variance, and a row gains a panel further out while its density has not died away.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from fgdsl.arrays import EPSILON, Array, Floats, Integers, Mask
from fgdsl.errors import InferenceError
from fgdsl.rules.quadrature.integrand import Integrand, filled
from fgdsl.rules.threshold import LOG_ROOT_TWO_PI

FIRST_EDGES = np.array([-9.0, -4.5, 0.0, 4.5, 9.0])  # in deviations
FURTHEST = 1e12  # deviations
LOG_TOLERANCE = np.log(1e-8)  # of a panel's error, over its row's mass
NEGLIGIBLE = -28.0  # a log mass, over its row's
REAL_MASS = 1e-4  # of the Gaussian; the function may be undefined on less
NOISE = 1e-4  # a panel's relative error that is put down to the function's own rounding, in a crowded row
CROWDED = 64  # unfinished panels in a row
MOST_PANELS = 1 << 15  # unfinished, in all rows together
ROUNDS = 300
BLIND_ROUNDS = 3  # of quartering every panel, in a row where no mass has been found
SIGHT = 4  # nodes on each side of a maximum by which a hidden peak is judged
BATCH = 1024  # panels evaluated at once
LOWEST = -1e300  # stands for the log of 0 where differences are taken


def _lobatto(points: int) -> tuple[Floats, Floats]:
    """Nodes on [0, 1], and rows that give the moments 0 to 2 and the highest Legendre coefficients from values."""
    last = legendre.Legendre.basis(points - 1)
    nodes = np.concatenate([[-1.0], last.deriv().roots().real, [1.0]])
    coefficients = np.linalg.inv(legendre.legvander(nodes, points - 1))
    nodes = (nodes + 1) / 2
    return nodes, np.vstack([coefficients[0] * nodes ** np.arange(3)[:, None], coefficients[-3:]])


NODES, SUMS = _lobatto(24)  # with both ends, so that mass against an edge is seen


class Panels(NamedTuple):
    row: Integers
    lower: Floats
    upper: Floats
    log_mass: Floats  # of the absolute value, as are the centre and variance
    sign: Floats  # the integral over that mass
    centre: Floats  # from the lower edge
    var: Floats
    log_error: Floats
    log_beyond_lower: Floats  # a guess at the mass beyond that edge, infinite where the density rises towards it
    log_beyond_upper: Floats
    least: Floats  # of the log function
    greatest: Floats
    undefined_mass: Floats  # of the Gaussian
    undefined_at: Floats

    def take(self, chosen: Array) -> Panels:
        return Panels._make(column[chosen] for column in self)


class Integral(NamedTuple):
    """∫ f(u) N(u) du = sign·exp(log_mass), with the moments of |f|·N. Where that is 0 they are the Gaussian's."""

    log_mass: Floats
    sign: Floats
    shift: Floats  # of the mean
    var: Floats


def integrate(integrand: Integrand, what: str) -> Integral:
    """The function gives log |f| and the sign of f, or None for 1. Refusals call it `what`."""
    panels = _first_panels(integrand, what)
    for attempt in range(ROUNDS):
        total, distance = _combine(panels, integrand)
        row, log_mass = panels.row, total.log_mass[panels.row]
        leverage = np.log(np.fmin(1 + 0.1 * distance**2 / total.var[row], 1e30))  # a far panel weighs on the variance
        rough = _unfinished(panels, panels.log_error + leverage - log_mass > LOG_TOLERANCE)
        if attempt < BLIND_ROUNDS:
            rough |= log_mass == -np.inf
        new = [_quarters(panels, rough), *_extensions(panels, integrand, log_mass)]
        row, lower, upper = (np.concatenate(parts) for parts in zip(*new, strict=True))
        if len(row) > MOST_PANELS and integrand.size > 1:
            halves = [integrate(half, what) for _, half in integrand.chunks((integrand.size + 1) // 2)]
            return Integral(*np.hstack(halves))
        if not 0 < len(row) <= MOST_PANELS or attempt == ROUNDS - 1:
            break
        panels = _join([panels.take(~rough), _measure(integrand, row, lower, upper, what)])
    _require_defined(panels, integrand, total, what)
    _require_converged(panels, integrand, total, what)
    return _exact_where_constant(panels, integrand, total)


def _first_panels(integrand: Integrand, what: str) -> Panels:
    mean, sd = integrand.mean[:, None], integrand.sd[:, None]
    cuts = np.where(np.abs(integrand.cuts - mean) < FURTHEST * sd, integrand.cuts, mean)
    edges = np.sort(np.hstack([mean + sd * FIRST_EDGES, cuts]), axis=1)
    row, place = np.nonzero(edges[:, 1:] > edges[:, :-1])
    return _measure(integrand, row, edges[row, place], edges[row, place + 1], what)


def _join(parts: list[Panels]) -> Panels:
    return parts[0] if len(parts) == 1 else Panels(*map(np.concatenate, zip(*parts, strict=True)))


def _measure(integrand: Integrand, row: Integers, lower: Floats, upper: Floats, what: str) -> Panels:
    batches = (slice(start, start + BATCH) for start in range(0, len(row), BATCH))
    return _join([_measure_batch(integrand.take(row[b]), row[b], lower[b], upper[b], what) for b in batches])


def _measure_batch(part: Integrand, row: Integers, lower: Floats, upper: Floats, what: str) -> Panels:
    width = upper - lower
    offsets = NODES[:, None] * width
    u = lower + offsets
    u[0] += EPSILON * np.maximum(width, 2 * np.abs(lower))  # just inside, on this panel's side of a jump
    u[-1] = upper - EPSILON * np.maximum(width, 2 * np.abs(upper))
    values, signs = part.function(u, *part.parameters)
    values = filled(values, u)
    log_normal = -0.5 * ((offsets + (lower - part.mean)) / part.sd) ** 2
    log_scale = np.log(width / part.sd) - LOG_ROOT_TWO_PI

    least, greatest = values.min(axis=0), values.max(axis=0)
    undefined_mass, undefined_at = np.zeros(len(row)), lower
    if not (greatest < np.inf).all():
        if (values == np.inf).any():
            raise InferenceError(f"{what} is infinite at {u[values == np.inf][0]:.6g}, or too large to integrate")
        undefined = np.isnan(values)
        undefined_mass = SUMS[0] @ np.where(undefined, np.exp(log_normal + log_scale), 0.0)
        undefined_at = u[undefined.argmax(axis=0), np.arange(len(row))]

    log_density = np.fmax(values + log_normal, LOWEST)
    peak = log_density.max(axis=0)
    density = np.exp(np.maximum(log_density - peak, -200.0))  # underflow is slow
    sums = SUMS @ density
    signed = sums if signs is None else SUMS @ np.copysign(density, signs)
    centre = sums[1] / sums[0]
    log_scale[peak == LOWEST] = -np.inf
    rounding = 4 * EPSILON * (np.abs(peak) - log_normal.max(axis=0) + np.abs(lower) / width)
    log_error = np.log(np.maximum(np.abs(signed[3:]).sum(axis=0) - rounding, 0))
    log_beyond = np.where(log_density[[0, -1]] > log_density[[1, -2]], np.inf, log_density[[0, -1]] + log_scale)
    return Panels(
        row,
        lower,
        upper,
        peak + log_scale + np.log(sums[0]),
        signed[0] / sums[0],
        centre * width,
        np.maximum(sums[2] / sums[0] - centre * centre, 0) * width * width,
        _highest_peak(log_density) + log_scale + log_error,
        log_beyond[0],
        log_beyond[1],
        least,
        greatest,
        undefined_mass,
        undefined_at,
    )


def _highest_peak(log_density: Floats) -> Floats:
    """How high a peak between the nodes might be, judged by the fall around each local maximum."""
    padded = np.full((len(NODES) + 2 * SIGHT, log_density.shape[1]), np.nan)
    np.copyto(padded[SIGHT:-SIGHT], log_density, where=log_density > LOWEST)
    neighbour = np.fmax(padded[SIGHT - 1 : -SIGHT - 1], padded[SIGHT + 1 : 1 - SIGHT])
    node, panel = np.nonzero((log_density > LOWEST) & ~(neighbour > log_density))
    around = padded[node + np.arange(2 * SIGHT + 1)[:, None], panel]
    highest = np.full(log_density.shape[1], LOWEST)
    np.maximum.at(highest, panel, around[SIGHT] + (around[SIGHT] - np.fmin.reduce(around)) / 4)
    return highest


def _per_row(reduce: np.ufunc, values: Floats, panels: Panels, integrand: Integrand) -> Floats:
    """The least or greatest value in each row."""
    extreme = np.full(integrand.size, np.inf if reduce is np.minimum else -np.inf)
    reduce.at(extreme, panels.row, values)
    return extreme


def _combine(panels: Panels, integrand: Integrand) -> tuple[Integral, Floats]:
    """The rows' integrals, and how far each panel reaches from its row's mean."""
    row = panels.row
    top = _per_row(np.maximum, panels.log_mass, panels, integrand)
    empty = top == -np.inf
    shares = np.exp(panels.log_mass - np.where(empty, 0.0, top)[row])
    mass = np.bincount(row, shares) + empty
    shares /= mass[row]
    anchor = np.bincount(row, shares * panels.lower)  # near the mass, so that distances from it keep their digits
    centres = (panels.lower - anchor[row]) + panels.centre
    offset = np.bincount(row, shares * centres)
    centres -= offset[row]
    var = np.where(empty, integrand.sd**2, np.bincount(row, shares * (panels.var + centres * centres)))
    shift = np.where(empty, 0.0, (anchor - integrand.mean) + offset)
    sign = np.bincount(row, shares * panels.sign).astype(float)
    total = Integral(top + np.log(mass), sign, shift, var)
    return total, np.abs(centres) + (panels.upper - panels.lower) / 2


def _unfinished(panels: Panels, rough: Mask) -> Mask:
    """The rough panels that quartering can still improve."""
    rough &= panels.upper - panels.lower > 64 * EPSILON * np.abs(panels.lower) + 1e-150
    crowded = np.bincount(panels.row, rough)[panels.row] > CROWDED
    return rough & ~(crowded & (panels.log_error - panels.log_mass < np.log(NOISE)))


def _quarters(panels: Panels, chosen: Mask) -> tuple[Integers, Floats, Floats]:
    lower, upper = panels.lower[chosen], panels.upper[chosen]
    edges = lower + np.arange(5)[:, None] * ((upper - lower) / 4)
    edges[-1] = upper
    return np.concatenate([panels.row[chosen]] * 4), edges[:-1].ravel(), edges[1:].ravel()


def _extensions(panels: Panels, integrand: Integrand, log_mass: Floats) -> list[tuple[Integers, Floats, Floats]]:
    """A further panel at each end of a row beyond which there may be mass."""
    new = []
    for edge, outermost, log_beyond in (
        (panels.lower, np.minimum, panels.log_beyond_lower),
        (panels.upper, np.maximum, panels.log_beyond_upper),
    ):
        ends = edge == _per_row(outermost, edge, panels, integrand)[panels.row]
        ends &= log_beyond >= log_mass + NEGLIGIBLE
        row, start = panels.row[ends], edge[ends]
        distance = start - integrand.mean[row]
        near = np.abs(distance) < FURTHEST * integrand.sd[row]
        row, start, end = row[near], start[near], (start + 3 * distance)[near]
        new.append((row, np.minimum(start, end), np.maximum(start, end)))
    return new


def _require_defined(panels: Panels, integrand: Integrand, total: Integral, what: str) -> None:
    """Refuse NaN on real mass, except past the point where a vanishing function overflows, as y·u − exp(u) does."""
    suspect = np.bincount(panels.row, panels.undefined_mass)[panels.row] > REAL_MASS
    if not suspect.any():
        return
    panels = panels.take(suspect & (panels.undefined_mass > 0))
    part = integrand.take(panels.row)
    inside, outside = (integrand.mean + total.shift)[None, panels.row], panels.undefined_at[None]
    for _ in range(40):
        middle = (inside + outside) / 2
        undefined = np.isnan(part.function(middle, *part.parameters)[0])
        inside, outside = np.where(undefined, inside, middle), np.where(undefined, middle, outside)
    vanished = filled(part.function(inside, *part.parameters)[0], inside)[0] < -1e100
    mass = np.bincount(panels.row, panels.undefined_mass * ~vanished)
    if mass.max() > REAL_MASS:
        row = mass.argmax()
        example = panels.undefined_at[np.argmax(panels.undefined_mass * ~vanished * (panels.row == row))]
        raise InferenceError(
            f"{what} is undefined at values such as {example:.6g}, where its argument (mean "
            f"{integrand.mean[row]:.6g}, sd {integrand.sd[row]:.6g}) lies with probability about {mass[row]:.1g}; "
            "keep the argument in range, for instance with exp()"
        )


def _require_converged(panels: Panels, integrand: Integrand, total: Integral, what: str) -> None:
    if (np.abs(total.shift) + np.sqrt(total.var) > FURTHEST / 10 * integrand.sd).any():
        raise InferenceError(f"{what} cannot be integrated: it grows faster than the belief in its argument falls")
    error = np.bincount(panels.row, np.exp(panels.log_error - total.log_mass[panels.row]))
    if (error > 1e-2).any():
        raise InferenceError(f"{what} cannot be integrated: it has a pole, or varies too fast for so wide a belief")


def _exact_where_constant(panels: Panels, integrand: Integrand, total: Integral) -> Integral:
    least = _per_row(np.minimum, panels.least, panels, integrand)
    constant = least == _per_row(np.maximum, panels.greatest, panels, integrand)
    total.log_mass[constant], total.shift[constant] = least[constant], 0.0
    total.var[constant] = integrand.sd[constant] ** 2
    return total
