"""The sections, and a way to run them in which one failure loses no other figure."""

import sys
import time
import traceback
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context

import cupy
import torch
from nvmath.bindings import cublasLt

import blasplan as bp

from . import (
    accuracy,
    calls,
    cold_starts,
    compiled,
    device,
    einsum,
    extents,
    finetuning,
    fit,
    fp8,
    fp8_quality,
    functions,
    generation,
    layers,
    lengths,
    lists,
    llama,
    middling,
    models,
    packed,
    perplexity,
    precision,
    programs,
    ragged,
    segments,
    structure,
    sweep,
)
from .specialists import dense, epilogues, experts


def under_jit(options: Namespace) -> str:
    from . import jax_programs  # only this section needs JAX

    return jax_programs.run(options)


Part = Callable[[Namespace], str]
SECTIONS: dict[str, list[Part]] = {
    "calls": [calls.per_call, calls.decoder, calls.host],
    "lengths": [lengths.first_calls, lengths.families, lengths.flood],
    "device": [device.run],
    "sweep": [sweep.run],
    "fp8": [fp8.products, fp8.conversions],
    "packed": [packed.run, packed.part_waves, llama.run],
    "layers": [layers.run],
    "ragged": [ragged.products, ragged.gates, ragged.layers],
    "dense-fp8": [dense.run],
    "experts": [experts.run],
    "epilogues": [epilogues.run, functions.built_in, functions.tracing, functions.compiling],
    "segments": [segments.run],
    "structure": [structure.run],
    "lists": [lists.run],
    "middling": [middling.beside_peers, middling.every_side],
    "einsum": [einsum.named, einsum.drawn, einsum.per_call],
    "extents": [extents.first_calls, extents.dmrg],
    "interleaved": [einsum.interleaved],
    "programs": [programs.run],
    "models": [models.run, models.in_graphs],
    "generate": [generation.decoding],
    "cold-starts": [cold_starts.prompts, cold_starts.small_matrices],
    "qlora": [finetuning.run],
    "compiled": [compiled.decoding],
    "float32-models": [models.float32],  # only if it is asked for, as "models" has its rows
    "fp8-models": [models.fp8],
    "quality": [perplexity.run, fp8_quality.run],  # only if asked for, as it downloads a model
    "fit": [fit.run],  # only if it is asked for
    # These two are last, as JAX keeps the memory that it has had.
    "precision": [precision.products, accuracy.errors, precision.beside_jax],
    "jax": [under_jit],
}


def _versions(options: Namespace) -> str:
    print(f"measuring {bp.__file__}", file=sys.stderr)  # a clone shadows an installed copy
    return (
        f"{torch.cuda.get_device_name()}, cuBLASLt {cublasLt.get_version()}, "
        f"torch {torch.__version__}, CuPy {cupy.__version__}, nvmath {version('nvmath-python')}"
    )


def _measure(part: Part, options: Namespace) -> str:
    torch.manual_seed(0)
    start = time.monotonic()
    text = part(options)
    torch.cuda.empty_cache()
    print(f"{_name(part)} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return text


def _name(part: Part) -> str:
    return f"{part.__module__}.{part.__name__}"


def run(options: Namespace) -> list[str]:
    """Print each part as it ends, and name those that failed.

    They run in a worker, which is replaced after a failure: that may have spoilt its CUDA context.
    """
    jobs: deque[tuple[str, Part]] = deque([("", _versions)])
    for name in options.only:
        jobs += [("" if i else f"## {name}\n\n", part) for i, part in enumerate(SECTIONS[name])]
    failed = []
    while jobs:
        with ProcessPoolExecutor(1, get_context("spawn")) as worker:
            try:
                while jobs:
                    heading, part = jobs.popleft()
                    print(heading, end="", flush=True)
                    print(worker.submit(_measure, part, options).result(), end="\n\n", flush=True)
            except Exception:
                traceback.print_exc()
                print(f"**`{_name(part)}` failed.**\n", flush=True)
                failed.append(_name(part))
    return failed
