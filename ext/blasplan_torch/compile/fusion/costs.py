"""Whether a fusion gains, by the cost model. With dynamic shapes, the first lengths decide."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import fx

import blasplan as bp
from blasplan.frontend import estimates, siblings
from blasplan.frontend.siblings import Norm

from ... import _private, policy
from ...tensors.dtypes import NAMES
from ..fused import Form, layers_of, residual_arguments
from .graph import Product, is_reshape, value
from .rewriting import Fusion

Layout = tuple[tuple[int, ...], tuple[int, ...], str]

_UNFUSED = "mm", "bmm", "addmm", "baddbmm"  # beside attention and our own operators


def is_on_gpu(p: Product) -> bool:
    return policy.machine_of(value(p.result).device).is_gpu


def _layout(node: fx.Node) -> Layout:
    x = value(node)
    return _private.hints(x.shape), _private.hints(x.stride()), NAMES[x.dtype]


@functools.lru_cache(maxsize=1024)
def _device_time(
    machine: Any,
    a: Layout,
    arrays: tuple[Layout, ...],
    form: Form,
    has: tuple[bool, bool, bool],
    is_torchs: bool,
) -> float:
    """Of one operator. `has` says whether it has a residual, a gain and a norm."""
    (*rows, k), _, dtype = a
    new = functools.partial(bp.Spec, dtype=dtype, device="cpu")
    x, n = new((math.prod(rows), k)), form.widths[0]
    layers = layers_of(form, [new(shape, dtype=own, strides=steps) for shape, steps, own in arrays])
    if len(layers) > 1 or has[2]:
        return siblings.time_of(x, layers, Norm(x, form.epsilon) if has[2] else None, machine)
    more = residual_arguments(new((x.shape[0], n)) if has[0] else None, new(n) if has[1] else None)
    return estimates.of_call(layers[0].read(x, **more), machine, is_torchs)


def _time(fusion: Fusion, is_torchs: bool = False) -> float:
    a, form = fusion.products[0].a, fusion.form
    form = form._replace(products=tuple(form.products), widths=tuple(form.widths))
    has = tuple([x is not None for x in (fusion.residual, fusion.gain, fusion.normed)])
    machine, arrays = policy.machine_of(value(a).device), tuple(map(_layout, fusion.arrays))
    return _device_time(machine, _layout(a), arrays, form, has, is_torchs)


def _is_stored(node: fx.Node) -> bool:
    """Whether Inductor would end a kernel with it, having nothing more to fuse."""

    def reads_memory(user: fx.Node) -> bool:
        space, _, name = str(user.target).partition(".")
        is_product = name.partition(".")[0] in _UNFUSED or "scaled_dot_product" in name
        return user.op == "output" or space == "blasplan" or is_product

    return all(_is_stored(x) if is_reshape(x) else reads_memory(x) for x in node.users)


def _sweep(fusion: Fusion) -> tuple[float, int]:
    """The time and the number of Inductor's kernels that it spares. One that would go on to
    other work stays."""
    result = value(fusion.results[0])
    size = math.prod(_private.hints(result.shape)) * result.itemsize
    machine, reads = policy.machine_of(result.device), len(fusion.products)
    if fusion.residual is not None:
        reads += 1
    elif not fusion.activation:
        return 0, 0
    if _is_stored(fusion.results[-1]):
        return estimates.memory_time(size * (reads + len(fusion.results)), machine), 1
    return 0, 0


def _cost(fusion: Fusion) -> tuple[float, float]:
    """On the device and on the host, where each further result takes about a kernel's time."""
    return _time(fusion), policy.host_time(1, len(fusion.results) - 1, fusion.gain is not None)


def _cost_apart(fusion: Fusion) -> tuple[float, float]:
    time, kernels = _sweep(fusion)
    time += sum([_time(Fusion([p], [p.result], p.nodes), p.is_torchs) for p in fusion.products])
    return time, policy.host_time(len(fusion.products), kernels)


def gains(fusions: Sequence[Fusion], instead_of: Fusion | None) -> bool:
    """Over leaving their nodes as they are, or over an earlier fusion of the last one's."""
    apart = fusions[:-1] if instead_of else fusions
    now = [*map(_cost_apart, apart), *([_cost(instead_of)] if instead_of else [])]
    (before, host), (after, new_host) = (
        map(sum, zip(*costs, strict=True)) for costs in (now, map(_cost, fusions))
    )
    replaces_torch = any(p.is_torchs for x in apart for p in x.products)
    return before < math.inf and policy.fusion_gains(before, after, new_host - host, replaces_torch)
