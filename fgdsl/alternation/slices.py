"""Slice sampling: of a Gaussian region with sites, along ellipses; and of one scalar."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from fgdsl.alternation.pinning import PointLoop
from fgdsl.arrays import Floats
from fgdsl.regions.gaussian.belief import Improper
from fgdsl.regions.gaussian.draws import AtPoint, Sampler, Values
from fgdsl.regions.gaussian.factors import Port
from fgdsl.regions.gaussian.mode import log_weight_at
from fgdsl.regions.gaussian.plan import Plan
from fgdsl.rules.messages import Site
from fgdsl.runtime import ep
from fgdsl.runtime.options import Options

SHRINKINGS = 60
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
        self.sites, self.draws, self.centre = sampler.sites, sampler.draws(rng), sampler.mean() if plan.ports else {}

    def log_sites(self, at: dict[Port, Floats]) -> float:
        sites = self.sites
        return sum(u.dot(sites[p].weighted_mean) - u.dot(sites[p].precision * u) / 2 for p, u in at.items())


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
        else:
            if turn.adapts:
                yield from chain.adapt(self.plan, turn.options, self._blocks)
            if turn.is_conditional:
                chain.log_factors = math.nan
            values = yield from chain.step(self)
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
