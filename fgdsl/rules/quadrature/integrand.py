"""What the quadrature rules integrate: a function of one real under a Gaussian, one of each per row."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import EPSILON, Floats, Integers, Mask, smallest

Rows = slice | Integers
PINPOINT = 1e-8  # a deviation, relative to 1 + |mean|


class Integrand(NamedTuple):
    """`function(u, *parameters)` under N(mean, sd²). Every array has the rows first."""

    function: Callable[..., Any]
    parameters: tuple[Any, ...]
    mean: Floats
    sd: Floats
    cuts: Floats  # (m, C)

    @property
    def size(self) -> int:
        return len(self.mean)

    def take(self, rows: Rows) -> Integrand:
        parameters = tuple(p[rows] if np.ndim(p) and len(p) == self.size else p for p in self.parameters)
        return Integrand(self.function, parameters, self.mean[rows], self.sd[rows], self.cuts[rows])

    def chunks(self, size: int) -> Iterator[tuple[slice, Integrand]]:
        for start in range(0, self.size, size):
            rows = slice(start, start + size)
            yield rows, self if self.size <= size else self.take(rows)

    def at(self, u: Floats) -> Floats:
        """The function's values at `u` (Q, m). They may share memory with its inputs."""
        return filled(self.function(u, *self.parameters), u)

    def points(self, scores: Floats) -> Floats:
        """The points `scores` (Q,) deviations from each mean: (Q, m)."""
        points = scores[:, None] * self.sd
        points += self.mean
        return points

    def clearly_uncertain(self) -> bool:
        """A quick test that no Gaussian is within `PINPOINT` of a single point."""
        return smallest(self.sd) > PINPOINT * (1 + math.sqrt(self.mean.dot(self.mean)))

    def certain(self) -> Mask:
        """The rows whose Gaussian is a single point in floating point."""
        return self.sd <= 4 * EPSILON * np.abs(self.mean)


def filled(values: Any, u: Floats) -> Floats:
    """`values` as floats in the shape of `u`."""
    values = np.asarray(values, dtype=float)
    return values if values.shape == u.shape else np.broadcast_to(values, u.shape)
