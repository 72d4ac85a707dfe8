"""Splits the real unknowns into two sides, so that each product in a tie multiplies one side by the other."""

from __future__ import annotations

from collections.abc import Sequence

import networkx as nx

from fgdsl.compiler.graph.nodes import Node, Prediction, Tie
from fgdsl.compiler.graph.projections import products
from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.semantics.expressions import Expr
from fgdsl.errors import ModelError


def second_side(nodes: Sequence[Node], unknowns: Unknowns) -> frozenset[str]:
    """Where there is a choice, the second side holds what all rows share."""
    joined = nx.utils.UnionFind(unknowns.real)
    found: list[tuple[Tie, Expr, Expr]] = []
    for node in (node for node in nodes if not isinstance(node, Prediction)):
        own = [(node, *each.args) for each in products(node.mean, unknowns)] if isinstance(node, Tie) else []
        groups = [side.variables for _, *pair in own for side in pair] or [
            frozenset().union(*(e.variables for e in node.linear))
        ]
        for group in groups:
            joined.union(*(group & unknowns.real))
        found += own  # type: ignore[arg-type]

    def group_of(expr: Expr) -> str:
        return joined[min(expr.variables & unknowns.real)]

    def by_rows(node: Tie, expr: Expr) -> bool:
        own = expr.parts(lambda part: part.variable in unknowns.real)
        return bool(node.plate) and any(node.plate[0].name in part.indices for part in own)

    apart = nx.Graph((group_of(left), group_of(right)) for _, left, right in found)
    is_second: dict[str, bool] = {}
    for node, *pair in found:
        shared = min(pair, key=lambda side: (by_rows(node, side), len(side.variables & unknowns.real)))
        for group, distance in nx.shortest_path_length(apart, group_of(shared)).items():
            is_second.setdefault(group, distance % 2 == 0)
        if is_second[group_of(pair[0])] == is_second[group_of(pair[1])]:
            message = f"{pair[0].text} and {pair[1].text} multiply each other, but other statements hold them together"
            raise ModelError(message, node.source.span, "The two factors of a product must be independent a priori.")
    for node, _, _ in found:
        for part in node.mean.parts(lambda part: part.variable in unknowns.real):
            is_second.setdefault(group_of(part.base), not by_rows(node, part))
    return frozenset(name for name in unknowns.real if is_second.get(joined[name]))
