"""Beliefs that are carried from one run to the next, as arrays. Blocks are independent of each other.

Each is taken from a posterior, and gives `factors` for the next run's variables, whose axes may have grown.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import log_softmax

from fgdsl.arrays import Floats, Integers, Shape
from fgdsl.message_types import MessageType, Mixture, Particles
from fgdsl.regions import discrete, gaussian
from fgdsl.regions.discrete.factors import Elements
from fgdsl.regions.ending import Ending
from fgdsl.regions.gaussian.choice import choose
from fgdsl.regions.gaussian.factors import Definition
from fgdsl.regions.gaussian.linear import Linear, whole
from fgdsl.rules import normal
from fgdsl.rules.plates import join
from fgdsl.runtime.options import Options
from fgdsl.tracing import LOG, LOG_COMPLEMENT, LOG_DET, MEAN, Statistic, statistic

INFER_AGAIN = "Keep the data, append the new rows to it (None where unobserved), and call infer again."
MOST_JOINT = 1000  # real unknowns that are carried with their covariance
FAINTEST = -600.0  # the log of a probability, below which it may have lost digits or become 0


@dataclass(frozen=True)
class Block:
    names: tuple[str, ...]
    places: tuple[Integers, ...]  # of each variable's elements in the next run: (axes, elements)
    is_exact: bool


def _picked(array: Any, places: Integers) -> Any:
    return array[tuple(places)] if len(places) else array[None][np.zeros(places.shape[1], np.intp)]


@dataclass(frozen=True)
class GaussianBlock(Block):
    mean: Floats
    spread: Floats  # a covariance, or variances

    @classmethod
    def of(
        cls, plan: gaussian.Plan, run: Any, old: Mapping[str, Integers], new: Mapping[str, Integers]
    ) -> GaussianBlock:
        parts = [_picked(whole(v), old[v.name]) for v in plan.form.variables if v.name in old]
        names = tuple(v.name for v in plan.form.variables if v.name in old)
        is_joint = plan.exact and sum(part.size for part in parts) <= MOST_JOINT
        queries = (gaussian.query(_joined(parts), True),) if is_joint else tuple(map(gaussian.query, parts))
        belief = getattr(run, "belief", run)
        if plan.solver.name == "chain":  # it answers only what it was planned for
            solver = choose(replace(plan.form, queries=queries), (), False, None)[0]
            belief = solver.solve({port: run.site(port) for port in plan.ports} | plan.fixed_sites)
        found = [belief.marginal(query) for query in queries]
        mean, var = (np.concatenate([each[part] for each in found]) for part in (0, 1))
        cov = found[0].cov() if is_joint else None
        spread = var if cov is None or np.count_nonzero(cov) == np.count_nonzero(var) else (cov + cov.T) / 2
        return cls(names, tuple(new[name] for name in names), is_joint, mean, spread)

    def factors(self, *variables: Linear) -> list[Definition]:
        parts = [_picked(variable, places) for variable, places in zip(variables, self.places, strict=True)]
        noise = normal.Noise(self.spread, self.spread.ndim == 2)
        if len(parts) == 1:
            return [gaussian.define(parts[0], self.mean, noise)]
        joint, ends = gaussian.variable("the past", self.mean.shape), np.cumsum([part.size for part in parts])
        copies = (
            gaussian.define(part, joint[end - part.size : end], normal.NO_NOISE)
            for part, end in zip(parts, ends, strict=True)
        )
        return [gaussian.define(joint, self.mean, noise), *copies]


def _joined(parts: Sequence[Linear]) -> Linear:
    return parts[0] if len(parts) == 1 else join(*parts)


@dataclass(frozen=True)
class DiscreteBlock(Block):
    """The places are (axes, ports, rows): in each row, the elements of all ports have one joint table."""

    log_weights: Floats

    @classmethod
    def of(
        cls, plan: discrete.Plan, old: Mapping[str, Integers], new: Mapping[str, Integers], sites: Any
    ) -> DiscreteBlock:
        variables = {variable.name: Elements(variable) for variable in plan.lowered.place if variable.name in old}
        ports = list(_ports([variables[name] for name in old], old.values()))

        def solved(question: Any) -> Any:
            return discrete.plan(*variables.values(), *plan.lowered.declared, question).solve(Options(), sites)

        with np.errstate(divide="ignore"):
            log_weights = np.log(solved(query := discrete.query(*ports)).joint(query))
            if log_weights.min(initial=0) < FAINTEST:  # the cavity of a flat site is the same belief, in logs
                log_weights = solved(site := discrete.site(*ports)).cavity(site)
                log_weights = log_softmax(log_weights, axis=tuple(range(len(ports))))
        return cls(tuple(old), tuple(new[name] for name in old), log_weights.shape[-1] == 1, log_weights)

    def factors(self, *variables: Elements) -> list[Any]:
        return [discrete.table(self.log_weights, *_ports(variables, self.places), label="the past")]


def _ports(variables: Sequence[Elements], places: Any) -> Iterator[Elements]:
    for variable, own in zip(variables, places, strict=True):
        yield from (_picked(variable, own[:, port]) for port in range(own.shape[1]))


@dataclass(frozen=True)
class ParameterBlock(Block):
    shape: Shape
    statistics: tuple[tuple[str, float], ...]
    messages: tuple[Floats, ...]
    log_scale: float

    @classmethod
    def of(cls, belief: Any, places: Integers) -> ParameterBlock:
        expected = sum(np.sum(message * belief.expected(which)) for which, message in belief.messages.items())
        statistics, messages = tuple(map(tuple, belief.messages)), tuple(belief.messages.values())
        return cls((belief.name,), (places,), True, belief.shape, statistics, messages, -belief.entropy() - expected)

    @property
    def is_conjugate(self) -> bool:
        return all(which in (LOG, LOG_COMPLEMENT, LOG_DET, MEAN) for which in self.statistics)

    def factors(self, parameter: Any) -> Any:
        """Its log density, traced."""
        total = self.log_scale
        for which, message in zip(self.statistics, self.messages, strict=True):
            own = statistic(parameter, Statistic(*which))[(*map(slice, message.shape), ...)]
            total = total + (own * message).sum()
        return total


@dataclass(frozen=True)
class ChainBlock(Block):
    """All that a chain leaves when it runs step by step. The parts of its ending hold the places."""

    ending: Ending
    goes_on: bool  # if not, it is a smoother's draws, which serve only to draw the new rows forwards

    @classmethod
    def of(cls, ending: Ending, goes_on: bool) -> ChainBlock:
        return cls(tuple(sorted({name for part in ending.parts for name in part.places})), (), True, ending, goes_on)

    def messages(self) -> tuple[tuple[str, MessageType], ...]:
        """Those that keep the next run to the same method. One with no name chooses the method alone."""
        ending = self.ending
        if ending.particles:
            return tuple((name, Particles(ending.particles)) for name in ("", *ending.drawn))
        return (("", Mixture(ending.components)),) if ending.components else ()


@dataclass(frozen=True)
class Past:
    """What generated code is handed."""

    blocks: Sequence[Any]

    def holds(self, name: str, shape: Shape) -> Any:
        """Which elements have a belief, along the variable's first axes."""
        mask = np.zeros(shape, bool)
        for block in (block for block in self.blocks if name in block.names):
            places = block.places[block.names.index(name)]
            mask[tuple(places.reshape(len(places), math.prod(places.shape[1:]))[: len(shape)])] = True
        return mask

    def unless_carried(self, definition: Definition) -> Definition:
        """Only the rows that define new elements."""
        target, (spread, full) = definition.target, definition.noise
        ((variable, _, positions),) = target.terms
        is_new = ~self.holds(variable.name, variable.shape).ravel()[np.broadcast_to(positions[..., 0], target.shape)]
        rows = np.nonzero(is_new[..., 0] if full else is_new)
        spread = np.broadcast_to(spread, target.shape + target.shape[-1:] * full)[rows]
        return Definition(target[rows], definition.mean[rows], normal.Noise(spread, full))
