"""Streams of chains that run step by step give what one filter gives."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from examples_sequential import EXAMPLES

import fgdsl
from fgdsl import Mixture, Particles

MODELS = Path(__file__).parents[1] / "models"
LEVEL = "x[0] ~ Normal(0, 1); x[t] ~ Normal(0.9 * x[t-1], 0.5); "
REGIME = "s[0] ~ Bernoulli(0.5); s[t] ~ Flip(s[t-1], 0.2); "
Y = np.array([0.3, 1.0, np.nan, 2.9, 2.2, np.nan, np.nan, 0.4, -1.0, 0.2, 1.5, 1.1])
SPELLINGS = {
    "two lags": REGIME
    + "x[0:2] ~ Normal(0, 1); x[t] ~ Normal(s[t] * x[t-1] - 0.4 * x[t-2], 1); y[t] ~ Normal(x[t], 1)",
    "a window": "x[0:2] ~ Normal(0, 1); x[t] ~ Normal(tanh(sum(x[t-2:t]) / 4), 1); y[t] ~ Normal(x[t], 1)",
    "ahead": "x[0] ~ Normal(0, 1); x[t+1] ~ Normal(sin(x[t] / 3) + 0.1 * t, 1); y[t] ~ Normal(x[t], 1)",
    "static": LEVEL + "w ~ Normal(1, 0.01); k ~ Bernoulli(0.3); y[t] ~ Normal(sin(w) + (1 + k) * x[t], 1); v = 2 * w",
    "a start": "m ~ Normal(0, 1); x[0] ~ Normal(m, 1); x[t] ~ Normal(tanh(x[t-1] / 3), 1); y[t] ~ Normal(x[t], 1)",
    "feedback": REGIME + "x[0] ~ Normal(0, 1); x[t] ~ Normal(s[t] * x[t-1] + y[t-1] / 3, 1); y[t] ~ Normal(x[t], 1)",
    "derived": REGIME + LEVEL + "y[t] ~ Normal((1 + s[t]) * x[t], 1); rise[t] = x[t] - x[t-1]",
}


def example(name, steps=12):
    data = EXAMPLES[name](np.random.default_rng(0), steps)
    rows = {key: data.pop(key) for key in ("y", "range", "bearing") if key in data}
    return fgdsl.load(MODELS / f"{name}.fg"), data, rows


def updates(model, constants, rows, cuts, path, **options):
    """Each comes with its rows, and from a stream that was saved and resumed."""
    stream = model.stream(constants, **options)
    for start, stop in pairwise(cuts):
        yield stream.update({name: column[..., start:stop, :] if column.ndim > 1 else column[start:stop]
                             for name, column in rows.items()}), stop, stream  # fmt: skip
        stream.save(path / "stream")
        stream = model.stream(resume=path / "stream")


def assert_follows_the_filter(model, constants, rows, cuts, path, tolerance=1e-8, **options):
    whole = model.filter(constants | rows, **options)
    for now, stop, stream in updates(model, constants, rows, cuts, path, **options):  # noqa: B007
        for name, belief in now.items():
            if belief.shape or stop == cuts[-1]:
                end = stop - whole[name].along[0].start if belief.shape else 0
                key = slice(end - belief.shape[0], end) if belief.shape else ...
                expected = [whole[name].mean[key], whole[name].sd[key]]
                np.testing.assert_allclose([belief.mean, belief.sd], expected, atol=tolerance, err_msg=name)
    assert stream.log_evidence == pytest.approx(whole.log_evidence, abs=tolerance)
    assert now.exact == whole.exact


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("cuts", [(0, 2, 3, 4, 4, 9, 12), (0, 11, 12)])
def test_any_split_gives_the_filter(name, cuts, tmp_path):
    assert_follows_the_filter(*example(name), cuts, tmp_path)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_spelling_gives_the_filter(spelling, tmp_path):
    model, messages = fgdsl.parse(SPELLINGS[spelling]), {"x": Mixture(2)}
    assert_follows_the_filter(model, {}, {"y": Y}, (0, 2, 3, 4, 6, 7, 8, 12), tmp_path, messages=messages)


def test_states_that_are_partly_seen(tmp_path):
    model = fgdsl.parse(REGIME + "x[0] ~ Normal(0, 1); x[t] ~ Normal(s[t-1] * x[t-1], 1); y[t] ~ Normal(x[t], 1)")
    rows = {"y": Y[:8], "s": np.array([1, 0, np.nan, 1, np.nan, np.nan, 1, 0])}
    assert_follows_the_filter(model, {}, rows, (0, 3, 4, 6, 7, 8), tmp_path, messages={"x": Mixture(64)})


@pytest.mark.filterwarnings("ignore:.*distinct particles")
def test_refreshed_particles_give_the_filter(tmp_path):
    model, y = fgdsl.parse(LEVEL + "v ~ Gamma(shape=1, rate=1); y[t] ~ Normal(x[t], v)"), np.tile(Y, 10)
    assert "moved" in model.filter({"y": y}, messages={"x": Particles(300)}).approximations[1]
    assert_follows_the_filter(model, {}, {"y": y}, (0, 50, 51, 120), tmp_path, messages={"x": Particles(300)})


def test_a_first_step_of_unrelated_unknowns_goes_on(tmp_path):
    assert_follows_the_filter(*example("switching"), range(13), tmp_path)
    assert_follows_the_filter(*example("volatile_level"), range(13), tmp_path, 0.1)


@pytest.mark.parametrize(("kind", "tolerance"), [(Mixture(), 1e-9), (Particles(), 0.1)])
def test_several_series_against_the_gaussian_filter(kind, tolerance, tmp_path):
    model = fgdsl.parse("x[0, j] ~ Normal(0, 1); x[t, j] ~ Normal(x[t-1, j], 1); y[t, j] ~ Normal(x[t, j], 1)")
    rows = {"y": Y.reshape(6, 2)}
    *_, (now, _, stream) = updates(model, {}, rows, (0, 1, 3, 6), tmp_path, messages={"x": kind})
    exact = model.filter(rows)
    np.testing.assert_allclose([now["x"].mean, now["x"].sd], [exact["x"].mean[3:], exact["x"].sd[3:]], atol=tolerance)
    assert stream.log_evidence == pytest.approx(exact.log_evidence, abs=tolerance)


def test_particles_take_over_from_sigma_points_and_stay():
    model = fgdsl.parse("x[0] ~ Normal(0, 0.01); x[t] ~ Normal(sin(x[t-1]), q[t]); y[t] ~ Normal(exp(x[t]), 0.3)")
    stream, q, y = model.stream(), [0.01, 0.01, 2, 0.01], [1, 1.2, 3, 2.5]
    found = [stream.update({"q": step, "y": seen}) for step, seen in zip(q, y, strict=True)]
    assert ["particles" in each.back_ends[0] for each in found] == [False, False, True, True]
    whole = model.filter({"q": q, "y": y}, messages={"x": Particles(100_000)})["x"]
    assert (found[-1]["x"].mean[0], found[-1]["x"].sd[0]) == pytest.approx((whole.mean[-1], whole.sd[-1]), abs=0.015)


def test_a_refused_batch_and_a_forecast_leave_the_particles_as_they_were():
    model, constants, rows = example("population")
    stream, other = model.stream(constants), model.stream(constants)
    for each in (stream, other):
        each.update(rows)
    for batch in ({"y": [3, -1]}, {"y": [3], "q": -1}, {"y": [3, 1], "effort": 0}):
        with pytest.raises(fgdsl.Error):
            stream.update(batch)
    assert np.array_equal(
        stream.predict({"t": 2})["y"].mean, model.filter(constants | rows).predict({"t": 2})["y"].mean
    )
    assert stream.update({"y": 4})["x"].mean == other.update({"y": 4})["x"].mean


@pytest.mark.parametrize("name", ["switching", "pendulum", "population"])
def test_the_state_does_not_grow(name, tmp_path):
    files = updates(*example(name, 200), (0, 20, 200, 200), tmp_path)
    sizes = [(tmp_path / "stream").stat().st_size for number, _ in enumerate(files) if number]
    assert sizes[1] < sizes[0] + 50


def test_a_scalar_that_needs_a_grid_streams_as_the_refusal_says():
    model = fgdsl.parse(
        "q ~ Gamma(shape=2, rate=2); x[0] ~ Normal(0, 9); x[t] ~ Normal(x[t-1], q); y[t] ~ Normal(x[t], 1)"
    )
    with pytest.raises(fgdsl.ModelError, match='"q": fgdsl'):
        model.stream().update({"y": Y})
    with pytest.raises(fgdsl.OptionError, match="only"):
        model.stream(messages={"q": fgdsl.Point()})
    stream, whole = model.stream(messages={"q": Particles()}), model.infer({"y": Y})
    now = [stream.update({"y": batch}) for batch in np.split(Y, 3)][-1]["q"]
    assert (now.mean, now.sd) == pytest.approx((whole["q"].mean, whole["q"].sd), rel=0.03)
    assert stream.log_evidence == pytest.approx(whole.log_evidence, abs=0.03)


def test_a_chain_that_data_subscripts_is_refused():
    model = fgdsl.parse("x[0] ~ Normal(0, 1); x[t] ~ Normal(tanh(x[t-1]), 1); y[n] ~ Normal(x[day[n]], 1)")
    with pytest.raises(fgdsl.ModelError, match="keep all of x"):
        model.stream().update({"day": [0, 1], "y": [1, 2]})


@pytest.mark.parametrize(("kind", "tolerance"), [(Mixture(), 1e-9), (Particles(20_000), 0.04)])
def test_a_filter_gives_a_static_unknown_all_the_data(kind, tolerance):
    text = "m ~ Normal(0, 1); x[0] ~ Normal(m, 0.1); x[t] ~ Normal(x[t-1], 0.1); y[t] ~ Normal(x[t], 2); d = x[1] + m"
    model, data = fgdsl.parse(text), {"y": Y}
    exact, past = model.infer(data), model.filter(data, messages={"x": kind})
    for name in "md":
        assert (past[name].mean, past[name].sd) == pytest.approx((exact[name].mean, exact[name].sd), abs=tolerance)
