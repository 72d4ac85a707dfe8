"""The two-filter smoother, for a sequence that holds one element at a time and has noise in every step.

With one element there is nothing to turn and nothing that cancels, so it needs no tape. The two filters start from the
two ends at once. Until they meet each leaves its message at the sites and queries, and from there on each multiplies.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from fgdsl.arrays import Array, Floats
from fgdsl.kernels import kernel
from fgdsl.regions.gaussian.chain.batches import ASK, DEFINE, FLAT, NOTHING, OBSERVE, SITE, Batch
from fgdsl.regions.gaussian.chain.schedule import Operations
from fgdsl.regions.gaussian.vectors import part, pointer
from fgdsl.rules.normal import LOG_TWO_PI
from fgdsl.threads import both

LONG = 50_000  # operations, from which on a second thread pays


def serves(batch: Batch) -> bool:
    if batch.kind == FLAT or batch.weights.shape[1:] != (1, 1):
        return False
    is_start = batch.kind == DEFINE and not batch.weights.any()
    return is_start or batch.kind in (SITE, ASK) or (batch.noise.size > 0 and np.abs(batch.noise).min() > 1e-100)


def holds_one(sequence: Array, operations: Operations) -> bool:
    """Whether every operation reads the element that was defined last, or nothing."""
    return bool(_holds_one(sequence, *operations))


def run(sequence: Array, operations: Operations, numbers: Floats, sites: Floats, *results: Floats) -> float:
    """Fills in the means and variances. Gives the log normaliser, which is infinite if improper."""
    prediction, message, log_normaliser = np.zeros(2), np.zeros(2), 0.0
    shared = operations.layouts, operations.batch, numbers, sites, *results
    halves = sequence[: len(sequence) // 2], sequence[len(sequence) // 2 :]
    for met in False, True:
        forward = partial(_forward, halves[met], *shared, prediction, met)
        backward = partial(_backward, halves[not met], *shared, message, met)
        log_normaliser += (both(forward, backward) if len(sequence) > LONG else (forward(), backward()))[0]
        if log_normaliser == math.inf:
            break
    return math.inf if prediction[1] < 0 else log_normaliser


@kernel
def _holds_one(sequence: Array, layouts: Array, batch: Array, links: Array) -> bool:
    held = NOTHING
    for operation in sequence:
        layout = layouts[pointer(batch)[operation]]
        read = pointer(links)[layout.reads + operation * layout.reads_step]
        if read != held and read != NOTHING:
            return False
        if layout.kind == DEFINE:
            held = pointer(links)[layout.targets + operation * layout.targets_step]
    return True


@part
def _product(
    weight: float, offset: float, mean: float, variance: float, precision: float, weighted_mean: float
) -> tuple[float, float]:
    """The belief in offset + weight · element, from its prediction and the message from all that follows."""
    growth = 1 + variance * precision
    share = weight / growth
    return offset + (
        share * (mean + variance * weighted_mean) if growth else 0.0
    ), share * weight * variance if weight else 0.0


@part
def _noise(own: float, mean: float, variance: float, precision: float, weighted_mean: float) -> tuple[float, float]:
    """The belief in minus a definition's noise of variance `own`, from the same two for the element that it defines."""
    share = own / (1 + variance * precision)
    return share * (precision * mean - weighted_mean), share * (1 + (variance - own) * precision)


@kernel
def _forward(
    sequence: Array,
    layouts: Array,
    batch: Array,
    numbers: Floats,
    sites: Floats,
    means: Floats,
    variances: Floats,
    prediction: Floats,
    met: bool,
) -> float:
    number, first, second = pointer(numbers), pointer(means), pointer(variances)
    mean, variance, exponent, determinant, observed = prediction[0], prediction[1], 0.0, 1.0, 0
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
            if layout.answers:
                result = layout.results + operation * layout.results_step
                first[result], second[result] = (
                    _noise(noise * noise, mean, variance, first[result], second[result]) if met else (mean, variance)
                )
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
            first[result], second[result] = (
                _product(weight, offset, mean, variance, first[result], second[result]) if met else (mean, variance)
            )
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
    prediction[0], prediction[1] = mean, variance
    return (exponent - np.log(determinant) - observed * LOG_TWO_PI) / 2


@kernel
def _backward(
    sequence: Array,
    layouts: Array,
    batch: Array,
    numbers: Floats,
    sites: Floats,
    means: Floats,
    variances: Floats,
    message: Floats,
    met: bool,
) -> None:
    number, first, second = pointer(numbers), pointer(means), pointer(variances)
    precision, weighted_mean = message[0], message[1]
    for now in range(len(sequence) - 1, -1, -1):
        operation = pointer(sequence)[now]
        layout = layouts[pointer(batch)[operation]]
        weight = number[layout.weights + operation * layout.weights_step]
        offset = number[layout.offsets + operation * layout.offsets_step]
        noise = number[layout.noise + operation * layout.noise_step] if layout.sources else 0.0
        result, own = layout.results + operation * layout.results_step, (precision, weighted_mean)
        if layout.kind == DEFINE:
            if layout.answers:
                first[result], second[result] = (
                    _noise(noise * noise, first[result], second[result], *own) if met else own
                )
            passed = weight / (1 + precision * (noise * noise))
            precision, weighted_mean = weight * precision * passed, (weighted_mean - precision * offset) * passed
        elif layout.kind == OBSERVE:
            if not np.isnan(offset):
                precision, weighted_mean = precision + weight * weight / noise, weighted_mean - weight * offset / noise
        else:
            first[result], second[result] = (
                _product(weight, offset, first[result], second[result], *own) if met else own
            )
            if layout.kind == SITE:
                precision += weight * weight * sites[0, result]
                weighted_mean += weight * (sites[1, result] - sites[0, result] * offset)
    message[0], message[1] = precision, weighted_mean
