"""A form's joint without sites, and the beliefs under sites."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from fgdsl.arrays import MEMORY_LIMIT, Floats, Integers, smallest
from fgdsl.caching import cached_property
from fgdsl.errors import element
from fgdsl.regions.gaussian.belief import Improper, Sites
from fgdsl.regions.gaussian.dense import prior as dense_prior
from fgdsl.regions.gaussian.dense.joint import SMALL_RANK, Joint, Product, Thin, multiply
from fgdsl.regions.gaussian.dense.rows import BLOCK_ROWS, Block, Design, cost_of
from fgdsl.regions.gaussian.factors import Form, Port, Query
from fgdsl.regions.gaussian.independent import log_peak, precision_of, residuals
from fgdsl.regions.gaussian.linear import Linear
from fgdsl.rules.messages import Marginal, Moments, Site

Sited = list[tuple[Design, Site]]

DOMINATED = 1e-6  # a cavity with a smaller share of its marginal's precision is not found by division
NO_SHARE = 1e-24


def cost(form: Form) -> float:
    """The flops of one solve, or infinity if it would not fit in memory."""
    size = form.size
    noiseless = sum(each.mean.size for each in form.observations if not each.noise.full and not each.noise.spread.all())
    if 8 * size * (8 * size + 4 * noiseless) > MEMORY_LIMIT:
        return math.inf
    passes = [each.mean for each in form.observations] + [each.projection for each in form.ports] * 2
    return 4.0 * size**3 + 30.0 * noiseless * size**2 + sum(cost_of(linear, size)[0] for linear in passes)


def prepare(form: Form, budget: float, filtering: bool = False) -> DenseSolver | None:
    flops = cost(form)
    return None if filtering or flops > budget or math.isinf(flops) else DenseSolver(form, flops)


class DenseSolver:
    name = "dense"
    exact = True

    def __init__(self, form: Form, flops: float, prior: dense_prior.Prior | None = None) -> None:
        self.form, self.cost, self._prior = form, flops, prior
        self.designs = {port: Design(port.projection, form, swept=True) for port in form.ports}

    def renewed(self, form: Form) -> DenseSolver | None:
        """Keeps all that it has made of the factors that are still the same."""
        old = self.form
        if form.size != old.size or math.isinf(flops := cost(form)):
            return None
        if (form.variables, form.definitions) != (old.variables, old.definitions):
            return DenseSolver(form, flops)
        if (form.observations, form.ports) != (old.observations, old.ports):
            return DenseSolver(form, flops, self._prior)
        solver = copy.copy(self)
        solver.form = form
        return solver

    def solve(self, sites: Sites) -> DenseBelief:
        belief = DenseBelief(self, sites)
        belief.joint = belief.product().joint if sites or self.base[1] else self._alone()
        return belief

    def shortcut(self) -> Callable[[Site], tuple[DenseBelief, Moments, Moments] | None] | None:
        """For a form with one small port: from its sites to the belief, the cavities and the marginals.

        The function gives None unless all is plainly proper and accurate. Its belief forms the joint when asked.
        """
        joint, pending = self.base
        if pending or len(self.designs) != 1 or not 0 < joint.rank < SMALL_RANK:
            return None
        ((port, design),) = self.designs.items()
        if design.whole is None or design.scattered or (design.tiled and design.size > BLOCK_ROWS // 4):
            return None
        thin = Thin(joint, design.whole)

        def solve(site: Site) -> tuple[DenseBelief, Moments, Moments] | None:
            if (marginal := thin.marginals(site)) is None:
                return None
            cavity, doubtful = divided(marginal, site)
            return (DenseBelief(self, {port: site}), cavity, marginal) if doubtful is None else None

        return solve

    @property
    def suits_blocks(self) -> bool:
        """Whether there are many rows, and revising the belief costs less than a block of them."""
        rows = sum(design.size for design in self.designs.values())
        flops = sum(design.cost for design in self.designs.values())
        return rows >= BLOCK_ROWS // 4 and flops * min(1, 2 * BLOCK_ROWS / rows) >= 16.0 * self.form.size**3

    def sampled(self, ports: Iterable[Port], stride: int) -> DenseSolver:
        """The solver for one row in `stride` of these ports."""
        sample = copy.copy(self)
        sample.base = self.base
        sample.designs = self.designs | {port: Design(port.projection, self.form, stride, swept=True) for port in ports}
        return sample

    def centres(self, port: Port) -> Floats:
        """The port's means without any site. A flat unknown counts as 0."""
        design, mean = self.designs[port], self.base[0].mean
        if design.whole:
            return design.whole.at(mean)
        return np.concatenate([np.empty(0), *(design.block(rows).at(mean) for rows in design.stretches())])

    def sited(self, sites: Sites) -> Sited:
        """Everything that is not in the base joint."""
        return self.base[1] + [(self.designs[port], site) for port, site in sites.items()]

    def _alone(self) -> Joint:
        if self.base[0].flat:
            raise Improper
        return self.base[0]

    @cached_property
    def base(self) -> tuple[Joint, Sited]:
        """The joint without sites. Observations are left pending when only sites can make it proper."""
        self._prior = self._prior or dense_prior.prior(self.form)
        joint, noisy = _restricted(self._prior, self.form)
        if noisy:
            with suppress(Improper):
                return multiply(joint, lambda: _pieces(noisy)).joint, []
        return joint, noisy


def _restricted(prior: dense_prior.Prior, form: Form) -> tuple[Joint, Sited]:
    """The definitions with the noiseless observations, and the noisy observations as sites."""
    joint, hidden = copy.copy(prior.joint), prior.hidden
    noisy: Sited = []
    noiseless: list[tuple[str, Design, Integers]] = []
    for observation in form.observations:
        error, var = residuals(observation.value, observation.mean, observation.noise)
        design = Design(error, form)
        joint.log_scale += log_peak(var, error.size)
        precision = np.broadcast_to(precision_of(var), error.shape).reshape(-1)
        if var.any():
            noisy.append((design, Site(precision, np.broadcast_to(0.0, error.size))))
        if not var.all():
            noiseless.append((observation.label, design, np.flatnonzero(np.broadcast_to(var == 0, error.shape))))
    if not noiseless:
        return joint, noisy

    def name(number: int) -> str:
        label, design, row = [(label, design, row) for label, design, rows in noiseless for row in rows][number]
        return element(label, np.unravel_index(row, design.shape))

    blocks = [design.block(rows) for _, design, rows in noiseless]
    matrix = np.concatenate([block.matrix(form.size) for block in blocks])
    values = -np.concatenate([block.at(np.zeros(form.size)) for block in blocks])
    return dense_prior.restrict(joint, hidden, matrix, values, name), noisy


def _pieces(sited: Sited) -> Iterable[tuple[Block, Site]]:
    if len(sited) == 1 and (whole := sited[0][0].whole):
        return [(whole, sited[0][1])]
    return (
        (design.block(rows), Site(precision[rows], weighted_mean[rows]))
        for design, (precision, weighted_mean) in sited
        for rows in design.stretches()
    )


def divided(marginal: Moments, site: Site, out: Any = (None, None)) -> tuple[Moments, Integers | None]:
    """The cavities, and the rows whose site dominates them, unless every cavity keeps a fair, positive share."""
    share, dominated = 1.0 - site.precision * marginal.var, None
    if len(share) and not smallest(share) >= DOMINATED:
        dominated = np.flatnonzero(np.abs(share) < DOMINATED)
        share[share == 0] = NO_SHARE
    mean = np.divide(marginal.mean - marginal.var * site.weighted_mean, share, out[0])
    return Moments(mean, np.divide(marginal.var, share, out[1])), dominated


def _selection(linear: Linear, form: Form) -> Integers | None:
    """The numbers of the unknowns, if these are a whole variable as it stands."""
    if len(linear.terms) != 1 or not linear.shape or linear.offset.size != 1 or linear.offset.item():
        return None
    ((variable, coefficients, positions),) = linear.terms
    if coefficients.size != 1 or coefficients.item() != 1 or not linear.size == positions.size == variable.size:
        return None
    return positions.reshape(linear.shape) + form.starts[variable]


class DenseBelief:
    def __init__(self, solver: DenseSolver, sites: Sites) -> None:
        self.solver, self.sites = solver, sites

    @cached_property
    def joint(self) -> Joint:
        return self.product().joint

    @property
    def log_normaliser(self) -> float:
        return self.joint.log_scale

    def marginal(self, query: Query) -> Marginal:
        if (chosen := _selection(query.projection, self.solver.form)) is not None:
            loadings = self.joint.root[chosen]
            return Marginal(self.joint.mean[chosen], np.vecdot(loadings, loadings), lambda: loadings @ loadings.mT)
        design = Design(query.projection, self.solver.form)
        mean, var = self._moments(design)
        return Marginal(mean.reshape(design.shape), var.reshape(design.shape), lambda: self._cov(design))

    def cavity(self, port: Port) -> Moments:
        marginal = self._moments(self.solver.designs[port])
        if port not in self.sites:
            return marginal
        cavity, rows = divided(marginal, self.sites[port])
        if rows is not None and len(rows):
            cavity.mean[rows], cavity.var[rows] = self._left_out(port, rows)
        return cavity

    def _moments(self, design: Design) -> Moments:
        if design.whole:
            return self.joint.moments(design.whole)
        mean, var = np.empty((2, design.size))
        each = self.joint.all_moments(map(design.block, design.stretches()))
        for rows, moments in zip(design.stretches(), each, strict=True):
            mean[rows], var[rows] = moments
        return Moments(mean, var)

    def _cov(self, design: Design) -> Floats:
        width = design.shape[-1]
        cov = np.empty((design.size, width))
        for rows in design.stretches(max(width, 1)):
            loadings = design.block(rows).loadings(self.joint.root).T
            vectors = loadings.reshape(len(loadings) // width, width, self.joint.rank)
            cov[rows] = (vectors @ vectors.swapaxes(1, 2)).reshape(-1, width)
        return cov.reshape(*design.shape, width)

    def product(self) -> Product:
        sited = self.solver.sited(self.sites)
        return multiply(self.solver.base[0], lambda: _pieces(sited))

    def _left_out(self, port: Port, own: Integers) -> Moments:
        """Cavities from sums that leave the row's own site out: all other curvature and slope, along its direction."""
        (joint, shift, change), flat = self.product(), self.solver.base[0].flat
        block = self.solver.designs[port].block(own)
        directions = block.loadings(joint.root).T
        var = np.einsum("rk,rk->r", directions, directions)
        links = directions @ change[:, flat:]
        curvature, slope = np.einsum("rk,rk->r", links, links), -links @ shift[flat:]
        for design, (precision, weighted_mean) in self.solver.sited(self.sites):
            for rows in design.stretches():
                others = design.block(rows)
                links = directions @ others.loadings(joint.root)
                if design is self.solver.designs[port]:
                    inside = (rows.start <= own) & (own < rows.stop)
                    links[inside, own[inside] - rows.start] = 0
                curvature += links**2 @ precision[rows]
                slope += links @ (weighted_mean[rows] - precision[rows] * others.at(joint.mean))
        gain = np.divide(var, curvature, out=np.zeros_like(var), where=np.abs(curvature) > NO_SHARE * var)
        return Moments(block.at(joint.mean) + gain * slope, np.where(gain != 0, gain * var, np.inf))
