"""Blocked Gibbs sampling: each region is drawn whole, given the others and the parameters."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np

from fgdsl.alternation import slices, summaries
from fgdsl.alternation.pinning import pinned
from fgdsl.arrays import Array, Floats, Shape, keep_freed_memory
from fgdsl.errors import Error, InferenceError
from fgdsl.fitting.grid import Scalar
from fgdsl.fitting.progress import Progress
from fgdsl.fitting.starts import TRIAL_ITERATIONS, Start, Starting, best_of
from fgdsl.fitting.sweep import Prior
from fgdsl.regions import discrete
from fgdsl.regions.discrete.factors import Elements
from fgdsl.regions.gaussian.draws import AtPoint
from fgdsl.regions.gaussian.mode import log_weight_at
from fgdsl.regions.gaussian.plan import Plan
from fgdsl.rules import predict
from fgdsl.rules.distributions import Categorical
from fgdsl.runtime.options import Options
from fgdsl.runtime.results import Discrete, Posterior, Real
from fgdsl.tracing import MEAN, Source, Traced, backward, directly

OTHER_STARTS, SEEDED_TURNS = 4, 5
MOST_NUMBERS = 1 << 25  # that are kept of all draws; beyond it they are thinned
MIXED = 1.05  # the largest R-hat that counts as converged
TINY = 1e-300
START = 0.01  # of a scalar, in its free units: off 0, where curves have their poles


def sample(
    given: Callable[..., Iterator[Any]],
    options: Options,
    priors: Sequence[Prior] = (),
    grid: Sequence[Scalar] = (),
    collapsed: bool = False,
    fixed: bool = False,
) -> Posterior:
    """With `collapsed`, the `grid`'s scalars are drawn with the regions summed out. With `fixed`, no factor changes."""
    keep_freed_memory()
    rng, new_chain = np.random.default_rng(options.rng), partial(Chain, given, options, priors, grid, collapsed, fixed)
    warm_up = 10 if fixed else max(options.draws // 4, TRIAL_ITERATIONS)
    scout = new_chain(rng, Start(0, rng))
    scout.turn(0)
    if scout.has_gates:  # all chains leave from the best of some starts, so that they name the states alike
        scout = best_of(scout.advance(TRIAL_ITERATIONS), partial(new_chain, rng), OTHER_STARTS, rng)
    kept: dict[str, list[Array]] = defaultdict(list)
    states: dict[str, dict[Any, int]] = defaultdict(dict)
    with closing(Progress(options.progress)) as progress:
        for own in rng.spawn(options.chains):
            chain = new_chain(own, Start(0, own))
            if scout.has_gates:
                chain.follow(scout)
            for number in range(warm_up):
                last = chain.turn(number)
                progress.tick()
            size = options.chains * options.draws * sum(math.prod(belief.shape) for belief in last.values())
            thinning = min(1 + size // MOST_NUMBERS, max(options.draws // 20, 1))
            for number in range(options.draws):
                progress.tick()
                if (drawn := chain.ahead(last)) is None:
                    last = chain.turn(None)
                for name, belief in last.answers.items() if number % thinning == 0 else ():
                    kept[name].append(drawn[name] if drawn else _drawn(belief, own, states[name]))
    return _posterior(
        last,
        {
            name: np.array(each).reshape(options.chains, len(each) // options.chains, *each[0].shape)
            for name, each in kept.items()
        },
        states,
        options,
    )


def _drawn(belief: Real | Discrete, rng: np.random.Generator, states: dict[Any, int]) -> Array:
    """The states of a derived count may differ from turn to turn."""
    if isinstance(belief, Real):
        return belief.draw(rng)
    return np.array([states.setdefault(state, len(states)) for state in belief.states], np.int32)[
        belief.draw_codes(rng)
    ]


def _posterior(
    last: Posterior, draws: dict[str, Array], states: dict[str, dict[Any, int]], options: Options
) -> Posterior:
    posterior = copy.copy(last)
    posterior.answers, posterior.draws = {}, {}
    for name, like in last.items():
        own = posterior.draws[name] = draws[name]
        if isinstance(like, Discrete):
            met = list(states[name])
            like.states = like.states if len(met) == len(like.states) else sorted(met)
            own = np.array([like.states.index(state) for state in met], np.intp)[own]
            posterior.draws[name] = like.named(own)
        posterior.answers[name] = summaries.summary(own, like)
    r_hat = max((np.max(belief.r_hat, initial=1) for belief in posterior.values()), default=1)
    ess = min((np.min(belief.ess, initial=np.inf) for belief in posterior.values()), default=np.inf)
    posterior.log_evidence, posterior.converged, posterior.iterations = None, bool(r_hat < MIXED), options.draws  # type: ignore[assignment]
    posterior.approximations = [
        f"Gibbs sampling, {options.chains} chains of {options.draws:,} draws: "
        f"R-hat at most {r_hat:.3f}, effective sample size at least {ess:,.0f}."
    ]
    return posterior


def _kept(seeds: Sequence[tuple[Any, Any]]) -> dict[str, tuple[Floats, ...]]:
    return {key: arrays for key, arrays in seeds if isinstance(key, str)}


class Chain(Starting):
    """It is the `sweep` that `given` is handed. A probe only weighs the present state, under other scalars."""

    def __init__(
        self,
        given: Callable[..., Iterator[Any]],
        options: Options,
        priors: Sequence[Prior],
        grid: Sequence[Scalar],
        collapsed: bool,
        fixed: bool,
        rng: np.random.Generator,
        start: Start,
    ) -> None:
        self._given, self.options, self._priors, self._grid, self._collapsed, self.rng = (
            given,
            options,
            priors,
            grid,
            collapsed,
            rng,
        )
        self.is_conditional, self.is_probe, self.adapts = not fixed, False, True
        self.memory: dict[str, dict[str, Any]] = defaultdict(dict)
        self._regions: dict[str, slices.Ellipses] = defaultdict(lambda: slices.Ellipses(rng))
        self._remembered: dict[str, tuple[Floats, ...]] = {}
        self._free, self._widths, self._turns = np.full(len(grid), START), np.ones(len(grid)), 0
        self.start: Start | None = start
        self.has_gates = False
        self._values = {prior.name: prior.family(prior.name, prior.shape, {}).expected(MEAN) for prior in priors}
        for _ in range(2 if priors else 0):
            flows = backward((prior, 1.0) for prior in self._begin()[1])
            self._values = {prior.name: self._belief(prior, flows).expected(MEAN) for prior in priors}

    def turn(self, warming: int | None) -> Posterior:
        """Draw everything once. During the warm-up, `warming` counts the turns."""
        self.adapts = warming is not None and (warming == 0 or (self.is_conditional and warming & (warming + 1) == 0))
        for number in range(len(self._grid) if self._turns else 0):
            before = self._free[number]
            self._free[number] = slices.scalar(partial(self._probe, number), before, self._widths[number], self.rng)
            self._widths[number] += (
                0.1 * (3 * abs(self._free[number] - before) - self._widths[number]) * (warming is not None)
            )
        if (
            self._grid and self._remembered and self._turns
        ):  # the discrete states were summed out for that, so they are stale
            self.is_probe = True
            self._remembered |= _kept(list(islice(self._begin()[0], 2))[1])
            self.is_probe = False
        stages, _ = self._begin()
        if next(stages) == -math.inf and warming is None:
            raise InferenceError("Gibbs sampling found no point that meets all constraints")
        seeds, posterior = next(stages), next(stages)
        self.has_gates |= bool(self.start and self.start.rows)
        self._remembered |= _kept(seeds)
        flows, group = backward(seeds), self._turns % (1 + max((prior.group for prior in self._priors), default=0))
        for prior in (prior for prior in self._priors if prior.group == group):
            drawn = self._belief(prior, flows).at(self.rng.random((1, *prior.shape)))[0]
            self._values[prior.name] = np.where(drawn == 1, 1 - 1e-16, np.where(drawn == 0, TINY, drawn))
        self._turns += 1
        self.start = self.start if self._turns < SEEDED_TURNS else None
        return posterior

    def ahead(self, like: Posterior) -> dict[str, Floats] | None:
        """The next draw with no turn, if a region has made it already and the result holds only its variables."""
        for region in self._regions.values():
            shapes = {variable.name: variable.shape for variable in region.ahead[-1]} if region.ahead else {}
            if shapes and all(shapes.get(name) == belief.shape for name, belief in like.answers.items()):
                return {variable.name: value for variable, value in region.next_ahead().items()}
        return None

    def advance(self, iterations: int) -> Chain:
        for number in range(iterations):
            self.turn(number)
        return self

    def merit(self) -> tuple[bool, float]:
        return True, self._weight()

    def follow(self, other: Chain) -> None:
        self._values, self._remembered, self._free = dict(other._values), dict(other._remembered), other._free.copy()
        self.start = None

    def _begin(self) -> tuple[Iterator[Any], Any]:
        def source(value: Floats) -> Source:
            return Source(lambda which: Traced(directly(value, which)))

        self._sources = {name: source(value) for name, value in self._values.items()}
        scalars = (scalar.value(free) for scalar, free in zip(self._grid, self._free, strict=True))
        stages = self._given(self, self.options, *self._sources.values(), *scalars)
        return stages, next(stages) if self._priors else []

    def _belief(self, prior: Prior, flows: Any) -> Any:
        messages = self._sources[prior.name].messages(flows)
        return prior.family(prior.name, prior.shape, {statistic: flow.slope for statistic, flow in messages.items()})

    def _probe(self, number: int, free: float) -> float:
        self._free[number] = free
        return self._weight() + self._grid[number].log_slope(free)

    def _weight(self) -> float:
        self.is_probe = True
        try:
            return float(next(self._begin()[0]))
        except Error:
            return -math.inf
        finally:
            self.is_probe = False

    # What `given` calls

    @property
    def beliefs(self) -> dict[str, Any]:
        return {n: SimpleNamespace(estimate=partial(predict.known, v, np.shape(v))) for n, v in self._values.items()}

    def recall(self, key: str) -> tuple[Floats, ...]:
        return self._remembered.get(key, ())

    def draws(self, names: Sequence[str], plate: Shape) -> list[Floats]:
        return [np.ones((1, *plate)), *(self._values[name][(None,) * (1 + len(plate))] for name in names)]

    def gaussian(self, key: str, plan: Plan) -> Any:
        if self.is_probe and self._collapsed:
            return plan.solve(self.options)
        slices.PointLoop(plan)
        values = self._regions[key].held(plan) if self.is_probe else self._regions[key].exact_draw(plan)
        return AtPoint(values, log_weight_at(plan, values) if self.is_probe else 0.0)

    def loop(self, key: str, plan: Plan, blocks: bool = True) -> slices.Loop:
        return slices.Loop(plan, self._regions[key], self, blocks)

    def states(self, plan: discrete.Plan, belief: discrete.Belief, *variables: Elements) -> discrete.Belief:
        if belief.approximations:
            raise InferenceError("this discrete region is too tangled to be drawn as a whole, as Gibbs sampling needs")
        drawn = belief.sample(1, self.rng)
        return pinned(plan, self.options, variables, [drawn[each.variable.name][0] for each in variables])

    def choose(self, probabilities: Floats) -> Floats:
        return np.eye(probabilities.shape[-1])[Categorical(probabilities).draw(self.rng, probabilities.shape[:-1])]
