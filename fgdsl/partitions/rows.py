"""The data of one run in partitions, with the axes on which they all agree and a sample of their rows."""

from __future__ import annotations

import math
import operator
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from fgdsl.errors import DataError, Error, InferenceError, Place
from fgdsl.partitions.pools import DiskPool, Kept, Piece, Pool, Task, is_dask, rows_of, stretches
from fgdsl.runtime import binding
from fgdsl.runtime.axes import Axis, Lengths
from fgdsl.runtime.columns import Column, Data
from fgdsl.runtime.fields import Binary, Categories, Field, Observed, Positions, Range
from fgdsl.runtime.interface import Interface
from fgdsl.runtime.options import Options

SAMPLE_ROWS, SAMPLE_NUMBERS = 20_000, 1 << 19  # at most, in the sample on which a run finds its start


@dataclass(frozen=True)
class Job:
    """A generated function, and all that it takes but the rows."""

    function: Callable[..., Any]
    fields: Sequence[Field]
    axes: Mapping[str, Axis]
    constants: Mapping[str, Column]
    options: Options
    axis: str

    def data(self, piece: Piece) -> Data:
        return Data(piece).overlaid(self.constants)

    def bind(self, piece: Piece, first: int = 0) -> tuple[list[Any], Lengths]:
        axes = {**self.axes, self.axis: replace(self.axes[self.axis], origin=first)}
        return binding.bind(self.fields, axes, self.data(piece))

    def counted_from(self, first: int, place: Place) -> Place:
        """A place in a partition, as one in all the data."""
        axes = next((field.axes for field in self.fields if field.name == place.name), ())
        shifts = (first * (axis == self.axis) for axis in (*axes, *[""] * len(place.position)))
        return Place(place.name, tuple(map(operator.add, place.position, shifts)))

    def __call__(self, piece: Piece, first: int = 0) -> Any:
        arrays, lengths = self.bind(piece, first)
        return self.function(*arrays, lengths, self.options)


class Rows:
    """Pieces: `none` has no rows, `sample` has `sampled` at random, and `witnesses` a few that span the other axes."""

    def __init__(self, interface: Interface, axis: str, data: Data, options: Options) -> None:
        ranges = [field for field in interface.fields if isinstance(field, Range) and field.of == axis]
        fields = [field for field in interface.fields if field not in ranges]
        binding.require(data, (field.name for field in fields))
        self.places = {field.name: field.axes.index(axis) for field in fields if axis in field.axes}
        values = {field.name: _sliceable(data, field) for field in fields if field.name in self.places}
        constants = {field.name: data[field.name] for field in fields if field.name not in self.places}
        kind = import_module("fgdsl.partitions.cluster").DaskPool if any(map(is_dask, values.values())) else DiskPool
        self.pool: Pool = kind(values, self.places)
        self.lengths, self.count = self.pool.lengths, sum(self.pool.lengths)
        for name in (field.name for field in ranges if field.name in data and np.isscalar(data.raw(field.name))):
            if data.raw(name) != self.count:
                raise DataError(f"{name} is {data.raw(name)}, but the data has {self.count:,} rows")

        self.job = Job(interface.function, fields, interface.axes, constants, replace(options, progress=False), axis)
        self._job = self.pool.hold(self.job)
        width = sum(_width(value, self.places[name]) for name, value in values.items())
        share = min(SAMPLE_ROWS, SAMPLE_NUMBERS // max(width, 1)) / max(self.count, 1)
        samples, witnesses, checksums = zip(*self.each(partial(_survey, self.places, share))[0], strict=True)
        self.checksums = {name: np.array([sum(each[name] for each in checksums) % 2**52]) for name in checksums[0]}
        self.sample = self._stacked(samples)
        self.sampled = next(self.sample[name].shape[place] for name, place in self.places.items())
        self.none = _taken(self.sample, self.places, np.arange(0))
        self.witnesses = self._stacked(witnesses)
        self.job = replace(self.job, axes=self._agreed(self.witnesses))
        self._job = self.pool.hold(self.job)

    def each(self, task: Task | Sequence[Task], *kept: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Call `task(job, piece, first row, *kept)` on each partition. Gives the reports, and what is kept."""
        tasks = [task] * len(self.lengths) if callable(task) else task
        tasks = [partial(_guarded, own, rows.start) for own, rows in zip(tasks, stretches(self.lengths), strict=True)]
        reports, left = self.pool.map(tasks, [self._job] * len(tasks), self.pool.pieces, *kept)
        if errors := [report for report in reports if isinstance(report, Exception)]:
            raise errors[0]
        return reports, left

    def _stacked(self, pieces: Sequence[Piece]) -> Piece:
        return {name: _stacked([piece[name] for piece in pieces], place) for name, place in self.places.items()}

    def _agreed(self, witnesses: Piece) -> dict[str, Axis]:
        """The axes, with the length and labels that all the rows give to those which they subscript."""
        try:
            lengths = self.job.bind(witnesses)[1]
        except DataError:
            self.each(_check)  # so that the error names a row of the data, if it can
            raise
        axes = dict(self.job.axes)
        for field in self.job.fields:
            if isinstance(field, Positions | Categories) and field.name in self.places:
                extent = lengths[field.into]
                labels = tuple(extent.labels) if extent.labels else None
                axes[field.into] = replace(axes[field.into], at_least=extent.length, labels=labels)
        return axes


def _sliceable(data: Data, field: Field) -> Any:
    value = data.raw(field.name)
    if not (is_dask(value) or hasattr(value, "iloc") or type(value) is np.memmap):
        if data[field.name].keyed or data[field.name].row_lengths is not None:
            raise DataError(f"{field.name} is cut into partitions, so it must be an array, not a dict or ragged rows")
        value = (column := data[field.name]).values
        if column.categories is not None:
            value = import_module("pandas").Categorical(value, column.categories, column.ordered)
    if value.ndim != len(field.axes):
        raise DataError(f"{field.name} has {value.ndim} axes, but this program was compiled for {len(field.axes)}")
    return value


def _stacked(parts: list[Any], place: int) -> Any:
    if isinstance(parts[0], np.ndarray):
        return (np.ma if isinstance(parts[0], np.ma.MaskedArray) else np).concatenate(parts, place)
    pandas = import_module("pandas")
    if all(isinstance(getattr(part, "dtype", None), pandas.CategoricalDtype) for part in parts):
        try:
            return pandas.api.types.union_categoricals(parts)
        except TypeError as error:
            raise DataError(f"the partitions' categories cannot be joined: {error}") from None
    return pandas.concat(parts, axis=place, ignore_index=True)


def _width(value: Any, place: int) -> int:
    return math.prod(length for axis, length in enumerate(value.shape) if axis != place)


def located(message: str, first: int) -> str:
    return f"{message} (in the partition whose row 0 is row {first:,} of the data)" if first else message


def _guarded(task: Task, first: int, job: Job, piece: Piece, *kept: Kept) -> tuple[Any, Kept]:
    """A refusal travels as the report, so that no worker logs it as a failure."""
    try:
        with np.errstate(all="ignore"):
            return task(job, piece, first, *kept)
    except (DataError, InferenceError) as error:
        if isinstance(error, DataError) and any(isinstance(each, Place) for each in error.args):
            return error.moved(partial(job.counted_from, first)), {}
        return type(error)(located(str(error), first)), {}
    except (Error, np.linalg.LinAlgError) as error:
        return error, {}


def _check(job: Job, piece: Piece, first: int) -> tuple[None, Kept]:
    job.bind(piece, first)
    return None, {}


def _survey(places: Mapping[str, int], share: float, job: Job, piece: Piece, first: int) -> tuple[Any, Kept]:
    """A share of the rows at random, with one for each observed state; witnesses of the axes; and checksums."""
    count, data = next(piece[name].shape[place] for name, place in places.items()), Data(piece)
    fields = [field for field in job.fields if field.name in places]
    chosen = np.random.default_rng(first).choice(count, min(math.ceil(share * count), count), replace=False)
    states, subscripts = (
        {row for f in fields if isinstance(f, kind) for row in _witnesses(f.name, data[f.name], places[f.name])}
        for kind in (Categories | Binary, Positions)
    )
    rows = (
        np.array(sorted(each), int)
        for each in (states.union(chosen.tolist()), states.union(subscripts, chosen[:1].tolist()))
    )
    checksums = {field.name: _checksum(data[field.name]) for field in fields if isinstance(field, Observed)}
    return (*(_taken(piece, places, each) for each in rows), checksums), {}


def _witnesses(name: str, column: Column, place: int) -> list[int]:
    """A row for each distinct value."""
    if column.row_lengths is not None:
        raise DataError(f"the rows of {name} differ in length, which partitions do not take")
    cells = np.moveaxis(column.values, place, 0)
    if column.labelled:
        found = np.array(list(dict(zip(cells.flat, range(cells.size), strict=True)).values()), int)
    else:
        found = np.unique(cells, return_index=True)[1]
    return (found // math.prod(cells.shape[1:])).tolist()


def _checksum(column: Column) -> int:
    """Checksums add up to that of all the observations, however they are partitioned."""
    seen = column.values[~column.missing]
    if column.labelled:
        return sum(count * zlib.crc32(repr(label).encode()) for label, count in Counter(seen.tolist()).items())
    bits = (seen.astype(float) + 0.0).view(np.uint64)
    return len(seen) + int((bits ^ (bits >> 40)).sum())


def _taken(piece: Piece, places: Mapping[str, int], rows: Any) -> Piece:
    return {name: rows_of(value, places[name], rows) for name, value in piece.items()}
