"""The rest of a chain by the covariance form, once square roots have seen a wide or flat start wear off.

Most chains forget their past. So the two halves run at once, the later from a guess at its start that is made from the
operations just before it. The guess counts only if the earlier half then arrives at the same state, to rounding.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from fgdsl.arrays import Array, Floats
from fgdsl.regions.gaussian.chain import covariance, schedule
from fgdsl.regions.gaussian.chain.batches import ASK, DEFINE, OBSERVE, SITE, Batch
from fgdsl.regions.gaussian.chain.covariance import LOSS, State
from fgdsl.regions.gaussian.chain.root_smoother import Results
from fgdsl.regions.gaussian.chain.schedule import Operations, Slots
from fgdsl.threads import both

T = TypeVar("T")
U = TypeVar("U")

LONG = 20_000  # operations, from which on a second thread pays
RUN_UP = 64  # a guess is made from one operation in so many
ROUNDING = 1e-14


class Continuation(NamedTuple):
    """What the later operations say about the sources."""

    log_normaliser: float
    mean: Floats
    covariance: Floats


class _Cancelled(Exception):
    """Too many digits were lost."""


class _Filtered(NamedTuple):
    sequence: Array
    tape: Floats  # as far as it was written
    log_normaliser: float
    end: State


def serves(batch: Batch) -> bool:
    return batch.kind != SITE and (batch.kind != OBSERVE or batch.noise.min() > 1e-100)


class Passes:
    """`tapes` gives memory by name and length."""

    def __init__(
        self,
        batches: list[Batch],
        operations: Operations,
        slots: Slots,
        tapes: Callable[[str, int], Floats],
        results: Results,
    ) -> None:
        batches = [replace(each, noise=each.noise @ each.noise.mT) if each.kind == DEFINE else each for each in batches]
        self._layouts, self._batch = schedule.layouts(batches), operations.batch
        self._plan = self._layouts, operations.batch, operations.links, slots.slot, schedule.numbers(batches)
        self._width, self._tapes, self._results = slots.width, tapes, results
        self._written = np.array([covariance.tape_length(batch.kind, batch.rows, slots.width) for batch in batches])

    def run(self, sequence: Array, means: Floats, loadings: Floats) -> Continuation | None:
        """Go on from the held elements `means + loadings @ (standard normal sources)`. None if too much cancels."""
        start = self._state((means, loadings @ loadings.T))
        try:
            log_normaliser, (vector, matrix, _) = (self._halves if len(sequence) > LONG else self._whole)(
                sequence, start
            )
        except _Cancelled:
            return None
        covariance = np.eye(loadings.shape[1]) - loadings.T @ matrix @ loadings
        size = 1 + matrix.diagonal() @ (loadings**2).sum(axis=1) / max(1, self._width)
        if not (np.isfinite(covariance).all() and (LOSS * np.linalg.eigvalsh(covariance) > size).all()):
            return None
        return Continuation(log_normaliser, vector @ loadings, (covariance + covariance.T) / 2)

    def _whole(self, sequence: Array, start: State) -> tuple[float, State]:
        filtered = self._forward(sequence, start, "early")
        return filtered.log_normaliser, self._backward(filtered, self._state())

    def _halves(self, sequence: Array, start: State) -> tuple[float, State]:
        middle, reach = len(sequence) // 2, len(sequence) // RUN_UP
        first, second = sequence[:middle], sequence[middle:]

        def from_a_guess() -> tuple[State, _Filtered]:
            guess = self._forward(self._unasked(first[-reach:]), start, "run-up").end
            return guess, self._forward(second, guess, "late")

        def back_from_a_guess() -> tuple[State, State]:
            run_up = self._forward(self._unasked(second[:reach]), early.end, "run-up")
            guess = self._backward(run_up, self._state(), answers=False)
            return guess, self._backward(early, guess)

        early, ahead = _beside(lambda: self._forward(first, start, "early"), from_a_guess)
        if ahead and _agree(ahead[0], early.end):
            late = ahead[1]
            message, behind = _beside(lambda: self._backward(late, self._state()), back_from_a_guess)
            if behind and _agree(behind[0], message):
                return early.log_normaliser + late.log_normaliser, behind[1]
            early = self._forward(first, start, "early")  # the wrong guess has spoilt its results
        else:
            late = self._forward(second, early.end, "late")
            return early.log_normaliser + late.log_normaliser, self._back_through_both(early, late)
        return early.log_normaliser + late.log_normaliser, self._backward(early, message)

    def _back_through_both(self, early: _Filtered, late: _Filtered) -> State:
        """With no guess: one thread hurries through the later half, and leaves its queries to the other."""

        def hurried() -> State:
            return self._backward(early, self._backward(late, self._state(), answers=False))

        message, answered = _beside(hurried, lambda: self._backward(late, self._state()))
        if answered is None:
            raise _Cancelled
        return message

    def _unasked(self, sequence: Array) -> Array:
        return sequence[self._layouts["kind"][self._batch[sequence]] != ASK]

    def _state(self, like: tuple[Floats, Floats] | State | None = None) -> State:
        state = covariance.new_state(self._width, int(self._layouts["length"].max()))
        if like is not None:
            state.vector[:], state.matrix[:] = like[:2]
        return state

    def _forward(self, sequence: Array, start: State, name: str) -> _Filtered:
        state, tape = self._state(start), self._tapes(name, int(self._written.take(self._batch.take(sequence)).sum()))
        log_normaliser, written = covariance.forward(sequence, *self._plan, tape, *state.memory, *self._results)
        if written < 0 or not math.isfinite(log_normaliser):
            raise _Cancelled
        return _Filtered(sequence, tape[:written], log_normaliser, state)

    def _backward(self, filtered: _Filtered, end: State, answers: bool = True) -> State:
        state, (sequence, tape, _, _) = self._state(end), filtered
        if not covariance.backward(sequence, *self._plan, tape, *state.memory, *self._results, answers):
            raise _Cancelled
        return state


def _beside(job: Callable[[], T], guesswork: Callable[[], U]) -> tuple[T, U | None]:
    """Both at once. Only the job's cancellation is passed on, and not before the guesswork has let go of its tape."""
    result, guessed = both(lambda: _attempt(job), lambda: _attempt(guesswork))
    if result is None:
        raise _Cancelled
    return result, guessed


def _attempt(job: Callable[[], T]) -> T | None:
    try:
        return job()
    except _Cancelled:
        return None


def _agree(one: State, other: State) -> bool:
    units = np.sqrt(np.abs(other.matrix.diagonal()))
    vectors = np.abs(one.vector - other.vector) <= ROUNDING * (units + np.abs(other.vector))
    return bool(vectors.all() and (np.abs(one.matrix - other.matrix) <= ROUNDING * np.outer(units, units)).all())
