"""The steps that gather beliefs into the program's result."""

from __future__ import annotations

from fgdsl.compiler.graph.nodes import Prediction
from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.discrete import DiscreteRegion, Leaf
from fgdsl.compiler.schedule.gaussian import GaussianRegion
from fgdsl.compiler.schedule.predictions import counts_states
from fgdsl.compiler.schedule.printer import Printer, quoted, tupled
from fgdsl.compiler.semantics.expressions import ZERO, Expr, apply
from fgdsl.compiler.semantics.model import Variable
from fgdsl.errors import ModelError

_EVERYTHING = "np.s_[...]"


class Outputs:
    def __init__(self, context: Context, trimmed: set[str]) -> None:
        self.context, self.steps, self.trimmed = context, context.steps, trimmed
        self.maximise = context.request.task == "most_probable"
        self.definitions = {r.name: r for r in (*context.model.relations, *context.unknowns.relations) if r.target}
        self.pieces: dict[str, list[tuple[str, str]]] = {name: [] for name in context.unknowns.query}
        self.listed: set[str] = set()  # those whose states are found as the program runs
        self.best: dict[str, str] = {}  # when maximising, the value or state number of each unknown
        self.max_marginals: dict[str, str] = {}
        self.logs: dict[str, str] = {}  # the log weights that a later run may go on from

    def add_piece(self, name: str, key: str, belief: str) -> None:
        self.pieces[name].append((key, self.steps.add(f"{name}_belief", belief)))

    def add_prediction(self, node: Prediction, key: str, belief: str) -> None:
        self.listed |= {node.name} if counts_states(self.context, node) else set()
        self.add_piece(node.name, key, belief)

    def defined(self, name: str, code: str, *leading: str) -> str:
        """An array of a variable's shape, without the ends that its definition skips."""
        if name not in self.trimmed:
            return code
        relation = self.definitions[name]
        assert relation.target
        key = [*leading, *Printer(self.context, relation.plate).key(relation.target.positions)]
        return f"{code}[{', '.join(key) or '...'}]"

    def add_real(self, name: str, region: GaussianRegion) -> None:
        self.steps.heading = "Results"
        variable, array = self.context.model.variables[name], self.context.arrays[name]
        if self.maximise:
            self.best[name] = self.steps.add(f"{name}_best", f"{region.belief}.marginal({region.whole[name]}).mean")
        elif name in self.pieces:
            self.add_piece(name, _EVERYTHING, region.marginal(name, self.defined(name, array), variable.is_vector))

    def add_discrete(self, name: str, owner: Leaf | DiscreteRegion) -> None:
        self.steps.heading = "Results"
        if self.maximise and isinstance(owner, DiscreteRegion):
            array = self.context.arrays[name]
            self.best[name] = self.steps.add(f"{name}_best", f"{owner.belief}.best({array})")
            self.max_marginals[name] = "lambda: " + self.defined(name, f"{owner.belief}.max_marginal({array})")
        elif name in self.pieces:
            self.pieces[name].append((_EVERYTHING, self.defined(name, owner.marginal(name))))
            if isinstance(owner, Leaf) and owner.is_shared and self.context.method == "messages":
                self.logs[name] = owner.log_weights

    def add_parameter(self, name: str) -> None:
        self.steps.heading = "Results"
        if name in self.pieces:
            self.add_piece(name, _EVERYTHING, f"sweep.beliefs[{quoted(name)}].estimate()")

    def result(self) -> tuple[str, str]:
        """The name of the log evidence, and code for the result."""
        context = self.context
        self.steps.heading = "Results"
        answers = {name: (self._best if self.maximise else self._belief)(name) for name in self.pieces}
        total = " + ".join(context.evidence).replace(" + -", " - ") or "0.0"
        fields = [mapping(answers), self.steps.reserve("log_joint" if self.maximise else "log_evidence")]
        self.steps.define(fields[1], total, after=tuple(context.loops))
        fields += [f"runs=[{', '.join(context.runs)}]", f"plans=[{', '.join(context.plans)}]"]
        fields += [f"notes=[{', '.join(map(quoted, context.notes))}]"] * bool(context.notes)
        bare = any(map(self._is_bare, context.model.variables.values()))
        fields += ["normalised=False"] * (bare or any(r.kind == "factor" for r in context.unknowns.relations))
        if self.maximise:
            fields.append(f"max_marginals={mapping({n: c for n, c in self.max_marginals.items() if n in answers})}")
            fields.append(f"axes={mapping({name: self.axes(context.model.variables[name]) for name in answers})}")
        arguments = "".join(f"\n    {field},".replace("\n\t", "\n    ") for field in fields)
        return fields[1], f"results.{'Mode' if self.maximise else 'Posterior'}({arguments}\n)"

    def _is_bare(self, variable: Variable) -> bool:
        """Whether `in` alone weighs some of its elements: it has no definition, or one that skips an end."""
        if not variable.declared or variable.name not in self.definitions:
            return variable.declared
        if all(index.is_whole for index in self.definitions[variable.name].plate):
            return False
        return sum(relation.name == variable.name for relation in self.context.model.relations) == 1

    def _belief(self, name: str) -> str:
        context, variable, pieces = self.context, self.context.model.variables[name], self.pieces[name]
        kind = "Discrete" if variable.states or name in self.listed else "Real"
        complete = not variable.observed or (variable.states and name in context.unknowns.latent)
        if complete and len(pieces) == 1 and (name in self.trimmed or pieces[0][0] == _EVERYTHING):
            belief = pieces[0][1]
        else:
            method = "values" if name in self.listed else "chances" if variable.states else "estimate"
            seen = context.data.get(name, "None")
            size = f", {context.state_count(name)}" if variable.states else ""
            parts = "".join(f", ({key}, {code})" for key, code in pieces)
            belief = f"predict.assemble_{method}({context.shape(name)}{size}, {seen}{parts})"
        states = "*" * (name in self.listed) + belief + (f", {self.states(variable)}" if variable.states else "")
        vector = ", vector=True" * (kind == "Real" and variable.is_vector)
        logs = f", {self.logs[name]}" if name in self.logs else ""
        return f"results.{kind}({states}, {self.axes(variable)}{vector}{logs})"

    def states(self, variable: Variable) -> str:
        assert variable.states
        if variable.numbers is not None:
            return repr([int(value) if value.is_integer() else value for value in variable.numbers.values.tolist()])
        if variable.values == "binary" and not variable.declared:
            return "[False, True]"
        return f"lengths[{quoted(variable.states.root.name)}].states({variable.start or ''})"

    def axes(self, variable: Variable) -> str:
        axes = ", ".join(quoted(dim.root.name) for dim in variable.dims)
        if variable.name in self.trimmed:
            relation = self.definitions[variable.name]
            assert relation.target
            starts = {index.expr: index.start for index in relation.plate}
            printer = Printer(self.context)
            shifted = (p.args if p.op == "shift" else (p, ZERO) for p in relation.target.positions)
            axes += f", starts={tupled([printer.code(apply('+', starts[index], amount)) for index, amount in shifted])}"
        return f"lengths.along({axes})" if axes else "()"

    def _best(self, name: str) -> str:
        context, variable = self.context, self.context.model.variables[name]
        if name in self.best or (variable.observed and not variable.gaps):
            code = self.defined(name, self.best.get(name) or context.data[name])
            return f"results.chosen({code}, {self.states(variable)})" if variable.states else code
        relation = self.definitions[name]
        if name not in context.model.abbreviations or variable.observed:
            message = f"{name} has missing values that nothing reads, so most_probable sums them out"
            raise ModelError(message, relation.source.span, "Leave it out of the query, or predict it with infer.")
        printer = Printer(context, relation.plate, arrays=self.best or {"": ""})
        shape = printer.shape + [printer.code(Expr("length", value=dim)) for dim in relation.value.shape]
        return f"np.broadcast_to({printer.code(relation.value)}, {tupled(shape)}).copy()"


def mapping(entries: dict[str, str]) -> str:
    lines = "".join(f"\n\t    {quoted(name)}: {code}," for name, code in entries.items())
    return f"{{{lines}\n\t}}" if lines else "{}"
