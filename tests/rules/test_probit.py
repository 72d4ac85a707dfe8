"""The probit node against quadrature in many digits."""

import itertools
import math

import mpmath
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.special import ndtr

from fgdsl.rules import mixture, noise, probit, threshold
from fgdsl.rules.messages import Many, Moments, Tilted
from fgdsl.runtime.ep.sites import matched, product

MEANS = [-1000.0, -300.0, -38.0, -9.0, -4.4, -1.0, 0.0, 0.7, 4.4, 9.0, 38.0, 1000.0]
VARIANCES = [10.0**power for power in range(-12, 13, 2)]


def backward(mean, var, true):
    """The cavity and the tilted moments of one row, whose message says true with this probability."""
    cavity = Moments(np.array([mean]), np.array([var]))
    with np.errstate(divide="ignore"):
        return cavity, probit.backward(cavity, np.log([[1 - true], [true]]))


def closed_form(mean, var, true):
    """The log weight, mean and variance. They cancel badly, which 100 digits can afford."""
    with mpmath.workdps(100):
        mean, var, true, false = map(mpmath.mpf, (mean, var, true, 1 - true))
        spread = mpmath.sqrt(1 + var)
        score = mean / spread
        weight = true * mpmath.ncdf(score) + false * mpmath.ncdf(-score)
        ratio = (true - false) * mpmath.npdf(score) / weight
        moments = mean + var * ratio / spread, var - var**2 * ratio * (ratio + score) / (1 + var)
        return [float(value) for value in (mpmath.log(weight), *moments)]


def integrated(mean, var, true):
    """The same from the definition, in pieces around the cavity, the step, and where the two would meet."""
    with mpmath.workdps(30):
        mean, sd = mpmath.mpf(mean), mpmath.sqrt(var)
        places = (mean, sd), (0, 1), (mean / (1 + var), sd / mpmath.sqrt(1 + var))
        edges = sorted({centre + k * width for centre, width in places for k in (-14, -5, 0, 5, 14)})
        rule = mpmath.calculus.quadrature.GaussLegendre(mpmath.mp).get_nodes(-1, 1, 4, mpmath.mp.prec)
        points = [((a + b + x * (b - a)) / 2, w * (b - a) / 2) for a, b in itertools.pairwise(edges) for x, w in rule]
        masses = [
            (u, w * mpmath.npdf(u, mean, sd) * (true * mpmath.ncdf(u) + (1 - true) * mpmath.ncdf(-u)))
            for u, w in points
        ]
        weight = sum(mass for _, mass in masses)
        centre = sum(u * mass for u, mass in masses) / weight
        spread = sum((u - centre) ** 2 * mass for u, mass in masses) / weight
        return [float(value) for value in (mpmath.log(weight), centre, spread)]


def assert_moments(reference, *row):
    cavity, tilted = backward(*row)
    (mean,), (var,) = noise.posterior(cavity, tilted)
    log_weight, true_mean, true_var = reference(*row)
    assert tilted.log_weight[0] == pytest.approx(log_weight, rel=1e-9, abs=1e-9), row
    assert abs(mean - true_mean) <= 1e-9 * max(abs(true_mean), math.sqrt(true_var)), row
    assert var == pytest.approx(true_var, rel=1e-9, abs=0), row


@pytest.mark.parametrize("true", [0.0, 1e-12, 0.1, 0.5, 0.8, 1.0])
def test_moments_match_the_closed_form_in_many_digits(true):
    rng = np.random.default_rng(0)
    scattered = zip(rng.choice([-1, 1], 150) * 10 ** rng.uniform(0, 3, 150), 10 ** rng.uniform(-4, 7, 150), strict=True)
    for mean, var in [*itertools.product(MEANS, VARIANCES), *scattered]:
        assert_moments(closed_form, mean, var, true)


@pytest.mark.parametrize("true", [0.1, 1.0])
@pytest.mark.parametrize("var", [1e-12, 1e-3, 2.0, 1e5, 1e12])
def test_moments_match_quadrature(var, true):
    for mean in -1000.0, -6.0, 1000.0:
        assert_moments(integrated, mean, var, true)


def test_the_forward_message_is_the_probit_of_the_shrunk_mean():
    log_probabilities = probit.forward(Moments(np.array([0.7, -1000.0, 2.0]), np.array([2.0, 0.0, 1e12])))
    np.testing.assert_allclose(np.exp(log_probabilities[1]), ndtr([0.7 / 3**0.5, -1000, 2e-6]), rtol=1e-12)
    np.testing.assert_allclose(np.logaddexp(*log_probabilities), 0, atol=1e-15)
    assert log_probabilities[1, 1] == pytest.approx(float(mpmath.log(mpmath.ncdf(-1000))), rel=1e-12)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.floats(-1000, 1000), st.floats(-12, 12), st.floats(0, 1))
@example(-38.0, -12.0, 1.0)
@example(1000.0, 12.0, 0.1)
def test_every_robust_message_is_proper_and_matches_the_mean(mean, log_var, true):
    cavity, tilted = backward(mean, 10**log_var, true)
    site = matched(cavity, tilted, negative_share=0)
    assert np.isfinite(site).all()
    assert site.precision > 0 or (site.precision == 0 and site.weighted_mean == 0)  # the latter says nothing at all
    got, want = product(cavity, site), noise.posterior(cavity, tilted)
    assert got.var <= cavity.var
    assert abs(got.mean - want.mean) <= 1e-9 * max(abs(want.mean), np.sqrt(want.var))
    assert got.var == pytest.approx(np.minimum(want.var, cavity.var), rel=1e-9, abs=0)


def test_where_the_robust_rule_binds_its_message_still_moves_the_mean():
    row = backward(2.0, 1.0, 0.1)
    assert matched(*row).precision == pytest.approx(-0.199941, abs=1e-6)
    precision, weighted_mean = matched(*row, negative_share=0)
    assert 0 < precision < 1e-8
    assert weighted_mean == pytest.approx(-0.509585, abs=1e-6)


def test_a_threshold_under_a_certain_cavity_only_weighs():
    cavity = Moments(np.array([-1.0, 0.0, 2.0]), np.zeros(3))
    tilted = threshold.tilt(cavity, np.array([[-np.inf, -1.0, -2.0], [0.0, -3.0, -4.0]]))
    np.testing.assert_array_equal(tilted, [[-np.inf, -1, -4], [0, 0, 0], [0, 0, 0], [1, 1, 1]])


def test_a_mixture_over_the_two_labels_is_the_latent_probit():
    cavity, weights = Moments(np.array([-2.0, 0.3, 5.0]), np.array([0.5, 3.0, 1.0])), np.log([[0.2] * 3, [0.8] * 3])
    labels = [probit.backward(cavity, np.array(label)[:, None]) for label in ([0, -np.inf], [-np.inf, 0])]
    mixed = mixture.backward(cavity, Tilted(*np.concatenate(labels, axis=1)), weights)
    np.testing.assert_allclose(mixed, probit.backward(cavity, weights), rtol=1e-9)


@pytest.mark.parametrize("true", [0.0, 0.1, 1.0])
def test_the_kernel_for_long_plates_changes_only_the_last_digits(true):
    means, variances = np.meshgrid([*MEANS, *np.linspace(-12, 12, 97)], [0.0, *VARIANCES])
    with np.errstate(divide="ignore"):
        log_weights = np.log([[1 - true], [true]])
    many, few = (probit.backward(kind(means.ravel(), variances.ravel()), log_weights) for kind in (Many, Moments))
    np.testing.assert_allclose(many.log_weight, few.log_weight, rtol=1e-13, atol=1e-14)
    np.testing.assert_allclose(many[1:], few[1:], rtol=1e-11)
