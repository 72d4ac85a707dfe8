"""One sweep of a program over one partition."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fgdsl.arrays import Floats
from fgdsl.fitting import points
from fgdsl.fitting.grid import Scalar
from fgdsl.fitting.starts import Start
from fgdsl.fitting.sweep import Prior, Problem, State, Sweep
from fgdsl.partitions.pools import Kept, Piece
from fgdsl.partitions.rows import Job
from fgdsl.partitions.sites import Joint, Shared, Site, Sites
from fgdsl.regions.gaussian.linear import Linear
from fgdsl.regions.gaussian.plan import Plan
from fgdsl.runtime.options import Options
from fgdsl.tracing import Flow, Source, Statistic


@dataclass
class Share:
    """What a partitioned program returns in place of calling `fit`: the arguments, for one partition's rows."""

    given: Callable[..., Iterator[Any]]
    options: Options
    learned: Sequence[points.Point] = ()
    priors: Sequence[Prior] = ()
    grid: Sequence[Scalar] = ()
    gates: Sequence[str] = ()
    variational: bool = False


class Order(NamedTuple):
    """What travels to a partition."""

    state: State
    rests: Mapping[str, Sites]  # by region
    start: Start | None = None
    resident: frozenset[str] = frozenset()  # the ties whose summaries have an entry for each row, and stay there
    tol: float = 0.0  # of the partition's own loops, where they need not reach that of the run


class Report(NamedTuple):
    """What travels back. All but `changes` add up over the partitions."""

    objective: float
    flows: dict[tuple[str, Statistic], Flow]  # to the parameters
    summaries: dict[str, Sequence[Floats]]  # of the ties
    changes: dict[str, Site]
    converged: bool


class Visit(Sweep):
    """It goes on from the EP sites in `kept`, and from the resident summaries in `recalled`."""

    def __init__(self, share: Share, order: Order, kept: Kept | None = None, recalled: Kept | None = None) -> None:
        gridded = [axis.name for axis in share.grid]
        options = replace(share.options, tol=max(share.options.tol, order.tol))
        problem = Problem(share.given, options, share.learned, share.priors, gridded, share.variational)
        for (loop, part), sites in (kept or {}).items():
            if part == "sites":
                problem.memory[loop][part] = sites
        self._order, self._recalled = order, recalled or {}
        super().__init__(problem, order.state, order.start)

    def recall(self, key: str) -> tuple[Floats, ...]:
        return tuple(array for (tie, _), array in self._recalled.items() if tie == key) or super().recall(key)

    def shared(self, key: str, *arrays: Linear) -> Shared:
        """Generated code calls it for each region that reaches across the partitions."""
        return Shared(key, arrays, self._order.rests.get(key))

    def joints(self) -> dict[str, Joint]:
        return {each.key: each.joint(*solved) for each, solved in self._seeds if isinstance(each, Shared)}

    def has_local_reals(self) -> bool:
        """At the hub, where they have no elements."""
        plans = (memory["plan"] for memory in self.memory.values() if isinstance(memory.get("plan"), Plan))
        return any(not variable.size for plan in plans for variable in plan.form.variables)

    def report(self) -> Report:
        found = sources(self).items()
        return Report(
            self.objective,
            {(name, s): flow for name, source in found for s, flow in source.messages(self.flows).items()},
            {key: arrays for key, arrays in self._seeds if isinstance(key, str) and key not in self._order.resident},
            {each.key: each.change(*solved) for each, solved in self._seeds if isinstance(each, Shared)},
            all(memory.get("converged", True) for memory in self.memory.values()),
        )

    def kept(self) -> Kept:
        sites = {(loop, "sites"): memory["sites"] for loop, memory in self.memory.items() if "sites" in memory}
        resident = (pair for pair in self._seeds if isinstance(pair[0], str) and pair[0] in self._order.resident)
        return sites | {(key, number): array for key, arrays in resident for number, array in enumerate(arrays)}


def sources(sweep: Sweep) -> dict[str, Source]:
    """The parameters, at which messages arrive."""
    return sweep.traced | {name: belief.source for name, belief in sweep.beliefs.items()}


def visit(order: Order, job: Job, piece: Piece, first: int, *kept: Kept | None) -> tuple[Report, Kept]:
    sweep = Visit(job(piece, first), order, *kept)
    return sweep.report(), sweep.kept()
