"""Gradients of epilogue functions in torch, beside torch's own of the same function."""

import functools
import itertools

import pytest

import blasplan as bp
from blasplan.frontend.backward import pieces

from ..backends import backend
from ..torch_helpers import assert_same_gradients, refusal, tensors, torch
from .function_gradients import RandomGradientProblem, cut_small, fused, plainly

blasplan_torch = pytest.importorskip("blasplan_torch")
F = torch.nn.functional
HOST = backend("torch-cpu")
GRADIENT = bp.Refusal.GRADIENT


def summed(function):
    """One number of all its results that have a gradient."""

    def total(*inputs):
        results = function(*inputs)
        results = results if isinstance(results, tuple) else [results]
        return sum([(x * 0.7).sin().sum().real for x in results if x.requires_grad])

    return total


def assert_as_torch(function, inputs, **options):
    assert_same_gradients(summed(fused(function, **options)), summed(plainly(function)), inputs)


def loss(z, labels):
    return z.logsumexp(-1) - z.gather(-1, labels[:, None])[:, 0]


def check_random(seed, lib, monkeypatch):
    if seed % 2:
        cut_small(monkeypatch)
    problem = RandomGradientProblem(seed)
    arrays = {name: lib.array(x) for name, x in problem.arrays.items()}
    inputs = [arrays[name].requires_grad_() for name in problem.wanted]
    results = problem.call(arrays)
    grads = torch.autograd.grad(results, inputs, list(map(lib.array, problem.cotangents(results))))
    problem.verify([lib.host(x.detach()) for x in results], list(map(lib.host, grads)))


@pytest.mark.parametrize("seed", range(6))
def test_random_functions(seed, torch_lib, monkeypatch):
    for each in range(seed, 6 if torch_lib.on_gpu else 120, 6):
        check_random(each, torch_lib, monkeypatch)


KINKED = [
    lambda z: z.clamp(0, 1) + 2 * z.clamp_min(-1) + 4 * z.clamp_max(2),
    lambda z: torch.maximum(z, z * z) + 2 * abs(z),
    lambda z: F.relu(z) + 2 * F.relu6(z * 3) + 4 * F.hardtanh(z) + 8 * F.leaky_relu(z),
    lambda z: F.softplus(z) + 2 * F.logsigmoid(z) + 4 * F.elu(z * 1000) + F.mish(z),
    lambda z: (z.amax(-1), z.max(0).values, z.amin((0, 1)), z.max()),
    lambda z: (z.norm(dim=-1), z.norm(3, 1), F.normalize(z * z[:, ::2].sum(-1, True), eps=0.1)),
    lambda z: (z.std(-1), F.gelu(z), F.gelu(z, approximate="tanh"), F.silu(z), z**3),
]


@pytest.mark.parametrize("function", KINKED)
def test_ties_and_kinks_are_as_in_torch(function):
    z = torch.tensor([[0, 0, 0, 0], [1, 2, 2, -1], [2, -1, -1, 0], [1, 2, 0, -1.0]]).double()
    assert_as_torch(function, (z.requires_grad_(), torch.eye(4).double().requires_grad_()))


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda z, n: (n[:, None] + n - 2 * z).exp().mean(), [(12, 3), (3, 12), (12,)]),
        (lambda z, v: z.softmax(-1) @ v, [(2, 9, 3), (2, 3, 12), (2, 12, 5)]),
        (lambda z, v: z.permute(1, 0, 2).tanh() @ v, [(2, 9, 3), (3, 12), (9, 12, 2)]),
        (lambda z, v: z.tanh().mean(0) @ v, [(9, 3), (3, 12), (12, 2)]),
        (lambda z, w: (z * w).mT.topk(3, 0).values[1:], [(2, 3), (3, 40), (2, 40)]),
        (lambda z, w: ((z * w).sum(-1), w, z.argmax(1)), [(3, 9, 3), (3, 12), (9, 12)]),
        (lambda z, w: F.glu(F.rms_norm(z, (12,), w, 1e-3)), [(9, 3), (3, 12), (12,)]),
        (lambda z, w: (z[:, 0] * z[:, 1] * w).sum(), [(40, 3), (3, 2), ()]),
        (lambda z, w: (z * w).logsumexp(-1), [(2, 40, 3), (3,), (40,)]),
        (lambda z, w: z * w, [(3,), (3,), ()]),
        (
            lambda z, w: (z, z.sum(-1) * w * (z > w).any(-1), z.topk(0).values),
            [(9, 3), (3, 12), ()],
        ),
        (lambda z, w: (z * w).logsumexp(0), [(0, 3), (3, 4), (4,)]),
        (lambda z, w: (z + w).logsumexp(0), [(5, 0), (0, 4), (4,)]),
    ],
)
def test_views_and_shapes(function, shapes, is_cut, monkeypatch):
    if is_cut:
        cut_small(monkeypatch)
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(x, generator=generator).double().requires_grad_() for x in shapes]
    found, expected = (f(function)(*inputs) for f in (fused, plainly))
    if not isinstance(found, tuple) and not found.isfinite().all():
        assert not any(x.any() for x in torch.autograd.grad(found.sum(), inputs))
        torch.testing.assert_close(found, expected)
    else:
        assert_as_torch(function, inputs)


@pytest.mark.parametrize(
    "function",
    [
        lambda z: z.where(z >= z.topk(3).values[:, -1:], 0).sum(0),
        lambda z: (z * (z - z.amin(0) == 0)).sum(-1),
        lambda z: (z * (z >= z.gather(1, z.argmax(1, True)))).sum(0),
    ],
)
def test_an_extreme_equals_itself_though_z_rounds_otherwise(function, monkeypatch):
    cut_small(monkeypatch)
    a, b = tensors(HOST, "float64", (12, 3), (3, 20))
    found, expected = (f(function)(a, b).sum() for f in (fused, plainly))
    wanted = torch.autograd.grad(expected, (a, b))
    a.data *= 1 - 1e-12  # as another order of summation might
    torch.testing.assert_close(torch.autograd.grad(found, (a, b)), wanted)


def test_an_argument_may_run_backwards_and_an_index_may_be_negative(torch_lib):
    inputs = tensors(torch_lib, "float64", (5, 3), (3, 4), (8,))
    index = torch.tensor([[-1], [0], [-4], [3], [2]], device=inputs[0].device)
    assert_same_gradients(
        lambda *x: fused(lambda z, w, i: (z * w[::-2]).take_along_dim(i, 1))(*x, index),
        lambda a, b, w: (a @ b * w.flip(0)[::2]).gather(1, index % 4),
        inputs,
    )


@pytest.mark.parametrize("kinds", ["ccc", "rrc", "crr"])
def test_complex_values(kinds, monkeypatch):
    def function(z, w, v):
        y = (z * w.conj() / (w + 3)).exp()
        return abs(y).logsumexp(-1), (y.real * y.imag).sum(0), y @ (v * w[:, None]), -y

    cut_small(monkeypatch)
    generator, types = torch.Generator().manual_seed(0), {"c": torch.complex128, "r": torch.float64}
    inputs = [
        (torch.randn(shape, dtype=types[kind], generator=generator) / 2).requires_grad_()
        for shape, kind in zip([(9, 3), (3, 8), (8,), (8, 2)], kinds + "c", strict=True)
    ]
    found = summed(fused(function, out_dtype=torch.complex128))
    expected = summed(lambda a, b, *rest: function((a + 0j) @ (b + 0j), *rest))
    assert_same_gradients(found, expected, inputs)


@pytest.mark.parametrize("which", ["a", "b"])
def test_a_quantized_operand_is_frozen(which, torch_lib, monkeypatch):
    cut_small(monkeypatch)
    x, w, bias = tensors(torch_lib, "float32", (24, 32), (16, 32), (1,))
    q = bp.quantize(w.detach(), bp.schemes.Q4_0)
    plain, function = bp.dequantize(q), lambda z: (z / 4).logsumexp(-1)
    operands = (q, x.T) if which == "a" else (x, bp.transpose(q))
    found = bp.matmul(*operands, bias=bias, epilogue=function)
    expected = function((plain @ x.T if which == "a" else x @ plain.T) + bias)
    gradients = [torch.autograd.grad(y.square().sum(), (x, bias)) for y in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_integer_operands_give_their_scales_a_gradient():
    a, b = torch.arange(-6, 6).reshape(4, 3).char(), torch.arange(15).reshape(3, 5).char()
    scales = torch.linspace(-0.1, 0.1, 5).requires_grad_()
    function = lambda z, s: (z // 2 * s).logsumexp(-1).sum()  # noqa: E731
    found, expected = fused(function)(a, b, scales), function(a.int() @ b.int(), scales)
    torch.testing.assert_close(*[torch.autograd.grad(x, scales) for x in (found, expected)])


def test_sums_over_pieces_are_not_rounded_to_16_bits(torch_lib, monkeypatch):
    """Each gradient is a sum of ones, which bfloat16 would stop counting at 256."""
    cut_small(monkeypatch, 2)
    shapes = (320, 1), (1, 1), (1,), (1,), ()
    inputs = [torch.ones_like(x).requires_grad_() for x in tensors(torch_lib, "bfloat16", *shapes)]
    a, b, bias, w, alpha = inputs
    found = fused(lambda z, w: (z + w).sum(0), bias=bias, alpha=alpha)(a, b, w)
    assert [x.item() for x in torch.autograd.grad(found, inputs[1:])] == [320] * 4


def peak_memory(work, lib):
    """In bytes of torch's own, beyond what it held before."""
    if lib.on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as run:
        work()
    changes = [x for x in run.profiler.kineto_results.events() if x.name() == "[memory]"]
    changes.sort(key=lambda x: x.start_ns())
    return max(itertools.accumulate([x.nbytes() for x in changes]))


@pytest.mark.parametrize(
    ("function", "width"),
    [
        (lambda z, v: z.logsumexp(-1), 1),
        (lambda z, v: z.softmax(-1) @ v, 4),
        (lambda z, v: z.topk(4, 0).values, 1),
    ],
)
def test_nothing_of_the_size_of_z_is_held(function, width, torch_lib, monkeypatch):
    monkeypatch.setattr(pieces, "LEAST_PIECE_BYTES", 1 << 10)
    inputs = tensors(torch_lib, "float32", (1024, 8), (8, 2048), (2048, width))
    peak = peak_memory(lambda: fused(function)(*inputs).square().sum().backward(), torch_lib)
    assert 1 / 64 < peak / (1024 * 2048 * 4) < 1 / 4


def test_a_loss_takes_four_products_and_gives_a_weight_its_layout():
    x, w = torch.randn(6, 4, requires_grad=True), torch.randn(5, 4, requires_grad=True)
    with torch.profiler.profile() as run:
        found = fused(loss)(x, bp.transpose(w), torch.arange(6) % 5)
        (grad,) = torch.autograd.grad(found.sum(), w, retain_graph=True)
    names = [x.name for x in run.events() if x.name.startswith("blasplan::matmul")]
    # One more call only negates a gradient, and one counts the columns.
    assert len(names) == 4 + 2 and grad.is_contiguous()


def test_a_plan_trains_with_the_numbers_of_each_call():
    a, b, w = inputs = tensors(HOST, "float64", (5, 3), (3, 4), (4,))
    function = lambda z, w, t: (z * t + w).logsumexp(-1)  # noqa: E731
    plan = bp.plan_matmul(a, b, alpha=2, epilogue=function, epilogue_args=(w, 1.0))
    assert_same_gradients(
        lambda a, b, w: plan(a, b, epilogue_args=(w, 0.25)),
        lambda a, b, w: function(2 * a @ b, w, 0.25),
        inputs,
    )


def test_autocast_casts_the_operands_alone(torch_lib):
    a, b, w = inputs = tensors(torch_lib, "float32", (5, 8), (8, 4), (4,))
    function = lambda z, w: (z * w, (z * w).logsumexp(-1))  # noqa: E731
    with torch.autocast(a.device.type, torch.bfloat16):
        whole, found = fused(function)(*inputs)
        gradients = torch.autograd.grad(found.sum(), inputs)
    expected = function(a.bfloat16().float() @ b.bfloat16().float(), w)[1]
    assert whole.dtype is torch.bfloat16
    torch.testing.assert_close(found, expected)
    wanted = torch.autograd.grad(expected.sum(), inputs)
    torch.testing.assert_close(gradients, wanted, rtol=0.02, atol=0.02)


def test_modes_see_one_operator_each_way():
    from torch.utils import checkpoint
    from torch.utils.flop_counter import FlopCounterMode

    inputs, function = tensors(HOST, "float64", (5, 3), (3, 4)), lambda z: z.logsumexp(-1)
    with FlopCounterMode(display=False) as counter:
        fused(function)(*inputs).sum().backward()
    counts = {str(name): n for name, n in counter.get_flop_counts()["Global"].items()}
    assert counts == {"blasplan.fused": 120, "blasplan.fused_backward": 360}
    contexts = functools.partial(
        checkpoint.create_selective_checkpoint_contexts, [torch.ops.blasplan.fused.default]
    )
    saving = functools.partial(checkpoint.checkpoint, use_reentrant=False, context_fn=contexts)
    assert_same_gradients(functools.partial(saving, fused(function)), plainly(function), inputs)


MAPPED = [
    lambda z, w: (z * w).logsumexp(z.ndim - 1),
    lambda z, w: ((z.exp() @ w).mean(), z.max(0).values, w.sum(0)),
    lambda z, w: (z + w).chunk(2, -1)[1].T.unsqueeze(0) * w[0],
    lambda z, w: (z * w).take_along_dim(z.argmin(-1, True), -1).squeeze() + z.topk(2).values.sum(),
]


@pytest.mark.parametrize("function", MAPPED)
@pytest.mark.parametrize("dims", [(0, None, None), (None, 1, 0), (None, None, 1), "vectors"])
def test_vmap(function, dims):
    shapes, dims = ([(3,), (3, 4), (4,)], (0, 0, None)) if dims == "vectors" else (None, dims)
    generator, inputs = torch.Generator().manual_seed(0), []
    for shape, dim in zip(shapes or [(5, 3), (3, 4), (4,)], dims, strict=True):
        shape = shape if dim is None else (*shape[:dim], 2, *shape[dim:])
        inputs.append(torch.randn(shape, generator=generator).double().requires_grad_())
    found, expected = (summed(torch.vmap(f(function), dims)) for f in (fused, plainly))
    with torch.profiler.profile() as run:
        found(*inputs)
    assert [x.name for x in run.events()].count("blasplan::fused") == 1
    assert_same_gradients(found, expected, inputs)


def test_func_transforms():
    a, b, w = tensors(HOST, "float64", (2, 5, 3), (3, 4), (4,), requires_grad=False)
    found, expected = (f(MAPPED[0]) for f in (fused, plainly))
    for transform in (
        lambda f: torch.vmap(torch.func.grad(lambda *x: f(*x).sum(), (1, 2)), (0, None, None)),
        lambda f: torch.func.jacrev(f, 2),
    ):
        torch.testing.assert_close(transform(found)(a, b, w), transform(expected)(a, b, w))


def test_what_has_no_gradient_is_refused():
    a, b = torch.rand(3, 4, requires_grad=True), torch.rand(4, 4)
    call = functools.partial(fused(lambda z: z.exp().sum()), b=b)
    (grad,) = torch.autograd.grad(call(a), a, create_graph=True)
    assert refusal(grad.sum().backward) is GRADIENT
    assert refusal(torch.func.jvp, call, (a,), (a,)) is GRADIENT
    assert refusal(torch.func.hessian(call), a) is GRADIENT
    assert refusal(torch.func.grad(lambda x: torch.func.grad(call)(x).sum()), a) is GRADIENT
    assert (
        refusal(torch.autograd.grad, call(a), a, torch.ones(2), is_grads_batched=True) is GRADIENT
    )
    with torch.autograd.forward_ad.dual_level():
        assert refusal(call, torch.autograd.forward_ad.make_dual(a.detach(), a)) is GRADIENT
    assert refusal(fused(F.glu, activation="silu", gated=True), a, b) is GRADIENT
    assert refusal(fused(torch.exp, out=torch.empty(3, 4)), a, b) is GRADIENT
    many = fused(lambda z, *w: functools.reduce(torch.mul, w, z))
    assert refusal(many, a, b, *torch.rand(16, 4)) is bp.Refusal.LIMIT


def test_a_mistake_names_the_line_in_training_too():
    a = torch.rand(3, 4, requires_grad=True)
    with pytest.raises(ValueError, match=r"test_torch_functions.py, line \d+: add"):
        fused(lambda z, w: z + w)(a, a.T, a[0])


def test_a_cuda_graph_captures_both_passes(torch_gpu, monkeypatch):
    cut_small(monkeypatch, 1 << 14)
    x, w = tensors(torch_gpu, "float32", (128, 16), (16, 256))
    labels, graph = torch.arange(128, device=x.device), torch.cuda.CUDAGraph()

    def step(call):
        return torch.autograd.grad(call(loss)(x, w, labels).sum(), (x, w))

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step(fused)
    with torch.cuda.graph(graph, stream=stream):
        found = step(fused)
    x.data.mul_(0.5)
    labels.add_(7)
    graph.replay()
    torch.testing.assert_close(found, step(plainly), rtol=1e-4, atol=1e-4)
