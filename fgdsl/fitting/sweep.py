"""One pass of a program's `given` function, under fixed parameters.

`given` yields in stages, and runs only as far as it is asked:

1. the log weights of the conjugate priors, if there are any;
2. the log evidence, or the variational bound less the parameters' entropy;
3. the messages to the parameters, as pairs of a traced array and what flows into it, or of a key and what the next
   sweep is to `recall`;
4. the posterior.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import Floats, Shape
from fgdsl.caching import cached_property
from fgdsl.errors import Error, InferenceError
from fgdsl.fitting import conjugate, points
from fgdsl.fitting.starts import Start, Starting
from fgdsl.runtime.options import Options
from fgdsl.runtime.results import Posterior
from fgdsl.tracing import MEAN, Flow, Source, Traced, backward, directly, node, plain

MOST_DRAWS, FEWEST_DRAWS, DRAW_BUDGET = 1 << 14, 1 << 8, 1 << 21


class Prior(NamedTuple):
    """A parameter with a belief. Those that share a factor are in different `group`s, and are updated in turn."""

    family: type[conjugate.Belief]
    name: str
    shape: Shape
    group: int = 0


class State(NamedTuple):
    values: Mapping[str, Any]  # of the learned inputs, and of the scalars on a grid
    messages: Mapping[Any, Floats]  # to each belief by statistic, and what ties remember


@dataclass
class Problem:
    given: Callable[..., Iterator[Any]]
    options: Options
    learned: Sequence[points.Point]
    priors: Sequence[Prior]
    gridded: Sequence[str]
    is_variational: bool
    memory: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))

    def attempt(self, state: State, start: Start | None = None) -> Sweep | None:
        """The sweep, unless these parameters are invalid."""
        try:
            sweep = Sweep(self, state, start)
            return sweep if math.isfinite(sweep.objective) else None
        except (Error, np.linalg.LinAlgError):
            return None

    def forget_unconverged(self) -> bool:
        """Whether a loop of the last sweep failed to converge. The next one then starts it afresh."""
        failed = [memory for memory in self.memory.values() if not memory.get("converged", True)]
        for memory in failed:
            memory.clear()
        return bool(failed)


class Sweep(Starting):
    """A learned input's value may be traced, to the numbers that an optimiser varies."""

    is_cut_short = False  # its beliefs were still changing

    def __init__(self, problem: Problem, state: State, start: Start | None = None) -> None:
        self.problem, self.start, self.memory = problem, start, problem.memory
        self.state = State({name: np.asarray(plain(value))[()] for name, value in state.values.items()}, state.messages)
        self.beliefs = {p.name: p.family(p.name, p.shape, self._messages_to(p.name)) for p in problem.priors}
        self.traced = {point.name: _source(state.values[point.name]) for point in problem.learned}
        self._stages = problem.given(
            copy.copy(self),  # no cycle of references, so that a sweep's arrays go when it does
            replace(
                problem.options,
                tol=problem.options.tol or Options.tol,
                max_iterations=max(problem.options.max_iterations, Options.max_iterations),
            ),
            *(self.state.values[point.name] for point in problem.learned),
            *(belief.source for belief in self.beliefs.values()),
            *(self.state.values[name] for name in problem.gridded),
        )
        self._priors = next(self._stages) if problem.priors else []

    def _messages_to(self, name: str) -> dict[Any, Floats]:
        return {part: message for (owner, part), message in self.state.messages.items() if owner == name}

    # What `given` calls

    def recall(self, key: str) -> tuple[Floats, ...]:
        """What the last sweep remembered, if there was one."""
        return tuple(self._messages_to(f"tie {key}").values())

    def draws(self, names: Sequence[str], plate: Shape) -> list[Floats]:
        """Their weights, and then draws of these parameters, along an axis before those of `plate`."""
        beliefs = [self.beliefs[name] for name in names]
        size = math.prod(plate) + sum(math.prod(belief.shape) for belief in beliefs)
        count = min(max(DRAW_BUDGET >> size.bit_length(), FEWEST_DRAWS), MOST_DRAWS)
        return [np.broadcast_to(1 / count, (count, *plate)), *conjugate.draws(beliefs, plate, count)]

    # What the fit asks

    def from_priors(self) -> State:
        """The state in which each belief is its prior."""
        return self._with(backward((prior, np.ones(prior.shape)) for prior in self._priors), self.problem.priors)

    @cached_property
    def objective(self) -> float:
        return float(next(self._stages)) + sum(belief.entropy() for belief in self.beliefs.values())

    @cached_property
    def _seeds(self) -> list[tuple[Any, Any]]:
        if math.isnan(self.objective):
            raise InferenceError("the evidence is undefined; look for values too large to square")
        return next(self._stages)

    @cached_property
    def flows(self) -> dict[int, Flow]:
        return backward(self._seeds)

    def messages(self, point: points.Point) -> points.Messages:
        return {} if point.differenced else self.traced[point.name].messages(self.flows)

    def updated(self, group: int) -> State:
        """The state in which the beliefs of one group, and the ties, have taken in their messages."""
        state = self._with(self.flows, [prior for prior in self.problem.priors if prior.group == group])
        kept = ((key, arrays) for key, arrays in self._seeds if isinstance(key, str))
        remembered = {(f"tie {key}", number): array for key, arrays in kept for number, array in enumerate(arrays)}
        return state._replace(messages={**state.messages, **remembered})

    def _with(self, flows: dict[int, Flow], priors: Sequence[Prior]) -> State:
        arrived = ((prior.name, self.beliefs[prior.name].source.messages(flows)) for prior in priors)
        messages = {(name, statistic): flow.slope for name, found in arrived for statistic, flow in found.items()}
        return self.state._replace(messages={**self.state.messages, **messages})

    def em_values(self) -> dict[str, Floats]:
        """The closed-form steps of those learned inputs that have one."""
        steps = {point.name: self._step(point) for point in self.problem.learned}
        return {name: step for name, step in steps.items() if step is not None and np.isfinite(step).all()}

    def squared_slope(self) -> float:
        """In standard errors, by the inputs' messages. It is infinite unless each has a closed-form step."""
        steps, values = self.em_values(), self.state.values
        return sum(
            p.squared_slope(np.asarray(values[p.name]), steps[p.name], self.messages(p)) if p.name in steps else np.inf
            for p in self.problem.learned
        )

    def _step(self, point: points.Point) -> Floats | None:
        try:
            messages = self.messages(point)
            return point.step(np.asarray(self.state.values[point.name]), messages) if messages else None
        except np.linalg.LinAlgError:
            return None

    def posterior(self) -> Posterior:
        assert self._seeds is not None
        posterior: Posterior = next(self._stages)
        posterior.log_evidence, posterior.beliefs = self.objective, self.beliefs
        posterior.converged &= not self.is_cut_short
        return posterior


def _source(value: Any) -> Source:
    root = value if isinstance(value, Traced) else Traced(value)
    return Source(lambda which: node(root.value, (root, lambda flow: flow)) if which == MEAN else directly(root, which))
