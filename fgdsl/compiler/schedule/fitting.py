"""The function that a fit calls for each choice of the parameters, and the call of that fit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from textwrap import indent

import networkx as nx

from fgdsl.compiler.graph.bends import may_be_bounded
from fgdsl.compiler.graph.nodes import Gaussian, Node, Prediction, Site, Table, Tie
from fgdsl.compiler.graph.unknowns import FAMILIES
from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.outputs import Outputs
from fgdsl.compiler.schedule.printer import Printer, quoted
from fgdsl.compiler.schedule.steps import FUNCTION
from fgdsl.compiler.semantics.expressions import add_up, is_truth
from fgdsl.compiler.semantics.learned import inputs_in
from fgdsl.errors import ModelError
from fgdsl.message_types import Grid

FINE_GRIDS = {1: 600, 2: 45}  # nodes along each of so many scalars, where a result compares one with something


def write_fit(context: Context, factors: Sequence[Node], answers: Outputs) -> str:
    steps, fitting, unknowns = context.steps, context.fitting, context.unknowns
    parameters = [name for name in context.arrays if name in unknowns.parameters]
    for name in parameters:
        answers.add_parameter(name)
    if unknowns.points:
        context.notes.append(f"{', '.join(unknowns.points)}: maximised over, and then treated as known.")
    if fitting.cut:
        names = ", ".join(fitting.cut)
        context.notes.append(f"Variational messages cut the ties between {names}; the log evidence is a lower bound.")
    log_evidence, posterior = answers.result()

    steps.heading = "All messages, under one choice of the parameters"
    arguments = [
        *map(context.data.get, context.learned),
        *map(context.arrays.get, parameters),
        *map(context.data.get, unknowns.gridded),
    ]
    steps.define(["sweep", "options", *map(str, arguments)], FUNCTION)
    remembered = [f"({quoted(key)}, {code})" for key, code in fitting.remembered.items()]
    stages = {
        "The priors": f"[{', '.join(fitting.priors)}]" if parameters else "",
        "The evidence": log_evidence,
        "Messages to the parameters": _listed([*fitting.messages, *remembered]),
        "Results": posterior,
    }
    for steps.heading, code in stages.items():
        if code:
            steps.define((), f"yield {code}", after=("sweep", *context.loops * (steps.heading != "The priors")))

    lists = {
        "learned": list(_learned(context)),
        "priors": list(_priors(context, factors, parameters)),
        "states": [
            f"States({quoted(name)}, {context.shape(name)}, {answers.states(unknowns.variables[name])})"
            for name in context.request.enumerated
        ],
        "grid": list(_grid(context, factors)),
        "gates": list(map(quoted, dict.fromkeys(fitting.gates))),
    }
    is_tied = fitting.has_ties or bool(fitting.remembered)
    flags: dict[str, object]
    if context.method == "gibbs":
        del lists["gates"]
        is_exact = not any(isinstance(node, Site | Tie) for node in factors)
        flags = {"collapsed": is_exact and unknowns.gridded, "fixed": not (context.has_parameters or is_tied)}
        _refuse_rigid(context, factors if not is_exact else ())
    else:
        flags = {"variational": parameters or is_tied}
    keywords = [f"{key}={_listed(items)}" for key, items in lists.items() if items]
    keywords += [f"{key}=True" for key, holds in flags.items() if holds]
    call = "(\n" + indent("".join(f"{item},\n" for item in (FUNCTION, "options", *keywords)), "    ") + ")"
    callers = {"messages": "fit{}", "gibbs": "gibbs.sample{}", "ascent": "modes.result(fit{})"}
    return ("Share{}" if context.is_shared else callers[context.method]).format(call)


def _refuse_rigid(context: Context, factors: Sequence[Node]) -> None:
    for node in factors:
        if (
            isinstance(node, Gaussian)
            and node.noise is None
            and node.mean.variables.intersection(context.unknowns.gridded)
        ):
            message = "Gibbs sampling cannot move a scalar in an equation without noise"
            raise ModelError(message, node.source.span, "Leave out method= to infer it by messages.")


def _listed(items: Sequence[str]) -> str:
    line = ", ".join(items)
    return f"[{line}]" if len(line) < 90 else "[" + "".join(f"\n    {item}," for item in items) + "\n]"


def _learned(context: Context) -> Iterator[str]:
    for name, kind in context.learned.items():
        if name in context.unknowns.points:
            start = f"modes.start({quoted(kind)}, {context.shape(name)})"
        else:
            default = context.model.inputs[name].default
            start = context.data[name] if default is None else Printer(context).code(default)
        differenced = ", differenced=True" * (name in context.fitting.differenced)
        yield f"points.{kind}({quoted(name)}, {start}{differenced})"


def _priors(context: Context, factors: Sequence[Node], parameters: Sequence[str]) -> Iterator[str]:
    uses = [node.uses for node in factors if isinstance(node, Table | Tie)]
    groups = nx.greedy_color(nx.Graph(sorted(pair for each in uses for pair in each.pairs)))
    for name in parameters:
        is_conjugate = all(each.powers.get(name, {1}) == {1} for each in uses)
        is_conjugate &= not (context.request.sequel and name in context.request.sequel.not_conjugate)
        family = FAMILIES[context.model.variables[name].values] if is_conjugate else "TiltedGamma"
        group = f", group={groups[name]}" if groups.get(name) else ""
        yield f"Prior(conjugate.{family}, {quoted(name)}, {context.shape(name)}{group})"


def _grid(context: Context, factors: Sequence[Node]) -> Iterator[str]:
    gridded = [name for name in context.unknowns.gridded if name not in context.request.enumerated]
    truths = [part for node in factors if isinstance(node, Prediction) for part in node.law.parts(is_truth)]
    for name in gridded:
        is_compared = any(name in truth.variables for truth in truths)
        fewest = context.request.having(Grid).get(name, Grid()).points or FINE_GRIDS[len(gridded)] * is_compared
        values = quoted(context.model.variables[name].values)
        yield f"Scalar({quoted(name)}, {values}{f', fewest={fewest}' * bool(fewest)}){_support(context, factors, name)}"


def _support(context: Context, factors: Sequence[Node], name: str) -> str:
    """The call that keeps a real scalar's grid to where its prior and its constraints give it weight."""
    variable = context.model.variables[name]
    if variable.values != "real" or not may_be_bounded(name, context.unknowns):
        return ""
    tables = (node.log_weight for node in factors if isinstance(node, Table) and not node.plate)
    own = [
        each
        for each in tables
        if each.variables == {name} and not (each.shape or context.learned.keys() & inputs_in(each))
    ]
    own = [each for each in own if not each.contains(lambda part: part.op == "check" and bool(part.variables))]
    printer = Printer(context, bound={variable.expr: context.u})
    return f".within(lambda {context.u}: {printer.code(add_up(own))})" if own else ""
