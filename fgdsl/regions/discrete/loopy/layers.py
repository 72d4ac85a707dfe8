"""Factors on two-state nodes, in layers that share no node and so can be updated at once. No weight is read here."""

from __future__ import annotations

from math import sqrt
from typing import NamedTuple

import numpy as np

from fgdsl.arrays import Array, Integers
from fgdsl.kernels import borrowing, short_loops
from fgdsl.regions.discrete.form import starts_of
from fgdsl.regions.discrete.loopy.graph import Graph

WIDEST_CHECK = 256  # a check's unscaled sums reach 2^degree
COLOURS = 62
TILE = 32  # times the root of the number of pairs


class Layers(NamedTuple):
    """Layer l has `widths[l]` factors of one degree. Its edges are listed port by port, and pairs come first."""

    degrees: Integers
    widths: Integers
    first_edges: Integers
    first_factors: Integers
    pair_count: int
    nodes: Array  # of each edge
    edges: Integers  # the graph's number for each edge
    factors: Integers  # and for each factor


def layers_of(graph: Graph) -> Layers | None:
    """None if the graph needs logs. A forest is quicker in logs, whose schedule solves it in one iteration."""
    starts, nodes, pairs = graph.wiring.starts, graph.wiring.nodes, graph.table_count
    degrees = np.diff(starts)
    suited = not graph.count_count and (graph.sizes == 2).all() and (degrees[:pairs] == 2).all()
    if not suited or graph.is_forest or degrees.max() > WIDEST_CHECK:
        return None
    levels = np.empty(len(degrees), np.intp)
    _levels(starts, nodes, pairs, levels, *np.zeros((2, graph.node_count), np.intp))
    keys = levels * (WIDEST_CHECK + 1) + degrees
    factors = np.argsort(keys, kind="stable")
    keys, degrees = keys[factors], degrees[factors]
    bounds = np.flatnonzero(np.diff(keys, prepend=-1, append=-1))
    firsts, widths, edge_starts = bounds[:-1], np.diff(bounds), starts_of(degrees)
    layer, owner = np.repeat(np.arange(len(firsts)), widths), np.repeat(np.arange(len(factors)), degrees)
    port = np.arange(len(nodes)) - edge_starts[owner]
    edges = np.empty(len(nodes), np.intp)
    edges[(edge_starts[firsts] - firsts)[layer][owner] + owner + port * widths[layer][owner]] = (
        starts[factors][owner] + port
    )
    return Layers(
        degrees[firsts], widths, edge_starts[firsts], firsts, pairs, nodes[edges].astype(np.uint32), edges, factors
    )


@borrowing
def _levels(starts: Integers, nodes: Integers, pairs: int, levels: Integers, latest: Integers, taken: Integers) -> None:
    """Pairs that share a node keep their order. Checks take the first colour that is free at all their nodes.

    Each tile of pairs comes after the one before, so that a lattice's layers do not stride over all of memory.
    """
    short_loops()
    tile, floor, deepest = max(4096, int(TILE * sqrt(pairs))), 0, 0
    for factor in range(len(levels)):
        floor = deepest if factor % tile == 0 and factor < pairs else floor
        level, used, colour = floor, 0, 0
        for edge in range(starts[factor], starts[factor + 1]):
            level, used = max(level, latest[nodes[edge]]), used | taken[nodes[edge]]
        while colour < COLOURS and used >> colour & 1:
            colour += 1
        coloured = factor >= pairs and colour < COLOURS
        for edge in range(starts[factor], starts[factor + 1]):
            taken[nodes[edge]] |= coloured << colour
            latest[nodes[edge]] = latest[nodes[edge]] if coloured else level + 1
        deepest = max(deepest, level + 1)
        levels[factor] = level if factor < pairs else pairs + (colour if coloured else COLOURS + level)
