"""The typed model: what the semantics stage gives."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

from fgdsl.compiler.semantics.expressions import ZERO, Dim, Expr, Plate, apply, number, shift, subscript
from fgdsl.compiler.syntax.tree import Numbers, Statement
from fgdsl.errors import Span


@dataclass(eq=False)
class Variable:
    name: str
    dims: tuple[Dim, ...]
    values: str  # as in `Distribution.values`
    span: Span
    observed: bool = False
    gaps: bool = False
    declared: bool = False  # by `in`, so elements with no definition have weight 1
    is_vector: bool = False  # its statements leave its last axis without a subscript
    states: Dim | None = None  # for a discrete variable
    start: int = 0  # the value of its state 0, where the values are a range
    numbers: Numbers | None = None  # or else the value of each state

    @property
    def expr(self) -> Expr:
        return Expr("variable", value=self.name, shape=self.dims, span=self.span)

    def value_of(self, code: Expr) -> Expr:
        """The values of the states numbered `code`."""
        if self.numbers is not None and self.states is not None:
            return subscript(Expr("array", value=self.numbers, shape=(self.states,)), code, span=code.span)
        return apply("+", code, number(self.start), span=code.span)


@dataclass(eq=False)
class Input:
    name: str
    dims: tuple[Dim, ...]
    into: Dim | None = None  # the axis that it subscripts
    ragged: bool = False
    even: bool = False  # ragged, but used where rows must have one length
    as_number: bool = False
    as_text: bool = False
    default: Expr | None = None  # where a learned input starts, if the data does not give it


@dataclass(frozen=True, eq=False)
class Relation:
    """A typed statement.

    | kind      | target   | value                                           |
    | ~         | elements | a distribution                                  |
    | =         | elements | what they equal (a state's value, not number)   |
    | factor    | none     | the factor                                      |
    | constrain | none     | the condition                                   |
    """

    kind: str
    plate: Plate
    target: Expr | None
    value: Expr
    source: Statement

    @property
    def name(self) -> str:
        """The target's name."""
        return self.source.name

    @property
    def reads(self) -> frozenset[str]:
        positions = self.target.positions if self.target else ()
        return self.value.variables.union(*(position.variables for position in positions))

    @property
    def time(self) -> Expr | None:
        """When it holds along its plate's chain: at its target's place, or else at the last place that it reads.

        A window or a computed subscript counts as the index itself.
        """
        index = next((index.expr for index in self.plate if index.dim.root.chain), None)
        amounts = {
            position.args[1] if position.op == "shift" and position.args[0] == index else ZERO: None
            for part in (self.target or self.value).parts(lambda part: part.op in ("subscript", "over"))
            for position in part.positions
            if position.contains(lambda each: each == index)
        }
        return shift(index, reduce(partial(apply, "max"), amounts)) if index and amounts else index


@dataclass(frozen=True)
class TypedModel:
    variables: dict[str, Variable]
    inputs: dict[str, Input]
    relations: tuple[Relation, ...]
    indices: dict[str, Dim]
    ranges: dict[str, int]  # the indices that the data sizes or labels by name, with the rank of that data
    abbreviations: frozenset[str]  # variables that only name an expression
    dims: tuple[Dim, ...]  # one root each, with distinct names
    forecast: frozenset[str] = frozenset()  # observed only in an earlier run, and so no evidence in this one
