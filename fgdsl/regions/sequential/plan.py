"""What the three ways through a chain share, and the belief that they give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.errors import InferenceError
from fgdsl.regions.sequential.answers import Answers, Quantiles
from fgdsl.regions.sequential.factors import Elements, Factor, Predict
from fgdsl.regions.sequential.timeline import Timeline
from fgdsl.rules.predict import Estimate


@dataclass
class Run:
    log_evidence: float = 0.0
    converged: bool = True
    iterations: int = 0
    approximations: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    effective_sample_size: Floats | None = None


class Plan:
    def __init__(self, variables: Sequence[Elements], factors: Sequence[Factor], why: str = "") -> None:
        self.timeline, self.why = Timeline(factors, variables), why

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
            kind: ", ".join(v.name for v in timeline.variables if v.is_gaussian == (kind == "Gaussian"))
            for kind in ("points", "Gaussian")
        }
        roles = "".join(f"; {kind}: {names}" for kind, names in kinds.items() if names)
        return f"{self.method} over {timeline.steps} steps, {self.why}{roles}"

    def filter(self, options: Any) -> Belief:
        return Belief(self, False, options)

    def smooth(self, options: Any) -> Belief:
        return Belief(self, True, options)

    def log_evidence(self, options: Any) -> float:
        return self.run(None, True, options, seed_of(options)).log_evidence

    def failure(self, step: int, cause: str) -> InferenceError:
        labels = dict.fromkeys(f"`{placed.factor.label}`" for placed, _ in self.timeline.program[step][0])
        return InferenceError(f"at step {self.timeline.times[step]}, under {' and '.join(labels)}, {cause}")


def seed_of(options: Any) -> int:
    return int(np.random.default_rng(options.rng).integers(1 << 62))


class Belief:
    def __init__(self, plan: Plan, smooths: bool, options: Any) -> None:
        self._again = partial(plan.run, smooths=smooths, options=options, seed=seed_of(options))
        self._answers, self._is_single = Answers(plan.timeline.factors), not plan.timeline.points.width
        self.run = self._again(self._answers)

    def marginal(self, question: Predict) -> Floats | Estimate:
        """Probabilities, or moments. Quantiles take another pass, so that no step's components need be stored."""
        first, shape = self._answers.first[question], question.plate + question.own
        if np.isnan(first).any():
            raise InferenceError(f"`{question.label}` is undefined for some values that the posterior allows")
        if question.states:
            return first.reshape(*shape, question.states)
        cov = self._answers.second[question]

        def quantile(level: float) -> Floats:
            with np.errstate(all="ignore"):
                self._again(found := Quantiles(question, level))
            return found.first[question].reshape(shape)

        var = np.maximum(cov.diagonal(0, -2, -1), 0).reshape(shape)
        is_gaussian = self._is_single and type(question) is not Predict
        covariances = partial(cov.reshape, shape + shape[-1:]) if question.own else lambda: None
        return Estimate(first.reshape(shape), var, covariances, None, None if is_gaussian else quantile)

    def report(self, posterior: Any) -> Any:
        """Add what only this kind of run can tell."""
        posterior.remarks += self.run.remarks
        if self.run.effective_sample_size is not None:
            posterior.effective_sample_size = self.run.effective_sample_size
        return posterior
