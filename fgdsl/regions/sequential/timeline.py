"""The order in which rows are taken, and the slot that each element holds for as long as it is needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph

from fgdsl.arrays import Array, Integers, Mask
from fgdsl.caching import cached_property
from fgdsl.errors import InferenceError, element
from fgdsl.kernels import kernel
from fgdsl.regions.ending import Ending
from fgdsl.regions.sequential.factors import (
    Choose,
    Draw,
    Elements,
    Factor,
    Normal,
    Query,
    Resume,
    Variable,
    flat,
    with_gaps,
)
from fgdsl.rules.distributions import Law

MOST_SLOTS = 500
HORIZON = 24  # steps; a smoother's particles do not change a point that is needed for longer
MOST_IDLE = 16  # real unknowns of a series that are carried past their last reader; a binary one counts as four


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
        self.targets = list(map(placed, factor.targets))
        self.target = _joined([own for _, own in self.targets], rows)
        self.is_gaussian = isinstance(factor, Resume) or any(variable.is_gaussian for variable, _ in self.targets)
        self.outputs = self.target
        if isinstance(factor, Normal) and not self.is_gaussian:
            self.outputs = np.tile(spare + np.arange(factor.size), (rows, 1))


class _Given(Law):
    """Of an observed element that has no definition."""

    def log_density(self, value: Any) -> Any:
        return np.zeros(())


class Timeline:
    """Series that share no unknown follow one another. A step ends when the time or the series changes."""

    def __init__(
        self,
        factors: Sequence[Factor],
        variables: Sequence[Elements],
        filters: bool = False,
        goes_on: bool = False,
        past: Ending | None = None,
        all_drawn: bool = False,
    ) -> None:
        """If it `goes_on`, it holds what a later run needs at any cost. With `all_drawn`, Gaussians are points too."""
        self.with_all_drawn = partial(Timeline, factors, variables, filters, goes_on, past, True)
        self.filters, self.goes_on, self.past = filters, goes_on, past or Ending((), 0)
        self.variables = [each.variable for each in variables]
        sizes = [each.numbers.size for each in variables]
        self._offsets = dict(zip(self.variables, np.cumsum([0, *sizes]).tolist(), strict=False))
        self._count = sum(sizes)
        resumed = [Resume(part, variables) for part in self.past.parts]
        self.factors = [*resumed, *factors, *self._undefined([*resumed, *factors])]
        wanted = [self._rows(factor) for factor in self.factors]
        which, rows = np.repeat(np.arange(len(wanted)), list(map(len, wanted))), np.concatenate(wanted)
        readers, read = self._pairs([factor.ports for factor in self.factors], wanted)
        writers, written = self._pairs([factor.targets for factor in self.factors], wanted)

        phase = np.array([factor.phase for factor in self.factors])[which]
        time = np.concatenate([factor.time[own] for factor, own in zip(self.factors, wanted, strict=True)])
        time = self._times(time, phase, (readers, read), (writers, written))
        series = self._series(len(rows), np.concatenate([readers, writers]), np.concatenate([read, written]))
        definer = np.full(self._count, -1)
        definer[written] = writers
        time[: len(resumed)] = 0
        is_timeless = np.array([filters and _is_timeless(factor) for factor in self.factors])[which]
        held = np.flatnonzero(
            np.concatenate([variable.held_elements() for variable in self.variables]) & (definer >= 0)
        )
        final = _greatest(time, series)[series]
        unread = final[definer] - np.maximum(_greatest(time[readers], read, self._count), time[definer])
        lasting = np.union1d(held, read[is_timeless[readers]])
        self.holds = goes_on or self._can_hold(lasting, unread[lasting], series[definer[lasting]])
        time = np.where(is_timeless & self.holds, final, time)
        order = np.lexsort((phase, time, series))
        ends = (np.diff(series[order], prepend=-1) != 0) | (np.diff(time[order], prepend=-1) != 0)
        starts = np.searchsorted(readers, np.arange(len(rows) + 1))
        order, step = _definitions_first(order, np.cumsum(ends) - 1, starts, definer[read])

        self.steps = int(ends.sum())
        self.which, self.rows, self.step, self.phase = which[order], rows[order], step[order], phase[order]
        self.times = _greatest(np.where(phase > 0, time, 0), step, self.steps)
        first = np.where(definer >= 0, np.append(step, -1)[definer], -1)
        last = np.where(first < 0, -1, np.maximum(first, _greatest(step[readers], read, self._count)))
        self._held = held = held if self.holds else held[:0]
        last[held] = self._held_until = _greatest(step, series)[series[definer[held]]]
        self.roles = {variable.name: variable.is_gaussian and not all_drawn for variable in self.variables}
        self.first, self.last, self.is_gaussian = first, last, np.repeat(list(self.roles.values()), sizes)
        self.slot = np.zeros(self._count, np.intp)
        self.gaussians, self.points = (self._house(kind, first, last) for kind in (self.is_gaussian, ~self.is_gaussian))
        self.placed = [
            Placed(f, lambda each: self.slot[self.numbers(each)], self.gaussians.width, all_drawn) for f in self.factors
        ]
        spare = (p.factor.size for p in self.placed if isinstance(p.factor, Normal) and not p.is_gaussian)
        self.size = self.gaussians.width + max(spare, default=0)  # of each component's Gaussian

    def numbers(self, elements: Elements) -> Integers:
        return elements.numbers + self._offsets[elements.variable]

    def places(self, elements: Integers, window: int) -> dict[str, Integers]:
        """Of these elements, which rise, in a run that begins with the last `window` steps of this one."""
        found = {}
        for variable, start in self._offsets.items():
            own = elements[(elements >= start) & (elements < start + math.prod(variable.shape))] - start
            if len(own):
                places = np.array(np.unravel_index(own, variable.shape) if variable.shape else [], np.intp)
                if variable.time_axis is not None:
                    places[variable.time_axis] += window - variable.shape[variable.time_axis]
                found[variable.name] = places.reshape(len(variable.shape), len(own))
        return found

    @cached_property
    def held(self) -> dict[int, Integers]:
        """The last step of each series, with the elements that it holds for a later run."""
        order = np.argsort(self._held_until, kind="stable")
        steps, starts = np.unique(self._held_until[order], return_index=True)
        return dict(zip(steps.tolist(), np.split(self._held[order], starts[1:]), strict=False))

    @cached_property
    def movable(self) -> list[tuple[Variable, Integers]]:
        """The static points that a filter may move, with their elements."""
        return [(v, self.numbers(v.whole()).ravel()) for v in self.variables if v.moves and not self.roles[v.name]]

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

    def _rows(self, factor: Factor) -> Integers:
        """Those that matter. Nothing is asked about the steps that are old."""
        rows = factor.rows()
        if not (self.past.window and isinstance(factor, Query)):
            return rows
        times = flat(factor.ports[0].variable.times()[factor.ports[0].numbers])
        return rows[((times < 0) | (times >= self.past.window)).all(axis=1)]

    def _can_hold(self, elements: Integers, unread: Integers, series: Integers) -> bool:
        """Whether these elements may last to the end of their series, so many steps after their last readers."""
        costs = [4 * math.log2(v.states) if v.states else 1 for v in self.variables]
        cost = np.array(costs)[np.searchsorted(list(self._offsets.values()), elements, "right") - 1]
        is_cheap = np.bincount(series, cost * (unread > 0)).max(initial=0) <= MOST_IDLE
        return bool(is_cheap and (self.filters or unread.max(initial=0) <= HORIZON))

    def _undefined(self, factors: Sequence[Factor]) -> Iterator[Factor]:
        """Definitions of weight 1, for elements that are only declared or observed."""
        is_old = np.concatenate([(v.times() >= 0) & (v.times() < self.past.window) for v in self.variables])
        needed = np.repeat([v.declared for v in self.variables], [math.prod(v.shape) for v in self.variables]) & ~is_old
        for factor in factors:
            for port in factor.ports:
                needed[self.numbers(port)[self._rows(factor)]] = True
        for target in (target for factor in factors for target in factor.targets):
            needed[self.numbers(target)] = False
        for variable in self.variables:
            whole = variable.whole()
            if (target := whole[needed[self.numbers(whole)]]).numbers.size:
                yield _flat_definition(variable, target, is_old[self.numbers(target)])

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


def _greatest(values: Integers, groups: Integers, count: int = 0) -> Integers:
    """In each group, and at least 0."""
    found = np.zeros(count or groups.max(initial=0) + 1, np.intp)
    np.maximum.at(found, groups, values)
    return found


def _is_timeless(factor: Factor) -> bool:
    """Whether it is a question with no step of its own, which a filter answers given all the data."""
    is_static = all(port.variable.time_axis is None for port in factor.ports)
    return factor.phase == 2 and bool((factor.time < 0).all()) and (is_static or not factor.plate)


def _flat_definition(variable: Variable, target: Elements, is_old: Mask) -> Factor:
    plate = target.numbers.shape
    seen = np.full(plate, np.nan) if variable.seen is None else with_gaps(variable.seen).ravel()[target.numbers]
    if (is_old & np.isnan(seen)).any():
        raise InferenceError(f"the new steps read old ones of {variable.name}, which the earlier run did not keep")
    if variable.states is not None:
        return Choose(variable.name, plate, lambda state: 0.0, target=target)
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
