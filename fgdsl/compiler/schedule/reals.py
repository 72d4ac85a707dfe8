"""The Gaussian regions of one connected part of the graph: one, or two if products of unknowns cut it."""

from __future__ import annotations

from collections.abc import Sequence

from fgdsl.compiler.graph.nodes import Node
from fgdsl.compiler.graph.projections import is_affine, products
from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.gaussian import GaussianRegion, over_plate
from fgdsl.compiler.schedule.printer import ATOM, Printer, quoted, tupled
from fgdsl.compiler.semantics.expressions import Dim, Expr


class Side(GaussianRegion):
    """Beside a product, results are read from its `answer`, which restores what the cut took."""

    answer, response, links = "", "", tuple[str, ...]()

    def marginal(self, hint: str, projection: str, vector: bool) -> str:
        code = super().marginal(hint, projection, vector)
        return self.answer + code.removeprefix(self.belief) if self.answer else code

    def close(self) -> None:
        """The second of two regions holds the `links`, and closes straight after the first."""
        super().close()
        if self.links:
            context, self.steps.heading = self.context, "The covariance that the cut took"
            plans, runs, links = (", ".join(each) for each in (context.plans[-2:], context.runs[-2:], self.links))
            self.steps.define(self.response, f"response.Response([{plans}], [{runs}], [{links}], sweep.beliefs)")
            context.runs[-2:] = [f"{self.response}.sides[{number}]" for number in range(2)]


class Reals:
    def __init__(self, context: Context, variables: list[str], factors: Sequence[Node]) -> None:
        self.context, self.steps = context, context.steps
        sides = (
            [name for name in variables if (name in context.unknowns.second) == second] for second in (False, True)
        )
        self.regions = [Side(context, side, factors) for side in sides if side]

    def add_link(self, name: str, code: str) -> None:
        """A product that bears on the fit."""
        if self.context.method == "messages":
            last = self.regions[-1]
            last.response = last.response or self.steps.reserve("restored")
            last.links += (self.steps.new(f"{name}_link", code),)
            for number, region in enumerate(self.regions):
                region.answer = f"{last.response}.sides[{number}]"

    def regions_of(self, *exprs: Expr) -> list[Side]:
        return [
            region for region in self.regions if any(expr.variables.intersection(region.variables) for expr in exprs)
        ]

    def region_of(self, *exprs: Expr) -> Side:
        return self.regions_of(*exprs)[0]

    def tie(self, printer: Printer, name: str, mean: Expr, own: Sequence[Dim], full: bool) -> tuple[str, str]:
        """The name of a tie with this mean, for values with these `own` axes; and the belief in its queries."""
        regions, axes = self.regions_of(mean), f", axes={len(own)}" * bool(own)
        wrapped = {
            each: each.with_args(Expr("bilinear", each.args[0], shape=each.args[0].shape), each.args[1])
            for each in products(mean, self.context.unknowns)
        }
        code = printer.aligned(printer.finite(mean.replace(wrapped)), len(own), ATOM)
        if mean.rank < len(own):
            code += f".broadcast({tupled([printer.code(self.context.length(dim)) for dim in own])})"
        if len(regions) == 1:
            tie = self.steps.new(f"{name}_tie", f"ties.Tie({code}{axes}{', full=True' * full})")
            regions[0].parts.append(f"{tie}.query")
            return tie, self.steps.new(f"{name}_mean", f"{regions[0].belief}.marginal({tie}.query)")
        second = ", ".join(map(quoted, regions[1].variables))
        tie = self.steps.new(f"{name}_tie", f"products.Product({code}, second=[{second}]{axes})")
        for number, region in enumerate(regions):
            region.parts.append(f"{tie}.queries[{number}]")
        return tie, self.steps.new(f"{name}_mean", f"{tie}.joined({', '.join(self.sides(name, tie))})")

    def sides(self, name: str, tie: str) -> list[str]:
        """The beliefs in the two factors of a product."""
        codes = (f"{region.belief}.marginal({tie}.queries[{number}])" for number, region in enumerate(self.regions))
        return [self.steps.add(f"{name}_{side}", code) for side, code in zip(("first", "second"), codes, strict=True)]

    def moments(self, printer: Printer, name: str, mean: Expr, own: Sequence[Dim] = ()) -> str:
        """The belief in an affine expression, or in a tie's mean."""
        if not own and is_affine(mean, self.context.unknowns) and len(self.regions_of(mean)) == 1:
            return self.region_of(mean).marginal(name, over_plate(printer, mean), vector=False)
        tie, belief = self.tie(printer, name, mean, own, full=bool(own))
        if (response := self.regions[-1].response) and len(self.regions_of(mean)) == 2:
            belief = f"{response}.joined({tie})"
        elif answer := self.region_of(mean).answer:
            belief = f"{answer}.marginal({tie}.query)"
        return f"{tie}.mean({belief})"
