"""Every way in which fgdsl refuses."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of a model's text. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    width: int
    text: str = field(repr=False)  # the whole line

    @property
    def excerpt(self) -> str:
        return self.text[self.column - 1 : self.column - 1 + self.width]

    def __str__(self) -> str:
        start = max(0, self.column - 81)  # a very long line is cut around the place
        shown = self.text[start : start + 160].replace("\t", " ")
        before = self.column - 1 - start
        carets = "^" * max(1, min(self.width, len(shown) - before))
        return f"    {shown}\n    {' ' * before}{carets}"


class Error(Exception):
    """The base of every refusal."""


class ModelError(Error):
    """The model is malformed, or asks for something that cannot be compiled."""

    def __init__(self, message: str, span: Span | None = None, hint: str | None = None) -> None:
        super().__init__(message, span, hint)
        self.message, self.span, self.hint = message, span, hint
        self.file = span.file if span else None
        self.line = span.line if span else None
        self.column = span.column if span else None

    def __str__(self) -> str:
        located = f"{self.file}:{self.line}:{self.column}: {self.message}\n{self.span}" if self.span else self.message
        return f"{located}\n{self.hint}" if self.hint else located


@dataclass(frozen=True, slots=True)
class Place:
    """An element of the data, in a message."""

    name: str
    position: tuple[int, ...]

    def __str__(self) -> str:
        return element(self.name, self.position)


class DataError(Error):
    """The data, or a file that holds it, does not fit the model. Its `args` are pieces of text, and `Place`s."""

    def __str__(self) -> str:
        return "".join(map(str, self.args))

    def moved(self, move: Callable[[Place], Place]) -> DataError:
        return DataError(*(move(piece) if isinstance(piece, Place) else piece for piece in self.args))


class InferenceError(Error):
    """The model and data are well formed but have no posterior: impossible evidence, or an improper belief."""


class OptionError(Error, ValueError):
    """An option is unknown, or out of its range."""


class ConvergenceWarning(UserWarning):
    """A loop reached `max_iterations` before `tol`."""


def closest(word: str, candidates: Iterable[str], likeness: float = 0.7) -> str | None:
    """The candidate that `word` is probably a slip for."""
    from difflib import get_close_matches

    by_folded = {candidate.casefold(): candidate for candidate in candidates}
    matches = get_close_matches(word.casefold(), by_folded, n=1, cutoff=likeness)
    return by_folded[matches[0]] if matches else None


def element(name: str, position: Iterable[object]) -> str:
    """`x[3, 0]`, or just `x` for a scalar."""
    subscripts = ", ".join(map(str, position))
    return f"{name}[{subscripts}]" if subscripts else name
