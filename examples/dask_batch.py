"""Shard a batch over two Dask workers. The plan is made once, and pickled to both."""

from typing import Any

import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster
from device import DEVICE, check, xp

import blasplan as bp

BATCH, SHARD, M, K, N = 64, 8, 32, 48, 16


def multiply(x: Any, w: Any, bias: Any, plan: bp.Plan) -> Any:
    """Runs on a worker, where the plan has been rebuilt for that worker's device."""
    # A shard may arrive at any address and with any strides. Copy it to the layout of the plan.
    x, w, bias = (xp.array(shard, order="C") for shard in (x, w, bias))
    y = plan(x, bp.batched_transpose(w), bias=bias)
    return y if DEVICE == "cpu" else y.get()


def main() -> None:
    rng = np.random.default_rng(0)
    shapes = (M, K), (N, K), (1, N)
    arrays = [rng.standard_normal((BATCH, *shape), np.float32) for shape in shapes]

    x, w, bias = (bp.Spec((SHARD, *shape), "float32", device=DEVICE) for shape in shapes)
    plan = bp.plan_matmul(x, bp.batched_transpose(w), bias=bias, activation="relu")
    print(plan)

    shards = [da.from_array(array, chunks=(SHARD, -1, -1)) for array in arrays]
    meta = np.empty((0, 0, 0), np.float32)
    y = da.map_blocks(multiply, *shards, plan=plan, chunks=(SHARD, M, N), meta=meta)
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        found = y.compute()
        done = client.run(lambda dask_worker: dask_worker.state.executed_count)
    print(f"{sum(map(bool, done.values()))} worker processes took part.")

    x, w, bias = (array.astype(np.float64) for array in arrays)
    check(found, np.maximum(x @ w.mT + bias, 0))


if __name__ == "__main__":
    main()
