"""From an order of the elements to a sequence of operations, and a slot for each element while it is needed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats
from fgdsl.kernels import kernel
from fgdsl.regions.gaussian.chain.batches import FLAT, Batch, Unsuitable
from fgdsl.regions.gaussian.vectors import Pointer, ahead, part, pointer

ZERO_SLOT, TILT_SLOT, FIRST_SLOT = range(3)

# One record per batch. The weights of operation n start at `weights + n * weights_step` in their pool, and so on.
_PLACES = ("reads", "targets", "weights", "offsets", "noise", "results", "covariances")
LAYOUT = np.dtype(
    [(name, np.int64) for name in ("kind", "rows", "length", "sources", "answers")]
    + [(name + suffix, np.int64) for name in _PLACES for suffix in ("", "_step")]
)


class Operations(NamedTuple):
    """The structure of all batches. Operations are numbered one batch after another."""

    layouts: Array
    batch: Array  # of each operation
    links: Array  # the pool of reads and targets


class Slots(NamedTuple):
    """Where each element is held, from its definition to its last use. A target may take the slot of a read."""

    slot: Array
    last_use: Array  # a position in the sequence
    width: int  # the most elements that are held at once
    load: float  # the number of elements held, summed over all rows
    squared_load: float


def pack(batches: list[Batch]) -> Operations:
    owners = np.arange(len(batches), dtype=np.uint16).repeat(list(map(len, batches)))
    links = np.concatenate([array.ravel() for batch in batches for array in (batch.reads, batch.targets)])
    return Operations(layouts(batches), owners, links)


def layouts(batches: list[Batch]) -> Array:
    records = []
    first = 0
    used = dict.fromkeys(("links", "numbers", "results", "covariances"), 0)

    def place(pool: str, count: int, size: int) -> tuple[int, int]:
        step = size if count > 1 else 0
        start = used[pool] - first * step
        used[pool] += count * size
        return start, step

    for batch in batches:
        record = [batch.kind, batch.rows, batch.reads.shape[1], batch.noise.shape[2], batch.answers]
        for array in batch.reads, batch.targets:
            record += place("links", len(array), array.size // len(array))
        for array in batch.weights, batch.offsets, batch.noise:
            record += place("numbers", len(array), array.size // len(array))
        for pool, size in zip(("results", "covariances"), result_sizes(batch), strict=True):
            record += place(pool, len(batch), size)
        records.append(tuple(record))
        first += len(batch)
    return np.array(records, LAYOUT)


def numbers(batches: list[Batch]) -> Floats:
    """The pool of weights, offsets and noise."""
    return np.concatenate([array.ravel() for batch in batches for array in (batch.weights, batch.offsets, batch.noise)])


def result_sizes(batch: Batch) -> tuple[int, int]:
    """How many means, and how many entries of a covariance matrix, each operation gives."""
    rows = batch.rows if batch.answers else 0
    return rows, rows * rows if rows > 1 else 0


def definers(batches: list[Batch], count: int) -> Array:
    """The operation that defines each element, or -1."""
    definer, first = np.full(count, -1, np.int32), 0
    for batch in batches:
        _number(batch.targets, first, definer)
        first += len(batch)
    return definer


def with_parents_first(wanted: Array, operations: Operations, definer: Array) -> tuple[Array, Array]:
    """The wanted operations in their order, but each after the definitions that it needs. Also each one's position."""
    count = len(operations.batch)
    sequence, position = np.empty(count, np.int32), np.full(count + 1, _UNSEEN, np.int32)
    length = _depth_first(wanted, *operations, definer, sequence, position, np.empty((count, 2), np.int32))
    if length < 0:  # only definitions that are tied by their noise can form a cycle
        raise Unsuitable
    return sequence[:length], position


def as_early_as_possible(batches: list[Batch], operations: Operations, definer: Array, order: Array) -> Array:
    """The definitions in the elements' order, each followed by the other operations that were waiting for it."""
    definitions, position = with_parents_first(definer.take(order), operations, definer)
    position[-1] = 0  # of the definition of an element that has none
    birth, first = position.take(definer), 0
    for batch in batches:
        if not batch.targets.size:
            latest(birth, batch.reads, position[first : first + len(batch)])
        first += len(batch)
    return sorted_by(position[:-1], max(1, len(definitions)))


def sorted_by(keys: Array, bound: int) -> Array:
    """A stable argsort of 32-bit keys in range(bound)."""
    order = np.empty(len(keys), np.int32)
    _counting_sort(keys, np.zeros(bound + 1, np.int32), order)
    return order


def allot(sequence: Array, operations: Operations, definer: Array) -> Slots:
    slot, last_use, spare = np.zeros((3, len(definer)), np.int32)
    return Slots(slot, last_use, *_allot(sequence, *operations, definer, slot, last_use, spare))


_UNSEEN, _OPEN = -1, -2


@kernel
def latest(values: Array, reads: Array, result: Array) -> None:
    """The greatest value among the elements that each operation reads."""
    value, read, length = pointer(values), pointer(reads), reads.shape[1]
    for n in range(len(result)):
        greatest, k = value[read[n * length]], 1
        while k < length:
            greatest, k = max(greatest, value[read[n * length + k]]), k + 1
        result[n] = greatest


@kernel
def _number(targets: Array, first: int, definer: Array) -> None:
    for row in range(targets.shape[1]):
        for n in range(len(targets)):
            pointer(definer)[targets[n, row]] = first + n


@kernel
def _counting_sort(keys: Array, counts: Array, order: Array) -> None:
    starts, result = pointer(counts), pointer(order)
    for key in keys:
        starts[key + 1] += 1
    for n in range(1, len(counts)):
        starts[n] += starts[n - 1]
    for n, key in enumerate(keys):
        result[starts[key]] = n
        starts[key] += 1


@kernel
def _depth_first(
    wanted: Array,
    layouts: Array,
    batch: Array,
    links: Array,
    definer: Array,
    sequence: Array,
    positions: Array,
    stack: Array,
) -> int:
    position, path = pointer(positions), pointer(stack)  # the path holds each operation and its next read
    length = 0
    for root in wanted:
        if root < 0 or position[root] != _UNSEEN:
            continue
        operation, k, depth = np.int64(root), 0, 0
        while depth >= 0:
            layout = layouts[pointer(batch)[operation]]
            if k == layout.length:
                pointer(sequence)[length], position[operation] = operation, length
                length, depth = length + 1, depth - 2
                if depth >= 0:
                    operation, k = path[depth], path[depth + 1]
                continue
            parent = pointer(definer)[pointer(links)[layout.reads + operation * layout.reads_step + k]]
            k += 1
            if parent < 0 or position[parent] >= 0:
                continue
            if position[parent] == _OPEN:
                return -1
            position[operation], path[depth], path[depth + 1] = _OPEN, operation, k
            operation, k, depth = parent, 0, depth + 2
    return length


@kernel
def _allot(
    sequence: Array,
    layouts: Array,
    batch: Array,
    links: Array,
    definer: Array,
    slots: Array,
    last_uses: Array,
    spares: Array,
) -> tuple[int, float, float]:
    """Goes backwards: an element takes a slot where it is first met, and gives it up at its definition."""
    slot, last_use, spare = pointer(slots), pointer(last_uses), pointer(spares)
    total, held, load, squared_load = FIRST_SLOT, 0, 0, 0
    for now in range(len(sequence) - 1, -1, -1):
        operation = pointer(sequence)[now]
        layout = layouts[pointer(batch)[operation]]
        targets = ahead(pointer(links), layout.targets + operation * layout.targets_step)
        defined = layout.rows if layout.kind <= FLAT else 0
        for k in range(defined):
            total, held = _hold(targets[k], now, slot, last_use, spare, total, held)
        for k in range(defined):
            spare[total - FIRST_SLOT - held] = slot[targets[k]]
            held -= 1
        reads = ahead(pointer(links), layout.reads + operation * layout.reads_step)
        for k in range(layout.length):
            if pointer(definer)[reads[k]] >= 0:
                total, held = _hold(reads[k], now, slot, last_use, spare, total, held)
        load += layout.rows * held
        squared_load += layout.rows * held * held
    return total - FIRST_SLOT, float(load), float(squared_load)


@part
def _hold(
    element: int, now: int, slot: Pointer, last_use: Pointer, spare: Pointer, total: int, held: int
) -> tuple[int, int]:
    if slot[element] != ZERO_SLOT:
        return total, held
    spares = total - FIRST_SLOT - held
    slot[element], last_use[element] = spare[spares - 1] if spares else total, now
    return total + (spares == 0), held + 1
