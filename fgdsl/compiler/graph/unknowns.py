"""Which variables are unknown, which of them the query needs, and the statements that remain to be solved."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import networkx as nx

from fgdsl.caching import cached_property
from fgdsl.compiler.semantics.expressions import Expr, subscript
from fgdsl.compiler.semantics.model import Relation, TypedModel, Variable
from fgdsl.errors import ModelError

FEW_PORTS = 4  # a derived truth value of so few discrete unknowns is read off their joint belief
FAMILIES = {"positive": "Gamma", "probability": "Beta", "simplex": "Dirichlet", "definite": "Wishart"}


@dataclass(frozen=True)
class Unknowns:
    """A model pruned to a query, with abbreviations written out."""

    variables: dict[str, Variable]
    relations: tuple[Relation, ...]
    query: tuple[str, ...]
    latent: frozenset[str]  # solved for; one with gaps is clamped where it is observed
    predicted: frozenset[str]  # nothing reads them, so they follow from the fit; those with gaps are also evidence
    fitted: frozenset[str] = frozenset()  # the evidence and its ancestors
    lasting: frozenset[str] = frozenset()  # a later run may read them, so their beliefs must be kept
    sampled: tuple[str, ...] = ()  # what is asked for besides the query, and drawn forwards after the fit
    asked: tuple[str, ...] = ()  # then, what the result holds
    carried: tuple[tuple[str, ...], ...] = ()  # blocks of variables with a belief from the past
    gridded: tuple[str, ...] = ()  # states, then scalars, that count as observed at each node of a grid
    enumerable: tuple[str, ...] = ()  # discrete unknowns that should be among them, if their joint states are few
    points: tuple[str, ...] = ()  # variables that count as observed, at values which a fit moves to their maximum
    is_maximised_in_turn: bool = False  # the mode is sought, and no single region holds it
    second: frozenset[str] = (
        frozenset()
    )  # the real unknowns that are independent of the others, by which products multiply
    learned: frozenset[str] = frozenset()  # inputs that are fitted
    degree: int = 1  # up to which a polynomial in the real unknowns counts as a projection

    @cached_property
    def discrete(self) -> frozenset[str]:
        return frozenset(name for name in self.latent if self.variables[name].states)

    @cached_property
    def parameters(self) -> frozenset[str]:
        return frozenset(name for name in self.latent if self.variables[name].values in FAMILIES)

    @cached_property
    def real(self) -> frozenset[str]:
        return self.latent - self.discrete - self.parameters

    @cached_property
    def in_ties(self) -> Unknowns:
        """As a tie's mean sees them: discrete states are known, and two real unknowns may multiply."""
        return replace(self, latent=self.latent - self.discrete, degree=2)

    def is_known(self, expr: Expr) -> bool:
        return self.latent.isdisjoint(expr.variables)

    def is_tabular(self, expr: Expr) -> bool:
        return self.real.isdisjoint(expr.variables)


def find_unknowns(model: TypedModel, query: Collection[str], maximise: bool, at_points: bool = False) -> Unknowns:
    variables = model.variables
    parents = nx.DiGraph()
    parents.add_nodes_from(variables)
    parents.add_edges_from((r.name, read) for r in model.relations if r.target for read in r.reads)

    def ancestors(names: Iterable[str]) -> set[str]:
        return {name for layer in nx.bfs_layers(parents, list(names)) for name in layer}

    evidence = {name for name, variable in variables.items() if variable.observed or variable.declared}
    evidence -= model.forecast
    evidence.update(*(relation.reads for relation in model.relations if relation.target is None))
    if maximise:  # every random variable is part of the best configuration
        evidence.update(name for name in variables if name not in model.abbreviations)
    fitted = ancestors(evidence)
    needed = fitted | ancestors(query)

    expansions = _Expansions(model, fitted)
    relations = [expansions.written_out(r) for r in model.relations if r.target is None or r.name in needed]
    relations = [r for r in relations if r.name in query or not (r.target and expansions.covers(r.name))]
    read = set().union(*(relation.reads for relation in relations))
    open_ = {name for name in needed if variables[name].gaps or not variables[name].observed}
    if all(variables[name].states or expansions.covers(name) for name in open_):
        # In a network of single variables, evidence is clamped, so that no table depends on the data.
        open_ |= {name for name in needed if variables[name].states and not variables[name].dims and open_}
    discrete = {name for name in open_ if variables[name].states}

    def needs_whole_vectors(relation: Relation) -> bool:
        """A covariance matrix that is drawn or maximised cannot leave out single entries."""
        reads, has_matrix = (
            relation.reads & open_,
            relation.value.contains(lambda e: e.op == "noise" and e.args[0].rank >= 2),
        )
        kinds = {"discrete" if name in discrete else variables[name].values for name in reads}
        return (
            (maximise or at_points) and has_matrix and (kinds >= {"discrete", "real"} or not kinds.isdisjoint(FAMILIES))
        )

    def is_predicted(name: str) -> bool:
        if expansions.covers(name):
            return True
        if variables[name].gaps and name not in read and not variables[name].declared:
            return not any(needs_whole_vectors(relation) for relation in relations if relation.name == name)
        if name in fitted or name in read:
            return False
        own = (relation for relation in relations if relation.name == name)
        return name not in discrete or any((relation.reads & open_) - discrete for relation in own)

    predicted = frozenset(filter(is_predicted, open_))
    left_out = (name for r in model.relations if r.target and r.name not in needed for name in r.reads)
    lasting = _looked_up(model).union(name for name in left_out if not variables[name].dims)
    latent = frozenset(open_) - predicted
    return Unknowns(variables, tuple(relations), tuple(query), latent, predicted, frozenset(fitted), lasting)


def _looked_up(model: TypedModel) -> frozenset[str]:
    """The variables along an axis that data subscripts, as new rows may too."""
    axes = {source.into.root for source in model.inputs.values() if source.into}
    return frozenset(name for name, v in model.variables.items() if any(dim.root in axes for dim in v.dims))


class _Expansions:
    """Writes out the variables that only name an expression."""

    def __init__(self, model: TypedModel, fitted: set[str]) -> None:
        self.variables, self.fitted = model.variables, fitted
        self.definitions = {r.name: r for r in model.relations if r.target and r.name in model.abbreviations}
        self._bodies: dict[str, Expr] = {}

    def covers(self, name: str) -> bool:
        """A truth value stays a variable where messages should pass through it, as in a circuit or a latent label."""
        variable = self.variables[name]
        if name not in self.definitions or variable.observed or variable.declared:
            return False
        read = [self.variables[other] for other in self._body(name).variables]
        unknown = [other for other in read if other.gaps or not other.observed]
        if variable.values != "binary" or not unknown:
            return True
        is_small = sum(1 for _ in self._body(name).parts(lambda part: part.variable is not None)) <= FEW_PORTS
        return name not in self.fitted and (is_small or not all(other.states for other in unknown))

    def written_out(self, relation: Relation) -> Relation:
        target = relation.target
        if target is not None and target.positions:
            target = subscript(target.base, *map(self._expand, target.positions), span=target.span)
        return replace(relation, target=target, value=self._expand(relation.value))

    def _body(self, name: str) -> Expr:
        if name not in self._bodies:
            self._bodies[name] = self._expand(self.definitions[name].value)
        return self._bodies[name]

    def _expand(self, expr: Expr) -> Expr:
        if not expr.variables:
            return expr
        if expr.variable is None or not self.covers(expr.variable):
            return expr.with_args(*map(self._expand, expr.args))
        definition, body = self.definitions[expr.variable], self._body(expr.variable)
        assert definition.target
        indices, positions = definition.target.positions, [self._expand(position) for position in expr.positions]
        if len(positions) >= len(indices) and not any(position.shape for position in positions[: len(indices)]):
            body = body.replace(dict(zip(indices, positions, strict=False)))
            return subscript(body, *positions[len(indices) :], span=expr.span)
        if not all(index.is_whole for index in definition.plate):
            hint = "Define its other elements too, or write the expression out with slices."
            raise ModelError(f"{expr.variable} is not defined all along its axis, as needed here", expr.span, hint)
        whole = Expr("over", body, value=definition.plate, shape=expr.base.shape, span=expr.span)
        return subscript(whole, *positions, span=expr.span)
