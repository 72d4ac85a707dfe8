"""Rewritings of a statement that leave its meaning alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.semantics.expressions import (
    ZERO,
    Dim,
    Expr,
    Index,
    Plate,
    apply,
    is_truth,
    subscript,
    terms,
    whole,
)
from fgdsl.compiler.semantics.learned import inputs_in
from fgdsl.compiler.semantics.model import Relation
from fgdsl.compiler.syntax.vocabulary import DISTRIBUTIONS, ELEMENTWISE
from fgdsl.errors import ModelError


def _extended(plate: Plate, dims: tuple[Dim, ...]) -> tuple[Plate, list[Expr]]:
    """The plate with one more index for each axis. No name in a model can equal theirs."""
    added = [Index(f"k {len(plate) + n}", dim, ZERO, ZERO) for n, dim in enumerate(dims)]
    return (*plate, *added), [index.expr for index in added]


def _element(expr: Expr, indices: list[Expr], own_rank: int = 0) -> Expr:
    """One element of an expression that is broadcast along `indices`."""
    if expr.op == "distribution":
        distribution = DISTRIBUTIONS[expr.value]
        ranks = [distribution.ranks.get(parameter, 0) for parameter in distribution.parameters]
        args = (_element(arg, indices, rank) for arg, rank in zip(expr.args, ranks, strict=True))
        return Expr(expr.op, *args, value=expr.value, span=expr.span)
    if expr.op == "noise":
        return Expr(expr.op, _element(expr.args[0], indices), value=expr.value, span=expr.span)
    return subscript(expr, *indices[len(indices) - (expr.rank - own_rank) :])


def elementwise(relation: Relation) -> Relation:
    """A statement about vectors as one about their elements, unless a covariance ties those together."""
    shape = (relation.target or relation.value).shape
    if not shape or relation.value.contains(lambda part: part.op == "noise" and part.args[0].rank >= 2):
        return relation
    plate, indices = _extended(relation.plate, shape)
    target = relation.target and subscript(relation.target, *indices)
    return replace(relation, plate=plate, target=target, value=_element(relation.value, indices))


def logarithm(expr: Expr) -> Expr:
    """The log of a factor, in which exponentials never leave the log domain."""
    if expr.op == "exp":
        return expr.args[0]
    if expr.op in ("*", "/") and any(logarithm(arg).op != "log" for arg in expr.args):
        return apply("+" if expr.op == "*" else "-", *map(logarithm, expr.args))
    if expr.op == "^" and expr.args[0].op == "exp":
        return apply("*", expr.args[1], logarithm(expr.args[0]))
    branches = [arg for arg in expr.args[1:] if not (arg.op == "number" and arg.value > 0)]
    if expr.op == "ifelse" and branches and all(arg.op == "exp" for arg in branches):
        return expr.with_args(expr.args[0], *map(logarithm, expr.args[1:]))
    return apply("log", expr, span=expr.span)


def summands(plate: Plate, log_weight: Expr, unknowns: Unknowns) -> Iterator[tuple[Plate, Expr]]:
    """A log weight as the sum of as many factors as possible. A sum over a vector becomes a plate."""
    for term in terms(log_weight):
        unknown = [arg for arg in term.args if not unknowns.is_known(arg)]
        if len(unknown) == 1 and (term.op in ("neg", "*") or (term.op == "/" and unknown[0] is term.args[0])):
            for inner, part in summands(plate, unknown[0], unknowns):
                yield inner, term.with_args(*(part if arg is unknown[0] else arg for arg in term.args))
        elif unknown and (term.op == "dot" or (term.op == "sum" and len(term.args) == 1)):
            summed = apply("*", *term.args) if term.op == "dot" else term.args[0]
            inner, indices = _extended(plate, summed.shape)
            yield from summands(inner, _opened(subscript(summed, *indices)), unknowns)
        else:
            yield plate, term


def _opened(expr: Expr) -> Expr:
    """With each single element of a named expression written out."""
    array = expr.base
    if array.op == "over" and len(expr.positions) == len(array.value) and not expr.shape:
        return array.args[0].replace(dict(zip((index.expr for index in array.value), expr.positions, strict=True)))
    return expr if expr.op == "over" else expr.with_args(*map(_opened, expr.args))


def without_idle_indices(plate: Plate, log_weight: Expr) -> tuple[Plate, Expr]:
    """An index that a log weight does not mention only multiplies it."""
    for index in plate:
        if index.name not in log_weight.indices:
            log_weight = apply("*", log_weight, Expr("turns", value=index))
    return tuple(index for index in plate if index.name in log_weight.indices), log_weight


def ports(expr: Expr, unknowns: Unknowns) -> tuple[Expr, tuple[Expr, ...]]:
    """The expression, rewritten so that its discrete unknowns enter as ports, and those ports."""
    expr = _with_ports(expr, unknowns)
    found = expr.parts(lambda part: part.op in ("total", "parity") or _is_port(part, unknowns))
    return expr, tuple(dict.fromkeys(found))


def _is_port(expr: Expr, unknowns: Unknowns) -> bool:
    return expr.variable in unknowns.discrete and all(map(unknowns.is_known, expr.positions))


def _summed(expr: Expr, unknowns: Unknowns) -> Expr | None:
    """The vector that is added up, if each of its terms reads only its own element of some vectors of unknowns."""
    vector = apply("*", *expr.args) if expr.op == "dot" else expr.args[0]
    if vector.rank != 1 or not _is_termwise(vector, unknowns):
        return None
    if _is_port(vector, unknowns):
        return vector
    read = dict.fromkeys(vector.parts(lambda part: _is_port(part, unknowns)))
    if len(read) > 1 and expr.op != "odd" and not _is_whole(vector, unknowns):
        return None
    return Expr("terms", vector, *read, shape=vector.shape, span=vector.span)


def _is_termwise(expr: Expr, unknowns: Unknowns) -> bool:
    if unknowns.is_known(expr):
        return unknowns.learned.isdisjoint(inputs_in(expr)) and not expr.contains(lambda part: part.op == "bound")
    if expr.rank != 1:
        return False
    if _is_port(expr, unknowns):
        return True
    is_lookup = expr.op == "subscript" and unknowns.is_known(expr.base) and len(expr.positions) == expr.base.rank
    is_local = is_lookup or expr.op in ELEMENTWISE or expr.op in ("position", "xor")
    return is_local and all(_is_termwise(arg, unknowns) for arg in expr.args)


def _is_whole(expr: Expr, unknowns: Unknowns) -> bool:
    """Whether its values are whole numbers for any data."""
    if expr.op in ("+", "-", "*", "neg", "abs"):
        return all(_is_whole(arg, unknowns) for arg in expr.args)
    if expr.base.op == "array":
        return bool((expr.base.value.values % 1 == 0).all())
    return is_truth(expr) or _is_port(expr, unknowns) or (expr.op == "number" and isinstance(expr.value, int))


def _with_ports(expr: Expr, unknowns: Unknowns) -> Expr:
    if unknowns.discrete.isdisjoint(expr.variables) or _is_port(expr, unknowns):
        return expr
    if expr.op in ("sum", "odd", "dot") and (summed := _summed(expr, unknowns)):
        mask = () if expr.op == "dot" else expr.args[1:]
        return Expr("parity" if expr.op == "odd" else "total", summed, *mask, span=expr.span)
    if expr.op == "over":
        hint = "Declare its states with `in`, or write the expression out on whole vectors."
        raise ModelError(f"{expr.text} depends on discrete unknowns, and cannot be used as a vector", expr.span, hint)
    if expr.variable in unknowns.discrete:  # a random subscript chooses among all the elements along its axis
        pairs = list(zip(expr.positions, expr.base.shape, strict=False))
        port = subscript(expr.base, *(p if unknowns.is_known(p) else whole(dim) for p, dim in pairs))
        choice = [
            each
            for p, _ in pairs
            for each in (map(whole, p.shape) if unknowns.is_known(p) else [_with_ports(p, unknowns)])
        ]
        return Expr("choose", port, *choice, shape=expr.shape, span=expr.span)
    return expr.with_args(*(_with_ports(arg, unknowns) for arg in expr.args))
