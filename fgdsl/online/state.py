"""All that is needed to go on from a posterior. Its size does not depend on the rows or steps behind it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import log_softmax

from fgdsl.arrays import Array, Integers
from fgdsl.compiler.graph.unknowns import find_unknowns
from fgdsl.compiler.semantics.continuation import Growth, lags_of
from fgdsl.compiler.semantics.model import TypedModel
from fgdsl.compiler.semantics.names import Names
from fgdsl.errors import DataError, ModelError
from fgdsl.fitting.response import Side
from fgdsl.online.blocks import INFER_AGAIN, Block, ChainBlock, DiscreteBlock, GaussianBlock, ParameterBlock
from fgdsl.online.chains import chain_block
from fgdsl.online.clock import Clock
from fgdsl.regions import discrete, gaussian
from fgdsl.regions.ending import Ending, Part
from fgdsl.runtime.axes import Lengths
from fgdsl.runtime.binding import arranged
from fgdsl.runtime.columns import Column, Data, Labels
from fgdsl.runtime.fields import Binary, Categories, Counts, Field, Positions, Ragged, Range
from fgdsl.runtime.interface import Interface
from fgdsl.runtime.results import Posterior


@dataclass(frozen=True)
class Kept:
    """An axis along which nothing is appended."""

    length: int
    labels: Labels | None
    index: Labels | None  # or else that of the pandas data along it


@dataclass(frozen=True)
class State:
    growth: Growth
    clocks: dict[str, Clock]  # of the axes whose positions count on
    columns: dict[str, Column]  # the data in the order of its axes, with no rows and only the chain's window
    along: dict[str, tuple[str, ...]]  # the axes of each
    into: dict[str, str]  # the axis that each subscripts, or whose states it holds
    kept: dict[str, Kept]
    blocks: tuple[Block, ...]
    curved: frozenset[frozenset[str]] = frozenset()  # as in `Compiled`

    @property
    def chain(self) -> ChainBlock | None:
        """The one block of a chain that runs step by step."""
        return next((block for block in self.blocks if isinstance(block, ChainBlock)), None)


@dataclass(frozen=True)
class Legacy:
    """All that a posterior needs in order to predict."""

    statements: tuple[str, ...]
    factorize: tuple[str, ...]
    weights: tuple[float, ...]
    states: tuple[State, ...]  # one for each node of its grid, or just one


RECORDS = (State, Growth, Clock, Kept, Column, GaussianBlock, DiscreteBlock, ParameterBlock, ChainBlock, Ending, Part)


def state_after(
    posterior: Posterior,
    names: Names,
    model: TypedModel,
    interface: Interface,
    data: Data,
    growth: Growth,
    before: State | None,
    known: Mapping[str, Any],
) -> State:
    """`known` holds the values of learned inputs, points and scalars on a grid. `before` has this run's clocks."""
    if posterior.draws:
        raise ModelError('predict cannot go on from the draws of method="gibbs"', hint=INFER_AGAIN)
    state = _state_of_data(posterior.lengths, model, interface, data, growth, known)
    if any(not isinstance(plan, gaussian.Plan | discrete.Plan) for plan, _ in posterior.regions):
        state = replace(state, blocks=(chain_block(posterior, names, model, data, growth, known),))
    else:
        state = replace(state, blocks=tuple(_Carrier(posterior, model, growth, state.columns).blocks()))
    if growth.time:
        lagged = lags_of(model, growth.time, growth.window) if state.chain else growth.lagged
        spent = set().union(*(relation.reads for relation in model.relations)).difference(lagged)
        for field in (f for f in interface.fields if f.name in spent and growth.time in f.axes):
            if (window := state.columns.get(field.name)) and window.missing.any():
                filler = _placeholder(field, data[field.name], posterior.lengths)
                state.columns[field.name] = Column(np.where(window.missing, filler, window.values))
    if not before:
        return state
    columns, along, into = before.columns | state.columns, before.along | state.along, before.into | state.into
    return replace(state, clocks=before.clocks, columns=columns, along=along, into=into)


def require_steps(growth: Growth, steps: int) -> None:
    if steps < growth.window:
        advice = f"give at least {growth.window} row{'s' * (growth.window > 1)} in the first batch"
        raise DataError(f"the chain needs {growth.window} steps before it can go on; {advice}") from None


def _placeholder(field: Field, column: Column, lengths: Lengths) -> Array:
    """Any valid value, for a gap in the window that no later step reads. Left open, it would count as an unknown."""
    if not column.missing.all():
        return np.array(column.values[~column.missing][-1], column.values.dtype)
    if not isinstance(field, Categories):
        return np.array(1.0 if isinstance(field, Binary | Counts) else 0.5)
    labels = None if field.values else lengths[field.into].labels
    return np.array(labels[0], object) if labels else np.array(field.values[0] if field.values else field.start)


def _state_of_data(
    lengths: Lengths, model: TypedModel, interface: Interface, data: Data, growth: Growth, known: Mapping[str, Any]
) -> State:
    """With no beliefs yet."""
    steps = lengths.of(growth.time) if growth.time else 0
    require_steps(growth, steps)
    fields = [field for field in interface.fields if not isinstance(field, Range)]
    along = {field.name: field.axes for field in fields}
    into = {field.name: field.into for field in fields if isinstance(field, Positions | Categories)}
    along |= {
        name: tuple(dim.root.name for dim in (model.inputs.get(name) or model.variables[name]).dims) for name in known
    }
    if any(data[field.name].keys for field in fields if field.name in data):
        ordered = arranged(interface.fields, interface.axes, data.including(known))[0]
        data = data.overlaid(ordered).including({name: known[name] for name in known.keys() - ordered.keys()})
    else:
        data = data.including(known)
    columns = {name: _trimmed(data[name], axes, growth, steps) for name, axes in along.items()}
    passing = growth.axes | {field.axes[1] for field in fields if isinstance(field, Ragged)}
    kept = {
        name: Kept(each.length, each.labels, None if each.index is None else list(each.index))
        for name, each in lengths.items()
        if name not in passing
    }
    clocks = {axis: Clock.of(lengths[axis]) for axis in growth.indices.values()}
    return State(growth, clocks, columns, along, into, kept, ())


def _trimmed(column: Column, axes: tuple[str, ...], growth: Growth, steps: int) -> Column:
    if growth.axes.isdisjoint(axes):
        return replace(column, values=column.values.copy(), keys=(), keyed=False, aligned=True)
    if column.row_lengths is not None:
        return Column(np.zeros((0, 0), column.values.dtype))
    key = tuple(
        slice(0) if axis in growth.rows else slice(steps - growth.window, None) if axis == growth.time else slice(None)
        for axis in axes
    )
    return Column(column.values[key].copy())


class _Carrier:
    def __init__(self, posterior: Posterior, model: TypedModel, growth: Growth, columns: dict[str, Column]) -> None:
        self.model = model
        self.posterior, self.variables, self.growth, self.columns = posterior, model.variables, growth, columns

    def blocks(self) -> Iterator[Block]:
        held = set(self.posterior.beliefs)
        for plan, run in self.posterior.regions:
            run = run.carried(self._is_carried) if isinstance(run, Side) else run
            is_real = isinstance(plan, gaussian.Plan)
            own = {v.name: v.shape for v in (plan.form.variables if is_real else plan.lowered.place)}
            places = {name: self._places(name, shape) for name, shape in own.items() if self._is_carried(name)}
            held |= own.keys()
            if is_real and places:
                yield GaussianBlock.of(
                    plan, run, *({name: self._open(name, pair)[n] for name, pair in places.items()} for n in (0, 1))
                )
            for group in self._groups(places) if not is_real else ():
                old, new = ({name: places[name][n] for name in group} for n in (0, 1))
                block = DiscreteBlock.of(plan, old, new, run.sites)
                yield replace(block, is_exact=block.is_exact and len(group) == len(places))
        for name, belief in self.posterior.beliefs.items():
            if self._is_carried(name):
                yield ParameterBlock.of(belief, self._places(name, belief.shape)[1])
        for name, belief in self.posterior.items():  # those that node rules solved
            is_left = name not in held and self._is_carried(name) and self.variables[name].states
            if is_left and name in find_unknowns(self.model, (), False).fitted:
                with np.errstate(divide="ignore"):
                    logs = (
                        np.moveaxis(np.log(belief.probs), -1, 0) if belief.log_weights is None else belief.log_weights
                    )
                    log_weights = log_softmax(logs.reshape(len(logs), -1), axis=0)
                yield DiscreteBlock((name,), (self._places(name, belief.shape)[1],), True, log_weights)

    def _is_carried(self, name: str) -> bool:
        if name not in self.variables:
            return False
        variable, axes = self.variables[name], {dim.root.name for dim in self.variables[name].dims}
        if axes.intersection(self.growth.rows) or (variable.observed and not self.columns[name].missing.any()):
            return False
        return name in self.growth.lagged if self.growth.time in axes else not variable.observed

    def _places(self, name: str, shape: tuple[int, ...]) -> tuple[Integers, Integers]:
        """Of what is carried, in the old run and in the next: (axes, steps of the window, other elements)."""
        axes, window = [dim.root.name for dim in self.variables[name].dims], self.growth.window
        if self.growth.time not in axes:
            return (places := np.indices(shape).reshape(len(shape), 1, math.prod(shape))), places
        time = axes.index(self.growth.time)
        new = np.moveaxis(np.indices((*shape[:time], window, *shape[time + 1 :])), time + 1, 1).reshape(
            len(shape), window, -1
        )
        return new + (shape[time] - window) * (np.arange(len(shape)) == time)[:, None, None], new

    def _open(self, name: str, pair: tuple[Integers, Integers]) -> list[Integers]:
        """As flat lists, without what is observed."""
        old, new = (places.reshape(len(places), math.prod(places.shape[1:])) for places in pair)
        is_open = self.columns[name].missing[tuple(new)] if self.variables[name].observed else slice(None)
        return [old[:, is_open], new[:, is_open]]

    @staticmethod
    def _groups(places: dict[str, tuple[Integers, Integers]]) -> list[list[str]]:
        """Variables with as many elements besides the window are carried jointly, element by element."""
        groups: dict[int, list[str]] = {}
        for name, (old, _) in places.items():
            groups.setdefault(old.shape[-1], []).append(name)
        return list(groups.values())
