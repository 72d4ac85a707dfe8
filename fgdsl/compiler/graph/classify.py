"""Chooses the kind of node for each statement, from how its unknowns enter it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fgdsl.compiler.graph import rewrite
from fgdsl.compiler.graph.conjugacy import Uses, not_conjugate, uses_in
from fgdsl.compiler.graph.folding import fold_noise
from fgdsl.compiler.graph.laws import is_gaussian, is_tied, law_of
from fgdsl.compiler.graph.nodes import Carried, Gaussian, Node, Potential, Site, Table, Tie
from fgdsl.compiler.graph.predictions import prediction
from fgdsl.compiler.graph.projections import U, cuts, degree_between_cuts, is_affine, projections, quadratic
from fgdsl.compiler.graph.sides import second_side
from fgdsl.compiler.graph.tangents import with_tangents
from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.semantics.continuation import is_carried
from fgdsl.compiler.semantics.expressions import ZERO, Expr, Plate, add_up, apply, is_truth
from fgdsl.compiler.semantics.model import Relation
from fgdsl.compiler.syntax.tree import Statement
from fgdsl.compiler.syntax.vocabulary import DISTRIBUTIONS
from fgdsl.errors import ModelError


def classify(unknowns: Unknowns, tangents: bool = False, maximise: bool = False) -> tuple[Unknowns, list[Node]]:
    """The nodes, and the unknowns with the sides that their products ask for."""
    nodes: list[Node] = [_carried(number, names, unknowns) for number, names in enumerate(unknowns.carried)]
    for relation in unknowns.relations:
        relation = with_tangents(relation, unknowns, on_chains=maximise) if tangents else relation
        if relation.target is None:
            nodes += (_factor if relation.kind == "factor" else _constraint)(relation, unknowns)
            continue
        variable = unknowns.variables[relation.name]
        if variable.observed or relation.name in unknowns.latent:
            nodes.append(_unless_carried(_definition(relation, unknowns), relation, unknowns))
    nodes = _without_sites_among_ties(nodes, unknowns)
    unknowns = replace(unknowns, second=second_side(nodes, unknowns))
    wanted = unknowns.predicted.intersection(unknowns.query)
    nodes += [prediction(relation, unknowns) for relation in unknowns.relations if relation.name in wanted]
    return unknowns, nodes if maximise else fold_noise(nodes, unknowns)


def _without_sites_among_ties(nodes: list[Node], unknowns: Unknowns) -> list[Node]:
    """States that a tie weighs wait for the end of the EP loop, so a Normal that reads them must be a tie too."""
    tied = {name for node in nodes if isinstance(node, Tie) for port in node.ports for name in port.variables}
    if not tied:
        return nodes
    reads = {node: unknowns.discrete & set().union(*(port.variables for port in node.discrete)) for node in nodes}
    while linked := set().union(*(names for names in reads.values() if names & tied)) - tied:
        tied |= linked
    real = (r for r in unknowns.relations if r.target and not unknowns.variables[r.name].states)
    normals = {relation.source: relation for relation in real if is_tied(law_of(relation), unknowns)}
    return [
        _normal_tie(normals[node.source], unknowns)
        if isinstance(node, Site) and reads[node] & tied and node.source in normals
        else node
        for node in nodes
    ]


def _carried(number: int, names: tuple[str, ...], unknowns: Unknowns) -> Carried:
    variables = [unknowns.variables[name] for name in names]
    source = Statement("past", None, {}, variables[0].span, f"what is known of {', '.join(names)}")
    kind: Any = "real" if names[0] in unknowns.real else "discrete" if names[0] in unknowns.discrete else "parameter"
    return Carried(source, (), number, tuple(variable.expr for variable in variables), kind)


def _unless_carried(node: Node, relation: Relation, unknowns: Unknowns) -> Node:
    """A carried variable's prior is for its new elements. A chain's statement begins after those that are carried."""
    is_carried_name = any(relation.name in block for block in unknowns.carried)
    if not is_carried_name or not all(index.is_whole for index in relation.plate):
        return node
    assert relation.target
    if isinstance(node, Table):
        return replace(node, log_weight=Expr("ifelse", is_carried(relation.target), ZERO, node.log_weight))
    if isinstance(node, Gaussian):
        return replace(node, spares_carried=True)
    raise ModelError(f"{relation.name} cannot gain elements", relation.source.span, "List all its labels at the start.")


def outcome(law: Expr, code: Expr, unknowns: Unknowns, name: str) -> Expr:
    """What the law's density takes: a state's number where it chooses among states, and otherwise the value."""
    by_number = law.value in DISTRIBUTIONS and DISTRIBUTIONS[law.value].values in ("binary", "category")
    return code if by_number else unknowns.variables[name].value_of(code)


def _definition(relation: Relation, unknowns: Unknowns) -> Node:
    name, source, variable = relation.name, relation.source, unknowns.variables[relation.name]
    law = law_of(relation)
    assert relation.target
    if is_gaussian(relation, unknowns) and not (unknowns.is_known(law) and name not in unknowns.latent):
        noise = law.args[1] if law.value == "Normal" else None
        return Gaussian(source, relation.plate, relation.target, law.args[0], noise, name in unknowns.latent)
    if name in unknowns.parameters and (variable.observed or law.value == "Certain"):
        hint = f"Give all of {name} in the data, or none of it."
        raise ModelError(f"{name} is partly known, which cannot run yet with its prior", source.span, hint)
    if (
        not variable.states
        and is_tied(law, unknowns)
        and (name in unknowns.real or not _suits_table_or_site(relation, unknowns))
    ):
        return _normal_tie(relation, unknowns)
    if name in unknowns.real:
        return _robust_prior(relation, unknowns)
    whole = DISTRIBUTIONS[law.value].rank if law.value in DISTRIBUTIONS else 0
    if not (whole or (law.value == "Normal" and unknowns.is_tabular(law) and not variable.states)):
        relation = rewrite.elementwise(relation)
        law = law_of(relation)
    assert relation.target
    value = outcome(law, relation.target, unknowns, name)
    if law.value == "Probit" and not unknowns.is_known(law) and is_affine(law.args[0], unknowns):
        return Site(source, relation.plate, "probit", law.args[0], value, rewrite.ports(value, unknowns)[1])
    if law.value == "Certain" and not unknowns.is_tabular(law) and not variable.states:
        projection, function = _one_projection(law.args[0], source, unknowns)
        if degree_between_cuts(function) == 1 and unknowns.is_known(function):
            return Site(source, relation.plate, "censored", projection, function, (), observed=value)
        if degree_between_cuts(function) > 0:
            hint = f"Give the observation some noise, as in {relation.target.text} ~ Normal(..., var=r)."
            raise ModelError("an exactly observed nonlinear function cannot run yet", source.span, hint)
    log_weight = Expr("density", law, value, span=source.span)
    if variable.gaps and name not in unknowns.latent and not relation.target.shape:
        log_weight = apply("ifelse", Expr("missing", relation.target), ZERO, log_weight)
    return _weighed(source, relation.plate, log_weight, unknowns)


def _suits_table_or_site(relation: Relation, unknowns: Unknowns) -> bool:
    """Whether an observed Normal reads no real unknown, or only one projection, so that nothing need be cut."""
    law = law_of(rewrite.elementwise(relation))
    found = projections(law, unknowns)[1]
    is_site = len(found) == 1 and not found[0].shape and is_affine(found[0], unknowns) and not law.shape
    return not found or (is_site and unknowns.parameters.isdisjoint(law.variables))


def _normal_tie(relation: Relation, unknowns: Unknowns) -> Tie:
    law, ports = rewrite.ports(relation.value, unknowns)
    (mean, noise), value, source = law.args, relation.target, relation.source
    assert value
    defines = relation.name in unknowns.real
    if defines:
        mean, value = apply("-", mean, value), ZERO
    return Tie(
        source, relation.plate, mean, ports, uses_in(noise, unknowns, source.span), value, noise, defines=defines
    )


def _robust_prior(relation: Relation, unknowns: Unknowns) -> Node:
    """A real variable that is not Normal is flat, with its density as a site."""
    if relation.source.kind in ("Normal", "=") or unknowns.variables[relation.name].values != "real":
        raise _not_gaussian(relation, unknowns)
    relation = rewrite.elementwise(relation)
    law, value = relation.value, relation.target
    assert value
    if law.value in ("Laplace", "StudentT"):  # then the location may be unknown too
        *others, location, scale = law.args
        law, value = law.with_args(*others, ZERO, scale), apply("-", value, location)
    return _weighed(relation.source, relation.plate, Expr("density", law, value), unknowns)


def _not_gaussian(relation: Relation, unknowns: Unknowns) -> ModelError:
    name, kind, span = relation.name, relation.source.kind, relation.source.span
    variable = unknowns.variables[name]
    is_noisy = any(other.name == name and other.kind == "~" for other in unknowns.relations)
    is_finite = not is_noisy and unknowns.real.isdisjoint(relation.reads - {name})
    if variable.values == "count" or (kind == "=" and is_finite and not unknowns.discrete.isdisjoint(relation.reads)):
        return ModelError(f"the states of {name} are not known", span, f"Declare them, as in {name} in 0:K.")
    hint = "A real unknown that others read needs a mean that is linear in each other real unknown, and some noise."
    return ModelError(f"{name} is not linear and Gaussian, which cannot run yet", span, hint)


def _one_projection(expr: Expr, source: Statement, unknowns: Unknowns) -> tuple[Expr, Expr]:
    """The projection, and the expression with U in its place."""
    expr, found = projections(expr, unknowns)
    if len(found) > 1 or found[0].shape or not is_affine(found[0], unknowns):
        listed = " and ".join(sorted(expr.variables & unknowns.real))
        hint = "Real unknowns must enter a likelihood through one linear combination, such as a + b * x[i]."
        raise ModelError(f"the way in which this depends on {listed} cannot run yet", source.span, hint)
    if expr.contains(lambda part: part.op in ("==", "!=") and not unknowns.is_tabular(part) and _has(part, found[0])):
        hint = "Compare with < or >. An equality of linear expressions can stand alone, after constrain."
        if not unknowns.discrete.isdisjoint(expr.variables):
            hint = "Compare with < or >. An equation that also reads discrete unknowns needs noise, as in a Normal."
        raise ModelError("a real unknown equals any one value with probability zero", source.span, hint)
    return found[0], expr.replace({found[0]: U})


def _has(equality: Expr, projection: Expr) -> bool:
    """Whether an equality's sides vary continuously with the projection."""
    return any(degree_between_cuts(side.replace({projection: U})) for side in equality.args)


def _weighed(source: Statement, plate: Plate, log_weight: Expr, unknowns: Unknowns) -> Node:
    if unknowns.is_tabular(log_weight):
        return Table(source, plate, *rewrite.ports(log_weight, unknowns), uses_in(log_weight, unknowns, source.span))
    if parameters := sorted(unknowns.parameters & log_weight.variables):
        raise not_conjugate(parameters, source.span)
    try:
        projection, body = _one_projection(log_weight, source, unknowns)
    except ModelError:
        projection, body = _one_projection(log_weight, source, unknowns.in_ties)
        if cuts(body) and not degree_between_cuts(body):
            raise
        joined, ports = rewrite.ports(Expr("vector", projection, body), unknowns)
        return Tie(source, plate, joined.args[0], ports, Uses(), body=joined.args[1])
    rule = "quadrature" if degree_between_cuts(body) else "interval"
    return Site(source, plate, rule, projection, *rewrite.ports(body, unknowns))  # type: ignore[arg-type]


def _constraint(relation: Relation, unknowns: Unknowns) -> Iterator[Node]:
    condition = relation.value
    if condition.op == "and" and (unknowns.is_tabular(condition) or not _is_one_step(condition, unknowns)):
        for part in condition.args:
            yield from _constraint(replace(relation, value=part), unknowns)
    elif condition.op == "==" and not unknowns.is_known(condition) and is_affine(apply("-", *condition.args), unknowns):
        left, right = sorted(condition.args, key=unknowns.is_known)
        mean, value = (left, right) if unknowns.is_known(right) else (apply("-", left, right), ZERO)
        yield Gaussian(relation.source, relation.plate, value, mean, None, defines=False)
    else:
        relation = rewrite.elementwise(relation)
        holds = relation.value if is_truth(relation.value) else apply("!=", relation.value, ZERO)
        yield _weighed(relation.source, relation.plate, apply("log", holds), unknowns)


def _is_one_step(condition: Expr, unknowns: Unknowns) -> bool:
    """Whether a conjunction bounds one projection, so that it is best kept as one site."""
    return len(projections(condition, unknowns)[1]) == 1 and not condition.contains(lambda part: part.op == "==")


def _factor(relation: Relation, unknowns: Unknowns) -> Iterator[Node]:
    relation = rewrite.elementwise(relation)
    source, log_weight = relation.source, rewrite.logarithm(relation.value)
    parts = list(rewrite.summands(relation.plate, log_weight, unknowns))
    if not all(unknowns.is_tabular(part) or quadratic(part, unknowns) for _, part in parts):
        found = projections(log_weight, unknowns)[1]
        if len(found) == 1 and not found[0].shape:
            yield _weighed(source, relation.plate, log_weight, unknowns)
            return
    groups: dict[tuple[Plate, frozenset[Expr]], list[Expr]] = {}
    for plate, part in parts:
        plate, part = rewrite.without_idle_indices(plate, part)
        if not unknowns.is_tabular(part) and (potentials := quadratic(part, unknowns)):
            yield from (Potential(source, plate, *potential) for potential in potentials)
        else:
            reads = frozenset((*projections(part, unknowns)[1], *rewrite.ports(part, unknowns)[1]))
            groups.setdefault((plate, reads), []).append(part)
    for (plate, _), group in groups.items():
        yield _weighed(source, plate, add_up(group), unknowns)
