"""Thin matrix products for long plates, on tiles of rows that stay in the first cache.

BLAS spends most of such a product on packing. A tile holds one line of `TILE` rows for each column, and lines are
taken four by four, so that each number loaded is used four times. Importing this module imports Numba.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fgdsl.arrays import Floats
from fgdsl.kernels import both, kernel

T = TypeVar("T")
Four = tuple[float, float, float, float]

WORTH_A_THREAD = 2e7  # loadings times rank; below it, waking a core that sleeps can cost more than it saves
SECOND_HALF = 0.45  # of the tiles; its thread is late by the time it takes to wake
CACHE_LINE = 64  # bytes
TILE = 128
SECOND, THIRD, FOURTH, GROUP = TILE, 2 * TILE, 3 * TILE, 4 * TILE  # where the lines of a group start, and its size


class Tiles:
    """The loadings of one block after another. Fresh memory for each would cost more than filling it does."""

    def __init__(self) -> None:
        self._memory = self._tiles = np.empty((0, 0))
        self._rank = 0
        self.filler: tuple[Any, Any] = None, None  # for callers to note what is held

    def fill(self, rows: Floats, mean: Floats, root: Floats) -> tuple[Floats, Floats]:
        """Hold rows @ root. Returns rows @ mean, and the squared length of each row held."""
        padded = np.zeros([-(-length // 4) * 4 for length in root.shape])
        padded[: len(root), : root.shape[1]] = root
        count, length = -(-len(rows) // TILE), padded.shape[1] * TILE
        if count > len(self._memory) or length != self._memory.shape[1]:
            self._memory = _aligned(count + 1, length)
        tiles = self._tiles = self._memory[:count]
        self._rank, (centres, squares) = root.shape[1], _aligned(2, count * TILE)

        def project(start: int, stop: int) -> None:
            at, turned = start * TILE, _aligned(1, len(padded) * TILE)[0]
            _project(rows[at : stop * TILE], mean, padded, turned, tiles[start:stop], squares[at:], centres[at:])

        _shared_out(project, tiles)
        return centres[: len(rows)], squares[: len(rows)]

    def sums(self, slopes: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Σᵣ slopes[r]·row r, and Σᵣ weights[r]·(row r)(row r)ᵀ."""
        tiles, rank = self._tiles, self._rank
        lines, padded = tiles.shape[1] // TILE, _aligned(2, len(tiles) * TILE)
        padded[0, : len(slopes)], padded[1, : len(slopes)], padded[:, len(slopes) :] = slopes, weights, 0

        def accumulate(start: int, stop: int) -> Floats:
            at, totals = start * TILE, np.zeros((lines + 1, lines))
            _accumulate(tiles[start:stop], padded[0, at:], padded[1, at:], totals[-1], totals[:-1])
            return totals

        totals = reduce(np.add, _shared_out(accumulate, tiles))
        return totals[-1, :rank], totals[:rank, :rank]


def _shared_out(job: Callable[[int, int], T], tiles: Floats) -> list[T]:
    """`job(start, stop)` over all tiles, in two halves if they are worth a thread."""
    if tiles.size * tiles.shape[1] / TILE < WORTH_A_THREAD:
        return [job(0, len(tiles))]
    middle = len(tiles) - int(SECOND_HALF * len(tiles))
    return list(both(lambda: job(0, middle), lambda: job(middle, len(tiles))))


def _aligned(count: int, length: int) -> Floats:
    """An empty matrix that starts on a cache line."""
    memory = np.empty(count * length + CACHE_LINE // 8)
    start = -memory.__array_interface__["data"][0] % CACHE_LINE // 8
    return memory[start : start + count * length].reshape(count, length)


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    """Start loading a cache line. It is a hint, which no address can make fail."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [pointer], signature)
        builder.call(hint, [builder.inttoptr(args[0], pointer), number(0), number(2), number(1)])  # read, level 2, data
        return context.get_dummy_value()

    return types.none(types.intp), emit


@kernel
def _four(group: Floats, at: int) -> Four:
    return group[at], group[at + SECOND], group[at + THIRD], group[at + FOURTH]


@kernel
def _mixed(start: float, lines: Four, weights: Four) -> float:
    return start + lines[0] * weights[0] + lines[1] * weights[1] + lines[2] * weights[2] + lines[3] * weights[3]


@kernel
def _added(totals: Four, lines: Four, weight: float) -> Four:
    a, b, c, d = totals
    return a + lines[0] * weight, b + lines[1] * weight, c + lines[2] * weight, d + lines[3] * weight


@kernel
def _column(matrix: Floats, row: int, column: int) -> Four:
    return matrix[row, column], matrix[row + 1, column], matrix[row + 2, column], matrix[row + 3, column]


@kernel
def _project(
    rows: Floats, mean: Floats, root: Floats, turned: Floats, tiles: Floats, squares: Floats, centres: Floats
) -> None:
    none = (0.0, 0.0, 0.0, 0.0)
    share = 4 * TILE // (root.shape[1] + 4) + 1  # of the next tile's cache lines, for each group of a triangular root
    for number in range(len(tiles)):
        tile, part = tiles[number], rows[number * TILE : (number + 1) * TILE]
        square, centre = squares[number * TILE :], centres[number * TILE :]
        ahead = np.intp(part.ctypes.data) + TILE * rows.strides[0]
        if number == 0 or len(part) < TILE:
            for at in range(len(turned)):
                turned[at] = 0.0
        for r in range(TILE):
            square[r] = centre[r] = 0.0
        for j in range(rows.shape[1]):
            line, weight = turned[j * TILE :], mean[j]
            for r in range(len(part)):
                line[r] = part[r, j]
            for r in range(TILE):
                centre[r] += weight * line[r]
        for k in range(0, root.shape[1], 4):
            out = tile[k * TILE :]
            for at in range(GROUP):
                out[at] = 0.0
            for j in range(0, len(root), 4):
                a, b = _column(root, j, k), _column(root, j, k + 1)
                c, d = _column(root, j, k + 2), _column(root, j, k + 3)
                if a == none and b == none and c == none and d == none:  # most roots are triangular
                    continue
                for _ in range(share):
                    _prefetch(ahead)
                    ahead += CACHE_LINE
                group = turned[j * TILE :]
                for r in range(TILE):
                    lines = _four(group, r)
                    out[r] = _mixed(out[r], lines, a)
                    out[r + SECOND] = _mixed(out[r + SECOND], lines, b)
                    out[r + THIRD] = _mixed(out[r + THIRD], lines, c)
                    out[r + FOURTH] = _mixed(out[r + FOURTH], lines, d)
            for r in range(TILE):
                lines = _four(out, r)
                square[r] = _mixed(square[r], lines, lines)


@kernel
def _accumulate(tiles: Floats, slopes: Floats, weights: Floats, pull: Floats, gram: Floats) -> None:
    none = (0.0, 0.0, 0.0, 0.0)
    for number in range(len(tiles)):
        tile, slope, weight = tiles[number], slopes[number * TILE :], weights[number * TILE :]
        for j in range(0, len(gram), 4):
            group, total = tile[j * TILE :], none
            for r in range(TILE):
                total = _added(total, _four(group, r), slope[r])
            for n in range(4):
                pull[j + n] += total[n]
            for k in range(0, j + 1, 4):
                other = tile[k * TILE :]
                a = b = c = d = none
                for r in range(TILE):
                    lines, (e, f, g, h) = _four(group, r), _four(other, r)
                    a, b = _added(a, lines, e * weight[r]), _added(b, lines, f * weight[r])
                    c, d = _added(c, lines, g * weight[r]), _added(d, lines, h * weight[r])
                for n in range(4):
                    gram[j + n, k] += a[n]
                    gram[j + n, k + 1] += b[n]
                    gram[j + n, k + 2] += c[n]
                    gram[j + n, k + 3] += d[n]
    for j in range(len(gram)):
        for k in range(j):
            gram[k, j] = gram[j, k]
