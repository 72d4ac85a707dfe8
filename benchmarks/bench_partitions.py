"""Probit regression on more rows than a worker's memory holds: on a cluster, and from a memory map."""

import pickle
import tempfile
import tracemalloc
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
from timing import MODELS, Row, best

import fgdsl

WEIGHTS, CHUNK = 20, 250_000
TRUTH = np.random.default_rng(0).normal(size=WEIGHTS) / np.sqrt(WEIGHTS)
MODEL = fgdsl.load(MODELS / "probit.fg")


@contextmanager
def _files(rows):
    """The paths of the features and of the labels."""
    with tempfile.TemporaryDirectory() as folder:
        paths, rng = [str(Path(folder, name)) for name in "xz"], np.random.default_rng(1)
        x = np.lib.format.open_memmap(paths[0], "w+", float, (rows, WEIGHTS))
        z = np.lib.format.open_memmap(paths[1], "w+", bool, (rows,))
        for chunk in (slice(start, start + CHUNK) for start in range(0, rows, CHUNK)):
            rng.standard_normal(out=x[chunk])
            z[chunk] = x[chunk] @ TRUTH + rng.standard_normal(CHUNK) > 0
        x.flush()
        del x, z
        yield paths


def _mapped(paths, rows=None):
    return {name: np.load(path, mmap_mode="r")[:rows] for name, path in zip("xz", paths, strict=True)}


def _read(path, start):
    return np.array(np.load(path, mmap_mode="r")[start : start + CHUNK])


def _on_dask(paths, rows):
    import dask
    import dask.array as da

    def chunked(path, like):
        chunks = (dask.delayed(_read)(path, start) for start in range(0, rows, CHUNK))
        return da.concatenate([da.from_delayed(each, (CHUNK, *like.shape[1:]), like.dtype) for each in chunks])

    return {name: chunked(path, like) for path, (name, like) in zip(paths, _mapped(paths).items(), strict=True)}


def _fit(data):
    return MODEL.infer(data | {"S": 25.0})


def _gap(post, reference):
    gap = np.abs(post["beta"].mean - reference["beta"].mean).max()
    assert post.converged and gap < 1e-6
    return f"{post.iterations} rounds; means within {gap:.0e}"


def _on_cluster(paths, rows, workers):
    """The time, the posterior, and the bytes that moved between workers."""
    from distributed import Client

    def moved():
        return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())

    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with Client(n_workers=workers, memory_limit="2GB", **settings) as client:
        _fit(_on_dask(paths, 2 * workers * CHUNK))
        before, data = moved(), _on_dask(paths, rows)
        return *best(lambda: _fit(data), 0, warm=False), moved() - before


def large(rows=50_000_000):
    title = f"probit, {rows:,} × {WEIGHTS}"
    with _files(rows) as paths:
        whole = {name: np.asarray(array) for name, array in _mapped(paths).items()}
        peer_seconds, reference = best(lambda: _fit(whole), 0)
        seconds, post = best(lambda: _fit(_mapped(paths)), 0, warm=False)
        tracemalloc.start()
        _fit(_mapped(paths))
        note = f"{_gap(post, reference)}; peak of {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB"
        tracemalloc.stop()
        yield Row(f"{title}, memory-mapped", seconds, "in memory", peer_seconds, note=note)
        for workers in 2, 8:
            seconds, post, moved = _on_cluster(paths, rows, workers)
            note = f"{_gap(post, reference)}; {moved / 1e6:,.0f} MB moved between workers"
            yield Row(f"{title}, {workers} workers of 2 GB", seconds, "in memory", peer_seconds, note=note)


def traffic(rows=2_000_000):
    """The bytes of each task and its report, as pickled, in the last round."""
    from fgdsl.partitions.cluster import DaskPool

    sizes, plain = [], DaskPool.map

    def counting(pool, tasks, *arguments):
        reports, kept = plain(pool, tasks, *arguments)
        sizes.append([np.mean([len(pickle.dumps(each)) for each in sent]) for sent in (tasks, reports)])
        return reports, kept

    with _files(rows) as paths, mock.patch.object(DaskPool, "map", counting):
        data = {name: array.persist() for name, array in _on_dask(paths, rows).items()}
        seconds, post = best(lambda: _fit(data))
        whole = {name: array.compute() for name, array in data.items()}
    peer_seconds, reference = best(lambda: _fit(whole))
    out, back = np.divide(sizes[-2], 1e3)
    note = f"{_gap(post, reference)}; per partition and round, {out:.1f} kB out and {back:.1f} kB back"
    yield Row(f"probit, {rows:,} × {WEIGHTS}, on Dask's threads", seconds, "in memory", peer_seconds, note=note)


JOBS = [traffic, large]
