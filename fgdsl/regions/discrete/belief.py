"""A back end's solution, read in the shapes that were declared."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from numpy.random import Generator

from fgdsl.arrays import Array, Floats, Integers
from fgdsl.regions.discrete.factors import Count, Elements, Factor, Query, Site, Table
from fgdsl.regions.discrete.form import Solution
from fgdsl.regions.discrete.lowering import Lowered, diagonal


class Belief:
    def __init__(self, lowered: Lowered, solution: Solution, sites: Any = None) -> None:
        self.sites = sites
        self._lowered, self._layout, self._solution = lowered, lowered.layout, solution
        self.log_evidence = self.log_joint = float(solution.log_weight) + lowered.log_constant
        self.converged, self.iterations = solution.converged, solution.iterations
        self.approximations = solution.approximations

    def marginal(self, elements: Elements) -> Floats:
        """(*shape, K): probabilities."""
        if elements.variable in self._lowered.pinned:
            return np.eye(2)[self._pinned(elements)]
        return self._per_state(elements)

    def max_marginal(self, elements: Elements) -> Floats:
        """(*shape, K): the log weight of the best configuration with each state."""
        if elements.variable in self._lowered.pinned:
            return np.where(np.eye(2), self.log_joint, -np.inf)[self._pinned(elements)]
        constant = self._lowered.log_constant
        return self._per_state(elements) + constant if constant else self._per_state(elements)

    def best(self, elements: Elements) -> Integers:
        """State numbers, all from one best configuration."""
        if elements.variable in self._lowered.pinned:
            return self._pinned(elements).copy()
        number = self._lowered.place[elements.variable]
        first, length, _ = self._layout.runs[number]
        states = self._solution.best()[:, first : first + length]
        return _picked(elements, self._layout.variables[number].unfold(states))

    def sample(self, count: int, rng: Generator) -> dict[str, Integers]:
        """Each declared variable's state numbers (count, *shape), drawn given all the factors, also when filtering.

        The draws are joint on an exact back end. The loopy one draws each element from its marginal.
        """
        draws, layout = self._solution.sample(count, rng).transpose(1, 2, 0), self._layout
        return {
            variable.name: np.moveaxis(split.unfold(draws[:, first : first + length], (count,)), -1, 0)
            for variable, split, (first, length, _) in zip(
                self._lowered.place, layout.variables, layout.runs, strict=True
            )
            if not variable.definition
        }

    def joint(self, query: Query) -> Floats:
        """(*sizes, *plate), or (*sizes, wanted rows): probabilities."""
        return self._per_row(query, self._solution.joint, 0.0)

    def cavity(self, site: Site) -> Floats:
        """(*sizes, *plate): log weights without each row's own table, up to a constant for each row."""
        return self._per_row(site, self._solution.cavity, -np.inf)

    def counts(self, table: Table) -> Floats:
        """Expected counts, in the shape of the table's log weights."""
        if table in self._lowered.slots and not self._lowered.counted:
            number, first = self._lowered.slots[table]
            if [len(piece.nodes) for piece in self._layout.pieces[number]] == [len(table.ports)]:
                return self._solution.counts(first).reshape(table.log_weights.shape)
        distinct = prod(table.log_weights.shape[len(table.sizes) :])
        counts = np.zeros((*(len(port.states) for port in table.ports), distinct))
        which = np.arange(distinct).reshape(table.log_weights.shape[len(table.sizes) :])
        which = np.broadcast_to(which if table.which is None else table.which, table.plate)
        if count := next((count for count, each in self._lowered.counted.items() if table in each.tables), None):
            np.add.at(counts.T, which, self._ones(count))
        elif not table.ports or table.ports[0].variable in self._lowered.pinned:
            np.add.at(counts, (*map(self._pinned, table.ports), which), 1.0 if table.rows is None else table.rows)
        else:
            number, first = self._lowered.slots[table]
            for block, piece in enumerate(self._layout.pieces[number], first):
                diagonal(counts, piece.merged)[...] += self._solution.counts(block)
        return counts.reshape(table.log_weights.shape)

    def _ones(self, count: Count) -> Floats:
        """(*plate, counts): probabilities."""
        number, block = self._lowered.slots[count]
        plate = self._layout.plates[number]
        filled = (self._lowered.bits(count, plate) >= 0).any(axis=1)
        ones = np.zeros((self._layout.batch, filled.size, *count.sizes))
        ones[..., 0] = 1
        if filled.any():
            ones[:, filled] = np.moveaxis(self._solution.ones(block), 0, -1)
        return plate.unfold(ones, count.sizes)

    def _pinned(self, elements: Elements) -> Integers:
        return _picked(elements, np.broadcast_to(self._lowered.pinned[elements.variable], elements.variable.shape))

    def _per_state(self, elements: Elements) -> Floats:
        number, offsets = self._lowered.place[elements.variable], self._layout.offsets
        values = self._solution.marginals()[:, offsets[number] : offsets[number + 1]]
        return _picked(elements, self._layout.variables[number].unfold(values, (self._layout.runs[number].states,)))

    def _per_row(self, factor: Factor, read: Callable[[int], Floats], zero: float) -> Floats:
        """Put the pieces together again."""
        number, first = self._lowered.slots[factor]
        plate, pieces, batch = self._layout.plates[number], self._layout.pieces[number], self._layout.batch
        wanted = None if factor.rows is None else np.flatnonzero(plate.per_row(factor.rows))
        rows = prod(plate.row_shape) if wanted is None else len(wanted)
        if len(pieces) == 1 and len(pieces[0].nodes) == len(factor.ports):
            values = read(first)
        else:
            values = np.full(
                (*(len(port.states) for port in factor.ports), batch, rows), zero if factor.ports else float(zero == 0)
            )
            for block, piece in enumerate(pieces, first):
                assert piece.rows is not None
                at = piece.rows if wanted is None else np.searchsorted(wanted, piece.rows)
                diagonal(values, piece.merged)[..., at] = read(block)
        values = values.reshape((*factor.sizes, batch * rows))
        if plate.batch != tuple(range(len(plate.batch))):
            held = np.full((batch, prod(plate.row_shape)), -1)
            held[:, slice(None) if wanted is None else wanted] = np.arange(batch * rows).reshape(batch, rows)
            order = plate.unfold(held).ravel()
            values = values.take(order[order >= 0], axis=-1)
        return values.reshape(factor.sizes + plate.shape) if wanted is None else values


def _picked(elements: Elements, whole: Array) -> Array:
    if elements.picked is None:
        return whole
    return (whole if elements.variable.shape else whole[None])[elements.picked]
