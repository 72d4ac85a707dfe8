"""The covariance that linear response restores, against posteriors by quadrature."""

import numpy as np
import pytest
from examples_discrete import probit_pools
from scipy import special, stats

import fgdsl
from fgdsl.fitting import response

FACTOR = "z[i] ~ Normal(0, var=1); w[j] ~ Normal(1, var=1); y[i, j] ~ Normal(w[j] * z[i], var=r)"


def moments(places, log_weights):
    weights = special.softmax(log_weights)
    mean = weights @ places
    return mean, (places - mean).T * weights @ (places - mean)


def grid(post, *elements):
    """Round the fitted means of these pairs of a name and a position."""
    lines = [post[name].mean[at] + post[name].sd[at] * np.linspace(-6, 6, 41) for name, at in elements]
    return np.stack(np.meshgrid(*lines), axis=-1).reshape(-1, len(lines))


def one_factor(rows, r):
    rng = np.random.default_rng(0)
    return {"y": np.outer(rng.normal(size=rows), [1.5, 0.8]) + r**0.5 * rng.normal(size=(rows, 2)), "r": r}


def log_marginal(y, cov):
    return -(len(y) * np.linalg.slogdet(cov)[1] + np.sum(np.linalg.inv(cov) * (y.T @ y), axis=(1, 2))) / 2


@pytest.mark.parametrize("rows, r", [(150, 1.0), (150, 0.01), (1500, 2.0)])
def test_loadings(rows, r):
    post = fgdsl.parse(FACTOR + "; gap = w[0] - w[1]").infer(data := one_factor(rows, r))
    w = grid(post, ("w", 0), ("w", 1))
    cov = w[:, :, None] * w[:, None] + r * np.eye(2)
    _, truth = moments(w, log_marginal(data["y"], cov) - np.sum((w - 1) ** 2, axis=1) / 2)
    np.testing.assert_allclose(post["w"].sd, np.sqrt(truth.diagonal()), rtol=0.07)
    assert post["gap"].sd == pytest.approx(np.sqrt([1, -1] @ truth @ [1, -1]), rel=0.07)
    assert "Linear response" in post.approximations[0]


@pytest.mark.parametrize("spread, power", [("precision=s[group[j]]", -1), ("var=s[group[j]]", 1)])
def test_the_noise_follows(spread, power):
    model = FACTOR.replace("var=r", spread) + "; s[k] ~ Gamma(shape=2, rate=2)"
    y = one_factor(300, 1.0)["y"]
    post = fgdsl.parse(model).infer({"y": y, "group": [1, 1]})
    places = grid(post, ("w", 0), ("w", 1), ("s", 1))
    w, s = places[:, :2], places[:, 2]
    cov = w[:, :, None] * w[:, None] + s[:, None, None] ** power * np.eye(2)
    _, truth = moments(places, log_marginal(y, cov) - np.sum((w - 1) ** 2, axis=1) / 2 + np.log(s) - 2 * s)
    np.testing.assert_allclose([*post["w"].sd, post["s"].sd[1]], np.sqrt(truth.diagonal()), rtol=0.07)
    assert post["s"].sd[0] == pytest.approx(0.5**0.5, rel=1e-3)  # nothing reads it


def test_a_product_inside_a_link():
    rng = np.random.default_rng(0)
    y = rng.logistic(size=(400, 6)) < np.outer(rng.normal(size=400), np.repeat([1.5, 0.8], 3))
    model = "z[i] ~ Normal(0, var=1); a[k] ~ Normal(1, var=1); y[i, j] ~ Logit(a[kind[j]] * z[i])"
    post = fgdsl.parse(model).infer({"y": y, "kind": np.repeat([0, 1], 3)})
    a, (z, weights) = grid(post, ("a", 0), ("a", 1)), np.polynomial.hermite_e.hermegauss(30)
    scores, counts = np.unique(y.reshape(-1, 2, 3).sum(axis=2), axis=0, return_counts=True)
    chances = stats.binom.pmf(scores[:, None, :, None], 3, special.expit(a[..., None] * z)).prod(axis=2) @ weights
    _, truth = moments(a, counts @ np.log(chances) - np.sum((a - 1) ** 2, axis=1) / 2)
    np.testing.assert_allclose(post["a"].sd, np.sqrt(truth.diagonal()), rtol=0.15)


@pytest.mark.parametrize("r", [1.0, 1e-5])
def test_draws_agree_with_the_beliefs(r):
    post = fgdsl.parse(FACTOR + "; fit[i, j] = w[j] * z[i]").infer(one_factor(60, r))
    drawn = post.sample(3000)
    for name in post:
        np.testing.assert_allclose(drawn[name].std(axis=0), post[name].sd, rtol=0.1)
    np.testing.assert_allclose(post["w"].interval(0.9), np.quantile(drawn["w"], [0.05, 0.95], axis=0), atol=0.02)


@pytest.mark.parametrize("r", [1.0, 1e-4])
def test_predictions_go_on_from_the_wide_belief(r):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2))
    model = fgdsl.parse(
        """x[i] ~ Normal(zeros(2), var=1); b ~ Normal(zeros(2), var=10)
        seen[i] ~ Normal(x[i], var=1); y[i] ~ Normal(dot(x[i], b), var=r); line[i] = dot(at[i], b)"""
    )
    post = model.infer({"seen": x + rng.normal(size=x.shape), "y": x @ [2, -1] + rng.normal(size=200), "at": x, "r": r})
    assert post.predict({"at": [[1, 2]]})["line"].var[0] == pytest.approx([1, 2] @ post["b"].cov @ [1, 2])


def test_a_rotation_does_not_spread_the_products():
    rng = np.random.default_rng(0)
    whole = rng.normal(size=(30, 2)) @ rng.normal(size=(2, 20))
    y = np.where(gaps := rng.random(whole.shape) < 0.3, np.nan, whole + 0.1 * rng.normal(size=whole.shape))
    post = fgdsl.load("models/low_rank.fg").infer({"y": y, "rank": 2, "r": 0.01})
    assert np.median(post["y"].sd[gaps]) == pytest.approx(
        np.sqrt(0.01 + np.mean((post["y"].mean - whole)[gaps] ** 2)), rel=0.1
    )
    assert np.median(post.sample(400)["y"].std(axis=0)[gaps] / post["y"].sd[gaps]) == pytest.approx(1, abs=0.1)


def test_carried_factors_do_not_spread_their_product():
    (user, item), y = np.indices((40, 2)).reshape(2, -1), one_factor(40, 1e-4)["y"].ravel()
    model = fgdsl.parse(FACTOR.replace("y[i, j] ~ Normal(w[j] * z[i]", "y[n] ~ Normal(w[item[n]] * z[user[n]]"))
    post = model.infer({"y": np.append(y, np.nan), "user": [*user, 3], "item": [*item, 1], "r": 1e-4})
    assert post.predict({"user": [3], "item": [1]})["y"].sd[0] == pytest.approx(post["y"].sd[-1], rel=0.05)


def test_a_cut_that_stays_is_named(monkeypatch):
    monkeypatch.setattr(response, "MOST_LOADINGS", 10)
    post = fgdsl.parse(FACTOR).infer(one_factor(50, 1.0))
    assert "too narrow" in post.approximations[0] and post.sample(2)["w"].shape == (2, 2)


@pytest.mark.parametrize("rows", [15, 1500])
def test_sites_that_a_discrete_region_couples(rows):
    data = probit_pools(np.random.default_rng(0), rows)
    post = fgdsl.load("models/probit_pools.fg").infer(data)
    beta = grid(post, ("beta", 0), ("beta", 1))
    healthy = special.ndtr(-data["x"] @ beta.T)
    positive = 0.95 - 0.9 * np.array([healthy[pool].prod(axis=0) for pool in data["members"]])
    logs = stats.bernoulli.logpmf(data["y"][:, None], positive).sum(axis=0) - np.sum(beta**2, axis=1) / 2
    np.testing.assert_allclose(post["beta"].var, moments(beta, logs)[1].diagonal(), rtol=0.1)
    np.testing.assert_allclose(post.sample(4000, query="beta")["beta"].var(axis=0), post["beta"].var, rtol=0.07)


NOISY_COVARIATES = """a ~ Normal(0, sd=1000); b ~ Normal(zeros(3), sd=10); x[i] ~ Normal(centre * ones(3), var=1)
seen[i] ~ Normal(x[i], var=1); y[i] ~ Normal(a + dot(b, x[i]), precision=tau)"""


def noisy_covariates(centre, b):
    rng = np.random.default_rng(0)
    x = rng.normal(centre, size=(150, 3))
    return {"seen": rng.normal(x), "y": rng.normal(1 + x @ b, 0.5), "centre": centre}


def test_an_intercept_does_not_spread_predictions_from_uncentred_covariates():
    post = fgdsl.parse(NOISY_COVARIATES).infer(noisy_covariates(50, [2, -1, 0.5]) | {"tau": 4})
    b = post["b"].mean  # half of each covariate's variance is left
    assert post.predict({"seen": [[51.0] * 3]})["y"].sd[0] == pytest.approx(np.sqrt(b @ b / 2 + 0.25), rel=0.05)


@pytest.mark.parametrize("b, is_weak", [([6, -3, 1.5], True), ([0.2, -0.1, 0.1], False)])
def test_a_noise_that_the_factors_hide_is_named(b, is_weak):
    post = fgdsl.parse(NOISY_COVARIATES + "; tau ~ Gamma(shape=2, rate=1)").infer(noisy_covariates(0, b))
    assert any("hardly tell tau" in remark for remark in post.remarks) == is_weak
    assert (post["tau"].sd > 0.3 * post["tau"].mean) == is_weak
