"""Any scalar likelihood of one projection runs, and agrees with a grid over its one weight."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, ndtr

import fgdsl


def of_error(log_factor):
    """A factor of y − u that scipy has no distribution for, with data from a normal one."""
    return lambda u: SimpleNamespace(rvs=stats.norm(u, 0.3).rvs, logpdf=lambda y: log_factor(y - u))


LIKELIHOODS = {
    "y[i] ~ Normal(0, var=exp(u[i]))": lambda u: stats.norm(0, np.exp(u / 2)),
    "y[i] ~ Normal(u[i], sd=exp(u[i]))": lambda u: stats.norm(u, np.exp(u)),
    "y[i] ~ Normal(tanh(u[i]), sd=0.1)": lambda u: stats.norm(np.tanh(u), 0.1),
    "y[i] ~ Normal(sin(u[i]), sd=0.2)": lambda u: stats.norm(np.sin(u), 0.2),
    "y[i] ~ Normal(u[i]^3, sd=0.3)": lambda u: stats.norm(u**3, 0.3),
    "y[i] ~ Normal(abs(u[i] + 1), sd=0.3)": lambda u: stats.norm(abs(u + 1), 0.3),
    "y[i] ~ Normal(ifelse(u[i] > 0, u[i], 0), sd=0.3)": lambda u: stats.norm(np.maximum(u, 0), 0.3),
    "y[i] ~ Bernoulli(1 - exp(-exp(u[i])))": lambda u: stats.bernoulli(-np.expm1(-np.exp(u))),
    "y[i] ~ Bernoulli(0.25 + 0.75 / (1 + exp(-u[i])))": lambda u: stats.bernoulli(0.25 + 0.75 * expit(u)),
    "y[i] ~ Binomial(1000, 1 / (1 + exp(-u[i])))": lambda u: stats.binom(1000, expit(u)),
    "y[i] ~ Poisson(log(1 + exp(u[i])))": lambda u: stats.poisson(np.logaddexp(0, u)),
    "y[i] ~ Poisson(1e4 * exp(u[i]))": lambda u: stats.poisson(1e4 * np.exp(u)),
    "y[i] ~ Gamma(shape=2, rate=exp(-u[i]))": lambda u: stats.gamma(2, scale=np.exp(u)),
    "y[i] ~ Gamma(shape=exp(u[i]), rate=1)": lambda u: stats.gamma(np.exp(u)),
    "y[i] ~ Beta(9 / (1 + exp(-u[i])), 9 / (1 + exp(u[i])))": lambda u: stats.beta(9 * expit(u), 9 * expit(-u)),
    "y[i] ~ StudentT(df=1, loc=u[i], scale=0.01)": lambda u: stats.cauchy(u, 0.01),
    "y[i] ~ StudentT(df=3, loc=0, scale=exp(u[i]))": lambda u: stats.t(3, 0, np.exp(u)),
    "y[i] ~ Laplace(loc=100 * u[i], scale=1)": lambda u: stats.laplace(100 * u),
    "z[i] ~ Logit(u[i]); y[i] ~ Flip(z[i], 0.1)": lambda u: stats.bernoulli(0.1 + 0.8 * expit(u)),
    "h[i] ~ Normal(u[i], var=0.5); y[i] ~ Probit(h[i])": lambda u: stats.bernoulli(ndtr(u / 1.5**0.5)),
    "factor 1 / (1 + (y[i] - u[i])^2)": of_error(lambda e: -np.log1p(e * e)),
    "factor exp(-(y[i] - u[i])^4)": of_error(lambda e: -(e**4)),
    "factor exp(-(y[i] - u[i]) * (0.9 - (y[i] < u[i])))": of_error(lambda e: -e * (0.9 - (e < 0))),
    "wild[i] ~ Bernoulli(0.1); y[i] ~ Normal(u[i], sd=ifelse(wild[i], 10, 0.3))": of_error(
        lambda e: np.log(0.1 * stats.norm.pdf(e, 0, 10) + 0.9 * stats.norm.pdf(e, 0, 0.3))
    ),
}


def on_a_grid(law, x, y):
    """The weight's mean and standard deviation, and the log evidence. A first grid finds the mass for a second."""
    grid = np.linspace(-7, 7, 1401)
    for _ in range(2):
        weights, given = grid, law(np.outer(grid, x))
        log_density = (given.logpmf if hasattr(given, "logpmf") else given.logpdf)(y).sum(axis=1)
        log_density += stats.norm.logpdf(grid)
        held = grid[log_density > log_density.max() - 30]
        grid = np.linspace(held[0] - 0.01, held[-1] + 0.01, 2001)
    density = np.exp(log_density - log_density.max())
    mean = np.average(weights, weights=density)
    sd = np.sqrt(np.average((weights - mean) ** 2, weights=density))
    return mean, sd, log_density.max() + np.log(np.trapezoid(density, weights))


@pytest.mark.parametrize("text", LIKELIHOODS)
def test_one_row_is_exact_and_many_are_close(text):
    model, law = fgdsl.parse(f"b ~ Normal(0, var=1); u[i] = b * x[i]; {text}"), LIKELIHOODS[text]
    for rows, tol in (1, 1e-3), (60, 0.1):
        rng = np.random.default_rng(1)
        x = rng.normal(size=rows)
        y = np.atleast_1d(law(0.7 * x).rvs(random_state=rng))
        post, (mean, sd, log_evidence) = model.infer({"x": x, "y": y}, query=["b"]), on_a_grid(law, x, y)
        assert post["b"].mean == pytest.approx(mean, abs=tol * sd)
        assert post["b"].sd == pytest.approx(sd, rel=tol)
        assert post.log_evidence == pytest.approx(log_evidence, abs=tol)


def test_zero_inflated_counts():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    y = rng.poisson(np.exp(0.7 * x)) * (rng.random(200) < 0.7)
    model = fgdsl.parse("b ~ Normal(0, var=1); on[i] ~ Bernoulli(0.7); y[i] ~ Poisson(on[i] * exp(b * x[i]))")
    post = model.infer({"x": x, "y": y})

    def law(u):
        return SimpleNamespace(logpmf=lambda y: np.log(0.3 * (y == 0) + 0.7 * stats.poisson.pmf(y, np.exp(u)) + 1e-300))

    np.testing.assert_allclose([post["b"].mean, post["b"].sd, post.log_evidence], on_a_grid(law, x, y), rtol=0.01)
    assert (post["on"].probs[y > 0, 1] == 1).all()


@pytest.mark.parametrize("rows", [600, 6000])
def test_many_hard_edges_do_not_collapse_the_belief(rows):
    x = np.random.default_rng(1).normal(size=rows)
    y = 0.7 * x > 0.3
    b = fgdsl.parse("b ~ Normal(0, var=100); y[i] = b * x[i] > 0.3").infer({"x": x, "y": y})["b"]
    low, high = 0.3 / x[y].min(), 0.3 / x[~y].max()
    assert b.mean == pytest.approx((low + high) / 2, abs=0.05 * (high - low))
    assert b.sd == pytest.approx((high - low) / 12**0.5, rel=0.2)


def test_a_rate_that_the_prior_keeps_positive_needs_no_link():
    y = np.random.default_rng(0).poisson(50, 5000)
    post = fgdsl.parse("rate ~ Normal(40, sd=4); y[i] ~ Poisson(rate)").infer({"y": y})
    grid = np.linspace(49, 51, 2001)
    log_density = stats.norm.logpdf(grid, 40, 4) + y.sum() * np.log(grid) - len(y) * grid
    assert post["rate"].mean == pytest.approx(np.average(grid, weights=np.exp(log_density - log_density.max())))


def test_a_likelihood_that_is_undefined_where_the_belief_lies_is_refused():
    with pytest.raises(fgdsl.InferenceError, match="undefined"):
        fgdsl.parse("rate ~ Normal(0, sd=4); y[i] ~ Poisson(rate)").infer({"y": [1, 2]})
