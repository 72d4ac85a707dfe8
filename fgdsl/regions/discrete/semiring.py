"""The three arithmetics in which the back ends' kernels run. Importing this module imports Numba.

Sums are first tried with scaled weights. A kernel reports `UNDERFLOW` unless it can show that nothing was lost, and
the sum is then done again in logs.
"""

from __future__ import annotations

from collections.abc import Callable
from math import exp, log1p
from typing import Any

from fgdsl.kernels import kernel

SCALED, LOG, MAX = 0, 1, 2  # sum-product on weights, sum-product on log weights, max-sum on log weights
FINE, UNDERFLOW = -1, -2  # how a pass ended; any other status is the place where no state was left
NEGLIGIBLE = -40.0  # a log weight this far below the largest does not change a sum


def _with_options(function: Callable[..., Any], **options: bool) -> Any:
    compiled = kernel(function)
    getattr(compiled, "targetoptions", {}).update(options)
    return compiled


def borrowing(function: Callable[..., Any]) -> Any:
    """A kernel that allocates nothing. It counts no references, which would cost more than a small table does."""
    return _with_options(function, _nrt=False)


def nested(function: Callable[..., Any]) -> Any:
    """A borrowing kernel that only kernels may call. An entry from Python can take longer to compile than the body."""
    return _with_options(function, _nrt=False, no_cpython_wrapper=True)


def fused(function: Callable[..., Any]) -> Any:
    """A nested kernel whose machine code is merged into its callers'."""
    return _with_options(function, _nrt=False, no_cpython_wrapper=True, forceinline=True)


@nested
def plus_logs(a: float, b: float, maximise: bool) -> float:
    high, low = (a, b) if a > b else (b, a)
    return high if maximise or not low - high > NEGLIGIBLE else high + log1p(exp(low - high))
