"""Belief propagation on two-state nodes under pairwise tables and parity checks, with no exp or log.

A belief or message is one number, the odds of state 1. Factors that share no node form a layer, which is updated in
vector loops. Nothing is clipped: a copy whose odds leave the range of doubles is marked as escaped, to be run in logs.
"""

from __future__ import annotations

from math import inf, log, sqrt
from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, Integers, Mask
from fgdsl.kernels import borrowing, nested
from fgdsl.regions.discrete.loopy.graph import Graph
from fgdsl.regions.discrete.loopy.logs import WARM_FLOOR, Logs
from fgdsl.regions.discrete.loopy.weights import Weights

WIDEST_CHECK = 256  # a check's unscaled sums reach 2^degree
LAYER_EDGES = 768  # so that a layer's working arrays stay in the first cache
LEAST, MOST = 1e-290, 1e290  # odds
TABLE_SPREAD = 80.0  # in logs, around a pair's first entry
CERTAIN = 1e200  # odds that no such pair can tell from infinite ones, to double precision
COLOURS = 62
TILE = 32  # times the root of the number of pairs


class Layers(NamedTuple):
    """Layer l has `widths[l]` factors of one degree. Its edges are listed port by port, and pairs come first.

    The indices are unsigned, which lets the loops vectorise.
    """

    degrees: Array
    widths: Array
    first_edges: Array
    first_factors: Array
    pair_count: int
    nodes: Array  # of each edge
    edges: Integers  # the graph's number for each edge
    factors: Integers  # and for each factor


def layers_of(graph: Graph) -> Layers | None:
    """None if the graph needs logs. A forest is quicker in logs, whose schedule solves it in one iteration."""
    starts, nodes, pairs = graph.wiring.starts, graph.wiring.nodes, graph.table_count
    degrees = np.diff(starts)
    suited = not graph.count_count and (graph.sizes == 2).all() and (degrees[:pairs] == 2).all()
    if not suited or graph.is_forest or degrees.max() > WIDEST_CHECK:
        return None
    levels = np.empty(len(degrees), np.intp)
    _levels(starts, nodes, pairs, levels, *np.zeros((2, graph.node_count), np.intp))
    keys = levels * (WIDEST_CHECK + 1) + degrees
    factors = np.argsort(keys, kind="stable")
    keys, degrees = keys[factors], degrees[factors]
    bounds = np.flatnonzero(np.diff(keys, prepend=-1, append=-1))
    layers, edges = np.empty((4, len(keys)), np.uintp), np.empty(len(nodes), np.intp)
    count = _arrange(starts, factors, bounds, layers, edges)
    degrees, widths, first_edges, first_factors = layers[:, :count]
    return Layers(degrees, widths, first_edges, first_factors, pairs, nodes[edges].astype(np.uint32), edges, factors)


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
            self._tables, self._observed, self.beliefs = np.exp(tables), np.isinf(log_odds), np.exp(log_odds)
        self._odd = weights.odd.take(layers.factors[pairs:] - pairs, axis=1).astype(np.float64)
        self.messages = np.ones((count, len(layers.nodes))) if messages is None else messages
        if messages is not None:
            with np.errstate(all="ignore"):
                for beliefs, own in zip(self.beliefs, messages, strict=True):
                    np.multiply.at(beliefs, layers.nodes, own)
        self.probs = np.empty_like(evidence)
        self._scratch = np.empty((6, 2 * LAYER_EDGES + 8))
        _publish(np.arange(count), self.beliefs, self._observed, self.probs, self.escaped)

    def restarted(self, weights: Weights) -> Odds:
        return Odds(weights, self.layers, self.messages.clip(np.exp(WARM_FLOOR), np.exp(-WARM_FLOOR)))

    def in_logs(self) -> Logs:
        """The copies that escaped have flat messages."""
        odds = np.empty_like(self.messages)
        odds[:, self.layers.edges] = np.where(self.escaped[:, None], 1.0, self.messages)
        return Logs(self.weights, _as_logs(odds))

    def sweep(self, active: Integers, damping: Floats, iteration: int) -> None:
        """Pairs are swept in alternate directions, to carry news both ways along a chain."""
        backward = iteration % 2 == 0 and self.layers.pair_count > 0
        numbers = self._tables, self._odd, self.beliefs, self.messages, self._scratch
        _sweep(self.layers, active, damping, backward, self.maximise, *numbers)
        _publish(active, self.beliefs, self._observed, self.probs, self.escaped)

    def marginals(self) -> Floats:
        return self.probs

    def log_beliefs(self) -> Floats:
        """Each node's peak is 0."""
        return _as_logs(self.beliefs)

    def bethe(self) -> Floats:
        totals = np.empty(len(self.beliefs))
        numbers = self._tables, self._odd, self.beliefs, self.messages, self.weights.evidence
        _bethe(self.layers, self.weights.graph.degrees, *numbers, totals, *self._scratch[:4])
        self.escaped |= ~np.isfinite(totals)
        return np.where(self.escaped, 0.0, totals) + self._corners


def _as_logs(odds: Floats) -> Floats:
    """The log weights of both states, with peak 0."""
    with np.errstate(divide="ignore"):
        log_odds = np.log(odds)
    return np.minimum(np.stack([-log_odds, log_odds], axis=-1), 0.0).reshape(len(odds), -1)


@borrowing
def _levels(starts: Integers, nodes: Integers, pairs: int, levels: Integers, latest: Integers, taken: Integers) -> None:
    """Pairs that share a node keep their order. Checks take the first colour that is free at all their nodes.

    Each tile of pairs comes after the one before, so that a lattice's layers do not stride over all of memory.
    """
    tile, floor, deepest = max(4096, int(TILE * sqrt(pairs))), 0, 0
    for factor in range(len(levels)):
        floor = deepest if factor % tile == 0 and factor < pairs else floor
        level, used, colour = floor, 0, 0
        for edge in range(starts[factor], starts[factor + 1]):
            level, used = max(level, latest[nodes[edge]]), used | taken[nodes[edge]]
        while colour < COLOURS and used >> colour & 1:
            colour += 1
        coloured = factor >= pairs and colour < COLOURS
        for edge in range(starts[factor], starts[factor + 1]):
            taken[nodes[edge]] |= coloured << colour
            latest[nodes[edge]] = latest[nodes[edge]] if coloured else level + 1
        deepest = max(deepest, level + 1)
        levels[factor] = level if factor < pairs else pairs + (colour if coloured else COLOURS + level)


@borrowing
def _arrange(starts: Integers, factors: Integers, bounds: Integers, layers: Array, edges: Integers) -> int:
    """Cut each stretch of `factors` between `bounds` into layers."""
    count = edge = 0
    for stretch in range(len(bounds) - 1):
        degree = starts[factors[bounds[stretch]] + 1] - starts[factors[bounds[stretch]]]
        widest = LAYER_EDGES // degree
        widest -= widest % 16 if widest > 16 else 0
        for first in range(bounds[stretch], bounds[stretch + 1], widest):
            width = min(widest, bounds[stretch + 1] - first)
            layers[0, count], layers[1, count], layers[2, count], layers[3, count] = degree, width, edge, first
            count += 1
            for port in range(degree):
                for k in range(first, first + width):
                    edges[edge] = starts[factors[k]] + port
                    edge += 1
    return count


@nested
def _plus(a: float, b: float, maximise: bool) -> float:
    return b if maximise and b > a else a if maximise else a + b


@nested
def _cavity(belief: float, message: float) -> tuple[float, float]:
    """The weights of states 0 and 1, of which the larger is 1."""
    likely = belief > message
    ratio = (message if likely else belief) / (belief if likely else message)
    return ratio if likely else 1.0, 1.0 if likely else ratio


@borrowing
def _sweep(
    layers: Layers,
    active: Integers,
    damping: Floats,
    backward: bool,
    maximise: bool,
    tables: Floats,
    odd: Floats,
    all_beliefs: Floats,
    all_messages: Floats,
    scratch: Floats,
) -> None:
    """Each layer's gathered beliefs give `gains`, the new messages over the old, which then multiply both."""
    pairs, nodes, gathered, gains = np.uintp(layers.pair_count), layers.nodes, scratch[0], scratch[1]
    zero, one, evens, odds = scratch[2], scratch[3], scratch[4], scratch[5]
    for copy in active:
        beliefs, messages = all_beliefs[copy], all_messages[copy]
        table, target = tables[copy % len(tables)], odd[copy % len(odd)]
        for step in range(len(layers.widths)):
            layer = len(layers.widths) - 1 - step if backward else step
            degree, width = layers.degrees[layer], layers.widths[layer]
            first, factor, size = layers.first_edges[layer], layers.first_factors[layer], degree * width
            for k in range(size):
                gathered[k] = beliefs[nodes[first + k]]
            if factor < pairs:
                _pair_gains(table, factor, width, gathered, messages, first, gains, maximise)
            else:
                for k in range(size):
                    zero[k], one[k] = _cavity(gathered[k], messages[first + k])
                _prefixes(target, factor - pairs, degree, width, zero, one, evens, odds, maximise)
                _check_gains(degree, width, zero, one, evens, odds, messages, first, gains, maximise)
            if damping[copy] > 0:
                _damp(gains, size, 1 - damping[copy])
            for k in range(size):
                messages[first + k] *= gains[k]
                gathered[k] *= gains[k]
            for k in range(size):
                beliefs[nodes[first + k]] = gathered[k]


@nested
def _pair_gains(
    table: Floats, pair: int, width: int, beliefs: Floats, messages: Floats, first: int, gains: Floats, maximise: bool
) -> None:
    """`table` holds each pair's entries 01, 10 and 11, relative to 00. A cavity is (old message, belief)."""
    for left in range(width):
        right = left + width
        t01, t10, t11 = table[0, pair + left], table[1, pair + left], table[2, pair + left]
        left0, left1 = messages[first + left], min(beliefs[left], CERTAIN)
        right0, right1 = messages[first + right], min(beliefs[right], CERTAIN)
        gains[left] = _plus(t10 * right0, t11 * right1, maximise) / (_plus(right0, t01 * right1, maximise) * left0)
        gains[right] = _plus(t01 * left0, t11 * left1, maximise) / (_plus(left0, t10 * left1, maximise) * right0)


@nested
def _join(even: float, odd: float, zero: float, one: float, maximise: bool) -> tuple[float, float]:
    """The weights of an even and an odd xor of two parts. Nothing cancels, however saturated."""
    return _plus(even * zero, odd * one, maximise), _plus(odd * zero, even * one, maximise)


@nested
def _prefixes(
    target: Floats,
    check: int,
    ports: int,
    width: int,
    zero: Floats,
    one: Floats,
    evens: Floats,
    odds: Floats,
    maximise: bool,
) -> None:
    """For each of `ports`, the xor of the check's target and all bits before it."""
    for k in range(width):
        evens[k], odds[k] = 1 - target[check + k], target[check + k]
    for port in range(ports - np.uintp(1)):
        for k in range(port * width, port * width + width):
            evens[k + width], odds[k + width] = _join(evens[k], odds[k], zero[k], one[k], maximise)


@nested
def _check_gains(
    degree: int,
    width: int,
    zero: Floats,
    one: Floats,
    evens: Floats,
    odds: Floats,
    messages: Floats,
    first: int,
    gains: Floats,
    maximise: bool,
) -> None:
    """A message joins its prefix with the xor of the bits after it, which gathers in the last port's cavity."""
    last = degree * width - width
    for k in range(last, last + width):
        gains[k] = odds[k] / (evens[k] * messages[first + k])
    for port in range(np.uintp(1), degree):
        start = (last - port * width) % last  # LLVM keeps the inner loop scalar if it sees this step down
        for k in range(width):
            edge, even, odd = start + k, zero[last + k], one[last + k]
            against, towards = _join(evens[edge], odds[edge], even, odd, maximise)
            gains[edge] = towards / (against * messages[first + edge])
            zero[last + k], one[last + k] = _join(even, odd, zero[edge], one[edge], maximise)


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
def _publish(active: Integers, beliefs: Floats, observed: Mask, probs: Floats, escaped: Mask) -> None:
    for copy in active:
        wild = 0
        for node in range(beliefs.shape[1]):
            odds = beliefs[copy, node]
            share = 1 / (1 + odds)
            probs[copy, 2 * node], probs[copy, 2 * node + 1] = share, 1.0 if odds == inf else odds * share
            wild += not (((odds > LEAST) & (odds < MOST)) | (observed[copy, node] & (odds >= 0)))
        escaped[copy] |= wild > 0


@borrowing
def _bethe(
    layers: Layers,
    degrees: Integers,
    tables: Floats,
    odd: Floats,
    all_beliefs: Floats,
    all_messages: Floats,
    evidence: Floats,
    totals: Floats,
    zero: Floats,
    one: Floats,
    evens: Floats,
    odds: Floats,
) -> None:
    """Σ log Z(factor) + Σ (1 − degree) log Z(node) + the evidence, all relative to each node's likelier state."""
    pairs = np.uintp(layers.pair_count)
    for copy in range(len(totals)):
        beliefs, messages = all_beliefs[copy], all_messages[copy]
        table, target = tables[copy % len(tables)], odd[copy % len(odd)]
        total, product = 0.0, 1.0
        for layer in range(len(layers.widths)):
            degree, width = layers.degrees[layer], layers.widths[layer]
            first, factor = layers.first_edges[layer], layers.first_factors[layer]
            for k in range(degree * width):
                one[k] = beliefs[layers.nodes[first + k]]
            for k in range(degree * width):
                belief, message = one[k], messages[first + k]
                ratio = (message if belief > 1 else belief) / (belief if belief > 1 else message)
                zero[k], one[k] = ratio if belief > 1 else 1.0, 1.0 if belief > 1 else ratio
            if factor < pairs:
                for k in range(width):
                    f, j = factor + k, width + k
                    evens[width + j] = zero[k] * (zero[j] + table[0, f] * one[j]) + one[k] * (
                        table[1, f] * zero[j] + table[2, f] * one[j]
                    )
            else:
                _prefixes(target, factor - pairs, degree + np.uintp(1), width, zero, one, evens, odds, False)
            for k in range(width):
                total, product = _accumulate(total, product, evens[degree * width + k])
        for node, belief in enumerate(beliefs):
            total += evidence[copy, 2 * node + (belief > 1)]
            doubt = 1 / belief if belief > 1 else belief
            total += (1 - degrees[node]) * (
                log(1 + doubt) if doubt > 1e-4 else doubt * (1 - doubt * (1 / 2 - doubt / 3))
            )
        totals[copy] = total + log(product)


@nested
def _accumulate(total: float, product: float, term: float) -> tuple[float, float]:
    """Add log(term) to total + log(product), rarely taking a log."""
    if 1e-200 < product * term < 1e200:
        return total, product * term
    return total + log(product) + log(term), 1.0
