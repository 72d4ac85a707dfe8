"""Sparse affine rows, and the substitution of those that must be exactly zero."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from fgdsl.arrays import Array, Floats, Integers, Mask
from fgdsl.errors import InferenceError

Matrix: TypeAlias = Any  # a scipy.sparse.csr_array

CANCELLED = 1e-11  # a coefficient below this share of its summands is zero
AGREEMENT = 1e-9  # a redundant equality must hold to this share of its summands
PIVOT = 0.1  # the least share of its row's largest coefficient that an unknown needs to be solved for
LONG = 64  # substituting a longer row would make a dense block
FEW = 64  # so up to this many long rows stay as constraints
GROWTH = 4  # substitution stops when it has multiplied the coefficients by this
ROUNDS = 256  # or after this many rounds


class Affine(NamedTuple):
    """matrix @ x + offset."""

    matrix: Matrix
    offset: Floats

    def at(self, point: Floats) -> Floats:
        return self.matrix @ point + self.offset

    def after(self, inner: Affine | None) -> Affine:
        """The same rows, where x is itself `inner` of other unknowns."""
        return self if inner is None else Affine(self.matrix @ inner.matrix, self.at(inner.offset))

    def take(self, chosen: Mask) -> Affine:
        if chosen.all():
            return self
        matrix = self.matrix[chosen] if chosen.any() else sparse.csr_array((0, self.matrix.shape[1]))
        return Affine(matrix, self.offset[chosen])


class Equalities(NamedTuple):
    """Rows that are zero."""

    rows: Affine
    magnitude: Floats  # of all that was summed into each offset
    targets: Integers  # the unknown that each defines, or −1 for an observation
    labels: Array

    def take(self, chosen: Mask) -> Equalities:
        return Equalities(self.rows.take(chosen), self.magnitude[chosen], self.targets[chosen], self.labels[chosen])

    @property
    def lengths(self) -> Integers:
        return np.diff(self.rows.matrix.indptr)


class Reduced(NamedTuple):
    """The deltas of all equalities, as exp(log_scale) · δ(constraints) where x = basis(x[free])."""

    free: Integers
    basis: Affine | None
    constraints: Affine
    log_scale: float


def stacked(parts: Sequence[Affine], width: int) -> Affine:
    parts = [part for part in parts if len(part.offset)]
    if len(parts) <= 1:
        return parts[0] if parts else Affine(sparse.csr_array((0, width)), np.zeros(0))
    matrices, offsets = zip(*parts, strict=True)
    return Affine(sparse.vstack(matrices, format="csr"), np.concatenate(offsets))


def exact_product(left: Matrix, right: Matrix) -> Matrix:
    """left @ right, without the entries that are only rounding."""
    product = left @ right
    return product.multiply(abs(product) > CANCELLED * (abs(left) @ abs(right))).tocsr()


def eliminate(groups: Sequence[Equalities], present: Mask) -> Reduced:
    """Solve equalities for one unknown each, many in a round. Of redundant observations the earliest count."""
    size, free, log_scale = len(present), present.copy(), 0.0
    rows = stacked([group.rows for group in groups], size)
    if not len(rows.offset) and present.all():
        return Reduced(np.arange(size), None, rows, log_scale)
    basis = Affine(sparse.eye_array(size, format="csr"), np.zeros(size))
    if len(rows.offset):
        details = (np.concatenate(parts) for parts in zip(*(group[1:] for group in groups), strict=True))
        pending = _without_redundant(Equalities(rows, *details))
        limit = GROWTH * (rows.matrix.nnz + size) + 100_000
        for _ in range(ROUNDS):
            long = pending.lengths > LONG
            wanted = ~long if np.count_nonzero(long) <= FEW else np.ones_like(long)
            if not wanted.any():
                break
            solved, pivots, coefficients = _pivots(pending, wanted)
            step, magnitude = _solved_for(pending.take(solved), pivots, coefficients)
            if sum(np.diff(step.matrix.indptr)[m.indices].sum() for m in (basis.matrix, pending.rows.matrix)) > limit:
                break
            basis, pending = basis.after(step), _substituted(pending.take(~solved), step, magnitude)
            free[pivots] = False
            log_scale -= np.log(np.abs(coefficients)).sum()
        rows = pending.take(_independent(pending)).rows
    kept = np.flatnonzero(free)
    return Reduced(
        kept, Affine(basis.matrix[:, kept], basis.offset), Affine(rows.matrix[:, kept], rows.offset), log_scale
    )


def _independent(equalities: Equalities) -> Mask:
    """Which rows do not follow from earlier ones. Definitions never do, and many rows are not checked."""
    count = len(equalities.targets)
    if count > FEW or (equalities.targets >= 0).all():
        return np.ones(count, bool)
    independent, numbers, pending = np.zeros(count, bool), np.arange(count), equalities
    while len(numbers):
        solved, pivots, coefficients = _pivots(pending, np.ones(len(numbers), bool))
        independent[numbers[solved]] = True
        step, magnitude = _solved_for(pending.take(solved), pivots, coefficients)
        rest = pending.take(~solved)
        numbers = numbers[~solved][np.diff(exact_product(rest.rows.matrix, step.matrix).indptr) > 0]
        pending = _substituted(rest, step, magnitude)
    return independent


def _pivots(equalities: Equalities, wanted: Mask) -> tuple[Mask, Integers, Floats]:
    """Rows that can be solved at once, with the unknown that each is solved for and its coefficient."""
    matrix, targets = equalities.rows.matrix, equalities.targets
    defining = wanted & (targets >= 0)
    row = np.repeat(np.arange(len(targets)), equalities.lengths)
    column, sizes = matrix.indices, np.abs(matrix.data)
    share = sizes / np.maximum.reduceat(sizes, matrix.indptr[:-1])[row]
    readers = np.bincount(column)[column]
    if defining.any():  # its own target, or an input that only it reads, as u in x[t] = x[t-1] + u[t]
        own, private = column == targets[row], (readers == 1) & (share >= PIVOT**4)
        cost = np.select([own & (readers == 1), private, own], [0.0, 2 - share, 3.0], 5 - share)
        cost[~defining[row]] = np.inf
    else:  # only the first row to read an unknown may be solved for it, so no row is changed by a later one
        first = np.full(matrix.shape[1], len(targets))
        np.minimum.at(first, column[wanted[row]], row[wanted[row]])
        cost = np.where((first[column] == row) & (share >= PIVOT), readers - share / 2, np.inf)
    best = np.flatnonzero(np.isfinite(cost) & (cost == np.minimum.reduceat(cost, matrix.indptr[:-1])[row]))
    best = best[np.diff(row[best], prepend=-1) > 0]
    best = best[_compatible(matrix[row[best]][:, column[best]])]
    solved = np.zeros(len(targets), bool)
    solved[row[best]] = True
    return solved, column[best], matrix.data[best]


def _compatible(reads: Matrix) -> Mask:
    """Rows none of which reads another's pivot. Drawing lots shortens a chain by a constant share each round."""
    one, other = reads.nonzero()
    lots = np.random.default_rng(0).permutation(reads.shape[0])
    kept = np.ones(len(lots), bool)
    kept[np.where(lots[one] > lots[other], one, other)[one != other]] = False
    return kept


def _solved_for(equalities: Equalities, pivots: Integers, coefficients: Floats) -> tuple[Affine, Floats]:
    """Every unknown in terms of those that are not pivots, and the magnitudes of the offsets."""
    count, size = equalities.rows.matrix.shape
    spread = sparse.csr_array((-1 / coefficients, (pivots, np.arange(count, dtype=pivots.dtype))), shape=(size, count))
    others = np.ones(size)
    others[pivots] = 0.0
    matrix = (sparse.eye_array(size, format="csr") + spread @ equalities.rows.matrix) @ sparse.diags_array(others)
    return Affine(matrix, spread @ equalities.rows.offset), abs(spread) @ equalities.magnitude


def _substituted(equalities: Equalities, step: Affine, magnitude: Floats) -> Equalities:
    matrix = equalities.rows.matrix
    rows = Affine(exact_product(matrix, step.matrix), equalities.rows.at(step.offset))
    return _without_redundant(equalities._replace(rows=rows, magnitude=equalities.magnitude + abs(matrix) @ magnitude))


def _without_redundant(equalities: Equalities) -> Equalities:
    """Drop the rows that have no unknown left, which must hold as they stand."""
    empty = equalities.lengths == 0
    broken = empty & (np.abs(equalities.rows.offset) > AGREEMENT * equalities.magnitude)
    if broken.any():
        label = equalities.labels[broken.argmax()]
        raise InferenceError(f"{label} is impossible: it has no noise, and contradicts what is known exactly")
    return equalities.take(~empty)
