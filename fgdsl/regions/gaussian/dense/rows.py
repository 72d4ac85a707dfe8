"""The entries of a `Linear` as rows over a form's unknowns, handed out in blocks that fit the cache."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from fgdsl.arrays import Array, Floats, Integers, Shape
from fgdsl.regions.gaussian.blas import WIDE
from fgdsl.regions.gaussian.factors import Form
from fgdsl.regions.gaussian.linear import Linear
from fgdsl.rules.messages import Moments
from fgdsl.threads import Later

BLOCK_ROWS = 8192
HEAVY = 1 << 18  # loadings in a block that is worth a thread
PANEL = 64
OPEN_BLOCKS = 3  # in use at once: the one that the rules see, the next and the last
LONG_PLATE, THIN = 1 << 16, 256  # rows and unknowns, between which kernels repay the import of Numba over many sweeps
GATHER_FLOPS = 30  # what BLAS gets done while numpy gathers one number of a row
SCATTER_FLOPS = 200  # and while it reads or adds one number anywhere in a matrix
CALL_FLOPS = 2e6  # and during the extra calls that scattering takes

_ONES = np.ones(PANEL)


class _Recent(list[tuple[Floats, Floats]]):
    """A function's results for its first argument and for its latest, which are those that recur."""

    def get(self, argument: Floats, function: Callable[[Floats], Floats]) -> Floats:
        for known, result in self:
            if known is argument:
                return result
        self[1:] = [(argument, result := function(argument))]
        return result


@dataclass(eq=False, slots=True)
class Block:
    """Row r is offset[r] + Σⱼ shared[j, r]·x[columns[j]] + Σⱼ values[j, r]·x[positions[j, r]]."""

    shared: Floats
    columns: Integers
    values: Floats
    positions: Integers
    offset: Floats | None
    scattered: bool  # whether to work through the unknowns' own covariance, entry by entry
    complete: bool  # whether the columns are all the unknowns, in order
    _at: _Recent = field(default_factory=_Recent)
    _loadings: _Recent = field(default_factory=_Recent)

    def is_heavy(self, root: Floats) -> bool:
        return self.shared.shape[1] * root.shape[1] >= HEAVY and len(root) < WIDE and not self.scattered

    def at(self, x: Floats) -> Floats:
        return self._at.get(x, self._evaluated)

    def _evaluated(self, x: Floats) -> Floats:
        total = (x if self.complete else x[self.columns]).dot(self.shared)
        if self.offset is not None:
            total += self.offset
        if len(self.values):
            total += np.einsum("jr,jr->r", self.values, x[self.positions])
        return total

    def moments(self, mean: Floats, root: Floats) -> Moments:
        """Of the rows, when x = mean + root @ ξ for a standard normal ξ."""
        return Moments(self.at(mean), column_squares(self.loadings(root)))

    def sums(self, root: Floats, slopes: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """The rows' loadings summed with `slopes`, and their outer products with `weights`."""
        loadings = self.loadings(root)
        return loadings.dot(slopes), gram(loadings, weights)

    def start_moments(self, mean: Floats, root: Floats, aside: bool) -> Later[Moments]:
        """Kernels can work `aside`, on the second thread, until their result is asked for."""
        return partial(self.moments, mean, root)

    def start_sums(self, root: Floats, slopes: Floats, weights: Floats, aside: bool) -> Later[tuple[Floats, Floats]]:
        return partial(self.sums, root, slopes, weights)

    def transposed(self, weights: Floats, size: int) -> Floats:
        """Σᵣ weights[r]·row r."""
        total = np.zeros(size)
        np.add.at(total, self.columns, self.shared @ weights)
        np.add.at(total, self.positions.ravel(), (self.values * weights).ravel())
        return total

    def matrix(self, size: int) -> Floats:
        """(rows, size)."""
        count = self.shared.shape[1]
        total, starts = np.zeros(count * size), np.arange(count) * size
        np.add.at(total, (self.columns[:, None] + starts).ravel(), self.shared.ravel())
        np.add.at(total, (self.positions + starts).ravel(), self.values.ravel())
        return total.reshape(count, size)

    def loadings(self, root: Floats) -> Floats:
        """(rank, rows): how the rows depend on ξ when x = root @ ξ."""
        return self._loadings.get(root, self._projected)

    def _projected(self, root: Floats) -> Floats:
        if not len(self.values):
            return (root if self.complete else root.take(self.columns, 0)).T.dot(self.shared)
        if len(self.values) > 1 and len(self.values) * GATHER_FLOPS > 2 * len(root):
            return root.T @ self.matrix(len(root)).T
        total = root[self.positions[0]]
        total *= self.values[0, :, None]
        for values, positions in zip(self.values[1:], self.positions[1:], strict=True):
            total += root[positions] * values[:, None]
        if len(self.columns):
            total += self.shared.T @ root[self.columns]
        return total.T

    def scatter(self, weights: Floats, half: Floats) -> None:
        """Add to `half`, so that half + halfᵀ grows by Σᵣ weights[r]·(row r)(row r)ᵀ."""
        size, entries = len(half), half.reshape(-1)
        np.add.at(half, np.ix_(self.columns, self.columns), gram(self.shared, weights) / 2)
        for slot, (values, positions) in enumerate(zip(self.values, self.positions, strict=True)):
            weighted, starts = values * weights, positions * size
            np.add.at(entries, starts + positions, weighted * values / 2)
            np.add.at(entries, (starts + self.positions[:slot]).ravel(), (weighted * self.values[:slot]).ravel())
            np.add.at(entries, (starts + self.columns[:, None]).ravel(), (weighted * self.shared).ravel())

    def quadratic(self, cov: Floats) -> tuple[Floats, Floats]:
        """Each row's variance, and what it would be if the gathered unknowns were independent of all others."""
        size, entries = len(cov), cov.reshape(-1)
        apart = np.einsum("jr,jr->r", cov[np.ix_(self.columns, self.columns)] @ self.shared, self.shared)
        apart = np.abs(apart) + np.einsum("jr,jr,jr->r", self.values, self.values, cov.diagonal()[self.positions])
        cross = np.zeros_like(apart)
        for slot, (values, positions) in enumerate(zip(self.values, self.positions, strict=True)):
            starts = positions * size
            if slot:
                cross += values * np.einsum("jr,jr->r", self.values[:slot], entries[starts + self.positions[:slot]])
            if len(self.columns):
                cross += values * np.einsum("jr,jr->r", self.shared, entries[starts + self.columns[:, None]])
        return apart + 2 * cross, apart


@dataclass(eq=False, slots=True)
class TiledBlock(Block):
    """A block without gathered terms, whose products are left to kernels."""

    tiles: Any = None  # lent by the design, to one block after another

    def is_heavy(self, root: Floats) -> bool:
        return False  # the kernels share out their own work

    def moments(self, mean: Floats, root: Floats) -> Moments:
        return self.start_moments(mean, root, aside=False)()

    def sums(self, root: Floats, slopes: Floats, weights: Floats) -> tuple[Floats, Floats]:
        return self.start_sums(root, slopes, weights, aside=False)()

    def start_moments(self, mean: Floats, root: Floats, aside: bool) -> Later[Moments]:
        columns = slice(None) if self.complete else self.columns
        filled = self.tiles.fill(self.shared.T, mean[columns], root[columns], aside)
        self.tiles.filler = self.shared, root

        def moments() -> Moments:
            centres, var = filled()
            if self.offset is not None:
                centres += self.offset
            self._at.get(mean, lambda _: centres)
            return Moments(centres, var)

        return moments

    def start_sums(self, root: Floats, slopes: Floats, weights: Floats, aside: bool) -> Later[tuple[Floats, Floats]]:
        if not all(map(operator.is_, self.tiles.filler, (self.shared, root))):
            self.moments(np.zeros(len(root)), root)
        return self.tiles.sums(slopes, weights, aside)


class Design:
    """Terms that read the same unknowns in every row stay a dense matrix, which is never copied whole.

    With a `stride`, the design is a sample that has one entry in that many as a row. `swept` says that a loop will
    go through it again and again.
    """

    def __init__(self, linear: Linear, form: Form, stride: int = 1, swept: bool = False) -> None:
        self.shape, self.size = linear.shape, len(range(0, linear.size, stride))
        self._stride = stride
        self._offset = linear.offset[..., None] if np.count_nonzero(linear.offset) else None
        self._shared, self._gathered, columns = [], [], []
        for variable, coefficients, positions in linear.terms:
            if math.prod(positions.shape[:-1]) == 1:
                self._shared.append(coefficients)
                columns.append(positions.ravel() + form.starts[variable])
            else:
                self._gathered.append((coefficients, positions, form.starts[variable]))
        self._columns = columns[0] if len(columns) == 1 else np.concatenate([np.empty(0, np.intp), *columns])
        self._complete = len(self._columns) == form.size and self._columns.tolist() == list(range(form.size))
        self.cost, self.scattered = cost_of(linear, form.size, stride)
        self.tiled = (
            swept and linear.size >= LONG_PLATE and form.size <= THIN and not (self._gathered or self.scattered)
        )
        self._kind: Callable[..., Block] = Block
        if self.tiled:
            from fgdsl.regions.gaussian.dense.kernels import Tiles

            tiles = cycle([Tiles() for _ in range(OPEN_BLOCKS)])
            self._kind = lambda *parts: partial(TiledBlock, tiles=next(tiles))(*parts)
        self._last: tuple[slice | None, Block | None] = None, None
        self.whole = self._block(slice(0, linear.size, stride), self.size) if 0 < self.size <= BLOCK_ROWS else None

    def stretches(self, multiple: int = 1) -> Iterator[slice]:
        length = max(1, BLOCK_ROWS // multiple) * multiple
        return (slice(start, start + length) for start in range(0, self.size, length))

    def block(self, rows: slice | Integers) -> Block:
        last_rows, block = self._last
        if not isinstance(rows, slice):
            return self._block(rows * self._stride, len(rows))
        if block is None or rows != last_rows:
            entries = range(0, math.prod(self.shape), self._stride)[rows]
            if self.whole and len(entries) == self.size:
                return self.whole
            block = self._block(slice(entries.start, entries.stop, entries.step), len(entries))
            self._last = rows, block
        return block

    def _block(self, rows: slice | Integers, count: int) -> Block:
        def side_by_side(arrays: list[Array]) -> Array:
            if not arrays:
                return np.empty((0, count), np.intp)
            if len(arrays) == 1 and arrays[0].shape[1] == count:
                return arrays[0]
            joined = np.empty((sum(map(len, arrays)), count), arrays[0].dtype)
            start = 0
            for array in arrays:
                joined[start : start + len(array)] = array
                start += len(array)
            return joined

        def pick(array: Array) -> Array:
            return _pick(array, self.shape, rows)

        return self._kind(
            side_by_side([pick(coefficients) for coefficients in self._shared]),
            self._columns,
            side_by_side([pick(coefficients) for coefficients, _, _ in self._gathered]),
            side_by_side([pick(positions) + start for _, positions, start in self._gathered]),
            None if self._offset is None else pick(self._offset)[0],
            self.scattered,
            self._complete,
        )


def _pick(array: Array, shape: Shape, rows: slice | Integers) -> Array:
    """(width, rows) of an array that broadcasts to (*shape, width); (width, 1) if all rows are alike."""
    count, width = math.prod(array.shape[:-1]), array.shape[-1]
    if count == 1:
        return array.reshape(width, 1)
    if array.shape[:-1] == shape and (array.ndim == 2 or array.flags.c_contiguous):
        return array.reshape(count, width)[rows].T
    numbers = np.arange(*rows.indices(math.prod(shape))) if isinstance(rows, slice) else rows
    if not len(numbers):
        return np.empty((width, 0), array.dtype)
    return np.broadcast_to(array, (*shape, width))[np.unravel_index(numbers, shape)].T


def cost_of(linear: Linear, size: int, stride: int = 1) -> tuple[float, bool]:
    """The flops of one pass over the rows, and whether scattering them is the cheaper way."""
    shared = gathered = 0
    for _, _, positions in linear.terms:
        if positions.size == positions.shape[-1]:
            shared += positions.size
        else:
            gathered += positions.shape[-1]
    rows = linear.size / stride
    projecting = 2.0 * rows * size * (size + shared + min(size, GATHER_FLOPS * gathered / 2))
    scattering = rows * (4.0 * shared**2 + SCATTER_FLOPS * gathered * (gathered + shared))
    scattering += 3.0 * size**3 + CALL_FLOPS
    return min(projecting, scattering), scattering < 0.75 * projecting


def gram(rows: Floats, weights: Floats) -> Floats:
    """Σᵣ weights[r]·rows[:, r] rows[:, r]ᵀ, for weights of any sign."""
    if rows.size < BLOCK_ROWS or len(rows) < PANEL // 4:
        return (rows * weights).dot(rows.T)
    if weights.min() >= 0:
        scaled = rows * np.sqrt(weights)
        return scaled.dot(scaled.T)  # numpy computes half of it; unlike @, dot always releases the interpreter
    weighted, total = rows * weights, np.empty((len(rows), len(rows)))
    for start in range(0, len(rows), PANEL):
        panel = slice(start, start + PANEL)
        total[start:, panel] = rows[start:].dot(weighted[panel].T)
        total[panel, start:] = total[start:, panel].T
    return total


def column_squares(matrix: Floats) -> Floats:
    if len(matrix) <= len(_ONES) and matrix.size < BLOCK_ROWS:
        return _ONES[: len(matrix)].dot(matrix * matrix)
    return np.einsum("kr,kr->r", matrix, matrix)
