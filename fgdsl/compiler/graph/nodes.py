"""The factor nodes of the graph. Each stands for one statement, or a part of one, over its whole plate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from fgdsl.compiler.semantics.expressions import Expr, Plate
from fgdsl.compiler.syntax.tree import Statement


@dataclass(frozen=True, eq=False)
class Node:
    source: Statement
    plate: Plate

    @property
    def name(self) -> str:
        """Names its messages."""
        return self.source.name or self.source.kind

    @property
    def label(self) -> str:
        """Names it in errors."""
        return self.source.name or self.source.text

    @property
    def linear(self) -> tuple[Expr, ...]:
        """The affine functions of real unknowns that it reads."""
        return ()

    @property
    def discrete(self) -> tuple[Expr, ...]:
        """The discrete unknowns that it reads."""
        return ()


@dataclass(frozen=True, eq=False)
class Gaussian(Node):
    """value = mean + noise, where the value is either unknown elements, which this defines, or known."""

    value: Expr
    mean: Expr
    noise: Expr | None
    defines: bool

    @property
    def linear(self) -> tuple[Expr, ...]:
        return (self.value, self.mean) if self.defines else (self.mean,)


@dataclass(frozen=True, eq=False)
class Potential(Node):
    """exp(weighted_mean·projection − precision·projection²/2)"""

    projection: Expr
    precision: Expr
    weighted_mean: Expr

    @property
    def linear(self) -> tuple[Expr, ...]:
        return (self.projection,)


@dataclass(frozen=True, eq=False)
class Table(Node):
    """A factor of discrete unknowns alone, or of none."""

    log_weight: Expr
    ports: tuple[Expr, ...]

    @property
    def discrete(self) -> tuple[Expr, ...]:
        return self.ports


@dataclass(frozen=True, eq=False)
class Blur:
    """A Normal variable that only one site reads, folded into that site: variable = projection + noise."""

    source: Statement
    elements: Expr
    variance: Expr


@dataclass(frozen=True, eq=False)
class Site(Node):
    """A factor of one real projection U, and perhaps of discrete unknowns, whose message EP approximates.

    | rule       | `body`                                                     |
    | probit     | the value: known, or its one port                          |
    | interval   | the log weight, a step function of U                       |
    | quadrature | the log weight                                             |
    | censored   | a piecewise linear function of U, whose value is `observed`|
    """

    rule: Literal["probit", "interval", "quadrature", "censored"]
    projection: Expr
    body: Expr
    ports: tuple[Expr, ...]
    observed: Expr | None = None
    blur: Blur | None = None

    @property
    def linear(self) -> tuple[Expr, ...]:
        return (self.projection,)

    @property
    def discrete(self) -> tuple[Expr, ...]:
        return self.ports


@dataclass(frozen=True, eq=False)
class Prediction(Node):
    """Elements that nothing reads, as the average of their `law` over the belief in what it reads.

    A Normal or certain law with an affine mean has no projections, since its result is Gaussian in closed form.
    Otherwise U stands for the projections in `law`: for one scalar, or for the vector of them all.
    """

    target: Expr
    law: Expr
    projections: tuple[Expr, ...]
    ports: tuple[Expr, ...]
    is_gaussian: bool
    blur: Blur | None = None

    @property
    def linear(self) -> tuple[Expr, ...]:
        return self.law.args[:1] if self.is_gaussian else self.projections

    @property
    def discrete(self) -> tuple[Expr, ...]:
        return self.ports
