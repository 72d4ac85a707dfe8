"""Expectation propagation over the ports of a Gaussian plan.

Generated code iterates over a `Loop`, and in each `Block` turns cavities into tilted moments. A long plate on the
dense back end is swept block by block, with the belief revised after each. Otherwise, and whenever that falters, all
sites move at once under step control.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.errors import InferenceError, element
from fgdsl.regions.gaussian.belief import Belief, Improper
from fgdsl.regions.gaussian.dense import DenseSolver, Running
from fgdsl.regions.gaussian.dense_rows import BLOCK_ROWS
from fgdsl.regions.gaussian.factors import Port
from fgdsl.regions.gaussian.plan import Limits, Plan, Solution
from fgdsl.rules.messages import Moments, Site, Tilted
from fgdsl.runtime.ep_sites import deviation, log_overlap, matched, product, usable
from fgdsl.runtime.ep_steps import Mixer, remaining_error

WEAK = 1e-6  # the precision that the starting sites share, where there is no proper belief without them
FIRST_ROWS = 64
PARALLEL_ROWS = 4 * BLOCK_ROWS
SEQUENTIAL_RATE = 0.3  # block sweeps that shrink the step by less give way to extrapolation
SHORT_STEP = 1.0  # deviations
RETREATS = 12
PATIENCE = 12  # sweeps without progress before negative sites are cut back
NEGATIVE_SHARES = (1.0, 0.9, 0.75, 0.5, 0.25, 0.0)
RUNAWAY = 1e12  # a flat unknown whose variance grows so much has no proper posterior


class Options(Limits, Protocol):
    @property
    def damping(self) -> float | None: ...  # the share of the old site that is kept
    @property
    def ep(self) -> str: ...


class Block:
    """Some rows of every port."""

    def __init__(self, rows: dict[Port, slice], cavities: dict[Port, Moments]) -> None:
        self._rows, self._cavities = rows, cavities
        self.tilted: dict[Port, Tilted] = {}

    def rows(self, port: Port) -> slice:
        return self._rows[port]

    def cavity(self, port: Port) -> Moments:
        return self._cavities[port]

    def update(self, port: Port, tilted: Tilted) -> None:
        self.tilted[port] = tilted


class _State(NamedTuple):
    """Sites under which the belief and all cavities are proper. Rows run over all ports."""

    sites: Floats  # (2, rows)
    belief: Belief
    cavity: Moments
    marginal: Moments
    deviation: Floats


class Loop:
    def __init__(self, plan: Plan, options: Options, blocks: bool = True) -> None:
        self.plan, self.options, self._blocks = plan, options, blocks
        self.converged, self.iterations = False, 0
        edges = list(accumulate((port.projection.size for port in plan.ports), initial=0))
        self._spans = dict(zip(plan.ports, (slice(*pair) for pair in pairwise(edges)), strict=True))
        self._size = edges[-1]
        self._sites = np.zeros((2, self._size))
        self._seen: Moments  # the cavities that the rules saw last
        self._log_weights = dict.fromkeys(plan.ports, 0.0)
        self._informative: set[Port] = set()
        self._negative_share = 0.0 if options.ep == "robust" else 1.0
        self._belief: Belief
        self.belief: Solution

    def __iter__(self) -> Iterator[Block]:
        self.plan.obey(self.options)
        try:
            with self.plan.threads():
                if running := self._running():
                    yield from self._sweep_in_blocks(running)
                if not running or not self._finished:
                    yield from self._sweep_in_parallel()
                self.belief = Solution(self.plan, self._belief)
        except Improper:
            raise self.plan.improper() from None
        self.converged = self.converged and self.belief.converged

    @cached_property
    def log_evidence(self) -> float:
        """It is stationary in the sites and in the cavities, so the last ones seen leave an error of second order."""
        total = self.belief.log_normaliser + sum(self._log_weights.values())
        for start in range(0, self._size, BLOCK_ROWS):
            rows = slice(start, start + BLOCK_ROWS)
            total -= log_overlap(Moments(self._seen.mean[rows], self._seen.var[rows]), Site(*self._sites[:, rows]))
        return total

    def log_weight(self, port: Port) -> float:
        return self._log_weights[port]

    @property
    def approximations(self) -> list[str]:
        notes = self.plan.approximations
        if labels := ", ".join({port.label: None for port in self.plan.ports if port in self._informative}):
            notes.append(f"Expectation propagation replaces the factors of {labels} by Gaussians.")
        if self.options.ep == "auto" and self._negative_share < 1:
            notes.append(
                f"To converge, only {self._negative_share:.0%} of each negative site precision was kept:"
                " the posterior may be too narrow."
            )
        return notes

    @property
    def _finished(self) -> bool:
        return self.converged or self.iterations >= max(self.options.max_iterations, 1)

    def _split(self, sites: Floats) -> dict[Port, Site]:
        return {port: Site(sites[0, span], sites[1, span]) for port, span in self._spans.items()}

    def _stretch(self, part: int, parts: int) -> dict[Port, slice]:
        sizes = ((port, span.stop - span.start) for port, span in self._spans.items())
        return {port: slice(size * part // parts, size * (part + 1) // parts) for port, size in sizes}

    def _begin_sweep(self) -> None:
        self._log_weights = dict.fromkeys(self._spans, 0.0)

    def _proposals(self, block: Block, negative_share: float) -> Iterator[tuple[Port, slice, Site]]:
        """The sites that a block's tilted moments ask for."""
        for port, tilted in block.tilted.items():
            site = matched(block.cavity(port), tilted, negative_share)
            log_weight = float(tilted.log_weight.sum())
            if not math.isfinite(log_weight + site.weighted_mean.sum()):
                raise _impossible(port, block.rows(port), tilted, site)
            self._log_weights[port] += log_weight
            if port not in self._informative and (site.precision.any() or site.weighted_mean.any()):
                self._informative.add(port)
            yield port, block.rows(port), site

    def _weak_sites(self) -> Floats:
        return np.stack([np.full(self._size, WEAK / max(self._size, 1)), np.zeros(self._size)])

    # Block by block

    def _running(self) -> Running | None:
        solver = self.plan.solver
        if not (self._blocks and self.options.damping is None and isinstance(solver, DenseSolver)):
            return None
        if not solver.suits_blocks:
            return None
        if self.plan.has_flat:
            self._sites = self._weak_sites()
        try:
            return Running(solver, (self._split(self._sites) if self.plan.has_flat else {}) | self.plan.fixed_sites)
        except Improper:
            return None

    def _sweep_in_blocks(self, running: Running) -> Iterator[Block]:
        """Returns unfinished when the belief turns improper or stops settling quickly."""
        self._seen = Moments(*np.empty((2, self._size)))
        parts, steps = -(-self._size // BLOCK_ROWS), []
        order = sorted(range(parts), key=lambda part: f"{part:b}"[::-1])  # so that sorted data arrives mixed
        try:
            for stride in _strides(self._size):
                yield from self._visit(running, dict.fromkeys(self._spans, slice(0, None, stride)), 0.0)
            while not self._finished:
                self._begin_sweep()
                running.moved()
                for part in order:
                    yield from self._visit(running, self._stretch(part, parts), self._negative_share)
                self.iterations += 1
                steps.append(running.moved())
                self.converged = remaining_error(steps) < self.options.tol
                if len(steps) > 2 and steps[-1] > max(SEQUENTIAL_RATE * steps[-2], 1e-9):
                    break
        except Improper:
            return
        self._belief = running.belief(self._split(self._sites) | self.plan.fixed_sites)

    def _visit(self, running: Running, rows: dict[Port, slice], negative_share: float) -> Iterator[Block]:
        sites, cavities = self._split(self._sites), {}
        for port, span in self._spans.items():
            site = Site(*(part[rows[port]] for part in sites[port]))
            cavity = usable(running.cavity(port, rows[port], site), site)
            if cavity is None:
                raise Improper
            cavities[port] = self._seen.mean[span][rows[port]], self._seen.var[span][rows[port]] = cavity
        block = Block(rows, cavities)
        yield block
        differences = {}
        for port, where, site in self._proposals(block, negative_share):
            precision, weighted_mean = sites[port]
            differences[port] = (
                where,
                Site(site.precision - precision[where], site.weighted_mean - weighted_mean[where]),
            )
            precision[where], weighted_mean[where] = site
        running.revise(differences)

    # All at once

    def _sweep_in_parallel(self) -> Iterator[Block]:
        state, mixer = self._start(), Mixer(2 * self._size)
        steps: list[float] = []
        best, waited, narrowest = math.inf, 0, math.inf
        while not self._finished:
            target = state.sites.copy()
            yield from self._propose(state, target)
            self.iterations += 1
            scaled = _scaled_residual(state, target)
            previous, state = state, self._advance(state, target, scaled, mixer, bool(steps) and steps[-1] < SHORT_STEP)
            residual = float(np.abs(scaled).max(initial=0.0))
            steps.append(max(_distance(previous, state), residual))
            error = max(remaining_error(steps), remaining_error(steps[:-1] or steps) * 0.1 * (steps[-1] > 1e-13))
            self.converged = error < self.options.tol
            best, waited = (steps[-1], 0) if steps[-1] < 0.7 * best or steps[-1] < 1e-7 else (best, waited + 1)
            if waited >= PATIENCE and self._cut_back(target):
                best, waited = math.inf, 0
                mixer = Mixer(2 * self._size)
            if self.plan.has_flat:
                width = float(state.marginal.var.max(initial=0.0))
                narrowest = min(narrowest, width)
                if width > RUNAWAY * narrowest:
                    raise Improper
        self._sites, self._belief = state.sites, state.belief

    def _start(self) -> _State:
        """From the sites at hand, else from those without their negative ones, else afresh."""
        state = self._state(self._sites)
        if state is None and (negative := self._sites[0] < 0).any():
            state = self._state(np.where(negative, 0.0, self._sites))
        if state := state or self._state(self._weak_sites()):
            return state
        raise Improper

    def _state(self, sites: Floats) -> _State | None:
        try:
            belief = self.plan.given(self._split(sites))
            cavities = [belief.cavity(port) for port in self._spans] or [Moments(*sites)]
        except Improper:
            return None
        site = Site(sites[0], sites[1])
        cavity = usable(cavities[0] if len(cavities) == 1 else Moments(*np.concatenate(cavities, axis=1)), site)
        if cavity is None or (site.precision * cavity.var).min(initial=0.0) <= -1:
            return None
        marginal = product(cavity, site)
        return _State(sites, belief, cavity, marginal, deviation(marginal))

    def _propose(self, state: _State, target: Floats) -> Iterator[Block]:
        self._begin_sweep()
        mean, var = self._seen = state.cavity
        parts = max(1, -(-self._size // PARALLEL_ROWS)) if self._blocks else 1
        for part in range(parts):
            rows = self._stretch(part, parts)
            block = Block(
                rows, {p: Moments(mean[span][rows[p]], var[span][rows[p]]) for p, span in self._spans.items()}
            )
            yield block
            for port, where, site in self._proposals(block, self._negative_share):
                span = self._spans[port]
                target[0, span][where], target[1, span][where] = site

    def _advance(self, state: _State, target: Floats, scaled: Floats, mixer: Mixer, linear: bool) -> _State:
        """The boldest step towards `target` that leaves everything proper."""
        if self.options.damping is not None:
            share = 1 - self.options.damping
        else:
            mixed = mixer.extrapolated(target.reshape(-1), scaled, linear and self.plan.exact)
            if mixed is not None:
                mixed = mixed.reshape(2, -1)
                if self._negative_share == 0:
                    mixed = np.where(mixed[0] > 0, mixed, target)
                if bold := self._state(mixed):
                    return bold
                mixer.forget()
            share = mixer.share
        for _ in range(RETREATS):
            if new := self._state(target if share == 1 else state.sites + share * (target - state.sites)):
                return new
            if self.options.ep == "plain" and (target[0] < 0).any():
                raise InferenceError(self._plain_failure())
            share /= 2
        return state

    def _cut_back(self, target: Floats) -> bool:
        """Move one notch towards the robust rule, if that is allowed and would change anything."""
        if self.options.ep != "auto" or not (target[0] < 0).any():
            return False
        self._negative_share = next(share for share in NEGATIVE_SHARES if share < self._negative_share)
        return True

    def _plain_failure(self) -> str:
        labels = ", ".join({port.label: None for port in self.plan.ports})
        return f'ep="plain" reached an improper belief at the factors of {labels}; ep="auto" and "robust" avoid that'


def _strides(size: int) -> Iterator[int]:
    """Ever larger samples from all over the plate, which bring the belief near the answer before the first sweep."""
    stride = 1 << (size // FIRST_ROWS).bit_length()
    while stride > 1 and size // stride < BLOCK_ROWS // 2:
        yield stride + (stride > 4)
        stride //= 2


def _scaled_residual(state: _State, target: Floats) -> Floats:
    """What each site's full step would do to its own marginal: to the variance, relatively, and to the mean."""
    scaled = target - state.sites
    scaled[1] -= scaled[0] * state.marginal.mean
    scaled *= state.marginal.var
    scaled[1] /= state.deviation
    return scaled.reshape(-1)


def _distance(one: _State, other: _State) -> float:
    """The largest change of a marginal's mean or deviation, in deviations."""
    change = np.maximum(np.abs(one.marginal.mean - other.marginal.mean), 2 * np.abs(one.deviation - other.deviation))
    return float((change / np.minimum(one.deviation, other.deviation)).max(initial=0.0))


def _impossible(port: Port, rows: slice, tilted: Tilted, site: Site) -> InferenceError:
    within = int(np.argmax(~np.isfinite(tilted.log_weight + site.weighted_mean)))
    name = element(port.label, np.unravel_index(range(port.projection.size)[rows][within], port.projection.shape))
    if tilted.log_weight[within] == -np.inf:
        return InferenceError(f"{name} is impossible: the model gives what is known of it no weight")
    return InferenceError(f"the factor of {name} has no finite mean and variance")
