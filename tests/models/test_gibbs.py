"""Gibbs sampling agrees with exact answers, within the error that its own diagnostics give."""

from itertools import product

import numpy as np
import pytest
from scipy import stats

import fgdsl
from fgdsl.alternation.summaries import diagnostics

GIBBS = {"method": "gibbs", "chains": 2, "draws": 600}
X, Y = np.array([1.0, 2, 3, -1, -2, 2.5]), np.array([1, 1, 1, 0, 0, 0])


def assert_agrees(belief, mean, sd):
    error = 4.5 / np.sqrt(belief.ess)
    assert np.all(np.abs(belief.mean - mean) <= error * sd + 1e-12)
    assert np.all(np.abs(belief.sd - sd) <= 1.5 * error * sd + 1e-12)
    assert np.all(belief.ess > 50)


def moments(grid, log_weights):
    weights = np.exp(log_weights - log_weights.max())
    mean = np.average(grid, weights=weights)
    return mean, np.sqrt(np.average((grid - mean) ** 2, weights=weights))


@pytest.mark.parametrize(
    ("text", "data"),
    [
        (
            "x[0] ~ Normal(0, 2); x[t] ~ Normal(x[t-1], 1); y[t] ~ Normal(x[t], 1)",
            {"y": [1, None, *np.sin(range(300))]},
        ),
        ("s[0] ~ Bernoulli(0.5); s[t] ~ Flip(s[t-1], 0.2); y[t] ~ Normal(s[t], 1)", {"y": [0, 1, None, 0.5]}),
        ("p ~ Beta(2, 3); k ~ Binomial(10, p)", {"k": 4}),
        ("tau ~ Gamma(shape=4, rate=2); a[j] ~ Normal(0, sd=tau); y[j] ~ Normal(a[j], 4)", {"y": [5, -1, 3]}),
    ],
)
def test_models_that_messages_solve_exactly(text, data):
    model = fgdsl.parse(text)
    sampled = model.infer(data, **GIBBS)
    for name, belief in model.infer(data).items():
        assert_agrees(sampled[name], belief.mean, belief.sd)
    assert sampled.converged and not sampled.exact and sampled.log_evidence is None


@pytest.mark.parametrize(
    ("rest", "chance"),
    [
        ("y[i] ~ Probit(b * x[i])", stats.norm.cdf),
        ("z[i] ~ Probit(b * x[i]); y[i] ~ Flip(z[i], 0.2)", lambda u: 0.2 + 0.6 * stats.norm.cdf(u)),
        ("z[i] ~ Probit(b * x[i]); w[i] ~ Flip(z[i], 0.2); y[i] = w[i]", lambda u: 0.2 + 0.6 * stats.norm.cdf(u)),
        ("y[i] ~ Logit(b * x[i])", stats.logistic.cdf),
    ],
)
def test_sites_against_quadrature(rest, chance):
    b = np.linspace(-8, 8, 4001)
    log_weights = stats.norm.logpdf(b) + stats.bernoulli.logpmf(Y, chance(b[:, None] * X)).sum(axis=1)
    sampled = fgdsl.parse(f"b ~ Normal(0, 1); {rest}").infer({"x": X, "y": Y}, query="b", **GIBBS)
    assert_agrees(sampled["b"], *moments(b, log_weights))


def test_a_conjugate_tie_against_quadrature():
    y, tau = X[:4], np.linspace(0.001, 6, 1500)
    log_weights = stats.gamma.logpdf(tau, 3) + [stats.multivariate_normal(cov=4 + np.eye(4) / t).logpdf(y) for t in tau]
    model = fgdsl.parse("m ~ Normal(0, 4); tau ~ Gamma(shape=3, rate=1); y[i] ~ Normal(m, precision=tau)")
    assert_agrees(model.infer({"y": y}, **GIBBS)["tau"], *moments(tau, log_weights))


def test_a_gate_against_enumeration():
    y, prior, states = X[:4], np.array([-1.0, 2.0]), np.array(list(product((0, 1), repeat=4)))
    weights = np.array([stats.multivariate_normal(prior[c], np.eye(4) * 2 + (c[:, None] == c)).pdf(y) for c in states])
    chances = weights @ states / weights.sum()
    model = fgdsl.parse("mu[k] ~ Normal(m[k], 1); c[i] ~ Bernoulli(0.5); y[i] ~ Normal(mu[c[i]], 2)")
    assert_agrees(model.infer({"y": y, "m": prior}, **GIBBS)["c"], chances, np.sqrt(chances * (1 - chances)))


def test_the_same_call_gives_the_same_draws():
    model = fgdsl.parse("a ~ Normal(0, 1); constrain a > 0")
    one, same, other = (model.infer(**GIBBS, rng=seed).draws["a"] for seed in (1, 1, 2))
    assert one.shape == (2, 600) and one.min() > 0
    assert (one == same).all() and (one != other).all()


def test_the_diagnostics_of_an_autoregression():
    rng, draws = np.random.default_rng(0), np.zeros((4, 5000))
    for t in range(1, 5000):
        draws[:, t] = 0.8 * draws[:, t - 1] + rng.normal(size=4)
    r_hat, ess = diagnostics(draws)
    assert (r_hat, ess) == (pytest.approx(1, abs=0.01), pytest.approx(20_000 / 9, rel=0.15))
    assert diagnostics(draws + 2 * np.arange(4)[:, None])[0] > 1.5


def test_batches_of_proposals_find_a_skewed_posterior():
    model = fgdsl.parse("a ~ Normal(0, var=4); y[i] ~ Probit(a)")
    post = model.infer({"y": [True] * 5}, method="gibbs", draws=4000)
    a = np.linspace(-10, 14, 4001)
    below = np.cumsum(np.exp(-(a**2) / 8) * stats.norm.cdf(a) ** 5)
    shares = np.array([0.05, 0.5, 0.95])
    found = np.interp(np.quantile(post.draws["a"], shares), a, below / below[-1])
    np.testing.assert_allclose(found, shares, atol=0.015)
