"""A dense belief that takes in changed sites one block of rows at a time, for the cost of that block.

On a long, thin plate a second thread does the products of the next block and of the last while the rules see this one.
The rows then meet a belief that is two blocks behind, whatever the threads' timing.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

import numpy as np

from fgdsl.regions.gaussian.belief import Sites
from fgdsl.regions.gaussian.dense.joint import Equations, Joint, Product, expanded, multiply
from fgdsl.regions.gaussian.dense.rows import Block, Design
from fgdsl.regions.gaussian.dense.solver import DenseBelief, DenseSolver
from fgdsl.regions.gaussian.factors import Port
from fgdsl.rules.messages import Moments, Site

OVERLAPPED_RANKS = range(8, 65)  # below them the products take no time; above, the rules do not


class Visit:
    """Some rows of every port, under the belief as it was when they were asked for."""

    def __init__(self, joint: Joint, blocks: dict[Port, list[Block]]) -> None:
        self.joint, self.blocks = joint, blocks
        self.pieces: list[tuple[Block, Site]] = []
        self.since: list[Product] = []  # what the belief has taken in meanwhile

    def marginal(self, port: Port) -> Moments:
        first, *rest = self.joint.all_moments(self.blocks[port])
        return Moments(*np.concatenate([first, *rest], axis=1)) if rest else first

    def weigh(self, differences: Sites, aside: bool = False) -> None:
        """Say by which sites these rows are to be multiplied."""
        self.pieces = []
        for port, site in differences.items():
            middle = len(site.precision) // len(self.blocks[port])
            for block, half in zip(self.blocks[port], (slice(middle), slice(middle, None)), strict=False):
                self.pieces.append((block, Site(site.precision[half], site.weighted_mean[half])))

    def equations(self) -> Equations | None:
        """Those of its pieces under the present belief, if they have been summed already."""
        return None


class EarlyVisit(Visit):
    """One whose products start at once, `aside` on the second thread if so asked. Each port has one block."""

    def __init__(self, joint: Joint, blocks: dict[Port, list[Block]], aside: bool) -> None:
        super().__init__(joint, blocks)
        self._marginals = {port: own[0].start_moments(joint.mean, joint.root, aside) for port, own in blocks.items()}

    def marginal(self, port: Port) -> Moments:
        return self._marginals.pop(port)()

    def weigh(self, differences: Sites, aside: bool = False) -> None:
        super().weigh(differences)
        self._log_weight, self._sums = 0.0, []
        for block, site in self.pieces:
            log_weight, slopes = expanded(block, site, self.joint.mean)
            self._log_weight += log_weight
            self._sums.append(block.start_sums(self.joint.root, slopes, site.precision, aside))

    def equations(self) -> Equations:
        pulls, precisions = zip(*(sums() for sums in self._sums), strict=True)
        equations = Equations(self._log_weight, reduce(np.add, pulls), reduce(np.add, precisions), None)
        for _, shift, change in self.since:
            equations = equations.moved(shift, change)
        return equations


class Running:
    def __init__(self, solver: DenseSolver, start: DenseBelief) -> None:
        self.solver, self.joint = solver, start.joint
        designs = solver.designs.values()
        self.overlaps = (
            self.joint.rank in OVERLAPPED_RANKS
            and any(design.tiled for design in designs)
            and not any(design.scattered for design in designs)
        )
        self._open: list[Visit] = []
        self._identity = np.eye(self.joint.rank)
        self._shift, self._change, self._farthest = np.zeros(self.joint.rank), self._identity, 0.0

    def visits(self, stretches: list[dict[Port, slice]]) -> Iterator[Visit]:
        """One for each stretch. Each must be closed before the next is taken, or, if they overlap, the one after."""
        designs = self.solver.designs
        if not self.overlaps:
            for rows in stretches:
                yield Visit(self.joint, {port: _halves(designs[port], rows[port], self.joint) for port in rows})
            return
        blocks = ({port: [designs[port].block(rows[port])] for port in rows} for rows in stretches)
        first, visit = next(blocks), None
        for following in blocks:
            ahead = self._started(following, aside=True)
            yield visit or self._started(first, aside=False)
            visit = ahead
        yield visit or self._started(first, aside=False)

    def _started(self, blocks: dict[Port, list[Block]], aside: bool) -> Visit:
        self._open.append(visit := EarlyVisit(self.joint, blocks, aside))
        return visit

    def close(self, visit: Visit) -> None:
        """Multiply by what it has weighed. Raises `Improper`, and is then unchanged."""
        self.joint, shift, change = product = multiply(self.joint, lambda: visit.pieces, visit.equations())
        self._open = [other for other in self._open if other is not visit]
        for other in self._open:
            other.since.append(product)
        self._shift, self._change = self._shift + shift @ self._change, change @ self._change
        stretch = 2 * np.abs(self._change - self._identity).max(initial=0)
        self._farthest = max(self._farthest, float(np.abs(self._shift).max(initial=stretch)))

    def moved(self) -> float:
        """The farthest that the mean, in deviations, or the covariance, relatively, has been since the last call."""
        farthest = self._farthest
        self._shift, self._change, self._farthest = np.zeros(self.joint.rank), self._identity, 0.0
        return farthest

    def belief(self, sites: Sites) -> DenseBelief:
        belief = DenseBelief(self.solver, sites)
        belief.joint = self.joint
        return belief


def _halves(design: Design, rows: slice, joint: Joint) -> list[Block]:
    """The rows as one block, or as two if they are worth two threads."""
    if not (block := design.block(rows)).is_heavy(joint.root):
        return [block]
    middle = (rows.start + rows.stop) // 2
    return [design.block(slice(rows.start, middle)), design.block(slice(middle, rows.stop))]
