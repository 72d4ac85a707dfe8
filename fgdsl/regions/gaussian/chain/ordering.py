"""An order of the elements that keeps few of them in play at once.

The variables that run along time are the spine. It is taken one connected series after another, each in the order of
time, and every other element goes next to its first neighbour. The order affects the cost, and never the answer.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array
from fgdsl.kernels import kernel
from fgdsl.regions.gaussian.chain import schedule
from fgdsl.regions.gaussian.chain.batches import ASK, DEFINE, NOTHING, UNTIMED, Batch, Elements, is_timed
from fgdsl.regions.gaussian.factors import Definition, projection_of
from fgdsl.regions.gaussian.linear import Variable

LONG = 8  # a row that reads more elements than this, beyond twice its operation's rows, may be summed as they pass


class Arrangement(NamedTuple):
    order: Array  # of the elements
    summed: set[int]  # the numbers of the batches whose rows are long

    def applied(self, batches: list[Batch]) -> tuple[list[Batch], Array]:
        """The batches with their long rows as running sums, and the order of all elements, new ones included."""
        if not self.summed:
            return batches, self.order
        rank = _ranks(self.order)
        definitions, rest = [], []
        for number, batch in enumerate(batches):
            if number in self.summed:
                sums, batch = _running_sums(batch, rank)
                rank = np.concatenate([rank, rank[sums.reads[:, 0]]])
                definitions += [sums] if len(sums) else []
            rest.append(batch)
        return definitions + rest, schedule.sorted_by(rank, len(self.order))


def arrange(batches: list[Batch], elements: Elements, filtering: bool) -> Arrangement:
    summed = {number for number, batch in enumerate(batches) if _is_long(batch)}
    if not summed and _is_lone_chain(batches, elements):  # which its own definitions put in order
        return Arrangement(np.arange(elements.count, dtype=np.int32), summed)
    ties = [batch for n, batch in enumerate(batches) if filtering or n not in summed or not _has_few_rows(batch)]
    return Arrangement(_order(batches, ties, elements, filtering), summed)


def in_order_of_time(sequence: Array, batches: list[Batch], elements: Elements, order: Array) -> tuple[Array, Array]:
    """For filtering: the operations sorted by series and time, with queries last, and the time of each."""
    own = np.full(len(order), UNTIMED, np.int32)
    own[: elements.count] = elements.times()
    timed = np.where(own[order] == UNTIMED, 0, np.arange(len(order)))
    clock = np.maximum(own[order][np.maximum.accumulate(timed)], 0)[_ranks(order)]  # that of the last timed element
    series = np.arange(len(order), dtype=np.int32)
    for batch in batches:
        _join(_touched(batch), series != NOTHING, series)
    _flatten(series)
    times = np.concatenate([_operation_times(batch, clock) for batch in batches])
    labels = np.concatenate([_latest(series, _touched(batch)) for batch in batches])
    asks = np.concatenate([np.full(len(batch), batch.kind == ASK) for batch in batches])
    return sequence[np.lexsort((asks[sequence], times[sequence], labels[sequence]))], times


def _is_lone_chain(batches: list[Batch], elements: Elements) -> bool:
    """Whether there is just one variable, which is defined a whole step at a time."""
    if [variable.time_axis for variable in elements.spans] != [0]:
        return False
    (variable,) = elements.spans
    return len(variable.shape) == 1 or any(
        batch.kind == DEFINE and len(batch) > 1 and batch.rows * variable.shape[0] == variable.size for batch in batches
    )


def _operation_times(batch: Batch, clock: Array) -> Array:
    if batch.times is not None and batch.factor is not None and (batch.kind != ASK or is_timed(batch.factor)):
        return batch.times
    return _latest(clock, batch.targets if batch.targets.size else batch.reads).astype(np.intp)


def _order(batches: list[Batch], ties: list[Batch], elements: Elements, filtering: bool) -> Array:
    if not elements.spans:
        return np.zeros(1, np.int32)
    descendants = _descendants(ties, elements)
    timed = {variable for variable in elements.spans if variable.time_axis is not None}
    linked = {variable for variable in elements.spans if variable in descendants[variable]} - timed
    spine = timed | linked or {max(elements.spans, key=lambda variable: variable.size)}
    steps = _steps(batches, elements, linked)
    order = schedule.sorted_by(steps, int(steps.max()) + 1)
    together = set(elements.spans) if filtering else spine.union(*(descendants[variable] for variable in spine))
    order = _by_series(order, ties, elements, together)
    for variable, settled in _outwards(spine, batches, elements):
        order = _beside_neighbours(order, variable, settled, batches, elements)
    return order


def _variables(batch: Batch) -> set[Variable]:
    if batch.factor is None:
        return set()
    own = batch.factor.target.terms if isinstance(batch.factor, Definition) else ()
    return {term.variable for term in projection_of(batch.factor).terms + own}


def _descendants(batches: list[Batch], elements: Elements) -> dict[Variable, set[Variable]]:
    found: dict[Variable, set[Variable]] = {variable: set() for variable in elements.spans}
    for batch in batches:
        if isinstance(batch.factor, Definition):
            for term in batch.factor.mean.terms:
                found[term.variable].add(batch.factor.target.terms[0].variable)
    for middle in found:
        for below in found.values():
            if middle in below:
                below |= found[middle]
    return found


def _steps(batches: list[Batch], elements: Elements, linked: set[Variable]) -> Array:
    """Time, in the direction that most definitions take. Where data link a chain, the distance from its start."""
    steps = np.maximum(elements.times(), 0)
    lead = 0
    for batch in batches:
        if batch.kind == DEFINE:
            reads, target = batch.reads[len(batch) // 2], batch.targets[len(batch) // 2, 0]
            if reads.any() and steps[target]:
                lead += len(batch) * int(np.sign(steps[target] - steps[reads].max()))
    if lead < 0:
        steps = steps.max() - steps
    if linked:
        definitions = [batch for batch in batches if batch.targets.size]
        operations, definer = schedule.pack(definitions), schedule.definers(definitions, elements.count)
        depth = np.zeros(elements.count, np.int32)
        _measure_depth(schedule.with_parents_first(definer, operations, definer)[0], *operations, depth)
        for variable in linked:
            steps[elements.spans[variable]] = depth[elements.spans[variable]]
    return steps


def _by_series(order: Array, ties: list[Batch], elements: Elements, together: set[Variable]) -> Array:
    """Gather what the `together` variables connect, then what each other variable connects, from large to small."""
    series, joins = np.arange(elements.count, dtype=np.int32), np.zeros(elements.count, bool)
    shared = [{variable} for variable in reversed(elements.spans) if variable not in together and variable.size > 1]
    for variables in together, *shared:
        for variable in variables:
            joins[elements.spans[variable]] = True
        for batch in ties:
            if not variables.isdisjoint(_variables(batch)):
                _join(_touched(batch), joins, series)
        _flatten(series)
        order = order.take(schedule.sorted_by(series.take(order), elements.count))
    return order


def _outwards(spine: set[Variable], batches: list[Batch], elements: Elements) -> Iterator[tuple[Variable, Array]]:
    """The other variables, large ones first but each next to one before it, with a mask of the elements before it."""
    done, neighbourhoods = set(spine), [_variables(batch) for batch in batches]
    while near := {variable for group in neighbourhoods if group & done for variable in group} - done:
        variable = max(near, key=lambda variable: elements.spans[variable].start)
        if variable.size > 1 or any(_defines_from_others(batch, variable) for batch in batches):
            settled = np.zeros(elements.count, bool)
            for each in done:
                settled[elements.spans[each]] = each.size > 1
            yield variable, settled
        done.add(variable)


def _defines_from_others(batch: Batch, variable: Variable) -> bool:
    factor = batch.factor
    return isinstance(factor, Definition) and factor.target.terms[0].variable is variable and bool(factor.mean.terms)


def _beside_neighbours(
    order: Array, variable: Variable, settled: Array, batches: list[Batch], elements: Elements
) -> Array:
    """Move each element of `variable` to just after the first point where one of its operations could run."""
    rank, span = _ranks(order), elements.spans[variable]
    known = np.where(settled, rank, np.int32(-1))
    first = np.full(elements.count, elements.count, np.int32)
    for batch in batches:
        if variable in _variables(batch):
            touched = _touched(batch)
            _lower_to(touched, _latest(known, touched), first)
    keys = 2 * rank
    keys[span] = np.where(first[span] < elements.count, 2 * first[span] + 1, keys[span])
    return order.take(schedule.sorted_by(keys.take(order), 2 * elements.count))


def _has_few_rows(batch: Batch) -> bool:
    return len(batch) * batch.rows < batch.reads.shape[1]


def _is_long(batch: Batch) -> bool:
    """Whether a running sum for each row is narrower than holding all that the row reads."""
    if batch.reads.shape[1] <= LONG + 2 * batch.rows:
        return False
    uses = np.bincount(batch.reads.ravel())[1:]
    return 3 * len(batch) * batch.rows < batch.reads.shape[1] or uses.sum() <= 2 * np.count_nonzero(uses)


def _running_sums(batch: Batch, rank: Array) -> tuple[Batch, Batch]:
    """Definitions of new elements that add one term each, and the batch reading the last of them."""
    count, rows = len(batch), batch.rows
    by_rank = np.argsort(rank[batch.reads], axis=1, kind="stable")[:, None, :]
    weights = np.take_along_axis(batch.weights, by_rank, axis=2).reshape(count * rows, -1)
    reads = np.take_along_axis(batch.reads[:, None, :], by_rank, axis=2).repeat(rows, axis=0).reshape(weights.shape)
    row, term = np.nonzero(weights)
    new = len(rank) + np.arange(len(row), dtype=np.int32)
    continues = np.diff(row, prepend=-1) == 0
    sums = Batch(
        DEFINE,
        np.stack([reads[row, term], np.where(continues, new - 1, np.int32(NOTHING))], axis=1),
        new[:, None],
        np.stack([weights[row, term], continues], axis=1)[:, None, :],
        np.zeros((1, 1)),
        np.empty((1, 1, 0)),
    )
    totals = np.full(count * rows, NOTHING, np.int32)
    np.maximum.at(totals, row, new)
    return sums, replace(batch, reads=totals.reshape(count, rows), weights=np.eye(rows)[None])


def _touched(batch: Batch) -> Array:
    return np.concatenate([batch.reads, batch.targets], axis=1) if batch.targets.size else batch.reads


def _ranks(order: Array) -> Array:
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order), dtype=np.int32)
    return rank


def _latest(values: Array, reads: Array) -> Array:
    result = np.empty(len(reads), np.int32)
    schedule.latest(values, reads, result)
    return result


@kernel
def _lower_to(touched: Array, keys: Array, least: Array) -> None:
    for n, key in enumerate(keys):
        if key >= 0:
            for k in range(touched.shape[1]):
                least[touched[n, k]] = min(least[touched[n, k]], key)


@kernel
def _join(touched: Array, joins: Array, series: Array) -> None:
    """Union-find over the elements in the mask `joins`. Each points to an earlier one of its series, or to itself."""
    for n in range(len(touched)):
        leader = np.uint32(NOTHING)
        for k in range(touched.shape[1]):
            element = np.uint32(touched[n, k])
            if not joins[element]:
                continue
            while series[element] != element:
                series[element] = series[np.uint32(series[element])]
                element = np.uint32(series[element])
            if leader == NOTHING:
                leader = element
            elif leader != element:
                series[max(leader, element)] = min(leader, element)
                leader = min(leader, element)


@kernel
def _flatten(series: Array) -> None:
    for element in range(len(series)):
        series[element] = series[series[element]]


@kernel
def _measure_depth(sequence: Array, layouts: Array, batch: Array, links: Array, depth: Array) -> None:
    for operation in sequence:
        layout, deepest = layouts[batch[operation]], 0
        for k in range(layout.length):
            deepest = max(deepest, depth[links[layout.reads + operation * layout.reads_step + k]])
        for k in range(layout.rows):
            depth[links[layout.targets + operation * layout.targets_step + k]] = deepest + 1
