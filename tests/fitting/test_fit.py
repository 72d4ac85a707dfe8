"""The outer loop: ascent, starts, degenerate fits, refusals and resources."""

import gc
import weakref

import numpy as np
import pandas as pd
import pytest
from examples_learning import EXAMPLES, LEARNED, clusters, states, sticky

import fgdsl
from fgdsl.fitting import progress
from fgdsl.fitting.acceleration import Anderson
from fgdsl.fitting.sweep import Sweep

MIXTURE = fgdsl.parse("c[i] ~ Categorical(w); y[i] ~ Normal(mu[c[i]], var=v[c[i]])")
LEVEL = fgdsl.parse("x[0] ~ Normal(0, var=100); x[t] ~ Normal(x[t-1], var=q); y[t] ~ Normal(x[t], var=r)")


def load(name):
    return fgdsl.load(f"models/{name}.fg")


def walk(n, seed=0):
    rng = np.random.default_rng(seed)
    return {"y": np.cumsum(rng.normal(size=n)) + 2 * rng.normal(size=n), "q": 3.0, "r": 1.0}


def random_model(rng):
    """A mean, a noise and a choice, each of several kinds. Its parameters are learned, or have priors."""
    n, has_priors = 40, rng.random() < 0.5
    data = {
        "x": rng.normal(size=n),
        "g": rng.integers(4, size=n),
        "y": rng.standard_t(4, n) + 3 * rng.integers(2, size=n),
    }
    data["y"][rng.random(n) < 0.1] = np.nan
    starts = {
        "p": [0.5, 0.5],
        "A": sticky(2, 0.7),
        "m": rng.normal(size=2),
        "tau": rng.gamma(2, size=2),
        "q": rng.gamma(2, size=1),
    }
    priors = {
        "p": "p ~ Dirichlet(ones(2))",
        "A": "A[k] ~ Dirichlet(ones(2))",
        "m": "m[k] ~ Normal(0, var=9)",
        "tau": "tau[k] ~ Gamma(shape=2, rate=2)",
        "q": "index l < 1; q[l] ~ Gamma(shape=2, rate=2)",
    }
    choices = [("c[t] ~ Categorical(p)", ["p"]), ("c[0] ~ Categorical(p); c[t] ~ Categorical(A[c[t-1]])", ["p", "A"])]
    effects = [
        ("", "0", []),
        ("u[j] ~ Normal(0, precision=q[0])", "u[g[t]]", ["q"]),
        ("u[0] ~ Normal(0, var=1); u[t] ~ Normal(u[t-1], precision=q[0])", "u[t]", ["q"]),
        ("u ~ Normal(0, precision=q[0])", "u * x[t]", ["q"]),
    ]
    (choice, names), (prior, effect, more) = choices[rng.integers(2)], effects[rng.integers(4)]
    names = [*names, *more, "m", "tau"]
    lines = ["index k < 2" * has_priors, choice, prior, f"y[t] ~ Normal(m[c[t]] + {effect}, precision=tau[c[t]])"]
    if has_priors:
        return "\n".join(lines + [priors[name] for name in names]), data, None
    return "\n".join(lines), data | {name: starts[name] for name in names}, names


@pytest.mark.filterwarnings("ignore::fgdsl.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(16))
def test_the_objective_never_falls(seed):
    text, data, learn = random_model(np.random.default_rng(seed))
    post = fgdsl.parse(text).infer(data, learn=learn, tol=0, max_iterations=12)
    assert post.history[-1] == post.log_evidence > post.history[0]
    assert np.diff(post.history).min() > -1e-9


def test_extrapolation_solves_a_linear_iteration_in_as_many_steps_as_it_has_dimensions():
    rates, anderson, x = np.array([0.999, 0.9, 0.5]), Anderson(), np.ones(3)
    for _ in range(5):
        leap = anderson.leap(x, rates * x, np.ones(3))
        x = rates * x if leap is None else leap
    assert np.abs(x).max() < 1e-5


@pytest.mark.parametrize("start", [(1, 1), (1e-9, 1e4), (1e9, 1e-4), (1e-12, 1e-12)])
def test_far_starts_reach_the_same_maximum(start):
    data = walk(60)
    near, far = (LEVEL.infer(data | {"q": q, "r": r}, learn=["q", "r"]) for q, r in ((1, 4), start))
    assert far.log_evidence == pytest.approx(near.log_evidence, abs=1e-6) and not far.remarks


def test_a_variance_whose_best_value_is_zero_gets_there():
    y = np.resize([1.0, -1.0], 50)
    post = LEVEL.infer({"y": y, "q": 1, "r": 1}, learn=["q", "r"])
    assert post.converged and post.params["q"] < 1e-7
    assert post.log_evidence == pytest.approx(LEVEL.infer({"y": y, "q": 0, "r": 1}, learn="r").log_evidence, abs=1e-6)


@pytest.mark.parametrize("count", [2, 5, 10])
@pytest.mark.parametrize("name", ["mixture", "bayesian_mixture"])
def test_symmetric_starts_find_every_cluster(name, count):
    rng = np.random.default_rng(count)
    centres, y = clusters(rng, 40 * count, count, 2.0 * count)
    alike = {"w": np.ones(count) / count, "mu": np.zeros((count, 2)), "V": [np.eye(2)] * count}
    priors = {"K": count, "m0": [0, 0], "V0": 1e3 * np.eye(2), "nu": 3, "W0": np.eye(2) / 3}
    post = load(name).infer({"y": y} | (alike if name in LEARNED else priors), learn=LEARNED.get(name))
    means = post.params["mu"] if name in LEARNED else post["mu"].mean
    assert np.linalg.norm(centres[:, None] - means, axis=-1).min(axis=1).max() < 0.8


@pytest.mark.parametrize("start", [0, 1])
def test_loadings_that_start_alike_leave_their_saddle(start):
    y = EXAMPLES["probabilistic_pca"](np.random.default_rng(0), 40, 4)["y"]
    model = fgdsl.parse("z[i] ~ Normal(zeros(2), var=1); y[i] ~ Normal(W @ z[i], var=v)")
    post = model.infer({"y": y - y.mean(axis=0), "W": np.full((4, 2), start), "v": 1}, learn=["W", "v"])
    assert post.params["v"] == pytest.approx(np.linalg.eigvalsh(np.cov(y.T, bias=True))[:2].mean(), rel=1e-3)


def test_the_same_call_gives_the_same_answer():
    model, data = load("bayesian_hmm"), EXAMPLES["bayesian_hmm"](np.random.default_rng(0), 60)
    one, two, other = (model.infer(data, rng=rng) for rng in (0, 0, 1))
    assert one.history == two.history != other.history


@pytest.mark.parametrize("repeated", [0.0, 0.1])
def test_a_collapsed_variance_is_named(repeated):
    data = {"y": [repeated] * 7 + [1.2, 2, 3.1, 2.2, 1.4], "w": [0.5, 0.5], "mu": [0, 2], "v": [0.1, 1]}
    with pytest.warns(fgdsl.ConvergenceWarning):
        post = MIXTURE.infer(data, learn=["w", "mu", "v"])
    assert "is collapsing" in str(post) and np.isfinite([*post.params.values()]).all()
    assert np.isfinite(post["c"].probs).all() and np.isfinite(post.log_evidence)


def test_a_collapsed_covariance_is_named():
    y = np.outer(np.arange(8.0), [1, 2])
    with pytest.warns(fgdsl.ConvergenceWarning):
        post = fgdsl.parse("y[i] ~ Normal(m, V)").infer({"y": y, "m": [0, 0], "V": np.eye(2)}, learn=["m", "V"])
    assert "V is collapsing" in str(post)


def test_a_collapse_without_a_closed_form_is_named():
    with pytest.warns(fgdsl.ConvergenceWarning):
        post = fgdsl.parse("y[i] ~ StudentT(df=1, loc=0, scale=s)").infer({"y": [0, 0, 0, 1], "s": 1}, learn="s")
    assert "s is collapsing" in str(post)


def test_an_early_stop_is_no_collapse():
    with pytest.warns(fgdsl.ConvergenceWarning):
        post = LEVEL.infer(walk(50) | {"q": 1e3, "r": 1e3}, learn=["q", "r"], max_iterations=1)
    assert post.iterations == 1 and not post.remarks


def test_unused_states_are_named():
    data = EXAMPLES["bayesian_mixture"](np.random.default_rng(0), 100, 2, 6.0) | {"K": 3}
    post = load("bayesian_mixture").infer(data)
    assert post.remarks == [f"State {post['w'].mean.argmin()} of c is unused."]


def test_structural_zeros_stay():
    rng = np.random.default_rng(0)
    A = np.array([[0.8, 0.2, 0], [0, 0.8, 0.2], [0.2, 0, 0.8]])
    data = {"y": rng.normal(2.0 * states(rng, 150, A)), "p0": [1, 0, 0], "A": A, "mu": [0, 1, 2], "v": [1, 1, 1]}
    params = load("hmm_gaussian").infer(data, learn=["p0", "A", "mu"]).params
    assert ((params["A"] == 0) == (A == 0)).all() and params["p0"].tolist() == [1, 0, 0]
    np.testing.assert_allclose(params["A"].sum(axis=1), 1)


@pytest.mark.parametrize("container", [dict, pd.Series])
def test_labelled_inputs_come_back_labelled(container):
    model = fgdsl.parse("s[0] ~ Categorical(p); s[t] ~ Categorical(A[s[t-1]]); y[t] ~ Poisson(rate[s[t]])")
    A = {"low": {"low": 0.8, "high": 0.2}, "high": {"low": 0.2, "high": 0.8}}
    data = {"y": [1, 2, 0, 30, 34, 1], "p": {"low": 0.5, "high": 0.5}, "A": A, "rate": container({"low": 1, "high": 9})}
    post = model.infer(data, learn=["rate", "A"])
    assert isinstance(rate := post.params["rate"], container)
    assert (rate["low"], rate["high"], post.params["A"]["low"]["high"]) == pytest.approx((1, 32, 1 / 3), abs=1e-4)
    assert model.infer(data | post.params).log_evidence == pytest.approx(post.log_evidence)
    assert model.most_probable(data, learn="rate")["s"].tolist() == ["low"] * 3 + ["high"] * 2 + ["low"]
    assert model.filter(data, learn="rate").params["rate"]["high"] == pytest.approx(32, abs=1e-4)


@pytest.mark.parametrize(
    ("text", "data", "message"),
    [
        ("a ~ Normal(0, var=1); y ~ Normal(a, var=1)", {"y": 1}, "a variable and no input"),
        ("y ~ Normal(aa, var=1)", {"y": 1, "aa": 1}, "no input of the model"),
        ("y ~ Binomial(a, 0.5)", {"y": 1, "a": 3}, "cannot be learned"),
        ("y[i] ~ Normal(m[a[i]], var=1)", {"y": [1], "a": [0], "m": [1]}, "cannot be learned"),
        ("s in {0, 1}; factor exp(a * s); y ~ Flip(s, 0.1)", {"y": 1, "a": 1}, "not normalised"),
        ("y ~ Normal(0, var=a)", {"y": 1, "a": -1}, "-1"),
        ("y ~ Categorical(a)", {"y": 1, "a": [0.5, 0.9]}, "sum"),
        ("y ~ Normal(0, var=a)", {"y": 1}, "needs a"),
        ("y ~ Categorical(a)", {"y": 1, "a": [1, 0]}, "impossible"),
    ],
)
def test_refusals(text, data, message):
    with pytest.raises(fgdsl.Error, match=message):
        fgdsl.parse(text).infer(data, learn="a")


def test_the_progress_bar_shows_when_asked_for_or_on_a_slow_run_in_a_terminal(capsys, monkeypatch):
    def shows(**options):
        LEVEL.infer(walk(20), learn=["q", "r"], **options)
        return "fitting" in capsys.readouterr().err

    assert shows(progress=True)
    monkeypatch.setattr(progress, "PATIENCE", 0)
    assert not shows()
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert shows() and not shows(progress=False)
    monkeypatch.setattr(progress, "PATIENCE", 1e3)
    assert not shows()


@pytest.mark.filterwarnings("ignore::fgdsl.ConvergenceWarning")
@pytest.mark.parametrize("name", ["mixture", "linear_dynamics", "probabilistic_pca"])
def test_old_sweeps_are_freed_without_the_collector(name, monkeypatch):
    alive, most, start = weakref.WeakSet(), [0], Sweep.__init__

    def counted(sweep, *arguments):
        start(sweep, *arguments)
        alive.add(sweep)
        most.append(len(alive))

    monkeypatch.setattr(Sweep, "__init__", counted)
    gc.disable()
    try:
        load(name).infer(
            EXAMPLES[name](np.random.default_rng(0), 30), learn=LEARNED.get(name), tol=0, max_iterations=25
        )
    finally:
        gc.enable()
    assert len(most) > 25 and max(most) < 8


def test_missing_rows_of_a_mixture_are_no_data_for_its_weights():
    model = fgdsl.parse("""
        index k < 2
        w ~ Dirichlet(ones(2)); mu[k] ~ Normal(centre[k], 4); c[i] ~ Categorical(w); y[i] ~ Normal(mu[c[i]], 1)
    """)
    y = [0, 0.1, -0.3, 0.5, 6, 5.5]
    plain, padded = (model.infer({"y": y + [None] * gaps, "centre": [0, 5]}) for gaps in (0, 20))
    assert padded.log_evidence == pytest.approx(plain.log_evidence)
    assert padded["w"].sd == pytest.approx(plain["w"].sd, rel=1e-4)


def test_learning_needs_a_start_and_a_mode_prints_what_it_learned():
    model = fgdsl.parse("m ~ Normal(0, 1e4); y[i] ~ Normal(m, sd=s)")
    with pytest.raises(fgdsl.DataError, match="starting value for s"):
        model.infer({"y": [1, 2, 4]}, learn="s")
    assert "learned:\ns = " in repr(model.most_probable({"y": [1, 2, 4], "s": 1}, learn="s"))
