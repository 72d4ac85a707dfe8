"""Finds what EP does badly: curves, on which it may settle on a wrong mode or on none, and scales with bounds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fgdsl.compiler.graph.nodes import Node, Site, Tie
from fgdsl.compiler.graph.projections import degree_between_cuts, depends_on_u
from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.semantics.expressions import Expr, is_truth
from fgdsl.rules.registry import NODES


def bends(unknowns: Unknowns, nodes: Sequence[Node]) -> Iterator[tuple[Node, bool]]:
    """Those whose location turns back, or is a curve that a scalar on the grid reshapes; and whether it is that."""
    variables = map(unknowns.variables.__getitem__, (*unknowns.gridded, *unknowns.points))
    fixed = {variable.name for variable in variables if not (variable.dims or variable.states)}
    for node in nodes:
        if not isinstance(node, Site | Tie) or node.body is None:
            continue
        for density in node.body.parts(lambda part: part.op == "density"):
            law = density.args[0]
            location = law.args[law.value in ("StudentT", "Binomial")]
            is_curve = law.value in ("Normal", "StudentT", "Laplace") and degree_between_cuts(location) > 1
            is_reshaped = bool(fixed & (location.variables | node.linear[0].variables))
            if turns_back(location) or (is_curve and is_reshaped):
                yield node, is_reshaped


def ranged(unknowns: Unknowns, nodes: list[Node]) -> set[str]:
    """The real scalars, with a bound or a user's prior, that sites use as a scale, a rate or a probability."""

    def is_range(part: Expr) -> bool:
        return part.op == "check" and part.value[0] != "finite" and degree_between_cuts(part.args[0]) == 1

    sites = (node for node in nodes if isinstance(node, Site) and node.body.contains(is_range))
    read = {name for site in sites for name in site.projection.variables & unknowns.real}
    return {name for name in read if not unknowns.variables[name].dims and may_be_bounded(name, unknowns)}


def may_be_bounded(name: str, unknowns: Unknowns) -> bool:
    return any(
        relation.reads == {name}
        if relation.kind == "constrain"
        else relation.name == name and relation.source.kind in NODES
        for relation in unknowns.relations
    )


def turns_back(expr: Expr) -> bool:
    """Whether a function of U has an even power, a fold, a wave, a pole, or a product of two functions of U."""
    if not depends_on_u(expr) or is_truth(expr):
        return False
    varying = [depends_on_u(arg) and not is_truth(arg) for arg in expr.args]
    match expr.op:
        case "abs" | "sin" | "cos":
            return True
        case "*" if all(varying):
            return True
        case "^" if expr.args[1].op == "number" and expr.args[1].value % 2 == 0:
            return True
        case "/" if varying[1] and degree_between_cuts(expr.args[1]) == 1:
            return True
    return any(map(turns_back, expr.args))
