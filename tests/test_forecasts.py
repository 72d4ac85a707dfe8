"""Forecasts that must not pull on the parameters they come from."""

import numpy as np
import pytest

import fgdsl


def test_an_autoregression_with_an_unknown_coefficient_is_forecast_forwards():
    y = np.array([1, 2, 1.5, 1])
    precision = 1 + y[:-1] @ y[:-1]
    mean, var = y[:-1] @ y[1:] / precision, 1 / precision
    post = fgdsl.parse("a ~ Normal(0, 1); y[t] ~ Normal(a * y[t-1], 1)").infer({"y": y})
    ahead = post.predict({"t": 3})
    assert ahead["y"].mean[:2] == pytest.approx([mean, mean**2 + var], abs=0.04)
    assert ahead["y"].var[0] == pytest.approx(1 + var, rel=0.05)
    assert ahead.log_evidence == pytest.approx(0, abs=1e-9)
