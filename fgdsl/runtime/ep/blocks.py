"""Sweeps over a long plate in blocks that fit the cache, with the dense belief revised after each.

With many rows per unknown this is close to Newton's method, and ends after about three sweeps.
"""

from __future__ import annotations

import copy
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import keep_freed_memory, smallest
from fgdsl.regions.gaussian.belief import Belief, Improper, Sites
from fgdsl.regions.gaussian.dense.rows import BLOCK_ROWS
from fgdsl.regions.gaussian.dense.running import Running, Visit
from fgdsl.regions.gaussian.dense.solver import divided
from fgdsl.regions.gaussian.factors import Port
from fgdsl.regions.gaussian.plan import Plan
from fgdsl.rules.messages import Moments, Site
from fgdsl.runtime.ep.ledger import Block, Ledger
from fgdsl.runtime.ep.parallel import Sweeper
from fgdsl.runtime.ep.sites import matched, usable
from fgdsl.runtime.ep.steps import remaining_error

VISIT_ROWS = 2 * BLOCK_ROWS
FIRST_ROWS = 12  # per unknown, at least, in the smallest sample
GROWTH = 7  # from one sample to the next
EASY_SWEEPS = 5  # after a sample that took no more, the next is first given a single sweep
CHANCE = 4 * GROWTH**0.5  # deviations; as far as the answers of two samples may well lie apart
FALTERING = 0.3  # sweeps that shrink the step by less give way to extrapolation


class _Rough(NamedTuple):
    """The options for a sample."""

    ep: str
    tol: float = 0.5
    max_iterations: int = 50
    damping: float | None = None


def sweep(plan: Plan, ledger: Ledger, resumed: bool) -> Generator[Block, None, Belief | None]:
    """From the ledger's sites if `resumed`, and else from samples.

    Returns None, with the sites so far in the ledger, if the belief turns improper or is slow to settle.
    """
    keep_freed_memory()
    steps = list[float]()
    try:
        start: Any = plan.given(ledger.split(ledger.sites)) if resumed else (yield from _warm_up(plan, ledger))
        running = Running(plan.solver, start)
        while not ledger.finished:
            if len(steps) > 2 and steps[-1] > max(FALTERING * steps[-2], 1e-9):
                return None
            yield from _sweep_once(running, ledger)
            steps.append(running.moved())
            ledger.converged = remaining_error(steps) < ledger.options.tol
    except Improper:
        return None
    return running.belief(ledger.split(ledger.sites) | plan.fixed_sites)


def _warm_up(plan: Plan, ledger: Ledger) -> Generator[Block, None, Any]:
    """Settle roughly on ever larger samples from all over the plate, so that the first sweep starts near the answer."""
    mode = "robust" if ledger.options.ep == "robust" else "auto"
    sparsest, *denser = _strides(ledger.size, FIRST_ROWS * max(plan.form.size, 8))
    sample = Ledger(plan.ports, _Rough(mode), sparsest)
    belief = yield from _settle(plan, sample)
    for stride in denser:
        last, sample = sample, Ledger(plan.ports, _Rough(mode), stride)
        sample.adopt(last)
        if last.iterations <= EASY_SWEEPS and smallest(last.sites[0]) >= 0:
            with suppress(Improper):
                running = Running(plan.solver.sampled(plan.ports, stride), belief)
                yield from _sweep_once(running, sample)
                if running.moved() < CHANCE:
                    belief = running.belief(sample.split(sample.sites) | plan.fixed_sites)
                    continue
        belief = yield from _settle(plan, sample)
    ledger.adopt(sample)
    return belief


def _settle(plan: Plan, sample: Ledger) -> Generator[Block, None, Any]:
    sampled = copy.copy(plan)
    sampled.solver = plan.solver.sampled(plan.ports, sample.stride)
    return Sweeper(sampled, sample, blocks=True).sweep()


def _strides(size: int, fewest: int) -> list[int]:
    """Each divides the one before. They are odd, so that data with a period of two or four is sampled fairly."""
    strides = [max(size // max(BLOCK_ROWS // 2, size // 64), 5) | 1]
    while size // strides[0] < fewest and strides[0] > 1:
        strides[0] -= 2
    while size // (strides[0] * GROWTH) >= fewest:
        strides.insert(0, strides[0] * GROWTH)
    return strides


def _sweep_once(running: Running, ledger: Ledger) -> Iterator[Block]:
    parts = -(-ledger.size // VISIT_ROWS)
    order = sorted(range(parts), key=lambda part: f"{part:b}"[::-1])  # so that sorted data arrives mixed
    stretches = [ledger.stretch(part, parts) for part in order]
    ledger.begin_sweep()
    if not ledger.iterations:  # the first block tells so much that the others should wait for it
        ledger.cavity = Moments(*np.empty((2, ledger.size)))
        yield from _visit(running, ledger, [stretches.pop(0)])
    if stretches:
        yield from _visit(running, ledger, stretches)
    ledger.iterations += 1


def _visit(running: Running, ledger: Ledger, stretches: list[dict[Port, slice]]) -> Iterator[Block]:
    unclosed = []
    for stretch, visit in zip(stretches, running.visits(list(map(ledger.rows, stretches))), strict=True):
        block = ledger.block(stretch)
        old = {port: Site(*ledger.sites[:, where]) for port, where in stretch.items()}
        for port, site in old.items():
            shown = block.cavity(port)
            divided(visit.marginal(port), site, out=shown)
            if (cavity := usable(shown, site)) is None:
                raise Improper
            if cavity is not shown:
                shown.mean[:], shown.var[:] = cavity
        yield block
        new = dict(ledger.proposals(block, ledger.negative_share))
        aside = running.overlaps and stretch is not stretches[-1]
        visit.weigh(_differences(new, old), aside)
        unclosed.append(partial(_take_in, running, ledger, visit, block, old, new))
        while len(unclosed) > aside:
            unclosed.pop(0)()


def _take_in(running: Running, ledger: Ledger, visit: Visit, block: Block, old: Sites, new: Sites) -> None:
    try:
        running.close(visit)
    except Improper:
        if ledger.iterations:  # only the first sweep may bend the rule, since the next one replaces its sites
            raise
        new = {port: matched(block.cavity(port), block.tilted[port], 0.0) for port in old}
        visit.weigh(_differences(new, old))
        running.close(visit)
    for port, site in new.items():
        old[port].precision[:], old[port].weighted_mean[:] = site


def _differences(new: Sites, old: Sites) -> Sites:
    return {port: Site(*map(np.subtract, site, old[port])) for port, site in new.items()}
