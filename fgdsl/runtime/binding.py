"""From the user's data to the arrays that a generated function takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import Shape
from fgdsl.errors import DataError, closest
from fgdsl.runtime.axes import Axis, Extent, Lengths
from fgdsl.runtime.columns import Column, Data
from fgdsl.runtime.fields import Categories, Field, Observed, Positions, Ragged, Range, Text


def bind(fields: Sequence[Field], axes: Mapping[str, Axis], data: Data) -> tuple[list[Any], Lengths]:
    """The decoded value of each field that is not a `Range`, and the axes' extents."""
    columns, lengths = arranged(fields, axes, data)
    values = [(field, field.decode(columns[field.name], lengths)) for field in fields]
    return [value for field, value in values if not isinstance(field, Range)], lengths


def arranged(fields: Sequence[Field], axes: Mapping[str, Axis], data: Data) -> tuple[dict[str, Column], Lengths]:
    """Each field's column, in the order of its axes."""
    require(data, (field.name for field in fields))
    columns = {field.name: _fitted(field, data[field.name]) for field in fields}
    lengths = Lengths({name: Extent(name, axis) for name, axis in axes.items()})
    if any(column.labelled or column.keyed for column in columns.values()):
        _pool_labels(fields, columns, lengths)
    if any(column.keys for column in columns.values()):
        _pair_indexes(fields, columns, lengths)
    for field in fields:
        column = columns[field.name]
        if column.row_lengths is not None:
            lengths[field.axes[0]].exactly(len(column.row_lengths), f"{field.name} has {len(column.row_lengths)} rows")
            continue
        for number, axis in enumerate(field.axes[: 1 if isinstance(field, Ragged) else None]):
            if (extent := lengths[axis]).labels is not None:
                column = columns[field.name] = _aligned(field, column, number, extent)
            extent.exactly(column.values.shape[number], _Size(field.name, column.values.shape))
    return columns, lengths


class _Size(NamedTuple):
    """A reason that is put into words only for an error."""

    name: str
    shape: Shape

    def __str__(self) -> str:
        return f"{self.name} has " + (f"length {self.shape[0]}" if len(self.shape) == 1 else f"shape {self.shape}")


def require(data: Data, names: Iterable[str]) -> None:
    names = list(names)
    if absent := [name for name in names if name not in data]:
        slip = closest(absent[0], data.names.keys() - set(names))
        hint = f"; the data has {slip!r}" if slip else ""
        raise DataError(f"the model needs {', '.join(absent)}, which the data does not give{hint}")


def refuse_slips(ignored: Sequence[str], open_names: Sequence[str], conditioned: bool) -> None:
    """Nobody gets the prior back by accident. `open_names` are those that the data could have given, and did not."""
    for name in ignored:
        if name in open_names:
            raise DataError(f"this program was compiled for data without {name}; compile the model for this data")
        if meant := closest(name.strip(), open_names, likeness=0.8):
            raise DataError(f"the model does not use {name!r}; did you mean {meant}? If not, remove it from the data")
    if ignored and not conditioned:
        raise DataError(
            f"nothing is observed, and the model does not use {', '.join(map(repr, ignored))}; "
            f"name observations as the model does ({', '.join(open_names[:10])}), or remove the unused data"
        )


def _fitted(field: Field, column: Column) -> Column:
    """Check that a column is of the kind for which the program was compiled."""
    if column.row_lengths is not None and not isinstance(field, Ragged):
        if column.width is None:
            raise DataError(f"the rows of {field.name} differ in length; only subscripts may be ragged")
        dense = np.zeros((len(column.row_lengths), column.width))
        dense[np.repeat(np.arange(len(dense)), column.row_lengths), column.values] = 1
        column = Column(dense)
    if column.rank != len(field.axes):
        raise DataError(
            f"{field.name} has {column.rank} axes, but this program was compiled for {len(field.axes)}; "
            "compile the model for this data"
        )
    if isinstance(field, Observed) and not field.gaps and column.values.dtype.kind in "fO" and column.missing.any():
        raise DataError(
            f"{field.name} has missing values, but this program was compiled for complete data; "
            "compile the model for this data"
        )
    return column


def _pool_labels(fields: Sequence[Field], columns: Mapping[str, Column], lengths: Lengths) -> None:
    for axis, extent in lengths.items():
        subscripts = {
            field.name: columns[field.name]
            for field in fields
            if isinstance(field, Positions | Categories) and field.into == axis and columns[field.name].labelled
        }
        along = [
            list(keys)
            for field in fields
            for name, keys in zip(field.axes, columns[field.name].keys, strict=False)
            if name == axis and (columns[field.name].keyed or (subscripts and not _counted(keys)))
        ]
        if subscripts or along:
            extent.pool(subscripts, along)


def _pair_indexes(fields: Sequence[Field], columns: dict[str, Column], lengths: Lengths) -> None:
    """Along an axis without labels, pandas objects are paired by their indexes, which then label the result."""
    for axis, extent in lengths.items():
        places = ((field.name, number) for field in fields for number, name in enumerate(field.axes) if name == axis)
        indexes = {(name, n): columns[name].keys[n] for name, n in places if n < len(columns[name].keys)}
        named = {place: index for place, index in indexes.items() if not _counted(index)}
        if extent.labels is not None or not named:
            continue
        (leader, _), order = next(iter((indexes if _are_rearranged(*indexes.values()) else named).items()))
        for (name, number), index in indexes.items():
            if not index.equals(order) and _are_rearranged(order, index):
                columns[name] = replace(
                    columns[name], values=np.take(columns[name].values, index.get_indexer(order), number)
                )
            elif not index.equals(order) and not _counted(index) and len(index) == len(order):
                raise DataError(
                    f"{leader} and {name} have different indexes; to pair them by position, use .to_numpy()"
                )
        if extent.chain and order.dtype.kind == "M" and not order.is_monotonic_increasing:
            raise DataError(f"{axis} is a chain, but the dates in the index of {leader} are not in order; sort them")
        subscripts = [field.name for field in fields if isinstance(field, Positions) and field.into == axis]
        if subscripts and order.dtype.kind in "iu" and not _counted(order):
            raise DataError(
                f"{subscripts[0]} holds positions along {axis}, but {leader} has numbers of its own as its index; "
                f"use .to_numpy() for positions, or make {subscripts[0]} a categorical for labels"
            )
        extent.index = order


def own_keys(column: Column, number: int) -> Any:
    """The keys along one of its axes, unless they only count."""
    keys = column.keys[number] if number < len(column.keys) else None
    return None if keys is None or _counted(keys) else keys


def _are_rearranged(first: Any, *others: Any) -> bool:
    return all(first.is_unique and len(other) == len(first) and first.isin(other).all() for other in others)


def _counted(keys: Any) -> bool:
    """Whether this is the index that pandas gives by default."""
    if type(keys).__name__ == "RangeIndex":
        return (keys.start, keys.step) == (0, 1)
    return hasattr(keys, "dtype") and keys.dtype.kind == "i" and np.array_equal(keys, np.arange(len(keys)))


def _aligned(field: Field, column: Column, number: int, extent: Extent) -> Column:
    """The column with its axis `number` in the order of the extent's labels."""
    keys = own_keys(column, number)
    assert extent.labels is not None
    if column.aligned or (extent.positional and keys is None):
        return column
    if keys is None:
        raise DataError(
            f"{field.name} lies along {extent.name}, which has labels ({extent.labels[0]!r}, ...), so its order is "
            "unclear; pass it as a dict or a Series by label"
            + f', or list the states in order, as in {{"{extent.labels[0]}", ...}} after `in`'
            * extent.name.endswith("_states")
        )
    codes = extent.codes(list(keys))
    if (codes < 0).any():
        raise DataError(f"{field.name} has the key {list(keys)[codes.argmin()]!r}, which is no label of {extent.name}")
    counts = np.bincount(codes, minlength=len(extent.labels))
    if counts.max(initial=0) > 1:
        raise DataError(f"{field.name} has the label {extent.labels[counts.argmax()]!r} twice")
    if counts.all():
        return replace(column, values=np.take(column.values, np.argsort(codes), axis=number))
    if not (isinstance(field, Observed) and field.gaps):
        absent = f"{field.name} has no entry for {extent.labels[counts.argmin()]!r}"
        raise DataError(f"{absent}; give None for a missing observation" if isinstance(field, Observed) else absent)
    shape = [*column.values.shape[:number], len(counts), *column.values.shape[number + 1 :]]
    values = np.full(shape, None if column.labelled or isinstance(field, Text) else np.nan)
    values[(slice(None),) * number + (codes,)] = column.values
    return replace(column, values=values)
