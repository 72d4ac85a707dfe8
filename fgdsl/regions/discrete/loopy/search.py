"""The search for one consistent configuration, guided by max-product's messages."""

from __future__ import annotations

from math import inf

import numpy as np

from fgdsl.arrays import Floats, Integers
from fgdsl.kernels import borrowing, short_loops
from fgdsl.regions.discrete.form import Impossible
from fgdsl.regions.discrete.loopy.graph import Wiring
from fgdsl.regions.discrete.loopy.logs import Logs
from fgdsl.regions.discrete.loopy.updates import Copy, Scratch, propose, select
from fgdsl.regions.discrete.references import refer

SEARCH_UPDATES, SEARCH_SWEEPS = 3_000_000, 100  # a search gives up after the sum of these
FOUND, EXHAUSTED, GAVE_UP = range(3)


def search(logs: Logs, c: int) -> Integers | None:
    """One configuration of non-zero weight, the best one in a forest; None if the search gives up."""
    graph, zeros = logs.graph, logs.zeros[c].copy()
    states, marks = np.zeros((2, graph.node_count), np.intp)
    trail, updated = np.empty((len(zeros) + 1, 3), np.intp), np.zeros(len(graph.wiring.starts), np.intp)
    work = states, marks, trail, updated, np.empty(graph.sizes.max())
    plan = *graph.neighbours, _decision_order(logs, c), SEARCH_UPDATES + SEARCH_SWEEPS * len(graph.wiring.nodes)
    outcome = _search(graph.wiring, logs.copies, c, logs.scratch, logs.tree, logs.flips, *plan, logs.maximise, *work)
    logs.zeros[c] = zeros
    if outcome == EXHAUSTED:
        raise Impossible(int(logs.weights.copies[c]))
    return states if outcome == FOUND else None


def _decision_order(logs: Logs, c: int) -> Integers:
    """Counted bits go last, the likeliest ones first, since a few ones often settle all the others."""
    graph, order = logs.graph, logs.graph.decision_order
    if not graph.count_count or graph.is_forest:
        return order
    against, beliefs = np.full(len(order), -inf), logs.log_beliefs()[c]
    for counts in logs.weights.form.counts:
        first = graph.wiring.offsets[counts.nodes]
        against[counts.nodes] = beliefs[first] - beliefs[first + 1]
    return order[np.argsort(against[order], kind="stable")]


@borrowing
def _search(
    wiring: Wiring,
    copies: Copy,
    c: int,
    scratch: Scratch,
    tree: Floats | None,
    flips: Floats | None,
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
    short_loops()
    copy = select(copies, c)
    offsets, zeros, graph, numbers, room = wiring.offsets, copy.zeros, refer(wiring), refer(copy), refer(scratch)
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
            propose(graph, numbers, room, tree, flips, factors[k], maximise)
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
            states[node], marks[depth] = 0, length
            for state in range(offsets[node + 1] - offsets[node]):
                states[node] = state if scores[state] > scores[states[node]] else states[node]
            depth += 1
            for state in range(offsets[node], offsets[node + 1]):
                if state != offsets[node] + states[node] and not zeros[state]:
                    zeros[state], trail[length, 0], trail[length, 1], trail[length, 2] = 1, node, state, time
                    length += 1
    return FOUND
