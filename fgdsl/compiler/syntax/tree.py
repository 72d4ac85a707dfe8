"""The syntax tree. Nodes compare by content, whatever their place in the text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from fgdsl.arrays import Floats
from fgdsl.errors import Span


@dataclass(frozen=True)
class Node:
    span: Span = field(compare=False, repr=False)

    @property
    def children(self) -> tuple[Node, ...]:
        return ()

    def walk(self) -> Iterator[Node]:
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending.extend(reversed(node.children))


@dataclass(frozen=True)
class Number(Node):
    value: int | float


@dataclass(frozen=True, eq=False)
class Numbers(Node):
    """A vector or matrix of literal numbers."""

    values: Floats

    __eq__, __hash__ = object.__eq__, object.__hash__


@dataclass(frozen=True)
class Text(Node):
    value: str


@dataclass(frozen=True)
class Name(Node):
    name: str


@dataclass(frozen=True)
class Call(Node):
    """A function or an operator. Unary minus is "neg", and `[a, b]` is "vector"."""

    function: str
    arguments: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.arguments


@dataclass(frozen=True)
class Slice(Node):
    start: Node | None
    stop: Node | None

    @property
    def children(self) -> tuple[Node, ...]:
        return tuple(bound for bound in (self.start, self.stop) if bound is not None)


@dataclass(frozen=True)
class Subscript(Node):
    base: Node
    positions: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.base, *self.positions)


@dataclass(frozen=True, eq=False)
class Statement:
    """One statement.

    | kind             | target       | arguments                                                  |
    | a distribution   | the variable | its parameters, by name                                    |
    | =                | the variable | value                                                      |
    | in               | the variable | domain: a "vector" call, a slice, or nothing for the reals |
    | factor/constrain | none         | value                                                      |
    | index            | the index    | bound                                                      |
    """

    kind: str
    target: Name | Subscript | None
    arguments: dict[str, Node]
    span: Span
    text: str  # on one line

    @property
    def name(self) -> str:
        """The target's name."""
        return split(self.target)[0] if self.target else ""

    @property
    def positions(self) -> tuple[Node, ...]:
        """The target's subscripts."""
        return split(self.target)[1] if self.target else ()

    def walk(self) -> Iterator[Node]:
        for root in (self.target, *self.arguments.values()):
            if root is not None:
                yield from root.walk()


def split(reference: Name | Subscript) -> tuple[str, tuple[Node, ...]]:
    """The name and subscripts of `x` or `x[i, j]`; the name is empty where an expression is subscripted."""
    if isinstance(reference, Name):
        return reference.name, ()
    return (reference.base.name if isinstance(reference.base, Name) else ""), reference.positions


def references(node: Node) -> Iterator[Name | Subscript]:
    """Every name in an expression, together with its subscripts."""
    subscripted: set[int] = set()
    for part in node.walk():
        if isinstance(part, Subscript) and isinstance(part.base, Name):
            subscripted.add(id(part.base))
            yield part
        elif isinstance(part, Name) and id(part) not in subscripted:
            yield part


def summands(node: Node, sign: int = 1) -> list[tuple[int, Node]]:
    """A sum's terms with their signs."""
    match node:
        case Call(function="+" | "-" as operator, arguments=(left, right)):
            return summands(left, sign) + summands(right, sign if operator == "+" else -sign)
    return [(sign, node)]
