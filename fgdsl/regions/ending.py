"""The belief with which a step-by-step run ends, and from which another goes on.

It is arrays alone, so that it can be stored, and it lies outside `sequential` so that holding one needs no kernels.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from fgdsl.arrays import Floats, Integers, Mask
from fgdsl.rules import normal


@dataclass(frozen=True)
class Part:
    """The components of one series, before they were merged or resampled: the next run does that, as one run would."""

    places: dict[str, Integers]  # of each variable's elements in the next run: (axes, elements)
    log_weights: Floats  # (K,), of weights that add up to 1
    values: Floats  # (K, elements): points and means
    is_gaussian: Mask
    cov: Floats  # (K, Gaussian elements, the same)

    def chosen(self, count: int, rng: Generator) -> Integers:
        """Components in proportion to their weights, in a random order."""
        totals = np.cumsum(np.exp(self.log_weights))
        return rng.permutation(np.searchsorted(totals, (np.arange(count) + 1 - rng.random()) / count * totals[-1]))

    def drawn(self, chosen: Integers, rng: Generator) -> Floats:
        """Values of all elements, from each of these components."""
        values = self.values[chosen]
        if self.is_gaussian.any():
            white = rng.standard_normal((len(chosen), self.cov.shape[1]))
            values[:, self.is_gaussian] += np.matvec(normal.root(self.cov)[chosen], white)
        return values


@dataclass(frozen=True)
class Ending:
    parts: tuple[Part, ...]  # independent of each other
    window: int  # the steps of the next run that are old
    particles: int = 0
    drawn: tuple[str, ...] = ()  # the variables that the particles hold as points
    drift: float = 0.0  # the error variance that refreshed static points have gathered, as a share of their own
    generator: dict[str, Any] | None = None  # its state
    components: int = 0  # of a mixture that particles may not take over
    has_merged: bool = False
    misfits: float = 0.0  # how many of the `rows` so far a line has fitted badly
    rows: int = 0
