"""Predictions from chains that run step by step, against enumeration and the exact Gaussian region."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fgdsl

SWITCHING = fgdsl.load(Path(__file__).parents[1] / "models/switching.fg")
Y = [0.3, -0.2, 1.9, 3.1]
REGIMES = {"p0": [0.6, 0.4], "P": [[0.9, 0.1], [0.3, 0.7]], "a": [0.5, 1.0], "q": [0.1, 1.5], "r": 0.3}
START = "x[0] ~ Normal(0, var=1); "
SEEN = "; y[t] ~ Normal(x[t], var=1)"
LINEAR = {
    "inputs": (START + "x[t] ~ Normal(0.8 * x[t-1] + u[t], var=1)" + SEEN, {"u": [0, 1, 0, 2]}, {"u": [3, -2, 0]}),
    "static": (START + "b ~ Normal(0, var=1); x[t] ~ Normal(x[t-1] + b, var=0.3)" + SEEN, {}, {"t": 3}),
    "two lags": (START + "x[1] ~ Normal(0, var=1); x[t] ~ Normal(x[t-1] - 0.5 * x[t-2], var=1)" + SEEN, {}, {"t": 3}),
    "ahead": (START + "x[t+1] ~ Normal(x[t] + 0.2 * t, var=1)" + SEEN, {}, {"t": 3}),
    "named mean": (START + "m[t] = 0.5 * x[t] + 1; x[t] ~ Normal(m[t-1], var=1)" + SEEN, {}, {"t": 3}),
    "summed": (START + "total = sum(x); x[t] ~ Normal(x[t-1], var=1)" + SEEN, {}, {"y": [None, None]}),
    **{
        f"feedback from {last}": (
            START + "x[t] ~ Normal(0.3 * x[t-1] + 0.6 * y[t-1], var=1)" + SEEN,
            {"y": [1, None, 2, last]},
            {"t": 3},
        )
        for last in (3, None)
    },
    "series": (
        "x[k, 0] ~ Normal(0, var=1); x[k, t] ~ Normal(x[k, t-1], var=1); y[k, t] ~ Normal(x[k, t], var=1)",
        {"y": [Y, Y[::-1]]},
        {"t": 3},
    ),
    "long table": (
        START + "x[t] ~ Normal(x[t-1], var=1); y[n] ~ Normal(x[day[n]], var=1)",
        {"day": [0, 1, 1, 2]},
        {"day": [2, 0]},
    ),
}


def assert_near(found, mean, var):
    assert found.mean.shape == np.shape(mean)
    assert np.all(np.abs(found.mean - mean) <= 0.08 * np.sqrt(var))
    assert found.var == pytest.approx(var, rel=0.1)


@pytest.mark.parametrize("task", ["infer", "filter"])
def test_a_switching_forecast_matches_enumeration(task):
    p0, moves, a, q, r = map(np.array, REGIMES.values())
    paths, rows = np.array(list(product(range(2), repeat=7))), []
    for s in paths:
        weight, mean, var, ahead = p0[s[0]] * moves[s[:-1], s[1:]].prod(), 0.0, 1.0, []
        for t in range(7):
            if t:
                mean, var = a[s[t]] * mean, a[s[t]] ** 2 * var + q[s[t]]
            if t < 4:
                weight *= stats.norm.pdf(Y[t], mean, np.sqrt(var + r))
                mean, var = mean + var / (var + r) * (Y[t] - mean), var * r / (var + r)
            else:
                ahead += [mean, mean**2 + var + r]
        rows.append([weight, *ahead])
    weights = np.array(rows)[:, 0] / np.array(rows)[:, 0].sum()
    mean, square = (weights @ np.array(rows)[:, 1:]).reshape(3, 2).T
    predicted = getattr(SWITCHING, task)(REGIMES | {"y": Y}).predict({"t": 3})
    assert_near(predicted["y"], mean, square - mean**2)
    assert predicted["s"].probs[:, 1] == pytest.approx(weights @ paths[:, 4:], abs=0.015)
    assert not predicted.exact


@pytest.mark.parametrize("method", [fgdsl.Particles(), fgdsl.Mixture()], ids=["particles", "mixture"])
@pytest.mark.parametrize("case", LINEAR)
def test_a_linear_chain_gives_the_gaussian_forecast(case, method):
    text, data, new = LINEAR[case]
    model, data = fgdsl.parse(text), {"y": Y} | data
    exact, predicted = model.infer(data).predict(new), model.infer(data, messages={"x": method}).predict(new)
    assert set(predicted) == set(exact)
    for name, belief in exact.items():
        assert_near(predicted[name], belief.mean, belief.var)


def test_learned_inputs_keep_their_values():
    model = fgdsl.parse(START + "x[t] ~ Normal(x[t-1] + b, var=1)" + SEEN)
    post = model.infer({"y": Y, "b": 0.0}, learn="b", messages={"x": fgdsl.Mixture()})
    exact = model.infer({"y": Y} | post.params).predict({"t": 3})["y"]
    assert_near(post.predict({"t": 3})["y"], exact.mean, exact.var)


def test_a_grid_is_mixed_over():
    model = fgdsl.parse(START + "p ~ Gamma(shape=6, rate=6); x[t] ~ Normal(sin(x[t-1]), precision=p)" + SEEN)
    post, longer = model.infer({"y": Y}), model.infer({"y": [*Y, None]}, messages={"x": fgdsl.Particles(40_000)})
    assert post.parts
    assert_near(post.predict({"t": 1})["y"], longer["y"].mean[4:], longer["y"].var[4:])


def test_labels_go_on_and_draws_repeat():
    post = SWITCHING.infer(REGIMES | {"y": pd.Series(Y, pd.date_range("2020-01-01", periods=4))})
    predicted = post.predict({"t": 2}, rng=1)
    assert list(predicted["y"].along[0].labels) == list(pd.date_range("2020-01-05", periods=2))
    assert np.array_equal(predicted["y"].mean, post.predict({"t": 2}, rng=1)["y"].mean)
    assert not np.array_equal(predicted["y"].mean, post.predict({"t": 2}, rng=2)["y"].mean)
    assert list(post.predict({"t": 2}, query="x")) == ["x"]
    drawn = predicted.sample(20_000)
    assert np.var(drawn["y"] - drawn["x"], axis=0) == pytest.approx([0.3, 0.3], rel=0.05)


@pytest.mark.parametrize("method", [fgdsl.Particles(), fgdsl.Mixture()], ids=["particles", "mixture"])
@pytest.mark.parametrize("case", ["static", "two lags", "feedback from None"])
def test_observed_new_steps_are_conditioned_on(case, method):
    text, data, _ = LINEAR[case]
    model, data, new = fgdsl.parse(text), {"y": Y} | data, {"y": [None, 2.0, None]}
    exact, predicted = model.infer(data).predict(new), model.infer(data, messages={"x": method}).predict(new)
    assert predicted.log_evidence == pytest.approx(exact.log_evidence, abs=0.05)
    for name, belief in exact.items():
        assert_near(predicted[name], belief.mean, belief.var)
    assert predicted.sample(4000)["x"].var(axis=0) == pytest.approx(exact["x"].var, rel=0.12)
    further = exact.predict({"t": 1})["y"]
    assert_near(predicted.predict({"t": 1})["y"], further.mean, further.var)


def test_a_factor_weighs_the_new_steps():
    model = fgdsl.parse(START + "x[t] ~ Normal(x[t-1], var=1); factor exp(-x[t]^2)" + SEEN)
    exact = model.infer({"y": [*Y, None, None]})["x"]
    predicted = model.infer({"y": Y}, messages={"x": fgdsl.Particles(20_000)}).predict({"t": 2})
    assert_near(predicted["x"], exact.mean[4:], exact.var[4:])


def test_a_forecast_does_not_run_the_old_steps(monkeypatch):
    post = SWITCHING.infer(REGIMES | {"y": Y})
    monkeypatch.delattr("fgdsl.regions.sequential.components.Components.apply")
    assert post.predict({"t": 2})["y"].shape == (2,)


def test_what_forward_draws_cannot_do_is_refused():
    post = SWITCHING.infer(REGIMES | {"y": Y})
    with pytest.raises(fgdsl.ModelError, match="all the steps at once"):
        post.predict({"t": 1}).predict({"t": 1})
    text, data, _ = LINEAR["long table"]
    post = fgdsl.parse(text).infer({"y": Y} | data, messages={"x": fgdsl.Mixture()})
    with pytest.raises(fgdsl.ModelError, match="gain elements"):
        post.predict({"day": [5]})
    with pytest.raises(fgdsl.ModelError, match="only be drawn forwards"):
        post.predict({"day": [1], "y": [0.0]})
