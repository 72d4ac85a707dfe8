"""The most probable values of a model with real unknowns beyond a Gaussian, by alternating maximisation."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from fgdsl.alternation.pinning import PointLoop, pinned
from fgdsl.arrays import Floats, Shape
from fgdsl.fitting import points
from fgdsl.regions import discrete
from fgdsl.regions.discrete.factors import Elements
from fgdsl.regions.gaussian.belief import Improper
from fgdsl.regions.gaussian.draws import AtPoint, Values
from fgdsl.regions.gaussian.factors import Port
from fgdsl.regions.gaussian.mode import log_weight_at, means
from fgdsl.regions.gaussian.plan import Plan
from fgdsl.rules.messages import Site
from fgdsl.runtime import ep
from fgdsl.runtime.ep.sites import product
from fgdsl.runtime.options import Options
from fgdsl.runtime.results import Discrete, Mode, Posterior, chosen

BLURS = 10.0 ** -np.arange(1, 12)  # in units of each projection's posterior variance
NO_MODE = "collapses, and the density grows without bound: there is no mode. Use infer."
NEWTON_STEPS, HALVINGS = 30, 40


def gaussian(plan: Plan, options: Options) -> AtPoint:
    solution = plan.solve(options)
    values = means(plan, solution)
    return AtPoint(values, log_weight_at(plan, values), solution.converged)


def states(plan: discrete.Plan, belief: discrete.Belief, options: Options, *variables: Elements) -> discrete.Belief:
    return pinned(plan, options, variables, [belief.best(variable) for variable in variables])


class Loop(PointLoop):
    """Newton's method from EP's mean, on factors that are blurred less and less. So they may have kinks and steps."""

    def __init__(self, plan: Plan, options: Options, blocks: bool = True, memory: Any = None) -> None:
        super().__init__(plan)
        self._start, self._least = ep.Loop(plan, options, blocks, memory), options.tol / 1000

    def __iter__(self) -> Iterator[ep.Block]:
        yield from self._start
        start = self._start.belief
        widths = {port: product(start.cavity(port), self._start.site(port)).var for port in self.plan.ports}
        values = means(self.plan, start)
        try:
            for share in BLURS:
                values = yield from self._climb(values, {port: share * width for port, width in widths.items()}, widths)
        except Improper:
            raise self.plan.improper() from None
        self.belief = AtPoint(values, log_weight_at(self.plan, values))

    def site(self, port: Port) -> Site:
        return self._sites[port]

    def _climb(
        self, values: Values, blur: dict[Port, Floats], widths: dict[Port, Floats]
    ) -> Generator[ep.Block, None, Values]:
        height = log_weight_at(self.plan, values) + (yield from self.weigh(self.projections(values), blur))
        for _ in range(NEWTON_STEPS):
            self.iterations += 1
            self._sites = {}
            for port, u in self.projections(values).items():
                precision = np.maximum(self.tilted[port].curvature, 1e-9 / np.maximum(widths[port], 1e-300))
                self._sites[port] = Site(precision, self.tilted[port].slope + precision * u)
            target = means(self.plan, self.plan.given(self._sites))
            for share in [*0.5 ** np.arange(HALVINGS), 0.0]:
                new = {variable: value + share * (target[variable] - value) for variable, value in values.items()}
                gain = log_weight_at(self.plan, new) + (yield from self.weigh(self.projections(new), blur)) - height
                if gain >= -1e-14 * abs(height):
                    break
            values, height, self.converged = new, height + gain, gain < self._least + 1e-13 * abs(height)
            if self.converged:
                break
        return values


def start(kind: str, shape: Shape) -> Floats:
    """Where a point of this kind begins. A real one is off 0, where products are stationary."""
    if kind == "Real":
        return 0.1 * np.random.default_rng(0).random(shape)
    level = (
        np.eye(shape[-1])
        if kind == "Definite"
        else 1 / shape[-1]
        if kind == "Simplex"
        else {"Positive": 1, "Probability": 0.3}[kind]
    )
    return np.broadcast_to(level, shape).astype(float)


def result(posterior: Posterior) -> Mode:
    """Every belief in it is certain."""
    values = {
        name: chosen(belief.probs.argmax(axis=-1), belief.states) if isinstance(belief, Discrete) else belief.mean
        for name, belief in posterior.items()
    }
    mode = Mode(
        values,
        posterior.log_evidence,
        {},
        {name: belief.along for name, belief in posterior.items()},
        normalised=posterior.normalised,
    )
    for part in ("converged", "iterations", "back_ends", "history"):
        setattr(mode, part, getattr(posterior, part))
    mode.remarks = [remark.replace(points.COLLAPSE, NO_MODE) for remark in posterior.remarks]
    mode.approximations = ["The maximum is found by ascent, so it may be a local one."]
    return mode
