"""The outer loops. Learning encloses enumeration, that the grid, and that the variational messages."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any

import numpy as np

from fgdsl.arrays import keep_freed_memory
from fgdsl.errors import Error
from fgdsl.fitting import ascent, optimiser, points
from fgdsl.fitting.enumeration import Enumeration, States
from fgdsl.fitting.grid import Integral, Scalar
from fgdsl.fitting.limits import Limits, collapses
from fgdsl.fitting.optimiser import Trial
from fgdsl.fitting.progress import Progress
from fgdsl.fitting.starts import MARGIN, TRIAL_ITERATIONS, Start, best_of, mirrored
from fgdsl.fitting.sweep import Prior, Problem, State, Sweep
from fgdsl.runtime.options import Options
from fgdsl.runtime.results import Discrete, Posterior

STARTS, FEW_STARTS, MANY_ROWS = 8, 2, 10_000
FEWEST_ITERATIONS, PATIENCE = 6, 100  # a rival is dropped once so many gains like its last would not make it win
EM_STEPS = 10  # after which they must be shrinking quickly


def fit(
    given: Callable[..., Iterator[Any]],
    options: Options,
    learned: Sequence[points.Point] = (),
    priors: Sequence[Prior] = (),
    states: Sequence[States] = (),
    grid: Sequence[Scalar] = (),
    gates: Sequence[str] = (),
    variational: bool = False,
) -> Posterior:
    """`gates` names the discrete variables whose states choose among parameters."""
    keep_freed_memory()
    gridded = [axis.name for axis in states] + [axis.name for axis in grid]
    problem = Problem(given, options, learned, priors, gridded, variational)
    with closing(Progress(options.progress)) as progress:
        posterior = _Fit(problem, states, grid, progress).posterior()
    name_unused_states(posterior, gates)
    return posterior


def name_unused_states(posterior: Posterior, gates: Sequence[str]) -> None:
    for name in gates:
        if isinstance(belief := posterior.get(name), Discrete) and belief.probs.size > len(belief.states) ** 2:
            counts = np.asarray(belief.probs.reshape(-1, len(belief.states)).sum(axis=0))
            posterior.remarks += [
                f"State {belief.states[k]} of {name} is unused." for k in np.flatnonzero(counts < 0.5)
            ]


class _Climb:
    """Coordinate ascent from one start."""

    def __init__(self, sweep: Sweep, progress: Progress) -> None:
        self.sweep, self.history, self.converged, self._progress = sweep, [sweep.objective], False, progress
        self._steps = ascent.climb(sweep, learn=bool(sweep.problem.learned))

    def advance(self, iterations: int, stop: Callable[[list[float]], bool] = lambda history: False) -> _Climb:
        """Go on until this many iterations are done in all."""
        options = self.sweep.problem.options
        left = 0 if self.converged else min(iterations, options.max_fit_iterations) + 1 - len(self.history)
        for sweep, converged in islice(self._steps, max(left, 0)):
            self.sweep = sweep
            self.history.append(self.sweep.objective)
            self._progress.tick(self.sweep.objective)
            self.converged = bool(options.tol) and converged
            if self.converged or stop(self.history):
                break
        return self

    def merit(self) -> tuple[bool, float]:
        return not collapses(self.sweep.problem.learned, self.sweep), self.sweep.objective


class _Fit:
    def __init__(self, problem: Problem, states: Sequence[States], grid: Sequence[Scalar], progress: Progress) -> None:
        self.states, self._codes = states, list[bytes]()
        self.problem, self.options, self.grid, self.progress = problem, problem.options, grid, progress
        self._trusts_start = False  # as it does where the user's values tell the states of many rows apart

    def posterior(self) -> Posterior:
        problem, rng = self.problem, np.random.default_rng(self.options.rng)
        trial, history, converged = self._from({point.name: point.start for point in problem.learned})
        nudges = ((p.name, p.nudged(np.asarray(trial.state.values[p.name]), rng)) for p in problem.learned)
        if self.options.tol and converged and (nudged := {name: value for name, value in nudges if value is not None}):
            trial, history = self._better({**trial.state.values, **nudged}, trial) or (trial, history)
        if self.options.tol and converged and not self._trusts_start and (reflected := self._reflected(trial)):
            with suppress(Error, np.linalg.LinAlgError):
                if (rival := self._from(reflected))[0].objective > trial.objective:
                    trial, history, converged = rival
        remarks = collapses(problem.learned, trial)
        if self.options.tol and converged:
            limits = Limits(problem.learned, self._evaluate, trial, len(history) - 1)
            for start in list(limits.other_starts()):
                if better := self._better(start, trial):
                    trial, history = better
                    limits = Limits(problem.learned, self._evaluate, trial, len(history) - 1)
            remarks = limits.remarks
        posterior = trial.posterior()
        posterior.history, posterior.converged = history, posterior.converged and converged
        posterior.iterations = len(history) - 1 or posterior.iterations
        posterior.params.update({point.name: trial.state.values[point.name] for point in problem.learned})
        posterior.remarks += dict.fromkeys(remarks.values())
        return posterior

    def _better(self, values: dict[str, Any], than: Trial) -> tuple[Trial, list[float]] | None:
        """The end and history of a fit from these values, if it converges clearly higher."""
        with suppress(Error, np.linalg.LinAlgError):
            trial, history, converged = self._from(values)
            if converged and trial.objective > than.objective + MARGIN:
                return trial, history
        return None

    def _from(self, values: dict[str, Any]) -> tuple[Trial, list[float], bool]:
        """The end of a fit, its history, and whether it converged."""
        trial: Trial
        if self.states or self.grid:
            state = State(values, {})
            trial = self._enumeration(state) if self.states else self._integral(state)
            history, converged = [trial.objective], True
        else:
            climb = self._best_start(State(values, {}))
            climb.advance(self.options.max_fit_iterations, self._em_is_slow)
            trial, history, converged = climb.sweep, climb.history, climb.converged or not self.problem.is_variational
        if self.problem.learned:
            trial, converged = self._optimised(ascent.settled(trial) if isinstance(trial, Sweep) else trial, history)
            converged &= not collapses(self.problem.learned, trial)
        return trial, history, converged

    def _enumeration(self, state: State) -> Enumeration:
        return Enumeration(self.states, self._given_states, state, self.problem.learned)

    def _integral(self, state: State) -> Integral:
        state = state._replace(values={**state.values, **{axis.name: axis.value(0.0) for axis in self.grid}})
        return Integral(self.grid, self._settled, self._first_state(state), self.progress.tick, self.problem.learned)

    def _given_states(self, state: State) -> Trial:
        self.progress.tick()
        self._adopt(state)
        if self.grid:
            return self._integral(state)
        return ascent.settled(self._best_start(state, climb=not self.problem.learned).sweep)

    def _adopt(self, state: State) -> None:
        """States may be subscripts, and so change a region's structure."""
        if (codes := [np.asarray(state.values[axis.name]).tobytes() for axis in self.states]) != self._codes:
            self.problem.memory.clear()
            self._codes = codes

    def _first_state(self, state: State) -> State:
        """For a grid. The model may have no weight at this node, but mistakes in the data show at all nodes."""
        try:
            return self._best_start(state, climb=not self.problem.learned).sweep.state
        except Error as error:
            for free in (-1.0, 1.0, -3.0, 3.0, -7.0, 7.0):
                with suppress(Error):
                    values = {**state.values, **{axis.name: axis.value(free) for axis in self.grid}}
                    return self._best_start(state._replace(values=values), climb=False).sweep.state
            raise error from None

    def _best_start(self, state: State, climb: bool = True) -> _Climb:
        problem, rng = self.problem, np.random.default_rng(self.options.rng)
        own = Start(0, rng)
        best = _Climb(ascent.begin(problem, state, own), self.progress)
        if own.factors and self.options.tol:
            best = self._best_orientation(best, state, own)
        if not own.rows or not climb:
            return best
        if not self.options.tol:
            return _Climb(ascent.begin(problem, state, Start(1, rng)), self.progress) if own.is_symmetric else best
        trusted = not own.is_symmetric and bool(problem.learned)
        others = STARTS if own.rows <= MANY_ROWS else 0 if trusted else FEW_STARTS
        if not others:
            self._trusts_start = True
            return best
        best.advance(TRIAL_ITERATIONS * (3 if trusted else not own.is_symmetric))
        return best_of(best, lambda start: _Climb(ascent.begin(problem, state, start), self.progress), others, rng)

    def _best_orientation(self, best: _Climb, state: State, own: Start) -> _Climb:
        """A product is the same with both factors negated, so each mode has mirror images that no climb crosses to.

        One rival starts opposite. Another starts at zero, so that the rest of the model gives each factor its sign.
        """

        def is_hopeless(history: list[float]) -> bool:
            reach = history[-1] + PATIENCE * abs(history[-1] - history[-2])
            return len(history) > FEWEST_ITERATIONS and reach < best.sweep.objective + MARGIN

        first = best.sweep.objective
        for scale in (-1.0, 0.0):
            with suppress(Error, np.linalg.LinAlgError):
                rival = _Climb(ascent.begin(self.problem, state, own.scaled(scale)), self.progress)
                if scale and abs(rival.sweep.objective - first) <= ascent.negligible(self.problem, first):
                    break  # nothing tells the images apart
                best.advance(3 * TRIAL_ITERATIONS)
                sound, objective = rival.advance(3 * TRIAL_ITERATIONS, is_hopeless).merit()
                best = rival if (sound, objective - MARGIN) > best.merit() else best
        return best

    def _reflected(self, trial: Trial) -> dict[str, Any] | None:
        """The learned values with some signs changed, if that gains.

        An input may multiply an unknown. A step from zero then has the signs that the rest of the model implies.
        """
        best = trial
        for name in (point.name for point in self.problem.learned if isinstance(point, points.Real)):
            value = np.asarray(trial.state.values[name])
            at_zero = self._with(best, name, 0 * value) if value.size > 1 and isinstance(best, Sweep) else None
            step = at_zero.em_values().get(name, value) if isinstance(at_zero, Sweep) else value
            for signs in (np.where(step * value < 0, -1.0, 1.0), *mirrored(value)):
                rival = self._with(best, name, signs * best.state.values[name]) if signs.min(initial=0) < 0 else None
                best = rival if rival and rival.objective > best.objective + MARGIN else best
        return None if best is trial else {point.name: best.state.values[point.name] for point in self.problem.learned}

    def _with(self, trial: Trial, name: str, value: Any) -> Trial | None:
        return self._evaluate(trial.state._replace(values={**trial.state.values, name: value}))

    def _em_is_slow(self, history: list[float]) -> bool:
        """Whether quasi-Newton steps should take over."""
        if not (self.problem.learned and self.options.tol) or len(history) < EM_STEPS:
            return False
        return history[-1] - history[-4] > 0.3 * (history[-4] - history[-7])

    def _settled(self, state: State) -> Sweep | None:
        """None where the evidence is undefined, or is that of a loop which did not converge, and so arbitrary."""
        self._adopt(state)
        with suppress(Error, np.linalg.LinAlgError):
            sweep = self.problem.attempt(state)
            sweep = sweep and ascent.settled(sweep)
            return None if self.problem.forget_unconverged() else sweep
        return None

    def _evaluate(self, state: State) -> Trial | None:
        if not (self.states or self.grid):
            sweep = self._settled(state)
            if sweep and self.problem.is_variational:  # only a sweep that is given the traced values leads back to them
                return self.problem.attempt(state._replace(messages=sweep.state.messages))
            return sweep
        with suppress(Error):
            if self.states:
                return self._enumeration(state)
            return Integral(self.grid, self._settled, state, self.progress.tick, self.problem.learned)
        return None

    def _optimised(self, trial: Trial, history: list[float]) -> tuple[Trial, bool]:
        def report(objective: float) -> None:
            history.append(objective)
            self.progress.tick(objective)

        problem, options = self.problem, self.options
        least = options.tol and ascent.negligible(problem, trial.objective)
        is_flat = isinstance(trial, Sweep) and trial.squared_slope() < least / 10  # EM has left nothing to search for
        while (left := options.max_fit_iterations + 1 - len(history)) > 0:
            search, before = optimiser.Search(problem, self._evaluate, trial), trial.objective
            if not is_flat:
                search.run(min(left, 100), least, report)
            is_flat = False
            trial = search.best
            if collapses(problem.learned, trial):
                break
            settled = trial.objective - before < 100 * least or search.slope < 1e-4
            if settled and len(history) <= options.max_fit_iterations:
                trial = optimiser.escaped(problem, self._evaluate, trial, least)
            if trial.objective > history[-1] or (trial.objective == before and not options.tol):
                history[options.max_fit_iterations :] = []
                report(trial.objective)
            if settled and options.tol and trial is search.best:
                return trial, True
        return trial, False
