"""Decides which scalars go on a grid: as few as make the rest tractable, or spare it all variational messages
where those would be overconfident.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

from fgdsl.compiler.graph.bends import bends, ranged
from fgdsl.compiler.graph.classify import classify
from fgdsl.compiler.graph.enumerable import enumerable
from fgdsl.compiler.graph.nodes import Node, Site, Table, Tie
from fgdsl.compiler.graph.projections import products
from fgdsl.compiler.graph.unknowns import FAMILIES, Unknowns, find_unknowns
from fgdsl.compiler.semantics.expressions import Expr, is_truth
from fgdsl.compiler.semantics.model import TypedModel
from fgdsl.compiler.semantics.request import Request
from fgdsl.errors import ModelError
from fgdsl.message_types import Grid, Point

MOST_GRIDDED = 2
MOST_CANDIDATES = 10


Treated = tuple[Unknowns, list[Node]]


def treat(model: TypedModel, query: Collection[str], request: Request) -> Treated:
    unknowns, nodes = _treat_query(model, query, request)
    if (request.task, request.method) == ("infer", "messages") and not (request.online or request.enumerated):
        unknowns = replace(unknowns, enumerable=enumerable(unknowns, nodes, request.factorize))
    return unknowns, nodes


def _treat_query(model: TypedModel, query: Collection[str], request: Request) -> Treated:
    """What nothing observes must leave the fit as it is. Where messages would not, it is drawn after the fit."""
    fitted = find_unknowns(model, (), False).fitted
    kept = [name for name in query if name in fitted]
    if request.task != "infer" or len(kept) == len(query):
        return _treat(model, query, request)
    cuts = _cuts(_treat(model, kept, request)) | set(request.having(Grid))

    def harmless(names: Collection[str]) -> Treated | None:
        with suppress(ModelError):
            treated = _treat(model, names, request)
            return treated if _cuts(treated) == cuts else None
        return None

    if treated := harmless(query):
        return treated
    for name in query:
        kept += [name] * (name not in kept and bool(harmless([*kept, name])))
    parents = [
        name
        for name, v in model.variables.items()
        if name in fitted and not (v.observed or name in model.abbreviations)
    ]
    unknowns, nodes = _treat(model, list(dict.fromkeys(kept + parents)), request)
    return replace(unknowns, sampled=tuple(name for name in query if name not in kept), asked=tuple(query)), nodes


def _cuts(treated: Treated) -> set[object]:
    """The statements and scalars that are approximated."""
    unknowns, nodes = treated
    curved = (node for node in nodes if any(expr.contains(lambda part: part.op == "tangent") for expr in node.linear))
    cut = (node for node in nodes if isinstance(node, Site) or _is_variational(node))
    return {*unknowns.gridded, *(node.source for node in (*curved, *cut) if not _only_predicts(node, nodes, unknowns))}


def _only_predicts(site: Node, nodes: list[Node], unknowns: Unknowns) -> bool:
    """Whether it gives unobserved states that others read row by row, with no other real unknown. That is exact."""
    if not isinstance(site, Site) or site.name not in unknowns.discrete - unknowns.fitted:
        return False
    names, linked = {site.name}, list[Node]()
    while new := [n for n in nodes if n not in linked and any(port.variables & names for port in n.discrete)]:
        linked += new
        names.update(*(port.variables for node in new for port in node.discrete))
    by_rows = all(
        p.positions == tuple(i.expr for i in n.plate) and not p.shape and p.variable for n in linked for p in n.discrete
    )
    return by_rows and not any(node.linear for node in linked if node is not site)


def _treat(model: TypedModel, query: Collection[str], request: Request) -> Treated:
    """Tangents come last, but before EP on a curve at each node of a grid.

    In a search for the mode, what would go on a grid becomes a point.
    """
    maximise, gridded, points = request.task == "most_probable", list(request.having(Grid)), list(request.having(Point))
    _check_request(model, gridded, points)
    if maximise:
        points += [
            v.name for v in model.variables.values() if v.values in FAMILIES and not v.observed and v.name not in points
        ]

    carried = request.sequel.blocks if request.sequel else ()

    def attempt(names: Collection[str], tangents: bool) -> Treated:
        names = (*request.enumerated, *names)
        fixed = {name: replace(model.variables[name], observed=True) for name in (*names, *points)}
        given = replace(model, variables=model.variables | fixed)
        unknowns = find_unknowns(given, query, maximise, at_points=request.method == "gibbs")
        unknowns = replace(unknowns, learned=frozenset(request.learn), carried=carried)
        on_grid, at_point = ((), (*points, *names)) if maximise else (tuple(names), tuple(points))
        unknowns, nodes = classify(replace(unknowns, gridded=on_grid, points=at_point), tangents, maximise)
        _refuse_equalities(nodes, unknowns)
        in_turn = maximise and (bool(at_point) or any(isinstance(node, Site | Tie) for node in nodes))
        return replace(unknowns, is_maximised_in_turn=in_turn), nodes

    candidates = [
        name for name in _scalars(model) if name not in {*gridded, *points, *request.factorize}.union(*carried)
    ][:MOST_CANDIDATES]
    choices = [
        [*gridded, *names]
        for size in range(MOST_GRIDDED - len(gridded) + 1)
        for names in combinations(candidates, size)
    ]
    refusals = []

    def first(tangents: bool, is_lenient: bool) -> Treated | None:
        second_best = None
        for names in choices:
            try:
                treated = attempt(names, tangents)
            except ModelError as error:
                refusals.append(error)
                continue
            if not is_lenient and (any(bends(*treated)) or ranged(*treated)):
                continue
            if second_best is None and (
                maximise or request.online or set(_overconfident(*treated)).isdisjoint(candidates)
            ):
                return treated
            if not any(map(_is_variational, treated[1])):
                return treated
            second_best = second_best or treated
        return second_best

    chosen = first(False, True) or first(True, True)
    if chosen is None:
        raise refusals[0]
    bent = list(bends(*chosen))
    if any(is_reshaped for _, is_reshaped in bent):
        return first(False, False) or first(True, False) or chosen
    if (ranged(*chosen) or any(node.plate for node, _ in bent)) and not request.online:
        return first(False, False) or chosen
    return chosen


def _is_variational(node: Node) -> bool:
    return isinstance(node, Tie) or (isinstance(node, Table) and node.is_cut)


def _check_request(model: TypedModel, gridded: list[str], points: list[str]) -> None:
    for name in gridded:
        if name not in _scalars(model) or len(gridded) > MOST_GRIDDED:
            message = f"a grid takes up to {MOST_GRIDDED} unobserved real scalars, so it cannot take {name}"
            raise ModelError(message, model.variables[name].span, "Leave it out of messages=.")
    for variable in map(model.variables.__getitem__, points):
        is_assigned = any(relation.name == variable.name and relation.kind == "=" for relation in model.relations)
        if variable.observed or is_assigned or variable.values not in ("real", *FAMILIES):
            message = (
                f"a point stands for an unobserved real variable with a distribution, which {variable.name} is not"
            )
            raise ModelError(message, variable.span, "Leave it out of messages=, or use most_probable.")


def _refuse_equalities(nodes: list[Node], unknowns: Unknowns) -> None:
    """No node of a grid, and no step of a point, would meet an equation between them alone."""
    fixed = {name for name in (*unknowns.gridded, *unknowns.points) if not unknowns.variables[name].states}

    def is_equation(part: Expr) -> bool:
        is_equality = part.op == "==" or (part.op == "distribution" and part.value == "Certain")
        reads = (read for side in part.args for read in side.parts(lambda e: is_truth(e) or e.variable in fixed))
        return is_equality and any(read.variable for read in reads)

    for node in nodes:
        if isinstance(node, Table) and node.log_weight.contains(is_equation):
            names = " and ".join(sorted(fixed & node.log_weight.variables))
            raise ModelError(
                f"{names} would have to meet this equation exactly", node.source.span, "Give it some noise."
            )


def _scalars(model: TypedModel) -> list[str]:
    """Those that could go on a grid, with parameters before Gaussian unknowns."""
    assigned = {relation.name for relation in model.relations if relation.kind == "="}
    found = [v for v in model.variables.values() if not (v.dims or v.observed or v.name in assigned)]
    return [v.name for kind in ("positive", "probability", "real") for v in found if v.values == kind]


def _overconfident(unknowns: Unknowns, nodes: list[Node]) -> Iterator[str]:
    """The variables for which variational messages would be poor: they depend strongly on a plate of unknowns."""
    for node in nodes:
        if isinstance(node, Table | Tie):
            yield from (name for name, powers in node.uses.powers.items() if powers != {1})
        if isinstance(node, Table) and node.is_cut:
            yield from node.parameters
        if isinstance(node, Tie):
            if (
                any(part.indices for part in node.mean.parts(lambda part: part.variable in unknowns.real))
                or node.defines
            ):
                yield from node.uses.powers
            for side in (side for each in products(node.mean, unknowns) for side in each.args):
                if not any(unknowns.variables[name].dims for name in side.variables & unknowns.real):
                    yield from side.variables
