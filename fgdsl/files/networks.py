"""A discrete network as a file states it, and what the readers of such files share."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate
from math import inf, prod

import numpy as np

from fgdsl.arrays import MEMORY_LIMIT, Floats, Shape, first
from fgdsl.errors import ModelError, Span

MOST_ENTRIES = MEMORY_LIMIT // 32  # inference keeps several copies of a table
MOST_AXES = 32


@dataclass(frozen=True, slots=True)
class Table:
    scope: tuple[str, ...]
    values: Floats  # one axis per entry of `scope`
    conditional: bool  # the distribution of the last of `scope` given the others
    span: Span


@dataclass(frozen=True, slots=True)
class Network:
    states: dict[str, tuple[str, ...] | int]  # each variable's state names, or just their number
    tables: list[Table]


class Scanner:
    """Walks through a text's tokens, which are group 1 of `pattern`. `token` is the next one, and empty at the end."""

    def __init__(self, text: str, file: str, pattern: re.Pattern[str]) -> None:
        self._text, self._file, self._pattern = text, file, pattern
        self._lines = text.split("\n")
        self._line_starts = [0, *accumulate(len(line) + 1 for line in self._lines)]
        self._move_to(0)

    def _move_to(self, position: int) -> None:
        match = self._pattern.match(self._text, position)
        assert match, "a token pattern matches everywhere"
        self.token: str = match[1]
        self._start, self._stop = match.span(1) if self.token else (position, position)

    def take(self) -> str:
        token = self.token
        self._move_to(self._stop)
        return token

    def accept(self, token: str) -> bool:
        """Take the next token if it is this punctuation or keyword."""
        return self.token.lower() == token and bool(self.take())

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unexpected(f"`{token}`")

    def skip(self, pattern: re.Pattern[str]) -> bool:
        """Pass over free text, if `pattern` matches from the next token on."""
        if match := pattern.match(self._text, self._start):
            self._move_to(match.end())
        return bool(match)

    def integer(self, what: str, least: int = 0, most: int = MOST_ENTRIES) -> int:
        if not (self.token.isdecimal() and len(self.token) < 20):
            raise self.unexpected(what)
        if not least <= int(self.token) <= most:
            raise self.unexpected(f"{what} ({least} to {most})")
        return int(self.take())

    def weight(self, what: str) -> float:
        try:
            value = float(self.token)
        except ValueError:
            raise self.unexpected(what) from None
        if not 0 <= value < inf:
            raise self.unexpected(f"{what} that is finite and not negative")
        self._move_to(self._stop)
        return value

    def span(self) -> Span:
        """Where the next token stands."""
        line = bisect_right(self._line_starts, self._start)
        column = self._start - self._line_starts[line - 1] + 1
        return Span(self._file, line, column, len(self.token), self._lines[line - 1].rstrip("\r"))

    def unexpected(self, what: str) -> ModelError:
        found = f"`{self.token[:40]}`" if self.token else "the end of the file"
        return ModelError(f"expected {what}, found {found}", self.span())


def check_size(shape: Shape, used: int, span: Span) -> None:
    """Refuse a table that would not fit beside the `used` entries of those before it."""
    if len(shape) > MOST_AXES:
        raise ModelError(f"this table has {len(shape)} variables; the most is {MOST_AXES}", span)
    if used + prod(shape) > MOST_ENTRIES:
        raise ModelError(f"with this table's {prod(shape):.3g} entries the network is too large for memory", span)


def normalised(values: Floats, child: str, span_of_row: Callable[[Shape], Span], hint: str | None = None) -> Floats:
    """Conditional rows divided by their sums, which may miss 1 by what rounding to three decimals explains."""
    with np.errstate(over="ignore"):
        sums = values.sum(axis=-1)
    wrong = np.abs(sums - 1) > min(5e-4 * values.shape[-1], 0.01)
    if wrong.any():
        row = first(wrong)
        raise ModelError(f"these probabilities of `{child}` sum to {sums[row]:.6g}, not 1", span_of_row(row), hint)
    return values / sums[..., None]


def check_bayesian(declared: dict[str, Span], tables: Iterable[Table]) -> None:
    """Every variable has exactly one table, and none is its own ancestor."""
    table_of: dict[str, Table] = {}
    for table in tables:
        child = table.scope[-1]
        if (earlier := table_of.setdefault(child, table)) is not table:
            raise ModelError(f"variable `{child}` already has a table, on line {earlier.span.line}", table.span)
    for name, span in declared.items():
        if name not in table_of:
            raise ModelError(f"variable `{name}` has no table of probabilities", span)
    try:
        TopologicalSorter({child: table.scope[:-1] for child, table in table_of.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1]
        raise ModelError(f"the network has a cycle: {' -> '.join(cycle)}", table_of[cycle[0]].span) from None
