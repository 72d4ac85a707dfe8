import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, gammaln, log_ndtr, ndtr

from fgdsl.errors import InferenceError
from fgdsl.rules import interval, quadrature
from fgdsl.rules.messages import Moments, Tilted
from fgdsl.rules.quadrature import bend, smooth
from fgdsl.rules.quadrature.integrand import Integrand

NODES, WEIGHTS = np.polynomial.legendre.leggauss(10)


def cavity(mean, var):
    return Moments(*np.broadcast_arrays(np.array(mean, dtype=float, ndmin=1), np.array(var, dtype=float)))


def crossed(means, variances):
    return cavity(*(grid.ravel() for grid in np.meshgrid(means, variances)))


def brute_force(mean, var, log_factor, marks):
    """log Z, the mean's shift and the variance, on thousands of fixed panels that crowd towards the marks."""
    sd, ladder = np.sqrt(var), np.geomspace(1e-10, 1e8, 900)
    crowds = [mark + np.concatenate([-ladder, [0], ladder]) for mark in marks]
    edges = np.unique(np.concatenate([mean + sd * np.linspace(-40, 40, 3001), *crowds]))
    for _ in range(2):  # the second pass adds panels where the first found the mass
        half = np.diff(edges) / 2
        u = edges[:-1] + half * (1 + NODES[:, None])
        with np.errstate(all="ignore"):
            log_density = np.fmax(log_factor(u) - 0.5 * (u - mean) ** 2 / var, -np.inf)
        held = np.flatnonzero((log_density > log_density.max() - 40).any(axis=0))
        edges = np.union1d(edges, np.linspace(edges[max(held[0] - 1, 0)], edges[held[-1] + 2], 3000))
    mass = np.exp(log_density - log_density.max()) * half * WEIGHTS[:, None]
    centre = np.average(u, weights=mass)
    log_weight = log_density.max() + np.log(mass.sum() / np.sqrt(2 * np.pi * var))
    return log_weight, centre - mean, np.average((u - centre) ** 2, weights=mass)


def assert_moments(belief, tilted, log_weight, shift, var, tolerance=2e-8):
    assert_allclose(tilted.log_weight, log_weight, rtol=1e-12, atol=tolerance)
    assert_allclose(belief.var * tilted.slope / np.sqrt(var), shift / np.sqrt(var), rtol=1e-12, atol=tolerance)
    assert_allclose(belief.var * tilted.shrink, var, rtol=tolerance)
    assert_allclose(1 - belief.var * tilted.curvature, tilted.shrink, atol=1e-14)


def logit(u, sign=1.0):
    return -np.logaddexp(0, -sign * u)


def poisson(u, count):
    return count * u - np.exp(u) - gammaln(count + 1)


def student(u, df, loc, scale):
    return -(df + 1) / 2 * np.log1p(((u - loc) / scale) ** 2 / df)


FACTORS = {  # the log factor, where it has its features, and whether the rule is told of those
    "logit": (logit, [0], False),
    "poisson 0": (lambda u: poisson(u, 0), [0], False),
    "poisson 3": (lambda u: poisson(u, 3), [1], False),
    "poisson 1e6": (lambda u: poisson(u, 1e6), [np.log(1e6)], False),
    "binomial": (lambda u: 3e4 * logit(u) + 7e4 * logit(-u), [np.log(3 / 7)], False),
    "student": (lambda u: student(u, 4, 6.0, 0.3), [6.0], True),
    "student spike": (lambda u: student(u, 3, 250.0, 1e-4), [250.0], True),
    "student nearly normal": (lambda u: student(u, 100, 25.0, 0.3), [25.0], True),
    "cauchy untold": (lambda u: student(u, 1, 1.7, 0.01), [1.7], False),
    "contaminated": (lambda u: np.logaddexp(-0.5 * ((u - 4.15) / 0.07) ** 2, -6 - u * u / 200), [4.15], True),
    "laplace": (lambda u: -np.abs(u - 0.4) / 0.5, [0.4], True),
    "laplace untold": (lambda u: -np.abs(u - 0.4) / 0.5, [0.4], False),
    "volatility": (lambda u: -0.5 * u - 0.5 * 0.04 / np.exp(u), [-3], False),
    "square": (lambda u: -0.5 * (4 - u * u) ** 2 / 1e-3, [-2, 2], False),
    "bounded": (lambda u: np.where((u > -1) & (u < 2), u, -np.inf), [-1, 2], True),
    "one-sided untold": (lambda u: np.where(u > 1.1, 0.0, -np.inf), [1.1], False),
    "pole": (lambda u: np.where(u > 0, -0.5 * np.log(u) - u, -np.inf), [0], True),
}


@pytest.mark.parametrize("name", FACTORS)
def test_tilt_matches_brute_force(name):
    log_factor, marks, told = FACTORS[name]
    belief = crossed([-2.0, 0.01, 1.3], [1e-3, 0.03, 0.4, 3.0, 100.0, 1e4, 1e12])
    tilted = quadrature.tilt(belief, log_factor, cuts=np.array(marks)[:, None] if told else None)
    expected = np.transpose([brute_force(mean, var, log_factor, marks) for mean, var in zip(*belief, strict=True)])
    assert_moments(belief, tilted, *expected, tolerance=1e-3 if name == "pole" else 2e-8)


@pytest.mark.parametrize("noise", [0.01, 10.0])
def test_a_periodic_factor_even_in_step_with_the_grid(noise):
    def log_factor(u):
        return -0.5 * (0.6 - np.sin(u)) ** 2 / noise

    belief = cavity(0.2, [0.01, 1, 100, (8 * np.pi) ** 2, 26.0**2, 1000])
    expected = np.transpose([brute_force(0.2, var, log_factor, []) for var in belief.var])
    assert_moments(belief, quadrature.tilt(belief, log_factor), *expected)


def test_gaussian_factors_of_any_width_and_place_keep_their_rows():
    rng = np.random.default_rng(0)
    n = 5000
    belief = cavity(rng.normal(0, 3, n), 10 ** rng.uniform(-12, 12, n))
    noise = 10 ** rng.uniform(-6, 8, n)
    total = belief.var + noise
    y = belief.mean + np.sqrt(total) * rng.normal(0, 5, n) / np.maximum(1, np.sqrt(belief.var) / 100)
    tilted = quadrature.tilt(belief, lambda u, y, noise: -0.5 * (y - u) ** 2 / noise, y, noise)
    log_weight = 0.5 * np.log(noise / total) - 0.5 * (y - belief.mean) ** 2 / total
    assert_moments(belief, tilted, log_weight, belief.var * (y - belief.mean) / total, belief.var * noise / total)
    assert_allclose(tilted.curvature, 1 / total, rtol=1e-7)


def test_neither_of_two_narrow_modes_is_lost_in_a_wide_cavity():
    rng = np.random.default_rng(0)
    belief, root = cavity(rng.normal(0, 1, 500), 10 ** rng.uniform(2, 9, 500)), 10 ** rng.uniform(-0.5, 1, 500)
    tilted = quadrature.tilt(belief, lambda u, root: -1e6 * (1 - (u / root) ** 2) ** 2, root)
    assert_allclose(belief.var * tilted.shrink, (root / np.cosh(root * belief.mean / belief.var)) ** 2, rtol=1e-5)


def test_probit_factors_are_accurate_across_every_change_of_rule():
    belief = crossed(np.linspace(-6, 4, 21), np.geomspace(1e-14, 1e4, 200))
    scale = np.sqrt(1 + belief.var)
    score = belief.mean / scale
    ratio = np.exp(-0.5 * score**2 - log_ndtr(score)) / np.sqrt(2 * np.pi)
    tilted = quadrature.tilt(belief, log_ndtr)
    assert_allclose(tilted.log_weight, log_ndtr(score), atol=1e-9)
    assert_allclose(tilted.slope, ratio / scale, rtol=1e-7)
    assert_allclose(tilted.curvature, ratio * (ratio + score) / scale**2, rtol=1e-7)


@pytest.mark.parametrize("var", [0.0, 1e-300, 1e-30, 1e-18])
@pytest.mark.parametrize("scale", [1e-5, 1.0, 1e6])
def test_a_vanishing_cavity_gives_the_derivatives_of_the_log_factor(var, scale):
    x = np.array([-4.0, 0.0, 0.7, 12.0])
    tilted = quadrature.tilt(cavity(x * scale, var * scale**2), lambda u: logit(u / scale))
    expected = [logit(x), expit(-x) / scale, expit(x) * expit(-x) / scale**2, np.ones(4)]
    assert_allclose(tilted, expected, rtol=1e-8)


def test_a_certain_value_outside_the_support_or_on_a_jump():
    tilted = quadrature.tilt(cavity([-1, 0, 1e-3], 0), lambda u: np.where(u >= 0, -2 * u, -np.inf))
    assert_allclose(tilted, [[-np.inf, 0, -2e-3], [0, 0, -2], [0, 0, 0], [1, 1, 1]], atol=1e-7)


@pytest.mark.parametrize("cuts", [None, np.array([[0.1], [np.nan], [np.inf]])])
@pytest.mark.parametrize("level", [0.0, -3.7, -np.inf])
def test_flat_and_impossible_rows_are_exactly_flat(cuts, level):
    tilted = quadrature.tilt(crossed([0, 5], [0, 1e-20, 0.3, 1e12]), lambda u: level, cuts=cuts)
    assert_array_equal(np.transpose(tilted), [[level, 0, 0, 1]] * 8)


def test_a_sliver_between_unsorted_cuts():
    belief, cuts = crossed([0, 30], [0.5, 1e8]), np.array([[2.001], [2.0]])
    tilted = quadrature.tilt(belief, lambda u: np.log(1.0 * ((u > 2) & (u < 2.001))), cuts=cuts)
    expected = interval.tilt(belief, cuts[::-1], np.array([[-np.inf], [0], [-np.inf]]))
    assert_allclose(tilted, expected, rtol=1e-9)


def test_the_factors_own_rounding_does_not_stall_the_rule():
    belief = cavity(0, 1e4)
    tilted = quadrature.tilt(belief, poisson, np.array([1e9]))
    assert_allclose([1e4 * tilted.slope, 1e4 * tilted.shrink], [[np.log(1e9)], [1e-9]], rtol=1e-5)


def test_nan_in_a_far_tail_or_past_an_overflow_has_no_weight():
    belief = cavity(6, 1)
    tilted = quadrature.tilt(belief, lambda u: 3 * np.log(u) - u)
    assert_moments(belief, tilted, *brute_force(6, 1, lambda u: 3 * np.log(u) - u, [0]))
    belief = cavity(0, 1e6)
    tilted = quadrature.tilt(belief, lambda u: 3 * np.log(np.exp(u)) - np.exp(u))
    assert_allclose(tilted, quadrature.tilt(belief, lambda u: 3 * u - np.exp(u)), rtol=1e-8)


@pytest.mark.parametrize(
    ("log_factor", "mean", "var", "complaint"),
    [
        (lambda u: 3 * np.log(u) - u, 1, 1, "undefined at values such as -"),
        (lambda u: -0.5 * np.log(u) - 1 / u, 1, 1, "undefined"),
        (np.log, -100, 1, "undefined"),
        (np.log, -1, 0, "undefined at -1"),
        (lambda u: u * u, 0, 1, "cannot be integrated"),
        (np.exp, 0, 1, "too large to integrate"),
        (lambda u: 5 * np.sin(u), 0, 1e12, "varies too fast"),
    ],
)
def test_refusals(log_factor, mean, var, complaint):
    with pytest.raises(InferenceError, match=complaint):
        quadrature.tilt(cavity(mean, var), log_factor)


def test_a_narrow_cavity_costs_thirteen_points_a_row_and_only_the_wide_row_more():
    sizes = []

    def counted(u):
        sizes.append(u.size)
        return logit(u)

    quadrature.tilt(cavity(np.linspace(-4, 4, 1000), [1.0] + [1e-3] * 999), counted)
    assert sum(sizes) < 13_100


def test_no_rows():
    assert np.shape(quadrature.tilt(cavity([], []), poisson, np.zeros(0), cuts=np.zeros((1, 1)))) == (4, 0)
    assert np.shape(quadrature.moments(cavity([], []), lambda u: (u, 0))) == (2, 0)


def test_moments_of_a_poisson_count_whose_mass_is_far_from_the_cavity():
    mean, var = belief = crossed([-30, 0, 4], [0, 1e-12, 1e-3, 0.1, 1, 9, 100, 250])
    rate = np.exp(mean + var / 2)
    assert_allclose(quadrature.moments(belief, lambda u: (np.exp(u), 0)), [rate, rate**2 * np.expm1(var)], rtol=1e-8)
    counts = quadrature.moments(belief, lambda u: (np.exp(u), np.exp(u)))
    assert_allclose(counts, [rate, rate + rate**2 * np.expm1(var)], rtol=1e-8)


def test_moments_that_overflow_are_infinite():
    result = quadrature.moments(cavity(0, [400, 1e4, 1e12]), lambda u: (-np.exp(u), 0))
    assert_allclose(result, [[-np.exp(200), -np.inf, -np.inf], [np.inf] * 3], rtol=1e-8)


def test_moments_of_a_square_a_sine_and_a_constant():
    mean, var = belief = crossed([0, 0.5, -40], [0, 1e-6, 1, 30, (8 * np.pi) ** 2])
    squares = quadrature.moments(belief, lambda u, noise: (u * u, noise), var)
    assert_allclose(squares, [mean**2 + var, 4 * mean**2 * var + 2 * var**2 + var], rtol=1e-8)
    spread = -np.expm1(-var) * (1 + np.exp(-var) * np.cos(2 * mean)) / 2
    sines = quadrature.moments(belief, lambda u: (np.sin(u), 0))
    assert_allclose(sines, [np.exp(-var / 2) * np.sin(mean), spread], rtol=1e-8, atol=1e-9)
    assert_allclose(quadrature.moments(belief, lambda u: (2.0, 3.0)), [[2.0] * 15, [3.0] * 15], rtol=1e-14)


@pytest.mark.parametrize("cuts", [None, np.zeros((1, 1))])
def test_moments_of_a_rectified_value_and_a_step(cuts):
    score = np.array([-5, -1.3, 0, 0.4, 3])
    belief, above, density = cavity(2 * score, 4), ndtr(score), np.exp(-0.5 * score**2) / np.sqrt(2 * np.pi)
    first, second = 2 * (score * above + density), 4 * ((score**2 + 1) * above + score * density)
    rectified = quadrature.moments(belief, lambda u: (np.where(u > 0, u, 0), 0), cuts=cuts)
    assert_allclose(rectified, [first, second - first**2], rtol=2e-8)
    assert_allclose(quadrature.moments(belief, lambda u: (u > 0, 0), cuts=cuts), [above, above * (1 - above)], 2e-8)


@pytest.mark.parametrize(("mean", "var"), [(0.3, 1e-3), (-30, 1), (2, 25), (5, 1e4)])
def test_moments_of_a_logistic_probability(mean, var):
    def raw(power):
        marks = sorted({mean + k * var**0.5 for k in (-12, -4, 0, 4, 12)} | {-30, -4, 0, 4, 30})
        scale = expit(mean) ** power
        return scale * mp.quad(lambda u: mp.npdf(u, mean, var**0.5) / (1 + mp.exp(-u)) ** power / scale, marks)

    result = quadrature.moments(cavity(mean, var), lambda u: (1 / (1 + np.exp(-u)), 0))
    assert_allclose(np.ravel(result), [float(raw(1)), float(raw(2) - raw(1) ** 2)], rtol=1e-8)


@pytest.mark.parametrize(("function", "var"), [(np.log, 1), (np.sqrt, 1), (lambda u: 1 / u, 1), (np.arctanh, 0)])
def test_undefined_moments_are_refused(function, var):
    with pytest.raises(InferenceError, match="the quantity"):
        quadrature.moments(cavity(1.5, var), lambda u: (function(u), 0))


def assert_passed_and_right(rule, belief, log_factor):
    tilted, passed = rule(Integrand(log_factor, (), belief.mean, np.sqrt(belief.var), np.empty((len(belief.mean), 0))))
    assert passed.all()
    exact = [brute_force(mean, var, log_factor, [0]) for mean, var in zip(*belief, strict=True)]
    assert_moments(belief, Tilted(*tilted), *np.transpose(exact))


@pytest.mark.parametrize("sd", [5, 300, 1e5])
def test_a_link_under_a_vague_belief_needs_no_panels(sd):
    assert_passed_and_right(bend.bend_tilt, cavity(sd * np.array([-4, -0.3, 1, 4.4, 7]), sd**2), logit)


@pytest.mark.parametrize(("rule", "sd"), list(zip(smooth.HERMITES, [0.1, 0.35, 0.7], strict=True)))
def test_each_hermite_rule_passes_a_link_at_its_own_width(rule, sd):
    assert_passed_and_right(lambda factor: smooth.hermite_tilt(rule, factor, True), cavity([-2, 0.3], sd**2), logit)
