"""Random products under JAX's transformations, beside the same formula in jax.numpy."""

import functools

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref

jax = pytest.importorskip("jax", reason="JAX is not installed")
jnp = jax.numpy

ACTIVATIONS = {
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "gelu_erf": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}
WRAPPERS = {
    "N": lambda x: x,
    "T": bp.batched_transpose,
    "C": bp.batched_adjoint,
    "R": lambda x: bp.batched_transpose(bp.batched_adjoint(x)),
    "view": lambda x: x.mT,
}
KINDS = "batch", "vector", "complex", "M", "N", "K", "gather"
SEEDS = 3


def formula(a, b, *, c=None, bias=None, alpha=1, beta=1, offsets=None, a_index=None, **options):
    a = a if a_index is None else a[a_index]
    is_owned = True
    if offsets is None:
        z = a @ b
    else:
        length = a.shape[0] if b.ndim == 3 else b.shape[1] if a.ndim == 3 else b.shape[0]
        group = (jnp.arange(length) >= offsets[:, None]).sum(0)
        member = (group == jnp.arange(len(offsets))[:, None]).astype(float)
        spec = {(2, 3): "gt,tk,gkn->tn", (3, 2): "gt,gmk,kt->mt", (2, 2): "gt,mt,tn->gmn"}
        z = jnp.einsum(spec[a.ndim, b.ndim], member, a, b)
        if z.ndim == 2:
            member = member[:, :, None] if b.ndim == 3 else member[:, None]
            is_owned = member.any(0)
            bias = bias if bias is None or bias.ndim < 3 else (member * bias).sum(0)
    z = alpha * z + (0 if c is None else beta * c) + (0 if bias is None else bias)
    z = jnp.where(is_owned, z, 0)
    function = ACTIVATIONS.get(options.get("activation"), lambda x: x)
    if options.get("gated"):
        gate, up = jnp.split(z, 2, -1)
        return function(gate) * up
    return function(z)


class Case:
    """`arrays` have derivatives, `indices` are integers, and `fixed` are constants."""

    def __init__(self, kind, seed):
        self.rng = rng = np.random.default_rng([KINDS.index(kind), seed])
        self.types = ["float64", "complex128", "complex128"] if kind == "complex" else ["float64"]
        m, k, n, groups = *rng.integers(2, 7, 2), 2 * rng.integers(1, 4), 3
        self.indices, self.fixed = {}, {}
        a, b = {
            "M": ((m, k), (groups, k, n)),
            "N": ((groups, m, k), (k, n)),
            "K": ((m, k), (k, n)),
            "gather": ((m, k), (*self.part_of((2,)), k, n)),
        }.get(kind) or ((*self.part_of((2, 3)), m, k), (*self.part_of((2, 3)), k, n))
        if kind == "vector":
            a, b = [((k,), b), (a, (k,)), ((k,), (k,))][seed % 3]
        rows = a
        if kind == "gather" or (kind in "MK" and self.chance()):
            self.indices["a_index"], rows = rng.integers(0, m, m + 3), (m + 3, k)
        shape = (np.zeros(rows) @ np.zeros(b)).shape
        if kind in "MNK":
            length = {"M": rows[0], "N": n, "K": k}[kind]
            self.indices["offsets"] = np.sort(rng.integers(0, length + 1, groups))
            shape = (groups, *shape) if kind == "K" else shape[1:]
        self.flags = [rng.choice(list(WRAPPERS)) if len(x) > 1 else "N" for x in (a, b)]
        self.arrays = {"a": self.stored(a, self.flags[0]), "b": self.stored(b, self.flags[1])}
        self.types = [np.result_type(*self.arrays.values()).name, "float64"]
        for name in "c", "bias", "alpha":
            if self.chance():
                self.arrays[name] = self.random(self.part_of(shape))
        if kind in "MN" and self.chance():
            self.arrays["bias"] = self.random((groups, 1, n) if kind == "M" else (groups, m, 1))
        if "alpha" not in self.arrays and self.chance():
            self.fixed["alpha"] = 0.75 + 0.5j if "complex" in self.types[0] else 0.75
        if "c" in self.arrays and self.chance():
            self.arrays["beta"] = self.random(())
        elif "c" in self.arrays:
            self.fixed["beta"] = -1.5
        if kind != "complex" and self.chance():
            self.fixed["activation"] = str(rng.choice(list(ACTIVATIONS)))
            self.fixed["gated"] = len(b) > 1 and self.chance()

    def chance(self):
        return bool(self.rng.integers(2))

    def part_of(self, shape):
        """A shape that broadcasts to it."""
        kept = shape[self.rng.integers(len(shape) + 1) :] if self.chance() else shape
        return tuple(extent if self.rng.integers(4) else 1 for extent in kept)

    def random(self, shape):
        return ref.random(self.rng, shape, str(self.rng.choice(self.types)))

    def stored(self, shape, flag):
        return self.random(shape if flag in ("N", "R") else (*shape[:-2], shape[-1], shape[-2]))

    def like(self, x, *batch):
        if x.dtype.kind == "i":
            return np.sort(self.rng.choice(x, (*batch, *x.shape)))
        return ref.random(self.rng, (*batch, *x.shape), x.dtype.name)

    def ours(self, arrays, indices):
        a, b = [WRAPPERS[flag](arrays[name]) for name, flag in zip("ab", self.flags, strict=True)]
        others = {name: x for name, x in arrays.items() if name not in ("a", "b")}
        return bp.matmul(a, b, **others, **indices, **self.fixed)

    def theirs(self, arrays, indices):
        arrays = dict(arrays)
        for name, flag in zip("ab", self.flags, strict=True):
            x = arrays[name] if flag in ("N", "R") else arrays[name].mT
            arrays[name] = x.conj() if flag in ("C", "R") else x
        return formula(**arrays, **indices, **self.fixed)


def compare(lib, transform, case, *arguments):
    def run(function, device):
        hasty = {"xla_backend_optimization_level": 0}
        with jax.enable_x64(), jax.default_device(device):
            return jax.jit(functools.partial(transform, function), compiler_options=hasty)(
                *arguments
            )

    found, expected = run(case.ours, lib.place), run(case.theirs, jax.devices("cpu")[0])
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, x), y in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        assert x.dtype == y.dtype
        ref.assert_within(np.asarray(x), np.asarray(y), 1e-11, jax.tree_util.keystr(path))


def first_order(function, arrays, indices, tangents):
    def of_arrays(arrays):
        return function(arrays, indices)

    result, backward = jax.vjp(of_arrays, arrays)
    _, forward = jax.jvp(of_arrays, (arrays,), (tangents,))
    return {"result": result, "forward": forward, "backward": backward(jnp.cos(forward))}


def second_order(function, arrays, indices, tangents):
    def slope(arrays):
        gradient = jax.grad(lambda x: jnp.sin(function(x, indices).real).sum())(arrays)
        return sum(
            jax.tree.leaves(jax.tree.map(lambda x, y: (x * y).real.sum(), gradient, tangents))
        )

    return jax.grad(slope)(arrays)


def seeds(lib, on_host):
    """The rules are the same on a GPU, where each case compiles kernels."""
    return range(1 if lib.on_gpu else on_host)


@pytest.mark.parametrize("kind", KINDS)
def test_derivatives(jax_lib, kind):
    for seed in seeds(jax_lib, SEEDS):
        case = Case(kind, seed)
        tangents = jax.tree.map(case.like, case.arrays)
        compare(jax_lib, first_order, case, case.arrays, case.indices, tangents)


@pytest.mark.parametrize("_jax_backend", ["jax-cpu"], indirect=True)
@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives(jax_lib, kind):
    for seed in range(SEEDS // 3):
        case = Case(kind, 100 + seed)
        tangents = jax.tree.map(case.like, case.arrays)
        compare(jax_lib, second_order, case, case.arrays, case.indices, tangents)


@pytest.mark.parametrize("_jax_backend", ["jax-cpu"], indirect=True)
def test_a_jacobian_through_a_scan_with_recomputation(jax_lib):
    def transform(function, arrays, indices):
        @jax.checkpoint
        def step(a, _):
            return a * function(arrays | {"a": a}, indices).mean(), None

        return jax.jacrev(lambda a: jax.lax.scan(step, a, length=2)[0])(arrays["a"])

    case = Case("gather", 0)
    compare(jax_lib, transform, case, case.arrays, case.indices)


@pytest.mark.parametrize("kind", KINDS)
def test_vmap(jax_lib, kind):
    for seed in seeds(jax_lib, SEEDS):
        case = Case(kind, seed)
        given = {**case.arrays, **case.indices}
        mapped = [name for name in given if case.chance()] or ["a"]
        axes = {name: int(case.rng.integers(given[name].ndim + 1)) for name in mapped}
        given |= {name: np.moveaxis(case.like(given[name], 4), 0, i) for name, i in axes.items()}
        halves = case.arrays, case.indices
        in_axes = tuple({name: axes.get(name) for name in half} for half in halves)
        arguments = [{name: given[name] for name in half} for half in halves]
        compare(jax_lib, lambda f, *x, axes=in_axes: jax.vmap(f, axes)(*x), case, *arguments)
