"""Models with priors on their parameters, against closed forms, enumeration, quadrature and sampling."""

import runpy
from itertools import islice, product

import numpy as np
import pytest
from examples_learning import EXAMPLES
from scipy import integrate, special, stats

import fgdsl

SAMPLERS = runpy.run_path("benchmarks/samplers.py")


def infer(name, data, **options):
    return fgdsl.load(f"models/{name}.fg").infer(data, **options)


def example(name, n):
    return EXAMPLES[name](np.random.default_rng(0), n)


def log_beta(counts):
    return np.sum(special.gammaln(counts).sum(axis=-1) - special.gammaln(counts.sum(axis=-1)))


def log_gamma_poisson(y, shape, rate):
    total = shape + y.sum()
    return (
        shape * np.log(rate)
        - total * np.log(rate + len(y))
        + np.log(special.poch(shape, y.sum()))
        - special.gammaln(y + 1).sum()
    )


def test_ab_test():
    post = infer("ab_test", {"nA": 100, "nB": 120, "kA": 30, "kB": 45})
    a, b = stats.beta(31, 71), stats.beta(46, 76)
    assert (post["pA"].mean, post["pB"].sd, post.log_evidence) == pytest.approx((a.mean(), b.std(), -np.log(101 * 121)))
    np.testing.assert_allclose(post["pA"].interval(0.9), a.interval(0.9))
    assert post["better"].probs[1] == pytest.approx(integrate.quad(lambda p: b.pdf(p) * a.cdf(p), 0, 1)[0], abs=1e-3)


def test_conjugate_trees_are_exact():
    counts, symbols, y = np.array([1, 4, 0]), np.array([0, 2, 2, 1, 2]), np.random.default_rng(0).normal(size=(6, 2))
    text = """rate ~ Gamma(shape=2, rate=3); counts[i] ~ Poisson(rate)
        p ~ Dirichlet([1, 2, 3]); symbols[j] ~ Categorical(p)
        W ~ Wishart(df=3, scale=eye(2)); y[n] ~ Normal([0, 0], precision=W)"""
    post = fgdsl.parse(text).infer({"counts": counts, "symbols": symbols, "y": y})
    wishart = stats.wishart(9, np.linalg.inv(np.eye(2) + y.T @ y))
    assert post.exact and (post["rate"].mean, post["rate"].var) == pytest.approx((7 / 6, 7 / 36))
    np.testing.assert_allclose(post["p"].cov, stats.dirichlet([2, 3, 6]).cov())
    np.testing.assert_allclose(post["W"].mean, wishart.mean())
    vectors = stats.norm.logpdf(y).sum() + stats.wishart(3, np.eye(2)).logpdf(np.eye(2)) - wishart.logpdf(np.eye(2))
    tables = log_beta(np.array([2, 3, 6])) - log_beta(np.array([1, 2, 3]))
    assert post.log_evidence == pytest.approx(log_gamma_poisson(counts, 2, 3) + tables + vectors)


def assert_bound(post, exact, gap):
    assert not post.exact and exact - gap < post.log_evidence < exact


def test_the_bound_of_a_regression():
    data, taus = example("regression_unknown_noise", 15), np.arange(0.01, 8, 0.02)
    logs = [
        stats.multivariate_normal.logpdf(data["y"], cov=10 * data["x"] @ data["x"].T + np.eye(15) / tau) - tau
        for tau in taus
    ]
    post = infer("regression_unknown_noise", data)
    assert_bound(post, special.logsumexp(logs, b=0.02), 0.2)
    assert post["tau"].mean == pytest.approx(special.softmax(logs) @ taus, rel=0.01)


def test_the_bound_of_a_hidden_markov_model():
    y, logs = np.array([3, 5, 2, 30, 26, 33, 4, 6]), []
    for s in map(np.array, product((0, 1), repeat=len(y))):
        counts = 1 + np.eye(2)[s[:-1]].T @ np.eye(2)[s[1:]]
        logs.append(np.log(0.5) + log_beta(counts) + sum(log_gamma_poisson(y[s == k], 2, 0.1) for k in (0, 1)))
    assert_bound(
        infer("bayesian_hmm", {"y": y, "K": 2}), special.logsumexp(logs) - np.log(2), 0.01
    )  # one of two namings


def test_the_bound_of_crowd_labels():
    item, worker = np.divmod(np.arange(18), 3)
    label, prior, logs = np.array([0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1]), 1 + 4 * np.eye(2), []
    for truth in map(np.array, product((0, 1), repeat=6)):
        counts = np.tile(prior, (3, 1, 1))
        np.add.at(counts, (worker, truth[item], label), 1)
        logs.append(log_beta(1 + np.bincount(truth, minlength=2)) + log_beta(counts) - 3 * log_beta(prior))
    post = infer("crowd_labels", {"item": item, "worker": worker, "label": label, "K": 2, "prior": prior})
    assert_bound(post, special.logsumexp(logs), 0.5)


def test_the_bound_of_a_gate():
    y, logs = np.array([-2.1, -1.5, 2.2, 3.0, 0.9]), []
    for c in map(np.array, product((0, 1), repeat=5)):
        logs.append(stats.multivariate_normal.logpdf(y, 2 * c - 1, np.eye(5) + np.equal.outer(c, c)) - 5 * np.log(2))
    text = "mu[k] ~ Normal([-1, 1][k], var=1); c[i] ~ Categorical([0.5, 0.5]); y[i] ~ Normal(mu[c[i]], var=1)"
    assert_bound(fgdsl.parse(text).infer({"y": y}), special.logsumexp(logs), 0.3)


def test_the_bound_of_a_product():
    y, a = np.array([2.0, -1.2, 0.4, 3.1]), np.arange(-4, 8, 0.01)
    logs = stats.norm.logpdf(a, 2) + stats.norm.logpdf(y, 0, np.sqrt(1 + a[:, None] ** 2)).sum(axis=1)
    post = fgdsl.parse("a ~ Normal(2, var=1); z[i] ~ Normal(0, var=1); y[i] ~ Normal(a * z[i], var=1)").infer(
        {"y": y}, factorize="a"
    )
    assert_bound(post, special.logsumexp(logs, b=0.01), 1)


# Rows; and for some unknowns, the largest error of a mean and the least ratio of deviations, beside a short MCMC run.
SAMPLED = {
    "bayesian_mixture": (150, {"mu": (0.2, 0.8), "W": (0.25, 0.7), "w": (0.2, 0.85)}),
    "factor_analysis": (150, {"loading": (0.3, 0.85), "tau": (0.3, 0.75)}),
    "item_response": (1000, {"theta": (0.4, 0.75), "a": (0.6, 0.8), "b": (0.6, 0.65)}),
    "missing_covariate": (100, {"beta": (0.2, 0.9), "tau": (0.25, 0.9)}),
    "probabilistic_pca": (60, {"mu": (0.15, 0.9), "tau": (0.25, 0.9)}),
    "unknown_flip_rate": (150, {"alpha": (0.2, 0.7), "beta": (0.2, 0.7)}),
}


@pytest.mark.parametrize("name", SAMPLED)
def test_against_sampling(name):
    rows, limits = SAMPLED[name]
    post = infer(name, data := example(name, rows))
    start = {"start": post} if name == "bayesian_mixture" else {}
    draws = list(islice(SAMPLERS[name](np.random.default_rng(0), **data, **start), 200, 1700))
    assert post.converged
    for unknown, (error, ratio) in limits.items():
        values = np.array([draw[unknown] for draw in draws])
        assert np.max(np.abs(post[unknown].mean - values.mean(axis=0)) / values.std(axis=0)) < error
        assert ratio < np.min(post[unknown].sd / values.std(axis=0)) < 1.3


@pytest.mark.parametrize("mean", ["m", "zeros(2)"])
def test_vectors_with_gaps(mean):
    rng = np.random.default_rng(0)
    y = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 200)
    y[::2, 1] = np.nan
    text = f"m ~ Normal(zeros(2), var=100); W ~ Wishart(df=2, scale=eye(2)); y[i] ~ Normal({mean}, precision=W)"
    post = fgdsl.parse(text).infer({"y": y})
    design = np.vander(y[:, 0], 2)[:, : 1 + (mean == "m")]  # the gaps follow a regression on the whole column
    weights, (squares,), *_ = np.linalg.lstsq(design[1::2], y[1::2, 1])
    np.testing.assert_allclose(post["y"].mean[::2, 1], design[::2] @ weights, atol=0.05)
    np.testing.assert_allclose(post["y"].sd[::2, 1], np.sqrt(squares / 100), rtol=0.07)
    assert np.diff(post.history).min() > -1e-9
    if mean == "m":
        assert post["m"].sd[1] == pytest.approx(
            np.sqrt(squares / 100**2 + weights[0] ** 2 * y[:, 0].var() / 200), rel=0.05
        )


def test_a_mixture_with_gaps_is_calibrated():
    data = example("bayesian_mixture", 200)
    whole, gaps = data["y"].copy(), np.random.default_rng(1).random((200, 2)) < 0.15
    data["y"][gaps] = np.nan
    post = infer("bayesian_mixture", data)
    assert post["w"].mean.min() > 0.2 and np.diff(post.history).min() > -1e-9
    assert np.std((post["y"].mean - whole)[gaps] / post["y"].sd[gaps]) == pytest.approx(1, abs=0.2)
