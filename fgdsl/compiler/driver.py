"""The way through the compiler: text → syntax → semantics → graph → schedule → source."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import networkx as nx

from fgdsl.compiler.codegen import generate
from fgdsl.compiler.graph.forney import build_graph
from fgdsl.compiler.graph.treatment import treat
from fgdsl.compiler.schedule.context import Context, Request
from fgdsl.compiler.schedule.guards import guard_definitions
from fgdsl.compiler.schedule.scheduler import schedule
from fgdsl.compiler.schedule.steps import Schedule
from fgdsl.compiler.semantics.coverage import check_definitions, is_trimmed
from fgdsl.compiler.semantics.learned import kinds_of_learned
from fgdsl.compiler.semantics.model import TypedModel
from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.semantics.signature import Signature
from fgdsl.compiler.semantics.statements import type_model
from fgdsl.errors import ModelError, closest
from fgdsl.message_types import Grid


@dataclass(frozen=True)
class Compiled:
    """The product of each stage."""

    model: TypedModel
    graph: nx.MultiGraph
    schedule: Schedule
    source: str


def compile_model(names: Names, signature: Signature, request: Request, options: Mapping[str, object]) -> Compiled:
    unsettled = check_definitions(names, signature)
    model = type_model(names, signature, request.learn)
    learned, query = kinds_of_learned(model, request.learn), _query(model, request)
    unknowns, nodes = treat(model, query, request.task == "most_probable", request.having(Grid), request.factorize)
    graph = build_graph(nodes, unknowns)

    context = Context(replace(model, variables=unknowns.variables), unknowns, request, learned)
    trimmed = _trimmed(names, context.model)
    for group in unsettled:
        guard_definitions(context, group, trimmed)
    steps = schedule(context, graph, trimmed)

    given = {entry.name for entry in signature}
    open_names = [name for name in (*names.definitions, *names.defaults) if name not in given]
    return Compiled(model, graph, steps, generate(context, steps, open_names, options))


def _query(model: TypedModel, request: Request) -> list[str]:
    _require_variables(request.factorize, model, "factorize")
    _require_variables(dict(request.messages), model, "messages")
    if request.query is not None:
        _require_variables(request.query, model, "query")
        return list(dict.fromkeys(request.query))
    read = set().union(*(relation.reads for relation in model.relations))
    summed_out = request.task == "most_probable"  # missing observations that nothing reads
    return [
        name
        for name, variable in model.variables.items()
        if not variable.observed or (variable.gaps and (name in read or variable.declared or not summed_out))
    ]


def _require_variables(names: Iterable[str], model: TypedModel, option: str) -> None:
    for name in names:
        if name not in model.variables:
            match = closest(name, model.variables)
            hint = f"Did you mean {match}?" if match else f"Its variables are {', '.join(list(model.variables)[:30])}."
            raise ModelError(f"{option} names {name!r}, which is no variable of the model", hint=hint)


def _trimmed(names: Names, model: TypedModel) -> set[str]:
    """The unobserved variables whose one definition skips the ends of an axis."""
    return {
        relation.name
        for relation in model.relations
        if relation.target is not None and not model.variables[relation.name].observed
        if is_trimmed(names, relation.name) and not all(index.is_whole for index in relation.plate)
    }
