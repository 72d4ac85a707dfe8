"""Products of short vectors and matrices, in vector instructions.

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

FEW = 8  # up to this many states, each number of them is a class
SEVERAL, MANY = FEW + 1, 32  # the least sizes of the other two, whose vectors have FEW and MANY entries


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


@fused
def largest(values: Floats, size: int) -> float:
    top = -np.inf
    for k in range(size):
        top = values[k] if values[k] > top else top
    return top


@intrinsic
def _strip(
    typing: Any, logs: Any, weights: Any, pair: Any, out: Any, sources: Any, size: Any, first: Any, lanes: Any
) -> Any:
    """One vector of columns, from `first` on, of `out = weights @ pair`.

    With `logs` it takes the largest term in place of the sum, and writes that term's row to `sources` unless this is
    None. It spells out vector instructions, because LLVM leaves loops as short as these scalar.
    """
    width = FEW if len(lanes) == SEVERAL else len(lanes)
    floats, shorts, places = (ir.VectorType(t, width) for t in (ir.DoubleType(), ir.IntType(16), ir.IntType(32)))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        size, first = arguments[5:7]

        def address(argument: int, index: Any, kind: Any) -> Any:
            array = context.make_array(signature.args[argument])(context, builder, arguments[argument])
            return builder.bitcast(builder.gep(array.data, [index]), kind.as_pointer())

        def spread(value: Any, kind: Any) -> Any:
            single = builder.insert_element(kind(None), value, size.type(0))
            return builder.shuffle_vector(single, single, places(None))

        def term(i: Any) -> tuple[Any, Any]:
            weight = spread(builder.load(address(1, i, floats.element)), floats)
            row = builder.load(address(2, builder.add(builder.mul(i, size), first), floats), align=8)
            times = builder.fadd if logs.literal_value else builder.fmul
            return times(weight, row), spread(builder.trunc(i, shorts.element), shorts)

        def plus(one: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[Any, ...]:
            if not logs.literal_value:
                return builder.fadd(one[0], other[0]), one[1]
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
        builder.store(builder.load(total[0]), address(3, first, floats), align=8)
        if sources != types.none:
            builder.store(builder.load(total[1]), address(4, first, shorts), align=2)

    if not isinstance(logs, types.BooleanLiteral):
        return None
    return types.none(logs, weights, pair, out, sources, types.intp, types.intp, lanes), emit


@fused
def multiply(weights: Floats, pair: Floats, out: Floats, size: int, lanes: tuple[int, ...]) -> None:
    """out = weights @ pair. The last strip may overlap the one before it."""
    width = FEW if len(lanes) == SEVERAL else len(lanes)
    for first in range(0, size, width):
        _strip(False, weights, pair, out, None, size, min(first, size - width), lanes)


@fused
def maximise(
    weights: Floats, pair: Floats, out: Floats, sources: Array | None, size: int, lanes: tuple[int, ...]
) -> None:
    width = FEW if len(lanes) == SEVERAL else len(lanes)
    for first in range(0, size, width):
        _strip(True, weights, pair, out, sources, size, min(first, size - width), lanes)
