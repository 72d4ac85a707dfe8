"""The steps for discrete unknowns: node rules for a variable that peels away, and a region for the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from fgdsl.compiler.graph.nodes import Node, Site, Table, Tie
from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.printer import Printer, quoted, tupled
from fgdsl.compiler.semantics.expressions import Expr
from fgdsl.compiler.semantics.learned import inputs_in


def is_whole(node: Node, port: Expr) -> bool:
    """Whether a port meets each element of its variable once, in order."""
    return all(index.is_whole for index in node.plate) and port.positions == tuple(index.expr for index in node.plate)


class Constant:
    """Takes the factors that read no discrete unknown. They add only to the evidence."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def add_table(self, node: Table | Tie, weigh: Callable[[Printer], str]) -> Callable[[], str]:
        code = f"equality.log_weight({weigh(self.context.printer(node))}, {quoted(node.label)})"
        self.context.evidence.append(self.context.steps.new(f"{node.name}_log_weight", code))
        return lambda: "1.0"


class Leaf:
    """A variable whose factors each read one of its elements and no other discrete unknown."""

    def __init__(self, context: Context, name: str) -> None:
        self.context, self.steps, self.name = context, context.steps, name
        self.messages: list[str] = []
        self.labels: list[str] = []
        self.product, self.probabilities = (self.steps.reserve(f"{name}_{part}") for part in ("back", "probs"))
        self.ties: list[Tie] = []
        self.forward: str | None = None  # the message from its site, once the loop has ended
        self.prior = self.counts = ""  # the messages from and to its own statement, if that reads parameters
        self.is_shared = False  # many rows may speak of one element, and so make a probability underflow
        self.has_gaps = False  # some elements may hear from no other statement

    def states(self, printer: Printer, ports: Sequence[Expr], varying: bool = True) -> Printer:
        code = f"np.arange({self.context.state_count(self.name)})" + f"[:{', None' * printer.rank}]" * bool(
            printer.rank
        )
        return printer.binding({ports[0]: self.steps.add(f"{self.name}_states", code)})

    def add_table(self, node: Table | Tie, weigh: Callable[[Printer], str]) -> Callable[[], str]:
        """`weigh` gives the log weights for all states. Returns what gives their expected counts."""
        printer, (port,) = self.context.printer(node), node.ports
        self.ties += [node] if isinstance(node, Tie) else []
        code = weigh(self.states(printer, node.ports))
        if not is_whole(node, port):
            self.is_shared = True
            key = tupled(printer.key(port.positions, plain=True))
            code = f"equality.collect({code}, {tupled(printer.shape)}, {self.context.shape(self.name)}, {key})"
        self.messages.append(self.steps.new(f"{self.name}_from_{node.name}", code))
        self.labels.append(node.label)
        if node.name == self.name and node.parameters and node.source.kind != "=" and is_whole(node, port):
            self.prior, self.counts = self.messages[-1], self.steps.reserve(f"{self.name}_counts")
            return lambda: self.counts
        variables = self.context.model.variables
        self.has_gaps |= not is_whole(node, port) or (node.name in variables and variables[node.name].gaps)
        return lambda: (
            f"np.moveaxis({self.probabilities}, -1, 0)" if is_whole(node, port) else self.joint(printer, node.ports)
        )

    def cavity(self, node: Site, printer: Printer, forward: str) -> str:
        return self.product

    def joint(self, printer: Printer, ports: Sequence[Expr]) -> str:
        key = printer.key(ports[0].positions, plain=True)
        return f"equality.gather({self.probabilities}, {tupled(printer.shape)}, {tupled(key)})"

    def marginal(self, name: str) -> str:
        return self.probabilities

    @property
    def log_weights(self) -> str:
        return f"{self.product} + {self.forward}" if self.forward else self.product

    def close(self) -> None:
        context, steps = self.context, self.steps
        steps.heading = f"Where the messages to {self.name} meet"
        messages, counts = self.messages, f"np.moveaxis({self.probabilities}, -1, 0)"
        if self.prior and self.has_gaps and not self.forward and context.method == "messages":
            others = [message for message in messages if message != self.prior]
            code = f"equality.unless_idle({', '.join([self.prior, *others])})"
            heard, prior = steps.add_many([f"{self.name}_heard", f"{self.name}_prior"], code)
            messages, counts = [prior, *others], f"{counts} * {heard}"
        if self.prior:
            steps.define(self.counts, counts)
        arguments = [context.state_count(self.name), context.shape(self.name), *messages]
        steps.define(self.product, f"equality.product({', '.join(arguments)})")
        steps.heading = "Results"
        normaliser = steps.reserve(f"{self.name}_log_weight")
        names = f"{quoted(self.name)}, {quoted(', '.join(dict.fromkeys(self.labels)))}"
        chances = steps.reserve(f"{self.name}_chances") if context.method == "gibbs" else self.probabilities
        steps.define((chances, normaliser), f"equality.normalise({self.log_weights}, {names})")
        if context.method == "gibbs":
            steps.define(self.probabilities, f"sweep.choose({chances})")
        context.evidence += [] if self.forward else [normaliser]  # with a site, the loop counts it


class DiscreteRegion:
    """Collects tables, sites and queries, and then closes them into a plan."""

    def __init__(self, context: Context, variables: list[str], trimmed: dict[str, Node]) -> None:
        self.context, self.steps, self.variables = context, context.steps, variables
        self.parts: list[str] = []
        self.ties: list[Tie] = []
        self.sites: dict[str, str] = {}  # each with the message that it is given
        self.is_fitted = False  # some table changes from sweep to sweep; if none does, the plan is made before the fit
        self.belief = self.steps.reserve("states_belief")
        self.answers = self.belief if context.method == "messages" else self.steps.reserve("states_chosen")
        for name in variables:
            self.steps.heading = "Unknowns"
            array, states = context.arrays[name], f"np.arange({context.state_count(name)})"
            self.steps.define(
                array, f"discrete.variable({quoted(name)}, {context.shape(name)}, {states}{context.time_axis(name)})"
            )
            self.parts.append(array)
            if context.model.variables[name].observed:
                self.steps.heading = "Observations"
                self._add(f"{name}_seen", f"discrete.clamp({array}, {context.data[name]}, label={quoted(name)})")
            elif name in trimmed:
                printer, target = context.printer(trimmed[name]), defined_elements(context, name)
                key = f"np.s_[{', '.join(printer.key(target.positions))}]"
                self._add(f"{name}_unused", f"discrete.clamp({array}, definitions.outside({array}.shape, {key}))")

    def _add(self, hint: str, code: str) -> str:
        self.parts.append(self.steps.new(hint, code))
        return self.parts[-1]

    def _ports(self, printer: Printer, ports: Sequence[Expr]) -> str:
        def elements(port: Expr) -> str:
            if port.op in ("total", "parity") and port.args[0].op == "terms":
                term, *read = port.args[0].args
                vectors, plate = ", ".join(map(printer.code, read)), tupled(["1"] * (printer.rank + 1))
                values = self._bind(printer, read, f"tables.states({vectors}, plate={plate})").code(term)
                mask = "".join(f", mask={printer.truth(mask)}" for mask in port.args[1:])
                return self.steps.add(port.op, f"tables.{port.op}({values}, {vectors}{mask})")
            if port.op in ("total", "parity"):
                operands = [printer.code(port.args[0]), *map(printer.truth, port.args[1:])]
                return self.steps.add(port.op, f"discrete.{port.op}({', '.join(operands)})")
            code = printer.code(port)
            return f"tables.together({code}, {port.rank})" if port.shape else code

        return ", ".join(map(elements, ports))

    def states(self, printer: Printer, ports: Sequence[Expr], varying: bool = True) -> Printer:
        """A printer for which each port stands for all its states, along an axis of its own."""
        plate = tupled(printer.shape if varying else ["1"] * printer.rank)
        return self._bind(printer, ports, f"tables.states({self._ports(printer, ports)}, plate={plate})")

    def _bind(self, printer: Printer, ports: Sequence[Expr], code: str) -> Printer:
        hints = [f"{port.variable or port.op}_states" for port in ports]
        names = self.steps.add_many(hints, code + "[0]" * (len(ports) == 1))
        return printer.binding(dict(zip(ports, names, strict=True)))

    def add_table(self, node: Table | Tie, weigh: Callable[[Printer], str]) -> Callable[[], str]:
        printer = self.context.printer(node)
        self.ties += [node] if isinstance(node, Tie) else []
        self.is_fitted |= isinstance(node, Tie) or bool(
            node.parameters or inputs_in(node.log_weight).intersection(self.context.learned)
        )
        ports, keywords = (
            self._ports(printer, node.ports),
            f"label={quoted(self._label(node))}{self.context.time(node)}",
        )
        keys, shared = self._keys(node) if isinstance(node, Table) else ([], False)
        if keys and shared:  # few distinct tables serve the whole plate
            hints = ["which", *(f"{key.base.value}_distinct" for key in keys)]
            which, *names = self.steps.add_many(hints, f"tables.distinct({', '.join(map(printer.code, keys))})")
            rows = replace(printer, on_rows=True, bound=dict(zip(keys, names, strict=True)))
            inner = self._bind(rows, node.ports, f"tables.states({ports}, plate={names[0]}.shape)")
            keywords = f"which={which}, {keywords}"
        else:
            inner = self.states(printer, node.ports, varying=not shared)
        table = self._add(f"{node.name}_table", f"discrete.table({weigh(inner)}, {ports}, {keywords})")
        return lambda: f"{self.answers}.counts({table})"

    def _label(self, node: Table | Tie) -> str:
        """With the observations that it reads, which share the blame if the evidence is impossible."""
        read = node.log_weight.variables - self.context.unknowns.latent if isinstance(node, Table) else frozenset()
        return ", ".join(dict.fromkeys([node.label, *sorted(read)]))

    def _keys(self, node: Table) -> tuple[list[Expr], bool]:
        """The whole-number data that a table reads, and whether it varies over its plate in no other way."""
        model = self.context.model

        def is_key(part: Expr) -> bool:
            if part.shape or not part.indices or not self.context.unknowns.is_known(part):
                return False
            if part.variable:
                return bool(model.variables[part.variable].states) or model.variables[part.variable].values == "count"
            return part.base.op == "input" and model.inputs[part.base.value].into is not None

        if any(port.op == "total" and port.args[0].op == "terms" for port in node.ports):
            return [], False  # its states may differ from row to row
        others = ("index", "over")  # the data inside an `over` runs along a plate of its own
        parts = node.log_weight.parts(lambda part: part in node.ports or is_key(part) or part.op in others)
        varying = [part for part in dict.fromkeys(parts) if part not in node.ports]
        return [part for part in varying if part.op not in others], all(part.op not in others for part in varying)

    def cavity(self, node: Site, printer: Printer, forward: str) -> str:
        """The message to a site, which sends `forward`."""
        keywords = f"label={quoted(node.label)}{self.context.time(node)}"
        site = self._add(
            f"{node.name}_site", f"tables.site({tupled(printer.shape)}, {self._ports(printer, node.ports)}, {keywords})"
        )
        self.sites[site] = self.steps.new(f"{node.name}_forward", forward)
        return self.steps.new(f"{node.name}_back", f"{self.belief}.cavity({site})")

    def in_turn(self, node: Site, printer: Printer, forward: str, shape: list[str]) -> str:
        """The message to a site from the states chosen last. It sends `forward` once the real unknowns are chosen."""
        ports, self.is_fitted = self._ports(printer, node.ports), True
        table = self._add(f"{node.name}_table", f"discrete.table({forward}, {ports}, label={quoted(node.label)})")
        self.context.fitting.remembered[table] = f"[{self.answers}.counts({table})]"
        return self.steps.new(f"{node.name}_back", f"pinning.to_site(sweep.recall({quoted(table)}), {tupled(shape)})")

    def joint(self, printer: Printer, ports: Sequence[Expr]) -> str:
        if len(ports) == 1 and ports[0].variable and not ports[0].shape:
            key = tupled(printer.key(ports[0].positions, plain=True))
            return f"equality.gather({self.marginal(ports[0].variable)}, {tupled(printer.shape)}, {key})"
        query = self._add("joint_query", f"discrete.query({self._ports(printer, ports)})")
        return f"plates.spread({self.answers}.joint({query}), {len(ports)}, {tupled(printer.shape)})"

    def marginal(self, name: str) -> str:
        return f"{self.answers}.marginal({self.context.arrays[name]})"

    def close(self) -> None:
        context, steps, request = self.context, self.steps, self.context.request
        steps.heading = "The discrete region"
        keywords = {"infer": [], "filter": ['task="filter"'], "most_probable": ['task="max"']}[
            "most_probable" if context.method == "ascent" else request.task
        ]
        keywords += ["factorize=True"] * any(name in request.factorize for name in self.variables)
        plan = steps.reserve("states_plan")
        arguments = ", ".join(self.parts + keywords) + context.memory(plan) * self.is_fitted
        steps.define(plan, f"discrete.plan({arguments})", after=("lengths",))
        given = ", ".join(f"{site}: {message}" for site, message in self.sites.items())
        steps.define(self.belief, f"{plan}.solve(options{f', {{{given}}}' * bool(given)})")
        arrays = ", ".join(context.arrays[name] for name in self.variables)
        if context.method == "gibbs":
            steps.define(self.answers, f"sweep.states({plan}, {self.belief}, {arrays})")
        elif context.method == "ascent":
            steps.define(self.answers, f"modes.states({plan}, {self.belief}, options, {arrays})")
        context.plans.append(plan)
        context.runs.append(self.belief)
        context.evidence.append(f"{self.belief}.{'log_joint' if request.task == 'most_probable' else 'log_evidence'}")
        if self.sites:
            context.notes.append(
                f"Real and discrete unknowns ({', '.join(self.variables)}) are treated as independent."
            )


def defined_elements(context: Context, name: str) -> Expr:
    """The target of a variable's only definition."""
    return next(relation.target for relation in context.unknowns.relations if relation.name == name and relation.target)


Owner = Leaf | DiscreteRegion | Constant
