"""Q = L·D·Lᵀ with sparse columns at the head and a dense tail, and Takahashi's selected inverse.

An unknown whose pivot cancels, or is negative, is *held* at zero: the factor is that of Q without it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, lapack

from fgdsl.arrays import Array, Floats, Mask
from fgdsl.caching import cached_property
from fgdsl.kernels import borrowing, fused, kernel, nested
from fgdsl.regions.gaussian.sparse.equalities import Matrix
from fgdsl.regions.gaussian.sparse.rows import unpacked

CANCELLED = 1e-7  # a sum below this share of its summands has lost too many digits


class Pattern(NamedTuple):
    """Where L is not zero below the diagonal, column by column through the head."""

    starts: Array
    rows: Array


def analyse(matrix: Matrix, head: int) -> Pattern:
    """The pattern of the factor of a symmetric matrix that is already in order."""
    starts, columns, _ = unpacked(matrix)
    ends = np.zeros(head + 1, np.uint32)
    _trace(starts, columns, ends[1:], np.zeros(0, np.uint32))
    ends = np.cumsum(ends, dtype=np.uint32)
    rows = np.empty(ends[-1], np.uint32)
    _trace(starts, columns, ends[:-1].copy(), rows)
    return Pattern(ends, rows)


class Cholesky:
    """The factor of `matrix`. `scale` is the size of what was summed into its diagonal; `held` are held in any case."""

    def __init__(self, pattern: Pattern, matrix: Matrix, scale: Floats, held: Mask) -> None:
        self.pattern, self.head = pattern, len(pattern.starts) - 1
        floor = np.where(held | (scale == 0), np.inf, CANCELLED * scale)
        self._lower, self._inverse_pivots = np.empty(len(pattern.rows)), np.empty(self.head)
        tail = np.zeros((len(scale) - self.head,) * 2)
        _factor(*unpacked(matrix), *pattern, floor, self._lower, self._inverse_pivots, tail)
        self._root, self._tail = _dense_root(tail, floor[self.head :])
        self.held = np.concatenate([self._inverse_pivots == 0, np.ones(len(tail), bool)])
        self.held[self.head + self._tail] = False

    @property
    def log_determinant(self) -> float:
        head = np.log(self._inverse_pivots[~self.held[: self.head]]).sum()
        return float(2 * np.log(self._root.diagonal()).sum() - head)

    def solve(self, right: Floats) -> Floats:
        """Q⁻¹ · right, for a vector or for columns."""
        work = np.array(np.atleast_2d(right.T), order="C")
        _forward(*self.pattern, self._lower, self._inverse_pivots, work)
        tail = work[:, self.head + self._tail].T
        work[:, self.head :] = 0.0
        if tail.size:
            work[:, self.head + self._tail] = cho_solve((self._root, True), tail, check_finite=False).T
        _backward(*self.pattern, self._lower, work)
        return work.T.reshape(right.shape)

    def variances(self, rows: Matrix) -> Floats:
        """r·Q⁻¹·r for each row, or NaN where that takes a solve."""
        result = np.empty(rows.shape[0])
        _variances(*unpacked(rows), *self.pattern, self._lower, self._inverse_pivots, *self._selected, result)
        return result

    def blocks(self, rows: Matrix, length: int) -> Floats | None:
        """R·Q⁻¹·Rᵀ for each `length` rows, if the selected inverse holds it all."""
        blocks = np.empty((rows.shape[0] // length, length, length))
        return blocks if _blocks(*unpacked(rows), *self.pattern, *self._selected, blocks) else None

    @cached_property
    def _selected(self) -> tuple[Floats, Floats, Floats]:
        """Q⁻¹ on the pattern, on the head's diagonal, and in the tail's upper triangle."""
        size = len(self.held) - self.head
        tail = lapack.dpotri(self._root, lower=True)[0].T if len(self._tail) else np.zeros((0, 0))
        if not np.array_equal(self._tail, np.arange(size)):
            kept, tail = np.triu(tail) + np.triu(tail, 1).T, np.zeros((size, size))
            tail[np.ix_(self._tail, self._tail)] = kept
        below, diagonal, tail = np.empty_like(self._lower), np.empty(self.head), np.ascontiguousarray(tail)
        _invert(*self.pattern, self._lower, self._inverse_pivots, below, diagonal, tail)
        return below, diagonal, tail


def _dense_root(upper: Floats, floor: Floats) -> tuple[Floats, Array]:
    """A lower Cholesky factor of as much of a matrix as keeps its pivots above `floor`, and which part that is."""
    root, failed = lapack.dpotrf(upper.T, lower=True) if len(upper) else (upper, 0)
    if not failed and (root.diagonal() ** 2 > floor).all():
        return root, np.arange(len(upper))
    units = np.sqrt(floor)
    scaled = upper.T / units / units[:, None]
    if scaled.diagonal().max() <= 1:
        return np.zeros((0, 0)), np.arange(0)
    root, order, rank, _ = lapack.dpstrf(scaled, tol=1.0, lower=True, overwrite_a=True)
    kept = order[:rank] - 1
    return np.asfortranarray(np.tril(root[:rank, :rank]) * units[kept, None]), kept


@kernel
def _trace(starts: Array, columns: Array, cursors: Array, rows: Array) -> None:
    """Climb the elimination tree from each entry, advancing the cursor of each column met and noting the row there."""
    head, size = len(cursors), len(starts) - 1
    parent, visited = np.full(head, size), np.full(head, size)
    for row in range(size):
        for entry in range(starts[row], starts[row + 1]):
            column = np.int64(columns[entry])
            while column < row and column < head and visited[column] != row:
                visited[column] = row
                if len(rows):
                    rows[cursors[column]] = row
                cursors[column] += 1
                if parent[column] == size:
                    parent[column] = row
                column = parent[column]


@kernel
def _factor(
    matrix_starts: Array,
    matrix_columns: Array,
    values: Floats,
    starts: Array,
    rows: Array,
    floor: Floats,
    lower: Floats,
    inverse_pivots: Floats,
    tail: Floats,
) -> None:
    """Left-looking. A finished column waits in the list of the next row that it has an entry in."""
    head, size = len(inverse_pivots), len(floor)
    work, pivots, cursors = np.zeros(size), np.zeros(head), starts.copy()
    waiting, behind = np.full(size, -1), np.full(head, -1)
    for j in range(size):
        for entry in range(matrix_starts[j], matrix_starts[j + 1]):
            if matrix_columns[entry] >= j:
                work[matrix_columns[entry]] += values[entry]
        while waiting[j] >= 0:
            k = waiting[j]
            waiting[j] = behind[k]
            weight = lower[cursors[k]] * pivots[k]
            for entry in range(cursors[k], starts[k + 1]):
                work[rows[entry]] -= weight * lower[entry]
            cursors[k] += 1
            if cursors[k] < starts[k + 1]:
                behind[k], waiting[rows[cursors[k]]] = waiting[rows[cursors[k]]], k
        if j >= head:
            for i in range(j, size):
                tail[j - head, i - head], work[i] = work[i], 0.0
            continue
        pivots[j] = work[j]
        inverse_pivots[j] = 1 / work[j] if work[j] > floor[j] else 0.0
        for entry in range(starts[j], starts[j + 1]):
            lower[entry], work[rows[entry]] = work[rows[entry]] * inverse_pivots[j], 0.0
        if starts[j] < starts[j + 1]:
            behind[j], waiting[rows[starts[j]]] = waiting[rows[starts[j]]], j


@kernel
def _forward(starts: Array, rows: Array, lower: Floats, inverse_pivots: Floats, vectors: Floats) -> None:
    for n in range(len(vectors)):
        vector = vectors[n]
        for j in range(len(inverse_pivots)):
            value = vector[j]
            if value != 0:
                for entry in range(starts[j], starts[j + 1]):
                    vector[rows[entry]] -= lower[entry] * value
                vector[j] = value * inverse_pivots[j]


@kernel
def _backward(starts: Array, rows: Array, lower: Floats, vectors: Floats) -> None:
    for n in range(len(vectors)):
        vector = vectors[n]
        for j in range(len(starts) - 2, -1, -1):
            total = 0.0
            for entry in range(starts[j], starts[j + 1]):
                total += lower[entry] * vector[rows[entry]]
            vector[j] -= total


@kernel
def _invert(
    starts: Array, rows: Array, lower: Floats, inverse_pivots: Floats, below: Floats, diagonal: Floats, tail: Floats
) -> None:
    """From the last column back: Σ[below j, j] = −Σ[below j, below j] · L[below j, j]."""
    head = len(diagonal)
    column, product = np.zeros(head + len(tail)), np.zeros(head + len(tail))
    for j in range(head - 1, -1, -1):
        for entry in range(starts[j], starts[j + 1]):
            column[rows[entry]], product[rows[entry]] = lower[entry], 0.0
        for entry in range(starts[j], starts[j + 1]):
            i, weight = rows[entry], lower[entry]
            if i < head:
                total = diagonal[i] * weight
                for other in range(starts[i], starts[i + 1]):
                    total += below[other] * column[rows[other]]
                    product[rows[other]] += below[other] * weight
            else:
                line = tail[i - head]
                total = line[i - head] * weight
                for other in range(np.uint32(entry + 1), starts[j + 1]):
                    covariance = line[np.uint32(rows[other] - head)]
                    total += covariance * lower[other]
                    product[rows[other]] += covariance * weight
            product[i] += total
        diagonal[j] = inverse_pivots[j]
        for entry in range(starts[j], starts[j + 1]):
            below[entry], column[rows[entry]] = -product[rows[entry]], 0.0
            diagonal[j] -= lower[entry] * below[entry]


@kernel
def _variances(
    query_starts: Array,
    query_columns: Array,
    coefficients: Floats,
    starts: Array,
    rows: Array,
    lower: Floats,
    inverse_pivots: Floats,
    below: Floats,
    diagonal: Floats,
    tail: Floats,
    result: Floats,
) -> None:
    """Substitute forward, first unknown first, until the selected inverse covers what is left and does not cancel."""
    head, size = len(diagonal), len(diagonal) + len(tail)
    work, support, owner = np.zeros(size), np.full(size, 0), np.full(size, -1)
    for n in range(len(result)):
        count, total, effort = 0, 0.0, 0
        for entry in range(query_starts[n], query_starts[n + 1]):
            i = query_columns[entry]
            support[count], work[i], owner[i] = i, coefficients[entry], n
            count += 1
        result[n] = np.nan if count else 0.0
        while count and effort < len(rows) + size:
            for place in range(1, count):
                if support[place] < support[0]:
                    support[0], support[place] = support[place], support[0]
            j = support[0]
            if j >= head or count <= starts[j + 1] - starts[j] + 1:
                rest = _quadratic(support[:count], work, starts, rows, below, diagonal, tail)
                if rest >= 0 or j >= head:
                    result[n] = total + rest
                    break
            total += work[j] ** 2 * inverse_pivots[j]
            count -= 1
            support[0] = support[count]
            for entry in range(starts[j], starts[j + 1]):
                i = rows[entry]
                if owner[i] != n:
                    support[count], work[i], owner[i] = i, 0.0, n
                    count += 1
                work[i] -= lower[entry] * work[j]
            effort += count
            if not count:
                result[n] = total


@borrowing
def _blocks(
    query_starts: Array,
    query_columns: Array,
    coefficients: Floats,
    starts: Array,
    rows: Array,
    below: Floats,
    diagonal: Floats,
    tail: Floats,
    blocks: Floats,
) -> bool:
    """Stops with False at an entry outside the pattern, or at a variance that cancels."""
    length = blocks.shape[1]
    for n in range(len(blocks)):
        for a in range(length):
            for b in range(a + 1):
                total, squares = 0.0, 0.0
                for one in range(query_starts[n * length + a], query_starts[n * length + a + 1]):
                    for other in range(query_starts[n * length + b], query_starts[n * length + b + 1]):
                        term = _entry(query_columns[one], query_columns[other], starts, rows, below, diagonal, tail)
                        term *= coefficients[one] * coefficients[other]
                        total += term
                        squares += term if one == other else 0.0
                if np.isnan(total) or (a == b and total < CANCELLED * squares):
                    return False
                blocks[n, a, b] = blocks[n, b, a] = total
    return True


@nested
def _quadratic(
    support: Array, work: Floats, starts: Array, rows: Array, below: Floats, diagonal: Floats, tail: Floats
) -> float:
    """work·Σ·work over the support, or NaN if that cancels or needs an entry outside the pattern."""
    squares, crossed = 0.0, 0.0
    for a in range(len(support)):
        i = support[a]
        squares += work[i] ** 2 * _entry(i, i, starts, rows, below, diagonal, tail)
        for b in range(a):
            crossed += work[i] * work[support[b]] * _entry(i, support[b], starts, rows, below, diagonal, tail)
            if np.isnan(crossed):
                return np.nan
    return squares + 2 * crossed if squares + 2 * crossed >= CANCELLED * squares else np.nan


@fused
def _entry(one: int, other: int, starts: Array, rows: Array, below: Floats, diagonal: Floats, tail: Floats) -> float:
    """Of the selected inverse, or NaN outside the pattern."""
    head, i, k = len(diagonal), np.int64(min(one, other)), np.int64(max(one, other))
    if i >= head:
        return tail[i - head, k - head]
    if i == k:
        return diagonal[i]
    low, last = np.int64(starts[i]), np.int64(starts[i + 1]) - 1
    if low > last or not rows[low] <= k <= rows[last]:
        return np.nan
    low, high = max(low, last - (rows[last] - k)), min(last, low + (k - rows[low])) + 1  # rows rise by at least 1
    while high - low > 1 and rows[low] != k:
        middle = (low + high) >> 1
        low, high = (middle, high) if rows[middle] <= k else (low, middle)
    return below[low] if rows[low] == k else np.nan
