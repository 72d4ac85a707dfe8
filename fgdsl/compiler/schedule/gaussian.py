"""The steps of a linear-Gaussian region."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fgdsl.compiler.graph.nodes import Gaussian, Node, Potential, Site, Tie
from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.printer import ATOM, Printer, quoted, tupled
from fgdsl.compiler.semantics.expressions import Expr
from fgdsl.compiler.semantics.learned import inputs_in


class GaussianRegion:
    """Collects factors, ports and queries, and then closes them into a plan."""

    def __init__(self, context: Context, variables: list[str], factors: Sequence[Node]) -> None:
        has_sites = any(
            isinstance(node, Site) and node.projection.variables.intersection(variables) for node in factors
        )
        weighed = {node.source.name for node in factors if isinstance(node, Site | Tie)}  # with no Gaussian definition
        self.context, self.steps, self.variables = context, context.steps, variables
        self.parts: list[str] = []
        self.belief = self.steps.reserve("belief")
        self.loop, self.block = map(self.steps.reserve, ("loop", "block")) if has_sites else ("", "")
        self.whole: dict[str, str] = {}  # the queries from which a mode is read
        self.has_flat = self.has_tied_sites = False
        self.in_blocks = True  # sites can be revised a few rows at a time
        self.steps.heading = "Unknowns"
        for name in variables:
            variable = context.model.variables[name]
            flat = ", flat=True" * (variable.declared or variable.observed or name in weighed)
            code = f"gaussian.variable({quoted(name)}, {context.shape(name)}{flat}{context.time_axis(name)})"
            self.steps.define(context.arrays[name], code)
            self.has_flat |= bool(flat)
            if context.request.task == "most_probable" or context.method == "ascent":
                self.whole[name] = self.steps.new(f"{name}_query", f"gaussian.query({context.arrays[name]})")
            if flat and not (variable.declared or variable.observed):
                self._pin_undefined(name)
            if variable.observed:
                self.add(
                    f"{name}_seen",
                    f"gaussian.observe({context.data[name]}, {context.arrays[name]}, normal.NO_NOISE, {quoted(name)})",
                )

    def _pin_undefined(self, name: str) -> None:
        """The ends that a flat variable's only definition skips would be unbounded."""
        first, *others = (relation for relation in self.context.unknowns.relations if relation.name == name)
        if first.target and not others and not all(index.is_whole for index in first.plate):
            array, key = self.context.arrays[name], Printer(self.context, first.plate).key(first.target.positions)
            zeros = f"np.where(definitions.outside({array}.shape, np.s_[{', '.join(key)}]), np.nan, 0)"
            self.add(f"{name}_unused", f"gaussian.observe({zeros}, {array}, normal.NO_NOISE, {quoted(name)})")

    def add(self, hint: str, code: str) -> str:
        self.parts.append(self.steps.new(hint, code))
        return self.parts[-1]

    def add_gaussian(self, node: Gaussian) -> None:
        printer = self.context.printer(node)
        rank = max(node.value.rank, node.mean.rank)
        mean, noise = printer.aligned(printer.finite(node.mean), rank), printer.noise(node.noise, rank)
        mean, definition = self._named(node, mean), []
        if node.defines:
            code = f"gaussian.define({printer.code(node.value)}, {mean}, {noise})"
            if node.spares_carried:
                self.add(f"{node.name}_given", f"options.past.unless_carried({code})")
            else:
                definition = [self.add(f"{node.name}_given", code)]
        else:
            value, time = printer.aligned(printer.finite(node.value), rank), self.context.time(node, rank)
            if node.mean.contains(lambda part: part.op == "tangent"):
                value = f"{self.context.curves.turn}.seen({value})"
            self.add(f"{node.name}_seen", f"gaussian.observe({value}, {mean}, {noise}, {quoted(node.label)}{time})")
        if learned := inputs_in(node.mean, node.noise, node.value).intersection(self.context.learned):
            self._add_gradient(node, replace(printer, traced=True), learned, *definition)

    def _named(self, node: Gaussian, mean: str) -> str:
        """A step of its own is left out of a fit's sweeps, unless it reads a parameter."""
        is_worth_it = self.context.has_fit and node.mean.variables and not node.mean.variable
        return self.steps.add(f"{node.name}_mean", mean) if is_worth_it else mean

    def _add_gradient(self, node: Gaussian, printer: Printer, learned: set[str], *definition: str) -> None:
        if node.noise is None or self.context.curves.curves:
            self.context.fitting.differenced |= learned
            return
        rank = max(node.value.rank, node.mean.rank)
        value, mean, noise = (_unchecked(part, learned) for part in (node.value, node.mean, node.noise))
        traced_mean = self._named(node, printer.aligned(mean, rank))
        parts = printer.aligned(value, rank), traced_mean, printer.noise(noise, rank), *definition
        self.add_factor(node.name, *parts)

    def add_factor(self, name: str, *parts: str) -> None:
        """A Gaussian factor's messages to the learned inputs in it."""
        factor = self.steps.new(f"{name}_factor", f"gradients.Factor({', '.join(parts)})")
        self.parts.append(f"{factor}.query")
        self.context.fitting.messages.append(f"*{factor}.messages({self.belief})")

    def add_potential(self, node: Potential) -> None:
        printer = self.context.printer(node)
        terms = ", ".join(printer.code(printer.finite(part)) for part in (node.precision, node.weighted_mean))
        time = self.context.time(node)
        self.add("potential", f"gaussian.potential({over_plate(printer, node.projection)}, {terms}{time})")

    def marginal(self, hint: str, projection: str, vector: bool) -> str:
        query = self.add(f"{hint}_query", f"gaussian.query({projection}{', vector=True' * vector})")
        return f"{self.belief}.marginal({query})"

    def close(self) -> None:
        context, steps, request = self.context, self.steps, self.context.request
        steps.heading = "The Gaussian region"
        independent = [quoted(name) for name in self.variables if name in request.factorize]
        keywords = [f"factorize={tupled(independent)}"] * bool(independent) + ["filtering=True"] * (
            request.task == "filter"
        )
        plan = steps.reserve("plan")
        parts = [
            *self.whole.values(),
            *self.parts,
            *context.curves.queries(self.variables, self.belief, self.loop or self.belief),
            *keywords,
        ]
        steps.define(plan, f"gaussian.plan({', '.join(parts)}{context.memory(plan)})", after=("lengths",))
        context.plans.append(plan)
        blocks = ", blocks=False" * (not self.in_blocks)
        arguments = f"{plan}, options{blocks}{context.memory(self.loop)}"
        module = "coupled" if self.has_tied_sites and request.task == "infer" and not context.has_fit else "ep"
        solve, loop = {
            "messages": (f"{plan}.solve(options)", f"{module}.Loop({arguments})"),
            "ascent": (f"modes.gaussian({plan}, options)", f"modes.Loop({arguments})"),
            "gibbs": (f"sweep.gaussian({quoted(plan)}, {plan})", f"sweep.loop({quoted(plan)}, {plan}{blocks})"),
        }[context.method]
        if self.loop:
            steps.define(self.loop, loop)
            steps.define(self.block, self.loop, is_loop=True)
            context.loops.append(self.block)
            steps.heading = "Results"
            steps.define(self.belief, f"{self.loop}.belief", after=(self.block,))
        else:
            steps.define(self.belief, solve)
        context.runs.append(run := self.loop or self.belief)
        mode = f"gaussian.log_joint({plan}, {run})"
        context.evidence.append(mode if request.task == "most_probable" else f"{run}.log_evidence")


def _unchecked(expr: Expr, learned: set[str]) -> Expr:
    """Without the checks of learned inputs, which the factor itself makes in the same sweep."""
    checks = expr.parts(lambda part: part.op == "check" and not learned.isdisjoint(inputs_in(part)))
    return expr.replace({check: _unchecked(check.args[0], learned) for check in checks})


def over_plate(printer: Printer, projection: Expr) -> str:
    """An affine expression with an entry for each turn of the plate."""
    projection = printer.finite(projection)
    if len(projection.indices) == len(printer.plate):
        return printer.code(projection)
    return f"{printer.code(projection, ATOM)}.broadcast({tupled(printer.shape + ['1'] * projection.rank)})"
