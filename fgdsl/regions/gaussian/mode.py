"""The weight of a Gaussian model at its most probable point, which is its mean."""

from __future__ import annotations

from collections.abc import Mapping

from fgdsl.arrays import Floats
from fgdsl.regions.gaussian.belief import Belief
from fgdsl.regions.gaussian.independent import log_peak, precision_of, residuals
from fgdsl.regions.gaussian.linear import Variable, as_linear
from fgdsl.regions.gaussian.plan import Plan
from fgdsl.rules.normal import Noise


def means(plan: Plan, belief: Belief) -> dict[Variable, Floats]:
    """The plan's first queries are its whole variables."""
    queries = plan.form.queries[: len(plan.form.variables)]
    return {query.projection.terms[0].variable: belief.marginal(query).mean for query in queries}


def log_joint(plan: Plan, belief: Belief) -> float:
    return log_weight_at(plan, means(plan, belief))


def log_weight_at(plan: Plan, values: Mapping[Variable, Floats]) -> float:
    """The log weight of the definitions, observations and potentials. A relation without noise weighs 1."""
    mode = values.__getitem__
    total = plan.log_constant
    for definition in plan.form.definitions:
        total += _log_density(definition.target.at(mode), definition.mean.at(mode), definition.noise)
    for observation in plan.form.observations:
        total += _log_density(observation.value, observation.mean.at(mode), observation.noise)
    for port, site in plan.fixed_sites.items():
        u = port.projection.at(mode).ravel()
        total += float(u @ (site.weighted_mean - site.precision * u / 2))
    return total


def _log_density(value: Floats, mean: Floats, noise: Noise) -> float:
    error, var = residuals(value, as_linear(mean), noise)
    return log_peak(var, error.size) - float((error.offset**2 * precision_of(var)).sum()) / 2
