"""Learned inputs. How an input is used decides its kind, which keeps it valid and knows its EM step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.rules import normal
from fgdsl.runtime import checks
from fgdsl.tracing import INVERSE, LOG, LOG_COMPLEMENT, LOG_DET, MEAN, Flow, Statistic

Messages = Mapping[Statistic, Flow]
Chart = Callable[[Any], Any]

FEW = 1e-10  # a weight below it is no evidence
FAINT = 0.1  # a message to a scale's log that is smaller comes from no whole observation
FAR = 1e6  # a collapsing scale has moved further than this from its start
COLLAPSE = "is collapsing onto a few observations, where the evidence has no maximum; give it a prior."
VANISHED = 1e-28  # a share of its start
OFF_ZERO = 1e-8  # where a summand that was given as zero starts
LONGEST_LEAP = 5.0  # the factor by which extrapolation may change a scale


@dataclass
class Point:
    """With `differenced`, some use of it sends no messages, so the evidence itself is varied."""

    name: str
    start: Any
    differenced: bool = False

    def __post_init__(self) -> None:
        self.start = np.array(self.start, dtype=float)

    def step(self, value: Floats, messages: Messages) -> Floats | None:
        """The value that maximises the expected log weight, where that has a closed form."""
        raise NotImplementedError

    def free(self, value: Floats) -> Floats:
        """The coordinates in which steps are extrapolated."""
        return value

    def bound(self, free: Floats, near: Floats) -> Floats:
        """The reverse of `free`."""
        return free

    def scale(self, value: Floats, messages: Messages) -> Any:
        """Standard errors per unit of `free`."""
        raise NotImplementedError

    def squared_slope(self, value: Floats, step: Floats, messages: Messages) -> float:
        return float(np.sum(((self.free(step) - self.free(value)) * self.scale(value, messages)) ** 2))

    def chart(self, value: Floats, messages: Messages) -> Chart:
        """Valid values as a function of free numbers, 0 at `value` and with a curvature of about 1 at most."""
        raise NotImplementedError

    def nudged(self, value: Floats, rng: np.random.Generator) -> Floats | None:
        """Another start, if it has kept a symmetry that may hold it on a saddle."""
        return None

    def collapsed(self, value: Floats, messages: Messages) -> Any:
        """Which of its numbers or matrices make the evidence grow without bound from here."""
        return np.False_


class Real(Point):
    def step(self, value: Floats, messages: Messages) -> Floats | None:
        if messages.keys() != {MEAN} or (flow := messages[MEAN]).weight is None:
            return None
        return value + _ratio(flow.pull, flow.weight, 0.0)

    def scale(self, value: Floats, messages: Messages) -> Any:
        return np.sqrt(messages[MEAN].weight) if MEAN in messages and messages[MEAN].weight is not None else 0.0

    def squared_slope(self, value: Floats, step: Floats, messages: Messages) -> float:
        """Not from the step, which may be only nearly in closed form."""
        return float(np.sum(_ratio(messages[MEAN].slope ** 2, messages[MEAN].weight, 0.0)))

    def chart(self, value: Floats, messages: Messages) -> Chart:
        weight = messages[MEAN].weight if MEAN in messages else None
        rough = np.full(value.shape, 0.1 * (np.abs(value).max(initial=0) or 1))
        scale = rough if weight is None else _ratio(1, np.sqrt(weight), rough)
        return lambda z: value + scale * z

    def nudged(self, value: Floats, rng: np.random.Generator) -> Floats | None:
        """If it is all zero, or its columns are alike."""
        if not value.size or (value.any() and not (_is_deficient(value) and _is_deficient(self.start))):
            return None
        return value + 0.1 * (np.abs(value).max() or 1) * rng.standard_normal(value.shape)


class Positive(Point):
    """Variances, deviations, precisions, rates and scales. A zero stays zero."""

    def step(self, value: Floats, messages: Messages) -> Floats | None:
        powers = [statistic for statistic in messages if statistic != LOG]
        if LOG not in messages or len(powers) != 1 or powers[0].kind != "power":
            return None
        scale, power = -powers[0].power * messages[powers[0]].slope, powers[0].power
        count = messages[LOG].slope
        informed = (value > 0) & (np.abs(count if power != 1 else scale) + np.abs(count) > FEW)
        return np.where(informed, (count / scale) ** (1 / power), value)

    def free(self, value: Floats) -> Floats:
        return np.log(np.where(value > 0, value, 1))

    def bound(self, free: Floats, near: Floats) -> Floats:
        return near * np.exp(free - self.free(near)).clip(1 / LONGEST_LEAP, LONGEST_LEAP)

    def scale(self, value: Floats, messages: Messages) -> Any:
        return np.sqrt(np.abs(_slope(messages, LOG)))

    def is_faint(self, messages: Messages) -> Any:
        """Whether the data see less than one case of it, as of a variance near zero."""
        return ~(np.abs(_slope(messages, LOG)) > FAINT)

    def chart(self, value: Floats, messages: Messages) -> Chart:
        """A square where the curvature is known, since that reaches a maximum at zero as quickly as any other."""
        if LOG not in messages or not np.isfinite(messages[LOG].slope).all():
            return lambda z: value * np.exp(z / 2)
        scale = _deviation(np.abs(messages[LOG].slope))
        return lambda z: value * (1 + scale * z) ** 2

    def collapsed(self, value: Floats, messages: Messages) -> Any:
        """Observations drive it on, far from its start; or it has come down to the rounding of their squares."""
        vanished = (value <= self.start * VANISHED) & (self.start != 0)
        if (step := self.step(value, messages)) is None:
            return vanished & ~(self.is_faint(messages) & (LOG in messages))
        is_spread, is_seen = messages[LOG].slope < 0, ~self.is_faint(messages)
        falls, rises = (step < value / 2) & (value < self.start / FAR), (step > 2 * value) & (value > self.start * FAR)
        return is_seen & np.where(is_spread, falls | vanished, rises | (value * VANISHED > self.start))


class Probability(Point):
    def step(self, value: Floats, messages: Messages) -> Floats | None:
        if not messages.keys() <= {LOG, LOG_COMPLEMENT}:
            return None
        return _ratio(_slope(messages, LOG), self._total(messages), value)

    def _total(self, messages: Messages) -> Any:
        return _slope(messages, LOG) + _slope(messages, LOG_COMPLEMENT)

    def free(self, value: Floats) -> Floats:
        return np.arcsin(np.sqrt(value.clip(0, 1)))

    def bound(self, free: Floats, near: Floats) -> Floats:
        return np.sin(free) ** 2

    def scale(self, value: Floats, messages: Messages) -> Any:
        return 1 / _deviation(self._total(messages))

    def chart(self, value: Floats, messages: Messages) -> Chart:
        angle, scale = self.free(value), _deviation(self._total(messages)) * (value % 1 != 0)
        return lambda z: np.sin(angle + scale * z) ** 2


class Simplex(Point):
    """Probabilities along the last axis. A zero stays zero."""

    def __post_init__(self) -> None:
        self.start = checks.require("simplex", np.array(self.start, dtype=float), self.name)

    def _counts(self, value: Floats, messages: Messages) -> Floats:
        return _slope(messages, LOG) + value * _slope(messages, MEAN)

    def step(self, value: Floats, messages: Messages) -> Floats | None:
        counts = self._counts(value, messages)
        closed = messages.keys() <= {LOG, MEAN} and counts.min(initial=0) >= 0
        return _ratio(counts, counts.sum(axis=-1, keepdims=True), value) if closed else None

    def free(self, value: Floats) -> Floats:
        return np.sqrt(value)

    def bound(self, free: Any, near: Floats) -> Any:
        squares = free**2
        return squares / squares.sum(axis=-1, keepdims=True)

    def scale(self, value: Floats, messages: Messages) -> Any:
        return 1 / _deviation(self._counts(value, messages).sum(axis=-1, keepdims=True))

    def chart(self, value: Floats, messages: Messages) -> Chart:
        unit = (value > 0) / self.scale(value, messages)
        return lambda z: self.bound(self.free(value) + unit * z, value)


class Definite(Point):
    """Covariance and precision matrices along the last two axes. Their rank stays as it is."""

    def step(self, value: Floats, messages: Messages) -> Floats | None:
        if messages.keys() not in ({LOG_DET, INVERSE}, {LOG_DET, MEAN}):
            return None
        count = messages[LOG_DET].slope[..., None, None]
        if INVERSE in messages:
            squares = -messages[INVERSE].slope
            return _ratio((squares + squares.mT) / 2, -count, value)
        squares = -messages[MEAN].slope
        return np.asarray(np.linalg.inv(_ratio((squares + squares.mT) / 2, count, np.linalg.inv(value))), float)

    def scale(self, value: Floats, messages: Messages) -> Any:
        inverse = np.sqrt(np.linalg.pinv(value, hermitian=True).diagonal(0, -2, -1).clip(0))
        count = np.asarray(np.abs(_slope(messages, LOG_DET)))
        return np.sqrt(count)[..., None, None] * inverse[..., None] * inverse[..., None, :]

    def chart(self, value: Floats, messages: Messages) -> Chart:
        root, scale = normal.root(value), np.asarray(_deviation(np.abs(_slope(messages, LOG_DET))))[..., None, None]

        def at(z: Any) -> Any:
            factor = root + root @ (scale * z)
            return factor @ factor.swapaxes(-1, -2)

        return at

    def collapsed(self, value: Floats, messages: Messages) -> Any:
        try:
            step = self.step(value, messages)
        except np.linalg.LinAlgError:
            return np.ones(value.shape[:-2], bool)
        if step is None or not np.isfinite(step).all():
            return np.zeros(value.shape[:-2], bool)
        then, now, next_ = (np.linalg.slogdet(matrix)[1] for matrix in (self.start, value, step))
        return (np.abs(next_ - now) > 1) & (np.abs(now - then) > np.log(FAR))


def factor(name: str, start: Any, differenced: bool = False) -> Point:
    """A factor or divisor in a spread. It is kept positive if it starts so."""
    return (Positive if np.any(start) and np.all(np.greater_equal(start, 0)) else Real)(name, start, differenced)


def summand(name: str, start: Any, differenced: bool = False) -> Point:
    """A summand of a variance. Below zero, it could cancel the rest and make one observation certain."""
    return factor(name, start if np.any(start) else np.full(np.shape(start), OFF_ZERO), differenced)


def _is_deficient(matrix: Floats) -> bool:
    return matrix.ndim == 2 and np.linalg.matrix_rank(matrix, rtol=1e-5) < min(matrix.shape)


def _slope(messages: Messages, statistic: Statistic) -> Any:
    return messages[statistic].slope if statistic in messages else 0.0


def _ratio(top: Any, bottom: Any, otherwise: Any) -> Floats:
    return np.where(bottom <= FEW * FEW, otherwise, np.divide(top, bottom))


def _deviation(count: Any) -> Any:
    """Of the square root of a share that was estimated from this many cases."""
    return 0.5 / np.sqrt(np.fmax(count, 1))
