"""The axes of one run: how long each is, and its labels."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import Integers
from fgdsl.errors import DataError
from fgdsl.runtime.columns import Column, Labels

MAX_LENGTH = 10**9


@dataclass(frozen=True)
class Axis:
    """What the model's text says of an axis."""

    length: int | None = None
    at_least: int = 0
    chain: bool = False  # it is subscripted with a shift, so its order matters
    labels: tuple[Any, ...] | None = None
    origin: int | None = None  # the steps before its first, where it goes on from an earlier run
    index: Labels | None = None  # the pandas index that it had there


class Extent:
    """An axis in one run. Each piece of data that bears on it is checked against the earlier ones."""

    def __init__(self, name: str, axis: Axis) -> None:
        self.name, self.chain, self._origin = name, axis.chain, axis.origin
        self.labels: Labels | None = list(axis.labels) if axis.labels else None
        self.index: Any = axis.index  # or else the pandas index of the data along it
        self.declared = axis.labels is not None
        self.positional = True  # a plain array along it has an unmistakable order
        self._exact: tuple[int, object] | None = (
            None if axis.length is None else (axis.length, f"the model gives it length {axis.length}")
        )
        self._least = (axis.at_least, f"the model reads position {axis.at_least - 1}")

    @property
    def length(self) -> int:
        return (self._exact or self._least)[0]

    def exactly(self, length: int, reason: object) -> None:
        if self._exact and self._exact[0] != length:
            raise DataError(f"lengths differ along {self.name}: {reason}, but {self._exact[1]}")
        self._exact = self._exact or (length, reason)
        self._compare()

    def at_least(self, length: int, reason: str) -> None:
        if length > self._least[0]:
            self._least = length, reason
        self._compare()

    def _compare(self) -> None:
        if self._exact and self._least[0] > self._exact[0]:
            raise DataError(f"out of range along {self.name}: {self._least[1]}, but {self._exact[1]} (counting from 0)")
        if self.length > MAX_LENGTH:
            reason = (self._exact or self._least)[1]
            raise DataError(f"{self.name} would be longer than {MAX_LENGTH:,}: {reason}; pass ids as text instead")

    def pool(self, columns: dict[str, Column], along: Sequence[Labels]) -> None:
        """Take labels from the `columns` that subscript this axis, and from the keys of the data `along` it."""
        if self.declared:
            return
        orders = [column.categories for column in columns.values() if column.categories is not None]
        found = {label for column in columns.values() if column.categories is None for label in column.values.flat}
        found = (found | {key for keys in along for key in keys}) - {None}
        try:
            listed = list(dict.fromkeys(label for order in orders for label in order))
            if len(orders) > 1 and all(order == sorted(order) for order in orders):
                listed.sort()
            self.labels = listed + sorted(found.difference(listed))
        except TypeError:
            raise DataError(f"the labels of {self.name}, from {' and '.join(columns)}, mix text and numbers") from None
        alike: dict[Any, Any] = {}
        for label in (label for label in self.labels if isinstance(label, str)):
            if (twin := alike.setdefault(unicodedata.normalize("NFC", label).strip(), label)) != label:
                raise DataError(f"the labels {twin!a} and {label!a} of {self.name} look alike, but differ")
        self.positional = bool(orders) and self.labels == orders[0]
        if self.chain and not (columns and all(column.ordered for column in columns.values())):
            raise DataError(
                f"{self.name} is a chain, but its labels in {' and '.join(columns) or 'the data'} have no order; "
                "give positions, dates or an ordered categorical"
            )
        self.exactly(len(self.labels), f"it has {len(self.labels)} labels")

    def as_axis(self) -> Axis:
        return Axis(
            self.length, 0, self.chain, tuple(self.labels) if self.declared and self.labels else None, self._origin
        )

    def elapsed(self) -> int:
        """What to add to a position, where the model computes a subscript from the index."""
        return self._origin or 0

    def origin(self) -> int:
        """What to add to a position, where the model computes with the index."""
        if self._origin is not None:
            return self._origin
        if self.labels and self.labels[0] != 0:
            raise DataError(
                f"the model computes with {self.name}, which counts from 0, but the data's {self.name} starts at "
                f"{self.labels[0]}; to use that column, name the index otherwise and write {self.name}[n]"
            )
        return 0

    def position(self, label: str) -> int:
        if label not in (self.labels or ()):
            raise DataError(f"the model reads the label {label!r}, which is not among the labels of {self.name}")
        return int(self.codes(label))

    def states(self, start: int = 0) -> Sequence[Any]:
        return self.labels or range(start, start + self.length)

    def codes(self, labels: Any) -> Integers:
        """The position of each label; -1 for None and -2 for a stranger."""
        lookup = {label: position for position, label in enumerate(self.labels or ())} | {None: -1}
        flat = np.asarray(labels, dtype=object)
        return np.array([lookup.get(label, -2) for label in flat.ravel().tolist()], np.intp).reshape(flat.shape)


class Along(NamedTuple):
    """An axis of a result, which begins at position `start`."""

    name: str
    labels: Any  # a list, a pandas index, or None
    start: int


class Lengths(dict[str, Extent]):
    """The extents of one run by name. Generated code asks it for lengths."""

    def of(self, axis: str) -> int:
        return self[axis].length

    def along(self, *axes: str, starts: Sequence[int] = ()) -> tuple[Along, ...]:
        """The axes of a result, which may leave out the first positions."""
        return tuple(
            Along(axis, self[axis].labels or self[axis].index, starts[n] if n < len(starts) else 0)
            for n, axis in enumerate(axes)
        )

    def fix(self, axis: str, length: Any, text: str) -> int:
        """The model gives this axis the length `text`, which depends on the data."""
        self[axis].exactly(whole(length, text), f"{text} is {length:g}")
        return self[axis].length


def whole(value: Any, name: str) -> int:
    if not (np.isfinite(value) and value == int(value) and value >= 0):
        raise DataError(f"{name} is a size, so it must be a whole number from 0 up, not {value:g}")
    return int(value)
