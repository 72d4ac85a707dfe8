"""What a result holds for one variable."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from fgdsl.arrays import Array, Floats, Integers, Shape
from fgdsl.caching import cached_property
from fgdsl.errors import Error, OptionError, element
from fgdsl.rules import normal
from fgdsl.rules.distributions import Categorical, Normal
from fgdsl.rules.messages import Marginal
from fgdsl.rules.predict import Estimate
from fgdsl.runtime.axes import Along

SCORES = np.linspace(-3.5, 3.5, 71)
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
            (name, range(start, start + length) if labels is None else list(labels[start : start + length]))
            for (name, labels, start), length in zip(self.along, self.shape, strict=True)
        ]

    @property
    def labels(self) -> list[Any] | None:
        """The labels along the first axis that has any."""
        return next((found for _, found in self.axes if isinstance(found, list)), None)

    def elements(self, name: str) -> Iterator[tuple[str, Shape]]:
        """The name and position of each element."""
        along = [labels for _, labels in self.axes]
        for number in range(math.prod(self.shape)):  # np.ndindex would first list every axis
            position = tuple(map(int, np.unravel_index(number, self.shape)))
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
            raise OptionError(f"level must lie between 0 and 1, not {level}")
        low, high = self._quantiles(np.array([1 - level, 1 + level]) / 2)
        return low, high

    def _quantiles(self, shares: Floats) -> Floats:
        """Exact where they are known, and otherwise from draws."""
        if quantile := getattr(self.estimate, "quantile", None):
            return np.array([quantile(share) for share in shares])
        draw = getattr(self.estimate, "draw", None)
        if draw is None:
            return self.mean + np.multiply.outer(special.ndtri(shares), self.sd)
        rng, count = np.random.default_rng(0), np.clip(DRAW_BUDGET // max(self.mean.size, 1), FEWEST_DRAWS, MOST_DRAWS)
        with np.errstate(all="ignore"):
            draws = np.array([draw(rng) for _ in range(count)], dtype=float)
        return np.quantile(draws, shares, axis=0, method="inverted_cdf")

    def plain(self) -> dict[str, Array]:
        """As arrays alone. A belief that is not Gaussian keeps its quantiles at `SCORES`."""
        arrays = {"mean": self.mean, "var": self.var, "cov": self.estimate.cov() if self.vector else None}
        if getattr(self.estimate, "draw", None):
            arrays["quantiles"] = self._quantiles(special.ndtr(SCORES))
        return {name: np.asarray(array) for name, array in arrays.items() if array is not None}

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, (self.plain(), self.along, self.vector), {"r_hat": self.r_hat, "ess": self.ess}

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


def restored(arrays: Mapping[str, Array], axes: Sequence[Along], vector: bool) -> Real:
    """The reverse of `Real.plain`."""

    def at(scores: Any) -> Floats:
        place = np.broadcast_to(np.interp(scores, SCORES, np.arange(len(SCORES))), arrays["mean"].shape)
        low, high = (
            np.take_along_axis(arrays["quantiles"], end(place).astype(int)[None], 0)[0] for end in (np.floor, np.ceil)
        )
        return low + (high - low) * (place % 1)

    estimate = Estimate(arrays["mean"], arrays["var"], lambda: arrays.get("cov"))
    if "quantiles" in arrays:
        estimate = estimate._replace(
            draw=lambda rng: at(rng.standard_normal(arrays["mean"].shape)),
            quantile=lambda share: at(special.ndtri(share)),
        )
    return Real(estimate, axes, vector)


class Discrete(Belief):
    """The belief in states. The last axis of `probs` runs over `states`."""

    def __init__(
        self, probs: Floats, states: Sequence[Any] | Array, axes: Sequence[Along], log_weights: Floats | None = None
    ) -> None:
        """`log_weights` have the states first, and keep what underflows in `probs`."""
        super().__init__(probs.shape[:-1], axes)
        self.log_weights = log_weights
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
        return Categorical(self.probs).draw(rng, self.shape)

    def named(self, codes: Integers) -> Array:
        """The states with these numbers."""
        return np.array(self.states)[codes]

    def __repr__(self) -> str:
        return f"Discrete(states={self.states}, probs={np.array2string(self.probs)})"
