"""The variational messages of a tie: to its Gaussian regions, its discrete states and its parameters."""

from __future__ import annotations

from dataclasses import replace

from fgdsl.compiler.graph.nodes import Tie
from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.discrete import Owner
from fgdsl.compiler.schedule.functions import function_of_u
from fgdsl.compiler.schedule.printer import Printer, quoted, tupled
from fgdsl.compiler.schedule.reals import Reals
from fgdsl.compiler.schedule.tables import cut, seeded
from fgdsl.compiler.semantics.expressions import Expr
from fgdsl.compiler.semantics.learned import inputs_in


class TieSteps:
    def __init__(self, context: Context, node: Tie, reals: Reals) -> None:
        self.context, self.steps, self.node, self.reals, self.name = context, context.steps, node, reals, node.name
        self.log_weights, self.summary = (
            self.steps.reserve(f"{self.name}_{part}") for part in ("log_weights", "summary")
        )
        self.factors, self.bends, self.spreads = "", "", list[str]()  # of a product, for its linear response

    def write(self, owner: Owner) -> None:
        node, fitting = self.node, self.context.fitting
        counts = owner.add_table(node, self._weigh)()
        counts = self.steps.add(f"{self.name}_counts", counts) if node.ports else counts
        if node.body is None:
            fitting.messages.append(f"({self.log_weights}, {counts})")
        if node.body is not None or node.ports:
            weights = counts if node.body is None else f"{self.precision} * {counts}"
            self._remember(self.summary, f"{self.tie}.summary({self.value}, {self.noise}, {weights})")
        if self.factors:
            bends = f", bends={counts} * {self.bends}" if node.body else ""
            spreads = f", spreads={{{', '.join(self.spreads)}}}" * bool(self.spreads)
            given = f"{self.tie}, {self.summary}, {self.noise}, {self.factors}"
            self.reals.add_link(self.name, f"response.Link({given}{bends}{spreads})")
        fitting.differenced |= inputs_in(node.mean, node.body)
        cut(self.context, node)

    def _remember(self, key: str, code: str) -> None:
        self.context.fitting.remembered[key] = code

    def _weigh(self, printer: Printer) -> str:
        node, steps = self.node, self.steps
        own = max(node.mean.shape, node.value.shape if node.value else (), key=len)
        full = node.noise is not None and node.noise.args[0].rank >= 2
        self.tie, belief = self.reals.tie(printer, self.name, node.mean, own, full)
        if node.body is None:
            assert node.value
            self.value = printer.code(node.value)
            self.noise = steps.add(f"{self.name}_noise", replace(printer, traced=True).noise(node.noise, len(own)))
            steps.define(self.log_weights, f"{self.tie}.log_density({self.value}, {self.noise}, {belief})")
            for name, u in ((name, self.context.u) for name in sorted(node.parameters) if not full):
                bound = printer.binding({self.context.model.variables[name].expr: u})
                self.spreads.append(f"{quoted(name)}: lambda {u}: {bound.noise(node.noise, len(own))}")
            faint = f", 1 / max(np.size({self.value}), 1)" if node.ports and not node.defines else ""
            first = f"{self.tie}.summary({self.value}, {self.noise}{faint})"
        else:
            shape = [f"len({printer.bound[port]})" for port in node.ports] + printer.shape
            factor = f"{tupled(shape)}, {function_of_u(printer, node.body, shape, self.name).arguments()}"
            self.value, self.precision = (steps.reserve(f"{self.name}_{part}") for part in ("value", "precision"))
            self.noise = "ties.UNIT_NOISE"
            steps.define(
                (self.log_weights, self.value, self.precision), f"ties.matched({self.tie}.mean({belief}), {factor})"
            )
            self.bends = f"ties.bends({self.tie}.mean({belief}), {factor})"
            first = f"ties.first_summary({self.tie}, {factor})"
        recalled = node.body is not None or node.ports
        steps.define(self.summary, f"sweep.recall({quoted(self.summary)}) or {first}" if recalled else first)
        self._send(belief)
        reads = Expr("vector", *(part for part in (node.mean, node.noise, node.body) if part))
        return seeded(printer, node, self.log_weights, reads, node.value)

    def _send(self, belief: str) -> None:
        """A region counts its message in its evidence, and the tie counts the true factor, so take the message out."""
        regions, tie, given = self.reals.regions_of(self.node.mean), self.tie, f"{self.summary}, {self.noise}"
        beliefs, codes = [belief], [f"{tie}.message({given})"]
        if len(regions) == 2:
            beliefs = self.reals.sides(self.name, tie)
            others = (
                self.steps.new(
                    f"{self.name}_before", f"sweep.recall({quoted(beliefs[1])}) or {tie}.guess(sweep.guess)"
                ),
                self.steps.new(f"{self.name}_moments", f"products.moments({beliefs[0]})"),
            )
            self.factors = tupled([others[1], others[0]])
            codes = [f"{tie}.message_to({side}, {given}, {other})" for side, other in enumerate(others)]
            self._remember(beliefs[1], f"products.moments({beliefs[1]})")
        for region, code, own in zip(regions, codes, beliefs, strict=True):
            message = self.steps.new(f"{self.name}_message", code)
            region.parts.append(f"{message}.potential")
            self.context.evidence.append(f"-{message}.log_weight({own})")
