"""Prediction from a chain that runs step by step: draws of its last steps, carried forwards by the statements."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy as np

from fgdsl import draws
from fgdsl.arrays import MEMORY_LIMIT, Array, Shape
from fgdsl.compiler.semantics.continuation import Growth, growth_of
from fgdsl.compiler.semantics.model import TypedModel
from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.semantics.request import Sequel
from fgdsl.compiler.semantics.signature import signature_of
from fgdsl.compiler.semantics.statements import type_model
from fgdsl.errors import DataError, Error, ModelError
from fgdsl.online.sequel import appended, axes_after, cut, within_batch
from fgdsl.online.state import INFER_AGAIN, state_of_data
from fgdsl.runtime import sampling
from fgdsl.runtime.axes import Lengths
from fgdsl.runtime.columns import Data
from fgdsl.runtime.forward import Drawn, Draws
from fgdsl.runtime.interface import Interface
from fgdsl.runtime.options import Options
from fgdsl.runtime.results import Posterior

MOST_DRAWS, BUDGET = 1 << 14, 1 << 25  # the latter in numbers


class Ending:
    """Joint draws of the static unknowns and of the chain's window. They are made once, for all predictions."""

    def __init__(self, names: Names, model: TypedModel, interface: Interface, data: Data, posterior: Posterior) -> None:
        self.names, growth, lengths = names, growth_of(model), posterior.lengths
        self.state = state_of_data(lengths, model, interface, data, growth, posterior.params)
        self.axes = {name: [dim.root.name for dim in model.variables[name].dims] for name in _carried(model, growth)}
        timeline = posterior.regions[0][0].timeline
        solved = {variable.name: variable.time_axis for variable in timeline.variables} | dict.fromkeys(
            posterior.gridded
        )
        # Unless the run holds them all, the others must follow from draws of the whole chain.
        is_held = growth.window > 0 and all(
            name in solved and solved[name] == (axes.index(growth.time) if growth.time in axes else None)
            for name, axes in self.axes.items()
        )
        steps = lengths.of(growth.time) if growth.time and is_held else 1
        self.count, rng = _affordable(len(timeline.first) // steps * max(growth.window, 1)), np.random.default_rng(0)
        drawn = sampling.joint(posterior, self.count, rng, growth.window if is_held else None)
        if not is_held:
            drawn = draws.completed(names, data.including(posterior.params), drawn, tuple(self.axes), self.count, rng)
        self.draws = {
            name: drawn[name][:, *(slice(-growth.window if axis == growth.time else 0, None) for axis in axes)].copy()
            for name, axes in self.axes.items()
        }

    def predict(self, new: Data, query: tuple[str, ...] | None, options: dict[str, Any]) -> Posterior:
        names, state, growth = self.names, self.state, self.state.growth
        rng = np.random.default_rng(Options().but(options).rng)
        new, data, moved = appended(names, state, new)
        for name in (name for name in new.names if name in names.definitions and not new[name].missing.all()):
            message = f"a prediction from a chain that runs step by step cannot take in observations of {name}"
            raise ModelError(message, hint=INFER_AGAIN)
        sequel = Sequel(growth.rows, growth.time, growth.window, (tuple(self.axes),), (), frozenset(), False)
        signature = signature_of(names, data)
        model = type_model(names, signature, (), sequel)
        for relation in (relation for relation in model.relations if relation.target is None):
            message = f"a chain that runs step by step cannot be drawn forwards through {relation.kind}"
            raise ModelError(message, relation.source.span, INFER_AGAIN)
        static = frozenset(name for name, axes in self.axes.items() if growth.time not in axes)
        interface = copy.copy(draws.simulation(names, signature, query, static, sequel))
        interface.axes = axes_after(interface, state, data, new, set().union(*self.axes.values()))
        try:
            arrays, lengths = interface.bind(data)
        except DataError as error:
            raise DataError(within_batch(str(error), state)) from None
        for axis in sorted(state.kept.keys() & set().union(*self.axes.values())):
            if lengths.of(axis) != state.kept[axis].length:
                raise ModelError(f"a chain that runs step by step cannot gain elements along {axis}", hint=INFER_AGAIN)
        size = sum(math.prod(lengths.of(dim.root.name) for dim in each.dims) for each in model.variables.values())
        future, count = Future(self, interface.function, arrays, lengths, static, size), _affordable(size)
        beliefs = {name: sampling.belief_from(each) for name, each in future.drawn(count, rng).items()}
        for axis, (_, along) in moved.items():
            beliefs = {name: cut(each, growth.window_of(axis), along) for name, each in beliefs.items()}
        predicted = Posterior(beliefs, 0.0, notes=[f"Predicted by {count:,} draws that go on from the fit."])
        predicted.lengths, predicted.origin = lengths, future
        return predicted


@dataclass
class Future:
    """The origin of such a prediction."""

    ending: Ending
    function: Any
    arrays: list[Any]
    lengths: Lengths
    static: frozenset[str]
    size: int  # the numbers in one draw

    def drawn(self, count: int, rng: np.random.Generator) -> dict[str, Drawn]:
        if 8 * count * self.size > MEMORY_LIMIT:
            raise Error(f"{count:,} draws of this prediction are too many for memory")
        chosen = rng.permutation(max(count, self.ending.count))[:count] % self.ending.count
        past = {name: values[chosen] for name, values in self.ending.draws.items()}
        with np.errstate(all="ignore"):
            return self.function(*self.arrays, self.lengths, _Continued(count, rng, past, self.static))

    def sample(self, posterior: Posterior, count: int, rng: Any, query: Any) -> dict[str, Array]:
        draws.require_count(count)
        wanted = list(posterior) if query is None else [query] if isinstance(query, str) else list(query)
        shapes = {name: posterior[name].shape for name in wanted}
        drawn = self.drawn(count, np.random.default_rng(Options().but({"rng": rng}).rng))
        return {name: draws.without_window(drawn[name].named(), shape) for name, shape in shapes.items()}

    def predict(self, posterior: Posterior, data: Any, options: dict[str, Any]) -> Posterior:
        hint = "Ask the posterior for all the steps at once."
        raise ModelError("a prediction from a chain that runs step by step cannot go on itself", hint=hint)


class _Continued(Draws):
    """Each chain begins with its window, which no statement draws again."""

    def __init__(self, count: int, rng: np.random.Generator, past: Mapping[str, Array], static: frozenset[str]) -> None:
        super().__init__(count, rng, {name: past[name] for name in static}, {})
        self.past = past

    def variable(self, name: str, shape: Shape, whole: bool, seen: Array | None = None) -> Array:
        made = super().variable(name, shape, whole, seen)
        if name in self.past:
            self.arrays[name][*map(slice, self.past[name].shape)] = self.past[name]
        return made


def _carried(model: TypedModel, growth: Growth) -> list[str]:
    """What a later step reads, and the static unknowns on which the evidence or the new steps depend."""
    axes = {name: {dim.root.name for dim in variable.dims} for name, variable in model.variables.items()}
    parents = nx.DiGraph((r.name, read) for r in model.relations if r.target for read in r.reads)
    parents.add_nodes_from(axes)
    sources = {name for name, v in model.variables.items() if v.observed or v.declared or axes[name] & growth.axes}
    sources.update(*(relation.reads for relation in model.relations if relation.target is None))
    static = {name for layer in nx.bfs_layers(parents, list(sources)) for name in layer} - model.abbreviations
    return [
        name
        for name, variable in model.variables.items()
        if (variable.gaps or not variable.observed)
        and axes[name].isdisjoint(growth.rows)
        and name in (growth.lagged if growth.time in axes[name] else static)
    ]


def _affordable(size: int) -> int:
    return min(max(BUDGET // max(size, 1), sampling.FEWEST_DRAWS), MOST_DRAWS)
