"""The loop that generated code iterates over. It chooses how to sweep, and reports on the outcome."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fgdsl.caching import cached_property
from fgdsl.regions.gaussian.belief import Improper
from fgdsl.regions.gaussian.factors import Port
from fgdsl.regions.gaussian.plan import Plan, Solution
from fgdsl.rules.messages import Site
from fgdsl.runtime.ep.blocks import sweep
from fgdsl.runtime.ep.ledger import Block, Ledger, Options
from fgdsl.runtime.ep.parallel import Sweeper
from fgdsl.runtime.ep.sites import log_overlap


class Loop:
    """Without `blocks`, the body always sees every row, once per sweep. A loop goes on from the sites in `memory`."""

    belief: Solution

    def __init__(self, plan: Plan, options: Options, blocks: bool = True, memory: dict[str, Any] | None = None) -> None:
        self._plan, self._ledger, self._blocks = plan, Ledger(plan.ports, options), blocks
        self._memory = {} if memory is None else memory

    def __iter__(self) -> Iterator[Block]:
        plan, ledger, belief = self._plan, self._ledger, None
        plan.obey(ledger.options)
        try:
            with plan.threads():
                if resumed := "sites" in self._memory:
                    ledger.sites = self._memory["sites"].copy()
                if self._suits_blocks():
                    belief = yield from sweep(plan, ledger, resumed)
                    self._memory["faltered"] = belief is None
                if belief is None:
                    belief = yield from Sweeper(plan, ledger, self._blocks).sweep()
                self.belief, self._memory["sites"] = Solution(plan, belief), ledger.sites
                self._memory["converged"] = ledger.converged
        except Improper:
            raise plan.improper() from None

    def _suits_blocks(self) -> bool:
        is_free = self._blocks and self._ledger.options.damping is None and not self._memory.get("faltered")
        return is_free and getattr(self._plan.solver, "suits_blocks", False)

    @property
    def converged(self) -> bool:
        return self._ledger.converged and self.belief.converged

    @property
    def iterations(self) -> int:
        return self._ledger.iterations

    @cached_property
    def log_evidence(self) -> float:
        """It is stationary in the sites and in the cavities, so the last ones seen leave an error of second order."""
        overlap = log_overlap(self._ledger.cavity, Site(*self._ledger.sites))
        return self.belief.log_normaliser + sum(self._ledger.log_weights.values()) - overlap

    def site(self, port: Port) -> Site:
        return self._ledger.split(self._ledger.sites)[port]

    def log_weight(self, port: Port) -> float:
        """The sum of the port's tilted log weights in the last sweep."""
        return self._ledger.log_weights[port]

    @property
    def approximations(self) -> list[str]:
        ledger, notes = self._ledger, self._plan.approximations
        if labels := ", ".join({port.label: None for port in self._plan.ports if port in ledger.informative}):
            notes.append(f"Expectation propagation replaces the factors of {labels} by Gaussians.")
        if ledger.options.ep == "auto" and ledger.negative_share < 1:
            kept = f"{ledger.negative_share:.0%} of each negative site precision was kept"
            notes.append(f"To converge, only {kept}: the posterior may be too narrow.")
        return notes
