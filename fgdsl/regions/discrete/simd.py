"""Vectors of floats in registers, for loops that LLVM would leave scalar. Numba's cache does not notice edits here.

A vector is as long as the tuple `lanes` given when it is made. Vectors and floats add, subtract, multiply and divide,
and `<` and `>` give the masks that `where` and `any_of` take.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable


class Vector(types.Type):
    def __init__(self, width: int, is_mask: bool = False) -> None:
        self.width, self.is_mask = width, is_mask
        super().__init__(f"{'mask' if is_mask else 'vector'}{width}")

    def in_llvm(self) -> Any:
        return ir.VectorType(ir.IntType(1) if self.is_mask else ir.DoubleType(), self.width)


register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.in_llvm()))


def address(context: Any, builder: Any, array: Any, value: Any, index: Any, kind: Any) -> Any:
    """In LLVM, a pointer to a `kind` at a flat index of a contiguous array."""
    assert array.layout == "C"
    return builder.bitcast(
        builder.gep(context.make_array(array)(context, builder, value).data, [index]), kind.as_pointer()
    )


def spread(builder: Any, value: Any, width: int) -> Any:
    """In LLVM, a vector as it is, or a number in every lane."""
    if isinstance(value.type, ir.VectorType):
        return value
    single = builder.insert_element(ir.VectorType(value.type, width)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(single, single, ir.VectorType(ir.IntType(32), width)(None))


@intrinsic
def load(typing: Any, array: Any, first: Any, lanes: Any) -> Any:
    vector = Vector(len(lanes))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(address(context, builder, array, arguments[0], arguments[1], vector.in_llvm()), align=8)

    return vector(array, types.intp, lanes), emit


@intrinsic
def store(typing: Any, array: Any, first: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[2], address(context, builder, array, arguments[0], arguments[1], vector.in_llvm()), align=8
        )

    return types.none(array, types.intp, vector), emit


def _places(context: Any, builder: Any, signature: Any, arguments: Any, width: int) -> Iterator[tuple[Any, Any]]:
    """Each lane and its address, one by one: the instructions that gather and scatter are slower on many processors."""
    (array, positions), first = signature.args[:2], arguments[2]
    for lane in range(width):
        at = address(context, builder, positions, arguments[1], builder.add(first, first.type(lane)), ir.IntType(32))
        index = builder.zext(builder.load(at), first.type)
        yield ir.IntType(32)(lane), address(context, builder, array, arguments[0], index, ir.DoubleType())


@intrinsic
def gather(typing: Any, array: Any, positions: Any, first: Any, lanes: Any) -> Any:
    """`array[positions[first:]]`, where the positions are uint32."""
    vector = Vector(len(lanes))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = vector.in_llvm()(None)
        for lane, place in _places(context, builder, signature, arguments, vector.width):
            values = builder.insert_element(values, builder.load(place), lane)
        return values

    return vector(array, positions, types.intp, lanes), emit


@intrinsic
def scatter(typing: Any, array: Any, positions: Any, first: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for lane, place in _places(context, builder, signature, arguments, vector.width):
            builder.store(builder.extract_element(arguments[3], lane), place)

    return types.none(array, positions, types.intp, vector), emit


@intrinsic
def repeat(typing: Any, value: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return spread(builder, arguments[0], len(lanes))

    return Vector(len(lanes))(types.float64, lanes), emit


@intrinsic
def lane_numbers(typing: Any, lanes: Any) -> Any:
    vector = Vector(len(lanes))
    return vector(lanes), lambda *_: vector.in_llvm()([float(lane) for lane in range(len(lanes))])


@intrinsic
def where(typing: Any, mask: Any, one: Any, other: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(*(spread(builder, argument, mask.width) for argument in arguments))

    return Vector(mask.width)(mask, one, other), emit


@intrinsic
def any_of(typing: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = ir.IntType(mask.width)
        return builder.icmp_unsigned("!=", builder.bitcast(arguments[0], bits), bits(0))

    return types.boolean(mask), emit


def _reduction(vector: Vector, join: Callable[[Any, Any, Any], Any]) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def part(first: int, stop: int) -> Any:
            return builder.shuffle_vector(
                rest, rest, ir.VectorType(ir.IntType(32), stop - first)(list(range(first, stop)))
            )

        rest, odd_ones = arguments[0], []
        while half := rest.type.count // 2:
            odd_ones += [part(2 * half, 2 * half + 1)] if rest.type.count % 2 else []
            rest = join(builder, part(0, half), part(half, 2 * half))
        for other in odd_ones:
            rest = join(builder, rest, other)
        return builder.extract_element(rest, ir.IntType(32)(0))

    return types.float64(vector), emit


@intrinsic
def sum_of(typing: Any, vector: Any) -> Any:
    return _reduction(vector, lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def max_of(typing: Any, vector: Any) -> Any:
    return _reduction(vector, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


def _define(operation: Any, instruction: str) -> None:
    is_comparison = instruction in "<>"

    def typer(left: Any, right: Any) -> Vector | None:
        kinds = {left, right} - {types.float64}
        vector = kinds.pop() if len(kinds) == 1 else None
        return Vector(vector.width, is_comparison) if isinstance(vector, Vector) else None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = [spread(builder, argument, signature.return_type.width) for argument in arguments]
        if is_comparison:
            return builder.fcmp_ordered(instruction, *operands)
        return getattr(builder, instruction)(*operands, flags=["contract"])

    type_callable(operation)(lambda _: typer)
    for pair in (Vector, Vector), (Vector, types.float64), (types.float64, Vector):
        lower_builtin(operation, *pair)(emit)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
_define(operator.lt, "<")
_define(operator.gt, ">")
