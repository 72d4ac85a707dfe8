"""The node of each statement in a chain that runs step by step."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from fgdsl.compiler.graph import rewrite
from fgdsl.compiler.graph.classify import outcome
from fgdsl.compiler.graph.laws import law_of
from fgdsl.compiler.graph.nodes import Node, Prediction
from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.semantics.expressions import ZERO, Expr, apply, is_truth, subscript, whole
from fgdsl.compiler.semantics.model import Relation
from fgdsl.compiler.sequential.roles import Roles, normal_law, statements
from fgdsl.compiler.syntax.vocabulary import DISTRIBUTIONS

STATE = Expr("bound", value="state")  # stands for the target, where each of its states is tried


@dataclass(frozen=True, eq=False)
class Stage(Node):
    """`rule` names the factor in `regions.sequential`, whose function computes `body` from the `ports`."""

    rule: Literal["Normal", "Draw", "Choose", "Weigh", "Predict"]
    target: Expr | None
    body: Expr
    ports: tuple[Expr, ...]
    defines: bool

    @property
    def linear(self) -> tuple[Expr, ...]:
        return (self.target, *self.ports) if self.target and self.defines else self.ports

    def as_prediction(self) -> Prediction:
        assert self.target
        return Prediction(self.source, self.plate, self.target, self.body, (), self.ports, "averaged")


def stages(roles: Roles) -> list[Stage]:
    unknowns = roles.unknowns
    wanted = unknowns.predicted.intersection(unknowns.query)
    predictions = [_prediction(relation, unknowns) for relation in unknowns.relations if relation.name in wanted]
    return [*(_statement(relation, roles) for relation in statements(unknowns)), *predictions]


def _statement(relation: Relation, roles: Roles) -> Stage:
    unknowns, name = roles.unknowns, relation.name
    defines = relation.target is not None and name in unknowns.latent
    if law := normal_law(relation, unknowns):
        is_partly_seen = defines and unknowns.variables[name].gaps and bool(law.shape)
        if name in roles.gaussian or law.variables & roles.gaussian or is_partly_seen:
            return _stage("Normal", relation, law, unknowns)
    relation = _by_elements(relation, unknowns)
    if relation.target is None:
        value = relation.value
        holds = value if is_truth(value) else apply("!=", value, ZERO)
        log_weight = rewrite.logarithm(value) if relation.kind == "factor" else apply("log", holds)
        return _stage("Weigh", relation, log_weight, unknowns)
    if not defines:
        return _stage("Weigh", relation, _density(relation, relation.target, unknowns), unknowns)
    if unknowns.variables[name].states:
        return _stage("Choose", relation, _density(relation, STATE, unknowns), unknowns)
    return _stage("Draw", relation, law_of(relation), unknowns)


def _prediction(relation: Relation, unknowns: Unknowns) -> Stage:
    relation = _by_elements(relation, unknowns)
    has_states = unknowns.variables[relation.name].states
    return _stage(
        "Predict", relation, _density(relation, STATE, unknowns) if has_states else law_of(relation), unknowns
    )


def _by_elements(relation: Relation, unknowns: Unknowns) -> Relation:
    """One turn for each element, unless the law is of whole vectors."""
    if relation.target is not None and not unknowns.variables[relation.name].states:
        kind = law_of(relation).value
        is_certain = kind == "Certain" and not unknowns.variables[relation.name].observed
        if is_certain or kind == "Normal" or (kind in DISTRIBUTIONS and DISTRIBUTIONS[kind].rank):
            return replace(relation, value=_spread_over(relation))
    return rewrite.elementwise(relation)


def _spread_over(relation: Relation) -> Expr:
    """The value, with the target's axes where `=` broadcasts it."""
    value, shape = relation.value, relation.target.shape if relation.target else ()
    return Expr("+", value, Expr("zeros", value=shape, shape=shape), shape=shape) if value.rank < len(shape) else value


def _density(relation: Relation, value: Expr, unknowns: Unknowns) -> Expr:
    law = law_of(relation)
    return Expr("density", law, outcome(law, value, unknowns, relation.name))


def _stage(rule: str, relation: Relation, body: Expr, unknowns: Unknowns) -> Stage:
    def is_port(expr: Expr) -> bool:
        return expr.variable in unknowns.latent and all(map(unknowns.is_known, expr.positions))

    body = _with_known_subscripts_first(body, unknowns)
    defines = rule != "Predict" and relation.name in unknowns.latent
    found = tuple(dict.fromkeys(body.parts(is_port)))
    return Stage(relation.source, relation.plate, rule, relation.target, body, found, defines)  # type: ignore[arg-type]


def _with_known_subscripts_first(expr: Expr, unknowns: Unknowns) -> Expr:
    """`x[t, s[t]]` as a choice within `x[t]`, so that it reads one step."""
    if unknowns.is_known(expr):
        return expr
    args = [_with_known_subscripts_first(arg, unknowns) for arg in expr.args]
    if expr.variable in unknowns.latent and not all(map(unknowns.is_known, expr.positions)):
        pairs = zip(args[1:], expr.base.shape, strict=False)
        within = subscript(expr.base, *(p if unknowns.is_known(p) else whole(dim) for p, dim in pairs), span=expr.span)
        choice = [each for p in args[1:] for each in (map(whole, p.shape) if unknowns.is_known(p) else [p])]
        return Expr("choose", within, *choice, shape=expr.shape, span=expr.span)
    return expr.with_args(*args)
