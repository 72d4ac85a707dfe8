"""What generated code declares: variables, their elements, and the factors over them.

Tables are log weights with the state axes first, then the plate axes, which broadcast. Records compare by identity.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fgdsl.arrays import MEMORY_LIMIT, Array, Floats, Integers, Mask, Shape
from fgdsl.errors import InferenceError


@dataclass(eq=False)
class Variable:
    """An array of unknowns with the same states. An auxiliary one brings the factors that define it."""

    name: str
    shape: Shape
    states: Array
    time_axis: int | None = None
    definition: tuple[Factor, ...] = ()

    @cached_property
    def maps(self) -> tuple[Integers, ...]:
        """Every element's position. A scalar counts as having one axis."""
        rank = len(self.shape)
        along = (np.arange(n).reshape((1,) * a + (n,) + (1,) * (rank - 1 - a)) for a, n in enumerate(self.shape))
        return tuple(along) or (np.zeros((), np.intp),)


class Elements:
    """Some elements of one variable, arranged as numpy's indexing would arrange them."""

    __slots__ = ("picked", "shape", "variable")

    def __init__(self, variable: Variable, picked: tuple[Integers, ...] | None = None) -> None:
        self.variable = variable
        self.picked = picked  # None for the whole variable
        self.shape: Shape = variable.shape if picked is None else _broadcast([m.shape for m in picked])

    @property
    def states(self) -> Array:
        return self.variable.states

    @property
    def maps(self) -> tuple[Integers, ...]:
        """The position along each axis of the variable, with length 1 along the axes where it does not vary."""
        return self.variable.maps if self.picked is None else self.picked

    def __getitem__(self, key: Any) -> Elements:
        if len(self.shape) == len(self.maps) == 1 and type(key) in (int, slice):
            return Elements(self.variable, (self.maps[0][key, ...],))
        subscripts = _subscripts(key, len(self.shape))
        return Elements(self.variable, tuple(_pick(m, self.shape, subscripts) for m in self.maps))


@dataclass(eq=False)
class Together:
    """Elements whose last axis is one state axis, the first element varying slowest."""

    elements: Elements

    @property
    def shape(self) -> Shape:
        return self.elements.shape[:-1]

    @property
    def states(self) -> Array:
        states, count = self.elements.states, self.elements.shape[-1]
        return states[np.indices((len(states),) * count).reshape(count, len(states) ** count).T]


Port = Elements | Together


@dataclass(eq=False)
class Factor:
    """Something over the same ports in each row of a plate."""

    ports: tuple[Elements, ...]  # with every `Together` taken apart
    sizes: Shape  # of the state axes, as the caller sees them
    plate: Shape
    label: str = ""
    time: Integers | None = None  # when filtering; by default the latest time of the ports
    rows: Mask | None = None  # where it holds; by default everywhere


@dataclass(eq=False, kw_only=True)
class Table(Factor):
    """Known log weights: (*sizes, *plate), or (*sizes, distinct tables) with `which` choosing among them."""

    log_weights: Floats
    which: Integers | None = None


@dataclass(eq=False, kw_only=True)
class Clamp(Factor):
    """Evidence: state numbers, -1 where missing."""

    codes: Integers


@dataclass(eq=False, kw_only=True)
class Parity(Factor):
    """The second port is the xor, over the last axis, of the first port's entries where `mask` holds."""

    mask: Mask | None
    odd: Integers | None = None  # known values, in place of a second port


class Site(Factor):
    """A table that is supplied at each solve."""


class Query(Factor):
    """Ports whose joint belief will be asked for."""


def variable(name: str, shape: Shape, states: ArrayLike, time_axis: int | None = None) -> Elements:
    return Elements(Variable(name, tuple(shape), np.asarray(states), time_axis))


def together(elements: Elements) -> Together:
    return Together(elements)


def table(
    log_weights: ArrayLike,
    *ports: Port,
    which: ArrayLike | None = None,
    label: str = "",
    time: ArrayLike | None = None,
    rows: ArrayLike | None = None,
) -> Table:
    weights, choice = np.asarray(log_weights, np.float64), _integers(which)
    own_plate = weights.shape[len(ports) :] if choice is None else choice.shape
    scope = _scope(ports, own_plate, label, time, rows)
    if weights.shape[: len(ports)] != scope[1]:
        weights = np.broadcast_to(weights, scope[1] + weights.shape[len(ports) :])
    if choice is not None and choice.size and choice.view(np.uintp).max() >= weights.shape[-1]:
        raise IndexError(f"`which` must choose among {weights.shape[-1]} tables")
    return Table(*scope, log_weights=weights, which=choice)


def clamp(elements: Elements, codes: ArrayLike, *, label: str = "", time: ArrayLike | None = None) -> Clamp:
    numbers = np.asarray(codes, np.intp)
    return Clamp(*_scope((elements,), numbers.shape, label, time, None), codes=numbers)


def site(*ports: Port, label: str = "", time: ArrayLike | None = None) -> Site:
    return Site(*_scope(ports, (), label, time, None))


def query(*ports: Port, rows: ArrayLike | None = None) -> Query:
    return Query(*_scope(ports, (), "", None, rows))


def parity(bits: Elements, mask: ArrayLike | None = None) -> Elements:
    """The xor over the last axis of two-state elements. `mask` marks the real entries of padded rows."""
    real = None if mask is None else np.asarray(mask, np.bool_)
    plate = (bits.shape if real is None else _broadcast([bits.shape, real.shape]))[:-1]
    result = variable(f"xor({bits.variable.name})", plate, np.arange(2))
    if bits.states.tolist() != [0, 1]:
        sums = total(bits, mask)
        return _function_of(sums, sums.states % 2, result)
    result.variable.definition = (Parity((bits, result), (), plate, mask=real),)
    return result


def total(terms: Elements, mask: ArrayLike | None = None) -> Elements:
    """The sum over the last axis of integer states, through a chain of partial sums."""
    real = np.ones(terms.shape[-1], np.bool_) if mask is None else np.asarray(mask, np.bool_)
    plate, values = _broadcast([terms.shape, real.shape])[:-1], terms.states.astype(np.intp)
    name, padded = f"sum({terms.variable.name})", np.asarray(~real.all(axis=tuple(range(real.ndim - 1))))
    partial = variable(name, plate, [0])
    partial.variable.definition = (table([0.0], partial),)
    for column, sums in enumerate(_partial_sums(values, padded, name)):
        present, added, longer = real[..., column], partial.states[:, None] + values, variable(name, plate, sums)
        rows = present if padded[column] else None
        steps = [table(_equal(added, longer.states), partial, terms[..., column], longer, rows=rows)]
        if padded[column]:
            steps.append(table(_equal(partial.states, longer.states), partial, longer, rows=~present))
        longer.variable.definition, partial = tuple(steps), longer
    return partial


def _partial_sums(values: Integers, padded: Mask, name: str) -> list[Integers]:
    """The values that a sum can have after each column, unless the tables between them would not fit."""
    sums, entries = [np.zeros(1, np.intp)], 0
    for optional in padded:
        added = sums[-1][:, None] + values
        sums.append(np.union1d(added, sums[-1]) if optional else np.unique(added))
        entries += added.size * len(sums[-1])
        if 32 * entries > MEMORY_LIMIT:
            raise InferenceError(f"{name} over {len(padded)} terms needs tables too large for memory")
    return sums[1:]


def _function_of(argument: Elements, values: Array, result: Elements) -> Elements:
    result.variable.definition = (table(_equal(values, result.states), argument, result),)
    return result


def _equal(values: Array, states: Array) -> Floats:
    return np.where(values[..., None] == states, 0.0, -np.inf)


def _integers(values: ArrayLike | None) -> Integers | None:
    return None if values is None else np.asarray(values, np.intp)


def _broadcast(shapes: list[Shape]) -> Shape:
    longest = max(shapes, key=len)
    distinct = set(shapes) - {(), (1,) * len(longest)}
    if len(distinct) > 1 or (distinct and len(*distinct) < len(longest)):
        return np.broadcast_shapes(*shapes)
    return distinct.pop() if distinct else longest


def _scope(
    ports: tuple[Port, ...], own_plate: Shape, label: str, time: ArrayLike | None, rows: ArrayLike | None
) -> tuple[tuple[Elements, ...], Shape, Shape, str, Integers | None, Mask | None]:
    """The fields of `Factor`."""
    single: list[Elements] = []
    sizes, shapes = [], [own_plate]
    for port in ports:
        if isinstance(port, Together):
            count = port.elements.shape[-1]
            single += [port.elements[..., i] for i in range(count)]
            sizes.append(len(port.elements.states) ** count)
        else:
            single.append(port)
            sizes.append(len(port.variable.states))
        shapes.append(port.shape)
    times, mask = _integers(time), None if rows is None else np.asarray(rows, np.bool_)
    shapes += [array.shape for array in (times, mask) if array is not None]
    return tuple(single), tuple(sizes), _broadcast(shapes), label, times, mask


def _subscripts(key: Any, rank: int) -> list[tuple[int, Any]]:
    """Each subscript with the axis that it reads (-1 for `None` and `...`); masks become positions."""
    parts: list[Any] = []
    for part in key if isinstance(key, tuple) else (key,):
        if part is None or part is Ellipsis or isinstance(part, slice | int):
            parts.append(part)
        else:
            array = np.asarray(part)
            parts += array.nonzero() if array.dtype == np.bool_ else [array.astype(np.intp, copy=False)]
    skipped = rank - sum(part is not None and part is not Ellipsis for part in parts)
    if skipped < 0:
        raise IndexError(f"too many subscripts for {rank} axes")
    axis, subscripts = 0, []
    for part in parts:
        reads = part is not None and part is not Ellipsis
        subscripts.append((axis if reads else -1, part))
        axis += skipped if part is Ellipsis else reads
    return subscripts


def _pick(positions: Integers, shape: Shape, subscripts: list[tuple[int, Any]]) -> Integers:
    """Index `positions` as if it were broadcast to `shape`, without spreading it along axes where it is constant."""
    key = []
    for axis, part in subscripts:
        if axis >= 0 and positions.shape[axis] != shape[axis]:
            part = slice(None) if isinstance(part, slice) else np.zeros((1,) * np.ndim(part), np.intp)
        key.append(part)
    return np.asarray(positions[tuple(key)])
