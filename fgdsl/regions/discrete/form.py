"""The lowered form, which is all that a back end sees, and what a back end offers.

A form is one graph of numbered nodes, repeated `batch` times with different numbers. The copies are independent.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.random import Generator

from fgdsl.arrays import Array, Floats, Integers
from fgdsl.caching import cached_property
from fgdsl.regions.discrete.memory import Memory

Task = Literal["sum", "max", "filter"]
Scope = tuple[Integers, ...]  # for each of one or more ports, its node in each row; a row's nodes are distinct


class Run(NamedTuple):
    """Consecutive nodes with the same number of states: one variable."""

    first: int
    length: int
    states: int


class Block(NamedTuple):
    """Table factors. In copy b, row r weighs its nodes' states by `log_weights[..., which[b, r]]`."""

    nodes: Scope  # at least one row
    log_weights: Floats  # (K1, ..., Kn, distinct tables); any memory layout, perhaps read-only
    which: Integers  # (batch or 1, rows or 1)


class Checks(NamedTuple):
    """Parity checks on two-state nodes: in copy b, `nodes[starts[c]:starts[c + 1]]` xor to `odd[b, c]`.

    A check's nodes are distinct, and there is at least one.
    """

    starts: Integers
    nodes: Integers
    odd: Integers  # (batch or 1, checks)


class Counts(NamedTuple):
    """Counting factors on two-state nodes. Row r has the nodes `nodes[starts[r]:starts[r + 1]]`, at least one.

    In copy b it weighs k of them in state 1 by `log_weights[k, which[b, r]]`. A node may be there twice.
    """

    starts: Integers
    nodes: Integers
    log_weights: Floats
    which: Integers  # (batch or 1, rows)


class Times(NamedTuple):
    """When each node is asked about, and when each row of a factor arrives. `NEVER` is after everything."""

    nodes: Integers
    tables: list[Integers]
    sites: list[Integers]
    checks: Integers


SHARED = np.zeros((1, 1), np.intp)  # the `which` of a block with one table
NEVER = np.iinfo(np.intp).max
LOOPY_SUM = "loopy belief propagation: the marginals are approximate, and the evidence is Bethe's estimate"
LOOPY_MAXIMUM = "loopy max-product: the configuration may not be the best one, and its max-marginals are estimates"


@dataclass(eq=False)
class Form:
    task: Task
    batch: int  # at least 1
    runs: list[Run]  # they cover the nodes in order; a run may be empty
    tables: list[Block]
    checks: Checks
    clamps: Integers | None  # (batch, nodes): the observed state, or -1
    sites: list[Scope]  # tables that come with each solve
    queries: list[Scope]  # joint beliefs that will be asked for; they weigh nothing
    times: Times | None = None  # when filtering
    counts: list[Counts] = field(default_factory=list)  # only for the loopy back ends
    memory: Memory = field(default_factory=Memory)

    @property
    def node_count(self) -> int:
        return self.runs[-1].first + self.runs[-1].length if self.runs else 0

    @cached_property
    def sizes(self) -> Integers:
        """Each node's number of states."""
        states, lengths = [run.states for run in self.runs], [run.length for run in self.runs]
        return self.memory.structural(("sizes", self.node_count), np.repeat, np.array(states, np.intp), lengths)

    @cached_property
    def offsets(self) -> Integers:
        """Node n's states are `offsets[n]:offsets[n + 1]` of an array over all states of all nodes."""
        return self.memory.structural(("offsets", self.node_count), starts_of, self.sizes)


class Options(Protocol):
    @property
    def tol(self) -> float: ...
    @property
    def max_iterations(self) -> int: ...
    @property
    def damping(self) -> float | None: ...


class Impossible(Exception):
    """No configuration of copy `copy` has any weight. This showed at `node`, if that is known."""

    def __init__(self, copy: int = 0, node: int | None = None) -> None:
        super().__init__(copy, node)
        self.copy, self.node = copy, node


class Solution(Protocol):
    """A back end's answer. Its methods may compute on first use. `marginals` and `best` are called often."""

    log_weight: float  # over all copies: of all configurations, or for "max" of the best one
    converged: bool
    iterations: int  # 0 if direct
    approximations: tuple[str, ...]  # short sentences for users; empty if exact

    def marginals(self) -> Floats:
        """(batch, all states), laid out by `Form.offsets`: probabilities, or for "max" log max-marginals."""

    def best(self) -> Integers:
        """(batch, nodes): for "max", one best configuration."""

    def sample(self, count: int, rng: Generator) -> Integers:
        """(count, batch, nodes): configurations drawn given all the factors."""

    def joint(self, query: int) -> Floats:
        """(K1, ..., Kn, batch, rows): probabilities."""

    def cavity(self, site: int) -> Floats:
        """(K1, ..., Kn, batch, rows): each row's log belief without its own table, up to a constant per row."""

    def counts(self, table: int) -> Floats:
        """Expected counts, in the shape of the block's `log_weights`."""

    def ones(self, count: int) -> Floats:
        """(counts, batch, rows): the probability of each number of ones, for one of `Form.counts`."""


class Solver(Protocol):
    """A back end bound to one form, as `Solver(form)`. It is reused over iterations."""

    summary: str  # a few words for `explain`

    def solve(self, options: Options, sites: Sequence[Block]) -> Solution:
        """`sites` has one block for each of `Form.sites`. Raises `Impossible`."""


class Unsuitable(Exception):
    """A back end cannot take this form, or not at a bearable cost."""


class Exact:
    """What the solutions of direct methods have in common. Each answers only what its task can be asked."""

    log_weight: float
    converged = True
    iterations = 0
    approximations: tuple[str, ...] = ()

    def best(self) -> Integers:
        raise NotImplementedError

    def sample(self, count: int, rng: Generator) -> Integers:
        raise NotImplementedError

    def joint(self, query: int) -> Floats:
        raise NotImplementedError

    def cavity(self, site: int) -> Floats:
        raise NotImplementedError

    def counts(self, table: int) -> Floats:
        raise NotImplementedError

    def ones(self, count: int) -> Floats:
        raise NotImplementedError


def starts_of(lengths: Sequence[int] | Integers) -> Integers:
    """Where each of these stretches starts when they are laid end to end, and where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.intp)
    np.cumsum(lengths, out=starts[1:], dtype=np.intp)
    return starts


def flattened(scopes: Sequence[Scope]) -> tuple[Integers, Integers]:
    """The rows of all scopes: where each starts, and their nodes end to end."""
    arities = np.repeat(np.array([len(scope) for scope in scopes], np.intp), [len(scope[0]) for scope in scopes])
    return starts_of(arities), np.concatenate([SHARED[0, :0], *(np.stack(scope, 1).ravel() for scope in scopes)])


def for_kernels(array: Array) -> Array:
    """In the one layout that kernels are compiled for."""
    return array if array.flags.carray else np.array(array, order="C")


def clamp_weights(states: int) -> Floats:
    """(K, K + 1): the table that `which = code + 1` chooses for a clamp."""
    codes = np.arange(-1, states)
    return np.where((codes < 0) | (codes == codes[1:, None]), 0.0, -np.inf)


def draw_states(probabilities: Floats, count: int, rng: Generator) -> Integers:
    """(count, ...): independent draws from probabilities that have the states first."""
    *bounds, total = np.cumsum(probabilities, axis=0)
    points = total * rng.random((count, *total.shape))
    return sum((bound <= points for bound in bounds), np.zeros(points.shape, np.intp))


def tally(block: Block, beliefs: Floats) -> Floats:
    """A block's expected counts, from its rows' beliefs (K1, ..., Kn, batch, rows)."""
    which, shape = np.broadcast_to(block.which, beliefs.shape[-2:]).ravel(), block.log_weights.shape
    sums = [np.bincount(which, beliefs[state].ravel(), shape[-1]) for state in np.ndindex(shape[:-1])]
    return np.reshape(sums, shape)
