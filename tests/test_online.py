"""Predictions and streams agree with one run on all the data."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

import fgdsl

RNG = np.random.default_rng(0)
X, Y, GROUP = RNG.normal(size=(12, 2)), RNG.normal(size=12), list("abacbbcdaeda")
GAPS, A = np.where(np.arange(12) % 4 == 3, np.nan, Y), [[0.8, 0.2], [0.3, 0.7]]
LEVEL = "x[0] ~ Normal(0, 2); x[t] ~ Normal(x[t-1], q); y[t] ~ Normal(x[t], 1)"
HMM = "s[0] ~ Bernoulli(0.5); s[t] ~ Categorical(A[s[t-1]]); y[t] ~ Normal(s[t], 1)"

# The model, its constants, and the data that comes in batches. Each is exact.
MODELS = {
    "least squares": ("b ~ Normal(0, 4); c ~ Normal(0, 1); y[i] ~ Normal(dot(x[i], b) + c, 1)", {}, {"x": X, "y": Y}),
    "level": (LEVEL + "; step[t] = x[t] - x[t-1]", {"q": 0.5}, {"y": GAPS}),
    "level and trend in time": (
        "w ~ Normal(0, 1); x[0] ~ Normal(0, 2); x[t+1] ~ Normal(x[t], 1); y[t] ~ Normal(x[t] + w * t + z[t], 1)",
        {},
        {"y": Y, "z": X[:, 0]},
    ),
    "vector state with an input": (
        "x[0] ~ Normal(0, eye(2)); u[t] ~ Normal(0, eye(2)); x[t] = A @ x[t-1] + u[t]; y[t] ~ Normal(x[t], 1)",
        {"A": A},
        {"y": X},
    ),
    "season": ("g[0:3] ~ Normal(0, 9); g[t] ~ Normal(-sum(g[t-3:t]), 0.1); y[t] ~ Normal(g[t], 1)", {}, {"y": Y}),
    "autoregression": ("c ~ Normal(0, 1); y[t] ~ Normal(c + 0.5 * y[t-1] - 0.2 * y[t-2], 1)", {}, {"y": GAPS}),
    "autoregression with a start": (
        "c ~ Normal(0, 1); y[0] ~ Normal(c, 4); y[t] ~ Normal(c + 0.5 * y[t-1], 1)",
        {},
        {"y": Y},
    ),
    "groups": ("m ~ Normal(0, 1); u[j] ~ Normal(m, 1); y[i] ~ Normal(u[g[i]], 1)", {}, {"g": GROUP, "y": Y}),
    "hidden Markov": (HMM, {"A": A}, {"y": GAPS}),
    "second order": (
        "s[0:2] ~ Bernoulli(0.5); s[t] ~ Bernoulli(A[s[t-2], s[t-1]]); k ~ Bernoulli(0.3); y[t] ~ Normal(s[t] + k, 1)",
        {"A": A},
        {"y": Y},
    ),
    "coin": ("k ~ Bernoulli(0.3); y[i] ~ Normal(k, 1)", {}, {"y": Y}),
    "classes": ("k[j] ~ Bernoulli(0.3); y[i] ~ Normal(k[g[i]], 1)", {}, {"g": GROUP, "y": Y}),
    "rates": ("r[j] ~ Gamma(shape=2, rate=1); y[i] ~ Poisson(r[g[i]])", {}, {"g": GROUP, "y": np.arange(12) % 5}),
}


def cut(data, start, stop):
    return {name: column[start:stop] for name, column in data.items()}


def assert_same(part, whole, rows=None):
    """Along the appended axis, `part` holds only the last `rows`."""
    for name, belief in part.items():
        key = slice(-rows, None) if belief.shape and belief.along[0].name in "it" else ...
        np.testing.assert_allclose(belief.mean, whole[name].mean[key], atol=1e-9, err_msg=name)
        np.testing.assert_allclose(belief.var, whole[name].var[key], atol=1e-9, err_msg=name)


@pytest.mark.parametrize("name", MODELS)
def test_a_stream_ends_where_one_run_does(name, tmp_path):
    text, constants, data = MODELS[name]
    model = fgdsl.parse(text)
    stream, whole = model.stream(constants), model.infer(constants | data)
    for start, stop in ((0, 4), (4, 5), (5, 8)):
        stream.update(cut(data, start, stop))
    stream.save(tmp_path / "stream")
    stream = model.stream(resume=tmp_path / "stream")
    assert_same(stream.update(cut(data, 8, 12)), whole, 4)
    assert stream.log_evidence == pytest.approx(whole.log_evidence)


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"rates"}))
def test_a_prediction_is_that_of_missing_rows(name):
    text, constants, data = MODELS[name]
    model, hidden = fgdsl.parse(text), np.array(data["y"], float)
    hidden[9:] = np.nan
    new = {key: column for key, column in cut(data, 9, 12).items() if key != "y"} or {"t" if "[t]" in text else "i": 3}
    predicted = model.infer(constants | cut(data, 0, 9)).predict(new)
    assert "y" in predicted
    assert_same(predicted, model.infer(constants | data | {"y": hidden}), 3)


def test_a_long_chain_is_forecast_with_its_learned_variance_and_labels():
    data = {"y": np.cumsum(RNG.normal(size=3000)), "t": np.arange(3000) + 1000, "q": 5}
    posterior = fgdsl.parse(LEVEL).infer(data, learn="q")
    forecast = posterior.predict({"t": 2})
    np.testing.assert_allclose(forecast["x"].var, posterior["x"].var[-1] + posterior.params["q"] * np.array([1, 2]))
    assert forecast["x"].labels == [4000, 4001]
    assert forecast.sample(500)["y"].mean(axis=0) == pytest.approx(forecast["y"].mean, abs=0.4)


def test_a_classifier_predicts_new_rows():
    model, y = fgdsl.parse("b ~ Normal(0, 4); z[i] ~ Probit(dot(x[i], b)); y[i] ~ Flip(z[i], 0.1)"), 1.0 * (Y > 0)
    predicted = model.infer({"x": X[:9], "y": y[:9]}).predict({"x": X[9:]})
    whole = model.infer({"x": X, "y": [*y[:9], None, None, None]})
    np.testing.assert_allclose(predicted["z"].probs, whole["z"].probs[9:], atol=1e-5)
    np.testing.assert_allclose(predicted["y"].probs, whole["y"].probs[9:], atol=1e-5)


def test_a_new_player_gets_the_prior_and_a_new_game_is_no_evidence():
    model = fgdsl.parse("s[p] ~ Normal(0, 1); d[g] ~ Normal(s[w[g]] - s[l[g]], 2); constrain d[g] > 0")
    posterior = model.infer({"w": ["b", "c"], "l": ["c", "d"]})
    predicted = posterior.predict({"w": ["a"], "l": ["b"]})
    assert predicted["s"].labels == ["b", "c", "d", "a"]
    assert (predicted["d"].mean, predicted["d"].var) == pytest.approx(
        (-posterior["s"].mean[0], posterior["s"].var[0] + 3)
    )


def test_a_grid_is_mixed_over():
    model = fgdsl.parse("tau ~ Gamma(shape=3, rate=2); u[j] ~ Normal(0, sd=tau); y[i] ~ Normal(u[g[i]], 1)")
    predicted = model.infer({"g": GROUP[:9], "y": Y[:9]}).predict({"g": GROUP[9:]})
    whole = model.infer({"g": GROUP, "y": [*Y[:9], None, None, None]})
    np.testing.assert_allclose(predicted["y"].var, whole["y"].var[9:], rtol=1e-4)


def test_a_mixture_assigns_new_points():
    text = "index k < 2; w ~ Dirichlet(ones(2)); m[k] ~ Normal(0, 99); c[i] ~ Categorical(w); y[i] ~ Normal(m[c[i]], 1)"
    posterior = fgdsl.parse(text).infer({"y": np.r_[Y - 9, Y + 9]})
    np.testing.assert_allclose(posterior.predict({"y": [-8, 8]})["c"].probs, posterior["c"].probs[[0, -1]], atol=1e-6)


def test_a_refused_batch_leaves_the_stream_as_it_was():
    stream, other = (fgdsl.parse(LEVEL).stream({"q": 1}) for _ in range(2))
    for each in (stream, other):
        each.update({"y": [1]})
    for batch in ({"y": [np.inf]}, {"Y": [1]}, {"y": [[1]]}, {"y": [1], "q": -1}):
        with pytest.raises(fgdsl.DataError):
            stream.update(batch)
    assert stream.update({"y": [2]})["x"].mean == other.update({"y": [2]})["x"].mean


def test_a_stream_does_not_grow(tmp_path):
    stream, sizes = fgdsl.parse(HMM).stream({"A": A}), []
    for rows in (20, 5000):
        stream.update({"y": np.zeros(rows)})
        stream.save(tmp_path / "stream")
        sizes.append((tmp_path / "stream").stat().st_size)
    assert sizes[1] < sizes[0] + 50


def test_a_killed_process_resumes(tmp_path):
    script = f"import fgdsl, os; s = fgdsl.parse({LEVEL!r}).stream({{'q': 1}})"
    script += "; s.update({'y': [1]}); s.save('s'); os._exit(9)"
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 9
    model = fgdsl.parse(LEVEL)
    assert_same(model.stream(resume=tmp_path / "s").update({"y": [2]}), model.infer({"y": [1, 2], "q": 1}), 1)


def test_results_are_saved_whole(tmp_path):
    model, data = fgdsl.parse(MODELS["rates"][0] + "; k ~ Bernoulli(0.2)"), MODELS["rates"][2]
    posterior, mode = model.infer(data), fgdsl.parse(HMM).most_probable({"A": A, "y": Y})
    for result in (posterior, mode):
        result.save(tmp_path / type(result).__name__)
        assert str(fgdsl.load_result(tmp_path / type(result).__name__)) == str(result)
    np.testing.assert_allclose(
        fgdsl.load_result(tmp_path / "Posterior")["r"].interval(), posterior["r"].interval(), rtol=1e-3
    )


@pytest.mark.parametrize(
    ("text", "data", "new"),
    [
        (LEVEL, {"y": Y, "q": 1}, {"t": 2}),
        (LEVEL.replace("x[t-1]", "sin(x[t-1])"), {"y": Y, "q": 0.1}, {"y": [1, None]}),
        (
            HMM + "; x[0] ~ Normal(0, 1); x[t] ~ Normal(s[t] * x[t-1], 1); z[t] ~ Normal(x[t], 1)",
            {"A": A, "z": Y},
            {"t": 2},
        ),
        ("x[0] ~ Normal(0, 1); x[t] ~ Normal(sin(x[t-1]), 1); y[t] ~ Poisson(exp(x[t]))", {"y": [1, 0, 4]}, {"t": 2}),
        (
            "v ~ Gamma(shape=3, rate=2); u[j] ~ Normal(0, v); y[i] ~ Normal(u[g[i]], 1)",
            {"g": GROUP, "y": Y},
            {"g": ["z"]},
        ),
    ],
)
def test_a_loaded_result_predicts(text, data, new, tmp_path):
    posterior = fgdsl.parse(text).infer(data)
    posterior.save(tmp_path / "result")
    fgdsl.load_result(tmp_path / "result").save(tmp_path / "again")
    assert str(fgdsl.load_result(tmp_path / "again").predict(new)) == str(posterior.predict(new))


def test_a_loaded_result_says_why_it_cannot_predict(tmp_path):
    fgdsl.parse(LEVEL + "; d[t] = x[t] - x[0]").infer({"y": Y, "q": 1}).save(tmp_path / "result")
    for path, words in ((tmp_path / "result", "not kept"), (Path(__file__).parent / "stored/result-1.fgr", "earlier")):
        with pytest.raises(fgdsl.Error, match=words):
            fgdsl.load_result(path).predict({"t": 1})


def test_files_of_format_1_still_open():
    stored = Path(__file__).parent / "stored"
    model = fgdsl.parse(LEVEL)
    assert str(fgdsl.load_result(stored / "result-1.fgr")["x"]) == str(model.infer({"y": [1, 2], "q": 1})["x"])
    assert_same(
        model.stream(resume=stored / "stream-1.fgs").update({"y": [3]}), model.infer({"y": [1, 2, 3], "q": 1}), 1
    )


def test_other_files_are_refused(tmp_path):
    stream = fgdsl.parse(LEVEL).stream({"q": 1})
    stream.save(tmp_path / "stream")
    (tmp_path / "cut").write_bytes((tmp_path / "stream").read_bytes()[:200])
    for name, message in (("stream", "not a result"), ("cut", "damaged"), ("absent", "cannot read")):
        with pytest.raises(fgdsl.DataError, match=message):
            fgdsl.load_result(tmp_path / name)
    with pytest.raises(fgdsl.DataError, match="another model"):
        fgdsl.parse(HMM).stream(resume=tmp_path / "stream")


def test_the_classes_of_a_few_new_rows_are_exact():
    model = fgdsl.parse("w ~ Beta(1, 1); p[k, f] ~ Beta(1, 1); c[i] ~ Bernoulli(w); y[i, f] ~ Bernoulli(p[c[i], f])")
    posterior = model.infer({"y": [[1, 1], [1, 0], [0, 0], [0, 1]], "c": [1, 1, 0, 0]})
    predicted = posterior.predict({"y": [[1, 1]]})
    assert (predicted["c"].mean[0], predicted.log_evidence) == pytest.approx((3 / 4, np.log(1 / 4)))
    assert predicted.sample(2000)["c"].mean() == pytest.approx(3 / 4, abs=0.04)

    model = fgdsl.parse("m[k] ~ Normal(0, 9); c[i] ~ Bernoulli(0.5); y[i] ~ Normal(m[c[i]], 1)")
    y, new = [-1, -0.5, 0.8, 1.2], [1.0, -0.3]
    weights = np.zeros((2, 2))
    for classes in np.ndindex(2, 2):
        c = np.array([0, 0, 1, 1, *classes])
        weights[classes] = stats.multivariate_normal(cov=9 * (c[:, None] == c) + np.eye(6)).pdf(y + new)
    predicted = model.infer({"y": y, "c": [0, 0, 1, 1]}).predict({"y": new})
    assert predicted["c"].mean == pytest.approx([weights[1].sum(), weights[:, 1].sum()] / weights.sum())


def test_a_deviation_that_left_its_family_is_carried():
    model = fgdsl.parse("s ~ Gamma(shape=2, rate=1); y[i] ~ Normal(0, sd=s)")
    s = np.linspace(0.01, 6, 3000)
    weights = stats.gamma.pdf(s, 2) * stats.norm.pdf(Y[:, None], 0, s).prod(axis=0)
    predicted = model.infer({"y": Y}, factorize="s").predict({"i": 1})
    assert predicted["y"].var == pytest.approx([weights @ s**2 / weights.sum()], rel=0.01)


def test_a_curve_with_a_bent_ridge_is_predicted_along_its_tangent():
    """The data stops short of the upper plateau. Given the slope and the centre, the two plateaus are Gaussian."""
    curve = "b[0] + (b[1] - b[0]) / (1 + exp(-b[2] * (x[i] - b[3])))"
    model = fgdsl.parse(f"b ~ Normal([0, 3, 1, 0], [9, 9, 0.25, 4]); y[i] ~ Normal({curve}, sd=0.02)")
    x, new = np.linspace(-4, 0, 12), np.array([-3, -0.5, 0])
    y = 1 + 3 * special.expit(x - 0.8) + 0.02 * Y
    slope, centre = (each.reshape(-1, 1) for each in np.meshgrid(np.linspace(0.3, 2, 200), np.linspace(-2, 6, 200)))
    old, ahead = (special.expit((slope * (each - centre))[..., None] * [-1, 1]) for each in (x, new))
    cov, pull = np.linalg.inv(old.mT @ old / 4e-4 + np.eye(2) / 9), y @ old / 4e-4 + [0, 1 / 3]
    plateaus = np.matvec(cov, pull)
    logs = (np.vecdot(plateaus, pull) + np.linalg.slogdet(cov)[1]) / 2 - (2 * (slope - 1) ** 2 + centre**2 / 8)[:, 0]
    weights, means = special.softmax(logs), np.matvec(ahead, plateaus)
    sd = np.sqrt(weights @ (means**2 + np.vecdot(ahead @ cov, ahead)) - (weights @ means) ** 2 + 4e-4)
    predicted = model.infer({"x": x, "y": y}).predict({"x": new})["y"]
    assert predicted.mean == pytest.approx(weights @ means, abs=0.005) and predicted.sd == pytest.approx(sd, rel=0.05)
    np.testing.assert_allclose(
        model.infer({"x": [*x, *new], "y": [*y, None, None, None]})["y"].sd[12:], predicted.sd, rtol=1e-3
    )
