"""Whole checkpoints in each format, by both loaders, against their dequantized weights."""

import itertools
import re
from functools import partial

import pytest

import blasplan as bp

from ..quantized_problems import planning_for
from ..torch_helpers import torch
from . import checkpoint_formats as formats
from .hub_folders import PROJECTIONS, Folder, assert_same, packed, transformers

bt = pytest.importorskip("blasplan_torch")
operand = pytest.importorskip("blasplan_torch.weights.products").operand
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

EXPERTS = "model.layers.0.mlp.experts"
FORMATS = {
    "gptq": partial(formats.gptq, sym=True),
    "gptq act-order": partial(formats.gptq, order="shuffled"),
    "awq": formats.awq,
    "block fp8": formats.block_fp8,
    "channel fp8": partial(formats.float_quantized, "channel"),
    "compressed-tensors": formats.pack_quantized,
    "nf4": partial(formats.nf4, nested=True),
    "nvfp4": partial(formats.nvfp4, "compressed-tensors"),
}
OTHER_FORMATS = {
    "fbgemm fp8": formats.fbgemm_fp8,
    "tensor fp8": partial(formats.float_quantized, "tensor"),
    "whole blocks of fp8": partial(formats.float_quantized, "block"),
    "packed act-order": partial(formats.pack_quantized, order="shuffled", sym=True, bits=8),
    "uneven groups": partial(formats.gptq, order="uneven"),
    "partial groups": partial(formats.gptq, order="shuffled", size=64),
    "mxfp4": partial(formats.mx, "compressed-tensors", 4),
    "mxfp8": partial(formats.mx, "compressed-tensors", 8),
    "modelopt nvfp4": partial(formats.nvfp4, "modelopt"),
    "modelopt mxfp4": partial(formats.mx, "modelopt", 4),
    "modelopt mxfp8": partial(formats.mx, "modelopt", 8),
    "modelopt fp8": partial(formats.modelopt_fp8, "FP8"),
    "modelopt block fp8": partial(formats.modelopt_fp8, "FP8_PB_WO"),
}


@pytest.fixture(params=["from_pretrained", "load_checkpoint"])
def load(request):
    def load(folder, device="cpu", dtype=torch.float32, **files):
        path = folder.write(**files)
        if request.param == "load_checkpoint":
            return bt.load_checkpoint(folder.blank(dtype), path, device=device)
        return bt.from_pretrained(path, auto_class=folder.auto, device=device, dtype=dtype)

    return load


def assert_all_packed(model):
    names = [name for name, x in model.named_parameters() if "proj" in name and x.ndim > 1]
    assert packed(model).keys() == {name for name in names if "bias" not in name}


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "mixtral", "deepseek_v3"])
@pytest.mark.parametrize("format", FORMATS)
def test_formats_and_models(tmp_path, device, kind, format):
    folder = Folder(tmp_path, kind).quantize(FORMATS[format])
    model = bt.from_pretrained(folder.write(), device=device)
    assert_all_packed(model)
    assert_same(model, folder.reference())


@pytest.mark.parametrize("format", OTHER_FORMATS)
def test_other_formats_of_experts(tmp_path, device, load, format):
    folder = Folder(tmp_path, "mixtral").quantize(OTHER_FORMATS[format])
    assert_all_packed(model := load(folder, device))
    assert_same(model, folder.reference())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("format", ["gptq act-order", "block fp8", "nvfp4"])
def test_experts_in_16_bits(tmp_path, device, dtype, format):
    folder = Folder(tmp_path, "qwen3_moe").quantize(FORMATS[format])
    model = bt.from_pretrained(folder.write(), device=device, dtype=dtype)
    assert {x.dtype for x in model.parameters()} == {dtype}
    experts, reference = (m.get_submodule(EXPERTS) for m in (model, folder.reference()))
    eps = torch.finfo(dtype).eps
    for name, x in experts.named_parameters():
        found = x.dequantize().cpu().double()
        torch.testing.assert_close(found, reference.get_parameter(name), rtol=1.01 * eps, atol=1e-7)
    x, weights = torch.randn(9, 64).to(dtype), torch.rand(9, 2).to(dtype)
    index = torch.rand(9, 3).topk(2).indices
    expected = reference(x.double(), index, weights.double())
    found = experts(x.to(device), index.to(device), weights.to(device)).cpu().double()
    torch.testing.assert_close(found, expected, rtol=0, atol=4 * eps * expected.abs().max().item())


@pytest.mark.parametrize("format", [*FORMATS, "mxfp4", "mxfp8", "modelopt fp8"])
def test_a_gpu_would_multiply_the_experts_packed(tmp_path, format):
    folder = Folder(tmp_path, "mixtral", hidden_size=256, intermediate_size=128)
    path = folder.quantize((FORMATS | OTHER_FORMATS)[format], r"w\d\.weight").write()
    experts = bt.from_pretrained(path, device="cpu", dtype=torch.bfloat16).get_submodule(EXPERTS)
    for weight in experts.parameters():
        x = torch.zeros(4, weight.shape[-1] + weight.form.padding, dtype=torch.bfloat16)
        with planning_for((9, 0)):
            plan = bp.plan_matmul(x, operand(weight, x.dtype), offsets=torch.tensor([1, 2, 4]))
        assert plan.strategy == "tiled"


def test_progress_is_shown(tmp_path, load, capsys, monkeypatch):
    monkeypatch.setattr(transformers.logging, "_tqdm_active", True)  # whatever the environment says
    load(Folder(tmp_path).quantize(formats.awq))
    assert re.search(r"Loading weights: 100%", capsys.readouterr().err)


@pytest.mark.parametrize(("width", "block"), [(128, (128, 128)), (96, (1, 128))])
def test_blocks_stay_whole_where_they_divide_the_gate(tmp_path, width, block):
    folder = Folder(tmp_path, "mixtral", intermediate_size=width).quantize(formats.block_fp8)
    experts = bt.from_pretrained(folder.write(), device="cpu").get_submodule(EXPERTS)
    assert (experts.gate_up_proj.scheme.block, experts.down_proj.scheme.block) == (
        block,
        (128, 128),
    )


def test_act_order_that_gate_and_up_share_takes_no_more_room(tmp_path, device):
    folder = Folder(tmp_path, "mixtral").quantize(formats.gptq)
    for i in range(3):
        make = partial(formats.gptq, order="shuffled")
        folder.quantize(lambda n, k, seed, i=i, f=make: f(n, k, seed=i), rf"\.{i}\.w[13]\.weight")
    model = bt.from_pretrained(folder.write(), device=device)
    weight = model.get_submodule(EXPERTS).gate_up_proj
    assert weight.values.nbytes == weight.numel() // 2 and weight.columns.shape == (3, 64)
    assert_same(model, folder.reference())


def test_experts_of_different_bits_and_groups(tmp_path, device):
    folder = Folder(tmp_path, "mixtral")
    folder.quantize(partial(formats.gptq, bits=8, size=16), r"\.1\.w\d\.weight")
    folder.quantize(partial(formats.gptq, sym=True), r"\.[02]\.w\d\.weight")
    own = {"bits": 8, "group_size": 16, "sym": False}
    folder.config["quantization_config"]["dynamic"] = {r".*experts\.1\.": own}
    model = bt.from_pretrained(folder.write(), device=device)
    assert len(packed(model)) == 2
    assert_same(model, folder.reference())


def test_an_expert_that_was_left_plain(tmp_path, load):
    folder = Folder(tmp_path, "mixtral").quantize(formats.awq, r"(w[13]|[01]\.w2)\.weight")
    with pytest.warns(UserWarning, match="experts.down_proj is dequantized"):
        model = load(folder)
    assert list(packed(model)) == [f"{EXPERTS}.gate_up_proj"]
    assert_same(model, folder.reference())


def test_more_than_ten_experts_with_biases_of_zeros(tmp_path, load):
    folder = Folder(tmp_path, "qwen3_moe", num_experts=12).quantize(formats.gptq)
    for key in [key for key in folder.tensors if key.endswith(".scales")]:
        folder.tensors[key.replace("scales", "bias")] = torch.zeros(folder.tensors[key].shape[1])
    assert_same(load(folder), folder.reference())


def test_a_quantized_router_and_head(tmp_path, load):
    folder = Folder(tmp_path, "deepseek_v3").quantize(formats.gptq, r"(\.gate|lm_head)\.weight")
    model = load(folder)
    assert len(packed(model)) == 2
    assert_same(model, folder.reference())


def fused(folder, make, spell, upright=lambda x: x.mT):
    """Experts in one tensor. `upright` is its own reverse, and `spell` gives the new tensors."""
    for key in [key for key, x in folder.plain.items() if x.ndim == 3]:
        count, n, k = upright(folder.plain[key]).shape
        cases = [make(n=n, k=k, seed=seed) for seed in range(count)]
        parts = {x: torch.stack([case.tensors[x] for case in cases]) for x in cases[0].tensors}
        del folder.tensors[key]
        folder.tensors |= {key + end: x for end, x in spell(parts).items()}
        folder.plain[key] = upright(torch.stack([torch.tensor(x.weight).float() for x in cases]))
        folder.config["quantization_config"] = cases[0].config
    return folder


def gpt_oss(root):
    def spell(parts):
        return {"_blocks": parts["weight"].unflatten(2, (-1, 16)), "_scales": parts["weight_scale"]}

    folder = fused(Folder(root, "gpt_oss"), partial(formats.mx, "modelopt", 4), spell)
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    folder.config["quantization_config"] = {
        "quant_method": "mxfp4",
        "modules_to_not_convert": spared,
    }
    return folder


def test_gpt_oss(tmp_path, device, load):
    model = load(folder := gpt_oss(tmp_path), device)
    assert [x.scheme for x in packed(model).values()] == [bp.schemes.MXFP4] * 2
    assert_same(model, folder.reference())


def test_gpt_oss_against_transformers(tmp_path):
    path, config = gpt_oss(tmp_path).write(), transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(path, quantization_config=config)
    for name, x in packed(bt.from_pretrained(path, device="cpu")).items():
        assert torch.equal(x.dequantize(), theirs.get_parameter(name).float().cpu())


@pytest.mark.parametrize("part", ["blocks", "scales"])
def test_gpt_oss_without_a_tensor(tmp_path, load, part):
    with pytest.raises(ValueError, match=f"experts.down_proj_{part} is missing"):
        load(gpt_oss(tmp_path).remove(f"down_proj_{part}"))


def test_block_fp8_against_transformers(tmp_path):
    folder = Folder(tmp_path, "qwen3_moe", hidden_size=128, moe_intermediate_size=256)
    path = folder.quantize(formats.block_fp8).write()
    config = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(path, quantization_config=config)
    for name, x in packed(bt.from_pretrained(path, device="cpu")).items():
        assert torch.equal(x.dequantize(), theirs.get_parameter(name).cpu())


@pytest.mark.parametrize("format", ["modelopt nvfp4", "modelopt fp8"])
def test_llama_4_from_modelopt(tmp_path, device, load, format):
    def spell(parts):
        parts = {f"_{part}": x.mT if x.ndim == 3 else x for part, x in parts.items()}
        return {"": parts.pop("_weight")} | parts

    folder = fused(Folder(tmp_path, "llama4_text"), OTHER_FORMATS[format], spell)
    model = load(folder, device)
    assert len(packed(model)) == 2
    assert_same(model, folder.reference())


@pytest.mark.parametrize("pattern", [PROJECTIONS, r"(attn.*|down)_proj\.weight"])
@pytest.mark.parametrize("kind", ["llama4_text", "gpt_oss"])
def test_a_layer_for_each_expert_where_the_plain_model_has_one_tensor(
    tmp_path, device, load, kind, pattern
):
    """As llm-compressor writes them. gpt-oss has biases, and its gate and up alternate."""
    folder, is_llama = Folder(tmp_path, kind), kind == "llama4_text"
    name = "model.layers.0.feed_forward.experts" if is_llama else EXPERTS
    ends, own = {"weight": ""} if is_llama else {"weight": "", "bias": "_bias"}, {}
    for part, n, k in ("gate", 96, 64), ("up", 96, 64), ("down", 64, 96):
        for i, end in itertools.product(range(3), ends):
            own[f"{name}.{i}.{part}_proj.{end}"] = torch.randn((n, k)[: 1 + (end == "weight")]) / 9
    folder.remove(r"experts\.")
    folder.tensors |= own
    folder.plain |= own
    folder.quantize(formats.pack_quantized, pattern)
    for end, suffix in ends.items():
        gate, up, down = (
            torch.stack([folder.plain.pop(f"{name}.{i}.{part}_proj.{end}") for i in range(3)])
            for part in ("gate", "up", "down")
        )
        both = torch.cat([gate, up], 1)
        if not is_llama:
            both[:, 0::2], both[:, 1::2] = gate, up
        for part, x in ("gate_up", both), ("down", down):
            folder.plain[f"{name}.{part}_proj{suffix}"] = x if suffix else x.mT
    model = load(folder, device)
    assert sum(x.ndim == 3 for x in packed(model).values()) == 1 + (pattern == PROJECTIONS)
    assert_same(model, folder.reference())


def test_fp8_experts_in_one_tensor(tmp_path, device, load):
    folder = Folder(tmp_path, "qwen3_moe")
    folder.plain = {k: x.float() for k, x in folder.reference().state_dict().items()}
    folder.tensors = dict(folder.plain)

    def spell(parts):
        return {part.removeprefix("weight"): x for part, x in parts.items()}

    fused(folder, formats.block_fp8, spell, lambda x: x)
    model = load(folder, device)
    assert len(packed(model)) == 2
    assert_same(model, folder.reference())


@pytest.mark.parametrize("format", ["gptq act-order", "block fp8", "nf4", "nvfp4"])
def test_q_k_and_v_in_one_tensor(tmp_path, device, load, format):
    folder = Folder(tmp_path, "nomic_bert", "AutoModelForMaskedLM")
    model = load(folder.quantize(FORMATS[format], r"Wqkv\.weight"), device)
    assert [name.split(".")[-2] for name in packed(model)] == ["q_proj", "k_proj", "v_proj"]
    assert_same(model, folder.reference())


def test_a_subclass_of_linear(tmp_path, device, load):
    folder = Folder(tmp_path, "falcon").quantize(formats.awq, r"(dense\w*|value)\.weight")
    model = load(folder, device)
    assert len(packed(model)) == 4
    assert type(model.transformer.h[0].mlp.dense_h_to_4h).__name__ == "FalconLinear"
    assert_same(model, folder.reference())


@pytest.mark.parametrize(
    ("make", "file", "settings"),
    [
        (formats.gptq, "quantize_config", {"bits": 4, "group_size": 32, "pack_dtype": "int32"}),
        (formats.awq, "quant_config", {"zero_point": True, "q_group_size": 32, "w_bit": 4}),
        (
            OTHER_FORMATS["modelopt nvfp4"],
            "hf_quant_config",
            {
                "producer": {"name": "modelopt", "version": "0.23.0"},
                "quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}
                | {"group_size": 16, "exclude_modules": ["lm_head"]},
            },
        ),
    ],
)
def test_settings_beside_config_json(tmp_path, load, make, file, settings):
    folder = Folder(tmp_path).quantize(make)
    del folder.config["quantization_config"]
    with pytest.raises((ValueError, RuntimeError), match=r"no quantization_config|mismatched"):
        load(folder)
    assert_same(load(folder, **{file: settings}), folder.reference())


@pytest.mark.parametrize("settings", [None, formats.awq().config])
def test_fp8_experts_under_no_settings_or_wrong_ones(tmp_path, load, settings):
    folder = Folder(tmp_path, "mixtral").quantize(formats.block_fp8, r"w\d\.weight")
    folder.config["quantization_config"] = settings
    with pytest.raises(ValueError, match=r"experts\.\S*(scale_inv|qweight)"):
        load(folder)


def test_a_global_scale_that_is_not_finite(tmp_path, load):
    folder = Folder(tmp_path, "qwen3_moe").quantize(FORMATS["nvfp4"])
    folder.tensors[key := f"{EXPERTS}.1.up_proj.weight_global_scale"].zero_()
    with pytest.raises(ValueError, match=re.escape(key)):
        load(folder)


def test_mixed_precision_of_modelopt(tmp_path, load):
    folder = Folder(tmp_path, "qwen3_moe").quantize(OTHER_FORMATS["modelopt fp8"])
    folder.quantize(OTHER_FORMATS["modelopt nvfp4"], r"experts.*weight")
    layers = {EXPERTS: {"quant_algo": "NVFP4", "group_size": 16}}
    layers["model.layers.0.self_attn.q_proj"] = {"quant_algo": "FP8"}
    folder.config["quantization_config"] = {"quant_algo": "MIXED_PRECISION"}
    folder.config["quantization_config"]["quantized_layers"] = layers
    assert_same(load(folder), folder.reference())
    layers[EXPERTS]["quant_algo"] = "W4A16_AWQ"
    with pytest.raises(bp.UnsupportedError, match="W4A16_AWQ"):
        load(folder)


@pytest.mark.parametrize("layer", ["layers.61", "layers.1"])
def test_layers_for_speculative_decoding(tmp_path, load, layer):
    """The model's class says to ignore the first, and its configuration counts the second."""
    folder = Folder(tmp_path, "deepseek_v3", num_nextn_predict_layers=1).quantize(formats.block_fp8)
    folder.tensors |= {k.replace("layers.0", layer): x for k, x in folder.tensors.items()}
    assert_same(load(folder), folder.reference())


@pytest.mark.parametrize(
    ("removed", "words"),
    [
        (r"1\.up_proj\.scales", r"experts\.1\.up_proj\.scales is missing"),
        (r"1\.up_proj\.qweight", r"experts\.1\.up_proj\.qweight is missing"),
        (r"1\.up_proj\.", r"experts\.1\.up_proj\.weight are missing"),
        (r"experts\.2\.", r"experts\.2\.\w+\.weight are missing"),
        (r"\.up_proj\.", r"up_proj\.weight are missing"),
        (r"\.down_proj\.", r"experts\.down_proj is missing"),
        (r"q_proj\.", r"q_proj\.weight is missing"),
        (r"model\.norm", r"model\.norm\.weight is missing"),
        (r"lm_head", r"lm_head\.weight is missing"),
    ],
)
def test_a_missing_tensor(tmp_path, load, removed, words):
    with pytest.raises(ValueError, match=words):
        load(Folder(tmp_path, "qwen3_moe").quantize(formats.awq).remove(removed))


@pytest.mark.parametrize(
    ("name", "tensors", "error"),
    [
        ("mlp.experts.1.up_proj", {"pre_quant_scale": torch.ones(64)}, bp.UnsupportedError),
        ("mlp.gate", {"pre_quant_scale": torch.ones(64)}, bp.UnsupportedError),
        ("mlp.experts.1.up_proj", {"bias": torch.ones(96)}, ValueError),
        ("mlp.experts.1.up_proj", formats.awq(n=88, k=64).tensors, ValueError),
        ("mlp.experts.1.up_proj", formats.awq(n=96, k=32).tensors, ValueError),
        ("self_attn.q_proj", formats.awq(n=64, k=32).tensors, ValueError),
        ("self_attn.other_proj", formats.awq().tensors, ValueError),
        ("mlp.act", {"scales": torch.ones(96)}, ValueError),
    ],
)
def test_an_unknown_or_misshapen_tensor(tmp_path, load, name, tensors, error):
    folder = Folder(tmp_path, "qwen3_moe").quantize(formats.awq)
    folder.tensors |= {f"model.layers.0.{name}.{part}": x for part, x in tensors.items()}
    with pytest.raises(error, match=re.escape(name)):
        load(folder)


def test_float32_layers(tmp_path, load):
    options = {"d_kv": 16, "d_ff": 96, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    folder = Folder(tmp_path, "t5", "AutoModelForSeq2SeqLM", **options)
    model = load(folder.quantize(formats.gptq, r"encoder.*\.w[io]\.weight"), dtype=torch.float16)
    for name, x in model.named_parameters():
        assert x.dtype == (torch.float32 if ".wo." in name else torch.float16)
    name = "decoder.block.0.layer.2.DenseReluDense.wo.weight"
    assert torch.equal(model.get_parameter(name), folder.plain[name])


def test_generation_settings(tmp_path, load):
    folder = Folder(tmp_path).quantize(formats.awq)
    model = load(folder, generation_config={"eos_token_id": [2, 7]})
    assert model.generation_config.eos_token_id == [2, 7]
