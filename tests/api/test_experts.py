"""`experts` on NumPy, CuPy and torch, without gradients."""

import numpy as np
import pytest

import blasplan as bp
from blasplan.operands.libraries import element_strides

from ..backends import backend
from ..expert_problems import LAYERS, Layer

SMALL = 11, 3, 4, 16, 8, 24


@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_a_layer(lib, case):
    layer = Layer(*case)
    layer.check(lib.host(layer.run(*layer.arrays(lib))))


@pytest.mark.parametrize("dtype", [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)])
def test_ids_of_any_integer_type(lib, dtype):
    layer = Layer(SMALL, "bfloat16", ids=dtype)
    layer.check(lib.host(layer.run(*layer.arrays(lib))))


@pytest.mark.parametrize("axis", range(len(SMALL)), ids=["T", "k", "G", "K", "H", "N"])
def test_an_empty_axis(lib, axis):
    layer = Layer((*SMALL[:axis], 0, *SMALL[axis + 1 :]), "bfloat16")
    layer.check(lib.host(layer.run(*layer.arrays(lib))))


def test_weights_that_are_stored_transposed(lib):
    layer = Layer(SMALL, "bfloat16")
    x, _, _, ids, weights = layer.arrays(lib)
    wrapped = [bp.batched_transpose(lib.array(w.swapaxes(1, 2))) for w in layer.matrices]
    layer.check(lib.host(layer.run(x, *wrapped, ids, weights)))


def test_a_token_without_experts_is_not_read(lib):
    layer = Layer(SMALL, "bfloat16")
    layer.ids[4], layer.is_expert[4], layer.x[4] = -1, False, np.nan
    layer.check(lib.host(layer.run(*layer.arrays(lib))))


def test_a_graph_follows_new_ids(gpu):
    layer, results = Layer((700, 8, 16, 64, 32, 64), "bfloat16"), []
    arrays = layer.arrays(gpu)
    layer.run(*arrays)
    gpu.synchronize()
    replay = gpu.capture(gpu.stream(), lambda: results.append(layer.run(*arrays)))
    for name in "ids", "weights", "is_expert":
        setattr(layer, name, getattr(layer, name)[::-1])
    arrays[3][...], arrays[4][...] = layer.arrays(gpu)[3:]
    gpu.synchronize()
    replay()
    gpu.synchronize()
    layer.check(gpu.host(results[0]))


@pytest.mark.parametrize(
    ("position", "change", "error", "match"),
    [
        (0, lambda x: x[None], ValueError, r"x has \(1, 11, 16\) for \(T, K\)"),
        (0, lambda x: x[1:], ValueError, r"x has \(10, 16\).*ids has \(11, 3\)"),
        (0, lambda x: x.astype("int8"), TypeError, "x is int8, but must be one of float16"),
        (1, lambda w: w[:, :8], ValueError, r"w_in has \(4, 8, 16\) for \(G, 2H, K\)"),
        (1, lambda w: w.tolist(), TypeError, "w_in is a list"),
        (2, lambda w: w[1:], ValueError, r"w_out has \(3, 24, 8\) for \(G, N, H\)"),
        (3, lambda ids: ids.astype("float32"), TypeError, "ids is float32, but must be one of"),
        (3, lambda ids: ids > 0, TypeError, "ids is bool"),
        (3, lambda ids: ids.tolist(), TypeError, "ids is a list"),
        (4, lambda w: w[:, :1], ValueError, r"weights has \(11, 1\) for \(T, k\)"),
        (4, lambda w: None, TypeError, "weights is a NoneType"),
    ],
)
def test_a_mistake_is_named(position, change, error, match):
    layer = Layer(SMALL, "float32")
    arrays = list(layer.arrays(backend("numpy")))
    arrays[position] = change(arrays[position])
    with pytest.raises(error, match=match):
        layer.run(*arrays)


@pytest.mark.parametrize("position", range(1, 5))
@pytest.mark.parametrize("is_host", [False, True])
def test_arrays_of_two_libraries(torch_lib, position, is_host):
    layer, name = Layer(SMALL, "float32"), ["w_in", "w_out", "ids", "weights"][position - 1]
    arrays, others = [list(layer.arrays(x)) for x in (backend("numpy"), torch_lib)][
        :: 1 - 2 * is_host
    ]
    arrays[position] = others[position]
    with pytest.raises(TypeError, match=f"{name} is a .*, but x is a "):
        layer.run(*arrays)


def test_arrays_on_two_devices(torch_gpu):
    layer = Layer(SMALL, "bfloat16")
    *rest, ids, weights = layer.arrays(torch_gpu)
    with pytest.raises(ValueError, match="ids is on cpu, but x is on cuda:0"):
        layer.run(*rest, ids.cpu(), weights)


@pytest.mark.parametrize(("count", "tokens"), [(8193, 1), (1, 1 << 30)])
def test_a_size_past_a_limit(count, tokens):
    shapes = (tokens, 1), (count, 2, 1), (count, 1, 1), (tokens, 2), (tokens, 2)
    arrays = [np.broadcast_to(x, y) for x, y in zip((1.0, 1.0, 1.0, 0, 1.0), shapes, strict=True)]
    with pytest.raises(bp.UnsupportedError, match="the limits are 8192 and 2147483647"):
        bp.experts(*arrays, activation="silu")


def test_the_options_reach_the_products():
    arrays = Layer(SMALL, "float32").arrays(backend("numpy"))
    with pytest.raises(ValueError, match="compute is 'fastest'"):
        bp.experts(*arrays, activation="silu", compute="fastest")
    with pytest.raises(ValueError, match="activation is 'tanh'"):
        bp.experts(*arrays, activation="tanh")


def test_another_library_is_served_unless_it_must_record_the_call():
    class Tracked(np.ndarray):
        is_tracked = False

    bp.register_array_library(
        Tracked,
        view=lambda x: bp.ArrayView(x.ctypes.data, x.shape, element_strides(x), x.dtype, "cpu"),
        empty=lambda like, shape, dtype, stream: np.empty(shape, dtype).view(Tracked),
        interceptor=bp.Interceptor(lambda x: x.is_tracked, bool, None, None),
    )
    layer = Layer(SMALL, "float32")
    arrays = [x.view(Tracked) for x in layer.arrays(backend("numpy"))]
    layer.check(np.asarray(layer.run(*arrays)))
    arrays[4].is_tracked = True
    with pytest.raises(bp.UnsupportedError, match="cannot record experts"):
        layer.run(*arrays)
