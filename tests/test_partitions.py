"""Runs on partitions give what the same data gives in memory."""

import importlib.util
import os
import tracemalloc
import warnings
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import fgdsl
from fgdsl.partitions import cluster, pools, rows
from fgdsl.partitions.cluster import DaskPool

MODELS = Path(__file__).parents[1] / "models"
N = 900
PROBIT = "beta ~ Normal(0, S); z[i] ~ Probit(dot(x[i], beta))"
LEVELS = "x[j, 0] ~ Normal(0, var=9); x[j, t] ~ Normal(x[j, t-1], var=q); "


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(rows, "SAMPLE_ROWS", 150)
    with dask.config.set(scheduler="synchronous"):
        yield


def regression(count=N):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, 3))
    u = x @ [1.0, -0.5, 0.2]
    y = u + rng.normal(size=count)
    return {"x": x, "y": y, "z": y > 0, "k": rng.poisson(np.exp(u / 2)), "g": np.sort(rng.integers(5, size=count))}


def series():
    rng = np.random.default_rng(1)
    y = rng.normal(size=(9, 40)).cumsum(axis=1) + rng.normal(size=(9, 40))
    y[7, 5:9] = np.nan
    return {"y": y, "price": rng.normal(size=y.shape), "b": y > 0}


def clusters():
    rng = np.random.default_rng(2)
    return {"y": np.sort(rng.normal(size=(N, 2)) + 5 * rng.integers(2, size=(N, 1)), axis=0)}


def lines():
    data = regression()
    return {"x": data["x"], "y": data["y"] + data["x"][:, 0] * np.where(np.arange(N) % 3, 20, -20)}


def cut(arrays, parts=3):
    return {name: da.from_array(a, (-(-len(a) // parts), *a.shape[1:])) for name, a in arrays.items()}


def used(text, arrays):
    return {name: array for name, array in arrays.items() if f"{name}[" in text}


def assert_same(found, expected, tolerance=1e-6):
    assert list(found) == list(expected)
    assert found.converged == expected.converged
    assert (found.approximations, found.remarks) == (expected.approximations, expected.remarks)
    assert found.log_evidence == pytest.approx(expected.log_evidence, abs=tolerance)
    for name, belief in expected.items():
        assert found[name].shape == belief.shape
        for part in ["probs"] if hasattr(belief, "probs") else ["mean", "sd"]:
            np.testing.assert_allclose(np.asarray(getattr(found[name], part)), getattr(belief, part), 0, tolerance)
        if getattr(belief, "vector", False) and belief.estimate.cov() is not None:
            np.testing.assert_allclose(np.asarray(found[name].cov), belief.cov, tolerance, tolerance)
    for name, value in expected.params.items():
        np.testing.assert_allclose(found.params[name], value, 0, tolerance)


MIXTURE = {"K": 2, "m0": np.zeros(2), "V0": 100 * np.eye(2), "nu": 3, "W0": np.eye(2)}
CASES = {
    "probit": (PROBIT, regression, {"S": 4.0}, ()),
    "a singular prior": (PROBIT, regression, {"S": np.outer([1, 2, 0], [1, 2, 0]) + np.diag([0, 0, 1])}, ()),
    "a flat prior": ("b in Real; k[i] ~ Poisson(exp(b * x[i, 0] + 0.1))", regression, {}, ()),
    "a constraint": (PROBIT + "; constrain beta[1] > 0; constrain sum(beta) == 1", regression, {"S": 4.0}, ()),
    "a Laplace prior": ("b[d] ~ Laplace(loc=0, scale=0.01); z[i] ~ Logit(dot(x[i], b))", regression, {}, ()),
    "sorted groups": ("a ~ Normal(0, var=9); u[j] ~ Normal(a, var=1); z[i] ~ Probit(u[g[i]])", regression, {}, ()),
    "a trend": ("a ~ Normal(0, var=1); y[i] ~ Normal(a * i, var=1); up = a > 0", regression, {}, ()),
    "an unknown for each row": (
        "m ~ Normal(0, var=9); h[i] ~ Normal(m, var=v); y[i] ~ Normal(h[i], var=1); k[i] ~ Poisson(exp(h[i]))",
        regression,
        {"v": 0.5},
        (),
    ),
    "learned flips": (
        "beta ~ Normal(0, S); s[i] ~ Probit(2 * dot(x[i], beta)); z[i] ~ Flip(s[i], alpha)",
        regression,
        {"S": 1.0, "alpha": 0.1},
        ["S"],
    ),
    "unknown noise": (
        "b ~ Normal(0, var=9); tau ~ Gamma(shape=1, rate=1); y[i] ~ Normal(b * x[i, 0], precision=tau)",
        regression,
        {},
        (),
    ),
    "a rate": ("p ~ Beta(1, 1); z[i] ~ Bernoulli(p)", regression, {}, ()),
    "a grid": (
        "s ~ Gamma(shape=2, rate=1); h[i] ~ Normal(0, sd=s); y[i] ~ Normal(h[i], var=1)",
        regression,
        {},
        (),
    ),
    "a Bayesian mixture": ((MODELS / "bayesian_mixture.fg").read_text(), clusters, MIXTURE, ()),
    "a learned mixture": (
        "c[i] ~ Categorical(w); y[i] ~ Normal(mu[c[i]], V[c[i]])",
        clusters,
        {"w": [0.5, 0.5], "mu": [[0, 1], [4, 4]], "V": [np.eye(2)] * 2},
        ["w", "mu", "V"],
    ),
    "series": (LEVELS + "y[j, t] ~ Normal(x[j, t], var=1)", series, {"q": 1.0}, ()),
    "series with one variance": (LEVELS + "y[j, t] ~ Normal(x[j, t], var=r)", series, {"q": 2.0, "r": 2.0}, ["q", "r"]),
    "series with their own": (LEVELS + "y[j, t] ~ Normal(x[j, t], var=r[j])", series, {"q": 1, "r": [1] * 9}, ["r"]),
    "series with one weight": (
        LEVELS + "w ~ Normal(0, var=1); b[j, t] ~ Probit(x[j, t] + w * price[j, t])",
        series,
        {"q": 0.1},
        (),
    ),
}


def case(name):
    text, maker, constants, learn = CASES[name]
    model, arrays, options = fgdsl.parse(text), used(text, maker()), {"learn": learn, "tol": 1e-9}
    if "x[j" in text:
        arrays.pop("x", None)
    return model, arrays, constants, options


@pytest.mark.parametrize("name", CASES)
def test_partitions_give_the_same_posterior(name):
    model, arrays, constants, options = case(name)
    assert_same(model.infer(cut(arrays) | constants, **options), model.infer(arrays | constants, **options))


def test_a_mixture_of_regressions():
    model = fgdsl.parse("b[k] ~ Normal(0, V); c[i] ~ Categorical([0.3, 0.7]); y[i] ~ Normal(dot(x[i], b[c[i]]), var=1)")
    found, expected = (model.infer(data | {"V": 400.0}, tol=1e-9) for data in (cut(lines()), lines()))
    assert_same(found, expected)


def test_scales_do_not_matter():
    data = regression()
    x = data["x"] * [1e-6, 1, 1e6] + [0, 1e4, 0]
    arrays, prior = {"x": np.column_stack([x, np.ones(N), x[:, 2]]), "z": data["z"]}, {"S": [1e12, 1, 1, 1e9, 1]}
    found, expected = (fgdsl.parse(PROBIT).infer(each | prior)["beta"] for each in (cut(arrays), arrays))
    np.testing.assert_allclose((found.mean - expected.mean) / expected.sd, 0, atol=1e-5)
    np.testing.assert_allclose(found.sd, expected.sd, rtol=1e-5)


def test_labels_sorted_into_their_own_partitions_and_a_rare_feature():
    data = regression()
    order = np.argsort(data["z"])
    arrays = {"x": np.column_stack([data["x"], np.isin(np.arange(N), [0, 1, 2])])[order], "z": data["z"][order]}
    model = fgdsl.parse(PROBIT)
    assert_same(model.infer(cut(arrays, 9) | {"S": 1e4}, tol=1e-8), model.infer(arrays | {"S": 1e4}, tol=1e-8))


def test_a_dataframe_with_labels_and_gaps():
    data = regression()
    frame = pd.DataFrame({"group": np.array(list("edcba"))[data["g"]], "y": data["y"], "note": "unused"})
    frame.loc[700, "y"] = np.nan
    model = fgdsl.parse("u[j] ~ Normal(0, var=1); y[i] ~ Normal(u[group[i]], var=1)")
    found, expected = model.infer(dd.from_pandas(frame, npartitions=4)), model.infer(frame)
    assert_same(found, expected)
    assert found["u"].labels == list("abcde")
    assert found.ignored == ["note"]
    assert str(found) == str(expected)
    np.testing.assert_allclose(found["y"].interval(), expected["y"].interval())


def test_arrays_of_other_chunks_and_in_memory_go_along():
    data, model = regression(), fgdsl.parse(PROBIT)
    frame = dd.from_pandas(pd.DataFrame(data["x"], columns=list("pqr")), npartitions=4)
    expected = model.infer({"x": data["x"], "z": data["z"], "S": 1.0})
    for x in frame, da.from_array(data["x"], (200, 2)), frame[frame.p > -9].values:
        for z in list(data["z"]), da.from_array(data["z"], 450):
            assert_same(model.infer({"x": x, "z": z, "S": 1.0}), expected)


def test_the_axis_is_the_one_that_is_chunked():
    model = fgdsl.parse("x[0, j] ~ Normal(0, var=9); x[t, j] ~ Normal(x[t-1, j], var=1); y[t, j] ~ Normal(x[t, j], 1)")
    y = series()["y"].T
    assert_same(model.filter({"y": da.from_array(y, (5, 3))}), model.filter({"y": y}))


def test_frames_are_decoded_apart():
    model = fgdsl.load(MODELS / "ldpc.fg")
    y, code = np.random.default_rng(0).normal(1, 0.8, (12, 6)), {"H": [[0, 1, 2], [2, 3, 4], [1, 5]], "noise": 0.64}
    found, expected = model.most_probable(cut({"y": y}) | code), model.most_probable({"y": y} | code)
    assert isinstance(found["bit"], da.Array)
    assert (found["bit"].compute() == expected["bit"]).all()
    assert found.log_joint == pytest.approx(expected.log_joint)
    np.testing.assert_allclose(found.max_marginals["bit"].compute(), expected.max_marginals["bit"])


def test_the_result_predicts_draws_saves_and_compares(tmp_path):
    model, arrays, constants, _ = case("learned flips")
    found, expected = model.infer(cut(arrays) | constants), model.infer(arrays | constants)
    new = {"x": arrays["x"][:4]}
    np.testing.assert_allclose(found.predict(new)["z"].probs, expected.predict(new)["z"].probs, atol=1e-6)
    draws = found.sample(4000)
    assert list(draws) == ["beta"]
    np.testing.assert_allclose(draws["beta"].std(axis=0), expected["beta"].sd, rtol=0.05)
    with pytest.raises(fgdsl.Error, match="s stays with them"):
        found.sample(3, query="s")
    found.save(tmp_path / "post.fgr")
    np.testing.assert_allclose(fgdsl.load_result(tmp_path / "post.fgr")["s"].probs, expected["s"].probs, atol=1e-6)
    pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame(), atol=1e-6)
    assert len(fgdsl.compare({"one": found, "other": model.infer(cut(arrays, 2) | constants)})) == 2
    with pytest.raises(fgdsl.DataError, match="different data"):
        fgdsl.compare({"one": found, "other": model.infer(cut(arrays | {"z": ~arrays["z"]}) | constants)})


def test_programs_and_saved_modules_take_partitions(tmp_path):
    model, arrays, constants, _ = case("probit")
    expected = model.infer(arrays | constants)
    assert_same(model.compile(arrays | constants).run(cut(arrays) | constants), expected)
    program = model.compile(cut(arrays) | constants)
    assert_same(program.run(arrays | constants), expected)
    assert "in 3 partitions" in program.explain(cut(arrays) | constants)
    program.save(tmp_path / "saved.py")
    spec = importlib.util.spec_from_file_location("saved", tmp_path / "saved.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert_same(module.infer(cut(arrays) | constants), expected)


@pytest.mark.parametrize(
    ("text", "line", "reason"),
    [
        ("h[0] ~ Normal(0, 1)\nh[i] ~ Normal(h[i-1], 1)\ny[i] ~ Normal(h[i], 1)", 2, "ties one row to others"),
        ("h[i] ~ Normal(0, 1)\ny[i] ~ Normal(h[i], 1)\nconstrain sum(h) == 0", 3, "ties one row to others"),
        ("h[i] ~ Normal(0, 1)\ny[i] ~ Normal(h[g[i]], 1)", 2, "ties one row to others"),
        ("m ~ Normal(0, 1)\ny[i] ~ Normal(m + y[0], 1)\nindex i < 900", 2, "ties one row to others"),
        ("m ~ Normal(0, 1)\ny[i] ~ Normal(m, 1)\nindex i < 900", 3, "the number of all rows"),
        ("y[i] ~ Normal(c, 1)\nc ~ Bernoulli(0.5)", 2, "share the discrete unknown c"),
        ("a[j] ~ Normal(1, 1); h[i] ~ Normal(0, 1)\ny[i] ~ Normal(a[g[i]] * h[i], 1)", 2, "multiplies unknowns"),
    ],
)
def test_the_statement_that_prevents_it_is_named(text, line, reason):
    data = {name: regression()[name] for name in ("y", "g") if f"{name}[i]" in text}
    if "y[0]" in text:
        text, data = text.replace("y[0]", "v[0] + v[i]"), data | {"v": data["y"]}
    with pytest.raises(fgdsl.ModelError, match=reason) as caught:
        fgdsl.parse(text).infer(cut(data))
    assert caught.value.line == line


def test_bad_data_is_named_with_its_partition():
    model, arrays, constants, _ = case("probit")
    arrays["x"][605, 1] = np.inf
    with pytest.raises(fgdsl.DataError, match=r"x\[605, 1\]"):
        model.infer(cut(arrays) | constants)
    with pytest.raises(fgdsl.DataError, match="z has 899 rows, but x has 900"):
        model.infer(cut(arrays | {"z": arrays["z"][1:]}) | constants)


def test_too_few_rounds_warn():
    model, arrays, constants, _ = case("probit")
    with pytest.warns(fgdsl.ConvergenceWarning):
        assert not model.infer(cut(arrays) | constants, max_iterations=1).converged


def mapped(arrays, folder):
    for name, array in arrays.items():
        np.save(folder / name, array)
    return {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in arrays}


@pytest.fixture
def small_partitions(monkeypatch):
    monkeypatch.setattr(pools, "LARGE", 1000)
    monkeypatch.setattr(pools, "PARTITION", 8000)


@pytest.mark.parametrize("name", ["probit", "a Bayesian mixture", "series with one weight"])
def test_memory_maps_run_in_partitions(name, tmp_path, small_partitions):
    model, arrays, constants, options = case(name)
    found = model.infer(mapped(arrays, tmp_path) | constants, **options)
    assert "partitions" in found.back_ends[0]
    assert_same(found, model.infer(arrays | constants, **options))


def test_a_map_that_cannot_be_cut_is_an_array(tmp_path, small_partitions):
    model, data = fgdsl.load(MODELS / "local_level.fg"), {"y": regression()["y"]}
    constants = {"q": 1.0, "r": 1.0, "v0": 1.0}
    assert_same(model.infer(mapped(data, tmp_path) | constants), model.infer(data | constants))


def test_a_map_needs_the_memory_of_one_partition(tmp_path, monkeypatch, small_partitions):
    monkeypatch.setattr(pools, "PARTITION", 1 << 17)
    model, peaks = fgdsl.parse("m ~ Normal(0, 1); s[i] ~ Probit(m); z[i] ~ Flip(s[i], 0.1)"), []
    for count in 1 << 16, 1 << 16, 1 << 19:
        (folder := tmp_path / str(len(peaks))).mkdir()
        data = mapped({"z": regression(count)["z"]}, folder)
        tracemalloc.start()
        model.infer(data)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.fixture
def client():
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**settings, silence_logs=50) as local, Client(local) as own, dask.config.set(scheduler=own):
        yield own


def test_on_a_cluster_that_loses_a_worker(client, monkeypatch):
    for name in "a learned mixture", "series":
        model, arrays, constants, options = case(name)
        options |= {"tol": 0, "max_iterations": 3}
        with warnings.catch_warnings(action="ignore", category=fgdsl.ConvergenceWarning):
            assert_same(*(model.infer(each | constants, **options) for each in (cut(arrays), arrays)))

    with monkeypatch.context() as patch:  # data that does not fit is read by each task
        patch.setattr(cluster, "ROOM", 0)
        model, arrays, constants, _ = case("probit")
        assert_same(model.infer(cut(arrays) | constants), model.infer(arrays | constants))

    frame = pd.DataFrame({name: regression()[name] for name in "gy"})
    spread, kind = dict(dd.from_pandas(frame, npartitions=3).items()), {"kind": ["a", "b"] * (N // 2)}
    assert_same(fgdsl.parse(GROUPS).infer(spread | kind), fgdsl.parse(GROUPS).infer(dict(frame) | kind))

    plain, passes, lost = DaskPool.map, [], []

    def killing(pool, *arguments):
        passes.append(plain(pool, *arguments))
        if len(passes) == 3:  # the survey and two rounds are done, so the worker holds sites
            address = next(iter(client.who_has(passes[-1][1][:1]).values()))[0]
            lost.append(client.run(os.getpid, workers=[address])[address])
            os.kill(lost[0], 9)
        return passes[-1]

    monkeypatch.setattr(DaskPool, "map", killing)
    model, arrays, constants, _ = case("learned flips")
    found = model.infer(cut(arrays, 6) | constants)
    assert len(passes) > 4
    assert lost[0] not in client.run(os.getpid, on_error="ignore").values()
    assert_same(found, model.infer(arrays | constants))


def test_dask_runs_partitions_on_threads():
    model, arrays, constants, _ = case("unknown noise")
    with dask.config.set(scheduler="threads"):
        assert_same(model.infer(cut(arrays) | constants), model.infer(arrays | constants))


GROUPS = 'u[j] ~ Normal(0, var=4); w ~ Normal(0, var=1); y[i] ~ Normal(u[g[i]] + w * (kind[i] == "a"), var=1)'


@pytest.mark.parametrize("form", ["positions", "text", "numbered categories", "categories in memory"])
def test_groups_keep_their_labels_in_the_fit_in_predictions_and_in_draws(form):
    data, model = regression(), fgdsl.parse(GROUPS)
    labels = {"positions": np.arange(5), "text": np.array(list("edcba"))}.get(form, np.array([45, 35, 25, 15, 5]))
    frame = pd.DataFrame({"g": labels[data["g"]], "y": data["y"] + data["g"], "kind": np.where(data["k"], "a", "b")})
    spread = dict((dask_frame := dd.from_pandas(frame, npartitions=4)).items())
    if form == "numbered categories":
        spread["g"] = dask_frame["g"].astype("category")
    elif form == "categories in memory":
        spread["g"] = pd.Categorical(frame["g"], [*labels, 99])
    found, expected = model.infer(spread), model.infer(dask.compute(spread, traverse=True)[0])
    assert_same(found, expected)
    assert found["u"].labels == expected["u"].labels
    new = {"g": pd.Categorical(labels[:2]) if "categories" in form else labels[:2], "kind": ["a", "b"]}
    np.testing.assert_allclose(found.predict(new)["y"].mean, expected.predict(new)["y"].mean)
    np.testing.assert_allclose(found.sample(3000)["u"].mean(axis=0), expected["u"].mean, atol=0.02)


@pytest.mark.parametrize(
    "text",
    ["u[j] in Real; y[i] ~ Normal(u[2 * g[i]], var=1); index j < 9", "a in Real; b in Real; y[i] ~ Normal(a + b, 1)"],
)
def test_an_improper_posterior_is_refused(text):
    with pytest.raises(fgdsl.InferenceError, match="improper"):
        fgdsl.parse(text).infer(cut(used(text, regression())))


def test_a_column_under_an_index_that_is_computed_with_is_refused():
    with pytest.raises(fgdsl.ModelError, match="a column too"):
        fgdsl.parse(CASES["a trend"][0]).infer(cut({"y": regression()["y"], "i": np.arange(N) + 1990}))


def test_a_map_that_shares_too_much_is_an_array(tmp_path, small_partitions):
    model, data = fgdsl.parse("u[j] ~ Normal(0, 1); y[i] ~ Normal(u[g[i]], 1)"), regression()
    data = {"y": data["y"], "g": data["g"] * 300}
    assert_same(model.infer(mapped(data, tmp_path)), model.infer(data))
    with pytest.raises(fgdsl.InferenceError, match="can share 1,000"):
        model.infer(cut(data))
