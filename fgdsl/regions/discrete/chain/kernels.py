"""The loops of the chain back end."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, Integers
from fgdsl.kernels import borrowing, fused, nested
from fgdsl.regions.discrete.chain.vectors import add, any_below, maximise, multiply, room, row_length, scale, weigh
from fgdsl.regions.discrete.semiring import FINE, LOG, MAX, NEGLIGIBLE, SCALED, UNDERFLOW

LOG_FLOOR = -700.0  # scaled weights that are not 0 are raised to this, so that true zeros can be told apart
FLOOR = 1e-303  # a little above exp(LOG_FLOOR)
TINY = 1e-150  # a sum above this is unharmed by what the floor changed
DRIFT = 1e20  # how far a scaled message may stray from 1


class Chain(NamedTuple):
    """Every table has a largest log weight of 0; its shift is what was taken off. Table 0 of each kind is flat."""

    link: Array  # (T + 1,): the pair table from position t - 1 to t; `link ^ 1` is its transpose
    pairs: Floats  # (2 · distinct, K, K)
    pair_shifts: Floats
    emit: Array  # (T,): the table on position t
    singles: Floats  # (distinct, K)
    single_shifts: Floats
    lanes: tuple[int, ...]


@borrowing
def add_tables(tables: Floats, sums: Array) -> None:
    for row in range(len(sums)):
        for k in range(tables.shape[1]):
            tables[sums[row, 0], k] = tables[sums[row, 1], k] + tables[sums[row, 2], k]


@borrowing
def shift_tables(tables: Floats, shifts: Floats, floor: float, lanes: tuple[int, ...]) -> None:
    size = row_length(lanes, tables)
    for u in range(len(tables)):
        table = tables[u]
        top = _largest(table, size)
        shifts[u] = top = top if top > -np.inf else 0.0
        for k in range(size):
            shifted = table[k] - top
            table[k] = floor if (shifted > -np.inf) & (shifted < floor) else shifted


@fused
def _largest(values: Floats, size: int) -> float:
    top = -np.inf
    for k in range(size):
        top = values[k] if values[k] > top else top
    return top


@fused
def _place(chain: Chain, t: int, step: int) -> tuple[np.uintp, np.uintp]:
    """The table on position t, and the one that leads on from it."""
    return np.uintp(chain.emit[np.uintp(t)]), np.uintp(chain.link[np.uintp(t + (step > 0))] ^ (step < 0))


@fused
def _multiply_logs(mode: int, weights: Floats, pair: Floats, out: Floats, size: int, lanes: tuple[int, ...]) -> None:
    """The same product of log weights: the largest term, and for a sum the others relative to it."""
    maximise(weights, pair, out, None, size, lanes)
    for j in range(size if mode == LOG else 0):
        total = 0.0
        for i in range(size):
            term = weights[i] + pair[i, j]
            if term >= out[j] + NEGLIGIBLE and term > -np.inf:
                total += 1.0 if term == out[j] else np.exp(term - out[j])
        if total > 1.0:
            out[j] += np.log(total)


@fused
def _lost(before: Floats, single: Floats, pair: Floats, after: Floats) -> bool:
    """Whether a state that can be reached has too small a weight to be trusted."""
    for j in range(len(after)):
        if after[j] < TINY:
            for i in range(len(before)):
                if pair[i, j] > 0 and before[i] > 0 and single[i] > 0:
                    return True
    return False


@borrowing
def sweep_scaled(
    chain: Chain, start: int, stop: int, step: int, work: Floats, store: Floats, combine: bool
) -> tuple[float, int]:
    """Pass the message `work[0]` over a range of positions; gives the log of the scale taken off, and a status.

    The message into each position is stored, or with `combine` turns the stored one into the marginal.
    """
    lanes, log_scale = chain.lanes, 0.0
    message, weights, spare, size = (
        room(lanes, work[0]),
        room(lanes, work[1]),
        room(lanes, work[2]),
        row_length(lanes, work),
    )
    scale(work[0], 1.0, message, size, lanes)
    for t in range(start, stop, step):
        emit, link = _place(chain, t, step)
        single, pair, kept = chain.singles[emit], chain.pairs[link], store[np.uintp(t)]
        log_scale += chain.single_shifts[emit] + chain.pair_shifts[link]
        total = weigh(message, single, FLOOR, weights, size, lanes)
        if combine:
            overlap = weigh(weights, kept, 0.0, spare, size, lanes)
            if overlap < TINY:
                return log_scale, UNDERFLOW
            scale(spare, 1.0 / overlap, kept, size, lanes)
        else:
            scale(message, 1.0, kept, size, lanes)
        multiply(weights, pair, spare, size, lanes)
        if total < TINY or (any_below(spare, TINY, size, lanes) and _lost(message, single, pair, spare)):
            return log_scale, UNDERFLOW
        if 1 / DRIFT < total < DRIFT:
            scale(spare, 1.0, message, size, lanes)
        else:
            log_scale += np.log(total)
            scale(spare, 1.0 / total, message, size, lanes)
    scale(message, 1.0, work[0], size, lanes)
    return log_scale, FINE


@fused
def _emit_logs(message: Floats, single: Floats, weights: Floats, size: int, lanes: tuple[int, ...]) -> float:
    """weights = message + single, less a shift when they stray far from 0. Gives the shift."""
    top = add(message, single, weights, size, lanes)
    if abs(top) <= 64:
        return 0.0
    for k in range(size):
        weights[k] -= top
    return top


@borrowing
def sweep_logs(
    mode: int, chain: Chain, start: int, stop: int, step: int, work: Floats, store: Floats, combine: bool
) -> tuple[float, int]:
    """The same on log weights. Marginals become probabilities; max-marginals are left with a largest of 0."""
    message, weights = work[0], work[1]
    size, log_scale = len(message), 0.0
    for t in range(start, stop, step):
        emit, link = _place(chain, t, step)
        kept, shift = store[t], _emit_logs(message, chain.singles[emit], weights, size, chain.lanes)
        if shift == -np.inf:
            return log_scale, t
        log_scale += shift + chain.single_shifts[emit] + chain.pair_shifts[link]
        if combine:
            _combine_logs(mode, kept, weights)
        else:
            for k in range(size):
                kept[k] = message[k]
        _multiply_logs(mode, weights, chain.pairs[link], message, size, chain.lanes)
    return log_scale, FINE


@nested
def _combine_logs(mode: int, kept: Floats, weights: Floats) -> None:
    for k in range(len(kept)):
        kept[k] += weights[k]
    top, total = _largest(kept, len(kept)), 0.0
    for k in range(len(kept)):
        kept[k] = kept[k] - top if mode == MAX else np.exp(kept[k] - top)
        total += kept[k]
    for k in range(len(kept) if mode == LOG else 0):
        kept[k] /= total


@borrowing
def sweep_best(chain: Chain, start: int, stop: int, step: int, work: Floats, sources: Array) -> tuple[float, int]:
    """A sweep of maxima that keeps only each position's best state, for every state of the next position."""
    message, weights = room(chain.lanes, work[0]), room(chain.lanes, work[1])
    size, log_scale, recent = row_length(chain.lanes, work), 0.0, 0.0
    scale(work[0], 1.0, message, size, chain.lanes)
    for t in range(start, stop, step):
        emit, link = _place(chain, t, step)
        shift = _emit_logs(message, chain.singles[emit], weights, size, chain.lanes)
        if shift == -np.inf:
            return log_scale, t
        recent += shift + chain.single_shifts[emit] + chain.pair_shifts[link]
        if t & 1023 == 0:  # summed in blocks, which keeps more digits
            log_scale, recent = log_scale + recent, 0.0
        maximise(weights, chain.pairs[link], message, sources[np.uintp(t)], size, chain.lanes)
    scale(message, 1.0, work[0], size, chain.lanes)
    return log_scale + recent, FINE


@borrowing
def meet(chain: Chain, t: int, ahead: Floats, behind: Floats) -> tuple[int, float]:
    """The best state at position t, given the messages from both sides, and its log weight."""
    best, top = 0, -np.inf
    for k in range(ahead.shape[1]):
        weight = ahead[0, k] + chain.singles[chain.emit[t], k] + behind[0, k]
        if weight > top:
            best, top = k, weight
    return best, top + chain.single_shifts[chain.emit[t]]


@borrowing
def trace(sources: Array, start: int, stop: int, step: int, best: Integers) -> None:
    """Follow the best states back from the one before `start`."""
    state = np.uintp(best[start - step])
    for t in range(start, stop, step):
        best[t] = state = np.uintp(sources[t, state])


@borrowing
def draw(mode: int, chain: Chain, forward: Floats, uniforms: Floats, work: Floats, states: Integers) -> None:
    """Fill `states` (T, draws) from the end: each position given its forward message and the state after it."""
    weights, bounds, size = work[0], work[1], forward.shape[1]
    for t in range(len(states) - 1, -1, -1):
        single, back = chain.singles[chain.emit[t]], chain.pairs[chain.link[t + 1] ^ 1]
        for n in range(states.shape[1]):
            toward = back[states[t + 1, n] if t + 1 < len(states) else 0]
            if mode == SCALED:
                for k in range(size):
                    weights[k] = forward[t, k] * single[k] * toward[k] if single[k] > FLOOR else 0.0
            else:
                for k in range(size):
                    weights[k] = forward[t, k] + single[k] + toward[k]
                top = _largest(weights, size)
                for k in range(size):
                    weights[k] = np.exp(weights[k] - top)
            total = 0.0
            for k in range(size):
                bounds[k] = total = total + weights[k]
            point, state = uniforms[t, n] * total, 0
            for k in range(size - 1):
                state += bounds[k] <= point
            states[t, n] = state


@borrowing
def add_beliefs(
    marginals: Floats, batch: int, positions: Integers, which: Integers, out: Floats, lanes: tuple[int, ...]
) -> None:
    """Add the marginal at each of a block's positions to its table's column of `out`."""
    length, step = len(marginals) // batch, np.uintp(which.shape[1] > 1)
    for copy in range(batch):
        choice, own = which[min(copy, len(which) - 1)], marginals[copy * length :]
        for row in range(np.uintp(len(positions))):
            t, table = np.uintp(positions[row]), np.uintp(choice[row * step])
            for k in range(np.uintp(row_length(lanes, marginals))):
                out[k, table] += own[t, k]


@borrowing
def add_pair_beliefs(
    mode: int,
    chain: Chain,
    forward: Floats,
    marginals: Floats,
    at: Integers,
    slots: Integers,
    work: Floats,
    out: Floats,
) -> None:
    """Add the belief in positions t - 1 and t, for each t of `at`, to its slot of `out`."""
    weights, ratio, size = room(chain.lanes, work[0]), room(chain.lanes, work[1]), row_length(chain.lanes, work)
    terms = room(chain.lanes, work[2])
    for row in range(len(at)):
        t, before = np.uintp(at[row]), np.uintp(at[row] - 1)
        single, pair = chain.singles[np.uintp(chain.emit[before])], chain.pairs[np.uintp(chain.link[t])]
        belief = out[np.uintp(slots[row])]
        if mode == SCALED:
            weigh(forward[before], single, FLOOR, weights, size, chain.lanes)
            multiply(weights, pair, ratio, size, chain.lanes)
            for j in range(size):
                ratio[j] = marginals[t, j] / (ratio[j] if ratio[j] > 0 else np.inf)
            for i in range(size):
                for j in range(size):
                    terms[j] = belief[i, j] + weights[i] * pair[i, j] * ratio[j]
                for j in range(size):
                    belief[i, j] = terms[j]
        else:
            add(forward[before], single, weights, size, chain.lanes)
            _multiply_logs(mode, weights, pair, ratio, size, chain.lanes)
            for i in range(size):
                for j in range(size):
                    if marginals[t, j] > 0 and pair[i, j] > -np.inf:
                        belief[i, j] += np.exp(weights[i] + pair[i, j] - ratio[j]) * marginals[t, j]
