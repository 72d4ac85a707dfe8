"""Where an axis whose order matters has got to, and which labels come next."""

from __future__ import annotations

import calendar
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time
from itertools import pairwise
from typing import Any

import numpy as np

from fgdsl.errors import DataError
from fgdsl.runtime.axes import Along, Extent

EXAMINED, KEPT = 400, 6  # labels: of a fit, for their spacing; and from run to run, enough to span a weekend

Spacing = Callable[[Any, Any, int], Any]  # from two labels in a row, the one so many steps after the first


@dataclass(frozen=True)
class Clock:
    axis: str
    elapsed: int  # steps
    recent: tuple[Any, ...] = ()  # the last labels, if they rise
    is_even: bool = True  # no step has been longer than another

    @classmethod
    def of(cls, extent: Extent) -> Clock:
        labels = extent.labels or extent.index
        recent = [] if labels is None else list(labels[-EXAMINED:])
        step = 1 if extent.labels and isinstance(recent[0], int) else getattr(labels, "freq", None)
        if len(recent) == 1 and step is not None:
            recent.insert(0, recent[0] - step)
        return cls(extent.name, 0)._with(recent, extent.length)

    def advanced(self, steps: int, labels: Sequence[Any] | None) -> tuple[Clock, Along]:
        """After so many steps, with their axis in a result. `labels` are those that the new data gives them."""
        expected = self._next(steps)
        if labels is None:
            labels = expected
        elif self.recent and steps:
            both = [*self.recent, *labels]
            if not _rise(both) or (expected and not _spacing(both) and self._is_sure_against(labels)):
                self._refuse(labels, expected)
        if labels is None:
            return Clock(self.axis, self.elapsed + steps), Along(self.axis, None, self.elapsed)
        return self._with([*self.recent, *labels[-EXAMINED:]][-EXAMINED:], steps), Along(self.axis, labels, 0)

    def _is_sure_against(self, labels: Sequence[Any]) -> bool:
        """A few labels may be even by chance, so they refuse only those that skip whole steps."""
        if len(self.recent) >= KEPT:
            return True
        return {*map(_moment, labels)} <= {*map(_moment, self._next(len(labels) + EXAMINED) or ())}

    def _with(self, labels: list[Any], steps: int) -> Clock:
        if not _rise(labels):
            return Clock(self.axis, self.elapsed + steps)
        is_even = self.is_even and (len(labels) < 2 or _spacing(labels) is not None)
        return Clock(self.axis, self.elapsed + steps, tuple(labels[-KEPT:]), is_even)

    def _next(self, steps: int) -> list[Any] | None:
        if not self.is_even or len(self.recent) < 2 or not (spacing := _spacing(self.recent)):
            return None
        first, second = map(_moment, self.recent[:2])
        try:
            return [_like(self.recent[-1], spacing(first, second, len(self.recent) + n)) for n in range(steps)]
        except (ValueError, OverflowError):  # beyond the calendar
            return None

    def _refuse(self, labels: Sequence[Any], expected: list[Any] | None) -> None:
        last, plain = self.recent[-1], "or leave out the labels (.to_numpy()) to take the rows as the next steps"
        if not expected or not _rise([last, *labels]):
            raise DataError(
                f"{self.axis} has got to {last}, so new labels must rise from there, but start at {labels[0]}"
            )
        given, wanted = next(pair for pair in zip(labels, expected, strict=True) if len({*map(_moment, pair)}) > 1)
        raise DataError(
            f"the new data has {given} where {self.axis} goes on with {wanted}; "
            f"give every step, with None for a missing observation, {plain}"
        )


def _moment(label: Any) -> Any:
    """Dates of every kind as one."""
    if isinstance(label, str):
        return datetime.fromisoformat(label + "-01" * (len(label) == len("2000-01")))
    return datetime.combine(label, time()) if type(label) is date else label


def _like(label: Any, moment: Any) -> Any:
    if isinstance(label, str):
        return moment.isoformat("T" if "T" in label else " ")[: len(label)]
    return moment.date() if type(label) is date else moment


def _rise(labels: Sequence[Any]) -> bool:
    try:
        return all(not isinstance(a, tuple) and a < b for a, b in pairwise([*map(_moment, labels)]))
    except (TypeError, ValueError):
        return False


def _spacing(labels: Sequence[Any]) -> Spacing | None:
    """Floats round, and clocks change in most time zones, so such labels have none."""
    moments = [*map(_moment, labels)]
    zone = getattr(moments[0], "tzinfo", None)
    if isinstance(moments[0], float) or (zone and zone.utcoffset(None) is None):
        return None
    for spacing in (_months, _evenly, _weekdays):
        with suppress(AttributeError, TypeError, ValueError, OverflowError):
            if all(spacing(moments[0], moments[1], n) == moment for n, moment in enumerate(moments)):
                return spacing
    return None


def _evenly(first: Any, second: Any, steps: int) -> Any:
    return first + steps * (second - first)


def _months(first: datetime, second: datetime, steps: int) -> datetime:
    start, following = (12 * each.year + each.month - 1 for each in (first, second))
    year, month = divmod(_evenly(start, following, steps), 12)
    are_ends = all(each.day == calendar.monthrange(each.year, each.month)[1] for each in (first, second))
    return first.replace(year, month + 1, calendar.monthrange(year, month + 1)[1] if are_ends else first.day)


def _weekdays(first: datetime, second: datetime, steps: int) -> datetime:
    day: Any = np.busday_offset(first.date(), steps).item()
    return first.replace(day.year, day.month, day.day)
