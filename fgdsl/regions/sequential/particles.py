"""Points are drawn, weighed and resampled. Smoothing runs paths backward, and lets each choose its parent anew."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from fgdsl.arrays import MEMORY_LIMIT, Floats, Integers
from fgdsl.errors import InferenceError
from fgdsl.kernels import kernel
from fgdsl.regions.sequential.answers import Answers
from fgdsl.regions.sequential.components import Components
from fgdsl.regions.sequential.factors import Elements, Factor
from fgdsl.regions.sequential.plan import Plan, Run
from fgdsl.regions.sequential.timeline import Placed

RESAMPLE_BELOW = 0.5  # of the particles, in effective sample size
CANDIDATES = 4  # for the parent of a path: its own, and others drawn from the filter
HORIZON = 24  # steps; a path does not change a point that is needed for longer
FEW = 50  # an effective sample size that deserves a remark


class Particles(Plan):
    def __init__(self, count: int, variables: Sequence[Elements], factors: Sequence[Factor], why: str = "") -> None:
        super().__init__(variables, factors, why)
        self.count = count

    @property
    def method(self) -> str:
        return f"{self.count:,} particles"

    def run(self, answers: Answers | None, smooths: bool, options: Any, seed: int) -> Run:
        timeline, count, run = self.timeline, self.count, Run()
        stores = answers is not None and smooths
        each = 8 * count * (timeline.points.width + timeline.size * (timeline.size + 1) + 2)
        if each * (timeline.steps * stores + 2 * CANDIDATES) > MEMORY_LIMIT:
            advice = "use filter, which holds one step, or fewer" if stores else "use fewer"
            raise InferenceError(f"{self.method} need too much memory here; {advice}, by fgdsl.Particles(n)")
        rng, history = np.random.Generator(np.random.SFC64(seed)), []
        belief, everyone, sizes = Components.start(timeline, count), np.arange(count), np.empty(timeline.steps)
        has_undefined, closes, fewest = False, timeline.closes.tolist(), math.inf
        for step, (statements, questions) in enumerate(timeline.program):
            for placed, row in statements:
                belief.apply(placed, row, rng)
            if math.isnan(top := belief.log_weights.max()):
                belief, has_undefined = _without_undefined(belief), True
                top = belief.log_weights.max()
            if not math.isfinite(top):
                cause = "no particle has any weight: the data is impossible, or needs more of them (fgdsl.Particles(n))"
                raise self.failure(step, cause if top < 0 else "a weight is infinite")
            weights = belief.log_weights - top
            total, sizes[step] = _normalise(np.exp(weights, out=weights))
            if answers and not smooths:
                answers.record(questions, belief, weights)
            if stores:
                history.append(belief.take(everyone))
                history[-1].log_weights = np.log(weights)
            if closes[step]:
                fewest = min(fewest, self._distinct(belief, weights, step))
            belief.origin = everyone
            if closes[step] or sizes[step] < RESAMPLE_BELOW * count:
                run.log_evidence += top + math.log(total / count)
                belief = belief.take(_resampled(weights, rng.random()), as_parents=True)
        run.effective_sample_size = np.full(timeline.times.max(initial=-1) + 1, float(count))
        np.minimum.at(run.effective_sample_size, timeline.times, sizes)
        least = sizes.min(initial=count)
        run.approximations.append(f"Monte Carlo with {self.method}; the least effective sample size is {least:.0f}.")
        if answers and smooths:
            fewest = min(fewest, self._smooth(history, answers, rng))
        if min(least, fewest) < min(FEW, count / 10):
            worst = min(least, fewest)
            run.remarks.append(f"Some beliefs rest on about {worst:.0f} distinct particles, and are unreliable.")
        if has_undefined:
            run.remarks.append("Some particles made a statement undefined, and were given no weight.")
        return run

    def _distinct(self, belief: Components, weights: Floats, step: int) -> float:
        """The effective number of values that are left of points drawn long ago."""
        first = self.timeline.points.first[step]
        old = belief.points[(first >= 0) & (first < step - 1)]
        sizes = (_diversity(np.unique(row, return_inverse=True)[1], weights) for row in old if (row % 1).any())
        return min(sizes, default=math.inf)

    def _smooth(self, history: list[Components], answers: Answers, rng: Generator) -> float:
        """Gives the least effective number of filter particles through which the paths run."""
        timeline, count, fewest = self.timeline, self.count, math.inf
        even, later = np.full(count, 1 / count), deque[Components](maxlen=HORIZON)
        chosen = np.arange(count)
        for step in reversed(range(timeline.steps)):
            filtered = history.pop()
            if timeline.closes[step]:
                chosen = _resampled(np.exp(filtered.log_weights), rng.random())
                later.clear()
            fewest, paths = min(fewest, _diversity(chosen, even)), filtered.take(chosen)
            if step and not timeline.closes[step - 1]:
                paths = self._reparented(step, paths, history[-1], later, rng)
            elif later:
                kept = timeline.gaussians.kept(step)
                paths.condition(kept, later[0].mean[:, kept])
            answers.record(timeline.program[step][1], paths, even)
            if timeline.size:
                paths.realise(np.flatnonzero(timeline.gaussians.last[step] == step), rng)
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
        paths = trials.take(_pick(trials.log_weights.reshape(CANDIDATES, count), rng))
        for ahead in range(1, reach + 1):
            shared = is_old & (last >= step + ahead)
            later[ahead - 1].points[shared] = paths.points[shared]
        return paths


def _reads(placed: Placed, row: int, slots: Any) -> bool:
    return any(slots[rows[row]].any() for variable, rows in placed.arguments if variable and not variable.is_gaussian)


def _pick(log_weights: Floats, rng: Generator) -> Integers:
    """One entry of each column, by flat position; the first where none has weight."""
    count = log_weights.shape[1]
    log_weights = np.fmax(log_weights, -np.inf)
    totals = np.exp(log_weights - log_weights.max(axis=0))
    for row in range(1, len(totals)):
        totals[row] += totals[row - 1]
    return np.asarray((totals[:-1] <= rng.random(count) * totals[-1]).sum(axis=0) * count + np.arange(count))


def _diversity(labels: Integers, weights: Floats) -> float:
    return 1 / float(np.square(np.bincount(labels, weights)).sum())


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
