"""Partitions that are Dask's. A cluster recomputes what a lost worker held, so no task changes its arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import dask
import dask.array
import numpy as np

from fgdsl.arrays import Shape
from fgdsl.errors import DataError
from fgdsl.partitions.pools import Piece, Task, is_dask, require_rows, rows_of, stretches


def resident(values: Piece) -> Piece:
    """On a cluster they are computed once, and stay on its workers. Otherwise each sweep reads them anew."""
    scheduler = dask.base.get_scheduler()
    if not type(getattr(scheduler, "__self__", None)).__module__.startswith("distributed"):
        return values
    lazy = {name: value for name, value in values.items() if is_dask(value)}
    return values | dict(zip(lazy, dask.persist(*lazy.values()), strict=True))


class DaskPool:
    def __init__(self, values: Piece, axes: Mapping[str, int]) -> None:
        self._values = values = resident(values)  # a cluster drops what no collection refers to
        values |= {n: v.copy().compute_chunk_sizes() for n, v in values.items() if _is_array(v) and np.isnan(v.size)}
        cuts = {name: _lengths(value, axes[name]) for name, value in values.items() if is_dask(value)}
        leader = max(cuts, key=lambda name: (not _is_array(values[name]), values[name].ndim, len(cuts[name])))
        lengths, columns = cuts[leader], {}
        require_rows({name: sum(cuts[name]) if name in cuts else v.shape[axes[name]] for name, v in values.items()})
        for name, value in values.items():
            if not is_dask(value):
                columns[name] = [self.hold(rows_of(value, axes[name], rows)) for rows in stretches(lengths)]
            elif _is_array(value):
                chunks = [lengths if axis == axes[name] else -1 for axis in range(value.ndim)]
                values |= resident({name: value.rechunk(tuple(chunks))})
                columns[name] = values[name].to_delayed().ravel()
            elif cuts[name] == lengths:
                columns[name] = value.to_delayed()
            else:
                raise DataError(f"{name} and {leader} are partitioned differently; take them from one DataFrame")
        filled = np.flatnonzero(lengths).tolist() or [0]
        self.lengths = [lengths[number] for number in filled]
        self.pieces = [{name: column[number] for name, column in columns.items()} for number in filled]

    def hold(self, value: Any) -> Any:
        return dask.delayed(value, traverse=False).persist()

    def map(self, tasks: Sequence[Task], *arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        pairs = [dask.delayed(task, nout=2)(*own) for task, *own in zip(tasks, *arguments, strict=True)]
        held = dask.persist(*(half for pair in pairs for half in pair))
        return list(dask.compute(*held[::2])), list(held[1::2])

    def joined(self, kept: Sequence[Any], key: Any, shapes: Sequence[Shape], dtype: Any, axis: int) -> Any:
        parts = [dask.array.from_delayed(each[key], shape, dtype) for each, shape in zip(kept, shapes, strict=True)]
        return dask.array.concatenate(parts, axis)


def _is_array(value: Any) -> bool:
    return isinstance(value, dask.array.Array)


def _lengths(value: Any, axis: int) -> tuple[int, ...]:
    if not _is_array(value):
        if axis:
            raise DataError("a Dask DataFrame can be partitioned only along its rows")
        return tuple(dask.compute(*map(dask.delayed(len), value.to_delayed())))
    return tuple(value.chunks[axis])
