"""What a loop knows of its ports' rows: their sites, and what the rules last saw and said."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np

from fgdsl.arrays import Floats
from fgdsl.errors import InferenceError, element
from fgdsl.regions.gaussian.dense import rows as dense_rows
from fgdsl.regions.gaussian.factors import Port
from fgdsl.regions.gaussian.plan import Limits
from fgdsl.rules.messages import Many, Moments, Site, Tilted
from fgdsl.runtime.ep.sites import matched

WEAK = 1e-6  # the precision that the starting sites share, where there is no proper belief without them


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


class Ledger:
    """Its arrays run over the rows of all ports, one port after the other; with a `stride`, over a sample of them."""

    def __init__(self, ports: Sequence[Port], options: Options, stride: int = 1) -> None:
        edges = list(accumulate((len(range(0, port.projection.size, stride)) for port in ports), initial=0))
        self.options, self.stride, self.size = options, stride, edges[-1]
        self.spans = {port: slice(*ends) for port, ends in zip(ports, pairwise(edges), strict=True)}
        self.sites = np.zeros((2, self.size))  # precisions and weighted means
        self.cavity: Moments
        self.log_weights = dict.fromkeys(ports, 0.0)
        self.informative: set[Port] = set()  # ports with a factor that is not flat
        self.negative_share = 0.0 if options.ep == "robust" else 1.0
        self.converged, self.iterations = False, 0
        self._kind = Many if self.size * stride >= dense_rows.LONG_PLATE else Moments

    @property
    def finished(self) -> bool:
        return self.converged or self.iterations >= max(self.options.max_iterations, 1)

    def split(self, sites: Floats) -> dict[Port, Site]:
        return {port: Site(sites[0, span], sites[1, span]) for port, span in self.spans.items()}

    def weak_sites(self) -> Floats:
        return np.stack([np.full(self.size, WEAK / max(self.size, 1)), np.zeros(self.size)])

    def stretch(self, part: int, parts: int) -> dict[Port, slice]:
        """One of `parts` equal stretches of every port, as slices of the ledger's arrays."""
        ends = ((port, span.start, span.stop - span.start) for port, span in self.spans.items())
        return {port: slice(at + n * part // parts, at + n * (part + 1) // parts) for port, at, n in ends}

    def rows(self, stretch: dict[Port, slice], stride: int = 1) -> dict[Port, slice]:
        """A stretch, counted from each port's start. With the ledger's own `stride`, these are rows of the plate."""
        ends = ((port, where, self.spans[port].start) for port, where in stretch.items())
        return {port: slice((own.start - at) * stride, (own.stop - at) * stride, stride) for port, own, at in ends}

    def block(self, stretch: dict[Port, slice]) -> Block:
        """The block that shows the rules `cavity` over a stretch."""
        mean, var = self.cavity
        cavities = {port: self._kind(mean[where], var[where]) for port, where in stretch.items()}
        return Block(self.rows(stretch, self.stride), cavities)

    def adopt(self, sample: Ledger) -> None:
        """Take over the sites of a ledger with a longer stride."""
        for port, span in self.spans.items():
            self.sites[:, span][:, :: sample.stride // self.stride] = sample.sites[:, sample.spans[port]]

    def begin_sweep(self) -> None:
        self.log_weights = dict.fromkeys(self.spans, 0.0)

    def proposals(self, block: Block, negative_share: float) -> Iterator[tuple[Port, Site]]:
        """Record what the rules said of a block, and give the sites that this asks for."""
        for port, tilted in block.tilted.items():
            site = matched(block.cavity(port), tilted, negative_share)
            log_weight = float(np.add.reduce(tilted.log_weight))
            if not math.isfinite(log_weight + site.weighted_mean.dot(site.weighted_mean)):
                raise _refusal(port, block.rows(port), tilted, site)
            self.log_weights[port] += log_weight
            if port not in self.informative and any(map(np.count_nonzero, site)):
                self.informative.add(port)
            yield port, site


def _refusal(port: Port, rows: slice, tilted: Tilted, site: Site) -> InferenceError:
    within = int(np.argmax(~np.isfinite(tilted.log_weight + site.weighted_mean)))
    name = element(port.label, np.unravel_index(range(port.projection.size)[rows][within], port.projection.shape))
    if tilted.log_weight[within] == -np.inf:
        return InferenceError(f"{name} is impossible: the model gives what is known of it no weight")
    return InferenceError(f"the factor of {name} has no finite mean and variance")
