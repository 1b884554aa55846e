"""A checkpoint is read as its writer meant it, or else the error names what is in the way."""

import json
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

import blasplan as bp

from ..torch_helpers import torch
from . import checkpoint_formats as formats
from .checkpoint_formats import STATE, awq, block_fp8, gptq, nf4, pack_quantized, wide, words
from .test_torch_checkpoints import (
    assert_fails_cleanly,
    assert_same_outputs,
    language_model,
    quantized,
    save,
    small_model,
)
from .test_torch_formats import Linear, check

load_checkpoint = pytest.importorskip("blasplan_torch").load_checkpoint
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

each_format = pytest.mark.parametrize("make", [gptq, awq, block_fp8, pack_quantized, nf4])
each_width = pytest.mark.parametrize("bits", [4, 8])


@each_width
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("n", [1, 12, 40])
def test_a_symmetric_zero_point_is_the_middle_code(bits, version, n):
    tensors, config, weight = gptq(n=n, bits=bits, sym=True, version=version)
    del tensors["qzeros"]
    check(tensors, config, weight)
    for stored in 0, 2 ** (bits - 1) - 1, 2 ** (bits - 1):
        zeros = words(np.full((4, n), stored), bits)
        for width in None, n * bits // 32, n // 32 * bits:
            check(tensors | {"qzeros": zeros[:, :width]}, config, weight)


@pytest.mark.parametrize("stored", [7, 8])
def test_gptq_that_omits_sym(stored):
    tensors, config, weight = gptq(sym=True)
    del config["sym"]
    check(tensors | {"qzeros": words(np.full((4, 40), stored), 4)}, config, weight)


def test_zero_points_that_contradict_sym():
    tensors, config, _ = gptq()
    with pytest.raises(ValueError, match="sym is true, but qzeros"):
        Linear.from_checkpoint(tensors, config | {"sym": True})
    with pytest.raises(ValueError, match="qzeros has shape"):
        Linear.from_checkpoint(tensors | {"qzeros": tensors["qzeros"][:, :0]}, config)


def v1(bits, packing, zeros=None):
    """A layer that names no tool, with many zero points of 0 and 1."""
    tensors, config, _ = gptq(bits=bits)
    del config["meta"]
    rng = np.random.default_rng(0)
    zeros = rng.choice([0, 1, 2, 2**bits - 1], (4, 40)) if zeros is None else zeros
    codes = rng.integers(2**bits, size=(40, 128))
    fields = zeros.reshape(4, -1, 32 // bits) - 1
    fields = (fields % 2**bits if packing == "wrap" else fields) << np.arange(0, 32, bits)
    stored = np.bitwise_or.reduce(fields, -1) if packing == "fill" else fields.sum(-1)
    tensors["qzeros"] = torch.tensor(stored.astype(np.int32))
    tensors["qweight"] = words(codes, bits).T
    weight = (codes - zeros.T.repeat(32, 1)) * wide(tensors["scales"]).T.repeat(32, 1)
    return tensors, config, weight


@each_width
@pytest.mark.parametrize(
    ("packing", "tool"),
    [
        ("borrow", {"meta": {"quantizer": ["optimum:2.0.0", "gptqmodel:5.4.2"]}}),
        ("borrow", {"meta": {"quantizer": "gptqmodel:0.9.0"}}),
        ("borrow", {"pack_dtype": "int32"}),
        ("borrow", {"autoround_version": "0.6.0"}),
        ("borrow", {"autoround_version": "0.12.1"}),
        ("wrap", {"meta": {"quantizer": ["another:1.0"]}}),
    ],
)
def test_a_zero_point_of_zero(bits, packing, tool):
    tensors, config, weight = v1(bits, packing)
    check(tensors, config | tool, weight)


@each_width
def test_a_zero_point_of_zero_from_an_unknown_tool(bits):
    with pytest.warns(UserWarning, match="qzeros has zero points of 0.*no tool is named"):
        check(*v1(bits, "wrap"))


@each_width
@pytest.mark.parametrize("packing", ["borrow", "fill", "wrap"])
def test_all_tools_agree_on_a_zero_at_the_end_of_a_word(bits, packing):
    zeros = np.random.default_rng(1).integers(1, 2**bits, size=(4, 40))
    zeros[:, 7::8] = 0
    check(*v1(bits, packing, zeros))


@each_width
@pytest.mark.parametrize(
    "tool", [{}, {"autoround_version": "0.5.1"}, {"meta": {"quantizer": ["optimum:1.24.0"]}}]
)
def test_zero_points_that_were_overwritten(bits, tool):
    tensors, config, _ = v1(bits, "fill")
    with pytest.raises(ValueError, match="qzeros seems to have lost zero points"):
        Linear.from_checkpoint(tensors, config | tool)


@pytest.mark.parametrize("length", [0, 128])
def test_g_idx_that_was_never_set(length):
    tensors, config, weight = gptq()
    tensors["g_idx"] = torch.zeros(length, dtype=torch.int32)
    check(tensors, config, weight)
    with pytest.raises(ValueError, match="g_idx"):
        Linear.from_checkpoint(tensors, config | {"desc_act": True})


@pytest.mark.parametrize(
    ("method", "strategy", "shape"),
    [("tensor", "tensor", ()), ("row", "channel", (40,)), ("block", "block", (3, 2))],
)
def test_fp8_whose_scales_divide(tmp_path, method, strategy, shape):
    tensors, _, weight = formats.float_quantized(strategy)
    tensors["weight_scale_inv"] = 1 / tensors.pop("weight_scale").float().reshape(shape)
    config = {"quant_method": "fp8", "method": "fp8", "bits": 8, "group_size": -1}
    config |= {"format": "float8_e4m3fn", "weight_scale_semantics": "inverse"}
    own = {"weight_scale_method": method} | ({"weight_block_size": [16, 64]} if shape[1:] else {})
    check(tensors, config | own, weight)

    config |= {"weight_scale_method": "row", "dynamic": {"0": own}}
    save(tmp_path, {f"0.{part}": x for part, x in tensors.items()}, config)
    model = load_checkpoint(torch.nn.Sequential(torch.nn.Linear(128, 40, False)), tmp_path)
    torch.manual_seed(0)
    formats.assert_product(model(x := torch.randn(3, 128)), x, weight)


def test_codes_that_do_not_fit():
    tensors, config, _ = pack_quantized(sym=True)
    del tensors["weight_packed"]
    tensors["weight"] = torch.full((44, 128), 8, dtype=torch.int8)
    with pytest.raises(ValueError, match="weight has values that do not fit in 4 bits"):
        Linear.from_checkpoint(tensors, config | {"format": "int-quantized"})


@pytest.mark.parametrize(
    ("make", "written"),
    [
        (gptq, {"model_file_base_name": "model", "damp_percent": 0.1, "is_marlin_format": False}),
        (gptq, {"exllama_config": {"version": 1}, "use_exllama": True, "use_cuda_fp16": True}),
        (gptq, {"method": "gptq", "format": "gptq", "lm_head": True, "pack_impl": "cpu"}),
        (gptq, {"dynamic": {"-:.*attn.*": {}, "+:.*mlp.*": {"bits": 4, "mse": 2.4}}}),
        (gptq, {"data_type": "int", "iters": 200, "amp": True, "provider": "auto-round"}),
        (awq, {"backend": "autoawq", "do_fuse": True, "modules_to_not_convert": ["visual"]}),
        (awq, {"w_bit": 4, "q_group_size": 32, "bits": None, "group_size": None}),
        (awq, {"checkpoint_format": "gemm", "pack_dtype": "int32", "meta": {"mse": 0.0}}),
        (block_fp8, {"activation_scheme": "dynamic", "fmt": "e4m3", "scale_fmt": "ue8m0"}),
        (block_fp8, {"weight_per_tensor": False, "ignored_layers": ["lm_head"]}),
        (pack_quantized, {"version": "0.13.0", "kv_cache_scheme": {"num_bits": 8}}),
        (pack_quantized, {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}}),
    ],
)
def test_what_tools_write(make, written):
    tensors, config, weight = make()
    check(tensors, config | written, weight)


@pytest.mark.parametrize(
    ("make", "name", "arguments"),
    [
        (gptq, "GPTQConfig", {"bits": 4, "group_size": 32, "sym": False, "dataset": "c4"}),
        (awq, "AwqConfig", {"group_size": 32}),
        (block_fp8, "FineGrainedFP8Config", {}),
        (nf4, "BitsAndBytesConfig", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
    ],
)
def test_what_transformers_writes(make, name, arguments):
    tensors, config, weight = make()
    written = getattr(pytest.importorskip("transformers"), name)(**arguments).to_dict()
    check(tensors, written | {"meta": config.get("meta")}, weight)


@each_format
def test_an_unknown_setting(tmp_path, make):
    tensors, config, weight = make()
    for value in None, False, "", [], {}:
        check(tensors, config | {"novelty": value}, weight)
    for value in True, 0, "x", [0], {"a": None}:
        with pytest.raises(bp.UnsupportedError, match="novelty"):
            Linear.from_checkpoint(tensors, config | {"novelty": value})
    save(tmp_path, small_model().state_dict(), config | {"novelty": 1})
    assert_fails_cleanly(small_model(), tmp_path, bp.UnsupportedError, "novelty")


@pytest.mark.parametrize(
    ("make", "path", "value"),
    [
        (gptq, "rotation", "hadamard"),
        (gptq, "adapter", {"name": "lora"}),
        (gptq, "is_marlin_format", True),
        (gptq, "data_type", "int_asym_float_zp"),
        (gptq, "format", "gptq_v2"),
        (gptq, "sym", "false"),
        (gptq, "dynamic/.*/rotation", "random"),
        (awq, "backend", "llm-awq"),
        (awq, "checkpoint_format", "gemv"),
        (awq, "w_bit", 8),
        (block_fp8, "weight_scale_semantics", "other"),
        (block_fp8, "weight_scale_method", "column"),
        (block_fp8, "fmt", "e4m3fnuz"),
        (nf4, "_load_in_8bit", True),
        (pack_quantized, "sparsity_config/novelty", 1),
        (pack_quantized, "config_groups/group_0/novelty", 1),
        (pack_quantized, "config_groups/group_0/weights/novelty", 1),
        (pack_quantized, "config_groups/group_0/weights/actorder", "other"),
    ],
)
def test_a_setting_that_is_not_served(tmp_path, make, path, value):
    tensors, config = quantized(small_model(), make)
    *outer, name = path.split("/")
    place = config
    for key in outer:
        place = place.setdefault(key, {})
    place[name] = value
    errors = bp.UnsupportedError, ValueError
    with pytest.raises(errors, match=name):
        Linear.from_checkpoint(make().tensors, config)
    assert_fails_cleanly(small_model(), save(tmp_path, tensors, config), errors, name)


def test_an_unknown_setting_in_a_quant_state():
    tensors, config, _ = nf4()
    state = json.loads(bytes(tensors[STATE].tolist())) | {"novelty": 1}
    tensors[STATE] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    with pytest.raises(bp.UnsupportedError, match="novelty"):
        Linear.from_checkpoint(tensors, config)


@pytest.mark.parametrize(
    ("make", "part"),
    [
        *[(make, "pre_quant_scale") for make in (gptq, awq, block_fp8, pack_quantized, nf4)],
        (gptq, "weight"),
        (gptq, "lora_A.weight"),
        (awq, "g_idx"),
        (awq, "input_scale"),
        (block_fp8, "weight_scale"),
        (pack_quantized, "weight_global_scale"),
        (nf4, "weight.nested_absmax"),
    ],
)
def test_a_tensor_that_is_never_read(tmp_path, make, part):
    tensors, config, _ = make()
    with pytest.raises(bp.UnsupportedError, match=re.escape(part)):
        Linear.from_checkpoint(tensors | {part: torch.ones(128)}, config)
    tensors, config = quantized(small_model(), make)
    save(tmp_path, tensors | {f"0.{part}": torch.ones(128)}, config)
    assert_fails_cleanly(small_model(), tmp_path, bp.UnsupportedError, re.escape(f"0.{part}"))


def test_an_unknown_tensor_of_a_layer_that_was_skipped(tmp_path):
    tensors, config = quantized(small_model(), awq, skip=["2"])
    save(tmp_path, tensors | {"2.pre_quant_scale": torch.ones(64)}, config)
    assert_fails_cleanly(small_model(), tmp_path, bp.UnsupportedError, r"2\.pre_quant_scale")


@pytest.mark.parametrize("make", [block_fp8, pack_quantized])
def test_scales_of_activations_are_harmless(tmp_path, make):
    tensors, config = quantized(reference := small_model(), make)
    parts = "input_scale", "input_zero_point", "output_scale", "activation_scale", "k_scale"
    save(tmp_path, tensors | {f"0.{part}": torch.rand(1) for part in parts}, config)
    assert_same_outputs(load_checkpoint(small_model(), tmp_path), reference)


def test_a_gated_layer_stays_gated(tmp_path):
    reference, model = (
        torch.nn.Sequential(Linear(128, 64, activation="silu", gated=True, compute="bf16x9"))
        for _ in range(2)
    )
    save(tmp_path, *quantized(reference, awq))
    assert_same_outputs(load_checkpoint(model, tmp_path), reference)
    assert model[0].compute == "bf16x9"


def test_the_least_version_of_transformers(tmp_path, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert "transformers>=5.17" in project["optional-dependencies"]["transformers"]
    save(tmp_path, *quantized(reference := language_model(), awq))
    model = language_model()
    for version in "4.57.1", "5.6.2":
        monkeypatch.setattr("transformers.__version__", version)
        assert_fails_cleanly(model, tmp_path, ImportError, f"5.7 or later, but found {version}")
    for version in "5.7.0.dev0", "5.10.0":
        monkeypatch.setattr("transformers.__version__", version)
        assert_same_outputs(load_checkpoint(model, tmp_path), reference)
