"""Coordinate ascent: variational messages to the beliefs and EM steps for the learned inputs."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fgdsl.fitting.starts import Start
from fgdsl.fitting.sweep import Problem, State, Sweep

SEEDED_SWEEPS = 3
ROUNDING = 1e-13


def negligible(sweep: Sweep) -> float:
    """The gain under which a fit has converged."""
    return sweep.problem.options.tol / 1000 + ROUNDING * abs(sweep.objective)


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


def step(sweep: Sweep) -> Sweep:
    """Update every belief once."""
    for group in range(_groups(sweep.problem)):
        sweep = Sweep(sweep.problem, sweep.updated(group))
    return sweep


def em(sweep: Sweep) -> Iterator[Sweep]:
    """Update the inputs too. It ends at a step that loses, as one that is only nearly in closed form may."""
    while sweep.problem.is_variational or sweep.em_values():
        new: Sweep | None = sweep
        for group in range(_groups(sweep.problem)):
            new = new and sweep.problem.attempt(_next(new, group, learn=group == 0))
        if new is None or new.objective < sweep.objective - negligible(sweep):
            return
        yield (sweep := new)


def accelerated(sweep: Sweep) -> Iterator[tuple[Sweep, bool]]:
    """Steps of the beliefs under Varadhan and Roland's squared extrapolation. Each comes with whether it was plain."""
    longest = 4.0
    while True:
        yield (one := step(sweep)), True
        yield (two := step(one)), True
        before, sweep = sweep.state.messages, two
        if before.keys() != two.state.messages.keys():
            continue
        first = {key: one.state.messages[key] - before[key] for key in before}
        bend = {key: two.state.messages[key] - one.state.messages[key] - first[key] for key in before}
        scales = {key: np.mean(message**2) + 1e-300 for key, message in two.state.messages.items() if message.size}
        speed, turn = (sum(np.sum(change[key] ** 2) / scales[key] for key in scales) for change in (first, bend))
        length = min(np.sqrt(speed / turn), longest) if turn else 1.0
        if 0.7 < length < 1.2:
            continue
        leap = {key: before[key] + 2 * length * first[key] + length**2 * bend[key] for key in before}
        bold = two.problem.attempt(two.state._replace(messages=leap))
        if bold and bold.objective < two.objective:
            yield two, False
            bold = two.problem.attempt(bold.updated(0))
        if bold and bold.objective >= two.objective:
            sweep, longest = bold, longest * (4 if length == longest else 1)
        else:
            longest = max(length / 2, 2.0)
        yield sweep, False


def settled(sweep: Sweep) -> Sweep:
    """The sweep once its beliefs have stopped changing."""
    if not sweep.problem.is_variational:
        return sweep
    for _, (new, is_plain) in zip(range(sweep.problem.options.max_fit_iterations), accelerated(sweep), strict=False):
        gain, sweep = new.objective - sweep.objective, new
        if is_plain and abs(gain) < negligible(new) / 10:
            break
    return sweep
