"""The node that predicts elements which nothing reads."""

from __future__ import annotations

from fgdsl.compiler.graph import rewrite
from fgdsl.compiler.graph.conjugacy import uses_in
from fgdsl.compiler.graph.laws import is_gaussian, is_tied, law_of
from fgdsl.compiler.graph.nodes import Prediction
from fgdsl.compiler.graph.projections import U, as_vector, is_affine, products, projections
from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.semantics.expressions import Expr
from fgdsl.compiler.semantics.model import Relation
from fgdsl.errors import ModelError


def prediction(relation: Relation, unknowns: Unknowns) -> Prediction:
    source, law, states = relation.source, law_of(relation), unknowns.variables[relation.name].states
    parameters = unknowns.parameters & law.variables
    assert relation.target
    if is_gaussian(relation, unknowns) and not _spans_sides(law, unknowns):
        return Prediction(source, relation.plate, relation.target, law, (), (), "gaussian")
    if (
        not states
        and is_tied(law, unknowns)
        and _needs_tie(law, unknowns)
        and _is_conjugate(law.args[1], relation, unknowns)
    ):
        law, ports = rewrite.ports(law, unknowns)
        return Prediction(source, relation.plate, relation.target, law, (), ports, "tied", parameters)
    if states or not unknowns.is_tabular(law):
        relation = rewrite.elementwise(relation)
    law, found = _projections(relation, unknowns)
    if len(found) == 1 and not found[0].shape:
        law = law.replace({found[0]: U})
    elif found:
        law = as_vector(law, found)
    joined, ports = rewrite.ports(Expr("vector", law, *found), unknowns)
    law, *found = joined.args
    is_linear = law.value in ("Bernoulli", "Flip", "Categorical") and _is_conjugate(law, relation, unknowns)
    assert relation.target
    return Prediction(
        source,
        relation.plate,
        relation.target,
        law,
        tuple(found),
        ports,
        "expected" if parameters and is_linear else "averaged",
        parameters,
    )


def _spans_sides(expr: Expr, unknowns: Unknowns) -> bool:
    return len({name in unknowns.second for name in expr.variables & unknowns.real}) > 1


def _multiplies_sides(expr: Expr, unknowns: Unknowns) -> bool:
    """Whether each product in it has one side of the unknowns in each factor."""
    pairs = products(expr, unknowns)
    return all(
        _spans_sides(pair, unknowns) and not any(_spans_sides(arg, unknowns) for arg in pair.args) for pair in pairs
    )


def _needs_tie(law: Expr, unknowns: Unknowns) -> bool:
    return not unknowns.is_tabular(law) and _multiplies_sides(law.args[0], unknowns)


def _is_conjugate(expr: Expr, relation: Relation, unknowns: Unknowns) -> bool:
    try:
        uses_in(expr, unknowns, relation.source.span)
    except ModelError:
        return False
    return True


def _projections(relation: Relation, unknowns: Unknowns) -> tuple[Expr, list[Expr]]:
    """One scalar, which may be a tie's mean; or affine parts of one side, whose joint belief is known."""
    refusal = ModelError(f"{relation.name} cannot be predicted yet", relation.source.span, "Leave it out with query=.")
    if relation.value.contains(lambda part: part.op == "over" and not is_affine(part, unknowns)):
        raise refusal
    law, found = projections(law_of(relation), unknowns.in_ties)
    if (
        len(found) == 1
        and not found[0].shape
        and is_affine(found[0], unknowns.in_ties)
        and _multiplies_sides(found[0], unknowns)
    ):
        return law, found
    law, found = projections(law_of(relation), unknowns)
    if not all(is_affine(part, unknowns) and part.rank <= 1 for part in found) or _spans_sides(law, unknowns):
        raise refusal
    return law, found
