"""What all four notations show, taken from the model's text alone: factors, and the variables that they join."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from fgdsl.compiler.semantics.names import Names, reads
from fgdsl.compiler.syntax import tree
from fgdsl.compiler.syntax.tree import Call, Name, Node, Statement, Subscript, references, split

Plate = frozenset[str]

_BINDING = {"or": 1, "and": 2, "not": 3, "+": 5, "-": 5, "*": 6, "/": 6, "@": 6, "neg": 7, "^": 8}
_BINDING |= dict.fromkeys(["<", "<=", ">", ">=", "==", "!="], 4)
MOST_NUMBERS = 4  # of a literal array that is written out


def text(node: Node | None, within: int = 0) -> str:
    """An expression on one line, bracketed if it binds less tightly than the operator that it stands `within`."""
    match node:
        case tree.Number(value=value):
            return f"{value:g}"
        case tree.Numbers(values=values):
            short = values.ndim == 1 and values.size <= MOST_NUMBERS
            return f"[{', '.join(f'{value:g}' for value in values)}]" if short else "table"
        case tree.Text(value=value):
            return f'"{value}"'
        case tree.Slice(start=start, stop=stop):
            return f"{text(start)}:{text(stop)}"
        case Name(name=name):
            return name
        case Subscript(base=base, positions=positions):
            inside = (text(p) if isinstance(p, Subscript) else text(p).replace(" - ", "-") for p in positions)
            return f"{text(base, 9)}[{', '.join(inside)}]"
        case Call(function=function, arguments=(*first, last)) if function in _BINDING:
            binding, power = _BINDING[function], function == "^"
            sign = {"neg": "-", "not": "not ", "^": "^"}.get(function, f" {function} ")
            left = "".join(text(part, binding + (power or binding == 4)) for part in first)
            whole = left + sign + text(last, binding + (not power))
            return f"({whole})" if binding < within else whole
        case Call(function=function, arguments=arguments):
            listed = ", ".join(map(text, arguments))
            return f"[{listed}]" if function == "vector" else f"{function}({listed})"
    return ""


@dataclass(eq=False)
class Variable:
    """A variable over its plate. A chain has several: its start, the step before, and the step itself."""

    name: str
    label: str
    plate: Plate
    is_past: bool = False


@dataclass(eq=False)
class Argument:
    name: str
    value: Node
    variables: list[tuple[Variable, str]] = field(default_factory=list)  # each with the subscripts that read it
    inputs: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Factor:
    statement: Statement
    plate: Plate
    target: Variable | None
    arguments: list[Argument]

    @property
    def parents(self) -> list[tuple[Variable, str]]:
        return list(dict.fromkeys(read for argument in self.arguments for read in argument.variables))

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(name for argument in self.arguments for name in argument.inputs))


class Sketch:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._parts: dict[str, dict[str, Variable]] = {}
        self._depth: dict[str, int] = {}  # the most subscripts with which each variable is defined
        for name, statements in names.definitions.items():
            targets = [s.target for s in statements or [names.domains[name]] if s.target]
            if statements and name in names.domains:
                targets.append(names.domains[name].target or targets[0])
            self._parts[name] = {text(target): Variable(name, text(target), self._plate(target)) for target in targets}
            self._depth[name] = max(len(split(target)[1]) for target in targets)
        drawn = [s for s in names.statements if s.kind not in ("in", "index") and s.name not in names.defaults]
        for statement in drawn:
            self._add_past(statement)
        self.factors = list(map(self._factor, drawn))
        used = {v for factor in self.factors for v in (factor.target, *(parent for parent, _ in factor.parents))}
        every = (variable for parts in self._parts.values() for variable in parts.values())
        self.variables = [variable for variable in every if variable in used or not names.definitions[variable.name]]

    def steps(self, name: str) -> list[Variable]:
        """The parts of a variable that repeat the most."""
        parts = [part for part in self._parts[name].values() if not part.is_past]
        most = max(len(part.plate) for part in parts)
        return [part for part in parts if len(part.plate) == most]

    def chains(self) -> Iterator[tuple[list[Variable], list[Variable], list[Variable]]]:
        """The starts, the earlier steps and the present step of each variable that reads its own past."""
        for name in dict.fromkeys(variable.name for variable in self.variables if variable.is_past):
            parts, steps = [variable for variable in self.variables if variable.name == name], self.steps(name)
            starts = [part for part in parts if not part.is_past and part not in steps]
            yield starts, [part for part in parts if part.is_past], [part for part in parts if part in steps]

    def _plate(self, *roots: Node | None) -> Plate:
        nodes = (node for root in roots if root for node in root.walk())
        return frozenset(node.name for node in nodes if isinstance(node, Name) and node.name in self._names.indices)

    def _trimmed(self, reference: Name | Subscript) -> Name | Subscript:
        """`x[t-1]` for `x[t-1, 0]`, where x is defined a vector at a time."""
        if isinstance(reference, Name):
            return reference
        positions = reference.positions[: self._depth[split(reference)[0]]]
        return Subscript(reference.span, reference.base, positions) if positions else reference

    def _add_past(self, statement: Statement) -> None:
        recursive = self._names.recursive
        for name, reference in reads(statement) if statement.name in recursive else ():
            if name in recursive and self._plate(part := self._trimmed(reference)):
                self._parts[name].setdefault(text(part), Variable(name, text(part), self._plate(part), is_past=True))

    def _factor(self, statement: Statement) -> Factor:
        target = self._parts[statement.name][text(statement.target)] if statement.target else None
        arguments = [self._argument(name, value) for name, value in statement.arguments.items()]
        return Factor(statement, self._plate(statement.target, *statement.arguments.values()), target, arguments)

    def _argument(self, name: str, value: Node) -> Argument:
        argument, subscripts = Argument(name, value), set[int]()
        for reference in references(value):
            read, positions = split(reference)
            if read in self._parts:
                part = self._parts[read].get(text(self._trimmed(reference)))
                label = part.label if part else text(reference)
                argument.variables += [(each, label) for each in ([part] if part else self.steps(read))]
                subscripts |= {id(node) for position in positions for node in position.walk()}
            elif read not in self._names.indices and id(reference) not in subscripts:
                argument.inputs.append(text(reference) if all(map(self._names.is_index, positions)) else read)
        argument.variables = list(dict.fromkeys(argument.variables))
        argument.inputs = list(dict.fromkeys(argument.inputs))
        return argument
