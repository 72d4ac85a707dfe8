"""The factor nodes of the graph. Each stands for one statement, or a part of one, over its whole plate."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fgdsl.compiler.graph.conjugacy import Uses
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

    @property
    def parameters(self) -> Collection[str]:
        return ()


@dataclass(frozen=True, eq=False)
class Gaussian(Node):
    """value = mean + noise, where the value is either unknown elements, which this defines, or known."""

    value: Expr
    mean: Expr
    noise: Expr | None
    defines: bool
    spares_carried: bool = False  # it leaves out the elements with a belief from the past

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
    """A factor of discrete unknowns and parameters alone, or of none."""

    log_weight: Expr
    ports: tuple[Expr, ...]
    uses: Uses

    @property
    def is_cut(self) -> bool:
        """Whether it ties a parameter to another unknown."""
        return bool(self.parameters and (self.ports or self.uses.pairs))

    @property
    def discrete(self) -> tuple[Expr, ...]:
        return self.ports

    @property
    def parameters(self) -> Collection[str]:
        return self.uses.powers


@dataclass(frozen=True, eq=False)
class Tie(Node):
    """A factor that variational messages cut. Its `mean` may choose among real unknowns, and multiply two of them.

    It is Normal(`value`; mean, `noise`), or else exp(`body`) with U for the mean. Where it `defines` unknown elements,
    they are subtracted from the mean, and the value is 0.
    """

    mean: Expr
    ports: tuple[Expr, ...]
    uses: Uses
    value: Expr | None = None
    noise: Expr | None = None
    body: Expr | None = None
    defines: bool = False

    @property
    def linear(self) -> tuple[Expr, ...]:
        return (self.mean,)

    @property
    def discrete(self) -> tuple[Expr, ...]:
        return self.ports

    @property
    def parameters(self) -> Collection[str]:
        return self.uses.powers


class Share(NamedTuple):
    """A variable with these known moments, which a site's projection holds `scale` times."""

    scale: Expr
    mean: Expr
    variance: Expr


@dataclass(frozen=True, eq=False)
class Blur:
    """Normal variables that only one site reads, folded into that site, which then reads projection + noise."""

    source: Statement  # of the first of them
    variance: Expr
    shares: dict[str, Share | None]  # by name; None for a variable that is all of what the site reads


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


def folded_in(nodes: Iterable[Node | None]) -> set[str]:
    return {name for node in nodes if isinstance(node, Site) and node.blur for name in node.blur.shares}


@dataclass(frozen=True, eq=False)
class Prediction(Node):
    """Elements that nothing reads, as the average of their `law` over the belief in what it reads.

    | rule     | `law`                                                                            |
    | gaussian | Normal or certain, with an affine mean and known noise                           |
    | tied     | Normal, with a tie's mean and noise                                              |
    | expected | linear in its parameters, whose means it takes                                   |
    | averaged | any other, with U for the `projections`: for one scalar, or the vector of them all |
    """

    target: Expr
    law: Expr
    projections: tuple[Expr, ...]
    ports: tuple[Expr, ...]
    rule: Literal["gaussian", "tied", "expected", "averaged"]
    reads: frozenset[str] = frozenset()  # parameters
    blur: Blur | None = None

    @property
    def linear(self) -> tuple[Expr, ...]:
        return self.law.args[:1] if self.rule in ("gaussian", "tied") else self.projections

    @property
    def parameters(self) -> Collection[str]:
        return sorted(self.reads)

    @property
    def discrete(self) -> tuple[Expr, ...]:
        return self.ports


@dataclass(frozen=True, eq=False)
class Carried(Node):
    """The belief in some whole `variables` that an earlier run left: block `number` of its past."""

    number: int
    variables: tuple[Expr, ...]
    kind: Literal["real", "discrete", "parameter"]

    @property
    def linear(self) -> tuple[Expr, ...]:
        return self.variables * (self.kind == "real")

    @property
    def discrete(self) -> tuple[Expr, ...]:
        return self.variables * (self.kind == "discrete")

    @property
    def parameters(self) -> Collection[str]:
        return [each.value for each in self.variables if self.kind == "parameter"]
