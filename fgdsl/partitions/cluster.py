"""Partitions that are Dask's. A cluster recomputes what a lost worker held, so no task changes its arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import dask
import dask.array
import numpy as np

from fgdsl.arrays import Shape
from fgdsl.errors import DataError
from fgdsl.partitions.pools import Piece, Task, is_dask, require_rows, rows_of, stretches

ROOM = 0.55  # the share of a cluster's memory that data may fill; Dask spills to disk from 0.6


class _Recipe:
    """A piece that its task reads by itself. The task then goes where the sites are, and no rows are spilled."""

    def __init__(self, piece: Piece) -> None:
        (self.piece,) = dask.optimize(dask.delayed(piece))


class DaskPool:
    """On a cluster, data that fits is computed once and stays on the workers. Other data is read in each pass."""

    def __init__(self, values: Piece, axes: Mapping[str, int]) -> None:
        self._held: list[Any] = []  # a cluster drops what no collection refers to
        client = getattr(dask.base.get_scheduler(), "__self__", None)
        if hasattr(client, "scheduler_info") and _is_too_large(values, client):
            self._cut(values, axes, persist=False)
            recipes = list(map(_Recipe, self.pieces))
            tasks = [key for recipe in recipes for key in recipe.piece.dask]
            if len(tasks) < 3 * len(set(tasks)):  # or else the pieces have too much work in common
                self.pieces = list(map(self.hold, recipes))
                return
        self._cut(values, axes, persist=hasattr(client, "scheduler_info"))

    def _cut(self, values: Piece, axes: Mapping[str, int], persist: bool) -> None:
        def resident(lazy: Piece) -> Piece:
            self._held += (found := dask.persist(*lazy.values()) if persist else lazy.values())
            return dict(zip(lazy, found, strict=True))

        lazy = resident({name: value for name, value in values.items() if is_dask(value)})
        lazy |= {n: v.copy().compute_chunk_sizes() for n, v in lazy.items() if _is_array(v) and np.isnan(v.size)}
        cuts = {name: _lengths(value, axes[name]) for name, value in lazy.items()}
        require_rows({name: sum(cuts[name]) if name in cuts else v.shape[axes[name]] for name, v in values.items()})
        leader = max(lazy, key=lambda name: (not _is_array(lazy[name]), lazy[name].ndim, len(cuts[name])))
        lengths, columns = cuts[leader], {}
        for name, value in (values | lazy).items():
            if name not in lazy:
                columns[name] = [self.hold(rows_of(value, axes[name], rows)) for rows in stretches(lengths)]
            elif _is_array(value):
                chunks = tuple(lengths if axis == axes[name] else -1 for axis in range(value.ndim))
                columns[name] = resident({name: value.rechunk(chunks)})[name].to_delayed().ravel()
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
        calls = zip(tasks, *arguments, strict=True)
        pairs = [dask.delayed(partial(_reading, task), nout=2)(*own) for task, *own in calls]
        held = dask.persist(*(half for pair in pairs for half in pair))
        return list(dask.compute(*held[::2])), list(held[1::2])

    def joined(self, kept: Sequence[Any], key: Any, shapes: Sequence[Shape], dtype: Any, axis: int) -> Any:
        parts = [dask.array.from_delayed(each[key], shape, dtype) for each, shape in zip(kept, shapes, strict=True)]
        return dask.array.concatenate(parts, axis)


def _reading(task: Task, *arguments: Any) -> Any:
    return task(*(each.piece.compute(scheduler="sync") if isinstance(each, _Recipe) else each for each in arguments))


def _is_too_large(values: Piece, client: Any) -> bool:
    """Whether these are arrays of a known size that the cluster neither holds already nor has room for."""
    if not all(map(_is_array, values.values())) or client.futures_of(list(values.values())):
        return False
    limits = [worker["memory_limit"] or np.inf for worker in client.scheduler_info(n_workers=-1)["workers"].values()]
    return sum(value.nbytes for value in values.values()) > ROOM * sum(limits)


def _is_array(value: Any) -> bool:
    return isinstance(value, dask.array.Array)


def _lengths(value: Any, axis: int) -> tuple[int, ...]:
    if _is_array(value):
        return tuple(value.chunks[axis])
    if axis:
        raise DataError("a Dask DataFrame can be partitioned only along its rows")
    return tuple(dask.compute(*map(dask.delayed(len), value.to_delayed())))
