"""The forward pass of distilgpt2 with every product through blasplan, beside `transformers`."""

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import blasplan as bp

NAME = "distilbert/distilgpt2"
PROMPTS = ["The capital of France is", "A matrix times a vector"]


def linear(x: Tensor, layer: Any, **epilogue: Any) -> Tensor:
    return bp.matmul(x, layer.weight, bias=layer.bias, **epilogue)


def attention(x: Tensor, layer: Any, mask: Tensor) -> Tensor:
    # Views of shape (batch, head, token, width): blasplan takes their strides as they are.
    q, k, v = linear(x, layer.c_attn).unflatten(-1, (3, layer.num_heads, -1)).permute(2, 0, 3, 1, 4)
    scores = bp.matmul(q, bp.batched_transpose(k), alpha=layer.head_dim**-0.5, bias=mask)
    mixed = torch.empty_like(x)
    heads = mixed.unflatten(-1, (layer.num_heads, -1)).transpose(1, 2)
    bp.matmul(scores.softmax(-1), v, out=heads)
    return mixed


def forward(model: Any, tokens: Tensor) -> Tensor:
    body, length = model.transformer, tokens.shape[1]
    x = body.wte(tokens) + body.wpe.weight[:length]
    mask = x.new_full((length, length), -torch.inf).triu(1)
    for block in body.h:
        x = linear(attention(block.ln_1(x), block.attn, mask), block.attn.c_proj, c=x)
        hidden = linear(block.ln_2(x), block.mlp.c_fc, activation="gelu")
        x = linear(hidden, block.mlp.c_proj, c=x)
    return bp.matmul(body.ln_f(x), bp.transpose(model.lm_head.weight))


def random_model() -> tuple[Any, Tensor]:
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=6))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start as zeros, which would test nothing
            parameter.normal_(std=0.1)
    return model, torch.randint(model.config.vocab_size, (2, 16))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    if parser.parse_args().random_weights:
        tokenizer, (model, tokens) = None, random_model()
    else:
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        model = GPT2LMHeadModel.from_pretrained(NAME)
        tokens = tokenizer(PROMPTS, return_tensors="pt").input_ids
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, tokens = model.to(device).eval(), tokens.to(device)

    logits = forward(model, tokens).double()
    expected = model.double()(tokens).logits
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    error = (logits - expected).abs().max()
    print(f"The logits match float64 on {device}, to within {error:.1e}.")
    if tokenizer is not None:
        for prompt, token in zip(PROMPTS, logits[:, -1].argmax(-1).tolist(), strict=True):
            print(f"{prompt} ->{tokenizer.decode(token)}")


if __name__ == "__main__":
    main()
