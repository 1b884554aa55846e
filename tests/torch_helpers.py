"""What the torch tests share. Importing this skips a test file where torch is not installed."""

import dataclasses
import functools

import numpy as np
import pytest

import blasplan as bp

from .reference import random

torch = pytest.importorskip("torch", reason="torch is not installed")

FUNCTIONS = {
    "relu": torch.relu,
    "gelu": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
    "gelu_erf": torch.nn.functional.gelu,
    "silu": torch.nn.functional.silu,
}


@dataclasses.dataclass
class Flipped:
    inner: object


@bp.unwrap_op.register(Flipped)
def _unwrap_flipped(x):
    return "T", x.inner


def refusal(function, *args, **kwargs):
    with pytest.raises(bp.UnsupportedError) as caught:
        function(*args, **kwargs)
    return caught.value.reason


def compiled(function, backend="aot_eager", fullgraph=True, **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=fullgraph, **options)


def noting(found, as_inductor=False):
    """A backend that lists blasplan's operators. It may rewrite them first, as Inductor does."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table

    def table():
        return {op: x for op, x in select_decomp_table().items() if "blasplan" in str(op)}

    def note(graph, _):
        found.extend(str(x.target) for x in graph.graph.nodes if "blasplan" in str(x.target))
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    return aot_autograd(fw_compiler=note, decompositions=table if as_inductor else None)


def operators_in(function, *inputs, **options):
    """blasplan's, in the forward and backward graphs."""
    found = []
    out = compiled(function, noting(found), **options)(*inputs)
    if out.requires_grad:
        out.sum().backward()
    return found


def tensors(lib, dtype, *shapes, requires_grad=True):
    rng = np.random.default_rng(len(shapes))
    made = [lib.array(random(rng, shape, dtype)) for shape in shapes]
    return tuple(x.new_empty(x.shape).copy_(x).requires_grad_(requires_grad) for x in made)


def assert_same_gradients(function, reference, inputs):
    """The result and every gradient must be torch's own. The inputs are in double precision."""
    found, expected = function(*inputs), reference(*inputs)
    values = random(np.random.default_rng(0), found.shape, str(found.dtype).removeprefix("torch."))
    grad = torch.tensor(values, device=found.device)
    torch.testing.assert_close(
        (found, *torch.autograd.grad(found, inputs, grad)),
        (expected, *torch.autograd.grad(expected, inputs, grad)),
        rtol=1e-12,
        atol=1e-12,
    )
