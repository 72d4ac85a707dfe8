"""The order in which the rules are tried, and the rows that each is given."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import EPSILON, Floats, Mask
from fgdsl.errors import InferenceError
from fgdsl.rules.messages import Moments, Tilted
from fgdsl.rules.quadrature import smooth
from fgdsl.rules.quadrature.bend import bend_tilt
from fgdsl.rules.quadrature.integrand import Integrand, filled
from fgdsl.rules.quadrature.panels import FURTHEST, integrate

POINTS = 56_000  # of a Hermite rule, at once
CHUNK = 2048  # rows
FEW_ROWS = 300
CUT_REACH = 8.0  # deviations; a nearer cut needs panels
AROUND_CUT = np.array([[-2.0], [-1.0], [1.0], [2.0]]) / 8  # deviations
HORIZON = np.array([-54.0, 54.0])  # deviations; beyond them the square of no float has any weight
FAR_OUT = np.geomspace(9, FURTHEST, 512)
SCAN, SCAN_CHUNK = np.concatenate([-FAR_OUT, np.linspace(-9, 9, 3072), FAR_OUT]), 8  # deviations; rows at once
LARGEST = float(np.finfo(float).max)


class Stage(NamedTuple):
    rule: Callable[[Integrand], tuple[Floats, Mask]]  # gives the results, and which passed
    rows: int = 384  # at once
    least: int = 0  # with fewer rows, the calls cost more than the points of a dearer rule do


def tilt(cavity: Moments, log_factor: Callable[..., Any], *parameters: Any, cuts: Floats | None = None) -> Tilted:
    """The cavity times exp(log_factor(u, *parameters))."""
    factor = _integrand(cavity, log_factor, parameters, cuts)
    if cuts is not None:
        factor = _without_gentle_cuts(factor)
    tilted = _escalate(factor, 4, _TILTS)
    return Tilted(tilted[0], tilted[1], tilted[2], tilted[3])


def moments(cavity: Moments, conditional: Callable[..., Any], *parameters: Any, cuts: Floats | None = None) -> Moments:
    """The moments of a quantity that has the (mean, variance) conditional(u, *parameters). Overflow gives infinity."""
    quantity = _integrand(cavity, conditional, parameters, cuts)
    grids = [Stage(partial(_fixed_moments, grid)) for grid in smooth.NORMAL_GRIDS]
    return Moments(*_escalate(quantity, 2, [Stage(_first_moments, CHUNK), *grids, Stage(_panel_moments)]))


def _integrand(
    cavity: Moments, function: Callable[..., Any], parameters: tuple[Any, ...], cuts: Floats | None
) -> Integrand:
    n = len(cavity.mean)
    cuts = np.empty((n, 0)) if cuts is None else np.broadcast_to(cuts, (len(cuts), n)).T
    return Integrand(function, parameters, np.asarray(cavity.mean, dtype=float), np.sqrt(cavity.var), cuts)


def _without_gentle_cuts(factor: Integrand) -> Integrand:
    """Forget each cut inside the cavity at which the factor is smooth on the cavity's scale, as a broad peak is."""
    cuts = factor.cuts.copy()
    with np.errstate(all="ignore"):
        for chunk, part in factor.chunks(CHUNK):
            row, column = np.nonzero(np.abs(part.cuts - part.mean[:, None]) < CUT_REACH * part.sd[:, None])
            if len(row):
                near, cut = part.take(row), part.cuts[row, column]
                values = near.at(np.vstack([_either_side(cut, near.sd), cut + AROUND_CUT * near.sd]))
                inner, outer = values[3] + values[4], values[2] + values[5]
                second, fourth = inner - 2 * values[:2], outer - 4 * inner + 6 * values[:2]  # differences
                gentle = (np.abs(second) < 0.05) & (np.abs(fourth) <= 0.1 * np.abs(second))
                cuts[chunk][row, column] = np.where(gentle.all(axis=0), np.nan, cut)
    return factor._replace(cuts=cuts)


def _either_side(cuts: Floats, sd: Floats) -> Floats:
    nudge = 4 * EPSILON * (np.abs(cuts) + sd)
    return np.vstack([cuts - nudge, cuts + nudge])


@np.errstate(all="ignore")
def _escalate(integrand: Integrand, fields: int, stages: list[Stage]) -> Floats:
    size = integrand.size
    first, *dearer = [stage for stage in stages if stage.least <= size]
    if 0 < size <= first.rows:
        results, done = first.rule(integrand)
    else:
        results, done = np.empty((fields, size)), np.empty(size, dtype=bool)
        for chunk, part in integrand.chunks(first.rows):
            results[:, chunk], done[chunk] = first.rule(part)
    for rule, count, least in dearer:
        if np.count_nonzero(done) == len(done):
            break
        (pending,) = (~done).nonzero()
        if len(pending) < least:
            continue
        for start in range(0, len(pending), count):
            rows = pending[start : start + count]
            results[:, rows], done[rows] = rule(integrand.take(rows))
    return results


def _hermite_tilt(rule: smooth.Hermite, factor: Integrand) -> tuple[Floats, Mask]:
    tilted, passed = smooth.hermite_tilt(rule, factor, uncertain := factor.clearly_uncertain())
    if factor.cuts.size:
        passed &= _clear_of_cuts(factor, tilted[0])
    if not uncertain and len(rows := np.flatnonzero(factor.certain())):
        point = factor.take(rows)
        tilted[0, rows] = _defined(point.at(point.mean[None]), point, "the factor")
        rough = rows[~np.isfinite(tilted[1:, rows]).all(axis=0) | (tilted[0, rows] == -np.inf)]
        tilted[1:, rough], passed[rows] = [[0.0], [0.0], [1.0]], True
    return tilted, passed


def _grid_tilt(factor: Integrand) -> tuple[Floats, Mask]:
    if not factor.cuts.size:
        return smooth.grid_tilt(factor)
    tilted, passed = np.empty((4, factor.size)), _far_from_cuts(factor)
    rows = np.flatnonzero(passed)
    if len(rows):
        part = factor.take(rows)
        tilted[:, rows], smooth_enough = smooth.grid_tilt(part)
        passed[rows] = smooth_enough & _clear_of_cuts(part, tilted[0, rows])
    return tilted, passed


def _weightless_tilt(factor: Integrand) -> tuple[Floats, Mask]:
    """Passes the rows whose factor is 0 all along the line, as under an impossible state. Panels would search long."""
    tilted = np.broadcast_to([[-np.inf], [0.0], [0.0], [1.0]], (4, factor.size))
    weightless = (factor.at(factor.mean[None])[0] == -np.inf) & ~np.isfinite(factor.cuts).any(axis=1)
    (rows,) = weightless.nonzero()
    for chunk, part in factor.take(rows).chunks(SCAN_CHUNK):
        values = part.at((part.mean[:, None] + part.sd[:, None] * SCAN).T)
        weightless[rows[chunk]] = np.fmax.reduce(values) == -np.inf
    return tilted, weightless


def _panel_tilt(factor: Integrand) -> tuple[Floats, Mask]:
    total = integrate(factor._replace(function=lambda *arguments: (factor.function(*arguments), None)), "the factor")
    var = factor.sd**2
    shrink = total.var / var
    return np.array([total.log_mass, total.shift / var, (1 - shrink) / var, shrink]), np.ones(factor.size, dtype=bool)


_TILTS = [
    *(
        Stage(partial(_hermite_tilt, rule), POINTS // len(rule.powers), least)
        for rule, least in zip(smooth.HERMITES, (FEW_ROWS, FEW_ROWS, 0), strict=True)
    ),
    Stage(bend_tilt, CHUNK),
    Stage(_grid_tilt),
    Stage(_weightless_tilt),
    Stage(_panel_tilt),
]


def _far_from_cuts(integrand: Integrand) -> Mask:
    return np.logical_not((np.abs(integrand.cuts.T - integrand.mean) < CUT_REACH * integrand.sd).any(axis=0))


def _clear_of_cuts(factor: Integrand, log_weight: Floats) -> Mask:
    """The rows with no cut in the cavity, and none outside it at which the factor is large enough to matter."""
    u = _either_side(factor.cuts.T, factor.sd)
    log_density = factor.at(u) - 0.5 * ((u - factor.mean) / factor.sd) ** 2
    return _far_from_cuts(factor) & ~(log_density > log_weight + smooth.NEGLIGIBLE).any(axis=0)


def _defined(values: Any, point: Integrand, what: str) -> Floats:
    """The values (1, m) of a function at certain arguments."""
    values = filled(values, point.mean[None])[0]
    if np.isnan(values).any():
        raise InferenceError(f"{what} is undefined at {point.mean[np.isnan(values)][0]:.6g}")
    return values


def _first_moments(quantity: Integrand) -> tuple[Floats, Mask]:
    results, passed = _fixed_moments(smooth.HERMITE, quantity)
    rows = np.flatnonzero(quantity.certain())
    if len(rows):
        point = quantity.take(rows)
        given = point.function(point.mean[None], *point.parameters)
        results[:, rows], passed[rows] = [_defined(values, point, "the quantity") for values in given], True
    return results, passed


def _fixed_moments(rule: smooth.Rule, quantity: Integrand) -> tuple[Floats, Mask]:
    results, passed = smooth.fixed_moments(rule, quantity)
    return results, passed & _far_from_cuts(quantity)


def _panel_moments(quantity: Integrand) -> tuple[Floats, Mask]:
    """Two integrals, each adapted to its own mass: for exp(u) both lie far from the cavity's."""

    def log_deviation(u: Floats, level: Floats, *parameters: Any) -> tuple[Floats, Floats]:
        difference = quantity.function(u, *parameters)[0] - level
        return np.log(np.minimum(np.abs(difference), LARGEST)), difference

    def log_square(u: Floats, level: Floats, *parameters: Any) -> tuple[Floats, None]:
        mean, var = quantity.function(u, *parameters)
        return 2 * np.log(np.minimum(np.hypot(mean - level, np.sqrt(var)), LARGEST)), None

    u = quantity.points(np.array([-1.0, 0.1, 1.0]))
    typical = np.sort(filled(quantity.function(u, *quantity.parameters)[0], u), axis=0)[1]
    typical[~np.isfinite(typical)] = 0.0
    quantity = quantity._replace(cuts=np.hstack([quantity.cuts, quantity.points(HORIZON).T]))
    mean = typical + _expectation(quantity, log_deviation, typical, np.log(LARGEST))
    var = _expectation(quantity, log_square, np.where(np.isfinite(mean), mean, 0.0), 2 * np.log(LARGEST))
    return np.array([mean, np.where(np.isfinite(mean), var, np.inf)]), np.ones(quantity.size, dtype=bool)


def _expectation(quantity: Integrand, function: Callable[..., Any], level: Floats, overflow: float) -> Floats:
    """The integral of a function in logarithms; infinite if it reaches `overflow` where its mass lies."""
    integrand = quantity._replace(function=function, parameters=(level, *quantity.parameters))
    total = integrate(integrand, "the quantity")
    u = quantity.mean + total.shift + np.array([[-5.0], [5.0]]) * np.sqrt(total.var)
    overflows = (filled(function(u, *integrand.parameters)[0], u) >= overflow).any(axis=0)
    return np.where(overflows, np.copysign(np.inf, total.sign), total.sign * np.exp(total.log_mass))
