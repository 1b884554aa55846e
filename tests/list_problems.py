"""Random lists of products in awkward layouts, with guard bytes around every matrix."""

import numpy as np

import blasplan as bp

from . import reference as ref
from .backends import NumPy
from .layouts import Placed, dense_strides, place

DTYPES = "float16", "bfloat16", "float32", "float64", "complex64", "complex128"
EDGES = 0, 1, 2, 7, 8, 15, 16, 17, 31, 33, 63, 64, 65, 127, 128, 129, 200
WRAPPERS = {"N": lambda x: x, "T": bp.transpose, "C": bp.adjoint}


def _operand(lib, rng, draw, shape, dtype, flag, layout, may_repeat):
    """It as a call takes it, its memory, and its values."""
    values = ref.random(rng, shape if flag == "N" else shape[::-1], dtype)
    if layout == "any":
        placed = place(draw, lib, values, written=not may_repeat, tidy=0.3)
    else:
        pads = [0, -values.shape[1] % 8 * (layout == "aligned")]
        placed = Placed(lib, values, dense_strides(values.shape, pads=pads))
    values = placed.values if flag == "N" else placed.values.T
    return WRAPPERS[flag](placed.array), placed, values.conj() if flag == "C" else values


def check_list(lib, draw, dtype, shapes, layout="any", flags=("NT", "NT"), has_c=False):
    """`layout` is "any", "dense", or "aligned" for padded rows. `flags` has the wrappers from which
    those of `a` and of `b` are drawn. It gives the plan."""
    rng, entries = np.random.default_rng(draw.getrandbits(32)), []
    for m, n, k in shapes:
        repeats = draw.random() < 0.5  # only one may, or a sum's terms would not be random
        a = _operand(lib, rng, draw, (m, k), dtype, draw.choice(flags[0]), layout, repeats)
        b = _operand(lib, rng, draw, (k, n), dtype, draw.choice(flags[1]), layout, not repeats)
        poison = NumPy().poisoned((m, n), dtype)
        out = Placed(lib, poison, dense_strides((m, n), pads=[0, -n % 8 * (layout == "aligned")]))
        out = place(draw, lib, poison, written=True) if layout == "any" else out
        c = place(draw, lib, ref.random(rng, draw.choice([(m, n), (m, n), (n,), (m, 1)]), dtype))
        entries.append((a, b, out, c))
    a, b, out, c = zip(*entries, strict=True)
    alpha, beta = (0.5 - 2j, 0.25j) if "complex" in dtype else (-1.5, 0.25)
    arguments = {"out": [x.array for x in out], "alpha": alpha}
    arguments |= {"c": [x.array for x in c], "beta": beta} if has_c else {}
    left, right = [x[0] for x in a], [x[0] for x in b]
    results = bp.grouped_matmul(left, right, **arguments)
    assert all(x is y.array for x, y in zip(results, out, strict=True))
    mode = "f64" if dtype in ("float64", "complex128") else "f32"
    for (_, x, x_values), (_, y, y_values), found, term in entries:
        plus = beta * ref.wide(term.values) * has_c
        ref.assert_product(found.read(), alpha * ref.wide(x_values), y_values, plus=plus, mode=mode)
        for placed in x, y, term:
            placed.assert_untouched()
    return bp.plan_grouped_matmul(left, right, **arguments)


def edge_shapes(draw, count):
    return [[draw.choice(EDGES) for _ in "mnk"] for _ in range(count)]
