"""The EP messages between a Gaussian region and a factor of one projection."""

from __future__ import annotations

from fgdsl.compiler.graph.nodes import Site
from fgdsl.compiler.graph.projections import U, depends_on_u
from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.discrete import DiscreteRegion, Leaf
from fgdsl.compiler.schedule.functions import function_of_u, per_row
from fgdsl.compiler.schedule.gaussian import GaussianRegion, over_plate
from fgdsl.compiler.schedule.printer import quoted, tupled
from fgdsl.compiler.schedule.site_gradients import add_gradients
from fgdsl.compiler.semantics.expressions import Expr
from fgdsl.errors import ModelError
from fgdsl.rules.registry import NODES


class SiteSteps:
    """Writes a site's part of the loop, and the messages that results need from it afterwards."""

    def __init__(
        self, context: Context, node: Site, region: GaussianRegion, other: Leaf | DiscreteRegion | None
    ) -> None:
        self.context, self.steps, self.node, self.region, self.other = context, context.steps, node, region, other
        self.printer = printer = context.printer(node)
        self.name = name = node.blur.source.name if node.blur else node.name
        self.projection = self.steps.add(f"{name}_input", over_plate(printer, node.projection))
        self.port = region.add(
            f"{name}_port", f"gaussian.port({self.projection}, {quoted(node.label)}{context.time(node)})"
        )
        self.exact: str | None = None  # where a censored value pins the projection down
        self.noise = None if node.blur is None else self._noise()
        self.shape = printer.shape
        if node.rule != "probit":
            self._prepare_function()
        if isinstance(other, DiscreteRegion) or (other and node.rule != "probit"):
            region.in_blocks = False
        region.has_tied_sites |= isinstance(other, DiscreteRegion)
        self.chosen = ""  # the message from discrete states that are drawn or maximised in their turn
        if isinstance(other, DiscreteRegion) and context.method != "messages":
            shape = ["2", *self.shape] if node.rule == "probit" else self.shape
            self.chosen = other.in_turn(node, printer, self._forward(self.final_cavity(), "")[0], shape)
        if context.learned:
            add_gradients(self)

    def _noise(self) -> str:
        assert self.node.blur
        variance = self.node.blur.variance
        if self.printer.varies(variance):
            return per_row(self.printer, variance, self.printer.shape, f"{self.name}_noise")
        return self.printer.code(variance)

    def _prepare_function(self) -> None:
        """With discrete ports, each row is repeated for each of their states."""
        node, printer, steps = self.node, self.printer, self.steps
        if self.other:
            printer = self.other.states(printer, node.ports)
            self.shape = [f"len({printer.bound[port]})" for port in node.ports] + self.shape
        body = Expr("rule", *node.body.args) if self.has_own_rule() else node.body
        self.function = function = function_of_u(printer, body, self.shape, self.name)
        if node.rule == "interval":
            code = f"piecewise.weights({function.cuts}, {function.arguments()})"
            self.pieces = steps.add(f"{self.name}_pieces", code)
        elif node.rule == "censored":
            assert node.observed
            seen = per_row(printer, node.observed, self.shape, f"{node.name}_rows")
            code = f"piecewise.invert({seen}, {quoted(node.label)}, {function.cuts}, {function.arguments()})"
            self.pieces, self.exact, scale = steps.add_many(
                [f"{self.name}_{part}" for part in ("pieces", "exact", "log_scale")], code
            )
            noise = printer.aligned(node.blur.variance, 0) if node.blur else "0"
            value = f"{self.exact}.reshape({tupled(self.shape)})"
            time = self.context.time(node)
            self.region.add(
                f"{node.name}_seen",
                f"gaussian.observe({value}, {self.projection}, normal.variance({noise}), {quoted(node.label)}{time})",
            )
            self.context.evidence.append(scale)

    def has_own_rule(self) -> bool:
        """Whether the factor is a user's node with a `tilt`, and the projection is its first parameter and no more."""
        body = self.node.body
        if body.op != "density" or body.args[0].value not in NODES or self.context.method != "messages":
            return False
        (first, *others), value = body.args[0].args, body.args[1]
        return (
            hasattr(NODES[body.args[0].value].law, "tilt")
            and first == U
            and not any(map(depends_on_u, (*others, value)))
        )

    def write_loop(self) -> None:
        steps, block, name = self.steps, self.region.block, self.name
        steps.heading = self.node.source
        for tie in self.other.ties if self.other and not self.chosen else ():
            if tie.mean.variables.intersection(self.region.variables):  # its weights come only after this loop
                message = f"this shares both real and discrete unknowns with `{tie.source.text}`, which cannot run yet"
                raise ModelError(message, self.node.source.span, "Give one of the two its own discrete variable.")
        rows = steps.add(f"{name}_rows", f"{block}.rows({self.port})") if self.region.in_blocks else ""
        cavity = steps.add(f"{name}_cavity", f"{block}.cavity({self.port})")
        tilted = self._tilt(self._blurred(cavity, rows), rows)
        if self.noise:
            tilted = f"noise.backward({cavity}, {self._noise_of(rows)}, {tilted})"
        steps.define((), f"{block}.update({self.port}, {tilted})", feeds=block)
        if isinstance(self.other, DiscreteRegion):  # the discrete region counts this factor too
            self.context.evidence.append(f"-{self.region.loop}.log_weight({self.port})")
        elif self.other:
            steps.heading = "Results"
            self.other.forward = steps.add(f"{name}_forward", self._forward(self.final_cavity(), "")[0])

    def blurred_marginal(self, name: str) -> str:
        """The belief in a Normal variable that was folded into this site."""
        assert self.node.blur
        cavity, printer = self.final_cavity(), self.printer
        if share := self.node.blur.shares[name]:
            parts = ", ".join(
                per_row(printer, part, printer.shape, f"{name}_{key}") for key, part in share._asdict().items()
            )
            return f"predict.folded(noise.share({self._tilt(cavity, '')}, {parts}), {tupled(printer.shape)})"
        moments = f"noise.posterior({cavity}, {self._tilt(cavity, '')})"
        is_stepped = self.node.rule in ("interval", "censored") and not self.other
        details = [self.exact] * bool(self.exact) + (
            [f"quantile={self.pieces}.quantiles({cavity})"] if is_stepped else []
        )
        return f"predict.folded({', '.join([moments, tupled(self.printer.shape), *map(str, details)])})"

    def final_cavity(self) -> str:
        return self._blurred(
            self.steps.add(f"{self.name}_last_cavity", f"{self.region.belief}.cavity({self.port})"), ""
        )

    def _noise_of(self, rows: str) -> str:
        assert self.node.blur
        return f"{self.noise}[{rows}]" if rows and self.printer.varies(self.node.blur.variance) else f"{self.noise}"

    def _blurred(self, cavity: str, rows: str) -> str:
        return (
            self.steps.add(f"{self.name}_noisy", f"noise.forward({cavity}, {self._noise_of(rows)})")
            if self.noise
            else cavity
        )

    def _forward(self, cavity: str, rows: str) -> tuple[str, str]:
        """The message to the discrete ports, and the tilted moments under each of their states."""
        if self.node.rule == "probit":
            flat = len(self.shape) == 1
            return f"probit.forward({cavity})" + f".reshape({tupled(['2', *self.shape])})" * (not flat), ""
        each = self._integrate(f"mixture.repeat({cavity}, {' * '.join(self.shape[: len(self.node.ports)])})", rows)
        return f"{each}.log_weight.reshape({tupled(self.shape)})", each

    def _tilt(self, cavity: str, rows: str) -> str:
        node, steps = self.node, self.steps
        if not self.other and node.rule != "probit":
            return self._integrate(cavity, rows)
        if self.other:
            forward, each = (
                self._forward(cavity, rows)
                if node.rule != "probit" or isinstance(self.other, DiscreteRegion)
                else ("", "")
            )
            back = self.chosen or self.other.cavity(node, self.printer, forward)
        else:
            back = steps.add(f"{self.name}_back", f"equality.observed({self.printer.code(node.body)}, 2)")
        if node.rule != "probit":
            return steps.add(f"{self.name}_tilted", f"mixture.backward({cavity}, {each}, {back})")
        back = steps.add(f"{self.name}_back_rows", f"{back}.reshape(2, -1)") if len(self.shape) != 1 else back
        return steps.add(f"{self.name}_tilted", f"probit.backward({cavity}, {back}{f'[:, {rows}]' * bool(rows)})")

    def _integrate(self, cavity: str, rows: str) -> str:
        function = self.function
        if self.has_own_rule():
            code = f"registry.tilted({cavity}, {function.arguments(rows)})"
        elif self.node.rule == "quadrature":
            cuts = f"piecewise.part({function.cuts}, {rows})" if rows else function.cuts
            code = f"quadrature.tilt({cavity}, {function.arguments(rows)}{f', cuts={cuts}' * bool(function.cuts)})"
        else:
            code = f"interval.tilt({cavity}, *{self.pieces}{f'.part({rows})' * bool(rows)})"
        return self.steps.add(f"{self.name}_tilted", code)
