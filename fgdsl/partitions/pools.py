"""Where partitions lie, and how a function is run on each."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np

from fgdsl.arrays import Array, Shape
from fgdsl.errors import DataError
from fgdsl.runtime.columns import Data

LARGE = 1 << 28  # bytes of memory-mapped data, from which on it is run in partitions
PARTITION = 1 << 25  # bytes in each
MOST_ROWS = 1 << 18

Piece = dict[str, Any]  # one partition's rows of each name
Kept = dict[Any, Array]  # what a function leaves with a partition
Task = Callable[..., tuple[Any, Kept]]  # gives a small report, too


class Pool(Protocol):
    """`lengths` counts each partition's rows. `pieces`, and whatever is held or kept, serve only as arguments."""

    lengths: list[int]
    pieces: list[Any]

    def hold(self, value: Any) -> Any:
        """An argument that many calls share."""

    def map(self, tasks: Sequence[Task], *arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Each partition's report, and what it keeps."""

    def joined(self, kept: Sequence[Any], key: Any, shapes: Sequence[Shape], dtype: Any, axis: int) -> Any:
        """One array of those that the partitions keep under a key."""


def is_dask(value: Any) -> bool:
    return hasattr(type(value), "to_delayed")


def spread(data: Data) -> dict[str, Any]:
    """The values that are not to be read into memory at once."""
    if is_dask(data.source):
        return {name: data.raw(name) for name in data.names}
    if not isinstance(data.source, dict):
        return {}
    found = {str(name): value for name, value in data.source.items() if type(value) is np.memmap or is_dask(value)}
    return found if any(map(is_dask, found.values())) or sum(each.nbytes for each in found.values()) > LARGE else {}


def outlined(data: Data, observed: Any) -> Data:
    """With a stand-in for each value that is spread: one of its rank, which has a gap if an `observed` one has."""
    if not (values := spread(data)):
        return data
    gaps = {name: _has_gaps(value) for name, value in values.items() if name in observed}
    return data.including({n: np.full((1,) * each.ndim, np.nan if gaps.get(n) else 0.0) for n, each in values.items()})


def cut_axes(values: Mapping[str, Any], axes: Mapping[str, Sequence[str]]) -> list[str]:
    """The axes along which the values could be partitioned, the likeliest first."""
    cuts: dict[str, int] = {}
    for name, own in axes.items():
        value = values[name]
        counts = getattr(value, "numblocks", None) or [getattr(value, "npartitions", None) or value.nbytes]
        for axis, count in zip(own, counts, strict=False):
            cuts[axis] = max(cuts.get(axis, 0), count)
    ordered = sorted(cuts, key=lambda axis: -cuts[axis])
    return [axis for axis in ordered if cuts[axis] > 1]


def _has_gaps(value: Any) -> bool:
    def within(piece: Any) -> bool:
        return bool(Data({"": piece})[""].missing.any())

    if is_dask(value):
        import dask

        return any(dask.compute(*map(dask.delayed(within), np.ravel(np.array(value.to_delayed(), object)))))
    return any(map(within, np.array_split(np.atleast_1d(value), 1 + value.nbytes // PARTITION)))


def rows_of(value: Any, axis: int, rows: Any) -> Any:
    value = np.asarray(value) if isinstance(value, np.memmap) else getattr(value, "iloc", value)
    return value[(*[slice(None)] * axis, rows)]


def require_rows(counts: Mapping[str, int]) -> int:
    """The number of rows, which all names must have."""
    leader, rows = next(iter(counts.items()))
    if name := next((name for name, own in counts.items() if own != rows), None):
        raise DataError(f"{name} has {counts[name]:,} rows, but {leader} has {rows:,}")
    return rows


def stretches(lengths: Sequence[int]) -> Iterator[slice]:
    return (slice(*ends) for ends in pairwise(accumulate(lengths, initial=0)))


class DiskPool:
    """One partition after the other, in this process. What they keep lies in temporary files."""

    def __init__(self, values: Piece, axes: Mapping[str, int]) -> None:
        rows = require_rows({name: value.shape[axes[name]] for name, value in values.items()})
        size = 8 * sum(math.prod(value.shape) for value in values.values())
        count = max(min(max(math.ceil(size / PARTITION), math.ceil(rows / MOST_ROWS)), rows), 1)
        self.lengths = [(rows + number) // count for number in range(count)]
        self.pieces = [
            {name: rows_of(value, axes[name], stretch) for name, value in values.items()}
            for stretch in stretches(self.lengths)
        ]

    def hold(self, value: Any) -> Any:
        return value

    def map(self, tasks: Sequence[Task], *arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        reports, places = [], list[dict[Any, Any]]()
        with tempfile.TemporaryFile() as file:
            for task, *own in zip(tasks, *arguments, strict=True):
                report, kept = task(*own)
                reports.append(report)
                places.append({})
                for key, array in kept.items():
                    places[-1][key] = array.shape, array.dtype, file.tell()
                    file.write(array.tobytes() + bytes(-array.nbytes % 8))
            file.write(bytes(8))  # an empty file cannot be mapped
            stored = np.memmap(file, mode="r")
        return reports, [{key: np.ndarray(s, t, stored, at) for key, (s, t, at) in own.items()} for own in places]

    def joined(self, kept: Sequence[Any], key: Any, shapes: Sequence[Shape], dtype: Any, axis: int) -> Any:
        shape = (*shapes[0][:axis], sum(each[axis] for each in shapes), *shapes[0][axis + 1 :])
        with tempfile.TemporaryFile() as file:
            whole = np.memmap(file, dtype, "w+", shape=shape)
        return np.concatenate([each[key] for each in kept], axis, out=whole)
