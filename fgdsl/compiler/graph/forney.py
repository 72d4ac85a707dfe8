"""The plated Forney graph: factors are nodes, variables are edges, and a branch is an equality node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import networkx as nx

from fgdsl.compiler.graph.nodes import Gaussian, Node, Prediction, Site, folded_in
from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.semantics.expressions import Expr


def build_graph(factors: Sequence[Node], unknowns: Unknowns) -> nx.MultiGraph:
    """Nodes have a `kind` (factor, linear, equality, observed or open), a `label` and the indices of their `plate`.

    A factor holds its record under `factor`; an equality or open node holds its variable's name under `variable`.
    Edges are keyed by the port at which they meet a factor, and name their `variable`, if they are one.
    """
    builder = _Builder(unknowns)
    for factor in factors:
        builder.add(factor)
    folded = folded_in(factors)
    for name in unknowns.variables:
        if name in unknowns.latent and name not in folded:
            builder.join(name)
    return builder.graph


class _Builder:
    def __init__(self, unknowns: Unknowns) -> None:
        self.unknowns = unknowns
        self.graph = nx.MultiGraph()
        self.counts: Counter[str] = Counter()
        self.ports: dict[str, list[tuple[str, str, bool]]] = {}  # each variable's (node, port, element by element)

    def node(self, kind: str, label: str, plate: tuple[str, ...] = (), **attributes: object) -> str:
        self.counts[label] += 1
        name = f"{label} {self.counts[label]}"
        self.graph.add_node(name, kind=kind, label=label, plate=plate, **attributes)
        return name

    def add(self, factor: Node) -> None:
        source, plate = factor.source, tuple(index.name for index in factor.plate)
        label = f"predict {source.name}" if isinstance(factor, Prediction) else source.kind
        node = reader = self.node("factor", "assign" if label == "=" else label, plate, factor=factor)
        if isinstance(factor, Site) and factor.blur:
            reader = self.node("linear", "Normal", plate)
            self.graph.add_edge(node, reader, key="in", variable=factor.blur.source.name)
        inputs = [*factor.linear, *factor.discrete]
        for number, expr in enumerate(inputs):
            defined = expr.variable == source.name and not (isinstance(factor, Gaussian) and number)
            port = "out" if defined and expr.text == (source.target and source.target.span.excerpt) else f"in{number}"
            self.attach(node if expr in factor.discrete else reader, port, expr, plate)
        for name in factor.parameters:
            self.ports.setdefault(name, []).append((node, "out" if name == source.name else name, not plate))
        if source.name and source.name not in self.unknowns.latent:
            kind = "open" if isinstance(factor, Prediction) else "observed"
            self.graph.add_edge(node, self.node(kind, source.name, plate), key="out", variable=source.name)

    def attach(self, node: str, port: str, expr: Expr, plate: tuple[str, ...]) -> None:
        """Connect a port to the unknowns in `expr`, through one node per operation."""
        if self.unknowns.is_known(expr):
            return
        if expr.variable:
            one_to_one = sorted(p.value for p in expr.positions if p.op == "index") == sorted(plate)
            self.ports.setdefault(expr.variable, []).append((node, port, one_to_one))
            return
        operation = self.node("linear", expr.op, tuple(name for name in plate if name in expr.indices))
        self.graph.add_edge(node, operation, key=port)
        for number, arg in enumerate(expr.args):
            self.attach(operation, f"in{number}", arg, plate)

    def join(self, name: str) -> None:
        ports = self.ports.get(name, [])
        if len(ports) == 2 and all(one_to_one for _, _, one_to_one in ports):
            (one, port, _), (other, other_port, _) = ports
            self.graph.add_edge(one, other, key=f"{port}-{other_port}", variable=name)
            return
        branches = len(ports) > 1 or not all(one_to_one for _, _, one_to_one in ports)
        hub = self.node("equality", "=", variable=name) if branches else self.node("open", name, variable=name)
        for node, port, _ in ports:
            self.graph.add_edge(node, hub, key=port, variable=name)
