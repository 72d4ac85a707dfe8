"""Typed expressions as numpy code.

A value has the axes of its statement's plate first and its own axes last, and broadcasts along the plate. In a table,
one axis for each port comes before the plate.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from fgdsl.compiler.graph.projections import depends_on_u
from fgdsl.compiler.semantics.expressions import ONE, ZERO, Expr, Index, Plate, apply, is_truth
from fgdsl.compiler.semantics.learned import inputs_in
from fgdsl.compiler.syntax.vocabulary import COMPARISONS, MATHEMATICAL
from fgdsl.errors import DataError, ModelError
from fgdsl.rules.registry import NODES
from fgdsl.runtime import checks

if TYPE_CHECKING:
    from fgdsl.compiler.schedule.context import Context

COMPARISON, SUM, PRODUCT, SIGN, POWER, ATOM = range(6)  # how tightly code binds
_INFIX = {"+": SUM, "-": SUM, "shift": SUM, "*": PRODUCT, "/": PRODUCT} | dict.fromkeys(COMPARISONS, COMPARISON)
_NUMPY = {name: name for name in (*MATHEMATICAL, "matvec", "vecmat", "matmul")} | {
    "dot": "vecdot",
    "^": "float_power",
    "and": "logical_and",
    "or": "logical_or",
    "not": "logical_not",
    "xor": "logical_xor",
}
_RISKY = ("/", "^", "log", "sqrt", "exp")  # they can leave the finite numbers


def quoted(text: str) -> str:
    """Any text as a string literal."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)


def tupled(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


@dataclass(frozen=True)
class Printer:
    context: Context
    plate: Plate = ()
    bound: Mapping[Expr, str] = field(default_factory=dict)  # parts that already have a name, and vary
    on_rows: bool = False  # the plate is flattened to some rows, and its indices are bound
    arrays: Mapping[str, str] | None = None  # what the variables stand for, if not for themselves
    traced: bool = False  # learned inputs can be sent messages

    def binding(self, names: Mapping[Expr, str]) -> Printer:
        return replace(self, bound={**self.bound, **names})

    @property
    def rank(self) -> int:
        return 1 if self.on_rows else len(self.plate)

    @property
    def shape(self) -> list[str]:
        """The plate's lengths."""
        if self.on_rows:
            return [f"len({self.bound[self.plate[0].expr]})"]
        return [self.context.turns(index) for index in self.plate]

    @property
    def has_draws(self) -> bool:
        """Whether parameters stand for draws from their beliefs."""
        return any(part.variable in self.context.unknowns.parameters for part in self.bound)

    def varies(self, expr: Expr) -> bool:
        """Whether its value has leading axes."""
        return bool(expr.indices) or (bool(self.bound) and expr.contains(self.bound.__contains__))

    def code(self, expr: Expr, tightness: int = COMPARISON) -> str:
        """Code for its value as a number, in brackets if it binds less tightly than asked."""
        text, binds = self._print(expr)
        if is_truth(expr) and expr not in self.bound:
            text, binds = f"1 * {text if binds > PRODUCT else f'({text})'}", PRODUCT
        return text if binds >= tightness else f"({text})"

    def truth(self, expr: Expr) -> str:
        return self._print(expr)[0]

    def aligned(self, expr: Expr, rank: int, tightness: int = COMPARISON) -> str:
        """Code that broadcasts against values with `rank` axes of their own."""
        if expr.rank >= rank or not self.varies(expr) or not (self.rank or self.bound):
            return self.code(expr, tightness)
        return f"{self.code(expr, ATOM)}[{', '.join(['...', *['None'] * (rank - expr.rank), *[':'] * expr.rank])}]"

    def finite(self, expr: Expr) -> Expr:
        """An affine expression in which known parts that could be infinite or undefined are checked."""
        expr = self._with_idle_branches_at_one(expr)
        parts = expr.parts(self.context.unknowns.is_known)
        risky = [part for part in parts if part.op != "check" and part.contains(lambda inner: inner.op in _RISKY)]
        checked = {
            part: Expr("check", part, value=("finite", part.text), shape=part.shape, span=part.span) for part in risky
        }
        divisions = expr.parts(lambda part: part.op in ("/", "tangent") and not self.context.unknowns.is_known(part))
        for division in (part for part in divisions if part.op == "/"):
            top, bottom = division.args
            checked[division] = self.finite(apply("*", top, apply("/", ONE, bottom, span=division.span)))
        return expr.replace(checked)

    def _with_idle_branches_at_one(self, expr: Expr, taken: Expr | None = None) -> Expr:
        """An affine `ifelse` adds both branches, so what could be infinite is 1 where its branch is not `taken`."""
        is_known, args = self.context.unknowns.is_known, expr.args
        if expr.op in ("subscript", "over", "tangent") or (is_known(expr) and taken is None):
            return expr
        if taken is not None and is_known(expr) and expr.op in _RISKY:
            return apply("ifelse", taken, expr, ONE, span=expr.span)
        if expr.op == "ifelse" and not is_known(expr) and is_known(args[0]) and not args[0].shape:
            cases = [apply(test, args[0], ZERO) for test in ("!=", "==")]
            cases = cases if taken is None else [apply("and", taken, case) for case in cases]
            return expr.with_args(args[0], *map(self._with_idle_branches_at_one, args[1:], cases))
        if taken is not None and expr.op == "/" and is_known(args[1]) and args[1].op != "number":
            args = args[0], apply("ifelse", taken, args[1], ONE, span=args[1].span)
        is_affine = not is_known(expr) or expr.op in ("+", "-", "*", "neg")
        return expr.with_args(*(self._with_idle_branches_at_one(arg, taken) for arg in args)) if is_affine else expr

    def index(self, index: Index) -> str:
        """An index's values, along its own axis of the plate."""
        if index.expr in self.bound:
            return self.bound[index.expr]
        stop = self.code(apply("-", self.context.length(index.dim), index.margin))
        bounds = stop if index.start == ZERO else f"{self.code(index.start)}, {stop}"
        later = len(self.plate) - 1 - self.plate.index(index)
        hint = index.name.split()[0]
        return self.context.steps.add(hint, f"np.arange({bounds})" + (f"[:{', None' * later}]" if later else ""))

    def key(self, positions: Sequence[Expr], *, plain: bool = False) -> list[str]:
        """The subscripts that pick these positions: slices where they can be, unless `plain` arrays are asked for."""
        if not plain and (slices := self._slices(positions)) is not None:
            return slices
        own = sum(position.rank for position in positions)
        key, before = [], 0
        for position in positions:
            after = own - before - position.rank
            padding = [*["None"] * before * self.varies(position), *[":"] * position.rank, *["None"] * after]
            padded = (
                "None" in padding
                and (position.shape or self.varies(position))
                and (self.rank or position.shape or self.bound)
            )
            key.append(f"{self.code(position, ATOM)}[..., {', '.join(padding)}]" if padded else self.code(position))
            before += position.rank
        return key

    def _slices(self, positions: Sequence[Expr]) -> list[str] | None:
        names = [index.name for index in self.plate]
        key: list[str] = []
        last: int | None = None  # the plate axis reached
        closed = False
        for position in positions:
            index, amount = position.args if position.op == "shift" else (position, ZERO)
            if not self.varies(position) and not position.shape:
                key.append(self.code(position))
            elif index.op == "index" and self.bound.keys().isdisjoint((index, position)) and not closed:
                axis = names.index(index.value)
                window = _window(self.plate[axis], amount)
                if window is None or (last is not None and axis <= last):
                    return None
                key += ["None"] * (axis - last - 1 if last is not None else 0) + [window]
                last = axis
            elif position.op == "range" and not self.varies(position):
                key += ["None"] * (len(names) - 1 - last if last is not None and not closed else 0)
                start, stop = position.args[0], apply("+", position.args[0], self.context.length(position.value))
                key.append(f"{self.code(start)}:{self.code(stop)}")
                closed = True
            else:
                return None
        key += ["None"] * (len(names) - 1 - last if last is not None and not closed else 0)
        while key and key[-1] == ":":
            key.pop()
        return key

    def _subscripted(self, base: str, positions: Sequence[Expr]) -> str:
        key = self.key(positions)
        return f"{base}[{', '.join(key)}]" if key else base

    def _print(self, expr: Expr) -> tuple[str, int]:
        if expr in self.bound:
            return self.bound[expr], ATOM
        op, args = expr.op, expr.args
        if op == "number":
            return repr(expr.value), SIGN if expr.value < 0 else ATOM
        if op in ("+", "shift") and args[1].op == "number" and args[1].value < 0:
            return f"{self.code(args[0], SUM)} - {-args[1].value}", SUM
        if op in _INFIX:
            binds = _INFIX[op]
            left = self.aligned(args[0], expr.rank, binds + (binds == COMPARISON))
            return f"{left} {'+' if op == 'shift' else op} {self.aligned(args[1], expr.rank, binds + 1)}", binds
        if op == "neg":
            return f"-{self.code(args[0], POWER)}", SIGN
        if op == "^" and args[1].op == "number" and args[1].value in (2, 3):
            return f"{self.code(args[0], ATOM)} ** {args[1].value}", POWER
        if op == "range":
            steps = f"np.arange({self.code(self.context.length(expr.value))})"
            return (steps, ATOM) if args[0] == ZERO else (f"{self.aligned(args[0], 1, SUM)} + {steps}", SUM)
        if op == "odd":
            return f"{self._sum(expr)} % 2 == 1", COMPARISON
        if op == "within":
            return self._print(args[0])
        if op == "length":
            return self._print(self.context.length(expr.value))
        if op == "ifelse" and self._is_linear(expr):
            holds = args[0] if is_truth(args[0]) else apply("!=", args[0], ZERO)
            return self._print(apply("+", apply("*", holds, args[1]), apply("*", apply("not", holds), args[2])))
        if op == "missing" and expr.value:
            dims = self.context.model.variables[expr.value].dims[: len(args)]
            shape = tupled([self.code(self.context.length(dim)) for dim in dims])
            return self._subscripted(f"options.past.holds({quoted(expr.value)}, {shape})", args), ATOM
        if op == "missing":
            variable = self.context.unknowns.variables[args[0].base.value]
            coded = variable.states or variable.values == "count"
            return (f"{self.code(args[0])} < 0", COMPARISON) if coded else (f"np.isnan({self.code(args[0])})", ATOM)
        if op == "check":
            return self._check(expr)
        return self._atom(expr), ATOM

    def _atom(self, expr: Expr) -> str:
        context, op, args = self.context, expr.op, expr.args
        if op in _NUMPY:
            logical, matrices = is_truth(expr), op in ("dot", "matvec", "vecmat", "matmul")
            operands = (
                self.truth(a) if logical and a.rank == expr.rank else self.aligned(a, 0 if matrices else expr.rank)
                for a in args
            )
            return f"np.{_NUMPY[op]}({', '.join(operands)})"
        match op:
            case "named":
                return expr.value
            case "array":
                return self._array(expr, expr.value.values)
            case "text":
                return f"checks.label({quoted(expr.value)}, {self.code(args[0])}, {quoted(args[0].value)})"
            case "origin" | "elapsed":
                return f"lengths[{quoted(expr.value.root.name)}].{op}()"
            case "tangent":
                return context.curves.tangent(self, args[0])
            case "rule":
                return f"{self.code(args[0])}.tilt({self.code(args[1])})"
            case "input" | "variable" if self.traced and expr.value in context.learned:
                return f"sweep.traced[{quoted(expr.value)}]"
            case "bilinear":
                return f"products.Bilinear({self.code(args[0])})"
            case "plain":
                return f"plain({self.code(args[0])})"
            case "input" if self.arrays and expr.value in self.arrays:
                return self.arrays[expr.value]
            case "input":
                return context.data[expr.value] + ".positions" * context.model.inputs[expr.value].ragged
            case "seen":
                return context.data[expr.value]
            case "variable":
                return (self.arrays or context.arrays).get(expr.value) or context.data[expr.value]
            case "index":
                return self.index(next(index for index in self.plate if index.name == expr.value))
            case "turns":
                return context.turns(expr.value)
            case "ragged" | "mask":
                return self._subscripted(f"{context.data[expr.value]}.{'mask' if op == 'mask' else 'positions'}", args)
            case "subscript" | "choose" if self.varies(args[0]):
                return f"plates.pick({self.code(args[0])}, {args[0].rank}, {self._picked(args[1:])})"
            case "subscript":
                return self._subscripted(self.code(args[0], ATOM), args[1:])
            case "position":
                dim, text = expr.value
                return f"checks.subscript({self.code(args[0])}, {self.code(context.length(dim))}, {quoted(text)})"
            case "label":
                return f"lengths[{quoted(expr.value[0].root.name)}].position({quoted(expr.value[1])})"
            case "integer":
                return context.steps.add(expr.value, f"checks.integer({self.code(args[0])}, {quoted(expr.value)})")
            case "max":
                return f"max({self.code(args[0])}, {self.code(args[1])})"
            case "eye" | "zeros" | "ones":
                lengths = [self.code(context.length(dim)) for dim in expr.value]
                return f"np.{op}({lengths[0] if len(lengths) == 1 else tupled(lengths)})"
            case "diag":
                return f"({self.code(args[0], ATOM)}[..., None] * np.eye({self.code(context.length(expr.shape[0]))}))"
            case "diagonal":
                return f"np.diagonal({self.code(args[0])}, axis1=-2, axis2=-1)"
            case "ifelse":
                condition = self.truth(args[0]) if args[0].rank == expr.rank else self.aligned(args[0], expr.rank)
                return f"np.where({condition}, {', '.join(self.aligned(arg, expr.rank) for arg in args[1:])})"
            case "vector":
                stack = "gaussian.stack" if self._is_linear(expr) else "plates.stack"
                return f"{stack}([{', '.join(map(self.code, args))}]{f', {-expr.rank}' * (expr.rank > 1)})"
            case "sum":
                return self._sum(expr)
            case "over":
                inner = Printer(context, expr.value, arrays=self.arrays, traced=self.traced)
                shape = tupled([self.code(context.length(dim)) for dim in expr.shape])
                spread = "{}.broadcast({})" if self._is_linear(expr) else "np.broadcast_to({}, {})"
                return context.steps.add(expr.text.partition("[")[0], spread.format(inner.code(args[0], ATOM), shape))
            case "noise":
                return self.noise(expr, expr.rank)
            case "distribution":
                return self._distribution(expr)
            case "density":
                value = replace(self, traced=self.traced and args[0].value not in NODES).code(args[1])
                return f"{self.code(args[0])}.log_density({value})"
        raise AssertionError(f"no code for {op}")

    def _picked(self, positions: Sequence[Expr]) -> str:
        own = sum(position.rank for position in positions)
        return ", ".join(self.key(positions, plain=True)) + f", adds={own}" * bool(own)

    def _is_linear(self, expr: Expr) -> bool:
        return self.arrays is None and not self.context.unknowns.is_tabular(expr)

    def _array(self, expr: Expr, values: np.ndarray) -> str:
        hint = expr.text if expr.text.isidentifier() else f"{getattr(self.context.steps.heading, 'name', '')}_numbers"
        return self.context.steps.add(hint, f"np.array({values.tolist()})")

    def _sum(self, expr: Expr) -> str:
        summed, *mask = expr.args
        if self._is_linear(expr):
            code = self.code(summed)
            for dim in reversed(summed.shape):
                weights = self.truth(mask[0]) if mask else f"np.ones({self.code(self.context.length(dim))})"
                code = f"np.vecdot({code}, {weights})"
            return code
        code = self.code(apply("ifelse", mask[0], summed, ZERO) if mask else summed)
        return f"np.sum({code}, axis={-1 if summed.rank == 1 else tuple(range(-summed.rank, 0))})"

    def _check(self, expr: Expr) -> tuple[str, int]:
        (check, text), value = expr.value, expr.args[0]
        if value.op in ("number", "array"):
            try:
                passed = checks.require(check, np.asarray(getattr(value.value, "values", value.value), float), text)
            except DataError as error:
                raise ModelError(str(error), expr.span) from None
            return self._print(value) if value.op == "number" else (self._array(value, passed), ATOM)
        if not self.context.unknowns.parameters.isdisjoint(value.variables) and not self.has_draws:
            return self._print(value)
        if depends_on_u(value):
            sure = value.op == "exp" and check in ("positive", "non_negative")
            return self._print(value) if sure else (f"checks.or_nan({quoted(check)}, {self.code(value)})", ATOM)
        if value.variable and check == "binary" and self.context.unknowns.variables[value.variable].values == check:
            return self._print(value)
        shifted = value.op == "subscript" and not value.variables and any(p.op == "shift" for p in value.positions)
        code = f"checks.require({quoted(check)}, {self.code(value)}, {quoted(self.code(value) if shifted else text)})"
        if self.bound and self.varies(value):
            return code, ATOM
        return self.context.steps.add(f"{text if text.isidentifier() else 'parameter'}_checked", code), ATOM

    def noise(self, noise: Expr | None, rank: int) -> str:
        """A Normal's noise, for values with `rank` axes of their own."""
        if noise is None:
            return "normal.NO_NOISE"
        spread = noise.args[0]
        if spread.rank >= 2:
            code = self.aligned(spread, rank + 1)
            return f"normal.covariance({code if noise.value == 'var' else f'np.linalg.inv({code})'})"
        form = {"var": "{}", "sd": "{} ** 2", "precision": "1 / {}"}[noise.value]
        return f"normal.variance({form.format(self.aligned(spread, rank, COMPARISON if form == '{}' else ATOM))})"

    def _distribution(self, expr: Expr) -> str:
        if expr.value == "Normal":
            mean, noise = expr.args
            axes = f", axes={expr.rank}" * bool(expr.rank)
            return f"Normal({self.aligned(mean, expr.rank)}, {self.noise(noise, expr.rank)}{axes})"
        if expr.value in NODES:  # a user's code need not be traceable
            self.context.fitting.differenced |= inputs_in(expr) | expr.variables
            arguments = map(replace(self, traced=False).code, expr.args)
            return f"registry.NODES[{quoted(expr.value)}].law({', '.join(arguments)})"
        return f"{expr.value}({', '.join(map(self.code, expr.args))})"


def _window(index: Index, amount: Expr) -> str | None:
    """The slice that a shifted index runs over, if its ends are literal."""
    start, margin = apply("+", index.start, amount), apply("-", index.margin, amount)
    if start.op != "number" or margin.op != "number" or start.value < 0 or margin.value < 0:
        return None
    return f"{start.value or ''}:{-margin.value or ''}"
