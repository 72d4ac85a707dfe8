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

WIDTHS = {True: 1.5, False: 0.2}  # of the stencil, in standard errors, with and without noise
LEAST_GAINS = {True: 0.1, False: 1e-3}
LONGEST_ARM, LONGEST_STEP = 0.5, 2.0  # in the units of the inputs' charts
MOST_ITERATIONS = 50


def learn(given: Callable[..., Iterator[Any]], options: Any, learned: Sequence[Any], noisy: bool = False) -> Any:
    """`given(options, *values)` yields the log evidence, and then the posterior. `learned` are `fitting.points`."""
    options = replace(options, rng=seed_of(options))
    most = options.max_fit_iterations if options.max_fit_iterations == options.max_iterations else MOST_ITERATIONS
    inner = replace(options, max_iterations=max(options.max_iterations, MOST_ITERATIONS))
    values = [point.start[()] for point in learned]
    ends = np.cumsum([point.start.size for point in learned])

    def moved(z: Floats) -> list[Any]:
        parts = zip(learned, map(np.asarray, values), np.split(z, ends[:-1]), strict=True)
        return [point.chart(value, {})(own.reshape(value.shape))[()] for point, value, own in parts]

    def evidence(z: Floats) -> float:
        try:
            return float(next(given(inner, *moved(z))))
        except Error:
            return -math.inf

    history, arms, converged = [float(next(given(inner, *values)))], 0.2 * np.eye(ends[-1]), False
    while not converged and len(history) <= most:
        slope, curvature = _differences(evidence, arms, history[-1])
        if not np.isfinite(curvature).all():
            arms /= 4
            history.append(history[-1])
            continue
        bends, turn = np.linalg.eigh(curvature)
        arms, slope = turn.T @ arms, turn.T @ slope
        bends = np.maximum(np.abs(bends), WIDTHS[noisy] ** 2 / 9)
        step, gain = slope / bends @ arms, slope @ (slope / bends) / 2
        step *= min(1, LONGEST_STEP / (np.abs(step).max() or 1))
        converged = gain < LEAST_GAINS[noisy] and len(history) > 1
        for _ in range(4):  # a gain that the noise hides is taken on trust
            if (found := evidence(step)) > history[-1] - (1.0 if noisy else 0.0):
                break
            step /= 3
        else:
            step, found, converged = 0 * step, history[-1], gain < 10 * LEAST_GAINS[noisy]
        converged |= len(history) > 3 and gain < 1 and found < history[-3] + LEAST_GAINS[noisy]
        values = moved(step)
        history.append(found)
        arms *= np.minimum(WIDTHS[noisy] / np.sqrt(bends), LONGEST_ARM / np.abs(arms).max(axis=1))[:, None]
    _, posterior = given(inner, *values)
    posterior.params = {point.name: value for point, value in zip(learned, values, strict=True)}
    posterior.history, posterior.iterations = history, len(history) - 1
    posterior.converged &= bool(converged)
    return posterior


def _differences(function: Callable[[Floats], float], arms: Floats, centre: float) -> tuple[Floats, Floats]:
    """The gradient and minus the Hessian at zero, in units of the arms."""
    above, below = (np.array([function(sign * arm) for arm in arms]) for sign in (1, -1))
    curvature = np.diag(2 * centre - above - below)
    for i, j in combinations(range(len(arms)), 2):
        along = 2 * centre - function(arms[i] + arms[j]) - function(-arms[i] - arms[j])
        curvature[i, j] = curvature[j, i] = (along - curvature[i, i] - curvature[j, j]) / 2
    return (above - below) / 2, curvature
