"""Types a model's statements, given the data's signature."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from functools import reduce

from fgdsl.compiler.semantics import variables
from fgdsl.compiler.semantics.checker import Checker, describe, ragged_rows
from fgdsl.compiler.semantics.continuation import continued
from fgdsl.compiler.semantics.expressions import ZERO, Dim, Expr, Index, Plate, apply, number
from fgdsl.compiler.semantics.model import Relation, TypedModel, Variable
from fgdsl.compiler.semantics.names import Names, check_of
from fgdsl.compiler.semantics.ranks import MAX_RANK, infer_ranks
from fgdsl.compiler.semantics.request import Sequel
from fgdsl.compiler.semantics.signature import Signature
from fgdsl.compiler.syntax.tree import Name, Slice, Statement, Text
from fgdsl.compiler.syntax.vocabulary import DISTRIBUTIONS
from fgdsl.errors import ModelError
from fgdsl.runtime import checks


def type_model(
    names: Names, signature: Signature, learned: Collection[str], sequel: Sequel | None = None
) -> TypedModel:
    given = {entry.name: entry for entry in signature}
    ranks = infer_ranks(names, {entry.name: entry.rank for entry in signature})
    checker = Checker(names, ranks, {entry.name: entry.rank for entry in signature}, learned)
    bounds = [statement for statement in names.statements if statement.kind == "index"]
    for statement in bounds:
        bound = statement.arguments["bound"]
        if isinstance(bound, Name) and bound.name in names.inputs and bound.name not in given:
            length = checker.constants.setdefault(bound.name, Expr("length", value=checker.indices[statement.name]))
            checker.indices[statement.name].merge(length.value, statement.span)

    for name, kind in variables.kinds_of_values(names).items():
        own = names.definitions[name] or [names.domains[name]]
        span, plated = own[0].span, max(sum(not isinstance(p, Slice) for p in s.positions) for s in own)
        dims = checker.axes(name, ranks[name], span, name in given)
        gaps = name in given and given[name].gaps
        checker.variables[name] = Variable(
            name, dims, kind, span, name in given, gaps, name in names.domains, len(dims) > plated
        )
    for name, variable in checker.variables.items():
        if variable.values in ("binary", "category"):
            domain = names.domains[name].arguments["domain"] if name in names.domains else None
            variables.give_states(variable, domain, checker.size)
            checker.dims += [variable.states] if variable.states else []
    for statement in bounds:
        size = checker.size(statement.arguments["bound"])
        if size.op != "length":
            checker.indices[statement.name].merge(checker.dim("", statement.span, size), statement.span)

    stated = [s for s in names.statements if s.kind != "index" and s.name not in names.defaults]
    relations = [_relation(checker, statement) for statement in stated]
    model = TypedModel(
        {name: checker.variables[name] for name in names.definitions},
        checker.inputs,
        tuple(relation for relation in relations if relation),
        checker.indices,
        {name: given[name].rank for name in names.indices if name in given},
        frozenset(filter(names.is_abbreviation, names.definitions)),
        _settle(checker.dims),
    )
    return continued(model, sequel) if sequel else model


def _relation(checker: Checker, statement: Statement) -> Relation | None:
    checker.shifts = {}
    target = checker.elements(statement.target) if statement.target else None
    if statement.kind == "in":
        return None
    own = list(checker.shifts)
    if target is None:
        value = checker.value(statement.arguments["value"])
    elif statement.kind == "=":
        value = _assigned(checker, statement, target)
    else:
        value = _distribution(checker, statement, target)
    if target is not None and (extra := [name for name in checker.shifts if name not in own]):
        hint = f"Add {extra[0]} to the subscripts on the left; to add over it, use sum or dot on whole vectors."
        raise ModelError(f"{target.text} is defined again for each {extra[0]}", statement.span, hint)
    if target is not None and any(position.variables for position in target.positions):
        raise ModelError("a subscript on the left cannot be a variable", statement.span)
    if len(checker.shifts) > MAX_RANK:
        raise ModelError(f"a statement runs over at most {MAX_RANK} indices", statement.span)
    for row in ragged_rows(value) + (ragged_rows(target) if target else []):
        checker.inputs[row.value].even = True
    kind = "~" if statement.kind in DISTRIBUTIONS else statement.kind
    return Relation(kind, _plate(checker), target, value, statement)


def _plate(checker: Checker) -> Plate:
    """Each index runs where all its shifts are in range."""

    def most(amounts: list[Expr]) -> Expr:
        return reduce(lambda a, b: a if a == b else apply("max", a, b), amounts, ZERO)

    return tuple(
        Index(name, checker.indices[name], most([apply("neg", shift) for shift in shifts]), most(shifts))
        for name, shifts in checker.shifts.items()
    )


def _fit(checker: Checker, target: Expr, shape: tuple[Dim, ...], part: Expr, statement: Statement) -> None:
    """Broadcast something of this shape over the target."""
    if len(shape) > target.rank:
        message = (
            f"{target.text} is {describe(target.rank)} in the data, but {part.text} makes it {describe(len(shape))}"
        )
        raise ModelError(
            message,
            part.span or statement.span,
            "Check the shapes of the data: a vector of length 1 needs an axis too.",
        )
    checker.agree(target.shape, shape, part.span or statement.span)


def _assigned(checker: Checker, statement: Statement, target: Expr) -> Expr:
    node = statement.arguments["value"]
    if isinstance(node, Text):
        return checker.state(node, checker.variables[statement.name].states)
    value = checker.value(node)
    _fit(checker, target, value.shape, value, statement)
    return value


def _distribution(checker: Checker, statement: Statement, target: Expr) -> Expr:
    name, variable = statement.kind, checker.variables[statement.name]
    distribution = DISTRIBUTIONS[name]
    if distribution.values == "binary" and variable.states:
        variable.states.merge(checker.dim("", statement.span, number(2)), statement.span)
    if target.rank < distribution.rank:
        raise ModelError(f"a {name} gives {describe(distribution.rank)}, which {target.text} is not", statement.span)
    parameters = []
    for parameter, node in statement.arguments.items():
        value = checker.value(node)
        own = distribution.ranks.get(parameter, 0)
        if value.rank < own:
            message = (
                f"{name} needs {describe(own)} as its {parameter}, but {node.span.excerpt} is {describe(value.rank)}"
            )
            raise ModelError(message, node.span)
        shape = value.shape
        if name == "Categorical" and variable.states:
            variable.states.merge(shape[-1], node.span)
            shape = shape[:-1]
        elif name == "Normal" and parameter != "mean" and value.rank >= 2:
            if parameter == "sd":
                raise ModelError("sd cannot be a matrix", node.span, "Give a covariance matrix as var=.")
            shape = (*shape[:-2], shape[-1].merge(shape[-2], node.span))
        elif name == "Wishart" and own:
            shape[-1].merge(shape[-2], node.span)
        _fit(checker, target, shape, value, statement)
        if check := check_of(name, parameter, value.rank):
            value = checked(value, check)
        if name == "Normal" and parameter != "mean":
            value = Expr("noise", value, value=parameter, shape=shape, span=node.span)
        parameters.append(value)
    return Expr("distribution", *parameters, value=name, shape=target.shape, span=statement.span)


def checked(value: Expr, check: str) -> Expr:
    """`value` with its check, which goes on a whole input where it can, so as to run once and name the entry."""
    axes = checks.AXES.get(check, 0)
    shifted = any(position.op == "shift" for position in value.positions) and not value.variables
    if value.base.op in ("input", "array") and not shifted and len(value.positions) <= value.base.rank - axes:
        base = Expr("check", value.base, value=(check, value.base.text), shape=value.base.shape, span=value.base.span)
        return (
            Expr("subscript", base, *value.positions, shape=value.shape, span=value.span) if value.positions else base
        )
    return Expr("check", value, value=(check, value.text), shape=value.shape, span=value.span)


def _settle(dims: list[Dim]) -> tuple[Dim, ...]:
    """Check that every axis has a length, and give each a name of its own."""
    roots = tuple(dict.fromkeys(dim.root for dim in dims))
    seen: Counter[str] = Counter()
    for dim in roots:
        if not (dim.from_data or dim.sizes or (dim.at_least and not dim.indexed)):
            if dim.indexed:
                hint = f'Write index {dim.name} < N, or give its size in the data, as in {{"{dim.name}": 100}}.'
                raise ModelError(f"nothing says how far {dim.name} runs", dim.span, hint)
            hint = "Give a vector as its mean, such as zeros(3), or declare its states with `in`."
            raise ModelError(f"nothing gives the length of {dim.name}", dim.span, hint)
        if dim.literal is not None and max(dim.at_least, 0) > dim.literal:
            message = f"a subscript reaches position {dim.at_least - 1} on an axis of length {dim.literal}"
            raise ModelError(message if dim.literal >= 0 else "a length cannot be negative", dim.sizes[0][1])
        seen[dim.name] += 1
        dim.name = (dim.name or "axis") + (f"#{seen[dim.name]}" if seen[dim.name] > 1 else "")
    return roots
