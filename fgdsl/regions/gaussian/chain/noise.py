"""Correlated noise, rewritten as independent noise."""

from __future__ import annotations

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.kernels import kernel

ROUNDING = 1e-13  # a difference this much smaller than its operands is zero
MANY = 5000  # weights, from which on it pays to eliminate once for all the operations that share them


def roots(covariances: Floats) -> Floats:
    """For each of a stack of positive semi-definite matrices, an R with R Rᵀ equal to it."""
    result = np.zeros(covariances.shape)
    _pivoted_cholesky(np.array(covariances, order="C"), result, np.empty(covariances.shape[-1]))
    return result


def decorrelate(weights: Floats, offsets: Floats, covariances: Floats) -> tuple[Floats, Floats, Floats]:
    """Subtract from each observed row what the rows before it say about its noise. Gives the variances left too."""
    count, rows = offsets.shape
    if count * weights[0].size > MANY and len(weights) == len(covariances) == 1 and _gaps_are_whole(offsets):
        both, _, variances = decorrelate(np.dstack([weights, np.eye(rows)[None]]), np.zeros((1, rows)), covariances)
        if variances.all():  # otherwise an offset that cancels must be an exact zero
            return both[:, :, :-rows], offsets @ both[0, :, -rows:].T, variances
    weights = weights.repeat(count // len(weights), axis=0)
    offsets, variances = np.array(offsets, order="C"), np.ones(offsets.shape)
    _eliminate(np.array(covariances, order="C"), weights, offsets, variances, np.empty((rows, rows)))
    return weights, offsets, variances


def _gaps_are_whole(offsets: Floats) -> bool:
    missing = np.isnan(offsets)
    return all(np.array_equal(column, missing[:, 0]) for column in missing.T[1:])


@kernel
def _pivoted_cholesky(left: Floats, result: Floats, whole: Floats) -> None:
    """The pivot is the row with the greatest share of its variance left, so units do not matter."""
    count, rows, _ = left.shape
    for n in range(count):
        for i in range(rows):
            whole[i] = left[n, i, i]
        for column in range(rows):
            pivot, share = -1, ROUNDING
            for i in range(rows):
                if left[n, i, i] > share * whole[i] > 0:
                    pivot, share = i, left[n, i, i] / whole[i]
            if pivot < 0:
                break
            scale = 1 / np.sqrt(left[n, pivot, pivot])
            for i in range(rows):
                result[n, i, column] = left[n, i, pivot] * scale if whole[i] > 0 else 0.0
            whole[pivot] = 0.0
            for i in range(rows):
                for j in range(rows):
                    left[n, i, j] -= result[n, i, column] * result[n, j, column]


@kernel
def _difference(left: float, right: float) -> float:
    return 0.0 if abs(left - right) <= ROUNDING * abs(left) else left - right


@kernel
def _eliminate(covariances: Floats, weights: Floats, offsets: Floats, variances: Floats, left: Floats) -> None:
    count, rows, reads = weights.shape
    for n in range(count):
        which = min(n, len(covariances) - 1)
        for i in range(rows):
            for j in range(i + 1):
                left[i, j] = covariances[which, i, j]
        for pivot in range(rows):
            variance = left[pivot, pivot] if left[pivot, pivot] > ROUNDING * covariances[which, pivot, pivot] else 0.0
            variances[n, pivot] = variance
            if variance == 0 or np.isnan(offsets[n, pivot]):
                continue
            for i in range(pivot + 1, rows):
                gain = left[i, pivot] / variance
                offsets[n, i] = _difference(offsets[n, i], gain * offsets[n, pivot])
                for k in range(reads):
                    weights[n, i, k] = _difference(weights[n, i, k], gain * weights[n, pivot, k])
                for j in range(pivot + 1, i + 1):
                    left[i, j] -= gain * left[j, pivot]
