"""Independent answers for models in the language: one dense joint Gaussian, and textbook EP by quadrature on it.

A random array is held with one more axis: its mean, and then its loadings on independent standard normals.
"""

import numpy as np
from scipy import stats

SOURCES = 500


class Joint:
    def __init__(self):
        self.used = 1
        self.seen, self.times = [np.zeros((0, SOURCES))], [np.zeros(0)]

    def normal(self, spread, *plate):
        """Noise of this variance, or vectors of this covariance."""
        if np.ndim(spread) < 2:
            return np.sqrt(spread)[..., None] * self.normal(np.eye(1), *plate)[..., 0, :]
        shape = (*plate, len(spread))
        units = np.eye(np.prod(shape), SOURCES, self.used).reshape(*shape, SOURCES)
        self.used += np.prod(shape)
        assert self.used <= SOURCES
        return np.linalg.cholesky(spread) @ units

    def observe(self, random, value, time=0):
        """By default at no particular time."""
        known = ~np.isnan(value)
        self.seen.append((random - constant(value))[known])
        self.times.append(np.broadcast_to(time, value.shape)[known])

    def given(self, until=np.inf):
        """The sources' mean and a root of their covariance, and the log evidence."""
        rows = np.concatenate(self.seen)[np.concatenate(self.times) <= until]
        left, scales, right = np.linalg.svd(rows[:, 1 : self.used])
        surprise = left.T @ rows[:, 0] / scales
        log_evidence = stats.norm.logpdf(surprise).sum() - np.log(scales).sum()
        return -surprise @ right[: len(rows)], right[len(rows) :].T, log_evidence

    def moments(self, random, until=np.inf):
        """The means, and the covariances along the last axis."""
        mean, root, _ = self.given(until)
        loadings = random[..., 1 : self.used]
        spread = np.atleast_2d(loadings @ root)
        return random[..., 0] + loadings @ mean, spread @ spread.mT


def constant(value):
    return np.multiply.outer(value, np.eye(SOURCES)[0])


def tilted(mean, var, likelihood):
    """The log normaliser, mean and variance of a Gaussian times a function, by the trapezoid rule."""
    standard = np.linspace(-10, 10, 401)
    u = mean + np.sqrt(var) * standard
    weights = np.exp(-(standard**2) / 2) / np.sqrt(2 * np.pi) * likelihood(u)
    total, first, second = np.trapezoid([weights, weights * u, weights * u**2], standard)
    return np.log(total), first / total, second / total - (first / total) ** 2


def propagate(joint, projections, likelihoods):
    """EP, one site at a time, on a joint with no observations. Gives the sources' moments and the log evidence."""
    rows = projections[:, 1 : joint.used]
    mean, cov = np.zeros(joint.used - 1), np.eye(joint.used - 1)
    sites, scales = np.zeros((len(rows), 2)), np.zeros(len(rows))
    for _ in range(100):
        before = sites.copy()
        for n, (row, likelihood) in enumerate(zip(rows, likelihoods, strict=True)):
            link = cov @ row
            centre, var = row @ mean, row @ link
            precision, weighted_mean = np.array([1, centre]) / var - sites[n]
            log_total, new_centre, new_var = tilted(weighted_mean / precision, 1 / precision, likelihood)
            sites[n] = np.array([1, new_centre]) / new_var - [precision, weighted_mean]
            growth = np.log(new_var * precision) + new_centre**2 / new_var - weighted_mean**2 / precision
            scales[n] = log_total - growth / 2
            mean, cov = mean + link * (new_centre - centre) / var, cov + np.outer(link, link) * (new_var - var) / var**2
        if np.abs(sites - before).max() < 1e-8:
            return mean, cov, scales.sum() + (np.linalg.slogdet(cov)[1] + sites[:, 1] @ rows @ mean) / 2
    raise AssertionError("the oracle did not converge")
