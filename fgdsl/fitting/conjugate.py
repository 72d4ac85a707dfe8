"""Beliefs in parameters with a Gamma, Beta, Dirichlet or Wishart prior.

A belief is proportional to exp(Σ message · statistic), over the statistics for which messages arrived.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from fgdsl.arrays import Floats, Shape
from fgdsl.caching import cached_property
from fgdsl.errors import InferenceError
from fgdsl.rules import distributions, predict
from fgdsl.rules.predict import Estimate
from fgdsl.tracing import INVERSE, LOG, LOG_COMPLEMENT, LOG_DET, MEAN, Source, Statistic, Traced, plain

Messages = Mapping[Statistic, Floats]


class Belief:
    """With no messages it is some proper belief, under which those of the prior can be computed."""

    law: distributions.Law

    def __init__(self, name: str, shape: Shape, messages: Messages) -> None:
        self.name, self.shape, self.messages = name, shape, messages

    def expected(self, statistic: Statistic) -> Floats:
        raise NotImplementedError

    def at(self, uniforms: Floats) -> Floats:
        """The draws that uniform numbers (draws, *shape) stand for."""
        raise NotImplementedError

    def quantile(self, share: float) -> Floats:
        return self.at(np.full(self.shape, share))

    @cached_property
    def source(self) -> Source:
        return Source(lambda statistic: Traced(self.expected(statistic)))

    def entropy(self) -> float:
        return -float(np.sum(plain(self.law.log_density(self.source))))

    def estimate(self) -> Estimate:
        return predict.estimate(self.law, self.shape)._replace(quantile=self.quantile)

    def _count(self, statistic: Statistic) -> Floats:
        return self._positive(self.messages.get(statistic, np.zeros(self.shape)) + 1)

    def _positive(self, values: Any) -> Floats:
        if not np.all((values > 0) & (values < np.inf)):
            raise InferenceError(f"the posterior of {self.name} is improper")
        return values


class Beta(Belief):
    def __init__(self, name: str, shape: Shape, messages: Messages) -> None:
        super().__init__(name, shape, messages)
        self.a, self.b = self._count(LOG), self._count(LOG_COMPLEMENT)
        self.law = distributions.Beta(self.a, self.b)

    def expected(self, statistic: Statistic) -> Floats:
        if statistic == MEAN:
            return self.a / (self.a + self.b)
        return special.digamma({LOG: self.a, LOG_COMPLEMENT: self.b}[statistic]) - special.digamma(self.a + self.b)

    def at(self, uniforms: Floats) -> Floats:
        return special.betaincinv(self.a, self.b, uniforms)


class Dirichlet(Belief):
    def __init__(self, name: str, shape: Shape, messages: Messages) -> None:
        super().__init__(name, shape, messages)
        self.a = self._count(LOG)
        self.total = self.a.sum(axis=-1, keepdims=True)
        self.law = distributions.Dirichlet(self.a)

    def expected(self, statistic: Statistic) -> Floats:
        return self.a / self.total if statistic == MEAN else special.digamma(self.a) - special.digamma(self.total)

    def at(self, uniforms: Floats) -> Floats:
        gammas = np.maximum(special.gammaincinv(self.a, uniforms), np.finfo(float).tiny)
        return gammas / gammas.sum(axis=-1, keepdims=True)

    def quantile(self, share: float) -> Floats:
        return special.betaincinv(self.a, self.total - self.a, share) if self.shape[-1] > 1 else np.ones(self.shape)


class Scale(Belief):
    """A belief in positive numbers."""

    def log_deviation(self) -> Floats:
        """Of its log, by the expected curvature there."""
        return sum(-(s.power**2) * m * self.expected(s) for s, m in self.messages.items() if s != LOG) ** -0.5

    def widened(self, ratio: Floats) -> Scale:
        """With so many times the variance in its log."""
        messages = {statistic: message / ratio for statistic, message in self.messages.items()}
        return type(self)(self.name, self.shape, messages | {LOG: (self.messages.get(LOG, 0) + 1) / ratio - 1})


class Gamma(Scale):
    def __init__(self, name: str, shape: Shape, messages: Messages) -> None:
        super().__init__(name, shape, messages)
        self.a, self.rate = self._count(LOG), self._positive(-messages.get(MEAN, -np.ones(shape)))
        self.law = distributions.Gamma(self.a, self.rate)

    def expected(self, statistic: Statistic) -> Floats:
        if statistic == LOG:
            return special.digamma(self.a) - np.log(self.rate)
        power = statistic.power
        return np.where(self.a + power > 0, special.poch(self.a, power), np.inf) / self.rate**power

    def at(self, uniforms: Floats) -> Floats:
        return special.gammaincinv(self.a, uniforms) / self.rate


class TiltedGamma(Scale):
    """A Gamma variable that is also used as a variance or a deviation, by quadrature. Its log is log-concave."""

    _STEPS = 3 * np.sinh(np.linspace(-3.5, 3.5, 141))  # in deviations from the mode

    def __init__(self, name: str, shape: Shape, messages: Messages) -> None:
        super().__init__(name, shape, messages)
        self.order = messages.get(LOG, np.zeros(shape)) + 1
        self.scales = {s.power: m for s, m in messages.items() if s != LOG} or {1: -np.ones(shape)}
        low, high = np.full(shape, -150.0), np.full(shape, 150.0)
        for _ in range(45):
            mode = (low + high) / 2
            rising = self.order + self._powers(mode, 1) > 0
            low, high = np.where(rising, mode, low), np.where(rising, high, mode)
        steps = self._STEPS.reshape(-1, *[1] * len(shape))
        self.logs = np.clip(mode + steps / np.sqrt(self._positive(-self._powers(mode, 2))), -300, 300)
        self.log_density = self.order * self.logs + self._powers(self.logs, 0)
        log_weights = self.log_density + np.log(np.gradient(self.logs, axis=0, edge_order=2).clip(0))
        self.log_normaliser = special.logsumexp(log_weights, axis=0)
        self.weights = np.exp(log_weights - self.log_normaliser)

    def _powers(self, logs: Floats, derivative: int) -> Any:
        return sum(
            power**derivative * scale * np.exp(np.minimum(power * logs, 600)) for power, scale in self.scales.items()
        )

    def _average(self, values: Floats) -> Floats:
        return np.sum(self.weights * values, axis=0, where=self.weights > 0)

    def expected(self, statistic: Statistic) -> Floats:
        return self._average(self.logs if statistic == LOG else np.exp(statistic.power * self.logs))

    def entropy(self) -> float:
        return float(np.sum(self.log_normaliser - self._average(self.log_density - self.logs)))

    def at(self, uniforms: Floats) -> Floats:
        below, logs = np.cumsum(self.weights, axis=0) - self.weights / 2, np.empty(uniforms.shape)
        for place in np.ndindex(self.shape):
            logs[..., *place] = np.interp(uniforms[..., *place], below[:, *place], self.logs[:, *place])
        return np.exp(logs)

    def estimate(self) -> Estimate:
        mean = self.expected(MEAN)
        var = self._average((np.exp(self.logs) - mean) ** 2)
        return Estimate(mean, var, lambda: None, lambda rng: self.at(rng.random(self.shape)), self.quantile)


class Wishart(Belief):
    def __init__(self, name: str, shape: Shape, messages: Messages) -> None:
        super().__init__(name, shape, messages)
        size = shape[-1]
        self.df = self._positive(2 * messages.get(LOG_DET, np.ones(shape[:-2])) + 2) + size - 1
        half = -messages.get(MEAN, -np.broadcast_to(np.eye(size), shape))
        self.inverse_scale = half + half.mT
        self._positive(np.linalg.eigvalsh(self.inverse_scale))
        self.scale = np.asarray(np.linalg.inv(self.inverse_scale), float)
        self.law = distributions.Wishart(self.df, self.scale)

    def expected(self, statistic: Statistic) -> Floats:
        size = self.shape[-1]
        if statistic == LOG_DET:
            halves = (self.df[..., None] - np.arange(size)) / 2
            return special.digamma(halves).sum(axis=-1) + np.linalg.slogdet(2 * self.scale)[1]
        if statistic == INVERSE:
            return self.inverse_scale / np.maximum(self.df - size - 1, 1e-300)[..., None, None]
        return self.df[..., None, None] * self.scale

    def at(self, uniforms: Floats) -> Floats:
        return self.law.draw(np.random.default_rng(uniforms.view(np.uint32).ravel()[:8]), uniforms.shape)

    def estimate(self) -> Estimate:
        return predict.estimate(self.law, self.shape)


def draws(beliefs: Sequence[Belief], plate: Shape, count: int) -> list[Floats]:
    """Quasi-random draws from each belief, along an axis before those of `plate`."""
    from scipy.stats import qmc

    sizes = [int(np.prod(belief.shape)) for belief in beliefs]
    sampler = qmc.Sobol(sum(sizes), seed=0) if 0 < sum(sizes) <= 1000 else qmc.LatinHypercube(sum(sizes), seed=0)
    columns = np.split(sampler.random(count) + 2.0**-40, np.cumsum(sizes)[:-1], axis=1)
    found = [belief.at(own.reshape(count, *belief.shape).copy()) for belief, own in zip(beliefs, columns, strict=True)]
    return [each.reshape(count, *[1] * len(plate), *each.shape[1:]) for each in found]
