"""The messages from an EP site to the learned inputs in its projection, its noise and its function."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from fgdsl.compiler.graph.projections import cuts, depends_on_u
from fgdsl.compiler.schedule.functions import function_of_u, parameters_of, per_row
from fgdsl.compiler.schedule.gaussian import over_plate
from fgdsl.compiler.schedule.printer import tupled
from fgdsl.compiler.semantics.expressions import ZERO, Expr, is_truth
from fgdsl.compiler.semantics.learned import inputs_in

if TYPE_CHECKING:
    from fgdsl.compiler.schedule.sites import SiteSteps


def add_gradients(site: SiteSteps) -> None:
    """The inputs in parts that send no message are left to differences of the evidence."""
    node, context = site.node, site.context
    variance = node.blur.variance if node.blur else None
    silent: list[Expr | None] = [node.observed]
    if context.curves.curves or (context.method != "messages" and node.rule == "censored"):
        silent += [node.projection, variance, node.body]
    elif context.method != "messages":
        _to_projection(site, None)
        silent += [variance, node.body]
    else:
        _to_projection(site, variance)
        has_own = not (site.other or site.has_own_rule())
        to_function = {"interval": _to_cuts, "quadrature": _to_scales}.get(node.rule) if has_own else None
        silent.append(to_function(site) if to_function else node.body)
    context.fitting.differenced |= inputs_in(*silent)


def _is_learned(site: SiteSteps, *exprs: Expr | None) -> bool:
    return not inputs_in(*exprs).isdisjoint(site.context.learned)


def _to_projection(site: SiteSteps, variance: Expr | None) -> None:
    if not _is_learned(site, site.node.projection, variance):
        return
    printer, region = replace(site.printer, traced=True), site.region
    projection, noise = over_plate(printer, site.node.projection), printer.aligned(variance or ZERO, 0)
    factor = site.steps.new(f"{site.name}_factor", f"gradients.Projection({projection}, {noise})")
    region.parts.append(f"{factor}.query")
    site.context.fitting.messages.append(f"*{factor}.messages_from({region.belief}, {region.loop}.site({site.port}))")
    if site.exact:  # the rows that are not censored are observations
        value = f"{site.exact}.reshape({tupled(site.shape)})"
        region.add_factor(site.node.name, value, projection, f"normal.variance({noise})")


def _to_cuts(site: SiteSteps) -> Expr:
    """Gives the rest of the function."""
    body, printer = site.node.body, replace(site.printer, traced=True)
    for cut in cuts(body):
        if _is_learned(site, cut):
            parts = printer.code(cut), tupled(site.shape), str(cut.rank), site.final_cavity(), site.pieces
            site.context.fitting.messages.append(f"gradients.to_cut({', '.join(parts)})")
    return _without(body, list(body.parts(lambda part: is_truth(part) and depends_on_u(part))))


def _to_scales(site: SiteSteps) -> Expr:
    """Gives the rest of the function. A parameter that moves a cut is among that rest."""
    body, printer = site.node.body, site.printer
    positive = (p for p in parameters_of(body) if p.base.op == "check" and p.base.value[0] == "positive" and not p.rank)
    scales = [part for part in positive if _is_learned(site, part) and not _is_learned(site, *cuts(body))]
    for scale in scales:
        function = function_of_u(printer, body, site.shape, site.name, scale)
        known_cuts = f", cuts={function.cuts}" * bool(function.cuts)
        tilt = f"quadrature.tilt({site.final_cavity()}, {function.arguments()}{known_cuts})"
        traced, rows = replace(printer, traced=True).code(scale), per_row(printer, scale, site.shape, "scale")
        parts = traced, tupled(site.shape), f"lambda {rows}: {tilt}"
        site.context.fitting.messages.append(f"gradients.to_scale({', '.join(parts)})")
    return _without(body, scales)


def _without(body: Expr, parts: list[Expr]) -> Expr:
    return body.replace(dict.fromkeys(parts, ZERO))
