"""Moving values between a plate's axes and rows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fgdsl.arrays import Array, Integers, Mask, Shape
from fgdsl.errors import DataError

MOST_ELEMENTS = 10**8  # of an array that the data does not already hold


def require_room(shapes: Mapping[str, Shape]) -> None:
    """Refuse before anything of these shapes is allocated."""
    for name, shape in shapes.items():
        if math.prod(shape) > MOST_ELEMENTS:
            raise DataError(
                f"{name} would have {' × '.join(f'{length:,}' for length in shape)} elements, and the most is "
                f"{MOST_ELEMENTS:,}; if a subscript holds ids and not positions, pass them as text"
            )


def rows(value: Any, plate: Shape, axes: int = 0) -> Array:
    """One entry for each turn of the plate, in C order. The last `axes` axes are the value's own."""
    value = np.asarray(value)
    own = value.shape[value.ndim - axes :]
    whole = value if value.shape == plate + own else np.broadcast_to(value, plate + own)
    return whole.reshape((math.prod(plate), *own))


def spread(table: Array, leading: int, plate: Shape) -> Array:
    """A table with `leading` axes of states, broadcast over the whole plate."""
    states, own = table.shape[:leading], table.shape[leading:]
    return np.broadcast_to(table.reshape(states + (1,) * (len(plate) - len(own)) + own), states + plate)


def where(mask: Mask, *starts: int) -> tuple[Integers, ...]:
    """The values of a plate's indices, which begin at `starts`, wherever `mask` holds."""
    return tuple(found + start for found, start in zip(np.nonzero(mask), starts, strict=True))


def pick(array: Any, axes: int, *positions: Any, adds: int = 0) -> Any:
    """Subscript the first of an array's own `axes`, turn by turn of its plate. The positions have `adds` own axes."""
    leading = array.shape[: len(array.shape) - axes]
    turns = (np.arange(n).reshape((n,) + (1,) * (len(leading) - 1 - a + adds)) for a, n in enumerate(leading))
    return array[(*turns, *positions)]


def stack(items: Sequence[Any], axis: int = -1) -> Array:
    return np.stack(np.broadcast_arrays(*items), axis=axis)


def join(*vectors: Any) -> Any:
    """Concatenate along the last axis. It uses only subscripts, products and sums, so that it serves unknowns too."""
    lengths = [vector.shape[-1] for vector in vectors]
    owner = np.repeat(np.arange(len(vectors)), lengths)
    within = np.concatenate([np.arange(length) for length in lengths])
    return sum(vector[..., within * (owner == n)] * (owner == n) for n, vector in enumerate(vectors))
