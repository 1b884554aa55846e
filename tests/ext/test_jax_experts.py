"""`bp.experts` on JAX's arrays: eagerly, compiled, differentiated and mapped."""

import numpy as np
import pytest

from .. import reference as ref
from ..backends import backend
from ..expert_problems import LAYERS, Layer

jax = pytest.importorskip("jax", reason="JAX is not installed")
SMALL = 11, 3, 4, 16, 8, 24
EMPTY = [((*SMALL[:axis], 0, *SMALL[axis + 1 :]), "bfloat16") for axis in range(3)]


@pytest.mark.parametrize("case", [*LAYERS, *EMPTY, ((700, 8, 16, 64, 32, 64), "bfloat16")], ids=str)
def test_eagerly_and_compiled(jax_lib, case):
    layer = Layer(*case, ids="int32")
    for function in layer.run, jax.jit(layer.run):
        found = function(*layer.arrays(jax_lib))
        assert found.devices() == {jax_lib.place}
        layer.check(np.asarray(found))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "uint64"])
def test_ids_of_any_integer_type(jax_lib, dtype):
    layer = Layer(SMALL, "bfloat16", ids=dtype)
    with jax.enable_x64("64" in dtype):
        layer.check(np.asarray(layer.run(*layer.arrays(jax_lib))))


@pytest.mark.parametrize("position", [0, 2, 4])
def test_numpy_arrays_are_constants(jax_lib, position):
    """Their int64 ids keep their high bits, though JAX has no such type."""
    layer = Layer(SMALL, "bfloat16")
    arrays = layer.arrays(backend("numpy"))
    function = jax.jit(lambda x: layer.run(*arrays[:position], x, *arrays[position + 1 :]))
    layer.check(np.asarray(function(arrays[position])))


@pytest.mark.parametrize("case", [(SMALL, "bfloat16"), LAYERS[3], *EMPTY[:2]], ids=str)
def test_gradients(jax_lib, case):
    layer = Layer(*case, ids="int32")
    *arrays, ids, weights = layer.arrays(jax_lib)
    grad = ref.random(np.random.default_rng(0), (case[0][0], case[0][-1]), layer.dtype)

    @jax.jit
    def backward(*arrays):
        return jax.vjp(lambda *x: layer.run(*x[:3], ids, x[3]), *arrays)[1](jax_lib.array(grad))

    layer.check_gradients(list(map(np.asarray, backward(*arrays, weights))), grad)


def test_vmap(jax_lib):
    layer = Layer(SMALL, "bfloat16", ids="int32")
    x, w_in, w_out, ids, weights = layer.arrays(jax_lib)
    both = [jax.numpy.stack([each, each[::-1]]) for each in (x, ids, weights)]
    found = np.asarray(jax.vmap(lambda x, *rest: layer.run(x, w_in, w_out, *rest))(*both))
    layer.check(found[0])
    layer.check(found[1, ::-1])
