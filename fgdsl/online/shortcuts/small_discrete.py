"""A small discrete region, laid out once as the list of its joint states."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fgdsl.arrays import Floats, Integers
from fgdsl.online.blocks import FAINTEST, DiscreteBlock
from fgdsl.online.shortcuts.residual import Fill, Unfit
from fgdsl.regions import discrete
from fgdsl.regions.discrete.factors import Clamp, Elements, Factor, Query, Table, Variable
from fgdsl.regions.discrete.form import clamp_weights
from fgdsl.runtime.axes import Along
from fgdsl.runtime.beliefs import Discrete

MOST_ENTRIES = 50_000  # joint states times elements, beyond which a whole run is as quick


class Region:
    def __init__(
        self,
        factors: Sequence[Any],
        asked: Mapping[str, tuple[Elements, Discrete]],
        block: DiscreteBlock,
        moved: Sequence[Integers],
    ) -> None:
        """Each variable in `asked` comes with an earlier answer. `moved` holds the places of what is carried on."""
        tables = {factor: _as_table(factor) for factor in factors if type(factor) not in (Elements, Query)}
        variables = {factor.variable.name: factor.variable for factor in factors if type(factor) is Elements}
        read = {port.variable for table in tables.values() for port in table.ports}
        if not (read <= set(variables.values()) and set(block.names) <= variables.keys()):
            raise Unfit
        joint = _Joint(list(variables.values()))
        carried = [variables[name] for name in block.names]
        self._old, self._new = (joint.codes(_ports(carried, places)) for places in (block.places, moved))
        self._tables = [_Weights(table, joint.codes(table.ports)) for table in tables.values()]
        self.fills: dict[Any, Fill] = {factor: each.fill for factor, each in zip(tables, self._tables, strict=True)}
        self._answers = {}
        for name, (wanted, like) in asked.items():
            codes = np.broadcast_to(joint.codes([wanted]), (*wanted.shape, joint.size))
            codes = codes[tuple(slice(size - n, None) for size, n in zip(wanted.shape, like.shape, strict=True))]
            self._answers[name] = codes.reshape(-1, joint.size), like.probs.shape, like.states

    def advance(self, belief: Mapping[str, Floats]) -> tuple[float, dict[str, Floats], Floats]:
        before = belief["log_weights"]
        weights = before.take(self._old)
        for table in self._tables:
            weights += table.log_weights
        top = weights[weights.argmax()]
        probs = np.exp(weights - top)
        total = probs.sum()
        probs /= total
        log_evidence, after = float(top + np.log(total)), np.log(np.bincount(self._new, probs, before.size))
        if after[after.argmin()] < FAINTEST:
            after.fill(-np.inf)
            np.logaddexp.at(after, self._new, weights - log_evidence)
        return log_evidence, {"log_weights": after.reshape(before.shape)}, probs

    def answer(self, name: str, found: Floats, along: Sequence[Along]) -> Discrete:
        codes, shape, states = self._answers[name]
        probs: Floats = np.array([np.bincount(own, found, shape[-1]) for own in codes], float)
        return Discrete(probs.reshape(shape), states, along)


def _as_table(factor: Factor) -> Table:
    if type(factor) is Clamp:
        return discrete.table(clamp_weights(factor.sizes[0]), *factor.ports, which=factor.codes + 1)
    if type(factor) is not Table or factor.rows is not None:
        raise Unfit
    return factor


class _Joint:
    """Each element's state in each joint state."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        counts = {variable: math.prod(variable.shape) for variable in variables}
        bits = sum(count * math.log2(len(variable.states)) for variable, count in counts.items())
        if bits + math.log2(sum(counts.values())) > math.log2(MOST_ENTRIES) or any(v.definition for v in variables):
            raise Unfit
        self.size = math.prod(len(variable.states) ** count for variable, count in counts.items())
        self._states, stride = {}, 1
        for variable, count in counts.items():
            base = len(variable.states)
            states = np.arange(self.size) // (stride * base ** np.arange(count))[:, None] % base
            self._states[variable], stride = states.reshape(*variable.shape or (1,), self.size), stride * base**count

    def codes(self, ports: Iterable[Elements]) -> Integers:
        """The state of these ports together, of which the first varies slowest: (*plate, joint states)."""
        codes = np.zeros(self.size, np.intp)
        for port in ports:
            codes = codes * len(port.states) + self._states[port.variable][port.maps]
        return codes


def _ports(variables: Sequence[Variable], places: Sequence[Integers]) -> Iterator[Elements]:
    for variable, own in zip(variables, places, strict=True):
        yield from (Elements(variable, tuple(own[:, port, 0]) or None) for port in range(own.shape[1]))


class _Weights:
    """A table's log weight in each joint state."""

    def __init__(self, table: Table, codes: Integers) -> None:
        self._table, self._codes = table, np.broadcast_to(codes, (*table.plate, codes.shape[-1]))
        self.fill()

    def fill(self, log_weights: Any = None, which: Any = None) -> None:
        table, sizes = self._table, self._table.sizes
        weights = table.log_weights if log_weights is None else np.asarray(log_weights, float)
        own, which = weights.shape[len(sizes) :], table.which if which is None else which
        if weights.shape[: len(sizes)] != sizes:
            weights = np.broadcast_to(weights, sizes + own)
        which = np.arange(math.prod(own)).reshape(own) if which is None else np.asarray(which)
        picked = weights.reshape(math.prod(sizes), math.prod(own))[self._codes, which[..., None]]
        self.log_weights = picked.reshape(-1, picked.shape[-1]).sum(axis=0)
