"""`enabled`: torch's products through blasplan, with torch's types, errors and gradients."""

import logging
import operator
import re
import threading

import numpy as np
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
    "addmm": (torch.addmm, (2,), (4, 5), (5, 2)),
    "addmm of a matrix": (lambda c, a, b: c.addmm(a, b, alpha=-1), (4, 2), (4, 5), (5, 2)),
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
    "tensordot by keyword": (lambda a, b: torch.tensordot(a=a, b=b, dims=1), (3, 4), (4, 2)),
    "tensordot of NumPy's axes": (
        lambda a, b: torch.tensordot(a, b, [[*np.arange(2)], [*np.arange(2)]]),
        (3, 4, 5),
        (3, 4, 2),
    ),
    "tensordot of axes in a tensor": (
        lambda a, b: torch.tensordot(a, b, torch.tensor([[0], [1]])),
        (3, 4),
        (2, 3),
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
        lambda: torch.addmm(ones(4), ones(2, 3), ones(3, 5)),
        lambda: torch.addmm(ones(1, 2, 5), ones(2, 3), ones(3, 5)),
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


def rows_of(context):
    return [re.split("  +", line) for line in blasplan_torch.report(context).splitlines()[1:]]


@pytest.mark.parametrize(
    "call, function, words",
    [
        (lambda x: x.to(torch.int8) @ x.to(torch.int8), "matmul", "not a floating"),
        (lambda x: x.to_sparse() @ x, "matmul", "sparse"),
        (lambda x: torch.mm(x, x, out=torch.empty(0)), "mm", "has out"),
        (lambda x: torch.mm(x, mat2=x), "mm", "by keyword"),
        (lambda x: torch.func.jvp(lambda y: y @ x, (x,), (x,))[1], "matmul", "a transform"),
        (lambda x: torch.addmm(x, x, x, alpha=0), "addmm", "alpha is zero"),
        (lambda x: x.clone().addmm_(x, x), "addmm_", "in place"),
        (lambda x: torch.einsum("ii", x), "einsum", "one operand"),
        (lambda x: torch.cdist(x, x), "cdist", "inside torch"),
        (lambda x: torch.linalg.multi_dot([x, x, x]), "multi_dot", "inside torch"),
        (lambda x: x.mv(x[0]), "mv", "does not take"),
    ],
)
def test_the_rest_is_left_to_torch_with_a_reason(taking, call, function, words):
    x = torch.arange(9.0).view(3, 3)
    with products() as calls, enabled() as context:
        found = call(x)
    torch.testing.assert_close(found, call(x))
    assert calls == []
    ((name, count, operands, runs_in, why),) = rows_of(context)
    assert (name, count, runs_in) == (function, "1", "torch")
    assert "[3,3]" in operands and words in why


def test_the_report_counts_and_the_log_speaks_once(modelled, caplog):
    tiny, square = ones(100_000, 3, 3), ones(23, 23, dtype=torch.float64, requires_grad=True)
    with caplog.at_level(logging.INFO, "blasplan"), enabled() as context:
        assert "No product was seen" in blasplan_torch.report(context)
        torch.bmm(tiny, tiny)
        (square @ square @ square).sum().backward()
    operands, why = "float64[23,23], float64[23,23]", "the cost model expects no gain"
    left, taken, backward = rows_of(context)
    assert left == ["matmul", "2", operands, "torch", why]
    assert taken[:4] == ["bmm", "1", "float32[100000,3,3], float32[100000,3,3]", "blasplan"]
    assert backward[:3] == ["backward", "1", "torch"]
    assert caplog.messages.count(f"left matmul({operands}) to torch: {why}") == 1
    assert not any("left bmm" in message for message in caplog.messages)


def test_the_report_is_bounded():
    with enabled() as context:
        for length in range(1100):
            torch.dot(ones(length), ones(length))
    rows = rows_of(context)
    assert len(rows) == 1025 and rows[0][:3] == ["dot", "76", "other shapes"]


def test_the_compiler_logs_what_it_leaves(caplog):
    with caplog.at_level(logging.INFO, "blasplan"), enabled():
        function = compiled(lambda x: torch.tensordot(x, x, ([0], [1])), dynamic=True)
        function(ones(3, 3))
        with torch.compiler.set_stance("fail_on_recompile"):
            ones(2, 2) @ ones(2, 2)
            assert function(ones(4, 4)).eq(4).all()
    assert "left tensordot to torch while compiling: it is not on a GPU" in caplog.messages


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
