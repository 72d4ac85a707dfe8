"""Functions of a projection U, as lambdas whose other arguments hold one entry per row."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fgdsl.compiler.graph.projections import cuts, depends_on_u
from fgdsl.compiler.schedule.printer import Printer, tupled
from fgdsl.compiler.semantics.expressions import Expr


@dataclass(frozen=True)
class Function:
    code: str
    parameters: tuple[str, ...]
    cuts: str | None  # (C, rows)

    def arguments(self, rows: str = "") -> str:
        """The function and its parameters, cut to `rows` if given."""
        return ", ".join([self.code, *(f"{name}[{rows}]" if rows else name for name in self.parameters)])


def per_row(printer: Printer, value: Expr, shape: list[str], hint: str) -> str:
    """A known value, with one entry for each of the rows that make up `shape`."""
    own = f", axes={value.rank}" * bool(value.rank)
    return printer.context.steps.add(hint, f"plates.rows({printer.code(value)}, {tupled(shape)}{own})")


def parameters_of(body: Expr) -> list[Expr]:
    def is_parameter(part: Expr) -> bool:
        return part.op not in ("distribution", "noise") and not depends_on_u(part)

    return list(dict.fromkeys(body.parts(is_parameter)))


def function_of_u(printer: Printer, body: Expr, shape: list[str], hint: str, *free: Expr) -> Function:
    """The `free` parameters become arguments, even if all rows share them."""
    found = [part for part in parameters_of(body) if printer.varies(part) or part in free]
    names = {part: per_row(printer, part, shape, f"{_stem(part, hint)}_rows") for part in found}
    unknown = dict.fromkeys(body.parts(lambda part: part.op == "bound"), printer.context.u)
    inner = replace(printer, on_rows=True, bound=names | unknown)
    parameters = tuple(dict.fromkeys(names.values()))
    code = printer.context.steps.add(
        f"{hint}_function", f"lambda {', '.join([printer.context.u, *parameters])}: {inner.code(body)}"
    )
    places = [
        per_row(printer, cut, shape, "cut") if printer.varies(cut) else f"[{printer.code(cut)}]" for cut in cuts(body)
    ]
    joined = printer.context.steps.add(f"{hint}_cuts", f"piecewise.cuts({', '.join(places)})") if places else None
    return Function(code, parameters, joined)


def _stem(part: Expr, otherwise: str) -> str:
    while part.op == "check":
        part = part.args[0]
    return part.base.value if part.base.op in ("input", "variable") else otherwise
