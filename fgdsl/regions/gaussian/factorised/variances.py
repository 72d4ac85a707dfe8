"""The precisions of Gaussian belief propagation between rows and single unknowns. They do not depend on the means."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats
from fgdsl.kernels import inlined, kernel
from fgdsl.regions.gaussian.belief import Improper
from fgdsl.regions.gaussian.sparse.equalities import Matrix
from fgdsl.regions.gaussian.sparse.rows import unpacked
from fgdsl.rules.messages import Moments

TOTAL, REST, TOP, TOP_EDGE = range(4)  # the columns of `Messages.sums`


class Messages(NamedTuple):
    """The precision that each row sends to each of its unknowns. A row's weight is its own precision, up to infinity.

    Each unknown's strongest message is summed apart from the rest, so that no cavity is a difference that cancels.
    """

    rows: Matrix
    sent: Floats  # one per coefficient
    sums: Floats  # (unknowns, 4)

    @property
    def precision(self) -> Floats:
        return self.sums[:, TOTAL]

    def swept(self, weights: Floats, chained: int) -> Messages:
        """After a pass back through all rows, and forward through the first `chained`."""
        sent, sums = self.sent.copy(), self.sums.copy()
        for span in ((len(weights) - 1, -1, -1), (0, chained, 1)):
            if not _sweep(*unpacked(self.rows), weights, sent, sums, *span):
                raise Improper
        messages = _summed(self.rows, sent)
        if not (messages.precision > 0).all():
            raise Improper
        return messages

    def cavities(self, start: int, offsets: Floats, weights: Floats, pulls: Floats, mean: Floats) -> Moments:
        """The belief in each row from `start` on, one per offset, without the row's own weight and pull."""
        return Moments(*_cavities(*unpacked(self.rows), self.sent, self.sums, start, offsets, weights, pulls, mean))

    def log_determinant(self, weights: Floats) -> float:
        """Bethe's estimate for the precision. A noiseless row counts as its delta does."""
        return float(np.log(self.precision).sum() + _overcounted(*unpacked(self.rows), weights, self.sent, self.sums))


def first_messages(rows: Matrix, weights: Floats) -> Messages:
    """As if each row's other unknowns were known. From zero, flat unknowns would never tell each other anything."""
    return _summed(rows, rows.data**2 * np.repeat(np.where(weights < np.inf, weights, 0).clip(0), np.diff(rows.indptr)))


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


@inlined
def _cavity(sums: Floats, sent: Floats, j: int, edge: int) -> float:
    """The precision of unknown j without the message on this edge."""
    rest, difference = sums[j, REST], sums[j, TOTAL] - sent[edge]
    return rest if sums[j, TOP_EDGE] == edge else difference


@inlined
def _send(sums: Floats, sent: Floats, j: int, edge: int, message: float) -> None:
    change = message - sent[edge]
    sums[j, REST] += change * (sums[j, TOP_EDGE] != edge)
    sums[j, TOTAL] += change
    sent[edge] = message


@kernel
def _sweep(
    starts: Array,
    columns: Array,
    values: Floats,
    weights: Floats,
    sent: Floats,
    sums: Floats,
    first: int,
    stop: int,
    step: int,
) -> bool:
    """Each row tells each unknown its noise plus its others' variance. False if a negative site outweighs them."""
    spreads, before, proper = np.empty(len(sums)), np.empty(len(sums)), True
    for signed in range(first, stop, step):
        row = np.uint32(signed)
        start, length, noise = starts[row], starts[row + 1] - starts[row], 1 / weights[row]
        if length == 2 and noise >= 0:  # the commonest row, without the loops
            other = np.uint32(start + 1)
            i, j, a, b = columns[start], columns[other], values[start] ** 2, values[other] ** 2
            spread_i, spread_j = a / _cavity(sums, sent, i, start), b / _cavity(sums, sent, j, other)
            _send(sums, sent, i, start, a / (noise + spread_j))
            _send(sums, sent, j, other, b / (noise + spread_i))
            continue
        noise, total, after = noise if weights[row] else np.inf, 0.0, 0.0
        for k in range(length):
            edge = np.uint32(start + k)
            spreads[k], before[k] = values[edge] ** 2 / _cavity(sums, sent, columns[edge], edge), total
            total += spreads[k]
        for back in range(length):
            place = np.uint32(length - 1 - back)
            edge, variance = np.uint32(start + place), noise + (before[place] + after)
            proper &= noise >= 0 or variance < 0
            _send(sums, sent, columns[edge], edge, values[edge] ** 2 / variance)
            after += spreads[place]
    return proper


@kernel
def _cavities(
    starts: Array,
    columns: Array,
    values: Floats,
    sent: Floats,
    sums: Floats,
    first: int,
    offsets: Floats,
    weights: Floats,
    pulls: Floats,
    mean: Floats,
) -> Floats:
    result = np.empty((2, len(offsets)))
    for n in range(len(offsets)):
        row, u, variance, proper = np.uint32(first + n), 0.0, 0.0, True
        for edge in range(starts[row], starts[row + 1]):
            cavity = _cavity(sums, sent, columns[edge], edge)
            u += values[edge] * mean[columns[edge]]
            variance += values[edge] ** 2 / cavity
            proper &= cavity > 0
        proper |= variance < 0
        result[0, n] = offsets[n] + u + (variance * (weights[row] * u - pulls[row]) if proper else 0.0)
        result[1, n] = variance if proper else np.inf
    return result


@kernel
def _overcounted(starts: Array, columns: Array, values: Floats, weights: Floats, sent: Floats, sums: Floats) -> float:
    """Σ over rows of the log determinant of the row's joint belief, less those of its unknowns.

    The unknown with the widest cavity, which may be flat, is integrated out last, and then its terms cancel.
    """
    total = 0.0
    for row in range(len(weights)):
        if starts[row + 1] - starts[row] < 2:
            continue
        widest, width, others, product = starts[row], 0.0, 0.0, 1.0
        for edge in range(starts[row], starts[row + 1]):
            spread = abs(values[edge] ** 2 / _cavity(sums, sent, columns[edge], edge))
            if spread > width:
                widest, width = edge, spread
        for edge in range(starts[row], starts[row + 1]):
            if edge != widest:
                cavity = _cavity(sums, sent, columns[edge], edge)
                others += values[edge] ** 2 / cavity
                product *= abs(cavity / sums[columns[edge], TOTAL])
                if product < 1e-100:
                    total, product = total + np.log(product), 1.0
        total += np.log(product * abs(1 + others * weights[row] if weights[row] < np.inf else others))
    return total
