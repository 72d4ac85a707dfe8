"""The step that checks, once the data is there, the definitions that the text alone could not settle."""

from __future__ import annotations

from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.printer import Printer, quoted, tupled
from fgdsl.compiler.semantics.expressions import Expr, Plate, whole
from fgdsl.compiler.semantics.model import Relation
from fgdsl.errors import Span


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
