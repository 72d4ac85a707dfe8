"""The weighted mixture of several posteriors over the same variables."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.rules.predict import Estimate
from fgdsl.runtime.results import Discrete, Posterior, Real


def mixture(weights: Floats, parts: Sequence[Posterior]) -> Posterior:
    heaviest = parts[int(weights.argmax())]
    beliefs = {
        name: (_real if isinstance(belief, Real) else _discrete)(weights, [part[name] for part in parts])
        for name, belief in heaviest.items()
    }
    mixed = copy.copy(heaviest)
    mixed.answers, mixed.parts = beliefs, (weights, parts)
    mixed.converged = bool(weights @ [not part.converged for part in parts] < 1e-3)
    return mixed


def leaves(posterior: Posterior, weight: float = 1.0) -> Iterator[tuple[float, Posterior]]:
    """The parts that are no mixtures themselves, with their weights."""
    if not posterior.parts:
        yield weight, posterior
        return
    for share, part in zip(*posterior.parts, strict=True):
        yield from leaves(part, weight * share) if weight * share else ()


def _average(weights: Floats, values: Any) -> Floats:
    return np.asarray(sum(weight * value for weight, value in zip(weights, values, strict=True)))


def _real(weights: Floats, parts: Sequence[Real]) -> Real:
    mean = parts[0].mean + _average(weights, (part.mean - parts[0].mean for part in parts))
    var = _average(weights, (part.var + (part.mean - mean) ** 2 for part in parts))

    def cov() -> Floats | None:
        within: list[Any] = [part.estimate.cov() for part in parts]
        if within[0] is None:
            return None
        offsets = [part.mean - mean for part in parts]
        return _average(weights, (own + d[..., None] * d[..., None, :] for own, d in zip(within, offsets, strict=True)))

    def draw(rng: np.random.Generator) -> Floats:
        part = parts[rng.choice(len(parts), p=weights)]
        own = getattr(part.estimate, "draw", None)
        return own(rng) if own else rng.normal(part.mean, part.sd)

    return Real(Estimate(mean, var, cov, draw), parts[0].along, parts[0].vector)


def _discrete(weights: Floats, parts: Sequence[Discrete]) -> Discrete:
    states = parts[0].states
    if any(part.states != states for part in parts):
        states = sorted({state for part in parts for state in part.states})
    probs = np.zeros((*parts[0].shape, len(states)))
    for weight, part in zip(weights, parts, strict=True):
        probs[..., [states.index(state) for state in part.states]] += weight * part.probs
    return Discrete(probs, states, parts[0].along)
