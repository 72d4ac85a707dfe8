"""Writes the steps of a chain that runs step by step: its unknowns, a factor for each stage, the run, the results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import networkx as nx

from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.fitting import write_fit
from fgdsl.compiler.schedule.forward import follow
from fgdsl.compiler.schedule.functions import per_row
from fgdsl.compiler.schedule.outputs import Outputs
from fgdsl.compiler.schedule.predictions import counts_states
from fgdsl.compiler.schedule.printer import Printer, quoted, tupled
from fgdsl.compiler.schedule.steps import FUNCTION, Schedule
from fgdsl.compiler.semantics.expressions import Expr
from fgdsl.compiler.semantics.model import TypedModel
from fgdsl.compiler.sequential.printer import RowPrinter
from fgdsl.compiler.sequential.roles import HIDDEN, Roles, held_steps, is_bent, movable, nonlinear_names, time_axis
from fgdsl.compiler.sequential.stages import STATE, Stage
from fgdsl.message_types import Mixture, Particles


def schedule_chain(
    model: TypedModel, roles: Roles, context: Context, graph: nx.MultiGraph, trimmed: set[str]
) -> Schedule:
    stages = [stage for _, stage in graph.nodes(data="factor") if stage]
    steps, answers = context.steps, Outputs(context, trimmed)
    for dim in context.model.dims:
        context.length(dim)
    steps.heading = "Unknowns"
    request, held = context.request, held_steps(model, context.request)
    moving = movable(model) if request.task == "filter" else set()
    for name, array in context.arrays.items():
        steps.define(array, _unknown(context, name, name in roles.gaussian, held.get(name, 0), name in moving))
    belief, factors = steps.reserve("belief"), []
    for stage in stages:
        has_gaps = any(context.model.variables[name].gaps for name in stage.body.variables)
        if stage.rule == "Weigh" and not (stage.ports or has_gaps):
            context.evidence.append(_known_weight(context, stage))
            continue
        factors.append(_factor(context, stage))
        if stage.rule == "Predict" and stage.target:
            key = f"np.s_[{', '.join(Printer(context, stage.plate).key(stage.target.positions)) or '...'}]"
            answers.add_prediction(stage.as_prediction(), key, f"{belief}.marginal({factors[-1]})")
    for name in filter(context.arrays.__contains__, context.unknowns.query):
        steps.heading, variable = "Results", context.model.variables[name]
        vector = variable.is_vector and not variable.states and time_axis(variable) != len(variable.dims) - 1
        code = f"sequential.Query({answers.defined(name, context.arrays[name])}{', vector=True' * vector})"
        factors.append(steps.new(f"{name}_query", code))
        answers.add_piece(name, "np.s_[...]", f"{belief}.marginal({factors[-1]})")

    steps.heading = "The chain"
    arguments = [f"[{', '.join(names)}]" for names in (factors, context.arrays.values())]
    arguments += ["filters=True"] * (request.task == "filter") + ["goes_on=True"] * request.stepwise
    arguments += ["past=options.past.blocks[0].ending"] * bool(request.sequel)
    timeline = steps.new("timeline", f"sequential.Timeline({', '.join(arguments)})")
    plan = steps.new("plan", _plan(context, roles, timeline))
    steps.define(belief, f"{plan}.solve(options)")
    known = list(context.evidence)
    context.plans.append(f"{belief}.plan")
    context.runs.append(belief)
    context.evidence.append(f"{belief}.log_evidence")
    context.notes += _notes(roles, stages)
    if context.unknowns.gridded:
        context.fitting.differenced |= context.learned.keys()
        result = write_fit(context, [], answers)
    else:
        result = f"{belief}.report({answers.result()[1]})"
        result = _learn(context, " + ".join([*known, f"{plan}.log_evidence(options)"]), result, roles)
    if context.unknowns.sampled:
        result = follow(context, result, answers)
    return steps.schedule(result, context.data.values())


def _known_weight(context: Context, stage: Stage) -> str:
    printer = context.printer(stage)
    code = f"sequential.total({quoted(stage.source.text)}, {tupled(printer.shape)}, {printer.code(stage.body)})"
    return context.steps.new(f"{stage.name}_log_weight", code)


def _plan(context: Context, roles: Roles, timeline: str) -> str:
    arguments = f"{timeline}, why={quoted(roles.why)}"
    if isinstance(roles.method, Particles):
        return f"sequential.Particles({int(roles.method.count)}, {arguments})"
    bent = [quoted(name or "a constraint") for name in nonlinear_names(roles.unknowns)]
    arguments += f", bent=[{', '.join(bent)}]" * bool(bent)
    if bent and not (context.request.messages or context.learned or context.unknowns.gridded):
        arguments += f", rescue={Particles().count}"
    if roles.method:
        return f"sequential.Mixture({int(roles.method.components)}, {arguments})"
    if counts := [each.components for each in context.request.having(Mixture).values()]:
        arguments += f", count={int(max(counts))}"
    return f"sequential.SigmaPoints({arguments})"


def _notes(roles: Roles, stages: Sequence[Stage]) -> Iterator[str]:
    if isinstance(roles.method, Particles):
        return
    averaged = [s.name for s in stages if s.rule == "Predict" and not roles.is_linear(s.body)]
    for name in dict.fromkeys(averaged):
        yield f"{name} is averaged over quasi-random draws from the posterior."


def _unknown(context: Context, name: str, is_gaussian: bool, held: int, moves: bool) -> str:
    variable = context.model.variables[name]
    arguments = [quoted(name), context.shape(name), *([context.state_count(name)] if variable.states else [])]
    arguments += [f"time_axis={time_axis(variable)}"] * (time_axis(variable) is not None)
    arguments += [f"seen={context.data.get(name)}"] * variable.observed
    arguments += ["declared=True"] * bool(variable.declared and variable.states)
    arguments += ["hidden=True"] * name.startswith(HIDDEN)
    arguments += [f"held={held}"] * bool(held)
    arguments += [f"moves={quoted(variable.values)}"] * moves
    kind = "states" if variable.states else "gaussian" if is_gaussian else "points"
    return f"sequential.{kind}({', '.join(arguments)})"


def _factor(context: Context, stage: Stage) -> str:
    printer, steps, target = context.printer(stage), context.steps, stage.target
    plate = steps.add("plate", tupled(printer.shape)) if stage.plate else "()"

    def rows(elements: Expr, role: str) -> str:
        code = f"{printer.code(elements)}.rows({plate}{f', axes={elements.rank}' * bool(elements.rank)})"
        return steps.add(f"{elements.variable}_{role}", code)

    names = {port: rows(port, "before" if port.contains(_is_lag) else "now") for port in stage.ports}
    constants = {}
    for part in _known_parts(stage.body, stage, context):
        if part.indices:
            names[part] = per_row(printer, part, printer.shape, f"{_stem(part, stage)}_row")
        elif (part.args[0] if part.op == "check" else part).op not in ("number", "text", "range"):
            constants[part] = Expr("named", value=steps.add(_stem(part, stage), printer.code(part)), shape=part.shape)
    arguments = list(dict.fromkeys(names.values()))
    state = [context.u] * stage.body.contains(STATE.__eq__)
    inner = RowPrinter(context, bound={**names, STATE: context.u}, on_rows=True)
    body = _outside(stage.body, names, constants)
    rank = target.rank if target else body.rank
    code = inner.mean_and_noise(body, rank) if stage.rule == "Normal" else inner.code(body)
    function = steps.add(
        f"{stage.name}_{_ROLES[stage.rule]}", f"lambda{','.join(f' {name}' for name in [*state, *arguments])}: {code}"
    )

    variable = context.model.variables.get(stage.name) if target else None
    own = tupled([printer.code(context.length(dim)) for dim in (target or body).shape])
    if target and stage.defines:
        arguments.append(f"target={rows(target, 'now')}")
    elif target and variable and variable.observed and (variable.gaps or stage.rule == "Normal"):
        arguments.append(f"seen={per_row(printer, target, printer.shape, f'{stage.name}_row')}")
    elif stage.rule == "Normal":
        arguments.append(f"seen=plates.rows(np.zeros({own}), {plate}, axes={rank})")
    if stage.rule == "Normal" and body.args[-1].op == "noise" and body.args[1].args[0].rank >= 2:
        arguments.append("full=True")
    if stage.rule == "Normal" and is_bent(stage.body, context.unknowns):
        arguments.append("bent=True")
    if stage.rule == "Predict" and variable:
        arguments += [f"states={context.state_count(stage.name)}"] if variable.states else [f"own={own}"] * bool(rank)
        arguments += ["lists_values=True"] * counts_states(context, stage.as_prediction())
    if not stage.defines and (time := _time(context, stage)):
        arguments.append(f"time={printer.code(time)}")
    hint = "predicted" if stage.rule == "Predict" else "given" if stage.defines else "seen"
    details = ", ".join([quoted(stage.source.text), plate, function, *arguments])
    return steps.new(f"{stage.name}_{hint}", f"sequential.{stage.rule}({details})")


_ROLES = {"Normal": "moments", "Draw": "law", "Choose": "log_weight", "Weigh": "log_weight", "Predict": "law"}


def _is_lag(expr: Expr) -> bool:
    return expr.op == "shift" and (expr.args[1].op != "number" or expr.args[1].value < 0)


def _stem(part: Expr, stage: Stage) -> str:
    named = part.parts(lambda inner: inner.op in ("input", "variable", "index"))
    return next((str(inner.value) for inner in named), f"{stage.name}_constant")


def _known_parts(body: Expr, stage: Stage, context: Context) -> list[Expr]:
    """The largest that lie outside the ports."""

    def is_known(part: Expr) -> bool:
        is_value = part.op not in ("distribution", "noise") and not part.contains(STATE.__eq__)
        return is_value and context.unknowns.is_known(part)

    found = body.parts(lambda part: part in stage.ports or is_known(part))
    return [part for part in dict.fromkeys(found) if part not in stage.ports]


def _outside(expr: Expr, bound: dict[Expr, str], replacements: dict[Expr, Expr]) -> Expr:
    """Replace parts, except within those that are bound."""
    return expr.replace({**replacements, **{part: part for part in bound}})


def _time(context: Context, stage: Stage) -> Expr | None:
    """When an observation arrives: at its own place along the chain, or else when its statement holds."""
    if stage.target:
        for position, dim in zip(stage.target.positions, stage.target.base.shape, strict=False):
            if dim.root.chain and not position.shape:
                return position
    return context.time_of(stage)


def _learn(context: Context, evidence: str, posterior: str, roles: Roles) -> str:
    """Code for the posterior under the best values of the learned inputs, if there are any."""
    if not context.learned:
        return posterior
    steps, is_noisy = context.steps, isinstance(roles.method, Particles)
    steps.heading = "The chain, under one choice of the learned inputs"
    steps.define(["options", *(context.data[name] for name in context.learned)], FUNCTION)
    for steps.heading, code in {"The evidence": evidence, "Results": posterior}.items():
        steps.define((), f"yield {code}")
    learned = []
    for name, kind in context.learned.items():
        default = context.model.inputs[name].default
        start = context.data[name] if default is None else Printer(context).code(default)
        learned.append(f"points.{kind}({quoted(name)}, {start})")
    return f"sequential.learn({FUNCTION}, options, [{', '.join(learned)}]{', noisy=True' * is_noisy})"
