"""Filtering beside variables that have no time, and so are given everything."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from fgdsl.arrays import Floats, Integers
from fgdsl.caching import cached_property
from fgdsl.regions.discrete import form as forms
from fgdsl.regions.discrete.form import NEVER, Block, Exact, Form, Options, Scope, Solution


class Solver:
    """Answers from `filtering`, and from a solver of the plain sum where no time is involved."""

    def __init__(self, form: Form, filtering: forms.Solver, summing: Callable[[], forms.Solver]) -> None:
        assert form.times is not None
        self.form, self.filtering, self._summing = form, filtering, summing
        self.timeless = form.times.nodes == NEVER
        self.summary = f"filter on a {filtering.summary}"

    @cached_property
    def summing(self) -> forms.Solver:
        return self._summing()

    def solve(self, options: Options, sites: Sequence[Block]) -> _Solution:
        return _Solution(self, self.filtering.solve(options, sites), lambda: self.summing.solve(options, sites))


class _Solution(Exact):
    def __init__(self, solver: Solver, filtered: Solution, smooth: Callable[[], Solution]) -> None:
        self.form, self.timeless, self.filtered, self._smooth = solver.form, solver.timeless, filtered, smooth
        self.log_weight = filtered.log_weight

    @cached_property
    def smoothed(self) -> Solution:
        return self._smooth()

    @cached_property
    def _marginals(self) -> Floats:
        if not self.timeless.any():
            return self.filtered.marginals()
        return np.where(np.repeat(self.timeless, self.form.sizes), self.smoothed.marginals(), self.filtered.marginals())

    def marginals(self) -> Floats:
        return self._marginals

    def sample(self, count: int, rng: Generator) -> Integers:
        return self.smoothed.sample(count, rng)

    def joint(self, query: int) -> Floats:
        return self._either(self.form.queries[query], lambda solution: solution.joint(query))

    def cavity(self, site: int) -> Floats:
        return self._either(self.form.sites[site], lambda solution: solution.cavity(site))

    def counts(self, table: int) -> Floats:
        return self.smoothed.counts(table)

    def _either(self, scope: Scope, read: Callable[[Solution], Floats]) -> Floats:
        timeless = np.all([self.timeless[port] for port in scope], axis=0)
        return np.where(timeless, read(self.smoothed), read(self.filtered)) if timeless.any() else read(self.filtered)
