"""The EP loop: its settings, its step control, and its two kinds of sweep."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from examples_probit import EXAMPLES

import fgdsl
from fgdsl.regions import gaussian
from fgdsl.regions.gaussian.dense import rows as dense_rows
from fgdsl.regions.gaussian.dense import running as dense_running
from fgdsl.rules import equality, normal, probit
from fgdsl.runtime.ep import Loop
from fgdsl.runtime.options import Options

ROOT = Path(__file__).parents[2]
ACCURACY = runpy.run_path(str(ROOT / "benchmarks" / "accuracy_ep.py"))
EASY, WIDE, HARD = ACCURACY["SETTINGS"]
PROBIT, CORRUPTED = (fgdsl.load(ROOT / "models" / f"{name}.fg") for name in ("probit", "corrupted_labels"))


def example(name, rows):
    return EXAMPLES[name](np.random.default_rng(0), rows)


def assert_same_weights(post, other, tol=1e-5):
    one, two = post["beta"], other["beta"]
    np.testing.assert_allclose((one.mean - two.mean) / two.sd, 0, atol=tol)
    np.testing.assert_allclose((one.cov - two.cov) / np.outer(two.sd, two.sd), 0, atol=tol)
    assert post.log_evidence == pytest.approx(other.log_evidence, abs=tol)


@pytest.mark.parametrize(("setting", "least"), [(EASY, 0.90), (WIDE, 0.70), (HARD, 0.78)])
def test_corrupted_labels_converge_and_stay_wide_enough(setting, least):
    accuracy = ACCURACY["measure"](setting, seeds=20)
    assert len(accuracy.sd_ratio) == 20
    assert np.median(accuracy.sd_ratio) >= least
    assert np.median(accuracy.mean_error) < 0.15


def test_the_robust_rule_is_narrower_and_plain_agrees_with_auto_on_easy_data():
    data = ACCURACY["simulate"](EASY, 0)
    auto, robust, plain = (CORRUPTED.infer(data, ep=ep) for ep in ("auto", "robust", "plain"))
    assert_same_weights(plain, auto)
    assert (robust["beta"].sd < 0.9 * auto["beta"].sd).all()


def test_auto_says_when_it_gives_way_and_plain_refuses_there():
    sets = (ACCURACY["simulate"](HARD, seed) for seed in range(100))
    data = next(data for data in sets if "negative site precision" in CORRUPTED.infer(data).approximations[-1])
    with pytest.raises(fgdsl.InferenceError, match='ep="plain" met an improper belief'):
        CORRUPTED.infer(data, ep="plain")


def test_the_default_finds_the_fixed_point_round_which_undamped_sweeps_cycle():
    model, data = fgdsl.parse("b ~ Normal(0, var=100); y[i] ~ Probit(b)"), {"y": np.ones(50)}
    b = model.infer(data)["b"]
    np.testing.assert_allclose([b.mean, b.var], [9.8714, 10.718], rtol=1e-4)
    with pytest.warns(fgdsl.ConvergenceWarning):
        assert not model.infer(data, damping=0.0).converged


@pytest.mark.parametrize("rows", [50, 20_000])
@pytest.mark.parametrize("tol", [1e-2, 1e-6])
def test_the_error_left_is_within_tol(rows, tol):
    data = example("probit", rows)
    assert_same_weights(PROBIT.infer(data, tol=tol), PROBIT.infer(data, tol=1e-11), tol)


@pytest.mark.parametrize("rows", [50, 20_000])
@pytest.mark.parametrize("sweeps", [1, 3, 12])
def test_tol_zero_runs_every_sweep(rows, sweeps):
    with pytest.warns(fgdsl.ConvergenceWarning):
        assert PROBIT.infer(example("probit", rows), tol=0, max_iterations=sweeps).iterations == sweeps


@pytest.mark.parametrize("name", ["probit", "corrupted_labels", "poisson_regression"])
def test_blocks_of_sorted_rows_reach_the_fixed_point_of_damped_sweeps(name):
    model, data = fgdsl.load(ROOT / "models" / f"{name}.fg"), example(name, 35_000)
    order = np.argsort(data["x"][:, 0])
    data = {key: value[order] if np.ndim(value) else value for key, value in data.items()}
    post = model.infer(data, query=["beta"])
    assert post.iterations <= 6
    assert_same_weights(post, model.infer(data, query=["beta"], damping=0.2))


@pytest.mark.parametrize(("damping", "ranks"), [(None, ()), (None, [3]), (0.3, ())])
def test_kernels_give_what_numpy_gives(damping, ranks, monkeypatch):
    model = fgdsl.parse("""
        a ~ Normal(1, var=4); beta ~ Normal(0, S)
        z[i] ~ Probit(dot(x[i], beta) + a + known[i])
        y[i] ~ Flip(z[i], 0.1)
        w[j] ~ Logit(dot(x2[j], beta))
    """)
    data, rng = example("corrupted_labels", 20_000), np.random.default_rng(1)
    data = {"x": data["x"], "y": data["y"], "S": 0.01, "known": rng.normal(0, 0.1, 20_000)}
    data |= {"x2": data["x"][:3000], "w": data["y"][:3000]}
    plain = model.infer(data, damping=damping, tol=1e-10)
    monkeypatch.setattr(dense_rows, "LONG_PLATE", 1000)
    monkeypatch.setattr(dense_running, "OVERLAPPED_RANKS", ranks)
    tiled = model.infer(data, damping=damping, tol=1e-10)
    assert_same_weights(tiled, plain, 1e-8)
    np.testing.assert_allclose(tiled["z"].probs, plain["z"].probs, atol=1e-9)


@pytest.mark.parametrize(("scale", "flipped"), [(1, 0.0), (2, 0.2)])
def test_overlapped_sweeps_repeat_exactly_and_reach_the_fixed_point_of_damped_ones(scale, flipped):
    rng, rows = np.random.default_rng(0), 70_000
    x = scale * rng.normal(size=(rows, 9))
    y = (x @ rng.normal(size=9) / 3 + rng.normal(size=rows) > 0) ^ (rng.random(rows) < flipped)
    data = {"x": x, "y": y, "S": 1.0, "alpha": flipped}
    with ThreadPoolExecutor(2) as pool:  # they compete for the second thread
        post, again = pool.map(CORRUPTED.compile(data, query=["beta"]).run, [data, data])
    np.testing.assert_array_equal(post["beta"].mean, again["beta"].mean)
    assert_same_weights(post, CORRUPTED.infer(data, query=["beta"], damping=0.3))


@pytest.mark.parametrize("seed", [5, 7, 9, 59])
def test_many_sharply_separated_but_corrupted_labels_converge(seed):
    rng = np.random.default_rng(seed)
    x, weights = 1000 * rng.normal(size=(5000, 2)), rng.normal(size=2)
    y = (x @ weights + rng.normal(size=5000) > 0) ^ (rng.random(5000) < 0.2)
    post = CORRUPTED.infer({"x": x, "y": y, "S": 1.0, "alpha": 0.2}, query=["beta"])
    mean = post["beta"].mean
    assert post.converged
    assert mean @ weights > 0.9999 * np.linalg.norm(mean) * np.linalg.norm(weights)


def test_a_flat_prior_is_the_limit_of_a_wide_one_unless_the_labels_separate():
    flat, data = fgdsl.parse("beta[k] in Real; z[i] ~ Probit(dot(x[i], beta))"), example("probit", 60)
    wide = PROBIT.infer(data | {"S": 1e10})["beta"]
    beta = flat.infer({"x": data["x"], "z": data["z"]})["beta"]
    np.testing.assert_allclose([beta.mean, beta.sd], [wide.mean, wide.sd], rtol=1e-5)
    with pytest.raises(fgdsl.InferenceError, match="improper"):
        flat.infer({"x": data["x"], "z": data["x"][:, 0] > 0})


def test_labels_that_are_all_alike_settle_at_the_scale_of_a_vague_prior():
    x = np.random.default_rng(0).normal(size=(600, 2)) * [0, 100] + [500, 0]
    beta = PROBIT.infer({"x": x, "z": np.zeros(600), "S": 1e4})["beta"]
    assert -150 < beta.mean[0] < -70  # the prior cut to a cone about the first axis


def test_no_rows_leave_the_prior():
    post = PROBIT.infer({"x": np.empty((0, 2)), "z": np.empty(0), "S": 3.0})
    np.testing.assert_allclose(post["beta"].cov, 3 * np.eye(2))
    assert post.log_evidence == 0


def test_an_impossible_row_is_named():
    with pytest.raises(fgdsl.InferenceError, match=r"y\[1\] is impossible"):
        fgdsl.parse("b ~ Normal(0, var=1); y[i] = b * x[i] > 1").infer({"x": [1.0, 0.0], "y": [1, 1]})


def test_blocks_go_on_from_kept_sites_one_sweep_at_a_time():
    data, memory = example("probit", 20_000), {}
    beta, labels = gaussian.variable("beta", data["x"].shape[1:]), equality.observed(data["z"].astype(int), 2)
    port, query = gaussian.port(np.vecdot(data["x"], beta), "z"), gaussian.query(beta)
    plan = gaussian.plan(gaussian.define(beta, 0, normal.variance(data["S"])), port, query)
    for _ in range(4):
        for block in (loop := Loop(plan, Options(max_iterations=1), memory=memory)):
            block.update(port, probit.backward(block.cavity(port), labels[:, block.rows(port)]))
        assert loop.iterations == 1 and memory["faltered"] is False
    post = PROBIT.infer(data)
    np.testing.assert_allclose((loop.belief.marginal(query).mean - post["beta"].mean) / post["beta"].sd, 0, atol=1e-5)
    assert loop.log_evidence == pytest.approx(post.log_evidence, abs=1e-6)
