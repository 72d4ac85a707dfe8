"""The order in which rows are taken, and the slot that each element holds for as long as it is needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph

from fgdsl.arrays import Array, Integers, Mask
from fgdsl.errors import InferenceError, element
from fgdsl.kernels import kernel
from fgdsl.regions.sequential.factors import Choose, Draw, Elements, Factor, Normal, Variable, flat, with_gaps
from fgdsl.rules.distributions import Law

MOST_SLOTS = 500


class Slots(NamedTuple):
    """For each step and slot, the first and last step of the element that is there; -1 if none is."""

    first: Integers
    last: Integers

    @property
    def width(self) -> int:
        return int(self.last.shape[1])

    def kept(self, step: int) -> Integers:
        return np.flatnonzero(self.last[step] > step)


class Placed:
    """A factor, with slots in place of elements. A Normal's `outputs` are Gaussian: its target, or spare slots."""

    def __init__(self, factor: Factor, slots: Callable[[Elements], Integers], spare: int, all_drawn: bool) -> None:
        def placed(each: Elements) -> tuple[Variable, Integers]:
            return replace(each.variable, is_gaussian=False) if all_drawn else each.variable, slots(each)

        self.factor: Any = factor
        self.arguments = [placed(each) if isinstance(each, Elements) else (None, each) for each in factor.arguments]
        rows = len(factor.time)
        self.inputs = _joined([own for variable, own in self.arguments if variable and variable.is_gaussian], rows)
        self.target = _joined([slots(factor.target)] if factor.target else [], rows)
        self.is_gaussian = bool(factor.target and placed(factor.target)[0].is_gaussian)
        self.outputs = self.target
        if isinstance(factor, Normal) and not self.is_gaussian:
            self.outputs = np.tile(spare + np.arange(factor.size), (rows, 1))


class _Given(Law):
    """Of an observed element that has no definition."""

    def log_density(self, value: Any) -> Any:
        return np.zeros(())


class Timeline:
    """Series that share no unknown follow one another. A step ends when the time or the series changes."""

    def __init__(self, factors: Sequence[Factor], variables: Sequence[Elements], all_drawn: bool = False) -> None:
        """With `all_drawn`, the Gaussian unknowns are points too."""
        self.given = factors, variables
        self.variables = [each.variable for each in variables]
        sizes = [each.numbers.size for each in variables]
        self._offsets = dict(zip(self.variables, np.cumsum([0, *sizes]).tolist(), strict=False))
        self._count = sum(sizes)
        self.factors = [*factors, *self._undefined(factors)]
        wanted = [factor.rows() for factor in self.factors]
        which, rows = np.repeat(np.arange(len(wanted)), list(map(len, wanted))), np.concatenate(wanted)
        readers, read = self._pairs([factor.ports for factor in self.factors], wanted)
        writers, written = self._pairs([[f.target] if f.target else [] for f in self.factors], wanted)

        phase = np.array([factor.phase for factor in self.factors])[which]
        time = np.concatenate([factor.time[own] for factor, own in zip(self.factors, wanted, strict=True)])
        time = self._times(time, phase, (readers, read), (writers, written))
        series = self._series(len(rows), np.concatenate([readers, writers]), np.concatenate([read, written]))
        order = np.lexsort((phase, time, series))
        ends = (np.diff(series[order], prepend=-1) != 0) | (np.diff(time[order], prepend=-1) != 0)
        definer = np.full(self._count, -1)
        definer[written] = writers
        starts = np.searchsorted(readers, np.arange(len(rows) + 1))
        order, step = _definitions_first(order, np.cumsum(ends) - 1, starts, definer[read])

        self.steps = int(ends.sum())
        self.which, self.rows, self.step, self.phase = which[order], rows[order], step[order], phase[order]
        self.times = np.zeros(self.steps, np.intp)
        np.maximum.at(self.times, step, np.where(phase > 0, time, 0))
        first = np.where(definer >= 0, np.append(step, -1)[definer], -1)
        last = first.copy()
        np.maximum.at(last, read, step[readers])
        self.roles = {variable.name: variable.is_gaussian and not all_drawn for variable in self.variables}
        self.first, self.is_gaussian = first, np.repeat(list(self.roles.values()), sizes)
        self.slot = np.zeros(self._count, np.intp)
        self.gaussians, self.points = (self._house(kind, first, last) for kind in (self.is_gaussian, ~self.is_gaussian))
        self.placed = [
            Placed(f, lambda each: self.slot[self.numbers(each)], self.gaussians.width, all_drawn) for f in self.factors
        ]
        spare = (p.factor.size for p in self.placed if isinstance(p.factor, Normal) and not p.is_gaussian)
        self.size = self.gaussians.width + max(spare, default=0)  # of each component's Gaussian

    def numbers(self, elements: Elements) -> Integers:
        return elements.numbers + self._offsets[elements.variable]

    @cached_property
    def program(self) -> list[tuple[list[tuple[Placed, int]], list[tuple[Placed, int]]]]:
        """The rows of each step: its statements, and its questions."""
        steps: Any = [([], []) for _ in range(self.steps)]
        for which, row, step, phase in np.stack([self.which, self.rows, self.step, self.phase], axis=1).tolist():
            steps[step][phase == 2].append((self.placed[which], row))
        return list(steps)

    @cached_property
    def closes(self) -> Mask:
        """Whether nothing is carried on from each step."""
        last = np.hstack([self.gaussians.last, self.points.last]).max(axis=1, initial=-1)
        return np.asarray(last <= np.arange(self.steps))

    def _undefined(self, factors: Sequence[Factor]) -> Iterator[Factor]:
        """Definitions of weight 1, for elements that are only declared or observed."""
        needed = np.repeat([v.declared for v in self.variables], [np.prod(v.shape, dtype=int) for v in self.variables])
        for factor in factors:
            for port in factor.ports:
                needed[self.numbers(port)[factor.rows()]] = True
        for target in (factor.target for factor in factors if factor.target):
            needed[self.numbers(target)] = False
        for variable in self.variables:
            whole = variable.whole()
            if (target := whole[needed[self.numbers(whole)]]).numbers.size:
                yield _flat_definition(variable, target)

    def _pairs(self, groups: Sequence[Sequence[Elements]], wanted: Sequence[Integers]) -> tuple[Integers, Integers]:
        """Each row, counted across all factors, with each of its elements."""
        tables = [
            _joined([self.numbers(each)[rows] for each in group], len(rows))
            for group, rows in zip(groups, wanted, strict=True)
        ]
        counts = np.repeat([table.shape[1] for table in tables], list(map(len, tables)))
        return np.repeat(np.arange(len(counts)), counts), np.concatenate([table.ravel() for table in tables])

    def _times(self, time: Integers, phase: Integers, reads: tuple[Array, Array], writes: tuple[Array, Array]) -> Array:
        """A row waits for its elements. One with no time axis is asked about once its last reader is in."""
        (readers, read), (writers, written) = reads, writes
        own = np.concatenate([variable.times() for variable in self.variables])
        waits = phase[readers] > 0
        np.maximum.at(time, readers[waits], own[read[waits]])
        np.maximum.at(time, writers, own[written])
        timeless = (own[read] < 0) & (phase[readers] < 2)
        for _ in range(sum(variable.time_axis is None for variable in self.variables)):
            np.maximum.at(own, read[timeless], time[readers[timeless]])
            np.maximum.at(time, writers, own[written])
        late = (time[readers] < 0) & (phase[readers] == 2)
        np.maximum.at(time, readers[late], own[read[late]])
        return np.maximum(time, 0)

    def _series(self, count: int, rows: Integers, elements: Integers) -> Integers:
        size = count + self._count
        links = coo_array((np.ones(len(rows), bool), (rows, count + elements)), shape=(size, size))
        labels = csgraph.connected_components(links, directed=False)[1][:count]
        return np.where(np.bincount(rows, minlength=count) > 0, labels + 1, 0)

    def _house(self, chosen: Mask, first: Integers, last: Integers) -> Slots:
        members = np.flatnonzero(chosen & (first >= 0))
        members = members[np.argsort(first[members], kind="stable")]
        first, last = first[members], last[members]
        self.slot[members] = slots = _allocate(first, last, MOST_SLOTS)
        if (width := slots.max(initial=-1) + 1) > MOST_SLOTS:
            raise InferenceError(
                f"a step of this chain ties more than {MOST_SLOTS} unknowns together, which is too many to carry; "
                "give what the series share as data, and do not filter sums over whole axes"
            )
        spans = last - first + 1
        steps = np.arange(spans.sum()) - np.repeat(np.cumsum(spans) - spans - first, spans)
        tables = np.full((2, self.steps, width), -1)
        tables[:, steps, np.repeat(slots, spans)] = np.repeat(first, spans), np.repeat(last, spans)
        return Slots(*tables)


def _joined(arrays: Sequence[Integers], rows: int) -> Integers:
    return np.hstack([np.empty((rows, 0), np.intp), *map(flat, arrays)])


def _flat_definition(variable: Variable, target: Elements) -> Factor:
    plate = target.numbers.shape
    if variable.states is not None:
        return Choose(variable.name, plate, lambda state: 0.0, target=target)
    seen = np.full(plate, np.nan) if variable.seen is None else with_gaps(variable.seen).ravel()[target.numbers]
    if np.isnan(seen).any():
        place = element(variable.name, np.unravel_index(target.numbers[np.isnan(seen)][0], variable.shape))
        raise InferenceError(f"{place} has no prior, which a chain needs to run step by step; give it a distribution")
    if variable.is_gaussian:
        return Normal(variable.name, plate, lambda value: (value, 0.0), seen, target=target)
    return Draw(variable.name, plate, _Given, target=target)


@kernel
def _definitions_first(order: Integers, steps: Integers, starts: Integers, needs: Integers) -> tuple[Array, Array]:
    """`order`, with each row after those that it needs, `needs[starts[row] : starts[row + 1]]`; and each row's step."""
    done, stack, step = np.empty_like(order), np.empty_like(order), np.empty_like(order)
    for row in range(len(order)):
        step[row] = -1
    count = 0
    for place in range(len(order)):
        stack[0], depth = order[place], 1 if step[order[place]] < 0 else 0
        while depth:
            row, pending = stack[depth - 1], -1
            step[row] = steps[place]
            for n in range(starts[row], starts[row + 1]):
                if step[needs[n]] < 0:
                    pending = needs[n]
                    break
            if pending < 0:
                done[count] = row
                count, depth = count + 1, depth - 1
            else:
                stack[depth] = pending
                depth += 1
    return done, step


@kernel
def _allocate(first: Integers, last: Integers, most: int) -> Integers:
    """The lowest free slot for each element in turn."""
    slots, taken_until, width = np.empty_like(first), np.empty(most + 1, first.dtype), 0
    for n in range(len(first)):
        slot = 0
        while slot < width and slot < most and taken_until[slot] >= first[n]:
            slot += 1
        width += slot == width
        slots[n], taken_until[slot] = slot, last[n]
    return slots
