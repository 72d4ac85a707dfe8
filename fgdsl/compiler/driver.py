"""The way through the compiler: text → syntax → semantics → graph → schedule → source."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import networkx as nx

from fgdsl.compiler.codegen import generate
from fgdsl.compiler.graph.forney import build_graph
from fgdsl.compiler.graph.nodes import Node
from fgdsl.compiler.graph.partitioning import Partitioning, counting_rows, partitioning
from fgdsl.compiler.graph.private import normalised
from fgdsl.compiler.graph.treatment import treat
from fgdsl.compiler.graph.unknowns import Unknowns, find_unknowns
from fgdsl.compiler.schedule.context import Context, Request
from fgdsl.compiler.schedule.guards import guard_definitions, guard_sizes
from fgdsl.compiler.schedule.predictions import curved
from fgdsl.compiler.schedule.scheduler import schedule
from fgdsl.compiler.schedule.steps import Schedule
from fgdsl.compiler.semantics.coverage import check_definitions, trimmed_variables
from fgdsl.compiler.semantics.learned import kinds_of_learned
from fgdsl.compiler.semantics.model import TypedModel
from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.semantics.signature import Signature
from fgdsl.compiler.semantics.statements import type_model
from fgdsl.compiler.sequential.roles import assign, has_chain, is_asked, is_folded, is_open, is_switching
from fgdsl.compiler.sequential.scheduler import schedule_chain
from fgdsl.compiler.sequential.stages import Stage, stages
from fgdsl.errors import ModelError, closest

Writer = Callable[[Context, nx.MultiGraph, set[str]], Schedule]


@dataclass(frozen=True)
class Compiled:
    """The product of each stage."""

    model: TypedModel
    unknowns: Unknowns
    graph: nx.MultiGraph
    schedule: Schedule
    source: str
    partitioning: Partitioning | None
    curved: frozenset[frozenset[str]]  # the real unknowns of each function that a tangent has stood for

    @property
    def is_stepwise(self) -> bool:
        return any(isinstance(factor, Stage) for _, factor in self.graph.nodes(data="factor"))


def compile_model(names: Names, signature: Signature, request: Request, options: Mapping[str, object]) -> Compiled:
    unsettled = [] if request.sequel else check_definitions(names, signature)
    model = type_model(names, signature, request.learn, request.sequel)
    if request.rows:
        model = type_model(names, counting_rows(signature, model, request.rows), request.learn)
    learned, query = kinds_of_learned(model, request.learn), _query(model, request)
    written, model = model, normalised(model, query, request)
    given = {entry.name for entry in signature}
    open_names = [name for name in (*names.definitions, *names.defaults) if name not in given]

    def compiled(unknowns: Unknowns, nodes: Sequence[Node], write: Writer) -> Compiled:
        graph = build_graph(nodes, unknowns)
        context = Context(replace(model, variables=unknowns.variables), unknowns, request, learned)
        if request.rows:
            context.partitioning = partitioning(model, unknowns, nodes, request, write is not schedule)
        trimmed = trimmed_variables(names, context.model)
        guard_sizes(context)
        for group in unsettled:
            guard_definitions(context, group, trimmed)
        steps = write(context, graph, trimmed)
        source = generate(context, steps, open_names, options)
        return Compiled(written, unknowns, graph, steps, source, context.partitioning, curved(context))

    def step_by_step() -> Compiled:
        roles = assign(model, query, request)
        return compiled(roles.unknowns, stages(roles), partial(schedule_chain, model, roles))

    if is_asked(request):
        return step_by_step()
    try:
        unknowns, nodes = treat(model, query, request)
        if is_open(request) and is_folded(unknowns, nodes):
            with suppress(ModelError):
                return step_by_step()
        if not (is_open(request) and is_switching(unknowns, nodes)):
            return compiled(unknowns, nodes, schedule)
    except ModelError:
        if not (is_open(request) and has_chain(find_unknowns(model, query, False))):
            raise
    return step_by_step()


def _query(model: TypedModel, request: Request) -> list[str]:
    _require_variables(request.factorize, model, "factorize")
    _require_variables(() if request.sequel else dict(request.messages), model, "messages")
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
