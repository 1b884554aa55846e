"""A whole GGUF file through `from_pretrained`, against a plain model with the same numbers."""

import numpy as np
import pytest

import blasplan as bp

from ..gguf_files import TYPES, gguf
from ..torch_helpers import torch
from .checkpoint_formats import device_of
from .gguf_models import MODELS, Model, Type
from .hub_folders import assert_same, packed, transformers
from .test_torch_save_pretrained import assert_comes_back

bt = pytest.importorskip("blasplan_torch")
pytestmark = pytest.mark.filterwarnings("error::UserWarning:blasplan")

MIX = {"attn_q": "Q4_K", "attn_k": "Q5_K", "down": "Q6_K", "embd": "Q3_K", "_exps": "MXFP4"}
UP = "blk.0.ffn_up.weight"


def load(path, **options):
    options = {"device": "cpu", "dtype": torch.float32} | options
    return bt.from_pretrained(path.parent, gguf_file=path.name, **options)


def plain_matrices(model):
    names = [name for name, x in model.named_parameters() if x.ndim > 1 and "bias" not in name]
    return {name.removeprefix("model.layers.0.") for name in {*names} - packed(model).keys()}


@pytest.mark.parametrize("kind", MODELS)
def test_each_architecture_stays_packed(torch_lib, tmp_path, kind):
    file = Model(kind, MIX, "Q4_0")
    model = load(file.write(tmp_path), device=device_of(torch_lib))
    assert_same(model, file.plain)
    assert plain_matrices(model) <= {"mlp.gate.weight", "mlp.router.weight"} and not model.training
    assert_comes_back(model, tmp_path / "saved")


@pytest.mark.parametrize("name", TYPES)
def test_each_type_as_permuted_rows_and_as_experts(torch_lib, tmp_path, name):
    file = Model("mixtral", usual=name)
    model = load(file.write(tmp_path), device=device_of(torch_lib))
    assert_same(model, file.plain)
    assert plain_matrices(model) == {"mlp.gate.weight"}


def test_types_that_the_kernels_lack_are_decoded(torch_lib, tmp_path):
    file = Model("mixtral", {"attn_q": "IQ2_XXS", "down": "IQ3_S"})
    path, device = file.write(tmp_path), device_of(torch_lib)
    assert_same(model := load(path, device=device), file.plain)
    decoded = {"self_attn.q_proj.weight", "mlp.experts.down_proj"}
    assert plain_matrices(model) == {"mlp.gate.weight", *decoded}
    model = load(path, device=device, weights=bp.schemes.Q8_0)
    assert plain_matrices(model) == {"mlp.gate.weight"}


def test_experts_whose_gate_and_up_differ_in_type(tmp_path):
    file = Model("qwen3_moe", {"up_exps": "Q4_K"})
    with pytest.warns(UserWarning, match=r"ffn_up_exps.weight \(Q4_K\) are dequantized"):
        assert_same(load(file.write(tmp_path)), file.plain)


def test_fused_tensors(tmp_path):
    file = Model()
    for end, kind in ("weight", Type.Q8_0), ("bias", Type.F32):
        parts = [file.tensors.pop(f"blk.0.attn_{x}.{end}")[0] for x in "qkv"]
        file.tensors[f"blk.0.attn_qkv.{end}"] = np.concatenate(parts), kind
    assert_same(model := load(file.write(tmp_path)), file.plain)
    assert not plain_matrices(model)


def test_a_split_file(tmp_path):
    path = (file := Model()).write(tmp_path, split_max_tensors=7)
    assert_same(load(path), file.plain)
    with pytest.raises(ValueError, match=r"split\.count"):
        load(path.rename(tmp_path / "alone.gguf"))
    with pytest.raises(OSError, match=path.name):
        load(path)


LENGTH = "original_max_position_embeddings"
BANDS = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, LENGTH: 16},
        BANDS | {LENGTH: 8192},
        BANDS | {LENGTH: 32},
    ],
    ids=str,
)
def test_rope_scaling(tmp_path, rope):
    length = 4 * rope.get(LENGTH, 16)
    file = Model(rope_parameters=rope | {"rope_theta": 5e4}, max_position_embeddings=length)
    file.settings["rope.freq_base"] = 5e4
    if rope["rope_type"] == "llama3":
        usual = 5e4 ** -np.linspace(0, 1, 16, endpoint=False)
        factors = usual / file.plain.model.rotary_emb.inv_freq.numpy()
        file.tensors["rope_freqs.weight"] = factors.astype("f4"), Type.F32
    else:
        file.settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": 4.0}
        file.settings["rope.scaling.original_context_length"] = 16
    assert_same(load(file.write(tmp_path)), file.plain)


def test_the_type_follows_the_file_and_the_device(torch_lib, tmp_path):
    device = device_of(torch_lib)
    model = load(Model().write(tmp_path), dtype="auto", device=device)
    assert model.dtype == (torch.bfloat16 if torch_lib.on_gpu else torch.float32)
    model = load(Model(usual="F16").write(tmp_path), dtype="auto", device=device)
    assert model.dtype == torch.float16 and not packed(model) and not hasattr(model, "hf_quantizer")


def test_generation_stops_at_the_end_of_a_turn(torch_lib, tmp_path):
    file = Model(tie_word_embeddings=True)
    file.metadata = {
        "tokenizer.ggml.tokens": ["a", "</s>", "<|im_end|>", "<eos>", *map(str, range(44))],
        "tokenizer.ggml.token_type": [1, 3, 3] + [1] * 45,
        "tokenizer.ggml.eos_token_id": 1,
    }
    model = load(file.write(tmp_path), device=device_of(torch_lib))
    assert model.generation_config.eos_token_id == [1, 2]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    prompt, options = torch.tensor([[5, 9, 7]]), {"max_new_tokens": 4, "do_sample": False}
    expected = file.plain.generate(prompt, eos_token_id=[1, 2], **options)
    assert torch.equal(model.generate(prompt.to(model.device), **options).cpu(), expected)


def test_another_head_and_options_of_transformers(tmp_path):
    path, auto = (file := Model()).write(tmp_path), transformers.AutoModelForSequenceClassification
    model = load(path, auto_class=auto, num_labels=3, attn_implementation="eager")
    assert model.score.weight.shape == (3, 256) and model.score.weight.requires_grad
    assert model.config._attn_implementation == "eager"
    assert_same(model.model, file.plain.model)


def test_a_configuration_takes_the_place_of_the_settings(tmp_path):
    file = Model(hidden_act="gelu")
    file.settings["hidden_activation"] = "gelu"
    path = file.write(tmp_path)
    with pytest.raises(bp.UnsupportedError, match=r"llama\.hidden_activation='gelu'.*config="):
        load(path)
    file.plain.config.save_pretrained(tmp_path)
    for config in file.plain.config, tmp_path:
        assert_same(load(path, config=config), file.plain)


@pytest.mark.parametrize("is_tied", [False, True])
def test_adding_tokens_to_a_packed_embedding(tmp_path, is_tied):
    file = Model(tie_word_embeddings=is_tied)
    model = load(file.write(tmp_path))
    model.resize_token_embeddings(48)
    assert not plain_matrices(model)
    for each in model, file.plain:
        each.resize_token_embeddings(51)
        each.model.embed_tokens.weight.data[48:] = each.lm_head.weight.data[48:] = 0.5
    assert_same(model, file.plain)


def test_lora_trains_and_merges(torch_lib, tmp_path):
    peft = pytest.importorskip("peft", reason="peft is not installed")
    file, results = Model(), []
    for model in load(file.write(tmp_path), device=device_of(torch_lib)), file.plain:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"]))
        a, b = [x for x in model.parameters() if x.requires_grad]
        for x in a, b:
            x.data.copy_(torch.randn(x.shape, generator=torch.Generator().manual_seed(0)) / 16)
        tokens = torch.arange(3, 19, device=a.device)[None]
        model(tokens, labels=tokens).loss.backward()
        merged = model.merge_and_unload().model.layers[0].self_attn.q_proj.weight
        results.append([x.detach().double().cpu() + 0 for x in (a.grad, b.grad, merged)])
    for found, expected, tolerance in zip(*results, (1e-4, 1e-4, 1e-2), strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * expected.abs().max())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x.tensors.pop(UP), f"{UP} is missing"),
        (lambda x: x.tensors.update({UP: (x.tensors[UP][0][1:], Type.Q8_0)}), f"{UP} has shape"),
        (lambda x: x.tensors.update({"blk.0.ffn_up.scale": x.tensors[UP]}), "ffn_up.scale"),
        (lambda x: x.settings.pop("embedding_length"), "llama.embedding_length is missing"),
        (lambda x: x.settings.update(block_count=10**9), "llama.block_count"),
        (lambda x: x.settings.update({"attention.head_count": 0}), "attention.head_count is 0"),
        (lambda x: x.settings.update({"rope.dimension_count": 16}), "rope.dimension_count"),
        (lambda x: x.settings.update({"rope.scaling.type": "new"}), "rope.scaling.type"),
        (lambda x: x.metadata.update({"prism.hadamard.version": 1}), "prism.hadamard"),
        (lambda x: setattr(x, "architecture", "rwkv7"), "general.architecture is 'rwkv7'"),
    ],
)
def test_a_wrong_tensor_or_setting_is_named(tmp_path, damage, message):
    damage(file := Model())
    with pytest.raises((ValueError, bp.UnsupportedError), match=message):
        load(file.write(tmp_path))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x[:-100], "output.weight ends at byte"),
        (lambda x: x[:200], "truncated or damaged"),
        (lambda x: b"<html>" + x, "no GGUF file"),
        (lambda x: x[:24] + b"\xff" * 8 + x[32:], "truncated or damaged"),
    ],
)
def test_damaged_bytes(tmp_path, damage, message):
    path = Model().write(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load(path)


def test_the_other_byte_order(tmp_path):
    with pytest.raises(bp.UnsupportedError, match="big-endian"):
        load(Model().write(tmp_path, endianess=gguf.GGUFEndian.BIG))
