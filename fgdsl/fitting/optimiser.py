"""Quasi-Newton steps for the learned inputs, in coordinates that EM's messages scale."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.fitting import points
from fgdsl.fitting.sweep import Problem, State
from fgdsl.tracing import Flow, Traced

STEP = 1e-4  # of a central difference, in a chart's units
LEAPS = 12  # tenfold rises of a positive input that is stuck near zero


class Trial(Protocol):
    """The evidence under one choice of the inputs, with everything else integrated out."""

    @property
    def state(self) -> State: ...
    @property
    def objective(self) -> float: ...
    @property
    def flows(self) -> Mapping[int, Flow]: ...

    def messages(self, point: points.Point) -> points.Messages: ...
    def posterior(self) -> Any: ...


Evaluate = Callable[[State], Trial | None]


class Search:
    """One run of L-BFGS from a trial. `best` is the highest that it has met."""

    def __init__(self, problem: Problem, evaluate: Evaluate, origin: Trial) -> None:
        self.problem, self.evaluate, self.origin, self.best = problem, evaluate, origin, origin
        values = [np.asarray(origin.state.values[point.name]) for point in problem.learned]
        self.charts = [
            point.chart(value, origin.messages(point)) for point, value in zip(problem.learned, values, strict=True)
        ]
        self.shapes, self.ends = [value.shape for value in values], np.cumsum([value.size for value in values])
        self.slope = np.inf  # the size of the gradient at `best`

    def run(self, iterations: int, least_gain: float, report: Callable[[float], None]) -> None:
        from scipy.optimize import minimize

        last = self.origin.objective

        def after_iteration(_: Any) -> None:
            nonlocal last
            gain, last = self.best.objective - last, self.best.objective
            report(last)
            if gain < least_gain:
                raise StopIteration

        options = {"maxiter": iterations, "maxcor": 40, "ftol": 0, "gtol": 1e-9, "maxls": 12}
        minimize(
            self._loss, np.zeros(self.ends[-1]), jac=True, method="L-BFGS-B", callback=after_iteration, options=options
        )

    def _trial(self, z: Floats) -> tuple[Trial | None, list[Traced]]:
        free = [
            Traced(part.reshape(shape)) for part, shape in zip(np.split(z, self.ends[:-1]), self.shapes, strict=True)
        ]
        values = {
            point.name: chart(own) for point, chart, own in zip(self.problem.learned, self.charts, free, strict=True)
        }
        return self.evaluate(self.best.state._replace(values={**self.best.state.values, **values})), free

    def _loss(self, z: Floats) -> tuple[float, Floats]:
        trial, free = self._trial(z.copy())
        if trial is None:  # invalid values count as a loss that makes the line search retreat
            return abs(self.best.objective - self.origin.objective) + 100 * float(1 + z @ z), np.zeros_like(z)
        gradient = np.concatenate(
            [
                trial.flows[own.time].slope.ravel()
                if own.time in trial.flows and not point.differenced
                else np.full(own.size, np.nan)
                for point, own in zip(self.problem.learned, free, strict=True)
            ]
        )
        for place in np.flatnonzero(~np.isfinite(gradient)).tolist():
            gradient[place] = self._difference(z, place, trial.objective)
        if trial.objective >= self.best.objective:
            self.best, self.slope = trial, float(np.linalg.norm(gradient))
        return self.origin.objective - trial.objective, -gradient

    def _difference(self, z: Floats, place: int, centre: float) -> float:
        sides = [self._trial(z + step * (np.arange(len(z)) == place))[0] for step in (STEP, -STEP)]
        above, below = (centre if side is None else side.objective for side in sides)
        return (above - below) / (STEP * max(2 - sides.count(None), 1))


def escaped(problem: Problem, evaluate: Evaluate, trial: Trial, least_gain: float) -> Trial:
    """Near zero, the evidence is flat in a scale that should be far larger. Try that."""
    best = trial
    for point in problem.learned:
        if not isinstance(point, points.Positive):
            continue
        value, origin = best.state.values[point.name], best
        step = point.step(np.asarray(value), trial.messages(point)) if trial.messages(point) else None
        rising = np.broadcast_to(
            True if step is None else ~(step < value) & point.is_faint(trial.messages(point)), np.shape(value)
        )
        for leap in range(1, LEAPS * rising.any()):
            raised = {**origin.state.values, point.name: np.where(rising, value * 10.0**leap, value)}
            new = evaluate(origin.state._replace(values=raised))
            if new is None or new.objective < best.objective - least_gain:
                break
            best = new if new.objective > best.objective + least_gain else best
    return best
