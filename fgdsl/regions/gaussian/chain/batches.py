"""A form's factors as batches of small dense operations on numbered elements."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from fgdsl.arrays import Array, Floats, Integers, Shape, broadcast, with_rank
from fgdsl.regions.gaussian.chain.noise import decorrelate, roots
from fgdsl.regions.gaussian.factors import Definition, Factor, Form, Observation, Query, projection_of
from fgdsl.regions.gaussian.linear import Linear, Term, Variable, as_linear

DEFINE, FLAT, OBSERVE, SITE, ASK = range(5)
NOTHING = 0  # an element that is always zero; it stands for every read whose weight is zero
FEW_OWN = 2  # elements that each row of one operation may read beside those that the rows share
UNTIMED = np.iinfo(np.int32).min


class Unsuitable(Exception):
    """The chain back end cannot serve this form."""


@dataclass(frozen=True, eq=False)
class Driven(Definition):
    """A definition whose noise is `root @ (independent standard normals)`."""

    root: Floats  # (operations or 1, rows, any)


@dataclass(eq=False, slots=True)
class Batch:
    """Operations of one kind and size. Each forms the rows `weights @ elements[reads] + offsets`.

    A definition adds `noise @ (independent standard normals)` and names the rows `targets`. An observation finds that
    each row, plus independent noise of variance `noise`, is zero, unless its offset is NaN. Arrays of floats have a
    first axis of length 1 where all operations share them.
    """

    kind: int
    reads: Array  # (operations, reads)
    targets: Array  # (operations, rows or 0)
    weights: Floats  # (operations, rows, reads)
    offsets: Floats  # (operations, rows)
    noise: Floats  # (operations, rows, any)
    factor: Factor | None = None
    times: Integers | None = None  # (operations,), when filtering
    noise_query: Query | None = None  # which a definition answers by itself, so that its reads need not be held

    def __len__(self) -> int:
        return len(self.reads)

    @property
    def rows(self) -> int:
        return self.weights.shape[1]

    @property
    def answers(self) -> bool:
        """Whether it gives a port or a query its results."""
        return self.kind in (SITE, ASK) or self.noise_query is not None

    def fits(self, other: Batch) -> bool:
        """Whether it differs from the other only in its numbers."""
        alike = self.kind == other.kind and self.rows == other.rows
        return alike and np.array_equal(self.reads, other.reads) and np.array_equal(self.targets, other.targets)


class Elements:
    """Numbers the unknowns from 1, small variables first."""

    def __init__(self, variables: tuple[Variable, ...]) -> None:
        self.spans: dict[Variable, slice] = {}
        self.count = 1
        for variable in sorted(variables, key=lambda variable: variable.size):
            self.spans[variable] = slice(self.count, self.count + variable.size)
            self.count += variable.size

    def numbers(self, variable: Variable, positions: Integers) -> Array:
        return np.add(positions, self.spans[variable].start, dtype=np.int32, casting="unsafe")

    def times(self) -> Array:
        """Each element's position along its time axis."""
        times = np.full(self.count, UNTIMED, np.int32)
        for variable, span in self.spans.items():
            if variable.time_axis is not None:
                along_last = times[span].reshape(variable.shape).swapaxes(variable.time_axis, -1)
                along_last[...] = np.arange(along_last.shape[-1], dtype=np.int32)
        return times


def lower(form: Form, elements: Elements, filtering: bool) -> list[Batch]:
    """Definitions come first, then observations, ports and queries."""
    of_noise = {} if filtering else {each.noise_of: each for each in form.queries}
    definitions = [_definition(each, of_noise.get(each), elements) for each in form.definitions if each.target.size]
    answered = {batch.noise_query for batch in definitions}
    queries = [each for each in form.queries if each.projection.size and each not in answered]
    others = [
        *(_observation(each, elements) for each in form.observations if each.mean.size),
        *(rows_of(SITE, each, each.projection, False, elements) for each in form.ports if each.projection.size),
        *(rows_of(ASK, each, each.projection, each.vector, elements) for each in queries),
    ]
    if filtering:
        others = [replace(batch, times=_times(batch)) for batch in others]
    return [*definitions, *_flat(definitions, elements), *others] or [
        rows_of(ASK, None, as_linear(0.0), False, elements)
    ]


def is_timed(factor: Factor) -> bool:
    has_timed_unknown = any(term.variable.time_axis is not None for term in projection_of(factor).terms)
    return has_timed_unknown or getattr(factor, "time", None) is not None


def _listed(array: Array, plate: Shape, tail: Shape) -> Array:
    """`array` broadcast to (*plate, *tail), with the plate as one axis: of length 1 if it does not vary there."""
    array = with_rank(array, len(plate) + len(tail))
    if math.prod(array.shape[: len(plate)]) == 1:
        plate = array.shape[: len(plate)]
    return broadcast(array, (*plate, *tail)).reshape(math.prod(plate), *tail)


def _for_kernels(array: Array) -> Array:
    """Kernels are compiled for contiguous, writable arrays only."""
    return array if array.flags.carray else array.copy()


def _side_by_side(parts: list[Array]) -> Array:
    if len(parts) == 1:
        return parts[0]
    count = max(map(len, parts))
    return np.concatenate([broadcast(part, (count, *part.shape[1:])) for part in parts], axis=-1)


def _split_shape(shape: Shape, grouped: bool) -> tuple[Shape, int]:
    """The plate of operations, and the number of rows in each."""
    return (shape[:-1], shape[-1]) if grouped and shape else (shape, 1)


def _per_row(array: Array, shape: Shape, grouped: bool) -> Array:
    """An array that broadcasts against `shape`, as (operations or 1, rows)."""
    plate, rows = _split_shape(shape, grouped)
    return _listed(array if grouped else array[..., None], plate, (rows,))


def rows_of(kind: int, factor: Factor | None, linear: Linear, grouped: bool, elements: Elements) -> Batch:
    """One operation per entry of `linear`, or if `grouped` per vector along its last axis."""
    plate, rows = _split_shape(linear.shape, grouped)
    all_reads, all_weights = [], []
    for variable, coefficients, positions in linear.terms:
        if not (grouped and linear.shape):
            coefficients, positions = coefficients[..., None, :], positions[..., None, :]
        if not (coefficients.size and positions.size):
            continue
        length = max(coefficients.shape[-1], positions.shape[-1])
        weights = _listed(coefficients, plate, (rows, length))
        reads = _listed(elements.numbers(variable, positions), plate, (positions.shape[-2], length))
        if reads.shape[1] > 1:  # each row reads its own elements
            weights = (weights[:, :, None, :] * np.eye(rows)[:, :, None]).reshape(-1, rows, rows * length)
        all_reads.append(reads.reshape(len(reads), -1))
        all_weights.append(weights)
    reads = _side_by_side(all_reads or [np.full((1, 1), NOTHING, np.int32)])
    weights = _side_by_side(all_weights or [np.zeros((1, rows, 1))])
    if np.count_nonzero(weights) < weights.size:
        reads = np.where(weights.any(axis=1), reads, np.int32(NOTHING))
    count = math.prod(plate)
    reads = _for_kernels(broadcast(reads, (count, reads.shape[1])))
    offsets = _per_row(linear.offset, linear.shape, grouped)
    return Batch(kind, reads, np.empty((count, 0), np.int32), weights, offsets, np.empty((1, rows, 0)), factor)


def reads_as_one(linear: Linear) -> bool:
    """Whether the rows along the last axis share what they read, and are few enough to be held at once."""
    if not linear.shape:
        return False
    own = [term for term in linear.terms if term.positions.shape[-2] > 1]
    count = sum(term.positions.shape[-1] for term in own)
    return 1 < linear.shape[-1] <= linear.reads - count and count <= FEW_OWN and not any(map(runs_along_time, own))


def runs_along_time(term: Term) -> bool:
    """Whether the rows along the last axis read different times."""
    variable, _, positions = term
    if variable.time_axis is None or not positions.size:
        return False
    times = _time_of(positions[(0,) * (positions.ndim - 2)], variable.shape, variable.time_axis)
    return bool((times != times[0]).any())


def _time_of(positions: Integers, shape: Shape, axis: int) -> Integers:
    """Not `np.unravel_index`, which in numpy 2.4 is wrong for a column of more than 8,193 positions."""
    return positions // math.prod(shape[axis + 1 :]) % shape[axis]


def _covariances(factor: Definition | Observation) -> Floats:
    plate, rows = _split_shape(factor.mean.shape, True)
    return _listed(factor.noise.spread, plate, (rows, rows))


def _definition(definition: Definition, noise_query: Query | None, elements: Elements) -> Batch:
    mean, noise = definition.mean, definition.noise
    variable, _, positions = definition.target.terms[0]
    targets = broadcast(elements.numbers(variable, positions[..., 0]), mean.shape)

    def lowered(grouped: bool) -> Batch:
        batch = rows_of(DEFINE, definition, mean, grouped, elements)
        if isinstance(definition, Driven):
            root = definition.root
        elif noise.full:
            root = roots(_covariances(definition))
        else:
            root = np.sqrt(_per_row(noise.spread, mean.shape, grouped))[..., None] * np.eye(batch.rows)
        batch.targets = _for_kernels(targets.reshape(-1, batch.rows))
        batch.noise, batch.noise_query = root.compress(root.any(axis=(0, 1)), axis=2), noise_query
        return batch

    if isinstance(definition, Driven):
        return lowered(grouped=definition.root.shape[1] > 1)
    if not (noise.full or reads_as_one(mean)):
        return lowered(grouped=False)
    batch = lowered(grouped=True)
    reads_itself = not set(batch.reads[-1].tolist()).isdisjoint(batch.targets[-1].tolist())
    return lowered(grouped=False) if reads_itself and not noise.full else batch


def _observation(observation: Observation, elements: Elements) -> Batch:
    mean, noise = observation.mean, observation.noise
    grouped = noise.full or (observation.time is None and reads_as_one(mean))
    batch = rows_of(OBSERVE, observation, mean, grouped, elements)
    weights, offsets = batch.weights, batch.offsets - observation.value.reshape(-1, batch.rows)
    if noise.full and batch.rows > 1:
        weights, offsets, variances = decorrelate(weights, offsets, _covariances(observation))
    else:
        variances = _per_row(noise.spread[..., 0] if noise.full else noise.spread, mean.shape, grouped)
    batch.weights, batch.offsets, batch.noise = weights, offsets, variances[..., None]
    return batch


def _flat(definitions: list[Batch], elements: Elements) -> list[Batch]:
    """The elements of flat variables that have no definition."""
    spans = [span for variable, span in elements.spans.items() if variable.flat]
    if not spans:
        return []
    flat = np.zeros(elements.count, bool)
    for span in spans:
        flat[span] = True
    for batch in definitions:
        flat[batch.targets] = False
    targets = np.flatnonzero(flat).astype(np.int32)[:, None]
    reads = np.full_like(targets, NOTHING)
    batch = Batch(FLAT, reads, targets, np.zeros((1, 1, 1)), np.zeros((1, 1)), np.ones((1, 1, 1)))
    return [batch] if len(batch) else []


def _times(batch: Batch) -> Integers:
    """When each operation happens. Its rows must agree, but a query of a few steps waits for the last of them."""
    assert batch.factor is not None
    linear = projection_of(batch.factor)
    times = getattr(batch.factor, "time", None)
    if times is None:
        times = np.full(linear.shape, UNTIMED)
        for variable, coefficients, positions in linear.terms:
            if variable.time_axis is not None and positions.size:
                read = np.where(coefficients != 0, _time_of(positions, variable.shape, variable.time_axis), 0)
                times = np.maximum(times, read.max(axis=-1, initial=UNTIMED))
    by_row = np.broadcast_to(times, linear.shape).reshape(-1, batch.rows).astype(np.intp)
    may_wait = isinstance(batch.factor, Query) and not any(_spans_time(term, batch.rows) for term in linear.terms)
    if not may_wait and (by_row != by_row[:, :1]).any():
        raise Unsuitable
    return by_row.max(axis=1)


def _spans_time(term: Term, rows: int) -> bool:
    """Whether the rows along the last axis are a whole chain."""
    axis = term.variable.time_axis
    return axis is not None and rows == term.variable.shape[axis] and runs_along_time(term)
