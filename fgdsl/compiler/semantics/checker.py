"""Types expressions, merging the axes that must agree."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import reduce

from fgdsl.compiler.semantics.expressions import (
    ONE,
    ZERO,
    Dim,
    Expr,
    add_up,
    apply,
    number,
    shift,
    subscript,
    whole,
)
from fgdsl.compiler.semantics.model import Input, Variable
from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.syntax.tree import Call, Name, Node, Number, Numbers, Slice, Subscript, Text, split, summands
from fgdsl.errors import ModelError, Span, closest
from fgdsl.runtime.axes import MAX_LENGTH

_PRODUCTS = {(1, 1): "dot", (2, 1): "matvec", (1, 2): "vecmat", (2, 2): "matmul"}


def describe(rank: int) -> str:
    return ("a scalar", "a vector", "a matrix")[rank] if rank < 3 else f"an array with {rank} axes"


class Checker:
    """Holds the model's names while its statements are typed one after another."""

    def __init__(
        self, names: Names, ranks: Mapping[str, int], given: Mapping[str, int], learned: Collection[str]
    ) -> None:
        self.names, self.learned = names, learned
        self.dims: list[Dim] = []
        self.indices = {name: self.dim(name, node.span) for name, node in names.indices.items()}
        for name, dim in self.indices.items():
            dim.indexed, dim.from_data = True, name in given
        spans = {name: node.span for name, node in (names.defaults | names.inputs).items() if name in given}
        self.inputs = {name: Input(name, self.axes(name, ranks[name], span, True)) for name, span in spans.items()}
        self.variables: dict[str, Variable] = {}
        self.columns = {name for name in names.indices if given.get(name)}  # indices with a data column
        self._depth = 0  # of subscripts
        self.constants: dict[str, Expr] = {}  # defaults, and bounds that are lengths
        self.shifts: dict[str, list[Expr]] = {}  # of each index, in the statement at hand
        self._slices: dict[tuple[Slice, Dim], Dim] = {}

    def dim(self, name: str, span: Span, size: Expr | None = None) -> Dim:
        self.dims.append(Dim(name, span, [] if size is None else [(size, span)]))
        return self.dims[-1]

    def axes(self, name: str, rank: int, span: Span, from_data: bool) -> tuple[Dim, ...]:
        dims = tuple(self.dim(f"{name}_{number}" if rank > 1 else name, span) for number in range(rank))
        for dim in dims:
            dim.from_data = from_data
        return dims

    def agree(self, one: tuple[Dim, ...], other: tuple[Dim, ...], span: Span) -> None:
        """Merge two shapes from their last axes on, as broadcasting pairs them."""
        for left, right in zip(reversed(one), reversed(other), strict=False):
            left.merge(right, span)

    def value(self, node: Node) -> Expr:
        match node:
            case Number():
                return Expr("number", value=node.value, span=node.span)
            case Numbers():
                shape = tuple(self.dim("", node.span, number(length)) for length in node.values.shape)
                return Expr("array", value=node, shape=shape, span=node.span)
            case Name() | Subscript():
                elements = self.elements(node)
                if elements.base.op == "input":
                    self.inputs[elements.base.value].as_number = True
                name = split(node)[0]
                if name in self.columns:
                    before = Expr("elapsed" if self._depth else "origin", value=self.indices[name])
                    return apply("+", elements, before, span=node.span)
                return self.variables[name].value_of(elements) if name in self.variables else elements
            case Call():
                return self._call(node)
        hint = 'A string can be compared with a variable declared as v in {"a", "b"}, or be a subscript.'
        raise ModelError("a number is needed here", node.span, hint)

    def size(self, node: Node) -> Expr:
        """A whole number that is the same everywhere."""
        size = self.value(node)
        if size.shape or size.indices or size.variables or (size.op == "number" and size.value % 1):
            raise ModelError("a constant whole number is needed here", node.span)
        if size.op == "number":
            return _whole_number(size, node)
        return size if size.op == "length" else Expr("integer", size, value=node.span.excerpt)

    def elements(self, node: Name | Subscript) -> Expr:
        """A name with its subscripts. A discrete variable stands for the numbers of its states."""
        if isinstance(node, Name):
            return self._name(node)
        base = self._name(node.base) if isinstance(node.base, Name) else self.value(node.base)
        if len(node.positions) > base.rank:
            count = len(node.positions)
            where = (
                " in the data" if base.op == "input" or (base.variable and self.variables[base.value].observed) else ""
            )
            subscripts = f"{count} subscript{'s' * (count > 1)}"
            message = f"{node.base.span.excerpt} is {describe(base.rank)}{where}, but has {subscripts} here"
            raise ModelError(message, node.span)
        self._depth += 1
        positions = [self._position(position, dim) for position, dim in zip(node.positions, base.shape, strict=False)]
        self._depth -= 1
        if base.op == "variable" and len(positions) < base.rank and not base.shape[-1].root.chain:
            self.variables[base.value].is_vector = True
        return subscript(base, *positions, span=node.span)

    def _name(self, node: Name) -> Expr:
        name = node.name
        if name in self.variables:
            return Expr("variable", value=name, shape=self.variables[name].dims, span=node.span)
        if name in self.indices:
            self.shifts.setdefault(name, [])
            return Expr("index", value=name, span=node.span)
        if name in self.inputs:
            return Expr("input", value=name, shape=self.inputs[name].dims, span=node.span)
        if name not in self.constants:
            self.constants[name] = self.value(self.names.defaults[name])
        constant = self.constants[name]
        if name in self.learned:
            self.inputs[name] = Input(name, constant.shape, default=constant)
            return self._name(node)
        return Expr(constant.op, *constant.args, value=constant.value, shape=constant.shape, span=node.span)

    def _position(self, node: Node, dim: Dim) -> Expr:
        if isinstance(node, Slice):
            return self._slice(node, dim)
        if isinstance(node, Text):
            return self.state(node, dim) if dim.root.labels else Expr("label", value=(dim, node.value))
        if (shifted := self._shifted(node, dim, ZERO)) is not None:
            return shifted
        name = split(node)[0] if isinstance(node, Name | Subscript) else ""
        if isinstance(node, Subscript) and name in self.inputs:
            return self._index_data(self.elements(node), dim)
        position = self.value(node)
        if position.op == "number":
            if position.value < 0 or position.value % 1:
                hint = "For the last element, declare index t < T and write T-1."
                raise ModelError("a subscript is a whole number from 0 up", node.span, hint)
            position = _whole_number(position, node)
            dim.root.at_least = max(dim.root.at_least, position.value + 1)
            return position
        if position.variable and (states := self.variables[position.variable].states):
            if None not in (dim.literal, states.literal) and dim.literal != states.literal:
                message = (
                    f"{name} has {states.literal} states, but the axis that it subscripts has length {dim.literal}"
                )
                raise ModelError(
                    message, node.span, f"To choose among the first, slice it: v[0:{states.literal}][{name}]."
                )
            dim.merge(states, node.span)
            return position
        if position.variable and not self.names.is_abbreviation(name) and not self.variables[name].observed:
            raise ModelError(f"{name} is not discrete, so it cannot be a subscript", node.span)
        is_random = any(not self.variables[each].observed for each in position.variables)
        text = f"(the values of {node.span.excerpt})" if is_random else f"({node.span.excerpt})"
        return Expr("position", position, value=(dim, text), shape=position.shape, span=node.span)

    def _shifted(self, node: Node, dim: Dim, reach: Expr) -> Expr | None:
        """`t`, `t - 1` or `t + lag`, if the node is one. The statement holds where it + `reach` is in range."""
        terms = summands(node)
        indices = [term for sign, term in terms if sign > 0 and isinstance(term, Name) and term.name in self.indices]
        if len(indices) != 1:
            return None
        rest = [(sign, term) for sign, term in terms if term is not indices[0]]
        if not all(self._is_constant(term) for _, term in rest):
            return None
        index, amount = self._name(indices[0]), self._signed_sum(rest)
        dim.merge(self.indices[index.value], node.span).chain |= amount != ZERO
        self.shifts[index.value].append(apply("+", amount, reach))
        return shift(index, amount)

    def _is_constant(self, node: Node) -> bool:
        used = {part.name for part in node.walk() if isinstance(part, Name)}
        return used.isdisjoint(self.indices) and used.isdisjoint(self.variables)

    def _signed_sum(self, terms: list[tuple[int, Node]]) -> Expr:
        return add_up([self.size(term) if sign > 0 else apply("neg", self.size(term)) for sign, term in terms])

    def _index_data(self, data: Expr, dim: Dim) -> Expr:
        if data.base.op != "input":
            return data
        source = self.inputs[data.base.value]
        assert data.span
        source.into = dim.merge(source.into or dim, data.span)
        source.into.from_data = True
        if data.rank == 1 and len(source.dims) == 2 and len(data.positions) == 1:
            source.ragged = True
            return Expr("ragged", *data.positions, value=source.name, shape=data.shape, span=data.span)
        return data

    def _slice(self, node: Slice, dim: Dim) -> Expr:
        if node.start is None and node.stop is None:
            return whole(dim)
        terms = summands(node.stop) if node.stop else []
        for sign, term in summands(node.start) if node.start else []:
            terms.remove((sign, term)) if (sign, term) in terms else terms.append((-sign, term))
        if not all(self._is_constant(term) for _, term in terms):
            raise ModelError("the length of a slice must not vary", node.span, "Write a window such as t-3:t.")
        width = apply("+", self._signed_sum(terms), ZERO if node.stop else Expr("length", value=dim))
        if width.op == "number" and width.value < 0:
            raise ModelError("this slice ends before it starts", node.span)
        if (node, dim) not in self._slices:
            self._slices[node, dim] = self.dim("", node.span, width)
        own = self._slices[node, dim]
        start = self._position(node.start, dim) if node.start else ZERO
        if start.shape or start.variables:
            raise ModelError("a slice must start at a known position", node.span)
        positions = Expr("range", start, value=own, shape=(own,), span=node.span)
        if node.stop is None or self._shifted(node.stop, dim, apply("neg", ONE)) is not None:
            return positions
        if start.op == "number" and width.op == "number":
            dim.root.at_least = max(dim.root.at_least, start.value + width.value)
            return positions
        return Expr("position", positions, value=(dim, node.span.excerpt), shape=(own,), span=node.span)

    def state(self, node: Text, states: Dim | None) -> Expr:
        labels = states.root.labels if states else None
        if not labels:
            raise ModelError("this has no named states", node.span, 'Declare them, as in v in {"low", "high"}.')
        if node.value not in labels:
            match = closest(node.value, labels)
            hint = f"Did you mean {match!r}?" if match else f"The states are {', '.join(map(repr, labels))}."
            raise ModelError(f"there is no state {node.value!r}", node.span, hint)
        return number(labels.index(node.value))

    def _call(self, node: Call) -> Expr:
        function, span = node.function, node.span
        if function in ("==", "!=") and any(isinstance(argument, Text) for argument in node.arguments):
            return self._compare_text(node)
        if function in ("eye", "zeros", "ones"):
            dims = tuple(self.dim("", argument.span, self.size(argument)) for argument in node.arguments)
            return Expr(function, value=dims, shape=dims * 2 if function == "eye" else dims, span=span)
        args = [self.value(argument) for argument in node.arguments]
        if function in ("dot", "@"):
            return self._product(node, *args)
        if function == "diag":
            return self._diag(args[0], span)
        if function in ("sum", "xor") and len(args) == 1:
            if not args[0].shape:
                hint = f"Write {function}(x) for all of x, or {function}(x[i, :]) for a row."
                raise ModelError(f"{function} of a single scalar", span, hint)
            return Expr("sum" if function == "sum" else "odd", args[0], *_masks(args[0]), span=span)
        shape = max((arg.shape for arg in args), key=len)
        for arg in args:
            self.agree(shape, arg.shape, span)
        if function == "vector":
            if any(arg.rank != len(shape) for arg in args):
                raise ModelError("the items of a vector must have the same shape", span)
            return Expr("vector", *args, shape=(self.dim("", span, number(len(args))), *shape), span=span)
        if function in ("sum", "xor"):
            return reduce(lambda a, b: apply("+" if function == "sum" else "xor", a, b, span=span), args)
        return apply(function, *args, span=span)

    def _compare_text(self, node: Call) -> Expr:
        other, text = sorted(node.arguments, key=lambda argument: isinstance(argument, Text))
        if not (isinstance(other, Name | Subscript) and isinstance(text, Text)):
            raise ModelError("only a variable or an input can be compared with a string", node.span)
        elements = self.elements(other)
        if elements.base.op == "input":
            self.inputs[elements.base.value].as_text = True
            return apply(node.function, elements, Expr("text", elements.base, value=text.value), span=node.span)
        states = self.variables[elements.variable].states if elements.variable else None
        return apply(node.function, elements, self.state(text, states), span=node.span)

    def _product(self, node: Call, left: Expr, right: Expr) -> Expr:
        if (left.rank, right.rank) not in _PRODUCTS:
            odd = next(n for n, operand in enumerate((left, right)) if operand.rank not in (1, 2))
            text, rank = node.arguments[odd].span.excerpt, (left, right)[odd].rank
            message = f"{node.function} needs vectors or matrices, but {text} is {describe(rank)}"
            hint = "Use * for a product of scalars, or give the data one more axis." if rank == 0 else None
            raise ModelError(message, node.arguments[odd].span, hint)
        left.shape[-1].merge(right.shape[0], node.span)
        if left.rank == right.rank == 1 and (masks := _masks(product := apply("*", left, right))):
            return Expr("sum", product, *masks, span=node.span)
        shape = left.shape[:-1] + right.shape[1:]
        return Expr(_PRODUCTS[left.rank, right.rank], left, right, shape=shape, span=node.span)

    def _diag(self, argument: Expr, span: Span) -> Expr:
        if argument.rank == 1:
            return Expr("diag", argument, shape=argument.shape * 2, span=span)
        if argument.rank != 2:
            raise ModelError(f"diag needs a vector or a matrix, not {describe(argument.rank)}", span)
        return Expr("diagonal", argument, shape=(argument.shape[0].merge(argument.shape[1], span),), span=span)


def _whole_number(size: Expr, node: Node) -> Expr:
    if abs(size.value) > MAX_LENGTH:
        raise ModelError(f"an axis holds at most {MAX_LENGTH:,} elements", node.span)
    return Expr("number", value=int(size.value), span=size.span)


def ragged_rows(expr: Expr) -> list[Expr]:
    """The ragged rows in an expression that no sum within it has used up."""
    return [part for part in expr.parts(lambda e: e.op in ("ragged", "sum", "odd")) if part.op == "ragged"]


def _masks(summed: Expr) -> list[Expr]:
    """The mask of the real entries in what is summed, if that runs along ragged rows."""
    rows = dict.fromkeys(ragged_rows(summed))
    masks = [Expr("mask", *row.args, value=row.value, shape=row.shape) for row in rows]
    if masks and summed.rank > 1:
        assert summed.span
        raise ModelError("a ragged row can be summed only where it picks scalars", summed.span)
    return [reduce(lambda a, b: apply("and", a, b), masks)] if masks else []
