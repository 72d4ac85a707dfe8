"""Arrays whose entries are affine functions of unknowns. They follow numpy's indexing and broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fgdsl.arrays import Array, Floats, Integers, Shape, broadcast, with_rank
from fgdsl.tracing import Traced, floats, plain

_NO_BYTES = np.dtype([])  # for arrays that are only a shape


@dataclass(frozen=True, eq=False)
class Variable:
    """An array of real unknowns."""

    name: str
    shape: Shape
    flat: bool = False  # elements with no definition have weight 1 everywhere
    time_axis: int | None = None  # the axis along which it is a chain, or runs beside one

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Term(NamedTuple):
    """Σₖ coefficients[..., k] · variable.flat[positions[..., k]].

    Both arrays have one axis more than their `Linear`, and length 1 along every leading axis on which they do not
    vary. So `dot(x[i], beta)` holds `x` itself and one row of positions, and `A @ x[t-1]` holds one copy of `A`.
    A position may occur more than once.
    """

    variable: Variable
    coefficients: Floats
    positions: Integers


@dataclass(frozen=True, eq=False)
class Linear(NDArrayOperatorsMixin):
    """The sum of `terms` and `offset`, broadcast to `shape`."""

    shape: Shape
    terms: tuple[Term, ...]
    offset: Floats  # as many axes as `shape`

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def reads(self) -> int:
        """How many unknowns each entry reads."""
        return sum(term.positions.shape[-1] for term in self.terms)

    def __getitem__(self, key: Any) -> Linear:
        subscripts = _spelled_out(key, len(self.shape))
        shape = np.empty(self.shape, _NO_BYTES)[subscripts].shape
        terms = tuple(Term(v, _take(c, subscripts), _take(p, subscripts)) for v, c, p in self.terms)
        return Linear(shape, terms, _take(self.offset, subscripts))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        for x in inputs:
            if not isinstance(x, (Linear, np.ndarray, Traced)) and hasattr(x, "__array_ufunc__"):
                return NotImplemented
        return _UFUNCS[ufunc](*inputs) if method == "__call__" and ufunc in _UFUNCS else NotImplemented

    def broadcast(self, shape: Shape) -> Linear:
        """The same, broadcast against `shape`."""
        if shape == self.shape:
            return self
        if self.shape != shape[len(shape) - len(self.shape) :]:
            shape = np.broadcast_shapes(self.shape, shape)
        if (rank := len(shape)) == len(self.shape):
            return Linear(shape, self.terms, self.offset)
        terms = tuple(Term(v, with_rank(c, rank + 1), with_rank(p, rank + 1)) for v, c, p in self.terms)
        return Linear(shape, terms, with_rank(self.offset, rank))

    def swapaxes(self, one: int, other: int) -> Linear:
        axes = one % len(self.shape), other % len(self.shape)
        terms = tuple(Term(v, c.swapaxes(*axes), p.swapaxes(*axes)) for v, c, p in self.terms)
        return Linear(np.empty(self.shape, _NO_BYTES).swapaxes(*axes).shape, terms, self.offset.swapaxes(*axes))

    def compact(self, axes: int = 0) -> Linear:
        """With length 1 along every axis on which it does not vary, except for the last `axes`."""
        shapes = [array.shape[:-1] for term in self.terms for array in term[1:]]
        shape = np.broadcast_shapes(self.offset.shape, self.shape[len(self.shape) - axes :], *shapes)
        return Linear(shape, self.terms, self.offset)

    def without_offset(self) -> Linear:
        return Linear(self.shape, self.terms, np.zeros((1,) * len(self.shape)))

    def untraced(self) -> Linear:
        return Linear(self.shape, tuple(Term(v, plain(c), p) for v, c, p in self.terms), plain(self.offset))

    def at(self, values: Callable[[Variable], Floats]) -> Floats:
        """The value when each variable takes `values(variable)`."""
        total = np.zeros(self.shape) + self.offset
        for variable, coefficients, positions in self.terms:
            total += np.vecdot(coefficients, values(variable).reshape(-1)[positions])
        return total


def variable(name: str, shape: Shape, *, flat: bool = False, time_axis: int | None = None) -> Linear:
    """A new array of unknowns."""
    return whole(Variable(name, shape, flat, time_axis))


def whole(unknown: Variable) -> Linear:
    shape, ones = unknown.shape, (1,) * len(unknown.shape)
    positions = np.arange(unknown.size).reshape((*shape, 1))
    return Linear(shape, (Term(unknown, np.array(1.0, ndmin=len(shape) + 1), positions),), np.zeros(ones))


def as_linear(value: Linear | Array | float) -> Linear:
    if isinstance(value, Linear):
        return value
    offset = floats(value)
    return Linear(offset.shape, (), offset)


def stack(items: Sequence[Linear | Array | float], axis: int = -1) -> Linear:
    """`np.stack` with broadcasting, along a new axis counted from the end."""
    where = (..., None) + (slice(None),) * (-axis - 1)
    units = np.eye(len(items)).reshape((len(items), -1) + (1,) * (-axis - 1))
    return sum((_multiply(as_linear(item)[where], unit) for item, unit in zip(items, units, strict=True)), as_linear(0))


def _spelled_out(key: Any, rank: int) -> tuple[Any, ...]:
    """A subscript with exactly one entry per axis, besides `None`s."""
    if not isinstance(key, tuple) and key is not None and key is not ...:
        return (key, *[slice(None)] * (rank - 1))
    entries = list(key) if isinstance(key, tuple) else [key]
    rest = [slice(None)] * (rank - sum(entry is not None and entry is not ... for entry in entries))
    gap = next((n for n, entry in enumerate(entries) if entry is ...), len(entries))
    return (*entries[:gap], *rest, *entries[gap + 1 :])


def _take(array: Array, subscripts: tuple[Any, ...]) -> Array:
    """`array[subscripts]`, where an axis of length 1 stands for any length and stays short."""
    lengths = iter(array.shape)
    key: list[Any] = []
    for entry in subscripts:
        if entry is None or next(lengths) != 1:
            key.append(entry)
        else:
            key.append(slice(None) if isinstance(entry, slice) else _first(entry))
    return array[(*key, ...)]


def _first(entry: Any) -> Any:
    return 0 if isinstance(entry, int) else np.zeros((1,) * np.ndim(entry), np.intp)


def _scaled(coefficients: Floats, factor: Floats) -> Floats:
    """Their product, with no copy of a large factor when the coefficient is 1."""
    return factor if coefficients.size == 1 and _is_all(coefficients, 1) else coefficients * factor


def _is_all(array: Any, value: float) -> bool:
    if isinstance(array, Traced):
        return False
    return array.item() == value if array.size == 1 else not np.count_nonzero(array - value if value else array)


def _add(left: Any, right: Any) -> Linear:
    left, right = as_linear(left), as_linear(right)
    left, right = left.broadcast(right.shape), right.broadcast(left.shape)
    return Linear(left.shape, left.terms + right.terms, floats(left.offset + right.offset))


def _unknown_first(left: Any, right: Any) -> tuple[Linear, Floats]:
    """The unknown and the known operand of a product, with equal ranks."""
    unknown, known = (left, right) if isinstance(left, Linear) else (right, left)
    known = floats(known)
    unknown = unknown.broadcast(known.shape)
    return unknown, with_rank(known, len(unknown.shape))


def _multiply(left: Any, right: Any) -> Linear:
    unknown, factor = _unknown_first(left, right)
    terms = tuple(Term(v, _scaled(c, factor[..., None]), p) for v, c, p in unknown.terms)
    return Linear(
        unknown.shape, terms, unknown.offset if _is_all(unknown.offset, 0) else floats(unknown.offset * factor)
    )


def _dot(left: Any, right: Any) -> Linear:
    unknown, weights = _unknown_first(left, right)
    *shape, length = unknown.shape

    def along(array: Array) -> Array:
        """An array of a term, at full length along the summed axis."""
        full = (*array.shape[:-2], length, array.shape[-1])
        return broadcast(array, full)

    def folded(array: Array) -> Array:
        return along(array).reshape((*array.shape[:-2], length * array.shape[-1]))

    terms = []
    for variable, coefficients, positions in unknown.terms:
        if positions.shape[-2] == 1 and length > 1:  # every summand reads the same unknowns
            terms.append(
                Term(variable, np.vecmat(along(weights[..., None])[..., 0], along(coefficients)), positions[..., 0, :])
            )
        else:
            terms.append(Term(variable, folded(_scaled(coefficients, weights[..., None])), folded(positions)))
    if not _is_all(unknown.offset, 0):
        offset = floats(np.vecdot(folded(weights[..., None]), folded(unknown.offset[..., None])))
    else:
        offset = np.zeros((1,) * len(shape))
    return Linear(tuple(shape), tuple(terms), offset)


def _matmul(left: Any, right: Any) -> Linear:
    return _dot(left[..., :, None, :], right.swapaxes(-1, -2)[..., None, :, :])


_UFUNCS: dict[np.ufunc, Callable[..., Linear]] = {
    np.add: _add,
    np.subtract: lambda left, right: _add(left, _multiply(as_linear(right), -1.0)),
    np.negative: lambda value: _multiply(value, -1.0),
    np.multiply: _multiply,
    np.divide: lambda left, right: _multiply(left, np.divide(1.0, right)),
    np.vecdot: _dot,
    np.matvec: lambda matrix, vector: _dot(matrix, vector[..., None, :]),
    np.vecmat: lambda vector, matrix: _dot(vector[..., None, :], matrix.swapaxes(-1, -2)),
    np.matmul: _matmul,
}
