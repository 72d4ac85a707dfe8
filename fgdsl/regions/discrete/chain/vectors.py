"""Arithmetic on a chain's rows of weights, one for each state, in vector instructions.

Kernels are compiled apart for each class of sizes. `lanes` tells the class, since the compiler knows a tuple's length.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fgdsl.arrays import Array, Floats
from fgdsl.kernels import fused
from fgdsl.regions.discrete.simd import address, any_of, lane_numbers, load, max_of, spread, store, sum_of, where

FEW = 8  # up to this many states, each number of them is a class
SEVERAL, MANY = FEW + 1, 32  # the least sizes of the other two, whose vectors have FEW and MANY entries
IN_ORDER = ("contract",)  # with no flags, Numba would let a tree of sums be made into one slow chain


def lanes_for(size: int) -> tuple[int, ...]:
    return (0,) * (MANY if size >= MANY else min(size, SEVERAL))


@fused
def row_length(lanes: tuple[int, ...], rows: Floats) -> int:
    """Of each row. A constant where they are short, so that the loops along them unroll."""
    return len(lanes) if len(lanes) <= FEW else rows.shape[1]


@intrinsic
def room(typing: Any, lanes: Any, spare: Any) -> Any:
    """For a weight of each state. A few go on the stack, from where the compiler moves them into registers."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(spare)(context, builder, arguments[1])
        if len(lanes) <= FEW:
            array.data = cgutils.alloca_once(builder, ir.DoubleType(), FEW)
            array.shape = cgutils.pack_array(builder, [context.get_constant(types.intp, len(lanes))])
        return array._getvalue()

    return spare(lanes, spare), emit


@intrinsic
def _one_strip(typing: Any, lanes: Any) -> Any:
    """The lanes of one vector."""
    strip = types.UniTuple(types.intp, FEW if len(lanes) == SEVERAL else len(lanes))
    return strip(lanes), lambda context, *_: context.get_constant_null(strip)


@intrinsic
def _strip(
    typing: Any, logs: Any, weights: Any, pair: Any, out: Any, sources: Any, size: Any, first: Any, lanes: Any
) -> Any:
    """One vector of columns, from `first` on, of `out = weights @ pair`.

    With `logs` it takes the largest term in place of the sum, and writes that term's row to `sources` unless this is
    None. It spells out vector instructions, because LLVM leaves loops as short as these scalar.
    """
    width = len(lanes)
    floats, shorts = ir.VectorType(ir.DoubleType(), width), ir.VectorType(ir.IntType(16), width)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        size, first = arguments[5:7]

        def at(argument: int, index: Any, kind: Any) -> Any:
            return address(context, builder, signature.args[argument], arguments[argument], index, kind)

        def term(i: Any) -> tuple[Any, Any]:
            weight = spread(builder, builder.load(at(1, i, floats.element)), width)
            row = builder.load(at(2, builder.add(builder.mul(i, size), first), floats), align=8)
            times = builder.fadd if logs.literal_value else builder.fmul
            return times(weight, row, flags=IN_ORDER), spread(builder, builder.trunc(i, shorts.element), width)

        def plus(one: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[Any, ...]:
            if not logs.literal_value:
                return builder.fadd(one[0], other[0], flags=IN_ORDER), one[1]
            larger = builder.fcmp_ordered(">", other[0], one[0])
            return tuple(builder.select(larger, b, a) for a, b in zip(one, other, strict=True))

        def add(part: tuple[Any, ...]) -> None:
            for value, slot in zip(plus(tuple(map(builder.load, total)), part), total, strict=True):
                builder.store(value, slot)

        nothing = floats([-np.inf if logs.literal_value else -0.0] * width), shorts(None)
        total, grouped = [cgutils.alloca_once_value(builder, v) for v in nothing], builder.and_(size, size.type(-4))
        with cgutils.for_range_slice(builder, size.type(0), grouped, size.type(4)) as (i, _):
            a, b, c, d = (term(builder.add(i, size.type(n))) for n in range(4))
            add(plus(plus(a, b), plus(c, d)))
        with cgutils.for_range(builder, size, start=grouped) as loop:
            add(term(loop.index))
        builder.store(builder.load(total[0]), at(3, first, floats), align=8)
        if sources != types.none:
            builder.store(builder.load(total[1]), at(4, first, shorts), align=2)

    if not isinstance(logs, types.BooleanLiteral):
        return None
    return types.none(logs, weights, pair, out, sources, types.intp, types.intp, lanes), emit


# Each of these takes a row in strips, the last of which may overlap the one before it. So none may work in place.


@fused
def multiply(weights: Floats, pair: Floats, out: Floats, size: int, lanes: tuple[int, ...]) -> None:
    """out = weights @ pair."""
    strip = _one_strip(lanes)
    for first in range(0, size, len(strip)):
        _strip(False, weights, pair, out, None, size, min(first, size - len(strip)), strip)


@fused
def maximise(
    weights: Floats, pair: Floats, out: Floats, sources: Array | None, size: int, lanes: tuple[int, ...]
) -> None:
    strip = _one_strip(lanes)
    for first in range(0, size, len(strip)):
        _strip(True, weights, pair, out, sources, size, min(first, size - len(strip)), strip)


@fused
def scale(values: Floats, factor: float, out: Floats, size: int, lanes: tuple[int, ...]) -> None:
    strip = _one_strip(lanes)
    for first in range(0, size, len(strip)):
        k = min(first, size - len(strip))
        store(out, k, load(values, k, strip) * factor)


@fused
def weigh(values: Floats, factors: Floats, floor: float, out: Floats, size: int, lanes: tuple[int, ...]) -> float:
    """out = values * factors, with 0 for the factors up to `floor`. Gives the sum."""
    strip, total = _one_strip(lanes), 0.0
    for first in range(0, size, len(strip)):
        k = min(first, size - len(strip))
        factor = load(factors, k, strip)
        product = load(values, k, strip) * where(factor > floor, factor, 0.0)
        store(out, k, product)
        total += sum_of(where(lane_numbers(strip) < float(first - k), 0.0, product))
    return total


@fused
def add(values: Floats, terms: Floats, out: Floats, size: int, lanes: tuple[int, ...]) -> float:
    """out = values + terms. Gives the largest."""
    strip, top = _one_strip(lanes), -np.inf
    for first in range(0, size, len(strip)):
        k = min(first, size - len(strip))
        sums = load(values, k, strip) + load(terms, k, strip)
        store(out, k, sums)
        top = max(top, max_of(sums))
    return top


@fused
def any_below(values: Floats, bound: float, size: int, lanes: tuple[int, ...]) -> bool:
    strip, found = _one_strip(lanes), False
    for first in range(0, size, len(strip)):
        found |= any_of(load(values, min(first, size - len(strip)), strip) < bound)
    return found
