"""The factors by which variables get their beliefs from an earlier posterior."""

from __future__ import annotations

from fgdsl.compiler.graph.nodes import Carried
from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.discrete import DiscreteRegion, Leaf
from fgdsl.compiler.schedule.reals import Reals


def write_carried(context: Context, node: Carried, reals: Reals, owner: Leaf | DiscreteRegion | None) -> None:
    context.steps.heading = "What is known already"
    arrays = ", ".join(context.arrays[each.value] for each in node.variables)
    code = f"options.past.blocks[{node.number}].factors({arrays})"
    factors = context.steps.new(f"{node.variables[0].value}_past", code)
    if node.parameters:
        context.fitting.priors.append(factors)
        context.fitting.messages.append(f"({factors}, 1.0)")
        context.evidence.append(f"plain({factors})")
    elif isinstance(owner, DiscreteRegion):
        owner.parts.append(f"*{factors}")
    else:
        reals.region_of(*node.linear).parts.append(f"*{factors}")
