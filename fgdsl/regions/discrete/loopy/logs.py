"""Belief propagation in logs, for any tables, checks and counts, and the search for one consistent configuration.

A node's belief is kept as the sum of its finite terms and the number of its terms that are −inf, so a cavity is a
subtraction even where there are zeros, and a node's degree costs nothing.
"""

from __future__ import annotations

from math import exp, inf, log
from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, Integers
from fgdsl.kernels import inlined
from fgdsl.regions.discrete.loopy.counting import count_messages, workspace
from fgdsl.regions.discrete.form import Impossible
from fgdsl.regions.discrete.loopy.graph import Wiring
from fgdsl.regions.discrete.loopy.weights import Weights
from fgdsl.regions.discrete.semiring import LOG, MAX, SCALED, borrowing, fused, nested, plus_logs

SAFE_SPREAD = 690.0  # of log weights whose products cannot underflow
FLOOR = -1e300  # for finite messages, which grow without bound around cycles of hard constraints
TAIL = -600.0  # below this log probability, what is watched falls as 1 / log, so that changes stay visible
WARM_FLOOR = -40.0  # for messages from an earlier solve, whose zeros may no longer hold
SEARCH_UPDATES, SEARCH_SWEEPS = 3_000_000, 100  # a search gives up after the sum of these
FOUND, EXHAUSTED, GAVE_UP = range(3)


class Copy(NamedTuple):
    """The numbers of one copy, or of several along a first axis that may have length 1. The pools are shared."""

    evidence: Floats
    places: Integers  # of each table in the two pools below
    logs: Floats
    plain: Floats  # exp(logs − the table's peak)
    peaks: Floats  # of each table
    spreads: Floats  # from each table's peak down to its least finite entry
    odd: Array
    count_logs: Floats
    count_places: Integers
    messages: Floats  # from factors to nodes, with peak 0
    finite: Floats
    zeros: Integers


class Scratch(NamedTuple):
    """For the factor being updated. The first three are laid out as its messages are."""

    cavity: Floats
    weights: Floats  # exp(cavity)
    fresh: Floats
    ahead: Floats
    behind: Floats


class Logs:
    """The messages of some copies."""

    def __init__(self, weights: Weights, messages: Floats | None = None) -> None:
        self.weights, self.graph, self.maximise = weights, weights.graph, weights.graph.form.task == "max"
        wiring, count = self.graph.wiring, len(weights.copies)
        self.messages = np.zeros((count, wiring.slots[-1])) if messages is None else messages
        self.finite, self.zeros = np.empty_like(weights.evidence), np.empty(weights.evidence.shape, np.intp)
        self.probs = np.empty_like(weights.evidence)  # to watch convergence on; inexact below exp(TAIL)
        self.escaped = np.zeros(count, np.bool_)  # logs hold any number
        logs, places = weights.tables
        plain, (peaks, spreads) = np.empty_like(logs), np.empty((2, *places.shape))
        _exponentiate(logs, places, wiring.entries, plain, peaks, spreads)
        count_logs, count_places = weights.counts
        state = count_logs, count_places, self.messages, self.finite, self.zeros
        self._all = Copy(weights.evidence, places, logs, plain, peaks, spreads, weights.odd, *state)
        width = np.diff(wiring.slots[wiring.starts]).max(initial=0) + 2
        stacks = np.empty((2, width + 2 * wiring.entries.max(initial=0)))
        self._scratch = Scratch(*np.empty((3, width)), *stacks)
        bits = [len(counts.log_weights) for counts in self.graph.form.counts]
        self._tree = workspace(max(bits)) if bits else None  # with None, the code for counts is not compiled
        self._shifts = np.zeros(count)
        self._refresh(np.arange(count))

    def restarted(self, weights: Weights) -> Logs:
        return Logs(weights, np.maximum(self.messages, WARM_FLOOR))

    def in_logs(self) -> Logs:
        return self

    def sweep(self, active: Integers, damping: Floats, iteration: int) -> None:
        _sweep(
            self.graph.wiring, self._all, self._scratch, self._tree, active, self.graph.schedule, self.maximise, damping
        )
        self._refresh(active)

    def _refresh(self, active: Integers) -> None:
        c, dead = _refresh(self.graph.wiring, self._all, active, self.probs, self._shifts)
        if dead >= 0:
            raise Impossible(int(self.weights.copies[c]), dead)

    def marginals(self) -> Floats:
        weights = np.exp(self.log_beliefs())
        return weights / np.repeat(
            np.add.reduceat(weights, self.graph.wiring.offsets[:-1], axis=1), self.graph.form.sizes, axis=1
        )

    def log_beliefs(self) -> Floats:
        """Each node's peak is 0."""
        return np.where(self.zeros > 0, -inf, self.finite)

    def cavities(self) -> Floats:
        """What each node tells each of its factors, laid out as the messages are."""
        states, zero = self.graph.message_states, self.messages == -inf
        finite = self.finite.take(states, axis=1) - np.where(zero, 0.0, self.messages)
        return np.where(self.zeros.take(states, axis=1) > zero, -inf, finite)

    def bethe(self) -> Floats:
        """Each copy's Σ log Z(factor) + Σ (1 − degree) log Z(node)."""
        wiring = self.graph.wiring
        factors = np.empty(len(self.probs))
        _factor_terms(wiring, self._all, self._scratch, self._tree, self.maximise, factors)
        if (factors == -inf).any():
            raise Impossible(int(self.weights.copies[factors.argmin()]))
        peaks = np.maximum.reduceat(self.probs, wiring.offsets[:-1], axis=1)  # 1 / Z(node)
        return self._shifts + factors + (np.log(peaks) * (self.graph.degrees - 1)).sum(axis=1)

    def search(self, c: int) -> Integers | None:
        """One configuration of non-zero weight, the best one in a forest; None if the search gives up."""
        graph, zeros = self.graph, self.zeros[c].copy()
        states, marks = np.zeros((2, graph.form.node_count), np.intp)
        trail, updated = np.empty((len(zeros) + 1, 3), np.intp), np.zeros(len(graph.wiring.starts), np.intp)
        work = states, marks, trail, updated, np.empty(graph.form.sizes.max())
        plan = *graph.neighbours, self._decision_order(c), SEARCH_UPDATES + SEARCH_SWEEPS * len(graph.wiring.nodes)
        outcome = _search(graph.wiring, self._all, c, self._scratch, self._tree, *plan, self.maximise, *work)
        self.zeros[c] = zeros
        if outcome == EXHAUSTED:
            raise Impossible(int(self.weights.copies[c]))
        return states if outcome == FOUND else None

    def _decision_order(self, c: int) -> Integers:
        """Counted bits go last, the likeliest ones first, since a few ones often settle all the others."""
        graph, order = self.graph, self.graph.decision_order
        if not graph.count_count or graph.is_forest:
            return order
        against, beliefs = np.full(len(order), -inf), self.log_beliefs()[c]
        for counts in graph.form.counts:
            first = graph.wiring.offsets[counts.nodes]
            against[counts.nodes] = beliefs[first] - beliefs[first + 1]
        return order[np.argsort(against[order], kind="stable")]


@borrowing
def _exponentiate(
    logs: Floats, places: Integers, entries: Integers, plain: Floats, peaks: Floats, spreads: Floats
) -> None:
    for c in range(len(places)):
        for table in range(len(entries)):
            first, peak, least = places[c, table], -inf, inf
            if table and first == places[c, table - 1]:
                peaks[c, table], spreads[c, table] = peaks[c, table - 1], spreads[c, table - 1]
                continue
            for entry in range(first, first + entries[table]):
                if logs[entry] > -inf:
                    peak, least = max(peak, logs[entry]), min(least, logs[entry])
            peaks[c, table], spreads[c, table] = peak, peak - least if peak > -inf else inf
            for entry in range(first, first + entries[table]):
                plain[entry] = exp(logs[entry] - peak) if logs[entry] > -inf else 0.0


@fused
def _select(copies: Copy, c: int) -> Copy:
    evidence, places, logs, plain, peaks, spreads, odd, count_logs, count_places, messages, finite, zeros = copies
    t, sides, counts = c % len(places), odd[c % len(odd)], count_places[c % len(count_places)]
    return Copy(
        evidence[c],
        places[t],
        logs,
        plain,
        peaks[t],
        spreads[t],
        sides,
        count_logs,
        counts,
        messages[c],
        finite[c],
        zeros[c],
    )


@nested
def _times(a: float, b: float, ring: int) -> float:
    return a * b if ring == SCALED else a + b


@nested
def _plus(a: float, b: float, ring: int) -> float:
    return a + b if ring == SCALED else plus_logs(a, b, ring == MAX)


@inlined
def _table_messages(
    slots: Integers, first: int, last: int, table: Floats, place: int, cavity: Floats, scratch: Scratch, ring: int
) -> None:
    """All messages of a table in time linear in its size, by summing out one axis after another.

    `ahead` stacks the outer products of the cavities of the last 0, 1, 2, ... axes; `behind` is the table with the
    axes so far summed out.
    """
    fresh, ahead, behind = scratch.fresh, scratch.ahead, scratch.behind
    zero, base = 0.0 if ring == SCALED else -inf, slots[first]
    ahead[0], top, size = 1.0 if ring == SCALED else 0.0, 0, 1
    for edge in range(last - 1, first, -1):
        target = top + size
        for slot in range(slots[edge] - base, slots[edge + 1] - base):
            for k in range(np.uintp(size)):
                ahead[np.uintp(target) + k] = _times(cavity[slot], ahead[np.uintp(top) + k], ring)
            target += size
        top, size = top + size, target - top - size
    for edge in range(first, last):
        for state in range(slots[edge + 1] - slots[edge]):
            slot, message = slots[edge] - base + state, zero
            weight = cavity[slot]
            for k in range(np.uintp(size)):
                entry = (
                    table[np.uintp(place + state * size) + k] if edge == first else behind[np.uintp(state * size) + k]
                )
                message = _plus(message, _times(entry, ahead[np.uintp(top) + k], ring), ring)
                behind[k] = _plus(behind[k] if state else zero, _times(entry, weight, ring), ring)
            fresh[slot] = message
        if edge + 1 < last:
            size //= slots[edge + 2] - slots[edge + 1]
            top -= size


@inlined
def _check_messages(degree: int, odd: int, scratch: Scratch, maximise: bool) -> None:
    """All messages of a parity check, from the weights of flipping an even and an odd number of the likelier values.

    The odd weight is held relative to the cheapest flip among the other bits, so no saturation underflows it.
    """
    cavity, fresh, ahead, flips = scratch.cavity, scratch.fresh, scratch.ahead, scratch.behind
    weakest, least, second = 0, inf, inf
    for bit in range(degree):
        odd ^= cavity[2 * bit + 1] > cavity[2 * bit]
        cost = abs(cavity[2 * bit + 1] - cavity[2 * bit])
        if cost < least:
            weakest, least, second = bit, cost, least
        else:
            second = min(second, cost)
    for bit in range(degree):
        _oppose(cavity, fresh, bit, odd, -second if bit == weakest else -least)
    if maximise:
        return
    for alone in (False, True):  # a far cheaper flip than all others leaves its own message to a second pass
        cheapest = second if alone else least
        if cheapest == inf or (alone and second - least < SAFE_SPREAD):
            break
        unit, evens, odds = exp(-cheapest), 1.0, 0.0
        for bit in range(degree):
            flip = 0.0 if alone and bit == weakest else exp(cheapest - abs(cavity[2 * bit + 1] - cavity[2 * bit]))
            ahead[2 * bit], ahead[2 * bit + 1], flips[bit] = evens, odds, flip
            evens, odds = _with_bit(evens, odds, flip, unit)
        evens, odds = 1.0, 0.0
        for bit in range(degree - 1, -1, -1):
            if bit == weakest or not alone:
                even = ahead[2 * bit] * evens + ahead[2 * bit + 1] * odds * unit * unit
                _oppose(
                    cavity, fresh, bit, odd, log((ahead[2 * bit] * odds + ahead[2 * bit + 1] * evens) / even) - cheapest
                )
            evens, odds = _with_bit(evens, odds, flips[bit], unit)


@nested
def _with_bit(evens: float, odds: float, flip: float, unit: float) -> tuple[float, float]:
    """The chances of an even and an odd number of flips after one more bit. `odds` and `flip` count in `unit`s."""
    share = 1 / (1 + flip * unit)
    return (evens + odds * flip * unit * unit) * share, (odds + evens * flip) * share


@nested
def _oppose(cavity: Floats, fresh: Floats, bit: int, odd: int, log_odds: float) -> None:
    """Set a check's message, given the log odds against the value that the other bits' likelier values imply."""
    implied = odd ^ (cavity[2 * bit + 1] > cavity[2 * bit])
    fresh[2 * bit + implied], fresh[2 * bit + 1 - implied] = 0.0, log_odds


@inlined
def _count_messages(degree: int, table: Floats, place: int, scratch: Scratch, tree: Floats, maximise: bool) -> float:
    """Gives the count's log weight. A bit that is certain only shifts the table, and is told nothing."""
    cavity, fresh, up, down = scratch.cavity, scratch.fresh, tree[0], tree[1]
    free = np.intp(0)  # a literal would compile the tree twice
    for bit in range(degree):
        up[2 * free], up[2 * free + 1] = cavity[2 * bit], cavity[2 * bit + 1]
        place += cavity[2 * bit] == -inf
        free += min(cavity[2 * bit], cavity[2 * bit + 1]) > -inf
    total, done = count_messages(free, table, place, up, down, maximise), 0
    for bit in range(degree):
        if min(cavity[2 * bit], cavity[2 * bit + 1]) > -inf:
            fresh[2 * bit], fresh[2 * bit + 1] = down[2 * done], down[2 * done + 1]
            done += 1
        else:
            fresh[2 * bit] = fresh[2 * bit + 1] = 0.0 if total > -inf else total
    return total


@nested
def _propose(wiring: Wiring, copy: Copy, scratch: Scratch, tree: Floats | None, factor: int, maximise: bool) -> float:
    """Fill `scratch` with the factor's cavities, at peak 0, and its new messages. Gives the log scale left out."""
    first, last = wiring.starts[factor], wiring.starts[factor + 1]
    slots, cavity, fresh = wiring.slots, scratch.cavity, scratch.fresh
    base, width, scale, spread = slots[first], slots[last] - slots[first], 0.0, 0.0
    for edge in range(first, last):
        shift, peak, least = wiring.offsets[wiring.nodes[edge]] - slots[edge], -inf, inf
        for slot in range(slots[edge], slots[edge + 1]):
            message, value = copy.messages[slot], -inf
            if copy.zeros[slot + shift] == (message == -inf):
                value = copy.finite[slot + shift] - (message if message > -inf else 0.0)
                peak, least = max(peak, value), min(least, value)
            cavity[slot - base] = value
        for slot in range(slots[edge] - base, slots[edge + 1] - base):
            cavity[slot] -= peak
        scale += peak
        spread += peak - least
    if scale == -inf:
        fresh[:width] = -inf
    elif tree is not None and factor >= len(copy.places) + len(copy.odd):
        place = copy.count_places[factor - len(copy.places) - len(copy.odd)]
        scale += _count_messages(last - first, copy.count_logs, place, scratch, tree, maximise)
    elif factor >= len(copy.places):
        _check_messages(last - first, np.intp(copy.odd[factor - len(copy.places)]), scratch, maximise)
    else:
        ring = MAX if maximise else SCALED if spread + copy.spreads[factor] < SAFE_SPREAD else LOG
        for slot in range(width if ring == SCALED else 0):
            scratch.weights[slot] = exp(cavity[slot])
        table, weights = (copy.plain, scratch.weights) if ring == SCALED else (copy.logs, cavity)
        _table_messages(slots, first, last, table, copy.places[factor], weights, scratch, ring)
        for slot in range(width if ring == SCALED else 0):
            fresh[slot] = log(fresh[slot])
        scale += copy.peaks[factor] if ring == SCALED else 0.0
    return scale


@borrowing
def _sweep(
    wiring: Wiring,
    copies: Copy,
    scratch: Scratch,
    tree: Floats | None,
    active: Integers,
    schedule: Integers,
    maximise: bool,
    damping: Floats,
) -> None:
    """One iteration of each active copy."""
    slots, fresh = wiring.slots, scratch.fresh
    for c in active:
        copy = _select(copies, c)
        for factor in schedule:
            _propose(wiring, copy, scratch, tree, factor, maximise)
            base = slots[wiring.starts[factor]]
            for edge in range(wiring.starts[factor], wiring.starts[factor + 1]):
                shift, peak = wiring.offsets[wiring.nodes[edge]] - slots[edge], -inf
                for slot in range(slots[edge], slots[edge + 1]):
                    if damping[c] > 0 and copy.messages[slot] > -inf:
                        fresh[slot - base] = (1 - damping[c]) * fresh[slot - base] + damping[c] * copy.messages[slot]
                    peak = max(peak, fresh[slot - base])
                for slot in range(slots[edge], slots[edge + 1]):
                    old, new = copy.messages[slot], fresh[slot - base]
                    copy.messages[slot] = new = max(new - peak, FLOOR) if new > -inf else new
                    copy.finite[slot + shift] += (new if new > -inf else 0.0) - (old if old > -inf else 0.0)
                    copy.zeros[slot + shift] += (old > -inf) - (new > -inf)


@borrowing
def _refresh(wiring: Wiring, copies: Copy, active: Integers, all_probs: Floats, shifts: Floats) -> tuple[int, int]:
    """Sum the beliefs afresh and scale each to peak 0; `shifts` takes the log scale left out.

    Stops at a copy and node with no state left; the node is otherwise -1.
    """
    for c in active:
        copy, probs, shifts[c] = _select(copies, c), all_probs[c], 0.0
        finite, zeros, offsets = copy.finite, copy.zeros, wiring.offsets
        for state, term in enumerate(copy.evidence):
            finite[state], zeros[state] = (term, 0) if term > -inf else (0.0, 1)
        for edge, node in enumerate(wiring.nodes):
            for state in range(offsets[node], offsets[node + 1]):
                term = copy.messages[wiring.slots[edge] + state - offsets[node]]
                finite[state] += term if term > -inf else 0.0
                zeros[state] += term == -inf
        for node in range(len(offsets) - 1):
            peak, total = -inf, 0.0
            for state in range(offsets[node], offsets[node + 1]):
                peak = peak if zeros[state] else max(peak, finite[state])
            if peak == -inf:
                return c, node
            for state in range(offsets[node], offsets[node + 1]):
                finite[state] -= peak
                tail = TAIL / finite[state] if finite[state] < TAIL else 1.0
                probs[state] = 0.0 if zeros[state] else exp(max(finite[state], TAIL)) * tail
                total += probs[state]
            for state in range(offsets[node], offsets[node + 1]):
                probs[state] /= total
            shifts[c] += peak
    return 0, -1


@borrowing
def _factor_terms(
    wiring: Wiring, copies: Copy, scratch: Scratch, tree: Floats | None, maximise: bool, totals: Floats
) -> None:
    """Σ log Z(factor), each from the factor's first cavity and new message."""
    cavity, fresh = scratch.cavity, scratch.fresh
    for c in range(len(totals)):
        copy, total = _select(copies, c), 0.0
        for factor in range(len(wiring.starts) - 1):
            first, last, term = wiring.starts[factor], wiring.starts[factor + 1], -inf
            scale = _propose(wiring, copy, scratch, tree, factor, maximise)
            for state in range(wiring.slots[first + 1] - wiring.slots[first]):
                term = _plus(term, cavity[state] + fresh[state], LOG)
            if factor >= len(copy.places) + len(copy.odd):  # a count's weight is all in its scale
                term = 0.0
            elif factor >= len(copy.places):  # a check's message is only a ratio
                term -= _plus(fresh[0], fresh[1], LOG)
                for bit in range(1, last - first):
                    term += _plus(cavity[2 * bit], cavity[2 * bit + 1], LOG)
            total += scale + term if scale > -inf else scale
        totals[c] = total


@borrowing
def _search(
    wiring: Wiring,
    copies: Copy,
    c: int,
    scratch: Scratch,
    tree: Floats | None,
    node_starts: Integers,
    factors: Integers,
    order: Integers,
    budget: int,
    maximise: bool,
    states: Integers,
    marks: Integers,
    trail: Integers,
    updated: Integers,
    scores: Floats,
) -> int:
    """Give each node in turn its best state given those before it; rule out what follows; backtrack at a dead end.

    A state is ruled out by adding to `copy.zeros`. `trail` lists these as (node, state, time), for following up and
    undoing. `updated` has the time at which each factor last saw its nodes.
    """
    copy = _select(copies, c)
    offsets, zeros = wiring.offsets, copy.zeros
    depth = done = length = time = 0
    while depth < len(order) or done < length:
        deciding = done == length
        node = order[depth] if deciding else trail[done, 0]
        choices = since = 0
        for state in range(offsets[node], offsets[node + 1]):
            scores[state - offsets[node]] = -inf if zeros[state] else copy.evidence[state]
            choices += not zeros[state]
        while done < length and trail[done, 0] == node:
            since = trail[done, 2]
            done += 1
        stuck = False
        for k in range(node_starts[node], node_starts[node + 1]):
            if updated[factors[k]] > since and not (deciding and choices > 1):
                continue
            updated[factors[k]] = time = time + 1
            budget -= 1 + (wiring.starts[factors[k] + 1] - wiring.starts[factors[k]]) // 8
            _propose(wiring, copy, scratch, tree, factors[k], maximise)
            for edge in range(wiring.starts[factors[k]], wiring.starts[factors[k] + 1]):
                other, slot = wiring.nodes[edge], wiring.slots[edge] - wiring.slots[wiring.starts[factors[k]]]
                alive = False
                for state in range(offsets[other], offsets[other + 1]):
                    message = scratch.fresh[slot + state - offsets[other]]
                    if other == node:
                        scores[state - offsets[node]] += message
                    if message == -inf and not zeros[state]:
                        zeros[state], trail[length, 0], trail[length, 1], trail[length, 2] = 1, other, state, time
                        length += 1
                    alive |= not zeros[state]
                stuck |= not alive
        if stuck:
            if depth == 0 or budget < 0:
                return EXHAUSTED if depth == 0 else GAVE_UP
            depth -= 1
            node, done = order[depth], marks[depth]
            for k in range(done, length):
                zeros[trail[k, 1]] = 0
            length = done + 1
            trail[done, 0], trail[done, 1], trail[done, 2] = node, offsets[node] + states[node], time
            zeros[trail[done, 1]] = 1
        elif deciding and done == length:
            states[node], marks[depth] = np.argmax(scores[: offsets[node + 1] - offsets[node]]), length
            depth += 1
            for state in range(offsets[node], offsets[node + 1]):
                if state != offsets[node] + states[node] and not zeros[state]:
                    zeros[state], trail[length, 0], trail[length, 1], trail[length, 2] = 1, node, state, time
                    length += 1
    return FOUND
