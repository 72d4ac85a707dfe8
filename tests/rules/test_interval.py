import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fgdsl.rules import interval
from fgdsl.rules.messages import Moments

INF = np.inf


@mp.workdps(120)
def exact(mean, var, cuts, log_weights):
    sd = mp.sqrt(var)
    edges = [(mp.mpf(float(edge)) - mean) / sd for edge in [-INF, *cuts, INF]]
    mass = first = second = 0
    for a, b, log_weight in zip(edges, edges[1:], log_weights, strict=False):
        piece = mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a)
        weight = mp.exp(log_weight)
        mass += weight * piece
        first += weight * (mp.npdf(a) - mp.npdf(b))
        second += weight * sum(sign * x * mp.npdf(x) for sign, x in [(1, a), (-1, b)] if mp.isfinite(x))
    narrowing = (first / mass) ** 2 - second / mass
    return [float(x) for x in (mp.log(mass), first / mass / sd, narrowing / var, 1 - narrowing)]


def cavity(mean, var):
    return Moments(*np.broadcast_arrays(np.array(mean, dtype=float, ndmin=1), np.array(var, dtype=float)))


@pytest.mark.parametrize("var", [1e-12, 2.0, 1e12])
def test_one_interval_from_hairline_to_half_line_and_far_into_both_tails(var):
    starts = [-1e5, -300, -38, -9, -4.2, -1, -1e-3, 0, 0.3, 3.9, 4.1, 7, 40, 1e3, 1e6]
    widths = [1e-9, 3e-6, 1e-3, 0.06, 0.099, 0.101, 0.45, 1.1, 5, 19, INF]
    start, width = (grid.ravel() for grid in np.meshgrid(starts, widths))
    cuts, weights = np.sqrt(var) * np.array([start, start + width]), np.array([[-INF], [-0.5], [-INF]])
    tilted = interval.tilt(cavity(np.zeros(len(start)), var), cuts, weights)
    assert_allclose(np.transpose(tilted), [exact(0, var, row, weights[:, 0]) for row in cuts.T], rtol=1e-9, atol=1e-90)


def test_mixtures_with_ties_and_infinite_cuts():
    rng = np.random.default_rng(0)
    mean, var = rng.normal(0, 4, 80), 10 ** rng.uniform(-1.5, 3, 80)
    cuts = np.sort(rng.choice([-INF, -2, -0.5, 0, 1e-7, 1, 6, INF], (4, 80)), axis=0)
    weights = rng.normal(0, 3, (5, 80))
    weights[rng.integers(5, size=80), np.arange(80)] = -60
    expected = [exact(*row) for row in zip(mean, var, cuts.T, weights.T, strict=True)]
    assert_allclose(np.transpose(interval.tilt(Moments(mean, var), cuts, weights)), expected, rtol=1e-9, atol=1e-60)


@pytest.mark.parametrize("count", [1, 3])
def test_ordinal_outcomes_agree_with_forward_across_chunks(count):
    rng = np.random.default_rng(1)
    n, cuts = 20_000, np.array([[-1.0], [0.5], [2.0]])[:count]
    belief, outcome = cavity(rng.normal(0, 3, n), rng.uniform(0.1, 2, n)), rng.integers(count + 1, size=n)
    weights = np.where(np.arange(count + 1)[:, None] == outcome, 0.0, -INF)
    tilted, log_probabilities = interval.tilt(belief, cuts, weights), interval.forward(belief, cuts)
    assert_allclose(np.exp(log_probabilities).sum(axis=0), 1, rtol=1e-13)
    assert_allclose(tilted.log_weight, log_probabilities[outcome, np.arange(n)], atol=1e-11)
    last = exact(belief.mean[-1], belief.var[-1], cuts[:, 0], weights[:, -1])
    assert_allclose(np.array(tilted)[:, -1], last, rtol=1e-9, atol=1e-15)


def test_a_certain_value_on_a_cut_belongs_to_the_interval_below():
    belief, cuts = cavity([-1, 0, 0.5, 1, 2], 0), np.array([[0.0], [1.0]])
    assert_array_equal(np.exp(interval.forward(belief, cuts)), np.eye(3)[:, [0, 0, 1, 1, 2]])
    tilted = interval.tilt(belief, cuts, np.array([[-1.0], [-2.0], [-INF]]))
    assert_array_equal(tilted, [[-1, -1, -2, -2, -INF], [0] * 5, [0] * 5, [1] * 5])


@pytest.mark.parametrize(
    ("cuts", "weights", "log_weight"),
    [
        ([0, 1], [-2, -2, -2], -2),
        ([0, 1], [-INF, -INF, -INF], -INF),
        ([1, 1], [-INF, 0, -INF], -INF),
        ([INF, INF], [-INF, 0, -1], -INF),
        ([-INF, INF], [-INF, -3, -INF], -3),
        ([INF], [-1, 0], -1),
        ([-INF], [0, -1], -1),
        ([], [-1], -1),
    ],
)
def test_flat_and_impossible_rows_are_exactly_flat(cuts, weights, log_weight):
    tilted = interval.tilt(cavity(0.3, 2), np.array(cuts, dtype=float)[:, None], np.array(weights, float)[:, None])
    assert_array_equal(np.ravel(tilted), [log_weight, 0, 0, 1])


def test_no_rows():
    assert np.shape(interval.tilt(cavity([], []), np.zeros((2, 1)), np.zeros((3, 0)))) == (4, 0)
    assert interval.forward(cavity([], []), np.zeros((2, 1))).shape == (3, 0)
