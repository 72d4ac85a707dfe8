"""All messages of a table over the number of ones among n bits, by a balanced tree of partial counts.

The log weights of a count of independent bits are concave. So of the ways to split a count between two halves, only
those near the best matter: its two neighbours for a maximum, and at most about √n for a sum. Counts above the last
that the table allows are left out. "At most k" thus takes time linear in n, and no table takes more than n log n for
a maximum or n√n for a sum.
"""

from __future__ import annotations

from math import exp, inf, log

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.kernels import nested, short_loops
from fgdsl.regions.discrete.semiring import NEGLIGIBLE, plus_logs

VANISHING = -750.0  # a log probability that is 0 as a double; such a count needs only to stay possible


def workspace(bits: int) -> Floats:
    """`up` and `down`. A level has two entries for each bit, and a stretch's counts start at its first bit's."""
    return np.empty((2, 2 * (bits + 1) * (bits.bit_length() + 1)))


@nested
def count_messages(bits: int, table: Floats, place: int, up: Floats, down: Floats, maximise: bool) -> float:
    """From finite cavities at the start of `up` to messages at the start of `down`. Gives the total log weight.

    The log weight of k ones is `table[place + k]`.
    """
    short_loops()
    most = bits
    while most > 0 and table[place + most] == -inf:
        most -= 1
    depth = 0
    while 1 << depth < bits:
        depth += 1
    root, total = 2 * bits * depth, -inf
    for entry in range(root):
        down[entry] = -inf
    for count in range(bits + 1):
        down[root + count] = table[place + count]
    for step in range(2 * depth + 1):  # up, across the root, and down
        level = min(step, 2 * depth - step)
        if level < depth:
            _pass_level(up, down, 2 * bits * level, 1 << level, bits, most, maximise, step > depth, total)
            continue
        for count in range(most + 1):
            total = plus_logs(total, table[place + count] + (up[root + count] if bits else 0.0), maximise)
    return total


@nested
def _pass_level(
    up: Floats,
    down: Floats,
    level: int,
    width: int,
    bits: int,
    most: int,
    maximise: bool,
    downward: bool,
    weight: float,
) -> None:
    """Join each two stretches of `width` bits, or send the pair's message down to both. `weight` is the total."""
    short_loops()
    for first in range(0, bits, 2 * width):
        left, right, both = level + 2 * first, level + 2 * (first + width), level + 2 * (first + bits)
        size, best = min(2 * width, bits - first), 0
        for count in range(min(size, most) + 1):
            if size <= width:
                up[both + count] = up[left + count]
                down[left + count] = down[both + count] if downward else -inf
                continue
            least, last = max(0, count + width - size), min(count, width)  # ones on the left
            best = max(best, least)
            peak = up[left + best] + up[right + count - best]
            while best < last and up[left + best + 1] + up[right + count - best - 1] > peak:
                best += 1
                peak = up[left + best] + up[right + count - best]
            rough = maximise or (downward and up[both + count] + down[both + count] < weight + VANISHING)
            reach = 0.0 if rough else NEGLIGIBLE
            low, high, total = max(best - 1, least), min(best + 1, last), 0.0
            while low > least and up[left + low] + up[right + count - low] > peak + reach:
                low -= 1
            while high < last and up[left + high] + up[right + count - high] > peak + reach:
                high += 1
            for ones in range(low, high + 1):
                a, b = left + ones, right + count - ones
                if downward:
                    down[a] = plus_logs(down[a], down[both + count] + up[b], maximise)
                    down[b] = plus_logs(down[b], down[both + count] + up[a], maximise)
                elif not maximise:
                    total += exp(min(up[a] + up[b] - peak, 0.0))
            if not downward:
                up[both + count] = peak if maximise else peak + log(total)
