"""The back end for a handful of nodes: one table over all of them, in numpy, for all copies at once."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.random import Generator

from fgdsl.arrays import Floats, Integers
from fgdsl.caching import cached_property
from fgdsl.regions.discrete.form import (
    Block,
    Exact,
    Form,
    Impossible,
    Options,
    Scope,
    clamp_weights,
    draw_states,
    tally,
)


def is_small(form: Form) -> bool:
    """Whether numpy will do about as well as a kernel would, without the wait for Numba."""
    if form.node_count > 12 or form.task == "filter":
        return False
    entries = prod(run.states**run.length for run in form.runs)
    scopes = [*(block.nodes for block in form.tables), *form.sites, *form.queries]
    return sum(len(scope[0]) for scope in scopes) <= 40 and (entries <= 8 or entries * form.batch <= 2048)


class Solver:
    def __init__(self, form: Form) -> None:
        self.form, self.shape = form, (*form.sizes.tolist(), form.batch)
        self.summary = f"enumeration of {prod(self.shape[:-1])} configurations"
        self.known = np.zeros(self.shape)
        for block in form.tables:
            for term in self.terms(block):
                self.known += term
        for node, codes in enumerate(() if form.clamps is None else form.clamps.T):
            if (codes >= 0).any():
                self.known += self._spread(clamp_weights(self.shape[node])[:, codes + 1], [node])
        starts, nodes, odd = form.checks
        for check, sides in enumerate(odd.T):
            ones = sum(self._spread(np.arange(2.0)[:, None], [n]) for n in nodes[starts[check] : starts[check + 1]])
            self.known += np.where(ones % 2 == sides, 0.0, -np.inf)

    def solve(self, options: Options, sites: Sequence[Block]) -> _Solution:
        return _Solution(self, [self.terms(block) for block in sites])

    def terms(self, block: Block) -> list[Floats]:
        """Each row's log weights, with an axis for every node and one for the copies."""
        last = block.which.shape[1] - 1
        return [
            self._spread(block.log_weights.take(block.which[:, min(row, last)], axis=-1), nodes)
            for row, nodes in enumerate(_rows(block.nodes))
        ]

    def _spread(self, table: Floats, nodes: Sequence[int]) -> Floats:
        shape = [size if node in nodes else 1 for node, size in enumerate(self.shape[:-1])]
        return table.transpose(*sorted(range(len(nodes)), key=nodes.__getitem__), -1).reshape(*shape, -1)


class _Solution(Exact):
    def __init__(self, solver: Solver, sites: list[list[Floats]]) -> None:
        self.solver, self.form, self.sites = solver, solver.form, sites
        self.log_weights = sum((term for terms in sites for term in terms), solver.known)
        self.nodes = tuple(range(self.form.node_count))
        self.top = self.log_weights.max(axis=self.nodes)
        if self.top.min() == -np.inf:
            raise Impossible(int(self.top.argmin()))
        self.log_weight = float(self.top.sum())
        if self.form.task != "max":
            self.probabilities = np.exp(self.log_weights - self.top)
            totals = self.probabilities.sum(axis=self.nodes)
            self.probabilities /= totals
            self.log_weight += float(np.log(totals).sum())

    @cached_property
    def _marginals(self) -> Floats:
        maximise = self.form.task == "max"
        table = (self.log_weights - self.top) + self.log_weight if maximise else self.probabilities
        each = [(np.maximum if maximise else np.add).reduce(table, axis=self._others([node])) for node in self.nodes]
        return np.concatenate([np.empty((0, self.form.batch)), *each]).T

    def marginals(self) -> Floats:
        return self._marginals

    def best(self) -> Integers:
        return self._best

    @cached_property
    def _best(self) -> Integers:
        return self._configurations(self.log_weights.reshape(-1, self.form.batch).argmax(axis=0))

    def sample(self, count: int, rng: Generator) -> Integers:
        return self._configurations(draw_states(self.probabilities.reshape(-1, self.form.batch), count, rng))

    def joint(self, query: int) -> Floats:
        return self._beliefs(self.form.queries[query])

    def counts(self, table: int) -> Floats:
        return tally(self.form.tables[table], self._beliefs(self.form.tables[table].nodes))

    def cavity(self, site: int) -> Floats:
        cavities = []
        for own, nodes in zip(self.sites[site], _rows(self.form.sites[site]), strict=True):
            rest = sum((term for terms in self.sites for term in terms if term is not own), self.solver.known)
            reduce = np.maximum.reduce if self.form.task == "max" else np.logaddexp.reduce
            rest = rest - rest.max(axis=self.nodes)
            cavities.append(_in_order(reduce(rest, axis=self._others(nodes)), nodes))
        return np.stack(cavities, axis=-1)

    def _configurations(self, numbers: Integers) -> Integers:
        sizes = self.form.sizes
        return numbers[..., None] // (sizes.prod() // sizes.cumprod()) % sizes

    def _others(self, nodes: Sequence[int]) -> tuple[int, ...]:
        return tuple(node for node in self.nodes if node not in nodes)

    def _beliefs(self, scope: Scope) -> Floats:
        each = [_in_order(self.probabilities.sum(axis=self._others(nodes)), nodes) for nodes in _rows(scope)]
        return np.stack(each, axis=-1)


def _rows(scope: Scope) -> list[tuple[int, ...]]:
    return list(zip(*(port.tolist() for port in scope), strict=True))


def _in_order(table: Floats, nodes: Sequence[int]) -> Floats:
    """From axes in the order of the nodes' numbers, to the order of `nodes`."""
    return table.transpose(*map(sorted(nodes).index, nodes), -1)
