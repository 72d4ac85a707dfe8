"""A stream's kept plans give what whole runs give: the same answers, errors and files."""

import copy
import gc
import pickle

import numpy as np
import pandas as pd
import pytest

import fgdsl
from fgdsl.online.shortcuts.plans import MOST_KINDS, Deferred
from fgdsl.stream import WHOLE_RUNS

STEPS = 12
RNG = np.random.default_rng(0)
X, Y, C = RNG.normal(size=(STEPS, 2)), RNG.normal(size=STEPS), RNG.normal(size=(STEPS, 2, 2))
POSITIVE, COUNTS = RNG.uniform(0.5, 2, STEPS), np.arange(STEPS) * 5 % 3
GAPS, HOLES = np.where(np.arange(STEPS) % 4 == 2, np.nan, Y), np.where(np.arange(24).reshape(-1, 2) % 5 < 2, np.nan, X)
A, R, B = [[0.8, 0.2], [0.3, 0.7]], [[1.0, 0.6], [0.6, 2.0]], [[0.2, 0.3, 0.5], [0.6, 0.4, 0.0]]
WALK = "x[0] ~ Normal(0, var=2); x[t] ~ Normal(x[t-1], var=0.5); "
LEVEL = WALK + "y[t] ~ Normal(x[t], var=1)"
VECTOR = "x[0] ~ Normal(0, eye(2)); x[t] ~ Normal(A @ x[t-1], eye(2)); "
CHAIN = "s[0] ~ Categorical([0.5, 0.5]); s[t] ~ Categorical(A[s[t-1]]); "

# The model, its constants, and the data that comes in batches.
MODELS = {
    "level": (LEVEL + "; step[t] = x[t] - x[t-1]; high[t] = x[t] > 0; next[t] ~ Normal(x[t], 1)", {}, {"y": GAPS}),
    "correlated noise with gaps": (VECTOR + "y[t] ~ Normal(x[t], R)", {"A": A, "R": R}, {"y": HOLES}),
    "noise as an input": (
        "x[0] ~ Normal(0, eye(2)); u[t] ~ Normal(0, 1); x[t] = A @ x[t-1] + [0.5, 1] * u[t]; y[t] ~ Normal(x[t, 0], 1)",
        {"A": A},
        {"y": Y},
    ),
    "scalars for a vector": (
        "p[0] ~ Normal(0, 1); v[0] ~ Normal(0, 1); v[t] ~ Normal(v[t-1], 0.1); p[t] = p[t-1] + v[t]; "
        "y[t] ~ Normal(p[t], 1); z[t] ~ Normal(v[t], 2)",
        {},
        {"y": GAPS, "z": X[:, 0]},
    ),
    "static weights": (WALK + "w ~ Normal(0, eye(2)); y[t] ~ Normal(x[t] + dot(w, c[t]), 1)", {}, {"y": Y, "c": X}),
    "no noise in the data": (VECTOR + "y[t] = x[t, 0] + x[t, 1]", {"A": A}, {"y": GAPS}),
    "exactly known": (VECTOR + "y[t] ~ Normal(x[t], var=[0, 1])", {"A": A}, {"y": X}),
    "changing matrices and a control": (
        "x[0] ~ Normal(0, eye(2)); x[t] ~ Normal(A @ x[t-1] + c[t], q[t] * eye(2)); "
        "y[t] ~ Normal(C[t] @ x[t], q[t] * R)",
        {"A": A, "R": R},
        {"y": HOLES, "C": C, "c": X * (COUNTS > 0)[:, None], "q": POSITIVE},
    ),
    "uneven times": (
        "x[0] ~ Normal(0, 1); x[t] ~ Normal(exp(-dt[t]) * x[t-1], var=1 - exp(-2 * dt[t])); y[t] ~ Normal(x[t], sd=1)",
        {},
        {"y": Y, "dt": POSITIVE},
    ),
    "least squares": (
        "b ~ Normal(0, 4); c ~ Normal(0, 1); y[i] ~ Normal(dot(x[i], b) + c, sd=e[i]); z[i] ~ Normal(1, 2)",
        {},
        {"x": X, "y": GAPS, "e": POSITIVE, "z": Y},
    ),
    "a latent for each row": ("m ~ Normal(0, 4); u[i] ~ Normal(m, 1); y[i] ~ Normal(u[i], 1)", {}, {"y": Y}),
    "groups": ("u[j] ~ Normal(0, 1); y[i] ~ Normal(u[g[i]], 1)", {}, {"g": COUNTS, "y": Y}),
    "named groups": ("u[j] ~ Normal(0, 1); y[i] ~ Normal(u[g[i]], 1)", {}, {"g": np.array([*"abc"])[COUNTS], "y": Y}),
    "time as a number": (WALK + "w ~ Normal(0, 1); y[t] ~ Normal(x[t] + w * t + sin(t), 1)", {}, {"y": Y}),
    "rows as a number": ("a ~ Normal(0, 1); b ~ Normal(0, 1); y[t] ~ Normal(a + b * t, 1)", {}, {"y": Y}),
    "a step ahead": (
        "x[0] ~ Normal(0, 2); x[t+1] ~ Normal(x[t] + c[t], 1); y[t] ~ Normal(x[t], 1)",
        {},
        {"y": Y, "c": X[:, 0]},
    ),
    "season": ("g[0:2] ~ Normal(0, 9); g[t] ~ Normal(-sum(g[t-2:t]), 0.1); y[t] ~ Normal(g[t], 1)", {}, {"y": Y}),
    "autoregression": ("w ~ Normal(0, eye(2)); y[t] ~ Normal(dot(w, y[t-2:t]), 1)", {}, {"y": Y}),
    "hidden Markov": (CHAIN + "y[t] ~ Normal(s[t] + c[t], 1)", {"A": A}, {"y": GAPS, "c": POSITIVE}),
    "symbols": (
        CHAIN + "y[t] ~ Categorical(B[s[t]])",
        {"A": A, "B": B},
        {"y": np.where(np.isnan(GAPS), np.nan, COUNTS)},
    ),
    "named symbols": (
        CHAIN + 'y[t] in {"a", "b", "c"}; y[t] ~ Categorical(B[s[t]])',
        {"A": A, "B": B},
        {"y": np.array([*"abc"])[COUNTS]},
    ),
    "counts and bits": (
        CHAIN + "y[t] ~ Poisson(1 + s[t]); z[t] ~ Bernoulli(A[s[t], 0])",
        {"A": A},
        {"y": COUNTS, "z": Y > 0},
    ),
    "changing transitions": (
        "s[0] ~ Bernoulli(0.5); s[t] ~ Bernoulli(ifelse(s[t-1], p[t], 0.2)); y[t] ~ Normal(s[t], 1)",
        {},
        {"y": Y, "p": POSITIVE / 2},
    ),
    "outliers": (CHAIN + "o[t] ~ Bernoulli(0.1); y[t] ~ Normal(s[t], 1 + 9 * o[t])", {"A": A}, {"y": GAPS}),
    "second order": (
        "s[0:2] ~ Bernoulli(0.5); s[t] ~ Bernoulli(A[s[t-2], s[t-1]]); k ~ Bernoulli(0.3); y[t] ~ Normal(s[t] + k, 1)",
        {"A": A},
        {"y": Y},
    ),
}


def batches(data, size=1, first=2):
    starts = [0, *range(first, len(next(iter(data.values()))), size)]
    return [{name: rows[a:b] for name, rows in data.items()} for a, b in zip(starts, [*starts[1:], None], strict=True)]


def assert_close(one, other):
    np.testing.assert_allclose(one, other, rtol=1e-9, atol=1e-9)


def assert_same(one, other):
    assert_close(one.log_evidence, other.log_evidence)
    for name in other:
        own, expected = one[name], other[name]
        assert (type(own), own.shape, own.axes) == (type(expected), expected.shape, expected.axes)
        for part in ("probs",) if hasattr(expected, "probs") else ("mean", "var", "cov"):
            assert_close(getattr(own, part), getattr(expected, part))
    assert (list(one), one.exact, one.observed) == (list(other), other.exact, other.observed)


def quick_updates(model, constants, parts):
    """Checks each update against a whole run from the same state, and tells which of them a kept plan made."""
    stream, quick = model.stream(constants), []
    for part in parts:
        expected = copy.copy(stream).update(part)  # a copy has no plans
        assert type(expected) is fgdsl.Posterior
        posterior = stream.update(part)
        quick.append(type(posterior) is Deferred)
        assert_same(posterior, expected)
    return stream, quick[WHOLE_RUNS:]


def warm(text=LEVEL, constants=None, batch=None):
    stream = fgdsl.parse(text).stream(constants)
    for _ in range(WHOLE_RUNS + 1):
        posterior = stream.update(batch or {"y": [1.0]})
    assert type(posterior) is Deferred
    return stream


@pytest.mark.parametrize("name", MODELS)
def test_a_kept_plan_gives_what_a_whole_run_does(name):
    text, constants, data = MODELS[name]
    model = fgdsl.parse(text)
    whole = model.infer(constants | data)
    for size in (1, 2):
        stream, quick = quick_updates(model, constants, batches(data, size))
        assert all(quick)
        assert_close(stream.log_evidence, whole.log_evidence)


@pytest.mark.parametrize("seed", range(8))
def test_random_linear_models_agree_with_the_batch_filter(seed):
    rng = np.random.default_rng(seed)
    states, seen = rng.integers(1, 6), rng.integers(1, 4)
    shocks, errors = rng.normal(size=(states, rng.integers(1, states + 1))), rng.normal(size=(seen, seen + 1))
    constants = {
        "A": np.linalg.qr(rng.normal(size=(states, states)))[0] * rng.uniform(0.5, 1.02),
        "C": rng.normal(size=(seen, states)),
        "V": np.eye(states) * [1, 1e4][seed % 2],
        "Q": shocks @ shocks.T,
        "R": errors @ errors.T,
    }
    y = np.where(rng.random((60, seen)) < 0.2, np.nan, rng.normal(size=(60, seen)))
    model = fgdsl.parse("x[0] ~ Normal(0, V); x[t] ~ Normal(A @ x[t-1], Q); y[t] ~ Normal(C @ x[t], R)")
    filtered, stream = model.filter(constants | {"y": y}), model.stream(constants)
    posteriors = [stream.update({"y": row[None]}) for row in y]
    for part in ("mean", "var", "cov"):
        assert_close([getattr(each["x"], part)[0] for each in posteriors], getattr(filtered["x"], part))
    assert_close(stream.log_evidence, filtered.log_evidence)
    assert {type(each) for each in posteriors[WHOLE_RUNS:]} == {Deferred}


def test_a_wide_prior_meets_its_first_data_in_a_kept_plan():
    model = fgdsl.parse("x[0] ~ Normal(0, var=1e10); x[t] ~ Normal(x[t-1], var=0.5); y[t] ~ Normal(x[t], var=1)")
    stream, quick = quick_updates(model, {}, [{"y": [None]}] * 6 + [{"y": [3.0]}])
    assert all(quick)
    assert_close(stream.predict({"t": 1})["x"].var, [1.5])


@pytest.mark.parametrize(
    "spell",
    [
        lambda n: {"y": float(Y[n])},
        lambda n: {"y": (int(COUNTS[n]),), "note": "ignored"},
        lambda n: {"y": Y[n : n + 1].astype(np.float32)},
        lambda n: {"y": Y[: (n + 1) % 3]},
        lambda n: {"y": [None if n % 3 else Y[n]]},
        lambda n: {"y": [Y[n]]} if n % 3 < 2 else {"t": 2},
        lambda n: {"y": [Y[n]], "t": [1990 + n]},
        lambda n: pd.DataFrame({"y": GAPS}).iloc[n : n + 1],
        lambda n: pd.DataFrame({"y": Y}, pd.date_range("2020-01-01", periods=STEPS)).iloc[n : n + 1],
        lambda n: {"y": Y[n]} if n else pd.DataFrame({"y": Y[:2]}, pd.date_range("2020-01-01", periods=2)),
    ],
)
def test_a_batch_may_be_spelt_in_any_way(spell):
    assert all(quick_updates(fgdsl.parse(LEVEL), {}, map(spell, range(STEPS)))[1])


def test_the_columns_of_a_frame_go_by_name():
    x, y = pd.DataFrame(X, columns=["a", "b"]), pd.Series(Y)
    parts = [{"x": x.iloc[n : n + 2, :: 1 if n < 6 else -1], "y": y.iloc[n : n + 2]} for n in range(8)]
    parts.append({"x": x.iloc[:2], "y": y.iloc[1::-1]})
    model = fgdsl.parse("w ~ Normal(0, eye(2)); y[i] ~ Normal(dot(x[i], w), 1)")
    assert quick_updates(model, {}, parts)[1] == [True, True, True, True, False]


def test_a_batch_may_replace_a_constant():
    model = fgdsl.parse(VECTOR + "y[t] ~ Normal(x[t, 0], var=r)")
    parts = [{"y": Y[n]} | [{}, {"r": POSITIVE[n]}, {}, {"A": C[n]}][n % 4 * (n > 4)] for n in range(STEPS)]
    assert all(quick_updates(model, {"A": A, "r": 1}, parts)[1])


def test_a_batch_may_replace_a_default():
    model = fgdsl.parse(WALK + "r = 1; y[t] ~ Normal(x[t], var=r)")
    parts = [{"y": Y[n]} | ({"r": POSITIVE[n]} if n in (6, 8, 10) else {}) for n in range(STEPS)]
    assert quick_updates(model, {}, parts)[1] == [n != 6 for n in range(WHOLE_RUNS, STEPS)]


def test_series_may_lie_along_the_first_axis():
    model = fgdsl.parse("x[j, 0] ~ Normal(0, 1); x[j, t] ~ Normal(x[j, t-1], 1); y[j, t] ~ Normal(x[j, t], 1)")
    assert all(quick_updates(model, {}, [{"y": row[:, None]} for row in HOLES])[1])


@pytest.mark.parametrize(
    "text, data, whole",
    [
        (
            "u[j] ~ Normal(0, 1); y[i] ~ Normal(u[g[i]], 1)",
            {"g": np.where(np.arange(STEPS) == 8, 3, COUNTS), "y": Y},
            [3],
        ),
        ("u[j] ~ Normal(0, 1); y[i] ~ Normal(u[g[i]], 1)", {"g": [*"abcabcabdabd"], "y": Y}, [3]),
        ("c ~ Normal(0, 1); y[t] ~ Normal(c + y[t-1], 1)", {"y": np.where(np.arange(STEPS) == 7, np.nan, Y)}, [2, 3]),
        ("b ~ Normal(0, eye(2)); y[i] = dot(x[i], b)", {"x": X, "y": X @ [1, 2]}, range(7)),
        (WALK + "y[t] ~ Probit(x[t])", {"y": Y > 0}, range(7)),
        (LEVEL + "; z[t] = exp(x[t])", {"y": Y}, range(7)),
    ],
    ids=["new position", "new label", "gap that is read", "redundant", "approximate", "quadrature"],
)
def test_what_does_not_fit_gets_a_whole_run(text, data, whole):
    quick = quick_updates(fgdsl.parse(text), {}, batches(data))[1]
    assert [n for n, is_quick in enumerate(quick) if not is_quick] == list(whole)


GOOD = {"y": [1.0], "v": [1.0], "c": [1.0]}
NOISY = WALK + "y[t] ~ Normal(x[t], var=v[t]); z[t] = x[t] + log(c[t])"
SYMBOLS = "s[0] = 1; s[t] ~ Categorical([[1, 0], [0, 1]][s[t-1]]); y[t] ~ Categorical(B[s[t]])"


@pytest.mark.parametrize(
    "text, good, bad",
    [
        *((NOISY, GOOD, GOOD | {"y": y}) for y in ([np.inf], [[1.0]], [1.0, 2.0], ["high"], [1j], [[1], [1, 2]])),
        *((NOISY, GOOD, GOOD | change) for change in ({"v": [-1.0]}, {"v": [np.nan]}, {"c": [-1.0]}, {"c": [-np.inf]})),
        (NOISY, GOOD, {"Y": [1.0], "v": [1.0], "c": [1.0]}),
        (NOISY, GOOD, {"y": [1.0], "c": [1.0]}),
        (NOISY, GOOD, GOOD | {"x": [1.0]}),
        (NOISY, GOOD, GOOD | {"t": [3]}),
        (NOISY, GOOD, [1.0]),
        (NOISY, GOOD, {}),
        ("w ~ Normal(0, 1); y[i] ~ Normal(w * c[i], var=v[i])", GOOD, {"y": [1.0], "v": [0.0], "c": [0.0]}),
        *((SYMBOLS, {"y": [1]}, {"y": [y]}) for y in (2, 3, -1, 0.5)),
    ],
)
def test_a_bad_batch_gets_the_same_error_and_changes_nothing(text, good, bad):
    stream = warm(text, {"B": B}, good)
    twin = copy.deepcopy(stream)
    with pytest.raises(fgdsl.Error) as expected:
        twin.update(bad)
    with pytest.raises(expected.type) as raised:
        stream.update(bad)
    assert str(raised.value) == str(expected.value)
    posterior = stream.update(good)
    assert type(posterior) is Deferred
    assert_same(posterior, twin.update(good))
    assert stream.batches == twin.batches == WHOLE_RUNS + 2


@pytest.mark.parametrize("wrap", [lambda y: {"y": y}, lambda y: {"y": pd.Series(y, copy=False)}])
def test_an_earlier_posterior_stays_valid(wrap, tmp_path):
    stream, buffer = warm(), np.array([0.3])
    expected = copy.copy(stream).update({"y": [0.3]})
    posterior = stream.update(wrap(buffer))
    unread = [copy.copy(posterior) for _ in range(5)]
    buffer[0] = 100
    stream.update(wrap(buffer))["x"].mean[:] = np.nan
    assert np.isfinite(stream.update(wrap(buffer))["x"].mean).all()
    assert_same(unread[0].predict({"t": 2}), expected.predict({"t": 2}))
    assert_close(unread[1].sample(5)["x"], expected.sample(5)["x"])
    unread[2].save(tmp_path / "now.fgr")
    assert_same(fgdsl.load_result(tmp_path / "now.fgr"), expected)
    assert_same(pickle.loads(pickle.dumps(unread[3])), expected)
    assert repr(unread[4]) == repr(expected)
    with pytest.raises(KeyError, match="wholly observed"):
        posterior["y"]


@pytest.mark.parametrize("name", ["changing matrices and a control", "time as a number", "least squares", "symbols"])
def test_resuming_at_any_point_changes_no_digit(name, tmp_path):
    text, constants, data = MODELS[name]
    model = fgdsl.parse(text)
    steady, resumed = model.stream(constants), model.stream(constants)
    for batch in batches(data):
        resumed.save(tmp_path / "stream.fgs")
        resumed = model.stream(resume=tmp_path / "stream.fgs")
        assert resumed.update(batch).log_evidence == steady.update(batch).log_evidence
    assert resumed.log_evidence == steady.log_evidence


def test_updates_leave_nothing_behind():
    stream = warm()

    def objects_after(count):
        for _ in range(count):
            stream.update({"y": [1.0]})["x"]
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(10)
    assert objects_after(2000) - before < 100


def test_only_so_many_kinds_of_batch_are_remembered():
    stream = warm()
    kinds = [type(stream.update({"y": [1.0], f"note{n}": ""})) for n in range(MOST_KINDS + 1)]
    assert kinds == [Deferred] * (MOST_KINDS - 1) + [fgdsl.Posterior] * 2
