"""Decides which scalars go on a grid: as few as make the rest tractable, or spare it all variational messages
where those would be overconfident.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import combinations

from fgdsl.compiler.graph.classify import classify
from fgdsl.compiler.graph.nodes import Node, Table, Tie
from fgdsl.compiler.graph.projections import products
from fgdsl.compiler.graph.unknowns import Unknowns, find_unknowns
from fgdsl.compiler.semantics.model import TypedModel
from fgdsl.errors import ModelError

MOST_GRIDDED = 2
MOST_CANDIDATES = 10


def treat(
    model: TypedModel, query: Collection[str], maximise: bool, gridded: Collection[str], factorize: Collection[str]
) -> tuple[Unknowns, list[Node]]:
    """`gridded` scalars are on the grid in any case, and those to `factorize` never."""

    def attempt(names: Collection[str]) -> tuple[Unknowns, list[Node]]:
        fixed = {name: replace(model.variables[name], observed=True) for name in names}
        unknowns = find_unknowns(replace(model, variables=model.variables | fixed), query, maximise)
        return classify(replace(unknowns, gridded=tuple(names)))

    possible = _scalars(model)
    for name in gridded:
        if name not in possible or len(gridded) > MOST_GRIDDED:
            message = f"a grid takes up to {MOST_GRIDDED} unobserved real scalars, so it cannot take {name}"
            raise ModelError(message, model.variables[name].span, "Leave it out of messages=.")
    candidates = [name for name in possible if name not in {*gridded, *factorize}][:MOST_CANDIDATES]
    second_best, refusal = None, None
    for size in range(MOST_GRIDDED - len(gridded) + 1):
        for names in combinations(candidates, size):
            try:
                treated = attempt([*gridded, *names])
            except ModelError as error:
                refusal = refusal or error
                continue
            if second_best is None and set(_overconfident(*treated)).isdisjoint(candidates):
                return treated
            if not any(isinstance(node, Tie) or (isinstance(node, Table) and node.is_cut) for node in treated[1]):
                return treated
            second_best = second_best or treated
    if second_best:
        return second_best
    assert refusal
    raise refusal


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
