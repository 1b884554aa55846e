"""The graph pass, beside float64. The host is judged as an H100, and the real costs decide."""

import copy
from functools import partial

import pytest

import blasplan as bp

from ..torch_helpers import compiled, torch
from .small_models import blasplan_torch, transformers

nn, F, config = torch.nn, torch.nn.functional, pytest.importorskip("torch._inductor.config")
Q4_0, WIDTH = bp.schemes.Q4_0, 64


@pytest.fixture
def place(torch_lib, modelled):
    torch.manual_seed(0)
    with torch.device("cuda" if torch_lib.on_gpu else "cpu"), torch.no_grad():
        yield


def described(graph):
    """For each of our fused calls: its number of products, and what else it does."""
    from blasplan_torch.compile import fused

    for node in graph.find_nodes(
        op="call_function", target=torch.ops.blasplan.launch_fused.default
    ):
        form, terms = fused._form(node.args[2]), ("residual", "gain", "norm")
        words = [name for name, x in zip(terms, node.args[3:], strict=True) if x is not None]
        yield " ".join(filter(None, [str(len(form.products)), form.activation, *words]))


def passes_only(found, has_graphs=True):
    """A backend that runs Inductor's passes, and then their graph as it is."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor import compile_fx, decomposition, virtualized
    from torch._inductor.fx_passes import post_grad

    def run(module, inputs):
        post_grad.view_to_reshape(module)
        mode = torch._guards.detect_fake_mode(inputs)
        with virtualized.V.set_fake_mode(mode), config.patch({"triton.cudagraphs": has_graphs}):
            compile_fx.fake_tensor_prop(module, inputs)
            post_grad.post_grad_passes(module, False)
        found.extend(described(module.graph))
        return torch._functorch.aot_autograd.make_boxed_func(module)

    return aot_autograd(fw_compiler=run, decompositions=decomposition.select_decomp_table)


class Block(nn.Module):
    def __init__(self, function, weights=Q4_0, bias=False, dtype=torch.bfloat16, width=WIDTH):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.rand(width, dtype=dtype) + 0.5)
        for name, n in zip("pqrst", (width, width, width, 32, 32), strict=True):
            setattr(self, name, nn.Linear(width, n, bias, dtype=dtype))
        blasplan_torch.accelerate(self, weights=weights)

    def forward(self, *inputs):
        return self.function(self, *inputs)

    def norm(self, x):
        wide = x if x.dtype is torch.float64 else x.float()
        return self.gain * (wide * (wide.pow(2).mean(-1, True) + 0.1).rsqrt()).to(x.dtype)

    def in_float64(self):
        twin = copy.deepcopy(self)
        for name, x in self.named_parameters():
            x = x.dequantize() if isinstance(x, bp.Quantized) else x
            owner, _, own = name.rpartition(".")
            setattr(twin.get_submodule(owner), own, nn.Parameter(x.detach().double()))
        return twin


def assert_close(found, expected):
    """Within a few roundings to bfloat16 of the results' own size."""
    found, expected = (x if isinstance(x, tuple | list) else [x] for x in (found, expected))
    for x, y in zip(found, expected, strict=True):
        torch.testing.assert_close(
            x.double(), y.double(), rtol=2**-7, atol=2**-7 * float(y.abs().max())
        )


def fusions(block, *shapes, has_graphs=True, **options):
    """It checks the results for each shape, and what becomes of the input."""
    found, exact = [], block.in_float64()
    function = compiled(block, passes_only(found, has_graphs), **options)
    for shape in shapes or [(2, 3)]:
        x = torch.randn(*shape, len(block.gain), dtype=block.gain.dtype)
        wide = x.double()
        assert_close(function(x), exact(wide))
        assert_close(x, wide)
    return sorted(found)


def gate(m, x):
    return F.silu(m.p(x)) * m.q(x)


def layer(m, x):
    h = x + m.r(x)
    y = m.norm(h)
    return h, m.p(y), m.s(y), m.t(y)


def gate_after_norm(m, x):
    return gate(m, F.rms_norm(m.r(x) + x, [WIDTH], m.gain, 0.1))


def with_a_write(m, x):
    first = m.p(x)
    x.mul_(2)
    return first, m.q(x)


def with_a_write_to_a_result(m, x):
    h, first, *_ = layer(m, x)
    kept = first.flatten(0, 1)
    index = torch.zeros(1, dtype=torch.long, device=x.device)
    return h.index_fill(0, index, 1), kept.index_fill(0, index + 1, 1), kept + 1


ACTIVATIONS = [
    ("relu", F.relu),
    ("silu", lambda z: z.sigmoid() * z),
    ("gelu", partial(F.gelu, approximate="tanh")),
    ("gelu", transformers.activations.NewGELUActivation()),
    ("gelu", transformers.activations.FastGELUActivation()),
    ("gelu_erf", F.gelu),
    (None, transformers.activations.QuickGELUActivation()),
    (None, lambda z: 0.5 * z * (1 + torch.tanh(0.8 * (z + 0.044715 * z**3)))),
    (None, lambda z: F.silu(z.to(torch.float8_e4m3fn).float().round()).to(z.dtype) * 0 + z),
]


@pytest.mark.parametrize("name, activation", ACTIVATIONS)
def test_an_activation_is_known_by_its_formula(place, name, activation):
    block = Block(lambda m, x: (m.q(x) * activation(m.p(x)), activation(m.s(x + 1))), bias=True)
    assert fusions(block) == ([f"1 {name}", f"2 {name}"] if name else ["2"])


CASES = {
    "siblings": (lambda m, x: (m.p(x).sin(), m.s(x), m.t(x.flatten(0, 1)).cos()), ["3"]),
    "five": (lambda m, x: [y(x) for y in m.children()], ["2", "3"]),
    "other rows": (lambda m, x: (m.p(x), m.q(x.flip(0)), m.r(x[:1])), []),
    "a used half": (lambda m, x: (F.silu(z := m.p(x)) * m.q(x), z), ["2"]),
    "a used activation": (lambda m, x: ((z := F.silu(m.p(x))) * m.q(x), z), ["2"]),
    "its own gate": (lambda m, x: F.silu(z := m.p(x)) * z, []),
    "a broadcast gate": (
        lambda m, x: F.silu(m.p(x).view(6, 1, WIDTH)) * m.q(x).view(1, 6, WIDTH),
        ["2"],
    ),
    "a wider gate": (lambda m, x: F.silu(m.p(x).float()) * m.q(x).float() + 0.0, ["2"]),
    "a bias of its own": (lambda m, x: (m.p(x) + m.gain).relu(), ["1 relu"]),
    "siblings with such": (lambda m, x: (m.p(x) + m.gain, m.gain + m.q(x), m.r(x)), ["2"]),
    "a residual": (lambda m, x: m.q(x + m.p(x)), ["1 residual"]),
    "a residual that Inductor fuses": (lambda m, x: (x + m.p(x)).sin(), []),
    "a scaled residual": (lambda m, x: torch.add(x, m.p(x), alpha=2), []),
    "a broadcast residual": (lambda m, x: x[:1] + m.p(x), []),
    "a norm": (layer, ["1 residual gain", "3 norm"]),
    "torch's norm": (gate_after_norm, ["1 residual gain", "2 silu norm"]),
    "a used norm": (lambda m, x: (y := m.norm(x + m.r(x)), m.p(y), m.q(y)), ["2"]),
    "a norm as a residual": (lambda m, x: (y := m.norm(x + m.r(x))) + m.p(y), ["1 residual"]),
    "a norm of another": (
        lambda m, x: m.p(m.gain * ((x + m.r(x)) * (x.pow(2).mean(-1, True) + 0.1).rsqrt())),
        [],
    ),
    "a norm of columns": (
        lambda m, x: m.p(m.gain * ((h := x + m.r(x)) * (h.pow(2).mean(1, True) + 0.1).rsqrt())),
        [],
    ),
    "a write": (with_a_write, []),
    "a write to a result": (with_a_write_to_a_result, ["1 residual gain", "1 norm"]),
}


@pytest.mark.parametrize("case", CASES)
def test_only_what_means_the_same_is_fused(place, case):
    function, expected = CASES[case]
    assert fusions(Block(function)) == sorted(expected)


def test_a_norm_in_float16_stays_for_its_range(place):
    assert fusions(Block(layer, dtype=torch.float16)) == ["3"]


def test_a_norm_of_many_rows_stays(place):
    assert fusions(Block(layer, bias=True), (1, 40)) == ["3"]


def test_dynamic_shapes_compile_once(place):
    block = Block(lambda m, x: (x + m.r(gate(m, x)), m.s(x), m.t(x)))
    assert fusions(block, (2, 3), (5, 4), (3, 50), dynamic=True) == ["1 residual", "2 silu"]


def test_layouts_that_no_one_kernel_suits_still_give_the_result(place):
    block, found = Block(lambda m, x: (*layer(m, x), gate(m, x))), []
    x, function = torch.randn(4, WIDTH, dtype=torch.bfloat16), compiled(block, passes_only(found))
    function(x)
    for weight in block.s.weight, block.q.weight:  # no guard sees an address
        moved = weight.values.new_empty(weight.values.numel() + 1)[1:].view(weight.values.shape)
        weight.values.set_(moved.copy_(weight.values))
    assert_close(function(x), block.in_float64()(x.double()))
    assert sorted(found) == ["1 residual gain", "2 silu", "3 norm"]


@pytest.mark.parametrize("weights", [None, Q4_0], ids=str)
def test_training_keeps_what_the_backward_pass_needs(place, weights):
    block = Block(lambda m, x: sum(y.sum(-1) for y in (*layer(m, x), gate(m, x + 1))), weights)
    found, x = [], torch.randn(6, WIDTH, dtype=torch.bfloat16)
    gradients = []
    for model, own in (block, x), (block.in_float64(), x.double()):
        with torch.enable_grad():
            function = compiled(model, passes_only(found)) if model is block else model
            loss = function(own.requires_grad_()).sum()
            gradients.append(torch.autograd.grad(loss, [own, model.gain]))
    assert_close(*gradients)
    assert sorted(found) == ["2", "3"]


@pytest.mark.parametrize("has_graphs, expected", [(True, ["1 relu", "2"]), (False, [])])
def test_plain_products_gain_only_in_a_cuda_graph(place, has_graphs, expected):
    block = Block(lambda m, x: (m.p(x).relu(), m.s(x), m.t(x)), None)
    assert fusions(block, has_graphs=has_graphs) == expected


def test_torchs_products_stay_unless_a_layer_was_accelerated(place):
    packed = Block(None)
    plain = [nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16) for _ in range(2)]
    x, found = torch.randn(4, WIDTH, dtype=torch.bfloat16), []
    for first in packed.p, torch.sin:
        function = compiled(lambda x, f=first: F.silu(plain[0](x)) * plain[1](x) + f(x).cos(),
                            passes_only(found))  # fmt: skip
        function(x)
    assert not found


@pytest.mark.parametrize("setting", ["emulate_precision_casts", "pattern_matcher"])
def test_inductors_settings_can_rule_it_out(place, setting):
    with config.patch({setting: not getattr(config, setting)}):
        assert not fusions(Block(gate))


def test_a_llama_decodes_with_four_launches_a_layer(place):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 64}
    settings = transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
    blasplan_torch.accelerate(model, weights=Q4_0)
    found, call = [], {"input_ids": torch.tensor([[3], [5]]), "use_cache": False}
    logits = compiled(model, passes_only(found))(**call, logits_to_keep=1).logits
    assert_close(logits, model(**call).logits)
    rest = ["1 residual gain", "2 silu norm", "1 residual gain"]
    assert found == ["3", *rest, "3 norm", *rest, "1 norm"]


def test_inductor_keys_it_and_keeps_the_users_pass(place, uncached, patch_gpu):
    from torch._dynamo.utils import counters
    from torch._inductor.codegen.common import custom_backend_passes
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch._inductor.utils import run_and_get_code

    class Own(CustomGraphPass):
        def __call__(self, graph):
            seen.append([x.target for x in graph.nodes].count(torch.ops.blasplan.launch.default))

        def uuid(self):
            return 1

    def is_fused():
        function = compiled(block, "inductor", options={"post_grad_custom_post_pass": Own()})
        counters.clear()
        found, (code,) = run_and_get_code(function, x)
        assert_close(found, block.in_float64()(x.double()))
        return "launch_fused" in code, counters["inductor"]["fxgraph_cache_hit"]

    seen, block, x = [], Block(layer), torch.randn(4, WIDTH, dtype=torch.bfloat16)
    assert [is_fused(), is_fused()] == [(True, 0), (True, 1)]
    patch_gpu.setattr("blasplan_torch.compile.fusion._digest", lambda: "another release")
    assert is_fused() == (True, 0)
    assert seen == [4, 4]
    assert not any(custom_backend_passes.values())
