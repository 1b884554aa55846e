"""What quantizing costs: a language model's perplexity, beside the size of its weights.

The text is cut into windows, and every token of a window but the first is predicted from those
before it. It needs no GPU: `python -m benchmarks.perplexity`.
"""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

import blasplan as bp
import blasplan_torch

from .report import table


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("quality").add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a plain one: a hub name or a folder")
    add(
        "--calibrated",
        nargs="+",
        default=[],
        help="its quantized checkpoints: hub names or folders, which may end in /FILE.gguf",
    )
    schemes = ["Q8_0", "FP8_ROW", "Q4_0", "NVFP4", "MXFP4"]
    add("--schemes", nargs="*", default=schemes, choices=bp.schemes.__all__, help="to round it to")
    add("--text", type=Path, help="a file; by default the language reference that Python ships")
    add("--windows", type=int, default=8, help="how many to read from the start of the text")
    add("--context", type=int, default=1024, help="the tokens in a window")


def windows_of(options: Namespace, most: int) -> Tensor:
    text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    count = min(most, len(tokens) // options.context)
    if count < 1:
        raise ValueError(f"the text has {len(tokens)} tokens, which fill no window")
    return tokens[: count * options.context].view(count, -1)


def _nbytes(x: Any) -> int:
    return x.values.nbytes + x.scales.nbytes if isinstance(x, bp.Quantized) else x.nbytes


@torch.no_grad()
def _row(label: str, windows: Tensor, name: str, **options: Any) -> tuple[object, ...]:
    model = blasplan_torch.from_pretrained(name, **options)
    losses = [model(x, labels=x).loss.item() for x in windows[:, None].to(model.device)]
    ends = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    matrices = [x for x in model.parameters() if x.ndim > 1 and all(x is not y for y in ends)]
    size = sum(map(_nbytes, matrices))
    bits = 8 * size / sum(x.numel() for x in matrices)
    return label, size / 1e6, bits, f"{math.exp(sum(losses) / len(losses)):.2f}"


def run(options: Namespace) -> str:
    windows = windows_of(options, options.windows)
    dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    rows = [_row("Plain", windows, options.model, dtype=dtype)]
    for name in options.schemes:
        scheme = getattr(bp.schemes, name)
        rows.append(_row(f"`weights={name}`", windows, options.model, dtype=dtype, weights=scheme))
    for name in options.calibrated:
        folder, _, file = name.rpartition("/") if name.endswith(".gguf") else (name, "", None)
        rows.append(_row(f"`{file or name}`", windows, folder or ".", dtype=dtype, gguf_file=file))
    return (
        f"{options.model} on {len(windows)} windows of {options.context} tokens, "
        f"computed in {dtype}. Sizes leave out the embeddings and the head.\n\n"
        + table(("Weights", "MB", "Bits for each", "Perplexity"), rows)
    )


if __name__ == "__main__":
    parser = ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    add_options(parser)
    print(run(parser.parse_args()))
