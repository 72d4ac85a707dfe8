"""EP whose sites a discrete region couples.

A site holds the curvature of its own factor. But a shift of one projection also changes, through the discrete states,
the slope of every other. That response is measured along each axis of the posterior, and shared out among the sites.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.regions.gaussian.factors import Port
from fgdsl.regions.gaussian.plan import Plan, Solution
from fgdsl.regions.gaussian.sparse.rows import lowered
from fgdsl.rules.messages import Moments, Site
from fgdsl.runtime import ep

MOST_UNKNOWNS = 20  # each takes a sweep
STEP = 0.05  # in posterior deviations
LEAST_SHARE = 0.1  # of the precision that may be left in any direction


class Loop(ep.Loop):
    def __init__(self, plan: Plan, *arguments: Any, **keywords: Any) -> None:
        super().__init__(plan, *arguments, **keywords)
        self.plan, self._revised = plan, dict[Port, Site]()

    def __iter__(self) -> Iterator[ep.Block]:
        yield from super().__iter__()
        plan = self.plan
        if not self.converged or plan.solver.name != "dense" or plan.form.size > MOST_UNKNOWNS:
            return
        self.log_evidence = self.log_evidence  # that of the sites as EP left them
        sites = {port: self.site(port) for port in plan.ports}
        joint = plan.given(sites).joint  # type: ignore[attr-defined]
        rows = [lowered(port.projection, plan.form) for port in plan.ports]
        loadings = np.vstack([each.matrix @ joint.root for each in rows])
        cavities = {port: self.belief.cavity(port) for port in plan.ports}
        if not loadings.size or not all(np.all((each.var >= 0) & (each.var < np.inf)) for each in cavities.values()):
            return
        ends, pulls = np.cumsum([port.projection.size for port in plan.ports])[:-1], np.empty((joint.rank,) * 2)

        def tilt(shift: Floats) -> Generator[ep.Block, None, Floats]:
            shifts = zip(cavities.items(), np.split(shift, ends), strict=True)
            moved = {port: Moments(mean + own, var) for (port, (mean, var)), own in shifts}
            yield (block := ep.Block(dict.fromkeys(moved, slice(None)), moved))
            return np.hstack([(block.tilted[port].slope, block.tilted[port].curvature) for port in moved])

        for number, axis in enumerate(loadings.T):
            pulls[number] = (yield from tilt(STEP * axis))[0] @ loadings
        slope, curvature = yield from tilt(np.zeros(len(loadings)))  # last, since results read the body's messages
        lost = (pulls - slope @ loadings) / STEP + (loadings.T * curvature) @ loadings
        changes = _shared_out(-(lost + lost.T) / 2, loadings)
        if np.linalg.eigvalsh((loadings.T * changes) @ loadings)[0] > LEAST_SHARE - 1:
            for (port, site), own, change in zip(sites.items(), rows, np.split(changes, ends), strict=True):
                self._revised[port] = Site(site.precision + change, site.weighted_mean + change * own.at(joint.mean))
            self.belief = Solution(plan, plan.given(self._revised))

    def site(self, port: Port) -> Site:
        return self._revised[port] if self._revised else super().site(port)


def _shared_out(precision: Floats, loadings: Floats) -> Floats:
    """The smallest precisions of the rows that come nearest to adding up to this one."""
    one, other = np.triu_indices(len(precision))
    counts = np.where(one == other, 1, np.sqrt(2))
    squares = loadings[:, one] * loadings[:, other] * counts
    return squares @ np.linalg.lstsq(squares.T @ squares, precision[one, other] * counts, rcond=1e-6)[0]
