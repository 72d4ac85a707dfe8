"""How an expression depends on the real unknowns: linearly, or through which linear projections."""

from __future__ import annotations

import math

from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.semantics.expressions import ONE, ZERO, Dim, Expr, add_up, apply, number, terms
from fgdsl.compiler.syntax.vocabulary import COMPARISONS
from fgdsl.errors import Span

U = Expr("bound", value="u")  # stands for the projection in a site's factor

_BILINEAR = ("*", "dot", "matvec", "vecmat", "matmul")


def is_affine(expr: Expr, unknowns: Unknowns) -> bool:
    """Whether it is a known constant plus known multiples of real unknowns; in a tie, or of their products."""
    return _degree(expr, unknowns) <= unknowns.degree


def _degree(expr: Expr, unknowns: Unknowns) -> float:
    if unknowns.is_known(expr):
        return 0
    if expr.op == "tangent":
        return 1
    if expr.op == "variable":
        return 1 if expr.value in unknowns.real else math.inf
    degrees = [_degree(arg, unknowns) for arg in expr.args]
    if expr.op in _BILINEAR:
        return sum(degrees)
    linear = expr.op in ("+", "-", "neg") or (expr.op in ("vector", "over") and max(degrees) == 1)
    linear |= (expr.op in ("subscript", "/", "sum") and not any(degrees[1:])) or (expr.op, degrees[0]) == ("ifelse", 0)
    return max(degrees) if linear else math.inf


def products(expr: Expr, unknowns: Unknowns) -> list[Expr]:
    """Where real unknowns multiply each other."""
    found = expr.parts(lambda e: e.op == "tangent" or (e.op in _BILINEAR and not any(map(unknowns.is_tabular, e.args))))
    return [part for part in found if part.op != "tangent"]


def projections(expr: Expr, unknowns: Unknowns) -> tuple[Expr, list[Expr]]:
    """The expression, regrouped, and as few affine parts as carry all its real unknowns."""

    def wanted(part: Expr) -> bool:
        return unknowns.is_tabular(part) or is_affine(part, unknowns)

    expr = _regrouped(expr, unknowns)
    parts = list(dict.fromkeys(part for part in expr.parts(wanted) if not unknowns.is_tabular(part)))
    cores = list(dict.fromkeys(_core(part, unknowns) for part in parts))
    simple = len(parts) == 1 and not parts[0].shape
    compared = len(cores) == 1 and cores[0].variable and expr.contains(lambda part: part.op in COMPARISONS)
    return expr, parts if simple and not compared else cores


def _regrouped(expr: Expr, unknowns: Unknowns) -> Expr:
    """Bring real unknowns together: `a > b` becomes `a - b > 0`, and a sum's affine terms become one."""
    if unknowns.is_tabular(expr):
        return expr
    if expr.op in COMPARISONS and not any(map(unknowns.is_tabular, expr.args)):
        return apply(expr.op, _regrouped(apply("-", *expr.args), unknowns), ZERO, span=expr.span)
    if expr.op not in ("+", "-"):
        return expr.with_args(*(_regrouped(arg, unknowns) for arg in expr.args))
    summands = [_regrouped(term, unknowns) for term in terms(expr)]
    linear = [term for term in summands if not unknowns.is_tabular(term) and is_affine(term, unknowns)]
    return add_up(linear + [term for term in summands if term not in linear])


def _core(affine: Expr, unknowns: Unknowns) -> Expr:
    """What is left without known offsets and scales."""
    if affine.op in ("+", "-", "neg", "*", "/"):
        inner = [arg for arg in affine.args if not unknowns.is_known(arg)]
        if len(inner) == 1:
            return _core(inner[0], unknowns)
    return affine


def times(left: Expr, right: Expr) -> Expr:
    return ZERO if ZERO in (left, right) else apply("*", left, right)


def linear_in(expr: Expr, elements: Expr) -> tuple[Expr, Expr] | None:
    """The rest and the scalar for which the expression is `rest + scalar * elements`, if there are such."""
    if expr == elements or elements.variable not in expr.variables:
        return (ZERO, ONE) if expr == elements else (expr, ZERO)
    parts = [linear_in(arg, elements) for arg in expr.args] if expr.op in ("+", "-", "neg", "*", "/") else []
    is_scalar = [not arg.shape and elements.variable not in arg.variables for arg in expr.args]
    match expr.op, parts:
        case "+" | "-", [(rest, scale), (other_rest, other_scale)]:
            return apply(expr.op, rest, other_rest), apply(expr.op, scale, other_scale)
        case "neg", [(rest, scale)]:
            return apply("neg", rest), apply("neg", scale)
        case "*", [(factor, _), (rest, scale)] if is_scalar[0]:
            return times(factor, rest), times(factor, scale)
        case "*" | "/", [(rest, scale), (factor, _)] if is_scalar[1]:
            return rest if rest == ZERO else apply(expr.op, rest, factor), apply(expr.op, scale, factor)
    return None


def variance_of(noise: Expr) -> Expr:
    """Of a Normal's spread that is no matrix."""
    spread = noise.args[0]
    return (
        spread
        if noise.value == "var"
        else apply("^", spread, number(2))
        if noise.value == "sd"
        else apply("/", ONE, spread)
    )


def as_vector(expr: Expr, parts: list[Expr]) -> Expr:
    """The expression, with each of these projections as its stretch of the vector U of them all."""
    joined = Expr("bound", value="u", shape=(Dim("u", Span("", 1, 1, 1, "u")),))
    start, found = ZERO, {}
    for part in parts:
        position = Expr("range", start, value=part.shape[0], shape=part.shape) if part.shape else start
        found[part] = Expr("subscript", joined, position, shape=part.shape)
        start = apply("+", start, Expr("length", value=part.shape[0]) if part.shape else ONE)
    return expr.replace(found)


def depends_on_u(expr: Expr) -> bool:
    return expr.contains(lambda part: part.op == "bound")


def solutions(expr: Expr, level: Expr) -> list[Expr] | None:
    """Values of U among which are all that make `expr` cross `level`; None if they cannot be written down."""
    if expr == U:
        return [level]
    inner = [n for n, arg in enumerate(expr.args) if depends_on_u(arg)]
    if len(inner) != 1 or depends_on_u(level):
        return None
    left, other = inner[0] == 0, expr.args[inner[0] - 1]
    match expr.op:
        case "check":
            levels = [level]
        case "neg":
            levels = [apply("neg", level)]
        case "+":
            levels = [apply("-", level, other)]
        case "-":
            levels = [apply("+", level, other) if left else apply("-", other, level)]
        case "*" if other != ZERO:
            levels = [apply("/", level, other)]
        case "/":
            levels = [apply("*", level, other)] if left else [ZERO, Expr("/", other, level, shape=expr.shape)]
        case "exp" | "log":
            levels = [apply("log" if expr.op == "exp" else "exp", level)]
        case "sqrt":
            levels = [apply("*", level, level)]
        case "abs":
            levels = [level, apply("neg", level)]
        case "^" if other == number(2):
            levels = [apply("sqrt", level), apply("neg", apply("sqrt", level))]
        case _:
            return None
    found = [solutions(expr.args[inner[0]], each) for each in levels]
    return None if None in found else [cut for cuts in found for cut in cuts or ()]


def _crossings(comparison: Expr) -> list[Expr] | None:
    return solutions(*sorted(comparison.args, key=depends_on_u, reverse=True))


def cuts(expr: Expr) -> list[Expr]:
    """Where a function of U is known to jump, bend or peak."""
    if not depends_on_u(expr):
        return []
    own = None
    if expr.op in COMPARISONS:
        own = _crossings(expr)
    elif expr.op == "abs":
        own = solutions(expr.args[0], ZERO)
    elif expr.op == "density" and expr.args[0].value in ("Normal", "Laplace", "StudentT") and not expr.args[1].shape:
        own = solutions(*sorted((expr.args[0].args[-2], expr.args[1]), key=depends_on_u, reverse=True))
    inner = [] if own and expr.op in COMPARISONS else [cut for arg in expr.args for cut in cuts(arg)]
    return list(dict.fromkeys((own or []) + inner))


def degree_between_cuts(expr: Expr) -> int:
    """0 for a step function of U, 1 for a piecewise linear one, and 2 for any other."""
    if expr == U:
        return 1
    if not depends_on_u(expr) or (expr.op in COMPARISONS and _crossings(expr) is not None):
        return 0
    degrees = [degree_between_cuts(arg) for arg in expr.args]
    if expr.op == "*":
        return min(sum(degrees), 2)
    linear = expr.op in ("+", "-", "neg", "sum") or (expr.op, degrees[0]) == ("ifelse", 0)
    return max(degrees) if linear or (expr.op, degrees[-1]) == ("/", 0) else 2 * any(degrees)


def quadratic(log_weight: Expr, unknowns: Unknowns) -> list[tuple[Expr, Expr, Expr]] | None:
    """A scalar as a sum of `weighted_mean·u − precision·u²/2` over (u, precision, weighted_mean), if it is one."""

    def scaled(expr: Expr, scale: Expr) -> list[tuple[Expr, Expr, Expr]] | None:
        if is_affine(expr, unknowns):
            return [(expr, ZERO, scale)]
        known = [unknowns.is_known(arg) for arg in expr.args]
        affine = all(is_affine(arg, unknowns) for arg in expr.args)
        match expr.op, expr.args:
            case "neg", (inner,):
                return scaled(inner, apply("neg", scale))
            case "+" | "-", _:
                found = [scaled(term, scale) for term in terms(expr)]
                return None if None in found else [part for parts in found for part in parts or ()]
            case "*", (left, right) if any(known):
                return scaled(right, apply("*", scale, left)) if known[0] else scaled(left, apply("*", scale, right))
            case "/", (left, right) if known[1]:
                return scaled(left, apply("/", scale, right))
            case "^", (inner, power) if affine and power == number(2):
                return [(inner, apply("*", number(-2), scale), ZERO)]
            case "*", (left, right) if affine and left == right:
                return [(left, apply("*", number(-2), scale), ZERO)]
            case "*", (left, right) if affine:  # ab = ((a + b)² − (a − b)²) / 4
                half = apply("/", scale, number(2))
                return [(apply("+", left, right), apply("neg", half), ZERO), (apply("-", left, right), half, ZERO)]
        return None

    return scaled(log_weight, ONE)
