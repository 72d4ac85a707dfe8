"""New data, checked against a state and put behind what it keeps of the old."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.syntax.tree import Subscript, split
from fgdsl.errors import DataError, Place
from fgdsl.online.clock import Clock
from fgdsl.online.state import State
from fgdsl.runtime.axes import Along, Axis, whole
from fgdsl.runtime.binding import own_keys, refuse_slips
from fgdsl.runtime.columns import Column, Data
from fgdsl.runtime.fields import Positions
from fgdsl.runtime.interface import Interface


def appended(names: Names, state: State, new: Data) -> tuple[Data, Data, dict[str, tuple[Clock, Along]]]:
    """The new data in the old order, the same behind the old window, and each clock after it with its new steps."""
    new = _in_order(names, state, as_rows(names, new))
    steps = {axis: _steps(state, new, axis) for axis in state.clocks}
    moved = {axis: clock.advanced(steps[axis], _labels(state, new, axis)) for axis, clock in state.clocks.items()}
    return new, _assembled(names, state, new, steps), moved


def as_rows(names: Names, batch: Data) -> Data:
    """A single value, for a name that the model subscripts, is one row."""
    scalars = [n for n in batch.names if (n in names.inputs or n in names.definitions) and not batch[n].rank]
    if not scalars:
        return batch
    nodes = (node for s in names.statements for node in (s.target, *s.arguments.values()) if node)
    plated = {split(part)[0] for node in nodes for part in node.walk() if isinstance(part, Subscript)}
    return batch.overlaid({n: replace(batch[n], values=batch[n].values[None]) for n in scalars if n in plated})


def _in_order(names: Names, state: State, new: Data) -> Data:
    """The new data, checked against the old, and in its order along the kept axes."""
    columns = {name: new[name] for name in new.names if name in state.along}
    if not columns and not any(name in names.indices or name in names.definitions for name in new.names):
        raise DataError(f"the new data gives none of {', '.join([*state.along, *sorted(state.growth.axes)])}")
    for name in state.along.keys() & names.definitions.keys() - columns.keys() if not state.growth.axes else ():
        if any(axis in new or _along(state, new, axis) for axis in state.along[name][:1]):
            raise DataError(
                f"the model has {name} as one vector; to predict new rows, write it with an index, {name}[i]"
            )
    for name, column in columns.items():
        axes = state.along[name]
        if column.rank != len(axes):
            raise DataError(f"{name} had {len(axes)} axes, and now has {column.rank}; give even one row as a list")
        for number, axis in enumerate(axes):
            if axis not in state.kept or (keys := own_keys(column, number)) is None:
                continue
            kept = state.kept[axis]
            if kept.labels and state.growth.time not in axes:
                continue  # binding orders it, among labels that may be new
            if column.keyed and not kept.labels:
                raise DataError(f"{name} is a dict, but {axis} had no labels before; give it as it was given then")
            if (order := kept.labels or kept.index) and list(keys) != order:
                columns[name] = column = _rearranged(column, number, order, name)
    return new.overlaid(columns)


def _rearranged(column: Column, number: int, order: list[Any], name: str) -> Column:
    keys = column.keys[number]
    places = {key: place for place, key in enumerate(keys)}
    if not len(keys) == len(places) == len(order) or places.keys() != set(order):
        raise DataError(
            f"{name} has the labels {list(keys)[:10]}, where it had {order[:10]}; to go by position, use .to_numpy()"
        )
    taken = [places[key] for key in order]
    keys = (*column.keys[:number], order if column.keyed else keys[taken], *column.keys[number + 1 :])
    return replace(column, values=np.take(column.values, taken, number), keys=keys)


def _assembled(names: Names, state: State, new: Data, steps: Mapping[str, int]) -> Data:
    """The old constants and the new data, behind the old window."""
    growth, time = state.growth, state.growth.time
    used = {*names.inputs, *names.defaults, *names.definitions, *growth.rows}
    columns = {name: new[name] for name in new.names if name in used}
    has_rows = any(axis in growth.rows for name in new.names for axis in state.along.get(name, [name]))
    for name, old in state.columns.items():
        axes = state.along[name]
        if time and time in axes and (name in new or name in growth.lagged):
            number = axes.index(time)
            shape = (*old.values.shape[:number], steps[time], *old.values.shape[number + 1 :])
            rows = new[name] if name in new else Column(np.full(shape, None if old.labelled else np.nan))
            columns[name] = _behind(old, rows, number, name)
        elif name not in new and (growth.axes.isdisjoint(axes) or (not has_rows and time not in axes)):
            columns[name] = old
    for name in new.names.keys() & names.definitions.keys() - state.columns.keys() if time else ():
        raise DataError(f"{name} was not observed before; give it from the start, with None where it is missing")
    sized = {axis for name in columns for axis in (*state.along.get(name, ()), state.into.get(name))}
    for axis in state.kept.keys() & names.indices.keys() - sized - new.names.keys():
        columns[axis] = Column(np.array(state.kept[axis].length))
    for name, axis in growth.indices.items():  # given a column, an index counts from its axis's origin
        columns[name] = Column(np.arange(growth.window_of(axis) + steps[axis]))
    refuse_slips(
        unused(names, state, new), [name for name in names.definitions if name not in columns], conditioned=True
    )
    data = Data({}).overlaid(columns)
    data.detach(columns)
    return data


def unused(names: Names, state: State, new: Data) -> list[str]:
    known = (names.inputs, names.defaults, names.definitions, names.indices, state.growth.rows)
    return [name for name in new.names if not any(name in each for each in known)]


def _along(state: State, new: Data, axis: str) -> list[tuple[Column, int]]:
    """The new columns that lie along an axis, with its place among their own."""
    return [(new[name], axes.index(axis)) for name, axes in state.along.items() if name in new and axis in axes]


def _ranges(state: State, new: Data, axis: str) -> list[Column]:
    """The new sizes and columns under the names of its indices."""
    return [new[name] for name, own in state.growth.indices.items() if own == axis and name in new]


def _steps(state: State, new: Data, axis: str) -> int:
    lengths = [c.values.shape[n] if c.row_lengths is None else len(c.row_lengths) for c, n in _along(state, new, axis)]
    for column in _ranges(state, new, axis):
        if column.rank > 1 or (column.labelled and not column.rank):
            raise DataError(f"{axis} is an index, so the data's {axis} must be a number of steps, or their labels")
        lengths.append(len(column.values) if column.rank else whole(column.values[()], axis))
    if len(set(lengths)) > 1:
        raise DataError(f"the new data has both {min(lengths)} and {max(lengths)} steps along {axis}")
    return next(iter(lengths), 0)


def _labels(state: State, new: Data, axis: str) -> list[Any] | None:
    """Of the new steps: a column under the index's name, or else the index of pandas data."""
    indexes = [list(keys) for column, n in _along(state, new, axis) if (keys := own_keys(column, n)) is not None]
    if any(index != indexes[0] for index in indexes):
        raise DataError(f"the new data has different indexes along {axis}; to pair them by position, use .to_numpy()")
    clock = state.clocks[axis]
    for column in (column for column in _ranges(state, new, axis) if column.rank):
        labels = [int(each) if isinstance(each, float) and each % 1 == 0 else each for each in column.values.tolist()]
        counted = list(range(clock.elapsed, clock.elapsed + len(labels)))
        if not (clock.recent or column.labelled or labels == counted):
            raise DataError(
                f"{axis} had no labels, so it goes on with {clock.elapsed}, {clock.elapsed + 1}, ...; "
                f"give every step from there, or their number as {axis}"
            )
        return labels
    return next(iter(indexes), None)


@contextmanager
def within_batch(state: State) -> Iterator[None]:
    """The elements that an error names are counted from the start of the new data."""

    def counted(place: Place) -> Place:
        windows = map(state.growth.window_of, state.along.get(place.name, ()))
        return Place(place.name, tuple(n - next(windows, 0) for n in place.position))

    try:
        yield
    except DataError as error:
        raise error.moved(counted) from None


def _behind(old: Column, new: Column, axis: int, name: str) -> Column:
    values = new.values
    if old.labelled != new.labelled:  # as when a batch is wholly missing
        none: Any = None
        old, values = Column(np.where(old.missing, none, old.values)), np.where(new.missing, none, values)
    try:
        return Column(np.concatenate([old.values, values], axis))
    except ValueError:
        raise DataError(f"{name} has shape {new.values.shape}, which does not go on from its earlier rows") from None


def axes_after(interface: Interface, state: State, data: Data, new: Data, carried: set[str]) -> dict[str, Axis]:
    """Known labels keep their places, and new ones follow them. Beliefs lie along the `carried` axes."""
    axes = dict(interface.axes)
    subscripts = {field.name: field.into for field in interface.fields if isinstance(field, Positions)}
    for name in subscripts.keys() & new.names.keys() & state.columns.keys():
        had_labels = state.columns[name].labelled
        if new[name].labelled != had_labels and not new[name].missing.all():
            old, given = ("labels", "numbers") if had_labels else ("positions", "labels")
            raise DataError(f"{name} held {old} before, and now holds {given}; give it as it was given then")
    for name in axes.keys() & state.kept.keys():
        length, labels = state.kept[name].length, state.kept[name].labels
        into = [data[each] for each, axis in state.into.items() if axis == name and each in data]
        axes[name] = replace(axes[name], at_least=length, index=state.kept[name].index)
        if labels is not None and axes[name].labels is None:
            strangers = {label for column in into if column.labelled for label in column.values.flat} - {*labels, None}
            labels = [*labels, *sorted(strangers, key=str)]
            if axes[name].chain and strangers and labels != sorted(labels):
                raise DataError(f"{name} is a chain, so new labels must come after {labels[length - 1]!r}")
            for each in (each for each in data.names if strangers and name in state.along.get(each, ())):
                if each not in new:
                    raise DataError(f"{each} has no entry for {labels[length]!r}; give {each} again, for all labels")
            axes[name] = replace(axes[name], labels=tuple(labels), at_least=len(labels))
        elif labels is None and name in subscripts.values():
            length += whole(new[name].values[()], name) if name in new else 0
            tops = [int(np.nanmax(column.values, initial=0)) + 1 for column in into if not column.labelled]
            sizes = [column.values.shape[n] for column, n in _along(state, new, name) if column.row_lengths is None]
            now = max([length, *tops, *sizes])
            axes[name] = replace(
                axes[name], at_least=now, index=axes[name].index if now == state.kept[name].length else None
            )
        elif name in carried:
            for column, number in _along(state, new, name):
                if column.row_lengths is None and (now := column.values.shape[number]) != length:
                    raise DataError(f"the new data has length {now} along {name}, where it had {length}")
        elif _along(state, new, name):
            axes[name] = replace(axes[name], at_least=interface.axes[name].at_least)
    for name, clock in state.clocks.items():
        axes[name] = replace(axes[name], origin=clock.elapsed - state.growth.window_of(name))
    return axes
