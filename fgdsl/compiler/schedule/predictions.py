"""The steps that predict missing observations and derived quantities from the fitted beliefs."""

from __future__ import annotations

from dataclasses import replace

from fgdsl.compiler.graph.nodes import Prediction
from fgdsl.compiler.graph.projections import U, degree_between_cuts
from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.discrete import DiscreteRegion, Leaf
from fgdsl.compiler.schedule.functions import function_of_u
from fgdsl.compiler.schedule.gaussian import over_plate
from fgdsl.compiler.schedule.printer import ATOM, Printer, quoted, tupled
from fgdsl.compiler.schedule.reals import Reals
from fgdsl.compiler.semantics.expressions import Expr, is_truth


def predict(context: Context, node: Prediction, reals: Reals, other: Leaf | DiscreteRegion | None) -> tuple[str, str]:
    """The subscripts of the predicted elements, and code for the belief in them."""
    printer, variable = context.printer(node), context.model.variables[node.name]
    if variable.observed and node.plate:
        printer = _on_missing_rows(printer, node)
    key = f"np.s_[{', '.join(printer.key(node.target.positions)) or '...'}]"
    shape = printer.shape + [printer.code(context.length(dim)) for dim in node.target.shape]
    if node.rule == "gaussian":
        return key, _gaussian(printer, node, reals, shape)
    law = context.steps.add(f"{node.name}_law", _law(printer, node, reals, other))
    if variable.states:
        by_number = node.law.value in ("Bernoulli", "Probit", "Logit", "Flip", "Categorical")
        codes = Expr("named", value=f"np.arange({context.state_count(node.name)})", shape=(variable.states,))
        states = printer.code(codes if by_number else variable.value_of(codes))
        return key, f"predict.chances({law}, {states}, {tupled(shape)})"
    if counts_states(context, node):
        return key, f"predict.values({law}, {tupled(shape)})"
    return key, f"predict.estimate({law}, {tupled(shape)})"


def counts_states(context: Context, node: Prediction) -> bool:
    """Whether it is a whole-number function of finitely many cases, whose result then lists those numbers."""

    def is_integer(expr: Expr) -> bool:
        if expr.op == "number":
            return isinstance(expr.value, int)
        if is_truth(expr) or (expr.variable and context.model.variables[expr.variable].states):
            return True
        if expr.op in ("total", "terms"):
            return is_integer(expr.args[0])
        operands = (
            expr.args[1:] if expr.op == "ifelse" else expr.args[:1] if expr.op in ("sum", "choose") else expr.args
        )
        return expr.op in ("+", "-", "*", "neg", "abs", "sum", "dot", "ifelse", "choose") and all(
            map(is_integer, operands)
        )

    simple = sum(relation.name == node.name for relation in context.unknowns.relations) == 1
    simple &= not context.model.variables[node.name].states
    return (
        simple and node.law.value == "Certain" and bool(node.ports or node.projections) and is_integer(node.law.args[0])
    )


def curved(context: Context) -> frozenset[frozenset[str]]:
    """The real unknowns of each function that a tangent stands for, in this run or an earlier one."""
    curves, sequel = getattr(context, "curves", None), context.request.sequel
    own = (expr.variables & context.unknowns.real for expr in (curves.curves.values() if curves else ()))
    return frozenset(own).union(sequel.curved if sequel else ())


def _follows_tangent(context: Context, node: Prediction) -> bool:
    """Whether these are rows of a fitted curve. Its Gaussian is straight, so draws would leave a bent ridge."""
    location = node.law.args[0]
    has_steps = location.contains(lambda part: is_truth(part) and part.contains(U.__eq__))
    reads = frozenset().union(*(part.variables for part in node.projections)) & context.unknowns.real
    return bool(node.plate) and node.law.value in ("Normal", "Certain") and not has_steps and reads in curved(context)


def _on_missing_rows(printer: Printer, node: Prediction) -> Printer:
    steps, missing = printer.context.steps, printer.truth(Expr("missing", node.target, shape=node.target.shape))
    if node.target.shape:
        missing = f"np.any({missing}, axis={tuple(range(-node.target.rank, 0))})"
    starts = ", ".join(printer.code(index.start) for index in node.plate)
    names = steps.add_many(
        [f"{index.name.split()[0]}_missing" for index in node.plate],
        f"plates.where({missing}, {starts})" + "[0]" * (len(node.plate) == 1),
    )
    return replace(
        printer, on_rows=True, bound={index.expr: name for index, name in zip(node.plate, names, strict=True)}
    )


def _gaussian(printer: Printer, node: Prediction, reals: Reals, shape: list[str]) -> str:
    rank, mean = node.target.rank, printer.finite(node.law.args[0])
    code = printer.aligned(mean, rank, ATOM)
    if printer.context.unknowns.is_known(mean):
        marginal = f"predict.known({code}, {tupled(shape)})"
    else:
        complete = mean.rank == rank and len(mean.indices) == len(node.plate)
        marginal = reals.region_of(mean).marginal(
            node.name, code if complete else f"{code}.broadcast({tupled(shape)})", rank > 0
        )
    if node.law.value == "Certain":
        return marginal
    seen = f", {printer.code(node.target)}" if printer.context.model.variables[node.name].observed and rank else ""
    return f"normal.forward({marginal}, {printer.noise(node.law.args[1], rank)}{seen})"


def _law(printer: Printer, node: Prediction, reals: Reals, other: Leaf | DiscreteRegion | None) -> str:
    """The target's distribution with all unknowns averaged out."""
    context, rank = printer.context, node.target.rank
    inner = other.states(printer, node.ports) if other else printer
    shape = [f"len({inner.bound[port]})" for port in node.ports] + printer.shape
    weights, leading = [other.joint(printer, node.ports)] if other else [], len(node.ports)
    if node.rule == "tied":
        mean = reals.moments(inner, node.name, node.law.args[0], node.target.shape)
        seen = f", {printer.code(node.target)}" if context.model.variables[node.name].observed and rank else ""
        law = f"ties.predictive({mean}, {inner.noise(node.law.args[1], rank)}, {rank}{seen})"
    elif node.rule == "expected":
        *others, chances = node.law.args
        law = inner.code(node.law.with_args(*others, Expr("plain", chances, shape=chances.shape)))
    else:
        drawn = inner
        if node.parameters:
            code = f"sweep.draws([{', '.join(map(quoted, node.parameters))}], {tupled(shape)})"
            each, *draws = context.steps.add_many(
                ["draw_weights", *(f"{name}_draws" for name in node.parameters)], code
            )
            drawn = inner.binding(
                {context.model.variables[n].expr: d for n, d in zip(node.parameters, draws, strict=True)}
            )
            shape, weights, leading = [f"len({each})", *shape], [each, *weights], leading + 1
        if node.parameters or len(node.projections) > 1 or any(part.shape for part in node.projections):
            context.notes.append(f"{node.name} is averaged over quasi-random draws from the posterior.")
        law = _over_projections(inner, drawn, node, reals, shape) if node.projections else drawn.code(node.law)
        if node.law.value == "Normal" and rank and not node.projections and context.model.variables[node.name].observed:
            law = f"predict.given({law}, {printer.code(node.target)})"
    return f"averages.Mixture({' * '.join(weights)}, {law}, {leading}, {rank})" if weights else law


def _over_projections(printer: Printer, drawn: Printer, node: Prediction, reals: Reals, shape: list[str]) -> str:
    context, name = printer.context, node.name
    several = len(node.projections) > 1 or bool(node.projections[0].shape)
    if several:
        parts = (f"({over_plate(printer, part)})" + "[..., None]" * (not part.shape) for part in node.projections)
        marginal = reals.region_of(node.projections[0]).marginal(name, f"plates.join({', '.join(parts)})", vector=True)
    else:
        marginal = reals.moments(printer, name, node.projections[0])
    if node.blur:
        marginal = f"normal.forward({marginal}, normal.variance({printer.code(node.blur.variance)}))"
    marginal = context.steps.add(f"{name}_input", marginal)
    if node.law.value == "Probit" and node.law.args[0] == U:
        return f"averages.probit({marginal})"
    function = function_of_u(drawn, node.law, shape, name)
    if several and _follows_tangent(context, node):
        context.notes.append(f"{name} is predicted along its tangent at the posterior mean.")
        return f"nonlinear.along_tangent({marginal}, {tupled(shape)}, {function.arguments()})"
    if several:
        return f"averages.sampled({marginal}, {tupled(shape)}, {function.arguments()})"
    arguments = f"{marginal}, {tupled(shape)}, {function.cuts}, {function.arguments()}"
    if degree_between_cuts(node.law):
        return f"averages.smooth({arguments}, name={quoted(name)})"
    return f"averages.stepped({arguments})"
