"""What the partitions say of a Gaussian region's shared unknowns x: one Gaussian site each.

Sites are held in the units ξ in which the hub's belief is standard normal. A partition's own belief is close to that,
so dividing the two loses no accuracy, whatever the scales of x, and under a singular prior too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import Floats, Integers
from fgdsl.errors import InferenceError
from fgdsl.regions import gaussian
from fgdsl.regions.gaussian.choice import choose
from fgdsl.regions.gaussian.dense.rows import Design
from fgdsl.regions.gaussian.linear import Linear, Term

MOST_SHARED = 1000  # real unknowns in one region
WEAK = 1e-12  # the precision that stands in for the rows before any is seen
UNHELD = 1e-9  # a smaller share of a precision is none
RESOLVED = 1e-14  # a smaller share of the largest eigenvalue is rounding


class Site(NamedTuple):
    """exp(shift·ξ − ξᵀ·precision·ξ/2), perhaps for each partition along a first axis."""

    precision: Floats
    shift: Floats


class Joint(NamedTuple):
    """The hub's belief: x = mean + root @ noise."""

    mean: Floats
    root: Floats
    ports: Sequence[int]  # the numbers of those that belong to no row, and so to every partition
    improper: InferenceError | None  # what to raise if nothing holds its flat unknowns


@dataclass(frozen=True)
class Sites:
    """ξ = whitener @ (x − centre), and x = centre + root @ ξ. The root is needed only for the `ports` of the hub."""

    centre: Floats
    whitener: Floats
    each: Site
    root: Any = None
    ports: Sequence[int] = ()

    @classmethod
    def weak(cls, size: int, count: int = 1) -> Sites:
        unit = np.eye(size)
        return cls(np.zeros(size), unit, Site(np.tile(WEAK * unit, (count, 1, 1)), np.zeros((count, size))))

    def total(self) -> Sites:
        return replace(self, each=Site(*(part.sum(axis=0, keepdims=True) for part in self.each)))

    def rests(self) -> list[Sites]:
        """For each partition, all the others' sites as one."""
        others = (total - own for total, own in zip(self.total().each, self.each, strict=True))
        return [replace(self, each=Site(one[None], other[None])) for one, other in zip(*others, strict=True)]

    def scaled(self, shares: Floats) -> Sites:
        """So many powers of its one site."""
        return replace(self, each=Site(*(np.multiply.outer(shares, part[0]) for part in self.each)))

    def plus(self, change: Site, share: float) -> Sites:
        return replace(self, each=Site(*(own + share * more for own, more in zip(self.each, change, strict=True))))

    def in_units_of(self, joint: Joint) -> Sites:
        mean, root, ports, _ = joint
        scales = np.linalg.norm(root, axis=1)
        scales[scales == 0] = 1
        axes, lengths, _ = np.linalg.svd(root / scales[:, None], full_matrices=False)
        axes, lengths = axes[:, (kept := lengths > RESOLVED * lengths.max(initial=0))], lengths[kept]
        root = scales[:, None] * axes * lengths
        gain, offset = self.whitener @ root, self.whitener @ (mean - self.centre)
        precision, shift = self.each
        moved = Site(gain.T @ precision @ gain, (shift - precision @ offset) @ gain)
        return Sites(mean, (axes / lengths).T / scales, moved, root if ports else None, ports)

    def is_unbounded(self, change: Site) -> bool:
        """Whether a change takes away all that holds some direction."""
        left = np.linalg.eigvalsh(np.eye(len(self.whitener)) + change.precision.sum(axis=0))
        return bool(np.abs(left).min(initial=1) < UNHELD and left.max() < 1 / UNHELD**0.5)

    def length(self, change: Site) -> float:
        """How far a change moves the belief, or any partition's, in deviations; beyond the rounding of the mean."""
        moves = (np.abs(part).max(initial=0) for own in change for part in (own, own.sum(axis=0)))
        rounding = RESOLVED * len(change.shift) * (1 + np.abs(self.whitener) @ np.abs(self.centre)).max(initial=0)
        return max(max(moves) - rounding, 0.0)


class Shared:
    """In one partition's program: `parts` bring the `rest` of the rows into the plan."""

    def __init__(self, key: str, arrays: Sequence[Linear], rest: Sites | None) -> None:
        self.key, self._variables = key, [array.terms[0].variable for array in arrays]
        self._starts = list(accumulate((variable.size for variable in self._variables), initial=0))
        if self._starts[-1] > MOST_SHARED:
            raise InferenceError(
                f"the partitions would share {self._starts[-1]:,} real unknowns ({self._names}), "
                f"and can share {MOST_SHARED:,}; pass the data in memory"
            )
        self._rest = rest = rest or Sites.weak(self._starts[-1])
        precisions, axes = np.linalg.eigh(rest.each.precision[0])
        self._query = gaussian.query(self._linear(rest.whitener, rest.centre), vector=True)
        along_axes = self._linear(axes.T @ rest.whitener, rest.centre)
        self.parts = gaussian.potential(along_axes, precisions, rest.each.shift[0] @ axes), self._query

    @property
    def _names(self) -> str:
        return ", ".join(variable.name for variable in self._variables)

    def _linear(self, matrix: Floats, centre: Floats) -> Linear:
        blocks = zip(self._variables, np.split(matrix, self._starts[1:-1], axis=1), strict=True)
        terms = tuple(Term(variable, block, np.arange(variable.size)[None]) for variable, block in blocks)
        return Linear((len(matrix),), terms, -matrix @ centre)

    def change(self, plan: gaussian.Plan, run: Any) -> Site:
        """The belief here, over the hub's, and without the sites of the ports that every partition has."""
        belief = getattr(run, "belief", run).marginal(self._query)
        if (cov := belief.cov()) is None:
            raise InferenceError(f"the covariance of {self._names} is too costly here; make the partitions smaller")
        variances, axes = np.linalg.eigh(cov)
        precision = axes / variances.clip(RESOLVED * variances.max(initial=0)) @ axes.T
        shift = precision @ belief.mean
        for port in (plan.ports[number] for number in self._rest.ports):
            rows, site = Design(port.projection, plan.form).block(slice(None)), run.site(port)
            matrix = rows.matrix(plan.form.size)[:, self._numbers(plan)]
            centres = matrix @ self._rest.centre + rows.at(np.zeros(plan.form.size))
            loadings = matrix @ self._rest.root
            precision -= loadings.T * site.precision @ loadings
            shift -= (site.weighted_mean - site.precision * centres) @ loadings
        return Site(precision - np.eye(len(cov)), shift)

    def joint(self, plan: gaussian.Plan, run: Any) -> Joint:
        """At the hub."""
        sites = {port: run.site(port) for port in plan.ports} | plan.fixed_sites
        joint, own = choose(plan.form, (), False, "dense")[0].solve(sites).joint, self._numbers(plan)
        common = [number for number, port in enumerate(plan.ports) if port.projection.size]
        return Joint(joint.mean[own], joint.root[own], common, plan.improper() if plan.has_flat else None)

    def _numbers(self, plan: gaussian.Plan) -> Integers:
        return np.concatenate([plan.form.starts[variable] + np.arange(variable.size) for variable in self._variables])
