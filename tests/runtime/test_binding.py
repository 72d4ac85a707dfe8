"""Users' containers, labels, and the refusal of bad data."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fgdsl

LINE = fgdsl.parse("b ~ Normal(0, var=v); y[i] ~ Normal(b * x[i], var=1); v = 4")
GROUPS = fgdsl.parse("u[j] ~ Normal(prior[j], var=1); y[n] ~ Normal(u[group[n]], var=1)")


@pytest.mark.parametrize(
    "y",
    [
        [1, None, 2],
        np.array([1, np.nan, 2], np.float32),
        np.ma.array([1, 9, 2], mask=[0, 1, 0]),
        pd.array([1, None, 2], dtype="Int64"),
    ],
)
def test_missing_values_in_every_form(y):
    for data in ({"x": [1, 2, 3], "y": y}, pd.DataFrame({"x": [1, 2, 3], "y": y})):
        posterior = LINE.infer(data)
        assert posterior["b"].mean == pytest.approx(7 / 10.25)
        np.testing.assert_allclose(posterior["y"].var, [0, 1 + 4 / 10.25, 0])


def test_the_data_replaces_a_default():
    assert LINE.infer({"x": [1], "y": [1], "v": 1})["b"].var == pytest.approx(0.5)


def test_inputs_align_by_label():
    posterior = GROUPS.infer({"group": ["b", "a", "b"], "y": [3, 2, 3], "prior": pd.Series({"c": 7, "b": 0, "a": 4})})
    assert posterior["u"].labels == ["a", "b", "c"]
    np.testing.assert_allclose(posterior["u"].mean, [3, 2, 7])


def test_categorical_order_is_kept():
    group = pd.Categorical(["low", "high"], categories=["low", "mid", "high"])
    assert GROUPS.infer({"group": group, "y": [0, 0], "prior": [0, 0, 0]})["u"].labels == ["low", "mid", "high"]


def test_a_column_under_an_index_labels_it():
    model = fgdsl.parse("x[0] ~ Normal(0, var=1); x[year] ~ Normal(x[year-1], var=1); y[year] ~ Normal(x[year], var=1)")
    assert model.infer({"year": [1990, 1991], "y": [1, 2]})["x"].labels == [1990, 1991]
    with pytest.raises(fgdsl.DataError, match="steps of one"):
        model.infer({"year": [1990, 1992], "y": [1, 2]})


def test_unused_columns_are_listed():
    assert "ignored: comment" in str(LINE.infer({"x": [1], "y": [1], "comment": [object()]}))


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (LINE, {"y": [1]}, "needs x"),
        (LINE, {"x": [1], "Y": [1]}, "did you mean y"),
        (LINE, {"x": [1, "one"], "y": [1, 2]}, r"x\[1\] is 'one'"),
        (GROUPS, {"group": ["a", "b"], "y": [1, 2], "prior": [0, 0]}, "order is unclear"),
        (GROUPS, {"group": ["a", "b"], "y": [1, 2], "prior": {"a": 0}}, "no entry for 'b'"),
        (fgdsl.parse("u[j] ~ Normal(0, 1); y[n] ~ Normal(u[g[n]], 1)"), {"g": [10**12], "y": [0]}, "pass ids as text"),
    ],
)
def test_bad_data_is_named(model, data, message):
    with pytest.raises(fgdsl.DataError, match=message):
        model.infer(data)


def test_series_are_paired_by_their_indexes():
    model = fgdsl.parse("m[j] ~ Normal(0, var=1); y[j] ~ Normal(m[j], var=v[j])")
    posterior = model.infer({"y": pd.Series({"a": 1, "b": 2}), "v": pd.Series({"b": 1, "a": 0})})
    assert dict(zip(posterior["m"].labels, posterior["m"].mean, strict=True)) == pytest.approx({"a": 1, "b": 1})
    frame = pd.DataFrame({"x": [1, 2, 3], "y": [1, 0, 2]})
    assert LINE.infer({"x": frame.x, "y": frame.y[::-1]})["b"].mean == LINE.infer(frame)["b"].mean
    with pytest.raises(fgdsl.DataError, match="different indexes"):
        model.infer({"y": pd.Series({"a": 1, "b": 2}), "v": pd.Series({"c": 1, "a": 0})})


def test_weights_are_named_by_a_frames_columns():
    model = fgdsl.parse("b ~ Normal(0, var=1); y[i] ~ Normal(dot(x[i], b), var=1)")
    assert model.infer({"x": pd.DataFrame({"age": [1], "dose": [2]}), "y": [1]})["b"].labels == ["age", "dose"]


def test_dates_label_a_chain():
    model = fgdsl.parse("x[0] ~ Normal(0, var=1); x[t] ~ Normal(x[t-1], var=1); y[t] ~ Normal(x[t], var=1)")
    months = ["2020-01-01", "2020-02-01", "2020-03-01"]
    assert model.infer({"t": months, "y": [1, 2, 3]})["x"].labels == months
    with pytest.raises(fgdsl.DataError, match="not in order"):
        model.infer({"y": pd.Series([1, 2, 3], pd.to_datetime(months[::-1]))})


@pytest.mark.parametrize(
    ("text", "data", "message"),
    [
        ("y[t] ~ Normal(b * t, 1)", {"t": [2000, 2001]}, "counts from 0"),
        ('y[i] ~ Normal(b * (sex[i] == "f"), 1)', {"sex": ["M", "F"]}, "spells it 'F'"),
        ("s[p] ~ Normal(b, 1); y[i] ~ Normal(sum(s[W[i]]), 1)", {"W": sparse.csr_array([[2, 0], [0, 1]])}, "0 or 1"),
        ("s[p] ~ Normal(b, 1); y[i] ~ Normal(s[g[i]], 1)", {"g": ["north", "north "]}, "look alike"),
    ],
)
def test_data_that_could_be_misread_is_refused(text, data, message):
    with pytest.raises(fgdsl.DataError, match=message):
        fgdsl.parse(f"b ~ Normal(0, 1); {text}").infer(data | {"y": [1, 2]})
