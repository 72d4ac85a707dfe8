"""Learns inputs from an evidence that is noisy, or has small jumps.

Every trial draws the same random numbers. Newton steps come from differences over a stencil that is as wide as the
estimate is uncertain, so that the curvature stands clear of the noise.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.errors import Error
from fgdsl.regions.sequential.plan import seed_of

LEAST_GAINS = {True: 0.1, False: 1e-3}  # with and without noise
LEAST_BENDS = {True: 2.0, False: 0.04}  # twice the fall of the evidence along an arm of the stencil
BEND_OVER_NOISE, MOST_NOISE = 8.0, 2.0
LONGEST_ARM, LONGEST_STEP = 0.7, 2.0  # in the units of the inputs' charts
MOST_ITERATIONS = 50


def learn(given: Callable[..., Iterator[Any]], options: Any, learned: Sequence[Any], noisy: bool = False) -> Any:
    """`given(options, *values)` yields the log evidence, and then the posterior. `learned` are `fitting.points`."""
    most = options.max_iterations if options.max_fit_iterations == options.max_iterations else MOST_ITERATIONS
    options = replace(options, rng=seed_of(options), max_iterations=max(options.max_iterations, MOST_ITERATIONS))
    values = [point.start[()] for point in learned]
    ends = np.cumsum([point.start.size for point in learned])

    def moved(z: Floats) -> list[Any]:
        parts = zip(learned, map(np.asarray, values), np.split(z, ends[:-1]), strict=True)
        return [point.chart(value, {})(own.reshape(value.shape))[()] for point, value, own in parts]

    def evidence(z: Floats, other_seed: int = 0) -> float:
        try:
            return float(next(given(replace(options, rng=options.rng + other_seed), *moved(z))))
        except Error:
            return -math.inf

    history, arms, converged = [float(next(given(options, *values)))], 0.3 * np.eye(ends[-1]), False
    while not converged and len(history) <= most:
        repeats = [history[-1], *(evidence(0 * arms[0], seed) for seed in (1, 2, 3) if noisy)]
        noise = float(np.std(np.fmax(repeats, history[-1] - 1e3), ddof=noisy))
        slope, curvature = _differences(evidence, arms, history[-1])
        if not np.isfinite(curvature).all():
            arms /= 4
            history.append(history[-1])
            continue
        bends, turn = np.linalg.eigh(curvature)
        arms, slope, wanted = turn.T @ arms, turn.T @ slope, max(LEAST_BENDS[noisy], BEND_OVER_NOISE * noise)
        bends = np.maximum(np.abs(bends), wanted / 9)
        step, gain = slope / bends @ arms, slope @ (slope / bends) / 2
        step *= min(1, LONGEST_STEP / (np.abs(step).max() or 1))
        for _ in range(4):  # a gain that the noise hides is taken on trust
            if (found := evidence(step)) > history[-1] - 3 * noise:
                break
            step /= 3
        else:
            step, found = 0 * step, history[-1]
        has_stalled = len(history) > 3 and gain < 1 and found < history[-3] + LEAST_GAINS[noisy]
        converged = len(history) > 1 and noise < MOST_NOISE and (gain < LEAST_GAINS[noisy] or has_stalled)
        values = moved(step)
        history.append(found)
        arms *= np.minimum(np.sqrt(wanted / bends), LONGEST_ARM / np.abs(arms).max(axis=1))[:, None]
    _, posterior = given(options, *values)
    posterior.params = {point.name: value for point, value in zip(learned, values, strict=True)}
    posterior.history, posterior.iterations = history, len(history) - 1
    posterior.converged &= bool(converged)
    if noise >= MOST_NOISE:
        posterior.remarks.append(f"The log evidence has a noise of {noise:.2g}, too much to learn by; add particles.")
    return posterior


def _differences(function: Callable[[Floats], float], arms: Floats, centre: float) -> tuple[Floats, Floats]:
    """The gradient and minus the Hessian at zero, in units of the arms."""
    above, below = (np.array([function(sign * arm) for arm in arms]) for sign in (1, -1))
    curvature = np.diag(2 * centre - above - below)
    for i, j in combinations(range(len(arms)), 2):
        along = 2 * centre - function(arms[i] + arms[j]) - function(-arms[i] - arms[j])
        curvature[i, j] = curvature[j, i] = (along - curvature[i, i] - curvature[j, j]) / 2
    return (above - below) / 2, curvature
