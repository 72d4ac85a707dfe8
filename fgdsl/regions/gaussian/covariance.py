"""The covariance of a whole solved region, as an operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.regions.gaussian.belief import Sites
from fgdsl.regions.gaussian.linear import whole
from fgdsl.regions.gaussian.plan import Plan
from fgdsl.regions.gaussian.sparse.equalities import Matrix, stacked


def covariance_times(plan: Plan, sites: Sites, budget: float) -> Callable[[Matrix], Floats] | None:
    """From sparse columns over the form's unknowns to Σ times them. None if a solve exceeds `budget` flops."""
    if plan.solver.name == "dense":
        root = plan.given(sites).joint.root  # type: ignore[attr-defined]
        return lambda columns: root @ (columns.T @ root).T
    from fgdsl.regions.gaussian.sparse import solver as sparse

    solver: Any = plan.solver if plan.solver.name == "sparse" else sparse.prepare(plan.form, budget)
    if solver is None:
        return None
    covariance = solver.solve({**sites, **plan.fixed_sites})._covariance
    parts = [solver.ordered(solver.rows.project(whole(variable))) for variable in plan.form.variables]
    unknowns = stacked(parts, solver.rows.size).matrix

    def times(columns: Matrix) -> Floats:
        product = np.empty(columns.shape)
        for block, responses in covariance.responses((columns.T @ unknowns).tocsr()):
            product[:, block] = unknowns @ responses
        return product

    return times
