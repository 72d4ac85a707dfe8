"""Seeded data for the models in models/ that have priors on their parameters, or inputs to learn."""

import numpy as np

LARGEST_KERNEL = 1000  # rows


def states(rng, n, transitions):
    """A Markov chain from state 0."""
    following = np.stack([np.searchsorted(np.cumsum(row)[:-1], rng.random(n)) for row in transitions], 1).tolist()
    path = [0]
    for options in following[1:]:
        path.append(options[path[-1]])
    return np.array(path)


def sticky(count, stay):
    return np.where(np.eye(count), stay, (1 - stay) / (count - 1))


def clusters(rng, n, count, radius):
    """Centres on a circle, and points scattered round them with spreads of about 1."""
    angles = 2 * np.pi * np.arange(count) / count
    centres, which = radius * np.column_stack([np.cos(angles), np.sin(angles)]), rng.integers(count, size=n)
    shapes = np.eye(2) + 0.2 * rng.normal(size=(count, 2, 2))
    return centres, centres[which] + np.matvec(shapes[which], rng.normal(size=(n, 2)))


def mixture(rng, n, count=3):
    centres, y = clusters(rng, n, count, 3.0)
    return {"y": y, "w": np.ones(count) / count, "mu": centres / 2, "V": np.tile(np.eye(2), (count, 1, 1))}


def bayesian_mixture(rng, n, count=3, radius=3.0):
    y = clusters(rng, n, count, radius)[1]
    return {"y": y, "K": count, "m0": np.zeros(2), "V0": 10 * radius**2 * np.eye(2), "nu": 3, "W0": np.eye(2) / 3}


def linear_dynamics(rng, n):
    x, transition = rng.normal(size=(n, 2)), np.array([[0.9, 0.2], [-0.2, 0.8]])
    for t in range(1, n):
        x[t] += transition @ x[t - 1]
    return {"y": x + rng.normal(size=(n, 2)), "A": np.eye(2) / 2, "Q": np.eye(2), "R": np.eye(2)}


def variance_components(rng, n):
    group = np.arange(n) // 5
    return {"y": 3 + 2 * rng.normal(size=n)[group] + rng.normal(size=n), "group": group, "between": 1, "within": 1}


def gp_length_scale(rng, n):
    x = np.sort(rng.uniform(0, 10, min(n, LARGEST_KERNEL)))
    return {"x": x, "y": np.sin(x) + 0.2 * rng.normal(size=len(x)), "height": 1.0, "length": 0.5, "noise": 1.0}


def regression(rng, n):
    x = rng.normal(size=(n, 3))
    return {"x": x, "y": x @ [1, -2, 0.5] + 0.7 * rng.normal(size=n)}


def missing_covariate(rng, n):
    data = regression(rng, n)
    data["x"][rng.random((n, 3)) < 0.2] = np.nan
    return data


def crowd_labels(rng, n, workers=8, classes=3):
    item, worker = np.arange(n) // 5, rng.integers(workers, size=n)
    truth, is_careful = rng.integers(classes, size=n), rng.random(n) < np.linspace(0.4, 0.9, workers)[worker]
    label = np.where(is_careful, truth[item], rng.integers(classes, size=n))
    return {"item": item, "worker": worker, "label": label, "K": classes, "prior": 1 + 2 * np.eye(classes)}


def item_response(rng, n, items=10):
    person, item = np.divmod(np.arange(n), items)
    theta, a, b = rng.normal(size=n), 1 + 0.4 * rng.normal(size=items), rng.normal(size=items)
    return {"person": person, "item": item, "y": rng.logistic(size=n) < a[item] * (theta[person] - b[item])}


def probabilistic_pca(rng, n, columns=8):
    signal = rng.normal(size=(n, 2)) @ (2 * rng.normal(size=(2, columns)))
    return {"y": 5 + signal + 0.5 * rng.normal(size=(n, columns)), "K": 2}


def factor_analysis(rng, n):
    signal = np.outer(rng.normal(size=n), [1, 2, 0.5, 1.5, 1])
    return {"y": 3 + signal + rng.normal(size=(n, 5)) * [1, 0.7, 1, 0.5, 1.2]}


def unknown_flip_rate(rng, n):
    x = 2 * rng.normal(size=(n, 2))
    return {"x": x, "y": (x @ [1.5, -1] + rng.normal(size=n) > 0) ^ (rng.random(n) < 0.15), "S": 4.0}


def eight_schools(rng, n):
    se = rng.uniform(9, 18, n)
    return {"y": rng.normal(rng.normal(5, 4, n), se), "se": se}


EXAMPLES = {
    "ab_test": lambda rng, n: {"nA": n, "nB": n, "kA": rng.binomial(n, 0.3), "kB": rng.binomial(n, 0.35)},
    "bayesian_hmm": lambda rng, n: {"y": rng.poisson(np.array([8, 15, 28])[states(rng, n, sticky(3, 0.9))]), "K": 3},
    "bayesian_mixture": bayesian_mixture,
    "crowd_labels": crowd_labels,
    "eight_schools": eight_schools,
    "factor_analysis": factor_analysis,
    "gp_length_scale": gp_length_scale,
    "item_response": item_response,
    "linear_dynamics": linear_dynamics,
    "missing_covariate": missing_covariate,
    "mixture": mixture,
    "probabilistic_pca": probabilistic_pca,
    "regression_unknown_noise": lambda rng, n: regression(rng, n) | {"S": 10.0},
    "unknown_flip_rate": unknown_flip_rate,
    "variance_components": variance_components,
}

# The inputs that each example learns. The others have priors, and take no options.
LEARNED = {
    "gp_length_scale": ["height", "length", "noise"],
    "linear_dynamics": ["A", "Q", "R"],
    "mixture": ["w", "mu", "V"],
    "variance_components": ["between", "within"],
}
