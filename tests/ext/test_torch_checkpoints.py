"""`load_checkpoint`: whole folders into whole models."""

import copy
import json
from functools import partial

import pytest

import blasplan as bp

from ..torch_helpers import torch
from . import checkpoint_formats as formats
from .checkpoint_formats import device_of

blasplan_torch = pytest.importorskip("blasplan_torch")
Linear, load_checkpoint, nn = blasplan_torch.Linear, blasplan_torch.load_checkpoint, torch.nn

INDEX, SHARDS = "model.safetensors.index.json", [f"model-{i}-of-2.safetensors" for i in (1, 2)]
SIZES = {"vocab_size": 48, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 128, "bos_token_id": 0, "eos_token_id": 1}


def language_model(kind="llama", device="cpu", **options):
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def small_model(device="cpu"):
    with torch.device(device):
        return nn.Sequential(nn.Linear(128, 64), nn.LayerNorm(64), nn.Linear(64, 40, bias=False))


@torch.no_grad()
def quantized(model, make, skip=("lm_head",)):
    """A checkpoint's tensors and its configuration. The model gets the weights that it means."""
    tensors = {name: x.clone() for name, x in model.state_dict().items()}
    for seed, (name, module) in enumerate(model.named_modules()):
        if type(module).__name__ in ("Linear", "Conv1D") and name not in skip:
            weight = module.weight if isinstance(module, nn.Linear) else module.weight.T
            case = make(n=weight.shape[0], k=weight.shape[1], seed=seed)
            weight.copy_(torch.tensor(case.weight))
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{part}": x for part, x in case.tensors.items()}
    return tensors, case.config


def save(folder, tensors, config, sharded=False, encoding="utf-8"):
    from safetensors.torch import save_file

    text = json.dumps({"quantization_config": config})
    (folder / "config.json").write_text(text, encoding=encoding)
    homes = {
        key: SHARDS[i % 2] if sharded else "model.safetensors" for i, key in enumerate(tensors)
    }
    for file in set(homes.values()):
        save_file({key: x for key, x in tensors.items() if homes[key] == file}, folder / file)
    if sharded:
        (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    return folder


@torch.no_grad()
def assert_same_outputs(model, reference):
    torch.manual_seed(1)
    device, reference = next(model.parameters()).device, copy.deepcopy(reference).double()
    if isinstance(model, nn.Sequential):
        x = torch.randn(6, 128)
        found, expected = model(x.to(device)), reference(x.double())
    else:
        tokens = torch.randint(48, (1, 6))
        found, expected = model(tokens.to(device))[0], reference(tokens)[0]
    assert found.dtype == torch.float32
    atol = 1e-4 * expected.abs().max().item()
    torch.testing.assert_close(found.cpu().double(), expected, rtol=0, atol=atol)


def test_a_tied_llama_on_the_meta_device(torch_lib, tmp_path):
    reference = language_model(tie_word_embeddings=True)
    tensors, config = quantized(reference, partial(formats.gptq, order="shuffled"))
    del tensors["lm_head.weight"]
    save(tmp_path, tensors, config, sharded=True)
    model = language_model(device="meta", tie_word_embeddings=True)
    assert load_checkpoint(model, str(tmp_path), device=device_of(torch_lib)) is model
    assert {x.device.type for x in (*model.parameters(), *model.buffers())} == {
        device_of(torch_lib)
    }
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.model.rotary_emb.inv_freq.cpu(), reference.model.rotary_emb.inv_freq)
    layer = model.model.layers[0].mlp.up_proj
    assert isinstance(layer.weight, bp.Quantized) and layer.weight.dtype == torch.float32
    assert_same_outputs(model, reference)


@pytest.mark.parametrize(
    "make",
    [
        formats.awq,
        formats.pack_quantized,
        partial(formats.float_quantized, "channel"),
        formats.block_fp8,
        partial(formats.nf4, nested=True, storage=torch.bfloat16),
    ],
)
def test_each_format_beside_a_plain_layer(tmp_path, make):
    reference, model = small_model(), small_model()
    save(tmp_path, *quantized(reference, make, skip=["2"]))
    kept = model[2].weight
    load_checkpoint(model, tmp_path)
    assert isinstance(model[0], Linear) and type(model[2]) is nn.Linear and model[2].weight is kept
    assert_same_outputs(model, reference)
    assert_same_outputs(load_checkpoint(model, tmp_path), reference)


@pytest.mark.usefixtures("taking")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("weights", [None, bp.schemes.Q8_0])
def test_a_model_that_is_accelerated_already(tmp_path, kind, weights):
    reference = language_model(kind)
    save(tmp_path, *quantized(reference, partial(formats.gptq, order="shuffled")))
    model = language_model(kind)
    blasplan_torch.accelerate(model.base_model, weights=weights)
    assert_same_outputs(load_checkpoint(model, tmp_path), reference)


def test_conv1d_and_keys_without_the_prefix(tmp_path):
    reference = language_model("gpt2")
    tensors, config = quantized(reference, formats.gptq)
    del tensors["lm_head.weight"]
    save(tmp_path, {key.removeprefix("transformer."): x for key, x in tensors.items()}, config)
    assert_same_outputs(load_checkpoint(language_model("gpt2", "meta"), tmp_path), reference)


def test_a_base_model_leaves_the_head_out(tmp_path):
    reference = language_model()
    save(tmp_path, *quantized(reference, formats.awq))
    with pytest.warns(UserWarning, match="no place for 1 .* lm_head.weight"):
        model = load_checkpoint(language_model(device="meta").model, tmp_path)
    assert_same_outputs(model, reference.model)


@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "gemma", "gptj"])
def test_what_transformers_saves(tmp_path, kind):
    """GPT-NeoX renames a key. Gemma and GPT-J compute buffers of their own."""
    options = {"gemma": {"num_key_value_heads": 2}, "gptj": {"rotary_dim": 16}}.get(kind, {})
    reference = language_model(kind, **options)
    reference.save_pretrained(tmp_path, max_shard_size="50KB")
    model = language_model(kind, "meta", **options)
    with torch.device("meta"):
        load_checkpoint(model, tmp_path)
    for file in tmp_path.glob("*.safetensors"):  # the model must not live in the mapped files
        file.write_bytes(bytes(file.stat().st_size))
    assert_same_outputs(model, reference)


@pytest.mark.parametrize("skip", [["lm_head"], []])
def test_a_head_that_was_saved_untied(tmp_path, skip):
    reference = language_model()
    save(tmp_path, *quantized(reference, formats.gptq, skip))
    model = load_checkpoint(language_model(tie_word_embeddings=True), tmp_path)
    assert_same_outputs(model, reference)


def test_the_models_type_and_activations_stay(tmp_path):
    save(tmp_path, *quantized(small_model(), formats.gptq))
    model = small_model("meta").bfloat16()
    model[0] = Linear(128, 64, device="meta", dtype=torch.bfloat16, activation="relu")
    load_checkpoint(model, tmp_path)
    assert {x.dtype for x in model.parameters()} == {torch.bfloat16}
    assert model[0].weight.scales.dtype == torch.float16 and model[0].activation == "relu"


def test_settings_for_single_layers(tmp_path):
    reference = small_model()
    first, config = quantized(reference, formats.gptq, skip=["2"])
    second, _ = quantized(reference, partial(formats.gptq, bits=8, size=16), skip=["0"])
    tensors = {k: x for k, x in (first | second).items() if k not in ("0.weight", "2.weight")}
    tensors["2.bias"] = torch.zeros(40)  # as older quantizers save for a layer without one
    save(tmp_path, tensors, config | {"dynamic": {"+:[2-9]": {"bits": 8, "group_size": 16}}})
    assert_same_outputs(load_checkpoint(small_model(), tmp_path), reference)


@pytest.mark.parametrize("target", ["0", "re:[01]$"])
def test_targets_choose_between_groups_that_both_fit(tmp_path, target):
    reference = small_model()
    tensors, config = quantized(reference, partial(formats.pack_quantized, size=96), skip=["2"])
    other = formats.pack_quantized(size=64).config["config_groups"]["group_0"]
    config["config_groups"]["group_0"]["targets"] = [target]
    config["config_groups"]["group_1"] = other
    save(tmp_path, tensors, config | {"ignore": ["2"]})
    assert_same_outputs(load_checkpoint(small_model(), tmp_path), reference)
    other["targets"] = ["re:("]
    with pytest.raises(ValueError, match="is not a regular expression"):
        load_checkpoint(small_model(), save(tmp_path, tensors, config))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encodings_and_file_names(tmp_path, encoding):
    reference = small_model()
    save(tmp_path, *quantized(reference, formats.gptq), encoding=encoding)
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert_same_outputs(load_checkpoint(small_model("meta"), tmp_path), reference)


def assert_fails_cleanly(model, folder, error, words):
    def members():
        return [*model.modules(), *model.parameters(), *model.buffers()]

    before, state = members(), copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=words):
        load_checkpoint(model, folder)
    assert list(map(id, members())) == list(map(id, before))
    assert all(x.is_meta or torch.equal(x, state[name]) for name, x in model.state_dict().items())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"2.qzeros": None}, r"2\.qzeros is missing"),
        ({"2.qweight": None}, r"2\.qweight is missing"),
        ({"0.bias": None}, r"0\.bias is missing"),
        ({"1.bias": None}, r"1\.bias is missing"),
        ({"2.scales": torch.ones(3, 40)}, r"2\.scales has shape \(3, 40\), but needs \(2, 40\)"),
        ({"1.bias": torch.ones(1)}, r"1\.bias has shape \(1,\), but the model needs \(64,\)"),
        ({"1.bias": torch.ones(64).to(torch.float8_e4m3fn)}, r"1\.bias is torch.float8_e4m3fn"),
        ({"2.bias": torch.ones(40)}, r"2\.bias, but the model's layer has no bias"),
        ({"1.act.scales": torch.ones(64)}, r"1\.act\.scales .* of no linear layer"),
        ({f"2.{k}": x for k, x in formats.gptq().tensors.items()}, r"2\.qweight.*needs \(40, 64\)"),
    ],
)
def test_a_bad_tensor_leaves_the_model_alone(tmp_path, changes, words):
    tensors, config = quantized(small_model(), formats.gptq)
    tensors["1.weight"] += 1
    save(tmp_path, {key: x for key, x in (tensors | changes).items() if x is not None}, config)
    assert_fails_cleanly(small_model(), tmp_path, ValueError, words)


def index_of(name):
    return lambda _: json.dumps({"weight_map": {"0.bias": name}}).encode()


@pytest.mark.parametrize(
    ("file", "change", "error", "words"),
    [
        (SHARDS[1], lambda x: x[:-1], ValueError, "2-of-2.safetensors is truncated"),
        (SHARDS[1], lambda x: x[:20], ValueError, "2-of-2.safetensors is truncated"),
        (SHARDS[1], None, FileNotFoundError, "2-of-2.safetensors is missing"),
        ("config.json", lambda x: x[:-1], ValueError, "config.json is not valid JSON"),
        ("config.json", lambda x: b"[]", ValueError, "config.json must be a dictionary"),
        ("config.json", lambda x: x.replace(b'"gptq"', b'"hqq"'), bp.UnsupportedError, "hqq"),
        ("config.json", None, FileNotFoundError, "config.json"),
        (INDEX, None, FileNotFoundError, "neither model.safetensors nor"),
        (INDEX, lambda x: b"{}", ValueError, "weight_map in .*index.json"),
        (INDEX, lambda x: x.replace(b"0.bias", b"7.bias"), ValueError, "7.bias is missing from"),
        (INDEX, index_of(f"../{SHARDS[0]}"), ValueError, "no file inside its folder"),
        (INDEX, index_of(3), ValueError, "no file inside its folder"),
    ],
)
def test_a_bad_file_leaves_the_model_alone(tmp_path, file, change, error, words):
    path = save(tmp_path, *quantized(small_model(), formats.gptq), sharded=True) / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    assert_fails_cleanly(small_model(), tmp_path, error, words)


def test_an_index_may_not_give_an_absolute_path(tmp_path):
    save(tmp_path, *quantized(small_model(), formats.gptq), sharded=True)
    (tmp_path / INDEX).write_bytes(index_of(str(tmp_path / SHARDS[0]))(None))
    assert_fails_cleanly(small_model(), tmp_path, ValueError, "no file inside its folder")


def test_fp8_values_without_their_scale(tmp_path):
    tensors, config = quantized(small_model(), formats.block_fp8)
    del tensors["2.weight_scale_inv"]
    save(tmp_path, tensors, config)
    assert_fails_cleanly(small_model(), tmp_path, ValueError, r"2\.weight_scale_inv is missing")


def test_a_buffer_that_nothing_computes(tmp_path):
    save(tmp_path, *quantized(small_model(), formats.gptq))
    model = small_model("meta")
    model[1].register_buffer("table", torch.ones(3, device="meta"), persistent=False)
    assert_fails_cleanly(model, tmp_path, ValueError, r"buffer 1\.table is on the meta device")


def test_a_layer_with_its_own_forward(tmp_path):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    reference, model = small_model(), small_model()
    save(tmp_path, *quantized(reference, formats.gptq))
    reference[0].__class__ = model[0].__class__ = Doubled
    assert isinstance(load_checkpoint(model, tmp_path)[0].weight, bp.Quantized)
    assert_same_outputs(model, reference)
