"""Joint draws from a Gaussian region, and the belief that is certain of one point."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.random import Generator

from fgdsl.arrays import Floats
from fgdsl.regions.gaussian.belief import Sites
from fgdsl.regions.gaussian.choice import choose
from fgdsl.regions.gaussian.factors import Form, Port, Query
from fgdsl.regions.gaussian.linear import Variable, whole
from fgdsl.regions.gaussian.plan import Plan
from fgdsl.rules.distributions import Normal
from fgdsl.rules.messages import Marginal, Moments, Site

Values = dict[Variable, Floats]


@dataclass
class AtPoint:
    values: Values
    log_evidence: float
    converged: bool = True
    iterations: int = 0
    approximations: tuple[str, ...] = ()

    def marginal(self, query: Query) -> Marginal:
        mean = query.projection.at(self.values.__getitem__)
        return Marginal(mean, np.zeros(mean.shape), lambda: np.zeros(mean.shape + mean.shape[-1:]))

    def cavity(self, port: Port) -> Moments:
        mean = port.projection.at(self.values.__getitem__).ravel()
        return Moments(mean, np.zeros(len(mean)))


class Sampler:
    """The region under some sites. Unless it is dense, their negative precisions count as 0."""

    def __init__(self, plan: Plan, sites: Sites) -> None:
        self.plan = plan
        self.form = replace(plan.form, queries=tuple(Query(whole(v), False) for v in plan.form.variables))
        self._joint = getattr(plan.given(sites), "joint", None) if plan.solver.name == "dense" else None
        self._solver: Any = None
        self.sites = {**sites, **plan.fixed_sites}
        if self._joint is None and any((site.precision < 0).any() for site in self.sites.values()):
            belief = plan.given(sites)
            self.sites = {port: _flattened(site, belief.cavity(port)) for port, site in self.sites.items()}

    def mean(self) -> Values:
        return self._split(self._joint.mean) if self._joint else self._means(self.form, self.sites)

    def draws(self, rng: Generator) -> Iterator[Values]:
        """Other back ends give the mean of a model with all its noises drawn, which is such a draw."""
        while self._joint:
            yield self._split(self._joint.mean + self._joint.root @ rng.standard_normal(self._joint.rank))
        while True:
            definitions = (
                replace(d, mean=d.mean + Normal(0.0, d.noise).draw(rng, d.mean.shape)) for d in self.form.definitions
            )
            observations = (
                replace(o, value=Normal(o.value, o.noise).draw(rng, o.mean.shape)) for o in self.form.observations
            )
            sites = {
                port: Site(precision, weighted_mean + np.sqrt(precision) * rng.standard_normal(len(precision)))
                for port, (precision, weighted_mean) in self.sites.items()
            }
            yield self._means(
                replace(self.form, definitions=tuple(definitions), observations=tuple(observations)), sites
            )

    def sample(self, count: int, rng: Generator) -> dict[str, Floats]:
        """By name, with the draws first."""
        if self._joint:
            numbers = self._joint.mean + rng.standard_normal((count, self._joint.rank)) @ self._joint.root.T
            return {variable.name: values for variable, values in self._split(numbers).items()}
        each = list(islice(self.draws(rng), count))
        return {variable.name: np.array([values[variable] for values in each]) for variable in self.form.variables}

    def _split(self, numbers: Floats) -> Values:
        return {
            v: numbers[..., start : start + v.size].reshape(numbers.shape[:-1] + v.shape)
            for v, start in self.form.starts.items()
        }

    def _means(self, form: Form, sites: Sites) -> Values:
        self._solver = (self._solver and self._solver.renewed(form)) or choose(form, (), False, None)[0]
        with self.plan.threads():
            belief = self._solver.solve(sites)
            return {v: belief.marginal(query).mean for v, query in zip(form.variables, form.queries, strict=True)}


def _flattened(site: Site, cavity: Moments) -> Site:
    """With no negative precision, and the same mean."""
    rise = np.maximum(-site.precision, 0)
    mean = (cavity.mean + cavity.var * site.weighted_mean) / (1 + site.precision * cavity.var)
    return Site(site.precision + rise, site.weighted_mean + np.where(rise > 0, rise * mean, 0.0))
