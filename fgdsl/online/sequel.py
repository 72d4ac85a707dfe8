"""The run that goes on from a state with new data."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fgdsl.compiler.driver import Compiled
from fgdsl.compiler.graph.nodes import Table, Tie
from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.semantics.request import Request, Sequel
from fgdsl.compiler.semantics.signature import Signature, signature_of
from fgdsl.compiler.sequential.roles import is_switching
from fgdsl.errors import DataError, ModelError
from fgdsl.online.appending import appended, axes_after, within_batch
from fgdsl.online.blocks import INFER_AGAIN, ParameterBlock, Past
from fgdsl.online.chains import as_chain
from fgdsl.online.state import State
from fgdsl.rules.predict import Estimate
from fgdsl.runtime.axes import Along
from fgdsl.runtime.columns import Data
from fgdsl.runtime.results import Discrete, Posterior, Real

MOST_STATES = 64  # joint ones of the rows of a prediction, for each of which the rest is solved

Compile = Callable[[Names, Signature, Request], Any]  # gives a program


def go_on(
    names: Names,
    state: State,
    new: Data,
    request: Request,
    constrains: bool,
    options: Mapping[str, Any],
    compiled: Compile,
) -> tuple[Posterior, Any, Data, State]:
    """The posterior of the new data, with its program, that data behind the old window, and the clocks advanced."""
    growth, (new, data, moved) = state.growth, appended(names, state, new)
    blocks, given = tuple(block.names for block in state.blocks), frozenset(new.names.keys() & names.definitions.keys())
    general = frozenset(b.names[0] for b in state.blocks if isinstance(b, ParameterBlock) and not b.is_conjugate)
    sequel = Sequel(growth.rows, growth.time, growth.window, blocks, (), given, constrains, state.curved, general)
    signature = signature_of(names, data)
    if state.chain:
        if not state.chain.goes_on:
            message = "this chain runs step by step and would be needed whole, so new rows can only be drawn forwards"
            raise ModelError(f"{message}, with no observation or factor", hint=INFER_AGAIN)
        task = "filter" if constrains else "infer"
        request = replace(request, task=task, messages=state.chain.messages(), stepwise=True)
    program = compiled(names, signature, replace(request, sequel=sequel))
    if growth.time and not (state.chain or request.factorize) and _is_switching(program.compiled):
        stepwise = replace(state, blocks=(as_chain(state.blocks, growth.window),))
        return go_on(names, stepwise, new, request, constrains, options, compiled)
    variables = program.compiled.model.variables
    carried = {name: {dim.root.name for dim in variables[name].dims} for block in blocks for name in block}
    axes = axes_after(program.interface, state, data, new, set().union(*carried.values()))
    lengths = ((name, kept.length, axes[name].at_least) for name, kept in state.kept.items() if name in axes)
    if grown := tuple((name, old, now) for name, old, now in lengths if now > old):
        refuse_growth([name for name, _, _ in grown if state.chain and any(name in own for own in carried.values())])
        for name in (n for n, own in carried.items() if growth.time in own and any(g[0] in own for g in grown)):
            raise DataError(f"{name} cannot gain series as its chain goes on; list them all at the start")
        program = compiled(names, signature, replace(request, sequel=replace(sequel, grown=grown)))

    def run(program: Any) -> Posterior:
        interface = copy.copy(program.interface)
        interface.axes, interface.options = axes, replace(interface.options, past=Past(state.blocks))
        with within_batch(state):
            return interface(data, **options)

    posterior = run(program)
    if not (constrains or request.factorize) and (few := _few_states(program.compiled, posterior, growth.rows)):
        with suppress(ModelError):
            program = compiled(names, signature, replace(program.request, enumerated=few))
        posterior = run(program)
    posterior.observed = [name for name in posterior.observed if name in given]
    posterior.normalised = True
    if inexact := [name for block in state.blocks if not block.is_exact for name in block.names]:
        posterior.approximations.append(f"{', '.join(inexact)}: carried over without all dependence between elements.")
    for axis, (_, along) in moved.items():
        posterior.answers = {name: cut(each, growth.window_of(axis), along) for name, each in posterior.items()}
    return posterior, program, data, replace(state, clocks={axis: clock for axis, (clock, _) in moved.items()})


def _is_switching(compiled: Compiled) -> bool:
    """As when a gap turns an observation that states choose among into an unknown."""
    return is_switching(compiled.unknowns, [node for _, node in compiled.graph.nodes(data="factor")])


def _few_states(compiled: Compiled, posterior: Posterior, rows: tuple[str, ...]) -> tuple[str, ...]:
    """The new rows' states that variational messages made too certain, if they are few enough to be summed out."""
    nodes = (node for _, node in compiled.graph.nodes(data="factor"))
    cut = (node for node in nodes if isinstance(node, Tie) or (isinstance(node, Table) and node.is_cut))
    read = {name for node in cut for port in node.ports for name in port.variables} & compiled.unknowns.discrete
    variables = [compiled.model.variables[name] for name in sorted(read & compiled.unknowns.fitted)]
    if any(v.observed or v.name not in posterior or not v.dims or v.dims[0].root.name not in rows for v in variables):
        return ()
    bits = sum(math.prod(posterior[v.name].shape) * math.log2(len(posterior[v.name].states)) for v in variables)
    return tuple(v.name for v in variables) if 0 < bits <= math.log2(MOST_STATES) else ()


def refuse_growth(axes: list[str]) -> None:
    if axes:
        raise ModelError(f"a chain that runs step by step cannot gain elements along {axes[0]}", hint=INFER_AGAIN)


def cut(belief: Real | Discrete, window: int, new: Along) -> Real | Discrete:
    key = tuple(
        slice(max(window - each.start, 0), None) if each.name == new.name else slice(None) for each in belief.along
    )
    along = [new if each.name == new.name else each for each in belief.along]
    if isinstance(belief, Discrete):
        return Discrete(belief.probs[key], belief.states, along)

    def part(function: Any) -> Any:
        return function and (lambda *arguments: None if (found := function(*arguments)) is None else found[key])

    old = belief.estimate
    others = (part(getattr(old, name, None)) for name in ("cov", "draw", "quantile"))
    return Real(Estimate(np.asarray(old.mean)[key], np.asarray(old.var)[key], *others), along, belief.vector)
