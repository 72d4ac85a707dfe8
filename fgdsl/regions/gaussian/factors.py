"""The factors of a linear-Gaussian region, and the form in which back ends see them."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from fgdsl.arrays import Array, Floats, Integers, Mask, broadcast
from fgdsl.caching import cached_property
from fgdsl.regions.gaussian.linear import Linear, Variable, as_linear
from fgdsl.rules.normal import Noise


@dataclass(frozen=True, eq=False)
class Definition:
    """target = mean + noise. The target is a plain subscript of one variable, and definitions form no cycle."""

    target: Linear
    mean: Linear  # of the target's shape
    noise: Noise


@dataclass(frozen=True, eq=False)
class Observation:
    """value = mean + noise, wherever the value is not NaN. With no noise it is a Dirac delta of their difference."""

    value: Floats
    mean: Linear  # of the value's shape
    noise: Noise
    label: str  # names it in errors
    time: Integers | None  # when each entry is seen, for filtering; by default the latest time of its unknowns


@dataclass(frozen=True, eq=False)
class Port:
    """Scalar projections, each of which carries a site. Messages hold one row per projection, in C order."""

    projection: Linear
    label: str
    time: Integers | None


@dataclass(frozen=True, eq=False)
class Query:
    """Projections whose marginal will be asked for. `vector` says that the covariance along the last axis may be.

    With `noise_of`, they are that definition's mean less its target. A back end may then have a quicker way, whose
    variances are accurate only beside the noise's own.
    """

    projection: Linear
    vector: bool
    noise_of: Definition | None = None


@dataclass(frozen=True, eq=False)
class Potential:
    """The fixed factor exp(weighted_mean·u − precision·u²/2) on each projection u. Back ends never see one."""

    projection: Linear
    precision: Floats  # of any sign; it and `weighted_mean` have one shape, which broadcasts to the projection's
    weighted_mean: Floats
    time: Integers | None


Factor = Definition | Observation | Port | Query


def projection_of(factor: Factor | Potential) -> Linear:
    """What it reads."""
    return factor.mean if isinstance(factor, (Definition, Observation)) else factor.projection


@dataclass(frozen=True, eq=False)
class Form:
    """A whole region. Its unknowns are numbered variable after variable, each in C order."""

    variables: tuple[Variable, ...]
    definitions: tuple[Definition, ...]
    observations: tuple[Observation, ...]
    ports: tuple[Port, ...]
    queries: tuple[Query, ...]

    @cached_property
    def starts(self) -> dict[Variable, int]:
        """The number of each variable's first unknown."""
        return dict(zip(self.variables, accumulate((v.size for v in self.variables), initial=0), strict=False))

    @cached_property
    def size(self) -> int:
        return sum(variable.size for variable in self.variables)

    @property
    def normals(self) -> tuple[Definition | Observation, ...]:
        return self.definitions + self.observations

    @property
    def factors(self) -> tuple[Factor, ...]:
        return self.normals + self.ports + self.queries

    @property
    def weighed(self) -> list[Linear]:
        """What the factors read, queries aside."""
        return [projection_of(factor) for factor in self.normals + self.ports]

    @property
    def has_flat(self) -> bool:
        return any(variable.flat for variable in self.variables)

    @property
    def names(self) -> str:
        return ", ".join(variable.name for variable in self.variables)

    def targets(self, definition: Definition) -> Integers:
        """The numbers of the unknowns that it defines."""
        ((variable, _, positions),) = definition.target.terms
        return broadcast(positions[..., 0], definition.target.shape).ravel() + self.starts[variable]

    def flat_unknowns(self) -> Mask:
        """The elements of flat variables that have no definition."""
        flat = np.array([v.flat for v in self.variables], bool).repeat([v.size for v in self.variables])
        for definition in self.definitions:
            flat[self.targets(definition)] = False
        return flat


def define(target: Linear, mean: Linear | Array | float, noise: Noise) -> Definition:
    return Definition(target, as_linear(mean).broadcast(target.shape), noise)


def observe(
    value: Array | float, mean: Linear | Array | float, noise: Noise, label: str, time: Integers | None = None
) -> Observation:
    mean = as_linear(mean).broadcast(np.shape(value))
    return Observation(broadcast(np.asarray(value, dtype=float), mean.shape), mean, noise, label, time)


def port(projection: Linear, label: str, time: Integers | None = None) -> Port:
    return Port(projection, label, time)


def query(projection: Linear, vector: bool = False, noise_of: Definition | None = None) -> Query:
    return Query(projection, vector, noise_of)


def potential(
    projection: Linear, precision: Array | float, weighted_mean: Array | float, time: Integers | None = None
) -> Potential:
    precision, weighted_mean = np.broadcast_arrays(np.asarray(precision, float), np.asarray(weighted_mean, float))
    return Potential(projection.broadcast(precision.shape), precision, weighted_mean, time)
