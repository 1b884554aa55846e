"""What people do with a quantized model, beside the same steps on its dequantized weights."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest

import blasplan as bp

from ..torch_helpers import compiled, torch
from .small_models import (
    VOCABULARY,
    assert_close,
    batch,
    blasplan_torch,
    build,
    outcome,
    transformers,
    with_plain_weights,
)

peft = pytest.importorskip("peft", reason="peft is not installed")
dispatching = pytest.importorskip("accelerate", reason="accelerate is not installed")
accelerate, nn = blasplan_torch.accelerate, torch.nn
Q4_0, Q8_0 = bp.schemes.Q4_0, bp.schemes.Q8_0
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def both(name, device="cpu", scheme=Q4_0, **changes):
    model = accelerate(build(name, device, **changes), weights=scheme)
    return model, with_plain_weights(model)


def packed(model):
    return {name: x for name, x in model.named_parameters() if isinstance(x, bp.Quantized)}


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **options))


def logits(model, inputs=None):
    with torch.no_grad():
        return {"logits": model(**inputs or batch(model)).logits}


def trained(model, inputs):
    """The outcome after two steps."""
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.02)
    for _ in range(2):
        outcome(model, inputs)
        optimizer.step()
    return outcome(model, inputs)


ADAPTERS = {
    "LoRA": ("llama", {"target_modules": "all-linear"}),
    "LoRA on Conv1D": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    "LoRA on Falcon": ("falcon", {"target_modules": "all-linear"}),
    "DoRA": ("biased llama", {"target_modules": ["q_proj", "up_proj"], "use_dora": True}),
    "a trained head": ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
    "a trained MLP": ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["mlp"]}),
    "experts": ("qwen3 moe", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    "transposed experts": ("gpt-oss", {"target_modules": [], "target_parameters": EXPERTS}),
    "Llama 4's experts": (
        "llama4",
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_trains_and_merges(device, adapter):
    name, options = ADAPTERS[adapter]
    model, reference = both(name, device, Q8_0)
    before, inputs = packed(model).keys(), batch(model)
    model, reference = adapted(model, **options), adapted(reference, **options)
    found = trained(model, inputs)
    assert len(found) > 2
    assert_close(found, trained(reference, inputs), 2e-4)

    model, reference = model.merge_and_unload(), reference.merge_and_unload()
    unpacked = before - packed(model).keys()
    assert bool(unpacked) == ("modules_to_save" in options)
    expected = dict(reference.named_parameters())
    assert_close({k: x + 0 for k, x in model.named_parameters()}, expected, 1 / 250)
    assert_close(logits(model), logits(with_plain_weights(model)))


@pytest.mark.parametrize("adapter", ["LoRA", "DoRA", "experts"])
def test_a_safe_merge_and_its_reverse(device, adapter):
    name, options = ADAPTERS[adapter]
    model, reference = (adapted(x, **options) for x in both(name, device, Q8_0))
    before = packed(model).keys()
    for step in lambda x: x.merge_adapter(safe_merge=True), lambda x: x.unmerge_adapter():
        step(model), step(reference)
        expected = dict(reference.named_parameters())
        assert_close({k: x + 0 for k, x in model.named_parameters()}, expected, 0.02)
        assert packed(model).keys() == before


@pytest.mark.parametrize("adapter", ["LoRA", "experts"])
def test_an_adapter_trains_with_checkpointing_and_autocast(device, adapter):
    name, options = ADAPTERS[adapter]
    results = []
    every = {"num_experts_per_tok": 4}  # or rounding might choose other experts
    for model in both(name, device, use_cache=False, **every):
        model.gradient_checkpointing_enable()
        model = adapted(peft.prepare_model_for_kbit_training(model.bfloat16()), **options).train()
        with torch.autocast(device, torch.bfloat16):
            results.append(outcome(model, batch(model)))
    assert_close(*results, 0.1)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_adapter_is_saved_with_a_quantized_head(device, tmp_path, is_wrapped):
    model, again = (both("llama", device)[0] for _ in range(2))
    config = peft.LoraConfig(r=4, target_modules=["lm_head"], init_lora_weights=False)
    if is_wrapped:
        model = peft.get_peft_model(model, config)
    else:
        model.add_adapter(config)
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(again, tmp_path)
    assert_close(logits(again), logits(model), 0)
    assert len(packed(again)) == 8


def test_dequantizing_first_keeps_all_of_an_adapter(device):
    model, reference = (adapted(x, target_modules="all-linear") for x in both("llama", device))
    model.dequantize()
    assert_close(outcome(model, batch(model)), outcome(reference, batch(model)))
    assert_close(logits(model.merge_and_unload()), logits(reference.merge_and_unload()))


@pytest.mark.parametrize("name", ["falcon", "llama4"])
def test_a_model_that_reads_its_weights_compiles(device, name):
    model, reference = both(name, device, use_cache=False)
    assert_close(logits(model), logits(reference))
    assert_close(logits(compiled(model), batch(model)), logits(reference))


def test_an_adapter_compiles(device):
    model, reference = (adapted(x, target_modules="all-linear") for x in both("llama", device))
    mlps = [x.base_model.model.model.layers[0].mlp for x in (model, reference)]
    x = torch.randn(5, 64, device=device, requires_grad=True)
    ys = compiled(mlps[0])(x), mlps[1](x)
    assert_close(*[{"y": y, "x": torch.autograd.grad(y.sin().sum(), x)[0]} for y in ys])


def test_a_new_head_trains(device):
    config = build("llama").config
    model = transformers.AutoModelForSequenceClassification.from_config(config).to(device)
    reference = with_plain_weights(accelerate(model, weights=Q4_0))
    inputs = batch(model) | {"labels": torch.tensor([0, 1], device=device)}
    options = {"task_type": "SEQ_CLS", "target_modules": ["q_proj"]}
    found = trained(adapted(model, **options), inputs)
    assert any("score" in name for name in found)
    assert_close(found, trained(adapted(reference, **options), inputs), 2e-4)


@pytest.mark.parametrize("size", [VOCABULARY - 3, VOCABULARY + 5])
@pytest.mark.parametrize("is_tied", [False, True])
def test_resizing_the_vocabulary(device, size, is_tied):
    models = both("llama", device, tie_word_embeddings=is_tied)
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(size)
    inputs = {"input_ids": torch.arange(size, device=device)[None]}
    assert_close(*[logits(model, inputs) for model in models])
    assert logits(models[0], inputs)["logits"].shape[-1] == size


@pytest.mark.parametrize("name", ["gpt2", "qwen3 moe", "gpt-oss"])
def test_dequantize_gives_an_ordinary_model(device, tmp_path, name):
    model, reference = both(name, device)
    model = model.dequantize()
    assert not packed(model)
    assert_close(outcome(model, batch(model)), outcome(reference.requires_grad_(), batch(model)))
    model.save_pretrained(tmp_path)
    assert_close(logits(type(model).from_pretrained(tmp_path).to(device)), logits(reference))


def test_the_footprint_is_that_of_the_packed_arrays():
    model, reference = both("llama")
    count = sum(x.numel() for x in packed(model).values())
    assert reference.get_memory_footprint() - model.get_memory_footprint() == count * (4 - 18 / 32)


def trainer(model, folder):
    tokens = batch(model, (4, 5))["input_ids"].cpu()
    options = {"max_steps": 2, "learning_rate": 0.02, "optim": "sgd", "disable_tqdm": True}
    is_on_host = next(model.parameters()).is_cpu
    arguments = transformers.TrainingArguments(folder, use_cpu=is_on_host, **options)
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    return transformers.Trainer(model, arguments, train_dataset=rows)


def test_the_trainer_needs_an_adapter(device, tmp_path):
    model, reference = both("llama", device)
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        with pytest.raises(ValueError, match="purely quantized"):
            trainer(each, tmp_path)
    models = [adapted(x, target_modules="all-linear") for x in (model, reference)]
    before = logits(model)["logits"]
    for each in models:
        trainer(each, tmp_path).train()
    assert_close(*map(logits, models), 2e-4)
    assert not torch.allclose(logits(model)["logits"], before, atol=1e-3)


def with_hooks(model, device, folder):
    dispatching.hooks.attach_align_device_hook(model, execution_device=torch.device(device))


def on_host(model, device, folder):
    dispatching.cpu_offload(model.cpu(), torch.device(device))


def on_disk(model, device, folder):
    dispatching.disk_offload(model.cpu(), folder, torch.device(device))


def by_map(model, device, folder):
    places = {"model.embed_tokens": "cpu", "model.layers.0": "disk", "model.layers.1": "cpu"}
    main = 0 if device == "cuda" else torch.device("cpu")  # beside which "cpu" means offloaded
    places |= {"lm_head": "cpu", "model.norm": main, "model.rotary_emb": main}
    dispatching.dispatch_model(model.cpu(), places, offload_dir=folder)


@pytest.mark.parametrize("place", [with_hooks, on_host, on_disk, by_map])
@pytest.mark.parametrize("name", ["llama", "qwen3 moe"])
def test_a_quantized_model_is_dispatched(device, tmp_path, name, place):
    model, reference = both(name, device, num_hidden_layers=2, tie_word_embeddings=True)
    inputs, before = batch(model), packed(model).keys()
    place(model, device, tmp_path)
    for _ in range(2):
        assert_close(logits(model, inputs), logits(reference))
    assert place in (on_disk, by_map) or packed(model).keys() == before


@pytest.mark.parametrize("place", [with_hooks, on_host])
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3 moe"])
def test_a_dispatched_model_is_quantized(device, monkeypatch, name, place):
    (first, reference), model = both(name, device), build(name, device)
    place(model, device, None)
    accelerate(model, weights=Q4_0)
    monkeypatch.delattr(bp, "dequantize")
    for _ in range(2):
        assert packed(model).keys() == packed(first).keys()
        assert_close(logits(model, batch(first)), logits(reference))


def test_a_model_on_disk_is_refused_and_stays_as_it_was(tmp_path):
    stock, model = build("llama"), build("llama")
    on_disk(model, "cpu", tmp_path)
    with pytest.raises(ValueError, match="before it is offloaded to disk"):
        accelerate(model, weights=Q4_0)
    assert_close(logits(model, batch(stock)), logits(stock), 0)


@pytest.mark.parametrize("name", ["llama", "falcon", "qwen3 moe"])
def test_nothing_keeps_an_offloaded_weight(device, name):
    model, arrays = accelerate(build(name), weights=Q4_0), []
    inputs = batch(model)

    class Copies(dict):
        def __getitem__(self, key):  # as a move to the GPU would make
            x = super().__getitem__(key).to(device, copy=True)
            arrays.extend(
                weakref.ref(y.untyped_storage()) for y in getattr(x, "arrays", {}).values()
            )
            return x

    options = {"execution_device": torch.device(device), "weights_map": Copies(model.state_dict())}
    dispatching.hooks.attach_align_device_hook(model, offload=True, **options)
    gc.disable()
    try:
        for _ in range(3):
            logits(model, inputs)
        assert arrays and not any(x() for x in arrays)
    finally:
        gc.enable()


def test_offloading_frees_the_gpu(torch_gpu):
    model = accelerate(nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(4)]), weights=Q8_0)
    x = torch.randn(4, 2048, device="cuda")
    copy.deepcopy(model[0]).cuda()(x)  # which may keep a workspace
    dispatching.cpu_offload(model, torch.device("cuda"))
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        model(x)
    assert torch.cuda.memory_allocated() - before < 2048**2


def test_a_failure_midway_leaves_every_weight_usable(device, monkeypatch):
    (whole, reference), model = both("llama", device), build("llama", device)
    stock, quantize, calls = copy.deepcopy(model), bp.quantize, []

    def failing(x, scheme):
        calls.extend([x] * bool(x.numel()))
        if len(calls) == 4:
            raise torch.OutOfMemoryError
        return quantize(x, scheme)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(bp, "quantize", failing)
        accelerate(model, weights=Q4_0)
    assert len(packed(model)) == 3 and model.is_quantized
    for name, x in model.named_parameters():
        assert torch.equal(x, (whole if name in packed(model) else stock).get_parameter(name))
    assert_close(logits(model), logits(with_plain_weights(model)))
    assert_close(logits(accelerate(model, weights=Q4_0)), logits(reference))


@pytest.mark.parametrize("name", ["biased llama", "gpt2", "qwen3 moe"])
def test_a_call_of_a_layer_runs_none_of_the_tensors_overrides(device, monkeypatch, name):
    """Each would take the host longer than the launch does."""
    model, reference = both(name, device)
    inputs, lazy = batch(model), type(next(iter(packed(model).values()))).__base__
    logits(model, inputs)
    for override in "__torch_function__", "__torch_dispatch__":
        monkeypatch.setattr(
            lazy, override, classmethod(lambda _, f, *rest, **more: pytest.fail(str(f)))
        )
    assert_close(logits(model, inputs), logits(reference))


# Which weights are quantized.


def plain(model):
    return {k for k, x in model.named_parameters() if x.ndim > 1 and k not in packed(model)}


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("falcon", {"transformer.word_embeddings.weight"}),
        ("llama4", {"model.embed_tokens.weight", "model.layers.0.feed_forward.router.weight"}),
        ("qwen3 moe", {"model.embed_tokens.weight", "model.layers.0.mlp.gate.weight"}),
    ],
)
def test_all_but_embeddings_and_routers_is_multiplied_packed(device, monkeypatch, name, left):
    with warnings.catch_warnings(action="error", category=UserWarning):
        model, reference = both(name, device)
    assert plain(model) == left
    monkeypatch.delattr(bp, "dequantize")
    assert_close(outcome(model, batch(model)), outcome(reference, batch(model)))


def test_a_gated_mlp_is_no_router():
    names = "MoshiGatingMLP", "JetMoeTopKGating"
    model = nn.Sequential(*[type(name, (nn.Sequential,), {})(nn.Linear(32, 8)) for name in names])
    assert plain(accelerate(model, weights=Q4_0)) == {"1.0.weight"}


def test_a_classifier_stays_plain():
    model = accelerate(build("vit"), weights=Q4_0)
    assert {name for name in plain(model) if "embeddings" not in name} == {"classifier.weight"}
    assert "not quantized, as it is a head" in blasplan_torch.report(model)


@pytest.mark.parametrize(
    ("skip", "count"),
    [(["*.down_proj"], 2), ("lm_head", 1), (("model.layers.1", "*.[qk]_proj"), 9)],
)
def test_skip(skip, count):
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = accelerate(build("llama", num_hidden_layers=2), weights=Q4_0, skip=skip)
    assert len(plain(model)) == count + 1 and "as it is in skip" in blasplan_torch.report(model)


def test_mistakes_in_skip_and_weights_that_quantize_nothing():
    model = build("llama")
    with pytest.raises(ValueError, match=r"quantize nothing.*it is in skip"):
        accelerate(model, weights=Q4_0, skip=["*"])
    with pytest.raises(ValueError, match=r"quantize nothing.*Q4_0 does not divide"):
        accelerate(nn.Linear(20, 8), weights=Q4_0)
    with pytest.raises(ValueError, match="it needs weights"):
        accelerate(model, skip=["lm_head"])
    with pytest.raises(TypeError, match="takes patterns"):
        accelerate(model, weights=Q4_0, skip=[nn.Linear])
    assert not packed(model) and not getattr(model, "is_quantized", False)
    with pytest.warns(UserWarning, match="'down_proj' in skip matches no module"):
        accelerate(model, weights=Q4_0, skip=["down_proj"])
    with pytest.raises(ValueError, match="quantized already"):
        accelerate(model, weights=Q8_0)
