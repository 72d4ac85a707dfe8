"""What all parts of the scheduler share: the steps so far, and the code that stands for each name and length."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from fgdsl.compiler.graph.nodes import Node
from fgdsl.compiler.graph.partitioning import Partitioning
from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.schedule.library import LIBRARY
from fgdsl.compiler.schedule.printer import Printer, quoted, tupled
from fgdsl.compiler.schedule.steps import Steps
from fgdsl.compiler.semantics.expressions import Dim, Expr, Index, apply, number
from fgdsl.compiler.semantics.model import TypedModel
from fgdsl.compiler.semantics.request import Request
from fgdsl.errors import ModelError

if TYPE_CHECKING:
    from fgdsl.compiler.schedule.curves import Curves

POINT_KINDS = {
    "real": "Real",
    "positive": "Positive",
    "probability": "Probability",
    "simplex": "Simplex",
    "definite": "Definite",
}


@dataclass
class Fitting:
    """What the steps have to tell a fit of parameters."""

    priors: list[str] = field(default_factory=list)  # their log weights
    messages: list[str] = field(default_factory=list)  # the items of a list of pairs
    remembered: dict[str, str] = field(default_factory=dict)  # what ties need of the sweep before
    differenced: set[str] = field(default_factory=set)  # learned inputs with a use that sends no message
    gates: list[str] = field(default_factory=list)  # discrete variables that choose among parameters
    cut: dict[str, None] = field(default_factory=dict)  # variables that share a factor, and are treated as independent
    has_ties: bool = False


class Context:
    curves: Curves
    partitioning: Partitioning | None = None

    def __init__(self, model: TypedModel, unknowns: Unknowns, request: Request, learned: dict[str, str]) -> None:
        """`learned` holds the kind of each learned input."""
        self.model, self.unknowns = model, unknowns
        self.learned = learned | {name: POINT_KINDS[model.variables[name].values] for name in unknowns.points}
        self.method = "ascent" if unknowns.is_maximised_in_turn else request.method  # or "messages", or "gibbs"
        self.request = replace(request, task="infer") if self.method == "ascent" else request
        self.steps = Steps([*LIBRARY, "given", "infer", "max", "len", "np", "sweep"])
        self.fitting = Fitting()
        observed = [name for name, variable in model.variables.items() if variable.observed]
        self.data = {name: self.steps.reserve(name) for name in (*model.inputs, *observed)}
        self.arrays = {
            name: self.steps.reserve(f"{name}_unknown" if name in self.data else name)
            for name in model.variables
            if name in unknowns.latent
        }
        self.arguments = {  # of the generated function
            name: code
            for name, code in self.data.items()
            if name not in (*unknowns.gridded, *unknowns.points)
            and not (name in model.inputs and model.inputs[name].default)
        }
        self.u = self.steps.reserve("u")  # the argument of functions of a projection
        self.evidence: list[str] = []  # its terms
        self.runs: list[str] = []  # the solutions and loops, which tell what was approximated and what converged
        self.plans: list[str] = []
        self.loops: list[str] = []  # the name of each one's block
        self.notes: list[str] = []  # approximations that are known already
        self._lengths: dict[Dim, Expr | None] = {}

    def memory(self, name: str) -> str:
        """The argument by which a plan or a loop is carried from one sweep of a fit to the next."""
        return (
            f", memory=sweep.memory[{quoted(name)}]"
            if self.has_fit and (self.method != "gibbs" or self.has_parameters)
            else ""
        )

    @property
    def has_fit(self) -> bool:
        return self.has_parameters or self.method != "messages" or self.is_shared

    @property
    def is_shared(self) -> bool:
        """Whether the program runs on partitions that must agree on something."""
        return self.partitioning is not None and not self.partitioning.apart

    @property
    def has_parameters(self) -> bool:
        return bool(self.learned or self.unknowns.parameters or self.unknowns.gridded or self.fitting.has_ties)

    def printer(self, node: Node) -> Printer:
        """Begin the steps of a node."""
        self.steps.heading = node.source
        return Printer(self, node.plate)

    def length(self, dim: Dim) -> Expr:
        dim = dim.root
        if dim not in self._lengths:
            self._lengths[dim] = None
            heading, self.steps.heading = self.steps.heading, "Sizes"
            self._lengths[dim] = self._measure(dim)
            self.steps.heading = heading
        if (length := self._lengths[dim]) is None:
            raise ModelError(f"the length of {dim.name} is given in terms of itself", dim.span)
        return length

    def _measure(self, dim: Dim) -> Expr:
        sizes = [(size, span) for size, span in dim.sizes if size.op != "number" and size != Expr("length", value=dim)]
        if not sizes and (dim.literal is not None or not dim.from_data):
            return number(dim.at_least if dim.literal is None else dim.literal)
        axis, printer = quoted(dim.name), Printer(self)
        names = [self.steps.reserve(f"n_{dim.name}") for _ in range(len(sizes) or 1)]
        if dim.from_data:  # a size may be this very length, spelled another way
            self._lengths[dim] = Expr("named", value=f"lengths.of({axis})")
        codes = [f"lengths.fix({axis}, {printer.code(size)}, {quoted(span.excerpt)})" for size, span in sizes]
        for name, code in zip(names, dict.fromkeys(codes) or [f"lengths.of({axis})"], strict=False):
            self.steps.define(name, code, first=True)
        return Expr("named", value=names[0])

    def turns(self, index: Index) -> str:
        """How many values an index takes."""
        count = apply("-", self.length(index.dim), apply("+", index.start, index.margin))
        return Printer(self).code(count if index.is_whole else apply("max", count, number(0)))

    def shape(self, name: str) -> str:
        return tupled([Printer(self).code(self.length(dim)) for dim in self.model.variables[name].dims])

    def state_count(self, name: str) -> str:
        states = self.model.variables[name].states
        assert states
        return Printer(self).code(self.length(states))

    def time_axis(self, name: str) -> str:
        """The argument that tells a region along which axis a variable is a chain."""
        chained = [axis for axis, dim in enumerate(self.model.variables[name].dims) if dim.root.chain]
        return f", time_axis={chained[0]}" if chained else ""

    def time(self, node: Node, rank: int = 0) -> str:
        """The argument that tells a filter when a factor holds."""
        time = self.time_of(node) if self.request.task == "filter" else None
        return f", time={Printer(self, node.plate).aligned(time, rank)}" if time else ""

    def time_of(self, node: Node) -> Expr | None:
        """When a node holds along its plate's chain, if it has one."""
        index = next((index for index in node.plate if index.dim.root.chain), None)
        own = (r.time for r in self.unknowns.relations if r.source is node.source and index in r.plate)
        return next(own, index.expr) if index else None
