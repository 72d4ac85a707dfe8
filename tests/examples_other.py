"""Seeded data for the models of tangents and points."""

import numpy as np


def decay(rng, n):
    t = np.linspace(0, 5, n)
    return {"t": t, "y": 3 * np.exp(-0.7 * t) + 1 + 0.1 * rng.normal(size=n), "s": 0.1}


def regression(weights, **constants):
    def make(rng, n):
        x = rng.normal(size=(n, len(weights)))
        return {"x": x, "y": x @ weights + rng.normal(size=n), "r": 1.0, **constants}

    return make


def low_rank(rng, n):
    return {
        "y": rng.normal(size=(n, 2)) @ rng.normal(size=(2, 6)) + 0.5 * rng.normal(size=(n, 6)),
        "rank": 2,
        "r": 0.25,
    }


EXAMPLES = {
    "decay": decay,
    "unit_vector": regression([0.6, 0, -0.8]),
    "lasso": regression([2, 0, 0, -1], scale=0.05),
    "low_rank": low_rank,
}
