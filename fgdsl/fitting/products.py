"""Ties whose mean multiplies the unknowns of two Gaussian regions."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fgdsl.arrays import Floats, Shape, contracted
from fgdsl.fitting.ties import Message, Summary, Tie, precision_of
from fgdsl.regions import gaussian
from fgdsl.regions.gaussian.linear import Linear, as_linear
from fgdsl.rules import plates
from fgdsl.rules.messages import Marginal
from fgdsl.rules.normal import Noise

VectorMoments = tuple[Floats, Floats]  # means and covariances


@dataclass(frozen=True, eq=False)
class Bilinear(NDArrayOperatorsMixin):
    """`linear` plus the dot product of each pair. Wrap one factor in it, and numpy's operations build the rest."""

    linear: Linear
    pairs: tuple[tuple[Linear, Linear], ...] = ()

    @property
    def shape(self) -> Shape:
        return self.linear.shape

    def broadcast(self, shape: Shape) -> Bilinear:
        linear = self.linear.broadcast(shape)
        return Bilinear(
            linear, tuple((u.broadcast((*linear.shape, 1)), v.broadcast((*linear.shape, 1))) for u, v in self.pairs)
        )

    def __getitem__(self, key: Any) -> Bilinear:
        inner = (*(key if isinstance(key, tuple) else (key,)), slice(None))
        return Bilinear(self.linear[key], tuple((u[inner], v[inner]) for u, v in self.pairs))

    def swapaxes(self, one: int, other: int) -> Bilinear:
        axes = one % len(self.shape), other % len(self.shape)
        return Bilinear(
            self.linear.swapaxes(*axes), tuple((u.swapaxes(*axes), v.swapaxes(*axes)) for u, v in self.pairs)
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        left, right = inputs[0], inputs[-1]
        match ufunc.__name__:
            case "add":
                left, right = (x if isinstance(x, Bilinear) else Bilinear(as_linear(x)) for x in inputs)
                return Bilinear(left.linear + right.linear, left.pairs + right.pairs).broadcast(())
            case "subtract":
                return left + -1.0 * right
            case "negative" | "divide":
                return left * (-1.0 if len(inputs) == 1 else np.divide(1.0, right))
            case "multiply":
                return self._times(right if left is self else left)
            case "vecdot":
                return (left * right)._summed()
            case "matvec":
                return np.vecdot(left, right[..., None, :])
            case "vecmat":
                return np.vecdot(left[..., None, :], right.swapaxes(-1, -2))
        return np.vecdot(left[..., :, None, :], right.swapaxes(-1, -2)[..., None, :, :])

    def _times(self, other: Any) -> Bilinear:
        if isinstance(other, Linear):
            zero = as_linear(0.0).broadcast(np.broadcast_shapes(self.shape, other.shape))
            return Bilinear(zero, ((self.linear[..., None], other[..., None]),)).broadcast(())
        scale = np.asarray(other, dtype=float)
        ordered = (sorted(pair, key=lambda side: side.compact().size) for pair in self.pairs)
        return Bilinear(self.linear * scale, tuple((u, v * scale[..., None]) for u, v in ordered)).broadcast(())

    def _summed(self) -> Bilinear:
        def merged(side: Linear) -> Linear:
            return side[(..., *np.indices(side.shape[-2:]).reshape(2, -1))]

        linear: Any = self.linear
        return Bilinear(
            np.vecdot(linear, np.ones(self.shape[-1])),
            tuple((merged(u), merged(v)) for u, v in self.pairs),
        )


class Product(Tie):
    """mean = offset + dot(sides[0], sides[1]). The variables named in `second` make up the latter."""

    def __init__(self, mean: Bilinear | Linear, second: Collection[str], axes: int = 0) -> None:
        mean = mean if isinstance(mean, Bilinear) else Bilinear(mean)
        self.shape, self.axes, self.full, self.offset = mean.shape, axes, False, mean.linear.offset
        pairs = [sorted(pair, key=lambda side: side.terms[0].variable.name in second) for pair in mean.pairs]
        self.multiplied = [[{term.variable.name for term in side.terms} for side in pair] for pair in pairs]
        self.added = {term.variable.name for term in mean.linear.terms}
        for number in range(2):
            terms = tuple(term for term in mean.linear.terms if (term.variable.name in second) == number)
            own = Linear(mean.shape, terms, self.offset).without_offset()[..., None]
            pairs += [[own, as_linear(np.ones(1))][:: -1 if number else 1]] * bool(terms)
        self.sides = [
            plates.join(*(pair[n].compact(1) for pair in pairs)).broadcast((1,) * (len(self.shape) + 1))
            for n in range(2)
        ]
        self.queries = [gaussian.query(side, vector=True) for side in self.sides]

    def guess(self, values: Any) -> VectorMoments:
        """The second side, if `values(variable)` were certain."""
        mean = self.sides[1].at(values)
        return mean, np.zeros(mean.shape + mean.shape[-1:])

    def summary(self, value: Any, noise: Noise, weights: Any = 1.0) -> Summary:
        weights, target = self.weighted(value, weights)
        return weights, weights * target

    def message_to(self, side: int, summary: Summary, noise: Noise, other: VectorMoments) -> Message:
        (mean, cov), own, scale = other, self.sides[side], precision_of(noise)
        weights, totals = np.maximum(summary[0], 0) * scale, summary[1] * scale
        full, length = np.broadcast_shapes(self.shape, totals.shape), own.shape[-1]
        squares = cov + mean[..., None] * mean[..., None, :]
        precision = contracted(weights[..., None, None], squares, (*full, length, length), (*own.shape, length))
        pull = contracted(totals[..., None], mean, (*full, length), own.shape)
        return Message.pulled(own, pull, precision)

    def joined(self, first: Marginal, second: Marginal) -> Marginal:
        """The moments of the dot product of two independent vectors."""
        squares = [side.mean[..., None] * side.mean[..., None, :] for side in (first, second)]
        full = np.broadcast_shapes(squares[0].shape, squares[1].shape)
        shape = (*full[:-2], 1, 1)
        var = contracted(first.cov(), second.cov() + squares[1], full, shape) + contracted(
            squares[0], second.cov(), full, shape
        )
        mean = contracted(first.mean, second.mean, full[:-1], shape[:-1])
        return Marginal(mean[..., 0], var[..., 0, 0], lambda: None)  # type: ignore[arg-type, return-value]


def moments(belief: Marginal) -> VectorMoments:
    return belief.mean, belief.cov()
