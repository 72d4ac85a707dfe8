"""Chooses the kind of node for each statement, from how its unknowns enter it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from fgdsl.compiler.graph import rewrite
from fgdsl.compiler.graph.nodes import Blur, Gaussian, Node, Potential, Prediction, Site, Table
from fgdsl.compiler.graph.projections import U, degree_between_cuts, is_affine, projections, quadratic
from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.semantics.expressions import ONE, ZERO, Dim, Expr, Plate, add_up, apply, is_truth, number, subscript
from fgdsl.compiler.semantics.model import Relation
from fgdsl.compiler.syntax.tree import Statement
from fgdsl.compiler.syntax.vocabulary import DISTRIBUTIONS
from fgdsl.errors import ModelError


def classify(unknowns: Unknowns) -> list[Node]:
    nodes: list[Node] = []
    for relation in unknowns.relations:
        if relation.target is None:
            nodes += (_factor if relation.kind == "factor" else _constraint)(relation, unknowns)
            continue
        variable = unknowns.variables[relation.name]
        if variable.observed or relation.name in unknowns.latent:
            nodes.append(_definition(relation, unknowns))
        if relation.name in unknowns.predicted and relation.name in unknowns.query:
            nodes.append(_prediction(relation, unknowns))
    return _fold_noise(nodes, unknowns)


def _law(relation: Relation) -> Expr:
    """The target's distribution, which for `=` is certain."""
    value = relation.value
    if relation.kind == "=":
        return Expr("distribution", value, value="Certain", shape=value.shape, span=value.span)
    rate = value.args[0].args[0] if value.value == "Poisson" and value.args[0].op == "check" else None
    if rate is not None and rate.variables and (log_rate := rewrite.logarithm(rate)).op != "log":
        return Expr("distribution", log_rate, value="LogPoisson", shape=value.shape, span=value.span)
    return value


def _is_gaussian(relation: Relation, unknowns: Unknowns) -> bool:
    law = _law(relation)
    if unknowns.variables[relation.name].states or law.value not in ("Normal", "Certain"):
        return False
    return is_affine(law.args[0], unknowns) and all(map(unknowns.is_known, law.args[1:]))


def outcome(law: Expr, code: Expr, unknowns: Unknowns, name: str) -> Expr:
    """What the law's density takes: a state's number where it chooses among states, and otherwise the value."""
    by_number = law.value in DISTRIBUTIONS and DISTRIBUTIONS[law.value].values in ("binary", "category")
    return code if by_number else unknowns.variables[name].value_of(code)


def _definition(relation: Relation, unknowns: Unknowns) -> Node:
    name, source, variable = relation.name, relation.source, unknowns.variables[relation.name]
    law = _law(relation)
    assert relation.target
    if _is_gaussian(relation, unknowns) and not (unknowns.is_known(law) and name not in unknowns.latent):
        noise = law.args[1] if law.value == "Normal" else None
        return Gaussian(source, relation.plate, relation.target, law.args[0], noise, name in unknowns.latent)
    if name in unknowns.real:
        raise _not_gaussian(relation, unknowns)
    whole = DISTRIBUTIONS[law.value].rank if law.value in DISTRIBUTIONS else 0
    if not (whole or (law.value == "Normal" and unknowns.is_tabular(law) and not variable.states)):
        relation = rewrite.elementwise(relation)
        law = _law(relation)
    assert relation.target
    value = outcome(law, relation.target, unknowns, name)
    if law.value == "Probit" and not unknowns.is_known(law) and is_affine(law.args[0], unknowns):
        return Site(source, relation.plate, "probit", law.args[0], value, rewrite.ports(value, unknowns)[1])
    if law.value == "Certain" and not unknowns.is_tabular(law) and not variable.states:
        projection, function = _one_projection(law.args[0], source, unknowns)
        if degree_between_cuts(function) == 1 and unknowns.discrete.isdisjoint(function.variables):
            return Site(source, relation.plate, "censored", projection, function, (), observed=value)
        if degree_between_cuts(function) > 0:
            hint = f"Give the observation some noise, as in {relation.target.text} ~ Normal(..., var=r)."
            raise ModelError("an exactly observed nonlinear function cannot run yet", source.span, hint)
    log_weight = Expr("density", law, value, span=source.span)
    if variable.gaps and name not in unknowns.latent and not relation.target.shape:
        log_weight = apply("ifelse", Expr("missing", relation.target), ZERO, log_weight)
    return _weighed(source, relation.plate, log_weight, unknowns)


def _not_gaussian(relation: Relation, unknowns: Unknowns) -> ModelError:
    name, kind, span = relation.name, relation.source.kind, relation.source.span
    variable = unknowns.variables[name]
    if variable.values == "count" or (kind == "=" and not unknowns.discrete.isdisjoint(relation.reads)):
        return ModelError(f"the states of {name} are not known", span, f"Declare them, as in {name} in 0:K.")
    if kind not in ("Normal", "="):
        hint = f"Give {name} in the data, give it a Normal prior, or list values for it, as in {name} in {{1, 2, 5}}."
        return ModelError(f"an unknown with a {kind} distribution cannot run yet", span, hint)
    hint = "A real unknown that others read needs a mean that is linear in other real unknowns, and a known variance."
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
        raise ModelError("a real unknown equals any one value with probability zero", source.span, hint)
    return found[0], expr.replace({found[0]: U})


def _has(equality: Expr, projection: Expr) -> bool:
    """Whether an equality's sides vary continuously with the projection."""
    return any(degree_between_cuts(side.replace({projection: U})) for side in equality.args)


def _weighed(source: Statement, plate: Plate, log_weight: Expr, unknowns: Unknowns) -> Node:
    if unknowns.is_tabular(log_weight):
        return Table(source, plate, *rewrite.ports(log_weight, unknowns))
    projection, body = _one_projection(log_weight, source, unknowns)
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


def _prediction(relation: Relation, unknowns: Unknowns) -> Prediction:
    source, gaussian = relation.source, _is_gaussian(relation, unknowns)
    if not gaussian and not (unknowns.is_tabular(relation.value) and not unknowns.variables[relation.name].states):
        relation = rewrite.elementwise(relation)
    assert relation.target
    if gaussian:
        return Prediction(source, relation.plate, relation.target, _law(relation), (), (), True)
    law, found = projections(_law(relation), unknowns)
    if not all(is_affine(part, unknowns) for part in found) or any(part.rank > 1 for part in found):
        raise ModelError(f"{relation.name} cannot be predicted yet", source.span, "Leave it out with query=.")
    if len(found) == 1 and not found[0].shape:
        law = law.replace({found[0]: U})
    elif found:
        law = law.replace(_stretches(found, source))
    law, ports = rewrite.ports(law, unknowns)
    return Prediction(source, relation.plate, relation.target, law, tuple(found), ports, False)


def _stretches(parts: list[Expr], source: Statement) -> dict[Expr, Expr]:
    """Where each projection lies in the vector U of them all."""
    joined = Expr("bound", value="u", shape=(Dim("u", source.span),))
    start, found = ZERO, {}
    for part in parts:
        position = Expr("range", start, value=part.shape[0], shape=part.shape) if part.shape else start
        found[part] = Expr("subscript", joined, position, shape=part.shape)
        start = apply("+", start, Expr("length", value=part.shape[0]) if part.shape else ONE)
    return found


def _fold_noise(nodes: list[Node], unknowns: Unknowns) -> list[Node]:
    """Peel each Normal variable that one site reads element by element, so that the region need not hold it."""
    readers: dict[str, list[Node]] = {}
    for node in nodes:
        for name in set().union(*(part.variables for part in node.linear)) & unknowns.real:
            readers.setdefault(name, []).append(node)
    replaced: dict[Node, Node | None] = {}
    for name, (*found,) in readers.items():
        own = [node for node in found if isinstance(node, Gaussian) and node.defines and node.source.name == name]
        rest = [node for node in found if node not in own]
        kinds = Counter(type(node) for node in rest)
        variable = unknowns.variables[name]
        if len(own) != 1 or variable.observed or variable.declared or len({node.source for node in rest}) != 1:
            continue
        if kinds[Site] == 1 and kinds[Site] + kinds[Prediction] == len(rest):
            folded = [_behind_noise(own[0], node, unknowns) for node in rest]
            if None not in folded:
                replaced |= {own[0]: None, **dict(zip(rest, folded, strict=True))}
    return [kept for node in nodes if (kept := replaced.get(node, node)) is not None]


def _behind_noise(definition: Gaussian, reader: Node, unknowns: Unknowns) -> Node | None:
    noise, elements = definition.noise, reader.linear[0]
    if noise is None or noise.args[0].rank >= 2 or unknowns.is_known(definition.mean):
        return None
    if definition.source.name in definition.mean.variables or len(reader.linear) > 1 or reader.discrete:
        return None
    for plate, target in ((definition.plate, definition.value), (reader.plate, elements)):
        if not all(index.is_whole for index in plate) or target.positions != tuple(index.expr for index in plate):
            return None
    if elements.variable != definition.source.name or elements.shape:
        return None
    renaming = dict(zip(definition.value.positions, elements.positions, strict=False))
    inner = elements.positions[len(renaming) :]
    mean, spread = (
        subscript(part.replace(renaming), *inner[len(inner) - part.rank :]) for part in (definition.mean, noise.args[0])
    )
    variance = {"var": spread, "sd": apply("^", spread, number(2)), "precision": apply("/", ONE, spread)}[noise.value]
    blur = Blur(definition.source, elements, variance)
    if isinstance(reader, Prediction):
        return replace(reader, projections=(mean,), blur=blur)
    assert isinstance(reader, Site)
    return replace(reader, projection=mean, blur=blur)
