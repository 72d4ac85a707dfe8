"""The fit of a model whose partitions share unknowns or learned inputs. To `fit` it is one program like any other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np

from fgdsl.errors import Error
from fgdsl.fitting import mixing
from fgdsl.fitting.fit import fit, name_unused_states
from fgdsl.fitting.progress import Progress
from fgdsl.fitting.sweep import Sweep
from fgdsl.partitions.exchange import Agreement, Exchange
from fgdsl.partitions.gathering import Gathering
from fgdsl.partitions.pools import Kept, Piece, Task
from fgdsl.partitions.rows import Job, Rows
from fgdsl.partitions.visit import Order, Report, Share, Visit, sources
from fgdsl.runtime.options import Options
from fgdsl.runtime.results import Posterior
from fgdsl.tracing import statistic

_BEFORE = "the sweep before"  # in a state, it leads to the summaries that stay with their rows
_ROUGH = {"tol": 0.1, "max_iterations": 3}


class Together:
    def __init__(self, rows: Rows, hub: Share) -> None:
        self.rows, self.hub = rows, hub
        self._has_parameters = bool(hub.learned or hub.priors or hub.grid or hub.variational)
        self._progress = Progress(not self._has_parameters and hub.options.progress)  # a fit counts its own sweeps
        self._all = Exchange(hub, rows.each, len(rows.lengths), self._progress.tick)
        self._sample = Exchange(hub, self._on_sample, 1)
        self._ends: dict[Posterior, Agreement] = {}

    def posterior(self, local: Sequence[str]) -> Posterior:
        """`local` names the results that lie along the rows."""
        hub = self.hub
        with closing(self._progress):
            posterior = fit(self._given, hub.options, hub.learned, hub.priors, (), hub.grid, (), hub.variational)
        posterior.history = posterior.history if self._has_parameters else []
        leaves = sorted(mixing.leaves(posterior), key=lambda leaf: -leaf[0])[: None if local else 1]
        weights, ends = np.array([weight for weight, _ in leaves]), [self._ends[leaf] for _, leaf in leaves]
        orders = (end.orders(0.0 if local else 1.0) for end in ends)  # or else only their account is wanted
        solves = [partial(_concluded, weights, own) for own in zip(*orders, strict=True)]
        Gathering(self.rows, solves, self._all.kept, *(end.recalled for end in ends)).result(local, posterior)
        name_unused_states(posterior, self.hub.gates)
        return posterior

    def _given(self, sweep: Sweep, options: Options, *parameters: Any) -> Iterator[Any]:
        if self.hub.priors:
            with closing(self.hub.given(sweep, options, *parameters)) as stages:  # type: ignore[type-var]
                yield next(stages)
        end = self._agreed(sweep, options if self._has_parameters else self.hub.options)
        sweep.memory["exchange"]["converged"] = end.report.converged
        yield end.report.objective - sum(belief.entropy() for belief in sweep.beliefs.values())
        flows = [(statistic(sources(sweep)[name], which), flow) for (name, which), flow in end.report.flows.items()]
        yield [*flows, *end.report.summaries.items(), *[(_BEFORE, [np.zeros(1)])] * bool(end.resident)]
        posterior = end.hub().posterior()
        posterior.converged, posterior.iterations = end.report.converged, end.rounds * (end.rounds > 2)
        posterior.approximations, self._ends[posterior] = [], end  # the partitions name theirs
        yield posterior

    def _agreed(self, sweep: Sweep, options: Options) -> Agreement:
        """A start makes its guesses on the sample alone. The sites of the sample are then the first of all rows."""
        values: Any = sweep.state.values
        start, before = sweep.start, values.pop(_BEFORE, None)
        state, recalled = sweep.state._replace(values=dict(values)), before and before.resident
        if start and start.number:
            end = self._sample.agree(state, recalled, options, start)
        else:
            if start:
                with suppress(Error):  # the sample may be too small; a mistake in the data shows below, with its place
                    self._adopt(self._sample.agree(state, None, options.but(_ROUGH), start))
                    start.rows = start.rows * self.rows.count // max(self.rows.sampled, 1)
            elif recalled and before.exchange is self._sample:  # the other rows have yet to see the guess
                self._adopt(before)
                recalled = self._all.agree(state, None, options.but({"max_iterations": 1}), None).resident
            end = self._all.agree(state, recalled, options, None, not (self.hub.learned or self.hub.variational))
        if end.resident:
            values[_BEFORE] = end
        return end

    def _adopt(self, sample: Agreement) -> None:
        shares = np.divide(self.rows.lengths, max(self.rows.sampled, 1))
        self._all.sites = {key: own.scaled(shares) for key, own in sample.sites.items()}

    def _on_sample(self, tasks: Sequence[Task], *kept: Sequence[Kept]) -> tuple[list[Report], list[Kept]]:
        report, left = tasks[0](self.rows.job, self.rows.sample, 0, *(own for (own,) in kept))
        return [report], [left]


def _concluded(
    weights: Any, orders: Sequence[Order], job: Job, piece: Piece, first: int, kept: Kept, *recalled: Kept
) -> Posterior:
    """A partition's posterior, over all nodes of a grid."""
    share = job(piece, first)
    parts = [Visit(share, order, kept, own).posterior() for order, own in zip(orders, recalled, strict=True)]
    return mixing.mixture(weights, parts) if len(parts) > 1 else parts[0]
