"""Plain MCMC samplers, written apart from fgdsl, for the models in models/ that have priors on their parameters.

Each is a generator of draws, as dicts, from the model's data.
"""

import numpy as np
from scipy import special, stats


def _gaussian(rng, precision, weighted_mean):
    root = np.linalg.cholesky(precision)
    white = np.linalg.solve(root, weighted_mean[..., None]) + rng.standard_normal((*weighted_mean.shape, 1))
    return np.linalg.solve(root.mT, white)[..., 0]


def _dirichlet(rng, counts):
    gammas = rng.gamma(counts)
    return gammas / gammas.sum(axis=-1, keepdims=True)


def _categorical(rng, logs):
    return np.argmax(logs + rng.gumbel(size=logs.shape), axis=-1)


def _precision(rng, errors):
    """Under a Gamma(1, 1) prior."""
    return rng.gamma(1 + errors.size / 2) / (1 + np.sum(errors**2) / 2)


def _metropolis(rng, values, step, log_weights):
    """One move of each of several conditionally independent values."""
    proposed = values + step * rng.standard_normal(np.shape(values))
    gain = log_weights(proposed) - log_weights(values)
    return np.where(np.log(rng.random(np.shape(gain))) < gain, proposed, values)


def ab_test(rng, nA, nB, kA, kB):
    while True:
        a, b = rng.beta(1 + kA, 1 + nA - kA), rng.beta(1 + kB, 1 + nB - kB)
        yield {"pA": a, "pB": b}


def regression_unknown_noise(rng, x, y, S):
    tau = 1.0
    while True:
        beta = _gaussian(rng, np.eye(x.shape[1]) / S + tau * x.T @ x, tau * y @ x)
        tau = _precision(rng, y - x @ beta)
        yield {"beta": beta, "tau": tau}


def missing_covariate(rng, x, y):
    missing, x, tau, eye = np.isnan(x), np.nan_to_num(x), 1.0, np.eye(x.shape[1])
    while True:
        beta = _gaussian(rng, eye / 10 + tau * x.T @ x, tau * y @ x)
        tau = _precision(rng, y - x @ beta)
        rest, slopes = y - np.where(missing, 0, x) @ beta, missing * beta
        drawn = _gaussian(rng, eye + tau * slopes[:, :, None] * slopes[:, None], tau * slopes * rest[:, None])
        x = np.where(missing, drawn, x)
        yield {"beta": beta, "tau": tau, "x": x}


def eight_schools(rng, y, se):
    def log_weight(log_tau):
        spread = np.sqrt(np.exp(2 * log_tau) + se**2)
        return 2 * log_tau - np.exp(log_tau) / 2 - np.sum(np.log(spread) + ((y - mu) / spread) ** 2 / 2)

    mu, log_tau = 0.0, 1.0
    while True:
        log_tau = _metropolis(rng, log_tau, 1.5, log_weight)
        tau = np.exp(log_tau)
        weights = 1 / (tau**2 + se**2)
        mu = rng.normal(weights @ y / (total := weights.sum() + 1 / 25), total**-0.5)
        yield {"tau": tau, "mu": mu, "theta": rng.normal(mu + tau**2 * weights * (y - mu), tau * se * weights**0.5)}


def unknown_flip_rate(rng, x, y, S):
    def log_weight(free):
        alpha, beta = special.expit(free[0]), free[1:]
        likelihood = np.log(alpha + (1 - 2 * alpha) * special.ndtr((2 * y - 1) * (x @ beta))).sum()
        return likelihood + np.log(alpha) + 4 * np.log1p(-alpha) - beta @ beta / (2 * S)

    free = np.array([-2.0, 1, -1])
    while True:
        for _ in range(5):
            free = _metropolis(rng, free, rng.choice([0.15, 0.5]), log_weight)
        if np.log(rng.random()) < log_weight(-free) - log_weight(free):  # the mode in which most labels are wrong
            free = -free
        yield {"alpha": special.expit(free[0]), "beta": free[1:]}


def crowd_labels(rng, item, worker, label, K, prior):
    votes = np.zeros((item.max() + 1, K))
    np.add.at(votes, (item, label), 1)
    truth = votes.argmax(axis=1)
    while True:
        counts = np.tile(prior, (worker.max() + 1, 1, 1))
        np.add.at(counts, (worker, truth[item], label), 1)
        confusion, prevalence = _dirichlet(rng, counts), _dirichlet(rng, 1.0 + np.bincount(truth, minlength=K))
        logs = np.tile(np.log(prevalence), (len(truth), 1))
        np.add.at(logs, item, np.log(confusion[worker, :, label]))
        truth = _categorical(rng, logs)
        yield {"prevalence": prevalence, "confusion": confusion, "truth": special.softmax(logs, axis=1)}


def bayesian_mixture(rng, y, K, m0, V0, nu, W0, start):
    mu, W, prior = start["mu"].mean, start["W"].mean, np.linalg.inv(V0)
    w = np.ones(K) / K
    while True:
        errors = y[:, None] - mu
        logs = np.log(w) + (np.linalg.slogdet(W)[1] - np.vecdot(errors, np.matvec(W, errors))) / 2
        members = np.eye(K)[_categorical(rng, logs)]
        counts, squares = members.sum(axis=0), np.einsum("nk,nki,nkj->kij", members, errors, errors)
        scales = np.linalg.inv(np.linalg.inv(W0) + squares)
        W = np.array(
            [stats.wishart.rvs(nu + n, scale, random_state=rng) for n, scale in zip(counts, scales, strict=True)]
        )
        mu = _gaussian(rng, prior + counts[:, None, None] * W, prior @ m0 + np.matvec(W, members.T @ y))
        w = _dirichlet(rng, 1 + counts)
        yield {"w": w, "mu": mu, "W": W, "c": special.softmax(logs, axis=1)}


def bayesian_hmm(rng, y, K, start):
    """Every second state is drawn at once, given its neighbours."""
    s, rate = start["s"].probs.argmax(axis=1), start["rate"].mean
    while True:
        counts = np.ones((K, K))
        np.add.at(counts, (s[:-1], s[1:]), 1)
        A, p0 = _dirichlet(rng, counts), _dirichlet(rng, 1 + np.eye(K)[s[0]])
        rate = rng.gamma(2 + np.bincount(s, y, K)) / (0.1 + np.bincount(s, minlength=K))
        for parity in (0, 1, 0, 1):
            before, after = np.vstack([p0, A[s[:-1]]]), np.vstack([A.T[s[1:]], np.ones(K)])
            logs = np.log(before * after) + y[:, None] * np.log(rate) - rate
            s[parity::2] = _categorical(rng, logs[parity::2])
        yield {"A": A, "rate": rate, "s": special.softmax(logs, axis=1)}


def item_response(rng, person, item, y):
    def fit(along, theta, a, b):
        return np.bincount(along, special.log_expit((2 * y - 1) * a[item] * (theta[person] - b[item])))

    theta, a, b = np.zeros(person.max() + 1), np.ones(item.max() + 1), np.zeros(item.max() + 1)
    while True:
        theta = _metropolis(rng, theta, 1.3, lambda new, a=a, b=b: fit(person, new, a, b) - new**2 / 2)
        a = _metropolis(rng, a, 0.4, lambda new, theta=theta, b=b: fit(item, theta, new, b) - 2 * (new - 1) ** 2)
        b = _metropolis(rng, b, 0.4, lambda new, theta=theta, a=a: fit(item, theta, a, new) - new**2 / 2)
        yield {"theta": theta, "a": a, "b": b}


def probabilistic_pca(rng, y, K):
    """The means are drawn with the scores integrated out. Rotations leave only these quantities defined."""
    missing, (rows, columns) = np.isnan(y), y.shape
    y, tau, W = np.where(missing, np.nanmean(y, axis=0), y), 1.0, rng.normal(size=(columns, K))
    while True:
        inverse = np.linalg.inv(W @ W.T + np.eye(columns) / tau)
        mu = _gaussian(rng, np.eye(columns) / 100 + rows * inverse, inverse @ y.sum(axis=0))
        z = _gaussian(rng, np.eye(K) + tau * W.T @ W, tau * (y - mu) @ W)
        W = _gaussian(rng, np.eye(K) / 10 + tau * z.T @ z, tau * (y - mu).T @ z)
        tau = _precision(rng, y - mu - z @ W.T)
        y = np.where(missing, rng.normal(mu + z @ W.T, tau**-0.5), y)
        yield {"mu": mu, "tau": tau, "y": y}


def low_rank(rng, y, rank, r):
    """Rotations leave only the table defined."""

    def factors(values, seen, others):
        precisions = np.eye(rank) + np.einsum("ij,jk,jl->ikl", seen, others, others) / r
        noise = np.matvec(np.linalg.cholesky(precisions), rng.normal(size=(len(seen), rank)))
        return np.matvec(np.linalg.inv(precisions), values @ others / r + noise)

    seen, values, v = ~np.isnan(y), np.nan_to_num(y), rng.normal(size=(y.shape[1], rank))
    while True:
        u = factors(values, seen, v)
        v = factors(values.T, seen.T, u)
        yield {"y": np.where(seen, y, rng.normal(u @ v.T, r**0.5))}


def factor_analysis(rng, y):
    (rows, columns), mu = y.shape, y.mean(axis=0)
    loading, tau = np.ones((2, columns))
    while True:
        inverse = np.linalg.inv(np.outer(loading, loading) + np.diag(1 / tau))
        mu = _gaussian(rng, np.eye(columns) / 100 + rows * inverse, inverse @ y.sum(axis=0))
        z = rng.normal((y - mu) @ (tau * loading) / (precision := 1 + tau @ loading**2), precision**-0.5)
        loading = rng.normal((1 / 4 + tau * (z @ (y - mu))) / (precision := 1 / 4 + tau * (z @ z)), precision**-0.5)
        tau = rng.gamma(2 + rows / 2, 1 / (1 + np.sum((y - mu - np.outer(z, loading)) ** 2, axis=0) / 2))
        yield {"mu": mu, "loading": loading, "tau": tau, "z": z}
