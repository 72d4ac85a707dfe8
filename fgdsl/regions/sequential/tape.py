"""Records the functions of Normal statements as lists of scalar operations, which a cached kernel can run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fgdsl.arrays import Array, Shape
from fgdsl.regions.sequential.components import workspace
from fgdsl.regions.sequential.factors import flat
from fgdsl.regions.sequential.gaussians import OPERATIONS
from fgdsl.regions.sequential.timeline import Placed, Timeline


class _Register:
    """A number that is yet to be computed. Numpy applies its methods to the entries of an array of them."""

    def __init__(self, tape: Tape, number: int) -> None:
        self.tape, self.number = tape, number

    def __bool__(self) -> bool:
        raise TypeError("a tape cannot branch")

    def __neg__(self) -> Any:
        return self.tape.record("mul", self, -1.0)

    def conjugate(self) -> _Register:
        return self


def _method(name: str, reflected: bool) -> Callable[..., Any]:
    def method(self: _Register, other: Any = 0.0) -> Any:
        if isinstance(other, np.ndarray):
            return NotImplemented
        return self.tape.record(name, *((other, self) if reflected else (self, other)))

    return method


for _name in OPERATIONS:
    for _form in ("{}", "__{}__", "__r{}__"):
        setattr(_Register, _form.format(_name), _method(_name, _form == "__r{}__"))


class Tape:
    """The arguments of `gaussians.forward`. Raises TypeError or IndexError if a function does more than arithmetic.

    A statement's layout holds its counts of inputs, data and outputs, its noise's width, the ends of its lines on the
    tape, where three things start (its results' registers, its rows' slots, and its rows' data and observations), and
    whether it is bent.
    """

    def __init__(self, timeline: Timeline) -> None:
        statements = [placed for placed in timeline.placed if placed.factor.phase < 2]
        widest = max(sum(flat(rows).shape[1] for _, rows in placed.arguments) for placed in statements)
        self._values, self._lines = [0.0] * widest, list[tuple[int, ...]]()  # the first registers take the arguments
        self._integers, self._floats = [np.empty(0, np.intp)], [np.empty(0)]
        layouts = np.array([self._layout(p) if p in statements else [0] * 10 for p in timeline.placed], np.intp)
        most = int(layouts[:, 0].max())
        self.rows = np.stack([timeline.step, timeline.which, timeline.rows], axis=1)[timeline.phase < 2]
        self.work = workspace(max(most, timeline.size))
        lines, registers = np.array(self._lines, np.intp).reshape(-1, 4), np.tile(self._values, (2 * most + 1, 1, 1))
        integers, floats = np.concatenate(self._integers), np.concatenate(self._floats)
        self.arguments = self.rows, layouts, integers, floats, lines, registers, self.work

    def record(self, name: str, left: Any, right: Any) -> Any:
        if name == "pow" and not isinstance(right, _Register) and right == 2:
            name, right = "mul", left
        for one, other in ((left, right), (right, left)):
            if not isinstance(one, _Register) and (name, one) in (("add", 0), ("mul", 1), ("mul", 0)):
                return 0.0 if (name, one) == ("mul", 0) else other
        operands = self._number(left), self._number(right)
        self._lines.append((OPERATIONS.index(name), self._number(0.0), *operands))
        return _Register(self, self._lines[-1][1])

    def _number(self, value: Any) -> int:
        if isinstance(value, _Register):
            return value.number
        self._values.append(float(value))
        return len(self._values) - 1

    def _inputs(self, start: int, shape: Shape) -> Array:
        registers = [_Register(self, start + n) for n in range(np.prod(shape, dtype=int))]
        return np.array(registers, dtype=object).reshape(1, *shape)

    def _layout(self, placed: Placed) -> list[int]:
        factor, first_line, (count, inputs) = placed.factor, len(self._lines), placed.inputs.shape
        starts, arguments = {True: inputs, False: 0}, []
        for variable, rows in placed.arguments:
            arguments.append(self._inputs(starts[variable is None], rows.shape[1:]))
            starts[variable is None] += arguments[-1].size
        parts = zip(factor.function(*arguments), (factor.own, factor.noise_shape), strict=True)
        results = [self._number(each) for part, shape in parts for each in np.broadcast_to(part, (1, *shape)).flat]
        seen = np.full((count, factor.size), np.nan) if factor.seen is None else flat(factor.seen)
        at, floats_at = sum(map(len, self._integers)), sum(map(len, self._floats))
        self._integers += [np.array(results, np.intp), np.hstack([placed.inputs, placed.outputs]).ravel()]
        data = [flat(rows) for variable, rows in placed.arguments if variable is None]
        self._floats.append(np.hstack([*data, seen]).ravel())
        sizes = [inputs, starts[True] - inputs, factor.size, factor.width]
        return [*sizes, first_line, len(self._lines), at, at + len(results), floats_at, factor.is_bent]
