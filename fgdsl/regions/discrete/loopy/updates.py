"""One factor's new messages in logs, be it a table, a parity check or a count."""

from __future__ import annotations

from math import exp, inf, log
from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, Integers
from fgdsl.kernels import fused, nested, short_loops
from fgdsl.regions.discrete.loopy.counting import count_messages
from fgdsl.regions.discrete.loopy.graph import Wiring
from fgdsl.regions.discrete.semiring import LOG, MAX, SCALED, plus_logs

SAFE_SPREAD = 690.0  # of log weights whose products cannot underflow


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


@fused
def select(copies: Copy, c: int) -> Copy:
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


@nested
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


@fused
def _check_messages(degree: int, odd: int, scratch: Scratch, flips: Floats, maximise: bool) -> None:
    """All messages of a parity check, from the weights of flipping an even and an odd number of the likelier values.

    The odd weight is held relative to the cheapest flip among the other bits, so no saturation underflows it.
    """
    cavity, fresh, ahead = scratch.cavity, scratch.fresh, scratch.ahead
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


@fused
def _count_messages(degree: int, table: Floats, place: int, scratch: Scratch, tree: Floats, maximise: bool) -> float:
    """Gives the count's log weight. A bit that is certain only shifts the table, and is told nothing."""
    cavity, fresh, up, down = scratch.cavity, scratch.fresh, tree[0], tree[1]
    free = 0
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
def propose(
    wiring: Wiring, copy: Copy, scratch: Scratch, tree: Floats | None, flips: Floats | None, factor: int, maximise: bool
) -> float:
    """Fill `scratch` with the factor's cavities, at peak 0, and its new messages. Gives the log scale left out.

    `tree` and `flips` are room for counts and for checks. Where one is None, its code is not compiled.
    """
    short_loops()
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
        for slot in range(width):
            fresh[slot] = -inf
    elif tree is not None and factor >= len(copy.places) + len(copy.odd):
        place = copy.count_places[factor - len(copy.places) - len(copy.odd)]
        scale += _count_messages(last - first, copy.count_logs, place, scratch, tree, maximise)
    elif flips is not None and factor >= len(copy.places):
        _check_messages(last - first, np.intp(copy.odd[factor - len(copy.places)]), scratch, flips, maximise)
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
