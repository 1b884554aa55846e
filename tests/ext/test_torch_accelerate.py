"""`accelerate` on real models: the same results, and everything around a model as it was."""

import copy
import gc
import io
import pickle
import pickletools
import weakref

import pytest

import blasplan as bp

from ..torch_helpers import compiled, operators_in, torch
from .conftest import model_gpu, speed_for
from .small_models import (
    MODELS,
    assert_close,
    batch,
    blasplan_torch,
    build,
    outcome,
    pair,
    products,
)

accelerate, report = blasplan_torch.accelerate, blasplan_torch.report
DENSE = [name for name in MODELS if name not in ("qwen3 moe", "gpt-oss")]


def inference(model, inputs):
    with torch.no_grad(), products() as calls:
        return outcome(model, inputs), calls


def assert_still_fused(model, stock):
    """Of a Llama, whose gate and up are one of its seven products."""
    found, calls = inference(model, batch(model, (1, 1)))
    assert_close(found, inference(stock, batch(stock, (1, 1)))[0])
    assert len(calls) == 7 and sum("gated" in call for call in calls) == 1


@pytest.mark.parametrize("name", DENSE)
def test_results_and_gradients_are_those_of_float64(device, name):
    stock, model = pair(name, device)
    stock.double()
    expected = outcome(stock, batch(stock))
    assert_close(outcome(model, batch(model)), expected)
    for shape in (2, 5), (1, 1):
        with torch.inference_mode():
            assert_close(outcome(model, batch(model, shape)), outcome(stock, batch(stock, shape)))


@pytest.mark.parametrize(
    ("name", "shape", "count", "fused"),
    [
        ("llama", (2, 5), 7, ["gated"]),
        ("llama", (1, 1), 7, ["gated"]),
        ("phi3", (2, 5), 5, []),
        ("gpt2", (2, 5), 5, ["activation"]),
        ("bert", (2, 5), 8, ["activation", "activation"]),
        ("vit", (2, 5), 7, ["activation"]),
    ],
)
def test_what_is_fused(taking, name, shape, count, fused):
    model = accelerate(build(name))
    calls = inference(model, batch(model, shape))[1]
    kinds = [next((x for x in ("gated", "activation") if x in call), None) for call in calls]
    assert (len(calls), [x for x in kinds if x]) == (count, fused)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_in_bfloat16_the_planner_chooses(torch_gpu, name):
    stock, model = pair(name, "cuda", torch.bfloat16)
    stock.double()
    assert_close(outcome(model, batch(model)), outcome(stock, batch(stock)), 0.1)
    found, calls = inference(model, batch(model))
    assert calls
    assert_close(found, inference(stock, batch(stock))[0], 0.05)


def test_on_the_host_every_product_is_left_to_torch():
    stock, model = pair("llama")
    found, calls = inference(model, batch(model))
    assert calls == [] and torch.equal(found["logits"], stock(**batch(stock)).logits)
    assert "not on a GPU" in report(model)


@pytest.mark.parametrize("name", ["biased llama", "gpt2"])
def test_state_ties_classes_and_an_earlier_optimizer_stay(device, name):
    stock = build(name, device, tie_word_embeddings=True)
    model = copy.deepcopy(stock)
    optimizers = [torch.optim.SGD(x.parameters(), 0.1) for x in (stock, model)]
    before = [*model.modules(), *model.parameters()]
    assert accelerate(accelerate(model)) is model
    assert list(map(id, before)) == list(map(id, [*model.modules(), *model.parameters()]))
    assert repr(model) == repr(stock)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert list(model.state_dict()) == list(stock.state_dict())
    assert_close(model.state_dict(), stock.state_dict(), 0)
    for each, optimizer in zip((stock, model), optimizers, strict=True):
        outcome(each, batch(each))
        optimizer.step()
    assert_close(model.state_dict(), stock.state_dict())
    assert_close(inference(model, batch(model))[0], inference(stock, batch(stock))[0])


def test_new_weights_take_effect(taking):
    stock, model = pair("llama", num_key_value_heads=4)
    for each in (stock, model):
        torch.manual_seed(1)
        layer = each.model.layers[0]
        layer.mlp.up_proj.weight.data = torch.randn(96, 64) / 8
        layer.self_attn.v_proj.weight = torch.nn.Parameter(torch.randn(64, 64) / 8)
    assert_still_fused(model, stock)


@pytest.mark.parametrize("weights", [None, bp.schemes.Q8_0], ids=str)
def test_no_tensor_is_ever_moved_or_aliased(device, weights):
    """So a captured graph stays valid, and a weight that is replaced is freed."""

    def places():
        return {
            name + part: array.untyped_storage().data_ptr()
            for name, x in model.state_dict().items()
            for part, array in getattr(x, "arrays", {"": x}).items()
        }

    model = build("biased llama", device)
    before = places()
    accelerate(model, weights=weights)
    after = places()
    assert all(after[name] == before[name] for name in before if name in after)
    assert len(set(after.values())) == len(after)
    inference(model.to(device), batch(model, (1, 1)))
    assert places() == after == (accelerate(model) and places())
    layer = model.model.layers[0].mlp.up_proj
    old = weakref.ref(layer.bias.untyped_storage())
    layer.bias.data = layer.bias.data + 1
    assert old() is None


@pytest.mark.parametrize("weights", [None, bp.schemes.Q8_0], ids=str)
@pytest.mark.parametrize("rows", [1, 5])
def test_each_result_has_memory_of_its_own(device, weights, rows):
    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.gate = (torch.nn.Linear(32, n) for n in (32, 32, 3))

        def forward(self, x):
            return self.gate(x), self.q(x), self.k(x)

    model = accelerate(Attention().to(device), weights=weights)
    with torch.no_grad(), products() as calls:
        results = model(torch.randn(rows, 32, device=device))
    assert len(calls) == 3
    for y in results:
        assert y.untyped_storage().nbytes() == y.nbytes and y.data_ptr() % 16 == 0


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
@pytest.mark.parametrize("is_early", [True, False])
def test_hooks_see_and_change_what_they_did(taking, kind, is_early):
    stock, model = (build("llama", num_key_value_heads=4) for _ in range(2))
    seen = {stock: {}, model: {}}

    def hook(record, name):
        def call(module, *values):
            x = values[-1] if kind == "forward_hook" else values[0][0]
            record[name] = x.detach().clone()
            return 2 * x if kind == "forward_hook" else (2 * x,)

        return call

    if not is_early:
        accelerate(model)
    handles = []
    for each in seen:
        for name, module in each.named_modules():
            if name.endswith(("v_proj", "gate_proj", "act_fn")):
                handles.append(getattr(module, f"register_{kind}")(hook(seen[each], name)))
    if is_early:
        accelerate(model)
    assert_close(inference(model, batch(model))[0], inference(stock, batch(stock))[0])
    assert_close(outcome(model, batch(model)), outcome(stock, batch(stock)))
    assert len(seen[model]) == 3 and "a hook" in report(model)
    assert_close(seen[model], seen[stock])
    for handle in handles:
        handle.remove()
    assert_still_fused(model, stock)


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_spectral_norm_keeps_its_pace_and_can_be_removed(taking, name, is_early):
    """Each reading of such a weight in training changes it."""
    stock, model = build(name), build(name)
    if not is_early:
        accelerate(model)
    normed = []
    for x in stock, model:
        torch.manual_seed(0)
        for path, module in list(x.named_modules()):
            if path.endswith(("up_proj", "k_proj", "c_fc", "c_proj")):
                normed.append(torch.nn.utils.parametrizations.spectral_norm(module).train())
    assert "it is parametrized" in report(accelerate(model))
    inputs = batch(stock)
    assert_close(inference(model, inputs)[0], inference(stock, inputs)[0])
    for key, value in stock.state_dict().items():
        assert torch.equal(model.state_dict()[key], value), key
    for module in normed:
        torch.nn.utils.parametrize.remove_parametrizations(module, "weight")
    assert "parametrized" not in report(accelerate(model))
    assert_close(inference(model, inputs)[0], inference(stock, inputs)[0])


def test_a_parametrization_of_a_block_can_be_removed(taking):
    block = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())
    block.gain = torch.nn.Parameter(torch.ones(8))
    torch.nn.utils.parametrize.register_parametrization(block, "gain", torch.nn.Identity())
    torch.nn.utils.parametrize.remove_parametrizations(accelerate(block), "gain")
    assert "relu fused" in report(accelerate(block))


def test_a_global_hook_sees_every_call(taking):
    calls = []
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: calls[-1].append(type(module).__name__)
    ):
        for each in pair("llama"):
            calls.append([])
            inference(each, batch(each))
    assert calls[0] == calls[1] and calls[0].count("Linear") == 8


def test_moves_keep_the_fusions(device):
    stock, model = pair("llama")
    inference(model, batch(model))
    assert_still_fused(model.to(device, torch.float64), stock.double())


def test_a_model_is_freed_without_the_garbage_collector(taking):
    model = accelerate(build("llama").model.layers[0].mlp)
    model(torch.ones(64))
    weight = weakref.ref(model.up_proj.weight)
    gc.collect()
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_copy_is_accelerated_and_has_its_own_weights(device):
    stock, model = pair("llama", device)
    twin = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_still_fused(twin, stock)


def test_a_pickled_model_is_still_accelerated(device):
    (stock, model), file = pair("llama", device), io.BytesIO()
    torch.save(model, file)
    assert_still_fused(torch.load(io.BytesIO(file.getvalue()), weights_only=False), stock)


@pytest.mark.parametrize("weights", [None, bp.schemes.Q8_0], ids=str)
def test_a_pickle_names_no_private_module(weights):
    own = blasplan_torch.Linear(32, 8), blasplan_torch.Linear(20, 8)
    modules = [*[build(name) for name in ("llama", "gpt2", "qwen3 moe")], *own]
    stored = pickle.dumps(accelerate(torch.nn.ModuleList(modules), weights=weights))
    named = {x for _, x, _ in pickletools.genops(stored) if str(x).startswith("blasplan_torch")}
    assert named == {"blasplan_torch", "blasplan_torch.pickles"}


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3 moe"])
def test_save_pretrained_writes_the_same_files(taking, name, tmp_path):
    for folder, each in zip("ab", pair(name), strict=True):
        each.save_pretrained(tmp_path / folder)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_generate(device, name):
    stock, model = pair(name, device)
    for rows, beams in (1, 1), (2, 2):
        prompt = batch(model, (rows, 4))["input_ids"]
        texts = [x.generate(prompt, max_new_tokens=4, num_beams=beams) for x in (stock, model)]
        assert torch.equal(*texts)


@pytest.mark.parametrize("name", ["llama", "bert"])
@pytest.mark.parametrize("needs_grad", [False, True])
def test_autocast(device, name, needs_grad):
    stock, model = pair(name, device)
    expected = outcome(stock, batch(stock))
    with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(needs_grad):
        found = outcome(model, batch(model))
        states = [x(**batch(x), output_hidden_states=True) for x in (stock, model)]
    types = [[x.dtype for x in (y.logits, *y.hidden_states)] for y in states]
    assert types[0] == types[1]
    assert_close(found, {name: expected[name] for name in found}, 0.1)


def with_lora(model, targets):
    peft = pytest.importorskip("peft", reason="peft is not installed")
    torch.manual_seed(2)
    is_conv1d = model.config.model_type == "gpt2"
    settings = {"init_lora_weights": False, "fan_in_fan_out": is_conv1d}
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **settings))


@pytest.mark.parametrize("is_early", [True, False])
@pytest.mark.parametrize(
    ("name", "targets"), [("llama", ["q_proj", "v_proj", "up_proj"]), ("gpt2", ["c_fc"])]
)
def test_peft(device, name, targets, is_early):
    stock, model = with_lora(build(name, device), targets), build(name, device)
    model = (
        accelerate(with_lora(model, targets)) if is_early else with_lora(accelerate(model), targets)
    )
    expected = outcome(stock, batch(stock))
    assert len(expected) == 1 + 2 * len(targets)
    assert_close(outcome(model, batch(model)), expected)
    for each in (model, model.merge_and_unload):
        each = each if each is model else each()
        assert_close(inference(each, batch(each))[0], {"logits": expected["logits"]})


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(device, use_reentrant):
    stock, model = pair("biased llama", device)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_close(outcome(model.train(), batch(model)), outcome(stock, batch(stock)))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_compile_takes_the_whole_graph(device, name):
    stock, model = pair(name, device)
    inputs = batch(model) | {"use_cache": False}
    model.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, which cannot be compiled
    model.forward = compiled(model.forward)
    assert_close(outcome(model, inputs), outcome(stock, inputs))


def test_compile_gets_the_products_and_export_does_not(taking):
    """In torch 2.10 and 2.11, `is_exporting` is true in whatever the compiler traces."""
    mlp, x = pair("llama")[1].model.layers[0].mlp.requires_grad_(False), torch.randn(3, 64)
    assert operators_in(mlp, x) == ["blasplan.matmul.default"] * 3
    assert "ops.blasplan" not in torch.export.export(mlp, (x,), strict=True).graph_module.code


@pytest.mark.parametrize(
    "rows, options, is_taken",
    [
        (4, {}, False),
        (5, {}, True),
        (4, {"dynamic": True}, True),
        (4, {"mode": "reduce-overhead"}, True),
    ],
)
def test_compile_leaves_a_short_layer_to_torch_if_the_host_runs_it(
    taking, monkeypatch, rows, options, is_taken
):
    model_gpu(monkeypatch, speed_for(5 * 8 * 7))
    graphs = []
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx",
        lambda graph, *_, **__: graphs.append(graph) or graph,
    )
    layer = blasplan_torch.accelerate(torch.nn.Linear(8, 7, dtype=torch.bfloat16))
    compiled(layer, "inductor", **options)(torch.ones(rows, 8, dtype=torch.bfloat16))
    assert ["blasplan.matmul" in graph.code for graph in graphs] == [is_taken]


def test_compile_sees_only_torch_where_nothing_gains(torch_lib):
    graphs, model = [], accelerate(build("llama", "cuda" if torch_lib.on_gpu else "cpu"))
    compiled(model.model, lambda graph, _: graphs.append(graph) or graph)(batch(model)["input_ids"])
    assert graphs[0].code.count("nn.linear") == 7 and "blasplan.matmul" not in graphs[0].code


def test_transforms_and_tracers_see_torch(taking):
    stock, model = (x.model.layers[0].mlp for x in pair("llama"))
    x = torch.randn(3, 64)
    with products() as calls:
        for way in (
            lambda f: torch.func.jacfwd(f)(x[0]),
            lambda f: torch.vmap(f)(x),
            lambda f: torch.export.export(f, (x,)).module()(x),
        ):
            torch.testing.assert_close(way(model), way(stock))
    assert calls == []
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), stock(x))


def test_a_graph_can_be_captured(torch_gpu, taking):
    stock, model = pair("llama", "cuda")
    tokens, graph = batch(model, (1, 1))["input_ids"], torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(tokens)
        with torch.cuda.graph(graph):
            logits = model(tokens).logits
        tokens.fill_(5)
        graph.replay()
        assert_close({"logits": logits}, {"logits": stock(tokens).logits})


def dequantized(stock, model):
    """The stock model in float64, with the numbers that the other's weights stand for."""
    stock.double()
    for name, layer in model.named_modules():
        if isinstance(weight := getattr(layer, "weight", None), bp.Quantized):
            own = stock.get_submodule(name).weight.requires_grad_(False)
            own.data = bp.dequantize(weight.double())
    return stock


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("biased llama", "Q4_0"), ("gpt2", "Q4_0"), ("llama", "FP8_ROW"), ("llama", "NVFP4")],
)
def test_quantized_weights(device, name, scheme):
    stock = build(name, device, tie_word_embeddings=True)
    model = accelerate(copy.deepcopy(stock), weights=getattr(bp.schemes, scheme))
    plain = [
        name
        for name, x in model.named_parameters()
        if x.ndim == 2 and type(x) is torch.nn.Parameter
    ]
    assert all(any(word in name for word in ("embed", "wte", "wpe")) for name in plain)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert "its weight is tied" in report(model)
    stock = dequantized(stock, model)
    assert_close(outcome(model, batch(model)), outcome(stock, batch(stock)))
    for shape in (2, 5), (1, 1):
        expected = inference(stock, batch(stock, shape))[0]
        assert_close(inference(copy.deepcopy(model), batch(model, shape))[0], expected)


def test_quantized_layers_keep_their_hooks_and_their_fusions(taking):
    stock, seen = build("llama"), []
    model = copy.deepcopy(stock)
    model.lm_head.register_forward_hook(lambda *_: seen.append(1))
    accelerate(model, weights=bp.schemes.Q8_0)
    assert_still_fused(model, dequantized(stock, model))
    twin = accelerate(build("llama", initializer_range=1.0), weights=bp.schemes.Q8_0)
    twin.load_state_dict(model.state_dict())
    assert_still_fused(twin, stock)
    assert seen == [1]


@pytest.mark.parametrize("is_early", [True, False])
def test_an_adapter_on_quantized_weights_stays_trainable(taking, is_early):
    stock, model = with_lora(build("llama"), ["up_proj"]), build("llama")
    if is_early:
        model = accelerate(with_lora(model, ["up_proj"]), weights=bp.schemes.Q4_0)
    else:
        model = with_lora(accelerate(model, weights=bp.schemes.Q4_0), ["up_proj"])
    found = outcome(model, batch(model))
    assert len(found) == 3
    assert_close(found, outcome(dequantized(stock, model), batch(stock)))


def test_weights_that_cannot_be_quantized_stay_plain(taking):
    nn = torch.nn
    block = nn.TransformerEncoderLayer(32, 2, 64, 0, batch_first=True)
    stock = nn.Sequential(block, nn.Linear(32, 20), nn.Linear(20, 8)).eval()
    with pytest.warns(
        UserWarning, match=r"3\d% .* stay plain: 0.self_attn.in_proj_weight \(.*2.weight"
    ):
        model = accelerate(copy.deepcopy(stock), weights=bp.schemes.Q8_0)
    assert isinstance(model[0].self_attn.out_proj.weight, bp.Quantized)
    assert "does not divide" in report(model)
    x = torch.randn(2, 3, 32)
    with torch.no_grad():
        assert_close({"y": model(x)}, {"y": dequantized(stock, model)(x.double())})


def test_mistakes_change_nothing():
    model = build("llama")
    with pytest.raises(TypeError, match="give a scheme"):
        accelerate(model, weights="Q4_0")
    with pytest.raises(bp.UnsupportedError):
        accelerate(model, weights=bp.QuantScheme("int4", (1, 4), store="bytes"))
    model.lm_head.to("meta")
    with pytest.raises(ValueError, match="meta device"):
        accelerate(model, weights=bp.schemes.Q4_0)
    assert report(model).count("not accelerated") == 8
    for function in (accelerate, report):
        with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
            function(model.state_dict())


def test_the_report_has_one_line_for_like_layers(taking):
    lines = report(accelerate(build("llama", num_hidden_layers=3))).splitlines()
    (line,) = [x for x in lines if "up_proj" in x]
    assert len(lines) == 9
    assert line.split()[:5] == ["model.layers.*.mlp.up_proj", "3", "64", "to", "96"]
    assert "gated by silu" in line


@pytest.mark.parametrize("switch", ["allow_tf32", "fp32_precision"])
def test_torchs_tf32_setting_is_followed(torch_gpu, taking, monkeypatch, switch):
    x, eye = torch.full((256, 256), 1 + 2**-13, device="cuda"), torch.eye(256, device="cuda")
    layers = [cls(256, 256, False, "cuda") for cls in (blasplan_torch.Linear, torch.nn.Linear)]
    for layer in layers:
        accelerate(layer).weight.data = eye

    def results():
        with blasplan_torch.enabled():
            product = x @ eye
        found = [product, *(layer(x) for layer in layers), compiled(layers[0])(x)]
        return [y.mean().item() for y in found]

    assert results() == [1 + 2**-13] * 4
    setting = True if switch == "allow_tf32" else "tf32"
    monkeypatch.setattr(torch.backends.cuda.matmul, switch, setting)
    assert results() == [1] * 4
    assert torch.equal(bp.matmul(x, eye), x)
