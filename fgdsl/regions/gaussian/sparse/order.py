"""An order of elimination with little fill, found and priced before any number is factored.

This is multiple minimum degree. Each round eliminates many unknowns of low degree that are not neighbours, and merges
those that have come to have the same neighbours. What is left when the graph has grown dense is the *tail*.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse

from fgdsl.arrays import MEMORY_LIMIT, Array, Floats, Integers, Mask
from fgdsl.kernels import kernel
from fgdsl.regions.gaussian.sparse.equalities import Matrix
from fgdsl.regions.gaussian.sparse.rows import unpacked

# Prices, in the flops that dense BLAS does in the same time.
COLUMN = 50.0  # factoring and inverting a sparse column, per squared entry
EDGE = 1000.0  # a round of ordering, per edge
ROUND = 2e7  # and per round
FILL = 1e4  # the least that an edge added between sparse nodes comes to cost in the end
SLACK = 1.25  # how far an unknown's degree may exceed its neighbours' and still count as low


class Order(NamedTuple):
    unknowns: Integers  # first to last
    head: int  # how many come before the tail
    cost: float  # of one factorisation and selected inverse


def minimum_degree(pattern: Matrix, budget: float) -> Order | None:
    """Order a symmetric matrix, or give None as soon as it is clear that the cost or the memory is too great."""
    size = pattern.shape[0]
    graph = sparse.csr_array((np.ones(pattern.nnz, bool), pattern.indices, pattern.indptr), shape=pattern.shape)
    graph = graph + sparse.eye_array(size, dtype=bool, format="csr")
    nodes, weights = np.arange(size), np.ones(size)  # each node stands for `weights` unknowns
    leader, turn = np.arange(size), np.full(size, size)  # the node that each was merged into; its round
    hashes = np.random.default_rng(0).integers(1 << 62, size=size)
    cost = entries = effort = 0.0
    for number in range(size):
        remaining, price = weights.sum(), ROUND + EDGE * graph.nnz
        if remaining**3 < 2 * price:
            break
        neighbourhoods, reach = _summed(*unpacked(graph)[:2], hashes[nodes], weights)
        _, examples, kinds = np.unique(neighbourhoods, return_index=True, return_inverse=True)
        leader[nodes] = nodes[examples[kinds]]
        weights = np.bincount(examples[kinds], weights, len(nodes))
        degrees = np.where((weights > 0) & (COLUMN * reach**2 < 3 * remaining**2), reach - weights, np.inf)
        chosen = _low_and_apart(*unpacked(graph)[:2], degrees, np.argsort(degrees, kind="stable"))
        count, length = weights[chosen], (reach - weights / 2)[chosen]
        spent = COLUMN * np.sum(count * length**2)
        if remaining**3 - (remaining - count.sum()) ** 3 < spent + price:
            break
        cost, entries, effort = cost + spent, entries + np.sum(count * length), effort + price
        fill = np.diff(graph.indptr)[degrees < np.inf].sum() - pattern.nnz
        if max(cost, effort / 2, FILL * fill) > budget or 32 * (entries + 4 * fill) > MEMORY_LIMIT:
            return None
        turn[nodes[chosen]] = number
        rest = (weights > 0) & ~chosen
        graph, nodes, weights = _eliminated(graph, chosen, rest), nodes[rest], weights[rest]
    tail = int(weights.sum())
    cost += float(tail) ** 3
    if cost > budget or 32 * entries + 24 * tail**2 > MEMORY_LIMIT:
        return None
    while (leader != leader[leader]).any():
        leader = leader[leader]
    return Order(np.lexsort((leader, turn[leader])), size - tail, cost)


def _eliminated(graph: Matrix, chosen: Mask, rest: Mask) -> Matrix:
    """The graph on `rest`, where the neighbours of each chosen node have become a clique."""
    cliques = graph[chosen][:, rest]
    return graph[rest][:, rest] + cliques.T.tocsr() @ cliques


@kernel
def _summed(starts: Array, neighbours: Array, hashes: Array, weights: Floats) -> tuple[Array, Floats]:
    """The sums of the hashes and of the weights over each node and its neighbours."""
    hashed, reach = np.zeros_like(hashes), np.zeros_like(weights)
    for node in range(len(weights)):
        for edge in range(starts[node], starts[node + 1]):
            hashed[node] += hashes[neighbours[edge]]
            reach[node] += weights[neighbours[edge]]
    return hashed, reach


@kernel
def _low_and_apart(starts: Array, neighbours: Array, degrees: Floats, ascending: Integers) -> Mask:
    """Greedily, nodes with no neighbour that is chosen or of much lower degree."""
    chosen = np.zeros(len(degrees), np.bool_)
    for node in ascending:
        low = degrees[node] < np.inf
        for edge in range(starts[node], starts[node + 1]):
            if not low or chosen[neighbours[edge]] or SLACK * degrees[neighbours[edge]] + 2 < degrees[node]:
                low = False
                break
        chosen[node] = low
    return chosen
