"""A form's ordered rows, and the beliefs that their factor gives."""

from __future__ import annotations

import copy
import math
from contextlib import suppress
from functools import cache

import numpy as np
from scipy import sparse

from fgdsl.arrays import MEMORY_LIMIT, Floats, Integers
from fgdsl.caching import cached_property
from fgdsl.errors import InferenceError
from fgdsl.regions.gaussian.belief import Improper, Sites
from fgdsl.regions.gaussian.blas import blas_threads
from fgdsl.regions.gaussian.factors import Form, Port, Query
from fgdsl.regions.gaussian.linear import Linear
from fgdsl.regions.gaussian.sparse.cholesky import analyse
from fgdsl.regions.gaussian.sparse.covariance import Covariance, Imprecise, border_limit
from fgdsl.regions.gaussian.sparse.equalities import FEW, Affine, Matrix, stacked
from fgdsl.regions.gaussian.sparse.order import Order, minimum_degree
from fgdsl.regions.gaussian.sparse.rows import Rows, gram, lower
from fgdsl.rules.messages import Marginal, Moments, Site
from fgdsl.rules.normal import LOG_TWO_PI

# Prices, in the flops that dense BLAS does in the same time.
OVERHEAD = 3e7
ENTRY = 1000.0  # per coefficient of the rows
PRODUCT = 100.0  # per pair of coefficients in a row
SUBSTITUTION = 5000.0  # per coefficient of a noiseless definition
DECORRELATION = 100.0  # per cubed dimension of a noise covariance

DOMINANT = 1e-9  # a cavity with a smaller share of the marginal's precision cannot be had by subtraction
SHORT = 8  # coefficients in a row, up to which looking up every pair is cheap
CALL = 5000  # what one more call costs, in unknowns solved for


def prepare(form: Form, budget: float) -> SparseSolver | None:
    """A solver, unless it would cost more than `budget` flops, need too much memory or lose the answer to rounding."""
    if _least_cost(form) > budget:
        return None
    rows = lower(form)
    weighted = stacked([rows.noisy, rows.ports], rows.size)
    lengths = np.diff(weighted.matrix.indptr).astype(float)
    border = len(rows.constraints.offset)
    cost = OVERHEAD + ENTRY * lengths.sum() * (1 + border) + PRODUCT * (lengths @ lengths)
    if cost > budget or 24 * lengths.max(initial=0) ** 2 > MEMORY_LIMIT:
        return None
    if border > min(FEW, border_limit(weighted.matrix) // 2):
        return None
    precision = gram(rows.noisy.matrix, 1 / rows.variances)
    if not np.isfinite(precision.data).all():
        return None
    links = _links(rows, precision)
    order = minimum_degree(links, budget - cost)
    if order is None:
        return None
    solver = SparseSolver(links, order, cost + order.cost)
    return solver if solver.bind(rows, weighted, precision) else None


def _links(rows: Rows, precision: Matrix) -> Matrix:
    """Which pairs of unknowns meet in a row or a port."""
    links = abs(precision) + gram(abs(rows.ports.matrix), np.ones(len(rows.ports.offset)))
    return (links + links.T).astype(bool)  # a sum may cancel to zero on one side only


def _least_cost(form: Form) -> float:
    """What the shapes alone say, so that a large dense form is declined before it is lowered."""
    entries = sum(map(_entries, form.weighed))
    if 48 * entries > MEMORY_LIMIT:
        return math.inf
    noises = [factor.noise.spread for factor in form.normals if factor.noise.full]
    cubes = sum(noise.size * noise.shape[-1] for noise in noises)
    exact = sum(_entries(definition.mean) for definition in form.definitions if not definition.noise.spread.any())
    return OVERHEAD + ENTRY * entries + SUBSTITUTION * exact + DECORRELATION * cubes


def _entries(linear: Linear) -> int:
    return linear.size * linear.reads


class SparseSolver:
    """Holds the rows and the pattern of the factor, with the unknowns in the order of elimination."""

    name = "sparse"
    exact = True

    def __init__(self, links: Matrix, order: Order, cost: float) -> None:
        self._links, self._order, self.cost = links, order, cost
        size = len(order.unknowns)
        self.places = np.empty(size, np.int32)
        self.places[order.unknowns] = np.arange(size)
        self._pattern = analyse(self._renumbered(links[order.unknowns]), order.head)
        self.detail = f"{size:,} unknowns, {len(self._pattern.rows):,} sparse entries"
        self.detail += f" and a dense block of {size - order.head:,}"

    def bind(self, rows: Rows, weighted: Affine, precision: Matrix) -> bool:
        """Take the numbers, and say whether the precision form keeps their digits."""
        self.rows = rows
        self.weighted, self.ports, self._constraints = map(self.ordered, (weighted, rows.ports, rows.constraints))
        self._precision = self._renumbered(precision[self._order.unknowns])
        self._squared_ports = self.ports.matrix.multiply(self.ports.matrix).T
        self._without_sites: SparseBelief | None = None
        with blas_threads(self.cost, rows.size - self._order.head):
            return self._keeps_digits()

    def renewed(self, form: Form) -> SparseSolver | None:
        """Keeps the order and the factor's pattern, if that fits."""
        rows = lower(form)
        has_more_constraints = len(rows.constraints.offset) > len(self._constraints.offset)
        if has_more_constraints or not np.array_equal(rows.free, self.rows.free):
            return None
        precision = gram(rows.noisy.matrix, 1 / rows.variances)
        if not np.isfinite(precision.data).all() or (_links(rows, precision) > self._links).nnz:
            return None
        solver = copy.copy(self)
        return solver if solver.bind(rows, stacked([rows.noisy, rows.ports], rows.size), precision) else None

    def ordered(self, rows: Affine) -> Affine:
        return Affine(self._renumbered(rows.matrix), rows.offset)

    def _keeps_digits(self) -> bool:
        """Try it without sites, and keep the result. Flat unknowns may need their sites, so those pass untried."""
        if self.rows.form.has_flat and self.rows.form.ports:
            return True
        try:
            with suppress(Improper):
                self._without_sites = copy.copy(self)._belief(self.rows.joined({}))  # no cycle of references
        except Imprecise:
            return False
        return self._without_sites is not None or self.rows.form.has_flat

    def solve(self, sites: Sites) -> SparseBelief:
        site = self.rows.joined(sites)
        if self._without_sites and not site.precision.any() and not site.weighted_mean.any():
            return self._without_sites
        try:
            return self._belief(site)
        except Imprecise:
            if self.rows.form.has_flat or (site.precision < 0).any():
                raise Improper from None
            names = self.rows.form.names
            raise InferenceError(f"the variances of {names} are too unequal to solve for: narrow the priors") from None

    def _belief(self, site: Site) -> SparseBelief:
        precision = self._precision
        scale = precision.diagonal()
        if site.precision.any():
            precision = precision + gram(self.ports.matrix, site.precision)
            scale = scale + self._squared_ports @ np.abs(site.precision)
        weights = np.concatenate([1 / self.rows.variances, site.precision])
        covariance = Covariance(self._pattern, precision, scale, self.weighted.matrix, weights, self._constraints)
        return SparseBelief(self, covariance, site)

    def _renumbered(self, matrix: Matrix) -> Matrix:
        return sparse.csr_array((matrix.data.copy(), self.places[matrix.indices], matrix.indptr), shape=matrix.shape)


class SparseBelief:
    def __init__(self, solver: SparseSolver, covariance: Covariance, site: Site) -> None:
        self._solver, self._covariance, self._site = solver, covariance, site
        self._pulls = -covariance.weights * solver.weighted.offset
        self._pulls[len(solver.rows.variances) :] += site.weighted_mean
        self._mean = covariance.mode(self._pulls)

    @cached_property
    def log_normaliser(self) -> float:
        rows = self._solver.rows
        peak = rows.log_weight(self._mean[self._solver.places], self._site)
        return peak + (rows.size - len(rows.constraints.offset)) * LOG_TWO_PI / 2 + float(self._covariance.log_volume)

    def cavity(self, port: Port) -> Moments:
        where = self._solver.rows.port_slices[port]
        return Moments(self._cavities.mean[where], self._cavities.var[where])

    def marginal(self, query: Query) -> Marginal:
        shape = query.projection.shape
        rows = self._solver.ordered(self._solver.rows.project(query.projection))
        var = self._covariance.variances(rows.matrix).reshape(shape)
        return Marginal(rows.at(self._mean).reshape(shape), var, cache(lambda: self._blocks(rows.matrix, var)))

    @cached_property
    def _cavities(self) -> Moments:
        ports, (precision, weighted_mean) = self._solver.ports, self._site
        mean, var = ports.at(self._mean), self._covariance.variances(ports.matrix)
        share, pull = 1 - precision * var, precision * mean - weighted_mean  # of all else, on each projection
        dominated = np.flatnonzero(np.abs(share) < DOMINANT)
        if 0 < len(dominated) <= border_limit(self._covariance.rows):
            share[dominated], pull[dominated] = self._others(dominated) / var[dominated]
            share[np.abs(share) < 1e-26] = 0.0
        else:
            share[np.abs(share) < 1e-14] = 0.0
        spread = np.divide(var, share, out=np.zeros_like(var), where=share != 0)
        return Moments(mean + spread * pull, np.where(share != 0, spread, np.inf))

    def _others(self, chosen: Integers) -> Floats:
        """The share and the pull of all other rows, each times the variance, summed over those rows."""
        rows, weights = self._covariance.rows, self._covariance.weights
        slopes = self._pulls - weights * (rows @ self._mean)
        own, sums = chosen + len(self._solver.rows.variances), np.empty((2, len(chosen)))
        for block, responses in self._covariance.responses(rows[own]):
            images = rows @ responses
            images[own[block], np.arange(images.shape[1])] = 0.0
            sums[:, block] = weights @ images**2, slopes @ images
        return sums

    def _blocks(self, rows: Matrix, var: Floats) -> Floats:
        """The covariance along the last axis: from the selected inverse where that holds it."""
        length = var.shape[-1]
        blocks = self._covariance.blocks(rows, length) if 0 < rows.nnz <= SHORT * var.size else None
        if blocks is None:
            blocks = self._solved_blocks(rows, var)
        blocks[:, np.arange(length), np.arange(length)] = var.reshape(blocks.shape[:2])
        return blocks.reshape(*var.shape, length)

    def _solved_blocks(self, rows: Matrix, var: Floats) -> Floats:
        """By solves for a few long vectors, else from variances of sums."""
        length = var.shape[-1]
        deviations = np.sqrt(var).reshape(math.prod(var.shape[:-1]), length)
        blocks = np.zeros((len(deviations), length, length))
        if len(blocks) * (self._solver.rows.size + CALL) < (50 * var.size + CALL * length) * length:
            for number, block in enumerate(blocks):
                vector = rows[number * length : (number + 1) * length]
                for columns, responses in self._covariance.responses(vector):
                    block[:, columns] = vector @ responses
            blocks = (blocks + blocks.swapaxes(1, 2)) / 2
        else:
            units = np.divide(1, deviations, out=np.zeros_like(deviations), where=deviations > 0)
            standard = (sparse.diags_array(units.ravel()) @ rows).tocsr()
            for a, b in zip(*np.triu_indices(length, 1), strict=True):
                correlation = self._covariance.variances(standard[a::length] + standard[b::length]) / 2 - 1
                blocks[:, a, b] = blocks[:, b, a] = correlation * deviations[:, a] * deviations[:, b]
        return blocks
