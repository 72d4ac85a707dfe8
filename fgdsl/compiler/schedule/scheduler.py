"""Walks the graph, closes its regions, and writes the messages that the query needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import networkx as nx

from fgdsl.compiler.graph.bends import bends
from fgdsl.compiler.graph.nodes import Carried, Gaussian, Node, Potential, Prediction, Site, Table, Tie, folded_in
from fgdsl.compiler.schedule import outputs
from fgdsl.compiler.schedule.context import Context
from fgdsl.compiler.schedule.curves import Curves
from fgdsl.compiler.schedule.discrete import Constant, DiscreteRegion, Leaf, is_whole
from fgdsl.compiler.schedule.fitting import write_fit
from fgdsl.compiler.schedule.forward import follow
from fgdsl.compiler.schedule.gaussian import GaussianRegion
from fgdsl.compiler.schedule.past import write_carried
from fgdsl.compiler.schedule.predictions import predict
from fgdsl.compiler.schedule.printer import quoted
from fgdsl.compiler.schedule.reals import Reals
from fgdsl.compiler.schedule.sites import SiteSteps
from fgdsl.compiler.schedule.steps import Schedule
from fgdsl.compiler.schedule.tables import write_table
from fgdsl.compiler.schedule.ties import TieSteps
from fgdsl.errors import ModelError


def schedule(context: Context, graph: nx.MultiGraph, trimmed: set[str]) -> Schedule:
    """`trimmed` names the variables whose one definition skips the ends of an axis."""
    factors = [factor for _, factor in graph.nodes(data="factor") if factor]
    context.fitting.has_ties = any(isinstance(factor, Tie) for factor in factors)
    _check_task(context, factors)
    for dim in context.model.dims:
        context.length(dim)
    answers = outputs.Outputs(context, trimmed)
    context.curves = Curves(context)
    components = [_Component(context, own, variables, answers) for own, variables in _components(context, graph)]
    for component in components:
        component.write()
    context.curves.close(not any(region.has_flat for component in components for region in component.reals.regions))
    for node, _ in bends(context.unknowns, factors) if context.method == "messages" else ():
        context.notes += [f"{node.label} reads a curve that may give several modes, of which one is kept."] * bool(
            node.plate
        )
    result = write_fit(context, factors, answers) if context.has_fit else answers.result()[1]
    if context.unknowns.sampled:
        result = follow(context, result, answers)
    return context.steps.schedule(result, context.data.values())


def _check_task(context: Context, factors: list[Node]) -> None:
    if context.has_fit and context.request.task != "infer":
        names = ", ".join([*context.learned, *context.unknowns.gridded, *sorted(context.unknowns.parameters)])
        message = (
            f"{context.request.task} cannot run yet with {f'the parameters {names}' if names else 'gates or products'}"
        )
        raise ModelError(message, hint="Use infer, and then give the parameters' values in the data.")
    variables = [context.model.variables[name] for name in context.unknowns.latent]
    if context.request.task == "filter" and not any(dim.root.chain for v in variables for dim in v.dims):
        hint = "Use infer, or give the unknown a time axis, as in w[0] ~ ...; w[t] = w[t-1]."
        raise ModelError("filter needs a chain, and no unknown depends on an earlier step", hint=hint)
    for factor in factors if context.method == "gibbs" else ():
        is_curved = any(expr.contains(lambda part: part.op == "tangent") for expr in factor.linear)
        if is_curved or (isinstance(factor, Tie) and factor.body) or context.learned:
            message = "Gibbs sampling takes no points, and needs each factor to read each Gaussian region linearly"
            raise ModelError(message, factor.source.span, "Leave out method= to infer it by messages.")


def _components(context: Context, graph: nx.MultiGraph) -> Iterator[tuple[list[Node], list[str]]]:
    """The factors and unknowns of each connected part. Parts with no real unknown share one plan."""
    order = {node: number for number, node in enumerate(graph)}
    real, plain = [], set()
    for part in nx.connected_components(graph):
        if context.unknowns.real.isdisjoint(_variables(graph, part)):
            plain |= part
        else:
            real.append(part)
    for part in (*real, plain):
        factors = [graph.nodes[node].get("factor") for node in sorted(part, key=order.__getitem__)]
        found = _variables(graph, part) - folded_in(factors)
        yield [factor for factor in factors if factor], [name for name in context.arrays if name in found]


def _variables(graph: nx.MultiGraph, part: set[str]) -> set[str]:
    on_edges = {name for _, _, name in graph.edges(part, data="variable")}
    return on_edges | {graph.nodes[node].get("variable") for node in part}


class _Component:
    def __init__(self, context: Context, factors: list[Node], variables: list[str], answers: outputs.Outputs) -> None:
        self.context, self.factors, self.answers = context, factors, answers
        real = [name for name in variables if name in context.unknowns.real]
        discrete = [name for name in variables if name in context.unknowns.discrete]
        self.reals = Reals(context, real, factors)
        self.readers: dict[str, list[Node]] = {name: [] for name in discrete}
        for node in factors:
            for name in {name for port in node.discrete for name in port.variables if name in self.readers}:
                self.readers[name].append(node)
        leaves = {name: Leaf(context, name) for name in discrete if self._peels(name)}
        rest = [name for name in discrete if name not in leaves]
        trimmed = {node.name: node for node in factors if node.name in answers.trimmed}
        self.owners: dict[str, Leaf | DiscreteRegion] = {**leaves}
        if rest:
            self.owners |= dict.fromkeys(rest, DiscreteRegion(context, rest, trimmed))

    def _peels(self, name: str) -> bool:
        """Whether node rules alone give a discrete variable its messages."""
        nodes, task = self.readers[name], self.context.request.task
        sites = [node for node in nodes if isinstance(node, Site)]
        if (
            any(isinstance(node, Carried) for node in nodes)
            or self.context.model.variables[name].observed
            or name in self.answers.trimmed
            or len(sites) > 1
        ):
            return False
        if (
            task == "most_probable"
            or self.context.method == "ascent"
            or (task == "filter" and not all(is_whole(n, n.discrete[0]) for n in nodes))
        ):
            return False
        alone = all(len(n.discrete) == 1 and n.discrete[0].variable and not n.discrete[0].shape for n in nodes)
        return alone and all(is_whole(site, site.ports[0]) for site in sites)

    def _owner(self, node: Node) -> Leaf | DiscreteRegion | None:
        names: Sequence[str] = [name for port in node.discrete for name in port.variables if name in self.owners]
        return self.owners[names[0]] if names else None

    def write(self) -> None:
        context, reals, sites = self.context, self.reals, []
        for node in self.factors:
            owner = self._owner(node)
            if isinstance(node, Table):
                write_table(context, node, owner or Constant(context))
            elif isinstance(node, Carried):
                write_carried(context, node, reals, owner)
            elif isinstance(node, Tie):
                TieSteps(context, node, reals).write(owner or Constant(context))
            elif isinstance(node, Gaussian):
                reals.region_of(*node.linear).add_gaussian(node)
            elif isinstance(node, Potential):
                reals.region_of(node.projection).add_potential(node)
            elif isinstance(node, Site):
                sites.append(SiteSteps(context, node, reals.region_of(node.projection), owner))
        for site in sites:
            site.write_loop()
            for name in sorted(folded_in([site.node]).intersection(context.unknowns.query)):
                context.steps.heading = "Results"
                self.answers.add_piece(name, "np.s_[...]", site.blurred_marginal(name))
        for node in self.factors:
            if isinstance(node, Prediction) and context.request.task != "most_probable":
                self.answers.add_prediction(node, *predict(context, node, reals, self._owner(node)))
        for region in reals.regions:
            for name in region.variables:
                self.answers.add_real(name, region)
        for name, owner in self.owners.items():
            self.answers.add_discrete(name, owner)
        for owner in dict.fromkeys(self.owners.values()):
            owner.close()
        for region in reals.regions:
            _close(context, region)


def _close(context: Context, region: GaussianRegion) -> None:
    """The unknowns that partitions share get a factor from the other rows, and report back."""
    local = context.partitioning.local if context.partitioning and context.is_shared else region.variables
    if not (shared := [context.arrays[name] for name in region.variables if name not in local]):
        return region.close()
    context.steps.heading = "What the other partitions say"
    others = context.steps.new("others", f"sweep.shared({', '.join([quoted(shared[0]), *shared])})")
    region.parts.append(f"*{others}.parts")
    region.close()
    context.fitting.messages.append(f"({others}, ({context.plans[-1]}, {context.runs[-1]}))")
