"""Choosing a back end. Each is imported only when it is considered."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from math import prod
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fgdsl.arrays import MEMORY_LIMIT
from fgdsl.errors import InferenceError
from fgdsl.regions.discrete import enumeration, filtering
from fgdsl.regions.discrete.belief import Belief
from fgdsl.regions.discrete.diagnosis import impossible, names
from fgdsl.regions.discrete.factors import Elements, Factor, Site
from fgdsl.regions.discrete.form import NEVER, Block, Form, Impossible, Options, Solver, Task, Unsuitable
from fgdsl.regions.discrete.lowering import Lowered
from fgdsl.regions.discrete.memory import Memory

EXACT = ("independent", "enumeration", "chain", "junction")  # in order of cost, where they apply
LOOPY = ("stars", "loopy")
MODULES = {"chain": "chain.solver", "junction": "junction.solver", "stars": "loopy.stars", "loopy": "loopy.solver"}
TANGLE_SIDE, TANGLE_BITS = 32, 20_000  # rows and bits in a row; bits in all


class Plan:
    """A region with its back end, to be solved any number of times."""

    def __init__(self, lowered: Lowered, backends: tuple[str, ...], forced: bool) -> None:
        self.lowered, self.backends, self.forced = lowered, backends, forced
        form = lowered.form
        if form.times is not None and (form.times.nodes == NEVER).all():
            form = replace(form, task="sum", times=None)
        self.backend, self.solver = self._choose(form)
        if form.times is not None:
            plain = replace(form, task="sum", times=None, memory=form.memory.structural("without time", Memory))
            self.solver = filtering.Solver(form, self.solver, lambda: self._choose(plain)[1])

    @property
    def summary(self) -> str:
        batch = self.lowered.form.batch
        copies = f", in {batch} copies" if batch > 1 and self.backend in ("enumeration", "junction") else ""
        return self.solver.summary + copies

    def solve(self, options: Options, sites: Mapping[Site, ArrayLike] | None = None) -> Belief:
        """A site that is not given is flat."""
        lowered, sites = self.lowered, sites or {}
        blocks: list[Block] = []
        for site in lowered.sites:
            weights = np.asarray(sites.get(site, 0.0), np.float64)
            weights = np.broadcast_to(weights, site.sizes + weights.shape[len(site.sizes) :])
            blocks += lowered.blocks(lowered.slots[site][0], weights)
        try:
            if lowered.contradiction or lowered.log_constant == -np.inf:
                raise Impossible(*lowered.contradiction or ())
            return Belief(lowered, self.solver.solve(options, blocks), sites)
        except Impossible as failure:
            raise impossible(lowered, failure) from None

    def _choose(self, form: Form) -> tuple[str, Solver]:
        for name in self._candidates(form):
            try:
                return name, _backend(name).Solver(form)
            except Unsuitable:
                continue
        if self.forced or "loopy" not in self.backends:
            raise Unsuitable
        raise InferenceError(
            f"filtering {names(self.lowered)} needs a table too large for memory: too many elements are linked at "
            "one time. Inference given all the data (infer) can be approximate, and has no such limit"
        )

    def _candidates(self, form: Form) -> Iterator[str]:
        if not form.node_count and not form.counts:
            yield "enumeration"
            return
        applicable = form.memory.structural("applicable", _applicable, form)
        for name in self.backends:
            if name in applicable and (name != "enumeration" or self.forced or enumeration.is_small(form)):
                yield name


def plan(
    *items: Elements | Factor,
    task: Task = "sum",
    factorize: bool = False,
    backend: str | None = None,
    memory: dict[str, Any] | None = None,
) -> Plan:
    """Exact where that is affordable, and else loopy. `factorize` asks for loopy; a filter is always exact.

    `backend` forces one, and raises `Unsuitable` if it cannot take the region. `memory` carries layouts, orderings and
    indices from one sweep of a fit to the next.
    """
    lowered = _foreseen(Lowered(items, task, task != "filter" and backend not in EXACT, memory))
    if backend is not None:
        return Plan(lowered, (backend,), True)
    if factorize and task != "filter":
        return Plan(lowered, ("independent", *LOOPY), False)
    if lowered.counted and all(each.is_affordable for each in lowered.counted.values()) and not _tangled(lowered.form):
        with suppress(Unsuitable, InferenceError):
            return Plan(_foreseen(Lowered(items, task, False, memory)), EXACT, False)
    return Plan(lowered, (*EXACT, *LOOPY), False)


def _applicable(form: Form) -> set[str]:
    """The back ends that take this kind of form."""
    if form.counts:
        return {"stars", "loopy"} if form.task == "max" else {"loopy"}
    arity = max(map(len, [*(block.nodes for block in form.tables), *form.sites, *form.queries]), default=1)
    alike = len({run.states for run in form.runs if run.length}) == 1 and not len(form.checks.nodes)
    applies = {
        "independent": alike and arity == 1 and form.times is None,
        "enumeration": form.times is None,
        "chain": alike and arity <= 2 and not form.sites,
        "junction": True,
        "loopy": form.times is None,
    }
    return {name for name in applies if applies[name]}


def _tangled(form: Form) -> bool:
    """Whether many long counts close so many cycles that their partial sums are not worth writing out."""
    rows, bits = sum(len(c.starts) - 1 for c in form.counts), sum(len(c.nodes) for c in form.counts)
    links = bits - rows + sum((len(block.nodes) - 1) * len(block.nodes[0]) for block in form.tables)
    return bits > TANGLE_BITS and min(rows, bits / rows) > TANGLE_SIDE and links - form.node_count > bits / 4


@cache
def _backend(name: str) -> ModuleType:
    return import_module(f"{__package__}.{MODULES.get(name, name)}")


def _foreseen(lowered: Lowered) -> Lowered:
    """Refuse what no back end has room for: the tables and the answers alone."""
    form = lowered.form
    entries = lowered.layout.offsets[-1]
    for scope in (*form.sites, *form.queries):
        entries += len(scope[0]) * prod(int(form.sizes[port[0]]) for port in scope)
    size = 8 * (form.batch * entries + sum([block.log_weights.size for block in form.tables]))
    if size > MEMORY_LIMIT:
        raise InferenceError(
            f"the tables and beliefs of {names(lowered)} are too large for memory: "
            f"{size / 2**30:.1f} GiB, against a limit of {MEMORY_LIMIT / 2**30:g}"
        )
    return lowered
