"""When belief propagation damps itself and when it stops. Each copy decides for itself."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, Integers, Mask
from fgdsl.kernels import borrowing
from fgdsl.regions.discrete.form import Options
from fgdsl.regions.discrete.loopy.logs import Logs
from fgdsl.regions.discrete.loopy.odds import Odds

Messages = Logs | Odds

ROUNDING = 1e-13  # a smaller relative change is no change
SLOWEST = 0.99  # rate of convergence that is allowed for
DOUBT = 0.01  # a frame of a code is decoded when its checks hold and no bit is more doubtful
WINDOW = 10  # iterations over which oscillation is judged
MOST_DAMPING = 0.75


class Outcome(NamedTuple):
    converged: Mask
    iterations: Integers


def iterate(messages: Messages, options: Options) -> Outcome:
    """Sweep each copy until no probability is expected to rise by a share `tol` of itself any more.

    A probability that falls shows in the rise of the others, so one that vanishes need not be followed down.
    """
    weights, wiring, count = messages.weights, messages.weights.graph.wiring, len(messages.probs)
    decoding = weights.graph.is_code
    converged, iterations = np.zeros(count, np.bool_), np.zeros(count, np.intp)
    damping, steps = np.full(count, float(options.damping or 0)), np.zeros((count, 2))
    before = messages.probs.copy()
    oscillation = _Oscillation(count)
    active = np.flatnonzero(~messages.escaped)
    for iteration in range(1, options.max_iterations + 1):
        if not len(active):
            break
        messages.sweep(active, damping, iteration)
        _compare(active, messages.probs, before, steps, float(options.tol), converged)
        if decoding:
            _mark_decoded(active, messages.probs, wiring.starts, wiring.nodes, weights.odd, converged)
        iterations[active] = iteration
        active = active[~(messages.escaped | converged if options.tol > 0 else messages.escaped)[active]]
        if options.damping is None:
            oscillation.path += steps[:, 0]
            if iteration % WINDOW == 0:
                restless = active[~converged[active]]
                swinging = restless[oscillation.judge(restless, before)]
                damping[swinging] = np.minimum((1 + damping[swinging]) / 2, MOST_DAMPING)
    return Outcome(converged, iterations)


class _Oscillation:
    """A copy oscillates if over a window its beliefs travel far, end near their start, and hardly slow down."""

    def __init__(self, count: int) -> None:
        self.path, self._last_path = np.zeros(count), np.full(count, np.inf)
        self._start: Floats | None = None

    def judge(self, copies: Integers, probs: Floats) -> Mask:
        if self._start is None:
            self._start = np.zeros_like(probs)
        distance, path = np.abs(probs[copies] - self._start[copies]).sum(axis=1), self.path[copies]
        swinging = (distance < path / 2) & (path > self._last_path[copies] / 2)
        self._start[copies], self._last_path[copies] = probs[copies], np.where(swinging, np.inf, path)
        self.path[:] = 0
        return swinging


@borrowing
def _compare(active: Integers, probs: Floats, before: Floats, steps: Floats, tol: float, converged: Mask) -> None:
    """`steps` keeps each copy's last distance moved, and its ratio to the one before: the rate of convergence."""
    for copy in active:
        bound = 1 + max(tol * (1 - steps[copy, 1]), ROUNDING)
        rising, moved = 0, 0.0
        for state in range(probs.shape[1]):
            now, then = probs[copy, state], before[copy, state]
            rising += now > then * bound + 1e-300
            moved += abs(now - then)
            before[copy, state] = now
        steps[copy, 1] = min(moved / steps[copy, 0], SLOWEST) if steps[copy, 0] > 0 else 0.0
        steps[copy, 0], converged[copy] = moved, rising == 0


@borrowing
def _mark_decoded(
    active: Integers, probs: Floats, starts: Integers, nodes: Integers, odd: Array, decoded: Mask
) -> None:
    for copy in active:
        doubtful = 0
        for state in range(probs.shape[1]):
            doubtful += (probs[copy, state] > DOUBT) & (probs[copy, state] < 1 - DOUBT)
        if doubtful:
            continue
        for check in range(len(starts) - 1):
            ones = np.intp(odd[copy % len(odd), check])
            for edge in range(np.uintp(starts[check]), np.uintp(starts[check + 1])):
                ones += probs[copy, np.uintp(2 * nodes[edge] + 1)] > 0.5
            if ones % 2:
                break
        else:
            decoded[copy] = True
