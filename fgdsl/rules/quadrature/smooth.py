"""Quick rules for smooth functions. Each says for which rows its error check passed.

A tilt comes as an array (4, m) of the fields of `Tilted`, and moments as an array (2, m).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.polynomial import hermite_e, polynomial

from fgdsl.arrays import EPSILON, Floats, Mask
from fgdsl.rules.quadrature.integrand import PINPOINT, Integrand, filled
from fgdsl.rules.threshold import LOG_ROOT_TWO_PI


class Rule(NamedTuple):
    """E f(x) ≈ weights @ f(nodes) for a standard normal x, to about 1e-9 if checks @ f(nodes) is within ±1."""

    nodes: Floats
    weights: Floats
    checks: Floats


class Grid(NamedTuple):
    """A rule as two matrices, since products with them are quicker than broadcasting."""

    powers: Floats  # (Q, 3): 1, x and x² at the nodes
    sums: Floats  # (3 + checks, Q): give the moments 0 to 2, and the checks

    @staticmethod
    def of(rule: Rule) -> Grid:
        powers = np.ascontiguousarray(polynomial.polyvander(rule.nodes, 2), dtype=float)
        return Grid(powers, np.vstack([powers.T * rule.weights, rule.checks]))


class Hermite(NamedTuple):
    """A rule under the normal density, in the same way."""

    powers: Floats  # (Q, 2): 1 and x at the nodes
    sums: Floats  # (3 + checks, Q): give the means of 1, x and x² − 1, and the checks
    centre: int  # the node at 0
    ones: Floats  # one for each check

    @staticmethod
    def of(rule: Rule) -> Hermite:
        polynomials = hermite_e.hermevander(rule.nodes, 2)
        sums = np.vstack([polynomials.T * rule.weights, rule.checks])
        powers = np.array(polynomials[:, :2], dtype=float, order="C")
        return Hermite(powers, sums, int(np.abs(rule.nodes).argmin()), np.ones(len(rule.checks)))


def _hermite_rule() -> Rule:
    """Gauss-Hermite nodes, whose interpolating polynomial must predict a probe in each far tail."""
    nodes, weights = hermite_e.hermegauss(ORDER)
    probes = np.array([-6.3, 6.3])
    predict = np.vander(probes, ORDER) @ np.linalg.inv(np.vander(nodes))
    checks = np.hstack([predict, -np.eye(2)]) / 1e-4
    return Rule(np.append(nodes, probes), np.append(weights / weights.sum(), [0.0, 0.0]), checks)


def _fine_hermite_rule(order: int) -> Rule:
    """Gauss-Hermite nodes, whose interpolating polynomial must all but lack its highest terms."""
    nodes, weights = hermite_e.hermegauss(order)
    weights /= weights.sum()
    highest = hermite_e.hermevander(nodes, order - 1).T[-3:] * np.sqrt(weights)
    return Rule(nodes, weights, highest * np.sqrt(weights) / np.linalg.norm(highest, axis=1, keepdims=True) / 1e-7)


def grid_rule(reach: float, points: int) -> Rule:
    """The trapezoid rule for ∫ f(x) dx, where f must vanish at both ends and hold no high frequencies.

    Two probes between the grid's points catch a periodic f that the grid would take for a slower one.
    """
    grid, step = np.linspace(-reach, reach, points, retstep=True)
    probes = np.array([-0.618, 2.414]) * step
    wave = step * (2 + grid**2) * np.exp(0.85j * np.pi * grid / step)  # the tails weigh more on a variance
    on_grid = np.vstack([wave.real, wave.imag, np.sinc((probes[:, None] - grid) / step)])
    checks = np.hstack([on_grid, -np.eye(4, 2, k=-2)]) / 1e-7
    ends = np.eye(points + 2)[[0, points - 1]] / 3e-10
    return Rule(np.append(grid, probes), np.append(np.full(points, step), [0.0, 0.0]), np.vstack([checks, ends]))


def _under_normal(rule: Rule) -> Rule:
    density = np.exp(-0.5 * rule.nodes**2 - LOG_ROOT_TWO_PI)
    return Rule(rule.nodes, rule.weights * density, rule.checks * density)


ORDER = 11
HERMITE = _hermite_rule()
HERMITES = [Hermite.of(rule) for rule in (HERMITE, _fine_hermite_rule(21), _fine_hermite_rule(41))]

REACH = 8.0
GRID, FINE_GRID = Grid.of(grid_rule(REACH, 65)), Grid.of(grid_rule(REACH, 193))
NORMAL_GRIDS = [_under_normal(grid_rule(10.0, points)) for points in (81, 301)]
MOVES = 12  # of the grid, for one row
MARGIN = 3  # points kept on each side of the mass; a second mode so near may not show on the grid
NEGLIGIBLE = -26.0  # a log density, relative to the peak

STENCIL = np.sin(np.linspace(-np.pi / 2, np.pi / 2, 9))
TAYLOR = np.linalg.inv(polynomial.polyvander(STENCIL, 8))
# The derivatives 0 to 2 of the powers of x, at the Hermite nodes.
DERIVATIVES = [polynomial.polyval(HERMITE.nodes[:-2], polynomial.polyder(np.eye(9), k)).T[:, k:] for k in range(3)]
RESCALINGS = 16  # of the stencil, for one row


def hermite_tilt(rule: Hermite, factor: Integrand, uncertain: bool) -> tuple[Floats, Mask]:
    """For a factor that is smooth on the cavity's scale. `uncertain` says that no cavity is nearly a point."""
    mean, sd = factor.mean, factor.sd
    values = factor.at(rule.powers.dot(np.array([mean, sd])))
    level = values[rule.centre]
    relative = values - level
    sums = rule.sums.dot(np.expm1(relative, out=relative))
    excess, sums = sums[0], sums[1:]
    sums /= 1.0 + excess
    shift, sizes, tilted = sums[0], np.abs(sums), np.empty((4, len(mean)))
    square, misfit = shift * shift, rule.ones.dot(sizes[2:])
    narrowing = square - sums[1]
    np.add(level, np.log1p(excess), tilted[0])
    np.divide(shift, sd, slope := tilted[1])
    np.divide(narrowing, sd * sd, tilted[2])
    np.subtract(1.0, narrowing, tilted[3])
    passed = misfit <= np.minimum(1.0, 100.0 * (sizes[0] + sizes[1]))

    faint = square + sizes[1] < 1e-6 * (np.abs(level) + np.abs(mean * slope))
    if not uncertain:
        faint |= sd < PINPOINT * (1.0 + np.abs(mean))
    if np.count_nonzero(faint) and len(rows := np.flatnonzero(faint & (misfit <= 1))):
        derivatives, found = _stencil_derivatives(factor.take(rows))
        tilted[1:, rows[found]] = derivatives[:, found]
        passed[rows[found]] = True
    return tilted, passed


def _stencil_derivatives(factor: Integrand) -> tuple[Floats, Mask]:
    """Slope, curvature and shrink under a cavity so narrow that rounding hides how the log factor g bends in it.

    With g as a polynomial fitted more widely, the slope is the tilted mean of g′, and the curvature −E g″ − Var g′.
    """
    coefficients, radius = _local_polynomial(factor)
    powers = np.ascontiguousarray(polynomial.polyvander(factor.sd / radius, 8).T)
    g, first, second = (at_nodes @ (coefficients[k:] * powers[: 9 - k]) for k, at_nodes in enumerate(DERIVATIVES))
    shares = HERMITE.weights[:-2, None] * np.exp(g)
    shares /= shares.sum(axis=0)
    slope = (shares * first).sum(axis=0)
    curvature = -(shares * (second + (first - slope) ** 2)).sum(axis=0) / radius**2
    return np.array([slope / radius, curvature, 1 - factor.sd**2 * curvature]), np.isfinite(radius)


def _local_polynomial(factor: Integrand) -> tuple[Floats, Floats]:
    """g(mean + radius·t) − g(mean) in powers of t, at a radius where it fits and stands out from rounding, or NaN."""
    coefficients, radius = np.zeros((len(STENCIL), factor.size)), np.full(factor.size, np.nan)
    rows, trial = np.arange(factor.size), np.maximum(0.1 + 1e-6 * np.abs(factor.mean), 32 * factor.sd)
    for attempt in range(RESCALINGS):
        part = factor.take(rows)
        values = part.at(part.mean + STENCIL[:, None] * trial)
        fit = TAYLOR @ (values - values[len(STENCIL) // 2])
        size = np.abs(fit)
        rounding = np.abs(values).max(axis=0) + size[1] * np.abs(part.mean) / trial
        fits = np.isfinite(rounding) & (size[-1] + size[-2] <= 1e-7 * size[2] + 1e3 * EPSILON * rounding)
        shrinking = np.isnan(radius[rows])
        coefficients[1:, rows[fits]], radius[rows[fits]] = fit[1:].compress(fits, axis=1), trial[fits]
        faint = (size[2:].max(axis=0) < 1e-5 * rounding) & (size[1] < 0.1 * rounding) & size.any(axis=0)
        grow = fits & faint & (~shrinking | (attempt == 0))
        again = grow | (~fits & shrinking & (trial >= 32 * part.sd))
        rows, trial = rows[again], np.where(grow, trial * 8, trial / 8)[again]
        if not len(rows):
            break
    return coefficients, radius


def grid_tilt(factor: Integrand) -> tuple[Floats, Mask]:
    """For a smooth tilted density. Where it has one mode, the grid moves until it holds just that, and is refined."""
    centre, unit = factor.mean.copy(), factor.sd.copy()
    tilted, passed, log_density = _tilt_on_grid(GRID, factor, centre, unit)
    if passed.all():
        return tilted, passed
    free = np.isfinite(factor.cuts).sum(axis=1) == 0  # a moved grid might lose a second mode at a cut
    rows = np.arange(factor.size)
    for _ in range(MOVES):
        failed = free[rows] & ~passed[rows]
        lower, upper, promising = _better_window(log_density[:-2, failed])
        rows = rows[failed][promising]
        if not len(rows):
            break
        centre[rows] += unit[rows] * (lower + upper)[promising] / 2
        unit[rows] *= (upper - lower)[promising] / (2 * REACH)
        tilted[:, rows], passed[rows], log_density = _tilt_on_grid(GRID, factor.take(rows), centre[rows], unit[rows])
    rows = np.flatnonzero(free & ~passed)
    if len(rows):
        tilted[:, rows], passed[rows], _ = _tilt_on_grid(FINE_GRID, factor.take(rows), centre[rows], unit[rows])
    return tilted, passed


def _tilt_on_grid(grid: Grid, factor: Integrand, centre: Floats, unit: Floats) -> tuple[Floats, Mask, Floats]:
    """The tilt from the points centre + unit·nodes, its check, and the log density there relative to its peak."""
    offset, ratio = (centre - factor.mean) / factor.sd, unit / factor.sd
    log_density = grid.powers @ np.array([offset * offset / -2, -offset * ratio, ratio * ratio / -2])
    log_density += factor.at(grid.powers[:, :2] @ np.array([centre, unit]))
    peak = log_density.max(axis=0)
    log_density -= peak
    density = np.maximum(log_density, -100.0)  # underflow is slow
    sums = grid.sums @ np.exp(density, out=density)
    mass = sums[0]
    middle = sums[1] / mass
    shrink = (sums[2] / mass - middle * middle) * ratio * ratio
    log_weight = peak + np.log(mass * ratio) - LOG_ROOT_TWO_PI
    tilted = np.array([log_weight, (offset + ratio * middle) / factor.sd, (1 - shrink) / factor.sd**2, shrink])
    return tilted, np.abs(sums[3:]).max(axis=0) <= mass, log_density


def _better_window(log_density: Floats) -> tuple[Floats, Floats, Mask]:
    """The stretch of the grid that holds the mass, extended where that reaches an end, and whether to try it."""
    held = log_density > NEGLIGIBLE
    step = 2 * REACH / (len(log_density) - 1)
    lower = np.where(held[0], -4 * REACH, -REACH + step * (held.argmax(axis=0) - MARGIN))
    upper = np.where(held[-1], 4 * REACH, REACH - step * (held[::-1].argmax(axis=0) - MARGIN))
    rises, falls = log_density[1:] > log_density[:-1], log_density[1:] < log_density[:-1]
    one_mode = ~(rises[1:] & falls[:-1]).any(axis=0) & held.any(axis=0)
    return lower, upper, one_mode & (held[0] | held[-1] | (upper - lower < 1.4 * REACH))


def fixed_moments(rule: Rule, quantity: Integrand) -> tuple[Floats, Mask]:
    """The mean and variance of a quantity whose function gives them for each u."""
    u = quantity.points(rule.nodes)
    means, variances = (filled(values, u) for values in quantity.function(u, *quantity.parameters))
    level = means[np.abs(rule.nodes).argmin()]
    deviations = means - level
    shift = rule.weights @ deviations
    deviations -= shift
    squares = deviations * deviations + variances
    var, spread = rule.weights @ squares, rule.weights @ np.abs(deviations)
    rounding = 1e8 * EPSILON * np.abs(level)
    passed = np.abs(rule.checks @ deviations).max(axis=0) <= spread + rounding
    passed &= np.abs(rule.checks @ squares).max(axis=0) <= var + 10 * spread * rounding
    return np.array([level + shift, var]), passed & np.isfinite(var)
