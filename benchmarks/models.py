"""Whole models of transformers with random weights, in wall time, stock and accelerated."""

import copy
import json
import multiprocessing
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import torch
from torch import Tensor

import blasplan as bp
import blasplan_torch

from .chart import draw_models
from .llama import decoding_step
from .report import table
from .timing import graph_clock, medians, side_stream, wall_clock

Step = Callable[[], Tensor]


class Model(NamedTuple):
    architecture: str
    sizes: dict[str, int]
    layers: int
    dtype: torch.dtype = torch.bfloat16
    compute: str | None = None


class Phase(NamedTuple):
    name: str
    sequences: int
    tokens: int
    is_training: bool = False


class Row(NamedTuple):
    model: str
    phase: str
    mode: str
    stock: float
    accelerated: float

    @property
    def speedup(self) -> float:
        return self.stock / self.accelerated


Job = tuple[str, tuple[Phase, ...], str]  # for one process: a model, its phases and a mode
EAGER, COMPILED, GRAPHS = "eager", "compiled", "compiled, CUDA graphs"

_HEADS = {"vocab_size": 32000, "hidden_size": 2048, "num_attention_heads": 32}
MODELS = {
    "Llama": Model(
        "LlamaForCausalLM", {**_HEADS, "intermediate_size": 8192, "num_key_value_heads": 8}, 8
    ),
    "GPT-2": Model("GPT2LMHeadModel", {}, 12),
    "Qwen3-MoE": Model(
        "Qwen3MoeForCausalLM",
        {**_HEADS, "head_dim": 128, "num_key_value_heads": 4}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        2,
    ),
    "ViT-B": Model("ViTForImageClassification", {"num_labels": 1000}, 12),
}
FLOAT32 = {
    "BERT, float32": Model("BertForMaskedLM", {}, 12, torch.float32),
    "GPT-2, float32": Model("GPT2LMHeadModel", {}, 12, torch.float32),
}
_WIDE = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
FP8 = {"Llama of width 4096": Model("LlamaForCausalLM", _HEADS | _WIDE, 4, compute="fp8")}
_ALL = MODELS | FLOAT32 | FP8
TEXT = (
    Phase("forward", 8, 1),
    Phase("forward", 8, 512),
    Phase("training", 2, 128, True),
    Phase("training", 8, 512, True),
)
IMAGES = Phase("forward", 1, 197), Phase("forward", 32, 197), Phase("training", 32, 197, True)
BATCHES = Phase("forward", 8, 512), Phase("training", 8, 512, True)
_COMPILED_LAYERS = 2
_SECONDS = 1.6  # for the timings of one row
_WARM_UP = 20  # calls, after which those that recur are replayed


def build(name: str, layers: int | None = None) -> Any:
    import transformers

    model = _ALL[name]
    cls = getattr(transformers, model.architecture)
    config = cls.config_class(**model.sizes, num_hidden_layers=layers or model.layers)
    torch.manual_seed(0)
    with torch.device("cuda"):
        return cls._from_config(config, dtype=model.dtype).eval()


def phases(name: str) -> tuple[Phase, ...]:
    return IMAGES if name == "ViT-B" else TEXT


def step(model: Any, phase: Phase) -> Step:
    """A forward pass, or a forward and a backward pass, which gives the logits."""
    torch.manual_seed(0)
    if model.main_input_name == "pixel_values":
        pixels = torch.randn(phase.sequences, 3, 224, 224, device="cuda", dtype=torch.bfloat16)
        inputs, labels = {"pixel_values": pixels}, torch.arange(phase.sequences, device="cuda")
    else:
        labels = torch.randint(model.config.vocab_size, phase[1:3], device="cuda")
        inputs = {"input_ids": labels, "use_cache": False}
    parameters = list(model.parameters())

    def forward() -> Tensor:
        with torch.no_grad():
            return model(**inputs).logits

    def training() -> Tensor:
        output = model(**inputs, labels=labels)
        output.loss.backward()
        for parameter in parameters:
            parameter.grad = None
        return output.logits.detach()

    return training if phase.is_training else forward


def _check(found: Tensor, expected: Tensor, tolerance: float) -> None:
    """By each token's logits. Rounding sends a few tokens to other experts, in either model."""
    errors = (found - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
    if not (errors.isfinite().all() and errors.median() < tolerance):
        raise AssertionError(f"the logits differ by {errors.median():.3f}")


def prepare(models: dict[str, Any], phase: Phase, is_fp8: bool = False) -> dict[str, Step]:
    steps, logits = {}, []
    for way, model in models.items():
        steps[way] = step(model.train(phase.is_training), phase)
        logits.append(steps[way]().clone())  # from the same seed, for dropout
    # Random weights amplify FP8's rounding to about a quarter. Unrelated logits differ by 1.4.
    tolerance = 1e-3 if logits[0].dtype == torch.float32 else 0.5 if is_fp8 else 0.05
    for found in logits[1:]:
        _check(found, logits[0], tolerance)
    return steps


def race(steps: dict[str, Step], seconds: float = _SECONDS) -> dict[str, float]:
    """Many short turns, as the host's speed drifts."""
    start = time.perf_counter()
    for each in steps.values():
        each()
    torch.cuda.synchronize()
    once = time.perf_counter() - start
    for each in list(steps.values()) * min(_WARM_UP, int(seconds / once / 2)):
        each()

    def twice(each: Step) -> Step:
        return lambda: (each().shape, each())[1]

    clocks = {way: wall_clock(twice(each), 2) for way, each in steps.items()}
    return medians(clocks, max(5, int(seconds / once / 2)))


def contenders(name: str, mode: str) -> dict[str, Any]:
    stock = build(name, None if mode == EAGER else _COMPILED_LAYERS)
    accelerated = blasplan_torch.accelerate(copy.deepcopy(stock), compute=_ALL[name].compute)
    models = {"stock": stock, "accelerated": accelerated}
    if mode != EAGER:
        own = "reduce-overhead" if mode == GRAPHS else None
        models = {way: torch.compile(x, dynamic=False, mode=own) for way, x in models.items()}
    return models


def _measure(name: str, chosen: tuple[Phase, ...], mode: str, gate: Any) -> list[Row]:
    """Every process gets ready at once, and then each has the machine to itself."""
    ready, turn = gate
    try:
        models = contenders(name, mode)
        steps = [prepare(models, phase, name in FP8) for phase in chosen]
        torch.cuda.empty_cache()
    finally:
        ready.wait()
    rows = []
    mode += ", float32" * (name in FLOAT32) + ", FP8" * (name in FP8)
    with turn:
        for phase, each in zip(chosen, steps, strict=True):
            for model in models.values():
                model.train(phase.is_training)
            label = f"{phase.name}, {phase.sequences} x {phase.tokens}"
            rows.append(Row(name, label, mode, **race(each)))
        torch.cuda.empty_cache()
    return rows


def decode_in_a_graph(sequences: int, layers: int = 16) -> Row:
    with side_stream(), torch.no_grad():
        stock = build("Llama", layers)
        packed = blasplan_torch.accelerate(copy.deepcopy(stock), weights=bp.schemes.Q4_0)
        steps = {"stock": decoding_step(stock, sequences)}
        steps["accelerated"] = decoding_step(packed, sequences)
        times = medians({way: graph_clock([each]) for way, each in steps.items()}, 7)
    return Row("Llama", f"decoding, {sequences} x 1", "Q4_0, in a CUDA graph", **times)


def _summary(rows: list[Row]) -> str:
    groups = {mode: [x for x in rows if x.mode == mode] for _, _, mode, *_ in rows}
    groups["all float32"] = [row for row in rows if row.model in FLOAT32]
    lines = []
    for mode, group in filter(lambda x: x[1], groups.items()):
        speedups, worst = [row.speedup for row in group], min(group, key=lambda x: x.speedup)
        figures = geometric_mean(speedups), median(speedups), worst.speedup
        lines.append((mode, len(group), *figures, f"{worst.model}, {worst.phase}"))
    return table(
        ("Speed-up over the stock model", "Rows", "Mean", "Median", "Worst", "Worst row"), lines
    )


def _report(rows: list[Row]) -> str:
    header = "Model", "Phase", "Mode", "Stock", "Accelerated", "Speed-up"
    return f"{_summary(rows)}\n\n{table(header, [(*row, row.speedup) for row in rows])}"


def _in_processes(jobs: list[Job], options: Namespace) -> list[Row]:
    jobs = [job for job in jobs if "compile" in options.peers or job[2] == EAGER]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        gate = manager.Barrier(len(jobs)), manager.Lock()
        futures = [pool.submit(_measure, *job, gate) for job in jobs]
        return [row for future in futures for row in future.result()]


def _float32_jobs() -> list[Job]:
    return [(name, BATCHES, mode) for mode in (EAGER, COMPILED) for name in FLOAT32]


def float32(options: Namespace) -> str:
    """Those rows of `run` alone."""
    return _report(_in_processes(_float32_jobs(), options))


def fp8(options: Namespace) -> str:
    """Prefill and training with `compute="fp8"`."""
    jobs: list[Job] = [(name, BATCHES, EAGER) for name in FP8]
    jobs += [(name, (phase,), COMPILED) for name in FP8 for phase in BATCHES]
    return _report(_in_processes(jobs, options))


def in_graphs(options: Namespace) -> str:
    """Inference with `mode="reduce-overhead"`, where the graph pass takes torch's products too."""
    jobs = [(name, (x,), GRAPHS) for name in MODELS for x in phases(name) if not x.is_training]
    return _report(_in_processes([*jobs], options))


def run(options: Namespace) -> str:
    jobs: list[Job] = [(name, phases(name), EAGER) for name in MODELS]
    jobs += [(name, (phase,), COMPILED) for name in MODELS for phase in phases(name)]
    rows = _in_processes(jobs + _float32_jobs(), options)
    rows += [decode_in_a_graph(sequences) for sequences in (1, 8)]
    (options.output / "models.json").write_text(json.dumps([row._asdict() for row in rows]))
    draw_models(options.output / "models.json", options.output / "models.svg")
    return _report(rows)
