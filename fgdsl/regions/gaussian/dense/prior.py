"""The joint Gaussian of a form's definitions, and its restriction to noiseless observations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from fgdsl.arrays import EPSILON, Floats, Integers, Mask, Shape, broadcast, origins
from fgdsl.errors import InferenceError
from fgdsl.regions.gaussian.dense.joint import LOG_TWO_PI, Joint
from fgdsl.regions.gaussian.dense.rows import Design
from fgdsl.regions.gaussian.factors import Definition, Form
from fgdsl.rules.normal import Noise

CANCELLED = 1e-13  # a sum this small beside its terms is zero
AGREEMENT = 1e-9  # of redundant observations, relative to the numbers in them
ELIGIBLE = 1e-3  # a row may be the next pivot if it is this large beside the largest


class Prior(NamedTuple):
    joint: Joint
    hidden: Floats  # for each unknown, the deviation that the rounding of singular covariances could hide


def prior(form: Form) -> Prior:
    size = form.size
    columns, flat = np.zeros((size, size + 2)), 0  # the mean, the hidden deviation, and the root
    if form.has_flat:
        (undefined,) = form.flat_unknowns().nonzero()
        flat = len(undefined)
        columns[undefined, np.arange(2, 2 + flat)] = 1
    used = 2 + flat
    for definition in form.definitions:
        target = form.targets(definition)
        columns[target, 0] = broadcast(definition.mean.offset, definition.target.shape).ravel()
        used = _add_noise(columns, used, target, definition.noise, definition.target.shape)
    columns = _propagated(columns[:, :used], form)
    root = np.ascontiguousarray(columns[:, 2:])
    diagonal = root.shape == (size, size) and np.count_nonzero(root) == np.count_nonzero(root.diagonal())
    joint = Joint(columns[:, 0].copy(), root, 0.0, flat, root.diagonal() if diagonal else None)
    return Prior(joint, abs(columns[:, 1]))


def response(form: Form, definition: Definition) -> Floats:
    """How all unknowns move with each entry of a definition's mean: (unknowns, entries)."""
    own = form.targets(definition)
    columns = np.zeros((form.size, len(own)))
    columns[own, np.arange(len(own))] = 1
    return _propagated(columns, form)


def _add_noise(columns: Floats, used: int, target: Integers, noise: Noise, shape: Shape) -> int:
    """Write the noise's root after the `used` columns, and return how many are used then."""
    if not noise.full:
        deviations = broadcast(np.sqrt(noise.spread), shape).ravel()
        (noisy,) = deviations.nonzero()
        columns[target[noisy], np.arange(used, used + len(noisy))] = deviations[noisy]
        return used + len(noisy)
    if not len(target):
        return used
    roots = list(map(_pivoted_root, noise.spread.reshape(-1, *noise.spread.shape[-2:])))
    for vector, key in zip(target.reshape(-1, shape[-1]), origins(noise.spread.shape[:-2], shape[:-1]), strict=True):
        root, hidden = roots[key]
        columns[vector, 1], columns[vector, used : used + root.shape[1]] = hidden, root
        used += root.shape[1]
    return used


def _pivoted_root(cov: Floats) -> tuple[Floats, Floats]:
    """A root with as many columns as the rank, which is judged on correlations so that units do not matter."""
    deviations = np.sqrt(np.maximum(cov.diagonal(), 0))
    inverse = np.divide(1, deviations, out=np.zeros(len(cov)), where=deviations > 0)
    tolerance = 4 * math.sqrt(len(cov)) * EPSILON
    factor, order, rank, _ = lapack.dpstrf((cov * inverse * inverse[:, None]).T, tolerance, lower=1, overwrite_a=True)
    root = np.tril(factor[:, :rank])[np.argsort(order)]
    root *= deviations[:, None]
    return root, deviations * (10 * math.sqrt(tolerance) if rank < len(cov) else 0)


def _propagated(columns: Floats, form: Form) -> Floats:
    """Solve x = gains @ x + columns, parents before children."""
    if not (dependent := [definition for definition in form.definitions if definition.mean.terms]):
        return columns
    gains = np.zeros((form.size, form.size))
    for definition in dependent:
        gains[form.targets(definition)] = Design(definition.mean, form).block(slice(None)).matrix(form.size)
    order = _parents_first(gains != 0)
    ordered = -gains[np.ix_(order, order)]
    columns[order] = blas.dtrsm(1.0, ordered, columns[order], lower=1, diag=1)  # LAPACK would wake threads at any size
    return columns


def _parents_first(reads: Mask) -> Integers:
    waiting = reads.sum(axis=1)
    if not np.triu(reads).any():
        return np.arange(len(reads))
    read_by, levels = np.ascontiguousarray(reads.T), []
    while len(ready := np.flatnonzero(waiting == 0)):
        levels.append(ready)
        waiting[ready] = -1
        waiting -= read_by[ready].sum(axis=0)
    if (waiting > 0).any():
        raise InferenceError("the definitions form a cycle")
    return np.concatenate(levels)


def restrict(joint: Joint, hidden: Floats, matrix: Floats, values: Floats, name: Callable[[int], str]) -> Joint:
    """The joint times δ(matrix @ x − values). Of redundant rows, the earlier count in the evidence.

    Those may amplify rounding without bound, so the posterior then comes from the rows that are least redundant.
    """
    tableau, count = _Tableau(joint, matrix, values, ELIGIBLE), len(values)
    log_volume = tableau.log_volume
    if joint.rank - tableau.flat.shape[1] - tableau.normal.shape[1] < count:
        tableau = _Tableau(joint, matrix, values, 1.0)
    allowed = AGREEMENT * tableau.centre_size[:count] + np.abs(matrix) @ hidden + CANCELLED * tableau.reach[:count]
    broken = np.abs(tableau.centre[:count]) > allowed
    if broken.any():
        row = name(int(broken.argmax()))
        raise InferenceError(f"{row} is impossible: it has no noise, and contradicts the rest of the model and data")
    return tableau.joint(joint.log_scale + log_volume - tableau.misfit / 2)


class _Tableau:
    """The constraints, then the unknowns, as centre + flat @ ξ₀ + normal @ ξ₁. Each pinned row removes one ξ.

    `centre_size`, `flat_size` and `reach` are the sizes of the terms behind these, which tell zero from small.
    """

    def __init__(self, joint: Joint, matrix: Floats, values: Floats, eligible: float) -> None:
        def stacked(rows: Floats, array: Floats) -> Floats:
            return np.concatenate([rows @ array, array])

        flat, normal, magnitudes = joint.root[:, : joint.flat], joint.root[:, joint.flat :], np.abs(matrix)
        self.count, self.eligible, self.log_volume, self.misfit = len(values), eligible, 0.0, 0.0
        self.centre, self.centre_size = stacked(matrix, joint.mean), stacked(magnitudes, np.abs(joint.mean))
        self.centre[: self.count] -= values
        self.centre_size[: self.count] += np.abs(values)
        self.flat, self.flat_size = stacked(matrix, flat), stacked(magnitudes, np.abs(flat))
        self.normal = np.asfortranarray(stacked(matrix, normal))
        self.reach = stacked(magnitudes, _norms(normal))
        while self._pin_flat() or self._pin_normal():
            pass

    def _pin_flat(self) -> bool:
        """Solve one constraint for a flat ξ, if any reads one."""
        self.flat[np.abs(self.flat) <= CANCELLED * self.flat_size] = 0
        constraints = np.abs(self.flat[: self.count])
        row = self._pivot(constraints.max(axis=1, initial=0), self.flat_size[: self.count].max(axis=1, initial=0), 0)
        if row is None:
            return False
        column = constraints[row].argmax()
        self.log_volume -= math.log(constraints[row, column])
        gains = self.flat[:, column] / self.flat[row, column]
        self.reach = np.maximum(self.reach, np.abs(gains) * self.reach[row])
        self.flat_size = np.delete(np.maximum(self.flat_size, np.abs(np.outer(gains, self.flat[row]))), column, axis=1)
        self.flat = np.delete(self.flat - np.outer(gains, self.flat[row]), column, axis=1)
        self.normal -= np.outer(gains, self.normal[row])
        self._move(gains, row)
        return True

    def _pin_normal(self) -> bool:
        """Condition on one constraint: reflect ξ₁ so that the row reads only its last entry, and drop that."""
        deviations = _norms(self.normal[: self.count])
        row = self._pivot(deviations, self.reach[: self.count], CANCELLED)
        if row is None:
            return False
        deviation, largest = deviations[row], np.abs(self.normal[row]).argmax()
        self.log_volume -= LOG_TWO_PI / 2 + math.log(deviation)
        self.misfit += (self.centre[row] / deviation) ** 2
        self.normal[:, [largest, -1]] = self.normal[:, [-1, largest]]  # which keeps small columns accurate
        mirror = self.normal[row] / deviation
        along = self.normal @ mirror
        self._move(along / deviation, row)
        along += math.copysign(1, mirror[-1]) * self.normal[:, -1]
        self.normal = self.normal[:, :-1]
        if self.normal.size:
            self.normal = blas.dger(-1 / (1 + abs(mirror[-1])), along, mirror[:-1], a=self.normal, overwrite_a=True)
        self.normal[row] = 0
        return True

    def _move(self, gains: Floats, row: int) -> None:
        self.centre_size = np.maximum(self.centre_size, np.minimum(np.abs(gains), 1 / ELIGIBLE) * self.centre_size[row])
        self.centre = self.centre - gains * self.centre[row]

    def _pivot(self, remainders: Floats, sizes: Floats, zero: float) -> int | None:
        """The first row that is nearly as far from redundant as any, unless all are redundant."""
        shares = np.divide(remainders, sizes, out=np.zeros_like(sizes), where=sizes > 0)
        best = shares.max(initial=0)
        return int(np.argmax(shares >= max(self.eligible * best, zero))) if best > zero else None

    def joint(self, log_scale: float) -> Joint:
        count, normal = self.count, self.normal[self.count :]
        normal[_norms(normal) <= 8 * EPSILON * self.reach[count:]] = 0
        root = np.ascontiguousarray(np.hstack([self.flat[count:], normal]))
        return Joint(self.centre[count:], root, log_scale, self.flat.shape[1])


def _norms(rows: Floats) -> Floats:
    return np.sqrt(np.einsum("ik,ik->i", rows, rows))
