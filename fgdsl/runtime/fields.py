"""The names that a program takes from the data, and how the values of each kind are checked and decoded."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, Integers, Mask, first
from fgdsl.errors import DataError, Place, element
from fgdsl.runtime.axes import Extent, Lengths, whole
from fgdsl.runtime.checks import refuse
from fgdsl.runtime.columns import Column

_UNTHREADED = 8192  # a longer product wakes the threads of BLAS, which then spin on the cores that inference needs
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


@dataclass(frozen=True)
class Field:
    """A name in the data, with the axes along which it lies."""

    name: str
    axes: tuple[str, ...] = ()

    def decode(self, column: Column, lengths: Lengths) -> Any:
        raise NotImplementedError

    def _numbers(self, column: Column) -> Array:
        if not column.labelled:
            return column.values
        cells = column.values.ravel().tolist()
        lookup: dict[Any, float] = {None: np.nan}
        for cell in dict.fromkeys(cells).keys() - {None}:
            try:
                lookup[cell] = float(_TRUTHS.get(str(cell).strip().lower(), cell))
            except (TypeError, ValueError):
                refuse(np.equal(column.values, cell), column.values, self.name, "a number")
        return np.array([lookup[cell] for cell in cells]).reshape(column.values.shape)

    def _complete(self, column: Column) -> None:
        if column.missing.any():
            place = Place(self.name, first(column.missing))
            raise DataError(place, f" is missing (NaN), but {self.name} is an input; only observations may have gaps")

    def _positions(self, values: Array, into: Extent, missing: Mask | bool = False, start: int = 0) -> Integers:
        """Whole numbers from `start` up, as positions along an axis; -1 where `missing`."""
        if values.dtype.kind == "f" or values.min(initial=start) < start:
            valid = (values >= start) & (values == np.floor(values)) & (values < 2.0**62)
            refuse(~(valid | missing), values, self.name, f"a whole number from {start} up")
            values = np.where(missing, start - 1, values)
        if values.size and values.max() >= start:
            top = np.unravel_index(values.argmax(), values.shape)
            into.at_least(int(values[top]) - start + 1, f"{element(self.name, top)} is {int(values[top])}")
        positions = values.astype(np.intp, copy=False)
        return positions - start if start else positions

    def _labels(self, column: Column, into: Extent) -> Integers:
        codes = into.codes(column.values)
        if (codes == -2).any():
            refuse(codes == -2, column.values, self.name, f"one of {', '.join(map(repr, (into.labels or [])[:20]))}")
        return codes


class Input(Field):
    """Finite numbers."""

    def decode(self, column: Column, lengths: Lengths) -> Floats:
        values = np.asarray(self._numbers(column), dtype=float)
        if not math.isfinite(_total(values)):
            self._complete(Column(values))
            refuse(np.isinf(values), values, self.name, "a finite number")
        return values[()]


def _total(values: Floats) -> float:
    """Not finite if any value is not, and the quickest way to find that out."""
    if not values.flags.forc:
        return float(values.sum())
    flat = values.ravel("K")
    if len(flat) <= _UNTHREADED:
        return float(flat.dot(flat))
    pieces = flat[len(flat) % _UNTHREADED :].reshape(-1, _UNTHREADED)
    return float(np.vecdot(pieces, pieces).sum()) + _total(flat[:_UNTHREADED])


class Text(Field):
    """Labels that the model compares with a string."""

    def decode(self, column: Column, lengths: Lengths) -> Array:
        self._complete(column)
        if not column.labelled and column.values.size:
            raise DataError(f"{self.name} holds numbers, but the model compares it with text")
        return column.values


@dataclass(frozen=True)
class Range(Field):
    """A size or a column under an index's name."""

    of: str = ""

    def decode(self, column: Column, lengths: Lengths) -> None:
        extent, values = lengths[self.of], column.values
        if column.rank == 0 and not column.labelled:
            extent.exactly(whole(values[()], self.name), f"{self.name} is {values[()]:g}")
        elif column.rank == 1 and not column.labelled and (values % 1 == 0).all() and (np.diff(values) == 1).all():
            extent.labels = extent.labels or values.astype(np.int64).tolist()
        elif column.rank == 1 and column.ordered and _is_calendar(values):
            extent.labels = extent.labels or values.tolist()
        else:
            raise DataError(
                f"{self.name} is an index, so the data's {self.name} must be a size or count up in steps of one; "
                f"to use it as a subscript column, write {self.name}[n]"
            )


def _is_calendar(dates: Array) -> bool:
    """Whether they rise in equal steps of time, or of months."""
    try:
        times = np.array(dates.tolist(), "datetime64[s]")
    except (TypeError, ValueError):
        return False
    steps = (np.unique(np.diff(times.astype(f"datetime64[{unit}]"))).astype(int) for unit in "sM")
    return any(len(step) <= 1 and (step > 0).all() for step in steps)


@dataclass(frozen=True)
class Positions(Field):
    """Index data: positions along the axis `into`, or its labels."""

    into: str = ""
    as_number: bool = False  # the model also computes with it

    def decode(self, column: Column, lengths: Lengths) -> Any:
        self._complete(column)
        into = lengths[self.into]
        if column.labelled:
            if self.as_number:
                raise DataError(f"{self.name} holds labels, but the model also computes with it as a number")
            return self._labels(column, into)
        if not into.positional and column.values.size:
            raise DataError(f"{self.name} holds positions along {into.name}, but other data gives it labels")
        return self._positions(column.values, into)


class Rows(NamedTuple):
    """Ragged rows of positions, padded with 0 to one width."""

    positions: Integers
    mask: Mask  # true for the real entries


@dataclass(frozen=True)
class Ragged(Positions):
    """Rows of positions: a list of lists, or a sparse, boolean or 0/1 matrix whose rows mark columns."""

    even: bool = False  # the model uses a row outside sum, xor and dot, so all must have one length

    def decode(self, column: Column, lengths: Lengths) -> Rows:
        values, counts, width = column.values, column.row_lengths, column.width
        if counts is None and width is not None:
            raise DataError(f"{self.name} is a sparse matrix whose rows mark columns, so its entries must be 0 or 1")
        if counts is None and self._marks(column):
            values, counts, width = np.argwhere(values)[:, 1], np.count_nonzero(values, axis=1), values.shape[1]
        if width is not None:
            lengths[self.into].exactly(width, f"{self.name} has {width} columns")
        if counts is None:
            rows = Rows(super().decode(column, lengths), np.ones(values.shape, bool))
        else:
            mask = np.arange(counts.max(initial=0)) < counts[:, None]
            padded = np.full(mask.shape, values[0] if column.labelled and values.size else 0, values.dtype)
            padded[mask] = values
            rows = Rows(super().decode(Column(padded), lengths), mask)
        if self.even and not rows.mask.all():
            raise DataError(f"the rows of {self.name} differ in length, so they can feed only sum, xor and dot")
        lengths[self.axes[1]].exactly(rows.mask.shape[1], f"the longest row of {self.name} has {rows.mask.shape[1]}")
        return rows

    def _marks(self, column: Column) -> bool:
        values = column.values
        if values.dtype == bool:
            return True
        if column.labelled or not values.size or not ((values == 0) | (values == 1)).all():
            return False
        if values.shape[1] > 2 or (values.shape[1] == 2 and (values[:, 0] == values[:, 1]).any()):
            return True  # as positions, a row would repeat one
        raise DataError(
            f"{self.name} holds only 0 and 1, which could be positions or marks; "
            "pass a boolean or sparse matrix whose rows mark columns"
        )


@dataclass(frozen=True)
class Observed(Field):
    """Real observations, with NaN for a missing one."""

    gaps: bool = False  # the program predicts missing entries

    def decode(self, column: Column, lengths: Lengths) -> Any:
        values = np.asarray(self._numbers(column), dtype=float)
        refuse(np.isinf(values), values, self.name, "a finite number")
        if not column.missing.any() and column.labelled:
            refuse(np.isnan(values), column.values, self.name, "a number")
        return values[()]


class Counts(Observed):
    """Whole numbers from 0 up, with -1 for a missing one."""

    def decode(self, column: Column, lengths: Lengths) -> Any:
        values = self._numbers(column)
        if values.dtype.kind == "f" or values.min(initial=0) < 0:
            valid = (values >= 0) & (values == np.floor(values)) & (values < 2.0**53)
            refuse(~(valid | column.missing), values, self.name, "a count: a whole number from 0 up")
            values = np.where(column.missing, -1, values)
        return values.astype(np.intp, copy=False)[()]


class Binary(Observed):
    """Booleans, 0/1 or -1/+1 as 0 and 1, with -1 for a missing one."""

    def decode(self, column: Column, lengths: Lengths) -> Any:
        values = self._numbers(column)
        if values.dtype.kind in "biu" and _are_bits(values):
            return values.astype(np.intp, copy=False)[()]
        true = values == 1
        false = values == (-1 if values.dtype.kind in "if" and (values == -1).any() and not (values == 0).any() else 0)
        refuse(~(true | false | column.missing), values, self.name, "a binary value: all 0/1, all -1/+1 or booleans")
        return (np.where(column.missing, -1, true) if self.gaps else true.astype(np.intp))[()]


def _are_bits(whole_numbers: Array) -> bool:
    return whole_numbers.dtype == bool or not np.count_nonzero(whole_numbers >> 1)


@dataclass(frozen=True)
class Categories(Observed):
    """States as their numbers along the axis `into`, with -1 for a missing one."""

    into: str = ""
    start: int = 0  # the value of state 0, in a range
    values: tuple[float, ...] | None = None  # or the value of each state

    def decode(self, column: Column, lengths: Lengths) -> Any:
        into = lengths[self.into]
        if self.values is not None:
            matches = self._numbers(column)[..., None] == self.values
            expected = f"one of {', '.join(f'{value:g}' for value in self.values)}"
            refuse(~(matches.any(axis=-1) | column.missing), column.values, self.name, expected)
            return np.where(column.missing, -1, matches.argmax(axis=-1))[()]
        if column.labelled:
            return self._labels(column, into)[()]
        if column.values.dtype == bool and into.declared:
            truths = [_TRUTHS.get(str(label).lower()) for label in into.labels or ()]
            if truths not in ([0, 1], [1, 0]):
                raise DataError(f"{self.name} is true or false, but its states are {into.labels}")
            return np.where(column.values, truths.index(1), truths.index(0))[()]
        return self._positions(column.values, into, column.missing, self.start)[()]
