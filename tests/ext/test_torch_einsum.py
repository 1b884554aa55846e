"""`einsum` under autograd, torch.func, autocast and the compiler."""

from functools import partial

import numpy as np
import opt_einsum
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


CHAIN = "bij,bjk,kl->bli"


def ours(x, y, z, alpha, beta, c, **options):
    return bp.einsum(CHAIN, x, bp.batched_adjoint(y), z, alpha=alpha, beta=beta, c=c, **options)


def torchs(x, y, z, alpha, beta, c):
    return alpha * torch.einsum(CHAIN, x, y.mH, z) + beta * c


def update_tensors(lib):
    return tensors(lib, [(9, 3, 4), (9, 5, 4), (5, 6), (), (), (6, 1)], torch.complex128)


@pytest.mark.parametrize("max_workspace", [None, 1500])
def test_an_update_has_gradients_in_every_mode(torch_lib, max_workspace):
    given = update_tensors(torch_lib)

    def derivatives(function):
        result, gradients = with_gradients(lambda _, *x: function(*x), "", given)
        plain = tuple(x.detach() for x in given)
        mapped = torch.func.vmap(function, (None,) * 3 + (0,) * 3)
        stacks = [torch.stack([x, 2 * x]) for x in plain[3:]]
        numbers = function(*given[:3], 2j, -0.5, given[5])
        tangent = torch.func.jvp(function, plain, plain)
        return result, gradients, mapped(*plain[:3], *stacks), tangent, numbers

    found = derivatives(partial(ours, max_workspace=max_workspace))
    torch.testing.assert_close(found, derivatives(torchs), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("max_workspace", [None, 1500])
def test_an_update_stays_in_the_graph(torch_lib, max_workspace):
    torch.compiler.reset()
    given, function = update_tensors(torch_lib), partial(ours, max_workspace=max_workspace)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for scalars in given[3:5], (2.0, -0.5), (3.0, 0.25):
        arguments = [*given[:3], *scalars, given[5]]
        found, expected = (f(*arguments) for f in (compiled, torchs))
        torch.testing.assert_close(found, expected)
        gradients = [
            torch.autograd.grad(x.abs().sum(), [*given[:3], given[5]]) for x in (found, expected)
        ]
        torch.testing.assert_close(*gradients)


def test_the_compiler_accumulates_by_a_plan():
    torch.compiler.reset()
    a, b, out = torch.randn(3, 4, 4)
    expected = out + 2 * a @ b + (a @ b.T).T
    plan = bp.plan_einsum("ij,jk", a, b, alpha=2, c=out, out=out)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def function(a, b, out):
        plan(a, b, c=out, out=out, max_workspace=1000)
        return out + bp.transpose(bp.tensordot(a, bp.transpose(b), 1), (1, 0))

    torch.testing.assert_close(function(a, b, out), expected)


def test_a_numpy_scalar_leaves_the_graph():
    torch.compiler.reset()
    x = torch.randn(3, 3)
    function = torch.compile(lambda x, n: bp.einsum("ij,jk", x + 1, x, alpha=n), backend="eager")
    torch.testing.assert_close(function(x, np.float64(2)), 2 * (x + 1) @ x)


def test_max_workspace_holds_under_autograd_and_the_compiler():
    torch.compiler.reset()
    x, function = torch.ones(30, 30, requires_grad=True), partial(bp.einsum, max_workspace=0)
    for each in function, torch.compile(function, fullgraph=True, backend="aot_eager"):
        with pytest.raises(bp.UnsupportedError, match="max_workspace"):
            each("ij,jk,kl", x, x, x)


def test_an_intermediate_past_the_bound_is_not_kept(monkeypatch):
    from torch.utils.flop_counter import FlopCounterMode

    def saved_and_flops(n):
        x, saved = torch.ones(n, n, requires_grad=True), []
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None)
        with hooks, FlopCounterMode(display=False) as counter:
            bp.einsum("ij,jk,kl", x, x, x)
        return len({y.data_ptr() for y in saved}), counter.get_total_flops()

    assert saved_and_flops(9) == (2, 4 * 9**3)
    monkeypatch.setattr("blasplan.frontend.contractions.EINSUM_BYTES", 100)
    assert saved_and_flops(13) == (1, 4 * 13**3)


def test_zeros_keep_their_rules_under_autograd():
    x, nans = torch.ones(3, 3, requires_grad=True), torch.full((3, 3), torch.nan)
    for beta in 0, torch.zeros(()):
        assert bp.einsum("ij,jk", x, x, c=nans, beta=beta).eq(3).all()
    assert bp.einsum("ij,jk", x, nans, alpha=0, c=x).eq(1).all()
    beta = torch.zeros((), requires_grad=True)
    assert torch.autograd.grad(bp.einsum("ij,jk", x, x, c=x, beta=beta).sum(), beta)[0] == 9


def test_an_update_keeps_the_type_and_its_range_under_autograd():
    x = torch.full((4, 64), 64, dtype=torch.float16, requires_grad=True)
    found = bp.einsum("ik,jk", x, x, alpha=2.0**-10, c=torch.ones(4, dtype=torch.float64))
    assert found.dtype is torch.float16 and found.eq(257).all()
    for arguments, error in ({"alpha": 1j}, TypeError), ({"c": torch.ones(2, 4, 4)}, ValueError):
        with pytest.raises(error):
            bp.einsum("ik,jk", x, x, **arguments)


def test_out_would_lose_the_gradient_or_the_tangent_of_c():
    x, out = torch.ones(3), torch.zeros(3)
    with pytest.raises(bp.UnsupportedError, match="with out has none"):
        bp.einsum("i,i->i", x, x, c=torch.ones(3, requires_grad=True), out=out)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(bp.UnsupportedError, match="none"):
        bp.einsum("i,i->i", x, x, c=torch.autograd.forward_ad.make_dual(x, x), out=out)
    assert not out.any()


def test_opt_einsum_has_gradients(torch_lib):
    operands = tensors(torch_lib, [(2, 3, 4), (4, 5), (3, 5, 6)])
    functions = partial(opt_einsum.contract, backend="blasplan"), torch.einsum
    torch.testing.assert_close(*[with_gradients(f, "abk,kc,bcd->da", operands) for f in functions])
