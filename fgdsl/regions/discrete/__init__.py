"""The finite-discrete region.

`factors` are declared, `lowering` turns them into a `form`, the `planner` gives that to a back end, and a `belief`
reads its solution. The back ends are `independent`, `enumeration` and the three folders. `memory` keeps what the
weights do not decide; `semiring`, `simd` and `references` serve the kernels.
"""

from fgdsl.regions.discrete.belief import Belief
from fgdsl.regions.discrete.factors import (
    clamp,
    function,
    parity,
    query,
    site,
    table,
    together,
    total,
    total_of,
    variable,
)
from fgdsl.regions.discrete.planner import Plan, plan

__all__ = [
    "Belief",
    "Plan",
    "clamp",
    "function",
    "parity",
    "plan",
    "query",
    "site",
    "table",
    "together",
    "total",
    "total_of",
    "variable",
]
