"""`save_pretrained` of a quantized model: what comes back, who can read it, and failures."""

import dataclasses
import json
import sys
from functools import partial
from pathlib import Path

import pytest

import blasplan as bp

from ..processes import python
from ..torch_helpers import torch
from . import checkpoint_formats as formats
from .hub_folders import Folder, packed, safetensors, transformers

bt = pytest.importorskip("blasplan_torch")
pytestmark = pytest.mark.filterwarnings("error::UserWarning:blasplan")

OPEN, OURS = "compressed-tensors", "blasplan"
Q4_0, TOKENS = bp.schemes.Q4_0, torch.arange(3, 21).view(2, 9)
SCHEMES = {name: getattr(bp.schemes, name) for name in bp.schemes.__all__} | {
    "e5m2": dataclasses.replace(bp.schemes.FP8_ROW, value="float8_e5m2"),
    "words": dataclasses.replace(Q4_0, store="words"),
}
ROUNDED = [
    *[("llama", name, OURS if name in ("e5m2", "words") else OPEN) for name in SCHEMES],
    *[("qwen3_moe", name, OPEN) for name in ("Q4_0", "FP8_ROW", "MXFP4")],
    *[("qwen3_moe", name, OURS) for name in ("FP8_TENSOR", "FP8_MATRIX", "NVFP4", "MXFP8")],
    ("mixtral", "Q8_0", OPEN),
    ("deepseek_v3", "Q4_0", OPEN),
    ("gpt_oss", "MXFP4", OURS),
    ("llama4_text", "Q8_0", OURS),
    ("gpt2", "Q4_0", OURS),
]
DOWNLOADED = {
    "gptq": ("qwen3_moe", partial(formats.gptq, sym=True), OPEN),
    "awq": ("llama", formats.awq, OPEN),
    "awq experts": ("mixtral", formats.awq, OURS),
    "act-order": ("qwen3_moe", partial(formats.gptq, order="shuffled"), OURS),
    "uneven groups": ("llama", partial(formats.gptq, order="uneven"), OURS),
    "block fp8": ("llama", formats.block_fp8, OPEN),
    "nf4": ("mixtral", partial(formats.nf4, nested=True), OURS),
}


def rounded(root, kind="llama", scheme=Q4_0, device="cpu", dtype=torch.float32, **changes):
    folder = Folder(root, kind, **{"hidden_size": 128, "intermediate_size": 128} | changes)
    return bt.from_pretrained(folder.root / "plain", weights=scheme, device=device, dtype=dtype)


def method_in(folder):
    config = json.loads((folder / "config.json").read_text())
    return config.get("quantization_config", {}).get("quant_method")


def files_in(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def bits(x):
    arrays = x.arrays if isinstance(x, bp.Quantized) else {"": x.detach()}
    found = {k: y.cpu().flatten().view(torch.uint8).numpy().tobytes() for k, y in arrays.items()}
    return getattr(x, "scheme", None), x.dtype, found


def assert_same_bits(found, expected):
    found, expected = dict(found.named_parameters()), dict(expected.named_parameters())
    assert found.keys() == expected.keys()
    assert [name for name, x in found.items() if bits(x) != bits(expected[name])] == []


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits


def assert_comes_back(model, folder, **options):
    model.save_pretrained(folder, **options)
    again = bt.from_pretrained(folder, device=model.device)
    assert_same_bits(again, model)
    assert torch.equal(logits(again), logits(model))
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        blank = transformers.AutoModelForCausalLM.from_config(config)
    assert_same_bits(bt.load_checkpoint(blank, folder, device=model.device), model)


@pytest.mark.parametrize(("kind", "scheme", "method"), ROUNDED)
def test_a_rounded_model_comes_back(torch_lib, tmp_path, kind, scheme, method):
    model = rounded(tmp_path, kind, SCHEMES[scheme], formats.device_of(torch_lib))
    assert_comes_back(model, tmp_path / "saved")
    assert method_in(tmp_path / "saved") == method


@pytest.mark.parametrize("name", DOWNLOADED)
def test_a_downloaded_model_comes_back(torch_lib, tmp_path, name):
    kind, make, method = DOWNLOADED[name]
    path = Folder(tmp_path, kind).quantize(make).write()
    model = bt.from_pretrained(path, device=formats.device_of(torch_lib), dtype=torch.bfloat16)
    assert_comes_back(model, path, max_shard_size="20KB")
    assert method_in(path) == method and not (path / "model.safetensors").exists()


def assert_transformers_reads(model, folder, tolerance):
    pytest.importorskip("compressed_tensors", reason="compressed-tensors is not installed")
    model.save_pretrained(folder)
    theirs, info = type(model).from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    expected = logits(model).double()
    atol = tolerance * expected.abs().max().item()
    torch.testing.assert_close(logits(theirs).double(), expected, rtol=0, atol=atol)


@pytest.mark.parametrize(("kind", "scheme"), [x[:2] for x in ROUNDED if x[2] == OPEN])
def test_transformers_reads_a_rounded_model(tmp_path, kind, scheme):
    """It decodes the microscaled formats only to bfloat16, and some experts to a 16-bit type."""
    dtype = torch.bfloat16 if scheme.startswith(("MX", "NV")) else torch.float32
    tolerance = 4e-2 if dtype == torch.bfloat16 else 1e-5 if kind == "llama" else 1e-2
    assert_transformers_reads(
        rounded(tmp_path, kind, SCHEMES[scheme], dtype=dtype), tmp_path / "saved", tolerance
    )


def test_transformers_reads_zero_points_beside_other_schemes_and_plain_layers(tmp_path):
    path = Folder(tmp_path).quantize(formats.awq, r"attn.*weight").write()
    model = bt.from_pretrained(path, weights=bp.schemes.FP8_ROW, skip=["*.up_proj"], device="cpu")
    assert len({x.scheme for x in packed(model).values()}) == 2
    assert_comes_back(model, tmp_path / "saved")
    assert_transformers_reads(model, tmp_path / "saved", 1e-5)


def test_transformers_alone_raises_for_our_format(tmp_path):
    model = rounded(tmp_path, "llama", SCHEMES["words"])
    model.save_pretrained(tmp_path / "saved")
    script = """if True:
        import sys, transformers
        try:
            transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
        except RuntimeError as error:
            print("blasplan" in sys.modules, "mismatch" in str(error))
    """
    assert python("-c", script, tmp_path / "saved") == "False True\n"
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path / "saved")


def test_a_model_whose_layers_were_replaced(tmp_path):
    """GPT-2's own layers are transposed, and transformers would leave them random."""
    model = rounded(tmp_path, "gpt2")
    model.save_pretrained(tmp_path / "first")
    bt.load_checkpoint(model, tmp_path / "first").save_pretrained(tmp_path / "second")
    assert method_in(tmp_path / "second") == OURS
    assert_same_bits(bt.from_pretrained(tmp_path / "second", device="cpu"), model)


def test_one_layer_that_was_quantized_by_hand(tmp_path):
    model = Folder(tmp_path).reference().float()
    plain, expected = model.state_dict(), logits(model)
    model.lm_head = bt.Linear.from_quantized(bp.quantize(model.lm_head.weight.detach(), Q4_0))
    model.save_pretrained(tmp_path / "packed")
    assert_same_bits(bt.from_pretrained(tmp_path / "packed", device="cpu"), model)
    model.save_pretrained(tmp_path / "packed", True, plain)
    assert method_in(tmp_path / "packed") is None
    assert torch.equal(logits(type(model).from_pretrained(tmp_path / "packed")), expected)


def test_saving_leaves_the_model_and_other_files_alone(tmp_path):
    model, folder = rounded(tmp_path, tie_word_embeddings=True), tmp_path / "plain"
    model.generation_config.eos_token_id = [2, 7]
    config, quantizer = model.config.to_dict(), model.hf_quantizer
    (folder / "tokenizer.json").write_text("{}")
    model.save_pretrained(folder, max_shard_size="20KB")
    model.save_pretrained(folder, variant="other")
    assert_comes_back(model, folder)
    assert model.config.to_dict() == config and model.hf_quantizer is quantizer
    assert files_in(folder).keys() == {
        *("config.json", "generation_config.json", "tokenizer.json"),
        *("model.safetensors", "model.other.safetensors"),
    }
    again = bt.from_pretrained(folder, variant="other", device="cpu")
    assert again.generation_config.eos_token_id == [2, 7]
    assert again.lm_head.weight is again.model.embed_tokens.weight


def test_only_the_main_process_writes(tmp_path):
    rounded(tmp_path).save_pretrained(tmp_path / "saved", is_main_process=False)
    assert not (tmp_path / "saved").exists()


def test_an_offloaded_model(tmp_path):
    accelerate = pytest.importorskip("accelerate", reason="accelerate is not installed")
    model = rounded(tmp_path)
    expected = rounded(tmp_path / "again")
    accelerate.cpu_offload(model, torch.device("cpu")).save_pretrained(tmp_path / "saved")
    assert_same_bits(bt.from_pretrained(tmp_path / "saved", device="cpu"), expected)


def test_a_dequantized_mixture_is_saved_as_a_plain_one(tmp_path):
    model = rounded(tmp_path, "qwen3_moe").dequantize()
    model.save_pretrained(tmp_path / "saved")
    keys = (safetensors.load_file(tmp_path / x / "model.safetensors") for x in ("saved", "plain"))
    assert next(keys).keys() == next(keys).keys() and method_in(tmp_path / "saved") is None
    assert_same_bits(type(model).from_pretrained(tmp_path / "saved"), model)


def adapted(model):
    peft = pytest.importorskip("peft", reason="peft is not installed")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def test_a_model_that_still_has_an_adapters_layers_is_refused(tmp_path):
    model, before = rounded(tmp_path), files_in(tmp_path / "plain")
    wrapped = adapted(model)
    with pytest.raises(ValueError, match=r"q_proj\.base_layer.*merge_and_unload"):
        model.save_pretrained(tmp_path / "plain")
    assert files_in(tmp_path / "plain") == before
    assert_comes_back(wrapped.merge_and_unload(), tmp_path / "plain")


def test_saving_beside_an_adapter_is_refused(tmp_path):
    model = adapted(rounded(tmp_path))
    model.save_pretrained(tmp_path / "saved")
    before = files_in(tmp_path / "saved")
    with pytest.raises(ValueError, match="holds an adapter"):
        model.merge_and_unload().save_pretrained(tmp_path / "saved")
    assert files_in(tmp_path / "saved") == before


def test_old_shards_of_any_name_go_with_their_index(tmp_path):
    model, folder = rounded(tmp_path), tmp_path / "saved"
    model.save_pretrained(folder, max_shard_size="20KB")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-", "model.safetensors-"))
    for path in [*folder.glob("model-*")]:
        path.rename(folder / path.name.replace("model-", "model.safetensors-"))
    assert_comes_back(bt.from_pretrained(folder, device="cpu"), folder)
    assert [x.name for x in folder.glob("model*")] == ["model.safetensors"]


def test_a_dequantized_model_replaces_its_packed_checkpoint(tmp_path):
    rounded(tmp_path).save_pretrained(folder := tmp_path / "saved")
    model = bt.from_pretrained(folder, device="cpu").dequantize()
    assert_comes_back(model, folder, max_shard_size="100KB")
    assert method_in(folder) is None and not (folder / "model.safetensors").exists()


@pytest.mark.parametrize("is_loaded", [False, True])
def test_saving_the_configuration_keeps_the_folders_settings(tmp_path, is_loaded):
    model = rounded(tmp_path, scheme=bp.schemes.FP8_ROW)
    if not is_loaded:
        model = bt.accelerate(model.dequantize(), weights=bp.schemes.FP8_ROW)
    model.save_pretrained(tmp_path / "saved")
    for name in "saved", "plain":
        model.config.save_pretrained(tmp_path / name)
    assert method_in(tmp_path / "saved") == OPEN and method_in(tmp_path / "plain") is None
    assert_same_bits(bt.from_pretrained(tmp_path / "saved", device="cpu"), model)


def failing(function, call, error):
    calls = iter(range(1000))

    def fail(*args, **kwargs):
        if next(calls) == call:
            raise error
        return function(*args, **kwargs)

    return fail


@pytest.mark.parametrize("error", [OSError("the disk is full"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize(
    ("step", "call"), [("write", 1), ("rename", 0), ("rename", 2), ("rename", 5)]
)
def test_a_failure_changes_nothing(tmp_path, monkeypatch, error, step, call):
    model, home = rounded(tmp_path), sys.modules["transformers.modeling_utils"]
    owner, name = (home, "safe_save_file") if step == "write" else (Path, "rename")
    before = files_in(tmp_path / "plain")
    for folder in "plain", "new":
        with monkeypatch.context() as patch, pytest.raises(type(error)):
            patch.setattr(owner, name, failing(getattr(owner, name), call, error))
            model.save_pretrained(tmp_path / folder, max_shard_size="20KB")
    assert files_in(tmp_path / "plain") == before and not (tmp_path / "new").exists()
    assert_comes_back(model, tmp_path / "plain")


def test_a_file_in_a_cache_is_not_written_through_its_link(tmp_path):
    model, folder = rounded(tmp_path), tmp_path / "snapshot"
    before = files_in(tmp_path / "plain")
    folder.mkdir()
    for name in before:
        (folder / name).symlink_to(tmp_path / "plain" / name)
    assert_comes_back(model, folder)
    assert files_in(tmp_path / "plain") == before


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        (UP, lambda x: x[1:]),
        (f"{UP}.scales", lambda x: x.float()),
        (f"{UP}.scales", None),
        (f"{UP}.form", lambda x: x[:-1]),
        (f"{UP}.form", lambda x: torch.tensor([*b'{"scheme": {}}'], dtype=torch.uint8)),
        (f"{UP}.form", None),
    ],
)
def test_a_damaged_tensor_of_our_format_is_named(tmp_path, key, damage):
    rounded(tmp_path, "llama", SCHEMES["words"]).save_pretrained(tmp_path / "saved")
    tensors = safetensors.load_file(tmp_path / "saved/model.safetensors")
    old = tensors.pop(key)
    tensors |= {key: damage(old)} if damage else {}
    safetensors.save_file(tensors, tmp_path / "saved/damaged", {"format": "pt"})
    (tmp_path / "saved/damaged").replace(tmp_path / "saved/model.safetensors")
    with pytest.raises(ValueError, match=key):
        bt.from_pretrained(tmp_path / "saved", device="cpu")


def test_a_later_version_of_our_format_is_refused(tmp_path):
    rounded(tmp_path, "llama", SCHEMES["words"]).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["version"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(bp.UnsupportedError, match="version"):
        bt.from_pretrained(tmp_path, device="cpu")


def test_libraries_that_are_imported_later(tmp_path):
    home = tmp_path / "diffusers/models"
    home.mkdir(parents=True)
    (home / "modeling_utils.py").write_text(
        "import torch\nclass ModelMixin(torch.nn.Sequential):\n    def save_pretrained(self): pass"
    )
    script = """if True:
        import sys, torch, blasplan as bp, blasplan_torch
        layer = blasplan_torch.accelerate(torch.nn.Linear(32, 8), weights=bp.schemes.Q8_0)
        from transformers import PreTrainedConfig, PreTrainedModel
        model = PreTrainedModel(PreTrainedConfig())
        model.head = layer
        model.save_pretrained(sys.argv[1])
        from diffusers.models.modeling_utils import ModelMixin
        try:
            ModelMixin(layer).save_pretrained()
        except bp.UnsupportedError as error:
            print(error.reason.name)
    """
    assert python("-c", script, tmp_path / "saved", path=[tmp_path]) == "QUANTIZED\n"
    assert method_in(tmp_path / "saved") == OURS
