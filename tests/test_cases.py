"""Small models with known answers. A key such as `x.mean` is result["x"].mean, and null in the data is missing."""

import json
from pathlib import Path

import numpy as np
import pytest

import fgdsl

FILES = sorted((Path(__file__).parent / "cases").glob("*.json"))
CASES = [case for path in FILES for case in json.loads(path.read_text("utf-8"))]


def run(case):
    return getattr(fgdsl.parse(case["model"]), case.get("call", "infer"))(case["data"], **case.get("options", {}))


def having(key):
    return pytest.mark.parametrize("case", [pytest.param(case, id=case["name"]) for case in CASES if key in case])


@having("expect")
def test_the_answer(case):
    result = run(case)
    for key, expected in case["expect"].items():
        name, dot, attribute = key.rpartition(".")
        found = result[name] if dot else result
        found = np.asarray(getattr(found, attribute) if attribute else found, dtype=float)
        np.testing.assert_allclose(
            found, np.array(expected, float), case["rtol"], case["atol"], err_msg=key, strict=True
        )


@having("error")
def test_the_refusal(case):
    with pytest.raises(getattr(fgdsl, case["error"])) as refusal:
        run(case)
    assert all(word in str(refusal.value) for word in case.get("mentions", []))
