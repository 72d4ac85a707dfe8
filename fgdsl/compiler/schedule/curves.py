"""The loop that replaces smooth functions of real unknowns by their tangents."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fgdsl.compiler.graph.projections import as_vector, projections
from fgdsl.compiler.graph.tangents import scaled_plates
from fgdsl.compiler.schedule.functions import function_of_u
from fgdsl.compiler.schedule.printer import ATOM, Printer, quoted, tupled
from fgdsl.compiler.semantics.expressions import Expr

if TYPE_CHECKING:
    from fgdsl.compiler.schedule.context import Context


class Curves:
    def __init__(self, context: Context) -> None:
        self.context, self.steps = context, context.steps
        self.loop, self.turn = map(self.steps.reserve, ("tangents", "turn"))
        self.curves: dict[str, Expr] = {}

    def tangent(self, printer: Printer, expr: Expr) -> str:
        body, parts = projections(expr, self.context.unknowns)
        shape, name = (
            printer.shape if printer.varies(expr) else [],
            getattr(self.steps.heading, "name", "") or "constraint",
        )
        function = function_of_u(printer, as_vector(body, parts), shape, name)
        u = ", ".join(printer.code(part, ATOM) + "[..., None]" * (not part.shape) for part in parts)
        arguments = function.arguments()
        if self.context.request.task != "most_probable" and list(scaled_plates(expr, self.context.unknowns)):
            arguments += f", funnel={quoted(getattr(self.steps.heading, 'text', expr.text))}"
        code = f"nonlinear.Curve(plates.join({u}), {tupled(shape)}, {quoted(expr.text)}, {arguments})"
        curve = self.steps.add(f"{name}_curve", code)
        self.curves[curve] = expr
        return self.steps.add(f"{name}_tangent", f"{self.turn}.tangent({curve})")

    def queries(self, variables: list[str], belief: str, run: str) -> list[str]:
        """What the curves ask of the region with these variables."""
        own = [curve for curve, expr in self.curves.items() if expr.variables.intersection(variables)]
        for curve in own:
            self.steps.define((), f"{self.turn}.update({curve}, {belief}, {run}.log_evidence)", feeds=self.turn)
        return [f"*{curve}.queries" for curve in own]

    def close(self, has_prior: bool) -> None:
        if self.curves:
            self.steps.heading = "Tangents, moved until they touch at the mode"
            self.steps.define(self.loop, f"nonlinear.Loop(options{', has_prior=False' * (not has_prior)})")
            self.steps.define(self.turn, self.loop, is_loop=True)
            self.context.loops.append(self.turn)
            self.context.runs.append(self.loop)
            self.context.fitting.differenced.update(self.context.learned)
