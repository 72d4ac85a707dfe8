"""Forecasts from a chain that runs step by step: draws from its last belief, carried forwards by the statements."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fgdsl import draws
from fgdsl.arrays import MEMORY_LIMIT, Array, Shape
from fgdsl.compiler.semantics.continuation import lags_of
from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.semantics.request import Sequel
from fgdsl.compiler.semantics.signature import signature_of
from fgdsl.compiler.semantics.statements import type_model
from fgdsl.errors import Error, ModelError
from fgdsl.online.appending import appended, axes_after, within_batch
from fgdsl.online.chains import affordable
from fgdsl.online.sequel import cut, refuse_growth
from fgdsl.online.state import Legacy, State
from fgdsl.regions.ending import Ending
from fgdsl.runtime import sampling
from fgdsl.runtime.axes import Lengths
from fgdsl.runtime.columns import Data
from fgdsl.runtime.forward import Drawn, Draws
from fgdsl.runtime.options import generator
from fgdsl.runtime.results import Posterior

FEWEST_DRAWS = 16  # at a node of a grid


def forecast(
    names: Names, state: State, new: Data, query: tuple[str, ...] | None, options: Mapping[str, Any], share: float
) -> Posterior | None:
    """None if forward draws will not do, as when the new steps are observed. A node of a grid has a `share` of them."""
    growth, block = state.growth, state.chain
    if block is None or any(name in names.definitions and not new[name].missing.all() for name in new.names):
        return None
    new, data, moved = appended(names, state, new)
    sequel = Sequel(growth.rows, growth.time, growth.window, (block.names,), (), frozenset(), False)
    signature = signature_of(names, data)
    model = type_model(names, signature, (), sequel)
    lagged = lags_of(model, growth.time, growth.window) if growth.time else {}
    if any(r.target is None for r in model.relations) or lagged.keys() & model.abbreviations - set(block.names):
        return None
    axes = {name: {dim.root.name for dim in model.variables[name].dims} for name in block.names}
    static = frozenset(name for name in axes if growth.time not in axes[name] and not model.variables[name].observed)
    interface = copy.copy(draws.simulation(names, signature, query, static, sequel))
    carried = set().union(*axes.values())
    interface.axes = axes_after(interface, state, data, new, carried)
    with within_batch(state):
        arrays, lengths = interface.bind(data)
    refuse_growth([axis for axis in sorted(state.kept.keys() & carried) if lengths.of(axis) != state.kept[axis].length])
    size = sum(math.prod(lengths.of(dim.root.name) for dim in each.dims) for each in model.variables.values())
    future = Future(block.ending, interface.function, arrays, lengths, size)
    drawn = future.drawn(max(round(share * affordable(size)), FEWEST_DRAWS), generator(options))
    beliefs = {name: sampling.belief_from(each) for name, each in drawn.items()}
    for axis, (_, along) in moved.items():
        beliefs = {name: cut(each, growth.window_of(axis), along) for name, each in beliefs.items()}
    predicted = Posterior(beliefs, 0.0, notes=[f"Predicted by {affordable(size):,} draws that go on from the fit."])
    predicted.lengths, predicted.origin = lengths, future
    return predicted


@dataclass
class Future:
    """The origin of a forecast."""

    ending: Ending
    function: Any
    arrays: list[Any]
    lengths: Lengths
    size: int  # the numbers in one draw

    def drawn(self, count: int, rng: np.random.Generator) -> dict[str, Drawn]:
        if 8 * count * self.size > MEMORY_LIMIT:
            raise Error(f"{count:,} draws of this prediction are too many for memory")
        with np.errstate(all="ignore"):
            return self.function(*self.arrays, self.lengths, _Continued(count, rng, self.ending))

    def sample(self, posterior: Posterior, count: int, rng: Any, query: Sequence[str] | None) -> dict[str, Array]:
        draws.require_count(count)
        wanted = list(posterior if query is None else query)
        shapes = {name: posterior[name].shape for name in wanted}
        drawn = self.drawn(count, generator({"rng": rng}))
        return {name: draws.without_window(drawn[name].named(), shape) for name, shape in shapes.items()}

    def predict(self, posterior: Posterior, data: Any, options: dict[str, Any]) -> Posterior:
        hint = "Ask the posterior for all the steps at once."
        raise ModelError("a forecast by forward draws cannot go on itself", hint=hint)

    def legacy(self, posterior: Posterior) -> Legacy:
        raise Error("it is a forecast by forward draws")


class _Continued(Draws):
    """The elements that the ending holds begin with draws from it, and no statement draws them again."""

    def __init__(self, count: int, rng: np.random.Generator, ending: Ending) -> None:
        super().__init__(count, rng, {}, {})
        self._past: dict[str, list[tuple[Array, Array]]] = {}
        for part in ending.parts:
            ends = np.cumsum([places.shape[1] for places in part.places.values()], dtype=int)
            columns = np.split(part.drawn(part.chosen(count, rng), rng), ends, axis=1)
            for (name, places), values in zip(part.places.items(), columns, strict=False):
                self._past.setdefault(name, []).append((places, values))

    def variable(self, name: str, shape: Shape, whole: bool, seen: Array | None = None) -> Array:
        made = super().variable(name, shape, whole, seen)
        for places, values in self._past.get(name, ()):
            self.arrays[name][:, *places] = values if shape else values[:, 0]
            self._open[name][*places] = False
        return made
