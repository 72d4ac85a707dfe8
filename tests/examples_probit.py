"""Seeded data for the regressions and Gaussian processes in models/."""

import numpy as np
from scipy.special import expit

CUTS = np.array([-1.0, 0.0, 1.5])
LARGEST_KERNEL = 3000  # rows


def regression(outcome, **constants):
    """A maker of data with two weights. `outcome(rng, u)` gives the columns that depend on the projections u."""

    def make(rng, n):
        x = rng.normal(size=(n, 2))
        return {"x": x, "S": 4.0, **constants, **outcome(rng, x @ [0.9, -0.6])}

    return make


def noisy(rng, u):
    return u + rng.normal(size=len(u))


def binomial(rng, u):
    trials = rng.integers(1, 20, len(u))
    return {"trials": trials, "y": rng.binomial(trials, expit(u))}


def survival(rng, u):
    lifetime = rng.exponential(np.exp(-u))
    return {"time": np.minimum(lifetime, 2.0), "ended": (lifetime < 2) * 1.0}


def line(rng, n):
    x = rng.uniform(0, 10, n)
    return {"x": x, "y": noisy(rng, 2 + 0.1 * x)}


def vote(rng, n):
    columns = rng.normal(size=(4, n))
    named = dict(zip(["party", "ideology", "age", "income"], columns, strict=True))
    return {**named, "dole": noisy(rng, [0.6, 0.3, 0.0, 0.1] @ columns - 0.4) > 0}


def process(rng, n):
    """A kernel that is singular to rounding, and a smooth function."""
    place = rng.uniform(-3, 3, min(n, LARGEST_KERNEL))
    return 2 * np.exp(-0.5 * np.subtract.outer(place, place) ** 2), 1.5 * np.sin(2 * place)


def gp_regression(rng, n):
    kernel, f = process(rng, n)
    return {"K": kernel, "y": f + 0.3 * rng.normal(size=len(f)), "noise": 0.09}


def gp_classification(rng, n):
    kernel, f = process(rng, n)
    return {"K": kernel, "y": noisy(rng, f) > 0}


EXAMPLES = {
    "probit": regression(lambda rng, u: {"z": noisy(rng, u) > 0}),
    "corrupted_labels": regression(lambda rng, u: {"y": (noisy(rng, u) > 0) ^ (rng.random(len(u)) < 0.1)}, alpha=0.1),
    "linear_regression": line,
    "vote": vote,
    "gp_regression": gp_regression,
    "gp_classification": gp_classification,
    "logistic_regression": regression(lambda rng, u: {"y": rng.random(len(u)) < expit(u)}),
    "poisson_regression": regression(lambda rng, u: {"y": rng.poisson(np.exp(u))}),
    "binomial_regression": regression(binomial),
    "student_regression": regression(lambda rng, u: {"y": u + 0.5 * rng.standard_t(4, len(u))}, scale=0.5),
    "laplace_regression": regression(lambda rng, u: {"y": rng.laplace(u, 0.5)}, scale=0.5),
    "ordinal_regression": regression(lambda rng, u: {"y": np.searchsorted(CUTS, noisy(rng, u))}, cuts=CUTS),
    "censored_regression": regression(lambda rng, u: {"y": np.maximum(noisy(rng, u), 0)}, noise=1.0),
    "survival": regression(survival),
}
