"""Finds the discrete unknowns that are better enumerated than cut from a Gaussian region, if their states are few."""

from __future__ import annotations

from collections.abc import Collection

from fgdsl.compiler.graph.nodes import Node, Tie
from fgdsl.compiler.graph.unknowns import Unknowns


def enumerable(unknowns: Unknowns, nodes: list[Node], factorized: Collection[str]) -> tuple[str, ...]:
    """All those that ties read, unless one is factorized, or grows with the observations as a mixture's labels do."""
    if unknowns.real - {relation.name for relation in unknowns.relations}:  # some states might leave it improper
        return ()
    read = {name for node in nodes if isinstance(node, Tie) for port in node.ports for name in port.variables}
    variables = [v for v in unknowns.variables.values() if v.name in read & unknowns.discrete]
    rows = {v.dims[0].root for v in unknowns.variables.values() if v.observed and v.dims}
    for variable in variables:
        grows = any(dim.root.chain or dim.root in rows for dim in variable.dims)
        is_whole = all(i.is_whole for r in unknowns.relations if r.name == variable.name for i in r.plate)
        if grows or not is_whole or variable.observed or variable.name in factorized:
            return ()
    return tuple(variable.name for variable in variables if variable.name in unknowns.fitted)
