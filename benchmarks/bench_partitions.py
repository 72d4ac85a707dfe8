"""Probit regression on more rows than a worker's memory holds: on a cluster, and from a memory map."""

import pickle
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from timing import MODELS, Row, best

import fgdsl

WEIGHTS, CHUNK = 20, 250_000
TRUTH = np.random.default_rng(0).normal(size=WEIGHTS) / np.sqrt(WEIGHTS)
MODEL = fgdsl.load(MODELS / "probit.fg")


def _features(number):
    return np.random.default_rng([1, number]).standard_normal((CHUNK, WEIGHTS))


def _labels(x, number):
    return x @ TRUTH + np.random.default_rng([2, number]).standard_normal(CHUNK) > 0


def _on_dask(rows):
    import dask
    import dask.array as da

    features = [dask.delayed(_features)(number) for number in range(rows // CHUNK)]
    labels = [dask.delayed(_labels)(x, number) for number, x in enumerate(features)]
    x = da.concatenate([da.from_delayed(each, (CHUNK, WEIGHTS), float) for each in features])
    return dask.persist(x, da.concatenate([da.from_delayed(each, (CHUNK,), bool) for each in labels]))


def _agreement(post):
    gap = np.abs((post["beta"].mean - TRUTH) / post["beta"].sd).max()
    assert post.converged and gap < 4
    return f"{post.iterations} rounds; true weights within {gap:.1f} sd"


def _cluster(workers):
    from distributed import Client

    return Client(n_workers=workers, threads_per_worker=1, memory_limit="2GB", host="127.0.0.1", dashboard_address=None)


def _between_workers(client):
    return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())


def _on_cluster(rows, workers):
    from distributed import wait

    with _cluster(workers) as client:
        MODEL.infer(dict(zip("xz", _on_dask(2 * workers * CHUNK), strict=True), S=25.0))
        x, z = _on_dask(rows)
        wait([x, z])
        before, start = _between_workers(client), time.perf_counter()
        post = MODEL.infer({"x": x, "z": z, "S": 25.0})
        seconds, moved = time.perf_counter() - start, _between_workers(client) - before
    title = f"probit, {rows:,} × {WEIGHTS}, on {workers} workers of 2 GB"
    return Row(title, seconds, note=f"{_agreement(post)}; {moved / 1e6:,.0f} MB moved between workers")


def resident():
    yield _on_cluster(50_000_000, 8)


def spilled():
    yield _on_cluster(50_000_000, 2)


def traffic():
    """The bytes of each task and its report, as pickled, in the last round."""
    from fgdsl.partitions.cluster import DaskPool

    sizes, plain = [], DaskPool.map

    def counting(pool, tasks, *arguments):
        reports, kept = plain(pool, tasks, *arguments)
        sizes.append([np.mean([len(pickle.dumps(each)) for each in sent]) for sent in (tasks, reports)])
        return reports, kept

    x, z = _on_dask(8 * CHUNK)
    DaskPool.map = counting
    try:
        seconds, post = best(lambda: MODEL.infer({"x": x, "z": z, "S": 25.0}))
    finally:
        DaskPool.map = plain
    whole = {"x": x.compute(), "z": z.compute(), "S": 25.0}
    peer_seconds, reference = best(lambda: MODEL.infer(whole))
    gap, (down, up) = np.abs(post["beta"].mean - reference["beta"].mean).max(), sizes[-2]
    assert gap < 1e-6
    note = f"means within {gap:.0e}; per partition and round {down / 1e3:.1f} kB out, {up / 1e3:.1f} kB back"
    yield Row(f"probit, {len(x):,} × {WEIGHTS}, on Dask's threads", seconds, "in memory", peer_seconds, note=note)


def mapped(rows=50_000_000):
    with tempfile.TemporaryDirectory() as folder:
        x, z = (
            np.lib.format.open_memmap(Path(folder, name), "w+", dtype, shape)
            for name, dtype, shape in (("x", float, (rows, WEIGHTS)), ("z", bool, (rows,)))
        )
        for number, start in enumerate(range(0, rows, CHUNK)):
            x[start : start + CHUNK] = features = _features(number)
            z[start : start + CHUNK] = _labels(features, number)
        x.flush()
        data = {"x": x, "z": z, "S": 25.0}
        seconds, post = best(lambda: MODEL.infer(data), warm=False)
        tracemalloc.start()
        MODEL.infer(data)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    yield Row(f"probit, {rows:,} × {WEIGHTS}, memory-mapped", seconds, note=f"{_agreement(post)}; {peak / 1e6:.0f} MB")


JOBS = [traffic, mapped, resident, spilled]
