"""The models, layers and exported programs that each release has stored, in `data/`.

`python -m tests.released.torch_samples FOLDER DEVICE` stores those of the installed release. Each
is stored with its input, and with what the release computed from that.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from transformers.integrations.moe import use_experts_implementation
from transformers.pytorch_utils import Conv1D

import blasplan as bp
import blasplan_torch
from blasplan_torch import Linear

WIDTH, ROWS = 32, 6


class GatedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.act = nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x)) + x


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x):
        q, k, v = self.q(x), self.k(x), self.v(x)
        return (q @ k.mT).softmax(-1) @ v


class Config:
    """What experts need of a configuration. One of transformers' own might not unpickle later."""

    def __init__(self):
        self._experts_implementation_internal = "eager"

    @property
    def _experts_implementation(self):
        return self._experts_implementation_internal


@use_experts_implementation
class Experts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.num_experts, self.act_fn = 3, nn.SiLU()
        self.gate_up_proj = nn.Parameter(torch.randn(3, 2 * WIDTH, WIDTH) / 6)
        self.down_proj = nn.Parameter(torch.randn(3, WIDTH, WIDTH) / 6)

    def forward(self, x, chosen, weights):
        gate, up = (self.gate_up_proj[chosen] @ x[:, None, :, None]).chunk(2, -2)
        rows = (self.down_proj[chosen] @ (self.act_fn(gate) * up))[..., 0]
        return (rows * weights[..., None]).sum(1)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = Experts(Config())

    def forward(self, x):
        chosen = torch.arange(2 * len(x), device=x.device).view(-1, 2) % 3
        return self.experts(x, chosen, x[:, :2].sigmoid())


def model():
    """It has one of everything that `accelerate` changes."""
    return nn.Sequential(
        nn.Linear(WIDTH, WIDTH),
        nn.GELU(),
        Attention(),
        GatedMLP(),
        Conv1D(WIDTH, WIDTH),
        Linear(WIDTH, 2 * WIDTH, activation="silu", gated=True),
        Mixture(),
    )


def _reordered_layer():
    """GPTQ with act-order, so it has zero points and `columns`."""

    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape).int()

    tensors = {
        "qweight": words(WIDTH // 8, 16),
        "qzeros": words(2, 2) & 0x77777777,
        "scales": torch.rand(2, 16).half() / 8,
        "g_idx": torch.arange(WIDTH).int() % 2,
    }
    config = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": False, "desc_act": True}
    return Linear.from_checkpoint(tensors, config)


def _quantized_layer(scheme, **options):
    weight = bp.quantize(torch.randn(16, WIDTH), scheme)
    return Linear.from_quantized(weight, torch.randn(16), **options)


# Each makes a module of the same form, with other numbers every time.
MODULES = {
    "accelerated": lambda: blasplan_torch.accelerate(model()),
    "quantized": lambda: blasplan_torch.accelerate(model(), weights=bp.schemes.Q8_0),
    "layer_q4_0": lambda: _quantized_layer(bp.schemes.Q4_0, activation="relu", gated=True),
    "layer_nvfp4": lambda: _quantized_layer(bp.schemes.NVFP4),
    "layer_gptq": _reordered_layer,
}


class Product(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(*shape) / 6)
        self.bias = nn.Parameter(torch.randn(16))
        self.register_buffer("ends", torch.tensor([2, 2, 8]))
        self.register_buffer("index", torch.tensor([5, 0, 1, 1, 4, 3, 2, 0]))

    def forward(self, x):
        return self.function(self, x)


def _plain(self, x):
    options = {"alpha": 0.5, "activation": functional.silu, "strategy": "general"}
    return bp.matmul(x, bp.transpose(self.weight), bias=self.bias, **options)


def _planned_for_the_compiler(self, x):
    return bp.matmul(x, self.weight, c=x[:, :16], beta=2, activation="relu")


def _irregular(self, x):
    options = {"offsets": self.ends, "a_index": self.index, "activation": "gelu", "gated": True}
    return bp.matmul(x, self.weight, bias=self.bias, **options)


def _contraction(self, x):
    return bp.einsum("ti,ij,j->t", x, self.weight, self.bias)


EXPORTED = {
    "matmul": lambda: Product(_plain, 16, WIDTH),
    "matmul_with_c": lambda: Product(_planned_for_the_compiler, WIDTH, 16),
    "quantized_matmul": lambda: _quantized_layer(bp.schemes.Q4_0, activation="silu"),
    "irregular_matmul": lambda: Product(_irregular, 3, WIDTH, 16),
    "contract": lambda: Product(_contraction, WIDTH, 16),
}


def store(folder, device):
    torch.manual_seed(0)
    x, results = torch.randn(ROWS, WIDTH).to(device), {}
    for name, make in MODULES.items():
        module = make().to(device)
        results[name] = module(x).detach()
        torch.save(module, folder / f"{name}.model.pt")
        torch.save(module.state_dict(), folder / f"{name}.state.pt")
    for name, make in EXPORTED.items():
        module, leaf = make().to(device), x.clone().requires_grad_()
        y = module(leaf)
        results[name], results[f"{name} gradient"] = y.detach(), *torch.autograd.grad(y.sum(), leaf)
        program = torch.export.export(module, (leaf,), strict=True)
        for node in program.graph.nodes:  # which would hold this machine's paths
            node.meta.pop("stack_trace", None)
        torch.export.save(program, folder / f"{name}.pt2")
    torch.save({"input": x, **results}, folder / "results.pt")


if __name__ == "__main__":
    from . import torch_samples  # pickles must name the classes by their module

    torch_samples.store(Path(sys.argv[1]), sys.argv[2])
