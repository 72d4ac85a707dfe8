"""The covariance form of the filter, and the Bryson-Frazier smoother: several times as fast as the square-root form.

They subtract variances from each other, so they measure what cancels and give up where that is too much. With m and P
the filter's mean and covariance, the backward pass carries λ and Λ such that the posterior's are m + Pλ and P − PΛP.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, aligned
from fgdsl.kernels import kernel
from fgdsl.regions.gaussian.chain.batches import ASK, DEFINE, OBSERVE
from fgdsl.regions.gaussian.chain.schedule import FIRST_SLOT
from fgdsl.regions.gaussian.vectors import LANES, Pointer, ahead, dot, flip, load, part, pointer, repeat, store
from fgdsl.rules.normal import LOG_TWO_PI

LOSS = 1e4  # how many times larger than a variance the terms that it is formed from may be


class State(NamedTuple):
    """The vector and the matrix are views of the kernels' memory."""

    vector: Floats
    matrix: Floats
    memory: tuple[Floats, Array, int | None]


class _Work(NamedTuple):
    """Elements are numbered by place. An absent one has a negative place, which falls in the padding and reads as 0."""

    width: int
    stride: int
    vector: Pointer  # m, or λ
    matrix: Pointer  # P, or Λ
    identity: Pointer
    rows: Pointer  # a spare matrix
    numbers: Pointer  # spare vectors
    sizes: Pointer
    reads: Pointer  # the places of the operation's elements
    targets: Pointer


def tape_length(kind: int, rows: int, width: int) -> int:
    """The most that `forward` writes for one operation."""
    return 0 if kind < OBSERVE else rows * (_padded(width) + LANES * (kind != ASK))


def _padded(width: int) -> int:
    return max(width, 1) + LANES - 1 & -LANES


def new_state(width: int, longest: int) -> State:
    """Zeros for `width` elements, with room for operations that read up to `longest`."""
    count, width = width, _padded(width)
    stride, longest = width + LANES, max(width, longest) + 16  # so that two threads share no cache line
    floats = aligned((3 * width + 8) * stride + 2 * longest)
    floats[:] = 0
    lines = floats[: (2 * width + 8) * stride].reshape(-1, stride)
    lines[width + 8 :, :width] = np.eye(width)
    wide = width if width > LANES else None  # the narrowest kernels are compiled apart, with no loops over lanes
    return State(lines[1, :count], lines[4 : 4 + count, :count], (floats, np.zeros((2, longest), np.int64), wide))


@part
def _work(floats: Floats, places: Array, width: int) -> _Work:
    start, stride, longest = pointer(floats), width + LANES, places.shape[1]
    vector, matrix = ahead(start, stride), ahead(start, 4 * stride)
    identity, rows = ahead(matrix, (width + 4) * stride), ahead(matrix, (2 * width + 4) * stride)
    numbers, reads = ahead(rows, width * stride), pointer(places)
    return _Work(
        width, stride, vector, matrix, identity, rows, numbers, ahead(numbers, longest), reads, ahead(reads, longest)
    )


@part
def _locate(links: Pointer, count: int, slot: Pointer, places: Pointer) -> None:
    for k in range(count):
        places[k] = slot[links[k]] - FIRST_SLOT


@part
def _gather(work: _Work, weights: Pointer, length: int, matrix: Pointer, into: Pointer) -> None:
    """into = weights @ matrix[reads]."""
    for c in range(0, work.width, LANES):
        sums = repeat(0.0)
        for k in range(length):
            sums = sums + weights[k] * load(matrix, work.reads[k] * work.stride + c)
        store(into, c, sums)


@part
def _predict(work: _Work, weights: Pointer, length: int) -> tuple[float, float]:
    """The mean of a row, and its variance if the elements were independent."""
    mean = size = 0.0
    for k in range(length):
        mean += weights[k] * work.vector[work.reads[k]]
        size += weights[k] * weights[k] * work.matrix[work.reads[k] * (work.stride + 1)]
    return mean, size


@part
def _of_reads(work: _Work, weights: Pointer, length: int, vector: Pointer) -> float:
    """weights @ vector[reads], for a vector that has no padding."""
    result = 0.0
    for k in range(length):
        result += weights[k] * vector[work.reads[k]] if work.reads[k] >= 0 else 0.0
    return result


@part
def _times_matrix(work: _Work, weights: Pointer, into: Pointer) -> None:
    """into = weights @ matrix."""
    for c in range(0, work.width, LANES):
        even, odd = repeat(0.0), repeat(0.0)
        for k in range(0, work.width, 4):
            rows, stride = ahead(work.matrix, k * work.stride + c), work.stride
            even = even + (weights[k] * load(rows, 0) + weights[k + 2] * load(rows, 2 * stride))
            odd = odd + (weights[k + 1] * load(rows, stride) + weights[k + 3] * load(rows, 3 * stride))
        store(into, c, even + odd)


@part
def _on_diagonal(work: _Work, weights: Pointer) -> float:
    """weights² @ the matrix's diagonal."""
    even = odd = 0.0
    for k in range(0, work.width, 2):
        even += weights[k] * weights[k] * work.matrix[k * (work.stride + 1)]
        odd += weights[k + 1] * weights[k + 1] * work.matrix[(k + 1) * (work.stride + 1)]
    return even + odd


@part
def _flip(work: _Work, kept: float) -> None:
    """matrix = kept · matrix + (1 − kept) · matrixᵀ."""
    for a in range(0, work.width, LANES):
        for b in range(0, a + 1, LANES):
            flip(ahead(work.matrix, a * work.stride + b), ahead(work.matrix, b * work.stride + a), work.stride, kept)


@part
def _is_thin(work: _Work, rows: int) -> bool:
    """Whether a definition's column is quicker to write than the matrix is to flip."""
    return rows == 1 and work.width > LANES


@part
def _stays(work: _Work, rows: int, length: int, weights: Pointer) -> bool:
    """Whether a definition only adds to one element where it is, as a random walk's does."""
    return rows == 1 and length == 1 and weights[0] == 1 and work.reads[0] == work.targets[0]


@part
def _define(work: _Work, rows: int, length: int, weights: Pointer, offsets: Pointer, noise: Pointer) -> bool:
    """Rows first and then columns. Rounding must leave the matrix symmetric, or an unstable chain would amplify it."""
    width, stride, matrix, targets = work.width, work.stride, work.matrix, work.targets
    for n in range(rows):
        work.numbers[n], work.sizes[n] = _predict(work, ahead(weights, n * length), length)
    if _is_thin(work, rows) and not _stays(work, rows, length, weights):
        _gather(work, weights, length, matrix, work.rows)
        work.rows[targets[0]] = _of_reads(work, weights, length, work.rows)
        for k in range(width):
            matrix[k * stride + targets[0]] = matrix[targets[0] * stride + k] = work.rows[k]
    for side in range(0 if _is_thin(work, rows) else 2):
        for n in range(rows):
            _gather(work, ahead(weights, n * length), length, matrix, ahead(work.rows, n * stride))
        for n in range(rows):
            for c in range(0, width, LANES):
                store(matrix, targets[n] * stride + c, load(work.rows, n * stride + c))
        _flip(work, side / 2)
    accurate = True
    for n in range(rows):
        row = ahead(matrix, targets[n] * stride)
        for k in range(rows):
            row[targets[k]] += noise[n * rows + k]
        work.vector[targets[n]] = work.numbers[n] + offsets[n]
        accurate &= work.sizes[n] <= LOSS * row[targets[n]]
    return accurate


@kernel
def forward(
    sequence: Array,
    layouts: Array,
    batch: Array,
    links: Array,
    slots: Array,
    numbers: Floats,
    tape: Floats,
    floats: Floats,
    places: Array,
    wide: int | None,
    means: Floats,
    variances: Floats,
    covariances: Floats,
) -> tuple[float, int]:
    """Writes each row's covariance with the elements on the tape. Gives how far, or -1 if too much cancels."""
    width = LANES if wide is None else wide
    work = _work(floats, places, width)
    written, observed, exponent, determinant = 0, 0, 0.0, 1.0
    for operation in sequence:
        layout = layouts[pointer(batch)[operation]]
        rows, length = layout.rows, layout.length
        weights = ahead(pointer(numbers), layout.weights + operation * layout.weights_step)
        offsets = ahead(pointer(numbers), layout.offsets + operation * layout.offsets_step)
        noise = ahead(pointer(numbers), layout.noise + operation * layout.noise_step)
        _locate(ahead(pointer(links), layout.reads + operation * layout.reads_step), length, pointer(slots), work.reads)
        if layout.kind < OBSERVE:
            targets = ahead(pointer(links), layout.targets + operation * layout.targets_step)
            _locate(targets, rows, pointer(slots), work.targets)
            if layout.kind != DEFINE or not _define(work, rows, length, weights, offsets, noise):
                return 0.0, -1
            continue
        for n in range(rows):
            if np.isnan(offsets[n]):
                continue
            own, link = ahead(weights, n * length), ahead(pointer(tape), written)
            _gather(work, own, length, work.matrix, link)
            mean, size = _predict(work, own, length)
            mean += offsets[n]
            if layout.kind == ASK:
                result = layout.results + operation * layout.results_step + n
                pointer(means)[result], pointer(variances)[result] = mean, size
                written += width
                continue
            spread = noise[n] + _of_reads(work, own, length, link)
            if not size <= LOSS * noise[n]:
                return 0.0, -1
            precision = 1 / spread
            for c in range(0, width, LANES):
                gains = load(link, c) * precision
                store(work.vector, c, load(work.vector, c) - mean * gains)
                for k in range(width):
                    store(work.matrix, k * work.stride + c, load(work.matrix, k * work.stride + c) - link[k] * gains)
            link[width], link[width + 1] = precision, mean
            written, observed = written + width + LANES, observed + 1
            exponent, determinant = exponent + mean * mean * precision, determinant * spread
            if not 1e-100 < determinant < 1e100:
                exponent, determinant = exponent + np.log(determinant), 1.0
    return -(exponent + np.log(determinant) + observed * LOG_TWO_PI) / 2, written


@part
def _subtract_both_ways(work: _Work, one: Pointer, other: Pointer) -> None:
    """matrix −= oneᵀ other + otherᵀ one."""
    for c in range(0, work.width, LANES):
        ones, others = load(one, c), load(other, c)
        for k in range(work.width):
            place = k * work.stride + c
            store(work.matrix, place, load(work.matrix, place) - one[k] * others - other[k] * ones)


@part
def _undefine_one(work: _Work, length: int, weights: Pointer) -> None:
    """With the target's row r and diagonal d taken out of Λ: Λ += rowᵀ r + rᵀ row + d · rowᵀ row."""
    target, row, pull = work.targets[0], work.rows, work.numbers
    own = ahead(work.matrix, target * work.stride)
    half, own[target] = own[target] / 2, 0.0
    _gather(work, weights, length, work.identity, row)
    for c in range(0, work.width, LANES):
        store(pull, c, -half * load(row, c) - load(own, c))
        store(own, c, repeat(0.0))
    for k in range(work.width):
        work.matrix[k * work.stride + target] = 0.0
    _subtract_both_ways(work, row, pull)


@part
def _undefine(work: _Work, rows: int, length: int, weights: Pointer) -> None:
    """Hand what is known of the targets to the elements that they read."""
    width, stride, matrix, reads, targets = work.width, work.stride, work.matrix, work.reads, work.targets
    for n in range(rows):
        work.numbers[n], work.vector[targets[n]] = work.vector[targets[n]], 0.0
    for k in range(length):
        pull = work.vector[reads[k]]
        for n in range(rows):
            pull += weights[n * length + k] * work.numbers[n]
        work.vector[reads[k]] = pull if reads[k] >= 0 else 0.0
    if _is_thin(work, rows):
        _undefine_one(work, length, weights)
    for side in range(0 if _is_thin(work, rows) else 2):
        for n in range(rows):
            for c in range(0, width, LANES):
                store(work.rows, n * stride + c, load(matrix, targets[n] * stride + c))
                store(matrix, targets[n] * stride + c, repeat(0.0))
        for k in range(length):
            for c in range(0, width if reads[k] >= 0 else 0, LANES):
                sums = load(matrix, reads[k] * stride + c)
                for n in range(rows):
                    sums = sums + weights[n * length + k] * load(work.rows, n * stride + c)
                store(matrix, reads[k] * stride + c, sums)
        _flip(work, side / 2)


@part
def _answer_noise(work: _Work, rows: int, noise: Pointer, means: Pointer, variances: Pointer, block: Pointer) -> None:
    """Minus a definition's noise has the mean −Qλ and the covariance Q − QΛQ, with λ and Λ taken at its targets."""
    targets = work.targets
    for n in range(rows):
        own, pull = ahead(noise, n * rows), 0.0
        for k in range(rows):
            pull, product = pull + own[k] * work.vector[targets[k]], 0.0
            for j in range(rows):
                product += own[j] * work.matrix[targets[k] * work.stride + targets[j]]
            work.numbers[k] = product
        for k in range(n + 1):
            covariance = own[k]
            for j in range(rows):
                covariance -= work.numbers[j] * noise[k * rows + j]
            if rows > 1:
                block[n * rows + k] = block[k * rows + n] = covariance
        means[n], variances[n] = -pull, covariance


@part
def _unobserve(work: _Work, row: Pointer, link: Pointer) -> None:
    """With the gain K: λ −= row (K·λ + mean · precision), and Λ = (I − K row)ᵀ Λ (I − K row) + precision · rowᵀ row."""
    width, product, precision = work.width, work.numbers, link[work.width]
    _times_matrix(work, link, product)
    pull = (dot(link, work.vector, width) + link[width + 1]) * precision
    half = (dot(link, product, width) * precision + 1) / 2
    for c in range(0, width, LANES):
        store(work.vector, c, load(work.vector, c) - pull * load(row, c))
        store(product, c, (load(product, c) - half * load(row, c)) * precision)
    _subtract_both_ways(work, row, product)


@kernel
def backward(
    sequence: Array,
    layouts: Array,
    batch: Array,
    links: Array,
    slots: Array,
    numbers: Floats,
    tape: Floats,
    floats: Floats,
    places: Array,
    wide: int | None,
    means: Floats,
    variances: Floats,
    covariances: Floats,
    answers: bool,
) -> bool:
    """Completes the results, if it `answers`. False if too much cancels."""
    width = LANES if wide is None else wide
    work = _work(floats, places, width)
    row, product, written = work.rows, work.numbers, len(tape)
    for now in range(len(sequence) - 1, -1, -1):
        operation = pointer(sequence)[now]
        layout = layouts[pointer(batch)[operation]]
        rows, length = layout.rows, layout.length
        weights = ahead(pointer(numbers), layout.weights + operation * layout.weights_step)
        offsets = ahead(pointer(numbers), layout.offsets + operation * layout.offsets_step)
        first = layout.results + operation * layout.results_step
        block = ahead(pointer(covariances), layout.covariances + operation * layout.covariances_step)
        if layout.kind == ASK and not answers:
            for n in range(rows):
                written -= 0 if np.isnan(offsets[n]) else width
            continue
        _locate(ahead(pointer(links), layout.reads + operation * layout.reads_step), length, pointer(slots), work.reads)
        if layout.kind == DEFINE:
            targets = ahead(pointer(links), layout.targets + operation * layout.targets_step)
            _locate(targets, rows, pointer(slots), work.targets)
            if answers and layout.answers:
                noise = ahead(pointer(numbers), layout.noise + operation * layout.noise_step)
                _answer_noise(work, rows, noise, ahead(pointer(means), first), ahead(pointer(variances), first), block)
            if not _stays(work, rows, length, weights):
                _undefine(work, rows, length, weights)
            continue
        for n in range(rows - 1, -1, -1):
            if np.isnan(offsets[n]):
                continue
            written -= width if layout.kind == ASK else width + LANES
            own, link = ahead(weights, n * length), ahead(pointer(tape), written)
            if layout.kind == OBSERVE or rows > 1:
                _gather(work, own, length, work.identity, row)
            if layout.kind == OBSERVE:
                _unobserve(work, row, link)
                continue
            result = first + n
            _times_matrix(work, link, product)
            if rows > 1:
                for c in range(0, width, LANES):
                    store(row, c, load(row, c) - load(product, c))
                variance = dot(link, row, width)
            else:  # a lone row is not worth spelling out
                variance = _of_reads(work, own, length, link) - dot(link, product, width)
            size = pointer(variances)[result] + _on_diagonal(work, link)
            if not size <= LOSS * variance:
                return False
            pointer(means)[result] += dot(link, work.vector, width)
            pointer(variances)[result] = variance
            for k in range(n, rows if rows > 1 else 0):
                block[n * rows + k] = block[k * rows + n] = dot(ahead(link, (k - n) * width), row, width)
    return True
