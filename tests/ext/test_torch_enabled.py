"""`enabled`: torch's products through blasplan, with torch's types, errors and gradients."""

import operator
import threading

import pytest

from ..torch_helpers import compiled, operators_in, torch
from .small_models import assert_close, blasplan_torch, products

enabled, F = blasplan_torch.enabled, torch.nn.functional
BATCH = (3, 4, 5), (3, 5, 2)
CALLS = {
    "matmul": (torch.matmul, (2, 1, 4, 5), (3, 5, 2)),
    "@": (operator.matmul, (5,), (3, 5, 2)),
    "method": (lambda a, b: a.matmul(b.mT), (4, 5), (2, 5)),
    "mm": (torch.mm, (4, 5), (5, 2)),
    "bmm": (lambda a, b: a.bmm(b), *BATCH),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c, a, b, beta=0.5, alpha=2), (4, 1), *BATCH),
    "linear": (F.linear, (2, 3, 5), (4, 5), (4,)),
    "linear by keyword": (lambda x, w, b: F.linear(x, w, bias=b), (3, 5), (4, 5), (4,)),
    "einsum": (lambda *x: torch.einsum("fij,fj,fkj->fik", *x), (3, 4, 5), (3, 5), (3, 2, 5)),
    "tensordot": (torch.tensordot, (3, 4, 5), (4, 5, 2)),
    "tensordot of no axis": (lambda a, b: torch.tensordot(a, b, 0), (3, 4), (5,)),
    "tensordot of axes": (
        lambda a, b: torch.tensordot(a, b, ([-1, 0], [1, 2])),
        (3, 4, 5),
        (2, 5, 3),
    ),
    "tensordot that broadcasts": (lambda a, b: torch.tensordot(a, b, 1), (3, 1), (4, 2)),
    "einsum of a list": (lambda *x: torch.einsum("...ij,...jk", x), *BATCH),
}


def random(shapes, device="cpu", dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(x, device=device, dtype=dtype, requires_grad=True) for x in shapes]


def with_gradients(y, inputs):
    return dict(enumerate([y, *torch.autograd.grad(y.sin().abs().sum(), inputs)]))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_results_and_gradients(device, name, dtype):
    function, *shapes = CALLS[name]
    inputs = random(shapes, device, dtype)
    with products() as calls, enabled():
        y = function(*inputs)
    assert calls
    assert_close(with_gradients(y, inputs), with_gradients(function(*inputs), inputs), 1e-12)


@pytest.mark.parametrize("name", CALLS)
def test_autocast_gives_torchs_type(device, name):
    function, *shapes = CALLS[name]
    inputs = random(shapes, device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        expected = function(*inputs)
        with enabled():
            found = function(*inputs)
    assert found.dtype == expected.dtype
    assert_close({"y": found}, {"y": expected}, 2**-6)


ones = torch.ones


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ones(2, 3) @ ones(4, 5),
        lambda: ones(2, 3) @ ones(3, 5).double(),
        lambda: ones(2, 3) @ 2,
        lambda: ones(()) @ ones(3),
        lambda: torch.mm(ones(1, 2, 3), ones(3, 5)),
        lambda: torch.bmm(ones(1, 2, 3), ones(4, 3, 5)),
        lambda: torch.baddbmm(ones(7), ones(1, 2, 3), ones(1, 3, 5)),
        lambda: torch.baddbmm(ones(5).double(), ones(1, 2, 3), ones(1, 3, 5)),
        lambda: F.linear(ones(2, 3), ones(5, 3), ones(4)),
        lambda: F.linear(ones(2, 3), ones(2, 5, 3)),
        lambda: torch.tensordot(ones(2, 3), ones(4, 5), 1),
        lambda: torch.tensordot(ones(2, 3), ones(3, 5), 3),
        lambda: torch.tensordot(ones(3, 3), ones(3, 3), ([0, -2], [0, 1])),
        lambda: torch.tensordot(ones(3, 3), ones(3, 3), ([2], [0])),
        lambda: torch.tensordot(ones(3, 3), ones(3, 3), ([0, 1], [0])),
        lambda: torch.tensordot(ones(2, 3), ones(3, 5).double(), 1),
        lambda: torch.einsum("ij,jk->iz", ones(2, 3), ones(3, 5)),
        lambda: torch.einsum("ij,jk->ik", ones(2, 3), ones(4, 5)),
    ],
)
def test_errors_are_torchs(taking, mistake):
    with pytest.raises((IndexError, RuntimeError, TypeError)) as expected:
        mistake()
    with enabled(), pytest.raises(expected.type) as found:
        mistake()
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.to(torch.int8) @ x.to(torch.int8),
        lambda x: x.to_sparse() @ x,
        lambda x: torch.mm(x, x, out=torch.empty(0)),
        lambda x: torch.func.jvp(lambda y: y @ x, (x,), (x,))[1],
    ],
)
def test_the_rest_is_left_to_torch(taking, call):
    x = torch.arange(9.0).view(3, 3)
    with products() as calls, enabled():
        found = call(x)
    torch.testing.assert_close(found, call(x))
    assert calls == []


def test_it_ends_with_its_block_and_stays_in_its_thread(taking):
    x = ones(2, 2)
    with products() as calls:
        with enabled(), enabled():
            thread = threading.Thread(target=torch.mm, args=(x, x))
            thread.start()
            thread.join()
            torch.mm(x, x)
        torch.mm(x, x)
    assert len(calls) == 1


def test_a_checkpoint_may_be_recomputed_outside(taking):
    from torch.utils.checkpoint import checkpoint

    inputs = random([(2, 3, 5), (4, 5), (4,)])
    with enabled():
        y = checkpoint(F.linear, *inputs, use_reentrant=False)
    assert_close(with_gradients(y, inputs), with_gradients(F.linear(*inputs), inputs), 1e-12)


def test_compile(device):
    inputs = random(BATCH, device)
    with enabled():
        y = compiled(lambda a, b: a @ b)(*inputs)
        assert operators_in(lambda a, b: a @ b, *[x.detach() for x in inputs])
    assert_close(with_gradients(y, inputs), with_gradients(torch.bmm(*inputs), inputs), 1e-12)


def test_the_planner_chooses(torch_lib):
    device = "cuda" if torch_lib.on_gpu else "cpu"
    tiny, square = ones(100_000, 3, 3, device=device), ones(256, 256, device=device).double()
    with products() as calls, enabled():
        assert (tiny @ tiny).eq(3).all() and (square @ square).eq(256).all()
    assert len(calls) == torch_lib.on_gpu
