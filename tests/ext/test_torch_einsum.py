"""`einsum` under autograd, torch.func, autocast and the compiler."""

import pytest

import blasplan as bp

from .conftest import model_gpu

torch = pytest.importorskip("torch")
blasplan_torch = pytest.importorskip(
    "blasplan_torch"
)  # a FLOP counter knows only the formulas that came before it

CASES = [
    ("bij,bjk->bki", [(2, 3, 4), (2, 4, 2)]),
    ("fij,fj,fkj->fik", [(2, 3, 2), (2, 2), (2, 2, 2)]),
    ("ij,jk,kl,li", [(2, 3), (3, 2), (2, 2), (2, 2)]),
    ("iji,xj->i", [(3, 2, 3), (2, 2)]),
    ("...i,...i->...", [(1, 3), (2, 2, 1)]),
    ("ij->", [(2, 3)]),
]
each_case = pytest.mark.parametrize(("subscripts", "shapes"), CASES, ids=[x for x, _ in CASES])


def tensors(lib, shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(x, dtype=dtype, device=lib.device, requires_grad=True) for x in shapes]


def with_gradients(function, subscripts, operands):
    result = function(subscripts, *operands)
    wanted = [x for x in operands if x.requires_grad]
    return result, torch.autograd.grad(result.sin().abs().sum(), wanted)


@each_case
def test_gradients_are_torchs(torch_lib, subscripts, shapes):
    operands = tensors(torch_lib, shapes, torch.complex128)
    found, expected = (with_gradients(f, subscripts, operands) for f in (bp.einsum, torch.einsum))
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)


@each_case
def test_second_derivatives_and_forward_mode(subscripts, shapes):
    operands = [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in shapes]

    def function(*operands):
        return bp.einsum(subscripts, *operands)

    assert torch.autograd.gradcheck(function, operands, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)


def test_a_real_factor_beside_complex_operands():
    a, w = torch.randn(3, 4, dtype=torch.complex128), torch.randn(4, dtype=torch.float64)
    found = with_gradients(bp.einsum, "ij,j,kj", [a, w.requires_grad_(), a.conj()])
    expected = with_gradients(lambda _, a, w, b: a * w @ b.T, "", [a, w, a.conj()])
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)


def test_torch_func(torch_lib):
    a, b = (x.detach() for x in tensors(torch_lib, [(3, 5, 4), (4, 2)]))

    def transformed(einsum):
        def function(a, b):
            return einsum("ij,jk,ik->i", a, b, a[:, :2])

        jacobian = torch.func.vmap(torch.func.jacrev(function, 1), (1, None))
        return jacobian(a, b), torch.func.jacfwd(function)(a[:, 0], b)

    torch.testing.assert_close(transformed(bp.einsum), transformed(torch.einsum))


def test_autocast(torch_lib):
    a, b = tensors(torch_lib, [(3, 4), (4, 5)], torch.float32)
    with torch.autocast(a.device.type, torch.bfloat16):
        found, expected = (with_gradients(f, "ij,jk", [a, b]) for f in (bp.einsum, torch.einsum))
    torch.testing.assert_close(found, expected)


def test_out_would_lose_a_gradient():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(bp.UnsupportedError, match="with out has none"):
        bp.einsum("i,i->i", x, x, out=torch.empty(3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_graph_with_gradients(torch_lib, dynamic):
    torch.compiler.reset()
    subscripts = "fij,fj,fkj,kk->fik"
    compiled = torch.compile(bp.einsum, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for count in (7, 9)[: 1 + dynamic]:
        operands = tensors(torch_lib, [(count, 3, 4), (count, 4), (count, 5, 4), (5, 5)])
        with torch.compiler.set_stance("fail_on_recompile" if count == 9 else "default"):
            found = with_gradients(compiled, subscripts, operands)
        torch.testing.assert_close(found, with_gradients(torch.einsum, subscripts, operands))


def test_the_compiler_takes_a_plan_and_out(torch_lib):
    torch.compiler.reset()
    a, b = (x.detach() for x in tensors(torch_lib, [(3, 4), (4, 5)]))
    plan, out = bp.plan_einsum("ij,jk->ki", a, b), a.new_full((5, 5), torch.nan)

    @torch.compile(fullgraph=True, backend="inductor" if torch_lib.on_gpu else "aot_eager")
    def function(a, b):
        y = plan(a, b)
        return bp.einsum("ki,li->kl", y, y, out=out)

    assert function(a, b) is out
    torch.testing.assert_close(out, b.T @ a.T @ a @ b)


def test_flops_are_counted_as_torchs():
    from torch.utils.flop_counter import FlopCounterMode

    operands, counts = [torch.randn(x) for x in [(2, 3, 4), (2, 4), (2, 5, 4)]], []
    for einsum in bp.einsum, torch.einsum:
        with FlopCounterMode(display=False) as counter:
            einsum("fij,fj,fkj->fik", *operands)
        counts.append(counter.get_total_flops())
    assert counts == [2 * 2 * 3 * 4 * 5] * 2


@pytest.mark.parametrize(
    ("subscripts", "shapes", "is_gain"),
    [
        ("fij,fj,fkj->fik", [(99999, 4, 4), (99999, 4), (99999, 4, 4)], True),
        ("ij,ajb->aib", [(2, 2), (4096, 2, 2048)], True),
        ("ij,jk->ik", [(2048, 2048), (2048, 2048)], False),
        ("ij,jk->ik", [(4, 5), (4, 5)], False),
        ("ij,jk->ik", [(0, 5), (5, 4)], False),
        ("ij,ij->z", [(4, 5), (4, 5)], False),
    ],
)
def test_a_gain_is_expected_where_torch_does_more(subscripts, shapes, is_gain, patch_gpu):
    def takes(subscripts, operands):
        return blasplan_torch.policy.why_einsum_is_left(subscripts, operands) is None

    operands = [torch.empty(shape, dtype=torch.float64) for shape in shapes]
    assert not takes(subscripts, operands)
    model_gpu(patch_gpu)
    assert takes(subscripts, operands) is is_gain
    torch.compiler.reset()
    assert torch.compile(takes, fullgraph=True, backend="eager")(subscripts, operands) is is_gain
