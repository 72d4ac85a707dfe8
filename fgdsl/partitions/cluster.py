"""Partitions that are Dask's. A cluster recomputes what a lost worker held, so no task changes its arguments."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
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
        self._known = {name: value for name, value in piece.items() if not dask.is_dask_collection(value)}
        (self.lazy,) = dask.optimize(dask.delayed({name: piece[name] for name in piece.keys() - self._known.keys()}))

    def value(self) -> Piece:
        return self._known | self.lazy.compute(scheduler="sync")


class _Outcome:
    """Of a task. As an argument of another, it stands for what was kept."""

    def __init__(self, task: Task, *arguments: Any) -> None:
        self.report, self._kept = task(*(a.value() if isinstance(a, _Recipe | _Outcome) else a for a in arguments))

    def value(self) -> Any:
        return self._kept

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in self._kept.values())


class DaskPool:
    """On a cluster, data that fits is computed once and stays on the workers. Other data is read in each pass."""

    def __init__(self, values: Piece, axes: Mapping[str, int]) -> None:
        client = getattr(dask.base.get_scheduler(), "__self__", None)
        self._client: Any = client if hasattr(client, "scheduler_info") else None
        self._anchors: list[Any] = []  # a future that lies with each partition
        self._is_resident = False
        if not self._client or _is_too_large(values, self._client):
            self.lengths, pieces = _cut(values, axes)
            recipes = list(map(_Recipe, pieces))
            tasks = [key for recipe in recipes for key in recipe.lazy.dask]
            if len(tasks) < 3 * len(set(tasks)):  # or else the pieces have too much work in common
                self.pieces = list(map(self.hold, recipes))
                return
        values = dask.persist(values)[0]
        self.lengths, pieces = _cut(values, axes)
        self.pieces, self._is_resident = self._resident(pieces), True
        if self._client:
            widest = max(filter(lambda name: is_dask(values[name]), values), key=lambda name: values[name].ndim)
            self._anchors = [piece[widest] for piece in self.pieces]

    def _resident(self, pieces: list[Piece]) -> list[Any]:
        if not self._client:
            return list(dask.compute(*pieces))
        held = iter(self._client.compute([dask.delayed(v, traverse=False) for piece in pieces for v in piece.values()]))
        return [{name: next(held) for name in piece} for piece in pieces]

    def hold(self, value: Any) -> Any:
        return self._client.submit(lambda: value, pure=False) if self._client else value

    def map(self, tasks: Sequence[Task], *arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        if client := self._client:
            outcomes: list[Any] = [None] * len(tasks)
            for home, numbers in self._homes().items():  # left alone, the scheduler would move rows to even out work
                own = ([each[number] for number in numbers] for each in (tasks, *arguments))
                futures = client.map(_Outcome, *own, pure=False, workers=home, allow_other_workers=bool(home))
                for number, future in zip(numbers, futures, strict=True):
                    outcomes[number] = future
            self._anchors = self._anchors if self._is_resident else outcomes
            return client.gather(client.map(attrgetter("report"), outcomes, pure=False)), outcomes
        calls: list[Callable[[], Any]] = [partial(_Outcome, *own) for own in zip(tasks, *arguments, strict=True)]
        outcomes = list(dask.compute(*(dask.delayed(call)() for call in calls)))
        return [outcome.report for outcome in outcomes], outcomes

    def _homes(self) -> dict[str | None, list[int]]:
        """The partitions whose rows, or else whose sites, each worker holds."""
        holders = self._client.who_has(self._anchors) if self._anchors else {}
        homes = defaultdict(list)
        for number in range(len(self.lengths)):
            found = holders.get(self._anchors[number].key) if self._anchors else None
            homes[min(found) if found else None].append(number)
        return homes

    def joined(self, kept: Sequence[Any], key: Any, shapes: Sequence[Shape], dtype: Any, axis: int) -> Any:
        picked = (dask.delayed(_picked)(each, key) for each in kept)
        parts = [dask.array.from_delayed(each, shape, dtype) for each, shape in zip(picked, shapes, strict=True)]
        return dask.array.concatenate(parts, axis)


def _picked(outcome: _Outcome, key: Any) -> Any:
    return outcome.value()[key]


def _cut(values: Piece, axes: Mapping[str, int]) -> tuple[list[int], list[Piece]]:
    """The number of rows in each partition that has any, and its piece."""
    lazy = {name: value for name, value in values.items() if is_dask(value)}
    lazy |= {n: v.copy().compute_chunk_sizes() for n, v in lazy.items() if _is_array(v) and np.isnan(v.size)}
    cuts = {name: _lengths(value, axes[name]) for name, value in lazy.items()}
    require_rows({name: sum(cuts[name]) if name in cuts else v.shape[axes[name]] for name, v in values.items()})
    leader = max(lazy, key=lambda name: (not _is_array(lazy[name]), lazy[name].ndim, len(cuts[name])))
    lengths, columns = cuts[leader], {}
    for name, value in (values | lazy).items():
        if name not in lazy:
            columns[name] = [rows_of(value, axes[name], rows) for rows in stretches(lengths)]
        elif _is_array(value):
            chunks = tuple(lengths if axis == axes[name] else -1 for axis in range(value.ndim))
            columns[name] = value.rechunk(chunks).to_delayed().ravel()
        elif cuts[name] == lengths:
            columns[name] = value.to_delayed()
        else:
            raise DataError(f"{name} and {leader} are partitioned differently; take them from one DataFrame")
    filled = np.flatnonzero(lengths).tolist() or [0]
    return [lengths[n] for n in filled], [{name: column[n] for name, column in columns.items()} for n in filled]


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
