"""A network from a BIF or UAI file, as the statements that a user would have written."""

from __future__ import annotations

from collections.abc import Iterator

from fgdsl.compiler.syntax.tree import Call, Name, Node, Number, Numbers, Slice, Statement, Subscript, Text
from fgdsl.errors import Span
from fgdsl.files.networks import Network


def statements(network: Network, plated: bool) -> list[Statement]:
    """With `plated`, every variable has one element for each row of evidence."""
    return list(_statements(network, plated))


def _statements(network: Network, plated: bool) -> Iterator[Statement]:
    row = "row"
    while row in network.states:
        row += "_"

    def reference(name: str, span: Span) -> Name | Subscript:
        return Subscript(span, Name(span, name), (Name(span, row),)) if plated else Name(span, name)

    spans = {name: table.span for table in network.tables for name in table.scope}
    for name, states in network.states.items():
        span = spans.get(name) or Span("<network>", 1, 1, len(name), name)
        domain: Node
        if isinstance(states, int):
            domain = Slice(span, Number(span, 0), Number(span, states))
        else:
            domain = Call(span, "vector", tuple(Text(span, state) for state in states))
        yield Statement("in", reference(name, span), {"domain": domain}, span, f"{name} in ...")
    for table in network.tables:
        span, given = table.span, table.scope[:-1] if table.conditional else table.scope
        entries: Node = Numbers(span, table.values) if table.scope else Number(span, float(table.values))
        if given:
            entries = Subscript(span, entries, tuple(reference(name, span) for name in given))
        text = "table" + f"[{', '.join(given)}]" * bool(given)
        if table.conditional:
            child = table.scope[-1]
            yield Statement(
                "Categorical", reference(child, span), {"p": entries}, span, f"{child} ~ Categorical({text})"
            )
        else:
            yield Statement("factor", None, {"value": entries}, span, f"factor {text}")
