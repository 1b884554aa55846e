"""`from_pretrained` gives what transformers' own function gives, and leaves that one as it is."""

import copy
import io
import pickletools
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import blasplan as bp

from ..torch_helpers import torch
from . import checkpoint_formats as formats
from .hub_folders import PROJECTIONS, Folder, assert_same, packed, transformers

bt = pytest.importorskip("blasplan_torch")
Auto = transformers.AutoModelForCausalLM
TOKENS = torch.arange(3, 12)[None]


@pytest.fixture
def awq(tmp_path):
    return Folder(tmp_path).quantize(formats.awq)


def test_a_plain_model(tmp_path):
    folder = Folder(tmp_path, "mixtral")
    model = bt.from_pretrained(folder.write())
    assert model.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert not model.training and not getattr(model, "is_quantized", False)
    assert model.config._experts_implementation == "blasplan"
    assert_same(model, folder.reference())


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt_oss", "gpt2"])
@pytest.mark.parametrize("scheme", ["Q4_0", "NVFP4", "FP8_128x128"])
def test_weights_gives_the_bits_of_accelerate(tmp_path, device, kind, scheme):
    path = Folder(tmp_path, kind).write()
    options = {
        "weights": getattr(bp.schemes, scheme),
        "skip": ["*.o_proj", "*.c_fc"][kind == "gpt2" :][:1],
    }
    model = bt.from_pretrained(path, device=device, dtype=torch.bfloat16, **options)
    expected = bt.accelerate(Auto.from_pretrained(path, dtype=torch.bfloat16).to(device), **options)
    assert packed(model) and packed(model).keys() == packed(expected).keys()
    for name, x in packed(model).items():
        y = expected.get_parameter(name)
        assert x.scheme == y.scheme and torch.equal(x.dequantize(), y.dequantize())
    assert torch.equal(model(TOKENS.to(device)).logits, expected(TOKENS.to(device)).logits)


def test_weights_takes_what_a_checkpoint_left_plain(awq):
    model = bt.from_pretrained(awq.write(), weights=bp.schemes.Q8_0)
    assert model.lm_head.weight.scheme == bp.schemes.Q8_0
    assert model.model.layers[0].mlp.up_proj.weight.scheme.value == "uint4"
    with pytest.raises(ValueError, match="would quantize nothing"):
        bt.from_pretrained(awq.write(), weights=bp.schemes.Q8_0, skip=["lm_head"])


@pytest.mark.parametrize("weights", [None, bp.schemes.Q8_0])
@pytest.mark.parametrize("name", ["self_attn.v_proj.weight", "model.norm.weight", "lm_head.weight"])
def test_a_plain_checkpoint_that_lacks_a_tensor(tmp_path, weights, name):
    with pytest.raises(ValueError, match=f"{name} is missing"):
        bt.from_pretrained(Folder(tmp_path).remove(name).write(), weights=weights)


@pytest.mark.parametrize("name", ["model.norm.weight", "lm_head.weight"])
def test_a_misshapen_plain_tensor(awq, name):
    awq.tensors[name] = torch.ones(3)
    with pytest.raises(ValueError, match=rf"{name} has shape \(3,\)"):
        bt.from_pretrained(awq.write(), weights=bp.schemes.Q8_0)


def test_shards_pickles_and_other_names(tmp_path):
    folder = Folder(tmp_path, "mixtral", tie_word_embeddings=True)
    plain = folder.reference().float()
    plain.save_pretrained(tmp_path / "sub", max_shard_size="50KB")
    plain.config.save_pretrained(tmp_path / "pickled")
    torch.save(folder.plain, tmp_path / "pickled/pytorch_model.bin")
    first, second = (
        bt.from_pretrained(tmp_path, subfolder=name, weights=bp.schemes.Q8_0, device="cpu")
        for name in ("sub", "pickled")
    )
    assert first.lm_head.weight is first.model.embed_tokens.weight and len(packed(first)) == 6
    assert torch.equal(first(TOKENS).logits, second(TOKENS).logits)

    path = folder.quantize(formats.gptq).write()
    (path / "model.safetensors").rename(path / "gptq_model-4bit-32g.safetensors")
    assert_same(bt.from_pretrained(path), folder.reference())


def test_compute_goes_to_the_layers(awq):
    model = bt.from_pretrained(awq.write(), dtype=torch.float32, compute="tf32")
    assert "may use tf32" in bt.report(model)


def test_options_go_to_transformers(awq):
    model, info = bt.from_pretrained(
        awq.quantize(formats.awq, r"lm_head\.weight").write(),
        auto_class=transformers.AutoModelForSequenceClassification,
        num_labels=5,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert model.config._attn_implementation == "eager"
    assert model.score.weight.shape == (5, 64) and model.score.weight.requires_grad
    assert set(info["missing_keys"]) == {"score.weight"}
    assert set(info["unexpected_keys"]) == {"lm_head.weight"}


def test_a_class_and_a_configuration(awq):
    config = transformers.AutoConfig.from_pretrained(path := awq.write())
    model = bt.from_pretrained(path, auto_class=transformers.LlamaModel, config=config)
    assert config.quantization_config["quant_method"] == "awq"
    assert_same(model, awq.reference().model)


def test_a_configuration_that_does_not_describe_the_files(awq):
    config = bt.from_pretrained(path := awq.write()).config
    assert_same(bt.from_pretrained(path, config=config), awq.reference())
    del config.quantization_config
    assert_same(bt.from_pretrained(path, config=config), awq.reference())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "cpu", "device_map": "auto"}, "device and device_map"),
        ({"quantization_config": {"quant_method": "hqq"}}, "give weights"),
        ({"skip": ["lm_head"]}, "skip"),
        ({"compute": "half"}, "compute is 'half'"),
    ],
)
def test_options_that_conflict(awq, options, words):
    with pytest.raises(ValueError, match=words):
        bt.from_pretrained(awq.write(), **options)


@pytest.mark.parametrize("setting", ["quant_method", "novelty"])
def test_an_unknown_setting(awq, setting):
    awq.config["quantization_config"][setting] = "hqq"
    with pytest.raises(bp.UnsupportedError, match=setting):
        bt.from_pretrained(awq.write())


@pytest.mark.parametrize("pattern", [PROJECTIONS, "nothing"])
def test_a_truncated_file(tmp_path, pattern):
    path = Folder(tmp_path).quantize(formats.awq, pattern).write() / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        bt.from_pretrained(path.parent)


def test_a_truncated_index(awq, tmp_path):
    bt.from_pretrained(awq.write()).save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    index = tmp_path / "shards/model.safetensors.index.json"
    index.write_text(index.read_text()[:-9])
    with pytest.raises(ValueError, match=index.name):
        bt.from_pretrained(index.parent)


def test_a_head_of_another_size(tmp_path):
    folder = Folder(tmp_path, auto="AutoModelForSequenceClassification").quantize(formats.awq)
    options = {"auto_class": folder.auto, "num_labels": 7}
    with pytest.raises(ValueError, match=r"score\.weight has shape \(2, 64\)"):
        bt.from_pretrained(folder.write(), **options)
    head = bt.from_pretrained(folder.write(), ignore_mismatched_sizes=True, **options).score.weight
    assert head.shape == (7, 64) and head.requires_grad and 0.08 < head.std() < 0.12


def test_report_says_why_a_weight_is_plain(tmp_path):
    model = bt.from_pretrained(Folder(tmp_path).write(), weights=bp.schemes.Q8_0, skip=["lm_head"])
    assert bt.report(model).endswith("not quantized, as it is in skip")


def test_a_quantized_embedding_stays_tied(tmp_path):
    folder = Folder(tmp_path, tie_word_embeddings=True)
    model = bt.from_pretrained(folder.quantize(formats.pack_quantized, "embed_tokens").write())
    assert_same(model, folder.reference())
    assert packed(model) and model.dequantize().lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("weights", [None, bp.schemes.Q8_0])
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_device_map(tmp_path, device, place, weights):
    folder = Folder(tmp_path, "mixtral", num_hidden_layers=2)
    path = (folder if weights else folder.quantize(formats.gptq)).write()
    places = {"model.embed_tokens": device, "model.rotary_emb": device, "model.layers.0": device}
    places |= {"model.layers.1": place, "model.norm": device, "lm_head": "disk"}
    options = {"weights": weights, "device_map": places}
    model = bt.from_pretrained(path, offload_folder=tmp_path / "offload", **options)
    whole = bt.from_pretrained(path, weights=weights, device=device)
    with torch.no_grad():
        for _ in range(2):
            found, expected = (x(TOKENS.to(device)).logits for x in (model, whole))
            torch.testing.assert_close(found.to(device), expected, rtol=0, atol=1e-4)
    assert packed(model).keys() == packed(whole).keys() and model.lm_head.weight.is_meta
    assert model.model.layers[1].mlp.experts.down_proj.is_meta == (place != device)
    with torch.no_grad():
        found = model.dequantize()(TOKENS.to(device)).logits
    torch.testing.assert_close(found.to(device), expected, rtol=0, atol=1e-4)
    if place == "disk":
        with pytest.raises(ValueError, match="offload_folder"):
            bt.from_pretrained(path, **options)


@pytest.mark.parametrize("weights", [None, bp.schemes.Q4_0])
def test_auto_counts_the_packed_bytes(tmp_path, weights):
    folder = Folder(tmp_path, "mixtral", num_hidden_layers=4)
    room = sum(x.nbytes for x in folder.plain.values()) // 3
    path = (folder if weights else folder.quantize(formats.gptq)).write()
    model = bt.from_pretrained(path, weights=weights, device_map="auto", max_memory={"cpu": room})
    assert {x.device.type for x in model.parameters()} == {"cpu"}


def test_an_adapter_in_place_of_a_model(awq, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(bt.from_pretrained(awq.write(), device="cpu"), config)
    tuned.save_pretrained(tmp_path / "adapter")
    model = bt.from_pretrained(tmp_path / "adapter", device="cpu")
    assert len(packed(model)) == 7
    torch.testing.assert_close(model(TOKENS).logits, tuned(TOKENS).logits)


@pytest.fixture(params=["from_pretrained", "load_checkpoint", "accelerate"])
def marked(request, tmp_path):
    folder = Folder(tmp_path, "mixtral").quantize(formats.gptq)
    if request.param == "accelerate":
        return bt.accelerate(folder.reference().float(), weights=bp.schemes.Q8_0)
    if request.param == "load_checkpoint":
        return bt.load_checkpoint(folder.blank(), folder.write())
    return bt.from_pretrained(folder.write(), device="cpu")


def test_dequantize(marked):
    expected, weights = marked(TOKENS).logits, packed(marked)
    assert marked.dequantize() is marked and weights and not packed(marked)
    assert not marked.is_quantized and not hasattr(marked.config, "quantization_config")
    assert all(torch.equal(marked.get_parameter(k), x.dequantize()) for k, x in weights.items())
    torch.testing.assert_close(marked(TOKENS).logits, expected, rtol=1e-4, atol=1e-4)
    marked(TOKENS, labels=TOKENS).loss.backward()
    assert all(marked.get_parameter(name).grad.any() for name in weights)


def test_trainer_needs_an_adapter(marked, tmp_path):
    peft = pytest.importorskip("peft")
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=1, use_cpu=True, save_strategy="no", report_to=[]
    )
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
    with pytest.raises(ValueError, match="purely quantized"):
        transformers.Trainer(marked, arguments, train_dataset=data)
    tuned = peft.get_peft_model(marked, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    transformers.Trainer(tuned, arguments, train_dataset=data).train()
    assert all(x.any() for name, x in tuned.named_parameters() if "lora_B" in name)


def test_casts_copies_and_pickles(marked):
    expected, file = marked(TOKENS).logits, io.BytesIO()
    torch.save(marked, file)
    with zipfile.ZipFile(file) as archive:
        stored = archive.read(next(x for x in archive.namelist() if x.endswith("data.pkl")))
    assert not any(
        "checkpoints" in str(x) for _, x, _ in pickletools.genops(stored) if "blasplan" in str(x)
    )
    file.seek(0)
    for twin in copy.deepcopy(marked), torch.load(file, weights_only=False):
        assert twin.is_quantized and torch.equal(twin(TOKENS).logits, expected)
        assert not packed(twin.dequantize())
    assert marked.half().dtype == torch.float16 and marked.float().dtype == torch.float32


def test_transformers_itself_is_as_it_was(awq):
    from transformers.quantizers import auto

    def tables():
        quantizers = {k: x for k, x in auto.AUTO_QUANTIZER_MAPPING.items() if k != "blasplan"}
        return quantizers, dict(auto.AUTO_QUANTIZATION_CONFIG_MAPPING)

    def look(*_):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(tables).result())

    before, seen, path = tables(), [], awq.write()
    with torch.nn.modules.module.register_module_parameter_registration_hook(look):
        bt.from_pretrained(path)
    assert seen and all(x == before for x in seen)
    assert all(x.__module__.startswith("transformers") for x in before[0].values())


def run(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_importing_does_not_import_transformers():
    assert run("import sys, blasplan_torch; print('transformers' in sys.modules)") == "False\n"


_MEASURE = """
import re, sys, torch, blasplan as bp, blasplan_torch as bt

small, large, is_plain, device = sys.argv[1:]

def load(path):
    weights = bp.schemes.Q4_0 if is_plain == "True" else None
    return bt.from_pretrained(path, weights=weights, dtype=torch.bfloat16, device=device)

def status(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

load(small)
before = status("VmRSS") if device == "cpu" else torch.cuda.memory_allocated()
model = load(large)
print((status("VmHWM") if device == "cpu" else torch.cuda.max_memory_allocated()) - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("is_plain", [True, False])
def test_loading_holds_little_more_than_the_packed_model(tmp_path, device, is_plain):
    """The weights have 104 MiB in bfloat16, and 30 MiB when they are packed."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_local_experts": 8}
    small = Folder(tmp_path / "small", "mixtral")
    large = Folder(tmp_path / "large", "mixtral", **sizes)
    for folder in () if is_plain else (small, large):
        folder.quantize(formats.gptq)
    large.config["num_hidden_layers"] = 16
    large.tensors = {
        key.replace("layers.0", f"layers.{i}"): x.bfloat16() if x.dtype == torch.float32 else x
        for key, x in large.tensors.items()
        for i in range(16)
    }
    assert int(run(_MEASURE, small.write(), large.write(), is_plain, device)) < 48 << 20


@pytest.mark.network
def test_a_name_on_the_hub():
    name = "distilbert/distilgpt2"
    model, expected = bt.from_pretrained(name, weights=bp.schemes.Q8_0), Auto.from_pretrained(name)
    assert len(packed(model)) == 24
    assert model.generation_config.to_dict() == expected.generation_config.to_dict()
    found = model(TOKENS.to(model.device)).logits.cpu().softmax(-1)
    torch.testing.assert_close(found, expected(TOKENS).logits.softmax(-1), rtol=0, atol=0.02)
