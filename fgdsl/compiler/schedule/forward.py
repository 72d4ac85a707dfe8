"""The steps that draw variables from their own statements, parents first."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import networkx as nx

from fgdsl.compiler.graph import rewrite
from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.guards import definition_of
from fgdsl.compiler.schedule.outputs import Outputs, mapping
from fgdsl.compiler.schedule.printer import Printer, quoted, tupled
from fgdsl.compiler.semantics.expressions import Expr
from fgdsl.compiler.semantics.model import Relation
from fgdsl.compiler.syntax.vocabulary import DISTRIBUTIONS
from fgdsl.errors import ModelError


class Forward:
    """Draws the `wanted` variables and their ancestors, back to the `given` ones and the wholly observed."""

    def __init__(self, context: Context, wanted: Sequence[str], given: Collection[str]) -> None:
        self.context, self.steps, self.wanted = context, context.steps, wanted
        self.variables = variables = context.model.variables
        self.relations = [r for r in context.model.relations if r.target and r.name not in given]
        self.relations = [r for r in self.relations if variables[r.name].gaps or not variables[r.name].observed]
        parents = nx.DiGraph((read, relation.name) for relation in self.relations for read in relation.reads)
        parents.add_nodes_from(wanted)
        needed = {name for layer in nx.bfs_layers(parents.reverse(), list(wanted)) for name in layer}
        self.names = [
            n for n, v in variables.items() if n in needed and (n in {*given, *wanted} or v.gaps or not v.observed)
        ]
        self.given = [name for name in self.names if name in given]
        self.parents = parents.subgraph(self.names)
        self.draws = self.steps.reserve("draws")
        self.arrays = {name: self.steps.reserve(f"{name}_draws") for name in self.names}

    def write(self, outputs: Outputs) -> str:
        """`draws` is still to be defined. Returns code for the wanted variables' draws by name."""
        context, steps = self.context, self.steps
        steps.heading = "Draws"
        for name, array in self.arrays.items():
            variable = self.variables[name]
            seen = f", {context.data[name]}" if variable.observed and name not in self.given else ""
            is_whole = bool(variable.states) or variable.values == "count"
            steps.define(array, f"{self.draws}.variable({quoted(name)}, {context.shape(name)}, {is_whole}{seen})")
            if (
                variable.declared
                and not variable.observed
                and name not in {*self.given, *(r.name for r in self.relations)}
            ):
                raise ModelError(f"{name} has no distribution to draw it from", variable.span, "Give it one with ~.")
        groups, after = nx.condensation(self.parents), tuple(self.arrays.values())
        for number in nx.lexicographical_topological_sort(groups, key=lambda n: min(groups.nodes[n]["members"])):
            members = groups.nodes[number]["members"]
            if relations := [relation for relation in self.relations if relation.name in members]:
                after = (self._write_group(relations, members, after),)
        steps.heading = "Results"
        drawn = steps.reserve("drawn")
        steps.define(
            drawn, mapping({name: self._drawn(name, outputs) for name in self.wanted}).replace("\t", ""), after=after
        )
        return drawn

    def _write_group(self, relations: list[Relation], members: set[str], after: tuple[str, ...]) -> str:
        """Statements that read each other are drawn in turns. Returns the name that waits for them all."""
        context, steps = self.context, self.steps
        relations = [
            r
            if r.kind == "=" or r.value.value == "Normal" or DISTRIBUTIONS[r.value.value].rank
            else rewrite.elementwise(r)
            for r in relations
        ]
        steps.heading = relations[0].source
        statements = (
            f"({definition_of(context, r, members)}, {tupled(Printer(context, r.plate).shape)})" for r in relations
        )
        turn = steps.reserve(f"{relations[0].name}_turn")
        steps.define(turn, f"{self.draws}.turns({', '.join(statements)})", after=after, is_loop=True)
        known = {
            name: f"{self.draws}.params[{quoted(name)}]" for name in context.learned if name in context.model.inputs
        }
        for number, relation in enumerate(relations):
            steps.heading = relation.source
            printer = Printer(context, relation.plate, arrays=known or {"": ""})
            bound = {self.variables[name].expr: array for name, array in self.arrays.items()}
            if relation.plate:
                starts = ", ".join(printer.code(index.start) for index in relation.plate)
                hints = [f"{index.name.split()[0]}_due" for index in relation.plate]
                rows = steps.add_many(hints, f"{turn}.rows({number}, {starts})" + "[0]" * (len(hints) == 1))
                bound |= {index.expr: name for index, name in zip(relation.plate, rows, strict=True)}
            law = self._law(replace(printer, on_rows=True, bound=bound), relation)
            steps.define((), f"{turn}.draw({number}, lambda: {law})", feeds=turn)
        return turn

    def _law(self, printer: Printer, relation: Relation) -> str:
        variable = self.variables[relation.name]
        assert relation.target
        law = (
            f"Certain({printer.aligned(relation.value, relation.target.rank)})"
            if relation.kind == "="
            else printer.code(relation.value)
        )
        if not variable.states or (
            relation.kind == "~" and DISTRIBUTIONS[relation.value.value].values in ("binary", "category")
        ):
            return law
        codes = Expr("named", value=f"np.arange({self.context.state_count(variable.name)})", shape=(variable.states,))
        return f"{law}, {printer.code(variable.value_of(codes))}"

    def _drawn(self, name: str, outputs: Outputs) -> str:
        variable = self.variables[name]
        values = outputs.defined(name, f"{self.arrays[name]}[:, 0]", ":")
        states = outputs.states(variable) if variable.states else None
        return f"forward.Drawn({values}, {states}, {outputs.axes(variable)}{', vector=True' * variable.is_vector})"


def follow(context: Context, result: str, outputs: Outputs) -> str:
    """The result with the variables that only draws can predict."""
    unknowns, steps = context.unknowns, context.steps
    forward = Forward(
        context, unknowns.sampled, {*unknowns.latent, *unknowns.gridded, *unknowns.points} & unknowns.fitted
    )
    steps.heading = "The fit"
    steps.define(posterior := steps.reserve("posterior"), result, after=("lengths",))
    steps.heading = "Draws"
    parents, shapes = ", ".join(map(quoted, forward.given)), ", ".join(map(context.shape, forward.names))
    steps.define(forward.draws, f"sampling.following({posterior}, [{parents}], [{shapes}], options)")
    return f"sampling.extended({posterior}, {forward.write(outputs)}, [{', '.join(map(quoted, unknowns.asked))}])"
