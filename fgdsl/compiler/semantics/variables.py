"""What values each variable takes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fgdsl.compiler.semantics.expressions import Dim, Expr, apply, number
from fgdsl.compiler.semantics.model import Variable
from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.syntax.tree import Call, Name, Node, Number, Numbers, Slice, Subscript, Text, split
from fgdsl.compiler.syntax.vocabulary import DISTRIBUTIONS, LOGICAL
from fgdsl.errors import ModelError


def kinds_of_values(names: Names) -> dict[str, str]:
    """For each variable, one of `Distribution.values`. A declared set of states counts as "category"."""
    kinds = {name: "category" if "domain" in s.arguments else "real" for name, s in names.domains.items()}
    for name, statements in names.definitions.items():
        for statement in (s for s in statements if s.kind in DISTRIBUTIONS):
            found = DISTRIBUTIONS[statement.kind].values
            known = kinds.setdefault(name, found)
            if {known, found} == {"binary", "category"}:
                kinds[name] = "category"
            elif known != found and not (name in names.domains and known == "category"):
                raise ModelError(f"{statement.kind} does not fit the values that {name} has elsewhere", statement.span)

    assigned = {
        name: [s.arguments["value"] for s in found] for name, found in names.definitions.items() if name not in kinds
    }
    binary = {name for name, kind in kinds.items() if kind == "binary" or _is_zero_one(names, name)} | set(assigned)
    while dropped := {name for name in binary & assigned.keys() if not _all_binary(assigned[name], binary)}:
        binary -= dropped
    subscripts = {
        split(position)[0]
        for statement in names.statements
        for node in statement.walk()
        if isinstance(node, Subscript)
        for position in node.positions
        if isinstance(position, Name | Subscript)
    }
    for name in assigned:
        is_state = name in subscripts and not names.is_abbreviation(name)
        kinds[name] = "binary" if name in binary else "category" if is_state else "real"
    return kinds


def _is_zero_one(names: Names, name: str) -> bool:
    domain = names.domains[name].arguments.get("domain") if name in names.domains else None
    return isinstance(domain, Call) and {getattr(item, "value", None) for item in domain.arguments} == {0, 1}


def _all_binary(values: list[Node], binary: set[str]) -> bool:
    """Whether all are 0 or 1, and not merely as literals."""

    def is_binary(node: Node) -> bool:
        match node:
            case Call(function="ifelse", arguments=(_, *branches)):
                return all(map(is_binary, branches))
            case Call():
                return node.function in LOGICAL or node.function == "xor"
            case Name() | Subscript():
                return split(node)[0] in binary
        return isinstance(node, Number) and node.value in (0, 1)

    computed = any(isinstance(value, Call) for value in values)
    return computed and all(map(is_binary, values))


def give_states(variable: Variable, domain: Node | None, size: Callable[[Node], Expr]) -> None:
    """Set the states of a discrete variable. `size` types a constant whole number."""
    span = domain.span if domain else variable.span
    states = variable.states = Dim(f"{variable.name}_states", span)
    if isinstance(domain, Slice) and domain.start and domain.stop:
        start = size(domain.start)
        if start.op != "number":
            raise ModelError(
                "a range of states must start at a number", span, "Write 0:K, and add the start where used."
            )
        variable.start = start.value
        count = apply("-", size(domain.stop), start)
        if count.op == "number" and count.value < 1:
            raise ModelError("this range holds no state", span, "A range a:b runs from a to b - 1.")
        states.sizes.append((count, span))
    elif isinstance(domain, Call):
        _list_states(variable, states, domain)
    elif variable.values == "binary":
        states.sizes.append((number(2), span))
    states.root.from_data |= variable.observed and domain is None


def _list_states(variable: Variable, states: Dim, domain: Call) -> None:
    items = domain.arguments
    values = [item.value for item in items if isinstance(item, Number | Text)]
    if len(values) < len(items) or len({type(item) for item in items}) > 1:
        raise ModelError("states must be all numbers or all strings", domain.span, "For a range of states, write 0:K.")
    if len(set(values)) < len(values):
        raise ModelError("a state is listed twice", domain.span)
    states.sizes.append((number(len(values)), domain.span))
    if isinstance(items[0], Text):
        states.labels = tuple(map(str, values))
        return
    if set(values) in ({0, 1}, {-1, 1}):
        variable.values = "binary"
        values.sort()
    if isinstance(values[0], int) and values == list(range(values[0], values[0] + len(values))):
        variable.start = values[0]
    else:
        variable.numbers = Numbers(domain.span, np.array(values, dtype=float))
