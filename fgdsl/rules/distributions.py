"""The distributions of the language. Parameters and values broadcast against each other, and may be traced."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy import special

from fgdsl.arrays import Array, Floats, Shape, largest
from fgdsl.errors import DataError, InferenceError
from fgdsl.rules import normal, plates
from fgdsl.tracing import LOG_COMPLEMENT, LOG_DET, Traced, plain, statistic, xlog, xlog_complement

_LOG_FACTORIALS = special.gammaln(np.arange(256) + 1.0)


class Law:
    """What tables, sites and predictions ask of a distribution. One that chooses among states needs only a density."""

    def log_density(self, value: Any) -> Floats:
        raise NotImplementedError

    def moments(self) -> tuple[Any, Any]:
        """The mean and the variance."""
        raise InferenceError(f"{type(self).__name__} defines no moments(), which a prediction needs")

    def draw(self, rng: Generator, shape: Shape) -> Array:
        raise InferenceError(f"{type(self).__name__} defines no draw(rng, shape), which draws and intervals need")

    def covariance(self) -> Floats | None:
        """Along the last axis, where that is known."""
        return None

    def support(self) -> Array:
        """The values that it can take, where they are few."""
        raise NotImplementedError


@dataclass
class Certain(Law):
    value: Any

    def log_density(self, value: Any) -> Floats:
        return np.log(1.0 * (np.abs(value - self.value) <= 1e-12 * np.abs(value)))

    def moments(self) -> tuple[Any, Any]:
        return self.value, 0.0

    def draw(self, rng: Generator, shape: Shape) -> Array:
        return np.broadcast_to(self.value, shape)

    def covariance(self) -> Floats:
        return np.zeros((1, 1))

    def support(self) -> Array:
        return np.unique(self.value)


@dataclass
class Normal(Law):
    mean: Any
    noise: normal.Noise
    axes: int = 0  # a value has this many, over which the density is joint

    def log_density(self, value: Any) -> Floats:
        if isinstance(value, Traced):
            return normal.log_density(np.zeros(value.shape), self.mean - value, self.noise, self.axes)
        return normal.log_density(np.asarray(value, dtype=float), self.mean, self.noise, self.axes)

    def moments(self) -> tuple[Any, Any]:
        spread = self.noise.spread
        return self.mean, np.diagonal(spread, axis1=-2, axis2=-1) if self.noise.full else spread

    def draw(self, rng: Generator, shape: Shape) -> Array:
        white, spread = rng.standard_normal(shape), self.noise.spread
        return self.mean + (np.matvec(normal.root(spread), white) if self.noise.full else np.sqrt(spread) * white)

    def covariance(self) -> Floats:
        return normal.matrices(self.noise, np.broadcast_shapes(np.shape(self.mean), self.noise.spread.shape[-1:])[-1])


class Binary(Law):
    def draw(self, rng: Generator, shape: Shape) -> Array:
        return 1 * (rng.random(shape) < np.exp(self.log_density(1)))


@dataclass
class Bernoulli(Binary):
    p: Any

    def log_density(self, value: Any) -> Floats:
        return np.where(value, np.log(self.p), statistic(self.p, LOG_COMPLEMENT))


@dataclass
class Flip(Binary):
    """z, inverted with probability p."""

    z: Any
    p: Any

    def log_density(self, value: Any) -> Floats:
        return Bernoulli(self.p).log_density(value != self.z)


@dataclass
class Probit(Binary):
    """True with probability Φ(a)."""

    a: Any

    def log_density(self, value: Any) -> Floats:
        return special.log_ndtr((2 * value - 1) * self.a)


@dataclass
class Logit(Binary):
    """True with probability 1 / (1 + exp(−a))."""

    a: Any

    def log_density(self, value: Any) -> Floats:
        against = (1.0 - 2.0 * value) * self.a
        if largest(np.asarray(plain(against))) < 700:  # beyond it, exp overflows
            return -np.log1p(np.exp(against))
        return np.minimum(-against, 0) - np.log1p(np.exp(-np.abs(against)))


@dataclass
class Categorical(Law):
    p: Floats

    def log_density(self, value: Any) -> Floats:
        return np.log(plates.pick(self.p, 1, value))

    def draw(self, rng: Generator, shape: Shape) -> Array:
        totals = np.cumsum(self.p, axis=-1)
        return np.sum(totals <= rng.random((*shape, 1)) * totals[..., -1:], axis=-1)


def _log_factorial(count: Any) -> Floats:
    if isinstance(count, np.ndarray) and count.dtype.kind == "i" and not np.count_nonzero(count >> 8):
        return _LOG_FACTORIALS.take(count)
    return special.gammaln(count + 1.0)


@dataclass
class Poisson(Law):
    rate: Any

    def log_density(self, value: Any) -> Floats:
        return xlog(value, self.rate) - self.rate - _log_factorial(value)

    def moments(self) -> tuple[Any, Any]:
        return self.rate, self.rate

    def draw(self, rng: Generator, shape: Shape) -> Array:
        return rng.poisson(np.minimum(self.rate, 1e18), shape)


@dataclass
class LogPoisson(Law):
    """Poisson(exposure · exp(log_rate)), whose density does not overflow."""

    log_rate: Any
    exposure: Any = None

    @property
    def _log_mean(self) -> Any:
        return self.log_rate if self.exposure is None else self.log_rate + np.log(self.exposure)

    def log_density(self, value: Any) -> Floats:
        linear = (1.0 * value) * (log_mean := self._log_mean)
        if math.isnan(np.vdot(plain(linear), plain(linear))):  # no events at a rate of 0
            linear = np.where(value == 0, 0.0, linear)
        return linear - np.exp(log_mean) - _log_factorial(value)

    def moments(self) -> tuple[Any, Any]:
        return Poisson(np.exp(self._log_mean)).moments()

    def draw(self, rng: Generator, shape: Shape) -> Array:
        return Poisson(np.exp(self._log_mean)).draw(rng, shape)


@dataclass
class Binomial(Law):
    n: Any
    p: Any

    def log_density(self, value: Any) -> Floats:
        rest = np.maximum(self.n - value, 0)
        ways = np.where(value > self.n, -np.inf, _log_factorial(self.n) - _log_factorial(value) - _log_factorial(rest))
        return ways + xlog(value, self.p) + xlog_complement(rest, self.p)

    def moments(self) -> tuple[Any, Any]:
        return self.n * self.p, self.n * self.p * (1 - self.p)

    def draw(self, rng: Generator, shape: Shape) -> Array:
        return rng.binomial(np.asarray(self.n).astype(np.int64), self.p, shape)


@dataclass
class StudentT(Law):
    df: Any
    loc: Any
    scale: Any

    def log_density(self, value: Any) -> Floats:
        constant = special.betaln(self.df / 2, 0.5) + np.log(self.df) / 2 + np.log(self.scale)
        return -(self.df + 1) / 2 * np.log1p(((value - self.loc) / self.scale) ** 2 / self.df) - constant

    def moments(self) -> tuple[Any, Any]:
        return self.loc, self.scale**2 * np.divide(self.df, np.maximum(self.df - 2, 0))

    def draw(self, rng: Generator, shape: Shape) -> Array:
        return self.loc + self.scale * rng.standard_t(self.df, shape)


@dataclass
class Laplace(Law):
    loc: Any
    scale: Any

    def log_density(self, value: Any) -> Floats:
        return -np.abs(value - self.loc) / self.scale - np.log(2 * self.scale)

    def moments(self) -> tuple[Any, Any]:
        return self.loc, 2 * self.scale**2

    def draw(self, rng: Generator, shape: Shape) -> Array:
        return rng.laplace(self.loc, self.scale, shape)


@dataclass
class Beta(Law):
    a: Any
    b: Any

    def log_density(self, value: Any) -> Floats:
        inside = xlog(self.a - 1, value) + xlog_complement(self.b - 1, value) - special.betaln(self.a, self.b)
        return np.where((value < 0) | (value > 1), -np.inf, inside)

    def moments(self) -> tuple[Any, Any]:
        total = self.a + self.b
        return self.a / total, self.a * self.b / (total**2 * (total + 1))

    def draw(self, rng: Generator, shape: Shape) -> Array:
        return rng.beta(self.a, self.b, shape)


@dataclass
class Gamma(Law):
    shape: Any
    rate: Any

    def log_density(self, value: Any) -> Floats:
        constant = self.shape * np.log(self.rate) - special.gammaln(self.shape)
        return np.where(value < 0, -np.inf, xlog(self.shape - 1, value) - self.rate * value + constant)

    def moments(self) -> tuple[Any, Any]:
        return self.shape / self.rate, self.shape / self.rate**2

    def draw(self, rng: Generator, shape: Shape) -> Array:
        return rng.gamma(self.shape, 1 / self.rate, shape)


@dataclass
class Dirichlet(Law):
    a: Floats

    def log_density(self, value: Any) -> Floats:
        terms = xlog(self.a - 1, value) - special.gammaln(self.a)
        return terms.sum(axis=-1) + special.gammaln(self.a.sum(axis=-1))

    def moments(self) -> tuple[Any, Any]:
        return Beta(self.a, self.a.sum(axis=-1, keepdims=True) - self.a).moments()

    def draw(self, rng: Generator, shape: Shape) -> Array:
        gammas = rng.gamma(self.a, size=shape)
        return gammas / gammas.sum(axis=-1, keepdims=True)

    def covariance(self) -> Floats:
        total = self.a.sum(axis=-1, keepdims=True)
        mean = (self.a / total)[..., None]
        return mean * (np.eye(self.a.shape[-1]) - mean.mT) / (total[..., None] + 1)


@dataclass
class Wishart(Law):
    df: Any
    scale: Floats

    def log_density(self, value: Any) -> Floats:
        size = self.scale.shape[-1]
        if np.any(plain(self.df) <= size - 1):
            raise DataError(f"a Wishart over {size}×{size} matrices needs df > {size - 1}")
        gammas = sum(special.gammaln((self.df - n) / 2) + n / 2 * np.log(np.pi) for n in range(size))
        constant = self.df / 2 * statistic(2 * self.scale, LOG_DET) + gammas
        trace = np.sum(np.linalg.inv(self.scale) * value, axis=(-2, -1))
        return (self.df - size - 1) / 2 * statistic(value, LOG_DET) - trace / 2 - constant

    def moments(self) -> tuple[Any, Any]:
        df, diagonal = np.asarray(self.df)[..., None, None], np.diagonal(self.scale, axis1=-2, axis2=-1)
        return df * self.scale, df * (self.scale**2 + diagonal[..., None] * diagonal[..., None, :])

    def draw(self, rng: Generator, shape: Shape) -> Array:
        """By Bartlett's decomposition."""
        size = shape[-1]
        diagonal = np.sqrt(rng.chisquare(np.asarray(self.df)[..., None] - np.arange(size), shape[:-1]))
        factor = normal.root(self.scale) @ (
            np.tril(rng.standard_normal(shape), -1) + diagonal[..., None] * np.eye(size)
        )
        return factor @ factor.mT
