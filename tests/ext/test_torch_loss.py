"""`linear_cross_entropy`, against torch's own functions in float64."""

import math

import pytest

import blasplan as bp

from ..torch_helpers import compiled, operators_in, refusal, torch

from blasplan_torch import accelerate, linear_cross_entropy  # isort: skip
from blasplan_torch.loss import chunks, few_tokens, nodes  # isort: skip

F, CPU = torch.nn.functional, torch.profiler.ProfilerActivity.CPU
TOKENS, WIDTH, CLASSES = 1300, 32, 301
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
# Against the sum of the magnitudes of a gradient's terms: a few roundings, or those of the logits.
ERRORS = {BF16: 2**-6, F16: 2**-9, F32: 2e-5, F64: 1e-13}


@pytest.fixture
def ahead(monkeypatch):
    """Notes each call that computes its gradients in the forward pass, as large ones do."""
    calls, forward = [], chunks.forward
    monkeypatch.setattr(nodes, "_LEAST_WORK", 0)
    monkeypatch.setattr(chunks, "forward", lambda *x: calls.append(1) or forward(*x))
    return calls


def drawn(device, dtype=F32, shape=(TOKENS,), classes=CLASSES, spread=3.0):
    """x, the weight, the bias and the labels, of which some are ignored."""
    source = torch.Generator().manual_seed(0)
    scales = {(*shape, WIDTH): 1, (classes, WIDTH): spread / WIDTH**0.5, (classes,): 1}
    floats = [torch.randn(size, generator=source) * scale for size, scale in scales.items()]
    labels = torch.randint(classes, shape, generator=source)
    labels[torch.rand(shape, generator=source) < 0.2] = -100
    return *[x.to(device, dtype).requires_grad_() for x in floats], labels.to(device)


def by_torch(x, weight, labels, bias=None, softcap=None, **options):
    """The loss, and the logits."""
    z = F.linear(x, weight, bias)
    capped = z if softcap is None else softcap * torch.tanh(z / softcap)
    losses = F.cross_entropy(capped.reshape(-1, len(weight)), labels.reshape(-1).long(), **options)
    return losses.reshape(labels.shape) if losses.ndim else losses, z


def check(x, weight, bias, labels, loss=linear_cross_entropy, scale=0.7, error=None, **options):
    """The loss, and every gradient element by element, under one from above that is not 1."""
    found, inputs = loss(x, weight, labels, bias=bias, **options), [x, weight, bias]
    assert found.dtype == torch.promote_types(x.dtype, F32)
    exact = bp.dequantize(weight) if isinstance(weight, bp.Quantized) else weight
    exact = (
        weight.dequantize() if isinstance(weight, torch.Tensor) and exact is not weight else exact
    )
    wide = [t if t is None else t.detach().double().requires_grad_() for t in (x, exact, bias)]
    expected, z = by_torch(*wide[:2], labels, wide[2], **options)
    error = error or ERRORS[x.dtype]
    loose = min(error, 1e-4) if not isinstance(weight, bp.Quantized) else error
    torch.testing.assert_close(found.double(), expected, rtol=loose, atol=loose, equal_nan=True)

    grad = scale * torch.linspace(1, -2, found.numel()).to(found).reshape(found.shape)
    *references, dz = torch.autograd.grad(
        expected, [*filter(torch.is_tensor, wide), z], grad.double()
    )
    rows = dz.abs().reshape(-1, dz.shape[-1])
    rows = rows + 1e-3 * rows.amax() / rows.shape[1] if rows.numel() else rows
    sizes = rows @ wide[1].abs(), rows.T @ wide[0].abs().reshape(-1, x.shape[-1]), rows.sum(0)
    found.backward(grad)
    for tensor, reference, size in zip(inputs, references, sizes, strict=False):
        if getattr(tensor, "requires_grad", False):
            assert tensor.grad.dtype == tensor.dtype
            assert ((tensor.grad - reference).abs() <= error * size.view_as(reference)).all()
            tensor.grad = None


@pytest.mark.parametrize("softcap", [None, 4])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_loss_and_its_gradients(device, ahead, reduction, softcap):
    check(*drawn(device, BF16, (4, TOKENS // 4)), reduction=reduction, softcap=softcap)
    assert len(ahead) == (reduction != "none")


@pytest.mark.parametrize("dtype", [F32, F64])
def test_wider_types(device, ahead, dtype):
    x, weight, _, labels = drawn(device, dtype)
    check(x, weight, None, labels)
    assert ahead


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 3, 5)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_few_tokens(shape, reduction):
    check(*drawn("cpu", shape=shape), reduction=reduction)


@pytest.mark.parametrize(("dtype", "softcap"), [(BF16, None), (BF16, 4), (F32, 4)])
def test_few_tokens_and_many_classes(device, monkeypatch, dtype, softcap):
    calls, forward = [], few_tokens.forward
    monkeypatch.setattr(nodes, "_LEAST_WORK", 0)
    monkeypatch.setattr(few_tokens, "forward", lambda *x: calls.append(1) or forward(*x))
    x, weight, bias, labels = drawn(device, dtype, (3, 25), classes=1301)
    check(x, weight, bias, labels, softcap=softcap)
    check(x, weight.detach(), None, labels, softcap=softcap, reduction="none")
    check(x, weight, bias, labels, compiled(linear_cross_entropy), softcap=softcap)
    assert len(calls) == 3


@pytest.mark.parametrize("trained", [0, 1, 2])
def test_frozen_inputs(ahead, trained):
    *floats, labels = drawn("cpu", BF16)
    floats = [x.requires_grad_(i == trained) for i, x in enumerate(floats)]
    check(*floats, labels, reduction="sum" if trained else "none")
    assert ahead


def test_without_gradients_there_is_only_one_product(ahead):
    x, weight, bias, labels = drawn("cpu", BF16)
    with torch.no_grad(), torch.profiler.profile(activities=[CPU]) as profile:
        found = linear_cross_entropy(x, weight, labels, bias=bias)
    assert sum(x.name.startswith("blasplan::matmul") for x in profile.events()) == 1 and not ahead
    expected, _ = by_torch(x.double(), weight.double(), labels, bias.double())
    torch.testing.assert_close(found, expected.float())


@pytest.mark.parametrize("case", ["spread", "offset", "masked"])
def test_logits_far_from_the_guess(device, ahead, case):
    """Only some rows overflow; all would underflow; or the classes of the sample are ruled out."""
    x, weight, bias, labels = drawn(device, BF16, classes=600)
    with torch.no_grad():
        if case == "spread":
            x[::97] *= 200
        elif case == "offset":
            bias -= 256
        else:
            bias[:300], labels = -math.inf, torch.where(labels < 0, labels, labels // 2 + 300)
    check(x, weight, bias, labels)
    assert ahead


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_second_try_that_is_not_due_ends_at_once(torch_gpu, dtype):
    x, shifts = torch.ones(2048, 2048, dtype=dtype, device="cuda"), torch.zeros(2048, 1).cuda()
    for is_due in False, True:
        out, extras = torch.zeros_like(x), (None, shifts + 2048, torch.tensor(is_due).cuda())
        bp.matmul(x, x.clone().T, epilogue=chunks._second_try, epilogue_args=extras, out=out)
        assert (out == is_due).all()


def test_many_tokens_are_summed_in_float32(device, ahead, monkeypatch):
    monkeypatch.setattr(chunks, "_MANY_ROWS", 256)
    check(*drawn(device, BF16, (2 * TOKENS,)))
    assert ahead


@pytest.mark.parametrize("tokens", [10, TOKENS])
def test_labels(device, ahead, tokens):
    x, weight, bias, labels = drawn(device, BF16, (tokens,))
    check(x, weight, bias, labels.clamp(min=0).int(), ignore_index=0)
    check(x, weight, bias, torch.full_like(labels, -100))  # the mean is NaN, and the gradients 0
    for wrong in -1, CLASSES:
        labels[3] = wrong
        losses = linear_cross_entropy(x, weight, labels, bias=bias, reduction="none")
        assert losses.isnan().nonzero().tolist() == [[3]]
        loss = linear_cross_entropy(x, weight, labels, bias=bias)
        assert loss.isnan() and torch.autograd.grad(loss, x)[0][3].isnan().all()


def test_float16_keeps_small_gradients_under_a_loss_scale(device, ahead):
    x, weight, bias, labels = drawn(device, F16, spread=1)
    check(x, weight, bias, labels, scale=2.0**16)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_autocast(ahead, dtype):
    def loss(*args, **kwargs):
        with torch.autocast("cpu", dtype):
            return linear_cross_entropy(*args, **kwargs)

    *floats, labels = drawn("cpu", dtype, spread=1)
    floats = [x.detach().float().requires_grad_() for x in floats]
    check(*floats, labels, loss, scale=2.0**16, error=ERRORS[dtype])


@pytest.mark.parametrize("tokens", [10, TOKENS])
@pytest.mark.parametrize("is_tensor", [False, True])
def test_a_quantized_weight(ahead, tokens, is_tensor):
    x, weight, bias, labels = drawn("cpu", BF16, (tokens,), classes=320, spread=0.5)
    packed = bp.quantize(weight.detach(), bp.schemes.Q8_0)
    if is_tensor:
        layer = torch.nn.Linear(WIDTH, 320, bias=False)
        layer.weight = torch.nn.Parameter(weight.detach())
        packed = accelerate(layer, weights=bp.schemes.Q8_0).weight
    check(x, packed, bias, labels)
    check(x, packed, bias, labels, compiled(linear_cross_entropy))
    assert len(ahead) == 2 * (tokens == TOKENS)


def test_later_backward_passes(ahead):
    """With embeddings that are tied to the head."""
    _, weight, bias, labels = drawn("cpu", F64)
    tokens = labels.flip(0).clamp(min=0)
    ours = linear_cross_entropy(weight[tokens], weight, labels, bias=bias)
    theirs, _ = by_torch(weight[tokens], weight, labels, bias)
    for create_graph in False, False, True:
        found, expected = (
            torch.autograd.grad(3 * x, weight, retain_graph=True, create_graph=create_graph)[0]
            for x in (ours, theirs)
        )
        torch.testing.assert_close(found, expected)
    assert ahead and refusal(torch.autograd.grad, found.norm(), bias) is bp.Refusal.GRADIENT


def test_transforms_and_checkpoints_go_by_the_formula(ahead):
    x, weight, _, labels = drawn("cpu")
    expected = torch.autograd.grad(by_torch(x, weight, labels)[0], weight)[0]
    found = torch.func.grad(lambda w: linear_cross_entropy(x.detach(), w, labels))(weight.detach())
    torch.testing.assert_close(found, expected)
    checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
    checkpoint(linear_cross_entropy, x, weight, labels, use_reentrant=False).backward()
    torch.testing.assert_close(weight.grad, expected)
    assert not ahead


def test_compiled(device, ahead):
    loss = compiled(linear_cross_entropy, dynamic=True)
    for tokens in TOKENS, TOKENS + 200, 10:
        check(*drawn(device, BF16, (tokens,)), loss, softcap=4.0)
    assert len(ahead) == 2
    x, weight, _, labels = drawn(device, BF16)
    assert operators_in(linear_cross_entropy, x, weight, labels) == [
        "blasplan.cross_entropy.default"
    ]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_cuda_graph(torch_gpu, ahead, reduction):
    """Its replay meets logits for which the first product must run again."""
    x, weight, bias, labels = drawn("cuda", BF16, classes=600)

    def step():
        loss = linear_cross_entropy(x, weight, labels, bias=bias, reduction=reduction)
        return loss.detach(), *torch.autograd.grad(loss.sum(), (x, weight, bias))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        found = step()
    x.detach()[::97] *= 200
    graph.replay()
    torch.testing.assert_close(found, step(), rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_holds_under_a_quarter_of_the_logits(torch_gpu, ahead, reduction):
    x, weight, bias, labels = drawn("cuda", BF16, (8192,), classes=65536)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    linear_cross_entropy(x, weight, labels, bias=bias, reduction=reduction).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < len(x) * len(weight) * 2 / 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": torch.zeros(4)}, TypeError, "must be integers"),
        ({"labels": [0, 1, 2, 3]}, TypeError, "labels is a list"),
        ({"labels": torch.zeros(5, dtype=torch.int64)}, ValueError, r"labels has \(5,\)"),
        ({"weight": torch.zeros(8, 3)}, ValueError, r"weight has \(8, 3\)"),
        ({"weight": torch.zeros(0, 8)}, ValueError, r"weight has \(0, 8\)"),
        ({"weight": torch.zeros(3, 8).double()}, TypeError, "cast one"),
        ({"weight": torch.zeros(3, 8, device="meta")}, ValueError, "weight is on meta"),
        ({"x": torch.zeros(4, 8, dtype=torch.int8)}, TypeError, "real floats"),
        ({"bias": torch.zeros(1)}, ValueError, r"bias has \(1,\)"),
        ({"reduction": "max"}, ValueError, "reduction is 'max'"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
    ],
)
def test_mistakes(change, error, message):
    given = {"x": torch.zeros(4, 8), "weight": torch.zeros(3, 8), "labels": torch.zeros(4).long()}
    with pytest.raises(error, match=message):
        linear_cross_entropy(**given | change)
