"""The log weights of a table, and the messages that it sends to the parameters that it reads."""

from __future__ import annotations

from dataclasses import replace

from fgdsl.compiler.graph.nodes import Table, Tie
from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.discrete import Owner
from fgdsl.compiler.schedule.printer import Printer, quoted, tupled
from fgdsl.compiler.semantics.expressions import Expr
from fgdsl.compiler.semantics.learned import inputs_in
from fgdsl.compiler.syntax.vocabulary import DISTRIBUTIONS


def write_table(context: Context, node: Table, owner: Owner) -> None:
    learned = inputs_in(node.log_weight).intersection(context.learned)
    if node.source.kind not in DISTRIBUTIONS:
        context.fitting.differenced |= learned
    if not (node.parameters or (learned and node.source.kind in DISTRIBUTIONS)):
        owner.add_table(node, lambda printer: checked(node, printer.code(node.log_weight)))
        return
    log_weights = context.steps.reserve(f"{node.name}_log_weights")

    def weigh(printer: Printer) -> str:
        context.steps.define(log_weights, replace(printer, traced=True).code(node.log_weight))
        densities = list(node.log_weight.parts(lambda part: part.op == "density"))
        return seeded(printer, node, log_weights, node.log_weight, densities[0].args[1])

    counts = owner.add_table(node, weigh)()
    context.fitting.messages.append(f"({log_weights}, {counts})")
    if node.name in context.unknowns.parameters and not node.ports:
        context.fitting.priors.append(log_weights)
    if node.is_cut:
        cut(context, node)


def checked(node: Table | Tie, code: str) -> str:
    is_sure = node.source.kind in ("Bernoulli", "Categorical", "Flip", "=", "constrain")
    return code if is_sure else f"checks.defined({code}, {quoted(node.source.text)})"


def cut(context: Context, node: Table | Tie) -> None:
    """Note that what a factor reads is treated as independent."""
    names = {name for expr in (*node.linear, *node.discrete) for name in expr.variables}.union(node.parameters)
    context.fitting.cut |= {name: None for name in context.arrays if name in names}


def seeded(printer: Printer, node: Table | Tie, log_weights: str, reads: Expr, value: Expr | None) -> str:
    """The numbers of a traced table. If its states choose among parameters, a start may put a guess in its place."""
    context, unknowns = printer.context, printer.context.unknowns

    def is_fitted(expr: Expr) -> bool:
        return bool(
            expr.variables & (unknowns.real | unknowns.parameters) or inputs_in(expr).intersection(context.learned)
        )

    def is_gate(part: Expr) -> bool:
        if part.op not in ("subscript", "ifelse"):
            return False
        choice, among = (part.args[:1], part.args[1:]) if part.op == "ifelse" else (part.positions, part.args[:1])
        return any(each.variables & unknowns.discrete for each in choice) and any(map(is_fitted, among))

    if node.name in unknowns.discrete or not reads.contains(is_gate):
        return checked(node, f"plain({log_weights})")
    context.fitting.gates += [name for port in node.ports for name in port.variables & unknowns.discrete]
    plate = [context.turns(index) for index in node.plate]
    arguments = [quoted(log_weights), log_weights, str(len(node.ports)), tupled(plate)]
    if value is not None and value.variables and unknowns.is_known(value):
        varying = set().union(*(port.indices for port in node.ports))
        shared = [axis for axis, index in enumerate(node.plate) if index.name not in varying and not printer.on_rows]
        arguments += [printer.code(value), *[f"shared={shared}"] * bool(shared)]
    return checked(node, f"sweep.seeded({', '.join(arguments)})")
