"""The functions that users call. They take one argument list, and share one path to a plan."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, Unpack

from . import engines
from .contractions import calls as contractions
from .contractions.ordering import optimizer_of
from .contractions.plan import EinsumPlan, plan_for
from .contractions.stages import Request
from .contractions.subscripts import from_sublists, of_tensordot
from .core.errors import UnsupportedError
from .lists import calls as lists
from .lists import plan as list_plans
from .operands.tracing import tracer, untraced
from .operands.wrappers import shape_of
from .plan.cache import CACHE, CacheInfo, problem_of
from .plan.candidates import candidates
from .plan.plan import Plan
from .plan.tuning import store, trial
from .problem.arguments import Arguments, byte_count
from .runtime import _call
from .runtime._replay import enable_replay

_cache = CACHE
_route = _cache.router.call


def matmul(a: Any, b: Any, /, **arguments: Unpack[Arguments]) -> Any:
    """Compute `out = activation(alpha * a @ b + beta * c + bias)`, by NumPy's rules for `@`.

    `a` and `b` are NumPy, CuPy, torch or JAX arrays, or any with DLPack or the CUDA array
    interface: bare, in wrappers such as `batched_transpose`, or in a `Quantized`. The product is
    planned on first sight, and the plan is cached.

    Args:
        out: Receives the result, and is returned. It may overlap an input.
        c, bias: Added to the product. They broadcast to the result.
        alpha, beta: Python numbers, or 0-d arrays that are read when the kernel runs. An array
            as alpha may also broadcast to the product.
        offsets: The running ends of the groups of a ragged product, read when the kernel runs.
        a_index: Multiply `a[a_index]`, in place of `a`.
        activation: "relu", "gelu" (the tanh form), "gelu_erf" or "silu".
        activation_grad: Instead, multiply by that function's derivative at `aux`.
        gated: Of the 2N columns `z`, give `activation(z[..., :N]) * z[..., N:]`.
        aux: The pre-activation, from `empty_aux`: written forward, and read backward.
        bias_grad: With `activation_grad`, receives the result summed over M.
        a_sum, b_sum: Receive `a` or `b` summed over K.
        out_scale, amax: For an FP8 result: a last factor, and the largest magnitude before it.
        epilogue, epilogue_args: Return `epilogue(z, *epilogue_args)`, where `z` is what the call
            would otherwise return, unrounded. The function is traced and compiled into the kernel.
        out_dtype: The result's type. By default that of `out`, or else of the operands.
        compute: "f32", "f16x3", "tf32", "fast_f16", "fast_bf16", "bf16x9", "fp8", "f16", "f64"
            or "i32".
        fast_accum: Trade accuracy for speed in FP8 sums.
        batch_invariant: Give a row the same bits whatever else is in the batch.
        strategy: The name of a strategy to pin.
        max_workspace: A bound on the plan's scratch, in bytes.
        stream, workspace: In place of the current stream, and of blasplan's own scratch.
    """
    if traced := tracer():
        return traced.product(a, b, arguments, None)
    return _route(a, b, arguments)


@untraced
def plan_matmul(a: Any, b: Any, /, **arguments: Unpack[Arguments]) -> Plan:
    """Plan what `matmul` would do with these arguments. A `Spec` may stand in for any array."""
    call = _call.read(a, b, arguments)
    return Plan(_cache.compiled(call), call.has_out, call.scalars, call.traced)


@untraced
def supported(a: Any, b: Any, /, **arguments: Unpack[Arguments]) -> bool:
    """Whether `matmul` can serve these arguments. Malformed ones raise, as they would there."""
    try:
        plan_matmul(a, b, **arguments)
    except UnsupportedError:
        return False
    return True


@untraced
def plan_candidates(
    a: Any, b: Any, /, *, count: int = 8, **arguments: Unpack[Arguments]
) -> list[Plan]:
    """Up to `count` different plans for one product, the best guess first."""
    if operator.index(count) < 1:
        raise ValueError(f"count is {count}; it must be 1 or more")
    call = _call.read(a, b, arguments)
    found = itertools.islice(candidates(problem_of(call)), count)
    return [Plan(compiled, call.has_out, call.scalars, call.traced) for compiled in found]


@untraced
def tune(a: Any, b: Any, /, *, budget: float = 2.0, **arguments: Unpack[Arguments]) -> Plan:
    """Time the candidates for about `budget` seconds, and return the fastest.

    From then on `matmul` uses it, in later processes too. The trials run on random data in memory
    of their own, so no argument is read or written.
    """
    if not budget > 0:
        raise ValueError(f"budget is {budget}; it must be a positive number of seconds")
    call = _call.read(a, b, arguments)
    problem = problem_of(call)
    result = trial.run(
        problem, call.stream_in_use(), budget, call.traced.numbers if call.traced else ()
    )
    store.save(result)
    _cache.forget(problem)
    return Plan(result.winner, call.has_out, call.scalars, call.traced)


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: Any = None,
    c: Any = None,
    alpha: Any = None,
    beta: Any = None,
    optimize: Any = "auto",
    out_dtype: Any = None,
    compute: str | None = None,
    max_workspace: int | None = None,
    stream: Any = None,
) -> Any:
    """Compute `out = alpha * contraction + beta * c`, by NumPy's rules for `einsum`.

    The operands may be in wrappers such as `batched_adjoint`. The contraction is planned on first
    sight, and the plan is cached. A new result is C-contiguous.

    Args:
        optimize: How the order is found: an optimizer of opt_einsum by name, False for left to
            right, or a path such as `numpy.einsum_path` gives.
        max_workspace: A bound on the scratch in bytes, in place of the default. Intermediates that
            do not fit are computed a slice at a time.
        out, c, alpha, beta, out_dtype, compute, stream: As for `matmul`.
    """
    if not isinstance(subscripts, str):
        subscripts, operands = from_sublists((subscripts, *operands))
    limit = None if max_workspace is None else byte_count(max_workspace)
    request = Request(subscripts, optimizer_of(optimize), out_dtype, compute, (), (), limit)
    arguments = contractions.given(out, alpha, beta, c, stream)
    if traced := tracer():
        return traced.contraction(request, operands, arguments)
    return contractions.contract(request, operands, arguments)


@untraced
def plan_einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: Any = None,
    c: Any = None,
    alpha: Any = None,
    beta: Any = None,
    optimize: Any = "auto",
    out_dtype: Any = None,
    compute: str | None = None,
    max_workspace: int | None = None,
) -> EinsumPlan:
    """Plan what `einsum` would do with these arguments. A `Spec` may stand in for any array."""
    if not isinstance(subscripts, str):
        subscripts, operands = from_sublists((subscripts, *operands))
    limit = None if max_workspace is None else byte_count(max_workspace)
    request = Request(subscripts, optimizer_of(optimize), out_dtype, compute, (), (), limit)
    return plan_for(request, operands, contractions.given(out, alpha, beta, c, None))


def tensordot(a: Any, b: Any, axes: Any = 2, **arguments: Any) -> Any:
    """Sum over pairs of axes, by NumPy's rules for `tensordot`. `arguments` are `einsum`'s."""
    return einsum(of_tensordot(shape_of(a), shape_of(b), axes), a, b, **arguments)


def grouped_matmul(
    a: Sequence[Any],
    b: Sequence[Any],
    *,
    out: Sequence[Any] | None = None,
    c: Sequence[Any] | None = None,
    alpha: Any = 1,
    beta: Any = 1,
    compute: str | None = None,
    stream: Any = None,
) -> list[Any]:
    """Compute `out[i] = alpha * a[i] @ b[i] + beta * c[i]` for every `i`, in a few launches.

    The lists are equally long. Each matrix has any size, strides and wrapper, and all of `a` and
    `b` have one type. Entries of `b` may be quantized. It returns the list of results.

    Args:
        out: Receives the results. They may share memory with nothing, but `out[i]` may be `c[i]`.
        c: Each broadcasts to its result.
        alpha, beta: One for all entries: Python numbers, or 0-d arrays.
        compute, stream: As for `matmul`.
    """
    arguments = lists.given(out, c, alpha, beta, compute, stream)
    if traced := tracer():
        return traced.grouped(a, b, arguments, None)
    return lists.multiply(a, b, arguments)


@untraced
def plan_grouped_matmul(
    a: Sequence[Any],
    b: Sequence[Any],
    *,
    out: Sequence[Any] | None = None,
    c: Sequence[Any] | None = None,
    alpha: Any = 1,
    beta: Any = 1,
    compute: str | None = None,
    stream: Any = None,
) -> list_plans.GroupedPlan:
    """Plan what `grouped_matmul` would do. A `Spec` may stand in for any array."""
    return list_plans.plan_for(a, b, lists.given(out, c, alpha, beta, compute, stream))


def cache_info() -> CacheInfo:
    """The plan cache's `hits`, `misses`, `currsize` and `maxsize`."""
    return _cache.info()


def cache_clear() -> None:
    """Empty the plan cache, and give idle scratch back. Plans and captured graphs stay valid."""
    _cache.clear()
    lists.known_kernels.clear()
    for engine in list(engines.started.values()):
        engine.release()


def set_cache_size(n: int) -> None:
    """Keep at most `n` plans in the cache."""
    if operator.index(n) < 0:
        raise ValueError(f"the cache size is {n}; it must be 0 or more")
    _cache.resize(n)


def set_replay(enabled: bool) -> None:
    """Switch the replay of calls whose buffers and scalars recur. It starts switched on."""
    enable_replay(enabled)
