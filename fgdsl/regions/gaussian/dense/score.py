"""How the log normaliser changes with a definition's mean. It inverts no covariance, so they may be singular."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.regions.gaussian.dense import prior as dense_prior
from fgdsl.regions.gaussian.dense.rows import Design, gram
from fgdsl.regions.gaussian.dense.solver import DenseBelief
from fgdsl.regions.gaussian.factors import Definition
from fgdsl.regions.gaussian.independent import precision_of, residuals
from fgdsl.regions.gaussian.linear import Linear
from fgdsl.rules.messages import Site


class Score(NamedTuple):
    slope: Floats  # of the definition's shape
    curvature: Floats  # minus the second derivatives within each vector: (..., d, d)


def score(belief: DenseBelief, definition: Definition) -> Score | None:
    """None if an observation has no noise."""
    form, joint, shape = belief.solver.form, belief.joint, definition.target.shape
    response = dense_prior.response(form, definition)
    count = response.shape[1]
    slope, curvature, explained = np.zeros(count), np.zeros((count, count)), np.zeros((count, joint.rank))
    for linear, (precision, weighted_mean) in _weighed(belief):
        if np.isinf(precision).any():
            return None
        design = Design(linear, form)
        for rows in design.stretches():
            block = design.block(rows)
            moves = block.loadings(response)
            slope += moves @ (weighted_mean[rows] - precision[rows] * block.at(joint.mean))
            curvature += gram(moves, precision[rows])
            explained += (moves * precision[rows]) @ block.loadings(joint.root).T
    places, explained = np.arange(count).reshape(shape), explained.reshape(*shape, joint.rank)
    return Score(slope[places], curvature[places[..., None], places[..., None, :]] - explained @ explained.mT)


def _weighed(belief: DenseBelief) -> Iterator[tuple[Linear, Site]]:
    """All factors but the definitions."""
    for port, site in belief.sites.items():
        yield port.projection, site
    for observation in belief.solver.form.observations:
        error, var = residuals(observation.value, observation.mean, observation.noise)
        precision = np.broadcast_to(np.where(var > 0, precision_of(var), np.inf), error.shape)
        yield error, Site(precision.ravel(), np.zeros(error.size))
