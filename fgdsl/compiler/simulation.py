"""The module that draws a model forwards."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fgdsl.compiler.codegen import generate
from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.forward import Forward
from fgdsl.compiler.schedule.guards import guard_definitions, guard_sizes
from fgdsl.compiler.schedule.outputs import Outputs
from fgdsl.compiler.semantics.coverage import check_definitions, trimmed_variables
from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.semantics.request import Request, Sequel
from fgdsl.compiler.semantics.signature import Signature
from fgdsl.compiler.semantics.statements import type_model
from fgdsl.errors import ModelError, closest


def compile_simulation(
    names: Names,
    signature: Signature,
    query: Sequence[str] | None,
    given: Collection[str] | None,
    sequel: Sequel | None = None,
) -> str:
    """Its function takes `forward.Draws` in place of options. They hold the `given` variables, if it follows a fit."""
    unsettled = [] if sequel else check_definitions(names, signature)
    model = type_model(names, signature, (), sequel)
    wanted = [name for name, v in model.variables.items() if v.gaps or not v.observed] if query is None else query
    for name in set(wanted) - model.variables.keys():
        match = closest(name, model.variables)
        raise ModelError(
            f"query names {name!r}, which is no variable of the model", hint=match and f"Did you mean {match}?"
        )
    unknowns = Unknowns(model.variables, model.relations, tuple(wanted), frozenset(), frozenset())
    context, trimmed = Context(model, unknowns, Request(), {}), trimmed_variables(names, model)
    for relation in model.relations if given is None else ():
        if relation.target is None:
            message = f"a model with {relation.kind} cannot be drawn forwards"
            raise ModelError(message, relation.source.span, "Draw from it with infer(data).sample(n).")
    guard_sizes(context)
    for group in unsettled if given is None else ():
        guard_definitions(context, group, trimmed)
    for dim in model.dims:
        context.length(dim)
    forward = Forward(context, wanted, given or ())
    context.steps.define(forward.draws, "options")
    steps = context.steps.schedule(forward.write(Outputs(context, trimmed)), context.data.values())
    return generate(context, steps, [], {})
