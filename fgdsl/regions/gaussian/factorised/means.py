"""The means of Gaussian belief propagation. They solve the region's linear system, here by conjugate gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from fgdsl.arrays import Array, Floats
from fgdsl.errors import InferenceError
from fgdsl.kernels import kernel
from fgdsl.regions.gaussian.belief import Improper
from fgdsl.regions.gaussian.sparse.equalities import Affine, Matrix
from fgdsl.regions.gaussian.sparse.rows import Rows, gram, unpacked

Operator = Callable[[Floats], Floats]
PRIOR_BUDGET = 3000.0  # the flops per coefficient of all rows that factoring the prior may take
ROUNDING = 1e-15


class System:
    """Maximises Σ pulls·u − weights·u²/2 at u = rows·x, under the constraints. `precision` scales the unknowns."""

    def __init__(
        self, rows: Matrix, weights: Floats, constraints: Affine, prior: Prior | None, precision: Floats
    ) -> None:
        if len(constraints.offset):
            weights = np.where(weights < np.inf, weights, 0.0)  # the constraints are among the rows
        self._rows, self._weights, self._constraints, self._precision = unpacked(rows), weights, constraints, precision
        self._precondition: Operator = lambda slopes: slopes / precision
        self._multipliers: Operator | None = None
        if len(constraints.offset):
            self._multipliers = _solver(gram(constraints.matrix.T.tocsr(), 1 / precision))
        elif prior:
            self._precondition = prior.preconditioner(weights)

    def improved(
        self, point: Floats, pulls: Floats, steps: int, *, reduction: float = 0.0, enough: float = 0.0
    ) -> tuple[Floats, bool]:
        """A point whose scaled gradient is smaller by `reduction` or below `enough`, and whether `steps` got there."""
        point = point.copy()
        if self._multipliers:
            point -= self._constraints.matrix.T @ self._multipliers(self._constraints.at(point)) / self._precision
        slopes = self._allowed(_slopes(*self._rows, self._weights, pulls, point))
        direction = self._precondition(slopes)
        size = float(slopes @ direction)
        goal = max(reduction**2 * size, enough**2, ROUNDING**2 * float(self._precision @ point**2))
        no_pulls = np.zeros(0)
        for _ in range(steps):
            if size <= goal:
                break
            change = _slopes(*self._rows, self._weights, no_pulls, direction)
            curvature = -(direction @ change)
            if not curvature > 0:
                raise Improper
            point += size / curvature * direction
            slopes = self._allowed(slopes + size / curvature * change)
            steepest = self._precondition(slopes)
            size, previous = float(slopes @ steepest), size
            direction = steepest + size / previous * direction
        return point, size <= goal

    def is_singular(self, steps: int) -> bool:
        """Whether some direction is flat: then a descent from anywhere stops short of the maximum."""
        start = np.random.default_rng(0).uniform(-0.5, 1.0, len(self._precision)) / np.sqrt(self._precision)
        pulls = np.zeros(len(self._weights))
        one, finished = self.improved(start, pulls, steps, reduction=1e-11)
        other, _ = self.improved(np.zeros_like(start), pulls, steps, reduction=1e-11)
        return finished and float(self._precision @ (one - other) ** 2) > 1e-6

    def _allowed(self, slopes: Floats) -> Floats:
        """The gradient, less the part that the constraints resist."""
        if self._multipliers is None:
            return slopes
        matrix = self._constraints.matrix
        return slopes - matrix.T @ self._multipliers(matrix @ (slopes / self._precision))


class Prior:
    """The definitions that tie a variable to itself, as a chain's do. Factored, they spare many gradient steps."""

    @classmethod
    def of(cls, rows: Rows, everything: Matrix) -> Prior | None:
        """None if there are none, or they are too dear to factor."""
        if rows.noisy.matrix.indptr[rows.defined] <= rows.defined:
            return None
        definitions = everything[: rows.defined]
        owners = np.searchsorted(list(rows.form.starts.values()), rows.free[definitions.indices], side="right")
        tied = np.flatnonzero(np.diff(definitions.indptr) > 0)
        starts = definitions.indptr[tied]
        own = np.minimum.reduceat(owners, starts) == np.maximum.reduceat(owners, starts)
        lengths = np.diff(definitions.indptr)[tied]
        tied, budget = tied[own & (lengths > 1)], PRIOR_BUDGET * everything.nnz + 1e9
        if not len(tied) or 100 * np.sum(lengths[own] ** 2.0) > budget:
            return None
        from fgdsl.regions.gaussian.sparse.cholesky import analyse
        from fgdsl.regions.gaussian.sparse.order import minimum_degree

        pattern = gram(abs(definitions[tied]), np.ones(len(tied)))
        if (order := minimum_degree(pattern, budget)) is None:
            return None
        analysed = analyse(pattern[order.unknowns][:, order.unknowns], order.head)
        return cls(everything, rows.variances, tied, order.unknowns, analysed)

    def __init__(self, rows: Matrix, variances: Floats, tied: Array, order: Array, pattern: Any) -> None:
        self._tied, self._order, self._pattern, self._squares = tied, order, pattern, rows.multiply(rows).T
        self._precision = gram(rows[tied][:, order], 1 / variances[tied])

    def renewed(self, rows: Matrix, variances: Floats) -> Prior:
        return Prior(rows, variances, self._tied, self._order, self._pattern)

    def preconditioner(self, weights: Floats) -> Operator:
        """The inverse of their precision plus the diagonal of the other rows'."""
        from fgdsl.regions.gaussian.sparse.cholesky import Cholesky

        others = np.maximum(weights, 0.0)
        others[self._tied] = 0.0
        matrix = self._precision + sparse.diags_array((self._squares @ others)[self._order], format="csr")
        scale = matrix.diagonal()
        factor = Cholesky(self._pattern, matrix, scale, np.zeros(len(scale), bool))

        def precondition(slopes: Floats) -> Floats:
            ordered, result = slopes[self._order], np.empty_like(slopes)
            result[self._order] = np.divide(ordered, scale, out=factor.solve(ordered), where=factor.held)
            return result

        return precondition


def _solver(matrix: Matrix) -> Operator:
    from scipy.sparse.linalg import splu

    try:
        return splu(matrix.tocsc()).solve
    except RuntimeError:
        raise InferenceError("there are too many long constraints to sort out: remove the redundant ones") from None


@kernel
def _slopes(starts: Array, columns: Array, values: Floats, weights: Floats, pulls: Floats, point: Floats) -> Floats:
    """rowsᵀ · (pulls − weights · rows · point), where no pulls mean zeros."""
    result = np.zeros(len(point))
    for row in range(len(weights)):
        start, stop, u = starts[row], starts[row + 1], 0.0
        pull = pulls[row] if len(pulls) else 0.0
        if stop - start == 2:  # the commonest row, without the loops
            other = np.uint32(start + 1)
            i, j, a, b = columns[start], columns[other], values[start], values[other]
            slope = pull - weights[row] * (a * point[i] + b * point[j])
            result[i] += a * slope
            result[j] += b * slope
            continue
        for edge in range(start, stop):
            u += values[edge] * point[columns[edge]]
        slope = pull - weights[row] * u
        for edge in range(start, stop):
            result[columns[edge]] += values[edge] * slope
    return result
