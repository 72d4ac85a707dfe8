"""Array types and the few array operations that the whole run-time library shares."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]
Mask = NDArray[np.bool_]
Array = NDArray[Any]
Shape = tuple[int, ...]

MEMORY_LIMIT = 4 << 30  # bytes; a plan that would allocate more is never chosen
SMALL = 2000  # entries
EPSILON = float(np.finfo(float).eps)


@cache
def keep_freed_memory() -> None:
    """Free one large array, which is never touched. glibc then stops handing a loop's arrays back to the system.

    Faulting their pages in again would take up to a third of a sweep.
    """
    np.empty(31 << 20, np.uint8)


def aligned(*shape: int, zeroed: bool = False) -> Floats:
    """Floats that start a cache line, so that vectors straddle none, and that share none with another thread."""
    size = math.prod(shape)
    room = (np.zeros if zeroed else np.empty)(size + 24)
    start = 8 + -room.ctypes.data % 64 // 8
    return room[start : start + size].reshape(shape)


def first(mask: Mask) -> Shape:
    """The position of the first true entry."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), np.shape(mask)))


def largest(values: Array) -> float:
    """Their maximum, NaN if one is, and 0 if there are none. On short arrays it is far quicker than `max`."""
    return values.item(values.argmax()) if values.size else 0.0


def smallest(values: Array) -> float:
    return values.item(values.argmin()) if values.size else 0.0


def with_rank(array: Array, rank: int) -> Array:
    """`array` with leading axes of length 1 added, up to `rank` axes."""
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def broadcast(array: Array, shape: Shape) -> Array:
    """`np.broadcast_to` for arrays that are only read. That call takes longer than a small copy."""
    if array.shape == shape:
        return array
    if math.prod(shape) > SMALL:
        return np.broadcast_to(array, shape)
    full = np.empty(shape, array.dtype)
    full[...] = array
    return full


def origins(shape: Shape, full: Shape) -> Integers:
    """For each entry of an array that is broadcast to `full`, the one that it came from, both in C order."""
    return broadcast(np.arange(math.prod(shape)).reshape(shape), full).ravel()


def summed_to(array: Array, shape: Shape) -> Array:
    """The reverse of broadcasting an array of this shape."""
    if array.shape == shape:
        return array
    array = with_rank(array, max(array.ndim, len(shape)))
    extra = array.ndim - len(shape)
    axes = tuple(n for n in range(array.ndim) if n < extra or shape[n - extra] == 1)
    total = array.sum(axes, keepdims=True)
    return np.broadcast_to(total.reshape(total.shape[extra:]), shape)


def folded(array: Array, kept: Shape, full: Shape) -> Array:
    """Vectors (..., d) as (kept, d, rest), for matrix products that sum over the axes on which `kept` has length 1.

    `full` is the shape to which the leading axes broadcast. A group of axes along which nothing varies stays short.
    """
    array, kept = with_rank(array, len(full) + 1), (1,) * (len(full) - len(kept)) + kept
    own, rest = ([n for n, length in enumerate(kept) if (length != 1) == wanted] for wanted in (True, False))
    shape = list(array.shape)
    for group in (own, rest):
        if any(shape[n] != 1 for n in group):
            for n in group:
                shape[n] = full[n]
    moved = np.broadcast_to(array, shape).transpose(*own, len(full), *rest)
    return moved.reshape(math.prod(shape[n] for n in own), shape[-1], math.prod(shape[n] for n in rest))


def unfolded(array: Array, kept: Shape, full: Shape) -> Array:
    """The reverse of `folded`."""
    kept = (1,) * (len(full) - len(kept)) + kept
    own, rest = ([n for n, length in enumerate(kept) if (length != 1) == wanted] for wanted in (True, False))
    shape = [*(full[n] for n in own), array.shape[1], *(full[n] if array.shape[2] != 1 else 1 for n in rest)]
    return array.reshape(shape).transpose(np.argsort([*own, len(full), *rest]))


def contracted(one: Array, other: Array, full: Shape, shape: Shape) -> Array:
    """Their product, broadcast to `full` and summed to `shape`, without forming it."""
    shape = (1,) * (len(full) - len(shape)) + shape
    arrays = [with_rank(np.asarray(array, dtype=float), len(full)) for array in (one, other)]
    axes = [[n for n, length in enumerate(array.shape) if length != 1] for array in arrays]
    varying = {*axes[0], *axes[1]}
    kept = [n for n in sorted(varying) if shape[n] != 1]
    operands: Any = (arrays[0].squeeze(), axes[0], arrays[1].squeeze(), axes[1], kept)
    is_matrix_product = math.prod(full[n] for n in varying) > max(arrays[0].size, arrays[1].size, 50_000)
    sums = np.einsum(*operands, optimize=is_matrix_product)
    repeats = math.prod(length for n, length in enumerate(full) if shape[n] == 1 and n not in varying)
    return np.broadcast_to(repeats * sums.reshape([shape[n] if n in kept else 1 for n in range(len(full))]), shape)
