"""Rewrites equations whose noise is a variable of its own, so that a model runs alike however it is spelled.

| written                                    | runs as                                          |
| `e[t] ~ Normal(0, R); y[t] = f + c * e[t]` | `y[t] ~ Normal(f, c^2 * R)`, and e follows from y |
| `b[t] ~ Bernoulli(p); y[t] = xor(z, b[t])` | a Bernoulli for y, if b is not asked for         |
| `v[t] = xor(...); constrain v[t] == 0`     | `constrain xor(...) == 0`, and v is that constant |
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from fgdsl.compiler.graph import rewrite
from fgdsl.compiler.graph.laws import is_gaussian
from fgdsl.compiler.graph.projections import is_affine, linear_in, times, variance_of
from fgdsl.compiler.graph.unknowns import Unknowns, find_unknowns
from fgdsl.compiler.semantics.expressions import ONE, ZERO, Expr, Plate, apply, is_truth, number, subscript
from fgdsl.compiler.semantics.model import Relation, TypedModel
from fgdsl.compiler.semantics.request import Request
from fgdsl.compiler.syntax.tree import Statement
from fgdsl.message_types import Particles

SHIFTED = ("Normal", "StudentT", "Laplace")  # the laws whose parameters end in a location and a spread

Rewritten = dict[Statement, list[Relation]]


def normalised(model: TypedModel, query: Collection[str], request: Request) -> TypedModel:
    """A mode keeps its noise variables, since it maximises them where this sums them out."""
    for truth in (r for r in model.relations if r.plate and r.name in model.abbreviations and is_truth(r.value)):
        if request.task != "filter" and truth in model.relations:  # in a filter, its reader's step may be later
            model = _with(model, _inlined(truth, model, query))
    names = _candidates(model, request)
    if request.task == "most_probable" or not names:
        return model
    unknowns = find_unknowns(model, query, False)
    fit = [r for r in unknowns.relations if not r.target or (r.name in unknowns.fitted and not _is_name(r, unknowns))]
    readers = Counter(name for relation in fit for name in relation.reads)
    definitions = {r.name: r for r in fit if r.name in names and readers[r.name] == 1 and r.kind == "~"}
    for equation in (relation for relation in fit if _is_equation(relation, unknowns)):
        own = (name for name in sorted(definitions.keys() & equation.reads) if not _is_lagged(name, equation, model))
        pairs = filter(None, (_in_step(equation, definitions[name]) for name in own))
        model = _with(model, next(filter(None, (_solved(*pair, unknowns, request) for pair in pairs)), {}))
    return model


def _with(model: TypedModel, rewritten: Rewritten) -> TypedModel:
    relations = tuple(new for old in model.relations for new in rewritten.get(old.source, [old]))
    drawn = {relation.name for relation in relations if relation.kind == "~"}
    named = {new[0].name for old, new in rewritten.items() if old.kind != "=" and new[0].kind == "="}
    return replace(model, relations=relations, abbreviations=(model.abbreviations | named) - drawn)


def _restated(relation: Relation, value: Expr) -> Relation:
    kind = value.value if value.op == "distribution" else "="
    return replace(relation, kind="=" if kind == "=" else "~", value=value, source=replace(relation.source, kind=kind))


def _is_name(relation: Relation, unknowns: Unknowns) -> bool:
    return relation.name in unknowns.predicted and not unknowns.variables[relation.name].observed


def _is_equation(relation: Relation, unknowns: Unknowns) -> bool:
    """Whether it is an `=`, or a Normal whose mean no rule could take without a tangent."""
    if relation.kind != "~":
        return relation.kind == "="
    law = relation.value
    return _is_simple(law) and unknowns.is_known(law.args[1]) and not is_affine(law.args[0], unknowns.in_ties)


def _is_simple(law: Expr) -> bool:
    return law.value == "Normal" and law.args[1].args[0].rank < 2


def _is_plain(elements: Expr | None, plate: Plate) -> bool:
    return bool(plate) and elements is not None and elements.positions == tuple(index.expr for index in plate)


def _inlined(definition: Relation, model: TypedModel, query: Collection[str]) -> Rewritten:
    """A named truth value need be no unknown if a constraint fixes it, or it only links reals to an observation."""
    elements, variables = definition.target, model.variables
    readers = [relation for relation in model.relations if definition.name in relation.reads]
    if len(readers) != 1 or variables[definition.name].observed or not elements or elements.shape:
        return {}
    reader = readers[0]
    read = set(reader.value.parts(lambda part: part.variable == definition.name))
    if read != {elements} or reader.plate != definition.plate or not _is_plain(elements, reader.plate):
        return {}
    inlined = {reader.source: [replace(reader, value=reader.value.replace({elements: definition.value}))]}
    fixing = {apply("==", elements, n): n for n in (ZERO, ONE)} | {elements: ONE, apply("not", elements): ZERO}
    if reader.kind == "constrain" and reader.value in fixing:
        return inlined | {definition.source: [replace(definition, value=apply("==", fixing[reader.value], ONE))]}
    is_link = reader.reads == {definition.name} and reader.kind == "~" and variables[reader.name].observed
    is_of_reals = not any(variables[name].states or name in model.abbreviations for name in definition.reads)
    return inlined if is_link and is_of_reals and definition.name not in query else {}


def _candidates(model: TypedModel, request: Request) -> set[str]:
    definitions = Counter(relation.name for relation in model.relations)
    named = {*request.factorize, *dict(request.messages)}.union(*(request.sequel.blocks if request.sequel else ()))
    free = (v.name for v in model.variables.values() if v.dims and not (v.observed or v.declared))
    return {name for name in free if definitions[name] == 1} - named - model.abbreviations


def _is_lagged(name: str, equation: Relation, model: TypedModel) -> bool:
    """Whether another statement reads it at an earlier step, so that a forecast would need its belief."""
    readers = (r for r in model.relations if name in r.reads and r.source is not equation.source)
    return any(
        not all(index.is_whole for index in r.plate)
        or (r.name in model.abbreviations and _is_lagged(r.name, equation, model))
        for r in readers
    )


def _in_step(equation: Relation, noise: Relation) -> tuple[Relation, Relation] | None:
    """The two in the same indices, if each element of the equation has its own element of the noise."""
    if len(noise.plate) != len(equation.plate):
        equation, noise = rewrite.elementwise(equation), rewrite.elementwise(noise)
    own, other = noise.target, equation.target
    assert own and other
    is_alike = len(noise.plate) == len(equation.plate) and own.rank == other.rank
    if not (is_alike and _is_plain(own, noise.plate) and _is_plain(other, equation.plate)):
        return None
    renaming = dict(zip(own.positions, other.positions, strict=True))
    plate = tuple(index._replace(name=named.name) for index, named in zip(noise.plate, equation.plate, strict=True))
    noise = replace(noise, plate=plate, target=own.replace(renaming), value=noise.value.replace(renaming))
    is_defined = plate == equation.plate or all(index.is_whole for index in plate)
    read = set(equation.value.parts(lambda part: part.variable == noise.name))
    return (equation, noise) if is_defined and read == {noise.target} else None


def _solved(equation: Relation, noise: Relation, unknowns: Unknowns, request: Request) -> Rewritten:
    assert noise.target and equation.target
    variable, law = unknowns.variables[equation.name], noise.value
    is_asked = noise.name in unknowns.query or sum(noise.name in r.reads for r in unknowns.relations) > 1
    if variable.values == "binary" and not variable.declared and law.value == "Bernoulli":
        can_sum = not (is_asked or noise.target.shape or noise.name in unknowns.lasting) and unknowns.is_known(law)
        return {equation.source: [_restated(equation, _chance(equation.value, noise))]} if can_sum else {}
    mean, blur = (equation.value, ZERO) if equation.kind == "=" else _moments(equation.value)
    if variable.states or law.value not in SHIFTED or not (split := linear_in(mean, noise.target)):
        return {}
    rest, scale = split
    if noise.name in unknowns.lasting and unknowns.is_tabular(scale):  # a region holds it exactly, and for later runs
        return {}
    if not (_is_simple(law) or (_is_never_zero(scale) and blur == ZERO)):
        return {}
    if blur != ZERO and not any(unknowns.variables[name].dims for name in scale.variables & unknowns.real):  # a grid
        return {}
    shifted = _shifted(law, rest, scale, equation.target)
    shifted = shifted if blur == ZERO else _normal(shifted, shifted.args[0], apply("+", _moments(shifted)[1], blur))
    solved = {equation.source: [_restated(equation, shifted)]}
    if not is_asked:
        return solved
    if not variable.observed or equation.name in unknowns.latent:  # a region takes a chain's shocks as they are
        is_linear = is_gaussian(noise, unknowns) and is_affine(mean, unknowns)
        if unknowns.is_tabular(scale) and not (is_linear and request.having(Particles)):
            return {}
    elif variable.gaps and not _is_simple(law):
        return {}
    others = (replace(noise, plate=plate) for plate in _ends(equation.plate) if all(i.is_whole for i in noise.plate))
    return solved | {noise.source: [_residual(equation, noise, split, blur, unknowns), *others]}


def _moments(law: Expr) -> tuple[Expr, Expr]:
    return law.args[0], variance_of(law.args[1])


def _normal(like: Expr, mean: Expr, variance: Expr) -> Expr:
    return like.with_args(mean, Expr("noise", variance, value="var", shape=variance.shape, span=like.args[1].span))


def _chance(condition: Expr, noise: Relation) -> Expr:
    assert noise.target
    p, (on, off) = noise.value.args[0], (condition.replace({noise.target: value}) for value in (ONE, ZERO))
    chance = apply("+", apply("*", p, on), apply("*", apply("-", ONE, p), off))
    return Expr("distribution", chance, value="Bernoulli", span=condition.span)


def _is_never_zero(scale: Expr) -> bool:
    if scale.op in ("neg", "*", "sqrt"):
        return all(map(_is_never_zero, scale.args))
    return scale.op == "exp" or (scale.op == "number" and scale != ZERO)


def _shifted(law: Expr, rest: Expr, scale: Expr, target: Expr) -> Expr:
    """The law of `rest + scale * noise`."""
    *others, location, spread = law.args
    square, size = apply("^", scale, number(2)), scale if scale.op == "exp" else apply("abs", scale)
    if square != ONE and spread.op != "noise":
        spread = times(size, spread)
    elif square != ONE:
        inner = spread.args[0]
        scaled = {"sd": times(size, inner), "var": times(square, inner), "precision": apply("/", inner, square)}
        spread = spread.with_args(scaled[spread.value])
    mean = apply("+", rest, times(scale, location))
    return Expr("distribution", *others, mean, spread, value=law.value, shape=target.shape, span=law.span)


def _residual(
    equation: Relation, noise: Relation, split: tuple[Expr, Expr], blur: Expr, unknowns: Unknowns
) -> Relation:
    """The noise given the equation's value, to which the variance `blur` was added.

    It keeps its own law where the value is missing, or the scale is 0.
    """
    assert equation.target
    (rest, scale), value, idle = split, equation.target, []
    if equation.name in unknowns.predicted:
        value = subscript(Expr("seen", value=equation.name, shape=value.base.shape), *value.positions)
        idle.append(missing := Expr("missing", value, shape=value.shape))
        value = apply("ifelse", missing, ZERO, value)
    if not _is_never_zero(scale) and (unknowns.real | unknowns.parameters).isdisjoint(scale.variables):
        idle.append(apply("==", scale, ZERO))
        scale = apply("+", scale, idle[-1])
    error, noise = apply("-", value, rest), replace(noise, plate=equation.plate)
    if not idle and blur == ZERO:
        return _restated(noise, apply("/", error, scale))
    (mean, variance), found, left = _moments(noise.value), apply("/", error, scale), ZERO
    if blur != ZERO:
        share = apply("/", variance, apply("+", times(apply("^", scale, number(2)), variance), blur))
        left, gain = times(share, blur), times(share, scale)
        found = apply("+", mean, times(gain, apply("-", error, times(scale, mean))))
    for case in idle:
        found, left = apply("ifelse", case, mean, found), apply("ifelse", case, variance, left)
    return replace(noise, value=_normal(noise.value, found, left))


def _ends(plate: Plate) -> Iterator[Plate]:
    """Plates that together hold each turn that this one skips."""
    for place, index in enumerate(plate):
        length, later = (
            Expr("length", value=index.dim),
            [i._replace(start=ZERO, margin=ZERO) for i in plate[place + 1 :]],
        )
        if index.start != ZERO:
            yield (*plate[:place], index._replace(start=ZERO, margin=apply("-", length, index.start)), *later)
        if index.margin != ZERO:
            yield (*plate[:place], index._replace(start=apply("-", length, index.margin), margin=ZERO), *later)
