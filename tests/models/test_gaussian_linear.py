"""The linear-Gaussian models, through the language, against one dense joint Gaussian."""

import re
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from examples_gaussian import EXAMPLES
from joint_gaussian import Joint, constant
from numpy.testing import assert_allclose
from scipy import stats

import fgdsl
from fgdsl.regions.gaussian import choice

MODELS = Path(__file__).parents[2] / "models"
CLOSE = {"rtol": 1e-8, "atol": 1e-8}


@cache
def load(name):
    return fgdsl.load(MODELS / f"{name}.fg")


def made(name, n=24):
    return EXAMPLES[name](np.random.default_rng(1), n)


@pytest.fixture(params=["dense", "chain", "sparse"])
def backend(request, monkeypatch):
    planner = import_module("fgdsl.regions.gaussian.plan")
    monkeypatch.setattr(planner, "choose", lambda *given: choice.choose(*given[:-1], request.param))
    return request.param


# Each of these writes its model out by hand, and gives its variables.


def seen(joint, mean, y, spread, time=None):
    """y = mean + noise, where row t is seen at time t."""
    random = mean + joint.normal(spread, *y.shape[: y.ndim - (np.ndim(spread) == 2)])
    joint.observe(random, y, np.indices(y.shape)[0] if time is None else time)
    return random


def walks(joint, v0, q, *shape):
    return joint.normal(np.where(np.arange(shape[-1]), q, v0), *shape).cumsum(axis=-2)


def local_level(joint, d):
    x = walks(joint, d.v0, d.q, len(d.y))
    return {"x": x, "y": seen(joint, x, d.y, d.r)}


def kalman(joint, d):
    x = [constant(d.m0) + joint.normal(d.V0)]
    for _ in d.y[1:]:
        x.append(d.A @ x[-1] + joint.normal(d.Q))
    return {"x": np.array(x), "y": seen(joint, d.C @ x, d.y, d.R)}


def state_space(joint, d):
    x, u = [constant(d.m0) + joint.normal(d.V0)], joint.normal(d.Q, len(d.y))
    for t in range(1, len(d.y)):
        x.append(d.A @ x[-1] + d.B @ u[t] + constant(d.G @ d.control[t]))
    return {"x": np.array(x), "u": u, "y": seen(joint, d.C @ x, d.y, d.R)}


def many_series(joint, d):
    x = walks(joint, d.v0, d.q, *d.y.shape)
    y = x + np.sqrt(d.r)[:, None, None] * joint.normal(1.0, *d.y.shape)
    joint.observe(y, d.y, np.arange(d.y.shape[1]))
    return {"x": x, "y": y}


def long_table(joint, d):
    x = walks(joint, d.v0, d.q, d.unit.max() + 1, d.step.max() + 1)
    seen(joint, x[d.unit, d.step], d.y, d.r, d.step)
    return {"x": x}


def recursive_least_squares(joint, d):
    w = joint.normal(d.S)
    seen(joint, d.x @ w, d.y, d.r)
    return {"w": np.array([w] * len(d.y))}


def coupled_chains(joint, d):
    a, b = [joint.normal(1.0)], [joint.normal(1.0)]
    for t in range(1, len(d.y)):
        a.append(0.9 * a[t - 1] - d.c * b[t - 1] + joint.normal(d.q))
        b.append(0.7 * b[t - 1] + d.c * a[t - 1] + joint.normal(d.q))
    return {"a": np.array(a), "b": np.array(b), "y": seen(joint, np.add(a, b), d.y, d.r)}


def autoregression(joint, d):
    x = list(joint.normal(1.0, 3))
    for _ in d.y[3:]:
        x.append(d.phi @ x[-3:] + joint.normal(d.q))
    return {"x": np.array(x), "y": seen(joint, np.array(x), d.y, d.r)}


def seasonal(joint, d):
    level, g, w = walks(joint, 1e4, d.q, len(d.y)), list(joint.normal(1e4, 11)), joint.normal(100.0)
    for _ in d.y[11:]:
        g.append(joint.normal(d.qs) - sum(g[-11:]))
    return {"level": level, "g": np.array(g), "w": w, "y": seen(joint, level + g + np.outer(d.price, w), d.y, d.r)}


def constrained_least_squares(joint, d):
    beta = joint.normal(d.S)
    seen(joint, d.x @ beta, d.y, d.r)
    joint.observe(d.A[:2] @ beta, d.b[:2])
    return {"beta": beta}


def straight_line(joint, d):
    a, b = joint.normal(100.0, 2)
    seen(joint, a + np.outer(d.x, b), d.y, 1.0)
    return {"a": a, "b": b, "at15": a + 15 * b}


def lmmse(joint, d):
    x = constant(d.m) + joint.normal(d.V, len(d.y))
    seen(joint, d.H @ x, d.y, d.R)
    return {"x": x}


def random_effects(joint, d):
    beta, u = joint.normal(d.S), joint.normal(d.G, d.subject.max() + 1)
    lines = beta + u[d.subject]
    seen(joint, lines[:, 0] + d.days[:, None] * lines[:, 1], d.y, d.r)
    return {"beta": beta, "u": u}


def crossed_effects(joint, d):
    mu, leniency, quality = (
        joint.normal(100.0),
        joint.normal(d.va, d.rater.max() + 1),
        joint.normal(d.vb, d.item.max() + 1),
    )
    seen(joint, mu + leniency[d.rater] + quality[d.item], d.y, d.r)
    return {"mu": mu, "leniency": leniency, "quality": quality}


CHAINS = [local_level, kalman, state_space, many_series, long_table, recursive_least_squares]
CHAINS += [coupled_chains, autoregression, seasonal]
OTHERS = [constrained_least_squares, straight_line, lmmse, random_effects, crossed_effects]
VECTORS = {kalman: "xy", state_space: "xuy", recursive_least_squares: "w", lmmse: "x"}
VECTORS |= {constrained_least_squares: ["beta"], random_effects: ["beta", "u"]}


def written_out(by_hand):
    joint, data = Joint(), made(by_hand.__name__)
    return load(by_hand.__name__), data, joint, by_hand(joint, SimpleNamespace(**data))


def variances(cov, like):
    return np.einsum("...ii->...i", cov).reshape(np.shape(like))


@pytest.mark.parametrize("by_hand", CHAINS + OTHERS)
def test_the_posterior_is_the_joint_gaussian(by_hand, backend):
    model, data, joint, variables = written_out(by_hand)
    post = model.infer(data)
    assert post.exact and post.back_ends[0].startswith(backend)
    assert_allclose(post.log_evidence, joint.given()[2], **CLOSE)
    for name, random in variables.items():
        mean, cov = joint.moments(random)
        assert_allclose(post[name].mean, mean, strict=True, **CLOSE)
        assert_allclose(post[name].var, variances(cov, mean), **CLOSE)
        if name in VECTORS.get(by_hand, ()):
            assert_allclose(post[name].cov, cov, strict=True, **CLOSE)


@pytest.mark.parametrize("by_hand", CHAINS)
def test_filtering_conditions_on_the_past(by_hand):
    model, data, joint, variables = written_out(by_hand)
    post, axis = model.filter(data), int(by_hand in (many_series, long_table))
    assert_allclose(post.log_evidence, joint.given()[2], **CLOSE)
    for name, random in variables.items():
        for t in range(random.shape[axis]) if random.ndim > 1 else ():
            mean, cov = joint.moments(random.take(t, axis), until=t)
            assert_allclose(post[name].mean.take(t, axis), mean, **CLOSE)
            assert_allclose(post[name].var.take(t, axis), variances(cov, mean), **CLOSE)


@pytest.mark.parametrize("by_hand", CHAINS + OTHERS)
def test_the_most_probable_point_is_the_mean(by_hand, backend):
    model, data, joint, variables = written_out(by_hand)
    best = model.most_probable(data)
    for name in variables.keys() - {"y"}:
        assert_allclose(best[name], joint.moments(variables[name])[0], **CLOSE)


def test_the_log_joint_is_the_density_at_the_mean(backend):
    data = made("local_level")
    best = load("local_level").most_probable(data)
    x, normal = best["x"], stats.norm.logpdf
    steps = normal(x[0], 0, np.sqrt(10)) + normal(np.diff(x), 0, np.sqrt(0.1)).sum()
    assert best.log_joint == pytest.approx(steps + np.nansum(normal(data["y"], x)), rel=1e-10)


def assert_is_flat_posterior(post, names, rows, values, log_scale):
    """Under a flat prior and the weight exp(log_scale − |rows·x − values|²/2)."""
    cov = np.linalg.inv(rows.T @ rows)
    mean = cov @ rows.T @ values
    log_evidence = log_scale - np.sum((rows @ mean - values) ** 2) / 2 + np.linalg.slogdet(2 * np.pi * cov)[1] / 2
    assert_allclose(np.concatenate([post[name].mean for name in names]), mean, **CLOSE)
    assert_allclose(np.concatenate([post[name].var for name in names]), cov.diagonal(), **CLOSE)
    assert_allclose(post.log_evidence, log_evidence, **CLOSE)


def test_a_flat_prior_gives_least_squares(backend):
    data = made("least_squares")
    rows, values = data["x"] / np.sqrt(0.5), data["y"] / np.sqrt(0.5)
    assert_is_flat_posterior(load("least_squares").infer(data), ["beta"], rows, values, -12 * np.log(np.pi))


def test_too_few_rows_leave_a_flat_prior_improper(backend):
    with pytest.raises(fgdsl.InferenceError, match="beta is improper"):
        load("least_squares").infer(made("least_squares", 3))


def test_a_trend_with_a_flat_start(backend):
    data = made("diffuse_trend")
    (level, slope), known = np.split(np.eye(48), 2), ~np.isnan(data["y"])
    rows = np.vstack([np.diff(slope, axis=0), np.diff(level, axis=0) - slope[:-1], level[known]])
    var = np.repeat([data["qs"], data["q"], data["r"]], [23, 23, known.sum()])
    values, log_scale = np.append(np.zeros(46), data["y"][known]), -np.log(2 * np.pi * var).sum() / 2
    post = load("diffuse_trend").infer(data)
    assert_is_flat_posterior(post, ["level", "slope"], rows / np.sqrt(var)[:, None], values, log_scale)


def test_a_field_on_a_graph(backend):
    data = made("gaussian_field", 25)
    nodes, known = np.eye(25), ~np.isnan(data["y"])
    rows = np.vstack([2 * (nodes[data["left"]] - nodes[data["right"]]), nodes[known]])
    values, post = np.append(np.zeros(40), data["y"][known]), load("gaussian_field").infer(data)
    assert_is_flat_posterior(post, ["x"], rows, values, -known.sum() * np.log(2 * np.pi) / 2)
    assert not post.normalised


def test_a_derived_comparison_uses_the_joint_posterior():
    post = load("straight_line").infer(made("straight_line"))
    assert post.exact
    assert post["rising"].probs[1] == pytest.approx(stats.norm.cdf(post["b"].mean / post["b"].sd), rel=1e-10)


def test_lmmse_reaches_the_error_it_states_on_data_that_is_not_gaussian():
    rng, data = np.random.default_rng(0), made("lmmse")
    x = rng.uniform(0, 2, (20_000, 2))
    data["y"] = x @ data["H"].T + rng.laplace(0, 0.5, (20_000, 3))
    errors = load("lmmse").most_probable(data)["x"] - x
    assert_allclose(np.cov(errors.T), load("lmmse").infer(data)["x"].cov[0], atol=0.005)


def test_a_wide_prior_beside_tiny_noise(backend):
    post = load("local_level").infer({"y": [np.nan, 5.0, np.nan], "v0": 1e12, "q": 1e-6, "r": 1e-6})
    assert_allclose(post["x"].var, [2e-6, 1e-6, 2e-6], rtol=1e-7)


@pytest.mark.parametrize("task", ["infer", "filter"])
@pytest.mark.parametrize("name", [by_hand.__name__ for by_hand in CHAINS] + ["diffuse_trend"])
def test_chains_stay_linear_in_their_length(name, task):
    post = getattr(load(name), task)(made(name, 10_000))
    steps, width = re.search(r"^chain .*?([\d,]+) steps, state width (\d+)", post.back_ends[0]).groups()
    assert int(steps.replace(",", "")) <= 7 * 10_000 and int(width) <= (14 if name == "seasonal" else 6)


def test_a_long_filter_agrees_with_the_smoother_of_its_start():
    data = made("local_level", 10_000)
    filtered, start = (
        load("local_level").filter(data)["x"],
        load("local_level").infer(data | {"y": data["y"][:9000]})["x"],
    )
    assert_allclose([filtered.mean[8999], filtered.var[8999]], [start.mean[-1], start.var[-1]], **CLOSE)


@pytest.mark.parametrize("name", ["random_effects", "crossed_effects", "gaussian_field"])
def test_large_sparse_models_stay_exact(name):
    post = load(name).infer(made(name, 10_000))
    assert post.exact and post.back_ends[0].startswith("sparse")


@pytest.mark.parametrize(
    "text",
    [
        "x[0] ~ Normal(0, var=v0); u[t] ~ Normal(0, var=q); x[t] = x[t-1] + u[t]; y[t] ~ Normal(x[t], var=r)",
        "x[0] ~ Normal(0, var=v0); x[t+1] ~ Normal(x[t], var=q); e[t] ~ Normal(0, var=r); y[t] = x[t] + e[t]",
        "x[t] in Real; factor exp(-x[0]^2 / v0 / 2); factor exp(-(x[t] - x[t-1])^2 / q / 2); y[t] ~ Normal(x[t], r)",
    ],
)
def test_other_spellings_give_the_same_answer(text):
    data = made("local_level", 20_000)
    got, want = fgdsl.parse(text).infer(data, query=["x"]), load("local_level").infer(data)
    assert_allclose([got["x"].mean, got["x"].var], [want["x"].mean, want["x"].var], **CLOSE)
