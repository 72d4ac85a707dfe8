"""A model in four notations, laid out by the Graphviz that comes inside pygraphviz."""

from __future__ import annotations

import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from itertools import combinations
from typing import Any, NamedTuple

import pygraphviz

from fgdsl.compiler.driver import Compiled
from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.syntax.tree import Call, Name, Subscript
from fgdsl.display.numbering import Message, messages
from fgdsl.display.sketch import Argument, Factor, Plate, Sketch, Variable, text
from fgdsl.errors import OptionError
from fgdsl.files.text import PathLike, extension_among, write_bytes
from fgdsl.runtime.report import printable

FORMATS = (".svg", ".png", ".pdf", ".dot")
ONCE, REPEATED, GREY = "#1f5fa8", "#b8431f", "#666666"
_CLAMP = "■"
_SHAPES: dict[str, dict[str, Any]] = {
    "factor": {"shape": "box", "margin": "0.1,0.06"},
    "equality": {"shape": "square", "width": 0.28, "height": 0.28, "fixedsize": True},
    "variable": {"shape": "ellipse", "width": 0.5, "height": 0.5, "margin": 0.03},
    "text": {"shape": "plain", "width": 0, "height": 0},
    "end": {"shape": "point", "style": "invis"},
}


class Picture(str):
    """The text of an SVG file, which a notebook shows as a picture."""

    def _repr_svg_(self) -> str:
        return str(self)


def draw(
    names: Names, path: PathLike | None = None, style: str = "forney", compiled: Compiled | None = None
) -> Picture | None:
    """Write the picture to `path`, or else return it. `compiled` adds what is observed, and the schedule."""
    styles = {"forney": _forney, "bipartite": _bipartite, "bayes": _bayes, "mrf": _mrf}
    if style not in styles:
        raise OptionError(f"style is one of {', '.join(styles)}, not {style!r}")
    extension = ".svg" if path is None else extension_among(FORMATS, path)
    canvas = _Canvas(Sketch(names), compiled)
    styles[style](canvas)
    if extension == ".png":
        canvas.graph.graph_attr.update(dpi=144, size="60,60")  # only a picture larger than this is scaled down
    content = canvas.graph.string().encode() if extension == ".dot" else _rendered(canvas.graph, extension[1:])
    if path is None:
        return Picture(content.decode())
    write_bytes(path, content)
    return None


def _rendered(graph: Any, kind: str) -> bytes:
    """Quietly: the bundled Fontconfig warns of every line in the system's settings that is newer than itself."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        return graph.draw(format=kind, prog="dot")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _marked(words: str, width: int = 26) -> str:
    """Wrapped and escaped. A product or a subscript stays on one line."""
    words = re.sub(r" \* |\[[^][]{1,16}\]", lambda match: match[0].replace(" ", "\0"), printable(words))
    lines = textwrap.wrap(words, width, break_long_words=False, break_on_hyphens=False, max_lines=8, placeholder=" ...")
    lines = [line.replace("\0", " ") for line in lines]
    return "<br/>".join(escape(line, quote=False).replace("\\", "\\\\") for line in lines)


def _small(words: str) -> str:
    return f'<font point-size="9" color="{GREY}">{_marked(words)}</font>'


def _table(rows: Iterable[str], spacing: int = 1) -> str:
    return f'<table border="0" cellspacing="{spacing}" cellpadding="0">{"".join(f"<tr>{r}</tr>" for r in rows)}</table>'


def _coloured(message: Message, words: object, size: int = 10) -> str:
    return f'<font point-size="{size}" color="{REPEATED if message.repeated else ONCE}">{words}</font>'


def _circled(message: Message) -> str:
    ring = f'border="1" style="rounded" color="{REPEATED if message.repeated else ONCE}" width="19" height="19"'
    return f'<td {ring} fixedsize="{message.number < 100}">{_coloured(message, message.number)}</td>'


class _Canvas:
    """Edges run from left to right, as the model's statements do."""

    def __init__(self, sketch: Sketch, compiled: Compiled | None) -> None:
        self.sketch = sketch
        self.observed = {v.name for v in compiled.model.variables.values() if v.observed} if compiled else set()
        self.messages = list(messages(compiled, sketch.factors)) if compiled else []
        self.graph = pygraphviz.AGraph(directed=True, strict=False, rankdir="LR", nodesep=0.22, ranksep=0.3, pad=0.1)
        self.graph.graph_attr.update(fontname="Helvetica", fontsize=11)
        self.graph.node_attr.update(fontname="Helvetica", fontsize=12)
        self.graph.edge_attr.update(fontname="Helvetica", fontsize=11, dir="none", arrowsize=0.7)
        self._uses = Counter(index for factor in sketch.factors for index in factor.plate)
        self._plates: dict[tuple[str, ...], Any] = {(): self.graph}
        self._count = 0

    def node(self, kind: str, label: str, plate: Plate, **style: Any) -> str:
        """Plates can only nest, so an index that crosses another is drawn once within it, and once outside."""
        indices = tuple(sorted(plate, key=lambda index: (-self._uses[index], index)))
        for depth, index in enumerate(indices):
            if indices[: depth + 1] not in self._plates:
                self._plates[indices[: depth + 1]] = self._plates[indices[:depth]].add_subgraph(
                    name=f"cluster{len(self._plates)}",
                    label=f"<each {_marked(index)}>",
                    **{"style": "rounded", "color": "#999999", "fontcolor": GREY, "labelloc": "b", "labeljust": "r"},
                )
        self._count += 1
        self._plates[indices].add_node(f"n{self._count}", label=f"<{label or ' '}>", **_SHAPES[kind] | style)
        return f"n{self._count}"

    def edge(self, tail: str, head: str, label: str = "", carried: Sequence[Message] = (), **style: Any) -> None:
        rows = [
            _table([f"{_circled(m)}<td align='left'>{_coloured(m, '→' if m.forward else '←', 14)}</td>"], 2)
            for m in carried
        ] + [f" {_marked(label)} "] * bool(label)
        if rows:
            style["label"] = f"<{_table(f'<td>{row}</td>' for row in rows)}>"
        self.graph.add_edge(tail, head, **style)

    def clamp(self, label: str, node: str, plate: Plate) -> None:
        """A known value, as the solid box of Forney's notation."""
        self.edge(self.node("text", f"{_marked(label)} {_CLAMP}", plate), node, tailport="e")

    def sent(self, factor: Factor) -> list[Message]:
        """On the edge of the variable that the factor defines."""
        return [message for message in self.messages if message.factor is factor and message.on_target]

    def read(self, factor: Factor, *variables: Variable) -> list[Message]:
        return [m for m in self.messages if m.factor is factor and any(v.name in m.parents for v in variables)]

    def add_legend(self) -> None:
        rows = [
            f'{_circled(message)}<td align="left">{_coloured(message, _marked(message.legend, 100))}</td>'
            for message in self.messages
        ]
        if looped := next((message for message in self.messages if message.repeated), None):
            rows.append(
                f'<td></td><td align="left">{_coloured(looped, "Steps in red are repeated until they settle.")}</td>'
            )
        if rows:
            self.graph.graph_attr.update(label=f"<{_table(rows, spacing=4)}>", labelloc="b", labeljust="l")

    def circles(self) -> dict[Variable, str]:
        """A circle for each variable: shaded if it is observed, and double if it is deterministic."""
        certain = {factor.target for factor in self.sketch.factors if factor.statement.kind == "="}
        nodes = {
            variable: self.node(
                "variable",
                _marked(variable.label),
                variable.plate,
                style="filled,dashed" if variable.is_past else "filled",
                fillcolor="#d0d0d0" if variable.name in self.observed else "white",
                peripheries=1 + (variable in certain),
            )
            for variable in self.sketch.variables
        }
        for starts, pasts, _ in self.sketch.chains():
            for start in starts:
                for past in pasts:
                    self.edge(nodes[start], nodes[past], style="dotted", penwidth=1.5, minlen=2)
        return nodes


def _spelled(argument: Argument) -> str:
    named = argument.name in ("var", "sd", "precision", "shape", "rate", "df", "scale")
    return f"{argument.name}=" * named + text(argument.value)


def _caption(factor: Factor, shown: Sequence[Argument]) -> str:
    """The distribution above these arguments, or the expression of another statement."""
    kind = factor.statement.kind
    if kind == "=":
        return _marked(text(shown[0].value))
    return _marked(kind) + "".join(f"<br/>{_small(', '.join(map(_spelled, shown)))}" for _ in shown[:1])


class _Port(NamedTuple):
    node: str
    plate: Plate
    label: str
    carried: Sequence[Message] = ()


def _forney(canvas: _Canvas) -> None:
    """Factors are boxes, variables are edges, and a variable branches at an equality node."""
    sketch = canvas.sketch
    sources: dict[Variable, list[_Port]] = {variable: [] for variable in sketch.variables}
    readers: dict[Variable, list[_Port]] = {variable: [] for variable in sketch.variables}
    for factor in sketch.factors:
        plate, is_draw = factor.plate, factor.target is not None and factor.statement.kind != "="
        functions = [a for a in factor.arguments if is_draw and a.variables and isinstance(a.value, Call)]
        bare = [a for a in factor.arguments if is_draw and isinstance(a.value, Name | Subscript)]
        bare = [a for a in bare if _spelled(a) in (*a.inputs, *(label for _, label in a.variables))]
        box = canvas.node("factor", _caption(factor, [a for a in factor.arguments if a not in functions + bare]), plate)
        if factor.target:
            sources[factor.target].append(_Port(box, plate, factor.target.label, canvas.sent(factor)))
        for argument in factor.arguments:
            node = box
            if argument in functions:
                node = canvas.node("factor", _marked(text(argument.value)), plate)
                carried = canvas.read(factor, *(variable for variable, _ in argument.variables))
                canvas.edge(node, box, argument.name * (_spelled(argument) != text(argument.value)), carried, weight=4)
            for name in argument.inputs:
                canvas.clamp(name, node, plate)
            for variable, label in argument.variables:
                port = _Port(node, plate, label, canvas.read(factor, variable) if node == box else ())
                readers[variable] += [port] * (port not in readers[variable])
    for starts, pasts, steps in sketch.chains():
        if steps and steps[0].name not in canvas.observed:
            plate = Plate.intersection(*(part.plate for part in starts + steps)) if starts else Plate()
            before, after = canvas.node("text", " ··· ", plate), canvas.node("text", " ··· ", plate)
            for ports, parts, node in (readers, starts, before), (sources, pasts, before), (readers, steps, after):
                for part in parts:
                    ports[part].append(_Port(node, part.plate, part.label))
    for variable in sketch.variables:
        _join(canvas, variable, sources[variable], readers[variable])
    canvas.add_legend()


def _join(canvas: _Canvas, variable: Variable, sources: list[_Port], readers: list[_Port]) -> None:
    label, plate = variable.label, variable.plate
    plain = all(port.plate == plate and port.label == label for port in readers)
    if variable.name in canvas.observed:
        for port in sources:
            clamp = canvas.node("text", f"{_CLAMP} {_marked(label)}", plate)
            canvas.edge(port.node, clamp, "", port.carried, headport="w", weight=4)
        for port in readers:
            canvas.clamp(port.label, port.node, port.plate)
    elif plain and len(sources) <= 1 and len(readers) <= 1:
        ends = [ports[0] if ports else _Port(canvas.node("end", "", plate), plate, "") for ports in (sources, readers)]
        canvas.edge(ends[0].node, ends[1].node, label, [*ends[0].carried, *ends[1].carried], weight=4)
    else:
        equality = canvas.node("equality", "=", plate)
        for port in sources:
            canvas.edge(port.node, equality, label, port.carried, weight=4)
        for port in readers:
            canvas.edge(equality, port.node, port.label * (port.label != label or not sources), port.carried)


def _bipartite(canvas: _Canvas) -> None:
    """Factors are boxes, and variables are circles."""
    circles = canvas.circles()
    for factor in canvas.sketch.factors:
        box = canvas.node("factor", _caption(factor, factor.arguments), factor.plate)
        for variable, label in factor.parents:
            canvas.edge(circles[variable], box, label * (label != variable.label), canvas.read(factor, variable))
        if factor.target:
            canvas.edge(box, circles[factor.target], "", canvas.sent(factor), weight=4)
    canvas.add_legend()


def _bayes(canvas: _Canvas) -> None:
    """An arrow leads to each variable from what it depends on. A constraint or factor is a child that is observed."""
    circles = canvas.circles()
    for factor in canvas.sketch.factors:
        if factor.target:
            child = circles[factor.target]
        else:
            caption = _caption(factor, factor.arguments)
            child = canvas.node("factor", caption, factor.plate, style="filled,rounded", fillcolor="#d0d0d0")
        for variable, label in factor.parents:
            canvas.edge(circles[variable], child, label * (label != variable.label), dir="forward", weight=4)
        for name in factor.inputs:
            known = canvas.node("text", f"{_marked(name)} {_CLAMP}", factor.plate if "[" in name else Plate())
            canvas.edge(known, child, dir="forward", tailport="e")


def _mrf(canvas: _Canvas) -> None:
    """Variables are joined if a factor holds both. A loop joins elements of one variable."""
    circles, joined, loops = canvas.circles(), set(), []
    for factor in canvas.sketch.factors:
        members = [variable for variable, _ in factor.parents] + ([factor.target] if factor.target else [])
        pairs = list(combinations(members, 2))
        pooled = [a for a in factor.arguments if any(f in text(a.value) for f in ("sum(", "xor("))]
        pairs += [(v, v) for a in pooled for v, label in a.variables if v.plate and label != v.label]
        for one, other in pairs:
            if frozenset((one, other)) not in joined:
                joined.add(frozenset((one, other)))
                canvas.edge(circles[one], circles[other])
                if one is other:
                    read = " and ".join(label for variable, label in factor.parents if variable is one)
                    loops.append(_marked(f"The loop joins the elements {read}.", 40))
    if loops:
        canvas.graph.graph_attr.update(label=f"<{'<br/>'.join(loops)}>", labelloc="b")
