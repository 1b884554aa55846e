"""`accelerate` compiles the kernels that a model's calls then ask for.

Without a GPU the host plans as an H100 would, and runs nothing. So the layers can be large.
"""

import logging
from types import SimpleNamespace

import pytest

import blasplan as bp
from blasplan.engines import host
from blasplan.engines.host import HostEngine
from blasplan.frontend import precompiling
from blasplan.kernels.common.kernel import Kernel
from blasplan.plan import binding
from blasplan.runtime._program import HostProgram
from blasplan.steps.step import walk

from ..quantized_problems import planning_for
from ..torch_helpers import torch
from .conftest import model_gpu, speed_for
from .small_models import batch, blasplan_torch, build

Q4_0 = bp.schemes.Q4_0
LENGTHS = 1, 2, 7, 9, 23, 33, 70, 131, 250, 515, 1111, 2500


def sources(steps):
    return {step.launch().source for *_, step in walk(steps) if isinstance(step, Kernel)}


@pytest.fixture
def kernels(monkeypatch, precompiles, patch_gpu):
    """Those that were compiled `ahead`, and those that calls have `needed`."""
    found = SimpleNamespace(ahead=set(), needed=set(), is_over=False)

    def load(engine, schedule):
        def run(*arguments):
            found.needed |= sources(schedule.steps)
            if found.is_over:  # some programs outlive `cache_clear`
                host._interpret(schedule, *arguments)

        return HostProgram(run)

    monkeypatch.setattr(HostEngine, "precompile", lambda *x: found.ahead.update(sources(x[2])))
    monkeypatch.setattr(HostEngine, "load", load)
    monkeypatch.setattr(binding, "record", lambda *_: None)
    monkeypatch.setattr(precompiling, "LONGEST", 2600)
    with planning_for((9, 0)):
        model_gpu(patch_gpu, speed_for(1 << 26))
        yield found
    found.is_over = True


def unwritten(name, dtype=torch.bfloat16, **sizes):
    with torch.device("meta"):
        model = build(name, "meta", dtype, **sizes)
    return model.to_empty(device="cpu")


def check(kernels, module, call, **options):
    blasplan_torch.accelerate(module, **options)
    kernels.needed.clear()  # of what quantized the weights
    with torch.no_grad():
        for length in LENGTHS:
            call(length)
    assert kernels.needed and kernels.needed <= kernels.ahead


MLPS = {
    "quantized": ("llama", torch.bfloat16, 1024, {"weights": Q4_0}),
    "fp8": ("biased llama", torch.bfloat16, 2048, {"weights": Q4_0, "compute": "fp8"}),
    "plain": ("llama", torch.bfloat16, 256, {}),
    "float32": ("llama", torch.float32, 256, {}),
    "Conv1D": ("gpt2", torch.float16, 256, {"weights": Q4_0}),
}


@pytest.mark.parametrize("case", MLPS)
def test_an_mlp(kernels, case):
    name, dtype, width, options = MLPS[case]
    model = unwritten(name, dtype, hidden_size=width, intermediate_size=4 * width)
    mlp = next(x for key, x in model.named_modules() if key.endswith(".mlp"))
    check(kernels, mlp, lambda n: mlp(torch.empty(1, n, width, dtype=dtype)), **options)
    assert any("Quantizing" in source.text() for source in kernels.needed) == (case == "fp8")


@pytest.mark.parametrize(
    "name, weights", [("qwen3 moe", None), ("qwen3 moe", Q4_0), ("gpt-oss", Q4_0)]
)
def test_experts(kernels, name, weights):
    model = unwritten(name, hidden_size=512, intermediate_size=512, moe_intermediate_size=512)
    experts = model.model.layers[0].mlp.experts

    def call(n):
        x, weights = (torch.empty(n, side, dtype=torch.bfloat16) for side in (512, 2))
        experts(x, torch.empty(n, 2, dtype=torch.int64), weights)

    check(kernels, experts, call, weights=weights)


def test_a_layer_of_ours_and_an_unaligned_one(kernels):
    ours = blasplan_torch.Linear(256, 2 * 501, activation="silu", gated=True)
    model = torch.nn.Sequential(ours, torch.nn.Linear(501, 301)).bfloat16()
    check(kernels, model, lambda n: model(torch.empty(1, n, 256, dtype=torch.bfloat16)))


def test_layers_that_stay_with_torch_compile_nothing(kernels):
    blasplan_torch.accelerate(torch.nn.Linear(1024, 1024).bfloat16())
    blasplan_torch.accelerate(torch.nn.Linear(1001, 1001, device="meta").bfloat16())
    assert not kernels.ahead


def test_from_pretrained_does_it_too_unless_it_is_told_not_to(kernels, tmp_path):
    build("llama").save_pretrained(tmp_path)
    blasplan_torch.from_pretrained(tmp_path, weights=Q4_0, device="cpu", precompile=False)
    assert not kernels.ahead
    blasplan_torch.from_pretrained(tmp_path, weights=Q4_0, device="cpu")
    assert "mixed_input" in {source.name for source in kernels.ahead}


def test_on_the_host_nothing_is_planned(precompiles, monkeypatch):
    monkeypatch.setattr(precompiling, "_calls", lambda *_: pytest.fail("a layer was read"))
    model = blasplan_torch.accelerate(build("qwen3 moe"), weights=Q4_0)
    assert model(**batch(model)).logits.isfinite().all()


def test_no_new_length_compiles_a_kernel(torch_gpu, precompiles, tuning_folder, caplog):
    sizes = {"hidden_size": 256, "intermediate_size": 512}
    model = blasplan_torch.accelerate(build("llama", "cuda", torch.float16, **sizes), weights=Q4_0)
    with caplog.at_level(logging.INFO, "blasplan"), torch.no_grad():
        caplog.clear()
        for length in LENGTHS:
            assert model(batch(model, (1, length))["input_ids"]).logits.isfinite().all()
    assert "planned" in caplog.text and "compiled" not in caplog.text
