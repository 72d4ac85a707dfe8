"""Splits the real unknowns into two sides, so that each product in a tie multiplies one side by the other."""

from __future__ import annotations

from collections.abc import Sequence

import networkx as nx

from fgdsl.compiler.graph.nodes import Node, Tie
from fgdsl.compiler.graph.projections import products
from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.semantics.expressions import Expr
from fgdsl.errors import ModelError


def second_side(nodes: Sequence[Node], unknowns: Unknowns) -> frozenset[str]:
    """Where there is a choice, the second side holds what all rows share."""
    joined = nx.utils.UnionFind(unknowns.real)
    found = [(node, each.args) for node in nodes if isinstance(node, Tie) for each in products(node.mean, unknowns)]
    for node in nodes:
        sides = [side.variables for tie, pair in found if tie is node for side in pair]
        for group in sides or [frozenset().union(*(expr.variables for expr in node.linear))]:
            joined.union(*(group & unknowns.real))

    def group_of(expr: Expr) -> str:
        return joined[min(expr.variables & unknowns.real)]

    def by_rows(node: Node, expr: Expr) -> bool:
        own = expr.parts(lambda part: part.variable in unknowns.real)
        return bool(node.plate) and any(node.plate[0].name in part.indices for part in own)

    apart = nx.Graph((group_of(left), group_of(right)) for _, (left, right) in found)
    is_second: dict[str, bool] = {}
    for node, pair in found:
        shared = min(pair, key=lambda side: (by_rows(node, side), len(side.variables & unknowns.real)))
        for group, distance in nx.shortest_path_length(apart, group_of(shared)).items():
            is_second.setdefault(group, distance % 2 == 0)
        if is_second[group_of(pair[0])] == is_second[group_of(pair[1])]:
            message = f"{pair[0].text} and {pair[1].text} multiply each other, but other statements hold them together"
            raise ModelError(message, node.source.span, "The two factors of a product must be independent a priori.")
    for node, pair in found:
        # Hidden scores can shift all together, and take an intercept with them. So it stays joint with those.
        scores = [side for side in pair if by_rows(node, side) and not is_second[group_of(side)]]
        names = {name for side in scores for name in side.variables & unknowns.real}
        can_shift = bool(names) and not node.defines and not any(unknowns.variables[name].observed for name in names)
        for part in node.mean.parts(lambda part: part.variable in unknowns.real):
            is_second.setdefault(group_of(part.base), not (can_shift or by_rows(node, part)))
    return frozenset(name for name in unknowns.real if is_second.get(joined[name]))
