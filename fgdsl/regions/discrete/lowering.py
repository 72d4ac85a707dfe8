"""From declared factors to a form. Structure is remembered between calls; numbers are always read afresh."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from string import ascii_letters
from typing import Any

import numpy as np

from fgdsl.arrays import Floats, Integers, Shape
from fgdsl.regions.discrete.factors import (
    Across,
    Clamp,
    Count,
    Elements,
    Factor,
    Parity,
    Query,
    Site,
    Table,
    Total,
    Variable,
)
from fgdsl.regions.discrete.form import (
    NEVER,
    SHARED,
    Block,
    Checks,
    Counts,
    Form,
    Task,
    Times,
    clamp_weights,
    starts_of,
)
from fgdsl.regions.discrete.layout import Layout, Piece, Split
from fgdsl.regions.discrete.memory import REMEMBERED_ELEMENTS, Contents, recall
from fgdsl.regions.discrete.totals import Sum

NO_CHECKS = Checks(np.zeros(1, np.intp), np.zeros(0, np.intp), np.zeros((1, 0), np.intp))


class Lowered:
    """A form, and the way back from it to what was declared."""

    def __init__(
        self, items: Sequence[Elements | Factor], task: Task, counting: bool, fit: dict[str, Any] | None = None
    ) -> None:
        """With `counting`, sums of bits become counting factors where they can. All others become partial sums."""
        self.definitions: dict[Variable, tuple[Factor, ...]] = {}  # in place of the variables' own
        self.counted: dict[Count, Sum] = {}
        self.pinned: dict[Variable, Integers] = {}
        self.place, self.declared = _collect(items, self.definitions)
        declared, kinds = self.declared, set(map(type, self.declared))
        if Total in kinds:
            self.place, declared = _collect(self._without_totals(items, counting), self.definitions)
        if Parity in kinds and task != "filter":
            self.pinned = _pinned_parities(declared)
            self.place = {v: number for number, v in enumerate(v for v in self.place if v not in self.pinned)}
            declared = [
                self._without_pins(f) for f in declared if not f.ports or f.ports[0].variable not in self.pinned
            ]
        self.sites: list[Site] = []
        self.clamps: list[Clamp] = []
        self.factors: list[Factor] = []
        for factor in declared:
            if type(factor) is not Clamp:
                self.factors.append(factor)
                if type(factor) is Site:
                    self.sites.append(factor)
            elif task == "filter":
                self.factors.append(_as_table(factor))
            else:
                self.clamps.append(factor)
        self.memory = recall(_signature(self.place, self.factors, task), fit, "counts" if counting else "sums")
        self.layout: Layout = self.memory.structure.get("layout") or self._lay_out(task)
        self.log_constant = 0.0
        self.contradiction: tuple[int, int | None] | None = None  # a copy and node that no state can satisfy
        self.slots: dict[Factor, tuple[int, int]] = {}  # a factor's place in the layout, and its first in the form
        self.form = self._form(task)

    def blocks(self, number: int, log_weights: Floats, which: Integers | None = None) -> list[Block]:
        """The pieces of factor `number` with these weights."""
        factor, plate = self.factors[number], self.layout.plates[number]
        sizes, own_plate = factor.sizes, log_weights.shape[len(factor.sizes) :]
        if len(sizes) != len(factor.ports) or 1 in sizes:
            sizes = tuple(len(port.states) for port in factor.ports)
        log_weights = log_weights.reshape((*sizes, prod(own_plate)))
        if which is not None:
            which = plate.fold(which)
        elif log_weights.shape[-1] == 1:
            which = SHARED
        else:
            which = self.memory.per_fit(("which", number, own_plate), lambda: _numbered(own_plate, plate))
        return [_block(piece, log_weights, which) for piece in self.layout.pieces[number]]

    def _lay_out(self, task: Task) -> Layout:
        layout = Layout(list(self.place), self.factors, task == "filter")
        widths = [factor.ports[0].shape[-1] if isinstance(factor, Across) else 1 for factor in self.factors]
        rows = [prod(plate.row_shape) * width for plate, width in zip(layout.plates, widths, strict=True)]
        if max([0, *rows, *(run.length for run in layout.runs)]) > REMEMBERED_ELEMENTS:
            self.memory.structure = {}  # its own, which ends with the run
        self.memory.structure["layout"] = layout
        return layout

    def _without_totals(self, items: Sequence[Elements | Factor], counting: bool) -> list[Elements | Factor]:
        totals = [factor for factor in self.declared if type(factor) is Total]
        readers: dict[Variable, list[Elements | Factor]] = {total.ports[-1].variable: [] for total in totals}
        for item in [item for item in items if isinstance(item, Elements)] + self.declared:
            for port in (item,) if isinstance(item, Elements) else item.ports:
                if port.variable in readers and item not in port.variable.definition:
                    readers[port.variable].append(item)
        for total in totals:
            result = total.ports[-1].variable
            each = Sum(total, readers[result])
            if counting and each.is_count:
                self.counted[each.count()] = each
            else:
                self.definitions[result] = each.chain()
        absorbed = {table for each in self.counted.values() for table in each.tables}
        return [*(item for item in items if item not in absorbed and type(item) is not Total), *self.counted]

    def _form(self, task: Task) -> Form:
        layout = self.layout
        form = Form(task, layout.batch, layout.runs, [], NO_CHECKS, None, [], [], memory=self.memory)
        parities = []
        for number, factor in enumerate(self.factors):
            if isinstance(factor, Table):
                self.slots[factor] = number, len(form.tables)
                form.tables += self.blocks(number, factor.log_weights, factor.which)
                if not factor.ports:
                    self.log_constant += _constant(factor)
            elif isinstance(factor, Parity):
                plate = layout.plates[number]
                lengths, nodes = self.memory.structural(("checks", number), self._checks, factor, plate)
                odd = SHARED if factor.odd is None else plate.fold(factor.odd)
                parities.append((lengths, nodes, np.broadcast_to(odd, (len(odd), len(lengths)))))
            elif isinstance(factor, Count):
                self.slots[factor] = number, len(form.counts)
                form.counts += self._counts(number, factor)
            else:
                scopes = form.sites if isinstance(factor, Site) else form.queries
                self.slots[factor] = number, len(scopes)
                scopes += [piece.nodes for piece in layout.pieces[number]]
        if parities:
            form.checks = self._joined(parities)
        if self.clamps:
            form.clamps = self._evidence(form)
        if task == "filter":
            form.times = self.memory.structural("times", self._times, form)
        return form

    def _without_pins(self, factor: Factor) -> Factor:
        if isinstance(factor, Parity) and factor.ports[1].variable in self.pinned:
            odd = self.pinned[factor.ports[1].variable]
            return Parity(factor.ports[:1], (), factor.plate, mask=factor.mask, odd=odd)
        return factor

    def bits(self, factor: Across, plate: Split) -> Integers:
        """(rows, width): the nodes that each row reads, and -1 for padding."""
        port = factor.ports[0]
        nodes, width = self.layout.nodes(port, self.place[port.variable]), port.shape[-1]
        if factor.mask is not None:
            nodes = np.where(factor.mask, nodes, -1)
        return Split((*plate.shape, width), plate.batch).per_row(nodes).reshape(prod(plate.row_shape), width)

    def _counts(self, number: int, count: Count) -> list[Counts]:
        """The rows that have bits, if any do. The others are constants."""
        plate, own = self.layout.plates[number], count.log_weights.shape[1:]
        lengths, nodes = self.memory.structural(("counted", number), self._counted_bits, count, plate)
        weights, which = count.log_weights.reshape(*count.sizes, prod(own)), _numbered(own, plate)
        which = np.broadcast_to(which, (len(which), len(lengths)))
        self.log_constant += float(weights[0, which[:, lengths == 0]].sum()) * self.layout.batch / len(which)
        return [Counts(starts_of(lengths[lengths > 0]), nodes, weights, which[:, lengths > 0])] if len(nodes) else []

    def _counted_bits(self, count: Count, plate: Split) -> tuple[Integers, Integers]:
        """Each row's length, and the nodes."""
        nodes = self.bits(count, plate)
        return (np.full(len(nodes), nodes.shape[1]), nodes.ravel()) if count.mask is None else _unpadded(nodes)

    def _checks(self, parity: Parity, plate: Split) -> tuple[Integers, Integers]:
        """Each check's length, and the nodes. A bit that is there twice cancels."""
        result = [self.layout.nodes(port, self.place[port.variable]) for port in parity.ports[1:]]
        nodes = np.sort(self.bits(parity, plate))
        for column in np.flatnonzero(((nodes[:, 1:] == nodes[:, :-1]) & (nodes[:, 1:] >= 0)).any(axis=0)):
            nodes[nodes[:, column] == nodes[:, column + 1], column : column + 2] = -1
        return _unpadded(np.column_stack([nodes, *map(plate.per_row, result)]))

    def _joined(self, parts: list[tuple[Integers, Integers, Integers]]) -> Checks:
        lengths, nodes, sides = zip(*parts, strict=True)
        copies, length = max(map(len, sides)), np.concatenate(lengths)
        odd = np.hstack([np.broadcast_to(side, (copies, side.shape[1])) for side in sides])
        if odd[:, length == 0].any():
            self.contradiction = int(np.argmax(odd[:, length == 0].any(axis=1))), None
        return Checks(starts_of(length[length > 0]), np.concatenate(nodes), odd.compress(length > 0, axis=1))

    def _evidence(self, form: Form) -> Integers:
        clamps = np.full((form.batch, form.node_count), -1, np.intp)
        seen = set()
        for clamp in self.clamps:
            port = clamp.ports[0]
            number = self.place[port.variable]
            if port.picked is None and clamp.plate == port.shape and number not in seen:
                first, length, _ = form.runs[number]
                clamps[:, first : first + length] = self.layout.variables[number].fold(clamp.codes)
            else:
                places = self.layout.copies(port, number), self.layout.nodes(port, number)
                copy, node, codes = np.broadcast_arrays(*places, clamp.codes)
                copy, node, codes = copy[codes >= 0], node[codes >= 0], codes[codes >= 0]
                before = clamps[copy, node]
                clamps[copy, node] = codes
                clash = (clamps[copy, node] != codes) | ((before >= 0) & (before != codes))
                if clash.any():
                    self.contradiction = int(copy[clash][0]), int(node[clash][0])
            seen.add(number)
        if (clamps >= form.sizes).any() or clamps.min(initial=0) < -1:
            raise IndexError("a clamp's code is neither a state number nor -1")
        return clamps

    def _times(self, form: Form) -> Times:
        """An auxiliary variable has the time of its definition. A variable with no time delays no factor."""
        own = np.full(form.node_count, -1, np.intp)
        for variable, (first, length, _), split in zip(self.place, form.runs, self.layout.variables, strict=True):
            if variable.time_axis is not None:
                own[first : first + length] = split.per_row(variable.maps[variable.time_axis])
            for factor in self.definitions.get(variable, variable.definition):
                if isinstance(factor, Parity):
                    lengths, nodes = self._checks(factor, split)
                    np.maximum.at(own, first + np.repeat(np.arange(length), lengths), own[nodes])
                else:
                    for piece in self.layout.pieces[self.slots[factor][0]]:
                        own[piece.nodes[-1]] = _latest(own, piece.nodes)
        starts, nodes, _ = form.checks
        checks = np.maximum.reduceat(own[nodes], starts[:-1]) if len(nodes) else nodes
        times = Times(np.where(own < 0, NEVER, own), [], [], checks)
        for factor, plate, pieces in zip(self.factors, self.layout.plates, self.layout.pieces, strict=True):
            for piece in () if isinstance(factor, Query) else pieces:
                rows = slice(None) if piece.rows is None else piece.rows
                time = _latest(own, piece.nodes) if factor.time is None else plate.per_row(factor.time)[rows]
                (times.sites if isinstance(factor, Site) else times.tables).append(time)
        return times


def _numbered(own_plate: Shape, plate: Split) -> Integers:
    """The `which` of tables that lie along some axes of the plate."""
    return plate.fold(np.arange(prod(own_plate)).reshape(own_plate))


def _unpadded(nodes: Integers) -> tuple[Integers, Integers]:
    return (nodes >= 0).sum(axis=1), nodes[nodes >= 0]


def _latest(times: Integers, nodes: Sequence[Integers]) -> Integers:
    latest = times[nodes[0]]
    for port in nodes[1:]:
        np.maximum(latest, times[port], out=latest)
    return latest


def _block(piece: Piece, log_weights: Floats, which: Integers) -> Block:
    if piece.rows is not None and which.shape[1] > 1:
        which = which[:, piece.rows]
    if len(piece.nodes) < len(piece.merged):
        log_weights = diagonal(log_weights, piece.merged)
    return Block(piece.nodes, log_weights, which)


def diagonal(array: Floats, merged: tuple[int, ...]) -> Floats:
    """The view of `array` in which its first axes become the axes `merged`."""
    return np.einsum(
        f"{''.join(ascii_letters[axis] for axis in merged)}...->{ascii_letters[: max(merged) + 1]}...", array
    )


def _constant(table: Table) -> float:
    weights = table.log_weights if table.which is None else table.log_weights[..., table.which]
    spread = np.broadcast_to(weights[(0,) * len(table.sizes)], table.plate)
    return float(spread.sum(where=True if table.rows is None else table.rows))


def _as_table(clamp: Clamp) -> Table:
    weights = clamp_weights(clamp.sizes[0])
    return Table(
        clamp.ports, clamp.sizes, clamp.plate, clamp.label, clamp.time, log_weights=weights, which=clamp.codes + 1
    )


def _collect(
    items: Iterable[Elements | Factor], definitions: dict[Variable, tuple[Factor, ...]]
) -> tuple[dict[Variable, int], list[Factor]]:
    """Number the variables, each after those that define it, and list each factor once."""
    place: dict[Variable, int] = {}
    factors: dict[Factor, None] = {}
    for item in items:
        for port in (item,) if isinstance(item, Elements) else item.ports:
            if not port.variable.definition:
                place.setdefault(port.variable, len(place))
                continue
            pending = [] if port.variable in place else [port.variable]
            while pending:
                variable = pending[-1]
                definition = definitions.get(variable, variable.definition)
                needed = [p.variable for factor in definition for p in factor.ports]
                if missing := [other for other in needed if other is not variable and other not in place]:
                    pending += missing
                else:
                    place.setdefault(pending.pop(), len(place))
                    factors.update(dict.fromkeys(definition))
        if not isinstance(item, Elements):
            factors[item] = None
    return place, list(factors)


def _pinned_parities(factors: list[Factor]) -> dict[Variable, Integers]:
    """The values of the parities whose only use is to be fixed. They need no nodes."""
    pinned = {}
    for result in [factor.ports[1].variable for factor in factors if type(factor) is Parity]:
        users = [f for f in factors if f not in result.definition and any(p.variable is result for p in f.ports)]
        if len(users) == 1 and (values := _fixed_values(users[0], result)) is not None:
            pinned[result] = values
    return pinned


def _fixed_values(factor: Factor, bits: Variable) -> Integers | None:
    port = factor.ports[0]
    if len(factor.ports) > 1 or factor.plate != bits.shape or factor.rows is not None:
        return None
    if port.picked is not None and not all(map(np.array_equal, port.maps, bits.maps)):
        return None
    if isinstance(factor, Clamp):
        return factor.codes if (factor.codes >= 0).all() else None
    if not isinstance(factor, Table):
        return None
    weights = factor.log_weights
    if not ((weights.max(axis=0) == 0) & (weights.min(axis=0) == -np.inf)).all():
        return None
    values = np.asarray(weights.argmax(axis=0))
    return values if factor.which is None else np.asarray(values[factor.which])


def _signature(place: dict[Variable, int], factors: list[Factor], task: Task) -> tuple[Any, ...]:
    """Everything that the structure depends on, by value."""
    parts: list[Any] = [task]
    for variable in place:
        parts += variable.shape, len(variable.states), variable.time_axis, len(variable.definition)
    for factor in factors:
        parts += type(factor), factor.plate
        arrays = [factor.rows, factor.time, factor.mask if isinstance(factor, Across) else None]
        for port in factor.ports:
            parts += place[port.variable], port.span
            arrays += (port.span is None and port.picked) or (None,)
        for array in arrays:
            if array is None:
                parts.append(None)
            else:
                parts.append((array.shape, array.tobytes()) if array.size <= REMEMBERED_ELEMENTS else Contents(array))
    return tuple(parts)
