"""The Bayesian Interchange Format, in the dialects of bnlearn, JavaBayes, pgmpy and pyAgrum."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import prod
from typing import TypeVar

import numpy as np

from fgdsl.arrays import Floats, Shape, first
from fgdsl.errors import ModelError, Span, closest
from fgdsl.files.networks import Network, Scanner, Table, check_bayesian, check_size, normalised

T = TypeVar("T")

_TOKEN = re.compile(
    r"""(?: \s+ | //.* | /\*(?s:.*?)\*/ )*+                      # blanks and comments
        ( "[^"\n]*" | (?: [^\s{}()\[\],;|"/]++ | /(?![/*]) )++   # a quoted name, or a word such as <5 or Asy/Patch
        | /\* | .? )""",
    re.VERBOSE,
)
_PROPERTY = re.compile(r'property\b(?:"[^"]*"|[^;\n])*+;?', re.IGNORECASE)
_NOT_NAMES = {"", "/*", *'{}()[],;|"'}


@dataclass(frozen=True, slots=True)
class _Name:
    text: str
    span: Span


@dataclass(frozen=True, slots=True)
class _Entry:
    """One statement of a `probability` block."""

    values: list[float]
    span: Span


@dataclass(slots=True)
class _Block:
    """A `probability` block as written. Its variables may be declared later."""

    child: _Name
    parents: list[_Name]
    rows: list[tuple[list[_Name], _Entry]] = field(default_factory=list)
    table: _Entry | None = None
    default: _Entry | None = None


def parse(text: str, file: str) -> Network:
    scanner = Scanner(text, file, _TOKEN)
    states: dict[str, tuple[str, ...]] = {}
    declared: dict[str, Span] = {}
    blocks = []
    while scanner.token:
        if scanner.accept("network"):
            _skip_network(scanner)
        elif scanner.accept("variable"):
            name = _name(scanner)
            if name.text in declared:
                raise ModelError(f"`{name.text}` is already declared, on line {declared[name.text].line}", name.span)
            declared[name.text], states[name.text] = name.span, _states(scanner)
        elif scanner.accept("probability"):
            blocks.append(_block(scanner))
        elif not scanner.accept(";"):
            raise scanner.unexpected("`network`, `variable` or `probability`")
    if not states:
        raise scanner.unexpected("a `variable`")

    tables, used = [], 0
    for block in blocks:
        tables.append(_table(block, states, used))
        used += tables[-1].values.size
    check_bayesian(declared, tables)
    return Network(dict(states), tables)


def _name(scanner: Scanner) -> _Name:
    if scanner.token in _NOT_NAMES:
        raise scanner.unexpected("a name")
    span = scanner.span()
    return _Name(scanner.take().strip('"'), span)


def _items(scanner: Scanner, item: Callable[[Scanner], T], closer: str) -> list[T]:
    """A list up to and including `closer`. Commas are optional."""
    items = []
    while scanner.token != closer:
        items.append(item(scanner))
        scanner.accept(",")
    scanner.take()
    return items


def _skip_properties(scanner: Scanner) -> None:
    while scanner.skip(_PROPERTY) or scanner.accept(";"):
        pass


def _skip_network(scanner: Scanner) -> None:
    while scanner.token not in _NOT_NAMES:
        scanner.take()
    scanner.expect("{")
    _skip_properties(scanner)
    scanner.expect("}")


def _states(scanner: Scanner) -> tuple[str, ...]:
    """`{ type discrete [ 2 ] { yes, no }; }`"""
    scanner.expect("{")
    _skip_properties(scanner)
    for token in ("type", "discrete", "["):
        scanner.expect(token)
    span, count = scanner.span(), scanner.integer("the number of states", least=1)
    scanner.expect("]")
    scanner.expect("{")
    states = _distinct(_items(scanner, _name, "}"))
    if len(states) != count:
        raise ModelError(f"{count} states are announced and {len(states)} listed", span)
    _skip_properties(scanner)
    scanner.expect("}")
    return states


def _distinct(names: Iterable[_Name]) -> tuple[str, ...]:
    seen: dict[str, _Name] = {}
    for name in names:
        if seen.setdefault(name.text, name) is not name:
            raise ModelError(f"`{name.text}` is listed twice", name.span)
    return tuple(seen)


def _block(scanner: Scanner) -> _Block:
    """`( child | parent, ... ) { ... }`, where the bar is optional."""
    scanner.expect("(")
    child = _name(scanner)
    if not scanner.accept("|"):
        scanner.accept(",")
    block = _Block(child, _items(scanner, _name, ")"))
    scanner.expect("{")
    _skip_properties(scanner)
    while not scanner.accept("}"):
        span = scanner.span()
        if scanner.accept("("):
            block.rows.append((_items(scanner, _name, ")"), _entry(scanner, span)))
        elif not block.table and scanner.accept("table"):
            block.table = _entry(scanner, span)
        elif not block.default and scanner.accept("default"):
            block.default = _entry(scanner, span)
        else:
            raise scanner.unexpected("a row, one `table`, one `default` or `}`")
        _skip_properties(scanner)
    return block


def _entry(scanner: Scanner, span: Span) -> _Entry:
    return _Entry(_items(scanner, lambda scanner: scanner.weight("a probability"), ";"), span)


def _table(block: _Block, states: dict[str, tuple[str, ...]], used: int) -> Table:
    child, span = block.child.text, block.child.span
    for name in (block.child, *block.parents):
        if name.text not in states:
            raise _unknown(name, "a declared variable", states)
    scope = _distinct([*block.parents, block.child])
    shape = tuple(len(states[name]) for name in scope)
    check_size(shape, used, span)

    values = np.full(shape, np.nan)
    if block.table:  # the child changes slowest, the last parent fastest
        values[...] = np.moveaxis(_shaped(block.table, (shape[-1], *shape[:-1])), 0, -1)
    elif block.default:
        values[...] = _shaped(block.default, shape[-1:])
    spans: dict[Shape, Span] = {}
    for given, entry in block.rows:
        row = _row(given, scope[:-1], states, entry.span)
        if block.table or row in spans:
            earlier = block.table.span if block.table else spans[row]
            raise ModelError(f"this row of `{child}` is already given, on line {earlier.line}", entry.span)
        values[row], spans[row] = _shaped(entry, shape[-1:]), entry.span

    if (missing := np.isnan(values[..., 0])).any():
        wanted = ", ".join(states[parent][state] for parent, state in zip(scope, first(missing), strict=False))
        raise ModelError(f"`{child}` has no probabilities" + (f" for the row ({wanted})" if wanted else ""), span)
    rest = block.table or block.default
    hint = "In a `table`, the child's state changes slowest." if block.table and block.parents else None
    return Table(
        scope, normalised(values, child, lambda row: spans.get(row, rest.span if rest else span), hint), True, span
    )


def _shaped(entry: _Entry, shape: Shape) -> Floats:
    if len(entry.values) != prod(shape):
        raise ModelError(f"expected {prod(shape)} probabilities, found {len(entry.values)}", entry.span)
    return np.array(entry.values).reshape(shape)


def _row(given: list[_Name], parents: tuple[str, ...], states: dict[str, tuple[str, ...]], span: Span) -> Shape:
    if len(given) != len(parents):
        raise ModelError(f"expected a state for each of ({', '.join(parents)}), found {len(given)} states", span)
    for state, parent in zip(given, parents, strict=True):
        if state.text not in states[parent]:
            raise _unknown(state, f"a state of `{parent}`", states[parent])
    return tuple(states[parent].index(state.text) for state, parent in zip(given, parents, strict=True))


def _unknown(name: _Name, what: str, known: Iterable[str]) -> ModelError:
    guess = closest(name.text, known)
    return ModelError(f"`{name.text}` is not {what}", name.span, f"Did you mean `{guess}`?" if guess else None)
