"""What every Gaussian back end offers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from fgdsl.regions.gaussian.factors import Form, Port, Query
from fgdsl.rules.messages import Marginal, Moments, Site

Sites = Mapping[Port, Site]


class Improper(Exception):
    """The region with these sites has no finite normaliser. A loop may retreat and try milder sites."""


class Belief(Protocol):
    """A region's posterior under one set of sites."""

    @property
    def log_normaliser(self) -> float:
        """The log integral of all definitions, observations and sites. A site's u includes the port's offset."""

    def cavity(self, port: Port) -> Moments:
        """The belief in each projection without its own site. An improper one has a negative or infinite variance."""

    def marginal(self, query: Query) -> Marginal:
        """The belief in one of the form's queries."""


class Solver(Protocol):
    """A back end bound to one form. It holds orderings and indices, and is reused over iterations."""

    name: str
    exact: bool
    cost: float  # flops of one solve

    def solve(self, sites: Sites) -> Belief:
        """Raises `Improper`, or `InferenceError` for noiseless observations that contradict each other."""

    def renewed(self, form: Form) -> Solver | None:
        """A solver for a form with other numbers, which keeps what does not depend on them. None if that cannot be."""
