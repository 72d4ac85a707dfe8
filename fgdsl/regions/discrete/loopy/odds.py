"""Belief propagation on two-state nodes under pairwise tables and parity checks, with no exp or log.

A belief or message is one number, the odds of state 1. The factors of a layer are updated in packs, one in each lane of
a vector. Nothing is clipped: a copy whose odds leave the range of doubles is marked as escaped, to be run in logs.
"""

from __future__ import annotations

from math import inf, sqrt
from typing import Any

import numpy as np

from fgdsl.arrays import Floats, Integers, Mask, aligned
from fgdsl.kernels import borrowing, fused, nested
from fgdsl.regions.discrete.loopy.iteration import Progress, is_settled
from fgdsl.regions.discrete.loopy.layers import Layers
from fgdsl.regions.discrete.loopy.logs import WARM_FLOOR, Logs
from fgdsl.regions.discrete.loopy.weights import Weights
from fgdsl.regions.discrete.simd import gather, load, repeat, scatter, store, where

Vector = Any

PACK, SINGLE = (0,) * 8, (0,)  # lanes
LEAST, MOST = 1e-290, 1e290  # odds
TABLE_SPREAD = 80.0  # in logs, around a pair's first entry
CERTAIN = 1e200  # odds that no such pair can tell from infinite ones, to double precision


class Odds:
    """The messages of some copies."""

    def __init__(self, weights: Weights, layers: Layers, messages: Floats | None = None) -> None:
        self.weights, self.layers, self.maximise = weights, layers, weights.form.task == "max"
        count, pairs, evidence = len(weights.copies), layers.pair_count, weights.evidence
        logs, places = weights.tables
        with np.errstate(all="ignore"):  # what is out of range escapes
            tables = logs[places.take(layers.factors[:pairs], axis=1)[:, None] + np.arange(4)[:, None]]
            self._corners = tables[:, 0].sum(axis=1)
            tables = tables[:, 1:] - tables[:, :1]
            log_odds = evidence[:, 1::2] - evidence[:, ::2]
            self.escaped = np.zeros(count, np.bool_) | ~(np.abs(tables) < TABLE_SPREAD).all(axis=(1, 2))
            self._tables, self._observed, self.beliefs = np.exp(tables, order="C"), np.isinf(log_odds), np.exp(log_odds)
        self._odd = weights.odd.take(layers.factors[pairs:] - pairs, axis=1).astype(np.float64, "C")
        self.messages = np.ones((count, len(layers.nodes))) if messages is None else messages
        if messages is not None:
            with np.errstate(all="ignore"):
                for beliefs, own in zip(self.beliefs, messages, strict=True):
                    np.multiply.at(beliefs, layers.nodes, own)
        self.probs = np.empty_like(evidence)
        self._scratch = aligned(1 + 5 * layers.degrees.max(), len(PACK), zeroed=True)
        _publish(0, count, self.beliefs, self._observed, self.probs, self.escaped)

    def restarted(self, weights: Weights) -> Odds:
        return Odds(weights, self.layers, self.messages.clip(np.exp(WARM_FLOOR), np.exp(-WARM_FLOOR)))

    def in_logs(self) -> Logs:
        """The copies that escaped have flat messages."""
        odds = np.empty_like(self.messages)
        odds[:, self.layers.edges] = np.where(self.escaped[:, None], 1.0, self.messages)
        return Logs(self.weights, _as_logs(odds))

    def sweep(self, active: Integers, progress: Progress, last: int) -> None:
        numbers = self._tables, self._odd, self.beliefs, self.messages, self._scratch, self.maximise
        _sweep(self.layers, *numbers, active, progress, last, self._observed, self.probs, self.escaped)

    def marginals(self) -> Floats:
        return self.probs

    def log_beliefs(self) -> Floats:
        """Each node's peak is 0."""
        return _as_logs(self.beliefs)

    def bethe(self) -> Floats:
        """Σ log Z(factor) + Σ (1 − degree) log Z(node) + the evidence, all relative to each node's likelier state."""
        count, numbers = (
            len(self.beliefs),
            (self._tables, self._odd, self.beliefs, self.messages, self.weights.evidence),
        )
        factors, doubts, totals = (
            np.empty((count, len(self.layers.factors))),
            np.empty_like(self.beliefs),
            np.empty(count),
        )
        _bethe_terms(self.layers, *numbers, factors, doubts, totals)
        with np.errstate(all="ignore"):
            totals += np.log(factors, out=factors).sum(axis=1)
            totals += np.einsum("cn,n->c", np.log1p(doubts, out=doubts), 1.0 - self.weights.graph.degrees)
        self.escaped |= ~np.isfinite(totals)
        return np.where(self.escaped, 0.0, totals) + self._corners


def _as_logs(odds: Floats) -> Floats:
    """The log weights of both states, with peak 0."""
    with np.errstate(divide="ignore"):
        log_odds = np.log(odds)
    return np.minimum(np.stack([-log_odds, log_odds], axis=-1), 0.0).reshape(len(odds), -1)


@borrowing
def _sweep(
    layers: Layers,
    tables: Floats,
    odd: Floats,
    all_beliefs: Floats,
    all_messages: Floats,
    scratch: Floats,
    maximise: bool,
    active: Integers,
    progress: Progress,
    last: int,
    observed: Mask,
    probs: Floats,
    escaped: Mask,
) -> None:
    """Pairs are swept in alternate directions, to carry news both ways along a chain."""
    for copy in active:
        state = layers.nodes, all_beliefs[copy], all_messages[copy], scratch, 1 - progress.damping[copy]
        table, target = tables[copy % len(tables)], odd[copy % len(odd)]
        while progress.iterations[copy] < last:
            backward = progress.iterations[copy] % 2 == 1 and layers.pair_count > 0
            for turn in range(len(layers.widths)):
                layer = len(layers.widths) - 1 - turn if backward else turn
                done = _update(layers, layer, 0, table, target, state, maximise, PACK)
                _update(layers, layer, done, table, target, state, maximise, SINGLE)
            _publish(copy, copy + 1, all_beliefs, observed, probs, escaped)
            if is_settled(progress, copy, probs[copy]) or escaped[copy]:
                break


@fused
def _update(
    layers: Layers, layer: int, done: int, table: Floats, target: Floats, state: Any, maximise: bool, lanes: Any
) -> int:
    """As many packs as fit into the layer after those factors that are `done`. Gives how many are done then."""
    nodes, beliefs, messages, scratch, _ = state
    degree, width, pairs, n = layers.degrees[layer], layers.widths[layer], layers.pair_count, len(lanes)
    while done + n <= width:
        edge, factor = layers.first_edges[layer] + done, layers.first_factors[layer] + done
        done += n
        if factor < pairs:  # a cavity is (old message, belief)
            t01, t10, t11 = _entries(table, factor, lanes)
            left, right = gather(beliefs, nodes, edge, lanes), gather(beliefs, nodes, edge + width, lanes)
            left0, left1 = load(messages, edge, lanes), where(left > CERTAIN, CERTAIN, left)
            right0, right1 = load(messages, edge + width, lanes), where(right > CERTAIN, CERTAIN, right)
            gain = _plus(t10 * right0, t11 * right1, maximise) / (_plus(right0, t01 * right1, maximise) * left0)
            _send(state, edge, left, left0, gain, lanes)
            gain = _plus(t01 * left0, t11 * left1, maximise) / (_plus(left0, t10 * left1, maximise) * right0)
            _send(state, edge + width, right, right0, gain, lanes)
            continue
        odd = load(target, factor - pairs, lanes)
        even = 1.0 - odd
        for port in range(degree):  # each port keeps the xor of the check's target and all bits before it
            belief = gather(beliefs, nodes, edge + port * width, lanes)
            message = load(messages, edge + port * width, lanes)
            zero, one = _cavity(belief, message, belief > message)
            kept = (5 * port + 1) * n
            store(scratch, kept, belief)
            store(scratch, kept + n, zero)
            store(scratch, kept + 2 * n, one)
            store(scratch, kept + 3 * n, even)
            store(scratch, kept + 4 * n, odd)
            even, odd = _join(even, odd, zero, one, maximise)
        odd = repeat(0.0, lanes)
        even = 1.0 - odd
        for port in range(degree - 1, -1, -1):  # and joins it with the xor of the bits after it
            kept, message = (5 * port + 1) * n, load(messages, edge + port * width, lanes)
            before = load(scratch, kept + 3 * n, lanes), load(scratch, kept + 4 * n, lanes)
            against, towards = _join(before[0], before[1], even, odd, maximise)
            even, odd = _join(even, odd, load(scratch, kept + n, lanes), load(scratch, kept + 2 * n, lanes), maximise)
            _send(state, edge + port * width, load(scratch, kept, lanes), message, towards / (against * message), lanes)
    return done


@fused
def _entries(table: Floats, pair: int, lanes: Any) -> tuple[Vector, Vector, Vector]:
    """Entries 01, 10 and 11, relative to 00."""
    return (
        load(table, pair, lanes),
        load(table, table.shape[1] + pair, lanes),
        load(table, 2 * table.shape[1] + pair, lanes),
    )


@fused
def _plus(a: Vector, b: Vector, maximise: bool) -> Vector:
    return where(b > a, b, a) if maximise else a + b


@fused
def _cavity(belief: Vector, message: Vector, likely: Vector) -> tuple[Vector, Vector]:
    """The weights of states 0 and 1, relative to state 1 where that is `likely` and else to state 0."""
    ratio = where(likely, message, belief) / where(likely, belief, message)
    return where(likely, ratio, 1.0), where(likely, 1.0, ratio)


@fused
def _join(even: Vector, odd: Vector, zero: Vector, one: Vector, maximise: bool) -> tuple[Vector, Vector]:
    """The weights of an even and an odd xor of two parts. Nothing cancels, however saturated."""
    return _plus(even * zero, odd * one, maximise), _plus(odd * zero, even * one, maximise)


@fused
def _send(state: Any, edge: int, belief: Vector, message: Vector, gain: Vector, lanes: Any) -> None:
    """The `gain` is the new message over the old, and multiplies the belief too."""
    nodes, beliefs, messages, scratch, step = state
    if step < 1:
        store(scratch, 0, gain)
        _damp(scratch[0], len(lanes), step)
        gain = load(scratch, 0, lanes)
    store(messages, edge, message * gain)
    scatter(beliefs, nodes, edge, belief * gain)


@nested
def _damp(gains: Floats, size: int, step: float) -> None:
    """Go only `step` of the way in logs. Halving it is a square root, which vectorises."""
    while step <= 0.5:
        step *= 2
        for k in range(size):
            gains[k] = sqrt(gains[k])
    if step < 1:
        for k in range(size):
            gains[k] **= step


@borrowing
def _publish(start: int, stop: int, beliefs: Floats, observed: Mask, probs: Floats, escaped: Mask) -> None:
    for copy in range(start, stop):
        wild = 0
        for node in range(beliefs.shape[1]):
            odds = beliefs[copy, node]
            share = 1 / (1 + odds)
            probs[copy, 2 * node], probs[copy, 2 * node + 1] = share, 1.0 if odds == inf else odds * share
            wild += not (((odds > LEAST) & (odds < MOST)) | (observed[copy, node] & (odds >= 0)))
        escaped[copy] |= wild > 0


@borrowing
def _bethe_terms(
    layers: Layers,
    tables: Floats,
    odd: Floats,
    beliefs: Floats,
    messages: Floats,
    evidence: Floats,
    factors: Floats,
    doubts: Floats,
    totals: Floats,
) -> None:
    """Each factor's Z; each node's odds against its likelier state; and the sum of those states' evidence."""
    for copy in range(len(totals)):
        numbers = tables[copy % len(tables)], odd[copy % len(odd)], beliefs[copy], messages[copy], factors[copy]
        for layer in range(len(layers.widths)):
            _weigh(layers, layer, _weigh(layers, layer, 0, numbers, PACK), numbers, SINGLE)
        total = 0.0
        for node in range(beliefs.shape[1]):
            belief, zero, one = beliefs[copy, node], evidence[copy, 2 * node], evidence[copy, 2 * node + 1]
            doubts[copy, node] = 1 / belief if belief > 1 else belief
            total += one if belief > 1 else zero
        totals[copy] = total


@fused
def _weigh(layers: Layers, layer: int, done: int, numbers: Any, lanes: Any) -> int:
    """Write down each factor's Z, pack by pack as in `_update`."""
    table, target, beliefs, messages, terms = numbers
    width, pairs = layers.widths[layer], layers.pair_count
    while done + len(lanes) <= width:
        edge, factor = layers.first_edges[layer] + done, layers.first_factors[layer] + done
        odd = repeat(0.0, lanes) if factor < pairs else load(target, factor - pairs, lanes)
        even = 1.0 - odd
        for port in range(layers.degrees[layer]):
            belief = gather(beliefs, layers.nodes, edge + port * width, lanes)
            zero, one = _cavity(belief, load(messages, edge + port * width, lanes), belief > 1.0)
            if factor < pairs and port:  # the first port has left its cavity in (even, odd)
                t01, t10, t11 = _entries(table, factor, lanes)
                even = even * (zero + t01 * one) + odd * (t10 * zero + t11 * one)
            else:
                even, odd = _join(even, odd, zero, one, False)
        store(terms, factor, even)
        done += len(lanes)
    return done
