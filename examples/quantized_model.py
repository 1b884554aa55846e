"""Quantize a language model to 4 bits, save it as a GPTQ checkpoint, load that, and generate."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import blasplan_torch

GROUP = 32
CONFIG = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": GROUP}


def words(codes: Tensor) -> Tensor:
    """Eight neighbours of a row in each int32, from its lowest bits upwards."""
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte().contiguous().view(torch.int32)


def quantize(weight: Tensor) -> dict[str, Tensor]:
    """GPTQ's tensors for a weight of (N, K), which is rounded in place to what they stand for."""
    groups = weight.unflatten(1, (-1, GROUP))
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=1e-4).half()
    zeros = (-low / scales).round()
    codes = (groups / scales + zeros).round().clamp(0, 15)
    groups.copy_((codes - zeros) * scales)
    return {
        "qweight": words(codes.flatten(1)).T.contiguous(),
        "qzeros": words(zeros[..., 0].T),
        "scales": scales[..., 0].T.contiguous(),
        "g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // GROUP,
    }


def save_quantized(model: Any, folder: Path) -> None:
    tensors = {name: x.data for name, x in model.named_parameters()}  # a tied one only once
    for name, layer in model.named_modules():
        is_linear = isinstance(layer, torch.nn.Linear | Conv1D)
        if is_linear and layer is not model.get_output_embeddings():
            weight = tensors.pop(f"{name}.weight")
            parts = quantize(weight.T if isinstance(layer, Conv1D) else weight)
            tensors |= {f"{name}.{part}": x for part, x in parts.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    model.config.quantization_config = CONFIG
    model.config.save_pretrained(folder)


def load(folder: Path, device: str) -> Any:
    with torch.device("meta"):  # so no memory is spent on weights that are about to be replaced
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    return blasplan_torch.load_checkpoint(model, folder, device=device).eval()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser.add_argument("model", nargs="?", default=default, help="a hub name, or a folder")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=4, help="how many to generate")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    original = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

    with tempfile.TemporaryDirectory() as folder:
        save_quantized(original, Path(folder))
        model = load(Path(folder), device)
    count = sum(isinstance(layer, blasplan_torch.Linear) for layer in model.modules())
    print(f"Loaded {count} layers of 4 bits.")

    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids.to(device)
    result = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=arguments.tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    print(tokenizer.decode(result.sequences[0]))

    logits = torch.stack(result.logits, 1).double()
    reference = original.to(device, torch.float64)  # it holds the dequantized weights
    expected = reference(result.sequences[:, :-1]).logits[:, -logits.shape[1] :]
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    error = (logits - expected).abs().max()
    print(f"The logits match float64 on {device}, to within {error:.1e}.")


if __name__ == "__main__":
    main()
