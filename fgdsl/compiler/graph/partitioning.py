"""Whether a model can be cut along an axis of its data, and what the partitions then share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fgdsl.compiler.graph.nodes import Node, Tie
from fgdsl.compiler.graph.projections import products
from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.semantics.continuation import reaches_across
from fgdsl.compiler.semantics.expressions import Dim, Expr
from fgdsl.compiler.semantics.learned import inputs_in
from fgdsl.compiler.semantics.model import Input, Relation, TypedModel, Variable
from fgdsl.compiler.semantics.request import Request
from fgdsl.compiler.semantics.signature import Entry, Signature
from fgdsl.errors import ModelError, Span

IN_MEMORY = "Pass the data in memory, as .compute() gives it."


@dataclass(frozen=True)
class Partitioning:
    rows: str  # the axis
    local: frozenset[str]  # the variables and inputs that lie along it
    apart: bool  # nothing is shared, so each partition is a problem of its own


def counting_rows(signature: Signature, model: TypedModel, rows: str) -> Signature:
    """With the rows' indices as columns, so that they count from a partition's first row."""
    given = {model.indices[name].root for name, rank in model.ranges.items() if rank}
    for relation in model.relations:
        if relation.value.contains(lambda e: e.op == "origin" and e.value.root in given and e.value.root.name == rows):
            message = f"the data cannot be partitioned along {rows}: this computes with an index that is a column too"
            raise ModelError(message, relation.source.span, "Drop the column, or name the index otherwise.")
    counted = {name: Entry(name, 1, False) for name, dim in model.indices.items() if dim.root.name == rows}
    return tuple(({entry.name: entry for entry in signature} | counted).values())


def partitioning(
    model: TypedModel, unknowns: Unknowns, nodes: Sequence[Node], request: Request, is_stepwise: bool
) -> Partitioning:
    rows = request.rows
    assert rows
    sources: dict[str, Input | Variable] = {**model.inputs, **model.variables}
    local = frozenset(name for name, source in sources.items() if _count(source.dims, rows))
    shared = [r for r in unknowns.relations if _is_shared(r, unknowns, request, local, rows)]
    shared_spans = [r.source.span for r in shared] + [
        model.variables[name].span for name in sorted(unknowns.fitted - local) if model.variables[name].declared
    ]
    problems = [*_ties_between_rows(model, unknowns, rows)]
    if shared_spans:
        problems += _unshareable(model, unknowns, nodes, request, local)
        if is_stepwise or request.task != "infer":
            what = "a chain that runs step by step" if is_stepwise else request.task
            problems.append((f"all rows share this, and {what} needs them independent", shared_spans[0], IN_MEMORY))
    if request.method != "messages":
        problems.append(("Gibbs sampling needs all rows at once", None, "Leave out method=."))
    if problems:
        reason, span, hint = problems[0]
        raise ModelError(f"the data cannot be partitioned along {rows}: {reason}", span, hint)
    return Partitioning(rows, local, not shared_spans)


def _count(dims: Iterable[Dim], rows: str) -> int:
    return sum(dim.root.name == rows for dim in dims)


def _is_shared(relation: Relation, unknowns: Unknowns, request: Request, local: frozenset[str], rows: str) -> bool:
    """Whether it weighs all partitions at once, or reads an input that they all learn."""
    if inputs_in(relation.value).intersection(request.learn) - local:
        return True
    if relation.target is not None and relation.name not in unknowns.fitted:
        return False
    shape = (relation.target or relation.value).shape
    return not _count((*(index.dim for index in relation.plate), *shape), rows)


Problem = tuple[str, Span | None, str]


def _ties_between_rows(model: TypedModel, unknowns: Unknowns, rows: str) -> Iterator[Problem]:
    pointers = {name for name, source in model.inputs.items() if source.into and source.into.root.name == rows}
    is_chain = any(dim.name == rows and dim.chain for dim in model.dims)

    def ties(part: Expr) -> bool:
        is_shift = is_chain and part.op in ("shift", "range") and bool(part.indices)
        is_pointer = part.op in ("input", "ragged") and part.value in pointers
        is_pair = _count(part.shape, rows) > 1
        return is_shift or is_pointer or is_pair or reaches_across(part, [rows])

    for relation in sorted(unknowns.relations, key=lambda r: not _count((index.dim for index in r.plate), rows)):
        parts = [relation.value, *filter(None, [relation.target])]
        variable = model.variables.get(relation.name)
        own = (*(index.dim for index in relation.plate), *parts[-1].shape)
        is_vector = variable and variable.values == "simplex" and _count(variable.dims[-1:], rows)
        if _count(own, rows) > 1 or is_vector or any(part.contains(ties) for part in parts):
            yield "this ties one row to others", relation.source.span, IN_MEMORY
    for variable in (v for v in model.variables.values() if v.states and _count([v.states], rows)):
        yield f"the rows are the states of {variable.name}", variable.span, IN_MEMORY
    for _, span in (size for dim in model.dims if dim.name == rows for size in dim.sizes):
        yield "this gives the number of all rows", span, "Leave it to the data."


def _unshareable(
    model: TypedModel, unknowns: Unknowns, nodes: Sequence[Node], request: Request, local: frozenset[str]
) -> Iterator[Problem]:
    """Partitions share Gaussian unknowns, parameters and learned inputs; their own unknowns are no parameters."""
    variables = model.variables
    for name in sorted((unknowns.discrete & unknowns.fitted) - local):
        yield f"all rows share the discrete unknown {name}", variables[name].span, IN_MEMORY
    for name in sorted(local.intersection((*unknowns.parameters, *unknowns.points, *request.learn))):
        span = next(r.source.span for r in model.relations if name == r.name or name in inputs_in(r.value))
        yield f"each row has a parameter {name} of its own, beside what they share", span, IN_MEMORY
    for name in sorted(set(request.factorize) - local):
        yield f"partitions share {name} with its covariance", variables[name].span, "Leave it out of factorize=."
    for name in unknowns.sampled:
        yield f"{name} is drawn after the fit", variables[name].span, "Leave it out of query=, and sample it."
    for node in nodes:
        if any(expr.contains(lambda part: part.op == "tangent") for expr in node.linear):
            yield "this is a curve in its unknowns, which is fitted to all rows at once", node.source.span, IN_MEMORY
        if isinstance(node, Tie) and any(products(node.mean, unknowns)):
            yield "this multiplies unknowns", node.source.span, IN_MEMORY
