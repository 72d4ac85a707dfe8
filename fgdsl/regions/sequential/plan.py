"""What the three ways through a chain share, and the belief that they give."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from fgdsl.arrays import Array, Floats
from fgdsl.errors import InferenceError
from fgdsl.regions.ending import Ending
from fgdsl.regions.sequential.answers import Answers, Paths, Quantiles
from fgdsl.regions.sequential.components import Components
from fgdsl.regions.sequential.factors import Predict, Query
from fgdsl.regions.sequential.timeline import Timeline
from fgdsl.rules.predict import Estimate


@dataclass
class Run:
    log_evidence: float = 0.0
    converged: bool = True
    iterations: int = 0
    approximations: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    is_doubtful: bool = False
    effective_sample_size: Floats | None = None
    ends: list[tuple[int, Components]] = field(default_factory=list)  # each step in `Timeline.held`, with its belief
    ending: Ending = field(default_factory=lambda: Ending((), 0))  # with no parts yet


class Plan:
    def __init__(self, timeline: Timeline, why: str) -> None:
        self.timeline, self.why = timeline, why

    def run(self, answers: Answers | None, smooths: bool, options: Any, seed: int) -> Run:
        """Without `answers`, find only the evidence."""
        raise NotImplementedError

    @property
    def method(self) -> str:
        raise NotImplementedError

    @property
    def summary(self) -> str:
        timeline = self.timeline
        kinds = {
            kind: ", ".join(name for name, is_gaussian in timeline.roles.items() if is_gaussian == (kind == "Gaussian"))
            for kind in ("points", "Gaussian")
        }
        roles = "".join(f"; {kind}: {names}" for kind, names in kinds.items() if names)
        return f"{self.method} over {timeline.steps} steps, {self.why}{roles}"

    def solve(self, options: Any) -> Belief:
        return Belief(self, options)

    def log_evidence(self, options: Any) -> float:
        return self.run(None, True, options, seed_of(options)).log_evidence

    def failure(self, step: int, cause: str) -> InferenceError:
        labels = dict.fromkeys(f"`{placed.factor.label}`" for placed, _ in self.timeline.program[step][0])
        time = max(self.timeline.times[step] - self.timeline.past.window, 0)
        return InferenceError(f"at step {time}, under {' and '.join(labels)}, {cause}")


def seed_of(options: Any) -> int:
    return int(np.random.default_rng(options.rng).integers(1 << 62))


class Belief:
    def __init__(self, plan: Plan, options: Any) -> None:
        smooths = not plan.timeline.filters
        self.plan, self._again = plan, partial(plan.run, smooths=smooths, options=options, seed=seed_of(options))
        self._answers = Answers(plan.timeline.factors)
        self._quantiles: dict[tuple[Predict, float], Floats] = {}
        run = self._run = self._again(self._answers)
        self.log_evidence, self.approximations = run.log_evidence, run.approximations
        self.converged, self.iterations, self.is_doubtful = run.converged, run.iterations, run.is_doubtful

    def marginal(self, question: Predict) -> Any:
        """Quantiles take another pass, so that no step's components need be stored."""
        is_gaussian = isinstance(question, Query) and not self.plan.timeline.points.width
        return _answer(question, self._answers, None if is_gaussian else partial(self._quantile, question))

    def _quantile(self, question: Predict, level: float) -> Floats:
        """One pass gives both ends of an interval, for this question and for all the unknowns."""
        level = round(level, 14)
        if (question, level) not in self._quantiles:
            wanted = [
                q
                for q in self._answers.second
                if q is question or (isinstance(q, Query) and (q, level) not in self._quantiles)
            ]
            with np.errstate(all="ignore"):
                self._again(both := Quantiles(wanted, (level, round(1 - level, 14))))
            for each, found in both.found.items():
                self._quantiles.update(zip(((each, own) for own in both.levels), found, strict=True))
        return self._quantiles[question, level].reshape(question.plate + question.own).copy()

    def ending(self, window: int) -> Ending:
        """For a run that begins with the last `window` steps of this one."""
        parts = tuple(belief.part(self.plan.timeline, step, window) for step, belief in self._run.ends)
        return replace(self._run.ending, parts=parts, window=window)

    def sample(self, count: int, rng: Generator) -> dict[str, Array]:
        """Joint draws of the model's variables given all the data."""
        with np.errstate(all="ignore"):
            self._again(paths := Paths(self.plan.timeline, count, rng), smooths=True)
        return {variable.name: paths.of(variable) for variable in self.plan.timeline.variables if not variable.hidden}

    def report(self, posterior: Any) -> Any:
        """Add what only this kind of run can tell."""
        posterior.remarks += self._run.remarks
        if self.plan.timeline.filters and not self.plan.timeline.holds:
            posterior.approximations.append("Static unknowns are given the data up to the last step that reads them.")
        if self._run.effective_sample_size is not None:
            posterior.effective_sample_size = self._run.effective_sample_size
        return posterior


def _answer(question: Predict, answers: Answers, quantile: Callable[[float], Floats] | None) -> Any:
    """Probabilities; or those with the values that they are of; or an `Estimate`."""
    first, shape = answers.first[question], question.plate + question.own
    if np.isnan(first).any():
        raise InferenceError(f"`{question.label}` is undefined for some values that the posterior allows")
    if question.states:
        return first.reshape(*shape, question.states)
    if question.lists_values:
        unasked = [(np.empty(0), np.empty(0))] * first[0].size
        tallies = [tally for row in answers.listed[question] for tally in row or unasked]
        values = np.unique(np.concatenate([own for own, _ in tallies])).astype(np.intp)
        table = [np.bincount(np.searchsorted(values, own), weights, len(values)) for own, weights in tallies]
        return np.reshape(table, (*shape, len(values))), values

    cov = answers.second[question]
    covariances = partial(cov.reshape, shape + shape[-1:]) if question.own else lambda: None
    var = np.maximum(cov.diagonal(0, -2, -1), 0).reshape(shape)
    return Estimate(first.reshape(shape), var, covariances, None, quantile)
