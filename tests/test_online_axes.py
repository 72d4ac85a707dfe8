"""New data meets the axes of the old: their positions, labels and lengths. What cannot go on is refused."""

from datetime import date

import numpy as np
import pandas as pd
import pytest

import fgdsl

LEVEL = fgdsl.parse("x[0] ~ Normal(0, 10); x[t] ~ Normal(x[t-1], 1); y[t] ~ Normal(x[t], 1)")
SERIES = fgdsl.parse("x[j,0] ~ Normal(0, 9); x[j,t] ~ Normal(x[j,t-1], 1); y[j,t] ~ Normal(x[j,t], 1)")
LINEAR = fgdsl.parse("b ~ Normal(m, 100); y[i] ~ Normal(dot(X[i], b), 1)")
SCHOOLS = fgdsl.parse("tau ~ Gamma(shape=2, rate=1); u[j] ~ Normal(0, sd=tau); y[j] ~ Normal(u[j], sd=se[j])")
Y = [0.3, 1.0, 2.4, 2.9, 4.2, 4.8, 6.1]


def assert_close(one, other, key=...):
    np.testing.assert_allclose([one.mean, one.var], [other.mean[key], other.var[key]], atol=1e-8)


@pytest.mark.parametrize(
    "text",
    [
        "a ~ Normal(0, 100); b ~ Normal(0, 100); y[t] ~ Normal(a + b * t, 0.1)",
        "index k < 2; s[k] ~ Normal(0, 9); y[t] ~ Normal(s[t > 2], 1)",
        "s = [0, 2]; x[0] ~ Normal(0, 1); x[t] ~ Normal(x[t-1], 1); y[t] ~ Normal(x[t] + s[t > 2], 1)",
    ],
)
def test_an_index_counts_on(text):
    model = fgdsl.parse(text)
    stream, whole = model.stream(), model.infer({"y": [*Y, None, None]})
    for batch in (Y[:2], Y[2:4], Y[4:]):
        stream.update({"y": batch})
    assert stream.log_evidence == pytest.approx(whole.log_evidence)
    for source in (stream, model.infer({"y": Y})):
        forecast = source.predict({"t": 2})
        assert_close(forecast["y"], whole["y"], slice(7, None))
        assert forecast.sample(2000)["y"].mean(axis=0) == pytest.approx(forecast["y"].mean, abs=0.2)


def test_columns_go_by_name():
    X, y = pd.DataFrame({"u": [1.0, 2, 3, 4], "v": [1.0, 0, 1, 0]}), [5, 10, 15, 20]
    constants = {"m": pd.Series({"v": 3.0, "u": 1.0})}
    posterior, stream = LINEAR.infer(constants | {"X": X, "y": y}), LINEAR.stream(constants)
    assert posterior.predict({"X": X[["v", "u"]]})["y"].mean == pytest.approx(y, abs=0.05)
    assert posterior.predict({"X": X})["y"].mean == pytest.approx(y, abs=0.05)
    stream.update({"X": X[:2], "y": y[:2]})
    now = stream.update({"X": X[["v", "u"]][2:], "y": y[2:]})
    assert_close(now["b"], posterior["b"])
    assert now["b"].labels == posterior["b"].labels
    for other in (X.rename(columns={"v": "w"}), np.ones((2, 3))):
        with pytest.raises(fgdsl.DataError, match="where it had"):
            posterior.predict({"X": other})


def test_series_are_forecast_together_and_go_by_name():
    y = pd.DataFrame([[0, 0, 5, 4], [5, 5, 0, 1.0]], index=["a", "b"])
    whole = SERIES.infer({"y": np.c_[y, [np.nan] * 2]})
    forecast = SERIES.infer({"y": y}).predict({"t": 1})
    assert_close(forecast["y"], whole["y"], np.s_[:, 4:])
    assert forecast["y"].labels == ["a", "b"]
    stream = SERIES.stream()
    stream.update({"y": y.iloc[:, :2]})
    assert_close(stream.update({"y": y.iloc[::-1, 2:]})["x"], whole["x"], np.s_[:, 2:4])


def test_hidden_markov_series_are_forecast_together():
    model = fgdsl.parse("s[j,0] ~ Bernoulli(0.5); s[j,t] ~ Categorical(A[s[j,t-1]]); y[j,t] ~ Normal(s[j,t], 1)")
    data = {"A": [[0.8, 0.2], [0.3, 0.7]], "y": [[0, 0, 2], [1, 1, -1]]}
    whole = model.infer(data | {"y": np.c_[data["y"], [np.nan] * 2]})
    assert_close(model.infer(data).predict({"t": 1})["y"], whole["y"], np.s_[:, 3:])


@pytest.mark.parametrize("read", ["sum(u) / 3", "u[0]", "centre", "total", "N"])
def test_a_statement_that_reads_old_rows_is_refused(read):
    text = "index i < N; centre = sum(u) / 3; b ~ Normal(0, 9); z[i] ~ Normal(0, 1); total = sum(z)"
    posterior = fgdsl.parse(f"{text}; y[i] ~ Normal(b * u[i] - {read}, 1)").infer({"u": [1, 2, 3], "y": Y[:3]})
    with pytest.raises(fgdsl.ModelError, match="not kept"):
        posterior.predict({"u": [4]})


@pytest.mark.parametrize(
    "text",
    [
        "x[j,0] ~ Normal(0, 1); x[j,t] ~ Normal(x[j,t-1], 1); y[n] ~ Normal(x[unit[n], step[n]], 1)",
        "x[0] ~ Normal(0, 1); x[t+1] ~ Normal(x[t], 1); u[j] ~ Normal(0, 1); y[n] ~ Normal(x[step[n]] + u[unit[n]], 1)",
    ],
)
@pytest.mark.parametrize(("units", "steps"), [("abb", [2, 3, 1]), ("acc", [2, 0, 3]), ("acc", [1, 0, 1])])
def test_a_chain_that_data_subscripts_gains_steps_and_series(text, units, steps):
    model, old = fgdsl.parse(text), {"unit": list("abab"), "step": [0, 0, 1, 1], "y": Y[:4]}
    new = {"unit": list(units), "step": steps}
    both = {name: old[name] + new[name] for name in new}
    whole = model.infer(both | {"y": Y[:4] + [None] * 3})
    assert_close(model.infer(old).predict(new)["y"], whole["y"], slice(4, None))
    stream, whole = model.stream(), model.infer(both | {"y": Y})
    stream.update(old)
    assert_close(stream.update(new | {"y": Y[4:]})["x"], whole["x"])
    assert stream.log_evidence == pytest.approx(whole.log_evidence)


def test_a_discrete_chain_that_data_subscripts_gains_steps():
    model = fgdsl.parse("x[0] ~ Bernoulli(0.5); x[t] ~ Flip(x[t-1], 0.2); y[n] ~ Normal(x[step[n]], 1)")
    whole = model.infer({"step": [0, 1, 3], "y": [*Y[:2], None]})
    assert_close(model.infer({"step": [0, 1], "y": Y[:2]}).predict({"step": [3]})["x"], whole["x"])


@pytest.mark.parametrize(
    "index",
    [
        *(pd.date_range("2020-01-01", periods=9, freq=freq) for freq in ("MS", "ME", "QS", "D", "B", "W", "h")),
        pd.date_range("2020-01-01", periods=9, freq="D", tz="UTC"),
        pd.period_range("2020-01", periods=9, freq="M"),
        pd.Index(range(1990, 2035, 5)),
    ],
)
def test_labels_go_on_and_gaps_and_repeats_are_refused(index, tmp_path):
    y, stream = pd.Series(Y, index[:7]), LEVEL.stream()
    assert LEVEL.infer({"y": y}).predict({"t": 2})["y"].labels == list(index[7:])
    stream.update({"y": y.iloc[:2]})
    stream.save(tmp_path / "stream")
    stream = LEVEL.stream(resume=tmp_path / "stream")
    for batch, message in ((y.iloc[5:], "give every step"), (y.iloc[:2], "must rise")):
        with pytest.raises(fgdsl.DataError, match=message):
            stream.update({"y": batch})
    assert stream.update({"y": y.iloc[2:]})["x"].labels == list(index[2:7])
    assert stream.predict({"t": 2})["y"].labels == list(index[7:])


def test_a_column_of_steps_goes_on():
    for old, new in (([2001], [2002, 2003]), (["2020-11", "2020-12"], ["2021-01", "2021-02"])):
        posterior = LEVEL.infer({"t": old, "y": Y[: len(old)]})
        assert posterior.predict({"t": 2})["y"].labels == posterior.predict({"t": new})["y"].labels == new
        with pytest.raises(fgdsl.DataError, match=f"goes on with {new[0]}"):
            posterior.predict({"t": new[1:]})
    with pytest.raises(fgdsl.DataError, match="goes on with 7"):
        LEVEL.infer({"y": Y}).predict({"t": [10, 11]})


def test_uneven_dates_need_only_rise():
    days = [date(2020, 1, day) for day in (1, 2, 9, 20)]
    posterior = LEVEL.infer({"y": pd.Series(Y[:3], days[:3])})
    assert posterior.predict({"t": 1})["y"].labels is None
    assert posterior.predict({"y": pd.Series([1.0], days[3:])})["x"].labels == days[3:]


def test_labels_and_positions_do_not_mix():
    model = fgdsl.parse("u[j] ~ Normal(0, 1); y[i] ~ Normal(u[g[i]], 1)")
    for old, new in ((["a", "b"], [1]), ([0, 1], ["b", "a"])):
        with pytest.raises(fgdsl.DataError, match="as it was given then"):
            model.infer({"g": old, "y": Y[:2]}).predict({"g": new})


def test_a_new_label_needs_its_inputs():
    model = fgdsl.parse("u[j] ~ Normal(z[j], 1); y[i] ~ Normal(u[g[i]], 1)")
    posterior = model.infer({"z": {"c": 5, "b": 0}, "g": ["b", "c"], "y": [0, 5]})
    assert posterior.predict({"g": ["a", "c"], "z": {"c": 5, "a": 9, "b": 0}})["y"].mean == pytest.approx([9, 5])
    with pytest.raises(fgdsl.DataError, match="z has no entry for 'a'"):
        posterior.predict({"g": ["a"]})


def test_a_vector_without_an_index_streams_but_has_no_rows_to_predict():
    model, X = fgdsl.parse("b ~ Normal(0, 100); y ~ Normal(X @ b, 1)"), np.c_[np.ones(7), np.arange(7)]
    stream, posterior = model.stream(), model.infer({"X": X, "y": Y})
    stream.update({"X": X[:5], "y": Y[:5]})
    assert_close(stream.update({"X": X[5:], "y": Y[5:]})["b"], posterior["b"])
    with pytest.raises(fgdsl.DataError, match="with an index"):
        posterior.predict({"X": X})


def test_observations_are_no_constants():
    with pytest.raises(fgdsl.DataError, match="pass it to update"):
        LEVEL.stream({"y": [1, 2]}).update({"y": [1]})


def test_a_stream_predicts_from_the_prior_and_takes_single_values():
    stream = LEVEL.stream()
    assert stream.predict({"t": 2})["y"].var == pytest.approx([11, 12])
    for value in (1.0, None, 2.0):
        now = stream.update({"y": value})
    assert_close(now["x"], LEVEL.infer({"y": [1, None, 2]})["x"], slice(2, None))
    with pytest.raises(fgdsl.DataError, match=r"y\[0\] is inf"):
        stream.update({"y": [np.inf]})
    with pytest.raises(fgdsl.OptionError, match="learn with infer"):
        LEVEL.stream(learn="q")


def test_a_prediction_from_a_grid_draws_but_a_stream_refuses_one():
    data = {"y": Y, "se": np.ones(7)}
    predicted = SCHOOLS.infer(data).predict({"se": [1]})
    assert predicted.sample(4000)["y"].var() == pytest.approx(predicted["y"].var[0], rel=0.1)
    assert_close(predicted.predict({"se": [1]})["y"], predicted["y"])
    with pytest.raises(fgdsl.ModelError, match="each value of tau"):
        SCHOOLS.stream().update(data)
