"""Text to syntax tree, by the Lark grammar."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import reduce
from importlib.resources import files
from typing import Any

import numpy as np
from lark import Lark, Token, UnexpectedInput, v_args
from lark.lark import PostLex
from lark.tree import Meta
from lark.visitors import Transformer_NonRecursive, VisitError

from fgdsl.compiler.syntax import calls
from fgdsl.compiler.syntax.calls import Argument
from fgdsl.compiler.syntax.tree import Call, Name, Node, Number, Numbers, Slice, Statement, Subscript, Text
from fgdsl.errors import ModelError, Span
from fgdsl.files.networks import MOST_AXES

MAX_NESTING = 50

# What people write out of habit from other languages, and what to write instead.
_HABITS = {
    "**": "Write ^ for a power.",
    "//": "Comments start with #.",
    "%": "There is no remainder operator; pass such values as data.",
    "&": "Write `and`.",
    "|": "Write `or`.",
    "!": "Write `not`.",
    "<-": "Write = for a deterministic relation.",
    "=": "Write == to compare.",
    "−": "Write the plain minus sign, -.",
    "∼": "Write the plain tilde, ~.",
    "“": 'Write plain quotes, ".',
    "{": "There are no blocks or loops: a statement repeats over the indices in its subscripts.",
}
_CLOSING = {"(": ")", "[": "]", "{": "}"}


class _BracketError(Exception):
    """Holds a message and the token to blame."""


class _Brackets(PostLex):
    """Drops line breaks inside brackets."""

    always_accept = ("_END",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        opened: list[Token] = []
        for token in stream:
            if token in _CLOSING:
                opened.append(token)
                if len(opened) > MAX_NESTING:
                    raise _BracketError(f"brackets nest more than {MAX_NESTING} deep", token)
            elif opened and token == _CLOSING[opened[-1]]:
                opened.pop()
            elif opened and token == "\n":
                continue
            yield token
        if opened:
            raise _BracketError(f"this {opened[-1]} is never closed", opened[-1])


_LARK = Lark(
    files("fgdsl.grammar").joinpath("fg.lark").read_text("utf-8"),
    parser="lalr",
    postlex=_Brackets(),
    propagate_positions=True,
)


def parse(text: str, file: str) -> tuple[Statement, ...]:
    builder = _Builder(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")), file)
    try:
        return builder.transform(_LARK.parse(builder.source))
    except UnexpectedInput as error:
        raise builder.unexpected(error) from None
    except _BracketError as error:
        raise ModelError(error.args[0], builder.span(error.args[1])) from None
    except VisitError as error:
        raise error.orig_exc from None


@v_args(meta=True)
class _Builder(Transformer_NonRecursive[Token, tuple[Statement, ...]]):
    """One method per rule of the grammar."""

    def __init__(self, source: str, file: str) -> None:
        super().__init__(visit_tokens=False)
        self.source, self.file, self.lines = source, file, source.split("\n")

    def span(self, place: Any) -> Span:
        line = self.lines[place.line - 1]
        end = place.end_column if place.end_line == place.line else len(line) + 1
        return Span(self.file, place.line, place.column, end - place.column, line)

    def unexpected(self, error: Any) -> ModelError:
        token = getattr(error, "token", None)
        if token is not None and token.type in ("$END", "_END"):
            position = token.end_pos if token.type == "$END" else token.start_pos
            message, width = "the statement ends too early", 1
            hint = "A statement is v ~ Dist(...), v = ..., v in ..., factor ..., constrain ... or index i < N."
            hint += " To break a line, do it inside brackets."
        else:
            position, found = error.pos_in_stream, str(error.char if token is None else token)
            message, width = f"did not expect {found!r} here", len(found)
            spellings = (self.source[position - 1 : position + 1], self.source[position : position + 2], found)
            hint = next((_HABITS[spelling] for spelling in spellings if spelling in _HABITS), "")
        start = self.source.rfind("\n", 0, position) + 1
        number = self.source.count("\n", 0, position) + 1
        hint = hint or self._likely_cause(start, position)
        return ModelError(message, Span(self.file, number, position - start + 1, width, self.lines[number - 1]), hint)

    def _likely_cause(self, line_start: int, position: int) -> str:
        if word := re.match(r"\s*(factor|constrain|index)\s*[\[~=]", self.source[line_start : position + 1]):
            return f"{word[1]} starts a statement; give the variable another name."
        if re.match(r"\s*(for|while|if)\b", self.source[line_start:]):
            return _HABITS["{"]
        if re.fullmatch(r"\s*\w+\s*\(", self.source[line_start : position + 1]):
            return "Only a variable can stand on the left. To model a function of the data, pass its values as data."
        earlier = re.sub(r"#.*", "", self.source[:line_start])
        if sum(earlier.count(left) - earlier.count(right) for left, right in _CLOSING.items()) > 0:
            return "A bracket from an earlier line is still open."
        return "Look for a missing operator, comma or bracket."

    def _statement(self, meta: Meta, kind: str, target: Any, **arguments: Node) -> Statement:
        text = re.sub(r"""("[^"\n]*"|'[^'\n]*')|#.*""", r"\1", self.source[meta.start_pos : meta.end_pos])
        return Statement(kind, target, arguments, self.span(meta), " ".join(text.split()))

    def start(self, meta: Meta, statements: list[Statement]) -> tuple[Statement, ...]:
        if not statements:
            raise ModelError(f"{self.file} holds no statement")
        return tuple(statements)

    def draw(self, meta: Meta, parts: list[Any]) -> Statement:
        target, name, arguments = parts
        return self._statement(
            meta, str(name), target, **calls.distribution_arguments(str(name), arguments, self.span(name))
        )

    def assign(self, meta: Meta, parts: list[Node]) -> Statement:
        return self._statement(meta, "=", parts[0], value=parts[1])

    def declare(self, meta: Meta, parts: list[Any]) -> Statement:
        return self._statement(meta, "in", parts[0], **({"domain": parts[1]} if parts[1] else {}))

    def factor(self, meta: Meta, parts: list[Node]) -> Statement:
        return self._statement(meta, "factor", None, value=parts[0])

    def constrain(self, meta: Meta, parts: list[Node]) -> Statement:
        return self._statement(meta, "constrain", None, value=parts[0])

    def index(self, meta: Meta, parts: list[Node]) -> Statement:
        return self._statement(meta, "index", parts[0], bound=parts[1])

    def real(self, meta: Meta, parts: list[Any]) -> None:
        return None

    def arguments(self, meta: Meta, parts: list[Any]) -> list[Argument]:
        return [part if isinstance(part, Argument) else Argument(None, part, part.span) for part in parts]

    def keyword(self, meta: Meta, parts: list[Any]) -> Argument:
        return Argument(str(parts[0]), parts[1], self.span(meta))

    def binary(self, meta: Meta, parts: list[Any]) -> Node:
        return Call(self.span(meta), str(parts[1]), (parts[0], parts[2]))

    def unary(self, meta: Meta, parts: list[Any]) -> Node:
        operator, operand = parts
        if operator == "-" and isinstance(operand, Number):
            return Number(self.span(meta), -operand.value)
        return operand if operator == "+" else Call(self.span(meta), "neg" if operator == "-" else "not", (operand,))

    def comparison(self, meta: Meta, parts: list[Any]) -> Node:
        """`a < b < c` is `a < b and b < c`."""
        span = self.span(meta)
        links = [Call(span, str(parts[n]), (parts[n - 1], parts[n + 1])) for n in range(1, len(parts), 2)]
        return reduce(lambda left, right: Call(span, "and", (left, right)), links)

    def number(self, meta: Meta, parts: list[Token]) -> Node:
        value = float(parts[0])
        if math.isinf(value):
            raise ModelError("this number is too large", self.span(meta), "For a flat prior, write v in Real.")
        return Number(self.span(meta), int(value) if parts[0].isdigit() and value < 2**53 else value)

    def text(self, meta: Meta, parts: list[Token]) -> Node:
        return Text(self.span(meta), parts[0][1:-1])

    def name(self, meta: Meta, parts: list[Token]) -> Node:
        return Name(self.span(meta), str(parts[0]))

    def call(self, meta: Meta, parts: list[Any]) -> Node:
        name, arguments = parts
        return Call(self.span(meta), str(name), calls.function_arguments(str(name), arguments, self.span(name)))

    def subscript(self, meta: Meta, parts: list[Any]) -> Node:
        """`A[i][j]` is `A[i, j]`."""
        base, positions = parts
        if isinstance(base, Subscript) and not any(isinstance(position, Slice) for position in base.positions):
            positions, base = base.positions + positions, base.base
        if len(positions) > MOST_AXES:
            raise ModelError(f"an array takes at most {MOST_AXES} subscripts", self.span(meta))
        return Subscript(self.span(meta), base, positions)

    def vector(self, meta: Meta, parts: list[Any]) -> Node:
        items = parts[0]
        if not all(isinstance(item, Number | Numbers) for item in items):
            return Call(self.span(meta), "vector", items)
        values = [item.value if isinstance(item, Number) else item.values for item in items]
        if len({np.shape(value) for value in values}) > 1:
            raise ModelError("the rows of this matrix differ in length", self.span(meta))
        return Numbers(self.span(meta), np.array(values, dtype=float))

    def states(self, meta: Meta, parts: list[Any]) -> Node:
        return Call(self.span(meta), "vector", parts[0])

    def slice(self, meta: Meta, parts: list[Any]) -> Node:
        return Slice(self.span(meta), *parts)

    def expressions(self, meta: Meta, parts: list[Node]) -> tuple[Node, ...]:
        return tuple(parts)

    subscripts = expressions
