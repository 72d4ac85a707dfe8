"""The loops of the junction-tree back end.

Only separators are stored: a clique's table is multiplied out when it is visited. An observed node counts as having
one state, so evidence shrinks the tables of each copy. Nothing is divided, so zeros need no care. A clique
that takes in a sparse table holds only the entries that this table allows.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Floats, Integers
from fgdsl.kernels import borrowing, fused, nested, short_loops
from fgdsl.regions.discrete.junction.cliques import Factors, Tree
from fgdsl.regions.discrete.references import refer
from fgdsl.regions.discrete.semiring import FINE, LOG, MAX, NEGLIGIBLE, SCALED, UNDERFLOW

TINY = 1e-280  # while the product of the inputs' smallest positive weights is above this, nothing underflows
INNER = 128  # entries whose places are listed; those of a larger clique are sums of two listed places
PACKED, WHOLE = True, False
STATES, STATE, STRIDE, COLUMN = range(4)  # of a node; STATE is -1 unless observed, and COLUMN unless listed
FIRST, ROWS, ENTRIES, DISTINCT, WEIGHTS, SHIFTS, WHICH, COPY_STEP, ROW_STEP, ANSWERS, SUPPORT, LISTED = range(12)


class Numbers(NamedTuple):
    """All blocks' arrays end to end, with the states first. Each table's largest log weight has been taken off."""

    blocks: Integers
    which: Integers
    weights: Floats
    shifts: Floats
    lows: Floats  # each table's smallest positive scaled weight
    clamps: Integers  # (batch, nodes), or no rows


class Work(NamedTuple):
    nodes: Integers
    supports: Integers  # for each sparse block, a column of states for each port, of its entries that are not 0
    listed: Integers  # (1,): how many such entries the clique at hand has, or 0
    places: Integers  # (2, enough)
    tables: Floats
    sums: Floats  # (2, enough)
    up: Floats
    down: Floats
    lows: Floats  # (cliques, 3): of the message up, of the message down, and of the product of the inputs


class Answers(NamedTuple):
    offsets: Integers
    marginals: Floats  # (batch, all states)
    beliefs: Floats  # of queries and sites: (states, batch, rows) for each block
    counts: Floats  # laid out as the weights are, or empty


class Choices(NamedTuple):
    """Configurations that are being chosen: some draws, or the best one."""

    states: Integers  # (batch, nodes, count)
    uniforms: Floats  # of the same shape; not read for the best one
    totals: Floats  # (count,): of the entries that each has seen so far
    waiting: Integers  # for each state of a separator, the first configuration that has it, or -1
    behind: Integers  # (count,): the next one with the same state


@borrowing
def shift_tables(blocks: Integers, weights: Floats, shifts: Floats, lows: Floats) -> None:
    """`lows` are left as logs."""
    for block in blocks:
        distinct = block[DISTINCT]
        top, low = shifts[block[SHIFTS] :], lows[block[SHIFTS] :]
        for u in range(distinct):
            top[u], low[u] = -np.inf, 0.0
        for entry in range(block[ENTRIES]):
            row = weights[block[WEIGHTS] + entry * distinct :]
            for u in range(distinct):
                top[u] = max(top[u], row[u])
        for entry in range(block[ENTRIES]):
            row = weights[block[WEIGHTS] + entry * distinct :]
            for u in range(distinct):
                if row[u] > -np.inf:
                    row[u] -= top[u]
                    low[u] = min(low[u], row[u])


@nested
def _locate(clique: Integers, scope: Integers, packed: bool, step: int, work: Work) -> tuple[int, int, int]:
    """Entry (o, i) of the clique is at `places[1, o] + places[0, i]` of an array over `scope`.

    A `packed` array has no room for the other states of observed nodes. Gives the counts of i and o, and its length.
    """
    nodes, places, base, stride = work.nodes, work.places, 0, step
    for i in range(len(scope) - 1, -1, -1):
        node = scope[i]
        nodes[node, STRIDE] = stride
        base += 0 if packed else max(nodes[node, STATE], 0) * stride
        stride *= 1 if packed and nodes[node, STATE] >= 0 else nodes[node, STATES]
    places[0, 0], places[1, 0] = 0, base
    level, count, inner = min(work.listed[0], 1), 1, work.listed[0]
    for j in range(inner):
        places[0, j] = 0
    for i in range(len(clique) - 1, -1, -1):
        node = clique[i]
        if nodes[node, COLUMN] >= 0:
            column, move = work.supports[nodes[node, COLUMN] :], nodes[node, STRIDE]
            for j in range(inner):
                places[0, j] += column[j] * move
        elif nodes[node, STATE] < 0:
            if level == 0 and count * nodes[node, STATES] > INNER and count >= 16:
                level, count, inner = 1, 1, count
            at = np.uintp(count)
            for state in range(1, nodes[node, STATES]):
                move = state * nodes[node, STRIDE]
                for j in range(count):
                    places[level, at] = places[level, j] + move
                    at += np.uintp(1)
            count *= nodes[node, STATES]
    for node in scope:
        nodes[node, STRIDE] = 0
    return (inner, count, stride) if level else (count, 1, stride)


@fused
def _flatten(mode: int, table: Floats) -> None:
    for k in range(len(table)):
        table[k] = 1.0 if mode == SCALED else 0.0


@fused
def _absorb(mode: int, table: Floats, source: Floats, places: Integers, inner: int, outer: int) -> None:
    for o in range(outer):
        row, part = table[o * inner :], source[places[1, o] :]
        if mode == SCALED:
            for i in range(inner):
                row[i] *= part[np.uintp(places[0, i])]
        else:
            for i in range(inner):
                row[i] += part[np.uintp(places[0, i])]


@nested
def _project(mode: int, table: Floats, out: Floats, spare: Floats, places: Integers, inner: int, outer: int) -> tuple:
    """Sum or maximise into `out`, and bring its largest to 1. Gives that largest, and the smallest positive left."""
    zero = 0.0 if mode == SCALED else -np.inf
    for k in range(len(out)):
        out[k] = zero
    for o in range(outer):
        row, part = table[o * inner :], out[places[1, o] :]
        if mode == SCALED:
            for i in range(inner):
                part[np.uintp(places[0, i])] += row[i]
        else:
            for i in range(inner):
                at = np.uintp(places[0, i])
                part[at] = row[i] if row[i] > part[at] else part[at]
    if mode == LOG:
        _add_the_rest(table, out, spare, places, inner, outer)
    top, low = zero, np.inf
    for k in range(len(out)):
        top = out[k] if out[k] > top else top
        positive = out[k] if out[k] > 0 else np.inf
        low = positive if positive < low else low
    if top > zero:
        for k in range(len(out)):
            out[k] = out[k] * (1 / top) if mode == SCALED else out[k] - top
    return top, low / top if mode == SCALED else 1.0


@nested
def _add_the_rest(table: Floats, out: Floats, sums: Floats, places: Integers, inner: int, outer: int) -> None:
    """Turn the largest terms into logs of sums."""
    for k in range(len(out)):
        sums[k] = 0.0
    for o in range(outer):
        for i in range(inner):
            k = places[1, o] + places[0, i]
            below = table[o * inner + i] - out[k]
            if below > NEGLIGIBLE:
                sums[k] += np.exp(below) if below < 0 else 1.0
    for k in range(len(out)):
        if sums[k] > 1:
            out[k] += np.log(sums[k])


@nested
def _to_probabilities(mode: int, belief: Floats) -> None:
    total = 0.0
    for k in range(len(belief)):
        belief[k] = np.exp(belief[k]) if mode == LOG else belief[k]
        total += belief[k]
    for k in range(len(belief)):
        belief[k] /= total


@fused
def _entries(scope: Integers, nodes: Integers) -> int:
    count = 1
    for node in scope:
        count *= nodes[node, STATES] if nodes[node, STATE] < 0 else 1
    return count


@fused
def _enter(factors: Factors, blocks: Integers, work: Work, clique: Integers, inputs: Integers) -> int:
    """Lay out a clique's table, by the first sparse table with no observed node if there is one. Gives its length."""
    nodes, work.listed[0] = work.nodes, 0
    if len(work.supports):
        for node in clique:
            nodes[node, COLUMN] = -1
        for item in inputs:
            if item < factors.first_query and blocks[factors.block[item], LISTED]:
                block, scope = (
                    blocks[factors.block[item]],
                    factors.nodes[factors.starts[item] : factors.starts[item + 1]],
                )
                if _entries(scope, nodes) == block[ENTRIES]:
                    work.listed[0] = block[LISTED]
                    for port in range(len(scope)):
                        nodes[scope[port], COLUMN] = block[SUPPORT] + port * block[LISTED]
                    return _entries(clique, nodes) // block[ENTRIES] * block[LISTED]
    return _entries(clique, nodes)


@fused
def _choice(block: Integers, which: Integers, copy: int, factor: int) -> int:
    return which[block[WHICH] + copy * block[COPY_STEP] + (factor - block[FIRST]) * block[ROW_STEP]]


@nested
def _take_in(
    mode: int,
    factors: Factors,
    tree: Tree,
    numbers: Numbers,
    work: Work,
    copy: int,
    c: int,
    inputs: Integers,
    table: Floats,
) -> tuple[float, float]:
    """Multiply some inputs into clique c's table. Gives the sum of their shifts, and the product of their lows."""
    clique, shift, low = tree.members[tree.starts[c] : tree.starts[c + 1]], 0.0, 1.0
    for item in inputs:
        child = item - len(factors.block)
        if child >= 0:
            scope, step = tree.members[tree.starts[child] + tree.own[child] : tree.starts[child + 1]], 1
            source = work.up[tree.slots[child] :]
            low *= work.lows[child, 0]
        elif factors.first_query <= item < factors.first_site:
            continue
        else:
            block = numbers.blocks[factors.block[item]]
            choice = _choice(block, numbers.which, copy, item)
            scope, step = factors.nodes[factors.starts[item] : factors.starts[item + 1]], block[DISTINCT]
            source = numbers.weights[block[WEIGHTS] + choice :]
            shift += numbers.shifts[block[SHIFTS] + choice]
            low *= numbers.lows[block[SHIFTS] + choice]
        inner, outer, _ = _locate(clique, scope, child >= 0, step, work)
        _absorb(mode, table, source, work.places, inner, outer)
    return shift, low


@nested
def _collect(mode: int, factors: Factors, tree: Tree, numbers: Numbers, work: Work, copy: int) -> tuple[float, int]:
    """Send the messages up. Gives the log weight and a status."""
    log_weight, scale = 0.0, 1.0
    for c in range(len(tree.own)):
        clique = tree.members[tree.starts[c] : tree.starts[c + 1]]
        inputs = tree.inputs[tree.first_input[c] : tree.first_input[c + 1]]
        table = work.tables[: _enter(factors, numbers.blocks, work, clique, inputs)]
        _flatten(mode, table)
        shift, work.lows[c, 2] = _take_in(mode, factors, tree, numbers, work, copy, c, inputs, table)
        if mode == SCALED and work.lows[c, 2] < TINY:
            return 0.0, UNDERFLOW
        top, work.lows[c, 0] = _belief(
            mode, clique, clique[tree.own[c] :], PACKED, table, work, work.up[tree.slots[c] :]
        )
        if top == (0.0 if mode == SCALED else -np.inf):
            return 0.0, clique[0]
        log_weight += shift if mode == SCALED else shift + top
        scale *= top if mode == SCALED else 1.0
        if not 1e-20 < scale < 1e20:
            log_weight, scale = log_weight + np.log(scale), 1.0
    return log_weight + np.log(scale), FINE


@fused
def _offer(mode: int, weight: float, total: float, uniform: float) -> tuple[bool, float, float]:
    """Whether an entry replaces the choice among those before it; their new total; and a uniform number again."""
    if mode == MAX:
        return weight > total, max(weight, total), uniform
    total = total + weight if mode == SCALED else np.logaddexp(total, weight)
    share = weight / total if mode == SCALED else np.exp(weight - total)
    taken = uniform < share or share == 1
    return taken, total, uniform / share if taken else (uniform - share) / (1 - share)


@nested
def _choose(mode: int, clique: Integers, table: Floats, work: Work, choices: Choices, copy: int) -> None:
    """Give the clique's own node a state in each configuration, given the states chosen for the separator."""
    short_loops()
    nodes, places, zero = work.nodes, work.places, 0.0 if mode == SCALED else -np.inf
    states, (totals, waiting, behind) = choices.states[copy], (choices.totals, choices.waiting, choices.behind)
    own, uniforms = states[clique[0]], choices.uniforms[copy, clique[0]]
    inner, outer, length = _locate(clique, clique[1:], PACKED, 1, work)
    for k in range(length):
        waiting[k] = -1
    for n in range(len(own)):
        wanted = 0
        for node in clique[1:]:
            wanted = wanted * nodes[node, STATES] + states[node, n] if nodes[node, STATE] < 0 else wanted
        totals[n], behind[n], waiting[wanted] = zero, waiting[wanted], n
    for o in range(outer):
        for i in range(inner):
            n, weight = waiting[places[1, o] + places[0, i]], table[o * inner + i]
            while n >= 0 and weight > zero:
                taken, totals[n], uniforms[n] = _offer(mode, weight, totals[n], uniforms[n])
                own[n], n = o * inner + i if taken else own[n], behind[n]
    _locate(clique, clique[:1], WHOLE, 1, work)
    for n in range(len(own)):
        own[n] = places[1, own[n] // inner] + places[0, own[n] % inner]


@nested
def _belief(
    mode: int, clique: Integers, scope: Integers, packed: bool, table: Floats, work: Work, out: Floats
) -> tuple:
    """Project the table on `scope`, into the start of `out`."""
    inner, outer, length = _locate(clique, scope, packed, 1, work)
    return _project(mode, table, out[:length], work.sums[1], work.places, inner, outer)


@nested
def _answer(
    mode: int,
    factors: Factors,
    numbers: Numbers,
    work: Work,
    answers: Answers,
    copy: int,
    item: int,
    clique: Integers,
    table: Floats,
) -> None:
    """Write down a table's counts, a query's belief, or a site's cavity."""
    scope, block = factors.nodes[factors.starts[item] : factors.starts[item + 1]], numbers.blocks[factors.block[item]]
    belief = work.sums[0, : block[ENTRIES]]
    _belief(mode, clique, scope, WHOLE, table, work, belief)
    if item < factors.first_site:
        _to_probabilities(mode, belief)
    if item < factors.first_query:
        out, step = answers.counts[block[WEIGHTS] + _choice(block, numbers.which, copy, item) :], block[DISTINCT]
    else:
        out = answers.beliefs[block[ANSWERS] + copy * block[ROWS] + item - block[FIRST] :]
        step = len(answers.marginals) * block[ROWS]
    for k in range(len(belief)):
        out[k * step] += belief[k]


@nested
def _distribute(
    mode: int, factors: Factors, tree: Tree, numbers: Numbers, work: Work, answers: Answers, copy: int, c: int
) -> None:
    """Answer clique c's sites and children, each with the product of all else, and then read off its beliefs.

    Table l holds the product of all but an aligned group of 2^l of those, so n of them take n log n products.
    """
    clique = tree.members[tree.starts[c] : tree.starts[c + 1]]
    inputs = tree.inputs[tree.first_input[c] : tree.first_input[c + 1]]
    size, known, levels = _enter(factors, numbers.blocks, work, clique, inputs), 0, 0
    while known < len(inputs) and inputs[known] < factors.first_site:
        known += 1
    askers = inputs[known:]
    while 1 << levels < len(askers):
        levels += 1
    table = work.tables[levels * size : (levels + 1) * size]
    _flatten(mode, table)
    if not tree.alone[c]:
        inner, outer, _ = _locate(clique, clique[tree.own[c] :], PACKED, 1, work)
        _absorb(mode, table, work.down[tree.slots[c] :], work.places, inner, outer)
    _take_in(mode, factors, tree, numbers, work, copy, c, inputs[:known], table)
    for i in range(len(askers)):
        for level in range(levels - 1, -1, -1):
            if i & ((1 << level) - 1) == 0:
                above, table = work.tables[(level + 1) * size :], work.tables[level * size : (level + 1) * size]
                for k in range(size):
                    table[k] = above[k]
                other = ((i >> level) ^ 1) << level
                _take_in(mode, factors, tree, numbers, work, copy, c, askers[other : other + (1 << level)], table)
        child = askers[i] - len(factors.block)
        if child < 0:
            _answer(mode, factors, numbers, work, answers, copy, askers[i], clique, table)
        elif not tree.alone[child]:
            scope = tree.members[tree.starts[child] + tree.own[child] : tree.starts[child + 1]]
            _, work.lows[child, 1] = _belief(mode, clique, scope, PACKED, table, work, work.down[tree.slots[child] :])
    _take_in(mode, factors, tree, numbers, work, copy, c, askers[max(0, len(askers) - 1) :], table)
    for i in range(len(clique)):
        if tree.home[clique[i]] == c:
            belief = answers.marginals[copy, answers.offsets[clique[i]] : answers.offsets[clique[i] + 1]]
            _belief(mode, clique, clique[i : i + 1], WHOLE, table, work, belief)
            if mode != MAX:
                _to_probabilities(mode, belief)
    for item in inputs[: 0 if mode == MAX else known]:
        if item >= factors.first_query or len(answers.counts):
            _answer(mode, factors, numbers, work, answers, copy, item, clique, table)


@nested
def _observe(clamps: Integers, copy: int, nodes: Integers) -> None:
    for node in range(len(nodes) if len(clamps) else 0):
        nodes[node, STATE] = clamps[copy, node]


@borrowing
def propagate(
    mode: int, factors: Factors, tree: Tree, numbers: Numbers, work: Work, answers: Answers, start: int, stop: int
) -> tuple[float, int, int]:
    """Solve a range of copies. Gives their log weight, a status, and the copy that it concerns."""
    total, given, room, out = 0.0, refer(numbers), refer(work), refer(answers)
    rows, cliques = refer(factors), refer(tree)
    for copy in range(start, stop):
        _observe(numbers.clamps, copy, work.nodes)
        log_weight, status = _collect(mode, rows, cliques, given, room, copy)
        if status != FINE:
            return total, status, copy
        total += log_weight
        for c in range(len(tree.own) - 1, -1, -1):
            if mode == SCALED and not tree.alone[c] and work.lows[c, 1] * work.lows[c, 2] < TINY:
                return total, UNDERFLOW, copy
            _distribute(mode, rows, cliques, given, room, out, copy, c)
    return total, FINE, stop


@borrowing
def backtrack(
    mode: int, factors: Factors, tree: Tree, numbers: Numbers, work: Work, choices: Choices, start: int, stop: int
) -> tuple[float, int, int]:
    """The same, but from the roots down it chooses states: the best ones for `MAX`, and else random ones."""
    total, given, room, out = 0.0, refer(numbers), refer(work), refer(choices)
    rows, cliques = refer(factors), refer(tree)
    for copy in range(start, stop):
        _observe(numbers.clamps, copy, work.nodes)
        log_weight, status = _collect(mode, rows, cliques, given, room, copy)
        if status != FINE:
            return total, status, copy
        total += log_weight
        for c in range(len(tree.own) - 1, -1, -1):
            clique = tree.members[tree.starts[c] : tree.starts[c + 1]]
            inputs = tree.inputs[tree.first_input[c] : tree.first_input[c + 1]]
            table = work.tables[: _enter(rows, numbers.blocks, room, clique, inputs)]
            _flatten(mode, table)
            _take_in(mode, rows, cliques, given, room, copy, c, inputs, table)
            _choose(mode, clique, table, room, out, copy)
    return total, FINE, stop
