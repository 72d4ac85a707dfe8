"""A product's mirror images, of which the rest of the model prefers one."""

import numpy as np
import pytest

import fgdsl

GROUPS = "z[i, k] ~ Normal(0, 1); u[i, k] ~ Normal(z[i, k], 0.25); y[i, j] ~ Normal(w[j] * z[i, group[j]], 0.25)"


def grouped(w, group):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(150, max(group) + 1))
    return {"u": rng.normal(z, 0.5), "y": rng.normal(z[:, group] * w, 0.5), "group": group}


@pytest.mark.parametrize("w, group", [([-2, -2, -1.5], [0, 0, 0]), ([2, 2, 2, -2, -2, -2], [0, 0, 0, 1, 1, 1])])
def test_measured_scores_give_the_loadings_their_signs(w, group):
    data = grouped(w, group)
    assert fgdsl.parse("w[j] ~ Normal(0, 100); " + GROUPS).infer(data)["w"].mean == pytest.approx(w, abs=0.3)
    assert fgdsl.parse(GROUPS).infer(data | {"w": np.ones(len(w))}, learn="w").params["w"] == pytest.approx(w, abs=0.3)


@pytest.mark.parametrize("anchor", ["constrain w[0] > 0", "factor exp(-(w[0] - 1)^2 / 0.08)"])
def test_one_loading_gives_the_others_their_signs(anchor):
    w = [1, -2, -2, -1.5]
    model = f"w[j] ~ Normal(0, 100); z[i] ~ Normal(0, 1); y[i, j] ~ Normal(w[j] * z[i], 0.25); {anchor}"
    assert fgdsl.parse(model).infer({"y": grouped(w, [0] * 4)["y"]})["w"].mean == pytest.approx(w, abs=0.3)
