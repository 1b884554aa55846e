"""`graphs=True`: `generate` gives what it gives without, from real graphs and from a stand-in."""

import copy
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import blasplan as bp

from ..torch_helpers import torch
from .small_models import VOCABULARY, blasplan_torch, build, transformers

pytest.importorskip("transformers", "5.17")
from blasplan_torch.generation import caches, capture

from .host_graphs import counting, use_host_graphs

accelerate, report = blasplan_torch.accelerate, blasplan_torch.report
NEW = 6  # tokens, of which all but the first take a step
CACHE = (
    "cache"
    if "cache" in transformers.generation.GenerateDecoderOnlyOutput.__annotations__
    else "past_key_values"
)


@pytest.fixture
def device(torch_lib, monkeypatch):
    if not torch_lib.on_gpu:
        use_host_graphs(monkeypatch)
    return "cuda" if torch_lib.on_gpu else "cpu"


@pytest.fixture
def counts(device, monkeypatch):
    return counting(monkeypatch)


def pair(device, name="llama", **changes):
    stock = build(name, device, num_hidden_layers=2, **changes)
    return stock, accelerate(copy.deepcopy(stock), graphs=True)


def prompt(model, shape=(2, 5), seed=0):
    """Each sequence has two more pads on its left than the one before."""
    tokens = torch.randint(2, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(shape[1]) >= 2 * torch.arange(shape[0])[:, None]).long()
    return {"input_ids": (tokens * mask).to(model.device), "attention_mask": mask.to(model.device)}


def generate(model, shape=(2, 5), seed=0, **options):
    torch.manual_seed(seed)
    usual = {"max_new_tokens": NEW, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(**prompt(model, shape, seed), **usual | {"pad_token_id": 0} | options)


def tensors_of(output):
    layers = getattr(output[CACHE], "self_attention_cache", output[CACHE]).layers
    return [output.sequences, *output.logits, *[x for y in layers for x in (y.keys, y.values)]]


def assert_same(found, expected, tolerance=2e-4):
    assert type(found[CACHE]) is type(expected[CACHE])
    assert found[CACHE].get_seq_length() == expected[CACHE].get_seq_length()
    torch.testing.assert_close(tensors_of(found), tensors_of(expected), rtol=0, atol=tolerance)


def compare(stock, model, *args, tolerance=2e-4, **options):
    assert_same(*[generate(x, *args, **options) for x in (model, stock)], tolerance)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {}),
        ("llama", {"attn_implementation": "eager"}),
        ("gpt2", {}),
        ("qwen3 moe", {}),
        ("phi3", {"sliding_window": 4}),
        ("phi3", {"sliding_window": 8}),
    ],
)
def test_one_graph_serves_each_later_prompt(device, counts, name, changes):
    stock, model = pair(device, name, **changes)
    for seed, length in enumerate([5, 19, 3]):
        compare(stock, model, (2, length), seed)
    assert counts == {"captures": 1, "replays": 3 * (NEW - 1)}


@pytest.mark.parametrize("name", ["llama", "qwen3 moe"])
def test_quantized_weights(device, counts, name):
    stock = accelerate(build(name, device), weights=bp.schemes.Q8_0)
    compare(stock, accelerate(copy.deepcopy(stock), graphs=True), (1, 5))
    assert counts["replays"] == NEW - 1


def test_16_bits_and_autocast(device, counts):
    stock, model = pair(device)
    forced = {"prefix_allowed_tokens_fn": lambda _, tokens: [len(tokens)], "tolerance": 0.1}
    compare(stock, model)
    for _ in range(2):
        with torch.autocast(device, torch.float16):
            compare(stock, model, **forced)
    compare(stock.half(), model.half(), **forced)
    assert counts == {"captures": 3, "replays": 4 * (NEW - 1)}


def test_sampling_draws_the_same_numbers(device, counts):
    stock, model = pair(device)
    options = {"do_sample": True, "top_k": 20, "repetition_penalty": 1.3, "num_return_sequences": 2}
    found = [(generate(x, **options), torch.rand(3, device=device)) for x in (model, model, stock)]
    for output, after in found[:2]:
        assert_same(output, found[2][0])
        assert torch.equal(after, found[2][1])
    assert counts["replays"] == 2 * (NEW - 1)


def test_stopping_padding_and_streaming(device, counts):
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    stock, model = pair(device)
    tokens = generate(stock).sequences
    ends, streams = [tokens[0, 6].item(), tokens[1, 8].item()], (Streamer(), Streamer())
    found, expected = (
        generate(x, eos_token_id=ends, streamer=streamer)
        for x, streamer in zip((model, stock), streams, strict=True)
    )
    assert_same(found, expected)
    assert streams[0] == streams[1]
    assert found.sequences[0, -1] == 0
    assert 0 < counts["replays"] == len(found.logits) - 1 < NEW - 1


@pytest.mark.parametrize("options", [{"guidance_scale": 1.5}, {"prefill_chunk_size": 3}])
def test_other_calls_of_the_model_come_between(device, counts, options):
    compare(*pair(device), **options)
    assert counts == {"captures": 1, "replays": NEW - 1}


@pytest.mark.filterwarnings("ignore:.*without a CUDA graph")
@pytest.mark.parametrize("how", ["as it is", "cropped", "reordered", "not captured"])
def test_a_loop_of_the_callers(device, counts, how):
    def loop(model, input_ids, **kwargs):
        cache, logits = kwargs[CACHE], []
        for i, tokens in enumerate(input_ids.split([4, 1, 1, 1, 1], dim=1)):
            if i == 3 and how == "cropped":
                cache.crop(-1)
            if i == 3 and how == "reordered":
                cache.reorder_cache(torch.tensor([1, 0]))
            logits.append(model(input_ids=tokens, **{CACHE: cache}).logits[:, -1])
        return [*logits, *caches.tensors_of(cache)]

    models = pair(device)
    for each in models if how == "not captured" else ():
        _mlp(each).act_fn = Counting(0)
    expected, found = (generate(x, (2, 8), custom_generate=loop) for x in models)
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)
    assert counts["replays"] == {"as it is": 4, "not captured": 0}.get(how, 2)


def test_a_graph_for_each_batch_and_range_of_lengths(device, counts):
    stock, model = pair(device)
    for _ in range(2):
        compare(stock, model, (1, 254))
        compare(stock, model, (3, 7))
    assert counts == {"captures": 3, "replays": 4 * (NEW - 1)}
    lengths = 1, 256, 257, 1024, 1025, 1537, 2049
    assert [*map(caches.capacity_for, lengths)] == [256, 256, 512, 1024, 1536, 2048, 3072]


def test_results_are_the_callers_and_do_not_depend_on_earlier_calls(device):
    stock, model = pair(device)
    with torch.inference_mode():
        first = generate(model)
    kept = copy.deepcopy(first)
    embeddings = torch.full((2, 30, 64), torch.nan, device=device)
    model.generate(
        inputs_embeds=embeddings,
        attention_mask=prompt(model, (2, 30))["attention_mask"],
        max_new_tokens=3,
    )
    assert_same(first, kept, 0)
    assert_same(generate(model), kept, 0)
    going_on = {"max_new_tokens": 2, "attention_mask": (first.sequences != 0).long()}
    tokens = [
        x.generate(first.sequences, **{CACHE: copy.deepcopy(first[CACHE])}, **going_on)
        for x in (model, stock)
    ]
    assert torch.equal(*tokens)


def test_memory_is_bounded(device, counts, monkeypatch):
    stock, model = pair(device)
    sequence = 2 * 2 * 2 * 256 * 16 * 4  # bytes, for the keys and values of two layers
    monkeypatch.setattr(capture, "memory_of", lambda device: 8 * 3 * sequence)
    for batch, captures in (1, 1), (2, 2), (1, 2), (3, 3), (1, 4), (4, 4):
        compare(stock, model, (batch, 8))
        assert counts["captures"] == captures
    assert "1/8 of the GPU's memory" in report(model)
    compare(stock, model, (2, 254))  # which outgrows the bound midway
    assert "graphs" not in report(accelerate(model, graphs=False))


def test_graphs_go_with_the_weights_and_with_the_model(device):
    _, model = pair(device)
    generate(model)
    assert "graphs kept: 1" in report(model)
    if device == "cuda":  # the stand-in holds the weights
        assert "graphs kept: 0" in report(model.cpu())
        generate(model.cuda())
    gc.disable()
    try:
        alive, model = weakref.ref(model), None
        assert alive() is None
    finally:
        gc.enable()


def _mlp(model):
    return model.model.layers[1].mlp


def _replace_weight(model):
    _mlp(model).up_proj.weight = torch.nn.Parameter(2 * _mlp(model).up_proj.weight)


def _move_weight(model):
    _mlp(model).up_proj.weight.data = 2 * _mlp(model).up_proj.weight.data


def _patch(model):
    _mlp(model).forward = torch.tanh


CHANGES = {  # each with the captures that it takes, or None if it leaves no graph to replay
    "a replaced weight": (_replace_weight, 1),
    "a moved weight": (_move_weight, 1),
    "a written weight": (lambda x: _mlp(x).up_proj.weight.data.mul_(2), 0),
    "a module": (lambda x: setattr(_mlp(x), "act_fn", torch.nn.Tanh()), 1),
    "an attribute": (lambda x: setattr(x.model.norm, "variance_epsilon", 1.0), 1),
    "the attention": (lambda x: x.set_attn_implementation("eager"), 1),
    "a hook": (lambda x: _mlp(x).register_forward_hook(lambda m, i, y: -y), None),
    "a patch": (_patch, None),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls(device, counts, name):
    (change, captures), (stock, model) = CHANGES[name], pair(device)
    generate(model)
    change(stock), change(model)
    compare(stock, model)
    replays = (NEW - 1) * (1 if captures is None else 2)
    assert counts == {"captures": 1 + (captures or 0), "replays": replays}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_during_a_call(device, name):
    def changing(model):
        def process(tokens, scores):
            if tokens.shape[1] == 7:
                CHANGES[name][0](model)
            return scores

        return generate(model, logits_processor=[process])

    assert_same(*map(changing, pair(device)))


def test_patched_code_and_global_hooks(device, monkeypatch):
    stock, model = pair(device)
    generate(model)
    monkeypatch.setattr(type(_mlp(stock)), "forward", lambda self, x: -x)
    compare(stock, model)
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", lambda x: x)
    compare(stock, model)
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda x, *_: seen.append(x)):
        generate(model)
    assert seen.count(model) == NEW


def test_a_toggled_adapter(device, counts):
    peft = pytest.importorskip("peft", reason="peft is not installed")
    config = peft.LoraConfig(
        target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    stock = peft.get_peft_model(build("llama", device), config)
    model = accelerate(copy.deepcopy(stock), graphs=True)
    compare(stock, model)
    with stock.disable_adapter(), model.disable_adapter():
        compare(stock, model)
    for each in stock, model:
        _, layer = next((k, x) for k, x in each.named_modules() if k.endswith("up_proj"))
        layer.set_scale("default", 3)
    compare(stock, model)
    assert counts == {"captures": 3, "replays": 3 * (NEW - 1)}


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"num_beams": 2},
        lambda: {"output_hidden_states": True},
        lambda: {"output_attentions": True},
        lambda: {CACHE: transformers.DynamicCache()},
        lambda: {"cache_implementation": "static", "disable_compile": True},
    ],
)
def test_what_runs_as_before(device, counts, options):
    stock, model = pair(device, attn_implementation="eager")
    found, expected = (generate(x, **options()) for x in (model, stock))
    assert_same(found, expected)
    assert found.keys() == expected.keys()
    assert counts["replays"] == 0
    compare(stock, model)
    assert counts["replays"] == NEW - 1


def test_no_cache_an_encoder_and_dropout_run_as_before(device, counts):
    stock, model = pair(device, attention_dropout=0.5)
    assert torch.equal(*[generate(x, use_cache=False).sequences for x in (model, stock)])
    compare(stock.train(), model.train())
    stock = build("t5", device)
    compare(stock, accelerate(copy.deepcopy(stock), graphs=True))
    assert counts["replays"] == 0


def test_a_recurrent_state_runs_as_before(device, counts):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1, "state_size": 4}
    stock = transformers.MambaForCausalLM(transformers.MambaConfig(**sizes)).to(device).eval()
    model = accelerate(copy.deepcopy(stock), graphs=True)
    assert torch.equal(*[generate(x).sequences for x in (model, stock)])
    assert "not a dynamic one" in report(model)


class Reading(torch.nn.Module):
    def forward(self, x):
        return x if x.sum().item() > 0 else -x


class Counting(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def forward(self, x):
        self.count += 1
        return x * self.count


@pytest.mark.parametrize("kind", ["reads", "counts", "counts in a tensor", "dynamic rope"])
def test_a_model_that_cannot_be_captured_runs_as_before(device, counts, kind):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    changes = {"rope_parameters": rope, "max_position_embeddings": 8} if "rope" in kind else {}
    stock, model = pair(device, **changes)
    for each in () if changes else (stock, model):
        count = torch.zeros((), device=device) if "tensor" in kind else 0
        _mlp(each).act_fn = Reading() if kind == "reads" else Counting(count)
    with pytest.warns(UserWarning, match="without a CUDA graph") as caught:
        for seed in range(2):
            compare(stock, model, seed=seed, do_sample=True)
    assert len([x for x in caught if "CUDA graph" in str(x.message)]) == 1
    assert counts["replays"] == 0
    compare(*pair(device), do_sample=True)
    assert counts["replays"] == NEW - 1


def test_an_interrupted_call_leaves_its_graph(device, counts):
    def interrupt(tokens, scores):
        if tokens.shape[1] == 7:
            raise KeyboardInterrupt
        return scores

    stock, model = pair(device)
    with pytest.raises(KeyboardInterrupt):
        generate(model, logits_processor=[interrupt])
    compare(stock, model, seed=1)
    assert counts["captures"] == 1


def test_threads_have_a_cache_each(device, counts):
    def wait(tokens, scores):
        torch.rand(1, device=device)
        if tokens.shape[1] > 6:
            together.wait(60)
        return scores

    def run(seed):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" and seed else None):
            found = generate(model, seed=seed, logits_processor=[wait])
            assert_same(found, expected[seed])

    (stock, model), together = pair(device), threading.Barrier(3)
    expected = [generate(stock, seed=seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))
    assert counts == {"captures": 3, "replays": 3 * (NEW - 1)}


def test_copies_and_files(device, counts, tmp_path):
    stock, model = pair(device)
    generate(model)
    model.save_pretrained(tmp_path)
    loaded = blasplan_torch.from_pretrained(tmp_path, device=device, graphs=True)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), accelerate(loaded)
    del model
    for each in copies:
        compare(stock, each)
    assert counts["captures"] == 4
    assert loaded.state_dict().keys() == stock.state_dict().keys()


def test_it_stays_the_model_that_it_was(device):
    stock, model = pair(device)
    assert isinstance(model, type(stock))
    assert repr(type(model)) == repr(type(stock))
    for name in "forward", "generate":
        assert inspect.signature(getattr(model, name)) == inspect.signature(getattr(stock, name))
    inputs = prompt(stock) | {"use_cache": False}
    found = torch.compile(model, backend="eager", fullgraph=True)(**inputs).logits
    torch.testing.assert_close(found, stock(**inputs).logits, rtol=0, atol=2e-4)
    assert type(accelerate(model, graphs=False)) is type(stock)


def test_on_the_host_it_does_nothing(monkeypatch):
    monkeypatch.setattr(capture, "Graph", None)
    compare(*pair("cpu"), tolerance=0)


def test_mistakes():
    with pytest.raises(TypeError, match="graphs is 'yes'"):
        accelerate(build("llama"), graphs="yes")
    with pytest.warns(UserWarning, match="graphs does nothing"):
        accelerate(torch.nn.Linear(8, 8), graphs=True)


def compiling(backend="eager"):
    torch.compile(torch.neg, backend="eager")(torch.ones(1))  # its first use patches `nn.Module`
    torch.compiler.reset()
    config = transformers.CompileConfig(
        backend=backend, mode="reduce-overhead" if backend == "inductor" else None
    )
    config._compile_all_devices = True
    return {"compile_config": config}


def static(model, cache=None):
    cache = cache or transformers.StaticCache(model.config, max_cache_len=32)
    cache.reset()
    return {CACHE: cache}


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3 moe"])
def test_a_compiled_step_is_captured_once_for_a_cache(device, counts, name):
    stock, model = pair(device, name)
    options, own = compiling(), static(model)
    for seed, length in enumerate([5, 19, 3]):
        found = generate(model, (2, length), seed, **options, **static(model, own[CACHE]))
        assert found[CACHE] is own[CACHE]
        assert_same(
            found, generate(stock, (2, length), seed, disable_compile=True, **static(stock))
        )
    assert counts == {"captures": 1, "replays": 3 * (NEW - 1) - 1}
    assert "ran without" not in report(model)


def test_a_compiled_step_leaves_an_earlier_cache_alone(device, counts):
    stock, model = pair(device)
    options = {"cache_implementation": "static", **compiling()}
    found = [generate(model, seed=seed, **options) for seed in range(2)]
    for seed, output in enumerate(found):
        expected = generate(stock, seed=seed, cache_implementation="static", disable_compile=True)
        assert_same(output, expected)
    assert counts == {"captures": 2, "replays": 2 * (NEW - 2)}


@pytest.mark.parametrize("what", ["weight", "cache"])
def test_a_compiled_step_follows_a_change_during_the_call(device, counts, what):
    def run(model, **options):
        cache = static(model)

        def change(tokens, scores):
            if tokens.shape[1] == 7 and what == "weight":
                model.model.norm.weight = torch.nn.Parameter(2 * model.model.norm.weight)
            elif tokens.shape[1] == 7:
                cache[CACHE].layers[0].values = 2 * cache[CACHE].layers[0].values
            return scores

        return generate(model, logits_processor=[change], **cache, **options)

    stock, model = pair(device)
    assert_same(run(model, **compiling()), run(stock, disable_compile=True))
    assert counts == {"captures": 1, "replays": 1}
    assert "change" in report(model)


def test_a_compiled_step_with_a_window_or_a_hook_runs_as_before(device, counts):
    hooked = pair(device)
    for model in hooked:
        model.model.norm.register_forward_hook(lambda _, __, y: -y)
    for stock, model in pair(device, "phi3", sliding_window=4), hooked:
        found = generate(model, cache_implementation="static", **compiling())
        assert_same(found, generate(stock, cache_implementation="static", disable_compile=True))
    assert counts["captures"] == 0


def test_a_compiled_step_that_counts_its_calls_runs_each(device, counts):
    class Counting(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls / 4

    stock, model = pair(device)
    stock.model.norm, model.model.norm = Counting(), Counting()
    with pytest.warns(UserWarning, match="changes its attributes"):
        found = generate(model, **compiling(), **static(model))
    assert_same(found, generate(stock, disable_compile=True, **static(stock)))
    assert counts["captures"] == 0


def test_a_compiled_step_that_cannot_be_captured_is_not_run_twice(device, monkeypatch):
    def refuse(work, device):
        raise RuntimeError("no capture")

    monkeypatch.setattr(capture, "Graph", refuse)
    stock, model = pair(device)
    with pytest.warns(UserWarning, match="no capture"):
        found = generate(model, **compiling(), **static(model))
    assert_same(found, generate(stock, disable_compile=True, **static(stock)))


def test_inductors_step_with_packed_weights(device, counts, modelled):
    stock = accelerate(build("llama", device).bfloat16(), weights=bp.schemes.Q8_0)
    model = accelerate(copy.deepcopy(stock), graphs=True)
    options, own = compiling("inductor"), static(model)
    forced = {"prefix_allowed_tokens_fn": lambda _, tokens: [len(tokens)]}
    for seed in range(2):
        found = generate(model, seed=seed, **forced, **options, **static(model, own[CACHE]))
        expected = generate(stock, seed=seed, **forced, disable_compile=True, **static(stock))
        assert_same(found, expected, 0.1)
    assert counts == {"captures": 1, "replays": 2 * (NEW - 1) - 2}
