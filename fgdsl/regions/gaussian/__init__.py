"""The linear-Gaussian region: declare variables and factors, `plan` them, and solve the plan or loop over it."""

from fgdsl.regions.gaussian.factors import define, observe, port, potential, query
from fgdsl.regions.gaussian.linear import stack, variable
from fgdsl.regions.gaussian.mode import log_joint
from fgdsl.regions.gaussian.plan import Plan, Solution, plan

__all__ = [
    "Plan",
    "Solution",
    "define",
    "log_joint",
    "observe",
    "plan",
    "port",
    "potential",
    "query",
    "stack",
    "variable",
]
