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
