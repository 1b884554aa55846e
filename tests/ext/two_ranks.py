"""Train an accelerated model in two processes on the host, beside a stock one in each."""

import copy
import os
import sys
from datetime import timedelta

import pytest
import torch
from torch import distributed
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from .conftest import model_slow_torch
from .small_models import assert_close, batch, blasplan_torch, build, products

accelerate = blasplan_torch.accelerate


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fsdp.fully_shard(module, mesh=mesh)
    return model


def flattened(model):
    policy, host = ModuleWrapPolicy({type(model.model.layers[0])}), torch.device("cpu")
    options = {"auto_wrap_policy": policy, "device_id": host, "use_orig_params": True}
    return fsdp.FullyShardedDataParallel(model, **options)


WAYS = {
    "DDP": lambda model: torch.nn.parallel.DistributedDataParallel(accelerate(model)),
    "fully_shard": lambda model: sharded(accelerate(model)),
    "fully_shard first": lambda model: accelerate(sharded(model)),
    "FSDP": lambda model: flattened(accelerate(model)),
    "FSDP first": lambda model: accelerate(flattened(model)),
}


def trained(model, seeds):
    """The logits after two steps on the mean loss of these batches."""
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(2):
        for seed in seeds:
            (model(**INPUTS[seed]).loss / len(seeds)).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return {"logits": model(**INPUTS[0]).logits}


def work(rank, path):
    store = distributed.FileStore(path, 2)
    distributed.init_process_group("gloo", None, timedelta(seconds=60), 2, rank, store)
    model_slow_torch(pytest.MonkeyPatch())
    expected = trained(copy.deepcopy(STOCK), [0, 1])
    for name, wrap in WAYS.items():
        with products() as calls:
            assert_close(trained(wrap(copy.deepcopy(STOCK)), [rank]), expected, 1e-4)
        assert calls
        if rank == 0:
            print(name, flush=True)
    distributed.barrier()
    distributed.destroy_process_group()


STOCK = build("biased llama")
INPUTS = [batch(STOCK, seed=seed) for seed in range(2)]

if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(work, (sys.argv[1],), 2, start_method="fork")
