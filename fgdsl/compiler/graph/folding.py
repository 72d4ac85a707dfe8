"""Normal variables that fold into the one site that reads them."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from fgdsl.compiler.graph.nodes import Blur, Gaussian, Node, Prediction, Site
from fgdsl.compiler.graph.unknowns import Unknowns
from fgdsl.compiler.semantics.expressions import ONE, apply, number, subscript


def fold_noise(nodes: list[Node], unknowns: Unknowns) -> list[Node]:
    """Peel each Normal variable that one site reads element by element, so that the region need not hold it."""
    readers: dict[str, list[Node]] = {}
    for node in nodes:
        for name in set().union(*(part.variables for part in node.linear)) & unknowns.real:
            readers.setdefault(name, []).append(node)
    replaced: dict[Node, Node | None] = {}
    for name, (*found,) in readers.items():
        own = [node for node in found if isinstance(node, Gaussian) and node.defines and node.source.name == name]
        rest = [node for node in found if node not in own]
        kinds = Counter(type(node) for node in rest)
        variable = unknowns.variables[name]
        if len(own) != 1 or variable.observed or variable.declared or len({node.source for node in rest}) != 1:
            continue
        if kinds[Site] == 1 and kinds[Site] + kinds[Prediction] == len(rest):
            folded = [_behind_noise(own[0], node, unknowns) for node in rest]
            if None not in folded:
                replaced |= {own[0]: None, **dict(zip(rest, folded, strict=True))}
    return [kept for node in nodes if (kept := replaced.get(node, node)) is not None]


def _behind_noise(definition: Gaussian, reader: Node, unknowns: Unknowns) -> Node | None:
    noise, elements = definition.noise, reader.linear[0]
    if noise is None or noise.args[0].rank >= 2 or unknowns.is_known(definition.mean):
        return None
    if isinstance(reader, Prediction) and not reader.projections:
        return None
    if definition.source.name in definition.mean.variables or len(reader.linear) > 1 or reader.discrete:
        return None
    for plate, target in ((definition.plate, definition.value), (reader.plate, elements)):
        if not all(index.is_whole for index in plate) or target.positions != tuple(index.expr for index in plate):
            return None
    if elements.variable != definition.source.name or elements.shape:
        return None
    renaming = dict(zip(definition.value.positions, elements.positions, strict=False))
    inner = elements.positions[len(renaming) :]
    mean, spread = (
        subscript(part.replace(renaming), *inner[len(inner) - part.rank :]) for part in (definition.mean, noise.args[0])
    )
    variance = {"var": spread, "sd": apply("^", spread, number(2)), "precision": apply("/", ONE, spread)}[noise.value]
    blur = Blur(definition.source, elements, variance)
    if isinstance(reader, Prediction):
        return replace(reader, projections=(mean,), blur=blur)
    assert isinstance(reader, Site)
    return replace(reader, projection=mean, blur=blur)
