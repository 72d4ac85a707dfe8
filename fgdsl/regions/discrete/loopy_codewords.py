"""A word that satisfies all parity checks, for a frame whose beliefs do not: ordered-statistics decoding of order 0."""

from __future__ import annotations

import numpy as np

from fgdsl.arrays import Array, Floats, Integers
from fgdsl.kernels import kernel
from fgdsl.regions.discrete.loopy_graph import Wiring

MOST_WORK = 1e12  # operations on single bits


def affordable(wiring: Wiring) -> bool:
    return len(wiring.starts) ** 2 * len(wiring.offsets) < MOST_WORK


def nearby_codeword(wiring: Wiring, odd: Array, log_odds: Floats) -> Integers | None:
    """Keep the surest bits and solve the checks for the others. None if the checks contradict each other."""
    bits, order = (log_odds > 0).astype(np.intp), np.argsort(np.abs(log_odds), kind="stable")
    checks, columns = np.repeat(np.arange(len(odd)), np.diff(wiring.starts)), np.argsort(order)[wiring.nodes]
    matrix = np.zeros((len(odd), len(bits) // 32 + 1), np.uint32)
    np.bitwise_or.at(matrix, (checks, columns // 32), (1 << columns % 32).astype(np.uint32))
    violated = (np.add.reduceat(bits[wiring.nodes], wiring.starts[:-1]) + odd) % 2
    pivots = np.full(len(odd), -1, np.intp)
    if not _eliminate(matrix, violated, pivots, len(bits)):
        return None
    bits[order[pivots[violated == 1]]] ^= 1
    return bits


@kernel
def _eliminate(matrix: Array, violated: Integers, pivots: Integers, columns: int) -> bool:
    """Gauss-Jordan elimination, column by column, until every violated row has a pivot."""
    for column in range(columns + 1):
        word, bit, pivot, unsolved = column // 32, 1 << column % 32, -1, False
        for row in range(len(matrix)):
            if pivots[row] < 0:
                unsolved |= violated[row] == 1
                pivot = row if matrix[row, word] & bit else pivot
        if not unsolved:
            return True
        for row in range(len(matrix) if pivot >= 0 else 0):
            if row == pivot:
                pivots[row] = column
            elif matrix[row, word] & bit:
                violated[row] ^= violated[pivot]
                for k in range(np.uintp(word), np.uintp(matrix.shape[1])):
                    matrix[row, k] ^= matrix[pivot, k]
    return False
