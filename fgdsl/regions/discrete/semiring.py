"""The three arithmetics in which the back ends' kernels run. Importing this module imports Numba.

Sums are first tried with scaled weights. A kernel reports `UNDERFLOW` unless it can show that nothing was lost, and
the sum is then done again in logs.
"""

from __future__ import annotations

from math import exp, log1p

from fgdsl.kernels import nested

SCALED, LOG, MAX = 0, 1, 2  # sum-product on weights, sum-product on log weights, max-sum on log weights
FINE, UNDERFLOW = -1, -2  # how a pass ended; any other status is the place where no state was left
NEGLIGIBLE = -40.0  # a log weight this far below the largest does not change a sum


@nested
def plus_logs(a: float, b: float, maximise: bool) -> float:
    high, low = (a, b) if a > b else (b, a)
    return high if maximise or not low - high > NEGLIGIBLE else high + log1p(exp(low - high))
