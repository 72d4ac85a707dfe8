"""The two-filter smoother, for a sequence that holds one element at a time and has noise in every step.

With one element there is nothing to turn and nothing that cancels, so it needs no tape.
"""

from __future__ import annotations

import math

import numpy as np

from fgdsl.arrays import Array, Floats
from fgdsl.kernels import kernel
from fgdsl.regions.gaussian.chain_batches import ASK, DEFINE, FLAT, OBSERVE, SITE, Batch
from fgdsl.regions.gaussian.chain_vectors import pointer

LOG_TWO_PI = math.log(2 * math.pi)


def serves(batch: Batch) -> bool:
    if batch.kind == FLAT or batch.weights.shape[1:] != (1, 1):
        return False
    is_start = batch.kind == DEFINE and not batch.weights.any()
    return is_start or batch.kind in (SITE, ASK) or (batch.noise.size > 0 and batch.noise.min() > 1e-100)


@kernel
def forward(
    sequence: Array, layouts: Array, batch: Array, numbers: Floats, sites: Floats, means: Floats, variances: Floats
) -> float:
    """Leaves the prediction at each site and query. Gives the log normaliser, which is infinite if improper."""
    number = pointer(numbers)
    mean = variance = exponent = 0.0
    determinant, observed = 1.0, 0
    for operation in sequence:
        layout = layouts[pointer(batch)[operation]]
        weight = number[layout.weights + operation * layout.weights_step]
        offset = number[layout.offsets + operation * layout.offsets_step]
        noise = number[layout.noise + operation * layout.noise_step] if layout.sources else 0.0
        predicted, spread = weight * mean + offset, weight * weight * variance
        if layout.kind == DEFINE:
            if variance < 0 <= spread + noise * noise:
                return np.inf
            mean, variance = predicted, spread + noise * noise
            continue
        if layout.kind == OBSERVE:
            if np.isnan(offset):
                continue
            growth = spread + noise
            exponent -= predicted * predicted / growth
            mean, variance = mean - predicted * (weight * variance / growth), variance * noise / growth
            observed += 1
        else:
            result = layout.results + operation * layout.results_step
            pointer(means)[result], pointer(variances)[result] = mean, variance
            if layout.kind == ASK:
                continue
            precision, weighted_mean = sites[0, result], sites[1, result]
            growth, pull = 1 + precision * spread, weighted_mean - precision * predicted
            exponent += (predicted * (weighted_mean + pull) + weighted_mean * weighted_mean * spread) / growth
            mean, variance = mean + pull * (weight * variance / growth), variance / growth
        if growth == 0:
            return np.inf
        determinant *= abs(growth)
        if not 1e-100 < determinant < 1e100:
            exponent, determinant = exponent - np.log(determinant), 1.0
    return np.inf if variance < 0 else (exponent - np.log(determinant) - observed * LOG_TWO_PI) / 2


@kernel
def backward(
    sequence: Array, layouts: Array, batch: Array, numbers: Floats, sites: Floats, means: Floats, variances: Floats
) -> None:
    """Multiplies each prediction by the message from all that follows it."""
    number = pointer(numbers)
    precision = weighted_mean = 0.0
    for now in range(len(sequence) - 1, -1, -1):
        operation = pointer(sequence)[now]
        layout = layouts[pointer(batch)[operation]]
        weight = number[layout.weights + operation * layout.weights_step]
        offset = number[layout.offsets + operation * layout.offsets_step]
        noise = number[layout.noise + operation * layout.noise_step] if layout.sources else 0.0
        if layout.kind == DEFINE:
            passed = weight / (1 + precision * (noise * noise))
            precision, weighted_mean = weight * precision * passed, (weighted_mean - precision * offset) * passed
        elif layout.kind == OBSERVE:
            if not np.isnan(offset):
                precision, weighted_mean = precision + weight * weight / noise, weighted_mean - weight * offset / noise
        else:
            result = layout.results + operation * layout.results_step
            mean, variance = pointer(means)[result], pointer(variances)[result]
            growth = 1 + variance * precision
            pointer(means)[result] = offset + (weight * (mean + variance * weighted_mean) / growth if growth else 0.0)
            pointer(variances)[result] = weight * weight * variance / growth if weight else 0.0
            if layout.kind == SITE:
                precision += weight * weight * sites[0, result]
                weighted_mean += weight * (sites[1, result] - sites[0, result] * offset)
