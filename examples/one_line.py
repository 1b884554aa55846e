"""Accelerate a pretrained model with one line. In float32 it writes the same text as before."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import blasplan_torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", nargs="?", default="distilbert/distilgpt2", help="or a folder")
parser.add_argument("--prompt", default="The fastest way to multiply two matrices is")
parser.add_argument("--random-weights", action="store_true", help="download nothing")
options = parser.parse_args()

if options.random_weights:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(GPT2Config(n_layer=2, initializer_range=0.1))
    prompt, decode = torch.tensor([list(options.prompt.encode())]), str
else:
    model = AutoModelForCausalLM.from_pretrained(options.name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.name)
    prompt, decode = tokenizer(options.prompt, return_tensors="pt").input_ids, tokenizer.decode
device = "cuda" if torch.cuda.is_available() else "cpu"
model, prompt = model.to(device).eval(), prompt.to(device)


def generate() -> str:
    inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    return decode(model.generate(**inputs, max_new_tokens=24, do_sample=False)[0].tolist())


before = generate()
model = blasplan_torch.accelerate(model)
after = generate()

print(blasplan_torch.report(model), after, sep="\n\n")
assert after == before, f"the stock model wrote: {before}"
print(f"\nThe stock model writes the same text on {device}.")
