"""Each operation's gradient against finite differences, and its expected statistics against quadrature."""

import numpy as np
import pytest
from scipy import special, stats

from fgdsl import tracing
from fgdsl.arrays import contracted, folded, summed_to, unfolded
from fgdsl.fitting import conjugate
from fgdsl.rules import distributions as laws
from fgdsl.rules import normal
from fgdsl.tracing import LOG, LOG_COMPLEMENT, LOG_DET, MEAN, RECIPROCAL, Traced, backward, plain, statistic

RNG = np.random.default_rng(0)
Y, COUNTS = RNG.normal(size=(5, 1, 3)), np.array([0.0, 2, 5])
GAPS = np.where([[[1, 0, 0]], [[0, 0, 0]], [[1, 1, 1]], [[0, 1, 1]], [[0, 0, 0]]], np.nan, Y)


def definite(a):
    return a @ a.swapaxes(-1, -2) + np.eye(3)


# Each takes a matrix (3, 3) and a vector (3,) with entries in (0, 1).
OPERATIONS = {
    "arithmetic": lambda a, b: -(a + b) * (a - 2 * b) / (1 - b),
    "powers": lambda a, b: a**b + 2.0**a + np.sqrt(a * b) + (a - b) ** 2 + b**-1.5,
    "logs": lambda a, b: np.log(a * b / 3) + np.log(1 - b) + np.log1p(a) + np.log(a**2) + np.exp(a),
    "bends": lambda a, b: np.minimum(a, b) + np.abs(a - b) + np.sin(a) * np.cos(b) + np.tanh(a),
    "special": lambda a, b: special.gammaln(a) + special.betaln(a, b) + special.log_ndtr(-30 * a),
    "where": lambda a, b: np.log(np.where(a > b, a, b)),
    "subscripts": lambda a, b: a[[0, 0, 2], 1:] * b[[1, 1], None][None, :, 0],
    "shapes": lambda a, b: a.reshape((9,))[2:5] * a.swapaxes(0, 1) * np.broadcast_to(b, (2, 3, 3)),
    "sums": lambda a, b: a.sum(axis=0) * np.sum(a * b, axis=-1, keepdims=True) + b.sum(),
    "stack": lambda a, b: 1 / np.stack(np.broadcast_arrays(a, b, 2.0), axis=-1),
    "diagonal": lambda a, b: np.diagonal(a * b, axis1=-2, axis2=-1),
    "products": lambda a, b: a @ a + np.matvec(a, b) * np.vecmat(b, a) + np.vecdot(a, b),
    "inverse": lambda a, b: np.linalg.inv(b[0] * definite(a)) + statistic(definite(a)[None][[0, 0]] / b[1], LOG_DET)[0],
    "Normal": lambda a, b: normal.log_density(Y, a, normal.variance(b), 1),
    "Normal, doubt": lambda a, b: normal.log_density(GAPS, b, normal.variance(a), 0, np.full(3, 0.3)),
    "Normal, vectors": lambda a, b: normal.log_density(Y, a * b, normal.covariance(definite(a)), 1),
    "Normal, groups": lambda a, b: normal.log_density(Y, a, normal.covariance(b[:, None, None] * definite(a)), 1),
    "Normal, gaps": lambda a, b: normal.log_density(GAPS, a, normal.covariance(b[:, None, None] * definite(a)), 1),
    "Normal, vector doubt": lambda a, b: normal.log_density(
        Y, b, normal.covariance(definite(a)), 1, Y[..., None] * Y[..., None, :]
    ),
    "Bernoulli": lambda a, b: laws.Flip(COUNTS > 0, a * b).log_density(np.eye(3) > 0),
    "links": lambda a, b: laws.Probit(a).log_density(COUNTS > 0) + laws.Logit(a - b).log_density(COUNTS > 0),
    "counts": lambda a, b: laws.Poisson(a).log_density(COUNTS) + laws.Binomial(5, b).log_density(COUNTS),
    "tails": lambda a, b: laws.StudentT(9 * b, a, b).log_density(Y) + laws.Laplace(a, b).log_density(Y),
    "priors": lambda a, b: laws.Beta(a, b).log_density(0.3) + laws.Gamma(a, b).log_density(2.0),
    "Dirichlet": lambda a, b: laws.Dirichlet(a + b).log_density(np.array([0.2, 0.3, 0.5])),
    "Wishart": lambda a, b: laws.Wishart(3 + b[0], definite(a)).log_density(np.eye(3) + 0.3),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_gradients_match_finite_differences(name):
    rng, operation = np.random.default_rng(1), OPERATIONS[name]
    values = rng.uniform(0.1, 0.9, (3, 3)), rng.uniform(0.1, 0.9, 3)
    sources = [Traced(value) for value in values]
    result = operation(*sources)
    np.testing.assert_allclose(result.value, operation(*values), rtol=1e-12)
    weights = rng.normal(size=result.shape)
    flows = backward([(result, weights)])
    for value, source in zip(values, sources, strict=True):
        for place in np.ndindex(value.shape):
            step = np.zeros(value.shape)
            step[place] = 1e-6
            sides = [[each + sign * step if each is value else each for each in values] for sign in (1, -1)]
            difference = np.sum(weights * (operation(*sides[0]) - operation(*sides[1]))) / 2e-6
            slope = flows[source.time].slope[place] if source.time in flows else 0
            assert slope == pytest.approx(difference, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("spreads", [(), (3, 1), (2, 1, 1)])
@pytest.mark.parametrize("centres", [(3, 1), (2, 3, 1)])
def test_a_large_table_of_normals_has_the_densities_and_gradients_of_each(centres, spreads):
    rng = np.random.default_rng(0)
    y, mean, variance = 1e6 + rng.normal(size=110_000), 1e6 + rng.normal(size=centres), rng.uniform(1, 2, spreads)
    sources = Traced(mean), Traced(variance)
    table = normal.log_density(y, sources[0], normal.variance(sources[1]), 0)
    np.testing.assert_allclose(table.value, stats.norm.logpdf(y, mean, np.sqrt(variance)), rtol=1e-13)
    weights, pulls = rng.random(table.shape), (y - mean) / variance
    flows = backward([(table, weights)])
    for source, slopes in zip(sources, (pulls, (pulls**2 - 1 / variance) / 2), strict=True):
        np.testing.assert_allclose(flows[source.time].slope, summed_to(weights * slopes, source.shape), rtol=1e-9)


@pytest.mark.parametrize("rows", [0, 1, 700, 60_000])
def test_the_density_of_vectors(rows):
    rng = np.random.default_rng(2)
    y, means, covariances = (
        rng.normal(size=(rows, 3)),
        rng.normal(size=(2, 1, 3)),
        definite(rng.normal(size=(2, 1, 3, 3))),
    )
    traced = normal.log_density(y, source := Traced(means), normal.covariance(covariances), 1)
    slopes = backward([(traced, np.ones((2, rows)))])[source.time].slope
    for mean, covariance, found, slope in zip(means[:, 0], covariances[:, 0], traced.value, slopes[:, 0], strict=True):
        np.testing.assert_allclose(found, stats.multivariate_normal(mean, covariance).logpdf(y))
        np.testing.assert_allclose(slope, np.linalg.solve(covariance, (y - mean).sum(axis=0)))


def test_missing_entries_are_integrated_out():
    covariance = definite(np.arange(9).reshape(3, 3) / 5)
    for row, found in zip(
        GAPS[:, 0], normal.log_density(GAPS[:, 0], COUNTS, normal.covariance(covariance), 1), strict=True
    ):
        seen = ~np.isnan(row)
        exact = (
            stats.multivariate_normal(COUNTS[seen], covariance[seen][:, seen]).logpdf(row[seen]) if seen.any() else 0
        )
        assert found == pytest.approx(exact)


@pytest.mark.parametrize("family", [conjugate.Gamma, conjugate.TiltedGamma])
@pytest.mark.parametrize("function", [np.log, np.sqrt, lambda x: np.log(3 / x**2), lambda x: 1 / np.sqrt(2 * x)])
def test_a_function_of_a_belief_gives_its_expectation(family, function):
    belief = family("x", (), {LOG: np.array(2.5), MEAN: np.array(-2.0)})
    exact = stats.gamma(3.5, scale=0.5)
    assert plain(function(belief.source)) == pytest.approx(exact.expect(function), rel=2e-3)
    assert belief.entropy() == pytest.approx(exact.entropy(), abs=2e-3)


def test_beliefs_have_the_moments_and_entropies_of_their_families():
    beta = conjugate.Beta("p", (), {LOG: np.array(2.0), LOG_COMPLEMENT: np.array(4.0)})
    assert plain(np.log(1 - beta.source)) == pytest.approx(stats.beta(3, 5).expect(lambda p: np.log(1 - p)))
    assert beta.entropy() == pytest.approx(stats.beta(3, 5).entropy())
    assert conjugate.Dirichlet("w", (3,), {LOG: COUNTS}).entropy() == pytest.approx(
        stats.dirichlet(COUNTS + 1).entropy()
    )
    scale = np.array([[2.0, 0.5], [0.5, 1]])
    wishart = conjugate.Wishart("W", (2, 2), {LOG_DET: np.array(1.5), MEAN: -np.linalg.inv(scale) / 2})
    assert wishart.entropy() == pytest.approx(stats.wishart(6, scale).entropy())
    np.testing.assert_allclose(wishart.expected(tracing.INVERSE), stats.invwishart(6, np.linalg.inv(scale)).mean())
    both = conjugate.TiltedGamma("x", (), {LOG: np.array(1.0), MEAN: np.array(-1.5), RECIPROCAL: np.array(-1.5)})
    assert both.expected(MEAN) == pytest.approx(stats.geninvgauss(2, 3).mean(), rel=1e-4)


def test_sums_of_products_need_no_product():
    rng = np.random.default_rng(3)
    for _ in range(50):
        full = tuple(rng.integers(2, 4, 3).tolist())
        one, other, shape = (tuple(np.where(rng.random(3) < 0.5, full, 1).tolist()) for _ in range(3))
        one, other = rng.normal(size=one), rng.normal(size=other)
        np.testing.assert_allclose(
            contracted(one, other, full, shape), summed_to(np.broadcast_to(one * other, full), shape)
        )
        vectors = rng.normal(size=(*full, 2))
        np.testing.assert_array_equal(unfolded(folded(vectors, shape, full), shape, full), vectors)
