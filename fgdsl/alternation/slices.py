"""Slice sampling: of a Gaussian region with sites, along ellipses; and of one scalar."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from fgdsl.alternation.pinning import PointLoop
from fgdsl.arrays import Floats
from fgdsl.caching import cached_property
from fgdsl.regions.gaussian.belief import Improper
from fgdsl.regions.gaussian.draws import AtPoint, Sampler, Values
from fgdsl.regions.gaussian.factors import Port
from fgdsl.regions.gaussian.mode import log_weight_at
from fgdsl.regions.gaussian.plan import Plan
from fgdsl.regions.gaussian.sparse.rows import lowered
from fgdsl.rules.messages import Moments, Site
from fgdsl.runtime import ep
from fgdsl.runtime.options import Options

SHRINKINGS = 60
BATCH_ROWS, FEWEST_PROPOSALS, MOST_PROPOSALS, PROPOSALS_PER_DRAW = 1 << 15, 32, 256, 2
LEAST_ACCEPTED = 0.5  # of the first batch, for more to follow
WEAKENED, SHARE_WEAKENED = 0.1, 0.1


class _Guide:
    """The region under some sites: a Gaussian whose ellipses a slice follows."""

    def __init__(self, plan: Plan, sites: Sequence[Site], rng: np.random.Generator) -> None:
        try:
            sampler = Sampler(plan, dict(zip(plan.ports, sites, strict=True)))
        except Improper:
            flat = [Site(np.maximum(precision, 0), pull * (precision > 0)) for precision, pull in sites]
            if not any((site.precision < 0).any() for site in sites):
                raise plan.improper() from None
            sampler = Sampler(plan, dict(zip(plan.ports, flat, strict=True)))
        self.plan, self.sample = plan, sampler.sample
        self.sites, self.draws, self.centre = sampler.sites, sampler.draws(rng), sampler.mean() if plan.ports else {}

    @cached_property
    def rows(self) -> dict[Port, tuple[Floats, Floats]]:
        """Each port's dense matrix and its offset."""
        rows = {port: lowered(port.projection, self.plan.form) for port in self.plan.ports}
        return {port: (each.matrix.toarray(), each.offset) for port, each in rows.items()}

    def log_sites(self, at: dict[Port, Floats]) -> Any:
        sites = self.sites
        return sum(u.dot(sites[p].weighted_mean) - (u * u).dot(sites[p].precision) / 2 for p, u in at.items())


class Ellipses:
    """One chain's state in a Gaussian region, moved by Murray, Adams and MacKay's elliptical slices.

    The ellipses are those of EP's Gaussian, and the slice is taken of the true factors over EP's sites. That is exact
    whatever the sites are, and gives nearly independent draws where they are good. Some steps weaken the sites, so as
    to get out of tails that are heavier than a Gaussian's.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self._memory = rng, dict[str, Floats]()
        self._plan: Plan | None = None
        self._guides: dict[float, _Guide] = {}
        self._sites: list[Site] = []
        self._by_name: dict[str, Floats] = {}
        self._at: dict[Port, Floats] = {}  # the present state's projections
        self.log_factors = math.nan  # at the present state, unless they may have changed since
        self.ahead: list[Values] = []  # the next states, the last one first
        self._accepts: bool | None = None

    def held(self, plan: Plan) -> Values:
        return {variable: self._by_name[variable.name] for variable in plan.form.variables}

    def exact_draw(self, plan: Plan) -> Values:
        return self._keep(next(self._guide(plan, 1.0).draws))

    def adapt(self, plan: Plan, options: Options, blocks: bool) -> Iterator[ep.Block]:
        loop = ep.Loop(plan, options.but({"tol": 1e-2}), blocks, self._memory)
        yield from loop
        self._sites, self._plan = [loop.site(port) for port in plan.ports], None

    def step(self, loop: PointLoop) -> Generator[ep.Block, None, Values]:
        plan, rng = loop.plan, self.rng
        guide = self._guide(plan, WEAKENED if rng.random() < SHARE_WEAKENED else 1.0)
        current, other = self.held(plan) if self._by_name else guide.centre, next(guide.draws)
        at = self._at or loop.projections(current)
        if math.isnan(self.log_factors):
            self.log_factors = yield from loop.weigh(at)
        level, angle = self.log_factors - guide.log_sites(at) - rng.exponential(), rng.uniform(0, 2 * math.pi)
        low, high = angle - 2 * math.pi, angle
        for turn in range(SHRINKINGS + 1):
            cos, sin = math.cos(angle), math.sin(angle)
            new = {v: c + cos * (current[v] - c) + sin * (other[v] - c) for v, c in guide.centre.items()}
            self.log_factors = yield from loop.weigh(at := loop.projections(new))
            if self.log_factors - guide.log_sites(at) > level:
                break
            low, high = (angle, high) if angle < 0 else (low, angle)
            angle = rng.uniform(low, high) * (turn < SHRINKINGS - 1)
        self._at = at
        return self._keep(new)

    def look_ahead(self, plan: Plan) -> Iterator[ep.Block]:
        """Under factors that stay as they are: Metropolis steps to draws from EP's Gaussian, all weighed at once."""
        count = min(BATCH_ROWS // max(sum(port.projection.size for port in plan.ports), 1), MOST_PROPOSALS)
        if self._accepts is False or count < FEWEST_PROPOSALS or plan.solver.name != "dense":
            return
        guide, variables = self._guide(plan, 1.0), plan.form.variables
        drawn = guide.sample(count, self.rng)
        numbers = np.hstack([drawn[variable.name].reshape(count, -1) for variable in variables])
        at = {port: numbers @ matrix.T + offset for port, (matrix, offset) in guide.rows.items()}
        rows: Any = {port: np.tile(np.arange(u.shape[1]), count) for port, u in at.items()}
        yield (block := ep.Block(rows, {port: Moments(u.ravel(), np.zeros(u.size)) for port, u in at.items()}))
        factors = sum(tilted.log_weight.reshape(count, -1).sum(axis=1) for tilted in block.tilted.values())
        state, level, moves = self.held(plan), self.log_factors - guide.log_sites(self._at), 0
        states, gains = [], zip((factors - guide.log_sites(at)).tolist(), self.rng.exponential(size=count), strict=True)
        for number, (ratio, luck) in enumerate(gains):
            if ratio + luck > level:
                state, level, moves = {v: drawn[v.name][number, ...] for v in variables}, ratio, moves + 1
            states.append(state)
        self._accepts = self._accepts or moves >= LEAST_ACCEPTED * count
        self.ahead = states[::-PROPOSALS_PER_DRAW] * self._accepts

    def next_ahead(self) -> Values:
        self._at, self.log_factors = {}, math.nan
        return self._keep(self.ahead.pop())

    def _guide(self, plan: Plan, strength: float) -> _Guide:
        if plan is not self._plan:
            self._plan, self._guides, self._at = plan, {}, {}
        if strength not in self._guides:
            self._guides[strength] = _Guide(plan, [Site(strength * a, strength * b) for a, b in self._sites], self.rng)
        return self._guides[strength]

    def _keep(self, values: Values) -> Values:
        self._by_name = {variable.name: value for variable, value in values.items()}
        return values


class Loop(PointLoop):
    def __init__(self, plan: Plan, chain: Ellipses, turn: Any, blocks: bool) -> None:
        super().__init__(plan)
        self._chain, self._turn, self._blocks = chain, turn, blocks

    def __iter__(self) -> Iterator[ep.Block]:
        chain, turn = self._chain, self._turn
        if turn.is_probe:
            values = chain.held(self.plan)
            yield from self.weigh(self.projections(values))
        elif chain.ahead:
            values = chain.next_ahead()
        else:
            if turn.adapts:
                yield from chain.adapt(self.plan, turn.options, self._blocks)
            if turn.is_conditional:
                chain.log_factors = math.nan
            values = yield from chain.step(self)
            if self._blocks and not turn.is_conditional:
                yield from chain.look_ahead(self.plan)
        self.belief = AtPoint(values, log_weight_at(self.plan, values) if turn.is_probe else 0.0)


def scalar(log_density: Callable[[float], float], start: float, width: float, rng: np.random.Generator) -> float:
    """Neal's stepping out and shrinking."""
    level, low = log_density(start) - rng.exponential(), start - width * rng.random()
    high, leftwards = low + width, int(rng.integers(10))
    for _ in range(leftwards):
        if log_density(low) <= level:
            break
        low -= width
    for _ in range(9 - leftwards):
        if log_density(high) <= level:
            break
        high += width
    for _ in range(SHRINKINGS):
        if log_density(new := rng.uniform(low, high)) > level:
            return new
        low, high = (new, high) if new < start else (low, new)
    return start
