"""Where a fit begins. Discrete states that choose among parameters are told apart by a first guess."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import numpy as np

from fgdsl.arrays import Floats, Shape
from fgdsl.errors import Error
from fgdsl.regions.gaussian.linear import Variable
from fgdsl.tracing import plain

SAMPLE = 2000  # rows that are clustered
CLUSTERINGS = 3
CERTAINTY = 4.0  # the log odds that a guess gives its state
TRIAL_ITERATIONS = 20  # after which starts are compared
MOST_MIRRORS = 6
MARGIN = 0.01  # by which a later start must win


class Run(Protocol):
    def advance(self, iterations: int) -> Any: ...
    def merit(self) -> tuple[bool, float]:
        """Whether it is sound, and its log weight."""


R = TypeVar("R", bound=Run)


def best_of(first: R, begin: Callable[[Start], R], others: int, rng: np.random.Generator) -> R:
    """Among a run and short ones from so many other starts. One that fails is passed over."""
    best, top = first, first.merit()
    for number in range(1, others + 1):
        with suppress(Error, np.linalg.LinAlgError):
            (rival := begin(Start(number, rng))).advance(TRIAL_ITERATIONS)
            sound, objective = rival.merit()
            if (sound, objective - MARGIN) > top:
                best, top = rival, (sound, objective)
    return best


def mirrored(value: Floats) -> Iterator[Floats]:
    """The signs that reflect all of an array, and each of a few rows or columns."""
    yield np.array(-1.0)
    for axis in (axis for axis in (-1, -2) if value.ndim > 1 and 1 < value.shape[axis] <= MOST_MIRRORS):
        yield from (signs[(..., *[None] * (-1 - axis))] for signs in 1 - 2 * np.eye(value.shape[axis]))


class Starting:
    """What a program's `given` asks of its sweep about the start, if one is under way."""

    start: Start | None

    def guess(self, variable: Variable) -> Floats:
        """Values for a factor of a product, before any is remembered."""
        return (self.start or Start(0, np.random.default_rng(0))).values(variable)

    def seeded(
        self, key: str, log_weights: Any, ports: int, plate: Shape, data: Any = None, shared: Sequence[int] = ()
    ) -> Floats:
        """A table whose states choose among parameters; during a start, perhaps a guess in its place."""
        table = plain(log_weights)
        return self.start.table(key, table, ports, math.prod(plate), data, shared) if self.start else table


class Start:
    """Start 0 keeps to the given values and the priors. Each later one makes its own guesses."""

    def __init__(self, number: int, rng: np.random.Generator) -> None:
        self.number, self.rng = number, rng
        self.factors: dict[Variable, Floats] = {}  # the values guessed for products
        self.rows = 0  # of the tables whose states choose among parameters
        self.is_symmetric = False  # two states of one of them are alike, and would stay so
        self._guesses: dict[str, Floats] = {}

    def values(self, variable: Variable) -> Floats:
        """For a factor of a product: away from zero, where both factors would stay."""
        if variable not in self.factors:
            self.factors[variable] = 1 + 0.3 * self.rng.standard_normal(variable.shape)
        return self.factors[variable]

    def scaled(self, scale: float) -> Start:
        """The same start, with its factors of products so many times as large."""
        other = Start(self.number, self.rng)
        other.factors = {variable: scale * values for variable, values in self.factors.items()}
        return other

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
