"""How many axes each variable has: the fewest that its definitions and uses allow."""

from __future__ import annotations

from collections.abc import Mapping

from fgdsl.compiler.semantics.names import Names, reads
from fgdsl.compiler.syntax.tree import Call, Name, Node, Numbers, Slice, Statement, Subscript, split
from fgdsl.compiler.syntax.vocabulary import DISTRIBUTIONS
from fgdsl.errors import ModelError

MAX_RANK = 12


def infer_ranks(names: Names, given: Mapping[str, int]) -> dict[str, int]:
    """`given` holds the ranks of the data."""
    solver = _Solver(names, given)
    products = [
        operand
        for statement in names.statements
        for node in statement.walk()
        if isinstance(node, Call) and node.function in ("dot", "@")
        for operand in node.arguments
    ]
    solver.settle()
    for operand in products:
        solver.make_vector(operand)
    return solver.ranks


class _Solver:
    def __init__(self, names: Names, given: Mapping[str, int]) -> None:
        self.names = names
        self.free = names.definitions.keys() - given.keys()
        self.ranks = dict.fromkeys((*names.definitions, *names.inputs), 0) | dict(given)
        self.ranks |= dict.fromkeys(names.indices, 0)
        for name, value in names.defaults.items():
            self.ranks.setdefault(name, self.of(value))

    def of(self, node: Node) -> int:
        match node:
            case Numbers():
                return node.values.ndim
            case Name():
                return self.ranks[node.name]
            case Slice():
                return 1
            case Subscript():
                return max(self.of(node.base) - len(node.positions), 0) + sum(map(self.of, node.positions))
            case Call():
                return _rank_of_call(node.function, [self.of(argument) for argument in node.arguments])
        return 0

    def settle(self) -> None:
        while any([self._grow(statement) for statement in self.names.statements]):  # noqa: C419 (no short cut)
            pass

    def _grow(self, statement: Statement) -> bool:
        """Give variables the axes that a statement needs, and say whether any was added."""
        needed = [(name, len(split(reference)[1])) for name, reference in reads(statement)]
        needed = [(name, rank) for name, rank in needed if name in self.free and not self.names.is_abbreviation(name)]
        if statement.name in self.free:
            beyond = self._value_rank(statement) - sum(map(self.of, statement.positions))
            needed.append((statement.name, len(statement.positions) + max(beyond, 0)))
        short = [(name, rank) for name, rank in needed if rank > self.ranks[name]]
        for name, rank in short:
            if rank > MAX_RANK:
                raise ModelError(f"{name} would need more than {MAX_RANK} axes", statement.span)
            self.ranks[name] = max(rank, self.ranks[name])
        return bool(short)

    def _value_rank(self, statement: Statement) -> int:
        ranks = {parameter: self.of(value) for parameter, value in statement.arguments.items()}
        if statement.kind not in DISTRIBUTIONS:
            return ranks.get("value", 0)
        if statement.kind == "Normal":
            mean, spread = ranks.values()
            return max(mean, spread - (spread >= 2))
        distribution = DISTRIBUTIONS[statement.kind]
        return distribution.rank + max(0, *(rank - distribution.ranks.get(p, 0) for p, rank in ranks.items()))

    def make_vector(self, node: Node) -> None:
        """An operand of `dot` or `@` is a vector, even if a scalar mean and variance define it."""
        match node:
            case Name() | Subscript() if (name := split(node)[0]) in self.free:
                statements = self.names.definitions[name]
                if self.names.is_abbreviation(name):
                    picked = sum(not self.of(position) for position in split(node)[1])
                    if picked >= len(statements[0].positions):  # or else it runs along its plate
                        self.make_vector(statements[0].arguments["value"])
                elif self.of(node) == 0 and all(s.kind in ("Normal", "=") for s in statements):
                    self.ranks[name] += 1
                    self.settle()
            case Call(function="+" | "-" | "neg"):
                for argument in node.arguments:
                    self.make_vector(argument)
            case Call(function="*" | "/", arguments=(left, right)):
                for factor in (left,) if node.function == "/" else (right, left):
                    if self.of(node) == 0 or self.of(factor) > 0:
                        self.make_vector(factor)


def _rank_of_call(function: str, ranks: list[int]) -> int:
    match function:
        case "dot" | "@":
            return sum(rank >= 2 for rank in ranks)
        case "sum" | "xor" if len(ranks) == 1:
            return 0
        case "eye":
            return 2
        case "zeros" | "ones":
            return len(ranks)
        case "diag":
            return 1 if ranks[0] >= 2 else 2
        case "vector":
            return 1 + max(ranks)
    return max(ranks)
