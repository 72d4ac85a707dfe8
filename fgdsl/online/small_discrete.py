"""A small discrete region, laid out once as the list of its joint states."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fgdsl.arrays import Floats, Integers
from fgdsl.online.blocks import DiscreteBlock
from fgdsl.online.residual import Fill, Unfit
from fgdsl.regions.discrete.factors import Elements, Query, Table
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
        tables = [factor for factor in factors if type(factor) not in (Elements, Query)]
        variables = {factor.variable.name: factor.variable for factor in factors if type(factor) is Elements}
        if not all(type(t) is Table and t.rows is None for t in tables) or not variables.keys() >= set(block.names):
            raise Unfit
        if any(port.variable not in variables.values() or port.variable.definition for t in tables for port in t.ports):
            raise Unfit
        elements = sum(math.prod(variable.shape) for variable in variables.values())
        bits = sum(math.prod(variable.shape) * math.log2(len(variable.states)) for variable in variables.values())
        if bits + math.log2(elements) > math.log2(MOST_ENTRIES):
            raise Unfit
        sizes = [len(variable.states) for variable in variables.values() for _ in range(math.prod(variable.shape))]
        joint, states = math.prod(sizes), {}  # of each element in each joint state
        strides = joint // np.cumprod(sizes)
        for name, variable in variables.items():
            own, strides = np.split(strides, [math.prod(variable.shape)])
            states[name] = (np.arange(joint) // own[:, None] % len(variable.states)).reshape(
                *variable.shape or (1,), -1
            )

        def coded(ports: Sequence[Elements]) -> Integers:
            """The joint state of the ports, of which the first varies slowest."""
            codes = np.zeros(joint, np.intp)
            for port in ports:
                codes = codes * len(port.states) + states[port.variable.name][port.maps]
            return codes

        self._old, self._new = (
            coded(
                [
                    Elements(variables[name], tuple(own[:, port, 0]) or None)
                    for name, own in zip(block.names, places, strict=True)
                    for port in range(own.shape[1])
                ]
            )
            for places in (block.places, moved)
        )
        self._tables = [_Weights(table, coded(table.ports)) for table in tables]
        self.fills: dict[Any, Fill] = {table: each.fill for table, each in zip(tables, self._tables, strict=True)}
        self._answers = {}
        for name, (wanted, like) in asked.items():
            codes = np.broadcast_to(coded([wanted]), (*wanted.shape, joint))
            codes = codes[tuple(slice(size - n, None) for size, n in zip(wanted.shape, like.shape, strict=True))]
            self._answers[name] = codes.reshape(-1, joint), like.probs.shape, like.states

    def advance(self, belief: Mapping[str, Floats]) -> tuple[float, dict[str, Floats], Floats]:
        before = belief["log_weights"]
        weights = before.take(self._old)
        for table in self._tables:
            weights += table.log_weights
        top = weights[weights.argmax()]
        probs = np.exp(weights - top)
        total = probs.sum()
        probs /= total
        after = np.log(np.bincount(self._new, probs, before.size)).reshape(before.shape)
        return float(top + np.log(total)), {"log_weights": after}, probs

    def answer(self, name: str, found: Floats, along: Sequence[Along]) -> Discrete:
        codes, shape, states = self._answers[name]
        return Discrete(np.array([np.bincount(own, found, shape[-1]) for own in codes]).reshape(shape), states, along)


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
