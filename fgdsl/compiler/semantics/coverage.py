"""Checks definitions element by element on a miniature of the model, as far as its subscripts are literal."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import networkx as nx
import numpy as np

from fgdsl.compiler.semantics.model import TypedModel
from fgdsl.compiler.semantics.names import Names, reads
from fgdsl.compiler.semantics.signature import Signature
from fgdsl.compiler.syntax.tree import Name, Node, Number, Slice, Statement, Subscript, split, summands
from fgdsl.runtime import definitions
from fgdsl.runtime.definitions import Definition, Use

_LARGEST_MINIATURE = 100_000


class _DependsOnData(Exception):
    """The check has to wait for the data."""


def check_definitions(names: Names, signature: Signature | None) -> list[set[str]]:
    """Raise for what is surely wrong, and return the groups of variables that only the data can settle.

    With no signature, any variable may turn out to be observed.
    """
    entries = {entry.name: entry for entry in signature or ()}
    unsettled = []
    for group in nx.strongly_connected_components(names.dependencies):
        if group.isdisjoint(names.recursive) and _plainly_whole(names, *group):
            continue
        latent = {name for name in group if signature is not None and name not in entries}
        try:
            _Miniature(names, group).check(latent - names.domains.keys())
        except _DependsOnData:
            unsettled.append(group)
        else:
            unsettled += [group] if any(entries[name].gaps for name in group & entries.keys()) else []
    return unsettled


def trimmed_variables(names: Names, model: TypedModel) -> set[str]:
    """The unobserved variables whose one definition skips the ends of an axis."""
    return {
        relation.name
        for relation in model.relations
        if relation.target is not None
        and not (model.variables[relation.name].observed or model.variables[relation.name].declared)
        if is_trimmed(names, relation.name) and not all(index.is_whole for index in relation.plate)
    }


def is_trimmed(names: Names, name: str) -> bool:
    """Whether one statement over indices defines the variable, so that its result leaves out what shifts skip."""
    statements = names.definitions[name]
    if len(statements) != 1 or name in names.domains:
        return False
    indices = [_index_of(names, position) for position in statements[0].positions]
    return None not in indices and len(set(indices)) == len(indices)


def _index_of(names: Names, position: Node) -> str | None:
    sign, first = summands(position)[0]
    rest = [node for _, term in summands(position)[1:] for node in term.walk()]
    shifted = isinstance(first, Name) and names.is_index(first) and sign > 0 and not any(map(names.is_index, rest))
    return split(first)[0] if isinstance(first, Name) and shifted else None


def _place(statement: Statement) -> tuple[int, int]:
    return statement.span.line, statement.span.column


def _positions(statement: Statement) -> list[Node]:
    """All subscripts in a statement, with each slice as its bounds."""
    found = [p for node in statement.walk() if isinstance(node, Subscript) for p in node.positions]
    return [bound for p in found for bound in (p.children if isinstance(p, Slice) else (p,))]


def _plainly_whole(names: Names, name: str) -> bool:
    statements = names.definitions[name]
    if not statements:
        return True
    shifts = (p for p in _positions(statements[0]) if any(names.is_index(term) for _, term in summands(p)))
    return is_trimmed(names, name) and all(map(names.is_index, shifts))


class _Miniature:
    """A group of variables with every axis just long enough to show each pattern."""

    def __init__(self, names: Names, group: set[str]) -> None:
        self.names, self.group = names, group
        self.statements = sorted((s for name in group for s in names.definitions[name]), key=_place)
        self.readers = sorted({s for name in group for s in names.readers.get(name, ())}, key=_place)
        nodes = [n for s in self.statements + self.readers for p in _positions(s) for n in p.walk()]
        self.length = 3 + 2 * int(max((abs(n.value) for n in nodes if isinstance(n, Number)), default=0))
        ranks = {name: max(len(s.positions) for s in names.definitions[name]) for name in sorted(group)}
        self.shapes = {name: (self.length,) * rank for name, rank in ranks.items()}

    def check(self, latent: set[str]) -> None:
        if sum(self.length ** len(shape) for shape in self.shapes.values()) > _LARGEST_MINIATURE:
            raise _DependsOnData
        trimmed = {name for name in latent if is_trimmed(self.names, name)}
        found = []
        for statement in self.statements:
            plate = self._plate(statement)
            assert statement.target
            target = self._use(statement.target, plate)
            self._refuse_open_end(statement, target)
            found.append(Definition(target, self._reads(statement, plate, self.group), len(plate)))
        needed = [use for s in self.readers for use in self._reads(s, self._plate(s), trimmed)] if trimmed else []
        needed += [Use(name, ..., self.names.definitions[name][0].span) for name in sorted(latent - trimmed)]
        definitions.check(self.shapes, found, needed, given={})

    def _refuse_open_end(self, statement: Statement, target: Use) -> None:
        """Where pieces meet at the far end of an axis, only its true length tells whether they fit."""
        siblings = self.names.definitions[statement.name]
        for axis, (position, key) in enumerate(zip(statement.positions, target.key, strict=False)):
            short = _index_of(self.names, position) and np.max(key) < self.length - 1 and len(siblings) > 1
            if short or not any(_index_of(self.names, p) for s in siblings for p in s.positions[axis : axis + 1]):
                raise _DependsOnData

    def _plate(self, statement: Statement) -> dict[str, Any]:
        shifts: dict[str, list[int]] = {
            n.name: [0] for n in statement.walk() if isinstance(n, Name) and self.names.is_index(n)
        }
        stops = [node.stop for node in statement.walk() if isinstance(node, Slice)]
        for position in _positions(statement):
            direct = [term for _, term in summands(position) if self.names.is_index(term)]
            if direct:
                index = _index_of(self.names, position)
                if index is None:
                    raise _DependsOnData
                shifts[index].append(self._value(position, {index: 0}) - any(position is stop for stop in stops))
        grids = np.ix_(*(np.arange(-min(found), self.length - max(found)) for found in shifts.values()))
        if self.length ** len(grids) > _LARGEST_MINIATURE:
            raise _DependsOnData
        return dict(zip(shifts, grids, strict=True))

    def _reads(self, statement: Statement, plate: dict[str, Any], wanted: Iterable[str]) -> list[Use]:
        return [self._use(reference, plate) for name, reference in reads(statement) if name in wanted]

    def _use(self, reference: Name | Subscript, plate: dict[str, Any]) -> Use:
        name, positions = split(reference)
        if len(positions) > len(self.shapes[name]) and name in self.names.recursive:
            raise _DependsOnData
        keys = [self._position(position, plate) for position in positions[: len(self.shapes[name])]]
        if any(isinstance(p, Slice) for p in positions[: len(keys) - 1]) or any(np.min(k, initial=0) < 0 for k in keys):
            raise _DependsOnData
        extra = int(bool(keys) and isinstance(positions[len(keys) - 1], Slice))
        keys = [np.asarray(key)[(..., *[None] * extra)] for key in keys[: len(keys) - extra]] + keys[
            len(keys) - extra :
        ]
        return Use.of(name, keys, reference.span, len(plate) + extra)

    def _position(self, position: Node, plate: dict[str, Any]) -> Any:
        if not isinstance(position, Slice):
            return self._value(position, plate)
        start = np.asarray(self._value(position.start, plate) if position.start else 0)
        widths = np.unique((self._value(position.stop, plate) if position.stop else self.length) - start)
        if len(widths) != 1:
            raise _DependsOnData
        return start[..., None] + np.arange(widths[0])

    def _value(self, node: Node, plate: dict[str, Any]) -> Any:
        total = 0
        for sign, term in summands(node):
            if isinstance(term, Number) and isinstance(term.value, int) and term.value >= 0:
                total = total + sign * term.value
            elif isinstance(term, Name) and term.name in plate:
                total = total + sign * plate[term.name]
            else:
                raise _DependsOnData
        return total
