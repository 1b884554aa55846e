"""Random layers in each checkpoint format, packed here with NumPy, beside their float64 weights."""

import json
from typing import NamedTuple

import numpy as np

from blasplan.core.dtypes import NF4
from blasplan.operands.formats import LEVELS

from .. import reference as ref
from ..torch_helpers import torch

STATE = "weight.quant_state.bitsandbytes__nf4"


class Case(NamedTuple):
    tensors: dict
    config: dict
    weight: np.ndarray  # (N, K)

    def layer(self, lib, **keywords):
        from blasplan_torch import Linear

        tensors = {name: x.to(device_of(lib)) for name, x in self.tensors.items()}
        return Linear.from_checkpoint(tensors, self.config, **keywords)

    def with_bias(self, dtype=torch.float32):
        bias = np.random.default_rng(1).normal(size=len(self.weight))
        return self._replace(tensors=self.tensors | {"bias": torch.tensor(bias).to(dtype)})

    def check(self, lib, layer, dtype=torch.float16, activation=None):
        x = inputs(lib, self.weight.shape[1], dtype)
        assert_product(layer(x), x, self.weight, self.tensors.get("bias"), activation)


def device_of(lib):
    return "cuda" if lib.on_gpu else "cpu"


def wide(x):
    return x.detach().cpu().double().numpy()


def inputs(lib, k, dtype=torch.float16, seed=0):
    values = np.random.default_rng(seed).normal(size=(2, 3, k))
    return torch.tensor(values).to(dtype).to(device_of(lib))


def assert_product(found, x, weight, bias=None, activation=None):
    """Each weight may be rounded to the type of `x`. No activation has a slope above 1.13."""
    assert found.dtype == x.dtype and found.shape == (*x.shape[:-1], len(weight))
    bias = 0 if bias is None else wide(bias)
    expected, sizes = wide(x) @ weight.T + bias, abs(wide(x)) @ abs(weight.T) + abs(bias)
    bound = (1.01 * torch.finfo(x.dtype).eps + 2 * ref.TERM_ERROR["f32"]) * sizes
    if activation:
        expected, bound = ref.ACTIVATIONS[activation](expected), 1.13 * bound
    bound += ref.rounding(str(x.dtype).removeprefix("torch."), expected)
    np.testing.assert_array_less(abs(wide(found) - expected), bound)


def words(codes, bits, order=None):
    """int32 along the last axis. Place i of a word, from its low end, has its code `order[i]`."""
    count = 32 // bits
    codes = np.pad(codes, ((0, 0), (0, -codes.shape[1] % count))).astype(np.uint32)
    fields = [codes[:, j::count] << bits * i for i, j in enumerate(order or range(count))]
    return torch.tensor(np.ascontiguousarray(sum(fields)).view(np.int32))


def _scales(rng, shape, dtype, size):
    return torch.tensor(rng.uniform(0.5, 2, shape) * size).to(dtype)


def _spread(grid, block, shape):
    return grid.repeat(block[0], 0).repeat(block[1], 1)[: shape[0], : shape[1]]


def _integers(n, k, bits, size, is_symmetric, order, dtype, seed):
    rng, count = np.random.default_rng(seed), -(-k // size)
    codes, zeros = rng.integers(2**bits, size=(n, k)), rng.integers(2**bits, size=(n, count))
    zeros[0], zeros[-1] = 0, 2**bits - 1
    if is_symmetric:
        zeros[:] = 2 ** (bits - 1)
    groups = np.arange(k) // size
    if order == "shuffled":
        groups = rng.permutation(groups)
    elif order == "uneven":  # and one group is empty
        groups = rng.integers(1, count, size=k)
    scales = _scales(rng, (n, count), dtype, 2.0 ** -(bits + 2))
    weight = (codes - zeros[:, groups]) * wide(scales)[:, groups]
    return codes, zeros, scales, torch.tensor(groups).int(), weight


def gptq(n=40, k=128, bits=4, size=32, sym=False, order=None, version="gptq", seed=0):
    width = k if size == -1 else size
    codes, zeros, scales, groups, weight = _integers(
        n, k, bits, width, sym, order, torch.half, seed
    )
    tensors = {
        "qweight": words(codes, bits).T.contiguous(),
        "qzeros": words(zeros.T, bits) - (version == "gptq") * (0xFFFFFFFF // (2**bits - 1)),
        "scales": scales.T.contiguous(),
        "g_idx": groups,
    }
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": sym}
    config["meta"] = {"quantizer": ["gptqmodel:5.0.0"]}
    return Case(tensors, config | {"desc_act": bool(order), "checkpoint_format": version}, weight)


def awq(n=40, k=128, size=32, seed=0):
    codes, zeros, scales, _, weight = _integers(n, k, 4, size, False, None, torch.half, seed)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    tensors = {
        "qweight": words(codes.T, 4, order),
        "qzeros": words(zeros.T, 4, order),
        "scales": scales.T.contiguous(),
    }
    config = {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True}
    return Case(tensors, config | {"version": "GEMM"}, weight)


def _compressed_config(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def pack_quantized(n=44, k=128, bits=4, size=32, sym=False, order=None, seed=0):
    parts = _integers(n, k, bits, size or k, sym, order, torch.bfloat16, seed)
    codes, zeros, scales, groups, weight = parts
    tensors = {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor([n, k]),
    }
    if not sym:
        tensors["weight_zero_point"] = words(zeros.T, bits).T.contiguous()
    if order:
        tensors["weight_g_idx"] = groups
    config = _compressed_config(
        "pack-quantized",
        type="int",
        num_bits=bits,
        symmetric=sym,
        strategy="group" if size else "channel",
        group_size=size,
        actorder="group" if order else None,
    )
    return Case(tensors, config, weight)


def _floats(n, k, block, dtype, seed):
    rng = np.random.default_rng(seed)
    values = torch.tensor(rng.normal(size=(n, k)) * 50).float().to(torch.float8_e4m3fn)
    scales = _scales(rng, (-(-n // block[0]), -(-k // block[1])), dtype, 2.0**-9)
    return values, scales, wide(values) * _spread(wide(scales), block, (n, k))


def float_quantized(strategy, n=40, k=128, seed=0):
    block = {"tensor": (n, k), "channel": (1, k), "block": (16, 64)}[strategy]
    values, scales, weight = _floats(n, k, block, torch.bfloat16, seed)
    config = _compressed_config(
        "float-quantized", type="float", num_bits=8, strategy=strategy, block_structure=list(block)
    )
    scales = scales[0] if strategy == "tensor" else scales
    return Case({"weight": values, "weight_scale": scales}, config, weight)


def block_fp8(n=136, k=160, dtype=torch.float32, seed=0):
    values, scales, weight = _floats(n, k, (128, 128), dtype, seed)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return Case({"weight": values, "weight_scale_inv": scales}, config, weight)


def nf4(n=40, k=128, nested=False, storage=torch.uint8, seed=0):
    rng, count = np.random.default_rng(seed), -(-n * k // 64)
    codes = rng.integers(16, size=n * k + n * k % 2, dtype=np.uint8)
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [n, k]}
    tensors = {
        "weight": torch.tensor(16 * codes[::2] + codes[1::2]).view(storage)[:, None],
        "weight.absmax": _scales(rng, count, torch.float32, 0.25),
        "weight.quant_map": torch.tensor(LEVELS[NF4]),
    }
    scales = wide(tensors["weight.absmax"])
    if nested:
        state |= {"nested_blocksize": 32, "nested_dtype": "float32", "nested_offset": 0.25}
        inner = rng.integers(256, size=count, dtype=np.uint8)
        outer = _scales(rng, -(-count // 32), torch.float32, 0.05)
        levels = torch.tensor(np.sort(rng.uniform(-1, 1, 256))).float()
        tensors["weight.absmax"] = torch.tensor(inner)
        tensors |= {"weight.nested_absmax": outer, "weight.nested_quant_map": levels}
        scales = wide(levels)[inner] * wide(outer).repeat(32)[:count] + 0.25
    tensors[STATE] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    weight = np.array(LEVELS[NF4])[codes[: n * k]] * scales.repeat(64)[: n * k]
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    return Case(tensors, config, weight.reshape(n, k))


def fbgemm_fp8(n=40, k=128, seed=0):
    values, scales, weight = _floats(n, k, (1, k), torch.float32, seed)
    config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    return Case({"weight": values, "weight_scale": scales}, config, weight)


def _e2m1(rng, n, k):
    codes = rng.integers(16, size=(n, k), dtype=np.uint8)
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * np.where(codes > 7, -1, 1)
    return torch.tensor(codes[:, ::2] + 16 * codes[:, 1::2]), levels


def nvfp4(maker, n=40, k=128, seed=0):
    rng = np.random.default_rng(seed)
    values, levels = _e2m1(rng, n, k)
    scales = _scales(rng, (n, k // 16), torch.float8_e4m3fn, 100)
    overall = _scales(rng, (), torch.float32, 2.0**-11)
    weight = levels * wide(scales).repeat(16, 1)
    if maker == "modelopt":
        tensors = {"weight": values, "weight_scale": scales, "weight_scale_2": overall}
        config = {"quant_method": maker, "quant_algo": "NVFP4", "group_size": 16}
        return Case(tensors | {"input_scale": torch.ones(())}, config, weight * wide(overall))
    tensors = {"weight_packed": values, "weight_scale": scales}
    tensors |= {"weight_global_scale": 1 / overall[None], "input_global_scale": torch.ones(1)}
    config = _compressed_config(
        "nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16
    )
    return Case(tensors, config, weight / wide(tensors["weight_global_scale"]))


def mx(maker, bits, n=40, k=128, seed=0):
    rng = np.random.default_rng(seed)
    values, levels = _e2m1(rng, n, k)
    if bits == 8:
        values = torch.tensor(rng.normal(size=(n, k)) * 2).float().to(torch.float8_e4m3fn)
        levels = wide(values)
    exponents = rng.integers(120, 124, size=(n, k // 32), dtype=np.uint8)
    weight = levels * 2.0 ** (exponents.repeat(32, 1) - 127.0)
    tensors = {"weight": values, "weight_scale": torch.tensor(exponents)}
    if maker == "modelopt":
        return Case(tensors, {"quant_method": maker, "quant_algo": f"MXFP{bits}"}, weight)
    if bits == 4:
        tensors["weight_packed"] = tensors.pop("weight")
    format = "mxfp4-pack-quantized" if bits == 4 else "mxfp8-quantized"
    config = _compressed_config(format, type="float", num_bits=bits, group_size=32)
    return Case(tensors, config, weight)


def modelopt_fp8(algo, n=40, k=128, seed=0):
    block = {"FP8": (n, k), "FP8_PER_CHANNEL_PER_TOKEN": (1, k), "FP8_PB_WO": (128, 128)}[algo]
    values, scales, weight = _floats(n, k, block, torch.float32, seed)
    scales = scales[:, None, :, None] if algo == "FP8_PB_WO" else scales.squeeze()
    config = {"quant_method": "modelopt", "quant_algo": algo}
    return Case({"weight": values, "weight_scale": scales}, config, weight)
