"""Updates of a stream by plans that are kept from batch to batch.

A whole run on one batch teaches the plan for all batches of its kind, if its program is one small, exact region.
Whatever is in doubt, and every error, is left to a whole run.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Hashable, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import Array
from fgdsl.compiler.semantics.names import Names
from fgdsl.errors import Error
from fgdsl.online import sequel
from fgdsl.online.blocks import DiscreteBlock, GaussianBlock
from fgdsl.online.clock import Clock
from fgdsl.online.residual import Residual, Unfit
from fgdsl.online.small_discrete import SmallDiscrete
from fgdsl.online.state import State
from fgdsl.runtime import fields
from fgdsl.runtime.axes import Along, Extent, Lengths
from fgdsl.runtime.binding import bind, own_keys
from fgdsl.runtime.columns import Column, Data
from fgdsl.runtime.results import Posterior

MOST_KINDS = 64  # of batch, that a stream remembers
MOST_NUMBERS = 1024  # under one name in a batch
_PLAIN = (np.ndarray, list, tuple, float, int, bool, str, type(None), np.float64, np.int64, np.bool_)
_REAL, _FLOAT = (fields.Input, fields.Observed), np.dtype(float)

Run = Callable[[State, Data], Posterior]


@dataclass(frozen=True)
class Setting:
    """What stays as it is from batch to batch: all of `state` but its clock, its `varying` columns and its belief."""

    state: State
    axis: str  # along which the batches are appended
    window: int
    varying: dict[str, int | None]  # the place of that axis in each; None for constants that some batch has replaced

    @classmethod
    def of(cls, state: State, replaced: set[str]) -> Setting:
        if len(state.growth.axes) != 1 or [type(block) for block in state.blocks] not in (
            [GaussianBlock],
            [DiscreteBlock],
        ):
            raise Unfit
        (axis,), along = state.growth.axes, state.along
        if not state.blocks[0].is_exact or any(axes.count(axis) > 1 for axes in along.values()):
            raise Unfit
        varying = {
            n: axes.index(axis) if axis in axes else None for n, axes in along.items() if axis in axes or n in replaced
        }
        return cls(state, axis, state.growth.window_of(axis), varying)

    def holds_for(self, state: State) -> bool:
        def outline(own: State) -> Any:
            blocks = [(type(b), b.names, b.is_exact, [places.tolist() for places in b.places]) for b in own.blocks]
            return own.along, own.kept, blocks

        return outline(state) == outline(self.state)

    @cached_property
    def tails(self) -> dict[str, tuple[slice, ...]]:
        """The part of each appended column that a state keeps."""
        last = slice(-self.window, None) if self.window else slice(0)
        return {name: (*[slice(None)] * axis, last) for name, axis in self.varying.items() if axis is not None}


class Moment(NamedTuple):
    """A state, in a form that is quick to make."""

    setting: Setting
    columns: dict[str, Array]  # those that vary, perhaps with more than the window
    belief: dict[str, Any]  # fields of the block
    elapsed: int
    clock: Clock | None  # if the steps have labels

    @classmethod
    def of(cls, setting: Setting, state: State) -> Moment:
        clock = state.clocks.get(setting.axis, Clock(setting.axis, 0))
        columns = {name: state.columns[name].values for name in setting.varying}
        return cls(setting, columns, vars(state.blocks[0]), clock.elapsed, clock if clock.recent else None)

    def state(self) -> State:
        setting, state = self.setting, self.setting.state
        columns = {
            name: Column(values[setting.tails[name]]) if name in setting.tails else Column(values, aligned=True)
            for name, values in self.columns.items()
        }
        clocks = {axis: self.clock or Clock(axis, self.elapsed) for axis in state.clocks}
        block = replace(state.blocks[0], **self.belief)
        return replace(state, clocks=clocks, columns=state.columns | columns, blocks=(block,))


class Batch(NamedTuple):
    kind: Hashable  # all that its program and the shapes in that depend on
    given: Any  # a copy of its data
    columns: dict[str, Array]  # behind the window
    steps: int
    clock: Clock | None  # after it, if the steps have labels
    along: Along


class Shortcuts:
    """A stream's state, and the plans by which it can go on."""

    def __init__(self, names: Names, state: State, run: Run) -> None:
        """`run` is a whole run. Raises `Unfit` if no plan could go on from this state."""
        self._names, self._run = names, run
        self._now = Moment.of(Setting.of(state, set()), state)
        self._plans: dict[Hashable, Plan | None] = {}

    def state(self) -> State:
        return self._now.state()

    def bare(self, data: Any) -> Batch | None:
        """A dict of small, plain arrays needs little arranging."""
        setting, old, _, elapsed, clock = self._now
        if type(data) is not dict or clock:
            return None
        kind, given, columns, steps = [], {}, {}, 0
        for name, value in data.items():
            if (
                name not in old
                or (values := _copied(value)) is None
                or values.dtype.hasobject != old[name].dtype.hasobject
            ):
                return None
            given[name], shape, axis = values, values.shape, setting.varying[name]
            if axis is not None:
                try:
                    values = values if shape else values[None]
                    steps = values.shape[axis]
                    if setting.window:
                        values = np.concatenate((old[name][setting.tails[name]], values), axis)
                except (ValueError, IndexError):
                    return None
            if (gaps := _has_gaps(values)) is None:
                return None
            columns[name] = values
            kind.append((name, shape, gaps))
        return Batch(tuple(kind), given, columns, steps, None, Along(setting.axis, None, elapsed))

    def arranged(self, data: Data) -> Batch | None:
        """Any small batch whose labels call for no new order, and add nothing to the kept axes."""
        setting, state = self._now.setting, self.state()
        try:
            if any(data[name].values.size > MOST_NUMBERS for name in data.names if name in state.along):
                return None
            new, assembled, moved = sequel.appended(self._names, state, data)
            given = {name: new[name] for name in new.names if name in state.along or name in self._names.indices}
        except Error:
            return None
        if not _are_in_order(state, setting.axis, given):
            return None
        if replaced := given.keys() & state.along.keys() - setting.varying.keys():
            setting = Setting.of(state, replaced | setting.varying.keys())
            self._now, self._plans = Moment.of(setting, state), {}
        columns = {name: assembled[name].values.copy() for name in setting.varying if name in assembled}
        kinds = tuple((name, each.shape, each.dtype.hasobject, _has_gaps(each)) for name, each in columns.items())
        if any(kind[-1] is None for kind in kinds):
            return None
        clock, along = moved.get(setting.axis, (Clock(setting.axis, 0), Along(setting.axis, None, 0)))
        steps = clock.elapsed - self._now.elapsed if moved else 0
        copies = Data({}).overlaid({name: replace(c, values=c.values.copy()) for name, c in given.items()})
        return Batch((tuple(new.names), kinds, steps), copies, columns, steps, clock if clock.recent else None, along)

    def update(self, batch: Batch) -> Posterior | None:
        """The posterior after this batch, or None and no change."""
        if (plan := self._plans.get(batch.kind)) is None:
            return None
        before = self._now
        columns = before.columns | batch.columns
        try:
            log_evidence, belief, found = plan.advance(before, columns)
        except (Error, Unfit):
            return None
        if not math.isfinite(log_evidence):
            return None
        self._now = Moment(before.setting, columns, belief, before.elapsed + batch.steps, batch.clock)
        return Deferred(log_evidence, (plan, found, before, batch, self._run))

    def follow(self, batch: Batch | None, names: Set[str], posterior: Posterior, after: State) -> Posterior | None:
        """Go where a whole run on data with these names has gone. None if the plans do not hold there.

        A new plan takes even this batch, so that no digit depends on when a stream was resumed.
        """
        setting = self._now.setting
        if not setting.holds_for(after) or names & after.along.keys() - setting.varying.keys():
            return None
        if batch and batch.kind not in self._plans and len(self._plans) < MOST_KINDS:
            self._plans[batch.kind] = None
            with suppress(Unfit), np.errstate(all="ignore"):
                self._plans[batch.kind] = Plan(setting, batch, posterior)
            if (quick := self.update(batch)) is not None:
                return quick
        self._now = Moment.of(setting, after)
        return posterior


def _copied(value: Any) -> Array | None:
    """Its numbers or labels, if they are few and it has nothing else to say."""
    if type(value) is np.ndarray and value.dtype.kind in "fiub":
        return value.copy() if value.size <= MOST_NUMBERS else None
    if type(value) not in _PLAIN or (isinstance(value, list | tuple | np.ndarray) and len(value) > MOST_NUMBERS):
        return None
    with suppress(Error, TypeError, ValueError):
        if (values := np.array(value)).dtype.kind in "fiub":
            return values
        column = Data({"": value})[""]
        return None if column.row_lengths is not None or column.ordered else column.values
    return None


def _has_gaps(values: Array) -> bool | None:
    """None if there is an infinity."""
    items = values.ravel().tolist()
    if values.dtype.hasobject:
        return None in items
    if math.isfinite(sum(items)):
        return False
    return None if math.inf in items or -math.inf in items else any(map(math.isnan, items))


def _are_in_order(state: State, axis: str, columns: dict[str, Column]) -> bool:
    indexes = []
    for name, column in columns.items():
        if column.row_lengths is not None or not (name in state.along or name in state.growth.indices):
            return False
        for number, (along, keys) in enumerate(zip(state.along.get(name, ()), column.keys, strict=False)):
            if along == axis:
                indexes.append(keys)
            elif own_keys(column, number) is not None and (
                along not in state.kept or list(keys) != (state.kept[along].labels or state.kept[along].index)
            ):
                return False
    return all(hasattr(index, "equals") and index.equals(indexes[0]) for index in indexes)


class Plan:
    """What a run does for one kind of batch, with all that is fixed done already."""

    def __init__(self, setting: Setting, batch: Batch, posterior: Posterior) -> None:
        origin: Any = posterior.origin
        if not posterior.exact or len(posterior.regions) != 1 or posterior.beliefs:
            raise Unfit
        interface, model, block = origin.program.interface, origin.program.compiled.model, setting.state.blocks[0]
        taken = [field for field in interface.fields if not isinstance(field, fields.Range)]
        parameters = list(inspect.signature(interface.function).parameters)
        varying = {name: field for name, field in zip(parameters, taken, strict=False) if field.name in setting.varying}
        read = set().union(*(relation.reads for relation in model.relations))
        for field in varying.values():
            is_absent = field.name in setting.tails and field.name not in batch.columns
            if is_absent or isinstance(field, fields.Ragged) or (getattr(field, "gaps", False) and field.name in read):
                raise Unfit
        self._axes = {name: extent.as_axis() for name, extent in posterior.lengths.items()}
        arrays, lengths = bind(interface.fields, self._axes, origin.data)
        arguments = dict(zip(parameters, (*arrays, lengths), strict=False))
        residual = Residual(origin.program.source, interface.function, arguments, varying, setting.axis)
        self.along = {
            name: (along, next((n for n, each in enumerate(along) if each.name == setting.axis), None))
            for name, along in ((name, posterior[name].along) for name in residual.asked)
            if setting.state.clocks or all(each.name != setting.axis for each in along)
        }
        moved = [
            (places.T + [batch.steps * (dim.root.name == setting.axis) for dim in model.variables[name].dims]).T.astype(
                np.intp
            )
            for name, places in zip(block.names, block.places, strict=True)
        ]
        solver = (
            SmallDiscrete
            if isinstance(block, DiscreteBlock)
            else import_module("fgdsl.online.small_gaussian").SmallGaussian
        )
        asked = {name: (residual.asked[name], posterior[name]) for name in self.along}
        self.region = solver(residual.factors, asked, block, moved)
        self._fill, self._fields = residual.function(self.region.fills), list(varying.values())

    @np.errstate(all="ignore")
    def advance(self, before: Moment, columns: dict[str, Array]) -> tuple[float, dict[str, Array], Array]:
        arguments = []
        for field in self._fields:
            values = columns[field.name]
            is_checked = type(field) in _REAL and values.dtype is _FLOAT and values.ndim
            arguments.append(values if is_checked else self._decoded(field, values))
        log_constant = self._fill(before.elapsed - before.setting.window, *arguments)
        log_evidence, belief, found = self.region.advance(before.belief)
        return float(log_evidence + log_constant), belief, found

    def _decoded(self, field: fields.Field, values: Array) -> Any:
        """Axes have their exact lengths here, so that what would lengthen one is refused."""
        into = getattr(field, "into", None)
        return field.decode(Column(values), Lengths({into: Extent(into, self._axes[into])} if into else {}))


class Deferred(Posterior):
    """It has the evidence and the plan's answers. Anything else turns it into the posterior of a whole run."""

    converged, iterations, exact = True, 0, True

    def __init__(self, log_evidence: float, source: tuple[Plan, Array, Moment, Batch, Run]) -> None:
        self.log_evidence, self._source, self._given = log_evidence, source, dict[str, Any]()

    def __getitem__(self, name: str) -> Any:
        plan, found, _, batch, _ = self._source
        if name not in plan.along:
            return self._completed()[name]
        if name not in self._given:
            along, place = plan.along[name]
            along = along if place is None else (*along[:place], batch.along, *along[place + 1 :])
            self._given[name] = plan.region.answer(name, found, along)
        return self._given[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._completed(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._completed().__reduce_ex__(protocol)

    def _completed(self) -> Posterior:
        plan, _, before, batch, run = self._source
        whole = run(before.state(), Data.of(batch.given))
        whole.answers |= {name: self[name] for name in plan.along}
        own = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        self.__dict__, self.__class__ = vars(whole) | own, Posterior  # type: ignore[assignment]
        return self
