"""A joint Gaussian held by a square root of its covariance, and its product with sites.

The product factors I + LᵀWL for the root L, so no covariance is ever inverted and a site may be negative.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from fgdsl.arrays import Floats
from fgdsl.caching import cached_property
from fgdsl.regions.gaussian.belief import Improper
from fgdsl.regions.gaussian.dense.rows import Block, column_squares, gram
from fgdsl.rules.messages import Moments, Site
from fgdsl.rules.normal import LOG_TWO_PI
from fgdsl.threads import in_pairs

Pieces = Callable[[], Iterable[tuple[Block, Site]]]  # rows with their sites, which can be gone through again

TRUSTED_INFLATION = 1e5  # rounding errors may grow by this much in one factorisation
TRUSTED_IF_SCATTERED = 1e8  # where the careful way is far slower
SINGULAR_INFLATION = 1e26  # a flat direction so loosely held is held by rounding alone
PRECONDITIONING_SHIFT = 1e-11  # above the rounding of a Gram matrix; it picks a basis and never reaches the answer
ATTEMPTS = 6
SMALL_RANK = 32  # below it calls cost more than their arithmetic
LONG_STEP = 1e5  # squared deviations; after a longer step the mean is refined


@dataclass(eq=False)
class Joint:
    """x = mean + root @ ξ, times exp(log_scale). The first `flat` entries of ξ are flat, the rest standard normal."""

    mean: Floats
    root: Floats
    log_scale: float = 0.0
    flat: int = 0
    scales: Floats | None = None  # the root's diagonal, if it has no other entries

    @property
    def rank(self) -> int:
        return self.root.shape[1]

    @cached_property
    def cov(self) -> Floats:
        return self.root @ self.root.T

    def moments(self, block: Block) -> Moments:
        if block.scattered:
            var, apart = block.quadratic(self.cov)
            if (var * TRUSTED_IF_SCATTERED >= apart).all():
                return Moments(block.at(self.mean), var)
        return block.moments(self.mean, self.root)

    def all_moments(self, blocks: Iterable[Block]) -> Iterator[Moments]:
        return in_pairs(self.moments, blocks, lambda block: block.is_heavy(self.root))


class Product(NamedTuple):
    """A joint after an update. The old ξ is shift + change.T @ the new ξ."""

    joint: Joint
    shift: Floats
    change: Floats


class Equations(NamedTuple):
    """The sites as a function of ξ: log_weight + pull·ξ − ξᵀ precision ξ / 2."""

    log_weight: float
    pull: Floats
    precision: Floats
    magnitude: Floats | None  # of the terms behind each diagonal entry, if they can cancel

    def moved(self, shift: Floats, change: Floats) -> Equations:
        """In terms of a new ξ, where the old is shift + change.T @ the new. The terms must not cancel."""
        pull = self.pull - self.precision.dot(shift)
        log_weight = self.log_weight + float(shift.dot(self.pull + pull)) / 2
        return Equations(log_weight, change.dot(pull), change.dot(self.precision).dot(change.T), None)


def multiply(joint: Joint, pieces: Pieces, equations: Equations | None = None) -> Product:
    """The joint times the sites, whose `equations` are used up if they are given. Raises `Improper`."""
    equations = equations or equations_of(joint, pieces)
    if not (rank := joint.rank):
        return Product(Joint(joint.mean, joint.root, joint.log_scale + equations.log_weight), np.empty(0), np.eye(0))
    equations.precision.flat[joint.flat * (rank + 1) :: rank + 1] += 1.0
    change = _inverse_root(equations.precision)
    trusted = change is not None and _is_trusted(change, equations)
    if change is not None and trusted:
        root = _times(change, joint.root) if joint.scales is None else change.T * joint.scales[:, None]
    else:
        change, root = _rebased(joint, pieces, equations)
    step = change.dot(equations.pull)
    gain = float(step.dot(step))
    mean, shift, log_weight = joint.mean + root.dot(step), step.dot(change), equations.log_weight + gain / 2
    if gain > LONG_STEP or not trusted:
        mean, shift, log_weight = _refined(Product(Joint(mean, root), shift, change), joint.flat, pieces)
    log_volume = sum(map(math.log, change.diagonal().tolist())) + joint.flat * LOG_TWO_PI / 2
    return Product(Joint(mean, root, float(joint.log_scale + log_weight + log_volume)), shift, change)


class Thin:
    """One block of rows over few unknowns. It gives their marginals without forming the joint, in half the calls."""

    def __init__(self, joint: Joint, block: Block) -> None:
        self._centres, self._loadings = block.at(joint.mean), block.loadings(joint.root)
        self._unit = np.zeros((joint.rank, joint.rank))
        self._unit.flat[joint.flat * (joint.rank + 1) :: joint.rank + 1] = 1.0

    def marginals(self, site: Site) -> Moments | None:
        """Under these sites, or None where the product needs the care of `multiply`."""
        centres, loadings = self._centres, self._loadings
        precision = gram(loadings, site.precision) + self._unit
        if (change := _inverse_root(precision)) is None:
            return None
        loadings = change.dot(loadings)
        step = loadings.dot(site.weighted_mean - site.precision * centres)
        total_inflation = sum((change * change).dot(precision.diagonal()).tolist())
        if not (total_inflation < TRUSTED_INFLATION and step.dot(step) <= LONG_STEP):
            return None
        return Moments(centres + step.dot(loadings), column_squares(loadings))


def expanded(block: Block, site: Site, x: Floats) -> tuple[float, Floats]:
    """The sites' log weight at x, and their slopes there."""
    centre = block.at(x)
    slope = site.weighted_mean - site.precision * centre
    return float(centre.dot(site.weighted_mean + slope)) / 2, slope


def _terms(joint: Joint, block: Block, site: Site) -> tuple[float, Floats, Floats]:
    log_weight, slope = expanded(block, site, joint.mean)
    return log_weight, *block.sums(joint.root, slope, site.precision)


def equations_of(joint: Joint, pieces: Pieces, may_scatter: bool = True) -> Equations:
    root, size, listed = joint.root, len(joint.mean), pieces()
    if isinstance(listed, list) and len(listed) == 1 and not listed[0][0].scattered:
        return Equations(*_terms(joint, *listed[0]), None)
    half = gradient = None

    def terms(piece: tuple[Block, Site]) -> tuple[float, Any, Any]:
        nonlocal half, gradient
        block, site = piece
        if not (block.scattered and may_scatter):
            return _terms(joint, block, site)
        log_weight, slope = expanded(block, site, joint.mean)
        if half is None:
            half, gradient = np.zeros((size, size)), np.zeros(size)
        block.scatter(site.precision, half)
        gradient += block.transposed(slope, size)
        return log_weight, 0.0, 0.0

    each, rank = in_pairs(terms, listed, lambda piece: piece[0].is_heavy(root)), joint.rank
    log_weight, pull, precision = next(each, None) or (0.0, np.zeros(rank), np.zeros((rank, rank)))
    for value, slope, curvature in each:
        log_weight, pull, precision = log_weight + value, pull + slope, precision + curvature
    if half is None or gradient is None:
        return Equations(log_weight, pull, precision, None)
    whole = half + half.T
    precision += root.T @ whole @ root if joint.scales is None else whole * np.outer(joint.scales, joint.scales)
    magnitude = np.einsum("i,ik,ik->k", np.abs(whole.diagonal()), root, root)
    return Equations(log_weight, pull + gradient @ root, precision, magnitude)


def _inverse_root(precision: Floats) -> Floats | None:
    """The inverse of the lower Cholesky factor, if there is one. Keywords would cost more than a small factor does."""
    factor, failed = lapack.dpotrf(precision.T, True)
    return None if failed else lapack.dtrtri(factor, True, False, True)[0]


def _times(triangle: Floats, root: Floats) -> Floats:
    """root @ triangle.T"""
    return root.dot(triangle.T) if len(triangle) < SMALL_RANK else blas.dtrmm(1.0, triangle, root.T, lower=True).T


def _magnitude(equations: Equations) -> Floats:
    diagonal = equations.precision.diagonal()
    return diagonal if equations.magnitude is None else np.maximum(diagonal, equations.magnitude)


def _inflation(change: Floats, equations: Equations) -> Floats:
    """By how much the rounding of the precision grows in each variance."""
    return column_squares(change) * _magnitude(equations)


def _is_trusted(change: Floats, equations: Equations) -> bool:
    limit = TRUSTED_INFLATION if equations.magnitude is None else TRUSTED_IF_SCATTERED
    return max(_inflation(change, equations).tolist()) < limit


def _rebased(joint: Joint, pieces: Pieces, original: Equations) -> tuple[Floats, Floats]:
    """The change and root for ill-conditioned equations, by shifted CholeskyQR.

    A rough factor gives a better basis, in which the equations are formed afresh from the rows.
    """
    change, root, equations = np.eye(joint.rank), joint.root, original
    for _ in range(ATTEMPTS):
        rough = _inverse_root(equations.precision + np.diag(PRECONDITIONING_SHIFT * _magnitude(equations)))
        if rough is None:
            break
        change, root = rough @ change, _times(rough, root)
        equations = equations_of(Joint(joint.mean, root), pieces, may_scatter=False)
        equations.precision[...] += change[:, joint.flat :] @ change[:, joint.flat :].T
        last = _inverse_root(equations.precision)
        if last is not None and _is_trusted(last, equations):
            change = last @ change
            if (_inflation(change, original)[: joint.flat] < SINGULAR_INFLATION).all():
                return change, _times(last, root)
            break
    raise Improper


def _refined(product: Product, flat: int, pieces: Pieces) -> tuple[Floats, Floats, float]:
    """Newton's steps from the rows' own residuals. Gives the mean, the shift and the log weight there."""
    mean, root, shift, change = product.joint.mean, product.joint.root, product.shift, product.change
    for _ in range(ATTEMPTS):
        log_weight, gradient = -float(shift[flat:] @ shift[flat:]) / 2, np.zeros(len(mean))
        for block, site in pieces():
            value, slope = expanded(block, site, mean)
            log_weight += value
            gradient += block.transposed(slope, len(mean))
        step = gradient @ root - change[:, flat:] @ shift[flat:]
        mean, shift = mean + root @ step, shift + step @ change
        if step @ step < 1:
            break
    return mean, shift, log_weight + float(step @ step) / 2
