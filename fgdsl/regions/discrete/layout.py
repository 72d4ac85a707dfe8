"""The structure of a region: its batch axes, and the nodes that each factor meets. No weight is read here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Integers, Shape, broadcast, with_rank
from fgdsl.regions.discrete.factors import Across, Elements, Factor, Variable
from fgdsl.regions.discrete.form import Run, Scope

Axes = tuple[int, ...]


class Split(NamedTuple):
    """A shape whose `batch` axes count the copies, and whose other axes count the rows of one copy."""

    shape: Shape
    batch: Axes

    @property
    def others(self) -> Axes:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.batch)

    @property
    def row_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.others)

    def fold(self, array: Array) -> Array:
        """From an array that broadcasts to `shape`, to (copies or 1, rows or 1)."""
        if len(self.shape) <= 1:
            return array.reshape((array.size, 1) if self.batch else (1, array.size))
        array = with_rank(array, len(self.shape))
        wanted: list[Shape] = []
        for axes in (self.batch, self.others):
            constant = all(array.shape[axis] == 1 for axis in axes)
            wanted.append(tuple(1 if constant else self.shape[axis] for axis in axes))
        spread = broadcast(array.transpose(self.batch + self.others), wanted[0] + wanted[1])
        return spread.reshape(prod(wanted[0]), prod(wanted[1]))

    def per_row(self, array: Array) -> Array:
        """One entry for each row, from an array that is the same in every copy."""
        folded, rows = self.fold(array)[0], prod(self.row_shape)
        return folded if len(folded) == rows else np.repeat(folded, rows)

    def unfold(self, array: Array, states: Shape = ()) -> Array:
        """From an array that holds (copies, rows, *states) in that order, to (*shape, *states)."""
        if not self.batch or self.batch == tuple(range(len(self.batch))):
            return array.reshape(self.shape + states)
        order = self.batch + self.others
        grouped = array.reshape(tuple(self.shape[axis] for axis in order) + states)
        return np.moveaxis(grouped, range(len(order)), order)


class Piece(NamedTuple):
    """The rows of a factor in which the same ports coincide."""

    nodes: Scope  # of the distinct ports
    rows: Integers | None  # None for all
    merged: Axes  # for each port, which of the distinct ones it is


class Layout:
    """Variables and factors are known by their places in the lists given, so that a layout can be reused."""

    def __init__(self, variables: Sequence[Variable], factors: Sequence[Factor], timed: bool) -> None:
        found = _batch_axes(variables, factors, timed)
        self.variables = [Split(v.shape, tuple(axes[v] for axes in found)) for v in variables]
        self.plates = [Split(f.plate, tuple(axes[f] for axes in found)) for f in factors]
        self.batch = prod(variables[0].shape[axes[variables[0]]] for axes in found)
        self.runs: list[Run] = []
        first = 0
        for variable, split in zip(variables, self.variables, strict=True):
            self.runs.append(Run(first, prod(split.row_shape), len(variable.states)))
            first += self.runs[-1].length
        self.offsets = [0, *accumulate(run.length * run.states for run in self.runs)]  # of each run, over all states
        self._wholes: dict[int, Integers] = {}
        place = {variable: number for number, variable in enumerate(variables)}
        self.pieces = [
            [] if isinstance(factor, Across) else self._pieces(factor, plate, place)
            for factor, plate in zip(factors, self.plates, strict=True)
        ]

    def nodes(self, port: Elements, variable: int) -> Integers:
        """The port's nodes, in an array that broadcasts to its shape and has length 1 along the batch axes."""
        axes, first = self.variables[variable].others, self.runs[variable].first
        if port.picked is not None:
            return _flat(port, axes, first)
        if variable not in self._wholes:
            self._wholes[variable] = _flat(port, axes, first)
        return self._wholes[variable]

    def copies(self, port: Elements, variable: int) -> Integers:
        """The copy that each of the port's elements lies in."""
        return _flat(port, self.variables[variable].batch, 0)

    def _pieces(self, factor: Factor, plate: Split, place: dict[Variable, int]) -> list[Piece]:
        nodes = tuple(plate.per_row(self.nodes(port, place[port.variable])) for port in factor.ports)
        rows = None if factor.rows is None else np.flatnonzero(plate.per_row(factor.rows))
        if rows is not None:
            nodes = tuple(port[rows] for port in nodes)
        return _merge_repeats(nodes, rows, factor.ports) if nodes and len(nodes[0]) else []


def _flat(port: Elements, axes: Axes, first: int) -> Integers:
    """`first` plus the elements' numbers in C order over some axes of their variable."""
    if not axes:
        return np.array(first, np.intp)
    maps, shape = port.maps, port.variable.shape
    numbers = maps[axes[0]]
    for axis in axes[1:]:
        numbers = numbers * shape[axis] + maps[axis]
    return np.asarray(numbers + first) if first else np.asarray(numbers)


def _merge_repeats(nodes: Scope, rows: Integers | None, ports: Sequence[Elements]) -> list[Piece]:
    arity = len(nodes)
    pairs = [(i, j) for j in range(arity) for i in range(j) if ports[i].variable is ports[j].variable]
    repeats = [(i, j, same) for i, j in pairs if (same := nodes[i] == nodes[j]).any()]
    if not repeats:
        return [Piece(nodes, rows, tuple(range(arity)))]
    repeating = reduce(np.logical_or, (same for _, _, same in repeats))
    left, plain = np.flatnonzero(repeating), ~repeating
    earliest = np.repeat(np.arange(arity)[:, None], len(left), axis=1)
    for i, j, same in reversed(repeats):
        earliest[j, same[left]] = i
    pieces = []
    if len(left) < len(plain):
        scope = tuple(port[plain] for port in nodes)
        pieces.append(Piece(scope, np.flatnonzero(plain) if rows is None else rows[plain], tuple(range(arity))))
    while len(left):
        pattern = earliest[:, 0]
        alike = (earliest == pattern[:, None]).all(axis=0)
        chosen, left, earliest = left[alike], left[~alike], earliest[:, ~alike]
        kept, merged = np.unique(pattern, return_inverse=True)
        scope = tuple(nodes[port][chosen] for port in kept)
        pieces.append(Piece(scope, chosen if rows is None else rows[chosen], tuple(merged.tolist())))
    return pieces


Assignment = dict[Variable | Factor, int]


def _batch_axes(variables: Sequence[Variable], factors: Sequence[Factor], timed: bool) -> list[Assignment]:
    """For each batch axis, which axis it is of every variable and of every factor's plate."""
    if not variables or not all(variable.shape for variable in variables) or not all(f.ports for f in factors):
        return []
    users: dict[Variable, list[tuple[Factor, Elements]]] = {variable: [] for variable in variables}
    for factor in factors:
        for port in factor.ports:
            users[port.variable].append((factor, port))
    found: list[Assignment] = []
    for length in variables[0].shape:
        axes: Assignment = {}
        for variable in variables:
            if variable not in axes:
                free = [a for a, n in enumerate(variable.shape) if n == length > 1]
                trials = (_spread(variable, a, users, timed) for a in free if all(a != f[variable] for f in found))
                component = next(filter(None, trials), None)
                if component is None:
                    break
                axes |= component
        else:
            found.append(axes)
    return found


def _spread(
    start: Variable, axis: int, users: dict[Variable, list[tuple[Factor, Elements]]], timed: bool
) -> Assignment | None:
    """Follow one axis through all that is connected to `start`; None if some factor mixes its positions."""
    axes: Assignment = {start: axis}
    length, pending = start.shape[axis], [start]
    while pending:
        variable = pending.pop()
        if timed and variable.time_axis == axes[variable]:
            return None
        for factor, port in users[variable]:
            if factor in axes:
                continue
            varying = [a for a, n in enumerate(_aligned(factor, port, port.maps[axes[variable]]).shape) if n != 1]
            if len(varying) != 1 or varying[0] >= len(factor.plate) or factor.plate[varying[0]] != length:
                return None
            along = axes[factor] = varying[0]
            if any(array.shape[along] != 1 for array in _structural(factor)):
                return None
            for other in factor.ports:
                own = _identity_axis(factor, other, along)
                if other.variable not in axes:
                    pending.append(other.variable)
                if own is None or axes.setdefault(other.variable, own) != own:
                    return None
    return axes


def _aligned(factor: Factor, port: Elements, array: Array) -> Array:
    """With the plate's axes first; the bits of a parity or count have one more."""
    return with_rank(array, len(factor.plate) + (isinstance(factor, Across) and port is factor.ports[0]))


def _structural(factor: Factor) -> list[Array]:
    """The factor's arrays that must be the same in every copy."""
    if isinstance(factor, Across):
        return [] if factor.mask is None else [_aligned(factor, factor.ports[0], factor.mask)]
    return [with_rank(array, len(factor.plate)) for array in (factor.rows, factor.time) if array is not None]


def _identity_axis(factor: Factor, port: Elements, along: int) -> int | None:
    """The variable's only axis that moves with axis `along` of the plate, if it just counts along it."""
    length, maps = factor.plate[along], port.maps
    moving = [axis for axis, positions in enumerate(maps) if _aligned(factor, port, positions).shape[along] != 1]
    if len(moving) != 1 or not maps[moving[0]].size == port.variable.shape[moving[0]] == length:
        return None
    return moving[0] if port.picked is None or (maps[moving[0]].ravel() == np.arange(length)).all() else None
