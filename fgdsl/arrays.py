"""Array types and the few array operations that the whole run-time library shares."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]
Mask = NDArray[np.bool_]
Array = NDArray[Any]
Shape = tuple[int, ...]

MEMORY_LIMIT = 4 << 30  # bytes; a plan that would allocate more is never chosen


def first(mask: Mask) -> Shape:
    """The position of the first true entry."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), np.shape(mask)))


def with_rank(array: Array, rank: int) -> Array:
    """`array` with leading axes of length 1 added, up to `rank` axes."""
    return array.reshape((1,) * (rank - array.ndim) + array.shape)
