"""Each model in bad_models/ is refused with the message beside it."""

from pathlib import Path

import pytest

import fgdsl

MODELS = sorted((Path(__file__).parents[1] / "bad_models").glob("*.fg"))


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_the_message(path):
    with pytest.raises(fgdsl.ModelError) as refusal:
        fgdsl.parse(path.read_text("utf-8"), path.name).infer()
    assert f"{refusal.value}\n" == path.with_suffix(".txt").read_text("utf-8")


def test_deep_nesting_is_refused():
    for text in ("a = " + "(" * 10_000 + "1" + ")" * 10_000, "b ~ Normal(0, 1); a = " + "b + " * 10_000 + "1"):
        with pytest.raises(fgdsl.ModelError, match="nest"):
            fgdsl.parse(text).infer()
