"""Seeded data for the discrete models in models/."""

from bisect import bisect

import numpy as np


def stochastic(rng, *shape):
    """Rows of probabilities."""
    return rng.dirichlet(np.full(shape[-1], 2.0), shape[:-1])


def draw(rng, probs):
    """One state for each row of probabilities."""
    return (probs.cumsum(axis=-1)[..., :-1] < rng.random((*probs.shape[:-1], 1))).sum(axis=-1)


def markov(rng, n, states=3):
    """A sticky chain's parameters, and a path through it."""
    p0, A = stochastic(rng, states), (stochastic(rng, states, states) + np.eye(states)) / 2
    bounds, path = A.cumsum(axis=1)[:, :-1].tolist(), [int(draw(rng, p0))]
    for uniform in rng.random(n).tolist():
        path.append(bisect(bounds[path[-1]], uniform))
    return {"p0": p0, "A": A}, np.array(path[:n], int)


def hmm(rng, n, states=3, symbols=4):
    chain, s = markov(rng, n, states)
    B = stochastic(rng, states, symbols)
    return {**chain, "B": B, "y": draw(rng, B[s])}


def hmm_poisson(rng, n, states=3):
    chain, s = markov(rng, n, states)
    rate = 2.0 + 5 * np.arange(states)
    return {**chain, "rate": rate, "y": rng.poisson(rate[s])}


def hmm_gaussian(rng, n, states=3):
    chain, s = markov(rng, n, states)
    mu, v = 2.0 * np.arange(states), rng.uniform(0.5, 2, states)
    return {**chain, "mu": mu, "v": v, "y": rng.normal(mu[s], np.sqrt(v[s]))}


def hmm_previous_state(rng, n):
    chain, s = markov(rng, n)
    B = stochastic(rng, 3, 3, 4)
    return {**chain, "B": B, "y": draw(rng, B[np.r_[s[:1], s[:-1]], s])}


def hmm_second_order(rng, n):
    data = hmm(rng, n)
    return {**data, "A1": data["A"], "A": stochastic(rng, 3, 3, 3)}


def hmm_factorial(rng, n):
    (one, a), (other, b) = markov(rng, n, 2), markov(rng, n, 3)
    wa, wb = np.array([0.0, 1.5]), np.array([0.0, 1.0, 4.0])
    chains = {"pa": one["p0"], "A": one["A"], "pb": other["p0"], "B": other["A"]}
    return {**chains, "wa": wa, "wb": wb, "r": 0.25, "y": rng.normal(wa[a] + wb[b], 0.5)}


def hmm_time_varying(rng, n):
    tables = {"p0": stochastic(rng, 3), "A": stochastic(rng, 2, 3, 3), "B": stochastic(rng, n, 3, 4)}
    return {**tables, "regime": rng.integers(2, size=n), "y": rng.integers(4, size=n)}


def hmm_sequences(rng, n):
    sequence = np.sort(rng.integers(2 + n // 100, size=n))
    return {**hmm(rng, n), "sequence": sequence, "step": np.arange(n) - np.searchsorted(sequence, sequence)}


def hmm_concatenated(rng, n, states=3):
    return {**hmm(rng, n, states), "restart": (rng.random(n) < 0.01).astype(int)}


def diagnosis(rng, n):
    def sometimes(values):
        return np.where(rng.random(n) < 0.3, None, rng.choice(values, n))

    return {
        "season": sometimes(["winter", "summer"]),
        "fever": sometimes([False, True]),
        "sneezing": rng.random(n) < 0.4,
    }


def regular_checks(rng, n):
    """The bits of each check of a random code with three checks on a bit, and six distinct bits in a check."""
    checks = rng.permutation(np.repeat(np.arange(n), 3)).reshape(-1, 6)
    while len(repeats := np.argwhere(np.diff(checks := np.sort(checks)) == 0)):
        for row, column in repeats:
            other = rng.integers(len(checks))
            checks[[row, other], column] = checks[[other, row], column]
    return checks


def ldpc(rng, n, length=None, noise=0.5):
    """Frames of the all-zero word."""
    length = length or max(12, min(n // 2 * 2, 1000))
    y = rng.normal(1, np.sqrt(noise), (max(1, n // length), length))
    return {"H": regular_checks(rng, length).tolist(), "noise": noise, "y": y}


def send(rng, bits, noise):
    return rng.normal(1 - 2 * bits, np.sqrt(noise))


def convolutional(rng, n, noise=0.5):
    u = rng.integers(2, size=n) * (np.arange(n) > 1)
    outer = u ^ np.roll(u, 2)
    return {"y1": send(rng, outer ^ np.roll(u, 1), noise), "y2": send(rng, outer, noise), "noise": noise}


def turbo(rng, n, noise=1.0, u=None):
    """Both trellises are the recursive code (1, 5/7), whose state is its last two feedback bits."""
    state, bit = np.indices((4, 2))
    feedback = bit ^ (state >> 1) ^ (state & 1)
    successor, out = 2 * feedback + (state >> 1), feedback ^ (state & 1)

    def encode(bits):
        path, steps = [0], successor.tolist()
        for value in bits[:-1].tolist():
            path.append(steps[path[-1]][value])
        return out[path, bits]

    u, shuffle = rng.integers(2, size=n) if u is None else u, rng.permutation(n)
    streams = {"y": u, "ya": encode(u), "yb": encode(u[shuffle])}
    received = {name: send(rng, bits, noise) for name, bits in streams.items()}
    return {"next": successor, "out": out, "shuffle": shuffle, "noise": noise, **received}


def ising(rng, n):
    """A square grid, as a list of edges."""
    side = round(n**0.5)
    node = np.arange(side * side).reshape(side, side)
    left, right = np.r_[node[:, :-1].ravel(), node[:-1].ravel()], np.r_[node[:, 1:].ravel(), node[1:].ravel()]
    return {"h": rng.normal(0, 0.5, side * side), "J": rng.normal(0, 0.6, len(left)), "left": left, "right": right}


def disc(side):
    return np.hypot(*(np.indices((side, side)) - (side - 1) / 2)) < side / 3


def denoising(rng, n):
    image = disc(round(n**0.5))
    return {"y": image ^ (rng.random(image.shape) < 0.1), "flip": 0.1, "J": 1.0}


def clusters(rng, points, count):
    """Points in well separated clusters, and the cluster of each."""
    labels = rng.permutation(points) % count
    return 20 * np.column_stack([labels % 5, labels // 5]) + rng.normal(size=(points, 2)), labels


def similarities(x):
    S = -((x[:, None] - x) ** 2).sum(axis=2)
    np.fill_diagonal(S, np.median(S))
    return S


def affinity_propagation(rng, n):
    return {"S": similarities(clusters(rng, round(n**0.5), 5)[0])}


def matching(rng, n):
    workers = round(n**0.5)
    return {"W": rng.random((workers, workers + workers // 2))}


def _classes(rng, n):
    x = rng.normal(size=(n, 2))
    return x, x @ [1.0, -0.7] + rng.normal(size=n) > 0


def probit_labellers(rng, n):
    (x, z), error = _classes(rng, max(1, n // 3)), np.array([0.1, 0.2, 0.3, 0.35])
    item, labeller = rng.integers(len(z), size=n), rng.integers(4, size=n)
    y = z[item] ^ (rng.random(n) < error[labeller])
    return {"x": x, "S": 1.0, "error": error, "item": item, "labeller": labeller, "y": y}


def probit_pools(rng, n):
    x, z = _classes(rng, n)
    members = [pool.tolist() for pool in np.array_split(rng.permutation(n), max(1, 2 * n // 5))]
    y = np.array([z[pool].any() for pool in members]) ^ (rng.random(len(members)) < 0.05)
    return {"x": x, "S": 1.0, "error": 0.05, "members": members, "y": y}


MAKERS = (
    *(hmm, hmm_poisson, hmm_gaussian, hmm_previous_state, hmm_second_order, hmm_factorial, hmm_time_varying),
    *(hmm_sequences, hmm_concatenated, diagnosis, ldpc, convolutional, turbo, ising, denoising),
    *(affinity_propagation, matching, probit_labellers, probit_pools),
)
EXAMPLES = {"sprinkler": lambda rng, n: {"wet": True}} | {maker.__name__: maker for maker in MAKERS}
