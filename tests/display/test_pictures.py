import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pygraphviz
import pytest
from matplotlib.figure import Figure
from pygments.lexers import get_lexer_by_name
from pygments.token import Name, Text

import fgdsl
from fgdsl.display import plots
from fgdsl.display.sketch import text

MODELS = Path(__file__).parents[2] / "models"
CHAIN = "x[0] ~ Normal(0, var=1); x[t] ~ Normal(x[t-1], var=1); y[t] ~ Normal(x[t], var=1)"


def edges(model, folder, **options):
    """The words on each edge, by the words in its two nodes."""

    def words(part):
        return " ".join(re.sub(r"<[^<>]*>", " ", part.attr.get("label") or "").strip("<>").split())

    model.draw(folder / "graph.dot", **options)
    graph = pygraphviz.AGraph(str(folder / "graph.dot"))
    return {(words(edge[0]), words(edge[1])): words(edge) for edge in graph.edges()}


@pytest.mark.parametrize("style", ["forney", "bipartite", "bayes", "mrf"])
def test_every_model_is_drawn_without_data(style):
    for path in MODELS.glob("*.fg"):
        model = fgdsl.load(path)
        shown = " ".join(ElementTree.fromstring(model.draw(style=style)).itertext())
        assert set(model._names.definitions) <= set(re.findall(r"\w+", shown)), path.name


def test_the_schedule_is_on_the_edges(tmp_path):
    model, data = fgdsl.load(MODELS / "corrupted_labels.fg"), {"x": np.eye(2), "y": [0, 1], "alpha": 0.1, "S": 1}
    line = {step.names[0]: n for n, step in enumerate(model.compile(data).schedule, 1) if step.names}
    found = edges(model, tmp_path, data=data)
    assert found["dot(x[i], beta)", "Probit"] == f"{line['z_cavity']} → {line['z_tilted']} ←"
    assert found["Probit", "Flip"] == f"{line['z_forward']} → {line['z_from_y']} ← z[i]"
    assert ("Flip", "■ y[i]") in found


def test_a_markov_field_marries_parents(tmp_path):
    model = fgdsl.parse("a ~ Bernoulli(0.5); b ~ Bernoulli(0.5); c = a and b")
    assert edges(model, tmp_path, style="bayes").keys() == {("a", "c"), ("b", "c")}
    assert edges(model, tmp_path, style="mrf").keys() == {("a", "b"), ("a", "c"), ("b", "c")}


def test_a_chain_shows_one_step(tmp_path):
    assert edges(fgdsl.parse(CHAIN), tmp_path, style="bayes").keys() == {
        ("x[0]", "x[t-1]"),
        ("x[t-1]", "x[t]"),
        ("x[t]", "y[t]"),
    }


@pytest.mark.parametrize("written", ["a - (b - c)", "(a^b)^c", "-(a + b) * c", "not (a or b)", "(a > b) == c", "a^b^c"])
def test_expressions_keep_their_brackets(written):
    assert text(fgdsl.parse(f"y = {written}")._names.statements[0].arguments["value"]) == written


def test_text_is_drawn_as_it_stands():
    picture = fgdsl.parse(r'a ~ Bernoulli(0.5); b = a and s == "<i>&\N"').draw()
    assert r'"<i>&\N"' in "".join(ElementTree.fromstring(picture).itertext())


def test_bad_requests_are_refused(tmp_path):
    model = fgdsl.parse(CHAIN)
    for options in {"style": "uml"}, {"path": tmp_path / "graph.jpeg"}, {"path": tmp_path / "absent" / "graph.svg"}:
        with pytest.raises(fgdsl.OptionError):
            model.draw(**options)
    for name in "z", "history":
        with pytest.raises(fgdsl.OptionError):
            model.infer({"y": [1, 2]}).plot(name)


def test_a_band_is_the_interval():
    post = fgdsl.parse(CHAIN).infer({"y": [1, 3, 2], "t": [2001, 2002, 2003]})
    ax = post.plot("x", Figure().subplots())
    assert ax.lines[0].get_xydata() == pytest.approx(np.column_stack([[2001, 2002, 2003], post["x"].mean]))
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == set(np.ravel(post["x"].interval()))


def test_intervals_are_named_and_states_are_mapped():
    model = fgdsl.parse("a[j] ~ Normal(m[j], var=1); up[j] = a[j] > 0")
    post = model.infer({"m": {"$^$": 1, "b": -1}})
    ax = post.plot("a", Figure().subplots())
    ax.figure.draw_without_rendering()
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"a[\$^\$]", "a[b]"]
    assert ax.lines[0].get_xdata() == pytest.approx([1, -1])
    assert np.array_equal(post.plot("up", Figure().subplots()).images[0].get_array(), post["up"].probs)


@pytest.mark.parametrize("task", ["infer", "most_probable"])
def test_every_kind_of_panel_is_saved(task, tmp_path):
    model = fgdsl.parse("""
        index i < 50; index j < 2; index t < 5
        a ~ Normal(0, var=1); b[i] ~ Normal(0, var=1); c[i, j] ~ Normal(0, var=1)
        x[0] ~ Normal(zeros(2), var=1); x[t] ~ Normal(x[t-1], var=1)
        d ~ Bernoulli(0.3); e[i, j] ~ Bernoulli(0.3); f[j] in {"p", "q", "r"}
    """)
    plots.save(getattr(model, task)(), tmp_path / "all.svg")
    assert (tmp_path / "all.svg").read_text("utf-8").count('id="axes_') >= 8


def test_the_lexer_knows_every_model():
    tokens = [token for path in MODELS.glob("*.fg") for token in get_lexer_by_name("fg").get_tokens(path.read_text())]
    assert (Name.Class, "Probit") in tokens
    assert [word for kind, word in tokens if kind is Text] == []
