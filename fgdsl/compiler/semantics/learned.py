"""What a learned input must remain, from how the model uses it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fgdsl.compiler.semantics.expressions import ONE, Expr
from fgdsl.compiler.semantics.model import TypedModel
from fgdsl.errors import ModelError, closest

KINDS = ("Simplex", "Definite", "Probability", "Positive", "Real")  # in `fitting.points`, the strictest first
_OF_CHECK = {
    "simplex": "Simplex",
    "covariance": "Definite",
    "definite": "Definite",
    "probability": "Probability",
    "positive": "Positive",
    "non_negative": "Positive",
}
_WITHIN = "within"  # somewhere inside a spread, where what divides is a scale


def kinds_of_learned(model: TypedModel, names: Sequence[str]) -> dict[str, str]:
    uses = {use for relation in model.relations for use in _uses(relation.value, "Real")}
    while True:  # what a variable must be, so must the expression assigned to it
        assigned = ((r.value, kind) for r in model.relations if r.kind == "=" for name, kind in uses if name == r.name)
        if not (more := {use for value, kind in assigned for use in _uses(value, kind)} - uses):
            break
        uses |= more
    for name in names:
        _require_learnable(model, name)
    return {name: next(kind for kind in KINDS if (name, kind) in uses or kind == "Real") for name in names}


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
        yield expr.value, kind
    for number, arg in enumerate(expr.args):
        yield from _uses(arg, _passed_on(expr, number, kind))


def _passed_on(expr: Expr, number: int, kind: str) -> str:
    """What an argument must be for the expression to be of this kind."""
    arg, is_spread = expr.args[number], kind in ("Positive", "Definite")
    match expr.op:
        case "check":
            return _OF_CHECK.get(expr.value[0], "Real")
        case "subscript" if number == 0:
            return "Probability" if kind == "Simplex" and expr.positions[-1].shape else kind
        case "over":
            return kind
        case "ifelse" if number > 0:
            return kind
        case "vector" if kind != "Definite":
            return "Probability" if kind == "Simplex" and not arg.shape else kind
        case "-" if kind == "Probability" and expr.args[0] == ONE:
            return kind
        case "+" if kind == "Definite":
            return kind if arg.rank >= 2 else "Positive"
        case "*" | "/" | "sqrt" | "diag" | "^" if is_spread and (expr.op, number) != ("^", 1):
            return kind if kind == "Definite" and arg.rank >= 2 else "Positive"
        case "/" if kind == _WITHIN and number == 1:
            return "Positive"
    return _WITHIN if is_spread or kind == _WITHIN else "Real"
