import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import fgdsl
from fgdsl.display import export

SITES = "a[j] ~ Normal(0, var=1); y[i] ~ Normal(a[site[i]], var=1)"
DATA = {"site": ["=1+1", "<b>$x$", "=1+1"], "y": [1.0, -4.0, 2.0]}
WEATHER = 'w[state] in {"dry", "wet"}; w[state] ~ Categorical(p[state])'
CHANCES = {"p": {"Ohio": [0.2, 0.8], "Utah": [0.9, 0.1]}}


def test_a_frame_has_labels_and_intervals():
    row = fgdsl.parse(SITES).infer(DATA).to_frame(level=0.5).set_index("j").loc["=1+1"]
    expected = [1, 3**-0.5, *stats.norm(1, 3**-0.5).interval(0.5)]
    assert row[["mean", "sd", "lower", "upper"]].tolist() == pytest.approx(expected)


def test_states_have_rows_and_an_axis_yields_its_name():
    frame = fgdsl.parse(WEATHER).infer(CHANCES).to_frame()
    assert frame.columns.tolist() == ["variable", "state_", "state", "probability"]
    assert frame.set_index(["state_", "state"])["probability"]["Utah", "wet"] == pytest.approx(0.1)


def test_most_probable_values_have_labels():
    frame = fgdsl.parse(WEATHER).most_probable(CHANCES).to_frame()
    assert frame.to_numpy().tolist() == [["w", "Ohio", "wet"], ["w", "Utah", "dry"]]


def test_positions_stay_whole_beside_scalars_and_learned_inputs():
    model = fgdsl.parse("m ~ Normal(0, var=v); x[k] ~ Normal(m, var=1); y[k] ~ Normal(x[k], var=1)")
    frame = model.infer({"y": [3, 3], "v": 1}, learn="v").to_frame()
    assert (frame["variable"].tolist(), str(frame["k"].dtype)) == (["m", "x", "x", "v"], "Int64")
    assert frame["value"].iloc[-1] == pytest.approx(8, rel=1e-3)  # the mean of y is N(0, v + 1)


def test_an_unknown_name_is_refused():
    with pytest.raises(fgdsl.OptionError, match="wholly observed"):
        fgdsl.parse(SITES).infer(DATA).to_frame("y")


def test_csv_holds_no_formula():
    rows = list(csv.DictReader(io.StringIO(export.as_csv(fgdsl.parse(SITES).infer(DATA)))))
    assert {row["j"]: float(row["mean"]) for row in rows} == pytest.approx({"<b>$x$": -2, "'=1+1": 1})


def test_json_is_strict():
    model = fgdsl.parse("x[0] in Real; x[t] ~ Normal(x[t-1], var=1); y[t] ~ Normal(x[t], var=1)")
    text = export.as_json(model.filter({"y": [None, 1.0]}, query="x"))
    assert json.loads(text, parse_constant=pytest.fail)["variables"]["x"]["sd"] == [None, pytest.approx(1)]


def test_states_print_as_written():
    assert "3: 0.9000  1: 0.1000" in str(fgdsl.parse("a in {3, 1}; a ~ Categorical([0.9, 0.1])").infer())


def test_wide_and_combining_letters_line_up():
    lines = str(fgdsl.parse(SITES).infer({"site": ["u\u0308xxx", "東京", "abcd"], "y": [2, 2, 2]})).splitlines()
    assert len({line.partition("]")[2] for line in lines[1:4]}) == 1


def test_arviz_gets_labelled_draws():
    draws = fgdsl.parse(SITES).infer(DATA).to_arviz(4000).posterior["a"]
    assert draws.shape == (1, 4000, 2)
    assert float(draws.sel(j="<b>$x$").mean()) == pytest.approx(-2, abs=0.05)
    weather = fgdsl.parse(WEATHER).infer(CHANCES).to_arviz(4000).posterior["w"]
    assert weather.attrs["states"] == ["dry", "wet"]
    assert float(weather.sel(state_="Ohio").mean()) == pytest.approx(0.8, abs=0.03)


def test_gibbs_chains_are_kept_and_diagnosed():
    post = fgdsl.parse(SITES).infer(DATA, method="gibbs", chains=2, draws=500)
    assert np.array_equal(post.to_arviz().posterior["a"], post.draws["a"])
    assert str(post).split()[:4] == ["mean", "sd", "r_hat", "ess"]
    assert post.to_frame()["r_hat"].tolist() == post["a"].r_hat.tolist()
    with pytest.raises(fgdsl.OptionError, match="no evidence"):
        fgdsl.compare({"sampled": post})


def test_compare():
    model = fgdsl.parse("m ~ Normal(0, var=v); y ~ Normal(m, var=1)")
    narrow, wide = (model.infer({"y": 3, "v": v}) for v in (1, 8))
    table, weights = fgdsl.compare({"narrow": narrow, "wide": wide}), stats.norm.pdf(3, 0, [3, 2**0.5])
    assert table.index.tolist() == ["wide", "narrow"]
    assert table["probability"].to_numpy() == pytest.approx(weights / weights.sum())
    with pytest.raises(fgdsl.DataError, match="different data"):
        fgdsl.compare({"narrow": narrow, "other": model.infer({"y": 2, "v": 1})})
    with pytest.raises(fgdsl.OptionError, match="not normalised"):
        fgdsl.compare({"flat": fgdsl.parse("m in Real; y ~ Normal(m, var=1)").infer({"y": 3})})


def test_notebooks_escape_text():
    model = fgdsl.parse('m ~ Normal(0, var=1); y[i] ~ Normal(m * (site[i] == "<b>$x$"), var=1)')
    for shown in model, model.compile(DATA), fgdsl.parse(SITES).infer(DATA), fgdsl.parse(SITES).most_probable(DATA):
        assert "<b>" not in shown._repr_html_()
    assert "&lt;b&gt;" in model._repr_html_()
    assert "a[&lt;b&gt;<span>$</span>x" in fgdsl.parse(SITES).infer(DATA)._repr_html_()


def test_a_missing_library_is_named(monkeypatch):
    post = fgdsl.parse(SITES).infer(DATA)
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(fgdsl.Error, match="pip install pandas"):
        post.to_frame()


def test_a_run_loads_no_library_of_display():
    code = "import sys, fgdsl; print(fgdsl.parse('a ~ Normal(0, 1)').infer(), *sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"fgdsl.display", "arviz", "matplotlib", "pandas", "pygments", "pygraphviz"}.isdisjoint(loaded)
