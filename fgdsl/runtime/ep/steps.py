"""Step control for a fixed-point iteration: how far to go, when to give way, and when to stop."""

from __future__ import annotations

import math
from typing import Generic, TypeVar

import numpy as np
from scipy.linalg import lapack

from fgdsl.arrays import Floats

State = TypeVar("State")

ROUNDING = 1e-13  # a step this small says nothing about the rate
SLOWEST_RATE = 0.99

LEAST_SHARE, NEARLY_WHOLE = 1 / 64, 0.9
DEPTH = 8  # past steps that an extrapolation combines
SHALLOW_DEPTH, LONG_PLATE = 3, 1 << 18  # to spare memory
RIDGE = 1e-10
_RIDGES = [1 + RIDGE * np.eye(count) for count in range(DEPTH + 1)]

HINDRANCES = 4  # steps in a row cut short by an improper belief
NEARLY_THERE = 1e-3  # deviations
LAST_RETRY = 100  # the sweep after which a larger share is no longer tried
FINEST_GAP = 0.2  # between a share that converges and one that does not


def remaining_error(steps: list[float], caution: float = 0.0) -> float:
    """What is left after the last step if they go on shrinking as they did, but at least `caution` times that step."""
    if steps[-1] < ROUNDING:
        return 0.0
    rate = min(steps[-1] / steps[-2], SLOWEST_RATE) if len(steps) > 1 and steps[-2] else SLOWEST_RATE
    return steps[-1] * max(rate / (1 - rate), caution)


class Mixer:
    """Damping that adapts to overshoot, and Anderson's extrapolation once the iteration is nearly linear."""

    def __init__(self) -> None:
        self.share = 1.0  # of the way to the target that a plain step goes
        self._last: tuple[Floats, Floats, Floats] | None = None
        self._history: Floats | None = None  # differences of successive targets, and of successive residuals
        self._count = 0

    def shorten(self) -> None:
        self.share, self._count = max(self.share / 2, LEAST_SHARE), 0

    def forget(self) -> None:
        """After an extrapolation was declined. The steps behind it would go on to mislead, and the rest would creep."""
        self._count = 0

    def extrapolated(self, sites: Floats, target: Floats, residual: Floats, linear: bool) -> Floats | None:
        """The mix of the recent targets whose residuals cancel best. `linear` says that the last step was short."""
        last, self._last = self._last, (sites, target, residual)
        if last is not None and not (linear and self._count):
            self._adapt(residual, last[2])
        if last is None or not linear:
            self._count = 0
            return None
        if self._history is None:
            self._history = np.empty((2, DEPTH if target.size < LONG_PLATE else SHALLOW_DEPTH, target.size))
        slot, self._count = self._count % self._history.shape[1], self._count + 1
        target = self._damped(sites, target)
        np.subtract(target.ravel(), self._damped(last[0], last[1]).ravel(), out=self._history[0, slot])
        np.subtract(residual, last[2], out=self._history[1, slot])
        targets, residuals = self._history[0, : self._count], self._history[1, : self._count]
        products = residuals.dot(residuals.T)
        products *= _RIDGES[len(products)]
        _, weights, failed = lapack.dposv(products, residuals.dot(residual))
        if failed:
            self._count = 0
            return None
        return target - weights.dot(targets).reshape(target.shape)

    def _damped(self, sites: Floats, target: Floats) -> Floats:
        """Where whole steps overshoot, so does an extrapolation from them."""
        return target if self.share > NEARLY_WHOLE else sites + self.share * (target - sites)

    def _adapt(self, residual: Floats, before: Floats) -> None:
        """Move towards the share at which the residual, along the one before, would have vanished."""
        if (size := float(before.dot(before))) > 0:
            rate = min(max(float(residual.dot(before)) / size, -1.0), 0.5)
            self.share = min(max(self.share / (1 - rate), LEAST_SHARE), 1.0)


class Fallback(Generic[State]):
    """The search for the largest share of the negative precisions under which the iteration converges.

    The share halves until it does. From there the whole is tried again, since often only the path was at fault, and
    then the gap is bisected.
    """

    def __init__(self, share: float, patience: int) -> None:
        self.share, self._patience = share, patience
        self.resume: State | None = None  # where to go on from, once some share has worked
        self._good, self._bad = 0.0, math.inf
        self._smallest, self._waited, self._hindered = math.inf, 0, 0

    def review(self, state: State, step: float, hindered: bool, precisions: Floats, sweeps: int) -> bool:
        """Whether the share has changed after this step towards sites with these `precisions`."""
        progress = step < 0.7 * self._smallest or step < NEARLY_THERE**2
        self._smallest, self._waited = (step, 0) if progress else (self._smallest, self._waited + 1)
        self._hindered = self._hindered + 1 if hindered else 0
        if (self._waited >= self._patience or self._hindered >= HINDRANCES) and (precisions < 0).any():
            if self.resume is not None and self.share > self._good:
                self._bad = self.share
                return self._change(self._next_try(sweeps))
            self.resume = None
            return self._change(self.share / 2 if self.share > 0.3 else 0.0)
        if self.share < 1 and step < NEARLY_THERE:
            self._good, self.resume = self.share, state
            return self._change(self._next_try(sweeps))
        return False

    def _next_try(self, sweeps: int) -> float:
        if sweeps > LAST_RETRY or self._bad - self._good < FINEST_GAP:
            return self._good
        return min((self._good + self._bad) / 2, 1.0)

    def _change(self, share: float) -> bool:
        if share == self.share:
            return False
        self.share, self._smallest, self._waited, self._hindered = share, math.inf, 0, 0
        return True
