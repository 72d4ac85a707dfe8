"""Coordinate ascent: variational messages to the beliefs and EM steps for the learned inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.fitting.acceleration import Anderson
from fgdsl.fitting.starts import Start
from fgdsl.fitting.sweep import Problem, State, Sweep

SEEDED_SWEEPS = 3
ROUNDING = 1e-13


def negligible(problem: Problem, objective: float) -> float:
    """The gain under which a fit has converged. A sum over a million rows has some eleven good digits."""
    return problem.options.tol * (1e-3 + 1e-5 * abs(objective)) + ROUNDING * abs(objective)


def begin(problem: Problem, state: State, start: Start) -> Sweep:
    """The first sweep whose objective counts. Until then, the parameters follow the start's guesses."""
    for _ in range(2 if problem.priors else 0):  # a prior may have a parameter of its own
        state = Sweep(problem, state, start).from_priors()
    sweep = Sweep(problem, state, start)
    if not start.number:
        return sweep
    for turn in range(SEEDED_SWEEPS * _groups(problem)):
        sweep = Sweep(problem, _next(sweep, turn % _groups(problem), learn=True), start)
    return Sweep(problem, sweep.state)


def _groups(problem: Problem) -> int:
    return 1 + max((prior.group for prior in problem.priors), default=0)


def _next(sweep: Sweep, group: int, learn: bool) -> State:
    state = sweep.updated(group)
    return state._replace(values={**state.values, **sweep.em_values()}) if learn else state


def climb(sweep: Sweep, learn: bool) -> Iterator[tuple[Sweep, bool]]:
    """Accelerated steps, each with whether it has converged. A leap counts only if it gains.

    With `learn` the inputs move too. It then ends at a step that loses, as one that is only nearly in closed form may.
    """
    problem, anderson, is_near = sweep.problem, Anderson(), False
    advance = problem.attempt if learn else partial(Sweep, problem)
    while problem.is_variational or sweep.em_values():
        last, end = sweep, _next(sweep, 0, learn)
        for group in range(1, _groups(problem)):
            if (middle := advance(end)) is None:
                return
            last, end = middle, middle.updated(group)
        space, new = _Space(sweep, end, learn), None
        if space.has(sweep.state) and (leap := anderson.leap(space.start, space.end, space.scale)) is not None:
            new = None if is_near else problem.attempt(space.state(leap))
            if not is_near and (new is None or new.objective < last.objective - ROUNDING * abs(last.objective)):
                anderson.retreat()
                new = None
        is_plain, new = new is None, new or advance(end)
        if new is None or (learn and new.objective < sweep.objective - negligible(sweep.problem, sweep.objective)):
            return
        gain, least, sweep = abs(new.objective - sweep.objective), negligible(problem, new.objective), new
        is_near = gain < least
        if problem.is_variational:
            yield sweep, is_near and is_plain
        else:
            yield sweep, (is_near and is_plain) or (gain < 1000 * least and sweep.squared_slope() < least / 10)


class _Space:
    """States as flat vectors, round one step."""

    def __init__(self, sweep: Sweep, end: State, learn: bool) -> None:
        self._end, self._points = end, sweep.problem.learned if learn else ()
        self._sweep = sweep

    def has(self, state: State) -> bool:
        """Whether it holds all the messages, as the first of a fit does not."""
        return all(np.shape(state.messages.get(key, ())) == np.shape(m) for key, m in self._end.messages.items())

    def _parts(self, state: State) -> list[Floats]:
        inputs = [point.free(np.asarray(state.values[point.name])) for point in self._points]
        return inputs + [state.messages[key] for key in self._end.messages]

    @property
    def start(self) -> Floats:
        return np.concatenate(self._parts(self._sweep.state), axis=None)

    @property
    def end(self) -> Floats:
        return np.concatenate(self._parts(self._end), axis=None)

    @property
    def scale(self) -> Floats:
        values = self._sweep.state.values
        scales = [point.scale(np.asarray(values[point.name]), self._sweep.messages(point)) for point in self._points]
        scales += [1 / np.sqrt(np.sum(m**2) / max(m.size, 1) or 1) for m in self._end.messages.values()]
        return np.concatenate(list(map(np.broadcast_to, scales, map(np.shape, self._parts(self._end)))), axis=None)

    def state(self, vector: Floats) -> State:
        shapes, end = list(map(np.shape, self._parts(self._end))), self._end
        parts = map(np.reshape, np.split(vector, np.cumsum(list(map(math.prod, shapes)))[:-1]), shapes)
        values = {point.name: point.bound(next(parts), np.asarray(end.values[point.name])) for point in self._points}
        return State({**end.values, **values}, dict(zip(end.messages, parts, strict=True)))


def settled(sweep: Sweep) -> Sweep:
    """The sweep once its beliefs have stopped changing. If the iterations run out first, its posterior says so."""
    if not sweep.problem.is_variational:
        return sweep
    for new, converged in islice(climb(sweep, learn=False), sweep.problem.options.max_fit_iterations):
        sweep = new
        if converged:
            return sweep
    sweep.is_cut_short = True
    return sweep
