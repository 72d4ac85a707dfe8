"""Beliefs in predicted elements, and their assembly with observed ones into whole variables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from fgdsl.arrays import Array, Floats, Integers, Shape
from fgdsl.rules import normal
from fgdsl.rules.distributions import Law, Normal
from fgdsl.rules.messages import Marginal, Moments


class Estimate(NamedTuple):
    """A belief that need not be Gaussian. `draw` gives one draw for each element; without it, they are Gaussian."""

    mean: Floats
    var: Floats
    cov: Callable[[], Floats | None]
    draw: Callable[[Generator], Array] | None = None
    quantile: Callable[[float], Floats] | None = None


def _filled(values: Any, shape: Shape) -> Floats:
    return np.broadcast_to(values, shape).astype(float)


def known(value: Any, shape: Shape) -> Marginal:
    return Marginal(_filled(value, shape), np.zeros(shape), lambda: np.zeros(shape + shape[-1:]))


def folded(
    moments: Moments, shape: Shape, exact: Floats | None = None, quantile: Callable[[Any], Floats] | None = None
) -> Estimate:
    """Rows as a variable. Where `exact` is not NaN, it is the value."""
    mean, var = moments
    if exact is not None:
        mean, var = np.where(np.isnan(exact), mean, exact), np.where(np.isnan(exact), var, 0.0)
    if quantile is None:
        return Estimate(mean.reshape(shape), var.reshape(shape), lambda: None)

    def at(share: Any) -> Floats:
        return np.where(var > 0, quantile(share), mean).reshape(shape)

    return Estimate(mean.reshape(shape), var.reshape(shape), lambda: None, lambda rng: at(rng.random(len(mean))), at)


def estimate(law: Law, shape: Shape) -> Estimate:
    def cov() -> Floats | None:
        matrices = law.covariance()
        return None if matrices is None else _filled(matrices, shape + shape[-1:])

    mean, var = law.moments()
    return Estimate(_filled(mean, shape), _filled(var, shape), cov, lambda rng: law.draw(rng, shape))


def given(law: Normal, seen: Floats) -> Normal:
    """A Normal vector, given its entries that are not NaN."""
    if not law.noise.full:
        return law
    belief = normal.forward(known(law.mean, np.broadcast_shapes(np.shape(law.mean), seen.shape)), law.noise, seen)
    return Normal(belief.mean, normal.covariance(belief.cov()), law.axes)


def chances(law: Law, states: Array, shape: Shape) -> Floats:
    """The probability of each state, along a last axis."""
    probabilities = np.empty((*shape, len(states)))
    for number, state in enumerate(states):
        probabilities[..., number] = np.exp(law.log_density(state))
    return probabilities


def values(law: Law, shape: Shape) -> tuple[Floats, Array]:
    """The probabilities of all values that the law can take, and those values."""
    states = law.support().astype(np.intp)
    return chances(law, states, shape), states


def assemble_chances(shape: Shape, states: int, seen: Integers | None, *pieces: tuple[Any, Floats]) -> Floats:
    """Observed states are certain. Each piece holds the subscripts of some elements, and their probabilities."""
    probabilities = np.zeros((*shape, states))
    for key, piece in pieces:
        probabilities[key] = piece
    if seen is not None:
        rows, codes = probabilities.reshape(-1, states), seen.ravel()
        known = np.flatnonzero(codes >= 0)
        if len(known) + sum(piece.size for _, piece in pieces) // states > len(codes):  # a piece covers some of them
            rows[known] = 0
        rows[known, codes[known]] = 1
    return probabilities


def assemble_values(shape: Shape, seen: Floats | None, piece: tuple[Any, tuple[Floats, Array]]) -> tuple[Floats, Array]:
    key, (probabilities, own) = piece
    states = own if seen is None else np.union1d(own, seen[~np.isnan(seen)]).astype(np.intp)
    codes = None if seen is None else np.where(np.isnan(seen), -1, np.searchsorted(states, seen))
    return assemble_chances(shape, len(states), codes, (key, probabilities @ (own[:, None] == states))), states


def assemble_estimate(shape: Shape, seen: Array | None, *pieces: tuple[Any, Marginal | Estimate]) -> Estimate:
    """Observed entries are certain. `seen` has NaN for a missing one, or -1 if it holds counts."""
    seen = np.full(shape, np.nan) if seen is None else np.asarray(seen)
    present = ~np.isnan(seen) if seen.dtype.kind == "f" else seen >= 0
    mean, var = np.where(present, seen, 0.0), np.zeros(shape)
    for key, piece in pieces:
        mean[key], var[key] = np.where(present[key], seen[key], piece.mean), np.where(present[key], 0.0, piece.var)

    def cov() -> Floats | None:
        matrices = np.zeros(shape + shape[-1:])
        for key, piece in pieces:
            if (part := piece.cov()) is None or part.shape != matrices[key].shape:
                return None
            matrices[key] = part
        return matrices * ~(present[..., None] | present[..., None, :])

    def draw(rng: Generator) -> Array:
        drawn = rng.normal(mean, np.sqrt(var), shape)
        for key, piece in pieces:
            if isinstance(piece, Estimate) and piece.draw:
                drawn[key] = np.where(present[key], mean[key], piece.draw(rng))
        return drawn

    return Estimate(mean, var, cov, draw if any(getattr(piece, "draw", None) for _, piece in pieces) else None)
