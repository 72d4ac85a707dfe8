"""Functions of a projection that are constant or linear between known cuts.

Arrays here have one column per row of the plate, or a single column that serves all rows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fgdsl.arrays import Floats, first
from fgdsl.errors import DataError, InferenceError, element
from fgdsl.rules import interval
from fgdsl.rules.messages import Moments


class Pieces(NamedTuple):
    """A step function, as `interval.tilt` takes it."""

    cuts: Floats  # (C, rows), sorted
    log_weights: Floats  # (C + 1, rows)

    def part(self, rows: slice) -> Pieces:
        return Pieces(part(self.cuts, rows), part(self.log_weights, rows))

    def quantiles(self, cavity: Moments) -> Callable[[Any], Floats]:
        """The quantile function of each cavity times its steps."""

        def at(share: Any) -> Floats:
            from scipy.stats import truncnorm

            below = np.cumsum(special.softmax(interval.forward(cavity, self.cuts) + self.log_weights, axis=0), axis=0)
            piece = np.minimum(np.sum(below <= share, axis=0), len(self.cuts))[None]
            edges, deviation = interval.edges_of(self.cuts), np.sqrt(np.maximum(cavity.var, 1e-300))
            low, high = (np.take_along_axis((edges - cavity.mean) / deviation, piece + n, 0)[0] for n in (0, 1))
            first, last = (np.take_along_axis(np.vstack([0 * below[:1], below]), piece + n, 0)[0] for n in (0, 1))
            return cavity.mean + deviation * truncnorm.ppf(np.clip((share - first) / (last - first), 0, 1), low, high)

        return at


def part(columns: Floats, rows: slice) -> Floats:
    return columns if columns.shape[1] == 1 else columns[:, rows]


def cuts(*places: Any) -> Floats:
    """Each of `places` has the rows first. A cut that does not exist becomes one at 0, which does no harm."""
    arrays = [np.asarray(place, dtype=float) for place in places]
    count = next((len(array) for array in arrays if len(array) != 1), 1)
    columns = [np.broadcast_to(a, (count, *a.shape[1:])).reshape(count, int(np.prod(a.shape[1:]))).T for a in arrays]
    joined = np.concatenate(columns)
    return np.sort(np.where(np.isfinite(joined), joined, 0.0), axis=0)


def points(cuts: Floats, share: float = 0.5) -> Floats:
    """A point inside each interval."""
    low, high = cuts[:1], cuts[-1:]
    edges = np.concatenate([low - 1 - np.abs(low), cuts, high + 1 + np.abs(high)])
    return edges[:-1] + share * np.diff(edges, axis=0)


def weights(cuts: Floats, log_factor: Callable[..., Any], *parameters: Any) -> Pieces:
    inside = points(cuts)
    log_weights = log_factor(inside, *parameters) + np.zeros(inside.shape)
    if not np.max(log_weights, initial=0) < np.inf:
        raise DataError("a factor is negative, infinite or undefined on one side of a threshold")
    return Pieces(cuts, log_weights)


def invert(
    value: Floats, label: str, cuts: Floats, function: Callable[..., Any], *parameters: Any
) -> tuple[Pieces, Floats, float]:
    """What an observed piecewise linear function says of its argument.

    A value on a level piece confines the argument to that piece. Any other value fixes it, and those arguments are
    returned (NaN for the other rows) with the log of the factor by which densities change.
    """
    near, far = points(cuts, 0.25), points(cuts, 0.75)
    at_near, at_far = function(near, *parameters), function(far, *parameters)
    slope = (at_far - at_near) / (far - near)
    level = (slope == 0) & np.isclose(at_near, value, rtol=1e-12, atol=0)
    argument = near + (value - at_near) / slope
    edges = interval.edges_of(cuts)
    crosses = (edges[:-1] < argument) & (argument <= edges[1:]) & (slope != 0)
    censored, count = level.any(axis=0), crosses.sum(axis=0)
    exact = ~censored & ~np.isnan(value)
    if (wrong := exact & (count != 1)).any():
        (row,) = first(wrong)
        cause = (
            "is impossible: its definition never gives" if count[row] == 0 else "cannot be used: several causes give"
        )
        raise InferenceError(f"{element(label, [row])} {cause} {value[row]:g}")
    fixed = np.where(exact, np.sum(argument, axis=0, where=crosses), np.nan)
    log_scale = -np.sum(np.log(np.abs(slope)) + np.zeros(crosses.shape), where=crosses & exact)
    return Pieces(cuts, np.where(level | ~censored, 0.0, -np.inf)), fixed, float(log_scale)
