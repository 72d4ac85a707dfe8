"""When belief propagation damps itself and when it stops. Each copy decides for itself."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from fgdsl.arrays import Array, Floats, Integers, Mask
from fgdsl.kernels import nested
from fgdsl.regions.discrete.form import Options
from fgdsl.regions.discrete.loopy.weights import Weights

ROUNDING = 1e-13  # a smaller relative change is no change
SLOWEST = 0.99  # rate of convergence that is allowed for
DOUBT = 0.01  # a frame of a code is decoded when its checks hold and no bit is more doubtful
WINDOW = 10  # iterations over which oscillation is judged
MOST_DAMPING = 0.75


class Progress(NamedTuple):
    """For each copy."""

    converged: Mask
    iterations: Integers
    damping: Floats
    before: Floats  # the probabilities of one iteration ago
    steps: Floats  # the last distance moved, its ratio to the one before, and the sum over this window
    tol: float
    starts: Integers  # of the checks of a code, or of none
    nodes: Integers
    odd: Array


class Messages(Protocol):
    weights: Weights
    probs: Floats
    escaped: Mask

    def sweep(self, active: Integers, progress: Progress, last: int) -> None:
        """Iterate each copy until it `is_settled` or has escaped, or up to iteration `last`."""


def iterate(messages: Messages, options: Options) -> Progress:
    """Sweep each copy until no probability is expected to rise by a share `tol` of itself any more.

    A probability that falls shows in the rise of the others, so one that vanishes need not be followed down.
    """
    graph, count = messages.weights.graph, len(messages.probs)
    converged, iterations = np.zeros(count, np.bool_), np.zeros(count, np.intp)
    damping, steps = np.full(count, float(options.damping or 0)), np.zeros((count, 3))
    code = graph.wiring.starts[: None if graph.is_code else 1], graph.wiring.nodes, messages.weights.odd
    progress = Progress(converged, iterations, damping, messages.probs.copy(), steps, float(options.tol), *code)
    oscillation, active = _Oscillation(steps[:, 2]), np.flatnonzero(~messages.escaped)
    for done in range(0, options.max_iterations, WINDOW):
        messages.sweep(active, progress, min(done + WINDOW, options.max_iterations))
        active = active[~(messages.escaped | converged if options.tol > 0 else messages.escaped)[active]]
        if not len(active):
            break
        if options.damping is None:
            restless = active[~converged[active]]
            swinging = restless[oscillation.judge(restless, progress.before)]
            damping[swinging] = np.minimum((1 + damping[swinging]) / 2, MOST_DAMPING)
    return progress


class _Oscillation:
    """A copy oscillates if over a window its beliefs travel far, end near their start, and hardly slow down."""

    def __init__(self, path: Floats) -> None:
        self.path, self._last_path = path, np.full(len(path), np.inf)
        self._start: Floats | None = None

    def judge(self, copies: Integers, probs: Floats) -> Mask:
        if self._start is None:
            self._start = np.zeros_like(probs)
        distance, path = np.abs(probs[copies] - self._start[copies]).sum(axis=1), self.path[copies]
        swinging = (distance < path / 2) & (path > self._last_path[copies] / 2)
        self._start[copies], self._last_path[copies] = probs[copies], np.where(swinging, np.inf, path)
        self.path[:] = 0
        return swinging


@nested
def is_settled(progress: Progress, copy: int, probs: Floats) -> bool:
    """Count an iteration, and tell whether it is the copy's last."""
    before, steps, rising, moved = progress.before[copy], progress.steps[copy], 0, 0.0
    bound = 1 + max(progress.tol * (1 - steps[1]), ROUNDING)
    for state in range(len(probs)):
        now, then = probs[state], before[state]
        rising += now > then * bound + 1e-300
        moved += abs(now - then)
        before[state] = now
    steps[1] = min(moved / steps[0], SLOWEST) if steps[0] > 0 else 0.0
    steps[0], steps[2] = moved, steps[2] + moved
    progress.iterations[copy] += 1
    progress.converged[copy] = rising == 0 or (len(progress.starts) > 1 and _is_decoded(progress, copy, probs))
    return progress.converged[copy] and progress.tol > 0


@nested
def _is_decoded(progress: Progress, copy: int, probs: Floats) -> bool:
    starts, nodes, odd = progress.starts, progress.nodes, progress.odd[copy % len(progress.odd)]
    for first in range(0, len(probs), 512):
        doubtful = 0
        for state in range(np.uintp(first), np.uintp(min(first + 512, len(probs)))):
            doubtful += (probs[state] > DOUBT) & (probs[state] < 1 - DOUBT)
        if doubtful:
            return False
    for check in range(len(starts) - 1):
        ones = np.intp(odd[check])
        for edge in range(np.uintp(starts[check]), np.uintp(starts[check + 1])):
            ones += probs[np.uintp(2 * nodes[edge] + 1)] > 0.5
        if ones & 1:
            return False
    return True
