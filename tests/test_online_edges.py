"""Streams and predictions at gaps, extreme evidence, reused arrays and changed settings."""

import numpy as np
import pandas as pd
import pytest

import fgdsl
from fgdsl import Mixture, Particles

WALK = "x[0] ~ Normal(0, 1); x[t] ~ Normal(x[t-1], q); "
LEVEL = fgdsl.parse(WALK + "y[t] ~ Normal(x[t], 1)")
REGIME = "s[0] ~ Categorical([0.5, 0.5]); s[t] ~ Categorical(A[s[t-1]]); "
A = [[0.9, 0.1], [0.3, 0.7]]


def rows_of(data):
    return [{name: [value] for name, value in zip(data, row, strict=True)} for row in zip(*data.values(), strict=True)]


def assert_follows_the_filter(model, constants, data, name, first=1):
    stream, whole = model.stream(constants), model.filter(constants | data)
    stream.update({key: values[:first] for key, values in data.items()})
    means = [stream.update(row)[name].mean[0] for row in rows_of(data)[first:]]
    assert means == pytest.approx(whole[name].mean[first:], abs=1e-3 if whole.approximations else 1e-9)
    assert stream.log_evidence == pytest.approx(whole.log_evidence, abs=1e-3 if whole.approximations else 1e-9)


@pytest.mark.parametrize("u", [[1, 0, None, 1, 0, 1, None, None, 1, 0], [None, None, 1, 0, 1, 1, 0, None, 0, 1]])
@pytest.mark.parametrize(
    ("text", "name"),
    [
        (WALK + "u[t] ~ Normal(0, 4); y[t] ~ Normal(x[t] + u[t], 0.3)", "x"),
        (REGIME + "u[t] ~ Bernoulli(0.5); y[t] ~ Normal(s[t] + 3 * u[t], 0.3)", "s"),
        (REGIME + "u[t] ~ Categorical([0.2, 0.5, 0.3]); y[t] ~ Normal(s[t] + u[t], 0.3)", "s"),
    ],
)
def test_a_gap_that_a_statement_reads_is_counted_once(text, name, u):
    constants = {"q": 1} if name == "x" else {"A": A}
    assert_follows_the_filter(fgdsl.parse(text), constants, {"u": u, "y": [1.0, 2, 2, -1, 2] * 2}, name)


def test_a_gap_in_a_switching_autoregression_keeps_states_and_values_together():
    model = fgdsl.parse(REGIME + "y[t] ~ Normal(a[s[t]] * y[t-1], 1)")
    constants, y = {"A": A, "a": [-0.5, 0.9]}, [0.1, -0.1, 0.6, 1.0, None, 2.0, 3.0, None, None, 1.0, 2.0]
    assert_follows_the_filter(model, constants, {"y": y}, "s", first=3)
    predicted = model.infer(constants | {"y": y[:4]}).predict({"y": y[4:6]})
    assert predicted["s"].probs == pytest.approx(model.infer(constants | {"y": y[:6]})["s"].probs[4:])


@pytest.mark.parametrize("first", [1, 20])
def test_a_hypothesis_recovers_from_a_probability_too_small_for_a_float(first):
    model, y = fgdsl.parse("h ~ Categorical([0.5, 0.5]); y[i] ~ Normal(mu[h], 1)"), [0.0] * 20 + [10.0] * 40
    stream = model.stream({"mu": [0, 10]})
    posteriors = [stream.update({"y": batch}) for batch in (y[:first], *y[first:])]
    assert posteriors[-1]["h"].probs == pytest.approx([0, 1])
    assert stream.log_evidence == pytest.approx(model.infer({"mu": [0, 10], "y": y}).log_evidence)


@pytest.mark.parametrize("first", [1, 11])
def test_a_left_to_right_chain_recovers_from_a_glitch(first):
    model = fgdsl.parse("s[0] ~ Categorical([1, 0]); s[t] ~ Categorical(A[s[t-1]]); y[t] ~ Normal(5 * s[t], 1)")
    y = [0.0] * 10 + [200.0] + [0.0] * 100
    assert_follows_the_filter(model, {"A": [[0.99, 0.01], [0, 1]]}, {"y": y}, "s", first)


def test_a_stream_remembers_that_it_approximated_and_did_not_converge(tmp_path):
    model = fgdsl.parse("w ~ Normal(0, 4); z[i] ~ Probit(w); y[i] ~ Normal(w, 1)")
    stream = model.stream(max_iterations=1)
    with pytest.warns(fgdsl.ConvergenceWarning):
        stream.update({"z": [1, 1, 0, 1], "y": [0.0] * 4})
    stream.save(tmp_path / "saved")
    stream = model.stream(resume=tmp_path / "saved")
    for later in [stream.predict({"i": 1}), *(stream.update({"y": 1.0}) for _ in range(8))]:
        assert not (later.exact or later.converged or stream.exact or stream.converged)
        assert "earlier batches" in repr(later) and not (later.exact or later.converged)


def test_the_caller_may_reuse_its_arrays():
    model, y, q = fgdsl.parse("a ~ Normal(0, 1); y[t] ~ Normal(a * y[t-1], q)"), np.array([3, 2.5, 2]), np.array(1.0)
    wanted = model.infer({"y": y.tolist(), "q": 1}).predict({"t": 1})["y"]
    posterior, stream = model.infer({"y": y, "q": q}), model.stream({"q": q})
    y[:], q[...] = 50, 9
    stream.update({"y": [3, 2.5, 2]})
    for found in (posterior.predict({"t": 1})["y"], stream.predict({"t": 1})["y"]):
        assert (found.mean, found.var) == (pytest.approx(wanted.mean), pytest.approx(wanted.var))


def test_a_large_array_that_has_changed_is_refused():
    y = np.ones(20_000)
    posterior = LEVEL.infer({"y": y, "q": 1})
    y[-1] = 2
    for call in (lambda: posterior.predict({"t": 1}), lambda: posterior.sample(1)):
        with pytest.raises(fgdsl.DataError, match="y was too large to copy"):
            call()


def test_a_resumed_stream_drops_no_setting(tmp_path):
    stream, path = LEVEL.stream({"q": 1}), tmp_path / "saved"
    stream.save(path)
    assert LEVEL.stream({"q": 100}, resume=path).predict({"t": 2})["x"].var[1] == pytest.approx(101)
    stream.update({"y": 1.0})
    stream.save(path)
    assert LEVEL.stream({"q": 1.0}, resume=path).batches == 1
    with pytest.raises(fgdsl.DataError, match="not saved with this q"):
        LEVEL.stream({"q": 100}, resume=path)
    with pytest.raises(fgdsl.OptionError, match="cannot change"):
        LEVEL.stream(resume=path, messages={"x": Mixture()})


def test_unused_names_are_listed():
    stream = LEVEL.stream({"q": 1})
    assert all(stream.update({"y": 1.0, "Q": 5}).ignored == ["Q"] for _ in range(8))
    assert stream.predict({"t": 1, "Q": 5}).ignored == ["Q"]


def test_two_labels_set_no_spacing_but_a_skipped_step_is_refused():
    stream = LEVEL.stream({"q": 1})
    for label in (100, 197, 294, 401, 493):
        assert stream.update({"y": pd.Series(1.0, [pd.Timestamp(label, unit="ms")])})["x"].shape == (1,)
    stream = LEVEL.stream({"q": 1})
    stream.update({"y": pd.Series(1.0, pd.to_datetime(["2024-01-01", "2024-01-02"]))})
    with pytest.raises(fgdsl.DataError, match="goes on with 2024-01-03"):
        stream.update({"y": pd.Series(1.0, pd.to_datetime(["2024-01-04"]))})


def test_nanoseconds_are_saved(tmp_path):
    stream, y = LEVEL.stream({"q": 1}), pd.Series(1.0, pd.date_range("2024", periods=9, freq="22676ns"))
    stream.update({"y": y[:8]})
    stream.save(tmp_path / "saved")
    assert list(LEVEL.stream(resume=tmp_path / "saved").predict({"t": 1})["x"].labels) == [y.index[8]]


@pytest.mark.parametrize(
    "text",
    [
        "x[0:2] ~ Normal(0, 1); x[t] ~ Normal(x[t-1] - x[t-2], 1); y[t] ~ Normal(x[t], 1)",
        "a ~ Normal(0, 1); y[t] ~ Normal(a * y[t-2], 1)",
    ],
)
def test_a_first_batch_must_fill_the_window(text):
    with pytest.raises(fgdsl.DataError, match="give at least 2 rows in the first batch"):
        fgdsl.parse(text).stream().update({"y": 1.0})


def test_an_overflow_is_refused_and_na_is_a_gap():
    stream = LEVEL.stream({"q": 1})
    for _ in range(7):
        with pytest.raises(fgdsl.Error, match="too large"):
            stream.update({"y": 1e200})
        stream.update({"y": 1.0})
        stream.update({"y": pd.NA})
    assert stream.log_evidence == pytest.approx(LEVEL.infer({"q": 1, "y": [1.0, None] * 7}).log_evidence)


def test_a_stream_predicts_with_options():
    stream = LEVEL.stream({"q": 1}, messages={"x": Particles(200)})
    stream.update({"y": 1.0})
    one, same, other = (stream.predict({"t": 1}, rng=seed, query="y") for seed in (1, 1, 2))
    assert list(one) == ["y"] and one["y"].mean == same["y"].mean != other["y"].mean
    with pytest.raises(fgdsl.OptionError, match="'zz' is not in the result"):
        one.sample(2, query="zz")


def test_collapsed_particles_warn():
    model = fgdsl.parse(WALK + "y[t] ~ Normal(x[t], 1e-6)")
    with pytest.warns(fgdsl.ConvergenceWarning, match="distinct particles"):
        assert not model.filter({"q": 1, "y": [0.0, 1.0]}, messages={"x": Particles(500)}).converged


def test_a_whole_vector_has_no_next_steps():
    with pytest.raises(fgdsl.DataError, match="y as one vector"):
        fgdsl.parse(WALK + "y ~ Normal(x, 1)").infer({"q": 1, "y": [1.0, 2.0]}).predict({"t": 2})
