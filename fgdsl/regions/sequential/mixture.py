"""Discrete states branch the components, and the closest Gaussians merge again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import Floats, Integers
from fgdsl.errors import InferenceError
from fgdsl.kernels import kernel
from fgdsl.regions.ending import Ending
from fgdsl.regions.sequential import gaussians
from fgdsl.regions.sequential.answers import Answers, Paths
from fgdsl.regions.sequential.components import Components, pick, workspace
from fgdsl.regions.sequential.particles import Particles
from fgdsl.regions.sequential.plan import Belief, Plan, Run
from fgdsl.regions.sequential.timeline import Timeline

MOST_NUMBERS = 1 << 25  # in the components of one step
MOST_AVERAGED = 1 << 14
MISFIT_SHARE = 0.02  # of the rows, above which sigma points are in doubt
TRIES = 8
UNDEFINED = "a mean or a variance is undefined at some sigma point; messages= with fgdsl.Particles() can run this"


class Step(NamedTuple):
    children: Components
    weights: Floats
    labels: Integers  # the component into which each child merged
    merged: Components


class Mixture(Plan):
    """At most `count` Gaussians go on for each value of the states that later steps read."""

    def __init__(self, count: int, timeline: Timeline, why: str, bent: Sequence[str] = (), rescue: int = 0) -> None:
        """`bent` names the statements whose means are not linear. If lines fit badly, `rescue` particles take over."""
        super().__init__(timeline, why)
        self.count, self.bent, self.rescue = count, bent, rescue

    def _begin(self) -> Run:
        note = f"Sigma points stand in for the nonlinear means of {', '.join(self.bent)}."
        return Run(approximations=[note] * bool(self.bent))

    @property
    def method(self) -> str:
        return f"a mixture of {self.count} Gaussians for each state"

    def solve(self, options: Any) -> Belief:
        try:
            belief = super().solve(options)
        except InferenceError:
            if rescued := self._rescued(options):
                return rescued
            raise
        return (belief.is_doubtful and self._rescued(options)) or belief

    def _rescued(self, options: Any) -> Belief | None:
        if not self.rescue:
            return None
        with suppress(InferenceError):
            belief = Particles(self.rescue, self.timeline.with_all_drawn(), "since sigma points fit badly").solve(
                options
            )
            return None if belief.is_doubtful else belief
        return None

    def _judge(self, run: Run, misfits: float, has_merged: bool = False) -> None:
        """By this run and those from which it goes on."""
        past = self.timeline.past
        rows = past.rows + int(np.count_nonzero(self.timeline.phase < 2)) - len(past.parts)
        misfits, has_merged = float(past.misfits + misfits), past.has_merged or has_merged
        components = 0 if self.rescue else self.count
        run.ending = Ending((), 0, components=components, has_merged=has_merged, misfits=misfits, rows=rows)
        run.is_doubtful |= misfits > MISFIT_SHARE * rows
        remark = "The model is far from linear across these beliefs; check them with fgdsl.Particles() in messages=."
        run.remarks = [remark] * run.is_doubtful

    def run(self, answers: Answers | None, smooths: bool, options: Any, seed: int) -> Run:
        timeline, run, history = self.timeline, self._begin(), []
        belief, has_merged, misfits = Components.start(timeline, 1), False, 0.0
        if answers:
            answers.most_averaged = MOST_AVERAGED  # unlike particles, a few components may hold all the weight
        for step, (statements, questions) in enumerate(timeline.program):
            for placed, row in statements:
                belief = belief.apply(placed, row, None)
                if belief.cov.size + belief.points.size > MOST_NUMBERS:
                    raise self.failure(step, "the states are too many to list; use fgdsl.Particles() in messages=")
            top = belief.log_weights.max(initial=-np.inf)
            if not math.isfinite(top):
                raise self.failure(step, "the data is impossible" if top < 0 else UNDEFINED)
            weights = np.exp(belief.log_weights - top)
            run.log_evidence += top + math.log(weights.sum())
            weights /= weights.sum()
            if not weights.all():
                belief, weights = belief.take(np.flatnonzero(weights)), weights[weights > 0]
            if answers and not smooths:
                answers.record(questions, belief, weights)
            if step in timeline.held:
                run.ends.append((step, belief))
            labels, loses = self._labels(belief, weights, step)
            has_merged, misfits = has_merged or loses, misfits + belief.misfits
            merged = _merged(belief, weights, labels, labels.max() + 1)
            if answers and smooths:
                history.append(Step(belief, weights, labels, merged))
            belief = merged.take(merged.origin)
        if isinstance(answers, Paths):
            self._draw_paths(history, answers)
        elif answers and smooths:
            self._smooth(history, answers)
        self._judge(run, misfits, has_merged)
        if run.ending.has_merged:
            run.approximations.append(f"Mixture messages were reduced to {self.count} Gaussians for each state.")
        if answers and answers.is_random:
            run.approximations.append("Predictions are averaged over random draws.")
        return run

    def _labels(self, belief: Components, weights: Floats, step: int) -> tuple[Integers, bool]:
        """Which components merge, and whether anything is lost by that."""
        groups = np.zeros(len(belief), np.intp)
        for states in belief.points[self.timeline.points.kept(step)].astype(np.intp):
            groups = _renumbered(groups * (states.max() + 1) + states)
        kept = self.timeline.gaussians.kept(step)
        if not len(kept):
            return groups, False
        labels, sizes = np.arange(len(belief)), np.bincount(groups)
        for group in np.flatnonzero(sizes > self.count):
            own = np.flatnonzero(groups == group)
            mean, cov = belief.mean[own].take(kept, 1), belief.cov[own].take(kept, 1).take(kept, 2)
            labels[own] = own[_reduce(weights[own], mean, cov, self.count)]
        return _renumbered(labels), bool(sizes.max() > self.count)

    def _smooth(self, history: list[Step], answers: Answers) -> None:
        """What the future says about a merged component is handed on to each of its parts."""
        timeline, later = self.timeline, None
        for step in reversed(range(timeline.steps)):
            children, weights, labels, merged = history.pop()
            if later is not None:
                smoothed = _merged(*later, later[0].origin, len(merged))
                kept, parts = timeline.gaussians.kept(step), smoothed.take(labels)
                if len(kept) and len(merged) < len(children):
                    weights = _tilted(children, weights, labels, merged.take(labels), parts, kept)
                weights = np.exp(parts.log_weights) * (weights / np.bincount(labels, weights)[labels])
                gaussians.revise(children.mean, children.cov, kept, parts.mean, parts.cov, workspace(timeline.size))
            answers.record(timeline.program[step][1], children, weights)
            later = children, weights

    def _draw_paths(self, history: list[Step], answers: Paths) -> None:
        """Backward: each path tries some parts of the component that it came from, and keeps one that fits it."""
        timeline, rng = self.timeline, answers.rng
        later = Components.start(timeline, answers.count)
        for step in reversed(range(timeline.steps)):
            children, weights, labels, _ = history[step]
            origin = 0 * later.origin if timeline.closes[step] else later.origin
            order, totals = np.argsort(labels, kind="stable"), np.bincount(labels, weights)
            draws = np.cumsum(totals)[origin] - totals[origin] * rng.random(
                (TRIES if len(totals) < len(labels) else 1, answers.count)
            )
            ends = np.cumsum(np.bincount(labels))
            places = np.searchsorted(np.cumsum(weights[order]), draws).clip(
                np.append(0, ends)[origin], ends[origin] - 1
            )
            trials, kept = children.take(order[places.ravel()]), timeline.gaussians.kept(step)
            trials.log_weights[:] = 0
            trials.condition(kept, np.tile(later.mean[:, kept], (len(draws), 1)))
            later = trials.take(pick(trials.log_weights.reshape(draws.shape), rng))
            later.realise(np.flatnonzero(timeline.gaussians.last[step] == step), rng)
            answers.keep(step, later)


def _renumbered(labels: Integers) -> Integers:
    return np.asarray(np.cumsum(np.bincount(labels) > 0) - 1)[labels]


def _merged(parts: Components, weights: Floats, labels: Integers, count: int) -> Components:
    """For each label, one Gaussian with the moments of its parts."""
    totals, size = np.bincount(labels, weights, count), parts.mean.shape[1]
    points, mean, cov = np.zeros((len(parts.points), count)), np.zeros((count, size)), np.zeros((count, size, size))
    points[:, labels] = parts.points
    _pool(weights / np.where(totals > 0, totals, 1)[labels], parts.mean, parts.cov, labels, mean, cov)
    return Components(np.log(totals), points, mean, cov, np.arange(count))


def _tilted(
    children: Components, weights: Floats, labels: Integers, filtered: Components, smoothed: Components, kept: Integers
) -> Floats:
    """Make `smoothed` each child times smoothed / filtered, and give the weights that go with that.

    The children of a component for which that is not a proper Gaussian all keep its smoothed belief.
    """
    three = (children, smoothed, filtered)
    scale = np.sqrt(filtered.cov[:, kept, kept])
    covs = np.stack([each.cov.take(kept, 1).take(kept, 2) for each in three]) / (scale[:, None] * scale[..., None])
    means = np.stack([each.mean[:, kept] - filtered.mean[:, kept] for each in three]) / scale
    values, vectors = np.linalg.eigh(np.where(np.isfinite(covs), covs, 0))
    proper = (values[..., 0] > 1e-9).all(axis=0)
    values[:, ~proper], means[:, ~proper] = 1, 0
    precisions = vectors / values[..., None, :] @ vectors.mT
    pulls = np.matvec(precisions, means)
    joint, turn = np.linalg.eigh(precisions[0] + precisions[1] - precisions[2])
    proper &= joint[:, 0] > 0.1 / values[:2, :, -1].max(axis=0)
    proper = np.bincount(labels, ~proper)[labels] == 0
    cov = turn / joint[:, None] @ turn.mT
    mean = np.matvec(cov, pulls[0] + pulls[1])
    twice = np.vecdot(mean, pulls[0] + pulls[1]) - np.vecdot(means, pulls).sum(axis=0)
    log_gain = np.where(proper, twice - np.log(joint * values[0]).sum(axis=1), 0) / 2 + np.log(weights)
    top = np.full(len(labels), -np.inf)
    np.maximum.at(top, labels, log_gain)
    own = np.flatnonzero(proper)
    smoothed.mean[own[:, None], kept] = (filtered.mean[:, kept] + scale * mean)[own]
    smoothed.cov[own[:, None, None], kept[:, None], kept] = (cov * scale[:, None] * scale[..., None])[own]
    return np.asarray(np.exp(log_gain - top[labels]))


@kernel
def _pool(shares: Floats, means: Floats, covs: Floats, labels: Integers, mean: Floats, cov: Floats) -> None:
    size = mean.shape[1]
    for k in range(len(labels)):
        for i in range(size):
            mean[labels[k], i] += shares[k] * means[k, i]
    for k in range(len(labels)):
        own = labels[k]
        for i in range(size):
            for j in range(size):
                apart = (means[k, i] - mean[own, i]) * (means[k, j] - mean[own, j])
                cov[own, i, j] += shares[k] * (covs[k, i, j] + apart)


@kernel
def _entropy(weights: Floats, mean: Floats, cov: Floats, a: int, b: int, floor: Floats, work: Floats) -> float:
    """The log determinant of the merger of a and b, whose covariance is left in `work[0]`."""
    share, total = weights[a] / (weights[a] + weights[b]), 0.0
    for i in range(len(floor)):
        for j in range(i + 1):
            apart = (mean[a, i] - mean[b, i]) * (mean[a, j] - mean[b, j])
            rest = work[0, i, j] = share * cov[a, i, j] + (1 - share) * (cov[b, i, j] + share * apart)
            for n in range(j):
                rest -= work[1, i, n] * work[1, j, n] / work[1, n, n]
            work[1, i, j] = rest if j < i or rest > floor[i] else floor[i]
        total += math.log(work[1, i, i])
    return total


@kernel
def _reduce(weights: Floats, mean: Floats, cov: Floats, most: int) -> Integers:
    """Merge the pair that loses least, by Runnalls's bound, until `most` are left. Gives where each one went."""
    count, size = mean.shape
    labels, own, costs = np.empty(count, np.intp), np.empty(count), np.empty((count, count))
    floor, work = np.empty(size), np.empty((2, size, size))
    for i in range(size):  # so that singular Gaussians can be compared
        floor[i] = 1e-300
        for a in range(count):
            floor[i] += 1e-12 * (cov[a, i, i] + (mean[a, i] - mean[0, i]) ** 2)
    for a in range(count):
        labels[a], own[a] = a, weights[a] * _entropy(weights, mean, cov, a, a, floor, work)
    changed = -1
    for _ in range(count - most):
        least, one, other = math.inf, -1, -1
        for a in range(count):
            for b in range(a if labels[a] == a else 0):
                if labels[b] == b:
                    if changed < 0 or a == changed or b == changed:
                        costs[a, b] = (weights[a] + weights[b]) * _entropy(weights, mean, cov, a, b, floor, work)
                    if one < 0 or costs[a, b] - own[a] - own[b] < least:
                        least, one, other = costs[a, b] - own[a] - own[b], a, b
        total = weights[one] + weights[other]
        own[one] = total * _entropy(weights, mean, cov, one, other, floor, work)
        for i in range(size):
            mean[one, i] += weights[other] / total * (mean[other, i] - mean[one, i])
            for j in range(i + 1):
                cov[one, i, j] = work[0, i, j]
        weights[one], changed = total, one
        for a in range(count):
            labels[a] = one if labels[a] == other else labels[a]
    return labels
