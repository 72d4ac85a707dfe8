"""Rounds in which all partitions revise their sites at once, until they agree on the shared unknowns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fgdsl.errors import InferenceError
from fgdsl.fitting.starts import Start
from fgdsl.fitting.sweep import State
from fgdsl.partitions.pools import Task
from fgdsl.partitions.sites import Site, Sites
from fgdsl.partitions.visit import Order, Report, Share, Visit, visit
from fgdsl.runtime.ep.steps import remaining_error
from fgdsl.runtime.options import Options
from fgdsl.tracing import Flow

LEAST_SHARE = 1 / 64
CAUTION = 1e-3  # the least share of a step that is taken to be left

Each = Callable[[Sequence[Task], Sequence[Any], Sequence[Any]], tuple[list[Report], list[Any]]]


@dataclass(frozen=True)
class Agreement:
    """The report of all rows together, and the sites after it."""

    exchange: Exchange
    report: Report
    state: State
    sites: dict[str, Sites]
    rounds: int
    recalled: Sequence[Any]  # each partition's resident summaries, before the sweep
    resident: Sequence[Any] | None  # and after it, if there are any

    def hub(self) -> Visit:
        return _hub(self.exchange.share, self.state, self.sites)

    def orders(self, tol: float) -> list[Order]:
        return _orders(Order(self.state, self.sites, tol=tol), len(self.recalled))


class _Round(NamedTuple):
    sites: dict[str, Sites]
    changes: dict[str, Site]
    report: Report
    kept: list[Any]
    has_resident: bool
    refusal: InferenceError | None

    def moved(self, share: float) -> dict[str, Sites]:
        return {key: self.sites[key].plus(change, share) for key, change in self.changes.items()}


class Exchange:
    """`each` runs a task on each of `count` partitions. `sites` and `kept` carry over from one sweep to the next."""

    def __init__(self, hub: Share, each: Each, count: int, tick: Callable[[], None] = lambda: None) -> None:
        self.share, self._each, self._count, self._tick = hub, each, count, tick
        self.sites: dict[str, Sites] = {}
        self.kept: list[Any] = [None] * count

    def agree(
        self, state: State, recalled: Sequence[Any] | None, options: Options, start: Start | None, is_last: bool = False
    ) -> Agreement:
        """If it `is_last`, no messages to parameters are needed, and the last step need not itself be small."""
        sites, kept, steps = self.sites or self._weak(state), self.kept, list[float]()
        share, retreat, converged = 1 - (options.damping or 0), None, False
        recalled = recalled or [None] * self._count
        while not converged and len(steps) < options.max_iterations:
            try:
                tol = min(steps[-1], 1.0) if steps else 0.0
                turn = self._round(Order(state, sites, start, tol=tol), kept, recalled)
            except InferenceError as error:  # the last step left a belief improper
                if retreat is None:
                    raise
                if (share := share / 2) < LEAST_SHARE:
                    raise InferenceError(f"{error}; or else a row has no noise, which partitions cannot take") from None
                sites = retreat(share)
                continue
            self._tick()
            if turn.refusal:
                raise turn.refusal
            kept = turn.kept
            steps.append(max((turn.sites[key].length(change) for key, change in turn.changes.items()), default=0.0))
            if options.damping is None and len(steps) > 2:
                share = max(share / 2, LEAST_SHARE) if steps[-1] > steps[-2] else min(share * 1.25, 1.0)
            retreat = turn.moved
            sites = retreat(share)
            error_left = min(steps[-1], remaining_error(steps, CAUTION)) if is_last else steps[-1]
            converged = error_left < options.tol or not sites
        self.sites, self.kept = sites, kept
        report = turn.report._replace(converged=turn.report.converged and converged)
        return Agreement(self, report, state, sites, len(steps), recalled, kept if turn.has_resident else None)

    def _weak(self, state: State) -> dict[str, Sites]:
        joints = _hub(self.share, state, {}).joints()
        return {key: Sites.weak(len(joint.mean), self._count) for key, joint in joints.items()}

    def _round(self, order: Order, kept: Sequence[Any], recalled: Sequence[Any]) -> _Round:
        """The order holds all the sites. Those that read only shared unknowns need be no more settled than these."""
        joints = _hub(self.share, order.state, order.rests).joints() if order.rests else {}
        sites = {key: order.rests[key].in_units_of(joint) for key, joint in joints.items()}
        centre = _hub(self.share, order.state, sites)  # again, since the sites' constant depends on their units
        hub = centre.report()
        resident = frozenset(key for key, arrays in hub.summaries.items() if not arrays[0].size)
        order = order._replace(rests=sites, resident=resident, tol=0.0 if centre.has_local_reals() else order.tol)
        reports, left = self._each([partial(visit, own) for own in _orders(order, self._count)], kept, recalled)
        changes = {key: _beyond(hub.changes[key], [report.changes[key] for report in reports]) for key in sites}
        unheld = (j.improper for key, j in joints.items() if j.improper and sites[key].is_unbounded(changes[key]))
        return _Round(sites, changes, _sum(reports, hub), left, bool(resident), next(unheld, None))


def _hub(share: Share, state: State, sites: Mapping[str, Sites]) -> Visit:
    return Visit(share, Order(state, {key: each.total() for key, each in sites.items()}))


def _orders(order: Order, count: int) -> list[Order]:
    """From one that holds all the sites."""
    rests = {key: each.rests() for key, each in order.rests.items()}
    return [order._replace(rests={key: own[number] for key, own in rests.items()}) for number in range(count)]


def _beyond(hub: Site, changes: Sequence[Site]) -> Site:
    return Site(*(np.subtract(own, common) for common, *own in zip(hub, *changes, strict=True)))


def _sum(reports: Sequence[Report], hub: Report) -> Report:
    """Each partition adds what it has beyond the hub."""

    def total(common: Any, *own: Any) -> Any:
        present = [each for each in own if each is not None]
        if common is None:
            return sum(present) if present else None
        return common + sum(each - common for each in present)

    absent, keys = Flow(None), {key: None for report in (hub, *reports) for key in report.flows}
    return Report(
        total(hub.objective, *(report.objective for report in reports)),
        {key: Flow(*map(total, *(report.flows.get(key, absent) for report in (hub, *reports)))) for key in keys},
        {key: list(map(total, *(r.summaries[key] for r in (hub, *reports)))) for key in reports[0].summaries},
        {},
        all(report.converged for report in (hub, *reports)),
    )
