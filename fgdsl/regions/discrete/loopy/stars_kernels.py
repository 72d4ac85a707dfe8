"""The kernels of the stars back end. An edge is one bit of a count, linked by a 2 × 2 table to a hub."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, Integers, Mask
from fgdsl.kernels import borrowing, nested
from fgdsl.regions.discrete.loopy.counting import count_messages


class Stars(NamedTuple):
    """Star s has the edges `starts[s]:starts[s + 1]`, in runs with one link, over which the loops vectorise."""

    starts: Integers
    first_runs: Integers
    run_starts: Array
    run_links: Array
    links: Floats  # (tables, 4), by the bit's state and then the hub's; the first makes them equal
    hubs: Array  # of each edge
    own: Floats  # log odds of each edge's bit
    tables: Floats  # of each count
    hard: float  # stands for infinity, so that a message can be taken out of a belief again


class Messages(NamedTuple):
    """Log odds along each edge, and what each star found."""

    to_links: Floats
    to_hubs: Floats
    likeliest: Integers  # edges, best first: one more than may be on
    ones: Integers  # how many of them are on
    bars: Floats  # the cavity of the last of them. A bit below it changes nothing
    values: Floats  # of the best choice, relative to all bits off


class Scratch(NamedTuple):
    bits: Floats
    top: Floats
    up: Floats
    down: Floats


@borrowing
def tally(nodes: Integers, counts: Array) -> None:
    """Counts as far as 2."""
    for node in nodes:
        counts[np.uintp(node)] = min(counts[np.uintp(node)] + 1, 2)


@borrowing
def add_odds(nodes: Integers, log_weights: Floats, which: Integers, odds: Floats) -> None:
    for row in range(len(nodes)):
        table = np.uintp(which[row if len(which) > 1 else 0])
        odds[np.uintp(nodes[row])] += log_weights[1, table] - log_weights[0, table]


@borrowing
def weigh(left: Integers, right: Integers, log_weights: Floats, which: Integers, states: Array) -> float:
    total, stride = 0.0, len(log_weights) - 2
    for row in range(len(left)):
        entry = stride * states[np.uintp(left[row])] + states[np.uintp(right[row])]
        total += log_weights[np.uintp(entry), np.uintp(which[row if len(which) > 1 else 0])]
    return total


@borrowing
def weigh_counts(starts: Integers, nodes: Integers, tables: Floats, states: Array) -> float:
    total = 0.0
    for star in range(len(tables)):
        ones = 0
        for edge in range(np.uintp(starts[star]), np.uintp(starts[star + 1])):
            ones += states[np.uintp(nodes[edge])]
        total += tables[star, min(ones, tables.shape[1] - 1)]
    return total


@borrowing
def link(
    left: Integers, right: Integers, which: Integers, first: int, is_hub: Mask, hub_of: Array, link_of: Array
) -> bool:
    """False unless each pair joins a leaf to a hub."""
    for row in range(len(left)):
        a, b = np.uintp(left[row]), np.uintp(right[row])
        if is_hub[a] == is_hub[b]:
            return False
        leaf, hub = (b, a) if is_hub[a] else (a, b)
        hub_of[leaf], link_of[leaf] = hub_of[hub], first + 2 * which[row if len(which) > 1 else 0] + is_hub[a]
    return True


@borrowing
def wire(
    starts: Integers,
    nodes: Integers,
    odds: Floats,
    hub_of: Array,
    link_of: Array,
    hubs: Array,
    own: Floats,
    runs: Array,
    first_runs: Integers,
    degrees: Integers,
) -> float:
    """Fill in the edges and runs. Gives the largest finite log odds."""
    run, largest = 0, 0.0
    for star in range(len(starts) - 1):
        first_runs[star], previous = run, -1
        for edge in range(np.uintp(starts[star]), np.uintp(starts[star + 1])):
            node = np.uintp(nodes[edge])
            if link_of[node] != previous:
                runs[0, run], runs[1, run], previous = edge, link_of[node], link_of[node]
                run += 1
            hubs[edge], own[edge] = hub_of[node], odds[node] if previous else 0.0
            degrees[hubs[edge]] += 1
            largest = max(largest, abs(odds[node]) if odds[node] > -inf else 0.0)
    first_runs[-1], runs[0, run] = run, len(nodes)
    return largest


@borrowing
def transpose(stars: Stars, places: Integers, meetings: Array) -> None:
    """List each hub's (star, run, edge) from its place on."""
    for star in range(len(stars.tables)):
        for run in range(stars.first_runs[star], stars.first_runs[star + 1]):
            for edge in range(stars.run_starts[run], stars.run_starts[run + 1]):
                place = np.uintp(places[stars.hubs[edge]])
                meetings[place, 0], meetings[place, 1], meetings[place, 2] = star, run, edge
                places[stars.hubs[edge]] += 1


@nested
def _most(a: float, b: float) -> float:
    return a if a > b else b


@nested
def _through(t00: float, t01: float, t10: float, t11: float, odds: float) -> float:
    """The message to a table's first bit, from the log odds of its second."""
    return _most(t10, t11 + odds) - _most(t00, t01 + odds)


@nested
def _update(
    stars: Stars, messages: Messages, scratch: Scratch, star: int, hubs: Floats, sums: Floats, step: float, held: bool
) -> None:
    """From the hubs' beliefs, or their signs if they are `held`, to new messages, whose change is added to `sums`."""
    bits, top, likeliest, hard = scratch.bits, scratch.top, messages.likeliest[star], stars.hard
    first, last = np.uintp(stars.starts[star]), np.uintp(stars.starts[star + 1])
    own, to_links, to_hubs, hub_of = stars.own, messages.to_links, messages.to_hubs, stars.hubs
    for edge in range(first, last):
        bits[edge - first] = hubs[hub_of[edge]]
    for run in range(stars.first_runs[star], stars.first_runs[star + 1]):
        t = stars.links[stars.run_links[run]]
        t00, t01, t10, t11 = t[0], t[1], t[2], t[3]
        for edge in range(stars.run_starts[run], stars.run_starts[run + 1]):
            hub = bits[edge - first]
            told = (t11 - t01 if hub > 0 else t10 - t00) if held else _through(t00, t01, t10, t11, hub - to_hubs[edge])
            bits[edge - first] = _most(own[edge], -hard) + told

    kept, bar = min(len(likeliest), stars.starts[star + 1] - stars.starts[star]), -inf
    for rank in range(kept):
        top[rank] = -inf
    for edge in range(first, last):
        if bits[edge - first] > bar:
            rank = kept - 1
            while rank and top[rank - 1] < bits[edge - first]:
                top[rank], likeliest[rank] = top[rank - 1], likeliest[rank - 1]
                rank -= 1
            top[rank], likeliest[rank] = bits[edge - first], edge
            bar = top[kept - 1]
    table, best, ones, gained = stars.tables[star], stars.tables[star, 0], 0, 0.0
    for rank in range(kept):
        scratch.up[2 * rank], scratch.up[2 * rank + 1] = min(-top[rank], 0.0), min(top[rank], 0.0)
        gained += top[rank]
        if gained + table[rank + 1] > best:
            best, ones = gained + table[rank + 1], rank + 1
    messages.ones[star], messages.bars[star], messages.values[star] = ones, bar, best
    count_messages(kept, table, 0, scratch.up, scratch.down, True)
    for rank in range(kept):
        top[rank] = min(_most(scratch.down[2 * rank + 1] - scratch.down[2 * rank], -2 * hard), 2 * hard)
    rest = top[kept - 1]
    for edge in range(first, last):
        bits[edge - first] = rest
    for rank in range(kept):
        bits[likeliest[rank] - stars.starts[star]] = top[rank]

    for run in range(stars.first_runs[star], stars.first_runs[star + 1]):
        t, inner = stars.links[stars.run_links[run]], step if stars.run_links[run] else 1.0
        t00, t01, t10, t11 = t[0], t[1], t[2], t[3]
        for edge in range(stars.run_starts[run], stars.run_starts[run + 1]):
            odds = _most(own[edge], -hard) + bits[edge - first]
            if not held:
                to_links[edge] = odds = (1 - inner) * to_links[edge] + inner * odds
            bits[edge - first] = change = step * (_through(t00, t10, t01, t11, odds) - to_hubs[edge])
            to_hubs[edge] += change
    for edge in range(first, last):
        sums[hub_of[edge]] += bits[edge - first]


@borrowing
def sweep(
    stars: Stars,
    messages: Messages,
    scratch: Scratch,
    start: int,
    stop: int,
    hubs: Floats,
    sums: Floats,
    step: float,
    held: bool,
) -> None:
    for star in range(start, stop):
        _update(stars, messages, scratch, star, hubs, sums, step, held)


@borrowing
def flip(
    stars: Stars,
    messages: Messages,
    scratch: Scratch,
    hub: int,
    meetings: Array,
    signs: Floats,
    gains: Floats,
    rounding: float,
) -> float:
    """Flip a held hub and update the stars that notice. Gives the change in their log weight."""
    signs[hub], gain = -signs[hub], 0.0
    for k in range(len(meetings)):
        star, t, edge = np.intp(meetings[k, 0]), stars.links[stars.run_links[meetings[k, 1]]], meetings[k, 2]
        gain += signs[hub] * (t[1] - t[0])
        if _most(stars.own[edge], -stars.hard) + _most(t[3] - t[1], t[2] - t[0]) >= messages.bars[star] - rounding:
            gain -= messages.values[star]
            _update(stars, messages, scratch, star, signs, gains, 1.0, True)
            gain += messages.values[star]
    return gain


@borrowing
def leaf_odds(stars: Stars, messages: Messages, beliefs: Floats, nodes: Integers, odds: Floats) -> None:
    for run in range(stars.first_runs[-1]):
        t = stars.links[stars.run_links[run]]
        for edge in range(stars.run_starts[run], stars.run_starts[run + 1]):
            told = _through(t[0], t[1], t[2], t[3], beliefs[stars.hubs[edge]] - messages.to_hubs[edge])
            odds[nodes[edge]] = messages.to_links[edge] + told if stars.own[edge] > -inf else -inf
