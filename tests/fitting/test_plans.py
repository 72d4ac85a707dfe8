"""A fit plans each Gaussian region once, and its memory does not grow."""

import gc
import tracemalloc
from importlib import import_module

import numpy as np
import pytest

import fgdsl
from fgdsl.regions.gaussian import choice
from fgdsl.regions.gaussian.dense import prior as dense_prior
from fgdsl.runtime import checks

pytestmark = pytest.mark.filterwarnings("ignore::fgdsl.ConvergenceWarning")

planner = import_module("fgdsl.regions.gaussian.plan")
RNG = np.random.default_rng(0)
WALK = np.cumsum(RNG.normal(size=40)) + RNG.normal(size=40)
DATA = {"y": WALK, "z": WALK.mean() < WALK, "total": WALK.sum(), "q": 2.0, "r": 2.0}
CHAIN = "x[0] ~ Normal(0, var=10); x[t] ~ Normal(x[t-1], var=q);"
FITS = {
    "learned": (CHAIN + "y[t] ~ Normal(x[t], var=r)", ["q", "r"]),
    "long row": (CHAIN + "y[t] ~ Normal(x[t], var=r); total ~ Normal(sum(x), var=1)", ["q", "r"]),
    "sites": (CHAIN + "z[t] ~ Probit(x[t])", ["q"]),
    "variational": (CHAIN + "tau[t] ~ Gamma(shape=2, rate=2); y[t] ~ Normal(x[t], precision=tau[t])", None),
}
BACKENDS = ["dense", "chain", "sparse", "factorised"]


def forced(monkeypatch, backend):
    """Every plan takes this back end. Gives the list of the forms that were planned afresh."""
    forms = []

    def choose(form, factorize, filtering, _):
        forms.append(form)
        return choice.choose(form, factorize, filtering, backend)

    monkeypatch.setattr(planner, "choose", choose)
    return forms


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", FITS)
def test_a_fit_plans_once_and_ends_where_fresh_plans_do(name, backend, monkeypatch):
    (text, learn), forms = FITS[name], forced(monkeypatch, backend)
    program = fgdsl.parse(text).compile(DATA, learn=learn, max_iterations=4)
    post = program.run(DATA)
    assert len(forms) == 1
    monkeypatch.setattr(type(choice.choose(forms[0], (), False, backend)[0]), "renewed", lambda *_: None)
    fresh = program.run(DATA)
    assert len(forms) > 4
    assert post.log_evidence == pytest.approx(fresh.log_evidence, abs=1e-5)
    np.testing.assert_allclose(post["x"].mean, fresh["x"].mean, atol=1e-3)


def calls(monkeypatch, owner, name):
    found, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: found.append(arguments) or original(*arguments))
    return found


def test_a_fixed_dense_prior_is_factored_once(monkeypatch):
    priors = calls(monkeypatch, dense_prior, "prior")
    assert fgdsl.parse(FITS["learned"][0]).infer(DATA, learn=["r"]).iterations > 1
    assert len(priors) == 1


def test_a_learned_kernel_is_checked_once_in_a_sweep(monkeypatch):
    data = {"y": WALK, "d": np.abs(np.arange(40.0)[:, None] - np.arange(40)), "ell": 3.0}
    program = fgdsl.parse("f ~ Normal(0, exp(-d / ell)); y[i] ~ Normal(f[i], var=1)").compile(data, learn=["ell"])
    priors, required = calls(monkeypatch, dense_prior, "prior"), calls(monkeypatch, checks, "require")
    program.run(data)
    assert [check for check, *_ in required].count("covariance") == len(priors) > 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_memory_does_not_grow_with_the_iterations(backend, monkeypatch):
    forced(monkeypatch, backend)
    size = 150 if backend == "dense" else 4000
    data = {"y": np.random.default_rng(0).normal(size=size).cumsum(), "q": 2.0}
    text = CHAIN + "tau[k] ~ Gamma(shape=2, rate=2); y[t] ~ Normal(x[t], precision=tau[0]); index k < 1"
    program = fgdsl.parse(text).compile(data)

    def peak(iterations):
        gc.disable()
        tracemalloc.start()
        try:
            assert program.run(data, tol=0, max_iterations=iterations).iterations == iterations
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            gc.enable()

    program.run(data, tol=0, max_iterations=2)
    assert peak(24) < 1.3 * peak(8)
