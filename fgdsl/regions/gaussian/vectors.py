"""Pointers and four-lane arithmetic for kernels.

Their loops are a few numbers long, so Numba's own vectorised loops would spend most of their time setting up. Vectors
are padded with zeros to a multiple of `LANES` instead. Numba's cache does not notice edits to this file.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Pointer = Any  # indexes like an array, with no length and no reference count

LANES = 4
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


def part(function: Callable[..., Any]) -> Any:
    """A part of a kernel. It is compiled into its callers and, having no entry from Python, compiles quickly."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    compiled = njit(function, forceinline=True, error_model="numpy", fastmath={"contract"}, **options)
    template = compiled.get_call_template  # by itself, Numba compiles a copy for each constant argument
    compiled.get_call_template = lambda arguments, named: template(tuple(map(types.unliteral, arguments)), named)
    return compiled


class _Lanes(types.Type):
    """`LANES` floats in one register. They add, subtract and multiply, with each other and with floats."""


_LANES = _Lanes("lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _element(builder: Any, start: Any, index: Any) -> Any:
    builder.function.attributes.add("optsize")  # unrolling short loops only slows them, and their compilation
    return builder.gep(start, [index])


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    """The start of a contiguous array, which the kernel's caller keeps alive."""
    return types.CPointer(array.dtype)(array), lambda c, b, _, args: c.make_array(array)(c, b, args[0]).data


@intrinsic
def ahead(_: Any, start: Any, count: Any) -> Any:
    """`start[count:]`."""
    return start(start, types.intp), lambda _, builder, __, args: _element(builder, *args)


def _lanes_at(builder: Any, start: Any, index: Any) -> Any:
    return builder.bitcast(_element(builder, start, index), _VECTOR.as_pointer())


@intrinsic
def load(_: Any, start: Any, index: Any) -> Any:
    """`start[index : index + LANES]`."""
    return _LANES(start, types.intp), lambda _, builder, __, args: builder.load(_lanes_at(builder, *args), align=8)


@intrinsic
def store(_: Any, start: Any, index: Any, value: Any) -> Any:
    """`start[index : index + LANES] = value`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        builder.store(args[2], _lanes_at(builder, *args[:2]), align=8)
        return context.get_dummy_value()

    return types.none(start, types.intp, _LANES), emit


def _repeated(builder: Any, value: Any) -> Any:
    if value.type == _VECTOR:
        return value
    lanes = _VECTOR(None)
    for lane in range(LANES):
        lanes = builder.insert_element(lanes, value, ir.IntType(32)(lane))
    return lanes


@intrinsic
def repeat(_: Any, value: Any) -> Any:
    """One float in every lane."""
    return _LANES(types.float64), lambda _, builder, __, args: _repeated(builder, args[0])


@intrinsic
def total(_: Any, lanes: Any) -> Any:
    """The sum of the lanes."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        a, b, c, d = (builder.extract_element(args[0], ir.IntType(32)(lane)) for lane in range(LANES))
        return builder.fadd(builder.fadd(a, c), builder.fadd(b, d))

    return types.float64(_LANES), emit


@intrinsic
def flip(_: Any, one: Any, other: Any, stride: Any, kept: Any) -> Any:
    """Two square blocks of `LANES` rows keep this share of themselves, and take the rest from the other, flipped."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def shuffled(a: Any, b: Any, *lanes: int) -> Any:
            return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), LANES)(lanes))

        def transposed(rows: list[Any]) -> list[Any]:
            pairs = [[shuffled(*rows[n : n + 2], k, k + 4, k + 2, k + 6) for n in (0, 2)] for k in (0, 1)]
            return [shuffled(*pair, k, k + 1, k + 4, k + 5) for k in (0, 2) for pair in pairs]

        starts = [builder.mul(args[2], args[2].type(n)) for n in range(LANES)]
        addresses = [[_lanes_at(builder, block, start) for start in starts] for block in args[:2]]
        blocks = [[builder.load(address, align=8) for address in block] for block in addresses]
        keep, take = _repeated(builder, args[3]), _repeated(builder, builder.fsub(args[3].type(1), args[3]))
        for block, own, others in zip(addresses, blocks, map(transposed, reversed(blocks)), strict=True):
            for address, row, column in zip(block, own, others, strict=True):
                builder.store(builder.fadd(builder.fmul(keep, row), builder.fmul(take, column)), address, align=8)
        return context.get_dummy_value()

    return types.none(one, other, types.intp, types.float64), emit


def _define(operation: Any, instruction: str) -> None:
    operands = (_LANES, _LANES), (_LANES, types.float64), (types.float64, _LANES)
    type_callable(operation)(lambda _: lambda left, right: _LANES if (left, right) in operands else None)

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*(_repeated(builder, arg) for arg in args), flags=["contract"])

    for pair in operands:
        lower_builtin(operation, *pair)(emit)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


@part
def padded(count: int) -> int:
    return (count + LANES - 1) & -LANES


@part
def dot(left: Pointer, right: Pointer, count: int) -> float:
    sums, k = load(left, 0) * load(right, 0), LANES
    while k < count:
        sums, k = sums + load(left, k) * load(right, k), k + LANES
    return total(sums)


@part
def clear(vector: Pointer, count: int) -> None:
    for k in range(0, count, LANES):
        store(vector, k, repeat(0.0))
