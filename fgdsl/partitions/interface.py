"""The outside of a generated function that is run on each partition."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fgdsl.partitions.gathering import Gathering
from fgdsl.partitions.rows import Job, Rows
from fgdsl.partitions.together import Together
from fgdsl.runtime.axes import Axis, Extent
from fgdsl.runtime.columns import Column, Data
from fgdsl.runtime.interface import Interface


class Partitioned(Interface):
    """The data is cut along the axis `rows`, and so are the `local` results. If `apart`, partitions share nothing."""

    def __init__(self, function: Any, rows: str, local: Sequence[str], apart: bool = False, **rest: Any) -> None:
        super().__init__(function, **rest)
        self.rows, self.local, self.apart = rows, local, apart

    def __call__(self, data: Any = None, /, **options: Any) -> Any:
        return self.solve(Data.of(data), options)[0]

    def solve(self, data: Data, options: dict[str, Any]) -> tuple[Any, Data]:
        """The result, and the data with a few rows that span its other axes."""
        self.ignored(data)
        rows, hub = Rows(self, self.rows, data, self.options.but(options)), copy.copy(self)
        hub.fields, hub.axes, hub.function = rows.job.fields, rows.job.axes, partial(self._run, rows)
        none, few = ({name: Data(piece)[name] for name in piece} for piece in (rows.none, rows.witnesses))
        none = {name: replace(column, keys=(), aligned=True) for name, column in none.items()} if self.apart else none
        result = Interface.__call__(hub, data.overlaid(none), **options)
        result.lengths[self.rows], result.observations = Extent(self.rows, Axis(rows.count)), rows.checksums
        count = next(few[name].values.shape[place] for name, place in rows.places.items())
        indices = {field.name: Column(np.arange(count)) for field in self.fields if field not in hub.fields}
        return result, data.overlaid(few | indices)

    def _run(self, rows: Rows, *arguments: Any) -> Any:
        if self.apart:
            return Gathering(rows, [Job.__call__] * len(rows.lengths)).result(self.local)
        share: Any = self.function(*arguments)
        return Together(rows, share).posterior(self.local)


def partitioned(**description: Any) -> Callable[[Any], Partitioned]:
    return lambda function: Partitioned(function, **description)
