"""What a user waits for with an empty cache folder. Each contender has a process of its own."""

import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from statistics import median
from typing import Any, TypeVar

import torch

import blasplan as bp
from blasplan_torch import accelerate

from .llama import SIZES, build
from .report import table
from .timing import wall_clock

T = TypeVar("T")

_PROMPTS = 5, 13, 29, 45, 61, 90, 128, 200, 333, 700, 1100, 2500, 6000
_SIDES = (3, 3, 3), (4, 4, 4), (5, 7, 3), (6, 6, 6), (8, 8, 8), (7, 2, 5), (2, 2, 2)
_MATRICES = 1 << 18
_PATIENCE = 1.0  # seconds in which a kernel of its own can arrive


def _in_new_process(folder: str, work: Callable[[], T]) -> T:
    """NVRTC has a cache of its own, in the driver's."""
    paths = {"BLASPLAN_CACHE_DIR": folder, "CUDA_CACHE_PATH": f"{folder}/cuda"}
    with ProcessPoolExecutor(1, get_context("spawn"), _set_environment, (paths,)) as worker:
        return worker.submit(work).result()


def _set_environment(variables: dict[str, str]) -> None:
    os.environ.update(variables)


def _milliseconds(work: Callable[[], object]) -> float:
    return wall_clock(work, 1000)()


def _first_token(model: Any, length: int) -> float:
    tokens = torch.randint(model.config.vocab_size, (1, length), device=model.device)
    options = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": 1}
    return _milliseconds(lambda: model.generate(tokens, **options))


def _stalls(options: dict[str, Any] | None, may_use_cudnn: bool) -> list[float]:
    """The time of `accelerate`, and what each length takes beyond its later calls."""
    torch.backends.cuda.enable_cudnn_sdp(may_use_cudnn)  # which plans each new length too
    model = build(SIZES)
    _first_token(model, 2)  # torch's own start
    times = [_milliseconds(lambda: options and accelerate(model, **options))]
    for length in _PROMPTS:
        first, *later = [_first_token(model, length) for _ in range(4)]
        times.append(first - median(later))
    return times


def prompts(options: Namespace) -> str:
    packed = {"weights": bp.schemes.Q4_0}
    contenders = {  # with the name of each one's cache folder
        "bfloat16, stock": ("stock", None, True),
        "Q4_0": ("default", packed, True),
        "Without cuDNN's attention: Q4_0": ("ahead", packed, False),
        "Kernels on disk": ("ahead", packed, False),
        "`precompile=False`": ("lazy", packed | {"precompile": False}, False),
    }
    with tempfile.TemporaryDirectory() as folder:
        columns = [
            _in_new_process(f"{folder}/{own}", partial(_stalls, *settings))
            for own, *settings in contenders.values()
        ]
    names = "`accelerate`", *[f"First token after {n}, over warm" for n in _PROMPTS]
    return table(("Llama 8B, ms", *contenders), zip(names, *columns, strict=True))


def _first_calls(multiply: Callable[..., Any]) -> list[tuple[float, float, float]]:
    found = []
    for m, n, k in _SIDES:
        a, b = (torch.randn(_MATRICES, *sides, device="cuda") for sides in ((m, k), (k, n)))
        out = a.new_empty(_MATRICES, m, n)
        clock = partial(_milliseconds, partial(multiply, a, b, out=out))
        first, second, result = clock(), clock(), out.clone()
        time.sleep(_PATIENCE)
        found.append((first, second, median([clock() for _ in range(9)])))
        torch.testing.assert_close(out.double(), a.double() @ b.double(), rtol=0, atol=1e-4)
        if not torch.equal(result, out):
            raise AssertionError("the bits have changed")
    return found


def small_matrices(options: Namespace) -> str:
    with tempfile.TemporaryDirectory() as folder:
        ours, torchs = (
            _in_new_process(folder, partial(_first_calls, f)) for f in (bp.matmul, torch.bmm)
        )
    lines = [
        ("{0}x{2} by {2}x{1}".format(*sides), *[1e3 * x for x in (*own, other[0], other[2])])
        for sides, own, other in zip(_SIDES, ours, torchs, strict=True)
    ]
    header = "First call", "Second", "A second later", "torch: first call", "A second later"
    return table((f"{_MATRICES} float32 products, in this order", *header), lines)
