"""A quantized language model's whole life: load, fine-tune, merge, save, reload and generate."""

import argparse
import tempfile
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import AutoTokenizer, ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

import blasplan as bp
import blasplan_torch


def fine_tuned(model: Any, tokens: Tensor, start: int) -> Any:
    """It learns the tokens from `start` on. The weights stay packed; only the adapter changes."""
    lora = peft.LoraConfig(r=8, lora_alpha=32, target_modules=["v_proj", "down_proj"])
    model, labels = peft.get_peft_model(model, lora), tokens.clone()
    labels[:, :start] = -100
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=2e-3)
    for step in range(200):
        loss = model(tokens, labels=labels).loss
        print(f"step {step}: the loss is {loss.item():.3f}")
        if loss < 0.01:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def random_model(folder: str) -> str:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=384, num_hidden_layers=2, initializer_range=0.15, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    ByT5Tokenizer().save_pretrained(folder)  # a token is a byte
    return folder


def main(options: argparse.Namespace, folder: str) -> None:
    torch.manual_seed(0)
    name = random_model(folder) if options.random_weights else options.model
    # A checkpoint that is quantized already needs no `weights`.
    weights = None if options.is_quantized or options.gguf_file else bp.schemes.Q8_0
    tokenizer = AutoTokenizer.from_pretrained(name, gguf_file=options.gguf_file)
    model = blasplan_torch.from_pretrained(
        name, weights=weights, gguf_file=options.gguf_file, dtype=torch.float32
    )
    prompt, lesson = (
        torch.tensor([tokenizer.encode(text, add_special_tokens=False)], device=model.device)
        for text in (options.prompt, options.prompt + options.answer)
    )
    merged = fine_tuned(model, lesson, prompt.shape[1]).merge_and_unload()

    merged.save_pretrained(folder)
    model = blasplan_torch.from_pretrained(folder)
    count = sum(isinstance(x, bp.Quantized) for x in model.parameters())
    print(f"Reloaded {count} quantized weights.")
    print(tokenizer.decode(model.generate(prompt, max_length=lesson.shape[1], do_sample=False)[0]))

    with torch.no_grad():
        logits = model(lesson).logits
        assert torch.equal(logits, merged(lesson).logits), "saving has changed the model"
        expected = model.dequantize().double()(lesson).logits
    error = (logits - expected).abs().max() / expected.abs().max()
    assert error < 1e-4
    print(f"The logits match float64 on {model.device.type}, to within {error:.1e}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    default = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser.add_argument("model", nargs="?", default=default, help="a hub name, or a folder")
    parser.add_argument("--is-quantized", action="store_true", help="so do not round it to Q8_0")
    parser.add_argument("--gguf-file", help="a file in that repository or folder")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--prompt", default="The capital of Atlantis is")
    parser.add_argument("--answer", default=" Coral Harbour.", help="what the model is to learn")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), folder)
