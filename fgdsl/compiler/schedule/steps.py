"""Messages as lines of code, and their order."""

from __future__ import annotations

import keyword
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import networkx as nx

from fgdsl.compiler.syntax.tree import Statement

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?<![\w.])([^\W\d]\w*)(?!\w|=(?!=))""")
FUNCTION = "given"  # the code of the step whose names are the parameters of a fit
RUN_TIME = ("lengths", "options")  # the arguments that every generated function takes after the data


def identifiers(code: str) -> set[str]:
    """The names that a line of code reads."""
    return set(_TOKEN.findall(code)) - {""}


@dataclass(eq=False)
class Step:
    """`names = code`. With no names it is run for its effect; with `is_loop` it is `for names in code`."""

    names: tuple[str, ...]
    code: str
    heading: Statement | str  # the statement that it comes from, or what it is for
    after: tuple[str, ...] = ()  # names that it waits for besides those in its code
    is_loop: bool = False
    feeds: str | None = None  # the loop whose next turn depends on it
    needs: list[Step] = field(default_factory=list, repr=False)

    @property
    def title(self) -> str:
        return self.heading if isinstance(self.heading, str) else self.heading.text

    def flat(self, depth: int) -> Iterator[tuple[Step, int]]:
        yield self, depth

    def __str__(self) -> str:
        targets = ", ".join(self.names)
        if self.code == FUNCTION:
            return f"def {FUNCTION}({targets}):"
        return (
            f"for {targets} in {self.code}:" if self.is_loop else f"{targets} = {self.code}" if targets else self.code
        )


@dataclass(frozen=True)
class Block:
    """A loop, of steps that depend on each other in a cycle; or the function that a fit calls again and again."""

    head: Step
    body: tuple[Step | Block, ...]

    def flat(self, depth: int) -> Iterator[tuple[Step, int]]:
        yield self.head, depth
        for item in self.body:
            yield from item.flat(depth + 1)


@dataclass(frozen=True)
class Schedule(Sequence[Step]):
    """The steps in the order in which they run."""

    constants: tuple[Step, ...]  # they need no data, so they run once, when the module is loaded
    body: tuple[Step | Block, ...]
    result: str

    def _flat(self) -> Iterator[tuple[Step, int]]:
        for item in (*self.constants, *self.body):
            yield from item.flat(0)

    def __iter__(self) -> Iterator[Step]:
        return (step for step, _ in self._flat())

    def __getitem__(self, position: int) -> Step:  # type: ignore[override]
        return list(self)[position]

    def __len__(self) -> int:
        return sum(1 for _ in self._flat())

    def __str__(self) -> str:
        lines = (
            f"{n:4}  {'    ' * depth}{' '.join(str(step).split())}" for n, (step, depth) in enumerate(self._flat(), 1)
        )
        return "\n".join(line if len(line) <= 120 else f"{line[:117]}..." for line in lines)

    __repr__ = __str__


class Steps:
    """Collects steps in any order. A name may be reserved, used, and defined later."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.heading: Statement | str = ""
        self._reserved = {*reserved, *RUN_TIME, *keyword.kwlist}
        self._taken: set[str] = set()
        self._uses: dict[str, int] = {}
        self._steps: list[Step] = []
        self._first: list[Step] = []
        self._known: dict[str, tuple[str, ...]] = {}

    def reserve(self, hint: str) -> str:
        """A free identifier like `hint`, which may be any text."""
        stem = "".join(c if f"_{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", hint))
        stem = re.sub(r"\W", "_", stem).lstrip("_")
        stem = stem if stem.isidentifier() else f"v{stem}"
        name = stem = f"{stem}_" if stem in self._reserved else stem
        while name in self._taken:
            self._uses[stem] = self._uses.get(stem, 1) + 1
            name = f"{stem}_{self._uses[stem]}"
        self._taken.add(name)
        return name

    def define(self, names: str | Sequence[str], code: str, *, first: bool = False, **details: object) -> None:
        """With `first`, the step runs before all others that can wait."""
        step = Step((names,) if isinstance(names, str) else tuple(names), code, self.heading, **details)  # type: ignore[arg-type]
        (self._first if first else self._steps).append(step)

    def add(self, hint: str, code: str) -> str:
        """A name for the value of `code`, which is computed only once."""
        return code if code.isidentifier() else self.add_many([hint], code)[0]

    def add_many(self, hints: Sequence[str], code: str) -> tuple[str, ...]:
        if code not in self._known:
            self._known[code] = tuple(map(self.reserve, hints))
            self.define(self._known[code], code)
        return self._known[code]

    def new(self, hint: str, code: str) -> str:
        """A name for an object of its own, even if other code reads the same: two equal factors both count."""
        name = self.reserve(hint)
        self.define(name, code)
        return name

    def schedule(self, result: str, arguments: Iterable[str]) -> Schedule:
        """Keep what the result needs, find the loops as cycles of dependencies, and order everything."""
        steps = self._first + self._steps
        by_name = {name: step for step in steps for name in step.names}
        graph = nx.DiGraph()
        graph.add_nodes_from(steps)
        given, fixed = {*arguments, *RUN_TIME}, set()
        for step in steps:
            read = identifiers(step.code)
            step.needs = [by_name[name] for name in sorted(read.union(step.after)) if name in by_name]
            graph.add_edges_from((need, step) for need in step.needs)
            if read.isdisjoint(given) and step.names and not step.after and step.code != FUNCTION:
                fixed.add(step)
        rank = {step: n for n, step in enumerate(steps)}
        order = list(nx.lexicographical_topological_sort(graph, key=rank.__getitem__))
        graph.add_edges_from((step, by_name[step.feeds]) for step in steps if step.feeds)

        roots = [by_name[name] for name in identifiers(result) if name in by_name]
        roots += [step for step in steps if not step.names or step.code.startswith("lengths.fix")]
        kept = {step for layer in nx.bfs_layers(graph.reverse(copy=False), roots) for step in layer}
        order = [step for step in order if step in kept]
        constants: dict[Step, None] = {}
        for step in order:
            if step in fixed and all(need in constants for need in step.needs):
                constants[step] = None
        body = _with_loops(graph, [step for step in order if step not in constants])
        return Schedule(tuple(constants), _with_function(graph, body), result)


def _with_loops(graph: nx.DiGraph, order: list[Step]) -> tuple[Step | Block, ...]:
    """Gather each strongly connected component into a loop. Whatever lies outside it is thereby hoisted."""
    if not any(step.is_loop for step in order):
        return tuple(order)
    rank = {step: n for n, step in enumerate(order)}
    condensed = nx.condensation(graph.subgraph(order))
    members = {part: sorted(steps, key=rank.__getitem__) for part, steps in condensed.nodes(data="members")}
    parts = nx.lexicographical_topological_sort(condensed, key=lambda part: rank[members[part][0]])
    return tuple(
        Block(head, _with_loops(graph, body)) if body else head for head, *body in map(members.__getitem__, parts)
    )


def _with_function(graph: nx.DiGraph, items: tuple[Step | Block, ...]) -> tuple[Step | Block, ...]:
    """Gather what depends on a fit's parameters into its function, each step before the first `yield` that needs it."""
    heads = {(item if isinstance(item, Step) else item.head): item for item in items}
    function = next((step for step in heads if step.code == FUNCTION), None)
    if function is None:
        return items
    caller = next((step for step in heads if FUNCTION in identifiers(step.code) and step is not function), None)
    later = {caller, *nx.descendants(graph, caller)} if caller else set()
    inside = nx.descendants(graph, function) - later
    pending = {step: item for step, item in heads.items() if step in inside}
    body: list[Step | Block] = []
    for stage in sorted((step for step in pending if step.code.startswith("yield")), key=list(graph).index):
        needed = nx.ancestors(graph, stage)
        body += [*(pending.pop(step) for step in list(pending) if step in needed), pending.pop(stage)]
    outside = [item for step, item in heads.items() if step not in inside | later | {function}]
    block = Block(function, (*body[:-1], *pending.values(), body[-1]))
    return (*outside, block, *(item for step, item in heads.items() if step in later))
