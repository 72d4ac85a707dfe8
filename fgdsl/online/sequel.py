"""The run that goes on from a state with new data."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.semantics.request import Request, Sequel
from fgdsl.compiler.semantics.signature import Signature, signature_of
from fgdsl.errors import DataError
from fgdsl.online.blocks import Past
from fgdsl.online.state import State
from fgdsl.rules.predict import Estimate
from fgdsl.runtime.axes import Along, Axis, whole
from fgdsl.runtime.binding import refuse_slips
from fgdsl.runtime.columns import Column, Data
from fgdsl.runtime.fields import Categories, Positions
from fgdsl.runtime.interface import Interface
from fgdsl.runtime.results import Discrete, Posterior, Real

Compile = Callable[[Names, Signature, Request], Any]  # gives a program


def go_on(
    names: Names,
    state: State,
    new: Data,
    request: Request,
    constrains: bool,
    options: Mapping[str, Any],
    compiled: Compile,
) -> tuple[Posterior, Any, Data]:
    """The posterior over the old window and the new data, with its program and that data."""
    data, growth = _assembled(names, state, new), state.growth
    blocks = tuple(block.names for block in state.blocks)
    sequel = Sequel(
        growth.rows,
        growth.time,
        growth.window,
        blocks,
        frozenset(),
        frozenset(new.names.keys() & names.definitions.keys()),
        constrains,
    )
    signature = signature_of(names, data)
    program = compiled(names, signature, replace(request, sequel=sequel))
    axes = _axes(program.interface, state, data, new)
    if grown := {
        name for name, axis in axes.items() if name in state.extents and axis.at_least > state.extents[name][0]
    }:
        variables = program.compiled.model.variables
        changed = frozenset(
            n for block in blocks for n in block if any(d.root.name in grown for d in variables[n].dims)
        )
        for name in (name for name in changed if any(dim.root.name == growth.time for dim in variables[name].dims)):
            raise DataError(f"{name} cannot gain series as its chain goes on; list them all at the start")
        program = compiled(names, signature, replace(request, sequel=replace(sequel, grown=changed)))
    interface = copy.copy(program.interface)
    interface.axes, interface.options = axes, replace(interface.options, past=Past(state.blocks))
    posterior = interface(data, **options)
    posterior.normalised = True
    if inexact := [name for block in state.blocks if not block.is_exact for name in block.names]:
        posterior.approximations.append(f"{', '.join(inexact)}: carried over without all dependence between elements.")
    return posterior, program, data


def _assembled(names: Names, state: State, new: Data) -> Data:
    """The old constants and the new data, behind the old window."""
    growth, time = state.growth, state.growth.time
    known = [name for name in new.names if name in state.along]
    if not known and not any(name in names.indices or name in names.definitions for name in new.names):
        raise DataError(f"the new data gives none of {', '.join([*state.along, *sorted(growth.axes)])}")
    for name in known:
        if new[name].rank != len(state.along[name]):
            raise DataError(
                f"{name} had {len(state.along[name])} axes, and now has {new[name].rank}; give even one row as a list"
            )
    columns = {
        name: new[name]
        for name in new.names
        if name in {*names.inputs, *names.defaults, *names.definitions, *growth.rows}
    }
    has_rows = any(
        axis in growth.rows for name in known for axis in state.along[name]
    ) or not new.names.keys().isdisjoint(growth.rows)
    steps = _steps(state, new, known)
    for name, old in state.columns.items():
        axes = state.along[name]
        if time in axes and (name in new or name in growth.lagged):
            number = axes.index(time)
            gap = np.full(
                (*old.values.shape[:number], steps, *old.values.shape[number + 1 :]), None if old.labelled else np.nan
            )
            columns[name] = _behind(old, new[name] if name in new else Column(gap), number, name)
        elif name not in new and (growth.axes.isdisjoint(axes) or (not has_rows and time not in axes)):
            columns[name] = old
    if time:
        columns[time] = Column(np.arange(growth.window + steps))
        for name in new.names.keys() & names.definitions.keys() - state.columns.keys():
            raise DataError(f"{name} was not observed before; give it from the start, with None where it is missing")
    unused = [name for name in new.names if name not in columns and name not in names.indices]
    refuse_slips(unused, [name for name in names.definitions if name not in columns], conditioned=True)
    return Data({}).overlaid(columns)


def _steps(state: State, new: Data, known: list[str]) -> int:
    time = state.growth.time
    lengths = [new[name].values.shape[state.along[name].index(time)] for name in known if time in state.along[name]]
    if time in new.names:
        assert time
        lengths.append(len(new[time].values) if new[time].rank else whole(new[time].values[()], time))
    if len(set(lengths)) > 1:
        raise DataError(f"the new data has both {min(lengths)} and {max(lengths)} steps along {time}")
    return next(iter(lengths), 0)


def _behind(old: Column, new: Column, axis: int, name: str) -> Column:
    values = new.values
    if old.labelled != new.labelled:  # as when a batch is wholly missing
        none: Any = None
        old, values = Column(np.where(old.missing, none, old.values)), np.where(new.missing, none, values)
    try:
        return Column(np.concatenate([old.values, values], axis))
    except ValueError:
        raise DataError(f"{name} has shape {new.values.shape}, which does not go on from its earlier rows") from None


def _axes(interface: Interface, state: State, data: Data, new: Data) -> dict[str, Axis]:
    """Known labels keep their places, and new ones follow them."""
    axes, growth = dict(interface.axes), state.growth
    for name in axes.keys() & state.extents.keys():
        length, labels = state.extents[name]
        into = [data[f.name] for f in interface.fields if isinstance(f, Positions | Categories) and f.into == name]
        if labels is not None and axes[name].labels is None:
            strangers = {label for column in into if column.labelled for label in column.values.flat} - {*labels, None}
            labels = [*labels, *sorted(strangers, key=str)]
            if axes[name].chain and strangers and labels != sorted(labels):
                raise DataError(f"{name} is a chain, so new labels must come after {labels[length - 1]!r}")
            axes[name] = replace(axes[name], labels=tuple(labels), at_least=len(labels))
        elif labels is None and any(isinstance(f, Positions) and f.into == name for f in interface.fields):
            length += whole(new[name].values[()], name) if name in new else 0
            tops = [int(np.nanmax(column.values, initial=0)) + 1 for column in into if not column.labelled]
            axes[name] = replace(axes[name], at_least=max([length, *tops]))
        else:
            axes[name] = replace(axes[name], at_least=length)
    if growth.time:
        axes[growth.time] = replace(axes[growth.time], origin=state.elapsed - growth.window)
    return axes


def without_window(posterior: Posterior, state: State, new: Data) -> Posterior:
    """A copy that holds only the new steps."""
    time, shown = state.growth.time, copy.copy(posterior)
    if time is None:
        return shown
    first = state.elapsed + (state.first_label or 0)
    labels = new[time].values.tolist() if time in new and new[time].rank else None
    if labels is None and state.first_label is not None:
        labels = list(range(first, first + posterior.lengths.of(time) - state.growth.window))
    along = Along(time, labels, 0 if labels else state.elapsed)
    shown.answers = {name: _cut(belief, state.growth.window, along) for name, belief in posterior.items()}
    return shown


def _cut(belief: Real | Discrete, window: int, new: Along) -> Real | Discrete:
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
