"""Tangents, points and the modes of continuous and mixed models, against general optimisers."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
from examples_other import EXAMPLES
from scipy import optimize, stats

import fgdsl


def example(name, n):
    return fgdsl.load(Path(__file__).parents[2] / "models" / f"{name}.fg"), EXAMPLES[name](np.random.default_rng(1), n)


def test_a_curve_gives_the_least_squares_fit_and_its_covariance():
    model, data = example("decay", 50)

    def residuals(p):
        return np.r_[(p[0] * np.exp(-p[1] * data["t"]) + p[2] - data["y"]) / 0.1, p / 100]

    fit, belief = optimize.least_squares(residuals, [3, 1, 1], xtol=1e-14, ftol=1e-14), model.infer(data)["p"]
    np.testing.assert_allclose(belief.mean, fit.x, rtol=1e-6)
    np.testing.assert_allclose(belief.cov, np.linalg.inv(fit.jac.T @ fit.jac), rtol=1e-4)


def test_a_nonlinear_constraint_holds_at_the_optimum():
    model, data = example("unit_vector", 30)
    unit = {"type": "eq", "fun": lambda w: w @ w - 1}
    best = optimize.minimize(lambda w: np.sum((data["x"] @ w - data["y"]) ** 2), [1, 0, 0], constraints=unit, tol=1e-14)
    np.testing.assert_allclose(model.infer(data)["w"].mean, best.x, atol=1e-6)
    np.testing.assert_allclose(model.most_probable(data)["w"], best.x, atol=1e-6)


def test_an_observed_function_gives_the_change_of_variables():
    posterior = fgdsl.parse("u ~ Normal(0, var=1); y = exp(u)").infer({"y": 2})
    assert posterior["u"].mean == pytest.approx(np.log(2))
    assert posterior.log_evidence == pytest.approx(stats.lognorm.logpdf(2, 1))


def test_the_lasso_meets_its_optimality_conditions():
    model, data = example("lasso", 60)
    beta = model.most_probable(data)["beta"]
    pull, is_zero = 0.05 * data["x"].T @ (data["y"] - data["x"] @ beta), np.abs(beta) < 1e-5
    assert is_zero.tolist() == [False, True, True, False]
    np.testing.assert_allclose(pull[~is_zero], np.sign(beta[~is_zero]), atol=1e-4)
    assert (np.abs(pull[is_zero]) < 1).all()


def test_inequalities_give_non_negative_least_squares():
    data = EXAMPLES["unit_vector"](np.random.default_rng(0), 20)
    best = fgdsl.parse("w[k] in Real; constrain w[k] > 0; y[i] ~ Normal(dot(x[i], w), var=r)").most_probable(data)
    np.testing.assert_allclose(best["w"], optimize.nnls(data["x"], data["y"])[0], atol=1e-4)


def test_a_product_is_maximised_in_turns():
    model, data = example("low_rank", 20)
    best, (left, values, right) = model.most_probable(data), np.linalg.svd(data["y"], full_matrices=False)
    np.testing.assert_allclose(best["u"] @ best["v"].T, left[:, :2] * (values[:2] - 0.25) @ right[:2], atol=1e-3)


def test_a_point_maximises_its_marginal():
    model, data = example("low_rank", 40)

    def log_weight(v):
        v = v.reshape(6, 2)
        return (
            stats.multivariate_normal(cov=v @ v.T + np.eye(6) / 4).logpdf(data["y"]).sum() + stats.norm.logpdf(v).sum()
        )

    posterior = model.infer(data, messages={"v": fgdsl.Point()})
    assert posterior.log_evidence == pytest.approx(log_weight(posterior["v"].mean))
    assert -optimize.minimize(lambda v: -log_weight(v), posterior["v"].mean.ravel()).fun < posterior.log_evidence + 1e-5
    assert not posterior.exact


def test_a_mixed_model_finds_the_best_of_all_assignments():
    y = np.array([-2.1, -1.7, 0.4, 1.9, 2.4, 2.0])
    text = "index k < 2; mu[k] ~ Normal(0, var=9); p ~ Beta(2, 2); c[i] ~ Bernoulli(p); y[i] ~ Normal(mu[c[i]], var=1)"

    def log_joint(c):
        mu, p = np.bincount(c, y, 2) / (np.bincount(c, minlength=2) + 1 / 9), (c.sum() + 1) / 8
        priors = stats.norm.logpdf(mu, 0, 3).sum() + stats.beta.logpdf(p, 2, 2)
        return priors + stats.bernoulli.logpmf(c, p).sum() + stats.norm.logpdf(y, mu[c]).sum()

    best = fgdsl.parse(text).most_probable({"y": y})
    assert best.log_joint == pytest.approx(max(map(log_joint, np.array(list(product((0, 1), repeat=6))))))
    assert best.log_joint == pytest.approx(log_joint(best["c"]))


def test_latent_labels_are_maximised_too():
    x, y = np.array([1.0, 2, 3, -1, -2, 2.5]), np.array([1, 1, 1, 0, 0, 0])
    model = fgdsl.parse("b ~ Normal(0, var=4); z[i] ~ Probit(b * x[i]); y[i] ~ Flip(z[i], 0.2)")
    b = np.linspace(-5, 5, 100_001)[:, None]
    each = (stats.norm.logcdf((2 * z - 1) * b * x) + np.log(np.where(y == z, 0.8, 0.2)) for z in (0, 1))
    heights = np.maximum(*each).sum(axis=1) + stats.norm.logpdf(b[:, 0], 0, 2)
    best = model.most_probable({"x": x, "y": y})
    assert best["b"] == pytest.approx(b[heights.argmax(), 0], abs=1e-3)
    assert best.log_joint == pytest.approx(heights.max())
