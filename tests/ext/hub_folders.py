"""Small models in the layouts that the hub has, beside plain copies of what their weights mean."""

import json
import re

import pytest

import blasplan as bp

from ..torch_helpers import torch

transformers = pytest.importorskip("transformers", reason="transformers is not installed")
safetensors = pytest.importorskip("safetensors.torch")

_BODY = {"vocab_size": 48, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
_BODY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
_BODY |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
MODELS = {
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "mixtral": _EXPERTS,
    "gpt_oss": _EXPERTS | {"head_dim": 32},
    "llama4_text": _EXPERTS | {"head_dim": 32, "intermediate_size_mlp": 96},
    "deepseek_v3": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    | {"first_k_dense_replace": 0, "moe_intermediate_size": 32, "q_lora_rank": 32}
    | {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
}
PROJECTIONS = r"(proj\w*|\.w\d|Wqkv)\.weight$"


class Folder:
    """Change its `tensors`, `plain` and `config`, and then `write` it."""

    def __init__(self, root, kind="llama", auto="AutoModelForCausalLM", **changes):
        self.root, self.auto = root, getattr(transformers, auto)
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **_BODY | MODELS.get(kind, {}) | changes)
        self.auto.from_config(config).save_pretrained(root / "plain")
        self.plain = safetensors.load_file(root / "plain/model.safetensors")
        self.plain = {key: x.clone() for key, x in self.plain.items()}
        self.tensors = dict(self.plain)
        self.config = json.loads((root / "plain/config.json").read_text())

    def quantize(self, make, pattern=PROJECTIONS):
        for seed, (key, x) in enumerate(self.plain.items()):
            if re.search(pattern, key):
                case, name = make(n=len(x), k=x.shape[1], seed=seed), key.removesuffix(".weight")
                self.remove(rf"{re.escape(name)}\.(?!\w*bias)")
                self.tensors |= {f"{name}.{part}": y for part, y in case.tensors.items()}
                self.plain[key] = torch.tensor(case.weight).float()
                self.config["quantization_config"] = case.config
        return self

    def remove(self, pattern):
        self.tensors = {key: x for key, x in self.tensors.items() if not re.search(pattern, key)}
        return self

    def write(self, **files):
        folder = self.root / "quantized"
        folder.mkdir(exist_ok=True)
        _save(self.tensors, folder)
        for name, content in ({"config": self.config} | files).items():
            (folder / f"{name}.json").write_text(json.dumps(content))
        return folder

    def reference(self):
        """What transformers makes of the plain copy, in float64."""
        _save(self.plain, self.root / "plain")
        options = {"dtype": torch.float64, "experts_implementation": "eager"}
        return self.auto.from_pretrained(self.root / "plain", **options).double()

    def blank(self, dtype=torch.float32):
        config = transformers.AutoConfig.from_pretrained(self.root / "plain")
        with torch.device("meta"):
            return self.auto.from_config(config, dtype=dtype).eval()


def _save(tensors, folder):
    tensors = {key: x.contiguous().clone() for key, x in tensors.items()}
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def packed(model):
    return {name: x for name, x in model.named_parameters() if isinstance(x, bp.Quantized)}


@torch.no_grad()
def assert_same(model, reference):
    """Each weight, and the outputs, of a float32 model."""
    found, expected = dict(model.named_parameters()), dict(reference.named_parameters())
    assert found.keys() == expected.keys()
    for name, x in found.items():
        x = x.dequantize() if isinstance(x, bp.Quantized) else x
        if x.shape != expected[name].shape:  # a Conv1D that has become a Linear
            x = x.T
        torch.testing.assert_close(x.cpu().double(), expected[name], rtol=1e-6, atol=1e-7, msg=name)
    tokens = torch.arange(3, 21).view(2, 9)
    wanted = reference(tokens)[0]
    outputs = model(tokens.to(model.device))[0].cpu().double()
    torch.testing.assert_close(outputs, wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())
