"""Marks the smooth functions of several real unknowns that can be replaced by their tangents."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fgdsl.compiler.graph.projections import is_affine, projections
from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.semantics.expressions import ZERO, Expr, apply, is_truth
from fgdsl.compiler.semantics.model import Relation


def with_tangents(relation: Relation, unknowns: Unknowns, on_chains: bool) -> Relation:
    """The statement with its location (or its equality's difference) marked, if that is such a function."""

    def marked(expr: Expr, is_rate: bool = False) -> Expr:
        if expr.op == "check" or (expr.op == "exp" and is_rate):
            return expr.with_args(marked(expr.args[0], is_rate and expr.op == "check"))
        names = expr.variables & unknowns.latent
        is_chain = any(dim.root.chain for name in names for dim in unknowns.variables[name].dims)
        has_steps = expr.contains(lambda part: is_truth(part) and not unknowns.is_known(part))
        if is_affine(expr, unknowns) or not names <= unknowns.real or has_steps or (is_chain and not on_chains):
            return expr
        if any(part.rank > 1 for part in projections(expr, unknowns)[1]):
            return expr
        span = expr.span or relation.source.span
        if is_rate:  # the tangent of its log keeps it positive
            return apply("exp", Expr("tangent", apply("log", expr, span=span), shape=expr.shape, span=span))
        return Expr("tangent", expr, shape=expr.shape, span=span)

    value = relation.value
    if relation.kind == "constrain" and value.op == "==":
        value = apply("==", marked(apply("-", *value.args, span=value.span)), ZERO)
    elif relation.kind == "=":
        value = marked(value)
    elif relation.kind == "~":
        place = int(value.value in ("StudentT", "Binomial"))
        value = value.with_args(
            *value.args[:place], marked(value.args[place], value.value == "Poisson"), *value.args[place + 1 :]
        )
    return replace(relation, value=value)


def scaled_plates(expr: Expr, unknowns: Unknowns) -> Iterator[Expr]:
    """The plates of unknowns that a curve of other unknowns scales, which makes the posterior a funnel."""
    if is_affine(expr, unknowns):
        return
    factors: Sequence[Expr] = ()
    if expr.op == "/" and not unknowns.is_known(expr.args[1]):
        factors = expr.args[:1]
    elif expr.op in ("*", "dot", "matvec", "vecmat") and not all(is_affine(arg, unknowns) for arg in expr.args):
        factors = expr.args
    for factor in (factor for factor in factors if is_affine(factor, unknowns)):
        yield from (part for part in factor.parts(lambda part: part.variable in unknowns.real) if part.indices)
    for arg in expr.args:
        yield from scaled_plates(arg, unknowns)
