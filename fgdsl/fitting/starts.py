"""Where a fit begins. Discrete states that choose among parameters are told apart by a first guess."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fgdsl.arrays import Floats, Shape
from fgdsl.regions.gaussian.linear import Variable

SAMPLE = 2000  # rows that are clustered
CLUSTERINGS = 3
CERTAINTY = 4.0  # the log odds that a guess gives its state


class Start:
    """Start 0 keeps to the given values and the priors. Each later one makes its own guesses."""

    def __init__(self, number: int, rng: np.random.Generator) -> None:
        self.number, self.rng = number, rng
        self.rows = 0  # of the tables whose states choose among parameters
        self.is_symmetric = False  # two states of one of them are alike, and would stay so
        self._guesses: dict[Hashable, Floats] = {}

    def values(self, variable: Variable) -> Floats:
        """For a factor of a product: away from zero, where both factors would stay."""
        if variable not in self._guesses:
            self._guesses[variable] = 1 + 0.3 * self.rng.standard_normal(variable.shape)
        return self._guesses[variable]

    def table(self, key: str, log_weights: Floats, ports: int, rows: int, data: Any, shared: Sequence[int]) -> Floats:
        """What stands in for a table during the first sweeps. The states do not vary along the `shared` axes."""
        states, plate = math.prod(log_weights.shape[:ports]), log_weights.shape[ports:]
        self.rows = max(self.rows, rows)
        if self.number == 0:
            sample = log_weights.reshape(states, -1)[:, :: max(1, math.prod(plate) // 200)]
            self.is_symmetric |= len(np.unique(sample.astype(np.float32), axis=0)) < states
            return log_weights
        if key not in self._guesses:
            guess = (
                self.rng.normal(size=(states, *plate)) if data is None else self._clusters(states, plate, data, shared)
            )
            self._guesses[key] = guess.reshape(log_weights.shape[:ports] + guess.shape[1:])
        return self._guesses[key] + np.where(log_weights == -np.inf, -np.inf, 0.0)

    def _clusters(self, states: int, plate: Shape, data: Any, shared: Sequence[int]) -> Floats:
        from scipy.cluster.vq import kmeans2, vq

        data = np.broadcast_to(data, plate + np.shape(data)[len(plate) :])
        kept = [length if axis not in shared else 1 for axis, length in enumerate(plate)]
        points = np.moveaxis(data, shared, range(-len(shared), 0)).reshape(math.prod(kept), -1).astype(float)
        if not points.size:
            return np.zeros((states, *kept))
        seen = ~np.isnan(points)
        points = np.where(seen, points - np.sum(points, axis=0, where=seen) / np.maximum(seen.sum(axis=0), 1), 0.0)
        points /= np.where(points.any(axis=0), points.std(axis=0), 1) if self.number % 2 == 0 else points.std() or 1
        sample = points[self.rng.integers(len(points), size=SAMPLE)]
        sample += 1e-6 * self.rng.standard_normal(sample.shape)  # there may be fewer distinct rows than states
        with warnings.catch_warnings(action="ignore"):  # of empty clusters
            found = [
                kmeans2(sample, states, 5, minit="++", seed=self.rng)[0]
                for _ in range(CLUSTERINGS if self.number < 3 else 1)
            ]
        centres = min(found, key=lambda centres: np.sum(vq(sample, centres)[1] ** 2))
        nearest = vq(points, centres[np.argsort(centres[:, 0])])[0]
        guess = 2 * CERTAINTY * (nearest == np.arange(states)[:, None]) * seen.any(axis=1)
        return guess.reshape(states, *kept) / math.prod(plate[axis] for axis in shared)
