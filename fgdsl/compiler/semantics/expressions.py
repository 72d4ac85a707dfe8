"""Typed expressions.

| op                   | args                | value                     | meaning                                     |
| number, array, text  |                     | the literal               |                                             |
| input, variable      |                     | its name                  | a discrete variable stands for state numbers|
| index                |                     | its name                  |                                             |
| shift                | position, amount    |                           | a subscript t + 1                           |
| range                | start               | its `Dim`                 | a slice, as a vector of positions           |
| ragged, mask         | the row's position  | the input's name          | a padded row of positions; its real entries |
| position             | a computed integer  | `Dim`, text               | checked to lie along that axis              |
| within               | a position          |                           | the same; its index runs over a slice only  |
| label                |                     | `Dim`, label              | where a label lies                          |
| length, turns        |                     | `Dim`, `Index`            | of an axis; of an index in its plate        |
| integer              | a scalar            | text                      | checked to be a whole number                |
| missing              | observed elements   |                           | true where there is no observation          |
| seen                 |                     | a variable's name         | its observations, as an input               |
| sum, odd             | a vector, mask?     |                           | its sum; its xor                            |
| subscript            | base, *positions    |                           | each vector of positions adds an axis       |
| over                 | body                | a plate                   | the array of the body's values on the plate |
| check                | a parameter         | the check, text           | see `runtime.checks`                        |
| noise                | a Normal's spread   | var, sd or precision      |                                             |
| distribution         | *parameters         | its name                  |                                             |
| density              | distribution, value |                           | the log density                             |
| total, parity        | elements, mask?     |                           | sum and xor over many discrete unknowns     |
| tangent              | a smooth function   |                           | its tangent, which counts as affine         |
| terms                | a vector, *ports    |                           | in their place: a function of each element  |
| bound                |                     | its name                  | a lambda's argument                         |

The rest are the language's operators and functions, with `@` resolved to dot, matvec, vecmat or matmul.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fgdsl.compiler.syntax.vocabulary import ELEMENTWISE, LOGICAL
from fgdsl.errors import ModelError, Span
from fgdsl.files.networks import MOST_AXES
from fgdsl.runtime import checks

MAX_NODES = 100_000


@dataclass(eq=False)
class Dim:
    """An axis. Axes that must have one length are merged, by union-find; `root` holds what is known of them all."""

    name: str
    span: Span
    sizes: list[tuple[Expr, Span]] = field(default_factory=list)  # lengths that the text gives
    at_least: int = 0
    from_data: bool = False
    indexed: bool = False  # an index runs over it, and names it
    chain: bool = False
    labels: tuple[str, ...] | None = None
    _parent: Dim | None = None

    @property
    def root(self) -> Dim:
        dim = self
        while dim._parent:
            dim = dim._parent
        return dim

    @property
    def literal(self) -> int | None:
        return next((size.value for size, _ in self.root.sizes if size.op == "number"), None)

    def merge(self, other: Dim, span: Span) -> Dim:
        kept, gone = self.root, other.root
        if kept is gone:
            return kept
        if None not in (kept.literal, gone.literal) and kept.literal != gone.literal:
            raise ModelError(f"lengths {kept.literal} and {gone.literal} do not match here", span)
        if kept.labels and gone.labels and kept.labels != gone.labels:
            raise ModelError(f"states {list(kept.labels)} and {list(gone.labels)} share an axis here", span)
        if (gone.indexed, bool(gone.name)) > (kept.indexed, bool(kept.name)):
            kept, gone = gone, kept
        gone._parent = kept
        kept.sizes += gone.sizes
        kept.at_least = max(kept.at_least, gone.at_least)
        kept.from_data |= gone.from_data
        kept.chain |= gone.chain
        kept.labels = kept.labels or gone.labels
        return kept


class Expr:
    """An expression that holds for each turn of its statement's plate. `shape` lists its own axes."""

    __slots__ = ("_hash", "args", "indices", "nodes", "op", "shape", "span", "value", "variables")

    def __init__(
        self,
        op: str,
        *args: Expr,
        value: Any = None,
        shape: tuple[Dim, ...] = (),
        span: Span | None = None,
    ) -> None:
        self.op, self.args, self.shape, self.span = op, args, shape, span
        self.value: Any = value
        self.variables: frozenset[str] = frozenset([self.value] if op == "variable" else ())
        self.indices: frozenset[str] = frozenset([self.value] if op == "index" else ())
        self.nodes: int = 1
        for arg in args:
            self.variables |= arg.variables
            self.indices |= frozenset() if op == "over" else arg.indices
            self.nodes += arg.nodes
        if self.nodes > MAX_NODES:
            raise ModelError(f"written out, this expression has more than {MAX_NODES:,} parts", span)
        if len(shape) > MOST_AXES:
            raise ModelError(f"this array has more than {MOST_AXES} axes", span)
        self._hash = hash((op, value, args))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Expr)
            and (self._hash, self.op, self.value, self.args) == (other._hash, other.op, other.value, other.args)
        )

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))})" if self.args else str(self.value)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def text(self) -> str:
        return self.span.excerpt if self.span else self.op

    @property
    def base(self) -> Expr:
        return self.args[0] if self.op == "subscript" else self

    @property
    def positions(self) -> tuple[Expr, ...]:
        return self.args[1:] if self.op == "subscript" else ()

    @property
    def variable(self) -> str | None:
        """The variable's name, if this is some of its elements."""
        return self.base.value if self.base.op == "variable" else None

    def with_args(self, *args: Expr) -> Expr:
        if all(new is old for new, old in zip(args, self.args, strict=True)):
            return self
        if self.op == "shift":
            return shift(*args)
        if self.op == "subscript":
            return subscript(*args, span=self.span)
        return Expr(self.op, *args, value=self.value, shape=self.shape, span=self.span)

    def parts(self, wanted: Callable[[Expr], bool]) -> Iterator[Expr]:
        """The largest subexpressions that are `wanted`, from left to right."""
        if wanted(self):
            yield self
        else:
            for arg in self.args:
                yield from arg.parts(wanted)

    def contains(self, wanted: Callable[[Expr], bool]) -> bool:
        return next(self.parts(wanted), None) is not None

    def replace(self, replacements: Mapping[Expr, Expr]) -> Expr:
        if self in replacements:
            return replacements[self]
        return self if self.op == "over" else self.with_args(*(arg.replace(replacements) for arg in self.args))


class Index(NamedTuple):
    """An index of a plate. It skips `start` positions at the start of its axis and `margin` at the end."""

    name: str
    dim: Dim
    start: Expr
    margin: Expr

    @property
    def expr(self) -> Expr:
        return Expr("index", value=self.name)

    @property
    def is_whole(self) -> bool:
        return self.start == ZERO and self.margin == ZERO


Plate = tuple[Index, ...]


def number(value: int | float) -> Expr:
    return Expr("number", value=value)


ZERO, ONE = number(0), number(1)

_FOLDS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "neg": operator.neg,
    "/": np.divide,
    "^": np.float_power,
    "max": max,
}


def apply(op: str, *args: Expr, span: Span | None = None) -> Expr:
    """An operation element by element, on operands whose axes already agree. Arithmetic on numbers is done now."""
    if op in _FOLDS and all(arg.op == "number" for arg in args):
        with np.errstate(all="ignore"):
            value = float(_FOLDS[op](*(float(arg.value) for arg in args)))
        if not np.isfinite(value):
            raise ModelError("this is not a finite number", span)
        return Expr("number", value=int(value) if value % 1 == 0 and abs(value) < 2**53 else value, span=span)
    if (op in ("+", "-") and args[1] == ZERO) or (op in ("*", "/") and args[1] == ONE):
        return args[0]
    if (op, args[0]) in (("+", ZERO), ("*", ONE)):
        return args[1]
    return Expr(op, *args, shape=max((arg.shape for arg in args), key=len), span=span)


def add_up(terms: list[Expr]) -> Expr:
    return reduce(lambda a, b: apply("-", a, b.args[0]) if b.op == "neg" else apply("+", a, b), terms, ZERO)


def terms(expr: Expr) -> list[Expr]:
    """The summands of an expression, which `add_up` puts together again."""
    if expr.op == "neg":
        return [term.args[0] if term.op == "neg" else apply("neg", term) for term in terms(expr.args[0])]
    if expr.op in ("+", "-"):
        left, right = expr.args
        return terms(left) + terms(right if expr.op == "+" else apply("neg", right))
    return [expr]


def shift(position: Expr, amount: Expr) -> Expr:
    if position.op == "shift":
        position, amount = position.args[0], apply("+", position.args[1], amount)
    if position.op == "number":
        return apply("+", position, amount)
    return position if amount == ZERO else Expr("shift", position, amount, shape=position.shape)


def whole(dim: Dim) -> Expr:
    """The slice `:`."""
    return Expr("range", ZERO, value=dim, shape=(dim,))


def subscript(base: Expr, *positions: Expr, span: Span | None = None) -> Expr:
    """`base[positions]`, pushed as far into `base` as it goes."""
    while positions and positions[-1] == whole(base.shape[len(positions) - 1]):
        positions = positions[:-1]
    if not positions:
        return base
    shape = (*(dim for position in positions for dim in position.shape), *base.shape[len(positions) :])
    if len(shape) < base.rank and not any(position.shape for position in positions):
        if base.op == "range":
            return shift(positions[0], base.args[0]) if not base.indices else apply("+", base.args[0], positions[0])
        if base.op == "subscript":
            outer, inner = list(positions), []
            for position, axis in zip(base.positions, base.base.shape, strict=False):
                place = subscript(position, *outer[: position.rank])
                is_part = position.op == "range" and position.value.root is not axis.root and place.indices
                inner.append(Expr("within", place, shape=place.shape) if is_part else place)
                del outer[: position.rank]
            return subscript(base.base, *inner, *outer, span=span or base.span)
        unknown_check = base.op == "check" and base.variables and base.value[0] not in checks.AXES
        if base.op in ELEMENTWISE or base.op == "position" or unknown_check:
            args = [subscript(arg, *positions[base.rank - arg.rank :]) for arg in base.args]
            return Expr(base.op, *args, value=base.value, shape=shape, span=base.span)
    return Expr("subscript", base, *positions, shape=shape, span=span or base.span)


def is_truth(expr: Expr) -> bool:
    """Whether the operation gives 0 or 1."""
    return expr.op in LOGICAL or expr.op in ("xor", "parity", "odd")
