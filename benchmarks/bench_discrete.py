"""Hidden Markov models, codes, lattices, networks and clustering, beside hmmlearn, ldpc, pyAgrum and others."""

import os
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
from scipy import sparse
from timing import MODELS, Row, best

import fgdsl

sys.path.append(str(MODELS.parent / "tests"))
import examples_discrete as examples

JAX_PYTHON = os.environ.get("FGDSL_JAX_PYTHON")
CHAINS = [(1_000_000, 8, 8, 3), (100_000, 64, 5, 3), (200, 8, 1, 1)]  # steps, states, goals for marginals and Viterbi


def compiled(model, data, **keywords):
    return fgdsl.load(MODELS / f"{model}.fg").compile(data, **keywords)


def agreement(ours, theirs, bound):
    gap = np.abs(np.subtract(ours, theirs)).max()
    assert gap < bound, gap
    return f"probabilities within {gap:.0e}"


def with_jax(job, data):
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "data.npz"), Path(folder, "answer.npz")
        np.savez(source, **data)
        subprocess.run([JAX_PYTHON, Path(__file__).with_name("jax_discrete.py"), job, source, target], check=True)
        with np.load(target) as answer:
            return float(answer["seconds"]), answer["probs"]


def _chain(steps, states):
    return examples.hmm(np.random.default_rng(0), steps, states, symbols=16)


def _hmmlearn(data):
    from hmmlearn.hmm import CategoricalHMM

    peer = CategoricalHMM(len(data["p0"]), n_features=16, implementation="scaling")
    peer.startprob_, peer.transmat_, peer.emissionprob_ = data["p0"], data["A"], data["B"]
    return peer


def _smooth(data):
    program = compiled("hmm", data)
    return best(lambda: ((post := program.run(data)).log_evidence, post["s"].probs), 1)


def _marginals(steps, states, goal):
    data = _chain(steps, states)
    (seconds, (log_evidence, probs)), peer = _smooth(data), _hmmlearn(data)
    peer_seconds, (peer_evidence, peer_probs) = best(lambda: peer.score_samples(data["y"][:, None]), 1)
    assert np.isclose(log_evidence, peer_evidence, rtol=1e-10)
    job = f"HMM marginals and evidence, {steps:,} steps, {states} states"
    return Row(job, seconds, "hmmlearn (scaling)", peer_seconds, goal, agreement(probs, peer_probs, 1e-9))


def hmm():
    return (_marginals(steps, states, goal) for steps, states, goal, _ in CHAINS)


def hmm_dynamax():
    if JAX_PYTHON:
        data = _chain(100_000, 64)
        (seconds, (_, probs)), (peer_seconds, peer_probs) = _smooth(data), with_jax("dynamax", data)
        job = "HMM marginals and evidence, 100,000 steps, 64 states"
        yield Row(job, seconds, "dynamax", peer_seconds, 3, agreement(probs, peer_probs, 1e-9))


def _viterbi(steps, states, goal):
    data = _chain(steps, states)
    program, peer = compiled("hmm", data, task="most_probable"), _hmmlearn(data)
    seconds, mode = best(lambda: program.run(data), 1)
    peer_seconds, (log_joint, _) = best(lambda: peer.decode(data["y"][:, None]), 1)
    s = mode["s"]
    weight = np.log(np.r_[data["p0"][s[0]], data["A"][s[:-1], s[1:]], data["B"][s, data["y"]]]).sum()
    assert np.allclose([mode.log_joint, weight], log_joint, rtol=1e-10)
    return Row(f"Viterbi, {steps:,} steps, {states} states", seconds, "hmmlearn", peer_seconds, goal, "same log joint")


def viterbi():
    return (_viterbi(steps, states, goal) for steps, states, _, goal in CHAINS)


def chain_memory():
    data = examples.hmm_gaussian(np.random.default_rng(0), 100_000, 64)
    program = compiled("hmm_gaussian", data)
    seconds, post = best(lambda: program.run(data), 1)
    tracemalloc.start()
    program.run(data)
    arrays = tracemalloc.get_traced_memory()[1] / post["s"].probs.nbytes
    tracemalloc.stop()
    yield Row("Gaussian HMM, 100,000 steps, 64 states", seconds, note=f"peak memory of {arrays:.1f} T×K arrays")


def ldpc():
    from ldpc import BpDecoder

    length, frames, noise = 4000, 200, 10**-0.2
    data = examples.ldpc(np.random.default_rng(0), frames * length, length, noise)
    bits = np.ravel(data["H"])
    data["H"] = H = sparse.csr_matrix((np.ones(len(bits), np.uint8), (np.arange(len(bits)) // 6, bits)))
    program = compiled("ldpc", data, max_iterations=50)
    decoder = BpDecoder(H, error_rate=0.1, max_iter=50, bp_method="product_sum", input_vector_type="syndrome")

    def decode(y):
        hard = (y < 0).astype(np.uint8)
        decoder.update_channel_probs(1 / (1 + np.exp(2 * np.abs(y) / noise)))
        return hard ^ decoder.decode(H @ hard % 2)

    seconds, words = best(lambda: program.run(data)["bit"].probs[..., 1] > 0.5)
    peer_seconds, peer_words = best(lambda: np.array([decode(y) for y in data["y"]]), warm=False)
    errors, peer_errors = words.any(axis=1).sum(), peer_words.any(axis=1).sum()
    assert errors <= peer_errors
    job, note = "(3,6) LDPC code, 4,000 bits, 200 frames at 2 dB", f"{errors} frame errors against {peer_errors}"
    yield Row(job, seconds, "ldpc (product-sum)", peer_seconds, 50, note)


def ising():
    if JAX_PYTHON:
        data = examples.ising(np.random.default_rng(0), 200 * 200)
        program = compiled("ising", data, tol=0, max_iterations=100)
        seconds, probs = best(lambda: program.run(data)["s"].probs)
        peer_seconds, peer_probs = with_jax("pgmax", data)
        job = "Ising 200×200 as an edge list, 100 iterations"
        yield Row(job, seconds, "PGMax", peer_seconds, 10, agreement(probs, peer_probs, 1e-5))


def _network(rng, count):
    """Each node's parents and table. A node has 2 to 4 states, and up to 3 parents among the 12 nodes before it."""
    sizes, nodes = rng.integers(2, 5, count), []
    for child in range(count):
        near = np.arange(max(0, child - 12), child)
        parents = rng.choice(near, min(len(near), rng.integers(1, 4)), replace=False)
        nodes.append((parents, examples.stochastic(rng, *sizes[parents], sizes[child])))
    return nodes


def _load_as_bif(nodes):
    lines = ["network random {}"]
    for child, (_, table) in enumerate(nodes):
        states = ", ".join(f"s{k}" for k in range(table.shape[-1]))
        lines.append(f"variable v{child} {{ type discrete [{table.shape[-1]}] {{ {states} }}; }}")
    for child, (parents, table) in enumerate(nodes):
        lines.append(f"probability (v{child}{' | ' * bool(child)}{', '.join(f'v{p}' for p in parents)}) {{")
        for row in np.ndindex(table.shape[:-1]):
            given = f"({', '.join(f's{k}' for k in row)})" if row else "table"
            lines.append(f"{given} {', '.join(map(str, table[row]))};")
        lines.append("}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "random.bif").write_text("\n".join(lines))
        return fgdsl.load(Path(folder, "random.bif"))


def _pyagrum(nodes):
    import pyagrum

    net = pyagrum.BayesNet()
    for child, (parents, table) in enumerate(nodes):
        net.add(f"v{child}", table.shape[-1])
        for parent in parents[::-1]:
            net.addArc(f"v{parent}", f"v{child}")
        net.cpt(child).fillWith(table.ravel().tolist())
    return net, pyagrum.LazyPropagation(net)


def network():
    rng = np.random.default_rng(0)
    nodes = _network(rng, 60)
    model, (_net, engine) = _load_as_bif(nodes), _pyagrum(nodes)
    columns = {f"v{node}": rng.integers(2, size=1000) for node in rng.choice(60, 10, replace=False)}
    rows = [{name: int(column[row]) for name, column in columns.items()} for row in range(1000)]
    hidden = [f"v{node}" for node in range(60) if f"v{node}" not in columns]

    def ask(evidence):
        engine.setEvidence(evidence)
        engine.makeInference()
        return [engine.posterior(name).toarray() for name in hidden]

    def race(job, data, asked, goal):
        program = model.compile(data)
        seconds, ours = best(lambda: [belief.probs for belief in map(program.run(data).__getitem__, hidden)], 1)
        peer_seconds, theirs = best(lambda: [ask(evidence) for evidence in asked], 1, warm=False)
        note = agreement(np.hstack(ours), [np.hstack(row) for row in theirs], 1e-9)
        return Row(f"60-node network, all marginals, {job}", seconds, "pyAgrum", peer_seconds, goal, note)

    yield race("one query", rows[0], rows[:1], 2)
    yield race("1,000 rows of evidence", columns, rows, 5)


def network_compilation():
    nodes = _network(np.random.default_rng(0), 500)
    seconds, _ = best(lambda: _load_as_bif(nodes).compile({"v499": 0}), warm=False)
    yield Row("500-node network: read and compile", seconds, note=f"goal 2 s{' (missed)' * (seconds > 2)}")


def affinity_propagation():
    from sklearn import cluster

    S = examples.similarities(examples.clusters(np.random.default_rng(0), 1000, 10)[0])
    program = compiled("affinity_propagation", {"S": S}, task="most_probable")
    seconds, ours = best(lambda: np.flatnonzero(program.run({"S": S})["e"].diagonal()))
    settings = {"preference": S[0, 0], "damping": 0.9, "random_state": 0}  # its default damping rarely converges
    peer_seconds, (theirs, _) = best(lambda: cluster.affinity_propagation(S, **settings))
    assert ours.tolist() == theirs.tolist()
    yield Row("affinity propagation, 1,000 points", seconds, "scikit-learn", peer_seconds, 2, "the same exemplars")


JOBS = [hmm, hmm_dynamax, viterbi, chain_memory, ldpc, ising, network, network_compilation, affinity_propagation]
