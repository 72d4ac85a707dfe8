"""The loopy back end: belief propagation with a sequential schedule, for sums and for maxima.

Copies are solved in chunks that fit the cache, on all cores. A chunk runs on odds where it can and in logs otherwise.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fgdsl.arrays import MEMORY_LIMIT, Floats, Integers, keep_freed_memory
from fgdsl.errors import InferenceError
from fgdsl.regions.discrete.form import (
    LOOPY_MAXIMUM,
    LOOPY_SUM,
    Block,
    Form,
    Impossible,
    Options,
    draw_states,
    for_kernels,
    tally,
)
from fgdsl.regions.discrete.loopy.decoding import decode
from fgdsl.regions.discrete.loopy.graph import Graph
from fgdsl.regions.discrete.loopy.iteration import iterate
from fgdsl.regions.discrete.loopy.layers import layers_of
from fgdsl.regions.discrete.loopy.logs import Logs
from fgdsl.regions.discrete.loopy.odds import Odds
from fgdsl.regions.discrete.loopy.weights import Weights
from fgdsl.threads import CORES, split

Messages = Logs | Odds

CHUNK_NUMBERS = 400_000
THREAD_NUMBERS = 50_000  # less work is not worth a second thread
HUGE = 1e6  # a log weight that would swallow the digits of others


class Outcome(NamedTuple):
    """Final messages, of which those of the copies `valid` count."""

    messages: Messages
    valid: Integers


class Solver:
    def __init__(self, form: Form) -> None:
        self.form, self.graph = form, form.memory.structural("graph", Graph, form)
        counts = f", with {self.graph.count_count} counts" * bool(form.counts)
        self.summary = (
            f"loopy belief propagation on {self.graph.table_count} tables and {self.graph.check_count} checks{counts}"
        )
        self.layers = form.memory.structural("layers", layers_of, self.graph)
        wiring = self.graph.wiring
        if (size := 8 * wiring.slots[-1]) > MEMORY_LIMIT:
            raise InferenceError(f"the messages of belief propagation are too large for memory: {size / 2**30:.1f} GiB")
        numbers = 1 + wiring.offsets[-1] + len(wiring.nodes) + 2 * wiring.entries[self.graph.merged].sum()
        threads = CORES if form.batch * numbers > THREAD_NUMBERS else 1
        count = threads * -(-form.batch * numbers // (threads * CHUNK_NUMBERS))
        self.chunks = np.array_split(np.arange(form.batch), min(count, form.batch))
        self.latest: dict[int, list[Outcome]] = {}  # by chunk, for a warm start

    def solve(self, options: Options, sites: Sequence[Block]) -> Solution:
        keep_freed_memory()
        solution = Solution(self, options, [_for_kernels(block) for block in (*self.form.tables, *sites)])
        if not self.graph.is_code:  # a decoded frame would never let go of its word
            self.latest = solution.runs
        return solution


class Solution:
    def __init__(self, solver: Solver, options: Options, blocks: list[Block]) -> None:
        self._form = form = solver.form
        self._graph, self._layers, self._chunks = solver.graph, solver.layers, solver.chunks
        self._options, self._blocks = options, blocks
        self._marginals = np.empty((form.batch, form.offsets[-1]))
        self._best = np.empty((form.batch, form.node_count if form.task == "max" else 0), np.intp)
        self._log_weights, self._converged = np.empty(form.batch), np.empty(form.batch, np.bool_)
        self._iterations = np.empty(form.batch, np.intp)
        self.runs: dict[int, list[Outcome]] = {}  # messages are kept only where they are small or sure to be read
        keep = len(self._chunks) <= CORES or form.sites or form.queries

        def solve_chunks(start: int, stop: int) -> Impossible | None:
            for chunk in range(start, stop):
                try:
                    runs = self._solve(chunk, solver.latest.get(chunk))
                except Impossible as impossible:
                    return impossible
                if keep:
                    self.runs[chunk] = runs
            return None

        for impossible in filter(None, split(solve_chunks, len(self._chunks))):
            raise impossible
        self.log_weight = float(self._log_weights.sum())
        if form.task == "max":
            self._marginals += self.log_weight
        self.converged, self.iterations = bool(self._converged.all()), int(self._iterations.max())
        self.approximations: tuple[str, ...] = (LOOPY_MAXIMUM if form.task == "max" else LOOPY_SUM,)

    def _solve(self, chunk: int, earlier: list[Outcome] | None) -> list[Outcome]:
        weights = Weights(self._form, self._graph, self._blocks, self._chunks[chunk])
        if earlier and len(earlier) == 1 and len(earlier[0].messages.probs) == len(weights.copies):
            messages = earlier[0].messages.restarted(weights)
        else:
            messages = Logs(weights) if self._layers is None else Odds(weights, self._layers)
        runs = [self._run(messages)]
        if messages.escaped.any():
            runs.append(
                self._run(Logs(Weights(self._form, self._graph, self._blocks, weights.copies[messages.escaped])))
            )
        return [run for run in runs if len(run.valid)]

    def _run(self, messages: Messages) -> Outcome:
        copies = messages.weights.copies
        progress = iterate(messages, self._options)
        self._converged[copies], self._iterations[copies] = progress.converged, progress.iterations
        if self._form.task == "max":
            self._decode(messages)
        else:
            self._log_weights[copies], self._marginals[copies] = messages.bethe(), messages.marginals()
        return Outcome(messages, np.flatnonzero(~messages.escaped))

    def _decode(self, messages: Messages) -> None:
        beliefs, in_logs = messages.log_beliefs(), cache(messages.in_logs)
        for c in np.flatnonzero(~messages.escaped).tolist():
            copy = messages.weights.copies[c]
            states, log_weight = decode(messages.weights, c, beliefs[c], in_logs, converged=self._converged[copy])
            self._best[copy], self._log_weights[copy] = states, log_weight
            self._marginals[copy] = beliefs[c]

    def marginals(self) -> Floats:
        return self._marginals

    def best(self) -> Integers:
        return self._best

    def sample(self, count: int, rng: Generator) -> Integers:
        """Each node by itself, from its marginal."""
        form = self._form
        draws = np.empty((count, form.batch, form.node_count), np.intp)
        for first, length, states in form.runs:
            marginals = self._marginals[:, form.offsets[first] : form.offsets[first + length]]
            by_state = marginals.reshape(form.batch, length, states).transpose(2, 0, 1)
            draws[..., first : first + length] = draw_states(by_state, count, rng)
        return draws

    def joint(self, query: int) -> Floats:
        return self._probabilities(len(self._blocks) + query)

    def cavity(self, site: int) -> Floats:
        return self._log_beliefs(len(self._form.tables) + site, without_own=True)

    def counts(self, table: int) -> Floats:
        return tally(self._blocks[table], self._probabilities(table))

    def ones(self, count: int) -> Floats:
        """By adding one bit after another."""
        blocks, graph = self._form.counts, self._graph
        starts, _, log_weights, which = blocks[count]
        first = len(graph.wiring.nodes) - sum(len(later.nodes) for later in blocks[count:])
        beliefs = np.empty((len(log_weights), self._form.batch, len(starts) - 1))
        for logs, valid in self._final_messages():
            cavities, weights = logs.cavities(), logs.weights
            part = np.full((len(beliefs), len(cavities), beliefs.shape[2]), -np.inf)
            part[0] = 0
            for column in range(len(beliefs) - 1):
                rows = np.flatnonzero(np.diff(starts) > column)
                slots, before = graph.wiring.slots[first + starts[rows] + column], part[..., rows]
                part[..., rows] = before + cavities[:, slots]
                part[1:, :, rows] = np.logaddexp(part[1:, :, rows], before[:-1] + cavities[:, slots + 1])
            beliefs[:, weights.copies[valid]] = (part + log_weights[:, weights.own(which)])[:, valid]
        return _normalised(beliefs)

    def _shape(self, scope: int) -> tuple[int, ...]:
        nodes = self._graph.scopes[scope]
        return (*(int(self._form.sizes[port[0]]) for port in nodes), self._form.batch, len(nodes[0]))

    def _probabilities(self, scope: int) -> Floats:
        shape, nodes = self._shape(scope), self._graph.scopes[scope]
        if len(nodes) == 1:
            return self._marginals[:, self._form.offsets[nodes[0]] + np.arange(shape[0])[:, None]].swapaxes(0, 1)
        return _normalised(self._log_beliefs(scope, without_own=False).reshape(prod(shape[:-2]), -1)).reshape(shape)

    def _log_beliefs(self, scope: int, *, without_own: bool) -> Floats:
        beliefs = np.empty(self._shape(scope))
        for logs, valid in self._final_messages():
            if len(self._graph.scopes[scope]) > 1:
                part = logs.weights.member_beliefs(scope, logs.cavities(), without_own=without_own)
            else:
                part = self._node_cavities(logs, scope)
            beliefs[..., logs.weights.copies[valid], :] = part[..., valid, :]
        return beliefs

    def _final_messages(self) -> Iterator[tuple[Logs, Integers]]:
        for chunk in range(len(self._chunks)):
            for messages, valid in self.runs.get(chunk) or self._solve(chunk, None):
                yield messages.in_logs(), valid

    def _node_cavities(self, logs: Logs, scope: int) -> Floats:
        """(K, copies, rows): the sum of all terms at a row's node but its own."""
        weights, offsets, count = logs.weights, self._form.offsets, len(logs.messages)
        terms = {-1: (self._graph.message_states, logs.messages), -2: (np.arange(offsets[-1]), weights.clamps())}
        for number, (nodes, log_weights, which) in enumerate(self._blocks):
            if len(nodes) == 1:
                states = offsets[nodes[0]] + np.arange(len(log_weights))[:, None]
                values = np.broadcast_to(log_weights[:, weights.own(which)].swapaxes(0, 1), (count, *states.shape))
                terms[number] = states.ravel(), values.reshape(count, -1)
        places = [np.arange(count)[:, None] * offsets[-1] + states for states, _ in terms.values()]
        own_places, own = places[list(terms).index(scope)], terms[scope][1]
        flat_places = np.concatenate([place.ravel() for place in places])
        flat_values = np.concatenate([values.ravel() for _, values in terms.values()])
        parts = zip(_by_magnitude(flat_values), _by_magnitude(own), strict=True)
        small, huge, zeros = (np.bincount(flat_places, part)[own_places] - own_part for part, own_part in parts)
        return np.where(zeros > 0, -np.inf, small + huge).reshape(count, -1, self._shape(scope)[-1]).swapaxes(0, 1)


def _for_kernels(block: Block) -> Block:
    nodes, log_weights, which = block
    return block if len(nodes) > 1 else Block((for_kernels(nodes[0]),), for_kernels(log_weights), for_kernels(which))


def _normalised(logs: Floats) -> Floats:
    weights = np.exp(logs - logs.max(axis=0))
    return weights / weights.sum(axis=0)


def _by_magnitude(logs: Floats) -> tuple[Floats, Floats, Floats]:
    """Ordinary terms, huge ones and the count of zeros: summed apart, any one can be taken out again."""
    small, zero = np.abs(logs) < HUGE, logs == -np.inf
    return np.where(small, logs, 0.0), np.where(small | zero, 0.0, logs), zero.astype(np.float64)
