"""The linear response of a variational fit, which restores the covariance that was cut between two regions.

The cut gives each factor of a product the spread that it would have if the other were known. The true spread is about
the inverse curvature of the bound, once the rest is allowed to follow. Here the smaller region and the parameters of
the products' noise *lead*, and the larger region's means and covariance *follow*. The leaders' curvature is their own
less the variance of their slope over the followers (Louis's identity). That slope is quadratic in the followers. The
variance of its linear part is exact, and that of the rest is summed over the rows of a few draws.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from scipy import linalg, sparse

from fgdsl.arrays import Floats, first
from fgdsl.errors import element
from fgdsl.fitting import conjugate
from fgdsl.fitting.curvature import Curvature, Link, Rows
from fgdsl.fitting.products import Product
from fgdsl.regions.gaussian.covariance import covariance_times
from fgdsl.regions.gaussian.draws import Sampler
from fgdsl.regions.gaussian.factors import Port, Query
from fgdsl.regions.gaussian.linear import Linear
from fgdsl.regions.gaussian.plan import Plan
from fgdsl.regions.gaussian.sparse.equalities import Matrix
from fgdsl.regions.gaussian.sparse.rows import lowered
from fgdsl.rules.messages import Marginal, Site

__all__ = ["Link", "Response", "Side"]

PROBED_ROWS, MOST_PROBES = 1000, 32  # for each leader, over all draws
UNIDENTIFIED = 0.1  # a share of the Gauss-Newton curvature, under which a direction is taken for a symmetry
LEAST_SHARE = 0.02  # of a noise parameter's curvature; the draws cannot measure less
WEAK, VAGUE = 4.0, 0.2  # a noise parameter is named if its variance grows so many times, and its log is then so wide
MOST_LOADINGS, MOST_MOVES, BLOCK = 1 << 25, 1 << 27, 1 << 21  # entries
FLOPS, FLOPS_PER_ROW = 2e10, 2e6  # that it may take
MOST_TERMS, NEGLIGIBLE = 6, 1e-3  # of a series, whose squared error is counted in noise variances
DENSE = 0.03  # the share of entries from which BLAS is the quicker
HARMLESS = 0.1  # the share by which independent wide factors may overstate the variance of an observation


class Side:
    """A solved region, which stands in for its run. With `loadings`, the leaders' standard normals move it."""

    def __init__(self, plan: Plan, run: Any) -> None:
        self.plan, self.run, self.cut = plan, run, getattr(run, "belief", run)
        self.converged, self.iterations, self.approximations = run.converged, run.iterations, [*run.approximations]
        self.sites = {port: run.site(port) for port in plan.ports}
        self.loadings: Floats | None = None
        self.response: Response | None = None  # on the leader
        self.leads, self.remarks = False, list[str]()
        self.opposed: list[list[set[str]]] = []  # variables whose product is far better known than they are

    def carried(self, is_carried: Callable[[str], bool]) -> Any:
        """The run that a later one goes on from, in which the two regions are independent again."""
        return self.run if any(all(any(map(is_carried, names)) for names in pair) for pair in self.opposed) else self

    def loadings_of(self, names: Collection[str]) -> Any:
        """Zero for its other variables, if it has any of these."""
        variables = self.plan.form.variables
        is_named = np.repeat([v.name in names for v in variables], [v.size for v in variables])
        return self.loadings * is_named[:, None] if is_named.any() else self.loadings

    def site(self, port: Port) -> Site:
        return self.sites[port]

    def matrix(self, linear: Linear) -> Matrix:
        return lowered(linear, self.plan.form).matrix

    def marginal(self, query: Query) -> Marginal:
        cut, loadings, shape = self.cut.marginal(query), self.loadings, query.projection.shape
        if loadings is None or not query.projection.size:
            return cut
        matrix = self.matrix(query.projection)
        var = np.concatenate([np.vecdot(part, part) for part in _moved(matrix, loadings)]).reshape(shape)

        def cov() -> Floats:
            vectors = (part.reshape(-1, shape[-1], part.shape[1]) for part in _moved(matrix, loadings, shape[-1]))
            added = np.concatenate([each @ each.mT for each in vectors]).reshape(*shape, -1)
            return added if self.leads else cut.cov() + added

        return Marginal(cut.mean, var if self.leads else cut.var + var, cache(cov))


def _moved(matrix: Matrix, loadings: Floats, width: int = 1) -> Iterator[Floats]:
    """Their product, by blocks of whole vectors."""
    step = max(BLOCK // (width * loadings.shape[1]), 1) * width
    return (matrix[start : start + step] @ loadings for start in range(0, matrix.shape[0], step))


class Response:
    """`sides` answer for the two regions. The noise parameters in `beliefs` are replaced by wider ones."""

    def __init__(
        self, plans: Sequence[Plan], runs: Sequence[Any], links: Sequence[Link], beliefs: dict[str, Any]
    ) -> None:
        self.sides = [Side(plan, run) for plan, run in zip(plans, runs, strict=True)]
        self._follower, self._leader = sorted(self.sides, key=lambda side: -side.plan.form.size)
        self._leader.leads = True
        self._layout = [plan.form for plan in plans], self.sides.index(self._follower)
        names = {name: None for link in links for name in link.spreads}
        rows = sum(link.tie.sides[0].shape[-1] * math.prod(link.tie.shape) for link in links)
        if not (rows and self._leader.plan.form.size):
            return
        if self._widen(links, {name: beliefs[name] for name in names}, beliefs, FLOPS + FLOPS_PER_ROW * rows):
            self._leader.approximations.append("Linear response restores the covariance of the factors of a product.")
            self._leader.response = self
        else:
            remark = "The factors of a product are each treated as if the other were known: they may be too narrow."
            self._leader.approximations.append(remark)

    def _widen(
        self, links: Sequence[Link], scales: Mapping[str, conjugate.Scale], beliefs: dict[str, Any], budget: float
    ) -> bool:
        follower, leader, unknowns = self._follower, self._leader, self._leader.plan.form.size
        count = unknowns + sum(math.prod(belief.shape) for belief in scales.values())
        entries = count * (count + follower.plan.form.size)
        if entries > MOST_LOADINGS or count * (2 * entries + 30 * count**2) > budget:
            return False
        if not (follower.plan.exact and leader.plan.exact):
            return False
        times, own = (covariance_times(side.plan, side.sites, budget) for side in (follower, leader))
        if times is None or own is None:
            return False
        self._times = times
        self._products = [Curvature(link, *self._layout, {n: b.shape for n, b in scales.items()}) for link in links]
        deviations = [belief.log_deviation().ravel() for belief in scales.values()]
        root = linalg.block_diag(_root(own(sparse.eye_array(unknowns, format="csc"))), *map(np.diag, deviations))
        if not root.shape[1]:
            return True

        def explained(columns: Matrix, follows: Floats | None = None) -> Floats:
            is_full = columns.nnz > DENSE * math.prod(columns.shape)
            return (columns.toarray() if is_full else columns).T @ (times(columns) if follows is None else follows)

        across = sum(each.across() for each in self._products)
        follows = -times(across)
        lost = -explained(across, follows) - sum(each.among_leaders() for each in self._products)
        steps = self._steps(count, min(max(BLOCK // entries, 1), MOST_PROBES))
        for step in steps:
            lost += explained(sum(each.probed(step) for each in self._products)) / (2 * len(steps))
        plainly_lost = explained(sum(each.gauss_newton() for each in self._products))
        try:
            shares, directions = linalg.eigh(*(np.eye(root.shape[1]) - root.T @ m @ root for m in (lost, plainly_lost)))
        except (np.linalg.LinAlgError, ValueError):
            return False
        # A symmetry, such as a rotation of the factors, has no curvature. There the priors' own bounds the spread.
        # A direction that mostly changes the noise is no symmetry: the data say little about it.
        of_noise = np.sum(directions[len(shares) - (count - unknowns) :] ** 2, axis=0) > 0.5
        bounded = np.minimum(1 - shares * (1 / UNIDENTIFIED - 1), 1)
        shares = np.maximum(shares, np.where(of_noise, LEAST_SHARE, bounded))
        loadings = root @ (directions / np.sqrt(shares))
        leader.loadings, follower.loadings = loadings[:unknowns], follows @ loadings
        ends = unknowns + np.cumsum([len(each) for each in deviations], dtype=int)
        for (name, belief), deviation, end in zip(scales.items(), deviations, ends, strict=True):
            ratios = np.sum(loadings[end - len(deviation) : end] ** 2, axis=1) / deviation**2
            ratios = np.maximum(np.minimum(ratios, deviation**-2), 1)
            beliefs[name] = belief.widened(ratios.reshape(belief.shape))
            if (is_weak := (ratios > WEAK) & (ratios * deviation**2 > VAGUE**2)).any():
                leader.remarks.append(
                    f"The data hardly tell {element(name, first(is_weak.reshape(belief.shape)))} from the spread of "
                    'the factors: its belief may be far off. Check it with method="gibbs".'
                )
        pairs = (self._opposed(link.tie, rows) for link, rows in zip(links, self._products, strict=True))
        leader.opposed = follower.opposed = [pair for own in pairs for pair in own]
        return True

    def _opposed(self, tie: Product, rows: Curvature) -> Iterator[list[set[str]]]:
        """The factors of a tight product; and an intercept with the factors across the cut that it makes up for."""
        if not self._is_harmless(rows):
            yield from tie.multiplied
        for number, side in enumerate(self.sides):
            added = tie.added.intersection(variable.name for variable in side.plan.form.variables)
            if added and not self._is_harmless(rows, added):
                yield from ([added, pair[1 - number]] for pair in tie.multiplied)

    def _steps(self, leaders: int, most: int) -> Floats:
        """Draws of the followers, less their mean."""
        rows = sum(np.count_nonzero(each.precision) for each in self._products)
        count = min(math.ceil(PROBED_ROWS * leaders / max(rows, 1)), most)
        sampler, variables = Sampler(self._follower.plan, self._follower.sites), self._follower.plan.form.variables
        mean, drawn = sampler.mean(), sampler.sample(count, np.random.default_rng(0))
        return np.hstack([(drawn[v.name] - mean[v]).reshape(count, -1) for v in variables])

    def _moves(self, rows: Rows, every: int = 1, only: Collection[str] = ()) -> Iterator[tuple[Floats, Floats]]:
        """The loadings of the products through their followers and their leaders; on one side, `only` through some."""
        matrices = rows.by_followers[::every], rows.dotted(1, rows.f)[::every]
        loadings: Any = self._follower.loadings_of(only), self._leader.loadings_of(only)
        return zip(*map(_moved, matrices, loadings), strict=True)

    def _is_harmless(self, rows: Curvature, only: Collection[str] = ()) -> bool:
        """Whether the observations stay about as predictable when the correlation of the factors is dropped."""
        every = 1 + rows.size // PROBED_ROWS
        excess = np.concatenate([np.zeros(0), *(-2 * np.vecdot(f, g) for f, g in self._moves(rows, every, only))])
        precision, own = rows.precision[::every, 0], np.vecdot(rows.doubt, rows.g)[::every]
        return bool(np.sum(precision * excess / (1 + precision * own)) <= HARMLESS * np.count_nonzero(precision))

    def joined(self, tie: Product) -> Marginal:
        """The belief in any product of the two regions. Very many keep the cut, whose errors largely cancel in them."""
        pairs, loadings = zip(self.sides, tie.queries, strict=True), self._leader.loadings
        if loadings is None or not 0 < math.prod(tie.shape) * tie.sides[0].shape[-1] * loadings.size**0.5 < MOST_MOVES:
            return tie.joined(*(side.cut.marginal(query) for side, query in pairs))
        factors = [(side if side.leads else side.cut).marginal(query) for side, query in pairs]
        apart = tie.joined(*factors)
        rows = Rows(tie, apart.var.shape, *self._layout, [each.mean for each in factors])
        added = np.concatenate([np.vecdot(f, f + 2 * g) for f, g in self._moves(rows)])
        return apart._replace(var=np.maximum(apart.var + added.reshape(rows.shape), 0))

    def correlate(self, drawn: dict[str, Floats], count: int, rng: np.random.Generator) -> None:
        """Turn draws from the cut regions into joint ones."""
        if self._leader.loadings is None or self._follower.loadings is None:
            return
        normals = rng.standard_normal((self._leader.loadings.shape[1], count))
        steps, leads = self._follower.loadings @ normals, self._leader.loadings @ normals
        width = max(BLOCK // max(rows.f.size for rows in self._products), 1)
        for block in (slice(start, start + width) for start in range(0, count, width)):
            self._bend(steps[:, block], leads[:, block])
        centres = Sampler(self._leader.plan, self._leader.sites).mean()
        for side, own in ((self._follower, steps), (self._leader, leads)):
            for variable, start in side.plan.form.starts.items():
                moved = own[start : start + variable.size].T.reshape(count, *variable.shape)
                drawn[variable.name] = moved + (centres[variable] if side.leads else drawn[variable.name])

    def _bend(self, steps: Floats, leads: Floats) -> None:
        """The ridge on which a product is constant is curved. The followers' steps return to it, by a series."""
        term, moves = steps, [rows.at(1, leads) for rows in self._products]
        for _ in range(MOST_TERMS):
            pairs = [
                (rows, np.sum(rows.at(0, term) * g, axis=1)) for rows, g in zip(self._products, moves, strict=True)
            ]
            if all(np.mean(rows.precision * errors**2) < NEGLIGIBLE for rows, errors in pairs if rows.size):
                return
            pulls = sum(rows.by_followers.T @ (rows.precision * errors) for rows, errors in pairs)
            before, term = term, -self._times(sparse.csc_array(pulls))
            term *= np.sum(term**2, axis=0) < np.sum(before**2, axis=0) / 2  # a draw's series ends unless it shrinks
            steps += term


def _root(cov: Floats) -> Floats:
    """With no column for what is certain."""
    units = np.sqrt(np.maximum(cov.diagonal(), 0))
    units[units == 0] = 1
    values, vectors = np.linalg.eigh(cov / units / units[:, None])
    return units[:, None] * vectors[:, values > 1e-13] * np.sqrt(values[values > 1e-13])
