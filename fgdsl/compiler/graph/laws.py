"""The distribution that a statement gives its target."""

from __future__ import annotations

from fgdsl.compiler.graph import rewrite
from fgdsl.compiler.graph.projections import is_affine, products
from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.semantics.expressions import ONE, Expr, add_up, apply, terms
from fgdsl.compiler.semantics.model import Relation
from fgdsl.compiler.semantics.statements import checked


def law_of(relation: Relation) -> Expr:
    """The target's distribution, which for `=` is certain."""
    value = relation.value
    if relation.kind == "=":
        return Expr("distribution", value, value="Certain", shape=value.shape, span=value.span)
    if value.value == "Bernoulli" and value.args[0].op == "check" and (logit := _logit(value.args[0].args[0])):
        return Expr("distribution", logit, value="Logit", shape=value.shape, span=value.span)
    rate = value.args[0].args[0] if value.value == "Poisson" and value.args[0].op == "check" else None
    if rate is not None and rate.variables and (log_rate := rewrite.logarithm(rate)).op != "log":
        # A row's exposure stays out of the projection, as it may be 0.
        offset = next(
            (term for term in terms(log_rate) if term.op == "log" and term.indices and not term.variables), None
        )
        args = [add_up([term for term in terms(log_rate) if term is not offset]) if offset else log_rate]
        args += [checked(offset.args[0], value.args[0].value[0])] if offset else []
        return Expr("distribution", *args, value="LogPoisson", shape=value.shape, span=value.span)
    return value


def _logit(chance: Expr) -> Expr | None:
    """The a of `1 / (1 + exp(-a))` or `exp(a) / (1 + exp(a))`, which round to 1 where a is large."""
    match chance:
        case Expr(op="/", args=(top, Expr(op="+", args=pair))) if ONE in pair and chance.variables:
            odds = pair[pair[0] == ONE]
            if odds.op == "exp" and top in (ONE, odds):
                return odds.args[0] if top == odds else apply("neg", odds.args[0])
    return None


def is_gaussian(relation: Relation, unknowns: Unknowns) -> bool:
    law = law_of(relation)
    if unknowns.variables[relation.name].states or law.value not in ("Normal", "Certain"):
        return False
    return is_affine(law.args[0], unknowns) and all(map(unknowns.is_known, law.args[1:]))


def is_tied(law: Expr, unknowns: Unknowns) -> bool:
    """Whether it is a Normal that a tie can take."""
    if law.value != "Normal" or not unknowns.is_tabular(law.args[1]) or not is_affine(law.args[0], unknowns.in_ties):
        return False
    return law.args[1].args[0].rank < 2 or not products(law.args[0], unknowns)
