"""The discrete peers that need jax 0.4.30: python jax_discrete.py JOB DATA.npz ANSWER.npz."""

import sys

import jax
import numpy as np
from timing import best

jax.config.update("jax_enable_x64", True)


def dynamax(data):
    from dynamax.hidden_markov_model import hmm_smoother

    @jax.jit
    def smooth(p0, A, B, y):
        posterior = hmm_smoother(p0, A, jax.numpy.log(B).T[y])  # what is not returned is not computed
        return posterior.smoothed_probs, posterior.marginal_loglik

    arguments = [data[name] for name in ("p0", "A", "B", "y")]
    return lambda: np.asarray(smooth(*arguments)[0])


def pgmax(data):
    """Building the graph is not timed."""
    from pgmax import fgraph, fgroup, infer, vgroup

    spins = vgroup.NDVarArray(num_states=2, shape=data["h"].shape)
    graph, each = fgraph.FactorGraph(variable_groups=spins), spins[:]
    edges = [[each[left], each[right]] for left, right in zip(data["left"], data["right"], strict=True)]
    tables = -data["J"][:, None, None] * (1 - np.eye(2))
    graph.add_factors(fgroup.PairwiseFactorGroup(variables_for_factors=edges, log_potential_matrix=tables))
    inferer = infer.build_inferer(graph.bp_state, backend="bp")

    @jax.jit
    def marginals(evidence):
        arrays = inferer.run(inferer.init(evidence_updates={spins: evidence}), 100, damping=0.0, temperature=1.0)
        return infer.get_marginals(inferer.get_beliefs(arrays))[spins]

    evidence = -data["h"][:, None] * np.arange(2)
    return lambda: np.asarray(marginals(evidence))


if __name__ == "__main__":
    job, source, target = sys.argv[1:]
    seconds, probs = best({"dynamax": dynamax, "pgmax": pgmax}[job](dict(np.load(source))))
    np.savez(target, seconds=seconds, probs=probs)
