import io
import json
import sys

import pytest

from fgdsl.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "line.fg").write_text("b ~ Normal(0, var=v)\ny[i] ~ Normal(b * x[i], var=1)\n")
    (tmp_path / "line.csv").write_text("x,y\n1,2\n1,4\n")

    def run(line):
        return main(line.split()), "".join(capsys.readouterr())

    return run


def test_run(command):
    code, text = command("run line.fg --data line.csv --set v=1")
    assert (code, text.splitlines()[1].split()) == (0, ["b", "2", "0.5774"])


def test_a_spreadsheet_gives_the_same_result(command, tmp_path):
    (tmp_path / "saved.csv").write_text("x ; y\n1,0;2,0\n\n1,0;4,0\n", encoding="utf-8-sig", newline="\r\n")
    assert command("run line.fg --data saved.csv --set v=1") == command("run line.fg --data line.csv --set v=1")


def test_learn(command):
    assert "v = 8.5" in command("run line.fg --data line.csv --set v=1 --learn v")[1]  # the mean of y is N(0, v + 1/2)


def test_compile(command, tmp_path):
    assert command("compile line.fg --data line.csv --set v=1 -o saved.py") == (0, "")
    assert command("compile line.fg --data line.csv --set v=1") == (0, (tmp_path / "saved.py").read_text())


def test_explain(command):
    text = command("explain line.fg --data line.csv --set v=1")[1]
    assert all(part in text for part in ("i < 2", "gaussian.plan", "dense back end", "the result is exact"))


def test_check(command, tmp_path):
    (tmp_path / "bad.fg").write_text("b ~ Nomral(0, 1)")
    code, text = command("check bad.fg")
    assert (command("check line.fg")[0], code) == (0, 1)
    assert "bad.fg:1:5" in text


@pytest.mark.parametrize("line", ["run absent.fg", "run line.fg --data absent.csv", "run line.fg --data line.csv"])
def test_a_mistake_gives_one_line(command, line):
    code, text = command(line)
    assert (code, text[:7], text.count("\n")) == (1, "error: ", 1)


def test_out_and_plot(command, tmp_path):
    assert command("run line.fg --data line.csv --set v=1 --out b.json --plot b.png")[0] == 0
    assert json.loads((tmp_path / "b.json").read_text())["variables"]["b"]["mean"] == pytest.approx(2)
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


def test_graph(command, tmp_path):
    assert "<svg" in command("graph line.fg")[1]
    assert command("graph line.fg --data line.csv --set v=1 --style bipartite -o line.svg") == (0, "")
    assert "y_seen" in (tmp_path / "line.svg").read_text("utf-8")


def test_examples(command, tmp_path):
    assert "Hidden Markov model with categorical emissions." in command("examples")[1]
    assert command("examples vote --copy here")[0] == 0
    assert "w_party" in command("run here/vote.fg --data here/data/anes96.csv")[1]
    (tmp_path / "here" / "vote.fg").write_text("mine")
    assert (command("examples --copy here")[0], (tmp_path / "here" / "vote.fg").read_text()) == (1, "mine")


def test_messages(command):
    assert "grid" in command("run line.fg --data line.csv --set v=1 --messages b=grid:50")[1]
    with pytest.raises(SystemExit, match="2"):
        command("run line.fg --messages b=particles:0")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("run line.csv", "--data line.csv"),
        ("run line.fg --set y=1,2,3", "y=[1,2,3]"),
        ("run line.fg --data line.csv --set v=1 --out b.xlsx", ".json, .csv"),
        ("run line.fg --data line.csv --set v=1 --out ./line.csv", "would replace the data"),
        ("run line.fg --data line.csv --labels z", "no column"),
        ("examples voet", "did you mean vote"),
    ],
)
def test_a_slip_gets_advice(command, line, advice):
    code, text = command(line)
    assert code == 1
    assert advice in text


@pytest.fixture
def sites(tmp_path):
    (tmp_path / "sites.fg").write_text("a[j] ~ Normal(0, var=1); y[i] ~ Normal(a[site[i]], var=1)")
    (tmp_path / "sites.csv").write_text("site,y\nZürich,1\n\nNA,2\n", encoding="utf-8")
    return "run sites.fg --data sites.csv"


def test_a_bad_cell_has_its_line_and_na_may_be_a_label(command, sites):
    assert all(part in command(sites)[1] for part in ("sites.csv, line 4:", "--labels site"))
    assert "a[NA]" in command(f"{sites} --labels site")[1]


def test_an_ascii_terminal(command, sites, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert command(f"{sites} --labels site")[0] == 0
    assert rb"a[Z\xfcrich]" in sys.stdout.buffer.getvalue()


def test_colours_are_for_terminals(command, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[" not in command("examples hmm")[1]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\x1b[" in command("examples hmm")[1]
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b[" not in command("examples hmm")[1]
