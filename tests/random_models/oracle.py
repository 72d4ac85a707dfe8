"""The answers of a model's scalar statements: every configuration of states, each with a dense Gaussian.

A value is an array over (configurations, points). The points are the origin and the unit vectors of the independent
standard noises, so that the values of an affine expression there give its coefficients.
"""

import graphlib
import math
import re

import numpy as np
from scipy import special, stats

MOST_CONFIGURATIONS = 3000
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
FUNCTIONS = {"ifelse": np.where, "exp": np.exp, "abs": np.abs}
CHANCES = {"Bernoulli": lambda p: p, "Logit": special.expit, "Probit": special.ndtr, "Flip": lambda z, p: abs(z - p)}


class Unsuitable(Exception):
    """The model is too large, circular, or has equations that are not independent."""


def variable_of(element):
    return element.partition("_")[0]


def in_order(scalars):
    defined = {s.name: s for s in scalars if s.name}
    reads = {
        name: sorted(set(re.findall(r"\w+", " ".join(s.arguments))) & defined.keys()) for name, s in defined.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(reads).static_order())
    except graphlib.CycleError:
        raise Unsuitable from None
    return [defined[name] for name in order] + [s for s in scalars if not s.name]


class Oracle:
    """The posterior given the evidence up to a step."""

    def __init__(self, model, until=math.inf):
        self.states = {v.name: v.states for v in model.variables}
        seen = dict(model.seen)
        for scalar in model.scalars:
            if scalar.name in seen and scalar.step > until:
                del seen[scalar.name]
        scalars = [s for s in in_order(model.scalars) if s.name or s.step <= until]
        free = [s for s in scalars if s.name and s.name not in seen and s.kind not in ("=", ">")]
        counted = {s.name: states for s in free if (states := self.states[variable_of(s.name)])}
        if math.prod(map(len, counted.values())) > MOST_CONFIGURATIONS:
            raise Unsuitable
        grids = np.meshgrid(*counted.values(), indexing="ij")
        self.values = seen | {name: grid.reshape(-1, 1) for name, grid in zip(counted, grids, strict=True)}
        noisy = [s.name for s in free if s.kind == "Normal"]
        self.noises = dict(zip(noisy, np.eye(len(noisy) + 1)[1:], strict=True))
        self.shape = (grids[0].size if grids else 1, len(noisy) + 1)
        self.seen, self.signs, self.unit = seen, set(), model.unit
        self.log_weights = {}  # of each statement
        self.rows = []  # affine expressions that are observed to be zero, each with the variance of its noise
        with np.errstate(divide="ignore"):
            for number, scalar in enumerate(scalars):
                self.log_weights[scalar.name or number] = self.add(scalar) + np.zeros((self.shape[0], 1))
        self.condition()

    def add(self, scalar):
        name, kind = scalar.name, scalar.kind
        arguments = [eval(code, FUNCTIONS, self.values) for code in scalar.arguments]
        states = name and self.states[variable_of(name)]
        if kind in ("=", ">") and name not in self.seen:
            self.values[name] = arguments[0]
            self.signs |= {name} if kind == ">" else set()
        elif kind == "=" and states:
            return np.log(1.0 * (arguments[0] == self.seen[name]))
        elif kind == "Normal" and name not in self.seen:
            self.values[name] = arguments[0] + np.sqrt(arguments[1]) * self.noises[name]
        elif kind in ("Normal", "="):
            self.rows.append((arguments[0] - self.seen[name], arguments[1] if kind == "Normal" else 0.0))
        elif kind in ("zero", "bell"):
            self.rows.append((arguments[0], float(kind == "bell")))
            return LOG_ROOT_TWO_PI * (kind == "bell")
        elif kind == "factor":
            return np.log(1.0 * arguments[0])
        elif kind == "Binomial":
            return stats.binom.logpmf(self.values[name], *arguments)
        elif kind != "in":
            p = arguments[0] if kind == "Categorical" else [1 - (q := CHANCES[kind](*arguments)), q]
            return np.log(sum((self.values[name] == state) * each for state, each in zip(states, p, strict=True)))
        return 0.0

    def affine(self, value):
        value = np.broadcast_to(value, self.shape).astype(float)
        return value[:, 0], value[:, 1:] - value[:, :1]

    def condition(self):
        count, noises, rows = self.shape[0], self.shape[1] - 1, len(self.rows)
        offsets, slopes = np.zeros((count, rows)), np.zeros((count, rows, noises))
        variances = np.zeros_like(offsets)
        for n, (row, variance) in enumerate(self.rows):
            (offsets[:, n], slopes[:, n]), variances[:, n] = self.affine(row), self.affine(variance)[0]
        design = np.concatenate([slopes, np.sqrt(variances)[..., None] * np.eye(rows)], axis=-1)
        basis, triangle = np.linalg.qr(design.mT, mode="complete")
        pivots = np.abs(np.diagonal(triangle, axis1=1, axis2=2))
        if (pivots < 1e-3 * np.linalg.norm(design, axis=-1) + 1e-6 * min(self.unit, 1)).any():
            raise Unsuitable
        white = np.linalg.solve(triangle[:, :rows].mT, offsets[..., None])[..., 0]
        self.mean, self.root = -np.matvec(basis[:, :noises, :rows], white), basis[:, :noises, rows:]
        fit = -np.vecdot(white, white) / 2 - np.log(pivots).sum(axis=-1) - LOG_ROOT_TWO_PI * rows
        self.log_joints = fit + sum(self.log_weights.values())[:, 0]
        self.is_possible = bool(self.log_joints.max() > -np.inf)
        if self.is_possible:
            self.log_evidence, self.weights = special.logsumexp(self.log_joints), special.softmax(self.log_joints)

    def moments_by_configuration(self, name):
        offset, slope = self.affine(self.values[name])
        mean, var = offset + np.vecdot(slope, self.mean), np.square(np.vecmat(slope, self.root)).sum(axis=-1)
        if name in self.signs:
            mean = special.ndtr(mean / np.sqrt(np.maximum(var, 1e-100)))
            var = mean * (1 - mean)
        return mean, var

    def covariance_of(self, one, other):
        means = [self.moments_by_configuration(name)[0] - self.moments(name)[0] for name in (one, other)]
        left, right = (np.vecmat(self.affine(self.values[name])[1], self.root) for name in (one, other))
        return self.weights @ (np.vecdot(left, right) + means[0] * means[1])

    def moments(self, name):
        means, variances = self.moments_by_configuration(name)
        mean = self.weights @ means
        return mean, self.weights @ (variances + (means - mean) ** 2)
