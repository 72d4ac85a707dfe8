"""A form's rows, and the beliefs that their messages give."""

from __future__ import annotations

import copy
import math
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fgdsl.arrays import Floats
from fgdsl.caching import cached_property
from fgdsl.regions.gaussian.belief import Improper, Sites
from fgdsl.regions.gaussian.factorised.means import Prior, System
from fgdsl.regions.gaussian.factorised.variances import Messages, first_messages
from fgdsl.regions.gaussian.factors import Form, Port, Query
from fgdsl.regions.gaussian.sparse.equalities import Matrix, stacked
from fgdsl.regions.gaussian.sparse.rows import lower
from fgdsl.rules.messages import Marginal, Moments, Site
from fgdsl.rules.normal import LOG_TWO_PI

REDUCTION = 0.1  # of the means' gradient between two updates of the sites
STEPS = 25  # of conjugate gradients, at most, per iteration


def prepare(form: Form, independent: set[str]) -> FactorisedSolver:
    """`independent` names the variables that the user asked to factorise; it is empty if the form is just too large."""
    return FactorisedSolver(form, independent)


class FactorisedSolver:
    """Each solve starts from the messages and the means of the last one that succeeded."""

    name = "factorised"
    exact = False
    cost = math.inf  # it is never chosen for its price
    tol = 1e-6
    max_iterations = 200

    def __init__(self, form: Form, independent: set[str]) -> None:
        self._bind(form)
        self.prior = Prior.of(self.rows, self.everything.matrix)
        self.detail = f"{self.rows.size:,} unknowns, {self.everything.matrix.nnz:,} messages"
        names = form.names
        reason = "as factorize= asks" if independent else "since their joint posterior is too costly"
        self.approximation = (
            f"The elements of {names} are treated as independent, {reason}: variances are approximate, and usually too"
            " small, and so is the evidence approximate."
        )
        self._last: _State | None = None

    def _bind(self, form: Form) -> None:
        self.rows = rows = lower(form)
        self.everything = stacked([rows.noisy, rows.constraints, rows.ports], rows.size)
        exact = np.zeros(len(rows.constraints.offset))
        self.fixed = Site(
            np.append(1 / rows.variances, exact + np.inf), np.append(-rows.noisy.offset / rows.variances, exact)
        )
        self.first_port, self.has_offsets = len(self.fixed.precision), rows.ports.offset.any()

    def renewed(self, form: Form) -> FactorisedSolver | None:
        """Keeps the prior's order and the last messages, if the rows read the same unknowns."""
        solver = copy.copy(self)
        solver._bind(form)
        new, old = solver.everything.matrix, self.everything.matrix
        indices = (new.shape, old.shape), (new.indptr, old.indptr), (new.indices, old.indices)
        if solver.rows.defined != self.rows.defined or not all(np.array_equal(*pair) for pair in indices):
            return None
        solver.prior = self.prior and self.prior.renewed(new, solver.rows.variances)
        solver._last = self._last and self._last._replace(messages=self._last.messages._replace(rows=new))
        return solver

    def solve(self, sites: Sites) -> FactorisedBelief:
        belief = FactorisedBelief(self, sites, self._last)
        self._last = belief.state if self.rows.form.ports else belief.settled.state
        return belief


class _State(NamedTuple):
    messages: Messages
    mean: Floats


class _Settled(NamedTuple):
    state: _State
    converged: bool
    iterations: int


class FactorisedBelief:
    """Cavities come from one sweep. All else waits until the messages have settled under the same sites."""

    def __init__(self, solver: FactorisedSolver, sites: Sites, start: _State | None) -> None:
        self._solver, rows, matrix = solver, solver.rows, solver.everything.matrix
        self._weights, self._pulls = rows.joined(sites, solver.fixed)
        self._site = Site(self._weights[solver.first_port :], self._pulls[solver.first_port :])
        if solver.has_offsets:
            self._pulls = self._pulls.copy()
            self._pulls[solver.first_port :] -= self._site.precision * rows.ports.offset
        messages = start.messages if start else first_messages(matrix, self._weights)
        messages = messages.swept(self._weights, solver.first_port)
        self._system = System(matrix, self._weights, rows.constraints, solver.prior, messages.precision.copy())
        if start is None and rows.form.has_flat and self._system.is_singular(STEPS * solver.max_iterations):
            raise Improper
        mean = start.mean if start else np.zeros(rows.size)
        mean, _ = self._system.improved(mean, self._pulls, 4 * STEPS, reduction=REDUCTION)
        self.state = _State(messages, mean)

    @property
    def converged(self) -> bool:
        return self.settled.converged

    @property
    def iterations(self) -> int:
        return self.settled.iterations

    @cached_property
    def settled(self) -> _Settled:
        """Sweep until the error of the precisions, estimated from how fast their changes shrink, is within `tol`."""
        (messages, mean), tol, limit = self.state, self._solver.tol, self._solver.max_iterations
        iterations, change, steady = 1, 0.0, False
        while iterations < limit and not steady:
            before, messages, iterations = (
                messages.precision,
                messages.swept(self._weights, self._solver.first_port),
                iterations + 1,
            )
            change, previous = np.abs(messages.precision / before - 1).max(initial=0.0), change
            steady = tol > 0 and (change < 1e-14 or change * previous < tol * (previous - change))
        mean, solved = self._system.improved(mean, self._pulls, STEPS * limit, enough=tol * 1e-3)
        return _Settled(_State(messages, mean), bool(steady and solved), iterations)

    @cached_property
    def log_normaliser(self) -> float:
        rows, (messages, mean) = self._solver.rows, self.settled.state
        dimension = rows.size - len(rows.constraints.offset)
        value = (
            rows.log_weight(mean, self._site) + (dimension * LOG_TWO_PI - messages.log_determinant(self._weights)) / 2
        )
        if not math.isfinite(value):
            raise Improper
        return value

    def cavity(self, port: Port) -> Moments:
        where, (messages, mean) = self._solver.rows.port_slices[port], self.state
        offsets = self._solver.rows.ports.offset[where]
        return messages.cavities(self._solver.first_port + where.start, offsets, self._weights, self._pulls, mean)

    def marginal(self, query: Query) -> Marginal:
        (messages, mean), shape = self.settled.state, query.projection.shape
        rows = self._solver.rows.project(query.projection)
        standard = rows.matrix @ sparse.diags_array(messages.precision**-0.5)
        var = standard.multiply(standard).sum(axis=1).reshape(shape)
        return Marginal(rows.at(mean).reshape(shape), var, cache(lambda: _blocks(standard.tocoo(), shape)))


def _blocks(standard: Matrix, shape: tuple[int, ...]) -> Floats:
    """The covariance along the last axis of rows over independent standard unknowns."""
    length = max(1, shape[-1])
    keys = standard.row.astype(np.int64) // length * standard.shape[1] + standard.col  # no two vectors share a column
    apart = sparse.csr_array(
        (standard.data, (standard.row, np.unique(keys, return_inverse=True)[1])), shape=(standard.shape[0], len(keys))
    )
    products, blocks = (apart @ apart.T).tocoo(), np.zeros((standard.shape[0], shape[-1]))
    blocks[products.row, products.col % length] = products.data
    return blocks.reshape(*shape, shape[-1])
