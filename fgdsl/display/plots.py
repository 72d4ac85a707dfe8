"""Plots of results. A variable's kind and axes choose its plot."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import Array
from fgdsl.display import optional
from fgdsl.display.frames import Summary, selected, summary
from fgdsl.errors import OptionError, element
from fgdsl.files.text import PathLike, extension_among, write_bytes
from fgdsl.runtime.report import printable
from fgdsl.runtime.results import Result

FORMATS = (".png", ".svg", ".pdf")
MOST_PANELS, MOST_ROWS, MOST_SERIES, MOST_TICKS = 12, 40, 6, 8
MOST_STEPS, MOST_COLUMNS = 4000, 600  # of a band, and of a heat map, that are drawn one by one
WIDTH, HEIGHT, ROW_HEIGHT = 7.0, 2.4, 0.24  # inches
INTERVAL = "mean and 95% interval"


class Panel(NamedTuple):
    paint: Callable[[Any], None]
    height: float = HEIGHT


def plot(result: Result[Any], name: str | Iterable[str] | None = None, ax: Any = None) -> Any:
    """The Axes of one panel, or else an array of them. The name "history" gives the trace of a fit."""
    panels = _panels(result, name, apart=ax is None)
    if ax is None:
        return _painted(optional("matplotlib.pyplot", "a plot").figure(), panels)
    if len(panels) > 1:
        raise OptionError(f"this takes {len(panels)} panels, and ax is one; name one variable")
    panels[0].paint(ax)
    return ax


def save(result: Result[Any], path: PathLike) -> None:
    extension, content = extension_among(FORMATS, path), io.BytesIO()
    figure = optional("matplotlib.figure", "a plot").Figure()
    _painted(figure, _panels(result, None))
    figure.savefig(content, format=extension[1:], dpi=120)
    write_bytes(path, content.getvalue())


def _painted(figure: Any, panels: list[Panel]) -> Any:
    if len(panels) > MOST_PANELS:
        figure.suptitle(f"the first {MOST_PANELS} of {len(panels)} panels")
    heights = [panel.height for panel in panels[:MOST_PANELS]]
    figure.set(size_inches=(WIDTH, sum(heights)), layout_engine="constrained")
    figure.get_layout_engine().set(h_pad=0.08)
    axes = figure.subplots(len(heights), height_ratios=[height - 0.7 for height in heights])
    for ax, panel in zip(np.atleast_1d(axes), panels, strict=False):
        ax.spines[["top", "right"]].set_visible(False)
        panel.paint(ax)
    return axes


def _panels(result: Result[Any], names: str | Iterable[str] | None, apart: bool = True) -> list[Panel]:
    if isinstance(names, str) and names == "history" and names not in result:
        if not result.history:
            raise OptionError("this result has no history, since nothing was fitted")
        return [Panel(partial(_trace, result.history))]
    found = [summary(result, name) for name in selected(result, names)]
    found = [each for each in found if all(each.axes.values())]
    scalars = [each for each in found if not each.axes and not _is_word(each)]
    reals, discrete = ([each for each in scalars if (each.states is None) == real] for real in (True, False))
    panels = [_intervals(reals[n : n + MOST_ROWS]) for n in range(0, len(reals), MOST_ROWS)]
    panels += [_bars(discrete[n : n + MOST_ROWS // 2]) for n in range(0, len(discrete), MOST_ROWS // 2)]
    chains = {axis for axis, extent in result.lengths.items() if extent.chain}
    for each in (each for each in found if each.axes or _is_word(each)):
        time = next((n for n, axis in enumerate(each.axes) if axis.rstrip("_") in chains), None)
        is_state_vector = time == 0 and len(each.axes) == 2 and getattr(result.get(each.name), "vector", False)
        panels += [_panel(part, time) for part in (_components(each) if apart and is_state_vector else [each])]
    if names is None and len(result.history) > 1:
        panels.append(Panel(partial(_trace, result.history)))
    if not panels:
        raise OptionError("there is nothing to plot")
    return panels


def _is_word(each: Summary) -> bool:
    return "value" in each.statistics and each.statistics["value"].dtype.kind not in "iuf"


def _components(each: Summary) -> list[Summary]:
    """A short vector's, which may differ in scale too much to share a panel."""
    (time, steps), (_, labels) = each.axes.items()
    if len(labels) > MOST_SERIES:
        return [each]
    return [
        Summary(element(each.name, (time, label)), {time: steps}, {k: v[:, n] for k, v in each.statistics.items()})
        for n, label in enumerate(labels)
    ]


def _panel(each: Summary, time: int | None) -> Panel:
    count = math.prod(map(len, each.axes.values()))
    if _is_word(each):  # most probable states are certain ones
        states, codes = np.unique(each.statistics["value"], return_inverse=True)
        each = Summary(each.name, each.axes, {"probability": np.eye(len(states))[codes]}, states.tolist())
    if each.states is not None:
        if not each.axes:
            return _bars([each])
        if len(each.axes) == 2 and len(each.states) == 2 and count > MOST_ROWS:
            caption = f"P({each.name} = {each.states[1]})"
            return Panel(
                partial(_map, each.name, each.statistics["probability"][..., 1], [*each.axes.items()], caption)
            )
        along = next(iter(each.axes.items())) if len(each.axes) == 1 else (", ".join(each.axes), _places(each))
        probabilities = each.statistics["probability"].reshape(count, -1).T
        if time is None and count <= MOST_ROWS and isinstance(along[1][0], str):
            paint = partial(_map, each.name, probabilities.T, [along, ("state", each.states)], "probability")
            return Panel(paint, 1.4 + ROW_HEIGHT * count)
        return Panel(partial(_map, each.name, probabilities, [("state", each.states), along], "probability"))
    if time is not None:
        return Panel(partial(_bands, each, time))
    if count <= MOST_ROWS:
        return _intervals([each])
    if len(each.axes) == 2 and min(map(len, each.axes.values())) > 1:
        caption = "mean" if "mean" in each.statistics else "value"
        return Panel(partial(_map, each.name, _ends(each)[1], [*each.axes.items()], caption), 3.5)
    return Panel(partial(_many, each))


def _ends(each: Summary) -> Array:
    """The lower ends, the centres and the upper ends."""
    keys = ("lower", "mean", "upper") if "mean" in each.statistics else ("value",) * 3
    return np.array([each.statistics[key] for key in keys], dtype=float)


def _caption(each: Summary) -> str:
    return INTERVAL if "mean" in each.statistics else "best value"


def _literal(label: object) -> str:
    """Matplotlib reads formulas between dollar signs."""
    text = printable(label)
    return (text if len(text) <= 40 else f"{text[:39]}…").replace("$", r"\$")


def _places(each: Summary) -> list[str]:
    return [", ".join(map(str, place)) for place in product(*each.axes.values())]


def _rows(ax: Any, labels: Sequence[str]) -> None:
    ax.set_yticks(range(len(labels)), list(map(_literal, labels)))
    ax.set_ylim(len(labels) - 0.4, -0.6)


def _intervals(found: Sequence[Summary]) -> Panel:
    labels = [element(each.name, place) for each in found for place in product(*each.axes.values())]
    lower, centre, upper = np.concatenate([_ends(each).reshape(3, -1) for each in found], axis=1)

    def paint(ax: Any) -> None:
        bounded = np.isfinite(upper - lower)
        ax.hlines(np.flatnonzero(bounded), lower[bounded], upper[bounded])
        ax.plot(centre[bounded], np.flatnonzero(bounded), "o", markersize=5)
        if lower[bounded].min(initial=0) < 0 < upper[bounded].max(initial=0):
            ax.axvline(0, color="0.75", linewidth=1, zorder=0)
        _rows(ax, [label + " (unbounded)" * (not known) for label, known in zip(labels, bounded, strict=True)])
        ax.set_xlabel(_caption(found[0]))

    return Panel(paint, 1 + ROW_HEIGHT * len(labels))


def _bars(found: Sequence[Summary]) -> Panel:
    """One bar for a variable of two states; for another, its likeliest states."""
    bars = []
    for each in found:
        states, probabilities = each.states or [], each.statistics["probability"]
        likeliest = sorted(np.argsort(-probabilities, kind="stable")[: max(MOST_ROWS // len(found), 3)])
        bars += [(f"{each.name} = {states[k]}", probabilities[k]) for k in ([1] if states == [0, 1] else likeliest)]

    def paint(ax: Any) -> None:
        ax.bar_label(ax.barh(range(len(bars)), [share for _, share in bars], 0.6), fmt="%.3f", padding=3)
        _rows(ax, [label for label, _ in bars])
        ax.set(xlim=(0, 1.1), xlabel="probability")

    return Panel(paint, 1 + ROW_HEIGHT * len(bars))


def _bands(each: Summary, time: int, ax: Any) -> None:
    (axis, steps), ends = list(each.axes.items())[time], np.moveaxis(_ends(each), time + 1, -1)
    places = product(*([axis] if name == axis else labels for name, labels in each.axes.items()))
    series = ends.reshape(3, -1, len(steps)).swapaxes(0, 1)
    worded, whole = isinstance(steps[0], str), any(values.dtype.kind == "i" for values in each.statistics.values())
    ax.yaxis.get_major_locator().set_params(integer=whole)
    x, starts = np.array(range(len(steps)) if worded else steps), np.arange(0, len(steps), 1 + len(steps) // MOST_STEPS)
    for place, (lower, centre, upper) in islice(zip(places, series, strict=True), MOST_SERIES):
        shown = np.where(np.isfinite(upper - lower), centre, np.nan)
        style = "steps-mid" if whole else "default"
        (line,) = ax.plot(x, shown, linewidth=1.2, drawstyle=style, label=_literal(element(each.name, place)))
        envelope = np.minimum.reduceat(lower, starts), np.maximum.reduceat(upper, starts)
        ax.fill_between(
            x[starts], *envelope, color=line.get_color(), alpha=0.25 if len(series) < 3 else 0.1, linewidth=0
        )
    if len(series) > 1:
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    if worded:
        _ticks(ax.xaxis, steps)
    elif not hasattr(steps[0], "year"):
        ax.xaxis.get_major_locator().set_params(integer=True)
    else:
        ax.xaxis.set_major_formatter(
            optional("matplotlib.dates", "a plot").ConciseDateFormatter(ax.xaxis.major.locator)
        )
    part = f" (the first {MOST_SERIES} of {len(series)})" * (len(series) > MOST_SERIES)
    ax.set(xlabel=_literal(axis), title=f"{_literal(each.name)}: {_caption(each)}{part}")


def _many(each: Summary, ax: Any) -> None:
    """Too many to name: in their own order, or ranked if they have labels."""
    ends, labels = _ends(each).reshape(3, -1), next(iter(each.axes.values()))
    ranked = isinstance(labels[0], str)
    lower, centre, upper = ends[:, np.argsort(ends[1])] if ranked else ends
    x = np.array(labels) if len(each.axes) == 1 and not ranked else np.arange(len(centre))
    ax.vlines(x, lower, upper, alpha=0.35, linewidth=1, rasterized=len(x) > MOST_STEPS)
    ax.plot(x, centre, ".", markersize=3, rasterized=len(x) > MOST_STEPS)
    ax.set(
        xlabel=_literal(", ".join(each.axes)) + ", ranked" * ranked, title=f"{_literal(each.name)}: {_caption(each)}"
    )


def _map(name: str, values: Array, axes: Sequence[tuple[str, Sequence[Any]]], caption: str, ax: Any) -> None:
    colours = {"cmap": "viridis"} if caption in ("mean", "value") else {"cmap": "Blues", "vmin": 0, "vmax": 1}
    rows, columns = values.shape
    starts = np.arange(0, columns, 1 + columns // MOST_COLUMNS)  # neighbours that share a pixel are averaged
    means = np.add.reduceat(values, starts, axis=1) / np.diff(starts, append=columns)
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    image = ax.imshow(means, aspect="auto", interpolation="nearest", extent=extent, **colours)
    ax.figure.colorbar(image, cax=ax.inset_axes([1.02, 0, 0.025, 1]), label=_literal(caption))
    for axis, (label, labels) in zip((ax.yaxis, ax.xaxis), axes, strict=True):
        axis.set_label_text(_literal(label))
        _ticks(axis, labels)
    ax.set_title(_literal(name))


def _ticks(axis: Any, labels: Sequence[Any]) -> None:
    locator = optional("matplotlib.ticker", "a plot").MaxNLocator(MOST_TICKS, integer=True, steps=[1, 2, 5, 10])
    spread = [int(n) for n in locator.tick_values(0, len(labels)) if 0 <= n < len(labels)]
    room = axis.axes.bbox.height / axis.figure.dpi / (ROW_HEIGHT * 0.6) if axis.axis_name == "y" else 1.5 * MOST_TICKS
    places = range(len(labels)) if len(labels) <= room else spread
    texts = [_literal(labels[n]) for n in places]
    crowded = axis.axis_name == "x" and sum(map(len, texts)) > 50
    axis.set_ticks(places, texts, **{"rotation": 30, "ha": "right"} if crowded else {})


def _trace(history: Sequence[float], ax: Any) -> None:
    ax.plot(history, marker="o" if len(history) <= MOST_ROWS else "", markersize=4)
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.ticklabel_format(useOffset=False)
    ax.set(xlabel="iteration", ylabel="log evidence", title="convergence")
