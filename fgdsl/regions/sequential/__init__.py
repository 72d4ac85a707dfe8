"""Chains that are solved one step at a time.

The belief at a step is a weighted set of components. Each has point values for some unknowns and one Gaussian for the
rest. A `Mixture` branches and merges them, `Particles` draw and resample them, and `SigmaPoints` needs only one.
"""

from fgdsl.regions.sequential.factors import (
    Choose,
    Draw,
    Normal,
    Predict,
    Query,
    Weigh,
    gaussian,
    points,
    states,
    total,
)
from fgdsl.regions.sequential.learning import learn
from fgdsl.regions.sequential.mixture import Mixture
from fgdsl.regions.sequential.particles import Particles
from fgdsl.regions.sequential.sigma import SigmaPoints
from fgdsl.regions.sequential.timeline import Timeline

__all__ = [
    "Choose",
    "Draw",
    "Mixture",
    "Normal",
    "Particles",
    "Predict",
    "Query",
    "SigmaPoints",
    "Timeline",
    "Weigh",
    "gaussian",
    "learn",
    "points",
    "states",
    "total",
]
