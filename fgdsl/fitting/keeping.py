"""What a grid keeps of each of its nodes. A large solution leaves its moments, and is found again for anything more."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fgdsl.errors import InferenceError
from fgdsl.fitting.sweep import State, Sweep
from fgdsl.regions import gaussian
from fgdsl.rules.predict import Estimate
from fgdsl.runtime.results import Posterior, Real

LARGE = 1 << 14  # unknowns and observations


class Keeper:
    def __init__(self, solve: Callable[[State], Sweep | None]) -> None:
        @lru_cache(1)
        def again(number: int) -> Posterior:
            with np.errstate(all="ignore"):
                if (sweep := solve(states[number])) is None:
                    raise InferenceError("a node of the grid could not be solved again")
                return sweep.posterior()

        states = list[State]()
        self._states, self._again = states, again

    def kept(self, sweep: Sweep) -> Posterior:
        posterior, number, again = sweep.posterior(), len(self._states), self._again
        forms = [plan.form for plan, _ in posterior.regions if isinstance(plan, gaussian.Plan)]
        sizes = (form.size + sum(each.mean.size for each in form.observations) for form in forms)
        if sum(sizes) + sum(port.projection.size for form in forms for port in form.ports) < LARGE:
            return posterior
        self._states.append(sweep.state)
        posterior.regions = _Regions(lambda: again(number).regions)  # type: ignore[assignment]
        for name, belief in posterior.items():
            if isinstance(belief, Real) and not getattr(belief.estimate, "draw", None):
                cov = lambda name=name: again(number)[name].estimate.cov()  # noqa: E731
                moments = Estimate(np.array(belief.mean), np.array(belief.var), cov)  # they may be views of more
                posterior.answers[name] = Real(moments, belief.along, belief.vector)
        return posterior


class _Regions:
    def __init__(self, find: Callable[[], Sequence[Any]]) -> None:
        self._find = find

    def __iter__(self) -> Iterator[Any]:
        return iter(self._find())
