"""The back end for nodes that no factor joins, with at most one site on each. It needs only numpy."""

from __future__ import annotations

from collections.abc import Sequence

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
    Unsuitable,
    clamp_weights,
    draw_states,
    tally,
)


class Solver:
    def __init__(self, form: Form) -> None:
        self.form, size = form, next(run.states for run in form.runs if run.length)
        if form.sites and form.memory.structural("most sites", _most_sites, form.sites) > 1:
            raise Unsuitable
        self.summary = f"{form.batch * form.node_count} independent elements"
        self.known = np.zeros((size, form.batch, form.node_count))
        if form.clamps is not None:
            self.known += clamp_weights(size)[:, form.clamps + 1]
        for block in form.tables:
            _add(self.known, block)

    def solve(self, options: Options, sites: Sequence[Block]) -> _Solution:
        return _Solution(self, sites)


class _Solution(Exact):
    def __init__(self, solver: Solver, sites: Sequence[Block]) -> None:
        self.form, self.known, self.beliefs = solver.form, solver.known, solver.known.copy()
        for block in sites:
            _add(self.beliefs, block)
        top = self.beliefs.max(axis=0)
        if top.min() == -np.inf:
            raise Impossible(*divmod(int(top.argmin()), self.form.node_count))
        self.beliefs -= top
        self.log_weight = float(top.sum())
        if self.form.task != "max":
            totals = np.exp(self.beliefs, out=self.beliefs).sum(axis=0)
            self.beliefs /= totals
            self.log_weight += float(np.log(totals).sum())

    @cached_property
    def _marginals(self) -> Floats:
        beliefs = self.beliefs + self.log_weight if self.form.task == "max" else self.beliefs
        return beliefs.transpose(1, 2, 0).reshape(self.form.batch, -1)

    def marginals(self) -> Floats:
        return self._marginals

    @cached_property
    def _best(self) -> Integers:
        return self.beliefs.argmax(axis=0)

    def best(self) -> Integers:
        return self._best

    def sample(self, count: int, rng: Generator) -> Integers:
        return draw_states(self.beliefs, count, rng)

    def joint(self, query: int) -> Floats:
        return self.beliefs.take(self.form.queries[query][0], axis=-1)

    def cavity(self, site: int) -> Floats:
        return self.known.take(self.form.sites[site][0], axis=-1)

    def counts(self, table: int) -> Floats:
        block = self.form.tables[table]
        return tally(block, self.beliefs.take(block.nodes[0], axis=-1))


def _most_sites(sites: list[Scope]) -> int:
    return int(np.bincount(np.concatenate([scope[0] for scope in sites])).max())


def _add(log_weights: Floats, block: Block) -> None:
    _, batch, count = log_weights.shape
    at = np.arange(0, batch * count, count)[:, None] + block.nodes[0]
    for total, weights in zip(log_weights, block.log_weights, strict=True):
        np.add.at(total.reshape(-1), at.ravel(), np.broadcast_to(weights[block.which], at.shape).ravel())
