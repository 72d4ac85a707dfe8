"""Which back end solves a form. Cheap estimates come first, so that small and dense problems never import Numba."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import cache
from importlib import import_module
from typing import Any

from fgdsl.errors import InferenceError
from fgdsl.regions.gaussian.belief import Solver
from fgdsl.regions.gaussian.dense import solver as dense
from fgdsl.regions.gaussian.factors import Form

AFFORDABLE = 2e11  # flops of all exact solves: a few seconds
SWEEPS = 10  # solves, where a loop revises sites
AFFORDABLE_READINGS = 10  # or as much as reading the form this often, which no approximation would beat by much
# What reading a form entry by entry costs, in the flops that dense BLAS does meanwhile.
OVERHEAD = 3e7
ENTRY = 300.0
PAIR = 30.0


def choose(form: Form, factorize: Collection[str], filtering: bool, backend: str | None) -> tuple[Any, str]:
    """The solver, and why it is that one."""
    if filtering:
        otherwise = "cannot be filtered, as they form no chain narrow enough to hold in memory"
        return _insisting("chain", form, otherwise, filtering=True), "for filtering"
    asked = {variable.name for variable in form.variables}.intersection(factorize)
    if asked or backend == "factorised":
        return _module("factorised").prepare(form, asked), "as asked"
    if backend:
        return _insisting(backend, form, f"cannot be solved by the {backend} back end"), "as asked"
    if (dense_cost := dense.cost(form)) <= OVERHEAD:
        return dense.DenseSolver(form, dense_cost), "as it is small"
    if dense_cost <= (reading := _reading_cost(form)):
        return dense.DenseSolver(form, dense_cost), "as its data is dense"
    affordable = max(AFFORDABLE / (SWEEPS if form.ports else 1), AFFORDABLE_READINGS * reading)
    best: Solver | None = dense.DenseSolver(form, dense_cost) if dense_cost <= affordable else None
    if any(variable.time_axis is not None for variable in form.variables):
        best = _module("chain").prepare(form, best.cost if best else affordable) or best
    if best is None or best.cost > reading:
        best = _module("sparse").prepare(form, best.cost if best else affordable) or best
    if best is None:
        return _module("factorised").prepare(form, set()), "as no exact one is affordable"
    return best, "as it is the cheapest exact one"


@cache
def _module(backend: str) -> Any:
    return import_module(f"fgdsl.regions.gaussian.{backend}.solver")


def _insisting(backend: str, form: Form, otherwise: str, **options: bool) -> Solver:
    solver = _module(backend).prepare(form, math.inf, **options)
    if solver is None:
        raise InferenceError(f"{form.names}: these {otherwise}")
    return solver


def _reading_cost(form: Form) -> float:
    """About the least that any back end but the dense one would spend."""
    total = OVERHEAD
    for linear in form.weighed:
        total += linear.size * linear.reads * (ENTRY + PAIR * min(linear.reads, form.size))
    for noise in (each.noise for each in form.normals):
        total += PAIR * noise.spread.size * noise.spread.shape[-1] if noise.full else 0
    return total
