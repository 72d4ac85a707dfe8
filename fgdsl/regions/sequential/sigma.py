"""One Gaussian along the whole chain. The smoother linearises again about its own beliefs, until they stand still."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.regions.sequential import gaussians
from fgdsl.regions.sequential.answers import Answers, Paths
from fgdsl.regions.sequential.components import Components
from fgdsl.regions.sequential.factors import Normal, Query
from fgdsl.regions.sequential.mixture import UNDEFINED, Mixture, Step
from fgdsl.regions.sequential.plan import Run
from fgdsl.regions.sequential.tape import Tape
from fgdsl.regions.sequential.timeline import Timeline

SHORTEST_STRIDE, MANY_ITERATIONS = 0.1, 100


class SigmaPoints(Mixture):
    """Functions that no tape can hold run as a mixture, whose smoother makes a single pass."""

    def __init__(self, timeline: Timeline, why: str, bent: Sequence[str] = (), rescue: int = 0, count: int = 8) -> None:
        """`count` is for a mixture that an earlier run left, or that a later one makes, where states go unobserved."""
        super().__init__(count, timeline, why, bent, rescue)
        is_normal = all(isinstance(factor, Normal) or factor.phase == 2 for factor in timeline.factors)
        is_normal &= all(len(part.log_weights) == 1 and part.is_gaussian.all() for part in timeline.past.parts)
        try:
            self.tape = Tape(self.timeline) if is_normal else None
        except (TypeError, IndexError):
            self.tape = None

    @property
    def method(self) -> str:
        return "sigma points" + " without iteration" * (self.tape is None)

    def run(self, answers: Answers | None, smooths: bool, options: Any, seed: int) -> Run:
        if self.tape is None:
            return super().run(answers, smooths, options, seed)
        timeline, run = self.timeline, self._begin()
        means, covs = (
            np.zeros((timeline.steps, timeline.size)),
            np.zeros((timeline.steps, timeline.size, timeline.size)),
        )
        self._pass(self.tape, run, means, covs, smooths)
        if smooths and self.bent:
            means, covs = self._iterate(self.tape, run, means, covs, options)
            run.is_doubtful |= not run.converged and options.max_iterations >= MANY_ITERATIONS and options.tol > 0
        one = Components.start(timeline, 1)

        def at(step: int) -> Components:
            return replace(one, mean=means[step : step + 1].copy(), cov=covs[step : step + 1].copy())

        run.ends = [(step, at(step)) for step in timeline.held if answers]
        if isinstance(answers, Paths):
            beliefs = map(at, range(timeline.steps))
            self._draw_paths([Step(each, np.ones(1), one.origin, each) for each in beliefs], answers)
        elif answers:
            self._answer(answers, means, covs)
        return run

    def _pass(self, tape: Tape, run: Run, means: Floats, covs: Floats, smooths: bool) -> None:
        run.log_evidence, misfits, failed = gaussians.forward(*tape.arguments, means, covs, run.iterations > 0)
        if failed >= 0:
            raise self.failure(tape.rows[failed, 0], "the data is impossible" if run.log_evidence < 0 else UNDEFINED)
        if smooths:
            gaussians.backward(means, covs, self.timeline.gaussians.last, tape.work)
        self._judge(run, misfits)

    def _iterate(self, tape: Tape, run: Run, means: Floats, covs: Floats, options: Any) -> tuple[Floats, Floats]:
        used, stride, before = self.timeline.gaussians.last >= 0, 1.0 - (options.damping or 0), 0.0
        width, run.converged = used.shape[1], False
        while not run.converged and run.iterations < options.max_iterations:
            run.iterations += 1
            new_means, new_covs = means.copy(), covs.copy()
            self._pass(tape, run, new_means, new_covs, True)
            old_sd, sd = (np.sqrt(np.abs(each.diagonal(0, 1, 2)[:, :width][used])) for each in (covs, new_covs))
            centre = new_means[:, :width][used]
            change = np.stack([centre - means[:, :width][used], sd - old_sd]) / (sd + 1e-6 * np.abs(centre) + 1e-150)
            run.converged = bool(np.abs(change).max(initial=0) < options.tol)
            if options.damping is None:  # shorten the stride when the changes swing back and forth
                swings = np.sum(change * before) < -0.5 * np.sum(change * change)
                stride, before = max(stride / 2, SHORTEST_STRIDE) if swings else min(1.1 * stride, 1), change
            means, covs = means + stride * (new_means - means), covs + stride * (new_covs - covs)
        return new_means, new_covs

    def _answer(self, answers: Answers, means: Floats, covs: Floats) -> None:
        timeline, one = self.timeline, Components.start(self.timeline, 1)
        for which, placed in enumerate(timeline.placed):
            question, own = placed.factor, timeline.which == which
            rows, steps = timeline.rows[own], timeline.step[own]
            if question in answers.first and isinstance(question, Query):
                slots = placed.inputs[rows]
                answers.first[question][rows] = means[steps[:, None], slots]
                answers.second[question][rows] = covs[steps[:, None, None], slots[..., None], slots[:, None]]
            elif question in answers.first:
                for row, step in zip(rows.tolist(), steps.tolist(), strict=True):
                    one.mean, one.cov = means[step : step + 1], covs[step : step + 1]
                    answers.record([(placed, row)], one, np.ones(1))
