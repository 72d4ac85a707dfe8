"""The step that checks, once the data is there, the definitions that the text alone could not settle."""

from __future__ import annotations

from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.printer import Printer, quoted, tupled
from fgdsl.compiler.semantics.expressions import Expr, Plate, whole
from fgdsl.errors import Span


def guard_definitions(context: Context, group: set[str], trimmed: set[str]) -> None:
    model, steps = context.model, context.steps
    steps.heading = f"Each element of {', '.join(sorted(group))} has one definition"
    variables = [variable for name, variable in model.variables.items() if name in group]
    unknown = {name for name, variable in model.variables.items() if variable.gaps or not variable.observed}

    def place(span: Span) -> str:
        return steps.add(
            "place", f"Span({quoted(span.file)}, {span.line}, {span.column}, {span.width}, {quoted(span.text)})"
        )

    def use(elements: Expr, plate: Plate) -> str:
        pairs = zip(elements.positions, elements.base.shape, strict=False)
        positions = [whole(dim) if position.variables & unknown else position for position, dim in pairs]
        printer = Printer(context, plate)
        own = sum(position.rank for position in positions)
        assert elements.span
        key = tupled(printer.key(positions, plain=True))
        return f"definitions.Use.of({quoted(elements.base.value)}, {key}, {place(elements.span)}, {len(plate) + own})"

    def reads(value: Expr, names: set[str]) -> list[Expr]:
        return list(dict.fromkeys(value.parts(lambda part: part.variable in names)))

    statements, needed = [], []
    for relation in model.relations:
        if relation.target is not None and relation.name in group:
            inside = ", ".join(use(read, relation.plate) for read in reads(relation.value, group))
            code = f"definitions.Definition({use(relation.target, relation.plate)}, [{inside}], {len(relation.plate)})"
            statements.append(steps.add(f"{relation.name}_definition", code))
        needed += [use(read, relation.plate) for read in reads(relation.value, group & trimmed)]
    for variable in variables:
        if variable.name in unknown - trimmed and not variable.declared:
            needed.append(f"definitions.Use({quoted(variable.name)}, ..., {place(variable.span)})")
    shapes = ", ".join(f"{quoted(variable.name)}: {context.shape(variable.name)}" for variable in variables)
    data = Printer(context, arrays={"": ""})
    given = ", ".join(f"{quoted(v.name)}: ~({data.truth(Expr('missing', v.expr))})" for v in variables if v.gaps)
    steps.define((), f"definitions.check({{{shapes}}}, [{', '.join(statements)}], [{', '.join(needed)}], {{{given}}})")
