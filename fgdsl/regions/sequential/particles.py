"""Points are drawn, weighed and resampled. Smoothing runs paths backward, and lets each choose its parent anew."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.random import Generator

from fgdsl.arrays import MEMORY_LIMIT, Floats, Integers
from fgdsl.caching import cached_property
from fgdsl.errors import InferenceError
from fgdsl.kernels import kernel
from fgdsl.regions.ending import Ending
from fgdsl.regions.sequential.answers import Answers
from fgdsl.regions.sequential.components import Components, diversity, pick
from fgdsl.regions.sequential.plan import Plan, Run
from fgdsl.regions.sequential.refreshing import refresh
from fgdsl.regions.sequential.timeline import HORIZON, Placed, Timeline

RESAMPLE_BELOW = 0.5  # of the particles, in effective sample size
CANDIDATES = 4  # for the parent of a path: its own, and others drawn from the filter
STORED_BYTES = 1 << 28
FEW, TOO_FEW = 50, 10  # effective sample sizes that deserve a remark, and no trust


class Particles(Plan):
    def __init__(self, count: int, timeline: Timeline, why: str) -> None:
        super().__init__(timeline, why)
        self.count = count

    @cached_property
    def _everyone(self) -> Integers:
        return np.arange(self.count)

    @property
    def method(self) -> str:
        return f"{self.count:,} particles"

    def run(self, answers: Answers | None, smooths: bool, options: Any, seed: int) -> Run:
        """A long smoother stores one stretch of the filter at a time, and makes the others again from their starts."""
        timeline, count, run = self.timeline, self.count, Run()
        each = 8 * count * (timeline.points.width + timeline.size * (timeline.size + 1) + 2)
        stores = answers is not None and smooths
        stretch = max(STORED_BYTES // each, math.isqrt(timeline.steps), 1)
        if each * (min(2 * stretch, timeline.steps) * stores + 2 * CANDIDATES) > MEMORY_LIMIT:
            raise InferenceError(f"{self.method} need too much memory here; ask for fewer, by fgdsl.Particles(n)")
        rng, belief = Generator(np.random.SFC64(seed)), Components.start(timeline, count)
        if timeline.past.generator and timeline.filters:
            rng.bit_generator.state = timeline.past.generator
        drawn = tuple(v.name for v in timeline.variables if not (v.hidden or timeline.roles[v.name]))
        run.ending = Ending((), 0, count, drawn, timeline.past.drift)
        sizes, fewest, starts, history = np.empty(timeline.steps), math.inf, [], list[Components]()
        founders = self._everyone  # a Gaussian that lasts long sums up a particle's whole line of descent
        has_lasting = bool(np.any(timeline.gaussians.last - timeline.gaussians.first > HORIZON))
        for step, (_, questions) in enumerate(timeline.program):
            if stores and step % stretch == 0:
                starts.append((range(step, step + stretch), deepcopy(belief), deepcopy(rng)))
                history.clear()
            weighed, weights, sizes[step], belief = self._advance(step, belief, rng, run, history if stores else None)
            if answers and not smooths:
                answers.record(questions, weighed, weights)
            if answers and step and timeline.closes[step] and not timeline.closes[step - 1]:
                fewest = min(fewest, self._distinct(weighed, weights, step), diversity(founders, weights))
            if has_lasting:
                founders = self._everyone if timeline.closes[step] else founders[belief.origin]
        run.effective_sample_size = np.full(timeline.times.max(initial=-1) + 1, float(count))
        np.minimum.at(run.effective_sample_size, timeline.times, sizes)
        run.effective_sample_size = run.effective_sample_size[timeline.past.window :]
        least = sizes.min(initial=count)
        run.approximations.append(f"Monte Carlo with {self.method}; the least effective sample size is {least:.0f}.")
        if run.ending.drift:
            fewest = min(fewest, 1 / run.ending.drift)
            run.approximations.append("Static unknowns were moved a little whenever few distinct values were left.")
        if answers and smooths:
            fewest = min(fewest, self._smooth(self._backward(history, starts[:-1]), answers, rng))
        if (worst := min(least, fewest)) < min(FEW, count / 10):
            run.remarks.append(f"Some beliefs rest on about {worst:.0f} distinct particles, and are unreliable.")
            run.is_doubtful, run.converged = worst < TOO_FEW, worst >= TOO_FEW
        return run

    def _advance(
        self, step: int, belief: Components, rng: Generator, run: Run, history: list[Components] | None
    ) -> tuple[Components, Floats, float, Components]:
        """The particles of a step, their weights and effective number, and the particles that go on."""
        for placed, row in self.timeline.program[step][0]:
            belief.apply(placed, row, rng)
        if math.isnan(top := belief.log_weights.max()):
            belief = _without_undefined(belief)
            top, run.remarks = belief.log_weights.max(), ["Particles that made a statement undefined had no weight."]
        if not math.isfinite(top):
            cause = "no particle has any weight: the data is impossible, or needs more of them (fgdsl.Particles(n))"
            raise self.failure(step, cause if top < 0 else "a weight is infinite")
        weights = belief.log_weights - top
        total, size = _normalise(np.exp(weights, out=weights))
        if history is not None:
            history.append(replace(belief.take(self._everyone), log_weights=np.log(weights)))
        belief.origin = self._everyone
        if step in self.timeline.held:
            run.ends.append((step, belief))
            run.ending = replace(run.ending, generator=dict(rng.bit_generator.state))
        if size >= RESAMPLE_BELOW * self.count and not self.timeline.closes[step]:
            return belief, weights, size, belief
        run.log_evidence += top + math.log(total / self.count)
        parents = belief.take(_resampled(weights, rng.random()), as_parents=True)
        if self.timeline.filters and history is None and (drift := refresh(parents, self.timeline, step, rng)):
            run.ending = replace(run.ending, drift=run.ending.drift + drift)
        return belief, weights, size, parents

    def _backward(self, history: list[Components], starts: list[Any]) -> Iterator[Components]:
        """The filter's particles, from the last step to the first."""
        while history:
            yield history.pop()
            if starts and not history:
                steps, belief, rng = starts.pop()
                for step in steps:
                    *_, belief = self._advance(step, belief, rng, Run(), history)

    def _distinct(self, belief: Components, weights: Floats, step: int) -> float:
        """The effective number of values that real points have: few, if they were drawn long ago and only copied."""
        timeline = self.timeline
        slots = {
            slot
            for placed, row in chain(*timeline.program[step])
            for variable, rows in placed.arguments
            if variable and not variable.is_gaussian and variable.seen is None
            for slot in rows[row].flat
        }
        reals = (slot for slot in slots if (belief.points[slot] % 1).any())
        return min((belief.distinct(slot, weights) for slot in reals), default=math.inf)

    def _smooth(self, history: Iterator[Components], answers: Answers, rng: Generator) -> float:
        """Gives the least effective number of filter particles through which the paths run."""
        timeline, count, fewest = self.timeline, self.count, math.inf
        even, later = np.full(count, 1 / count), deque[Components](maxlen=HORIZON)
        chosen, pairs = self._everyone, pairwise(chain(history, [None]))
        for step, (filtered, parents) in zip(reversed(range(timeline.steps)), pairs, strict=True):
            assert filtered
            if timeline.closes[step]:
                chosen = _resampled(np.exp(filtered.log_weights), rng.random())
                later.clear()
            fewest, paths = min(fewest, diversity(chosen, even)), filtered.take(chosen)
            if parents and not timeline.closes[step - 1]:
                paths = self._reparented(step, paths, parents, later, rng)
            elif later:
                kept = timeline.gaussians.kept(step)
                paths.condition(kept, later[0].mean[:, kept])
            answers.record(timeline.program[step][1], paths, even)
            if timeline.size:
                paths.realise(np.flatnonzero(timeline.gaussians.last[step] == step), rng)
            answers.keep(step, paths)
            chosen = paths.origin
            later.appendleft(paths)
        return fewest

    def _reparented(
        self, step: int, paths: Components, parents: Components, later: deque[Components], rng: Generator
    ) -> Components:
        """Run the step again from a few parents for each path, with its future held fixed, and choose among them."""
        timeline, count = self.timeline, self.count
        others = _resampled(np.exp(parents.log_weights), rng.random())[rng.permutation(count)]
        shifts = rng.integers(count, size=CANDIDATES - 1)
        trials = parents.take(np.concatenate([paths.origin, *(np.roll(others, n) for n in shifts)]), as_parents=True)
        owners = np.tile(np.arange(count), CANDIDATES)
        first, last = timeline.points.first[step], timeline.points.last[step]
        is_old = (first >= 0) & (first < step)
        for placed, row in timeline.program[step][0]:
            is_point = placed.factor.target is not None and not placed.is_gaussian
            if is_point or timeline.size or _reads(placed, row, is_old):
                given = np.tile(paths.points[placed.target[row]], CANDIDATES).T if is_point else None
                trials.apply(placed, row, rng, given)
        if len(kept := timeline.gaussians.kept(step)):
            trials.condition(kept, later[0].mean[:, kept][owners])
        held = is_old & (last > step + HORIZON)
        for slot in np.flatnonzero(held):
            trials.log_weights[trials.points[slot] != paths.points[slot, owners]] = -np.inf
        reach = int(last[is_old & ~held].max(initial=step)) - step
        for ahead in range(1, reach + 1):
            shared, future = is_old & (last >= step + ahead), later[ahead - 1].take(owners, as_parents=True)
            future.points[shared] = trials.points[shared]
            for placed, row in timeline.program[step + ahead][0]:
                if _reads(placed, row, shared & ~held):
                    values = future.mean if placed.is_gaussian else future.points.T
                    future.apply(placed, row, rng, values[:, placed.target[row]] if placed.factor.target else None)
            trials.log_weights += future.log_weights
        paths = trials.take(pick(trials.log_weights.reshape(CANDIDATES, count), rng))
        for ahead in range(1, reach + 1):
            shared = is_old & (last >= step + ahead)
            later[ahead - 1].points[shared] = paths.points[shared]
        return paths


def _reads(placed: Placed, row: int, slots: Any) -> bool:
    return any(slots[rows[row]].any() for variable, rows in placed.arguments if variable and not variable.is_gaussian)


def _without_undefined(belief: Components) -> Components:
    undefined = np.isnan(belief.log_weights)
    belief = belief.take(np.where(undefined, undefined.argmin(), np.arange(len(belief))))
    belief.log_weights[undefined] = -np.inf
    return belief


@kernel
def _normalise(weights: Floats) -> tuple[float, float]:
    """Gives their total, and the effective sample size."""
    total, squares = 0.0, 0.0
    for k in range(len(weights)):
        total += weights[k]
        squares += weights[k] * weights[k]
    scale = 1 / total
    for k in range(len(weights)):
        weights[k] *= scale
    return total, total * total / squares


@kernel
def _resampled(weights: Floats, offset: float) -> Integers:
    """Systematic resampling, without branches: mark where each parent's children end, then count the marks."""
    count, total, last = len(weights), 0.0, 0
    parents = np.zeros(count + 2, np.intp)
    for k in range(count):
        total += weights[k]
        last = k if weights[k] > 0 else last
        parents[int(total * count + offset)] += 1
    passed = 0
    for k in range(count):
        passed += parents[k]
        parents[k] = passed if passed < last else last
    return parents[:count]
