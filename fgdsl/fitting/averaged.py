"""The messages of a sum of evidences: those of its terms, averaged by their weights."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fgdsl.caching import cached_property
from fgdsl.fitting import points
from fgdsl.fitting.optimiser import Trial
from fgdsl.fitting.sweep import State
from fgdsl.tracing import MEAN, Flow, Statistic, backward, directly

NEGLIGIBLE = 1e-13  # a share


class Averaged:
    """A trial whose evidence is a weighted sum over other trials, all under the same learned inputs."""

    objective: float

    def __init__(self, learned: Sequence[points.Point], state: State) -> None:
        self._learned, self._inputs = learned, state.values  # the values may be traced

    def _terms(self) -> Iterable[tuple[float, Trial]]:
        """Each with its log weight."""
        raise NotImplementedError

    def messages(self, point: points.Point) -> points.Messages:
        return self._messages[point.name]

    @cached_property
    def flows(self) -> dict[int, Flow]:
        return backward(
            (self._inputs[name] if which == MEAN else directly(self._inputs[name], which), flow)
            for name, messages in self._messages.items()
            for which, flow in messages.items()
        )

    @cached_property
    def _messages(self) -> dict[str, dict[Statistic, Flow]]:
        totals: dict[str, dict[Statistic, Flow]] = defaultdict(dict)
        for log_weight, trial in self._terms():
            if (share := math.exp(log_weight - self.objective)) > NEGLIGIBLE:
                for point in self._learned:
                    own = totals[point.name]
                    for which, flow in trial.messages(point).items():
                        weighted = Flow(*(None if part is None else share * part for part in flow))
                        own[which] = weighted.plus(own.get(which, Flow(None)))
        return totals
