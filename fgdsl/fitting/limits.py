"""Where the evidence levels off along a learned input: what to try instead, and what to say if nothing is better."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fgdsl.arrays import Floats, Mask, first
from fgdsl.caching import cached_property
from fgdsl.errors import element
from fgdsl.fitting import points
from fgdsl.fitting.optimiser import Evaluate, Trial

FAR, BEYOND = 1000, 10.0  # a scale's move, and the step past it
LEVEL, CLEAR = 1e-3, 0.1  # a loss of evidence that is none, and one that surely is
DECADES = (-4, -3, -2, -1, 1, 2, 3, 4)
LOOSE = 5.0  # standard errors
QUICK = 10  # a fit of fewer iterations has not run off


def collapses(learned: Sequence[points.Point], trial: Trial) -> dict[str, str]:
    """A remark on each input that is collapsing."""
    masks = {p.name: p.collapsed(np.asarray(trial.state.values[p.name]), trial.messages(p)) for p in learned}
    return {name: f"{element(name, first(mask))} {points.COLLAPSE}" for name, mask in masks.items() if mask.any()}


class Limits:
    """Probes round the end of a fit. The start only suggests where to look; the evidence decides."""

    def __init__(self, learned: Sequence[points.Point], evaluate: Evaluate, trial: Trial, iterations: int) -> None:
        self._learned, self._evaluate, self._trial, self._iterations = learned, evaluate, trial, iterations
        self._values = {point.name: np.asarray(trial.state.values[point.name]) for point in learned}
        self._scales = [point for point in learned if isinstance(point, points.Positive | points.Definite)]

    def other_starts(self) -> Iterator[dict[str, Any]]:
        """A gradient may lead a scale past its maximum, onto a plain. Scan it, with the rest as they end or began."""
        began = {point.name: point.start for point in self._learned}
        for point in self._scales:
            if point.name not in self.remarks or isinstance(point, points.Definite) or self._has_step(point):
                continue
            for rest, least in ((self._values, self._trial.objective), (began, self._objective(began))):
                line = [{**rest, point.name: point.start * 10.0**decade} for decade in DECADES]
                objectives = list(map(self._objective, line))
                if max(objectives) > least + CLEAR:
                    yield line[int(np.argmax(objectives))]

    @cached_property
    def remarks(self) -> dict[str, str]:
        """By input. Those that run off together share one."""
        found = {point.name: remark for point in self._scales if (remark := self._of_scale(point))}
        if self._iterations < QUICK:
            return found
        for names in self._runaways():
            if not found.keys() & names and self._is_level({name: self._values[name] * BEYOND for name in names}):
                subject = f"{' and '.join(names)} grow together: their" if len(names) > 1 else f"{names[0]} grows: its"
                found |= dict.fromkeys(names, _no_maximum(subject, "infinite"))
        return found

    def _runaways(self) -> Iterator[list[str]]:
        """Inputs that may run off only together, as a Beta's parameters do, or coefficients that separate labels."""
        if len(grown := [p.name for p in self._scales if self._growth(p).min(initial=np.inf) > BEYOND]) > 1:
            yield grown
        reals = [point.name for point in self._learned if isinstance(point, points.Real) and self._is_loose(point)]
        for names in [reals] * (len(reals) > 1) + [[name] for name in reals]:
            if self._objective({name: 0 * self._values[name] for name in names}) < self._trial.objective - CLEAR:
                yield names

    def _is_loose(self, point: points.Point) -> bool:
        """Whether its messages leave it within a few standard errors of zero."""
        value = self._values[point.name]
        return not np.linalg.norm(value * point.scale(value, self._trial.messages(point))) > LOOSE

    def _of_scale(self, point: points.Point) -> str | None:
        growth, messages = self._growth(point), self._trial.messages(point)
        is_faint = point.is_faint(messages) if isinstance(point, points.Positive) else False
        is_open = (growth > 0) & (is_faint | (self._iterations < 2))
        fallen, risen = growth < 1 / FAR, growth > FAR
        suspects = (fallen & is_open, risen & is_open, fallen, risen, is_open)
        for which in {mask.tobytes(): mask for mask in map(np.asarray, suspects) if mask.any()}.values():
            up, down = (self._is_level(self._moved(point, which, by)) for by in (BEYOND, 1 / BEYOND))
            name = element(point.name, first(which))
            if up and down and self._is_level(self._moved(point, which, 1 / growth)):
                return f"The evidence does not depend on {name}: its value is arbitrary."
            if up and not (down and growth[which].min() < 1):
                return _no_maximum(f"{name} grows: its", "infinite")
            if down:
                return _no_maximum(f"{name} shrinks: its", "zero")
        return None

    def _growth(self, point: points.Point) -> Floats:
        """Of each number or matrix since the start. A zero, which stays, gives NaN."""
        now, then = (
            np.trace(each, 0, -2, -1) if isinstance(point, points.Definite) else each
            for each in (self._values[point.name], point.start)
        )
        return np.asarray(now / np.where(then > 0, then, np.nan))

    def _has_step(self, point: points.Point) -> bool:
        return point.step(self._values[point.name], self._trial.messages(point)) is not None

    def _moved(self, point: points.Point, which: Mask, by: Any) -> dict[str, Floats]:
        value = self._values[point.name]
        return {point.name: value * np.where(which, by, 1.0)[(..., *[None] * (value.ndim - which.ndim))]}

    def _objective(self, values: Mapping[str, Any]) -> float:
        state = self._trial.state
        trial = self._evaluate(state._replace(values={**state.values, **values}))
        return trial.objective if trial else -np.inf

    def _is_level(self, values: Mapping[str, Any]) -> bool:
        return self._objective(values) > self._trial.objective - LEVEL


def _no_maximum(subject: str, limit: str) -> str:
    return f"The evidence does not fall as {subject} best value is {limit}, not the one given."
