"""Laying out the states and the data over which a statement's table is computed."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fgdsl.arrays import MEMORY_LIMIT, Array, Integers, Shape
from fgdsl.errors import InferenceError
from fgdsl.regions import discrete
from fgdsl.regions.discrete.factors import Elements, Site, Together

COPIES = 4  # of a table, that computing it may take


@dataclass(eq=False)
class _Block(Together):
    """Elements with axes of their own, whose joint states make one axis of a table."""

    own: Shape


def together(elements: Elements, axes: int) -> Together:
    own = elements.shape[len(elements.shape) - axes :]
    return _Block(elements[(..., *np.indices(own).reshape(axes, -1))], own)


def states(*ports: Elements | Together, plate: Shape) -> list[Array]:
    """Each port's states along an axis of its own, before the plate's axes."""
    groups = [(port.elements, port.own) if isinstance(port, _Block) else (port, ()) for port in ports]
    bits = sum(math.prod(own) * math.log2(max(len(elements.states), 1)) for elements, own in groups)
    widest = max(math.prod(own) for _, own in groups)
    if bits + math.log2(8 * COPIES * max(math.prod(plate), widest, 1)) > math.log2(MEMORY_LIMIT):
        names = ", ".join(dict.fromkeys(elements.variable.name for elements, _ in groups))  # type: ignore[union-attr]
        raise InferenceError(
            f"a table over {names} would have 2^{bits:.0f} states for each of {math.prod(plate):,} rows, which is too "
            "large for memory; split the statement into ones that each read fewer unknowns"
        )
    after = [(1,) * (len(ports) - 1 - number + len(plate)) for number in range(len(ports))]
    return [port.states.reshape(-1, *ones, *own) for port, ones, (_, own) in zip(ports, after, groups, strict=True)]


def site(plate: Shape, *ports: Elements | Together, **keywords: Any) -> Site:
    """A site over the whole plate, even where its ports do not vary along it."""
    made = discrete.site(*ports, **keywords)
    made.plate = plate
    return made


def distinct(*columns: Integers) -> tuple[Integers, ...]:
    """For each row the number of its combination of values, and then each column's value in every combination."""
    shifted = [column + 1 for column in columns]  # a missing observation is -1
    sizes = tuple(int(column.max(initial=0)) + 1 for column in shifted)
    if math.prod(sizes) > max(4 * max(column.size for column in columns), 4096):
        rows = np.stack(np.broadcast_arrays(*columns))
        found, which = np.unique(rows.reshape(len(rows), -1), axis=1, return_inverse=True)
        return which.reshape(rows.shape[1:]), *found
    numbers = shifted[0] if len(sizes) == 1 else np.ravel_multi_index(shifted, sizes)
    used = np.zeros(math.prod(sizes), bool)
    used[numbers] = True
    return (np.cumsum(used) - 1).take(numbers), *(found - 1 for found in np.unravel_index(used.nonzero()[0], sizes))
