"""Who runs a product: blasplan or torch. The compiler traces this file.

A call of `bp.matmul` goes to torch where that means the same and is no slower. A product that was
written for torch, in an accelerated model or inside `enabled()`, comes to blasplan where that is
faster. Device times come from the planner's cost model, so no shape is known by name.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import blasplan as bp
from blasplan.frontend import ALIGNMENT, constant, estimates
from blasplan.frontend.arguments import SCALARS, TERMS

from . import _private, ops
from ._private import is_any_autocast_enabled
from .formulas import name_of
from .tensors.dtypes import FLOATS, FP8, HALVES, NAMES, allows_tf32, autocast_dtype, compute_for
from .tensors.operands import needs_gradient
from .tensors.subclasses import BARE

REFUSALS = ValueError, TypeError, bp.UnsupportedError  # torch then runs the call, or reports it
HARMLESS_MODES: set[type] = {_private.DeviceMode}  # of torch functions

_MARGIN = 1.08  # the cost model cannot tell closer times apart
# In microseconds of the host:
_KERNEL = 7.0  # launching one kernel
_PYTHON_NODE = 25.0  # what our autograd node takes beyond one of torch's
_OPERATOR = 20.0  # what our operator takes in a compiled graph, beyond a call of cuBLAS
_TRACING = 25.0  # of an epilogue function, at each call
# A 16-bit product with fewer multiply-adds is over before the host has checked a layer, on an H100.
_LEAST_WORK = 1 << 34
_WIDE_COST = 16  # of a multiply-add in a wider type, against that
ALIGNED = ALIGNMENT // 2  # elements of 16 bits
WORTH_FUSING = "relu", "gelu", "gate"  # cuBLASLt has no epilogue for the other activations

_is_traced = torch.compiler.is_dynamo_compiling


def _ordinal(device: torch.device) -> int:
    return device.index if device.type == "cuda" else -1


def machine_of(device: torch.device) -> estimates.Machine:
    return estimates.machine_of(_ordinal(device))


@functools.lru_cache(maxsize=64)
def _least_work(device: torch.device) -> float:
    """The multiply-adds of 16 bits under which a product is short. On the host, any is."""
    speed = estimates.speed(_ordinal(device))
    return int(_LEAST_WORK * speed) if speed else math.inf


def is_on_gpu(x: Tensor) -> bool:
    """On the host torch is the faster."""
    return _constant_work(x.device) < math.inf


@constant
def _constant_work(device: torch.device) -> float:
    return _least_work(device)


@constant
def _is_exporting() -> bool:
    """Not traced, as the compiler of torch 2.10 and 2.11 would take it for true without asking."""
    return torch.compiler.is_exporting()


def is_unobserved() -> bool:
    """Whether no mode, transform or tracer expects to see torch's own operations."""
    if _is_traced():
        return not _is_exporting()
    modes = _private.has_function_modes() and _private.function_modes()
    return not (_private.is_followed() or (modes and set(map(type, modes)) - HARMLESS_MODES))


# What the cost model expects.


def _favours_us(times: estimates.Times, is_compiled: bool, is_training: bool) -> bool:
    """A model is bound by the host or by the device, so both must be no worse."""
    ours = times.ours + times.aux * is_training
    if is_compiled:
        return _MARGIN * ours + _OPERATOR < times.compiled
    spared = _KERNEL * (times.kernels - times.steps)
    spared = 2 * spared - _PYTHON_NODE if is_training else spared
    if spared > 0:
        return ours <= times.eager
    return _MARGIN * ours - spared + estimates.LAUNCH < times.eager


@functools.lru_cache(maxsize=4096)
def _verdict(
    is_einsum: bool, is_compiled: bool, is_training: bool, mode: Any, device: Any, *rest: Any
) -> bool | None:
    estimate: Any = estimates.of_contraction if is_einsum else estimates.of_product
    dtype, *product, compute, repeats = rest
    times_in = functools.partial(estimate, _ordinal(device), NAMES[dtype], *product)
    times = times_in(compute, repeats)
    if times and mode not in (None, compute) and (own := times_in(mode, repeats)):
        if mode == FP8:  # which the planner uses only for a clear gain
            return bool(own.ours < min(times.ours, times.compiled))
        times = times._replace(ours=own.ours, steps=own.steps)
    return None if times is None else _favours_us(times, is_compiled, is_training)


@constant
def _constant_verdict(*question: Any) -> bool | None:
    return _verdict(*question)


def _repeats(operands: Any, dtype: torch.dtype) -> tuple[tuple[int, int], ...]:
    """The positions of those that begin at one address, and that autocast will not copy."""
    is_compiled, pairs = torch.compiler.is_compiling(), []
    if is_compiled and _is_exporting():  # the program would keep the operator
        return ()
    for j, y in enumerate(operands):
        for i, x in enumerate(operands[:j]):
            if x.dtype is not dtype or y.dtype is not dtype:
                continue
            if len(ops.repeat(x.detach(), y.detach())) if is_compiled else ops.begin_alike(x, y):
                pairs.append((i, j))
    return tuple(pairs)


def _ask(
    is_einsum: bool, is_training: bool, mode: str | None, dtype: Any, arrays: Any, *options: Any
) -> bool | None:
    """Whether blasplan would be faster. None on the host, and for a mistake."""
    is_compiled, layouts = torch.compiler.is_compiling(), []
    if is_compiled and _private.are_transforms_active():  # which hide axes
        return None
    for x in arrays:
        if is_compiled and x is not None:  # where lengths are dynamic, the first ones decide
            x = ops.layout(x.detach())
        layouts.append(None if x is None else (x.shape, x.stride()))
    question = is_einsum, is_compiled, is_training, mode, arrays[0].device, dtype, tuple(layouts)
    repeats = _repeats(arrays if is_einsum else arrays[:2], dtype)
    return _constant_verdict(*question, *options, repeats)


def expects_gain(
    a: Any, b: Any, kwargs: dict[str, Any], is_transposed: bool = False, mode: str | None = None
) -> bool | None:
    """For `a @ b`, or `a @ b.mT`, in the type of `a`.

    Both are given the same `compute`, unless blasplan has a `mode` of its own. For "fp8" the
    answer is whether that mode gains.
    """
    get = kwargs.get
    arrays = a, b, get("c"), get("bias")
    options = is_transposed, name_of(get("activation")), bool(get("gated")), get("compute")
    is_training = (a.requires_grad or b.requires_grad) and torch.is_grad_enabled()
    return _ask(False, is_training, mode, autocast_dtype(a), arrays, *options)


# The compiler's graph pass.

_is_for_graph = ContextVar("blasplan.for_graph", default=False)


@contextlib.contextmanager
def for_graph() -> Iterator[None]:
    """What runs or is compiled in here goes into a CUDA graph of ours."""
    outer = _is_for_graph.set(True)
    try:
        yield
    finally:
        _is_for_graph.reset(outer)


@constant
def _is_in_graph() -> bool:
    return _is_for_graph.get()


@constant
def will_be_captured() -> bool:
    """Of the frame that is being traced. Its time on the host then does not count."""
    return _is_for_graph.get() or _private.makes_cuda_graphs()


@constant
def request_fusion(device: torch.device, takes_torchs: bool) -> bool:
    """Has that pass run on the frame that is being traced, perhaps on torch's products too."""
    if not _is_exporting() and machine_of(device).is_gpu:
        from .compile import fusion

        fusion.request(device, takes_torchs, _is_for_graph.get())
    return True


def is_captured() -> bool:
    """The same of the graph that Inductor is compiling."""
    return _is_for_graph.get() or _private.captures_graph()


def host_time(operators: int, kernels: int, functions: int = 0) -> float:
    """Of a compiled graph's calls: of our operators, and of the compiler's kernels."""
    time = _OPERATOR * operators + _KERNEL * (operators + kernels) + _TRACING * functions
    return 0 if is_captured() else time


def fusion_gains(before: float, after: float, host: float, replaces_torch: bool) -> bool:
    """By the device's times, which must also make up for any more time of the host's."""
    return (_MARGIN if replaces_torch else 1) * after + max(host, 0) < before


# Calls of `bp.matmul`. In torch's operations they cost an autograd node that is not Python, and
# the compiler can fuse them with their neighbours.


@constant
def is_torchs_arithmetic(dtype: torch.dtype, compute: str | None) -> bool:
    """Whether torch's switches give what `compute` asks for. A graph is guarded by them."""
    compute = None if compute == FP8 else compute
    if dtype is torch.float32:
        return (compute or "f32") == ("tf32" if allows_tf32() else "f32")
    sums_in_float16 = dtype is torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    return compute is None and not sums_in_float16


def _is_one_kernel(a: Tensor, b: Tensor, kwargs: dict[str, Any]) -> bool:
    """Whether torch needs no other, and so rounds only once."""
    if "c" in kwargs or "alpha" in kwargs or "activation" in kwargs:
        return False
    bias = kwargs.get("bias")
    return bias is None or (b.ndim == 2 and bias.shape == b.shape[1:] and a.is_contiguous())


def _torch_is_no_slower(a: Any, b: Any, kwargs: dict[str, Any]) -> bool:
    """And means the same, if `is_torchs_arithmetic`."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype in FLOATS):
        return False
    known = *TERMS, *SCALARS, "activation", "gated", "out_dtype", "compute"
    terms = [kwargs[name] for name in TERMS if name in kwargs]
    numbers = [kwargs[name] for name in SCALARS if name in kwargs]
    return (
        all(name in known or value is False for name, value in kwargs.items())
        and all(x.dtype is a.dtype and x.device == a.device for x in (b, *terms))
        and all(x.ndim <= max(a.ndim, b.ndim) - (1 in (a.ndim, b.ndim)) for x in terms)
        and a.ndim + b.ndim > 2
        and kwargs.get("out_dtype", a.dtype) is a.dtype
        # With a zero, its term is not read. A NaN, and a beta without c, are mistakes.
        and all(isinstance(x, int | float) and (x < 0 or x > 0) for x in numbers)
        and ("c" in kwargs or "beta" not in kwargs)
        # torch rounds the bare product, which in float16 may overflow where the result would not.
        and (a.dtype is not torch.float16 or _is_one_kernel(a, b, kwargs))
        # The compiler traces a backward pass under the autocast of its forward pass.
        and autocast_dtype(a) is a.dtype
        and expects_gain(a, b, kwargs) is False
        and not (
            kwargs.get("compute") == FP8
            and expects_gain(a, b, kwargs | {"compute": None}, mode=FP8)
        )
    )


def leaves_to_compiler(a: Any, b: Any, kwargs: dict[str, Any]) -> bool:
    is_no_slower = _torch_is_no_slower(a, b, kwargs)
    return is_no_slower and is_torchs_arithmetic(a.dtype, kwargs.get("compute"))


def leaves_to_autograd(a: Tensor, b: Tensor, kwargs: dict[str, Any]) -> bool:
    """Of an eager call with a gradient, whichever tensor needs it, if `is_torchs_arithmetic`."""
    trained = a.detach().requires_grad_()
    return _is_one_kernel(a, b, kwargs) and _torch_is_no_slower(trained, b, kwargs)


# Products that were written for torch.


def _why_not_plain(tensors: Any) -> str | None:
    """None for dense tensors that torch would multiply in one floating type."""
    for x in tensors:
        if type(x) not in BARE:
            return "an operand is a tensor subclass, or no tensor"
        if x.layout is not torch.strided or x.is_nested:
            return "an operand is sparse or nested"
        if x.dtype is not tensors[0].dtype and autocast_dtype(x) is not autocast_dtype(tensors[0]):
            return "its operands differ in type"
    is_floating = tensors[0].dtype in FLOATS or tensors[0].is_complex()
    return None if is_floating else "its type is not a floating one of 16 bits or more"


def _why_left(tensors: Any, is_gain: bool | None) -> str | None:
    if is_gain is None:
        return "it is empty or malformed" if is_on_gpu(tensors[0]) else "it is not on a GPU"
    if not is_gain:
        return "the cost model expects no gain"
    if not is_unobserved():
        return "a mode, a transform or a tracer must see torch's own operation"
    # A checkpoint runs its code again outside `enabled()`, and must then save the same tensors.
    is_recorded = not torch.compiler.is_compiling() and needs_gradient(*tensors)
    if is_recorded and _private.has_saved_tensor_hooks():
        return "it is in a gradient checkpoint, or under other hooks for saved tensors"
    return None


def why_product_is_left(
    a: Any, b: Any, kwargs: dict[str, Any], is_transposed: bool = False
) -> str | None:
    """Of one of torch's, inside `enabled()`. None if blasplan takes it."""
    tensors = a, b, *[kwargs[name] for name in TERMS if name in kwargs]
    if why := _why_not_plain(tensors):
        return why
    is_gain = expects_gain(a, b, {**kwargs, "compute": compute_for(a)}, is_transposed)
    return _why_left(tensors, is_gain)


def why_einsum_is_left(subscripts: str, operands: Any) -> str | None:
    if len(operands) < 2:
        return "it has one operand, of which torch may give a view"
    if why := _why_not_plain(operands):
        return why
    dtype, compute = autocast_dtype(operands[0]), compute_for(operands[0])
    is_gain = _ask(True, needs_gradient(*operands), None, dtype, operands, subscripts, compute)
    return _why_left(operands, is_gain)


def _is_short_when_compiled(x: Tensor, work: Any) -> bool:
    """No in a CUDA graph, which spares the host's time. No for a length that may vary either: the
    compiler would compile again for a test of that."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if not is_on_gpu(x):
        return True
    is_short = statically_known_true(work < _constant_work(x.device))
    return is_short and not will_be_captured()


def least_input(weight: Any) -> int:
    """The elements under which `takes_layer` refuses this weight, whatever the epilogue."""
    if type(weight) not in BARE or weight.ndim != 2 or not is_on_gpu(weight):
        return 0
    is_half, (rows, columns) = weight.dtype in HALVES, weight.shape
    if is_half and (rows | columns) % ALIGNED:
        return 0
    work = max(rows, columns, 1) * (1 if is_half else _WIDE_COST)  # for each element, at most
    return int(_least_work(weight.device) // work)


def takes_layer(
    x: Any, weight: Any, bias: Any, is_transposed: bool, epilogue: str | None, layer: Any = None
) -> bool:
    """A layer with a plain weight, and with an activation, "gate" or None as its epilogue.

    Most go back to torch. To ask the cost model about each would slow a model that waits for the
    host, so rules of thumb come first.
    """
    if type(weight) not in BARE or type(x) not in BARE or len(shape := weight.shape) != 2:
        return False
    # torch has the best kernel for aligned rows of 16 bits, at any length. Only FP8 beats it.
    is_half = weight.dtype in HALVES
    is_aligned = not (shape[0] % ALIGNED or shape[1] % ALIGNED)
    is_tuned = is_aligned and (is_half or is_any_autocast_enabled())
    is_torchs_best, mode = is_tuned and epilogue not in WORTH_FUSING, compute_for(x, layer)
    if is_torchs_best and mode != FP8:
        return False
    width = (shape[0] if is_transposed else shape[1]) * (1 if is_half or is_tuned else _WIDE_COST)
    if _is_traced():
        is_left = not is_unobserved() or _is_short_when_compiled(x, x.numel() * width)
    elif is_half and not is_aligned:  # which slows torch so much that no product is too short
        is_left = not is_on_gpu(x)
    else:
        is_left = x.numel() * width < _least_work(x.device)
    if is_left or x.is_nested:
        return False
    if not (mode == FP8 and expects_gain(x, weight, {}, is_transposed, FP8)):
        is_training = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
        if is_torchs_best or (is_training and is_tuned and weight.requires_grad):
            return False
        # With nothing to record or to cast even a tie gains, as our call is the cheaper. Eagerly a
        # fused epilogue saves no more than our autograd node costs, so it does not count.
        if is_training or _is_traced() or is_any_autocast_enabled():
            kwargs = {"compute": compute_for(x), "bias": bias if _is_traced() else None}
            if not expects_gain(x, weight, kwargs, is_transposed, None if mode == FP8 else mode):
                return False
    is_plain = not _why_not_plain((x, weight) if bias is None else (x, weight, bias))
    return is_plain and functional.linear is _private.linear and is_unobserved()


def takes_experts(x: Any, weights: list[Any], rows: Any, had_grouped_mm: bool) -> bool:
    """Experts with plain weights, for so many `rows`. Ragged products gain only in 16 bits, but in
    float32 torch reads the routing on the host, which a graph cannot."""
    first = weights[0]
    if not all(type(array) in BARE for array in (x, *weights)):
        return False
    dtype = autocast_dtype(first)
    is_wanted = dtype in HALVES or (dtype is torch.float32 and _is_in_graph())
    if not (is_wanted and is_unobserved() and is_on_gpu(x)):
        return False
    if _is_traced() and had_grouped_mm and first.dtype is torch.bfloat16:  # cheaper for the host
        return not _is_short_when_compiled(x, rows * first.shape[1] * first.shape[2])
    return True
