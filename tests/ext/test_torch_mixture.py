"""`bp.experts` under autograd, autocast, `torch.func` and the compiler."""

import numpy as np
import pytest

import blasplan as bp
from blasplan.arrays import routing
from blasplan.kernels.host.memory import Memory

from .. import reference as ref
from ..backends import backend
from ..expert_problems import Layer
from ..torch_helpers import compiled, operators_in, torch

SMALL = 11, 3, 4, 16, 8, 24
TRAINED = 0, 1, 2, 4  # the positions of x, of the two matrices and of the routing weights


def check(lib, layer, function, trained=TRAINED):
    arrays = [
        x.clone().requires_grad_() if i in trained else x for i, x in enumerate(layer.arrays(lib))
    ]
    y = function(*arrays)
    layer.check(lib.host(y))
    grad = ref.random(np.random.default_rng(0), y.shape, layer.dtype)
    y.backward(lib.array(grad))
    layer.check_gradients(
        [lib.host(arrays[i].grad) if i in trained else None for i in TRAINED], grad
    )


@pytest.mark.parametrize("trained", [TRAINED, (0,), (2,), (4,)], ids=str)
@pytest.mark.parametrize("case", [("float64", "gelu", False), ("bfloat16",)], ids=str)
def test_gradients(torch_lib, case, trained):
    layer = Layer(SMALL, *case)
    check(torch_lib, layer, layer.run, trained)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_routing_weights_of_any_floating_type(dtype):
    layer = Layer(SMALL, "float32")
    layer.weights = layer.weights.astype(ref.np_dtype(dtype))
    check(backend("torch-cpu"), layer, layer.run)


@pytest.mark.parametrize("axis", range(6), ids=["T", "k", "G", "K", "H", "N"])
def test_gradients_with_an_empty_axis(torch_lib, axis, monkeypatch):
    def array(memory, view, shape, original=Memory.array):
        """An empty tensor's pointer is null, for which NumPy would make memory of its own."""
        assert memory.pointers[view.slot] or 0 in shape
        return original(memory, view, shape)

    monkeypatch.setattr(Memory, "array", array)
    layer = Layer((*SMALL[:axis], 0, *SMALL[axis + 1 :]), "bfloat16")
    check(torch_lib, layer, layer.run)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_through_quantized_experts(torch_lib, is_compiled):
    layer = Layer((23, 2, 4, 128, 128, 64), "bfloat16", scheme="Q4_0")
    check(torch_lib, layer, compiled(layer.run) if is_compiled else layer.run, (0, 4))


def test_second_derivatives_and_forward_mode():
    layer = Layer((4, 2, 3, 3, 2, 2), "float64")
    layer.weights = np.nan_to_num(layer.weights)
    arrays = [
        x.clone().requires_grad_(x.is_floating_point()) for x in layer.arrays(backend("torch-cpu"))
    ]
    assert torch.autograd.gradcheck(
        layer.run, arrays, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(layer.run, arrays, fast_mode=True)


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_vmap_of_grad(wrap):
    layer, lib = Layer(SMALL, "float64"), backend("torch-cpu")
    x, w_in, w_out, ids, weights = layer.arrays(lib)
    grad = torch.func.grad(lambda *arrays: layer.run(*arrays).sum(), TRAINED)
    both = [torch.stack([each, each.flip(0)]) for each in (x, ids, weights)]
    found = wrap(torch.vmap(lambda x, *rest: grad(x, w_in, w_out, *rest)))(*both)
    ones = np.ones((11, 24))
    layer.check_gradients([lib.host(each[0]) for each in found], ones)
    layer.check_gradients([lib.host(x[1].flip(0) if x.ndim == 3 else x[1]) for x in found], ones)


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_autocast(torch_lib, wrap):
    layer = Layer(SMALL, "bfloat16")

    def function(x, w_in, w_out, *rest):
        with torch.autocast(x.device.type, torch.bfloat16):
            return layer.run(x.float(), w_in.float(), w_out.float(), *rest)

    check(torch_lib, layer, wrap(function))
    layer.check(torch_lib.host(wrap(function)(*layer.arrays(torch_lib))))


def test_inference_compiles_to_four_operators(torch_lib):
    layer, names = Layer(SMALL, "bfloat16"), ("route", "matmul", "matmul", "weighted_sum")
    found = operators_in(layer.run, *layer.arrays(torch_lib))
    assert found == [f"blasplan.{name}.default" for name in names]


def test_one_graph_serves_every_length(torch_lib):
    function = compiled(lambda *arrays: bp.experts(*arrays, activation="silu"), dynamic=True)
    for tokens in 11, 5, 30:
        with torch.compiler.set_stance("default" if tokens == 11 else "fail_on_recompile"):
            layer = Layer((tokens, *SMALL[1:]), "bfloat16")
            x, w_in, w_out, ids, weights = (each.clone() for each in layer.arrays(torch_lib))
            layer.check(torch_lib.host(function(x, w_in, w_out, ids, weights)))


def test_inductor(torch_lib, uncached):
    layer = Layer(SMALL, "bfloat16")
    check(torch_lib, layer, compiled(layer.run, "inductor"))


def test_a_mistake_is_named_under_the_compiler():
    layer = Layer(SMALL, "float32")
    x, *rest = layer.arrays(backend("torch-cpu"))
    with pytest.raises(ValueError, match=r"x has \(10, 16\)"):
        compiled(layer.run, fullgraph=False)(x[1:], *rest)


def test_a_sum_that_starts_before_the_sort_has_ended(torch_gpu):
    """Behind a slow kernel the two overlap, while the last turn's places are still in memory."""
    x, ids = torch.randn(8, 2048, device="cuda"), torch.rand(20, 4, 2, device="cuda").argsort(1)
    for turn in ids:
        torch.cuda._sleep(1_000_000)
        found = routing.sum_rows(x, routing.route(turn, 4).places)
        places = turn.flatten().argsort(stable=True).argsort().view(4, 2)
        assert torch.equal(found, x[places].sum(1))
