"""Seeded data for the chains in models/ that run step by step."""

import numpy as np


def path(start, step, n):
    states = [start]
    for _ in range(n - 1):
        states.append(step(states[-1]))
    return np.array(states)


def swing(x, dt=0.02):
    return np.stack([x[..., 0] + dt * x[..., 1], x[..., 1] - dt * 9.81 * np.sin(x[..., 0])], axis=-1)


def pendulum(rng, n):
    """Euler steps add energy, so a long series is pushed back to keep it from spinning ever faster."""
    sd = np.array([0.01, 0.05])
    x = path(np.array([1.0, 0.0]), lambda x: swing(x) * [1, 0.995] + sd * rng.normal(size=2), n)
    y = np.sin(x[:, 0]) + 0.1 * rng.normal(size=n)
    return {"y": y, "dt": 0.02, "m0": [1.0, 0.0], "V0": 0.02 * np.eye(2), "Q": np.diag(sd**2), "r": 0.01}


def tracking(rng, n):
    motion, start = np.kron([[1, 1], [0, 0.95]], np.eye(2)), np.array([200.0, 100.0, -1.0, 1.0])
    noise = 0.01 * np.kron([[1 / 3, 1 / 2], [1 / 2, 1]], np.eye(2))
    root = np.linalg.cholesky(noise)
    position = path(start, lambda x: motion @ x + root @ rng.normal(size=4), n)[:, :2]
    distance = np.hypot(*position.T)
    seen = {
        "range": distance + rng.normal(size=n),
        "bearing": position / distance[:, None] + 0.02 * rng.normal(size=(n, 2)),
    }
    return {**seen, "A": motion, "Q": noise, "m0": start, "V0": np.diag([25.0, 25, 1, 1]), "r": 1.0, "b": 0.02**2}


def switching(rng, n):
    a, q, moves = np.array([0.95, -0.5]), np.array([0.1, 1.5]), np.array([[0.9, 0.1], [0.2, 0.8]])
    regimes = iter(path(0, lambda s: int(rng.random() < moves[s, 1]), n)[1:])
    x = path(rng.normal(), lambda x: a[s := next(regimes)] * x + np.sqrt(q[s]) * rng.normal(), n)
    return {"y": x + 0.7 * rng.normal(size=n), "p0": [0.5, 0.5], "P": moves, "a": a, "q": q, "r": 0.49}


def outliers_and_jumps(rng, n):
    steps, errors = (np.where(rng.random(n) < 0.1, 5, sd) * rng.normal(size=n) for sd in (0.2, 0.5))
    return {"y": np.cumsum(steps) + errors, "p": 0.1, "wide": 25.0, "q": 0.04, "r": 0.25}


def log_variances(rng, n):
    return path(rng.normal(), lambda h: 0.9 * h + 0.4 * rng.normal(), n)


def volatile_level(rng, n):
    x = np.cumsum(np.exp(log_variances(rng, n) / 2) * rng.normal(size=n))
    return {"y": x + 0.5 * rng.normal(size=n), "phi": 0.9, "q": 0.16, "r": 0.25}


def population(rng, n):
    x = path(0.0, lambda x: x + 1.5 * (1 - np.exp(x)) + 0.3 * rng.normal(), n)
    return {"y": rng.poisson(8 * np.exp(x)), "rate": 1.5, "q": 0.09, "effort": 8.0}


EXAMPLES = {
    "pendulum": pendulum,
    "tracking": tracking,
    "switching": switching,
    "outliers_and_jumps": outliers_and_jumps,
    "volatile_level": volatile_level,
    "population": population,
}
