"""The back end for maxima over bits that are tied by "at most a few" counts: selections, assignments, coverings.

A bit is a *leaf* if it lies in one count and one pairwise table, and otherwise a *hub*. A count with its leaves is a
*star*, a tree that is one factor on hubs. Max-product runs between stars and hubs with one number for each message.
Stars with leaves are updated all at once, with damping that grows with the hubs' degree: in sequence, all would follow
the first one's choice. Bare counts converge sooner in sequence.

Given the hubs, the stars are independent and solved exactly. So the same messages, with the hubs held fixed, tell what
flipping each hub would gain, and a local search over flips and exchanges finishes the answer.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import log2

import numpy as np

from fgdsl.arrays import Array, Floats, Integers
from fgdsl.regions.discrete.form import LOOPY_MAXIMUM, Block, Exact, Form, Options, Solution, Unsuitable, starts_of
from fgdsl.regions.discrete.loopy import stars_kernels as kernels
from fgdsl.regions.discrete.loopy.counting import workspace
from fgdsl.regions.discrete.loopy.stars_kernels import Messages, Scratch, Stars
from fgdsl.threads import split

MOST_ONES = 32  # that a count may allow
DAMPING_IN_SEQUENCE = 0.2
PATIENCE = 10  # iterations, at least
THREADED_EDGES = 50_000
ROUNDS = 20  # of the local search, at most
EQUAL = np.array([[0.0, -np.inf, -np.inf, 0.0]])  # the link to a hub that is itself a bit of the count


class Solver:
    def __init__(self, form: Form) -> None:
        plain = form.batch == 1 and form.clamps is None and not (form.sites or form.queries or len(form.checks.nodes))
        bits = all(run.states == 2 for run in form.runs)
        if not plain or not bits or any(len(block.nodes) > 2 for block in form.tables):
            raise Unsuitable
        self.form, self.blocks = form, [_contiguous(block) for block in form.tables]
        self.nodes = _frozen(reduce(np.append, (counts.nodes for counts in form.counts)))
        starts = starts_of(np.concatenate([np.diff(counts.starts) for counts in form.counts]))
        tables, odds = self._count_tables(np.diff(starts)), self._odds()
        self.hubs, links, *of_nodes = self._hubs_and_links()
        self.has_leaves, edges = len(self.hubs) < form.node_count, len(self.nodes)
        if edges < len(self.hubs) + len(tables):  # it may be a forest, in which updates in sequence are exact
            raise Unsuitable
        hubs, own, runs = np.empty(edges, np.uint32), np.empty(edges), np.empty((2, edges + 1), np.uintp)
        first_runs, self.degrees = np.empty_like(starts), np.zeros(len(self.hubs), np.intp)
        self.evidence = odds[self.hubs]
        largest = kernels.wire(starts, self.nodes, odds, *of_nodes, hubs, own, runs, first_runs, self.degrees)
        self.scale = max(largest, *(_largest(array) for array in (self.evidence, links, tables))) or 1.0
        hard = 16 * self.scale * self.degrees.max()
        self.evidence, links = np.maximum(self.evidence, -hard), np.maximum(links, -hard)
        self.stars = Stars(starts, first_runs, runs[0], runs[1], links, hubs, own, tables, hard)
        self.summary = f"loopy max-product between {len(tables)} counts and {len(self.hubs)} bits that they share"

    def solve(self, options: Options, sites: Sequence[Block]) -> Solution:
        solution = _Solution(self, options)
        if solution.log_weight > -np.inf:
            return solution
        from fgdsl.regions.discrete.loopy import solver  # which can search; only now are its kernels needed

        return solver.Solver(self.form).solve(options, sites)

    def log_weight_of(self, states: Array) -> float:
        total = kernels.weigh_counts(self.stars.starts, self.nodes, self.stars.tables, states)
        for nodes, log_weights, which in self.blocks:
            total += kernels.weigh(nodes[0], nodes[-1], log_weights, which, states)
        return float(total)

    def _count_tables(self, lengths: Integers) -> Floats:
        """(counts, 2 + the most ones that any allows)."""
        blocks = self.form.counts
        most = max(np.flatnonzero(block.log_weights.max(axis=1) > -np.inf).max(initial=0) for block in blocks)
        if most > MOST_ONES:
            raise Unsuitable
        parts = [block.log_weights[: most + 2, block.which[0]].T for block in blocks]
        tables = np.vstack([np.pad(p, ((0, 0), (0, most + 2 - p.shape[1])), constant_values=-np.inf) for p in parts])
        tables[np.arange(most + 2) > lengths[:, None]] = -np.inf
        if tables.max(axis=1).min() == -np.inf:
            raise Unsuitable
        return np.ascontiguousarray(tables)

    def _odds(self) -> Floats:
        """Each node's own log odds."""
        odds = np.zeros(self.form.node_count)
        for nodes, log_weights, which in self.blocks:
            if len(nodes) == 1:
                kernels.add_odds(nodes[0], log_weights, which, odds)
        if not odds.max() < np.inf:
            raise Unsuitable
        return odds

    def _hubs_and_links(self) -> tuple[Integers, Floats, Array, Array]:
        """The hubs' nodes; the pairs' tables as rows, with the leaf's state first; each node's hub, and its table."""
        pairs = [block for block in self.blocks if len(block.nodes) == 2]
        counted, paired = np.zeros((2, self.form.node_count), np.uint8)
        kernels.tally(self.nodes, counted)
        for port in (port for block in pairs for port in block.nodes):
            kernels.tally(port, paired)
        is_hub = (counted != 1) | (paired != 1)
        hubs, links = np.flatnonzero(is_hub), [EQUAL]
        hub_of, link_of = np.zeros((2, self.form.node_count), np.int32)
        hub_of[hubs] = np.arange(len(hubs))
        for (left, right), log_weights, which in pairs:
            if not kernels.link(left, right, which, sum(map(len, links)), is_hub, hub_of, link_of):
                raise Unsuitable
            links.append(log_weights.T[:, [0, 1, 2, 3, 0, 2, 1, 3]].reshape(-1, 4))
        return hubs, np.ascontiguousarray(np.vstack(links)), hub_of, link_of


class _Solution(Exact):
    approximations: tuple[str, ...] = (LOOPY_MAXIMUM,)

    def __init__(self, solver: Solver, options: Options) -> None:
        self.solver, self.stars = solver, solver.stars
        self.loose, self.held = self._messages(), self._messages()  # of max-product, and with the hubs held fixed
        self.scratch = self._scratch()
        self._propagate(options)
        if solver.has_leaves and self._improve():
            self._read()

    def best(self) -> Integers:
        return self.states[None].astype(np.intp)

    def marginals(self) -> Floats:
        solver, odds = self.solver, np.empty(len(self.states))
        kernels.leaf_odds(self.stars, self.loose, self.beliefs, solver.nodes, odds)
        odds[solver.hubs] = self.beliefs
        is_best = self.states[:, None] == np.arange(2)
        return (self.log_weight - np.where(is_best, 0.0, np.abs(odds)[:, None])).reshape(1, -1)

    def _propagate(self, options: Options) -> None:
        """Until the hubs' decisions have stood for as long as damping takes to act, and break no constraint."""
        solver = self.solver
        damping = 1 - 1 / log2(2 * max(solver.degrees.max(), 2)) if solver.has_leaves else DAMPING_IN_SEQUENCE
        step = 1 - (damping if options.damping is None else options.damping)
        patience, steady = max(PATIENCE, round(0.5 / step)), 0
        jitter = np.random.default_rng(0).random(len(solver.hubs))  # tied hubs would swing together for ever
        evidence = solver.evidence + 1e-12 * solver.scale * jitter
        self.beliefs = beliefs = np.zeros_like(evidence) if solver.has_leaves else evidence
        self.on = np.zeros(len(beliefs), np.bool_)
        for iteration in range(1, options.max_iterations + 1):
            if solver.has_leaves:  # the hubs' evidence fades in, as if it were a message
                beliefs += (
                    self._sweep(self.loose, beliefs, step, False) + step * (1 - step) ** (iteration - 1) * evidence
                )
            else:
                kernels.sweep(
                    self.stars, self.loose, self.scratch, 0, len(self.stars.tables), beliefs, beliefs, step, False
                )
            steady = steady + 1 if np.array_equal(self.on, self.beliefs > 0) else 0
            self.on, self.iterations = self.beliefs > 0, iteration
            if (options.tol > 0 and steady % patience == 0 and steady) or iteration == options.max_iterations:
                self._hold()
                self.converged = steady >= patience and self.log_weight > -np.inf
                if self.converged:
                    return

    def _hold(self) -> None:
        """Solve the stars for the hubs' decisions."""
        self.held.to_hubs[:] = 0
        self.signs = np.where(self.on, 1.0, -1.0)
        self.gains = self.solver.evidence + self._sweep(self.held, self.signs, 1.0, True)
        self._read()

    def _read(self) -> None:
        solver, held = self.solver, self.held
        self.states = np.zeros(solver.form.node_count, np.uint8)
        self.states[solver.nodes[held.likeliest[np.arange(held.likeliest.shape[1]) < held.ones[:, None]]]] = 1
        self.states[solver.hubs] = self.signs > 0
        self.log_weight = solver.log_weight_of(self.states)

    def _improve(self) -> bool:
        """Flip a hub, or turn one off and flip the best other, while that gains. True if anything did."""
        signs, gains, least = self.signs, self.gains, 1e-14 * self.stars.hard
        starts = starts_of(self.solver.degrees)
        meetings = np.empty((starts[-1], 3), np.int32)
        kernels.transpose(self.stars, starts[:-1].copy(), meetings)

        def flip(hub: int) -> float:
            own = -signs[hub] * self.solver.evidence[hub]
            edges = meetings[starts[hub] : starts[hub + 1]]
            return own + kernels.flip(self.stars, self.held, self.scratch, hub, edges, signs, gains, least)

        def move(hub: int) -> bool:
            if signs[hub] < 0 and gains[hub] <= least:
                return False
            if (gain := flip(hub)) > least:
                return True
            promised = -signs * gains
            promised[hub] = -np.inf
            other = int(promised.argmax())
            if gain + promised[other] > least:
                if gain + flip(other) > least:
                    return True
                flip(other)
            flip(hub)
            return False

        for rounds in range(ROUNDS):
            if not sum(map(move, np.flatnonzero((signs > 0) | (gains > least)).tolist())):
                return rounds > 0
        return True

    def _sweep(self, messages: Messages, hubs: Floats, step: float, held: bool) -> Floats:
        """Update all stars. Gives the change in what each hub is told."""

        def stretch(start: int, stop: int) -> Floats:
            changes = np.zeros(len(hubs))
            scratch = self._scratch() if start else self.scratch
            kernels.sweep(self.stars, messages, scratch, start, stop, hubs, changes, step, held)
            return changes

        count = len(self.stars.tables)
        return np.sum(split(stretch, count), axis=0) if len(self.stars.own) > THREADED_EDGES else stretch(0, count)

    def _messages(self) -> Messages:
        (count, width), edges = self.stars.tables.shape, len(self.stars.own)
        likeliest, ones = np.zeros((count, width - 1), np.intp), np.zeros(count, np.intp)
        return Messages(np.zeros(edges), np.zeros(edges), likeliest, ones, np.empty(count), np.empty(count))

    def _scratch(self) -> Scratch:
        width = self.stars.tables.shape[1]
        return Scratch(np.empty(np.diff(self.stars.starts).max()), np.empty(width), *workspace(width))


def _contiguous(block: Block) -> Block:
    """In the one layout that the kernels are compiled for, with one axis of entries."""
    log_weights = _frozen(block.log_weights.reshape(2 ** len(block.nodes), -1))
    return Block(tuple(map(_frozen, block.nodes)), log_weights, _frozen(block.which[0]))


def _frozen(array: Array) -> Array:
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _largest(values: Floats) -> float:
    return float(np.abs(values).max(initial=0, where=values > -np.inf))
