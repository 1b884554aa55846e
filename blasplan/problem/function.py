"""What an epilogue function asks of a call, and the shapes and types of its results."""

from typing import Any

from ..core.dtypes import E8M0, F32, F64, I8, I32, I64, REAL, DType, promote
from ..core.errors import Refusal, UnsupportedError
from ..core.views import Layout, M, N, Shape
from ..functions.traced import CONTAINERS
from ..functions.values import KINDS, Graph, Site, Value, kind_of
from .arguments import Options
from .problem import Operand, Problem, Reading
from .result import holds, new_layout, result_type
from .roles import EXTRAS, RESULTS, SUMS

Arrays = dict[str, Layout]


def z_axes(a: Shape, b: Shape, z: Shape) -> tuple[int, ...]:
    last = (M,) * (len(a) > 1) + (N,) * (len(b) > 1)
    return (*range(M - len(z) + len(last), M), *last)


def z_type(a: DType, b: DType, result: DType, compute: str | None) -> DType:
    wide = promote(promote(a, b), F64 if compute == "f64" else F32)
    return I32 if result is I32 else promote(wide, result)


def site_for(a: Operand, b: Operand, z: Operand, options: Options, arrays: Arrays) -> Site:
    """`z` has the call's result type."""
    extras = [arrays.get(name) for name in EXTRAS]
    return Site(
        z.shape,
        z_axes(a.shape, b.shape, z.shape),
        z_type(a.dtype, b.dtype, z.dtype, options.compute),
        tuple([x and (x.shape, x.dtype) for x in extras]),
    )


def _graph(a: Operand, b: Operand, z: Operand, options: Options, arrays: Arrays) -> Graph:
    assert options.epilogue is not None
    return Graph(options.epilogue, options.epilogue_args, site_for(a, b, z, options, arrays))


def site_in(problem: Problem) -> Site:
    return site_for(problem.a, problem.b, problem.out, problem.options, dict(problem.arrays))


def graph_of(problem: Problem) -> Graph:
    return _graph(problem.a, problem.b, problem.out, problem.options, dict(problem.arrays))


def results_of(problem: Problem) -> Any:
    """As a `Routine` has them; None without a function."""
    if (function := problem.options.epilogue) is None:
        return None
    each = tuple([(x.shape, x.dtype.name) for name, x in problem.arrays if name in RESULTS])
    return CONTAINERS[function.container], each


def default_type(a: Operand, b: Operand, options: Options) -> DType:
    """FP8 operands need a result type only if a result has both of the product's axes."""
    is_open = a.dtype.is_fp8 and b.dtype.is_fp8
    return result_type(a.dtype, b.dtype, options.out_dtype or (F32 if is_open else None))


def with_function(reading: Reading, a: Operand, b: Operand, shape: Shape) -> tuple[Operand, Arrays]:
    """z with the call's result type, and the call's arrays with every result among them."""
    options, arrays = reading.options, dict(reading.arrays)
    _check_others(reading)
    z = Operand(shape, default_type(a, b, options))
    graph = _graph(a, b, z, options, arrays)
    given = [arrays[name] for name in RESULTS if name in arrays]
    if given and len(given) != len(graph.results):
        raise ValueError(
            f"out has {len(given)} arrays, but the epilogue function gives {len(graph.results)}"
        )
    if full := [i for i, x in enumerate(graph.results) if x.axes is not None]:
        dtype = given[full[0]].dtype if given else None
        if dtype is None:
            result_type(a.dtype, b.dtype, options.out_dtype)  # which FP8 operands now need
        elif dtype is I8 or not holds(dtype, promote(a.dtype, b.dtype)):
            pass  # it may still hold a mask, say, or a magnitude
        elif options.out_dtype not in (None, dtype):
            raise TypeError(
                f"out is {dtype}, but out_dtype is {options.out_dtype}; give one of them"
            )
        elif dtype is not z.dtype:
            z = Operand(shape, result_type(a.dtype, b.dtype, dtype))
            graph = _graph(a, b, z, options, arrays)
    if options.batch_invariant and any(x.name == "reduce" for x in graph.values):
        raise UnsupportedError(
            Refusal.EPILOGUE, "an epilogue function that reduces cannot be batch_invariant"
        )
    for name, value in zip(RESULTS, graph.results, strict=False):
        if not given:
            arrays[name] = new_layout(type_of(value, z.dtype), value.shape)
        _check_result(name if given else "the call's result type", arrays[name], value)
    return z, arrays


def type_of(value: Value, result: DType) -> DType:
    """Of one of a function's results, given the call's result type."""
    if value.axes is None:
        return value.dtype
    return result if value.dtype in REAL else REAL.get(result, result)


def _check_result(name: str, layout: Layout, value: Value) -> None:
    if layout.shape != value.shape:
        raise ValueError(f"{name} has shape {layout.shape}, but the result has shape {value.shape}")
    dtype, kind = layout.dtype, kind_of(value.dtype)
    is_narrow = dtype is E8M0 or (kind == kind_of(dtype) == "int" and dtype not in (I32, I64))
    if is_narrow or KINDS.index(kind_of(dtype)) < KINDS.index(kind):
        raise TypeError(
            f"{name} is {dtype}, which cannot hold the {kind} values of the epilogue function; "
            f"pass an out that can{', of int32 or int64' * (kind == 'int')}"
        )


def _check_others(reading: Reading) -> None:
    """Other outputs would be of z, or of the function's results: that is for it to say."""
    given = {*reading.arrays, *reading.scalars}
    is_read = reading.options.activation_grad not in (None, "relu")
    for name in *SUMS, "amax", "out_scale", *["aux"] * (not is_read):
        if name in given:
            raise UnsupportedError(
                Refusal.EPILOGUE,
                f"{name} does not go with epilogue; compute it in the function, or in another call",
            )
