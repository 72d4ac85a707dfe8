"""A stream's state and its next batch, in forms that are quick to make."""

from __future__ import annotations

import math
from collections.abc import Hashable, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import Array
from fgdsl.caching import cached_property
from fgdsl.compiler.semantics.names import Names
from fgdsl.errors import Error
from fgdsl.online.appending import appended
from fgdsl.online.clock import Clock
from fgdsl.online.state import State
from fgdsl.runtime.axes import Along
from fgdsl.runtime.binding import own_keys
from fgdsl.runtime.columns import Column, Data

MOST_NUMBERS = 1024  # under one name in a batch
_SINGLE = (float, int, bool, str, type(None), np.float64, np.float32, np.int64, np.bool_, np.str_)


@dataclass(frozen=True)
class Setting:
    """What stays from batch to batch: all of a state with one block, but its clock, `varying` columns and belief."""

    state: State
    axis: str  # along which the batches are appended
    window: int
    varying: dict[str, int | None]  # the place of that axis in each; None for constants that a batch has replaced

    @classmethod
    def of(cls, state: State, replaced: Set[str] = frozenset()) -> Setting:
        (axis,) = state.growth.axes
        places = {name: axes.index(axis) if axis in axes else None for name, axes in state.along.items()}
        varying = {name: place for name, place in places.items() if place is not None or name in replaced}
        return cls(state, axis, state.growth.window_of(axis), varying)

    @cached_property
    def tails(self) -> dict[str, tuple[slice, ...]]:
        """The part of each appended column that a state keeps."""
        last = slice(-self.window, None) if self.window else slice(0)
        return {name: (*[slice(None)] * axis, last) for name, axis in self.varying.items() if axis is not None}

    def replaced_by(self, data: Data) -> Set[str]:
        """The constants that this data is the first to replace."""
        return (data.names.keys() & self.state.along.keys()) - self.varying.keys()

    def holds_for(self, state: State) -> bool:
        def outline(own: State) -> Any:
            blocks = [(type(b), b.names, b.is_exact, [places.tolist() for places in b.places]) for b in own.blocks]
            return own.along, own.kept, blocks

        return outline(state) == outline(self.state)


class Moment(NamedTuple):
    """A state, as its setting and what varies."""

    setting: Setting
    columns: dict[str, Array]  # perhaps with more than the window
    belief: dict[str, Any]  # fields of the block
    elapsed: int
    clock: Clock | None  # if the steps have labels

    @classmethod
    def of(cls, setting: Setting, state: State) -> Moment:
        clock = state.clocks.get(setting.axis, Clock(setting.axis, 0))
        columns = {name: state.columns[name].values for name in setting.varying}
        return cls(setting, columns, vars(state.blocks[0]), clock.elapsed, clock if clock.recent else None)

    def state(self) -> State:
        tails, state = self.setting.tails, self.setting.state
        columns = {
            name: Column(values[tails[name]]) if name in tails else Column(values, aligned=True)
            for name, values in self.columns.items()
        }
        clocks = {axis: self.clock or Clock(axis, self.elapsed) for axis in state.clocks}
        block = replace(state.blocks[0], **self.belief)
        return replace(state, clocks=clocks, columns=state.columns | columns, blocks=(block,))


class Batch(NamedTuple):
    """It is checked only so far that it is valid if another of its kind was, and its values pass their fields."""

    kind: Hashable  # all that its program, and the shapes in that, depend on
    before: Moment
    given: Any  # a copy of its data
    columns: dict[str, Array]  # all that vary, with its own behind the window
    steps: int
    clock: Clock | None  # after it
    along: Along


def bare(now: Moment, data: Any) -> Batch | None:
    """A dict of small, plain arrays needs little arranging."""
    setting, old, _, elapsed, clock = now
    if type(data) is not dict or clock:
        return None
    kind, given, columns, steps = [], {}, old.copy(), 0
    for name, value in data.items():
        if name not in old or (values := _copied(value)) is None or values.dtype.hasobject != old[name].dtype.hasobject:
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
    return Batch(tuple(kind), now, given, columns, steps, None, Along(setting.axis, None, elapsed))


def arranged(names: Names, now: Moment, data: Data) -> Batch | None:
    """Any small batch whose labels call for no new order, and add nothing to the kept axes."""
    state, axis = now.state(), now.setting.axis
    try:
        if any(data[name].values.size > MOST_NUMBERS for name in data.names if name in state.along):
            return None
        new, assembled, moved = appended(names, state, data)
        given = {name: new[name] for name in new.names if name in state.along or name in names.indices}
    except Error:
        return None
    if not _are_in_order(state, axis, given):
        return None
    if replaced := now.setting.replaced_by(data):
        now = Moment.of(Setting.of(state, replaced | now.columns.keys()), state)
    own = {name: assembled[name].values.copy() for name in now.columns if name in assembled}
    kinds = tuple((name, values.shape, values.dtype.hasobject, _has_gaps(values)) for name, values in own.items())
    if any(gaps is None for *_, gaps in kinds):
        return None
    clock, along = moved.get(axis, (Clock(axis, now.elapsed), Along(axis, None, 0)))
    steps, labelled = clock.elapsed - now.elapsed, clock if clock.recent else None
    copies = Data({}).overlaid({name: replace(column, values=column.values.copy()) for name, column in given.items()})
    return Batch((tuple(new.names), kinds, steps), now, copies, now.columns | own, steps, labelled, along)


def _copied(value: Any) -> Array | None:
    """Its numbers or labels, if they are few and it has nothing else to say."""
    kind = type(value)
    if kind is np.ndarray:
        if value.size > MOST_NUMBERS:
            return None
    elif not (kind in _SINGLE or (kind in (list, tuple) and len(value) <= MOST_NUMBERS)):
        return None
    try:
        values = np.array(value)
    except (TypeError, ValueError):
        return None
    if values.dtype.kind in "fiub":
        return values
    with suppress(Error):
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
            kept = state.kept.get(along)
            if along == axis:
                indexes.append(keys)
            elif own_keys(column, number) is not None and not (kept and list(keys) == (kept.labels or kept.index)):
                return False
    return all(hasattr(index, "equals") and index.equals(indexes[0]) for index in indexes)
