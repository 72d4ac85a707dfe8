"""The precisions of Gaussian belief propagation between rows and single unknowns. They do not depend on the means."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats
from fgdsl.kernels import kernel
from fgdsl.regions.gaussian.belief import Improper
from fgdsl.regions.gaussian.rows import unpacked
from fgdsl.regions.gaussian.sparse_equalities import Matrix

TOTAL, REST, TOP, TOP_EDGE = range(4)  # the columns of `Messages.sums`


class Messages(NamedTuple):
    """The precision that each row sends to each of its unknowns.

    Each unknown's strongest message is summed apart from the rest, so that no cavity is a difference that cancels.
    """

    rows: Matrix
    sent: Floats  # one per coefficient
    sums: Floats  # (unknowns, 4)

    @property
    def precision(self) -> Floats:
        return self.sums[:, TOTAL]

    def swept(self, noise: Floats, chained: int) -> Messages:
        """After a pass back through all rows, whose variances are `noise`, and forward through the first `chained`."""
        sent, sums = self.sent.copy(), self.sums.copy()
        for span in ((len(noise) - 1, -1, -1), (0, chained, 1)):
            if not _sweep(*unpacked(self.rows), noise, sent, sums, *span):
                raise Improper
        return _summed(self.rows, sent)

    def cavity_variances(self, start: int, stop: int) -> Floats:
        """The variance of each of these rows, given only what the other rows say of its unknowns."""
        return _cavity_variances(*unpacked(self.rows), self.sent, self.sums, start, stop)

    def log_determinant(self, noise: Floats) -> float:
        """Bethe's estimate for the precision. A noiseless row counts as its delta does."""
        return float(np.log(self.precision).sum() + _overcounted(*unpacked(self.rows), noise, self.sent, self.sums))


def first_messages(rows: Matrix, noise: Floats) -> Messages:
    """As if each row's other unknowns were known. From zero, flat unknowns would never tell each other anything."""
    weights = np.divide(1, noise, out=np.zeros_like(noise), where=noise > 0)
    return _summed(rows, rows.data**2 * np.repeat(weights, np.diff(rows.indptr)))


def _summed(rows: Matrix, sent: Floats) -> Messages:
    sums = np.zeros((rows.shape[1], 4))
    sums[:, TOP_EDGE] = -1
    _sum(unpacked(rows)[1], sent, sums)
    sums[:, TOTAL] = sums[:, REST] + sums[:, TOP]
    return Messages(rows, sent, sums)


@kernel
def _sum(columns: Array, sent: Floats, sums: Floats) -> None:
    for edge in range(len(sent)):
        j, message = columns[edge], sent[edge]
        if message > sums[j, TOP]:
            message, sums[j, TOP], sums[j, TOP_EDGE] = sums[j, TOP], message, edge
        sums[j, REST] += message


@kernel
def _cavity(total: float, rest: float, is_top: bool, message: float) -> float:
    return rest if is_top else total - message


@kernel
def _sweep(
    starts: Array,
    columns: Array,
    values: Floats,
    noise: Floats,
    sent: Floats,
    sums: Floats,
    first: int,
    stop: int,
    step: int,
) -> bool:
    """Update rows in turn. False if a negative site outweighs the rest."""
    cavities, spreads, before = np.empty(len(sums)), np.empty(len(sums)), np.empty(len(sums))
    for row in range(first, stop, step):
        start, length, others = starts[row], starts[row + 1] - starts[row], 0.0
        for k in range(length):
            edge = np.uint32(start + k)
            j = columns[edge]
            cavities[k] = _cavity(sums[j, TOTAL], sums[j, REST], sums[j, TOP_EDGE] == edge, sent[edge])
            spreads[k], before[k] = values[edge] ** 2 / cavities[k], others
            others += spreads[k]
        after = 0.0
        for back in range(length):
            k = np.uint32(length - 1 - back)
            edge = np.uint32(start + k)
            j, variance = columns[edge], noise[row] + (before[k] + after)
            if noise[row] < 0 <= variance:
                return False
            message = values[edge] ** 2 / variance
            if sums[j, TOP_EDGE] != edge:
                sums[j, REST] += message - sent[edge]
            sums[j, TOTAL] += message - sent[edge]
            sent[edge] = message
            after += spreads[k]
    return True


@kernel
def _cavity_variances(
    starts: Array, columns: Array, values: Floats, sent: Floats, sums: Floats, first: int, stop: int
) -> Floats:
    result = np.empty(stop - first)
    for row in range(first, stop):
        total, proper = 0.0, True
        for edge in range(starts[row], starts[row + 1]):
            j = columns[edge]
            cavity = _cavity(sums[j, TOTAL], sums[j, REST], sums[j, TOP_EDGE] == edge, sent[edge])
            total += values[edge] ** 2 / cavity
            proper &= cavity > 0
        result[row - first] = total if proper or total < 0 else np.inf
    return result


@kernel
def _overcounted(starts: Array, columns: Array, values: Floats, noise: Floats, sent: Floats, sums: Floats) -> float:
    """Σ over rows of the log determinant of the row's joint belief, less those of its unknowns.

    The unknown with the widest cavity, which may be flat, is integrated out last, and then its terms cancel.
    """
    total, cavities = 0.0, np.empty(len(sums))
    for row in range(len(noise)):
        start, stop = np.int64(starts[row]), np.int64(starts[row + 1])
        widest, others = start, 0.0
        for edge in range(start, stop):
            j = columns[edge]
            cavities[edge - start] = _cavity(sums[j, TOTAL], sums[j, REST], sums[j, TOP_EDGE] == edge, sent[edge])
            if abs(cavities[edge - start]) / values[edge] ** 2 < abs(cavities[widest - start]) / values[widest] ** 2:
                widest = edge
        for edge in range(start, stop):
            if edge != widest:
                others += values[edge] ** 2 / cavities[edge - start]
                total += np.log(abs(cavities[edge - start]) / sums[columns[edge], TOTAL])
        if stop - start > 1:
            total += np.log(abs(1 + others / noise[row] if noise[row] != 0 else others))
    return total
