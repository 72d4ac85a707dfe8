"""Joint draws of the unknowns that were fitted, and beliefs from draws."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from fgdsl.arrays import Array, Floats
from fgdsl.rules.predict import Estimate
from fgdsl.runtime.forward import Drawn, Draws
from fgdsl.runtime.options import Options
from fgdsl.runtime.results import Discrete, Posterior, Real

MOST_DRAWS, FEWEST_DRAWS, BUDGET = 1 << 16, 1 << 9, 1 << 22


def joint(posterior: Posterior, count: int, rng: np.random.Generator) -> dict[str, Array]:
    """Of the whole variables that its regions hold, as values or state numbers. A mixture's part is drawn first."""
    if not posterior.parts:
        drawn = {
            name: values
            for plan, run in posterior.regions
            for name, values in _of_region(plan, run, count, rng).items()
        }
        for response in filter(None, (getattr(run, "response", None) for _, run in posterior.regions)):
            response.correlate(drawn, count, rng)
        return drawn
    weights, parts = posterior.parts
    chosen, found = rng.choice(len(parts), count, p=weights), dict[str, Array]()
    for number in np.unique(chosen):
        size, part = int(np.sum(chosen == number)), parts[number]
        codes = {name: own[None] for name, own in part.codes.items()}
        for name, values in (joint(part, size, rng) | codes).items():
            found.setdefault(name, np.empty((count, *values.shape[1:]), values.dtype))[chosen == number] = values
    for name in posterior.gridded:  # the rest was drawn at the node, and may be far too narrow to fit any other value
        found[name] = np.array([part[name].mean for part in parts])[chosen]
    return found


def between_nodes(
    posterior: Posterior, needed: Collection[str], count: int, rng: np.random.Generator
) -> dict[str, Array]:
    """Continuous draws of a scalar on a grid, if no other fitted variable is needed."""
    lone = [name for name in posterior.gridded if {name} == set(needed)]
    return {name: posterior[name].estimate.quantile(rng.random(count)) for name in lone}


def _of_region(plan: Any, run: Any, count: int, rng: np.random.Generator) -> dict[str, Array]:
    from fgdsl.regions import gaussian
    from fgdsl.regions.gaussian.draws import Sampler

    if not isinstance(plan, gaussian.Plan):
        return run.sample(count, rng)
    if not plan.exact:
        return {}
    return Sampler(plan, {port: run.site(port) for port in plan.ports}).sample(count, rng)


def alone(belief: Real | Discrete, count: int, rng: np.random.Generator) -> Array:
    """Draws that ignore all other variables."""
    each = iter(lambda: [belief.draw_codes(rng) if isinstance(belief, Discrete) else belief.draw(rng)], None)
    return np.array([drawn for (drawn,) in islice(each, count)]).reshape(count, *belief.shape)


def following(
    posterior: Posterior, parents: Collection[str], shapes: Sequence[tuple[int, ...]], options: Options
) -> Draws:
    """Draws of these fitted variables, for others to follow. There are as many as arrays of these shapes allow."""
    count = min(max(BUDGET >> sum(map(math.prod, shapes)).bit_length(), FEWEST_DRAWS), MOST_DRAWS)
    rng = np.random.default_rng(options.rng)
    if posterior.draws:
        given = {name: posterior.coded_draws(name) for name in parents}
        return Draws(min(map(len, given.values()), default=count), rng, given, posterior.params)
    given = between_nodes(posterior, parents, count, rng) or (joint(posterior, count, rng) if parents else {})
    given |= {name: alone(posterior[name], count, rng) for name in parents if name not in given}
    return Draws(count, rng, given, posterior.params)


def extended(posterior: Posterior, drawn: Mapping[str, Drawn], query: Sequence[str]) -> Posterior:
    """With beliefs from these draws, and only what the query names."""
    beliefs = posterior.answers | {name: belief_from(each) for name, each in drawn.items()}
    posterior.answers = {name: beliefs[name] for name in query}
    count = len(next(iter(drawn.values())).values)
    posterior.approximations.append(f"{', '.join(drawn)}: from {count:,} draws that follow the fit.")
    return posterior


def belief_from(drawn: Drawn) -> Real | Discrete:
    values = drawn.values
    if drawn.states is not None:
        probs = np.stack([(values == code).mean(axis=0) for code in range(len(drawn.states))], axis=-1)
        return Discrete(probs, drawn.states, drawn.along)
    mean = values[0] + (values - values[0]).mean(axis=0)

    def cov() -> Floats:
        return np.einsum("n...i,n...j->...ij", values - mean, values - mean) / len(values)

    var = np.mean((values - mean) ** 2, axis=0)
    estimate = Estimate(
        mean, var, cov, lambda rng: rng.choice(values), lambda share: np.quantile(values, share, axis=0)
    )
    return Real(estimate, drawn.along, drawn.vector)
