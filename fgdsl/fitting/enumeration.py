"""A few discrete unknowns summed out exactly, with the rest of the model solved for each of their joint states."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fgdsl.arrays import Integers, Shape
from fgdsl.errors import InferenceError
from fgdsl.fitting import mixing, points
from fgdsl.fitting.averaged import Averaged
from fgdsl.fitting.optimiser import Trial
from fgdsl.fitting.sweep import State
from fgdsl.runtime.results import Posterior, chosen

DEPTH = 700.0  # a state whose log weight is this far below the top has none that a float could hold


class States(NamedTuple):
    name: str
    shape: Shape
    states: Sequence[Any]

    def codes(self) -> Iterator[Integers]:
        for flat in product(range(len(self.states)), repeat=math.prod(self.shape)):
            yield np.array(flat, np.intp).reshape(self.shape)


class Enumeration(Averaged):
    """`solve` raises an InferenceError where the model has no weight."""

    def __init__(
        self,
        axes: Sequence[States],
        solve: Callable[[State], Trial],
        state: State,
        learned: Sequence[points.Point] = (),
    ) -> None:
        super().__init__(learned, state)
        self.axes, self.state, self._trials, errors = axes, state, list[Trial](), list[InferenceError]()
        for codes in product(*(axis.codes() for axis in axes)):
            values = {**state.values, **{axis.name: own for axis, own in zip(axes, codes, strict=True)}}
            try:
                trial = solve(State(values, {}))
            except InferenceError as error:
                errors.append(error)
                continue
            self._trials += [trial] * math.isfinite(trial.objective)
        if not self._trials:
            names = " and ".join(axis.name for axis in axes)
            raise errors[0] if errors else InferenceError(f"no state of {names} gives the data any weight")
        self.objective = float(special.logsumexp([trial.objective for trial in self._trials]))
        self._trials = [trial for trial in self._trials if trial.objective > self.objective - DEPTH]
        self.state = max(self._trials, key=lambda trial: trial.objective).state

    def _terms(self) -> list[tuple[float, Trial]]:
        return [(trial.objective, trial) for trial in self._trials]

    def posterior(self) -> Posterior:
        parts = [trial.posterior() for trial in self._trials]
        for trial, part in zip(self._trials, parts, strict=True):
            part.codes = {axis.name: np.asarray(trial.state.values[axis.name]) for axis in self.axes}
            for _, leaf in mixing.leaves(part):
                leaf.node = leaf.node | {axis.name: chosen(part.codes[axis.name], axis.states) for axis in self.axes}
        mixed = mixing.mixture(special.softmax([trial.objective for trial in self._trials]), parts)
        mixed.log_evidence, mixed.gridded = self.objective, []
        return mixed
