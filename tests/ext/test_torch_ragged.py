"""Gradients of ragged, gathered, gated and batch-invariant products, and of an array alpha."""

import itertools

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref
from ..backends import backend
from ..torch_helpers import (
    FUNCTIONS,
    assert_same_gradients,
    compiled,
    noting,
    refusal,
    tensors,
    torch,
)

blasplan_torch = pytest.importorskip("blasplan_torch")
gradcheck, gradgradcheck = torch.autograd.gradcheck, torch.autograd.gradgradcheck
T = bp.batched_transpose

ENDS = [2, 2, 3, 6]  # of 7
INDEX = [4, 0, 4, 4, 2, 0, 1]  # of 5 rows, one of which is left out
RAGGED = {"offsets": ENDS}
GATHERED = {"a_index": INDEX}
GATED = {"activation": "silu", "gated": True}

# The shapes of the inputs, and the other arguments.
CASES = {
    "rows": ({"a": (7, 3), "b": (4, 3, 2), "c": (7, 2), "bias": (4, 1, 2)}, RAGGED | {"beta": -2}),
    "columns": ({"a": (4, 2, 3), "b": (3, 7), "bias": (4, 2, 1), "alpha": (7,)}, RAGGED),
    "sum": ({"a": (2, 7), "b": (7, 3), "c": (2, 3), "alpha": (4, 1, 1)}, RAGGED),
    "shared bias": ({"a": (7, 3), "b": (4, 3, 2), "bias": (2,)}, RAGGED | {"alpha": 0.5}),
    "routing": ({"a": (7, 3), "b": (4, 3, 2), "alpha": (7, 1)}, RAGGED),
    "one alpha": ({"a": (7, 3), "b": (4, 3, 2), "alpha": ()}, RAGGED),
    "gathered": ({"a": (5, 3), "b": (3, 2), "alpha": (7, 1)}, GATHERED),
    "gathered for a batch": ({"a": (5, 3), "b": (2, 3, 2), "alpha": (7, 1)}, GATHERED),
    "gathered by a vector": ({"a": (5, 3), "b": (3,), "alpha": (7,)}, GATHERED),
    "gathered sum": ({"a": (5, 7), "b": (7, 2)}, RAGGED | GATHERED),
    "alpha by matrix": ({"a": (3, 1, 2, 4), "b": (2, 4, 3), "alpha": (2, 1, 1)}, {}),
    "alpha of high rank": ({"a": (2, 4), "b": (4, 3), "alpha": (1, 1, 1)}, {}),
    "scalars": ({"a": (2, 4), "b": (4, 3), "c": (3,), "alpha": (), "beta": ()}, {}),
    "scalars for a batch": ({"a": (4,), "b": (2, 4, 3), "c": (2, 1), "alpha": (), "beta": ()}, {}),
    "beta for groups": ({"a": (7, 3), "b": (4, 3, 2), "c": (7, 2), "beta": (1, 1)}, RAGGED),
}
REAL_CASES = {
    "experts": (
        {"a": (5, 3), "b": (4, 3, 4), "bias": (4, 1, 4), "alpha": (7, 1)},
        RAGGED | GATHERED | GATED,
    ),
    "gated columns": ({"a": (4, 2, 3), "b": (3, 8), "c": (8,)}, RAGGED | GATED),
    "gated vector": ({"a": (3,), "b": (2, 3, 4), "bias": (4,)}, GATED),
    "invariant": ({"a": (2, 3, 4), "b": (4, 5), "bias": (5,)}, {"batch_invariant": True}),
    **{
        f"{name}{' gate' * gated}": (
            {"a": (7, 3), "b": (4, 3, 4), "bias": (4,)},
            RAGGED | {"activation": name, "gated": gated},
        )
        for name in FUNCTIONS
        for gated in (False, True)
    },
}
ALL_CASES = CASES | REAL_CASES


@pytest.fixture(scope="module")
def cpu():
    return backend("torch-cpu")


def by_loop(a, b, offsets=None, a_index=None, c=0, bias=None, alpha=1, beta=1, **options):
    """What `bp.matmul` means, in torch's own operations."""
    a, owned = a if a_index is None else a[a_index], 1
    if offsets is None:
        product = a @ b
    elif a.ndim == b.ndim:
        parts = itertools.starmap(slice, itertools.pairwise([0, *offsets.tolist()]))
        product = torch.stack([a[:, part] @ b[part] for part in parts])
    else:
        total = len(a) if a.ndim == 2 else b.shape[1]
        group = (torch.arange(total, device=a.device)[:, None] >= offsets).sum(1)
        owned, group = group < len(offsets), group.clamp(max=len(offsets) - 1)
        is_by_group = bias is not None and bias.ndim == 3
        if a.ndim == 2:
            product, owned = torch.einsum("tk,tkn->tn", a, b[group]), owned[:, None]
            bias = bias[group, 0] if is_by_group else bias
        else:
            product = torch.einsum("tmk,kt->mt", a[group], b)
            bias = bias[group, :, 0].T if is_by_group else bias
    z = (alpha * product + beta * c + (0 if bias is None else bias)) * owned
    z = z.reshape(product.shape)
    function = FUNCTIONS.get(options.get("activation"), lambda x: x)
    if options.get("gated"):
        return function(z.chunk(2, -1)[0]) * z.chunk(2, -1)[1]
    return function(z)


def functions(lib, case, dtype="float64"):
    """blasplan's, torch's and their inputs."""
    shapes, others = ALL_CASES[case]
    others = {
        name: torch.tensor(x, device=lib.device) if isinstance(x, list) else x
        for name, x in others.items()
    }

    def calling(matmul):
        return lambda a, b, *rest: matmul(
            a, b, **dict(zip([*shapes][2:], rest, strict=True)), **others
        )

    return calling(bp.matmul), calling(by_loop), tensors(lib, dtype, *shapes.values())


@pytest.mark.parametrize(
    "case, dtype",
    [*[(case, "float64") for case in ALL_CASES], *[(case, "complex128") for case in CASES]],
)
def test_gradcheck(cpu, case, dtype):
    function, reference, inputs = functions(cpu, case, dtype)
    assert_same_gradients(function, reference, inputs)
    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("case", ["experts", "columns", "sum"])
def test_on_each_device(torch_lib, case):
    assert_same_gradients(*functions(torch_lib, case))


@pytest.mark.parametrize("case", [*CASES, *[*REAL_CASES][:6]])
def test_compiled(cpu, case):
    function, reference, inputs = functions(cpu, case)
    assert_same_gradients(compiled(function), reference, inputs)


@pytest.mark.parametrize("case", ["rows", "columns", "sum", "routing", "experts"])
def test_inductor_launches_each_product_by_the_short_operator(torch_lib, case):
    found, (function, reference, inputs) = [], functions(torch_lib, case)
    assert_same_gradients(compiled(function, noting(found, as_inductor=True)), reference, inputs)
    assert "blasplan.launch.default" in found and not any("matmul" in name for name in found)


def test_gradcheck_with_inductor(cpu, uncached):
    function, reference, inputs = functions(cpu, "experts")
    function = compiled(function, "inductor")
    assert_same_gradients(function, reference, inputs)
    with torch._functorch.config.patch(donated_buffer=False):
        assert gradcheck(compiled(functions(cpu, "experts")[0]), inputs, fast_mode=True)


@pytest.mark.parametrize("needed", range(4))
def test_one_gradient_alone(cpu, needed):
    function, reference, inputs = functions(cpu, "experts")
    frozen = [x.detach() for x in inputs]

    def of(f):
        return lambda x: f(*frozen[:needed], x, *frozen[needed + 1 :])

    assert_same_gradients(of(function), of(reference), inputs[needed : needed + 1])


def layer(matmul, x, up, down, weights, offsets, token):
    h = matmul(x, up, offsets=offsets, a_index=token, **GATED)
    return matmul(h, down, offsets=offsets, alpha=weights)


def test_one_graph_serves_every_length(cpu):
    function = compiled(
        lambda x, up, down, *rest: layer(bp.matmul, x, T(up), T(down), *rest), dynamic=True
    )
    for count, ends in (9, [3, 3, 9]), (13, [0, 7, 11]):
        inputs = tensors(cpu, "float64", (count - 2, 5), (3, 8, 5), (3, 6, 4), (count, 1))
        routing = torch.tensor(ends), torch.arange(count) % (count - 2)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same_gradients(
                lambda *x, routing=routing: function(*x, *routing),
                lambda x, up, down, w, r=routing: layer(by_loop, x, up.mT, down.mT, w, *r),
                inputs,
            )


@pytest.mark.parametrize("how", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("case", ["experts", "columns", "sum", "gathered", "gated vector"])
@pytest.mark.parametrize("side", [0, 1])
def test_beside_a_packed_operand(cpu, case, side, how):
    function, reference, inputs = functions(cpu, case)
    packed = bp.quantize(inputs[side].detach(), bp.schemes.INT8_ROW)

    def of(f, fixed):
        return lambda *x: f(*x[:side], fixed, *x[side:])

    others = inputs[:side] + inputs[side + 1 :]
    assert_same_gradients(how(of(function, packed)), of(reference, bp.dequantize(packed)), others)


def test_a_plan_is_differentiated_and_compiled(cpu):
    a, b, alpha = inputs = tensors(cpu, "float64", (5, 3), (4, 4, 3), (7, 1))
    indices = {"offsets": torch.tensor(ENDS), "a_index": torch.tensor(INDEX, dtype=torch.int32)}
    plan = bp.plan_matmul(a, T(b), alpha=alpha, **indices, **GATED)
    for how in (lambda f: f), compiled:
        assert_same_gradients(
            how(lambda a, b, alpha: plan(a, T(b), alpha=alpha, **indices)),
            lambda a, b, alpha: by_loop(a, b.mT, alpha=alpha, **indices, **GATED),
            inputs,
        )


def test_what_lies_past_the_last_end_reaches_no_gradient(cpu):
    shapes = (7, 3), (4, 3, 2), (7, 2), (2,), (7, 1)
    clean, dirty = tensors(cpu, "float64", *shapes), tensors(cpu, "float64", *shapes)
    grad, found = torch.ones(7, 2, dtype=torch.float64), []
    for a, b, c, bias, alpha in clean, dirty:
        out = bp.matmul(a, b, c=c, bias=bias, alpha=alpha, offsets=torch.tensor(ENDS))
        found.append(torch.autograd.grad(out, (a, b, c, bias, alpha), grad))
        for x in grad, *dirty[::2]:
            x.detach()[6] = torch.nan
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_gradient_of_gathered_rows_has_a_fixed_order(torch_lib, dtype):
    from blasplan_torch.ops import add_rows, gather_rows

    rng = np.random.default_rng(0)
    values, index = ref.random(rng, (3000, 40), dtype), rng.integers(-2, 12, 3000)
    index[:2] = np.iinfo(np.int64).min, np.iinfo(np.int64).max
    x, indices = torch_lib.array(values), torch_lib.array(index)
    found = [torch_lib.host(add_rows(x, indices, 10)) for _ in range(3)]
    chosen = index == np.arange(10)[:, None]
    ref.assert_product(found[0], chosen.astype(np.float32), values)
    assert found[0].tobytes() == found[1].tobytes() == found[2].tobytes()
    gathered = torch_lib.host(gather_rows(x[:10], indices))
    assert np.array_equal(ref.wide(gathered), chosen.T @ ref.wide(values[:10]))


def test_rows_are_added_into_very_many(torch_lib):
    from blasplan_torch.ops import add_rows

    (x,) = tensors(torch_lib, "float64", (5, 3), requires_grad=False)
    index, expected = (
        torch.tensor([69999, -1, 3, 69999, 1 << 32], device=x.device),
        x.new_zeros(70000, 3),
    )
    expected[3], expected[-1] = x[2], x[0] + x[3]
    assert torch.equal(add_rows(x, index, 70000), expected)


def test_autocast_and_checkpointing(cpu):
    function, reference, inputs = functions(cpu, "experts", "float32")
    with torch.autocast("cpu", torch.bfloat16):
        out = torch.utils.checkpoint.checkpoint(function, *inputs, use_reentrant=False)
    assert out.dtype is torch.bfloat16
    doubles = [x.detach().double().requires_grad_() for x in inputs]
    expected = torch.autograd.grad(reference(*doubles).sum(), doubles)
    for found, wanted in zip(torch.autograd.grad(out.sum(), inputs), expected, strict=True):
        assert found.dtype is torch.float32
        ref.assert_within(found.numpy(), wanted.numpy(), 2**-5 * wanted.abs().max().item())


def test_what_has_no_gradient_is_refused(cpu):
    a, b, c = tensors(cpu, "float64", (7, 3), (4, 3, 2), (7, 2))
    ends = torch.tensor(ENDS)
    assert refusal(bp.matmul, a, b, offsets=ends, out=c.detach()) is bp.Refusal.GRADIENT
    weights = c[:, :1]
    frozen = a.detach(), b[0].detach()
    assert refusal(bp.matmul, *frozen, alpha=weights, out=c.detach()) is bp.Refusal.GRADIENT


def test_a_captured_step_follows_new_routing(torch_gpu):
    shapes = (5, 3), (4, 3, 4), (4, 2, 3), (7, 1)
    inputs, stream = tensors(torch_gpu, "float64", *shapes), torch_gpu.stream()
    routing, found = [torch.tensor(x, device="cuda") for x in (ENDS, INDEX)], []

    def step(matmul=bp.matmul, inputs=inputs):
        out = layer(matmul, *inputs, *routing)
        found[:] = out.detach(), *torch.autograd.grad(out.square().sum(), inputs)

    torch_gpu.synchronize()
    with torch_gpu.using(stream):
        step()
    torch_gpu.synchronize()
    replay, captured = torch_gpu.capture(stream, step), list(found)
    routing[0].copy_(torch.tensor([0, 5, 7, 7]))
    routing[1].copy_(torch.tensor([3, 3, 1, 0, 2, 4, 3]))
    replay()
    step(by_loop, tensors(torch_gpu, "float64", *shapes))
    torch.testing.assert_close(captured, found, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("how", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_gated_linear(cpu, how):
    torch.manual_seed(0)
    plain = blasplan_torch.Linear(32, 6, dtype=torch.float64, **GATED)
    weight = bp.quantize(plain.weight.detach(), bp.schemes.Q8_0)
    packed = blasplan_torch.Linear.from_quantized(weight, plain.bias, **GATED)
    inputs = *tensors(cpu, "float64", (2, 5, 32)), plain.bias
    for linear, w in (plain, plain.weight), (packed, bp.dequantize(weight)):
        assert "gated=True" in repr(linear)
        assert_same_gradients(
            lambda x, bias, linear=linear: how(linear)(x),
            lambda x, bias, w=w: by_loop(x, w.T, bias=bias, **GATED),
            inputs,
        )


def test_a_gated_linear_checks_its_arguments():
    with pytest.raises(ValueError, match="needs activation"):
        blasplan_torch.Linear(4, 6, gated=True)
    with pytest.raises(ValueError, match="even out_features"):
        blasplan_torch.Linear(4, 5, **GATED)
