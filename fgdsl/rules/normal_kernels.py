"""The loops of a Normal over many vectors, a few hundred rows at a time so that no array of errors exists.

Rows that share a precision form a group. Values and centres are (groups or 1, entries, rows or 1).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.kernels import inlined, kernel
from fgdsl.threads import split

T = TypeVar("T")

BLOCK = 256
THREADED_WORK = 300_000  # multiplications that are worth a second thread


def log_densities(values: Floats, centres: Floats, roots: Floats, constants: Floats) -> Floats:
    """(groups, rows): each group's constant, less half the squared length of `error @ root`."""
    out = np.empty((len(roots), _rows(values, centres)))
    arrays = list(map(_plain, (values, centres, roots, constants)))
    _shared(lambda start, stop: _log_densities(*arrays, out, start, stop), out.shape[1], roots.size)
    return out


def moments(values: Floats, centres: Floats, weights: Floats, groups: int) -> tuple[Floats, Floats]:
    """The weighted errors, summed over the rows that share a centre; and the sum of their weighted outer products."""
    length, rows = values.shape[1], _rows(values, centres)
    arrays = list(map(_plain, (values, centres, np.broadcast_to(weights, (groups, rows)))))

    def job(start: int, stop: int) -> tuple[Floats, Floats]:
        sums, squares = np.zeros((groups, length, centres.shape[2])), np.zeros((groups, length, length))
        _moments(*arrays, sums, squares, start, stop)
        return sums, squares

    sums, squares = zip(*_shared(job, rows, groups * length**2), strict=True)
    return sum(sums[1:], sums[0]), sum(squares[1:], squares[0])


def _rows(values: Floats, centres: Floats) -> int:
    return np.broadcast_shapes(values.shape[2], centres.shape[2])[0]


def _plain(array: Floats) -> Floats:
    """In the one layout that the kernels are compiled for, which is read-only."""
    return np.broadcast_to(np.ascontiguousarray(array, float), array.shape)


def _shared(job: Callable[[int, int], T], rows: int, work: int) -> list[T]:
    return split(job, rows) if rows * work > THREADED_WORK else [job(0, rows)]


@inlined
def _errors(values: Floats, centres: Floats, group: int, first: int, count: int, errors: Floats) -> None:
    for i in range(len(errors)):
        value, centre, error = (
            values[min(group, len(values) - 1), i],
            centres[min(group, len(centres) - 1), i],
            errors[i],
        )
        if len(centre) == 1 and len(value) > 1:
            own, shared = value[first:], centre[0]
            for n in range(count):
                error[n] = own[n] - shared
        else:
            for n in range(count):
                error[n] = value[min(first + n, len(value) - 1)] - centre[min(first + n, len(centre) - 1)]


@kernel
def _log_densities(
    values: Floats, centres: Floats, roots: Floats, constants: Floats, out: Floats, start: int, stop: int
) -> None:
    errors, white = np.empty((roots.shape[1], BLOCK)), np.empty(BLOCK)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        for group in range(len(roots)):
            _errors(values, centres, group, first, count, errors)
            terms, constant = out[group, first:], constants[group]
            for n in range(count):
                terms[n] = constant
            for j in range(len(errors)):
                weight = roots[group, j, j]
                for n in range(count):
                    white[n] = weight * errors[j, n]
                for i in range(j + 1, len(errors)):
                    weight = roots[group, i, j]
                    for n in range(count):
                        white[n] += weight * errors[i, n]
                for n in range(count):
                    terms[n] -= 0.5 * white[n] * white[n]


@kernel
def _moments(
    values: Floats, centres: Floats, weights: Floats, sums: Floats, squares: Floats, start: int, stop: int
) -> None:
    errors, weighted = np.empty((squares.shape[1], BLOCK)), np.empty(BLOCK)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        for group in range(len(squares)):
            _errors(values, centres, group, first, count, errors)
            own = weights[group, first:]
            for i in range(len(errors)):
                total = 0.0
                for n in range(count):
                    weighted[n] = own[n] * errors[i, n]
                    total += weighted[n]
                if sums.shape[2] == 1:
                    sums[group, i, 0] += total
                else:
                    for n in range(count):
                        sums[group, i, first + n] = weighted[n]
                for j in range(i + 1):
                    total = 0.0
                    for n in range(count):
                        total += weighted[n] * errors[j, n]
                    squares[group, j, i] = squares[group, i, j] = squares[group, i, j] + total
