"""The regressions and Gaussian processes in models/, against grids and textbook formulas."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from examples_probit import EXAMPLES
from scipy import stats
from scipy.special import expit, log_ndtr, ndtr

import fgdsl

MODELS = Path(__file__).parents[2] / "models"


def log_ordinal(u, y, cuts, **_):
    edges = np.array([-np.inf, *cuts, np.inf])
    return np.log(np.maximum(ndtr(edges[y + 1] - u) - ndtr(edges[y] - u), 1e-300))


LOG_LIKELIHOODS = {
    "probit": lambda u, z, **_: log_ndtr(np.where(z, u, -u)),
    "corrupted_labels": lambda u, y, alpha, **_: np.log(alpha + (1 - 2 * alpha) * ndtr(np.where(y, u, -u))),
    "logistic_regression": lambda u, y, **_: np.log(expit(np.where(y, u, -u))),
    "poisson_regression": lambda u, y, **_: stats.poisson.logpmf(y, np.exp(u)),
    "binomial_regression": lambda u, y, trials, **_: stats.binom.logpmf(y, trials, expit(u)),
    "student_regression": lambda u, y, scale, **_: stats.t.logpdf(y, 4, u, scale),
    "laplace_regression": lambda u, y, scale, **_: stats.laplace.logpdf(y, u, scale),
    "ordinal_regression": log_ordinal,
    "censored_regression": lambda u, y, **_: np.where(y > 0, stats.norm.logpdf(y, u), log_ndtr(-u)),
    "survival": lambda u, time, ended, **_: ended * u - time * np.exp(u),
}


def load(name):
    return fgdsl.load(MODELS / f"{name}.fg")


def example(name, rows):
    return EXAMPLES[name](np.random.default_rng(0), rows)


def on_a_grid(name, data, around, points):
    """Pairs of weights within seven deviations of a belief, their shares of the posterior, and the log evidence."""
    line, step = np.linspace(-7, 7, points, retstep=True)
    grid = around.mean + around.sd * np.stack(np.meshgrid(line, line), axis=-1).reshape(-1, 2)
    log_density = LOG_LIKELIHOODS[name](grid @ data["x"].T, **data).sum(axis=1)
    log_density += stats.norm.logpdf(grid, 0, np.sqrt(data["S"])).sum(axis=1)
    density = np.exp(log_density - log_density.max())
    return grid, density / density.sum(), log_density.max() + np.log(density.sum() * step**2 * around.sd.prod())


@pytest.mark.parametrize(("rows", "points", "tol"), [(200, 51, 0.03), (5000, 17, 0.01)])
@pytest.mark.parametrize("name", LOG_LIKELIHOODS)
def test_regressions_agree_with_a_grid(name, rows, points, tol):
    data = example(name, rows)
    post = load(name).infer(data)
    beta = post["beta"]
    grid, shares, log_evidence = on_a_grid(name, data, beta, points)
    cov = np.cov(grid.T, aweights=shares, bias=True)
    np.testing.assert_allclose((beta.mean - shares @ grid) / beta.sd, 0, atol=tol)
    narrowness = 0.2 if (name, rows) == ("corrupted_labels", 200) else 2 * tol  # EP's own bias on a skewed posterior
    np.testing.assert_allclose((beta.cov - cov) / np.outer(beta.sd, beta.sd), 0, atol=narrowness)
    assert post.log_evidence == pytest.approx(log_evidence, abs=tol)
    assert not post.exact


def test_missing_labels_are_predicted_and_leave_the_fit_alone():
    data = example("probit", 120)
    seen = data | {"x": data["x"][20:], "z": data["z"][20:]}
    post = load("probit").infer(data | {"z": np.where(np.arange(120) < 20, np.nan, data["z"])})
    grid, shares, _ = on_a_grid("probit", seen, post["beta"], 41)
    np.testing.assert_allclose(post["z"].probs[:20, 1], shares @ ndtr(grid @ data["x"][:20].T), atol=2e-3)
    np.testing.assert_array_equal(post["z"].probs[20:, 1], seen["z"])
    assert post.log_evidence == pytest.approx(load("probit").infer(seen).log_evidence, abs=1e-8)


def test_the_true_labels_behind_corrupted_ones():
    data = example("corrupted_labels", 200)
    post = load("corrupted_labels").infer(data)
    grid, shares, _ = on_a_grid("corrupted_labels", data, post["beta"], 41)
    prior, if_true = ndtr(grid @ data["x"].T), np.where(data["y"], 0.9, 0.1)
    true = prior * if_true / (prior * if_true + (1 - prior) * (1 - if_true))
    np.testing.assert_allclose(post["z"].probs[:, 1], shares @ true, atol=0.02)


def test_linear_regression_is_the_exact_joint_posterior():
    data = example("linear_regression", 20)
    post, design = load("linear_regression").infer(data), np.vander(data["x"], 2, increasing=True)
    cov = np.linalg.inv(np.eye(2) / 100 + design.T @ design)
    mean = cov @ design.T @ data["y"]
    for name, row in ("a", [1, 0]), ("b", [0, 1]), ("at15", [1, 15]):
        np.testing.assert_allclose([post[name].mean, post[name].var], [mean @ row, row @ cov @ row], rtol=1e-9)
    assert post["rising"].probs[1] == pytest.approx(ndtr(mean[1] / np.sqrt(cov[1, 1])))
    marginal = stats.multivariate_normal(cov=100 * design @ design.T + np.eye(20))
    assert post.log_evidence == pytest.approx(marginal.logpdf(data["y"]))


def test_the_vote_agrees_with_importance_sampling():
    table = pd.read_csv(MODELS / "data" / "anes96.csv")
    post, columns = load("vote").infer(table), list(table.columns[1:])
    beliefs = [post["base"], *(post[f"w_{column}"] for column in columns)]
    mean, sd = np.array([(belief.mean, belief.sd) for belief in beliefs]).T
    signed = np.column_stack([np.ones(len(table)), table[columns]]) * (2 * table[["dole"]].to_numpy() - 1)
    u = signed @ mean
    ratio = stats.norm.pdf(u) / ndtr(u)
    cov = 1.2 * np.linalg.inv(signed.T * (ratio * (ratio + u)) @ signed)
    draws = stats.qmc.MultivariateNormalQMC(mean, cov, seed=0).random(4096)
    log_weights = log_ndtr(draws @ signed.T).sum(1) + stats.norm.logpdf(draws, 0, [2, 1, 1, 1, 1]).sum(1)
    weights = np.exp(log_weights - stats.multivariate_normal(mean, cov).logpdf(draws))
    np.testing.assert_allclose((np.average(draws, 0, weights) - mean) / sd, 0, atol=0.01)
    np.testing.assert_allclose(np.sqrt(np.average((draws - mean) ** 2, 0, weights)), sd, rtol=0.01)
    assert post.log_evidence == pytest.approx(np.log(weights.mean()), abs=0.01)


def test_gp_regression_follows_the_textbook():
    data = example("gp_regression", 150)
    kernel, y = data["K"], data["y"]
    y[100:] = np.nan
    post, total = load("gp_regression").infer(data), kernel[:100, :100] + data["noise"] * np.eye(100)
    gain = np.linalg.solve(total, kernel[:100]).T
    np.testing.assert_allclose(post["f"].mean, gain @ y[:100], atol=1e-9)
    np.testing.assert_allclose(post["f"].cov, kernel - gain @ kernel[:100], atol=1e-9)
    np.testing.assert_allclose(post["y"].var[100:], post["f"].var[100:] + data["noise"])
    assert post.log_evidence == pytest.approx(stats.multivariate_normal(cov=total).logpdf(y[:100]))


def test_gp_classification_reaches_the_fixed_point_of_sequential_ep():
    data = example("gp_classification", 80)
    mean, cov, sites = np.zeros(80), data["K"], np.zeros((80, 2))
    for row in list(range(60)) * 12:
        sign, (precision, weighted) = 2.0 * data["y"][row] - 1, sites[row]
        v = 1 / (1 / cov[row, row] - precision)
        m = v * (mean[row] / cov[row, row] - weighted)
        score = sign * m / np.sqrt(1 + v)
        ratio = stats.norm.pdf(score) / ndtr(score)
        new_m, new_v = m + sign * v * ratio / np.sqrt(1 + v), v - v * v * ratio * (ratio + score) / (1 + v)
        sites[row] = 1 / new_v - 1 / v, new_m / new_v - m / v
        gain = cov[row] / cov[row, row]
        mean, cov = mean + gain * (new_m - mean[row]), cov + np.outer(gain, gain) * (new_v - cov[row, row])
    post = load("gp_classification").infer(data | {"y": np.where(np.arange(80) < 60, data["y"], np.nan)})
    np.testing.assert_allclose(post["f"].mean, mean, atol=1e-5)
    np.testing.assert_allclose(post["f"].cov, cov, atol=1e-5)
    np.testing.assert_allclose(post["y"].probs[60:, 1], ndtr(mean / np.sqrt(1 + cov.diagonal()))[60:], atol=1e-5)


def test_the_source_is_short_and_the_same_for_any_length():
    few, many = (load("probit").compile(example("probit", rows)).source for rows in (10, 100_000))
    assert few == many
    assert len(few.splitlines()) < 80


def test_dense_problems_do_not_import_numba():
    script = (
        f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n"
        "import fgdsl, numpy, examples_probit\n"
        "for name, make in examples_probit.EXAMPLES.items():\n"
        f"    fgdsl.load({str(MODELS)!r} + f'/{{name}}.fg').infer(make(numpy.random.default_rng(0), 100))\n"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_figure_5_favours_the_model_that_knows_of_the_corruption(tmp_path, capsys):
    runpy.run_path(str(MODELS / "figure5.py"))["draw"](tmp_path / "figure.png")
    clean, corrupted = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert corrupted > clean + 1
    assert (tmp_path / "figure.png").stat().st_size > 10_000
