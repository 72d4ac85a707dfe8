"""What a learned input must remain, from how the model uses it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from fgdsl.compiler.semantics.expressions import ONE, ZERO, Expr, is_truth, terms
from fgdsl.compiler.semantics.model import TypedModel
from fgdsl.errors import ModelError, closest

# In `fitting.points`, the strictest first. A summand or a factor is positive only if it starts so.
KINDS = ("Simplex", "Definite", "Probability", "Positive", "summand", "factor", "Real")
_OF_CHECK = {
    "simplex": "Simplex",
    "covariance": "Definite",
    "definite": "Definite",
    "probability": "Probability",
    "positive": "Positive",
    "non_negative": "Positive",
}
_WITHIN = "within"  # somewhere inside a spread, where what divides is a scale
_VARIANCE = "variance"  # the whole of a Normal's positive spread
_SUBTRACTED = "subtracted"  # from a spread, as c is in (1 - c) * eye(2) + c


def kinds_of_learned(model: TypedModel, names: Sequence[str]) -> dict[str, str]:
    uses = {use for relation in model.relations for use in _uses(relation.value, "Real")}
    while True:  # what a variable must be, so must the expression assigned to it
        assigned = ((r.value, kind) for r in model.relations if r.kind == "=" for name, kind in uses if name == r.name)
        if not (more := {use for value, kind in assigned for use in _uses(value, kind)} - uses):
            break
        uses |= more
    for name in names:
        _require_learnable(model, name)
    return {name: _strictest({kind for used, kind in uses if used == name}) for name in names}


def _strictest(kinds: set[str]) -> str:
    if _VARIANCE in kinds:
        kinds = kinds | {"Positive"}
    if _SUBTRACTED in kinds:
        kinds = kinds - {"summand", "factor"}
    return next(kind for kind in KINDS if kind in kinds or kind == "Real")


def inputs_in(*exprs: Expr | None) -> set[str]:
    return {part.value for expr in exprs if expr for part in expr.parts(lambda part: part.op in ("input", "variable"))}


def _require_learnable(model: TypedModel, name: str) -> None:
    if name in model.variables:
        hint = f"It gets a posterior anyway. To fit it as a number, remove its statement and give {name} in the data."
        raise ModelError(f"learn names {name}, which is a variable and no input", model.variables[name].span, hint)
    if name not in model.inputs:
        match = closest(name, model.inputs)
        hint = f"Did you mean {match}?" if match else "List inputs, or names with a default, as in learn=['q', 'r']."
        raise ModelError(f"learn names {name!r}, which is no input of the model", hint=hint)

    def is_whole(part: Expr) -> bool:
        return part.op in ("integer", "position") or (part.op == "check" and part.value[0] in ("count", "binary"))

    exprs = [*(r.value for r in model.relations), *(size for dim in model.dims for size, _ in dim.sizes)]
    source = model.inputs[name]
    if source.into or source.as_text or name in inputs_in(*(part for expr in exprs for part in expr.parts(is_whole))):
        raise ModelError(f"{name} is a size, a count, a subscript or a label, so it cannot be learned")
    defined = {relation.name for relation in model.relations}
    unnormalised = any(r.kind == "factor" for r in model.relations) or not defined >= model.variables.keys()
    for relation in model.relations:
        if relation.target is None and unnormalised and name in inputs_in(relation.value):
            message = f"{name} cannot be learned: it changes the model's total weight, which is not normalised"
            raise ModelError(message, relation.source.span, "Write this with a distribution (~) instead.")


def _uses(expr: Expr, kind: str) -> Iterator[tuple[str, str]]:
    if expr.op in ("input", "variable"):
        yield expr.value, "Real" if kind == "Definite" and expr.rank < 2 else kind
    for number, arg in enumerate(expr.args):
        yield from _uses(arg, _passed_on(expr, number, kind))


def _passed_on(expr: Expr, number: int, kind: str) -> str:
    """What an argument must be for the expression to be of this kind."""
    arg, is_scale = expr.args[number], kind in (_VARIANCE, "Positive", "summand", "factor")
    match expr.op:
        case "noise":
            return _VARIANCE
        case "check":
            checked = _OF_CHECK.get(expr.value[0], "Real")
            return kind if (kind, checked) == (_VARIANCE, "Positive") else checked
        case "over":
            return kind
        case _ if kind == "Definite":
            return _in_matrix(expr, number)
        case "subscript" if number == 0:
            return "Probability" if kind == "Simplex" and expr.positions[-1].shape else kind
        case "ifelse" if number > 0:
            return kind
        case "vector":
            return "Probability" if kind == "Simplex" and not arg.shape else kind
        case "-" if kind == "Probability" and expr.args[0] == ONE:
            return kind
        case "-" if is_scale and number == 1:
            return _SUBTRACTED
        case "+" if kind in (_VARIANCE, "summand") and all(map(_is_variance, terms(expr))):
            return "summand"
        case "sqrt" | "diag" if is_scale:
            return kind
        case "*" | "/" | "^" if is_scale and (expr.op, number) != ("^", 1):
            return kind if kind == "summand" else "factor"
        case "/" if kind in (_WITHIN, _SUBTRACTED) and number == 1:
            return "factor"
    return _WITHIN if is_scale or kind in (_WITHIN, _SUBTRACTED) else "Real"


def _is_variance(term: Expr) -> bool:
    """Whether a summand reads as a variance of its own. A slope times a covariate does not."""
    if term.op in ("*", "/"):
        return all(map(_is_variance, term.args)) and (
            term.op == "/" or any(arg.op in ("number", "^", "exp", "abs") for arg in term.args)
        )
    return term.op != "neg" and not (term.op == "number" and term.value < 0)


def _in_matrix(expr: Expr, number: int) -> str:
    """The same for a covariance, or for one of its entries as a function of the row and the column."""
    arg = expr.args[number]
    is_matrix = arg.rank >= 2 if expr.rank >= 2 else bool(arg.indices)
    match expr.op:
        case "subscript" if number == 0:
            is_entry = len({position.indices for position in expr.positions[-2:] if position.indices}) == 2
            return "Definite" if expr.rank >= 2 or (is_entry and not expr.rank) else _WITHIN
        case "diag":
            return "Positive"
        case _ if expr.rank < 2 and not expr.indices:  # a single entry
            return _WITHIN
        case "+":
            return "Definite" if is_matrix else "factor"
        case "/" if number == 1:
            return _WITHIN if is_matrix else "factor"
        case "*" | "/":
            return "Definite" if is_matrix else _WITHIN if _is_indefinite(expr.args[1 - number]) else "factor"
        case "ifelse" if number > 0:
            return "Definite" if is_matrix else "factor" if number == 1 and _is_diagonal(expr.args[0]) else _WITHIN
    return _WITHIN


def _is_diagonal(condition: Expr) -> bool:
    """Whether it compares the row with the column, or the group of one with that of the other."""
    return condition.op == "==" and condition.args[0].op == condition.args[1].op


def _is_indefinite(matrix: Expr) -> bool:
    """Whether its form suggests so. Data, and functions such as kernels, are taken to be positive semi-definite."""
    match matrix.op:
        case "array":
            entries = matrix.value.values
            is_square = entries.ndim >= 2 and entries.shape[-1] == entries.shape[-2]
            return bool((np.linalg.eigvalsh(entries) if is_square else entries).min() < -1e-12 * np.abs(entries).max())
        case "number":
            return bool(matrix.value < 0)
        case "*" | "/" | "+" | "over":
            return any(map(_is_indefinite, matrix.args))
        case "subscript":
            return _is_indefinite(matrix.base)
        case "ifelse":
            return not _is_diagonal(matrix.args[0]) or matrix.args[1] == ZERO
    return matrix.op in ("-", "neg", "vector") or (is_truth(matrix) and not _is_diagonal(matrix))
