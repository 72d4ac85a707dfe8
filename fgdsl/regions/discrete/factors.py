"""What generated code declares: variables, their elements, and the factors over them.

Tables are log weights with the state axes first, then the plate axes, which broadcast. Records compare by identity.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fgdsl.arrays import MEMORY_LIMIT, Array, Floats, Integers, Mask, Shape, largest
from fgdsl.caching import cached_property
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

    __slots__ = ("_picked", "shape", "span", "variable")

    def __init__(
        self, variable: Variable, picked: tuple[Integers, ...] | None = None, span: range | int | None = None
    ) -> None:
        """A `span` of a vector stands for positions that are listed only if they are needed."""
        self.variable, self._picked, self.span = variable, picked, span
        self.shape: Shape
        if picked is not None:
            self.shape = _broadcast([m.shape for m in picked])
        else:
            self.shape = variable.shape if span is None else () if isinstance(span, int) else (len(span),)

    @property
    def picked(self) -> tuple[Integers, ...] | None:
        """None for the whole variable."""
        span = self.span
        if span is None:
            return self._picked
        positions = self.variable.maps[0]
        if isinstance(span, int):
            return (positions[span, ...],)
        return (positions[span.start :: span.step][: len(span)],)

    @property
    def states(self) -> Array:
        return self.variable.states

    @property
    def maps(self) -> tuple[Integers, ...]:
        """The position along each axis of the variable, with length 1 along the axes where it does not vary."""
        return self.picked or self.variable.maps

    def __getitem__(self, key: Any) -> Elements:
        if len(self.shape) == 1 and self._picked is None and type(key) in (int, slice):
            return Elements(
                self.variable, None, (self.span if isinstance(self.span, range) else range(*self.shape))[key]
            )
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
class Across(Factor):
    """A factor whose first port has one more axis than the plate, of which it reads the entries where `mask` holds."""

    mask: Mask | None


@dataclass(eq=False, kw_only=True)
class Parity(Across):
    """The second port is the xor of those entries."""

    odd: Integers | None = None  # known values, in place of a second port


@dataclass(eq=False, kw_only=True)
class Count(Across):
    """Log weights (counts, *plate) for the number of those entries that are in state 1."""

    log_weights: Floats


@dataclass(eq=False, kw_only=True)
class Total(Across):
    """The last port is the sum of `width` terms, each a function of the other ports. `totals` lowers it."""

    values: Array  # (*sizes, *plate, width), broadcasting
    width: int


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
    weights, choice = np.asarray(log_weights, np.float64), None if which is None else np.asarray(which, np.intp)
    own_plate = weights.shape[len(ports) :] if choice is None else choice.shape
    scope = _scope(ports, own_plate, label, time, rows)
    if weights.shape[: len(ports)] != scope[1]:
        weights = np.broadcast_to(weights, scope[1] + weights.shape[len(ports) :])
    if choice is not None and choice.size and largest(choice.view(np.uintp)) >= weights.shape[-1]:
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
    if bits.states.tolist() != [0, 1]:
        sums = total(bits, mask)
        return function(sums.states % 2, sums, states=np.arange(2))
    result = variable(f"xor({bits.variable.name})", plate, np.arange(2))
    result.variable.definition = (Parity((bits, result), (), plate, mask=real),)
    return result


def total(terms: Elements, mask: ArrayLike | None = None) -> Elements:
    """The sum over the last axis of integer states."""
    return total_of(terms.states, terms, mask=mask)


def total_of(values: ArrayLike, *terms: Elements, mask: ArrayLike | None = None) -> Elements:
    """The sum over the last axis of whole `values`, which are laid out as a table is."""
    real, sizes = None if mask is None else np.asarray(mask, np.bool_), tuple(len(term.states) for term in terms)
    numbers = np.asarray(values, np.intp)
    own = numbers.shape[len(terms) :]
    *plate, width = _broadcast([own, *(term.shape for term in terms), () if real is None else real.shape])
    own = (1,) * (len(plate) + 1 - len(own)) + own
    numbers = np.broadcast_to(numbers.reshape(numbers.shape[: len(terms)] + own), sizes + own)
    numbers = numbers if numbers.size else np.zeros(sizes + (1,) * len(own), np.intp)
    low, high = numbers.min(), numbers.max()
    if ((numbers == low) | (numbers == high)).all() and low < high and (real is None or low == 0):
        states = low * width + (high - low) * np.arange(width + 1)
    else:
        *_, states = partial_sums(numbers, real, width, terms[0].variable.name)
    result = variable(f"sum({terms[0].variable.name})", tuple(plate), states)
    result.variable.definition = (Total((*terms, result), sizes, tuple(plate), mask=real, values=numbers, width=width),)
    return result


def function(values: ArrayLike, *arguments: Elements, states: Array) -> Elements:
    """Elements with `values`, which are laid out as a table is and lie among `states`."""
    weights = np.moveaxis(equal(np.asarray(values), states), -1, len(arguments))
    shape = _broadcast([weights.shape[len(arguments) + 1 :], *(argument.shape for argument in arguments)])
    result = variable(f"a function of {arguments[0].variable.name}", shape, states)
    result.variable.definition = (table(weights, *arguments, result),)
    return result


def partial_sums(values: Array, mask: Mask | None, width: int, name: str, cap: float = np.inf) -> Iterator[Integers]:
    """The values up to `cap` that a sum can have at first and after each term, unless their tables would not fit."""
    sums, entries = np.zeros(1, np.intp), 0
    yield sums
    for column in range(width):
        term, before = values[..., column % values.shape[-1]], sums
        sums = np.unique(np.minimum(before[:, None] + np.unique(term), cap)).astype(np.intp)
        sums = sums if mask is None or mask[..., column].all() else np.union1d(sums, before)
        entries += len(before) * term.size * len(sums)
        if 32 * entries > MEMORY_LIMIT:
            raise InferenceError(f"a sum of {width} terms in {name} needs tables too large for memory")
        yield sums


def equal(values: Array, states: Array) -> Floats:
    return np.where(values[..., None] == states, 0.0, -np.inf)


def _broadcast(shapes: list[Shape]) -> Shape:
    """As numpy's, which is slow for the usual case that all are alike or trivial."""
    found: Shape = ()
    for shape in shapes:
        if not found or (found == (1,) and shape):
            found = shape
        elif shape and shape != found:
            return np.broadcast_shapes(*shapes)
    return found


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
    times = mask = None
    if time is not None:
        shapes.append((times := np.asarray(time, np.intp)).shape)
    if rows is not None:
        shapes.append((mask := np.asarray(rows, np.bool_)).shape)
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
