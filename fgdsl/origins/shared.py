"""A program's run on partitions, and what its posterior can still do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from fgdsl.arrays import Array
from fgdsl.compiler.graph.partitioning import Partitioning
from fgdsl.compiler.semantics.continuation import growth_of
from fgdsl.errors import DataError, Error, InferenceError, ModelError
from fgdsl.online.state import Legacy
from fgdsl.origins.run import Runnable, RunOrigin
from fgdsl.partitions import pools
from fgdsl.runtime.columns import Data
from fgdsl.runtime.results import Posterior

_WITH_GAPS = "to forecast, append missing observations to the data"

P = TypeVar("P", bound=Runnable)


def partitioned(program: P, values: Mapping[str, Any], twin: Callable[..., P]) -> P:
    """Along the first axis that the model allows. Memory maps that it cannot cut are arrays like any other."""
    refusals = []
    axes = {field.name: field.axes for field in program.interface.fields if field.name in values}
    for rows in pools.cut_axes(values, axes):
        try:
            return twin(rows=rows, enumerated=())
        except ModelError as error:
            refusals.append(error)
    if refusals and any(map(pools.is_dask, values.values())):
        raise refusals[0]
    return program


def run_partitioned(program: Any, data: Data, options: dict[str, Any]) -> Any:
    try:
        result, few = program.interface.solve(data, options)
    except (DataError, InferenceError):
        if any(map(pools.is_dask, (values := pools.spread(data)).values())):
            raise
        # Nobody asked for partitions of a memory map, so their limits must not refuse it. A true fault recurs here.
        return program.run(data.overlaid({name: data[name] for name in values}), **options)
    if isinstance(result, Posterior):
        result.origin = SharedOrigin(program, few)
    return result


class SharedOrigin(RunOrigin):
    """That of a run on partitions. It has their shared unknowns, and as its data a few of their rows."""

    def sample(self, posterior: Posterior, count: int, rng: Any, query: Sequence[str] | None) -> dict[str, Array]:
        local = self._partitioning("sample").local
        shared = [name for name in posterior if name not in local]
        if asked := local.intersection(query or ()):
            raise Error(f"sample draws what the partitions share, and {min(asked)} stays with them")
        return super().sample(posterior, count, rng, shared if query is None else query)

    def legacy(self, posterior: Posterior) -> Legacy:
        rows, growth = self._partitioning("predict").rows, growth_of(self.program.compiled.model)
        if growth.axes != {rows}:
            raise Error(f"predict can only add rows along {rows} after a run on partitions; {_WITH_GAPS}")
        return super().legacy(posterior)

    def _partitioning(self, call: str) -> Partitioning:
        cut = self.program.compiled.partitioning
        assert cut
        if cut.apart:
            raise Error(f"{call} needs the rows, which stay with their partitions; {_WITH_GAPS}")
        return cut
