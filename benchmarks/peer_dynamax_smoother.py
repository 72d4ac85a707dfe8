"""Time dynamax's Kalman smoother: python peer_dynamax_smoother.py DATA.npz ANSWER.npz.

It knows no missing values, so a missing step gets an emission matrix of zeros, whose constant is taken off again.
"""

import sys

import jax
import numpy as np
from dynamax.linear_gaussian_ssm import inference
from timing import best

jax.config.update("jax_enable_x64", True)

data = np.load(sys.argv[1])
missing = np.isnan(data["y"]).any(axis=1)
emissions = np.where(missing[:, None, None], 0.0, data["C"])
params = inference.make_lgssm_params(data["m0"], data["V0"], data["A"], data["Q"], emissions, data["R"])
params, y = jax.device_put((params, np.nan_to_num(data["y"])))
smoother = jax.jit(inference.lgssm_smoother)
seconds, result = best(lambda: jax.block_until_ready(smoother(params, y)))
constant = missing.sum() * np.linalg.slogdet(2 * np.pi * data["R"])[1] / 2
answer = {"mean": result.smoothed_means, "cov": result.smoothed_covariances}
np.savez(sys.argv[2], seconds=seconds, log_evidence=result.marginal_loglik + constant, **answer)
