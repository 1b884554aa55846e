"""Quantized models in two processes on the host, beside ones with the same numbers in each."""

import copy
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint, fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel

import blasplan as bp
from blasplan import schemes as s

from .checkpoint_formats import gptq
from .hub_folders import Folder
from .small_models import assert_close, batch, blasplan_torch, build, with_plain_weights
from .two_ranks import flattened, trained

accelerate = blasplan_torch.accelerate
BLOCKS = bp.QuantScheme("float8_e4m3fn", (32, 32))


def packed_bytes(model):
    """Of each weight that this rank holds packed."""
    local = {k: getattr(x, "to_local", x.detach)() for k, x in model.named_parameters()}
    return {
        name: x.values.untyped_storage().nbytes()
        for name, x in local.items()
        if isinstance(x, bp.Quantized)
    }


def halves(sizes):
    return {name: size // 2 for name, size in sizes.items()}


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for module in [x for x in model.modules() if type(x).__name__.endswith(("Layer", "GPT2Block"))]:
        fsdp.fully_shard(module, mesh=mesh, **options)
    return fsdp.fully_shard(model, mesh=mesh, **options)


def ddp(rank, folder):
    for scheme in s.FP8_ROW, s.Q4_0:
        model = accelerate(build("biased llama"), weights=scheme)
        expected, before = trained(with_plain_weights(model), [0, 1]), packed_bytes(model)
        wrapped = nn.parallel.DistributedDataParallel(model)
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            found = trained(wrapped, [rank])
        assert_close(found, expected, 1e-4)
        sent = [x.input_shapes[0][0] for x in profile.function_events if x.name == "gloo:broadcast"]
        assert 0 < sum(sent) < min(before.values())  # only the rotary embedding's buffers
        assert packed_bytes(model) == before


def broadcasts(rank, folder):
    def layer(seed):
        torch.manual_seed(seed)
        return accelerate(nn.Linear(64, 32), weights=s.Q8_0)

    received = torch.empty(32, 64) if rank else layer(1).weight
    distributed.broadcast(received, 0)
    assert torch.equal(received, layer(1).weight)
    own = layer(rank)
    own.bias.data = own.bias.data.double()  # so the weight has a bucket, as a large one has
    nn.parallel.DistributedDataParallel(own)
    assert torch.equal(own.weight, layer(0).weight)


def fsdp1(rank, folder):
    model = accelerate(build("llama"), weights=s.Q4_0)
    expected, before = trained(with_plain_weights(model), [0, 1]), packed_bytes(model)
    assert_close(trained(flattened(model), [rank]), expected, 1e-4)
    assert [*packed_bytes(model).values()] == [*before.values()]


def fully_shard(rank, folder):
    for name, scheme in [
        ("biased llama", s.Q4_0),
        ("llama", s.NVFP4),
        ("gpt2", s.Q8_0),
        ("qwen3 moe", s.FP8_ROW),
    ]:
        wide = {} if name == "gpt2" else {"vocab_size": 68}
        model = accelerate(build(name, **wide), weights=scheme)
        expected, before = trained(with_plain_weights(model), [0, 1]), packed_bytes(model)
        assert_close(trained(sharded(model), [rank]), expected, 1e-4)
        model.reshard()
        assert packed_bytes(model) == halves(before)


def fully_shard_frees_and_casts(rank, folder):
    model = accelerate(build("llama", vocab_size=68), weights=s.Q8_0)
    inputs, layer, seen = batch(model), model.model.layers[0].mlp.up_proj, []
    expected = model(**inputs).logits
    layer.register_forward_hook(lambda layer, *_: seen.append(layer.weight))
    sharded(model, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
    for _ in range(2):
        assert_close({"logits": model(**inputs).logits}, {"logits": expected}, 0.05)
        assert seen[-1].dtype == torch.bfloat16 and not seen[-1].values.untyped_storage().nbytes()


def sharded_state(rank, folder):
    model, other = (
        accelerate(build("llama", vocab_size=68, initializer_range=x), weights=s.Q4_0)
        for x in (0.02, 0.2)
    )
    numbers, inputs = model.lm_head.weight.dequantize(), batch(model)
    expected = model(**inputs).logits
    assert torch.equal(sharded(model).lm_head.weight.full_tensor(), numbers)
    checkpoint.save(model.state_dict(), checkpoint_id=folder / "state")
    checkpoint.load(sharded(other).state_dict(), checkpoint_id=folder / "state")
    assert torch.equal(other(**inputs).logits, expected)


def saving_shards(rank, folder):
    def by_tensor(model):
        plan = {"up_proj": parallel.ColwiseParallel(), "down_proj": parallel.RowwiseParallel()}
        parallel.parallelize_module(model.model.layers[0].mlp, init_device_mesh("cpu", (2,)), plan)
        return model

    for name, scheme, shard in [
        ("llama", s.NVFP4, by_tensor),
        ("llama", s.FP8_ROW, by_tensor),
        ("gpt2", s.Q8_0, sharded),
        ("qwen3 moe", s.Q4_0, sharded),
    ]:
        model = accelerate(build(name, vocab_size=68), weights=scheme)
        inputs, before = batch(model), packed_bytes(model)
        expected = model(**inputs).logits
        shard(model).save_pretrained(folder / "saved")
        again = blasplan_torch.from_pretrained(folder / "saved")
        assert packed_bytes(again) == before, name
        assert torch.equal(again(**inputs).logits, expected), name
        distributed.barrier()


def mlp(hidden, scheme):
    torch.manual_seed(0)
    layers = nn.LayerNorm(64), nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 64)
    return accelerate(nn.Sequential(*layers), weights=scheme)


def split(model, mesh=None):
    plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh or init_device_mesh("cpu", (2,)), plan)


def assert_same(model, reference):
    x, results = torch.randn(5, 64, requires_grad=True), []
    for each in model, reference:
        y = each(x)
        results.append({"y": y + 0, "x": torch.autograd.grad(y.sin().sum(), x)[0] + 0})
    assert_close(*results)


def tensor_parallel(rank, folder):
    for scheme in s.Q4_0, s.NVFP4, s.FP8_ROW, BLOCKS:
        model = mlp(128, scheme)
        reference, before = with_plain_weights(model), packed_bytes(model)
        assert packed_bytes(split(model)) == halves(before)
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(bp, "dequantize")
            assert_same(model, reference)


def two_dimensions(rank, folder):
    for shape in (1, 2), (2, 1):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
        model = mlp(128, s.NVFP4)
        reference, before = with_plain_weights(model), packed_bytes(model)
        fsdp.fully_shard(split(model, mesh["tensor"]), mesh=mesh["data"])
        assert packed_bytes(model) == halves(before)
        for _ in range(2):
            assert_same(model, reference)


def shards_keep_a_common_scale(rank, folder):
    model, reference = sharded(mlp(128, s.NVFP4)), mlp(128, s.NVFP4)
    with pytest.raises(ValueError, match="shares a scale with the other ranks"):
        model[1].weight.to_local().mul_(rank + 2)
    assert_same(model, reference)


def shards_that_cannot_stay_packed(rank, folder):
    for hidden, scheme, shard, left in [
        (96, s.Q4_0, split, {"1.weight"}),
        (96, BLOCKS, sharded, {"3.weight"}),
        (33, s.FP8_ROW, sharded, {"3.weight"}),
    ]:
        model = mlp(hidden, scheme)
        reference = copy.deepcopy(model)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert packed_bytes(shard(model)).keys() == left
        assert any("shards are dequantized" in str(x.message) for x in caught)
        assert_same(model, reference)


def sharded_as_it_loads(rank, folder):
    from transformers.distributed import DistributedConfig

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    path, tokens = folder / "quantized", torch.arange(3, 19)[None]
    whole = blasplan_torch.from_pretrained(path)
    for way in "tp_size", "fsdp_size":
        options = {"distributed_config": DistributedConfig(**{way: 2})}
        stock = type(whole).from_pretrained(folder / "plain", **options)
        model = blasplan_torch.from_pretrained(path, **options)
        shards = {k: getattr(x, "to_local", x.detach)() for k, x in stock.named_parameters()}
        assert packed_bytes(model) == {k: shards[k].numel() // 2 for k in packed_bytes(whole)}
        assert packed_bytes(model) != packed_bytes(whole)
        torch.testing.assert_close(model(tokens).logits, whole(tokens).logits, rtol=1e-4, atol=1e-4)
        model.save_pretrained(folder / way)
        again = blasplan_torch.from_pretrained(folder / way)
        assert packed_bytes(again) == packed_bytes(whole)
        assert torch.equal(again(tokens).logits, whole(tokens).logits)


CASES = (
    ddp,
    broadcasts,
    fsdp1,
    fully_shard,
    fully_shard_frees_and_casts,
    sharded_state,
    saving_shards,
    tensor_parallel,
    two_dimensions,
    shards_keep_a_common_scale,
    sharded_as_it_loads,
    shards_that_cannot_stay_packed,
)


def work(rank, folder):
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", None, timedelta(seconds=60), 2, rank, store)
    for case in CASES:
        case(rank, folder)
        if rank == 0:
            print(case.__name__, flush=True)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sizes = {"intermediate_size": 128, "num_local_experts": 4}
    Folder(Path(sys.argv[1]), "mixtral", **sizes).quantize(gptq).write()
    torch.multiprocessing.start_processes(work, (Path(sys.argv[1]),), 2, start_method="fork")
