"""What each name in a model is. Nothing here needs the data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import networkx as nx
import numpy as np

from fgdsl.caching import cached_property
from fgdsl.compiler.syntax.tree import (
    Name,
    Node,
    Number,
    Numbers,
    Statement,
    Subscript,
    references,
    split,
    summands,
)
from fgdsl.compiler.syntax.vocabulary import DISTRIBUTIONS, SPREADS
from fgdsl.errors import DataError, ModelError
from fgdsl.runtime import checks


@dataclass(frozen=True, eq=False)
class Names:
    statements: tuple[Statement, ...]
    definitions: dict[str, list[Statement]]  # for each variable, its ~ and = statements
    domains: dict[str, Statement]
    defaults: dict[str, Node]  # constants that the data may replace
    indices: dict[str, Name]  # each with its first use
    inputs: dict[str, Name]

    @cached_property
    def dependencies(self) -> nx.DiGraph:
        """An edge leads from each variable to those whose definitions read it."""
        graph = nx.DiGraph()
        graph.add_nodes_from(self.definitions)
        for name, statements in self.definitions.items():
            graph.add_edges_from(
                (parent, name) for s in statements for parent, _ in reads(s) if parent in self.definitions
            )
        return graph

    @cached_property
    def readers(self) -> dict[str, list[Statement]]:
        """The statements that read each name."""
        found: dict[str, list[Statement]] = {}
        for statement in self.statements:
            for name, _ in reads(statement):
                found.setdefault(name, []).append(statement)
        return found

    @cached_property
    def recursive(self) -> set[str]:
        """The variables that lie on a cycle of dependencies, as a chain does."""
        graph = self.dependencies
        tangled = {name for part in nx.strongly_connected_components(graph) if len(part) > 1 for name in part}
        return tangled | set(nx.nodes_with_selfloops(graph))

    def is_abbreviation(self, name: str) -> bool:
        """Whether one `=` with only indices as subscripts defines the variable, which then just names an expression."""
        statements = self.definitions[name]
        if len(statements) != 1 or statements[0].kind != "=" or name in self.domains or name in self.recursive:
            return False
        positions = statements[0].positions
        return len(set(positions)) == len(positions) and all(self.is_index(position) for position in positions)

    def is_index(self, node: Node) -> bool:
        return isinstance(node, Name) and node.name in self.indices


def reads(statement: Statement) -> Iterator[tuple[str, Name | Subscript]]:
    """Every name that a statement reads, with its subscripts."""
    for root in (*statement.positions, *statement.arguments.values()):
        for reference in references(root):
            yield split(reference)[0], reference


def resolve(statements: Sequence[Statement]) -> Names:
    definitions: dict[str, list[Statement]] = {}
    domains: dict[str, Statement] = {}
    for statement in statements:
        if statement.kind == "in":
            if domains.setdefault(statement.name, statement).arguments != statement.arguments:
                raise ModelError(f"{statement.name} already has another domain", statement.span)
            definitions.setdefault(statement.name, [])
        elif statement.target and statement.kind != "index":
            definitions.setdefault(statement.name, []).append(statement)
            _check_literals(statement)
    defaults = _defaults(definitions, domains)
    definitions = {name: found for name, found in definitions.items() if name not in defaults}
    indices = _indices(statements, definitions.keys() | defaults.keys())
    inputs: dict[str, Name] = {}
    for statement in statements:
        for node in statement.walk():
            if isinstance(node, Name) and not any(node.name in group for group in (definitions, defaults, indices)):
                inputs.setdefault(node.name, node)
            elif isinstance(node, Subscript) and (name := split(node)[0]) in indices:
                hint = f"Where {name} is a subscript, give it a subscript of its own, as in x[{name}[n]]."
                raise ModelError(
                    f"{name} stands alone in a subscript, so it is an index, not an array", node.span, hint
                )
    return Names(tuple(statements), definitions, domains, defaults, indices, inputs)


def _defaults(definitions: dict[str, list[Statement]], domains: dict[str, Statement]) -> dict[str, Node]:
    candidates = {
        name: found[0]
        for name, found in definitions.items()
        if len(found) == 1 and found[0].kind == "=" and not found[0].positions and name not in domains
    }
    defaults: dict[str, Node] = {}
    while ready := [name for name, s in candidates.items() if all(read in defaults for read, _ in reads(s))]:
        defaults |= {name: candidates.pop(name).arguments["value"] for name in ready}
    return defaults


def _indices(statements: Sequence[Statement], defined: set[str]) -> dict[str, Name]:
    bounds = [s for s in statements if s.kind == "index"]
    for statement in bounds:
        if statement.name in defined:
            raise ModelError(f"{statement.name} is defined elsewhere, so it cannot be an index", statement.span)
    constants = defined | {name for statement in bounds for name, _ in reads(statement)}
    found: list[Node | None] = [statement.target for statement in bounds]
    for statement in statements:
        found += [summands(position)[0][1] for position in statement.positions if _is_shifted(position)]
        found += [p for node in statement.walk() if isinstance(node, Subscript) for p in node.positions]
    indices: dict[str, Name] = {}
    for node in found:
        if isinstance(node, Name) and node.name not in constants:
            indices.setdefault(node.name, node)
    return indices


def _is_shifted(position: Node) -> bool:
    """Whether a target's subscript looks like t + 1, whose t is an index even if it never stands alone."""
    return all(sign > 0 and isinstance(term, Number) for sign, term in summands(position)[1:])


def check_of(distribution: str, parameter: str, rank: int) -> str | None:
    """The check for a parameter whose value has `rank` axes."""
    if distribution == "Normal" and parameter in SPREADS:
        return SPREADS[parameter][rank >= 2]
    return DISTRIBUTIONS[distribution].parameters[parameter]


def _check_literals(statement: Statement) -> None:
    if statement.kind not in DISTRIBUTIONS:
        return
    for parameter, node in statement.arguments.items():
        if isinstance(node, Number | Numbers):
            value = np.asarray(node.value if isinstance(node, Number) else node.values, dtype=float)
            check = check_of(statement.kind, parameter, value.ndim)
            square = value.ndim < 2 or value.shape[-1] == value.shape[-2]
            if check and square and value.ndim >= DISTRIBUTIONS[statement.kind].ranks.get(parameter, 0):
                try:
                    checks.require(check, value, parameter)
                except DataError as error:
                    raise ModelError(str(error), node.span) from None
