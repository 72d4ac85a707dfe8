"""Laying out the states and the data over which a statement's table is computed."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fgdsl.arrays import MEMORY_LIMIT, Array, Integers, Mask, Shape, largest, smallest
from fgdsl.errors import InferenceError
from fgdsl.regions import discrete
from fgdsl.regions.discrete.factors import Elements, Site, Together

SAMPLED = 4096  # rows in which a short range of values is likely to show in full
SHORT = 24  # bits, up to which all joint states of a sum's terms may be listed
COPIES = 4  # of a table, that computing it may take


@dataclass(eq=False)
class _Block(Together):
    """Elements with axes of their own, whose joint states make one axis of a table."""

    own: Shape


@dataclass(eq=False)
class _Summed(Together):
    """A vector whose joint states make one axis of a table, and stand for the sum of its terms."""

    values: Array  # (states, *plate, terms)

    @property
    def states(self) -> Array:
        sums = np.zeros((1, *self.values.shape[1:-1]), self.values.dtype)
        for term in np.moveaxis(self.values, -1, 0):
            sums = (sums[:, None] + term).reshape(len(sums) * len(term), *term.shape[1:])
        return sums


def total(values: Array, *vectors: Elements, mask: Mask | None = None) -> Elements | Together:
    """The sum of terms with these values: by partial sums if they are whole numbers and that takes smaller tables."""
    if len(vectors) == 1:
        states, width = len(values), vectors[0].shape[-1]
        whole = bool((np.abs(values) < 2**31).all() and (values % 1 == 0).all())
        sums = 1 + width * float(values.max(initial=0) - values.min(initial=0))
        if not whole or (width * math.log2(states) < min(math.log2(1 + width * states * sums**2), SHORT)):
            terms = values if mask is None else np.where(mask, values, 0)
            return _Summed(vectors[0], np.broadcast_to(terms, (*terms.shape[:-1], width)))
    return discrete.total_of(values, *vectors, mask=mask)


def parity(values: Array, *vectors: Elements, mask: Mask | None = None) -> Elements:
    return discrete.parity(discrete.function(values % 2 == 1, *vectors, states=np.arange(2)), mask)


def together(elements: Elements, axes: int) -> Together:
    own = elements.shape[len(elements.shape) - axes :]
    return _Block(elements[(..., *np.indices(own).reshape(axes, -1))], own)


def states(*ports: Elements | Together, plate: Shape) -> list[Array]:
    """Each port's states along an axis of its own, before the plate's axes."""
    bits, widest, shapes, flat = 0.0, 1, [], (1,) * len(plate)
    for number, port in enumerate(ports, 1):
        if isinstance(port, Elements):
            bits, tail = bits + math.log2(len(port.states) or 1), flat
        else:
            bits += port.elements.shape[-1] * math.log2(len(port.elements.states) or 1)
            tail = port.values.shape[1:-1] if isinstance(port, _Summed) else flat + getattr(port, "own", ())
            widest = max(widest, port.elements.shape[-1])
        shapes.append((1,) * (len(ports) - number) + tail)
    if bits > math.log2(MEMORY_LIMIT / (8 * COPIES * max(math.prod(plate), widest))):
        names = ", ".join(dict.fromkeys(_elements(port).variable.name for port in ports))
        raise InferenceError(
            f"a table over {names} would have 2^{bits:.0f} states for each of {math.prod(plate):,} rows, which is too "
            "large for memory; split the statement into ones that each read fewer unknowns"
            + ", or round the terms of its sum to whole numbers"
            * any(isinstance(port, _Summed) for port in ports)
        )
    listed = [port.states for port in ports]
    return [each.reshape(len(each), *shape) for each, shape in zip(listed, shapes, strict=True)]


def _elements(port: Elements | Together) -> Elements:
    return port.elements if isinstance(port, Together) else port


def site(plate: Shape, *ports: Elements | Together, **keywords: Any) -> Site:
    """A site over the whole plate, even where its ports do not vary along it."""
    made = discrete.site(*ports, **keywords)
    made.plate = plate
    return made


def distinct(*columns: Integers) -> tuple[Integers, ...]:
    """For each row the number of its combination of values, and then each column's value in every combination."""
    if len(columns) == 1 and (values := _unbroken_range(columns[0])) is not None:
        return columns[0] - values[0] if values[0] else columns[0], values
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


def _unbroken_range(column: Integers) -> Integers | None:
    """All numbers from the column's least to its largest, if a quick look finds each of them in it."""
    if not column.size:
        return None
    least, most = int(smallest(column)), int(largest(column))
    if most - least >= SAMPLED:
        return None
    found = np.bincount(column.ravel()[:SAMPLED] - least)
    return np.arange(least, most + 1) if np.count_nonzero(found) > most - least else None
