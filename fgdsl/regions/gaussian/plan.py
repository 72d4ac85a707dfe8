"""A region's factors, gathered into a form and bound to the back end that suits it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np

from fgdsl.arrays import broadcast
from fgdsl.errors import InferenceError
from fgdsl.regions.gaussian.belief import Belief, Improper, Sites
from fgdsl.regions.gaussian.blas import blas_threads
from fgdsl.regions.gaussian.choice import choose
from fgdsl.regions.gaussian.dense.score import Score, score
from fgdsl.regions.gaussian.dense.solver import DenseBelief
from fgdsl.regions.gaussian.factors import (
    Definition,
    Form,
    Observation,
    Port,
    Potential,
    Query,
    observe,
    port,
    projection_of,
)
from fgdsl.rules import normal
from fgdsl.rules.messages import Marginal, Moments, Site

Part = Definition | Observation | Potential | Port | Query

FAR_PEAK = 1e6  # a potential whose log peak is higher would cancel against its own constant as an observation
FAINT = 1e-150  # a smaller precision is an underflow, whose variance would overflow


class Limits(Protocol):
    @property
    def tol(self) -> float: ...
    @property
    def max_iterations(self) -> int: ...


class Plan:
    """`ports` await sites from a loop. The form's other ports carry `fixed_sites`."""

    def __init__(
        self, parts: Sequence[Part], factorize: Collection[str], filtering: bool, backend: str | None, like: Plan | None
    ) -> None:
        only: dict[type, list[Any]] = {kind: [] for kind in (Definition, Observation, Potential, Port, Query)}
        for part in parts:
            only[type(part)].append(part)
        self.ports: tuple[Port, ...] = tuple(only[Port])
        self.log_constant = 0.0
        self.fixed_sites: dict[Port, Site] = {}
        observations = only[Observation] + [each for potential in only[Potential] for each in self._lower(potential)]
        targets = [definition.target for definition in only[Definition]]
        variables = {term.variable: None for linear in (*targets, *map(projection_of, parts)) for term in linear.terms}
        self.form = Form(
            tuple(variables),
            tuple(only[Definition]),
            tuple(observations),
            (*self.ports, *self.fixed_sites),
            tuple(only[Query]),
        )
        self.solver: Any = like.solver.renewed(self.form) if like else None
        self._reason: str = like._reason if like else ""
        if self.solver is None:
            self.solver, self._reason = choose(self.form, factorize, filtering, backend)

    @property
    def exact(self) -> bool:
        """Whether the Gaussian part is solved exactly. Sites from a loop are approximations besides."""
        return bool(self.solver.exact)

    @property
    def summary(self) -> str:
        detail = getattr(self.solver, "detail", f"{self.form.size:,} unknowns")
        return f"{self.solver.name} back end ({detail}), {self._reason}"

    @property
    def approximations(self) -> list[str]:
        return [] if self.exact else [self.solver.approximation]

    @property
    def has_flat(self) -> bool:
        return self.form.has_flat

    def solve(self, limits: Limits | None = None) -> Solution:
        """The posterior of a plan without ports."""
        if limits is not None:
            self.obey(limits)
        empty = {each: Site(*np.zeros((2, each.projection.size))) for each in self.ports}
        try:
            with self.threads():
                return Solution(self, self.solver.solve(empty | self.fixed_sites))
        except Improper:
            raise self.improper() from None

    def obey(self, limits: Limits) -> None:
        """Pass the limits on to a back end that iterates."""
        if not self.exact:
            self.solver.tol, self.solver.max_iterations = limits.tol, limits.max_iterations

    def given(self, sites: Sites) -> Belief:
        """The back end's belief under a site for each of `ports`. Raises `Improper`."""
        return self.solver.solve({**sites, **self.fixed_sites})

    def threads(self) -> AbstractContextManager[Any]:
        if self.solver.name == "chain" and not self.ports:  # then only kernels run
            return nullcontext()
        return blas_threads(self.solver.cost, self.form.size * (self.solver.name == "dense"))

    def improper(self) -> InferenceError:
        flat = ", ".join(variable.name for variable in self.form.variables if variable.flat)
        if flat:
            return InferenceError(
                f"the posterior of {flat} is improper: the data leave it unbounded, so give it a prior"
            )
        names = self.form.names
        return InferenceError(f"the posterior of {names} is improper: its factors grow faster than its prior falls")

    def _lower(self, potential: Potential) -> Iterator[Observation]:
        """Rows with a peak become observations of it. The others keep their factor as a fixed site."""
        projection, precision, weighted_mean = potential.projection, potential.precision, potential.weighted_mean
        faint = (np.abs(precision) < FAINT) & (weighted_mean**2 <= FAR_PEAK * FAINT)
        peaked = (weighted_mean**2 < FAR_PEAK * precision) & ~faint
        if peaked.any():
            var = np.divide(1, precision, out=np.ones(peaked.shape), where=peaked)
            peak = np.where(peaked, weighted_mean * var, np.nan)
            heights = np.sum(np.log(2 * math.pi * var) + weighted_mean * peak, where=peaked) / 2
            self.log_constant += float(heights) * projection.size / peaked.size
            yield observe(peak, projection, normal.variance(var), "factor", potential.time)
        rest = np.where(peaked | faint, 0.0, (precision, weighted_mean))
        if rest.any():
            site = Site(*(broadcast(part, projection.shape).ravel() for part in rest))
            self.fixed_sites[port(projection, "factor", potential.time)] = site


class Solution:
    """A belief as generated code and results see it: its normaliser counts the plan's constant too."""

    def __init__(self, plan: Plan, belief: Belief) -> None:
        self._plan, self._belief = plan, belief
        self.approximations = plan.approximations
        self.log_normaliser = self.log_evidence = belief.log_normaliser + plan.log_constant
        self.converged = bool(getattr(belief, "converged", True))
        self.iterations = int(getattr(belief, "iterations", 0))

    def marginal(self, query: Query) -> Marginal:
        with self._plan.threads():
            return self._belief.marginal(query)

    def cavity(self, port: Port) -> Moments:
        with self._plan.threads():
            return self._belief.cavity(port)

    def score(self, definition: Definition) -> Score | None:
        """The derivatives of the log normaliser by the definition's mean, where the back end has them."""
        with self._plan.threads():
            return score(self._belief, definition) if isinstance(self._belief, DenseBelief) else None


def plan(
    *parts: Part,
    factorize: Collection[str] = (),
    filtering: bool = False,
    backend: str | None = None,
    memory: dict[str, Plan] | None = None,
) -> Plan:
    """`backend` forces "dense", "chain", "sparse" or "factorised"; by default the cheapest exact one is chosen.

    `memory` carries the back end and its orderings from one plan to the next of the same structure.
    """
    memory = {} if memory is None else memory
    memory["plan"] = Plan(parts, factorize, filtering, backend, memory.get("plan"))
    return memory["plan"]
