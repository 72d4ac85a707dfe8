"""Thin matrix products for long plates, on tiles of rows that stay in the first cache.

BLAS spends most of such a product on packing. A tile holds one line of `TILE` rows for each column, and lines are
taken four by four, so that each number loaded is used four times. Importing this module imports Numba.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fgdsl.arrays import Floats, aligned
from fgdsl.kernels import kernel
from fgdsl.threads import Later, in_background

Four = tuple[float, float, float, float]

WORTH_A_THREAD = 2e7  # loadings times rank; below it, waking a core that sleeps can cost more than it saves
SECOND_HALF = 0.45  # of the tiles; its thread is late by the time it takes to wake
CACHE_LINE = 64  # bytes
TILE = 128
SECOND, THIRD, FOURTH, GROUP = TILE, 2 * TILE, 3 * TILE, 4 * TILE  # where the lines of a group start, and its size


class Tiles:
    """The loadings of one block after another. Fresh memory for each would cost more than filling it does."""

    def __init__(self) -> None:
        self._memory = self._tiles = self._turned = np.empty((0, 0))
        self._mean, self._root = np.empty(0), np.empty((0, 0))  # padded with zeros to whole groups
        self._rank = 0
        self._running: list[Later[None]] = []
        self.filler: tuple[Any, Any] = None, None  # for callers to note what is held

    def fill(self, rows: Floats, mean: Floats, root: Floats, aside: bool = False) -> Later[tuple[Floats, Floats]]:
        """Hold rows @ root. Gives rows @ mean, and the squared length of each row held."""
        self._wait()  # for a sweep that was given up
        size, self._rank = root.shape
        count, shape = -(-len(rows) // TILE), (-(-size // 4) * 4, -(-self._rank // 4) * 4)
        if count >= len(self._memory) or shape != self._root.shape:
            self._memory, self._turned = aligned(count + 2, shape[1] * TILE), aligned(2, shape[0] * TILE)
            self._mean, self._root = np.zeros(shape[0]), np.zeros(shape)
        self._mean[:] = self._root[:] = 0
        self._mean[:size], self._root[:size, : self._rank] = mean, root
        tiles = self._tiles = self._memory[:count]
        results = aligned(2, count * TILE)
        centres, squares = results[0], results[1]

        def arguments(start: int, stop: int) -> tuple[Floats, ...]:
            at, given = start * TILE, (self._mean, self._root, self._turned[min(start, 1)])
            return rows[at : stop * TILE], *given, tiles[start:stop], squares[at:], centres[at:]

        def result() -> tuple[Floats, Floats]:
            self._wait()
            return centres[: len(rows)], squares[: len(rows)]

        self._start(_project, [arguments(*part) for part in _parts(tiles)], aside)
        return result

    def sums(self, slopes: Floats, weights: Floats, aside: bool = False) -> Later[tuple[Floats, Floats]]:
        """Gives Σᵣ slopes[r]·row r, and Σᵣ weights[r]·(row r)(row r)ᵀ."""
        tiles, rank, parts = self._tiles, self._rank, _parts(self._tiles)
        lines, columns = tiles.shape[1] // TILE, [_plain(slopes), _plain(weights)]
        totals = np.zeros((len(parts), lines + 1, lines))
        calls = [
            (tiles[start:stop], *(each[start * TILE :] for each in columns), own[-1], own[:-1])
            for (start, stop), own in zip(parts, totals, strict=True)
        ]
        self._start(_accumulate, calls, aside)

        def result() -> tuple[Floats, Floats]:
            self._wait()
            total = reduce(np.add, totals)
            return total[-1, :rank], total[:rank, :rank]

        return result

    def _start(self, job: Callable[..., None], calls: list[tuple[Floats, ...]], aside: bool) -> None:
        """Make the first call here, unless it too is to run aside."""
        self._running += [in_background(job, *arguments) for arguments in calls[0 if aside else 1 :]]
        if not aside:
            job(*calls[0])

    def _wait(self) -> None:
        while self._running:
            self._running.pop()()


def _parts(tiles: Floats) -> list[tuple[int, int]]:
    """Where they start and stop: in two halves if they are worth a thread."""
    if tiles.size * tiles.shape[1] / TILE < WORTH_A_THREAD:
        return [(0, len(tiles))]
    middle = len(tiles) - int(SECOND_HALF * len(tiles))
    return [(0, middle), (middle, len(tiles))]


def _plain(column: Floats) -> Floats:
    """In the one layout that the kernels are compiled for."""
    return column if column.flags.carray else column.copy()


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


@intrinsic
def _turn_eight(_: Any, source: Any, stride: Any, target: Any) -> Any:
    """Copy four adjacent numbers of each of eight rows to the lines of a group. The arguments count bytes."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def vector(start: Any, offset: Any, length: int) -> Any:
            return builder.inttoptr(builder.add(start, offset), ir.VectorType(ir.DoubleType(), length).as_pointer())

        def picked(one: Any, other: Any, *lanes: int) -> Any:
            return builder.shuffle_vector(one, other, ir.VectorType(ir.IntType(32), len(lanes))(lanes))

        source, stride, target = args
        rows = [builder.load(vector(source, builder.mul(stride, stride.type(n)), 4), align=1) for n in range(8)]
        pairs = [picked(rows[n], rows[n + 2], *range(8)) for n in (0, 1, 4, 5)]
        for odd in (0, 1):
            halves = [picked(*pairs[n : n + 2], *(odd + k for k in (0, 8, 2, 10, 4, 12, 6, 14))) for n in (0, 2)]
            for late in (0, 2):
                line = picked(*halves, *(late + k for k in (0, 1, 4, 5, 8, 9, 12, 13)))
                builder.store(line, vector(target, stride.type(8 * TILE * (odd + late)), 8), align=8)
        return context.get_dummy_value()

    return types.none(types.intp, types.intp, types.intp), emit


@kernel
def _turn(rows: Floats, turned: Floats) -> None:
    """Copy a tile's rows to its lines."""
    width, (stride, step) = rows.shape[1], rows.strides
    if step != 8 or width < 4 or len(rows) < TILE:
        for j in range(width):
            line = turned[j * TILE :]
            for r in range(TILE):
                line[r] = rows[r, j] if r < len(rows) else 0.0
        return
    source, target = np.intp(rows.ctypes.data), np.intp(turned.ctypes.data)
    for r in range(0, TILE, 8):
        for group in range(0, width, 4):
            j = min(group, width - 4)
            _turn_eight(source + r * stride + 8 * j, stride, target + 8 * (j * TILE + r))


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
    for at in range(len(turned)):
        turned[at] = 0.0
    for number in range(len(tiles)):
        tile, part = tiles[number], rows[number * TILE : (number + 1) * TILE]
        square, centre = squares[number * TILE :], centres[number * TILE :]
        ahead = np.intp(part.ctypes.data) + TILE * rows.strides[0]
        _turn(part, turned)
        for r in range(TILE):
            square[r] = centre[r] = 0.0
        for j in range(0, len(root), 4):
            group, a = turned[j * TILE :], (mean[j], mean[j + 1], mean[j + 2], mean[j + 3])
            for r in range(TILE):
                centre[r] = _mixed(centre[r], _four(group, r), a)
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
        count = min(TILE, len(slope))
        for j in range(0, len(gram), 4):
            group, total = tile[j * TILE :], none
            for r in range(count):
                total = _added(total, _four(group, r), slope[r])
            for n in range(4):
                pull[j + n] += total[n]
            for k in range(0, j + 1, 4):
                other = tile[k * TILE :]
                a = b = c = d = none
                for r in range(count):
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
