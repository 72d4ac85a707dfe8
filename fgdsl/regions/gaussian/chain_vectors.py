"""Pointers and four-lane arithmetic for the chain's kernels.

Their loops are a few numbers long, so Numba's own vectorised loops would spend most of their time setting up. Vectors
are padded with zeros to a multiple of `LANES` instead. Numba's cache does not notice edits to this file.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_jitable, register_model

from fgdsl.arrays import Floats

Pointer = Any  # indexes like an array, with no length and no reference count

LANES = 4
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)

# A part of a kernel. It is compiled into its callers and, having no entry from Python, compiles quickly.
part = register_jitable(forceinline=True, error_model="numpy", fastmath={"contract"})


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


def _define(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*(_repeated(builder, arg) for arg in args), flags=["contract"])

        return _LANES(left, right), emit

    overload(operation)(lambda a, b: (lambda a, b: apply(a, b)) if _LANES in (a, b) else None)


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


def aligned(count: int) -> Floats:
    """Uninitialised floats that start on a cache line."""
    spare = np.empty(count + 8)
    return spare[-spare.ctypes.data % 64 // 8 :][:count]
