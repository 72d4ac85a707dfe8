"""The steps that check, once the data is there, the sizes and definitions that the text alone could not settle."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.printer import Printer, quoted, tupled
from fgdsl.compiler.semantics.expressions import Dim, Expr, Plate, whole
from fgdsl.compiler.semantics.model import Relation, TypedModel
from fgdsl.errors import ModelError, Span
from fgdsl.rules.plates import MOST_ELEMENTS


def guard_sizes(context: Context) -> None:
    """An array whose axes all belong to one array of the data needs no check."""
    model, printer = context.model, Printer(context)
    given = [each.dims for each in model.inputs.values()] + [v.dims for v in model.variables.values() if v.observed]
    held = [Counter(dim.root for dim in dims) for dims in given if dims]
    shapes: dict[str, str] = {}
    for name, dims, span in _arrays(model):
        lengths = [context.length(dim) for dim in dims]
        if math.prod(length.value for length in lengths if length.op == "number") > MOST_ELEMENTS:
            raise ModelError(f"{name} would have more than {MOST_ELEMENTS:,} elements", span)
        own = Counter(dim.root for dim in dims)
        if any(length.op != "number" for length in lengths) and not any(own <= each for each in held):
            shapes.setdefault(tupled([printer.code(length) for length in lengths]), name)
    if shapes:
        context.steps.heading = "Sizes"
        listed = ", ".join(f"{quoted(name)}: {shape}" for shape, name in shapes.items())
        context.steps.define((), f"plates.require_room({{{listed}}})", first=True)


def _arrays(model: TypedModel) -> Iterator[tuple[str, Sequence[Dim], Span | None]]:
    """The variables and their states, the plates, and the arrays that expressions make from nothing."""
    for name, variable in model.variables.items():
        yield name, variable.dims, variable.span
        if variable.states:
            yield f"the states of {name}", [variable.states], variable.states.span
    for relation in model.relations:
        yield f"`{relation.source.text}`", [index.dim for index in relation.plate], relation.source.span
        pending = [relation.value]
        while pending:
            pending += (part := pending.pop()).args
            if part.op in ("eye", "zeros", "ones", "diag", "range"):
                yield part.text, part.shape, part.span or relation.source.span


def guard_definitions(context: Context, group: set[str], trimmed: set[str]) -> None:
    model, steps = context.model, context.steps
    steps.heading = f"Each element of {', '.join(sorted(group))} has one definition"
    variables = [variable for name, variable in model.variables.items() if name in group]
    statements = [definition_of(context, r, group) for r in model.relations if r.target is not None and r.name in group]
    needed = [_use(context, read, r.plate) for r in model.relations for read in _reads(r.value, group & trimmed)]
    for variable in variables:
        if (variable.gaps or not variable.observed) and variable.name not in trimmed and not variable.declared:
            needed.append(f"definitions.Use({quoted(variable.name)}, ..., {_place(context, variable.span)})")
    shapes = ", ".join(f"{quoted(variable.name)}: {context.shape(variable.name)}" for variable in variables)
    data = Printer(context, arrays={"": ""})
    given = ", ".join(f"{quoted(v.name)}: ~({data.truth(Expr('missing', v.expr))})" for v in variables if v.gaps)
    steps.define((), f"definitions.check({{{shapes}}}, [{', '.join(statements)}], [{', '.join(needed)}], {{{given}}})")


def definition_of(context: Context, relation: Relation, group: set[str]) -> str:
    """The elements that a statement defines, and those of the group that it reads."""
    assert relation.target
    inside = ", ".join(_use(context, read, relation.plate) for read in _reads(relation.value, group))
    code = (
        f"definitions.Definition({_use(context, relation.target, relation.plate)}, [{inside}], {len(relation.plate)})"
    )
    return context.steps.add(f"{relation.name}_definition", code)


def _place(context: Context, span: Span) -> str:
    code = f"Span({quoted(span.file)}, {span.line}, {span.column}, {span.width}, {quoted(span.text)})"
    return context.steps.add("place", code)


def _use(context: Context, elements: Expr, plate: Plate) -> str:
    """A subscript that is unknown could be any."""
    unknown = {name for name, variable in context.model.variables.items() if variable.gaps or not variable.observed}
    pairs = zip(elements.positions, elements.base.shape, strict=False)
    positions = [whole(dim) if position.variables & unknown else position for position, dim in pairs]
    key, own = tupled(Printer(context, plate).key(positions, plain=True)), sum(position.rank for position in positions)
    span = elements.span or context.model.variables[elements.base.value].span
    return f"definitions.Use.of({quoted(elements.base.value)}, {key}, {_place(context, span)}, {len(plate) + own})"


def _reads(value: Expr, names: set[str]) -> list[Expr]:
    return list(dict.fromkeys(value.parts(lambda part: part.variable in names)))
