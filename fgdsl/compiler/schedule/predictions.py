"""The steps that predict missing observations and derived quantities from the fitted beliefs."""

from __future__ import annotations

from dataclasses import replace

from fgdsl.compiler.graph.nodes import Prediction
from fgdsl.compiler.graph.projections import U, degree_between_cuts
from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.discrete import DiscreteRegion, Leaf
from fgdsl.compiler.schedule.functions import function_of_u
from fgdsl.compiler.schedule.gaussian import GaussianRegion, over_plate
from fgdsl.compiler.schedule.printer import ATOM, Printer, tupled
from fgdsl.compiler.semantics.expressions import Expr, is_truth


def predict(
    context: Context, node: Prediction, region: GaussianRegion | None, other: Leaf | DiscreteRegion | None
) -> tuple[str, str]:
    """The subscripts of the predicted elements, and code for the belief in them."""
    printer, variable = context.printer(node), context.model.variables[node.name]
    if variable.observed and node.plate:
        printer = _on_missing_rows(printer, node)
    key = f"np.s_[{', '.join(printer.key(node.target.positions)) or '...'}]"
    shape = printer.shape + [printer.code(context.length(dim)) for dim in node.target.shape]
    if node.is_gaussian:
        return key, _gaussian(printer, node, region, shape)
    law = context.steps.add(f"{node.name}_law", _law(printer, node, region, other))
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
        if is_truth(expr) or expr.op == "total" or (expr.variable and context.model.variables[expr.variable].states):
            return True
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


def _gaussian(printer: Printer, node: Prediction, region: GaussianRegion | None, shape: list[str]) -> str:
    rank, mean = node.target.rank, printer.finite(node.law.args[0])
    code = printer.aligned(mean, rank, ATOM)
    if region is None or printer.context.unknowns.is_known(mean):
        marginal = f"predict.known({code}, {tupled(shape)})"
    else:
        complete = mean.rank == rank and len(mean.indices) == len(node.plate)
        marginal = region.marginal(node.name, code if complete else f"{code}.broadcast({tupled(shape)})", rank > 0)
    if node.law.value == "Certain":
        return marginal
    seen = f", {printer.code(node.target)}" if printer.context.model.variables[node.name].observed and rank else ""
    return f"normal.forward({marginal}, {printer.noise(node.law.args[1], rank)}{seen})"


def _law(printer: Printer, node: Prediction, region: GaussianRegion | None, other: Leaf | DiscreteRegion | None) -> str:
    """The target's distribution with all unknowns averaged out."""
    inner = other.states(printer, node.ports) if other else printer
    if region and node.projections:
        states = [f"len({inner.bound[port]})" for port in node.ports]
        law = _over_projections(printer, inner, node, region, states + printer.shape)
    else:
        law = inner.code(node.law)
    if not other:
        return law
    return f"averages.Mixture({other.joint(printer, node.ports)}, {law}, {len(node.ports)}, {node.target.rank})"


def _over_projections(
    printer: Printer, inner: Printer, node: Prediction, region: GaussianRegion, shape: list[str]
) -> str:
    context, name = printer.context, node.name
    several = len(node.projections) > 1 or bool(node.projections[0].shape)
    if several:
        parts = (f"({over_plate(printer, part)})" + "[..., None]" * (not part.shape) for part in node.projections)
        marginal = region.marginal(name, f"plates.join({', '.join(parts)})", vector=True)
        context.notes.append(f"{name} is averaged over quasi-random draws from the joint posterior.")
    else:
        marginal = region.marginal(name, over_plate(printer, node.projections[0]), vector=False)
    if node.blur:
        marginal = f"normal.forward({marginal}, normal.variance({printer.code(node.blur.variance)}))"
    marginal = context.steps.add(f"{name}_input", marginal)
    if node.law.value == "Probit" and node.law.args[0] == U:
        return f"averages.probit({marginal})"
    function = function_of_u(inner, node.law, shape, name)
    if several:
        return f"averages.sampled({marginal}, {tupled(shape)}, {function.arguments()})"
    kind = "smooth" if degree_between_cuts(node.law) else "stepped"
    return f"averages.{kind}({marginal}, {tupled(shape)}, {function.cuts}, {function.arguments()})"
