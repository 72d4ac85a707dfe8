"""Draws from a model, and from its posterior."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fgdsl.arrays import MEMORY_LIMIT, Array
from fgdsl.compiler.driver import compile_model
from fgdsl.compiler.graph.unknowns import FAMILIES, find_unknowns
from fgdsl.compiler.loading import load
from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.semantics.request import Request, Sequel
from fgdsl.compiler.semantics.signature import Signature, signature_of
from fgdsl.compiler.semantics.statements import type_model
from fgdsl.compiler.simulation import compile_simulation
from fgdsl.errors import Error, OptionError
from fgdsl.runtime import sampling
from fgdsl.runtime.axes import Lengths
from fgdsl.runtime.columns import Data
from fgdsl.runtime.forward import Drawn, Draws
from fgdsl.runtime.interface import Interface
from fgdsl.runtime.options import generator
from fgdsl.runtime.results import Discrete, Posterior


def simulate(
    names: Names, data: Data, query: tuple[str, ...] | None, count: int, rng: np.random.Generator
) -> dict[str, Array]:
    require_count(count)
    return _named(_forward(names, data, query, None, Draws(count, rng, {}, {}), None))


def sample(
    names: Names, request: Request, data: Data, posterior: Posterior, wanted: Sequence[str], count: int, rng: Any
) -> dict[str, Array]:
    """Regions and parameters come first, then what node rules gave, and last what no evidence depends on."""
    require_count(count)
    rng = generator({"rng": rng})
    if request.task == "filter":
        raise Error("filtered beliefs have no joint distribution; use infer")
    if 8 * count * sum(posterior[name].mean.size for name in wanted) > MEMORY_LIMIT:
        raise Error(f"{count:,} draws of {', '.join(wanted)} are too many for memory; name fewer with query=")
    if posterior.draws.keys() >= set(wanted):
        size = len(np.concatenate(posterior.draws[wanted[0]]))
        chosen = rng.permutation(np.arange(max(count, size)) % size)[:count]
        return {name: np.concatenate(posterior.draws[name])[chosen] for name in wanted}

    data = data.including(posterior.params) if posterior.params else data
    model = type_model(names, signature_of(names, data), ())
    needed = find_unknowns(model, wanted, False)
    reached = set(wanted).union(
        *(r.reads for r in needed.relations if r.name in needed.predicted or r.name not in needed.fitted)
    )
    lengths = posterior.lengths if request.sequel else None
    given = sampling.between_nodes(posterior, reached & needed.fitted, count, rng)
    given = given or sampling.joint(posterior, count, rng)
    given |= {
        name: belief.at(rng.random((count, *belief.shape)))
        for name, belief in posterior.beliefs.items()
        if not posterior.parts
    }
    fitted = [name for name in model.variables if name in needed.latent & needed.fitted and name not in given]
    is_alone = not given  # no region was solved jointly
    lone = [name for name in fitted if name in posterior and (is_alone or model.variables[name].values in FAMILIES)]
    for name in [name for name in lone if model.variables[name].values != "real"] or lone:
        given[name] = sampling.alone(posterior[name], count, rng)
    while rest := [name for name in fitted if name not in given and name in reached]:
        apart = [
            n for k, n in enumerate(rest) if not any(n in r.reads and r.reads & {*rest[:k]} for r in needed.relations)
        ]
        given |= _conditional(names, data, given, apart, rng, lengths)
    return _named(_forward(names, data, tuple(wanted), frozenset(given), Draws(count, rng, given, {}), lengths))


def completed(
    names: Names, data: Data, given: Mapping[str, Array], wanted: tuple[str, ...], count: int, rng: np.random.Generator
) -> dict[str, Array]:
    """Whole variables that follow from the given draws, as values or state numbers."""
    _forward(names, data, wanted, frozenset(given), draws := Draws(count, rng, given, {}), None)
    return draws.arrays


def without_window(values: Array, shape: tuple[int, ...]) -> Array:
    """Draws of this shape, without the steps from which a chain went on."""
    return values[:, *(slice(size - n, None) for size, n in zip(values.shape[1:], shape, strict=True))]


def _conditional(
    names: Names,
    data: Data,
    given: Mapping[str, Array],
    rest: list[str],
    rng: np.random.Generator,
    lengths: Lengths | None,
) -> dict[str, Array]:
    """Infer the rest anew for each draw of what is given. Then its elements are independent."""
    count = len(next(iter(given.values()), ()))
    if not count:
        raise Error(f"drawing needs {', '.join(rest)} in the query of infer")
    drawn = _forward(names, data, tuple(given), frozenset(given), Draws(count, rng, given, {}), lengths)
    found: dict[str, list[Array]] = {name: [] for name in rest}
    for number in range(count):
        own = data.including({name: each._replace(values=each.values[number]).named() for name, each in drawn.items()})
        posterior = _along(_inference(names, signature_of(names, own), tuple(rest)), lengths)(own)
        for name, belief in posterior.items():
            found[name].append(belief.draw_codes(rng) if isinstance(belief, Discrete) else belief.draw(rng))
    return {name: np.array(each) for name, each in found.items()}


def _named(drawn: Mapping[str, Drawn]) -> dict[str, Array]:
    return {name: each.named() for name, each in drawn.items()}


def _along(interface: Interface, lengths: Lengths | None) -> Interface:
    """With the axes of a run that went on from another, which its own data does not span."""
    if lengths is None:
        return interface
    other = copy.copy(interface)
    other.axes = {**interface.axes, **{name: extent.as_axis() for name, extent in lengths.items()}}
    return other


def _forward(
    names: Names,
    data: Data,
    query: tuple[str, ...] | None,
    given: frozenset[str] | None,
    draws: Draws,
    lengths: Lengths | None,
) -> dict[str, Drawn]:
    interface = _along(simulation(names, signature_of(names, data), query, given), lengths)
    arrays, lengths = interface.bind(data)
    function: Any = interface.function
    with np.errstate(all="ignore"):
        return function(*arrays, lengths, draws)


@lru_cache(32)
def simulation(
    names: Names,
    signature: Signature,
    query: tuple[str, ...] | None,
    given: frozenset[str] | None,
    sequel: Sequel | None = None,
) -> Interface:
    return load(compile_simulation(names, signature, query, given, sequel))


@lru_cache(8)
def _inference(names: Names, signature: Signature, query: tuple[str, ...]) -> Interface:
    return load(compile_model(names, signature, Request(query=query), {}).source)


def require_count(count: Any) -> None:
    if not isinstance(count, int | np.integer) or count < 1:
        raise OptionError(f"the number of draws must be a whole number from 1 up, not {count!r}")
