"""The backward pass: undoes the filter's changes of variables, carrying the posterior of its sources.

Beside their covariance it carries, for cavities, their prior covariance minus that. Neither can be had from the other
with all its digits.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Floats, aligned
from fgdsl.kernels import kernel
from fgdsl.regions.gaussian.chain.root_sources import ASKED, CUT, FOOTER, KEPT, SHIFTED, SITED, TURNED
from fgdsl.regions.gaussian.vectors import (
    LANES,
    Pointer,
    ahead,
    clear,
    dot,
    load,
    padded,
    part,
    pointer,
    repeat,
    store,
)

# Marks the variance of a source that is still flat where filtering cuts the tape. It reaches no finite result.
UNBOUNDED = 1e200


class Results(NamedTuple):
    """The cavities of all sites and the marginals of all queries, one batch after another."""

    means: Floats
    variances: Floats
    covariances: Floats


class _Posterior(NamedTuple):
    stride: int
    has_sites: bool
    signs: Pointer
    mean: Pointer
    covariance: Pointer
    explained: Pointer
    units: Pointer
    step: Pointer
    scales: Pointer
    product: Pointer
    spare: Pointer  # a matrix


def run(tape: Floats, stride: int, has_sites: bool, filtering: bool, results: Results, *last: Floats) -> None:
    """`last` is the posterior mean and covariance of the sources at the end of the tape, if it leaves any."""
    floats = aligned((3 * stride + 7) * stride)
    floats[:] = 0
    if last:
        lines, count = floats.reshape(-1, stride), len(last[0])
        lines[0, :count], lines[1, :count], lines[7 : 7 + count, :count] = 1.0, *last
    _run(tape, floats, stride, has_sites, filtering, *results)


@kernel
def _run(
    tape: Floats,
    floats: Floats,
    stride: int,
    has_sites: bool,
    filtering: bool,
    means: Floats,
    variances: Floats,
    covariances: Floats,
) -> None:
    signs = pointer(floats)
    mean, step, scales = ahead(signs, stride), ahead(signs, 2 * stride), ahead(signs, 3 * stride)
    product, units, matrix = ahead(signs, 4 * stride), ahead(signs, 6 * stride - 1), ahead(signs, 7 * stride)
    explained, spare = ahead(matrix, stride * stride), ahead(matrix, 2 * stride * stride)
    posterior = _Posterior(stride, has_sites, signs, mean, matrix, explained, units, step, scales, product, spare)
    units[0] = 1.0
    end = len(tape)
    while end:
        footer = ahead(pointer(tape), end - FOOTER)
        kind, count = int(footer[FOOTER - 2]), int(footer[FOOTER - 1])
        length = padded(count)
        if kind == TURNED:
            _turn_back(posterior, count, ahead(footer, -length), footer)
        elif kind == KEPT:
            length *= 2
            _restore(posterior, count, ahead(footer, -length), int(footer[0]))
        elif kind == SHIFTED:
            for k in range(0, count, LANES):
                store(mean, k, load(mean, k) + load(footer, k - length))
        elif kind == SITED:
            length, result = LANES, int(footer[1])
            means[result], variances[result] = _cavity(posterior, int(footer[0]), footer[2], ahead(footer, -length))
        elif kind == ASKED:
            rows, result = int(footer[0]), int(footer[1])
            length = rows * length + padded(rows)
            into = ahead(pointer(means), result), ahead(pointer(variances), result)
            block = ahead(pointer(covariances), int(footer[2]))
            _marginal(posterior, count, rows, ahead(footer, -length), filtering, into[0], into[1], block)
        elif kind == CUT:
            length = 0
            if filtering:
                _forget(posterior, count)
        end -= length + FOOTER


@part
def _combine(weights: Pointer, matrix: Pointer, stride: int, count: int, into: Pointer) -> None:
    """into = weights @ matrix."""
    for k in range(0, count, LANES):
        even, odd = repeat(0.0), repeat(0.0)
        for n in range(0, count, 2):
            even = even + weights[n] * load(matrix, n * stride + k)
            odd = odd + weights[n + 1] * load(matrix, (n + 1) * stride + k)
        store(into, k, even + odd)


@part
def _turn_back(posterior: _Posterior, count: int, normal: Pointer, footer: Pointer) -> None:
    pivot, factor, shift, scale, sign = int(footer[0]), footer[1], footer[2], footer[3], footer[4]
    unit, mean, step = ahead(posterior.units, -pivot), posterior.mean, posterior.step
    posterior.signs[pivot] = sign
    for k in range(0, count, LANES):
        scales = (1.0 - load(unit, k)) + scale * load(unit, k)
        signs = load(posterior.signs, k)
        store(posterior.scales, k, scales)
        store(step, k, load(unit, k) if sign == 0 else load(normal, k) * signs * factor)
        store(mean, k, load(mean, k) * scales + shift * load(unit, k))
    along = dot(normal, mean, count)
    for k in range(0, count, LANES):
        store(mean, k, load(mean, k) - along * load(step, k))
    for carried in range(1 + posterior.has_sites):
        matrix = posterior.explained if carried else posterior.covariance
        if scale != 1:
            _rescale(posterior, count, matrix)
        if carried:
            matrix[pivot * posterior.stride + pivot] += sign * footer[5]
        _reflect(posterior, count, normal, matrix)


@part
def _rescale(posterior: _Posterior, count: int, matrix: Pointer) -> None:
    for k in range(0, count, LANES):
        scales = load(posterior.scales, k)
        for n in range(count):
            place = n * posterior.stride + k
            store(matrix, place, load(matrix, place) * scales * posterior.scales[n])


@part
def _reflect(posterior: _Posterior, count: int, normal: Pointer, matrix: Pointer) -> None:
    """matrix = T matrix Tᵀ, where T = I − step normalᵀ."""
    step, product = posterior.step, posterior.product
    _combine(normal, matrix, posterior.stride, count, product)
    half = dot(normal, product, count) / 2
    for k in range(0, count, LANES):
        store(product, k, load(product, k) - half * load(step, k))
    for k in range(0, count, LANES):
        steps, products = load(step, k), load(product, k)
        for n in range(count):
            place = n * posterior.stride + k
            store(matrix, place, load(matrix, place) - step[n] * products - product[n] * steps)


@part
def _restore(posterior: _Posterior, count: int, body: Pointer, kept: int) -> None:
    """Bring back the dropped sources, whose posterior is their prior."""
    stride, spare, places = posterior.stride, posterior.spare, ahead(body, padded(count))
    for k in range(0, count, LANES):
        store(posterior.signs, k, load(body, k))
        store(spare, k, load(posterior.mean, k))
        store(posterior.mean, k, repeat(0.0))
    for n in range(kept):
        posterior.mean[int(places[n])] = spare[n]
    for carried in range(1 + posterior.has_sites):
        matrix = posterior.explained if carried else posterior.covariance
        for n in range(count):
            for k in range(0, count, LANES):
                store(spare, n * stride + k, load(matrix, n * stride + k))
                store(matrix, n * stride + k, load(posterior.units, k - n) * (1.0 - carried))
        for n in range(kept):
            row = ahead(matrix, int(places[n]) * stride)
            for k in range(kept):
                row[int(places[k])] = spare[n * stride + k]


@part
def _forget(posterior: _Posterior, count: int) -> None:
    """Forget all that came later."""
    clear(posterior.mean, count)
    for n in range(count):
        clear(ahead(posterior.covariance, n * posterior.stride), count)
        clear(ahead(posterior.explained, n * posterior.stride), count)
        posterior.covariance[n * posterior.stride + n] = posterior.signs[n] if posterior.signs[n] else UNBOUNDED


@part
def _cavity(posterior: _Posterior, pivot: int, loading: float, body: Pointer) -> tuple[float, float]:
    """The prediction before the site, times what came after it. `left` is the share of variance the site left."""
    left, left_mean, precision, weighted_mean = body[0], body[1], body[2], body[3]
    if pivot < 0:
        return left_mean, 0.0
    diagonal = pivot * posterior.stride + pivot
    variance = loading * loading * posterior.covariance[diagonal]
    explained = loading * loading * posterior.explained[diagonal] if posterior.signs[pivot] else -variance
    divisor = left + precision * explained
    if divisor == 0 or variance > np.sqrt(UNBOUNDED):
        return 0.0, np.inf
    return (left_mean + loading * posterior.mean[pivot] + weighted_mean * explained) / divisor, variance / divisor


@part
def _marginal(
    posterior: _Posterior,
    count: int,
    rows: int,
    body: Pointer,
    filtering: bool,
    means: Pointer,
    variances: Pointer,
    block: Pointer,
) -> None:
    length = padded(count)
    for n in range(rows):
        row = ahead(body, n * length)
        _combine(row, posterior.covariance, posterior.stride, count, posterior.product)
        means[n] = body[rows * length + n] + (dot(row, posterior.mean, count) if count else 0.0)
        variance = dot(row, posterior.product, count) if count else 0.0
        is_improper = filtering and not 0 <= variance < np.sqrt(UNBOUNDED)
        variances[n] = np.inf if is_improper else max(variance, 0.0)
        if rows > 1:
            block[n * rows + n] = variances[n]
        for other in range(n):
            covariance = dot(ahead(body, other * length), posterior.product, count) if count else 0.0
            if filtering and abs(covariance) > np.sqrt(UNBOUNDED):
                covariance *= np.inf
            block[n * rows + other] = block[other * rows + n] = covariance
