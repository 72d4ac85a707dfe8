"""The messages that rules exchange.

A discrete message is a plain array of log weights with the states first: (K, *plate).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fgdsl.arrays import Floats


class Moments(NamedTuple):
    """Scalar Gaussians, one per row. A variance may be 0."""

    mean: Floats
    var: Floats


class Many(Moments):
    """Some rows of a plate so long that kernels repay the import of Numba."""

    __slots__ = ()


class Site(NamedTuple):
    """exp(weighted_mean·u − precision·u²/2), one per row. The precision may be 0 or negative."""

    precision: Floats
    weighted_mean: Floats


class Tilted(NamedTuple):
    """A cavity N(m, v) times a factor f, as Z(m) = ∫ N(u; m, v) f(u) du and its derivatives.

    The tilted mean is m + v·slope and the tilted variance v·shrink. `shrink` equals 1 − v·curvature, but the first
    cancels for a narrow cavity and the second for a narrow factor, so a rule gives each to full relative precision.
    Where Z = 0, `log_weight` is −inf and the rest is that of a flat factor.
    """

    log_weight: Floats  # log Z
    slope: Floats  # d log Z / dm
    curvature: Floats  # −d² log Z / dm²
    shrink: Floats


class Marginal(NamedTuple):
    """The Gaussian belief in an array. `cov()` gives the covariance along its last axis: (..., d, d)."""

    mean: Floats
    var: Floats
    cov: Callable[[], Floats]
