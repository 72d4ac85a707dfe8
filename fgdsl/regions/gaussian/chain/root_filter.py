"""The forward pass: runs the operations on the elements in play, and leaves a tape for the smoother."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, aligned
from fgdsl.kernels import kernel
from fgdsl.regions.gaussian.chain.batches import FLAT, OBSERVE, SITE
from fgdsl.regions.gaussian.chain.root_sources import (
    ASKED,
    CONTRADICTED,
    CUT,
    FOOTER,
    IMPROPER,
    RUNNING,
    SITED,
    TALLY,
    TAPE_FULL,
    Front,
    absorb_tilt,
    aim,
    compress,
    drop_rounding,
    is_delicate,
    loadings_of,
    sizes,
    turn,
    write,
)
from fgdsl.regions.gaussian.chain.schedule import FIRST_SLOT, TILT_SLOT, Operations, Slots
from fgdsl.regions.gaussian.vectors import (
    LANES,
    Pointer,
    ahead,
    clear,
    load,
    padded,
    part,
    pointer,
    repeat,
    store,
)
from fgdsl.rules.normal import LOG_TWO_PI

AGREEMENT = 1e-9  # relative; how far a redundant noiseless observation may be from what is already known


class Filtered(NamedTuple):
    """The elements in play at the end are `means + loadings @ sources`, with one row per slot."""

    tally: Any  # a TALLY record
    means: Floats
    loadings: Floats


def stride_for(width: int) -> int:
    """Room for the sources: fewer than twice the width before a definition, which adds at most the width."""
    return 3 * width + 2 * LANES & -LANES


def run(
    sequence: Array,
    operations: Operations,
    slots: Slots,
    numbers: Floats,
    sites: Floats,
    times: Array,
    tape: Floats,
    noiseless: bool,
) -> Filtered:
    """Runs the whole sequence, or its start. `sites` is (2, rows), and `times` is empty unless filtering."""
    tallies = np.zeros(1, TALLY)
    tally, stride, slot_count = tallies[0], stride_for(slots.width), FIRST_SLOT + slots.width
    tally["noiseless"] = noiseless
    rows, longest = slot_count + slots.width, max(operations.layouts["length"].tolist())  # new rows are formed apart
    floats = aligned((rows + 6) * stride + rows + longest)
    floats[:] = 0
    integers = np.zeros((4, max(slot_count + 1, longest)), np.int64)
    tilted = int(sites.size > 0 and FLAT in operations.layouts["kind"])
    schedule = sequence, *operations, slots.slot, slots.last_use, slot_count
    _run(*schedule, numbers, sites, times, tape, tallies, floats, integers, stride, tilted)
    state = np.zeros((slot_count, 1 + tally["sources"]))
    if len(held := integers[0, : tally["held"]]):
        state[held, 0] = floats[(rows + 6) * stride + held]
        state[held, 1:] = floats[6 * stride : (rows + 6) * stride].reshape(rows, stride)[held, : tally["sources"]]
    return Filtered(tally, state[FIRST_SLOT:, 0], state[FIRST_SLOT:, 1:])


@kernel
def _run(
    sequence: Array,
    layouts: Array,
    batch: Array,
    links: Array,
    slots: Array,
    last_use: Array,
    slot_count: int,
    numbers: Floats,
    sites: Floats,
    times: Array,
    tape: Floats,
    tallies: Array,
    floats: Floats,
    integers: Array,
    stride: int,
    tilted: int,
) -> None:
    held, room = pointer(integers), integers.shape[1]
    kept, expires, places = ahead(held, room), ahead(held, 2 * room), ahead(held, 3 * room)
    signs = pointer(floats)
    row, step, free = ahead(signs, stride), ahead(signs, 2 * stride), ahead(signs, 3 * stride)
    units, loadings = ahead(signs, 5 * stride - 1), ahead(signs, 6 * stride)
    rows = 2 * slot_count - FIRST_SLOT
    means = ahead(loadings, rows * stride)
    tally, terms, slot = tallies[0], ahead(means, rows), pointer(slots)
    units[0], held[0] = 1.0, TILT_SLOT
    front = Front(tally, stride, tilted, held, means, loadings, signs, units, row, step, free, kept, pointer(tape))
    last_time = 0
    for now in range(len(sequence)):
        operation = sequence[now]
        layout = layouts[pointer(batch)[operation]]
        if tally.written + 4 * (layout.rows + slot_count) * (stride + FOOTER) > len(tape):
            tally.status = TAPE_FULL
            return
        reads = ahead(pointer(links), layout.reads + operation * layout.reads_step)
        weights = ahead(pointer(numbers), layout.weights + operation * layout.weights_step)
        offsets = ahead(pointer(numbers), layout.offsets + operation * layout.offsets_step)
        noise = ahead(pointer(numbers), layout.noise + operation * layout.noise_step)
        targets = ahead(pointer(links), layout.targets + operation * layout.targets_step)
        result = layout.results + operation * layout.results_step
        if len(times) and layout.kind > FLAT and times[operation] != last_time:
            write(front, CUT, 0)
            last_time = times[operation]
        body, length = ahead(front.tape, tally.written), padded(tally.sources)
        for n in range(layout.rows):
            if layout.kind == OBSERVE and np.isnan(offsets[n]):
                continue
            if layout.kind <= FLAT:
                into = loadings_of(front, slot_count + n)
                clear(into, stride)
            else:
                into = row if layout.kind <= SITE else ahead(body, n * length)
            own = ahead(weights, n * layout.length)
            mean, size = _form_row(front, own, reads, layout.length, slot, terms, places, into)
            mean += offsets[n]
            if layout.kind <= FLAT:
                means[slot_count + n] = mean
                for k in range(layout.sources):
                    into[tally.sources + k] = noise[n * layout.sources + k]
            elif layout.kind <= SITE:
                pivot, multiple, factor = aim(front)
                sign = signs[pivot] if pivot >= 0 else 1.0
                precision, weighted_mean = (sites[0, result], sites[1, result]) if layout.kind == SITE else (0.0, 0.0)
                if layout.kind == OBSERVE:
                    change = _observe(tally, mean, multiple, sign, noise[n], size + abs(offsets[n]))
                else:
                    change = _weigh(tally, mean, multiple, sign, precision, weighted_mean)
                if pivot >= 0:
                    turn(front, 0, pivot, factor, change.shift, change.scale, change.explained)
                    signs[pivot] = change.sign
                if layout.kind == SITE:
                    if change.sign == 0:
                        loadings_of(front, TILT_SLOT)[pivot] += weighted_mean * multiple
                    body = ahead(front.tape, tally.written)
                    body[0], body[1], body[2], body[3] = change.left, change.left * mean, precision, weighted_mean
                    footer = write(front, SITED, LANES)
                    footer[0], footer[1], footer[2] = pivot, result, multiple * change.scale
            else:
                body[layout.rows * length + n] = mean
        if layout.kind <= FLAT:
            for n in range(layout.rows):
                _move(front, slot_count + n, slot[targets[n]])
                expires[slot[targets[n]]] = pointer(last_use)[targets[n]]
            _admit(front, layout.sources, layout.kind == FLAT, expires, slot_count, now)
            length = padded(tally.sources)
            if layout.answers:
                _ask_noise(front, layout.rows, layout.sources, noise)
        if layout.answers and layout.kind != SITE:
            footer = write(front, ASKED, layout.rows * length + padded(layout.rows))
            footer[0], footer[1], footer[2] = (
                layout.rows,
                result,
                layout.covariances + operation * layout.covariances_step,
            )
        elif tilted and OBSERVE <= layout.kind <= SITE:
            absorb_tilt(front)
        is_last = now == len(batch) - 1
        if is_last:
            tally.held, held[0] = 0, TILT_SLOT
        if tally.status == RUNNING and (
            is_last or (layout.kind <= FLAT and tally.sources >= max(2 * tally.held, LANES))
        ):
            compress(front)
        if tally.status != RUNNING:
            tally.culprit = operation
            return
    tally.log_normaliser += means[TILT_SLOT]


@part
def _form_row(
    front: Front,
    weights: Pointer,
    reads: Pointer,
    length: int,
    slot: Pointer,
    terms: Pointer,
    places: Pointer,
    into: Pointer,
) -> tuple[float, float]:
    """The loadings of a weighted sum of elements. Gives its mean, and the size of the terms of that if it matters."""
    count, mean, size = 0, 0.0, 0.0
    for k in range(length):
        if weights[k] != 0:
            terms[count], places[count] = weights[k], slot[reads[k]] * front.stride
            mean += weights[k] * front.means[slot[reads[k]]]
            count += 1
    for k in range(0, front.tally.sources, LANES):
        sums = repeat(0.0)
        for n in range(count):
            sums = sums + terms[n] * load(front.loadings, places[n] + k)
        store(into, k, sums)
    if is_delicate(front):
        proper = flat = 0.0
        for n in range(count):
            own_proper, own_flat = sizes(front, ahead(front.loadings, places[n]))
            proper, flat = proper + terms[n] ** 2 * own_proper, flat + terms[n] ** 2 * own_flat
            own_mean = abs(front.means[places[n] // front.stride])
            front.tally.largest_mean = max(front.tally.largest_mean, own_mean)
            size += abs(terms[n]) * (own_mean + 1e-4 * front.tally.largest_mean)  # a mean of 0 may be rounded too
        drop_rounding(front, into, proper, flat)
    return mean, size


@part
def _move(front: Front, source: int, slot: int) -> None:
    front.means[slot] = front.means[source]
    for k in range(0, front.stride, LANES):
        store(loadings_of(front, slot), k, load(loadings_of(front, source), k))


@part
def _admit(front: Front, sources: int, flat: bool, expires: Pointer, slot_count: int, now: int) -> None:
    """After a definition: add its sources, and let go of the elements that have had their last use."""
    tally = front.tally
    for k in range(sources):
        front.signs[tally.sources + k] = 0.0 if flat else 1.0
    tally.sources += sources
    tally.flats += flat
    held = 0
    for slot in range(FIRST_SLOT, slot_count):
        front.held[held] = slot
        held += expires[slot] > now
    tally.held, front.held[held] = held, TILT_SLOT


@part
def _ask_noise(front: Front, rows: int, sources: int, noise: Pointer) -> None:
    """The body of a record that asks for the newest sources times −noise."""
    body, length = ahead(front.tape, front.tally.written), padded(front.tally.sources)
    clear(body, rows * length + rows)
    for n in range(rows):
        for k in range(sources):
            body[n * length + front.tally.sources - sources + k] = -noise[n * sources + k]


class _Change(NamedTuple):
    """The row's source becomes shift + scale · (a source of this sign). The shares are of its variance."""

    shift: float
    scale: float
    sign: float
    explained: float
    left: float


@part
def _observe(tally: Any, mean: float, multiple: float, sign: float, noise: float, size: float) -> _Change:
    """The row, which is mean + multiple · source, plus noise is zero."""
    if sign == 0:
        tally.log_normaliser -= np.log(abs(multiple))
        tally.flats -= 1
        return _Change(-mean / multiple, np.sqrt(noise) / abs(multiple), 1.0, 0.0, 0.0)
    variance = multiple * multiple * sign
    spread = variance + noise
    if spread != 0:
        tally.log_normaliser -= (LOG_TWO_PI + np.log(abs(spread)) + mean * mean / spread) / 2
    elif noise > 0:
        tally.status = IMPROPER
    elif abs(mean) > AGREEMENT * size:
        tally.status = CONTRADICTED
    left, shift = noise / spread, -mean * multiple * sign / spread
    return _Change(shift, np.sqrt(abs(left)), sign if spread > 0 else -sign, variance / spread, left)


@part
def _weigh(tally: Any, mean: float, multiple: float, sign: float, precision: float, weighted_mean: float) -> _Change:
    """Multiply by a site on the row."""
    variance, pull = multiple * multiple * sign, weighted_mean - precision * mean
    if sign == 0 and precision != 0:
        scale = 1 / (np.sqrt(abs(precision)) * abs(multiple))
        tally.log_normaliser += (weighted_mean * weighted_mean / precision + LOG_TWO_PI) / 2 + np.log(scale)
        tally.flats -= 1
        return _Change(pull / (precision * multiple), scale, 1.0 if precision > 0 else -1.0, 0.0, 0.0)
    if precision * variance == -1:
        tally.status = IMPROPER
    left = 1 / (1 + precision * variance)
    scale = np.sqrt(abs(left))
    exponent = mean * (weighted_mean + pull) + weighted_mean * weighted_mean * variance
    tally.log_normaliser += left * exponent / 2 + np.log(scale)
    return _Change(pull * multiple * sign * left, scale, sign if left > 0 else -sign, precision * variance * left, left)
