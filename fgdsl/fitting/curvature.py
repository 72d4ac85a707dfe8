"""The second derivatives of a product's expected log weight, as sparse matrices over the unknowns of its regions.

One region follows and the other leads, as `response` describes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fgdsl.arrays import Floats, Shape
from fgdsl.fitting.products import Product, VectorMoments
from fgdsl.fitting.ties import Summary, precision_of
from fgdsl.regions.gaussian.factors import Form
from fgdsl.regions.gaussian.sparse.equalities import Matrix
from fgdsl.regions.gaussian.sparse.rows import lowered
from fgdsl.rules.normal import Noise
from fgdsl.tracing import plain


class Link(NamedTuple):
    """A product as its last messages saw it. `spreads` gives its noise as a function of each parameter in it."""

    tie: Product
    summary: Summary
    noise: Noise
    factors: tuple[VectorMoments, VectorMoments]
    bends: tuple[Any, Any] = (0.0, 0.0)  # the expected third and fourth derivatives of its log weight
    spreads: Mapping[str, Callable[[Floats], Noise]] = {}


class Rows:
    """A product's rows, each the dot product of a follower f and a leader g, over the regions' unknowns."""

    def __init__(
        self, tie: Product, shape: Shape, forms: Sequence[Form], follower: int, means: Sequence[Floats]
    ) -> None:
        self.shape, self.size, self.width = shape, math.prod(shape), tie.sides[0].shape[-1]
        order = follower, 1 - follower
        self.matrices = [lowered(tie.sides[n], forms[n]).matrix for n in order]
        self.places = [self.vectors(np.arange(tie.sides[n].size).reshape(tie.sides[n].shape)) for n in order]
        self.f, self.g = (self.vectors(means[n]) for n in order)
        self.by_followers = self.dotted(0, self.g)

    def scalars(self, values: Any) -> Floats:
        return np.broadcast_to(values, self.shape).reshape(self.size, 1)

    def vectors(self, values: Any) -> Any:
        return np.broadcast_to(values, (*self.shape, self.width)).reshape(self.size, self.width)

    def dotted(self, factor: int, vectors: Floats) -> Matrix:
        """How each row's dot product of a factor with its vector changes with the unknowns."""
        parts = vectors.ravel(), self.places[factor].ravel(), np.arange(self.size + 1) * self.width
        return sparse.csr_array(parts, shape=(self.size, self.matrices[factor].shape[0])) @ self.matrices[factor]

    def paired(self, weights: Floats) -> Matrix:
        """The mixed second derivatives of the weighted sum of the rows."""
        entries = np.repeat(weights, self.width), (self.places[0].ravel(), self.places[1].ravel())
        pairs = sparse.coo_array(entries, shape=[matrix.shape[0] for matrix in self.matrices])
        return self.matrices[0].T @ (pairs.tocsr() @ self.matrices[1])

    def at(self, factor: int, values: Floats) -> Floats:
        """How far a factor moves with these steps of the unknowns."""
        return (self.matrices[factor] @ values)[self.places[factor]]


class Curvature(Rows):
    """Minus the second derivatives of a product's expected log weight, other than those within a cut belief.

    The leaders are the unknowns of their region, and then the logs of the `parameters`.
    """

    def __init__(self, link: Link, forms: Sequence[Form], follower: int, parameters: Mapping[str, Shape]) -> None:
        tie, scale, means = link.tie, precision_of(link.noise), [mean for mean, _ in link.factors]
        precision, pull = np.maximum(link.summary[0], 0) * scale, link.summary[1] * scale
        super().__init__(tie, np.broadcast_shapes(tie.shape, pull.shape), forms, follower, means)
        self.doubt = self.vectors(np.matvec(link.factors[follower][1], means[1 - follower]))  # cov(f) g
        self.precision, self.third, self.fourth = map(self.scalars, (precision, *link.bends))
        self.slope = self.scalars(pull) - self.precision * np.vecdot(self.f, self.g)[:, None]
        powers = [self._powers(link.spreads.get(name), shape) for name, shape in parameters.items()]
        self.powers = sparse.hstack([sparse.csr_array((self.size, 0)), *powers], format="csr")

    def _powers(self, spread: Callable[[Floats], Noise] | None, shape: Shape) -> Matrix:
        """The power of each element of a parameter in each row's precision, which is a monomial in one of them."""
        size = math.prod(shape)
        if spread is None:
            return sparse.csr_array((self.size, size))
        logs = np.arange(size).reshape(shape) / size
        base, all_raised, each_raised = (
            self.scalars(-np.log(plain(spread(np.exp(each)).spread)))[:, 0] for each in (0 * logs, 0 * logs + 1, logs)
        )
        powers = np.nan_to_num(all_raised - base)
        which = np.divide((each_raised - base) * size, powers, out=np.zeros(self.size), where=powers != 0)
        return sparse.csr_array((powers, which.round().astype(int), np.arange(self.size + 1)), shape=(self.size, size))

    def _across(self, vectors: Floats, paired: Floats | None, scaled: Floats) -> Matrix:
        own = self.by_followers.T @ self.dotted(1, vectors)
        own = own if paired is None else own + self.paired(paired)
        return sparse.hstack([own, self.by_followers.T @ self.powers.multiply(scaled)], format="csc")

    def gauss_newton(self) -> Matrix:
        """Between the followers' means and the leaders, if the product were linear and its noise known."""
        return self._across(self.precision * self.f, None, 0 * self.slope)

    def across(self) -> Matrix:
        """Between the followers' means and the leaders."""
        return self._across(self.precision * self.f - self.third * self.doubt, -self.slope, -self.slope)

    def probed(self, step: Floats) -> Matrix:
        """The derivative by each leader of the followers' precision, times a step of theirs."""
        moved = self.at(0, step)
        along = np.vecdot(moved, self.g)[:, None]
        vectors = self.precision * moved - along * (self.third * self.f + self.fourth * self.doubt)
        return self._across(vectors, self.precision * along, self.precision * along)

    def among_leaders(self) -> Floats:
        half = self.dotted(1, self.doubt).T @ self.dotted(1, -self.third * self.f - self.fourth * self.doubt / 2)
        mixed = self.dotted(1, self.precision * self.doubt - self.slope * self.f).T @ self.powers
        blocks = [[half + half.T, mixed], [mixed.T, sparse.csr_array((mixed.shape[1],) * 2)]]
        return sparse.block_array(blocks).toarray()
