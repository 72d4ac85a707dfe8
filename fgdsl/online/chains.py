"""What is carried on from a chain that ran step by step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import networkx as nx
import numpy as np

from fgdsl import draws
from fgdsl.compiler.semantics.continuation import Growth, lags_of
from fgdsl.compiler.semantics.model import TypedModel
from fgdsl.compiler.semantics.names import Names
from fgdsl.errors import ModelError
from fgdsl.online.blocks import INFER_AGAIN, Block, ChainBlock, DiscreteBlock, GaussianBlock
from fgdsl.regions.ending import Ending, Part
from fgdsl.runtime import sampling
from fgdsl.runtime.columns import Data
from fgdsl.runtime.results import Posterior

MOST_DRAWS, BUDGET = 1 << 14, 1 << 25  # the latter in numbers


def chain_block(
    posterior: Posterior, names: Names, model: TypedModel, data: Data, growth: Growth, known: Mapping[str, Any]
) -> ChainBlock:
    """The run's last belief. Where that lacks something that new rows need, draws of the whole chain stand in."""
    ((plan, run),) = posterior.regions
    if plan.timeline.past.parts:  # it holds all that the run before it did
        return ChainBlock.of(run.ending(growth.window), True)
    needed = [name for name in _needed(model, growth) if name not in known]
    held = {variable.name for variable in plan.timeline.variables if variable.held and plan.timeline.holds}
    missing = [name for name in needed if name not in held and name not in model.abbreviations]
    if growth.time and not missing:
        return ChainBlock.of(run.ending(growth.window), True)
    if plan.timeline.goes_on:
        message = f"a stream would have to keep all of {' and '.join(missing or needed)}, which runs step by step"
        raise ModelError(message, hint=INFER_AGAIN)
    count = sampling.FEWEST_DRAWS if posterior.node else affordable(len(plan.timeline.first))
    rng = np.random.default_rng(list(np.float64(posterior.log_evidence).tobytes()))  # its own for each node of a grid
    drawn = draws.completed(names, data.including(known), run.sample(count, rng), tuple(needed), count, rng)
    places, values = {}, [np.empty((count, 0))]
    for name in needed:
        axes = (dim.root.name for dim in model.variables[name].dims)
        kept = drawn[name][:, *(slice(-growth.window if axis == growth.time else 0, None) for axis in axes)]
        places[name] = np.indices(kept.shape[1:]).reshape(kept.ndim - 1, kept[0].size)
        values.append(kept.reshape(count, -1))
    points = np.hstack(values)
    part = Part(
        places, np.full(count, -np.log(count)), points, np.zeros(points.shape[1], bool), np.empty((count, 0, 0))
    )
    return ChainBlock.of(Ending((part,), growth.window), False)


def as_chain(blocks: Sequence[Block], window: int) -> ChainBlock:
    """The beliefs of exact regions, for a chain that must run step by step from here on."""
    chain = ChainBlock.of(Ending(tuple(part for block in blocks for part in _parts(block)), window), True)
    return replace(chain, is_exact=all(block.is_exact for block in blocks))


def _parts(block: Block) -> Iterator[Part]:
    places = dict(zip(block.names, block.places, strict=True))
    if isinstance(block, GaussianBlock):
        cov = block.spread if block.spread.ndim == 2 else np.diag(block.spread)
        yield Part(places, np.zeros(1), block.mean[None], np.ones(len(cov), bool), cov[None])
        return
    assert isinstance(block, DiscreteBlock)
    for row, table in enumerate(np.moveaxis(block.log_weights, -1, 0)):
        states, own = np.argwhere(table > -np.inf), {name: each[..., row] for name, each in places.items()}
        no_cov = np.empty((len(states), 0, 0))
        yield Part(own, table[table > -np.inf], states.astype(float), np.zeros(table.ndim, bool), no_cov)


def affordable(size: int) -> int:
    """How many draws of so many numbers."""
    return min(max(BUDGET // max(size, 1), sampling.FEWEST_DRAWS), MOST_DRAWS)


def _needed(model: TypedModel, growth: Growth) -> list[str]:
    """What a later step reads, and the static unknowns on which the evidence or the new steps depend."""
    axes = {name: {dim.root.name for dim in variable.dims} for name, variable in model.variables.items()}
    parents = nx.DiGraph((r.name, read) for r in model.relations if r.target for read in r.reads)
    parents.add_nodes_from(axes)
    sources = {name for name, v in model.variables.items() if v.observed or v.declared or axes[name] & growth.axes}
    sources.update(*(relation.reads for relation in model.relations if relation.target is None))
    static = {name for layer in nx.bfs_layers(parents, list(sources)) for name in layer} - model.abbreviations
    lagged = lags_of(model, growth.time, growth.window) if growth.time else {}
    return [
        name
        for name, variable in model.variables.items()
        if (variable.gaps or not variable.observed)
        and axes[name].isdisjoint(growth.rows)
        and name in (lagged if growth.time in axes[name] else static)
    ]
