"""Decides how a chain is carried: by sigma points, a mixture or particles, and which unknowns stay Gaussian."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fgdsl.compiler.graph import rewrite
from fgdsl.compiler.graph.bends import bends
from fgdsl.compiler.graph.laws import law_of
from fgdsl.compiler.graph.nodes import Node, Tie
from fgdsl.compiler.graph.projections import is_affine, projections
from fgdsl.compiler.graph.tangents import scaled_plates
from fgdsl.compiler.graph.treatment import MOST_GRIDDED
from fgdsl.compiler.graph.unknowns import Unknowns, find_unknowns
from fgdsl.compiler.semantics.continuation import growth_of, lags_of
from fgdsl.compiler.semantics.expressions import Expr, apply, is_truth, subscript
from fgdsl.compiler.semantics.model import Relation, TypedModel, Variable
from fgdsl.compiler.semantics.request import Request
from fgdsl.compiler.syntax.tree import Name
from fgdsl.errors import ModelError
from fgdsl.message_types import Mixture, Particles

HIDDEN = "projection "  # begins the name of each unknown that the compiler adds


@dataclass(frozen=True)
class Roles:
    """`unknowns` includes a point for each projection of Gaussians that some statement needs as a number."""

    method: Mixture | Particles | None  # by default sigma points
    why: str
    unknowns: Unknowns
    gaussian: frozenset[str]

    def is_linear(self, law: Expr) -> bool:
        """Whether a law's moments follow from those of the Gaussians."""
        view = replace(self.unknowns, latent=self.gaussian)
        is_normal = law.value in ("Normal", "Certain") and all(map(view.is_known, law.args[1:]))
        return view.is_known(law) or (is_normal and is_affine(law.args[0], view))


def time_axis(variable: Variable) -> int | None:
    return next((axis for axis, dim in enumerate(variable.dims) if dim.root.chain), None)


def held_steps(model: TypedModel, request: Request) -> dict[str, int]:
    """How many of each variable's last steps a later run needs; 1 for all of a static one."""
    try:
        growth = request.sequel or growth_of(model)
    except ModelError:
        return {}
    if growth.time is None:
        return {}
    lags, held = lags_of(model, growth.time, growth.window), {}
    for name, variable in model.variables.items():
        axes, axis = [dim.root.name for dim in variable.dims], time_axis(variable)
        if axis is not None and axes[axis] == growth.time and name in lags:
            held[name] = lags[name]
        elif axis is None and growth.axes.isdisjoint(axes) and name not in model.abbreviations:
            held[name] = 1
    return held


def is_asked(request: Request) -> bool:
    return request.method == "messages" and bool(
        request.stepwise or request.having(Particles) or request.having(Mixture)
    )


def is_open(request: Request) -> bool:
    """Whether the request leaves the compiler free to take a chain step by step."""
    is_plain = request.method == "messages" and not (request.messages or request.factorize or request.online)
    return is_plain and request.task != "most_probable"


def has_chain(unknowns: Unknowns) -> bool:
    return any(time_axis(unknowns.variables[name]) is not None for name in unknowns.latent)


def is_switching(unknowns: Unknowns, nodes: Sequence[Node]) -> bool:
    """Whether variational messages would cut a chain of real unknowns from its states, and a mixture need not."""
    if unknowns.parameters or unknowns.gridded or not any(isinstance(node, Tie) and node.ports for node in nodes):
        return False
    chained = all(time_axis(unknowns.variables[name]) is not None for name in unknowns.real)
    return chained and not _obstacle(unknowns)


def is_folded(unknowns: Unknowns, nodes: Sequence[Node]) -> bool:
    """Whether a chain is seen through a function that turns back, so that EP would keep one branch of it."""
    chained = all(time_axis(unknowns.variables[name]) is not None for name in unknowns.real)
    has_fit = unknowns.parameters or unknowns.gridded or unknowns.learned
    return chained and not has_fit and any(node.plate for node, _ in bends(unknowns, nodes))


def assign(model: TypedModel, query: Sequence[str], request: Request) -> Roles:
    unknowns = _found(model, query, request)
    _check_request(unknowns, request)
    particles, mixtures = request.having(Particles), request.having(Mixture)
    if particles:
        method = max(particles.values(), key=lambda each: each.count)
        return _with_particles(method, "as asked", unknowns, frozenset(particles))
    scalars = sorted(name for name in unknowns.parameters if not unknowns.variables[name].dims)
    if 0 < len(scalars) <= MOST_GRIDDED and request.task == "infer":
        unknowns = min(unknowns, _found(model, query, request, scalars), key=lambda each: bool(_obstacle(each)))
    if obstacle := _obstacle(unknowns):
        relation, reason = obstacle
        if mixtures:
            message = f"Gaussian mixture messages arrive here, but this {reason}"
            hint = f'Use messages={{"{next(iter(mixtures))}": fgdsl.Particles()}}.'
            raise ModelError(message, relation.source.span, hint)
        return _with_particles(Particles(), f"since `{relation.source.text}` {reason}", unknowns, frozenset())
    if not unknowns.discrete:
        return Roles(None, "since the noise is Gaussian and the means are smooth", unknowns, unknowns.real)
    why = "as asked" if mixtures else f"since the chain is Gaussian given {', '.join(sorted(unknowns.discrete))}"
    asked = max(mixtures.values(), key=lambda each: each.components, default=Mixture())
    return Roles(asked, why, unknowns, unknowns.real)


def _found(model: TypedModel, query: Sequence[str], request: Request, gridded: Sequence[str] = ()) -> Unknowns:
    """The unknowns. A smoother leaves what single steps cannot predict to draws that follow it."""
    fixed = {name: replace(model.variables[name], observed=True) for name in gridded}
    model = replace(model, variables=model.variables | fixed)
    fit = find_unknowns(model, (), False)

    def is_local(name: str) -> bool:
        unknowns = find_unknowns(model, [name], False)
        own = (relation.value for relation in unknowns.relations if relation.name == name)
        reads = (part for value in own for part in value.parts(lambda p: p.op == "over" or p.variable is not None))
        return unknowns.latent == fit.latent and all(unknowns.is_known(part) or not _is_whole(part) for part in reads)

    follows = request.task == "infer" and has_chain(fit)
    follows &= bool(request.sequel) or fit.latent >= dict(request.messages).keys()
    sampled = tuple(name for name in query if follows and not (name in fit.fitted or is_local(name)))
    parents = [name for name in model.variables if sampled and name in fit.latent | set(gridded)]
    unknowns = _written_out(model, list(dict.fromkeys(name for name in (*query, *parents) if name not in sampled)))
    return replace(unknowns, gridded=tuple(gridded), sampled=sampled, asked=tuple(query))


def _is_whole(part: Expr) -> bool:
    """Whether it takes in whole axes of a plate."""
    return part.op == "over" or any(dim.root.chain or dim.root.indexed for dim in part.shape)


def _written_out(model: TypedModel, query: Sequence[str]) -> Unknowns:
    """Each part of a conjunction is a constraint of its own, and an abbreviation used as a vector is an unknown."""

    def parts(relation: Relation) -> list[Relation]:
        if relation.kind != "constrain" or relation.value.op != "and":
            return [relation]
        return [each for side in relation.value.args for each in parts(replace(relation, value=side))]

    unknowns = find_unknowns(model, query, False)
    wholes = (part for r in unknowns.relations for part in r.value.parts(lambda part: part.op == "over"))
    if spelled := {part.text.partition("[")[0] for part in wholes if not unknowns.is_known(part)} & model.abbreviations:
        return _written_out(replace(model, abbreviations=model.abbreviations - spelled), query)
    return replace(unknowns, relations=tuple(part for relation in unknowns.relations for part in parts(relation)))


def _check_request(unknowns: Unknowns, request: Request) -> None:
    if request.sequel:  # the first run has met these checks
        return
    for name, _ in request.messages:
        if name not in unknowns.latent:
            hint = f"Name one of {', '.join(sorted(unknowns.latent))} in messages=."
            raise ModelError(f"no messages pass through {name}", unknowns.variables[name].span, hint)
    if len({type(kind) for _, kind in request.messages}) > 1 or request.factorize:
        hint = "Keep one message type: the unknowns that it does not name stay Gaussian where they can."
        raise ModelError("Particles and Mixture messages combine with no other type, nor with factorize", hint=hint)
    if request.task == "most_probable" or not has_chain(unknowns):
        lack = "run most_probable" if has_chain(unknowns) else "run where no unknown depends on an earlier step"
        raise ModelError(f"Particles and Mixture messages cannot {lack}", hint="Leave them out of messages=.")
    for relation in unknowns.relations:
        for name in sorted(relation.reads & unknowns.real - {each.name for each in unknowns.relations}):
            message = f"{name} arrives here with no prior, which a chain needs to run step by step"
            raise ModelError(message, relation.source.span, f"Give it one, as in {name} ~ Normal(0, var=100).")


def statements(unknowns: Unknowns) -> Iterator[Relation]:
    """Those that bear on the fit."""
    for relation in unknowns.relations:
        if not relation.target or relation.name in unknowns.latent or unknowns.variables[relation.name].observed:
            yield relation


def normal_law(relation: Relation, unknowns: Unknowns) -> Expr | None:
    """Its law, if it is a Normal or an equation of real numbers."""
    value = relation.value
    if relation.target is None:
        is_equation = (
            relation.kind == "constrain" and value.op == "==" and any(_varies(a, unknowns) for a in value.args)
        )
        difference = apply("-", *value.args) if is_equation else None
        return difference and Expr("distribution", difference, value="Certain", shape=value.shape)
    law = law_of(relation)
    return law if law.value in ("Normal", "Certain") and not unknowns.variables[relation.name].states else None


def is_bent(law: Expr, unknowns: Unknowns) -> bool:
    """Whether a Normal's mean is not linear, given the discrete unknowns."""
    return not is_affine(law.args[0], replace(unknowns, latent=unknowns.real))


def nonlinear_names(unknowns: Unknowns) -> list[str]:
    laws = ((relation, normal_law(relation, unknowns)) for relation in statements(unknowns))
    return list(dict.fromkeys(relation.name for relation, law in laws if law and is_bent(law, unknowns)))


def movable(model: TypedModel) -> set[str]:
    """The static unknowns that may take any value of their kind, whatever the others are."""
    bound = {
        name
        for r in model.relations
        if r.kind != "~" and r.name not in model.abbreviations
        for name in (r.name, *r.reads)
    }
    for _ in model.abbreviations:
        bound.update(*(r.reads for r in model.relations if r.name in bound & model.abbreviations))
    static = (v for v in model.variables.values() if time_axis(v) is None and not v.observed and v.name not in bound)
    return {v.name for v in static if v.values in ("real", "positive", "probability")} - model.abbreviations


def _varies(expr: Expr, unknowns: Unknowns) -> bool:
    """Whether it changes continuously with some real unknown."""
    if expr.op == "variable":
        return expr.value in unknowns.latent - unknowns.discrete and unknowns.variables[expr.value].values != "count"
    return not is_truth(expr) and any(_varies(arg, unknowns) for arg in expr.args[expr.op == "ifelse" :])


def _is_exact(relation: Relation, law: Expr, unknowns: Unknowns) -> bool:
    """Whether it observes a real function of the unknowns without noise."""
    is_seen = relation.target is None or unknowns.variables[relation.name].observed
    return is_seen and law.value == "Certain" and _varies(law.args[0], unknowns)


def _obstacle(unknowns: Unknowns) -> tuple[Relation, str] | None:
    """The first statement that keeps the real unknowns from being Gaussian given the discrete ones, and why."""
    reals = unknowns.latent - unknowns.discrete

    def is_step(part: Expr) -> bool:
        chooses = is_truth(part) or part.op == "position"
        return not reals.isdisjoint(
            part.args[0].variables if part.op == "ifelse" else part.variables if chooses else ()
        )

    for relation in statements(unknowns):
        law = normal_law(relation, unknowns)
        if law is None and (relation.name in reals or relation.reads & reals):
            return relation, "is not Gaussian"
        if law and any(noise.variables & reals for noise in law.args[1:]):
            return relation, "has noise that depends on a real unknown"
        if law and law.contains(is_step):
            return relation, "has a jump"
        if law and _scaled_shocks(law, unknowns):
            return relation, "scales noise by a curve of real unknowns"
    return None


def _scaled_shocks(expr: Expr, unknowns: Unknowns) -> set[str]:
    """The unknowns that are drawn afresh at each step, and that a curve multiplies here."""
    view = replace(unknowns, latent=unknowns.real)
    dependent = {r.name for r in unknowns.relations if r.kind != "~" or not view.is_known(r.value)}
    names = (name for plate in scaled_plates(expr, view) for name in plate.variables & unknowns.real - dependent)
    return {name for name in names if time_axis(unknowns.variables[name]) is not None}


def _with_particles(method: Particles, why: str, unknowns: Unknowns, named: frozenset[str]) -> Roles:
    others = {r.name for r in statements(unknowns) if r.target and not normal_law(r, unknowns)}
    gaussian = unknowns.real - named - others
    shocks = set().union(*(_scaled_shocks(r.value, unknowns) for r in statements(unknowns)))
    while needed := [name for r in statements(unknowns) for name in _needed_whole(r, unknowns, gaussian)]:
        gaussian -= {min(needed, key=lambda name: (name in shocks, time_axis(unknowns.variables[name]) is None))}
    variables, relations = dict(unknowns.variables), [r for r in unknowns.relations if r not in statements(unknowns)]
    for relation in statements(unknowns):
        law = normal_law(relation, unknowns)
        if law and _is_exact(relation, law, unknowns) and not _is_linear_in(law.args[0], unknowns, gaussian):
            message = "particles arrive here, and none of them can meet an exact value"
            hint = "Give the observation some noise, as in y[t] ~ Normal(..., var=r)."
            raise ModelError(message, relation.source.span, hint)
        relation, parts = _projected(relation, unknowns, gaussian)
        for part in parts:
            name, plate = f"{HIDDEN}{len(variables) - len(unknowns.variables) + 1}", relation.plate
            variables[name] = Variable(
                name, (*(index.dim for index in plate), *part.shape), "real", relation.source.span
            )
            target = subscript(variables[name].expr, *(index.expr for index in plate))
            source = replace(relation.source, target=Name(name=name, span=relation.source.span))
            relations.append(Relation("=", plate, target, part, source))
            relation = replace(relation, value=relation.value.replace({part: target}))
        relations.append(relation)
    latent = unknowns.latent | (variables.keys() - unknowns.variables.keys())
    return Roles(
        method, why, replace(unknowns, variables=variables, relations=tuple(relations), latent=latent), gaussian
    )


def _is_linear_in(expr: Expr, unknowns: Unknowns, gaussian: frozenset[str]) -> bool:
    return bool(expr.variables & gaussian) and is_affine(expr, replace(unknowns, latent=gaussian))


def _projected(relation: Relation, unknowns: Unknowns, gaussian: frozenset[str]) -> tuple[Relation, list[Expr]]:
    """The statement, regrouped, and the linear functions of Gaussians that must be drawn before it can be taken."""
    view, law = replace(unknowns, latent=gaussian), normal_law(relation, unknowns)
    if law and is_affine(law.args[0], view):
        if len(law.args) == 1 or view.is_known(law.args[1]):
            return relation, []
        noise, parts = projections(law.args[1], view)
        return replace(relation, value=law.with_args(law.args[0], noise)), parts
    relation = relation if law or view.is_known(relation.value) else rewrite.elementwise(relation)
    value, parts = projections(relation.value, view)
    return replace(relation, value=value), parts


def _needed_whole(relation: Relation, unknowns: Unknowns, gaussian: frozenset[str]) -> Iterator[str]:
    """The Gaussians of which nothing would be left, were these projections drawn."""
    for part in _projected(relation, unknowns, gaussian)[1]:
        if part.variable in gaussian and (part.shape or not unknowns.variables[part.variable].is_vector):
            yield part.variable
        elif part.contains(lambda inner: inner.op == "ragged"):
            yield from sorted(part.variables & gaussian)
