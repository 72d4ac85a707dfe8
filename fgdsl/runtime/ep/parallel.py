"""Sweeps in which all sites move at once, on any back end, under step control."""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from fgdsl.arrays import Floats, largest, smallest
from fgdsl.errors import InferenceError
from fgdsl.regions.gaussian.belief import Belief, Improper
from fgdsl.regions.gaussian.dense.solver import DenseSolver
from fgdsl.regions.gaussian.plan import Plan
from fgdsl.rules.messages import Moments, Site
from fgdsl.runtime.ep.ledger import Block, Ledger
from fgdsl.runtime.ep.sites import deviation, is_finite, log_overlap, product, usable
from fgdsl.runtime.ep.steps import Fallback, Mixer, remaining_error

ROWS = 16384  # handed to the rules at a time
SHORT_STEP = 1.0  # deviations; over such steps the iteration is nearly linear
BRISK = 0.15  # a step over the one before
OVERSHOOT = 1.0  # the loss of log evidence for which a step that turns back is taken back
RETREATS = 4
CONFLICT = 4.0  # a site is at odds with its cavity if it is this much more precise, and this many deviations away
NARROWING = 10.0  # of a variance, at most, in one step under such sites
TALL, VERY_TALL = 4, 100  # rows per unknown, from which on a link's scale is tried first, and kept to
LINK_PRECISION = 0.3  # about what a row of a probit, logit or log link adds
TRIAL, UNSETTLED = 8, 0.1  # sweeps from such a start, and the step after which the prior is the better one
LINK_REACH = 3.0  # a bound on the average precision of such sites, and on how far they peak from the start
PATIENCE, LONG_PATIENCE = 15, 40  # sweeps without progress; a very tall regression creeps more often than it cycles
RUNAWAY = 1e12  # a flat unknown whose variance grows so much has no proper posterior


@dataclass(slots=True)
class _State:
    """Sites under which the belief and all cavities are proper."""

    sites: Floats
    belief: Belief
    cavity: Moments
    marginal: Moments
    deviation: Floats
    log_weight: float = math.nan  # of all factors under these cavities, once the rules have seen them

    def log_evidence(self) -> float:
        return self.belief.log_normaliser + self.log_weight - log_overlap(self.cavity, Site(*self.sites))

    def effect(self, sites: Floats) -> Floats:
        """What each of `sites` alone would do to its marginal: to the precision, relatively, and to the mean."""
        effect = sites - self.sites
        on_mean = effect[1]
        on_mean -= effect[0] * self.marginal.mean
        on_mean /= self.deviation
        effect *= self.marginal.var
        return effect.ravel()

    def distance(self, other: _State) -> float:
        """The largest change of a marginal's mean, in deviations, or of its variance, relatively."""
        change = np.maximum(abs(self.marginal.mean - other.marginal.mean), 2.0 * abs(self.deviation - other.deviation))
        return largest(change / np.minimum(self.deviation, other.deviation))


class Sweeper:
    def __init__(self, plan: Plan, ledger: Ledger, blocks: bool) -> None:
        self.plan, self.ledger, self.options = plan, ledger, ledger.options
        parts = max(1, -(-ledger.size // ROWS)) if blocks else 1
        self._stretches = [ledger.stretch(part, parts) for part in range(parts)]
        self._shortcut = plan.solver.shortcut() if plan.ports and isinstance(plan.solver, DenseSolver) else None
        self._very_tall = ledger.size * ledger.stride >= VERY_TALL * plan.form.size
        self._mixer = Mixer()
        self._has_flat, self._narrowest = plan.has_flat, math.inf

    def sweep(self) -> Generator[Block, None, Belief]:
        ledger = self.ledger
        fallback = Fallback[_State](ledger.negative_share, LONG_PATIENCE if self._very_tall else PATIENCE)
        guess = yield from self._link_start()
        state = previous = guess or self._start()
        on_trial = guess is not None
        steps: list[float] = []
        while not ledger.finished:
            target = yield from self._proposed(state)
            if on_trial and self._misled(target, steps):
                on_trial, state, steps, self._mixer = False, self._start(), [], Mixer()
                continue
            on_trial = on_trial and ledger.iterations <= TRIAL
            residual = state.effect(target)
            if steps and steps[-1] > SHORT_STEP and (shorter := self._taken_back(previous, state, residual)):
                state, steps[-1] = shorter, previous.distance(shorter)
                continue
            previous = state
            state, hindered = self._advanced(state, target, residual, steps)
            step = previous.distance(state)
            if step > NARROWING**0.5 and (gentler := self._without_collapse(previous, state)):
                state = gentler
            steps.append(max(step, largest(np.abs(residual))))
            ledger.converged = remaining_error(steps, caution=0.1) < self.options.tol
            if self.options.ep == "auto" and fallback.review(state, steps[-1], hindered, target[0], ledger.iterations):
                ledger.negative_share, ledger.converged = fallback.share, False
                state, steps, self._mixer = fallback.resume or self._tempered(state), [], Mixer()
            self._check_bounded(state)
        ledger.sites = state.sites
        return state.belief

    def _link_start(self) -> Generator[Block, None, _State | None]:
        """A first sweep from the prior's mean, at the width that a link would leave, if the sites bear that out.

        A bounded likelihood is slow to bring a belief back from the width of its prior, and dear to integrate there.
        """
        plan, ledger = self.plan, self.ledger
        if (
            not isinstance(plan.solver, DenseSolver)
            or ledger.size <= TALL * plan.form.size
            or np.count_nonzero(ledger.sites)
        ):
            return None
        if self.options.damping is not None or self.options.max_iterations < 3 * TRIAL:
            return None
        centre = np.concatenate([plan.solver.centres(port) for port in plan.ports])
        state = self._state(np.array([np.full(ledger.size, LINK_PRECISION), LINK_PRECISION * centre]))
        if state is None:
            return None
        target = yield from self._proposed(state)
        precision, weighted_mean = target[0], target[1]
        peak = (weighted_mean - precision * centre) / np.maximum(precision, 1e-100)
        if max(np.add.reduce(abs(peak)), np.add.reduce(precision)) > LINK_REACH * ledger.size:
            return None
        peak = np.minimum(np.maximum(peak, -LINK_REACH), LINK_REACH)  # a large count would overshoot
        return self._state(np.array([precision, precision * (centre + peak)]))

    def _misled(self, target: Floats, steps: list[float]) -> bool:
        """Whether the prior is the better start after all.

        With negative sites and few rows, a narrow start tends to a narrow fixed point. Without them, a belief that is
        slow to settle is creeping outwards, as it does when labels separate.
        """
        if smallest(target[0]) < -1e-6 * LINK_PRECISION:
            return not self._very_tall
        return self.ledger.iterations > TRIAL and bool(steps) and steps[-1] > UNSETTLED

    def _start(self) -> _State:
        """From the sites at hand, else from those without their negative ones, else afresh."""
        sites = self.ledger.sites
        state = self._state(sites)
        if state is None and (negative := sites[0] < 0).any():
            state = self._state(np.where(negative, 0.0, sites))
        if state := state or self._state(self.ledger.weak_sites()):
            return state
        raise Improper

    def _state(self, sites: Floats) -> _State | None:
        ports, site = self.plan.ports, Site(sites[0], sites[1])
        if self._shortcut and (found := self._shortcut(site)) and is_finite(found[1]):
            return _State(sites, *found, deviation(found[2]))
        try:
            belief = self.plan.given(self.ledger.split(sites))
            cavities = [belief.cavity(port) for port in ports] or [Moments(*sites)]
        except Improper:
            return None
        cavity = usable(cavities[0] if len(cavities) == 1 else Moments(*np.concatenate(cavities, axis=1)), site)
        if cavity is None or smallest(site.precision * cavity.var) <= -1:
            return None
        marginal = product(cavity, site)
        return _State(sites, belief, cavity, marginal, deviation(marginal))

    def _proposed(self, state: _State) -> Generator[Block, None, Floats]:
        """One sweep of the rules, and the sites that they ask for."""
        ledger, target = self.ledger, state.sites.copy()
        ledger.begin_sweep()
        ledger.cavity = state.cavity
        for stretch in self._stretches:
            yield (block := ledger.block(stretch))
            for port, site in ledger.proposals(block, ledger.negative_share):
                target[0, stretch[port]], target[1, stretch[port]] = site
        ledger.iterations += 1
        state.log_weight = sum(ledger.log_weights.values())
        return target

    def _taken_back(self, previous: _State, state: _State, residual: Floats) -> _State | None:
        """Half of the last step, if it overshot: the rules point back, and the evidence has fallen."""
        if self.options.damping is not None or not self.plan.exact or state.effect(previous.sites).dot(residual) <= 0:
            return None
        if not previous.sites.any() or state.log_evidence() > previous.log_evidence() - OVERSHOOT:
            return None
        self._mixer.shorten()
        return self._state((previous.sites + state.sites) / 2)

    def _advanced(self, state: _State, target: Floats, residual: Floats, steps: list[float]) -> tuple[_State, bool]:
        """The boldest step towards `target` that leaves everything proper, and whether that held it back."""
        if self.options.damping is not None:
            share = 1 - self.options.damping
        else:
            linear = bool(steps) and steps[-1] < SHORT_STEP and self.plan.exact
            mixed = self._mixer.extrapolated(state.sites, target, residual, linear)
            if mixed is not None and self.ledger.negative_share == 0:
                mixed = np.where(mixed[0] > 0, mixed, target)
            # A step against the residual would head for an unstable fixed point, or the ghost of one.
            # Steps that shrink briskly show that none is near.
            brisk = len(steps) > 1 and steps[-1] < BRISK * min(steps[-2], 1.0)
            if mixed is not None and (brisk or state.effect(mixed).dot(residual) > 0) and (bold := self._state(mixed)):
                return bold, False
            if mixed is not None:
                self._mixer.forget()
            share = self._mixer.share
        for retreats in range(RETREATS):
            if new := self._state(target if share == 1 else state.sites + share * (target - state.sites)):
                return new, retreats > 0
            if self.options.ep == "plain" and (target[0] < 0).any():
                labels = ", ".join({port.label: None for port in self.plan.ports})
                raise InferenceError(f'ep="plain" met an improper belief at {labels}; "auto" and "robust" avoid that')
            share /= 2
        return state, True

    def _without_collapse(self, previous: _State, state: _State) -> _State | None:
        """Part of the last step, if sites that are far from their cavities narrowed the belief too much.

        A hard edge asks for a precision that grows with its distance. Many at once leave the next edge further away
        still, in deviations, and the variances would underflow within a few sweeps.
        """
        if self.options.damping is not None or not self.plan.exact:
            return None
        (mean, var), (precision, weighted_mean) = previous.cavity, state.sites
        pull, gain = np.abs(weighted_mean - precision * mean) * np.sqrt(var), precision * var
        narrowing = largest(previous.deviation / state.deviation) ** 2
        if narrowing < NARROWING or np.count_nonzero((gain > CONFLICT) & (pull > CONFLICT * gain)) < 2:
            return None
        return self._state(previous.sites + NARROWING / narrowing * (state.sites - previous.sites))

    def _tempered(self, state: _State) -> _State:
        """The state with its negative precisions halved and its means kept, which is well clear of improper."""
        rise = np.maximum(-state.sites[0], 0) / 2
        return self._state(state.sites + np.stack([rise, rise * state.marginal.mean])) or state

    def _check_bounded(self, state: _State) -> None:
        """Raises `Improper` where the sites let a flat unknown spread without end."""
        if self._has_flat:
            width = largest(state.marginal.var)
            self._narrowest = min(self._narrowest, width)
            if width > RUNAWAY * self._narrowest:
                raise Improper
