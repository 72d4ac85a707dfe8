"""Normal variables that fold into the one site that reads them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fgdsl.compiler.graph.nodes import Blur, Gaussian, Node, Prediction, Share, Site
from fgdsl.compiler.graph.projections import linear_in, times, variance_of
from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.semantics.expressions import Expr, add_up, apply, number, subscript


class Term(NamedTuple):
    """The elements of a Normal variable that a site reads, with their moments in the site's indices."""

    definition: Gaussian
    elements: Expr
    mean: Expr
    variance: Expr


def fold_noise(nodes: list[Node], unknowns: Unknowns) -> list[Node]:
    """Peel each Normal variable that one site reads element by element, so that the region need not hold it."""
    readers: dict[str, list[Node]] = {}
    for node in nodes:
        for name in set().union(*(part.variables for part in node.linear)) & unknowns.real:
            readers.setdefault(name, []).append(node)
    replaced: dict[Node, Node | None] = {}
    for site in (node for node in nodes if isinstance(node, Site)):
        found = _folded(site, readers, unknowns)
        replaced |= found if replaced.keys().isdisjoint(found) else {}
    return [kept for node in nodes if (kept := replaced.get(node, node)) is not None]


def _folded(site: Site, readers: dict[str, list[Node]], unknowns: Unknowns) -> dict[Node, Node | None]:
    names = sorted(site.projection.variables & unknowns.real - unknowns.lasting)
    alike = {node for name in names for node in readers[name] if _shares_projection(node, site, unknowns)}
    projection, terms, variances, shares = site.projection, [], [], {}
    for name in names:
        term = _term(name, [node for node in readers[name] if node is not site and node not in alike], site, unknowns)
        if not (term and (split := linear_in(projection, term.elements)) and unknowns.is_known(split[1])):
            continue
        (rest, scale), is_whole = split, term.elements == site.projection
        if name in unknowns.query and not is_whole and (site.rule == "censored" or not unknowns.is_known(term.mean)):
            continue
        if not unknowns.is_known(inner := apply("+", rest, times(scale, term.mean))):
            projection, shares[name] = inner, None if is_whole else Share(scale, term.mean, term.variance)
            variances.append(times(apply("^", scale, number(2)), term.variance))
            terms.append(term)
    if not terms:
        return {}
    shares |= {node.name: None for node in alike if node.source is not site.source}
    blur = Blur(terms[0].definition.source, add_up(variances), shares)
    gaps: dict[Node, Node | None] = {
        node: replace(node, projections=(projection,), blur=blur) for node in alike if isinstance(node, Prediction)
    }
    gone = [term.definition for term in terms] + [node for node in alike if node.source is not site.source]
    return {site: replace(site, projection=projection, blur=blur), **gaps, **dict.fromkeys(gone)}


def _shares_projection(node: Node, site: Site, unknowns: Unknowns) -> bool:
    """Whether it predicts the site's missing values, or only names the site's projection."""
    if not isinstance(node, Prediction) or node.linear != site.linear:
        return False
    if node.source is site.source:
        return bool(node.projections)
    is_name = node.rule == "gaussian" and node.law.value == "Certain" and not unknowns.variables[node.name].observed
    return is_name and node.plate == site.plate and _is_plain(node, node.target) and not node.target.shape


def _is_plain(node: Node, elements: Expr) -> bool:
    return all(index.is_whole for index in node.plate) and elements.positions == tuple(i.expr for i in node.plate)


def _term(name: str, others: list[Node], site: Site, unknowns: Unknowns) -> Term | None:
    """`others` are the nodes that read the variable, besides the site."""
    variable, read = unknowns.variables[name], set(site.projection.parts(lambda part: part.variable == name))
    match others, list(read):
        case [Gaussian(defines=True, noise=Expr() as noise) as own], [elements] if own.source.name == name:
            pass
        case _:
            return None
    if variable.observed or variable.declared or noise.args[0].rank >= 2 or name in own.mean.variables:
        return None
    if elements.shape or not (_is_plain(own, own.value) and _is_plain(site, elements)):
        return None
    if unknowns.is_known(own.mean) and not site.plate:  # a lone weight, which a later run would carry
        return None
    renaming = dict(zip(own.value.positions, elements.positions, strict=False))
    inner = elements.positions[len(renaming) :]
    moments = (subscript(e.replace(renaming), *inner[len(inner) - e.rank :]) for e in (own.mean, variance_of(noise)))
    return Term(own, elements, *moments)
