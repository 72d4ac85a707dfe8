"""The stages of compilation, and the module that comes out."""

import runpy
import subprocess
import sys
import traceback

import numpy as np
import pytest

import fgdsl

CLASSIFIER = "beta ~ Normal(0, S)\nz[i] ~ Probit(dot(x[i], beta))\ny[i] ~ Flip(z[i], alpha)"


def labels(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 2))
    return {"x": x, "y": x @ [1, -1] + rng.normal(size=rows) > 0, "S": 4.0, "alpha": 0.1}


@pytest.fixture(scope="module")
def program():
    return fgdsl.parse(CLASSIFIER).compile(labels(10))


def test_the_source_is_short_and_the_same_for_any_length(program):
    assert fgdsl.parse(CLASSIFIER).compile(labels(100_000)).source == program.source
    assert len(program.source.splitlines()) < 80


def test_programs_are_cached_by_signature():
    model = fgdsl.parse(CLASSIFIER)
    assert model.compile(labels(5)) is model.compile(labels(9))
    assert model.compile(labels(5)) is not model.compile(labels(5) | {"S": np.eye(2)})


def test_the_loop_holds_only_what_depends_on_a_cavity(program):
    inside = [line.strip() for line in program.source.splitlines() if line.startswith("        z_")]
    assert [line.split(" = ")[0] for line in inside] == ["z_rows", "z_cavity", "z_tilted"]


def test_a_query_prunes_messages(program):
    pruned = fgdsl.parse(CLASSIFIER).compile(labels(10), query="beta")
    assert "probit.forward" in program.source
    assert "probit.forward" not in pruned.source
    assert list(pruned.run(labels(10))) == ["beta"]


def test_the_graph_has_plates_and_an_equality_node(program):
    kinds = {data["label"]: (data["kind"], data["plate"]) for _, data in program.graph.nodes(data=True)}
    assert kinds["Probit"] == kinds["Flip"] == ("factor", ("i",))
    assert kinds["="][0] == "equality"
    assert {name for _, _, name in program.graph.edges(data="variable")} >= {"beta", "z", "y"}


def test_a_saved_module_gives_the_same_answer(program, tmp_path):
    program.save(tmp_path / "saved.py")
    saved, own = runpy.run_path(tmp_path / "saved.py")["infer"](labels(50, 1)), program.run(labels(50, 1))
    np.testing.assert_array_equal(saved["beta"].cov, own["beta"].cov)


def test_a_saved_module_loads_no_heavy_library(program, tmp_path):
    program.save(tmp_path / "saved.py")
    script = (
        "import sys, saved; saved.infer({'x': [[1, 2]], 'y': [1], 'S': 1, 'alpha': 0.1});"
        "print(*sys.modules.keys() & {'lark', 'networkx', 'sympy', 'numba', 'pandas', 'matplotlib', 'fgdsl.compiler'})"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == ""


def test_other_kinds_of_data_are_refused(program):
    with pytest.raises(fgdsl.DataError, match="compile the model for this data"):
        program.run(labels(3) | {"y": [1, None, 0]})


def test_tracebacks_show_generated_lines(program):
    with pytest.raises(fgdsl.DataError) as refusal:
        program.run(labels(3) | {"S": -1})
    assert 'checks.require("non_negative", S, "S")' in "".join(traceback.format_exception(refusal.value))


def test_names_and_labels_stay_text():
    label = "'); raise SystemExit #\\"
    text = f'lambda in {{"{label}", "b"}}; np ~ Normal(0, var=1); options ~ Normal(np + (lambda == "b"), var=1)'
    assert fgdsl.parse(text).infer({"options": 0.0})["lambda"].states == [label, "b"]


def test_statements_may_come_in_any_order(program):
    backwards = fgdsl.parse("\n".join(reversed(CLASSIFIER.splitlines()))).infer(labels(30))
    np.testing.assert_allclose(backwards["beta"].mean, program.run(labels(30))["beta"].mean)


def test_a_model_saved_on_windows(tmp_path, program):
    (tmp_path / "model.fg").write_text(CLASSIFIER, encoding="utf-8-sig", newline="\r\n")
    assert fgdsl.load(tmp_path / "model.fg").compile(labels(10)).source == program.source


def test_a_run_that_stops_early_says_so(program):
    with pytest.warns(fgdsl.ConvergenceWarning):
        assert not program.run(labels(30), max_iterations=1).converged


def test_an_unknown_option_is_named(program):
    with pytest.raises(fgdsl.OptionError, match="did you mean max_iterations"):
        program.run(labels(3), max_iteration=5)


def test_a_statement_about_a_slice_holds_only_there():
    posterior = fgdsl.parse("index t < 4; s[0:2] ~ Bernoulli(0.9); s[t] ~ Flip(s[t-2], 0.5)").infer()
    np.testing.assert_allclose([*posterior["s"].mean, posterior.log_evidence], [0.9, 0.9, 0.5, 0.5, 0], atol=1e-12)
