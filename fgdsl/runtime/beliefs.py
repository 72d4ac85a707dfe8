"""What a result holds for one variable."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from fgdsl.arrays import Array, Floats, Integers, Shape
from fgdsl.errors import Error, element
from fgdsl.rules import normal
from fgdsl.rules.distributions import Normal
from fgdsl.rules.messages import Marginal
from fgdsl.rules.predict import Estimate, draw_states
from fgdsl.runtime.axes import Along

MOST_DRAWS, FEWEST_DRAWS, DRAW_BUDGET = 10_000, 200, 30_000_000


class Belief:
    """Arrays have the plate's axes first."""

    mean: Floats
    var: Floats
    r_hat: Floats | None = None  # with `ess`, the effective sample size: after Gibbs sampling
    ess: Floats | None = None

    def __init__(self, shape: Shape, axes: Sequence[Along]) -> None:
        self.shape, self.along = shape, tuple(axes)

    @property
    def sd(self) -> Floats:
        return np.sqrt(self.var)

    @property
    def axes(self) -> list[tuple[str, Sequence[Any]]]:
        """Each axis's name, with its labels or else its positions."""
        return [
            (name, (labels or range(start + length))[start : start + length])
            for (name, labels, start), length in zip(self.along, self.shape, strict=True)
        ]

    @property
    def labels(self) -> list[Any] | None:
        """The labels along the first axis that has any."""
        return next((found for _, found in self.axes if isinstance(found, list)), None)

    def elements(self, name: str) -> Iterator[tuple[str, Shape]]:
        """The name and position of each element."""
        along = [labels for _, labels in self.axes]
        for position in np.ndindex(self.shape):
            yield element(name, (labels[n] for labels, n in zip(along, position, strict=True))), position


class Real(Belief):
    """The belief in real numbers or counts."""

    def __init__(self, belief: Marginal | Estimate, axes: Sequence[Along], vector: bool = False) -> None:
        super().__init__(np.shape(belief.mean), axes)
        self.mean, self.var = np.asarray(belief.mean)[()], np.asarray(belief.var)[()]
        self.estimate, self.vector = belief, vector

    @cached_property
    def cov(self) -> Floats:
        """The covariance within each vector, (..., d, d). For scalars it is the variance."""
        with np.errstate(all="ignore"):
            matrices = self.estimate.cov() if self.vector else self.var
        if matrices is None:
            raise Error("the covariances of this variable are not computed; its variances are in .var")
        return matrices

    def interval(self, level: float = 0.95) -> tuple[Floats, Floats]:
        """The lower and upper ends of the central interval that holds this share of each element's belief."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, not {level}")
        if quantile := getattr(self.estimate, "quantile", None):
            return quantile((1 - level) / 2), quantile((1 + level) / 2)
        draw = getattr(self.estimate, "draw", None)
        if draw is None:
            reach = special.ndtri((1 + level) / 2) * self.sd
            return self.mean - reach, self.mean + reach
        rng, count = np.random.default_rng(0), np.clip(DRAW_BUDGET // max(self.mean.size, 1), FEWEST_DRAWS, MOST_DRAWS)
        with np.errstate(all="ignore"):
            draws = np.array([draw(rng) for _ in range(count)], dtype=float)
        low, high = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0, method="inverted_cdf")
        return low, high

    def draw(self, rng: np.random.Generator) -> Floats:
        """One draw of each element, or of each vector, by itself."""
        if own := getattr(self.estimate, "draw", None):
            return own(rng)
        if not self.var.any():
            return self.mean
        cov = self.estimate.cov() if self.vector else None
        return Normal(self.mean, normal.variance(self.var) if cov is None else normal.covariance(cov)).draw(
            rng, self.shape
        )

    def __repr__(self) -> str:
        return f"Real(mean={np.array2string(np.asarray(self.mean))}, sd={np.array2string(np.asarray(self.sd))})"


class Discrete(Belief):
    """The belief in states. The last axis of `probs` runs over `states`."""

    def __init__(self, probs: Floats, states: Sequence[Any] | Array, axes: Sequence[Along]) -> None:
        super().__init__(probs.shape[:-1], axes)
        self.probs, self.states = probs, states.tolist() if isinstance(states, np.ndarray) else list(states)

    @property
    def _values(self) -> Floats:
        numeric = all(isinstance(state, int | float) for state in self.states)
        return np.array(self.states if numeric else range(len(self.states)), dtype=float)

    @cached_property
    def mean(self) -> Floats:  # type: ignore[override]
        """Of the states' values, or of their positions if they are labels."""
        return self.probs @ self._values

    @cached_property
    def var(self) -> Floats:  # type: ignore[override]
        return np.vecdot(self.probs, (self._values - np.asarray(self.mean)[..., None]) ** 2)

    def draw_codes(self, rng: np.random.Generator) -> Integers:
        return draw_states(self.probs, rng)

    def named(self, codes: Integers) -> Array:
        """The states with these numbers."""
        return np.array(self.states)[codes]

    def __repr__(self) -> str:
        return f"Discrete(states={self.states}, probs={np.array2string(self.probs)})"
