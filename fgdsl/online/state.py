"""All that is needed to go on from a posterior. Its size does not depend on the rows or steps behind it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fgdsl.arrays import Integers
from fgdsl.compiler.graph.unknowns import find_unknowns
from fgdsl.compiler.semantics.continuation import Growth
from fgdsl.compiler.semantics.model import TypedModel
from fgdsl.errors import Error
from fgdsl.online.blocks import Block, DiscreteBlock, GaussianBlock, ParameterBlock
from fgdsl.regions import discrete, gaussian
from fgdsl.runtime.columns import Column, Data
from fgdsl.runtime.fields import Range
from fgdsl.runtime.interface import Interface
from fgdsl.runtime.results import Posterior


@dataclass(frozen=True)
class State:
    growth: Growth
    elapsed: int  # steps of the chain
    first_label: int | None  # of the chain's step 0, if whole numbers label it
    columns: dict[str, Column]  # the data, with no rows and only the chain's window
    along: dict[str, tuple[str, ...]]  # the axes of each
    observed: tuple[str, ...]
    extents: dict[str, tuple[int, list[Any] | None]]  # the length and labels of each axis that is kept
    blocks: tuple[Block, ...]


def state_after(
    posterior: Posterior,
    model: TypedModel,
    interface: Interface,
    data: Data,
    growth: Growth,
    before: State | None,
    known: Mapping[str, Any],
) -> State:
    """`known` holds the values of learned inputs, points and scalars on a grid."""
    if posterior.draws or any(not isinstance(plan, gaussian.Plan | discrete.Plan) for plan, _ in posterior.regions):
        raise Error(
            "only a posterior from regions can go on; append the new data, with missing observations, and infer"
        )
    lengths, time = posterior.lengths, growth.time
    steps = lengths.of(time) if time else 0
    if steps < growth.window:
        raise Error(f"the chain needs {growth.window} steps before it can go on")
    along = {field.name: field.axes for field in interface.fields if not isinstance(field, Range)}
    data = data.including(known)
    along |= {
        name: tuple(dim.root.name for dim in (model.inputs.get(name) or model.variables[name]).dims) for name in known
    }
    columns = {name: _trimmed(data[name], axes, growth, steps) for name, axes in along.items()}
    labels = lengths[time].labels if time else None
    first_label = before.first_label if before else labels[0] if labels and isinstance(labels[0], int) else None
    extents = {name: (each.length, each.labels) for name, each in lengths.items() if name not in growth.axes}
    elapsed = before.elapsed + steps - growth.window if before else steps
    observed = tuple(dict.fromkeys([*posterior.observed, *(before.observed if before else ())]))
    blocks = tuple(_Carrier(posterior, model, growth, columns).blocks())
    if before:
        columns, along = before.columns | columns, before.along | along
    return State(growth, elapsed, first_label, columns, along, observed, extents, blocks)


def _trimmed(column: Column, axes: tuple[str, ...], growth: Growth, steps: int) -> Column:
    if growth.axes.isdisjoint(axes):
        return replace(
            column,
            values=column.values.copy(),
            keys=tuple(map(list, column.keys)) if column.keyed or _is_named(column) else (),
        )
    if column.row_lengths is not None:
        return Column(np.zeros((0, 0), column.values.dtype))
    key = tuple(
        slice(0) if axis in growth.rows else slice(steps - growth.window, None) if axis == growth.time else slice(None)
        for axis in axes
    )
    return Column(column.values[key].copy())


def _is_named(column: Column) -> bool:
    return any(type(keys).__name__ != "RangeIndex" for keys in column.keys)


class _Carrier:
    def __init__(self, posterior: Posterior, model: TypedModel, growth: Growth, columns: dict[str, Column]) -> None:
        self.model = model
        self.posterior, self.variables, self.growth, self.columns = posterior, model.variables, growth, columns

    def blocks(self) -> Iterator[Block]:
        held, fitted = set(self.posterior.beliefs), find_unknowns(self.model, (), False).fitted
        for plan, run in self.posterior.regions:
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
            if name not in held and name in fitted and self._is_carried(name) and self.variables[name].states:
                with np.errstate(divide="ignore"):
                    log_weights = np.log(belief.probs).reshape(-1, len(belief.states)).T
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
