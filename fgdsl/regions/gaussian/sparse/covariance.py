"""The covariance of weighted rows under constraints: a sparse factor, and a dense border for what it cannot hold.

The precision Q = RᵀWR squares the rows' condition. So the few directions in which it loses digits, is singular or is
negative are held out of the factor. They join the constraints in a border, whose precision is measured on the rows
themselves. Then Σ = Q⁻¹ − removed·removedᵀ + added·addedᵀ.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy import linalg

from fgdsl.arrays import Floats, Mask
from fgdsl.regions.gaussian.belief import Improper
from fgdsl.regions.gaussian.sparse.cholesky import CANCELLED, Cholesky, Pattern
from fgdsl.regions.gaussian.sparse.equalities import Affine, Matrix

ACCURATE = 1e-9  # the relative error of the factor at which no more unknowns are held
ACCEPTABLE = 1e-7  # and the most that is let through
ATTEMPTS = 4
FLAT = 1e-27  # a direction with a smaller share of its unknowns' precision has only squared rounding
BORDER_ENTRIES = 1 << 25  # the most in one dense array of a border
BLOCK_ENTRIES = 1 << 21  # and in a block of solves


class Imprecise(Exception):
    """The variances are too unequal, in too many directions, for the precision form."""


def border_limit(rows: Matrix) -> int:
    """The most directions that a border may have."""
    return min(1024, max(8, BORDER_ENTRIES // max(1, sum(rows.shape))))


class Covariance:
    """Of exp(−Σ weights·(rows·x)²/2) · δ(constraints). Raises `Improper` or `Imprecise`."""

    def __init__(
        self, pattern: Pattern, precision: Matrix, scale: Floats, rows: Matrix, weights: Floats, constraints: Affine
    ) -> None:
        self.rows, self.weights, self.constraints, self._scale = rows, weights, constraints, scale
        if np.count_nonzero(scale == 0) > len(constraints.offset):
            raise Improper
        self._factor = self._accurate_factor(pattern, precision)
        self.log_volume = -self._factor.log_determinant / 2  # half the log determinant, with the deltas' Jacobian
        self._removed = self._added = self._lift = np.zeros((len(scale), 0))
        if len(constraints.offset) or self._factor.held.any():
            self._removed = self._constrained_directions()
            self._added = self._whitened(self._within_constraints(np.hstack([self._removed, self._held_directions()])))
        self._added_rows = rows @ self._added

    def times(self, vectors: Floats) -> Floats:
        return self._times_unbordered(vectors) + self._added @ (self._added.T @ vectors)

    def mode(self, pulls: Floats) -> Floats:
        """The maximum of pulls·u − weights·u²/2 at u = rows·x under the constraints, refined on the rows."""
        point = np.zeros(len(self._scale))
        for _ in range(4):
            point -= self._lift @ self.constraints.at(point)
            slopes = pulls - self.weights * (self.rows @ point)
            step = self._times_unbordered(self.rows.T @ slopes) + self._added @ (self._added_rows.T @ slopes)
            point += step
            if np.all(np.abs(step) <= ACCURATE * np.abs(point).max(initial=0.0)):
                break
        return point - self._lift @ self.constraints.at(point)

    def variances(self, queries: Matrix) -> Floats:
        whole = self._factor.variances(queries)
        result = whole.copy()
        for sign, directions in ((-1, self._removed), (1, self._added)):
            for direction in directions.T:
                result += sign * (queries @ direction) ** 2
        doubtful = np.flatnonzero(~(result >= CANCELLED * whole))
        for block, responses in self.responses(queries[doubtful]) if len(doubtful) else ():
            result[doubtful[block]] = np.abs(self.weights @ (self.rows @ responses) ** 2)
        return result

    def blocks(self, queries: Matrix, length: int) -> Floats | None:
        """The covariance of each `length` queries, where it can be read off the factor."""
        bordered = self._removed.size or self._added.size
        return None if bordered else self._factor.blocks(queries, length)

    def responses(self, queries: Matrix) -> Iterator[tuple[slice, Floats]]:
        """Σ · queriesᵀ, a block of columns at a time."""
        width = max(1, BLOCK_ENTRIES // max(1, sum(self.rows.shape)))
        for start in range(0, queries.shape[0], width):
            block = slice(start, start + width)
            responses = self.times(queries[block].toarray().T)
            yield block, responses - self._lift @ (self.constraints.matrix @ responses)

    def _times_unbordered(self, vectors: Floats) -> Floats:
        return self._factor.solve(vectors) - self._removed @ (self._removed.T @ vectors)

    def _precision_times(self, columns: Floats) -> Floats:
        return self.rows.T @ (self.weights[:, None] * (self.rows @ columns))

    def _accurate_factor(self, pattern: Pattern, precision: Matrix) -> Cholesky:
        """Measure the factor's error in its softest directions, and hold the unknown where it peaks until small."""
        units = np.sqrt(self._scale)[:, None]
        probe = units * np.random.default_rng(0).uniform(-0.5, 1.0, units.shape)
        held: Mask = np.zeros(len(units), bool)
        for attempt in range(1, ATTEMPTS + 1):
            factor = Cholesky(pattern, precision, self._scale, held)
            if np.count_nonzero(factor.held) + len(self.constraints.offset) > border_limit(self.rows):
                break
            soft = factor.solve(probe)
            errors = units * np.abs(soft - factor.solve(self._precision_times(soft)))
            tolerance = ACCURATE if attempt < ATTEMPTS else ACCEPTABLE
            if errors.max(initial=0.0) <= tolerance * np.abs(units * soft).max(initial=0.0):
                return factor
            held = factor.held.copy()
            held[errors.argmax()] = True
        raise Imprecise

    def _constrained_directions(self) -> Floats:
        """Directions of unit precision that span all that the constraints can learn of the factored unknowns."""
        kept = np.flatnonzero(~self._factor.held)
        units = np.sqrt(self._scale[kept])[:, None]
        scaled = self.constraints.matrix.toarray().T[kept] / units
        largest_first = np.argsort(-np.abs(scaled).max(axis=1, initial=0.0))  # so that QR keeps the small rows' digits
        span = np.zeros((len(self._scale), min(scaled.shape)))
        span[kept[largest_first]] = np.linalg.qr(scaled[largest_first])[0] * units[largest_first]
        responses = self._factor.solve(span)
        return np.linalg.solve(np.linalg.cholesky(span.T @ responses), responses.T).T

    def _held_directions(self) -> Floats:
        """How the factored unknowns follow a unit step of each held one."""
        held = np.flatnonzero(self._factor.held)
        directions = np.zeros((len(self._scale), len(held)))
        directions[held, np.arange(len(held))] = 1.0
        for _ in range(3):
            directions -= self._factor.solve(self._precision_times(directions))
        return directions

    def _within_constraints(self, directions: Floats) -> Floats:
        """Spend the softest directions on meeting the constraints, and give the combinations that keep them met."""
        count = len(self.constraints.offset)
        if not count:
            return directions
        effects = self.constraints.matrix @ directions
        stiffness = np.abs(self.weights) @ (self.rows @ directions) ** 2 + FLAT * (self._scale @ directions**2)
        ease = effects / np.sqrt(np.maximum(stiffness, 1e-200))
        order = linalg.qr(ease, mode="r", pivoting=True)[1]
        spent, rest = order[:count], order[count:]
        sign, log_jacobian = np.linalg.slogdet(effects[:, spent])
        if sign == 0:
            raise Imprecise
        self.log_volume -= log_jacobian
        self._lift = np.linalg.solve(effects[:, spent].T, directions[:, spent].T).T
        return directions[:, rest] - self._lift @ effects[:, rest]

    def _whitened(self, directions: Floats) -> Floats:
        """Combinations with precision I. Each pass measures it afresh, and so resolves what the last rounded off."""
        for _ in range(ATTEMPTS):
            images = self.rows @ directions
            stiffness = np.abs(self.weights) @ images**2
            if (stiffness <= FLAT * (self._scale @ directions**2)).any():
                raise Improper
            images, directions = images / np.sqrt(stiffness), directions / np.sqrt(stiffness)
            values, vectors = np.linalg.eigh(images.T @ (self.weights[:, None] * images))
            self.log_volume -= np.log(stiffness).sum() / 2
            directions = directions @ vectors
            if (values > 1e-4).all():
                break
        if (values <= 1e-13).any():
            raise Improper
        self.log_volume -= np.log(values).sum() / 2
        return directions / np.sqrt(values)
