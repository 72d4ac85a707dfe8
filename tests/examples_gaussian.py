"""Seeded data of about n rows for the linear-Gaussian models, and for those with sites on chains and ratings."""

import math

import numpy as np
from scipy.signal import lfilter


def with_gaps(rng, values, share=0.1):
    return np.where(rng.random(values.shape) < share, np.nan, values)


def covariance(rng, size):
    root = rng.normal(size=(size, size))
    return root @ root.T / size + np.eye(size) / 2


def autoregressive(rng, n, phi, var):
    return lfilter([1.0], [1.0, -phi], rng.normal(0, math.sqrt(var), n))


def walk(rng, *shape):
    """Steps of variance 0.1 along the last axis, seen through unit noise."""
    return rng.normal(0, math.sqrt(0.1), shape).cumsum(axis=-1) + rng.normal(size=shape)


def local_level(rng, n):
    return {"y": with_gaps(rng, walk(rng, n)), "v0": 10.0, "q": 0.1, "r": 1.0}


def kalman(rng, n, states=4, seen=2):
    rotation, _ = np.linalg.qr(rng.normal(size=(states, states)))
    y = rng.normal(0, 2, size=(n, seen))
    y[rng.random(n) < 0.1] = np.nan
    noises = {"V0": covariance(rng, states), "Q": covariance(rng, states) / 4, "R": covariance(rng, seen)}
    return {"y": y, "m0": rng.normal(size=states), "A": 0.95 * rotation, "C": rng.normal(size=(seen, states))} | noises


def state_space(rng, n):
    data = kalman(rng, n, states=3)
    inputs = {"B": rng.normal(size=(3, 2)), "Q": covariance(rng, 2)}
    controls = {"G": rng.normal(size=(3, 1)), "control": rng.normal(size=(n, 1))}
    return data | inputs | controls | {"y": with_gaps(rng, data["y"], 0.2), "C": rng.normal(size=(n, 2, 3))}


def many_series(rng, n):
    series = max(2, math.isqrt(n) // 2)
    return local_level(rng, 1) | {"y": with_gaps(rng, walk(rng, series, n // series)), "r": rng.uniform(0.5, 2, series)}


def long_table(rng, n):
    series = max(2, math.isqrt(n) // 2)
    unit = rng.permutation(n) % series
    step = rng.integers(rng.integers(n // series // 2, n // series, series)[unit] + 1)
    levels = rng.normal(0, math.sqrt(0.1), (series, step.max() + 1)).cumsum(axis=1)
    return local_level(rng, 1) | {"unit": unit, "step": step, "y": rng.normal(levels[unit, step])}


def least_squares(rng, n):
    x = rng.normal(size=(n, 4))
    return {"x": x, "y": rng.normal(x @ rng.normal(size=4), math.sqrt(0.5)), "r": 0.5}


def recursive_least_squares(rng, n):
    return least_squares(rng, n) | {"S": covariance(rng, 4)}


def constrained_least_squares(rng, n):
    rows = np.array([[1.0, 1, 1, 1], [1, -1, 0, 0], [2, 0, 1, 1]])  # the third is the sum of the others
    return recursive_least_squares(rng, n) | {"A": rows, "b": np.array([1.0, 0.5, 1.5])}


def straight_line(rng, n):
    x = rng.uniform(10, 20, n)
    return {"x": x, "y": rng.normal(2 + 0.05 * x)}


def lmmse(rng, n):
    """Uniform symbols in Laplace noise: nothing here is Gaussian."""
    channel = rng.normal(size=(3, 2))
    y = rng.uniform(0, 2, (n, 2)) @ channel.T + rng.laplace(0, 0.5, (n, 3))
    return {"y": y, "m": np.ones(2), "V": np.eye(2) / 3, "H": channel, "R": np.eye(3) / 2}


def seasonal(rng, n):
    price = rng.normal(size=n)
    y = walk(rng, n) + 2 * np.sin(np.arange(n) * math.pi / 6) - price
    return {"y": with_gaps(rng, y), "price": price, "q": 0.1, "qs": 0.01, "r": 1.0}


def random_effects(rng, n):
    subjects = max(2, n // 10)
    subject, days = rng.permutation(n) % subjects, rng.uniform(0, 9, n)
    effects = np.array([[4.0, 0.5], [0.5, 1.0]])
    lines = rng.multivariate_normal([10, 1], effects, subjects)[subject]
    y = rng.normal(lines[:, 0] + lines[:, 1] * days)
    return {"subject": subject, "days": days, "y": y, "S": 100 * np.eye(2), "G": effects, "r": 1.0}


def crossed_effects(rng, n):
    raters, items = max(2, n // 10), max(2, math.isqrt(n))
    rater, item = rng.permutation(n) % raters, rng.permutation(n) % items
    y = rng.normal(3 + rng.normal(0, 0.5, raters)[rater] + rng.normal(size=items)[item])
    return {"rater": rater, "item": item, "y": y, "va": 0.25, "vb": 1.0, "r": 1.0}


def gaussian_field(rng, n):
    side = math.isqrt(n)
    grid, wave = np.arange(side * side).reshape(side, side), np.sin(np.linspace(0, 6, side))
    left, right = np.append(grid[:-1], grid[:, :-1]), np.append(grid[1:], grid[:, 1:])
    y = with_gaps(rng, rng.normal(np.outer(wave, wave).ravel()), 0.3)
    return {"y": y, "left": left, "right": right, "J": 4.0, "r": 1.0}


def pairings(rng, n, players):
    one = rng.permutation(n) % players
    return one, (one + rng.integers(1, players, n)) % players


def trueskill(rng, n):
    players = max(5, n // 50)
    (one, other), skill = pairings(rng, n, players), rng.normal(size=players)
    won = rng.normal(skill[one] - skill[other], math.sqrt(2)) > 0
    return {"winner": np.where(won, one, other), "loser": np.where(won, other, one)}


def trueskill_teams(rng, n):
    players = max(7, n // 50)
    skill, games = rng.normal(size=players), []
    for sizes in rng.integers(1, 4, (n, 2)):
        one, other = np.split(rng.choice(players, sizes.sum(), replace=False), sizes[:1])
        won = rng.normal(skill[one].sum() - skill[other].sum(), math.sqrt(2)) > 0
        games.append((one.tolist(), other.tolist()) if won else (other.tolist(), one.tolist()))
    return {"winners": [winners for winners, _ in games], "losers": [losers for _, losers in games]}


def ratings_through_time(rng, n):
    players, seasons = min(20, max(4, n // 20)), max(3, n // 400)
    (home, away), season = pairings(rng, n, players), np.arange(n) * seasons // n
    skill = rng.normal(size=(players, 1)) + rng.normal(0, math.sqrt(0.05), (players, seasons)).cumsum(axis=1)
    lead = rng.normal(skill[home, season] - skill[away, season] + 0.3, math.sqrt(2))
    result = with_gaps(rng, np.digitize(lead, [-0.5, 0.5]))
    return {"home": home, "away": away, "season": season, "result": result, "drift": 0.05, "margin": 0.5}


def binary_time_series(rng, n):
    return {"y": (rng.normal(autoregressive(rng, n, 0.95, 0.1)) > 0) ^ (rng.random(n) < 0.05)}


def stochastic_volatility(rng, n):
    return {"y": rng.normal(0, np.exp(autoregressive(rng, n, 0.95, 0.1) / 2)), "phi": 0.95, "q": 0.1}


def noisy_series(rng, n):
    return {"y": with_gaps(rng, rng.normal(autoregressive(rng, n, 0.8, 0.5))), "q": 0.5, "r": 1.0}


EXAMPLES = {
    "autoregression": lambda rng, n: noisy_series(rng, n) | {"phi": np.array([0.2, -0.4, 0.9])},
    "binary_time_series": binary_time_series,
    "constrained_least_squares": constrained_least_squares,
    "coupled_chains": lambda rng, n: noisy_series(rng, n) | {"c": 0.3},
    "crossed_effects": crossed_effects,
    "diffuse_trend": lambda rng, n: {"y": with_gaps(rng, walk(rng, n)), "q": 0.1, "qs": 0.01, "r": 1.0},
    "gaussian_field": gaussian_field,
    "kalman": kalman,
    "least_squares": least_squares,
    "lmmse": lmmse,
    "local_level": local_level,
    "long_table": long_table,
    "many_series": many_series,
    "random_effects": random_effects,
    "ratings_through_time": ratings_through_time,
    "recursive_least_squares": recursive_least_squares,
    "seasonal": seasonal,
    "state_space": state_space,
    "stochastic_volatility": stochastic_volatility,
    "straight_line": straight_line,
    "trueskill": trueskill,
    "trueskill_teams": trueskill_teams,
}
