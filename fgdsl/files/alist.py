"""MacKay's alist format for sparse parity-check matrices.

n m                   columns (bits) and rows (checks)
the largest column weight and the largest row weight
n column weights, then m row weights
for each column its rows, then for each row its columns, counted from 1; a 0 is padding
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fgdsl.arrays import Integers
from fgdsl.errors import DataError
from fgdsl.files.text import PathLike, read_text

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def read_alist(path: PathLike) -> csr_array:
    """The m × n parity-check matrix in an alist file."""
    from scipy.sparse import csr_array

    numbers = _Numbers(path)
    (n, m), _ = numbers.take(2, "the numbers of columns and rows")
    numbers.take(2, "the largest column and row weights")
    column_weights = numbers.weights(n, "column", m)
    row_weights = numbers.weights(m, "row", n)
    numbers.drop_padding()
    columns, rows, column_lines = numbers.lists(column_weights, "column", "row", m)
    if numbers.values.size:  # the lists by row repeat those by column, and some files leave them out
        same_rows, same_columns, row_lines = numbers.lists(row_weights, "row", "column", n)
        if numbers.values.size:
            raise numbers.error(numbers.lines[0], "there are more entries than the weights announce")
        by_column, by_row = rows * n + columns, same_rows * n + same_columns
        for own, other, lines in ((by_column, by_row, column_lines), (by_row, by_column, row_lines)):
            for k in np.flatnonzero(~np.isin(own, other))[:1]:
                place = f"row {own[k] // n + 1}, column {own[k] % n + 1}"
                raise numbers.error(lines[k], f"the lists by column and by row disagree about {place}")
    elif not np.array_equal(np.bincount(rows, minlength=m), row_weights):
        raise numbers.error(numbers.last_line, "the lists by column do not give the announced row weights")
    return csr_array((np.ones(len(rows), np.int64), (rows, columns)), shape=(m, n))


class _Numbers:
    """The numbers of a file that are yet to be read, each with its line."""

    def __init__(self, path: PathLike) -> None:
        self.path = path
        words: list[str] = []
        lines: list[int] = []
        for number, line in enumerate(read_text(path, DataError).split("\n"), 1):
            for word in line.partition("#")[0].split():
                if not (word.isdecimal() and len(word) < 10):
                    raise self.error(number, f"expected a count or a position, found `{word[:40]}`")
                words.append(word)
                lines.append(number)
        self.values, self.lines = np.array(list(map(int, words)), np.intp), np.array(lines, np.intp)
        self.last_line = lines[-1] if lines else 1

    def error(self, line: int, message: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {message}")

    def take(self, count: int, what: str) -> tuple[Integers, Integers]:
        if count > len(self.values):
            raise self.error(self.last_line, f"the file ends before the end of {what}")
        values, self.values = np.split(self.values, [count])
        lines, self.lines = np.split(self.lines, [count])
        return values, lines

    def weights(self, count: int, kind: str, most: int) -> Integers:
        weights, lines = self.take(count, f"the {count} {kind} weights")
        for k in np.flatnonzero(weights > most)[:1]:
            raise self.error(lines[k], f"{kind} {k + 1} has weight {weights[k]}, but only {most} places")
        return weights

    def drop_padding(self) -> None:
        kept = self.values > 0
        self.values, self.lines = self.values[kept], self.lines[kept]

    def lists(self, weights: Integers, kind: str, other: str, size: int) -> tuple[Integers, Integers, Integers]:
        """For each entry: whose list holds it, the position that it names (from 0), and its line."""
        self._check_lengths(weights, kind, other)
        positions, lines = self.take(int(weights.sum()), f"the lists by {kind}")
        owners = np.repeat(np.arange(len(weights)), weights)
        for k in np.flatnonzero(positions > size)[:1]:
            raise self.error(
                lines[k], f"{kind} {owners[k] + 1} lists {other} {positions[k]}, but there are only {size}"
            )
        keys = owners * size + positions
        order = np.argsort(keys, kind="stable")
        for k in order[1:][np.diff(keys[order]) == 0][:1]:
            raise self.error(lines[k], f"{kind} {owners[k] + 1} lists {other} {positions[k]} twice")
        return owners, positions - 1, lines

    def _check_lengths(self, weights: Integers, kind: str, other: str) -> None:
        """Each list has a line to itself."""
        lines, lengths = np.unique(self.lines, return_counts=True)
        for owner, line, length in zip(np.flatnonzero(weights), lines, lengths, strict=False):
            if length != weights[owner]:
                raise self.error(line, f"{kind} {owner + 1} has weight {weights[owner]}, but lists {length} {other}s")
