"""The two ways to define a sum: a chain of partial sums for the exact back ends, or one counting factor."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fgdsl.arrays import Floats, summed_to, with_rank
from fgdsl.regions.discrete.factors import (
    Count,
    Elements,
    Factor,
    Table,
    Total,
    equal,
    function,
    partial_sums,
    table,
    variable,
)

LONGEST_CHAIN, AFFORDABLE_CHAIN = 5000, 1e8  # terms and table entries, where a counting factor could stand in


class Sum:
    """A total with all that reads it. Those are `tables` if each only weighs the total, and else there are none."""

    def __init__(self, total: Total, readers: Sequence[Elements | Factor]) -> None:
        self.total, self.result = total, total.ports[-1]
        tables = [r for r in readers if type(r) is Table and len(r.ports) == 1 and r.rows is None]
        self.tables = tables if len(tables) == len(readers) and all(t.ports[0].picked is None for t in tables) else []
        self.values = np.unique(total.values)
        self.is_count = bool(self.tables) and len(self.values) == 2 and (total.mask is None or self.values[0] == 0)

    @property
    def is_affordable(self) -> bool:
        """Whether a count is worth trying as a chain."""
        width, values = self.total.width, self.total.values
        entries = width * (values.size // values.shape[-1]) * self._cap() ** 2 / 3
        return width <= LONGEST_CHAIN and entries < AFFORDABLE_CHAIN

    def count(self) -> Count:
        """The tables as one factor on bits, which tell where a term has the larger of its two values."""
        total, (bits, *others) = self.total, self.total.ports[:-1]
        larger = total.values == self.values[1]
        if others or larger.ravel().tolist() != [False, True] or bits.shape[-1] != total.width:
            bits = function(larger, bits, *others, states=np.arange(2))
        weights = sum(map(self._weights, self.tables), np.zeros(()))
        return Count((bits,), (total.width + 1,), total.plate, mask=total.mask, log_weights=weights)

    def chain(self) -> tuple[Table, ...]:
        """The total's definition by the last of a chain of partial sums, each defined by the one before and a term."""
        total, name, terms = self.total, self.result.variable.name, self.total.ports[:-1]
        states, values = self.result.states, total.values
        cap = states[self._cap()] if self.tables and self.values.min(initial=0) >= 0 else np.inf
        sums = list(partial_sums(values, total.mask, total.width, terms[0].variable.name, cap))
        partial, *later = (*(variable(name, total.plate, each) for each in sums[:-1]), self.result)
        steps = [table(equal(np.zeros(()), partial.states), partial)]
        for column, longer in enumerate(later):
            partial.variable.definition = tuple(steps)
            before, own = partial.states, values[..., column % values.shape[-1]]
            added = np.minimum(before.reshape((-1,) + (1,) * own.ndim) + own, cap)
            rows = None if total.mask is None or total.mask[..., column].all() else total.mask[..., column]
            read = (term[..., column % term.shape[-1]] for term in terms)
            weights = np.moveaxis(equal(added, longer.states), -1, 1 + len(terms))
            steps = [table(weights, partial, *read, longer, rows=rows)]
            if rows is not None:
                steps.append(table(equal(before, longer.states), partial, longer, rows=~rows))
            partial = longer
        return tuple(steps)

    def _cap(self) -> int:
        """The state from which on the tables allow all sums alike or none, so that they need not be told apart."""
        cap = 0
        for each in self.tables:
            weights = each.log_weights.reshape(len(each.log_weights), -1)
            alike = ((weights == weights[-1]) & np.isin(weights[-1], (0, -np.inf))).all(axis=1)
            cap = max(cap, len(alike) - 1 if not alike[-1] else int(np.flatnonzero(~alike).max(initial=-1)) + 1)
        return cap

    def _weights(self, each: Table) -> Floats:
        """(counts, *plate), summed over the rows that read the same total."""
        weights = each.log_weights if each.which is None else each.log_weights[:, each.which]
        weights = np.moveaxis(weights, 0, -1)
        if each.plate != self.total.plate:
            counts = weights.shape[-1:]
            weights = summed_to(np.broadcast_to(weights, each.plate + counts), self.total.plate + counts)
        return np.moveaxis(with_rank(weights, len(self.total.plate) + 1), -1, 0)
