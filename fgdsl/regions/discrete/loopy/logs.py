"""Belief propagation in logs, for any tables, checks and counts.

A node's belief is kept as the sum of its finite terms and the number of its terms that are −inf, so a cavity is a
subtraction even where there are zeros, and a node's degree costs nothing.
"""

from __future__ import annotations

from math import exp, inf

import numpy as np

from fgdsl.arrays import Floats, Integers
from fgdsl.kernels import borrowing, nested, short_loops
from fgdsl.regions.discrete.form import Impossible
from fgdsl.regions.discrete.loopy.counting import workspace
from fgdsl.regions.discrete.loopy.graph import Wiring
from fgdsl.regions.discrete.loopy.iteration import Progress, is_settled
from fgdsl.regions.discrete.loopy.updates import Copy, Scratch, propose, select
from fgdsl.regions.discrete.loopy.weights import Weights
from fgdsl.regions.discrete.references import refer
from fgdsl.regions.discrete.semiring import plus_logs

FLOOR = -1e300  # for finite messages, which grow without bound around cycles of hard constraints
TAIL = -600.0  # below this log probability, what is watched falls as 1 / log, so that changes stay visible
WARM_FLOOR = -40.0  # for messages from an earlier solve, whose zeros may no longer hold


class Logs:
    """The messages of some copies."""

    def __init__(self, weights: Weights, messages: Floats | None = None) -> None:
        self.weights, self.graph, self.maximise = weights, weights.graph, weights.form.task == "max"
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
        self.copies = Copy(weights.evidence, places, logs, plain, peaks, spreads, weights.odd, *state)
        width = np.diff(wiring.slots[wiring.starts]).max(initial=0) + 2
        stacks = np.empty((2, width + 2 * wiring.entries.max(initial=0)))
        self.scratch = Scratch(*np.empty((3, width)), *stacks)
        bits = [len(counts.log_weights) for counts in weights.form.counts]
        self.tree = workspace(max(bits)) if bits else None
        self.flips = np.empty(width) if self.graph.check_count else None
        self._shifts = np.zeros(count)
        self._check(*_refresh(wiring, self.copies, 0, count, self.probs, self._shifts))

    def restarted(self, weights: Weights) -> Logs:
        return Logs(weights, np.maximum(self.messages, WARM_FLOOR))

    def in_logs(self) -> Logs:
        return self

    def sweep(self, active: Integers, progress: Progress, last: int) -> None:
        numbers = (
            self.graph.wiring,
            self.copies,
            self.scratch,
            self.tree,
            self.flips,
            self.graph.schedule,
            self.maximise,
        )
        self._check(*_sweep(*numbers, active, progress, last, self.probs, self._shifts))

    def _check(self, c: int, dead: int) -> None:
        if dead >= 0:
            raise Impossible(int(self.weights.copies[c]), dead)

    def marginals(self) -> Floats:
        weights = np.exp(self.log_beliefs())
        return weights / np.repeat(
            np.add.reduceat(weights, self.graph.wiring.offsets[:-1], axis=1), self.graph.sizes, axis=1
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
        _factor_terms(wiring, self.copies, self.scratch, self.tree, self.flips, self.maximise, factors)
        if (factors == -inf).any():
            raise Impossible(int(self.weights.copies[factors.argmin()]))
        peaks = np.maximum.reduceat(self.probs, wiring.offsets[:-1], axis=1)  # 1 / Z(node)
        return self._shifts + factors + (np.log(peaks) * (self.graph.degrees - 1)).sum(axis=1)


@borrowing
def _exponentiate(
    logs: Floats, places: Integers, entries: Integers, plain: Floats, peaks: Floats, spreads: Floats
) -> None:
    short_loops()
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


@borrowing
def _sweep(
    wiring: Wiring,
    copies: Copy,
    scratch: Scratch,
    tree: Floats | None,
    flips: Floats | None,
    schedule: Integers,
    maximise: bool,
    active: Integers,
    progress: Progress,
    last: int,
    probs: Floats,
    shifts: Floats,
) -> tuple[int, int]:
    """Ends as `_refresh` does."""
    short_loops()
    graph, room = refer(wiring), refer(scratch)
    for c in active:
        copy = refer(select(copies, c))
        while progress.iterations[c] < last:
            for factor in schedule:
                propose(graph, copy, room, tree, flips, factor, maximise)
                _accept(graph, copy, scratch.fresh, factor, progress.damping[c])
            _, dead = _refresh(wiring, copies, c, c + 1, probs, shifts)
            if dead >= 0:
                return c, dead
            if is_settled(progress, c, probs[c]):
                break
    return 0, -1


@nested
def _accept(wiring: Wiring, copy: Copy, fresh: Floats, factor: int, damping: float) -> None:
    """Put a factor's new messages in place of its old ones, and into its nodes' beliefs."""
    short_loops()
    slots, messages, finite, zeros = wiring.slots, copy.messages, copy.finite, copy.zeros
    base = slots[wiring.starts[factor]]
    for edge in range(wiring.starts[factor], wiring.starts[factor + 1]):
        shift, peak = wiring.offsets[wiring.nodes[edge]] - slots[edge], -inf
        for slot in range(slots[edge], slots[edge + 1]):
            if damping > 0 and messages[slot] > -inf:
                fresh[slot - base] = (1 - damping) * fresh[slot - base] + damping * messages[slot]
            peak = max(peak, fresh[slot - base])
        for slot in range(slots[edge], slots[edge + 1]):
            old, new = messages[slot], fresh[slot - base]
            messages[slot] = new = max(new - peak, FLOOR) if new > -inf else new
            finite[slot + shift] += (new if new > -inf else 0.0) - (old if old > -inf else 0.0)
            zeros[slot + shift] += (old > -inf) - (new > -inf)


@borrowing
def _refresh(wiring: Wiring, copies: Copy, start: int, stop: int, all_probs: Floats, shifts: Floats) -> tuple[int, int]:
    """Sum the beliefs afresh and scale each to peak 0; `shifts` takes the log scale left out.

    Stops at a copy and node with no state left; the node is otherwise -1.
    """
    short_loops()
    for c in range(start, stop):
        copy, probs, shifts[c] = select(copies, c), all_probs[c], 0.0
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
    wiring: Wiring,
    copies: Copy,
    scratch: Scratch,
    tree: Floats | None,
    flips: Floats | None,
    maximise: bool,
    totals: Floats,
) -> None:
    """Σ log Z(factor), each from the factor's first cavity and new message."""
    short_loops()
    cavity, fresh, graph, room = scratch.cavity, scratch.fresh, refer(wiring), refer(scratch)
    for c in range(len(totals)):
        copy, total = select(copies, c), 0.0
        numbers = refer(copy)
        for factor in range(len(wiring.starts) - 1):
            first, last, term = wiring.starts[factor], wiring.starts[factor + 1], -inf
            scale = propose(graph, numbers, room, tree, flips, factor, maximise)
            for state in range(wiring.slots[first + 1] - wiring.slots[first]):
                term = plus_logs(term, cavity[state] + fresh[state], False)
            if factor >= len(copy.places) + len(copy.odd):  # a count's weight is all in its scale
                term = 0.0
            elif factor >= len(copy.places):  # a check's message is only a ratio
                term -= plus_logs(fresh[0], fresh[1], False)
                for bit in range(1, last - first):
                    term += plus_logs(cavity[2 * bit], cavity[2 * bit + 1], False)
            total += scale + term if scale > -inf else scale
        totals[c] = total
