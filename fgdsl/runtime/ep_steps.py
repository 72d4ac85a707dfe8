"""Step control for a fixed-point iteration: how far to go, and when to stop."""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from fgdsl.arrays import Floats

ROUNDING = 1e-13  # a step this small says nothing about the rate
SLOWEST_RATE = 0.99
LEAST_SHARE = 1 / 32
DEPTH = 5  # past steps that an extrapolation combines
LONG_PLATE = 1 << 18  # beyond this many numbers, fewer past steps are kept
RIDGE = 1e-10


def remaining_error(steps: list[float]) -> float:
    """What is left after the last of these steps, if they go on shrinking as they did."""
    if steps[-1] < ROUNDING:
        return 0.0
    rate = min(steps[-1] / steps[-2], SLOWEST_RATE) if len(steps) > 1 and steps[-2] else SLOWEST_RATE
    return steps[-1] * rate / (1 - rate)


class Mixer:
    """Damping that adapts to overshoot, and Anderson's extrapolation once the iteration is nearly linear."""

    def __init__(self, size: int) -> None:
        self.share = 1.0
        self._depth = DEPTH if size < LONG_PLATE else 3
        self._history: Floats | None = None  # differences of successive targets and of successive scaled residuals
        self._count = 0
        self._last: tuple[Floats, Floats] | None = None

    def forget(self) -> None:
        self._count, self._last = 0, None

    def adapt(self, scaled: Floats) -> None:
        """Take the share at which the residual, along the previous one, would have vanished."""
        if self._last is not None and (size := self._last[1] @ self._last[1]) > 0:
            rate = min(float(scaled @ self._last[1] / size), 0.5)
            self.share = min(max(self.share / (1 - rate), self.share / 2, LEAST_SHARE), 1.0)

    def extrapolated(self, target: Floats, scaled: Floats, linear: bool) -> Floats | None:
        """The mix of the recent targets whose residuals cancel best. `linear` says that the last step was short."""
        last = self._last
        if last is None or not linear or not self._count:
            self.adapt(scaled)
        self._last = target, scaled
        if last is None or not linear:
            self._count = 0
            return None
        if self._history is None:
            self._history = np.empty((2, self._depth, len(target)))
        np.subtract(target, last[0], out=self._history[0, self._count % self._depth])
        np.subtract(scaled, last[1], out=self._history[1, self._count % self._depth])
        self._count += 1
        targets, residuals = self._history[:, : self._count]
        products = residuals @ residuals.T
        products.flat[:: len(products) + 1] *= 1 + RIDGE
        _, weights, failed = lapack.dposv(products, residuals @ scaled)
        if failed:
            self._count = 0
            return None
        return target - weights @ targets
