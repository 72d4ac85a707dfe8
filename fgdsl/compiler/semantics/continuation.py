"""A model that goes on from an earlier posterior: along which axes, and which statements still hold."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from fgdsl.compiler.semantics.expressions import ZERO, Dim, Expr, Index, Plate, apply, number
from fgdsl.compiler.semantics.model import Relation, TypedModel
from fgdsl.compiler.semantics.request import Sequel
from fgdsl.errors import ModelError


@dataclass(frozen=True)
class Growth:
    """New data appends along `rows`, of which nothing is kept, or along the chain `time`, of which a window is."""

    rows: tuple[str, ...]
    time: str | None
    window: int  # steps
    lagged: frozenset[str]  # the variables that a later step reads
    indices: dict[str, str]  # those whose positions count on from run to run, with their axes

    @property
    def axes(self) -> set[str]:
        return {*self.rows, *filter(None, [self.time])}

    def window_of(self, axis: str) -> int:
        return self.window if axis == self.time else 0


def growth_of(model: TypedModel) -> Growth:
    """The axes are those of the last statements, on which nothing builds: a chain, or else each one's first index."""
    subscripted = {source.into.root for source in model.inputs.values() if source.into}
    read = {name for relation in model.relations if relation.name not in model.abbreviations for name in relation.reads}
    evidence = [r for r in model.relations if r.target is None or model.variables[r.name].observed]
    last = evidence or [relation for relation in model.relations if relation.name not in read] or model.relations
    plates = [[index.dim.root for index in r.plate if index.dim.root not in subscripted] for r in last]
    chains = {dim.name for plate in plates for dim in plate if dim.chain}
    rows = tuple(dict.fromkeys(plate[0].name for plate in plates if plate and not any(dim.chain for dim in plate)))
    if len(chains) > 1:
        raise ModelError(f"a model cannot go on along two chains, {' and '.join(sorted(chains))}")
    time, window, lagged = next(iter(chains), None), 0, set[str]()
    for relation in model.relations:
        _refuse_joint_rows(model, relation, rows)
        for index in (index for index in relation.plate if index.dim.root.name == time):
            reach = apply("+", index.start, index.margin)
            if reach.op != "number":
                raise ModelError("a chain can go on only if its lags are numbers", relation.source.span)
            window, lagged = max(window, reach.value), lagged | (relation.reads if reach.value else set())
    for _ in model.abbreviations:
        lagged.update(*(r.reads for r in model.relations if r.name in lagged & model.abbreviations))
    axes = {*rows, *filter(None, [time])}
    repeated = _repeated(model, axes)
    for relation in repeated:
        if part := next(relation.value.parts(lambda part: reaches_across(part, axes)), None):
            hint = "Give it as an input, or add the new rows to the data, with missing observations, and infer again."
            message = f"this reads rows of {' and '.join(sorted(axes))} that are not kept, so none can be appended"
            raise ModelError(message, part.span or relation.source.span, hint)
    counted = {time, *(model.indices[name].root.name for r in repeated for name in _computed_with(r.value))} & axes
    indices = {name: dim.root.name for name, dim in model.indices.items() if dim.root.name in counted}
    return Growth(rows, time, window, frozenset(lagged), indices)


def lags_of(model: TypedModel, time: str, window: int) -> dict[str, int]:
    """How many of each variable's last steps later ones read, also by way of abbreviations."""
    lags: dict[str, int] = {}
    for _ in range(len(model.abbreviations) + 1):
        for relation in model.relations:
            inherited = lags.get(relation.name, 0) if relation.name in model.abbreviations else 0
            for index in (index for index in relation.plate if index.dim.root.name == time):
                for name, position in _places_along(relation.value, time):
                    lags[name] = min(max(lags.get(name, 0), inherited + _lag(position, index, window)), window)
    return {name: lag for name, lag in lags.items() if lag}


def _places_along(expr: Expr, axis: str) -> Iterator[tuple[str, Expr]]:
    if expr.variable:
        pairs = zip(expr.positions, expr.base.shape, strict=False)
        yield from ((expr.variable, position) for position, dim in pairs if dim.root.name == axis)
    for arg in expr.args:
        yield from _places_along(arg, axis)


def _lag(position: Expr, index: Index, most: int) -> int:
    """By how many steps a position lies behind the latest that its statement touches."""
    position = position.args[0] if position.op == "range" else position
    start, amount = position.args if position.op == "shift" else (position, ZERO)
    lag = apply("-", index.margin, amount)
    return lag.value if start == index.expr and lag.op == "number" else most


def _repeated(model: TypedModel, axes: Collection[str]) -> list[Relation]:
    """The statements that hold for each new row, with the equations that they read."""
    found = [r for r in model.relations if any(index.dim.root.name in axes for index in r.plate)]
    for relation in found:
        found += [
            r
            for r in model.relations
            if r.kind == "=" and r.name in relation.reads and r not in found and not _starts_chain(r, axes)
        ]
    return found


def _starts_chain(relation: Relation, axes: Collection[str]) -> bool:
    assert relation.target
    pairs = zip(relation.target.positions, relation.target.base.shape, strict=False)
    return any(dim.root.name in axes for _, dim in pairs)


def reaches_across(expr: Expr, axes: Collection[str]) -> bool:
    """Whether it takes in all of an axis, or a place on it that does not move with the index."""

    def count(shape: Collection[Dim]) -> int:
        return sum(dim.root.name in axes for dim in shape)

    if expr.op == "length":
        return bool(count([expr.value]))
    if expr.op == "subscript":
        return any(
            count([dim]) and (place.op == "position" or place.variables or not (place.indices or count(place.shape)))
            for place, dim in zip(expr.positions, expr.base.shape, strict=False)
        )
    if expr.op == "text":  # it holds a column only to check its spelling
        return False
    return any(count(arg.shape) > count(expr.shape) for arg in expr.args)


def _computed_with(expr: Expr) -> Iterator[str]:
    """The indices that serve as numbers, and not just as subscripts."""
    if expr.op == "index":
        yield expr.value
    elif expr.op not in ("shift", "range", "within", "ragged", "mask"):
        for arg in expr.args:
            if not (expr.op == "subscript" and arg.op == "index"):
                yield from _computed_with(arg)


def _refuse_joint_rows(model: TypedModel, relation: Relation, rows: tuple[str, ...]) -> None:
    is_joint = relation.target is not None and any(dim.root.name in rows for dim in relation.target.shape)
    if is_joint and relation.kind == "~" and relation.value.contains(lambda e: e.op == "noise" and e.args[0].rank >= 2):
        hint = "Add the new rows to the data, with missing observations, and infer them all together."
        raise ModelError(
            f"a covariance ties all rows of {relation.name}, so none can be appended", relation.source.span, hint
        )


def continued(model: TypedModel, sequel: Sequel) -> TypedModel:
    """Its chain begins with the old window. What is carried is flat here, and gets its belief from the past."""
    carried = {name for block in sequel.blocks for name in block}
    grown = {axis: (old, new) for axis, old, new in sequel.grown}
    for dim in (dim for dim in model.dims if dim.name in sequel.axes):
        dim.sizes, dim.at_least, dim.from_data = [], 0, True

    def is_appended(name: str) -> bool:
        return any(dim.root.name in sequel.axes for dim in model.variables[name].dims)

    def holds(relation: Relation) -> bool:
        if (
            relation.kind == "constrain"
            and not sequel.constrains
            and not any(model.variables[n].declared for n in relation.reads)
        ):
            return False
        if any(index.dim.root.name in sequel.axes for index in relation.plate):
            return True
        if relation.target is None or relation.name in carried:
            dims = (*(index.dim for index in relation.plate), *(relation.target.shape if relation.target else ()))
            return any(dim.root.name in grown for dim in dims)
        if model.variables[relation.name].observed:
            return relation.name in sequel.given and not _starts_chain(relation, sequel.axes)
        own = relation.target.shape
        return any(dim.root.name in sequel.rows for dim in own) or not any(
            map(is_appended, relation.reads | {relation.name})
        )

    def after_window(index: Index) -> Index:
        is_time = index.dim.root.name == sequel.time
        return index._replace(start=apply("-", number(sequel.window), index.margin)) if is_time else index

    def plates(relation: Relation) -> Iterator[Plate]:
        """A whole plate's definition is masked at run time, where it meets what is carried."""
        plate = relation.plate
        is_masked = relation.target is not None and all(index.is_whole for index in plate)
        is_kept = relation.target is None or relation.name in carried
        if is_kept and not is_masked and not any(index.dim.root.name in sequel.axes for index in plate):
            return _new_turns(plate, grown)
        return iter([tuple(map(after_window, plate))])

    relations = tuple(replace(r, plate=plate) for r in model.relations if holds(r) for plate in plates(r))
    kept = carried | {relation.name for relation in relations}
    while lost := {
        r.name for r in relations if r.target and any(n not in kept and _is_open(model, n) for n in r.reads)
    }:
        relations, kept = tuple(r for r in relations if r.name not in lost), kept - lost
    variables = {
        name: replace(variable, declared=True) if name in carried else variable
        for name, variable in model.variables.items()
        if name in kept or not _is_open(model, name)
    }
    read = set().union(*(relation.reads for relation in relations))
    forecast = frozenset(name for name in read - carried - sequel.given if variables[name].gaps)
    return replace(model, variables=variables, relations=relations, forecast=forecast)


def _new_turns(plate: Plate, grown: dict[str, tuple[int, int]]) -> Iterator[Plate]:
    """Plates that together hold each turn that the earlier run lacked."""
    for place, index in enumerate(plate):
        if index.dim.root.name in grown:
            old, new = grown[index.dim.root.name]
            start = apply("max", index.start, apply("-", number(old), index.margin))
            yield (*plate[:place], index._replace(start=start), *plate[place + 1 :])
            within_old = index._replace(margin=apply("+", index.margin, number(new - old)))
            plate = (*plate[:place], within_old, *plate[place + 1 :])


def _is_open(model: TypedModel, name: str) -> bool:
    return not (model.variables[name].observed or model.variables[name].declared)


def is_carried(target: Expr) -> Expr:
    """True for the elements that have a belief from the past."""
    return Expr("missing", *target.positions, value=target.variable)
