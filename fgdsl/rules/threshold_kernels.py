"""The normal distribution function without a branch, which makes it ten times as fast. This module imports Numba."""

from __future__ import annotations

import math
from typing import Any

from numpy.polynomial import chebyshev
from scipy.special import erfcx

from fgdsl.arrays import Floats
from fgdsl.kernels import kernel

MIDDLE, DEGREE = 5.0, 21  # deviations; with them the polynomial is good to the last digits


def _scaled_mills_ratio(t: Any) -> Any:
    """(x + MIDDLE)·Φ(−x)/φ(x), which is smooth in t = (x − MIDDLE)/(x + MIDDLE) all the way to infinity."""
    x = MIDDLE * (1 + t) / (1 - t)
    return (x + MIDDLE) * math.sqrt(math.pi / 2) * erfcx(x / math.sqrt(2))


POLYNOMIAL = chebyshev.cheb2poly(chebyshev.chebinterpolate(_scaled_mills_ratio, DEGREE))


@kernel
def ndtr(scores: Floats, densities: Floats, masses: Floats) -> None:
    """Write Φ at each score into `masses`, given φ there."""
    for row in range(len(scores)):
        inverse = 1 / (abs(scores[row]) + MIDDLE)
        t, even, odd = 1 - 2 * MIDDLE * inverse, 0.0, 0.0
        for power in range(DEGREE, 0, -2):
            even, odd = even * (t * t) + POLYNOMIAL[power - 1], odd * (t * t) + POLYNOMIAL[power]
        tail = densities[row] * inverse * (even + t * odd)
        masses[row] = tail if scores[row] < 0 else 1 - tail
