"""From max-marginals to one configuration that breaks no constraint."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fgdsl.arrays import Array, Floats, Integers
from fgdsl.errors import InferenceError
from fgdsl.kernels import borrowing
from fgdsl.regions.discrete.form import Impossible
from fgdsl.regions.discrete.loopy.graph import Graph, Wiring
from fgdsl.regions.discrete.loopy.logs import Logs
from fgdsl.regions.discrete.loopy.search import search
from fgdsl.regions.discrete.loopy.weights import Weights

TIE = 1e-9  # between log max-marginals
MOST_WORK = 1e12  # operations on single bits, in an elimination


def decode(
    weights: Weights, c: int, beliefs: Floats, in_logs: Callable[[], Logs], *, converged: bool
) -> tuple[Integers, float]:
    """Each node's best state if these clearly belong together, or else the result of a search; and its log weight."""
    graph, firsts, peaks = weights.graph, weights.graph.wiring.offsets[:-1], np.flatnonzero(beliefs == 0)
    states = peaks[np.searchsorted(peaks, firsts)] - firsts
    log_weight = weights.log_weight_of(states, c)
    clear = converged and np.count_nonzero(beliefs > -TIE) == len(states)
    if log_weight > -np.inf and (clear or graph.is_code):
        return states, log_weight
    if _can_eliminate(graph):
        word = _nearby_codeword(graph.wiring, weights.odd[c % len(weights.odd)], beliefs[1::2] - beliefs[::2])
        if word is None or (log_weight := weights.log_weight_of(word, c)) == -np.inf:
            raise Impossible(int(weights.copies[c]))  # a certain bit is flipped only if nothing else would do
        return word, log_weight
    found = search(in_logs(), c)
    if found is not None and (found_weight := weights.log_weight_of(found, c)) > log_weight:
        return found, found_weight
    if log_weight == -np.inf:
        raise InferenceError("loopy max-product gave up its search for a configuration that meets all the constraints")
    return states, log_weight


def _can_eliminate(graph: Graph) -> bool:
    work = graph.check_count**2 * graph.node_count
    return graph.is_code and work < MOST_WORK and bool((graph.sizes == 2).all())


def _nearby_codeword(wiring: Wiring, odd: Array, log_odds: Floats) -> Integers | None:
    """Ordered-statistics decoding: keep the surest bits, and solve the checks for the others if they can be."""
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


@borrowing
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
