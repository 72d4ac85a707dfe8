"""What drawing and maximising share: the factors at one point, and a discrete region pinned to one configuration."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np

from fgdsl.arrays import Floats, Integers, Shape
from fgdsl.errors import InferenceError
from fgdsl.regions import discrete
from fgdsl.regions.discrete.factors import Elements
from fgdsl.regions.gaussian.draws import AtPoint
from fgdsl.regions.gaussian.factors import Port
from fgdsl.regions.gaussian.plan import Plan
from fgdsl.rules.messages import Moments, Tilted
from fgdsl.runtime.ep import Block


class PointLoop:
    """Stands in for an EP loop. Its blocks show the site rules a point in place of a cavity."""

    belief: AtPoint
    converged, iterations = True, 0
    approximations: tuple[str, ...] = ()

    def __init__(self, plan: Plan) -> None:
        if not plan.exact:
            raise InferenceError("this Gaussian region is too large to be drawn or maximised as a whole")
        self.plan = plan
        self.tilted: dict[Port, Tilted] = {}

    @property
    def log_evidence(self) -> float:
        return self.belief.log_evidence + sum(map(self.log_weight, self.tilted))

    def log_weight(self, port: Port) -> float:
        return float(self.tilted[port].log_weight.sum())

    def weigh(
        self, at: Mapping[Port, Floats], blur: Mapping[Port, Floats] | None = None
    ) -> Generator[Block, None, float]:
        """The log weight of the sites' factors at these projections, averaged over noise of variance `blur`."""
        cavities = {port: Moments(u, blur[port] if blur else np.zeros(len(u))) for port, u in at.items()}
        yield (block := Block(dict.fromkeys(at, slice(None)), cavities))
        self.tilted = block.tilted
        return sum(map(self.log_weight, self.tilted))

    def projections(self, values: Mapping[Any, Floats]) -> dict[Port, Floats]:
        return {port: port.projection.at(values.__getitem__).ravel() for port in self.plan.ports}


def pinned(
    plan: discrete.Plan, options: Any, variables: Sequence[Elements], codes: Sequence[Integers]
) -> discrete.Belief:
    """The region's belief when it is certain of these states."""
    clamps = map(discrete.clamp, variables, codes)
    return discrete.plan(*variables, *plan.lowered.declared, *clamps).solve(options)


def to_site(remembered: tuple[Floats, ...], shape: Shape) -> Floats:
    """The message to a site from the states that were chosen last; flat before any were."""
    return np.broadcast_to(np.log(np.maximum(remembered[0], 0)) if remembered else 0.0, shape)
