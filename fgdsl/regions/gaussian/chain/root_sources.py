"""The filter's state, and the changes of variables that it makes.

Each element in play is `mean + loadings · sources`. The sources are independent with variance `signs`: 1, or -1 after
a negative site, while 0 marks a flat one. Every change of variables turns one row into a multiple of a single source,
by a reflection (an elimination, if a flat source takes part), and is written on a tape for the smoother to undo. No
variance is ever subtracted from another, so wide priors, tiny noise and singular noise keep their digits.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fgdsl.regions.gaussian.chain.schedule import TILT_SLOT
from fgdsl.regions.gaussian.vectors import LANES, Pointer, ahead, dot, load, padded, part, repeat, store, total

# Each record on the tape ends with its kind and the number of sources.
TURNED, KEPT, SHIFTED, SITED, ASKED, CUT = range(6)
FOOTER = 8

RUNNING, IMPROPER, CONTRADICTED, TAPE_FULL = range(4)

ROUNDING = 1e-24  # a variance this much smaller than those it was formed from is zero
UNDERFLOW = 1e-280

TALLY = np.dtype(
    [(name, np.int64) for name in ("sources", "flats", "held", "written", "status", "culprit", "noiseless")]
    + [(name, np.float64) for name in ("log_normaliser", "largest_mean")]
)


class Front(NamedTuple):
    """Matrices have one row of `stride` numbers per slot, and vectors one number per source."""

    tally: Any  # a TALLY record
    stride: int
    tilted: int  # 1 if the row in TILT_SLOT is in use: a factor exp(row) that waits for its flat sources
    held: Pointer  # the slots in play, then TILT_SLOT
    means: Pointer
    loadings: Pointer
    signs: Pointer
    units: Pointer  # `ahead(units, -k)` is 1 at source k and 0 elsewhere
    row: Pointer  # the row that is being worked on
    step: Pointer  # a change of variables is sources = (I − step normalᵀ) new sources; the normal is on the tape
    free: Pointer
    kept: Pointer
    tape: Pointer


@part
def loadings_of(front: Front, slot: int) -> Pointer:
    return ahead(front.loadings, slot * front.stride)


@part
def write(front: Front, kind: int, length: int) -> Pointer:
    """Close a record whose body of `length` numbers is on the tape. Gives the footer, for six numbers of its own."""
    footer = ahead(front.tape, front.tally.written + length)
    footer[FOOTER - 2], footer[FOOTER - 1] = kind, front.tally.sources
    front.tally.written += length + FOOTER
    return footer


@part
def is_delicate(front: Front) -> bool:
    """Whether a loading that rounding has left in place of a zero would change the answer."""
    return front.tally.noiseless + front.tally.flats > 0


@part
def sizes(front: Front, row: Pointer) -> tuple[float, float]:
    """The sums of squares of a row's loadings on proper sources, and on flat ones."""
    proper, flat = repeat(0.0), repeat(0.0)
    for k in range(0, front.tally.sources, LANES):
        squares, is_proper = load(row, k) * load(row, k), load(front.signs, k) * load(front.signs, k)
        proper, flat = proper + squares * is_proper, flat + squares * (1.0 - is_proper)
    return total(proper), total(flat)


@part
def drop_rounding(front: Front, row: Pointer, proper_size: float, flat_size: float) -> None:
    """Clear either part of a row if it has cancelled, given the sizes of what the row was formed from."""
    proper, flat = sizes(front, row)
    no_proper = 0 < proper <= ROUNDING * proper_size and front.tally.noiseless > 0
    no_flat = 0 < flat <= ROUNDING * flat_size
    if no_proper or no_flat:
        for k in range(front.tally.sources):
            if no_flat if front.signs[k] == 0 else no_proper:
                row[k] = 0.0


@part
def aim(front: Front) -> tuple[int, float, float]:
    """Prepare the change of variables that makes `front.row` a multiple of one source, its largest.

    Gives that source, or -1 for a row of zeros; the multiple; and the factor from signs · normal to the step.
    """
    row, signs, count = front.row, front.signs, front.tally.sources
    normal = ahead(front.tape, front.tally.written)
    pivot, largest = -1, UNDERFLOW
    if front.tally.flats:
        for k in range(count):
            if signs[k] == 0 and row[k] * row[k] > largest:
                pivot, largest = k, row[k] * row[k]
    if pivot >= 0:
        unit = ahead(front.units, -pivot)
        for k in range(0, count, LANES):
            store(normal, k, load(row, k) * (1.0 - load(unit, k)) * (1 / row[pivot]))
            store(front.step, k, load(unit, k))
        return pivot, row[pivot], 0.0
    sums = repeat(0.0)
    for k in range(0, count, LANES):
        shares = load(row, k) * load(row, k) * load(signs, k)
        store(front.step, k, shares)
        sums = sums + shares
    variance = total(sums)
    sign = 1.0 if variance >= 0 else -1.0
    for k in range(count):
        share = sign * front.step[k]
        pivot, largest = k if share > largest else pivot, share if share > largest else largest
    if pivot < 0:
        return -1, 0.0, 0.0
    if variance == 0:  # positive and negative variances cancel exactly
        front.tally.status = IMPROPER
        return -1, 0.0, 0.0
    multiple = -np.copysign(np.sqrt(abs(variance)), row[pivot])
    factor = sign / (abs(variance) - multiple * row[pivot])
    unit = ahead(front.units, -pivot)
    for k in range(0, count, LANES):
        direction = load(row, k) - multiple * load(unit, k)
        store(normal, k, direction)
        store(front.step, k, direction * load(signs, k) * factor)
    return pivot, multiple, factor


@part
def turn(front: Front, first: int, pivot: int, factor: float, shift: float, scale: float, explained: float) -> None:
    """Make the prepared change in the held rows from `first` on, then put shift + scale · source for the pivot.

    `explained` is the share of the pivot's variance that this takes away.
    """
    count, sign = front.tally.sources, front.signs[pivot]
    normal, unit = ahead(front.tape, front.tally.written), ahead(front.units, -pivot)
    may_cancel = sign == 0 or scale == 0
    for n in range(first, front.tally.held + front.tilted):
        slot = front.held[n]
        row = loadings_of(front, slot)
        proper, flat = sizes(front, row) if may_cancel else (0.0, 0.0)
        along = dot(row, front.step, count)
        if scale == 1 and shift == 0:
            for k in range(0, count, LANES):
                store(row, k, load(row, k) - along * load(normal, k))
        else:
            front.means[slot] += (row[pivot] - along * normal[pivot]) * shift
            for k in range(0, count, LANES):
                scales = (1.0 - load(unit, k)) + scale * load(unit, k)
                store(row, k, (load(row, k) - along * load(normal, k)) * scales)
        if may_cancel:
            own, row[pivot] = row[pivot], 0.0
            drop_rounding(front, row, proper, flat)
            row[pivot] = own
    footer = write(front, TURNED, padded(count))
    footer[0], footer[1], footer[2], footer[3], footer[4], footer[5] = pivot, factor, shift, scale, sign, explained


@part
def absorb_tilt(front: Front) -> None:
    """Shift the proper sources by the part of the waiting factor exp(row) that falls on them."""
    tilt, shift, count = loadings_of(front, TILT_SLOT), ahead(front.tape, front.tally.written), front.tally.sources
    if count == 0 or sizes(front, tilt)[0] == 0:
        return
    for k in range(0, count, LANES):
        store(shift, k, load(tilt, k) * load(front.signs, k))
    front.means[TILT_SLOT] += dot(tilt, shift, count) / 2
    for n in range(front.tally.held):
        front.means[front.held[n]] += dot(loadings_of(front, front.held[n]), shift, count)
    for k in range(0, count, LANES):
        store(tilt, k, load(tilt, k) - load(shift, k) * load(front.signs, k))
    write(front, SHIFTED, padded(count))


@part
def compress(front: Front) -> None:
    """Gather the held rows on one source each. Nothing to come depends on the other sources, which are dropped."""
    count, kept = front.tally.sources, 0
    for k in range(0, count, LANES):
        store(front.free, k, repeat(1.0))
    for n in range(front.tally.held):
        row = loadings_of(front, front.held[n])
        proper, flat = sizes(front, row) if is_delicate(front) else (0.0, 0.0)
        for k in range(0, count, LANES):
            store(front.row, k, load(row, k) * load(front.free, k))
        if is_delicate(front):
            drop_rounding(front, front.row, proper, flat)
        pivot, multiple, factor = aim(front)
        unit = ahead(front.units, -pivot if pivot >= 0 else 1)
        for k in range(0, count, LANES):
            store(row, k, load(row, k) * (1.0 - load(front.free, k)) + multiple * load(unit, k))
            store(front.free, k, load(front.free, k) - load(unit, k))
        if pivot >= 0:
            turn(front, n + 1, pivot, factor, 0.0, 1.0, 0.0)
            front.kept[kept] = pivot
            kept += 1
    if front.tilted:
        absorb_tilt(front)
    _keep(front, kept)


@part
def _keep(front: Front, kept: int) -> None:
    count, room = front.tally.sources, padded(front.tally.sources)
    body = ahead(front.tape, front.tally.written)
    for k in range(count):
        if front.signs[k] <= 0 and front.free[k]:
            front.tally.status = IMPROPER
    for k in range(0, count, LANES):
        store(body, k, load(front.signs, k))
    for k in range(kept):
        body[room + k], front.signs[k] = front.kept[k], body[front.kept[k]]
    for n in range(front.tally.held + front.tilted):
        row = loadings_of(front, front.held[n])
        for k in range(0, count, LANES):
            store(front.row, k, load(row, k))
            store(row, k, repeat(0.0))
        for k in range(kept):
            row[k] = front.row[front.kept[k]]
    write(front, KEPT, 2 * room)[0] = kept
    front.tally.sources = kept
