"""Expectation propagation over the ports of a Gaussian plan.

Generated code iterates over a `Loop`, and in each `Block` turns cavities into tilted moments. A long plate on the
dense back end is swept in `blocks`. Otherwise, and whenever that falters, all sites move in `parallel`.
"""

from fgdsl.runtime.ep.ledger import Block, Options
from fgdsl.runtime.ep.loop import Loop

__all__ = ["Block", "Loop", "Options"]
