"""The loops of the chain back end."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, Integers
from fgdsl.regions.discrete.semiring import FINE, LOG, MAX, NEGLIGIBLE, SCALED, UNDERFLOW, borrowing, fused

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
    unrolled: tuple[int, ...]  # empty, or K long: a tuple's length is known to the compiler, which then unrolls


@borrowing
def walk_paths(left: Integers, right: Integers, neighbours: Integers, position: Integers) -> bool:
    """Number the nodes along the paths that the edges form, if they do. Both outputs start as -1."""
    for edge in range(len(left)):
        for node, other in ((left[edge], right[edge]), (right[edge], left[edge])):
            if neighbours[node, 1] >= 0:
                return False
            neighbours[node, 0 if neighbours[node, 0] < 0 else 1] = other
    count = 0
    for end in range(len(position)):
        previous, node = -1, end if position[end] < 0 and neighbours[end, 1] < 0 else -1
        while node >= 0:
            position[node] = count
            count += 1
            previous, node = node, neighbours[node, 1 if neighbours[node, 0] == previous else 0]
    return count == len(position)


@borrowing
def place_pairs(link: Array, batch: int, left: Integers, right: Integers, which: Integers, first: int) -> bool:
    """Enter a block's tables in `link`, if each row joins neighbouring positions that are not yet joined."""
    length = (len(link) - 1) // batch
    for copy in range(batch):
        choice = which[min(copy, len(which) - 1)]
        for row in range(len(left)):
            t = copy * length + max(left[row], right[row])
            if abs(left[row] - right[row]) != 1 or link[t] != 0:
                return False
            link[t] = 2 * (first + choice[min(row, len(choice) - 1)]) + (left[row] > right[row])
    return True


@borrowing
def place_singles(
    emit: Array, batch: int, positions: Integers, which: Integers, first: int, singles: Floats, given: int, used: int
) -> int:
    """Enter a block's tables in `emit`. Tables that meet are added up in a new one, after the `given` ones."""
    length = len(emit) // batch
    for copy in range(batch):
        choice = which[min(copy, len(which) - 1)]
        for row in range(len(positions)):
            t, table = copy * length + positions[row], first + choice[min(row, len(choice) - 1)]
            old = emit[t]
            if old == 0:
                emit[t] = table
                continue
            if old < given:
                emit[t] = used
                used += 1
            for k in range(singles.shape[1]):
                singles[emit[t], k] = singles[old, k] + singles[table, k]
    return used


@borrowing
def shift_tables(tables: Floats, shifts: Floats, floor: float) -> None:
    for u in range(len(tables)):
        table = tables[u]
        top = _largest(table, len(table))
        shifts[u] = top = top if top > -np.inf else 0.0
        for k in range(len(table)):
            shifted = table[k] - top
            table[k] = floor if -np.inf < shifted < floor else shifted


@fused
def _largest(values: Floats, size: int) -> float:
    top = -np.inf
    for k in range(size):
        top = values[k] if values[k] > top else top
    return top


@fused
def _multiply(weights: Floats, pair: Floats, out: Floats, size: int) -> None:
    """out = weights @ pair, four rows at a time."""
    for j in range(size):
        out[j] = 0.0
    for group in range(size // 4):
        i = 4 * group
        a, b, c, d = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
        for j in range(size):
            out[j] += a * pair[i, j] + b * pair[i + 1, j] + c * pair[i + 2, j] + d * pair[i + 3, j]
    for i in range(size - size % 4, size):
        a = weights[i]
        for j in range(size):
            out[j] += a * pair[i, j]


@fused
def _larger(a: float, b: float) -> float:
    return a if a > b else b


@fused
def _multiply_logs(mode: int, weights: Floats, pair: Floats, out: Floats, size: int) -> None:
    """The same product of log weights: the largest term, and for a sum the others relative to it."""
    for j in range(size):
        out[j] = -np.inf
    for group in range(size // 4):
        i = 4 * group
        a, b, c, d = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
        for j in range(size):
            top = _larger(_larger(a + pair[i, j], b + pair[i + 1, j]), _larger(c + pair[i + 2, j], d + pair[i + 3, j]))
            out[j] = _larger(top, out[j])
    for i in range(size - size % 4, size):
        a = weights[i]
        for j in range(size):
            out[j] = _larger(a + pair[i, j], out[j])
    for j in range(size if mode == LOG else 0):
        total = 0.0
        for i in range(size):
            term = weights[i] + pair[i, j]
            if term >= out[j] + NEGLIGIBLE and term > -np.inf:
                total += 1.0 if term == out[j] else np.exp(term - out[j])
        if total > 1.0:
            out[j] += np.log(total)


@borrowing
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
    message, weights, after = work[0], work[1], work[2]
    size, log_scale = len(chain.unrolled) or store.shape[1], 0.0
    for t in range(start, stop, step):
        link = chain.link[t + 1] if step > 0 else chain.link[t] ^ 1
        single, pair, kept = chain.singles[chain.emit[t]], chain.pairs[link], store[t]
        log_scale += chain.single_shifts[chain.emit[t]] + chain.pair_shifts[link]
        total = overlap = 0.0
        for k in range(size):
            weights[k] = message[k] * single[k] if single[k] > FLOOR else 0.0
            total += weights[k]
        if combine:
            for k in range(size):
                overlap += kept[k] * weights[k]
            if overlap < TINY:
                return log_scale, UNDERFLOW
            for k in range(size):
                kept[k] = kept[k] * weights[k] * (1.0 / overlap)
        else:
            for k in range(size):
                kept[k] = message[k]
        _multiply(weights, pair, after, size)
        small = 0
        for k in range(size):
            small += after[k] < TINY
        if total < TINY or (small and _lost(message, single, pair, after)):
            return log_scale, UNDERFLOW
        if not 1 / DRIFT < total < DRIFT:
            log_scale += np.log(total)
            for k in range(size):
                after[k] /= total
        message, after = after, message
    for k in range(size):
        work[0, k] = message[k]
    return log_scale, FINE


@borrowing
def sweep_logs(
    mode: int, chain: Chain, start: int, stop: int, step: int, work: Floats, store: Floats, combine: bool
) -> tuple[float, int]:
    """The same on log weights. Marginals become probabilities; max-marginals are left with a largest of 0."""
    message, weights = work[0], work[1]
    size, log_scale = len(chain.unrolled) or store.shape[1], 0.0
    for t in range(start, stop, step):
        link = chain.link[t + 1] if step > 0 else chain.link[t] ^ 1
        single, kept = chain.singles[chain.emit[t]], store[t]
        log_scale += chain.single_shifts[chain.emit[t]] + chain.pair_shifts[link]
        for k in range(size):
            weights[k] = message[k] + single[k]
        top = _largest(weights, size)
        if top == -np.inf:
            return log_scale, t
        if abs(top) > 64:
            log_scale += top
            for k in range(size):
                weights[k] -= top
        if combine:
            _combine_logs(mode, kept, weights)
        else:
            for k in range(size):
                kept[k] = message[k]
        _multiply_logs(mode, weights, chain.pairs[link], message, size)
    return log_scale, FINE


@borrowing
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
def trace(chain: Chain, start: int, stop: int, step: int, toward: Floats, store: Floats, best: Integers) -> float:
    """Choose states outward from the message `toward`, against the stored ones that come the other way.

    Gives the log weight of the positions, and of the link beyond each but the last.
    """
    log_weight = 0.0
    for t in range(start, stop, step):
        single, kept = chain.singles[chain.emit[t]], store[t]
        top, state = -np.inf, 0
        for k in range(len(chain.unrolled) or len(kept)):
            weight = toward[k] + (single[k] + kept[k])
            state = k if weight > top else state
            top = _larger(weight, top)
        best[t] = state
        link = chain.link[t + 1] if step > 0 else chain.link[t] ^ 1
        log_weight += single[state] + chain.single_shifts[chain.emit[t]] + chain.pair_shifts[link]
        log_weight += toward[state] if t != start else 0.0
        toward = chain.pairs[link, state]
    return log_weight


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
    weights, ratio = work[0], work[1]
    size = len(weights)
    for row in range(len(at)):
        t = at[row]
        single, pair, belief = chain.singles[chain.emit[t - 1]], chain.pairs[chain.link[t]], out[slots[row]]
        if mode == SCALED:
            for i in range(size):
                weights[i] = forward[t - 1, i] * single[i] if single[i] > FLOOR else 0.0
            _multiply(weights, pair, ratio, size)
            for j in range(size):
                ratio[j] = marginals[t, j] / ratio[j] if ratio[j] > 0 else 0.0
            for i in range(size):
                for j in range(size):
                    belief[i, j] += weights[i] * pair[i, j] * ratio[j]
        else:
            for i in range(size):
                weights[i] = forward[t - 1, i] + single[i]
            _multiply_logs(mode, weights, pair, ratio, size)
            for i in range(size):
                for j in range(size):
                    if marginals[t, j] > 0 and pair[i, j] > -np.inf:
                        belief[i, j] += np.exp(weights[i] + pair[i, j] - ratio[j]) * marginals[t, j]
