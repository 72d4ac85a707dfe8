"""The linear-Gaussian region: declare variables and factors, `plan` them, and solve the plan or loop over it.

`factors` over `linear` expressions make a form, which `choice` gives to one of the four back ends in the folders. Each
returns a `belief`, from which come `draws` and a `covariance`. `blas` and `vectors` serve the back ends' arithmetic.
"""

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
