"""Whether a factor's expected log is linear in statistics of its parameters, so that variational messages exist."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import product

from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.semantics.expressions import ONE, Expr
from fgdsl.errors import ModelError, Span

# For each distribution and parameter position: the family that it is conjugate to, and the power that keeps a Gamma.
_ROLES = {
    ("Bernoulli", 0): ("probability", 1),
    ("Flip", 1): ("probability", 1),
    ("Binomial", 1): ("probability", 1),
    ("Categorical", 0): ("simplex", 1),
    ("Poisson", 0): ("positive", 1),
    ("Gamma", 1): ("positive", 1),
    ("Laplace", 1): ("positive", -1),
    ("Wishart", 1): ("definite", -1),
}
_SPREAD_POWERS = {"precision": 1, "var": -1, "sd": -2}


@dataclass
class Uses:
    """How one factor reads parameters."""

    powers: dict[str, set[float]] = field(default_factory=dict)  # in which each enters the log weight
    pairs: set[tuple[str, str]] = field(default_factory=set)  # those that multiply each other

    def including(self, other: Uses, multiplied: bool = False) -> Uses:
        names = self.powers.keys() | other.powers.keys()
        powers = {name: self.powers.get(name, set()) | other.powers.get(name, set()) for name in names}
        return Uses(powers, self.pairs | other.pairs | set(product(self.powers, other.powers) if multiplied else ()))


class _NotConjugate(Exception):
    pass


def uses_in(expr: Expr | None, unknowns: Unknowns, span: Span) -> Uses:
    """Of a log weight, a distribution or a Normal's noise. Raises unless they are conjugate."""
    names = sorted(unknowns.parameters & expr.variables) if expr else []
    try:
        uses = _factor(expr, unknowns) if expr and names else Uses()
        if any(one == other for one, other in uses.pairs):
            raise _NotConjugate
    except _NotConjugate:
        raise not_conjugate(names, span) from None
    return uses


def not_conjugate(names: list[str], span: Span) -> ModelError:
    hint = (
        "A Gamma can be a rate or a Normal's spread, a Beta or Dirichlet a probability, and a Wishart a precision. "
        "Up to two scalars may be used in any way. Or remove the prior, and fit it with learn=."
    )
    return ModelError(f"the way in which this uses {' and '.join(names)} is not conjugate", span, hint)


def _factor(expr: Expr, unknowns: Unknowns) -> Uses:
    if unknowns.parameters.isdisjoint(expr.variables):
        return Uses()
    if expr.op == "ifelse" and expr.args[0].op == "missing":
        return _factor(expr.args[2], unknowns)
    if expr.op == "noise":
        return _parameter(
            expr.args[0], "definite" if expr.args[0].rank >= 2 else "positive", _SPREAD_POWERS[expr.value], unknowns
        )
    if expr.op == "density":
        law, value = expr.args
        own = Uses({value.variable: {1}}) if value.variable in unknowns.parameters and value.variable else Uses()
        return own.including(_factor(law, unknowns), multiplied=True)
    if expr.op != "distribution":
        raise _NotConjugate
    uses = Uses()
    for number, arg in enumerate(expr.args):
        if arg.op == "noise":
            uses = uses.including(_factor(arg, unknowns))
        else:
            uses = uses.including(_parameter(arg, *_ROLES.get((expr.value, number), ("", 1)), unknowns))
    return uses


def _parameter(expr: Expr, family: str, power: float, unknowns: Unknowns) -> Uses:
    """`expr` to this power is what the log weight is linear in."""

    def inner(arg: Expr, family: str = family, power: float = power) -> Uses:
        return _parameter(arg, "positive" if family == "definite" and arg.rank < 2 else family, power, unknowns)

    def all_of(args: tuple[Expr, ...], family: str = family) -> Uses:
        uses = Uses()
        for arg in args:
            uses = uses.including(inner(arg, "probability" if family == "simplex" and not arg.shape else family))
        return uses

    if unknowns.parameters.isdisjoint(expr.variables):
        return Uses()
    scales, args = family in ("positive", "definite"), expr.args
    match expr.op:
        case "variable" if unknowns.variables[expr.value].values == family and (family != "definite" or power == 1):
            return Uses({expr.value: {power}})
        case "check" | "subscript" | "choose" | "over":
            return _parameter(args[0], family, power, unknowns)
        case "ifelse" if unknowns.parameters.isdisjoint(args[0].variables):
            return all_of(args[1:])
        case "vector" if family != "definite":
            return all_of(args)
        case "-" if family == "probability" and args[0] == ONE:
            return inner(args[1])
        case "*" | "/" if scales:
            return inner(args[0]).including(inner(args[1], power=power if expr.op == "*" else -power), multiplied=True)
        case "sqrt" if family == "positive":
            return inner(args[0], power=power / 2)
        case "^" if family == "positive" and args[1].op == "number":
            return inner(args[0], power=power * args[1].value)
    raise _NotConjugate
