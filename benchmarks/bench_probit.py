"""Expectation propagation on regressions and Gaussian processes. statsmodels gives only a point estimate."""

import tracemalloc
from functools import partial

import numpy as np
from scipy.special import expit
from timing import MODELS, Row, best

import fgdsl

PRIOR = 25.0


def _design(rows, weights):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, weights))
    return rng, x, x @ rng.normal(size=weights) / np.sqrt(weights)


def _probit_data(rows, weights):
    rng, x, u = _design(rows, weights)
    return {"x": x, "z": u + rng.normal(size=rows) > 0, "S": PRIOR}


def _fit(name, data, variable="beta", query=None):
    """A job that runs a compiled model and reads its mean, covariance and evidence."""
    program = fgdsl.load(MODELS / f"{name}.fg").compile(data, query=query)

    def job():
        post = program.run(data)
        assert post.converged
        return post[variable].mean, post[variable].cov, post.log_evidence

    return job


def _beside_estimate(title, job, peer, build, goal, rows):
    """fgdsl's time includes checking the data, and the peer's does not. The mean nears the mode as the rows grow."""
    seconds, (mean, cov, _) = best(job, 1.0)
    peer_seconds, fitted = best(partial(build().fit, disp=0), 1.0, warm=rows < 1_000_000)
    gap = np.max(np.abs(mean - fitted.params) / np.sqrt(cov.diagonal()))
    assert gap < np.sqrt(len(mean) * 20 / rows)
    note = f"mean within {gap:.1g} sd of the mode"
    return Row(title, seconds, f"statsmodels {peer}.fit", peer_seconds, goal, note)


def _probit(rows, weights, goal):
    from statsmodels.api import Probit

    data = _probit_data(rows, weights)
    title, job = f"probit, {rows:,} rows × {weights} weights", _fit("probit", data)
    return _beside_estimate(title, job, "Probit", lambda: Probit(data["z"], data["x"]), goal, rows)


def probit():
    yield _probit(100, 2, 1)
    yield _probit(100_000, 20, 8)
    yield _probit(1_000_000, 20, 8)


def wide():
    yield _probit(100_000, 200, None)


def corrupted():
    for rows, weights in (100, 2), (100_000, 20), (1_000_000, 20):
        data = _probit_data(rows, weights)
        data |= {"y": data.pop("z") ^ (np.random.default_rng(1).random(rows) < 0.2), "alpha": 0.2}
        seconds, _ = best(_fit("corrupted_labels", data, query=["beta"]), 1.0)
        yield Row(f"corrupted labels, {rows:,} rows × {weights} weights", seconds)


def _glm(name, family, outcome):
    from statsmodels.api import GLM

    for rows, weights in (100, 3), (3_000, 10), (100_000, 20):
        rng, x, u = _design(rows, weights)
        y = outcome(rng, u)
        job = _fit(f"{name}_regression", {"x": x, "y": y, "S": PRIOR})
        title = f"{name} regression, {rows:,} rows × {weights} weights"
        yield _beside_estimate(title, job, "GLM", partial(GLM, y, x, family), 1, rows)


def logistic():
    from statsmodels.api import families

    yield from _glm("logistic", families.Binomial(), lambda rng, u: rng.binomial(1, expit(u)))


def poisson():
    from statsmodels.api import families

    yield from _glm("poisson", families.Poisson(), lambda rng, u: rng.poisson(np.exp(u)))


def gp_classification():
    import GPy

    rng, rows = np.random.default_rng(0), 1000
    x = rng.uniform(-3, 3, (rows, 2))
    y = 2 * np.sin(2 * x[:, 0]) + x[:, 1] + rng.normal(size=rows) > 0
    kernel = GPy.kern.RBF(2, variance=2.0, lengthscale=1.0)
    seconds, (mean, _, log_evidence) = best(_fit("gp_classification", {"K": kernel.K(x), "y": y}, "f"))

    def peer():
        method = GPy.inference.latent_function_inference.EP(parallel_updates=True)
        return method.inference(kernel, x, GPy.likelihoods.Bernoulli(), y[:, None] * 1.0)

    peer_seconds, (posterior, peer_evidence, _) = best(peer, 1.0, warm=False)
    gap = np.abs(mean - kernel.K(x) @ posterior.woodbury_vector[:, 0]).max()
    assert gap < 1e-2 and abs(log_evidence - peer_evidence) < 1e-2
    yield Row(f"GP classification, N = {rows}", seconds, "GPy, parallel EP", peer_seconds, 5, f"means within {gap:.0e}")


def overhead():
    data, text = _probit_data(1_000_000, 20), (MODELS / "probit.fg").read_text(encoding="utf-8")
    seconds, program = best(lambda: fgdsl.parse(text).compile(data), 1.0)
    few = data | {"x": data["x"][:10], "z": data["z"][:10]}
    assert program.source == fgdsl.parse(text).compile(few).source
    lines = len(program.source.splitlines())
    yield Row("parse and compile the probit", seconds, note=f"the same {lines} lines for 10 and 1,000,000 rows")

    tracemalloc.start()
    seconds, _ = best(lambda: program.run(data), 0, warm=False)
    numbers = tracemalloc.get_traced_memory()[1] / 8 / len(data["z"])
    tracemalloc.stop()
    yield Row("probit, 1,000,000 × 20, tracing memory", seconds, note=f"peak of {numbers:.1f} numbers per row")


JOBS = [probit, wide, corrupted, logistic, poisson, gp_classification, overhead]
