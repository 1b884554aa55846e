"""An `einsum` as stages, which a library can record one by one, and the derivatives of a stage."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..contractions.calls import contract
from ..contractions.reading import check_update, result_shape, stages_for, update_of
from ..contractions.stages import Request, Stage, as_one, through
from ..contractions.subscripts import Contraction, unused_labels, written
from ..core.dtypes import BF16, BY_NAME, F64, as_dtype, promote
from ..core.limits import EINSUM_BYTES
from ..core.views import Layout
from ..kernels.passes import math_type
from ..problem.roles import EINSUM_SLOTS, UPDATE
from ..runtime._signature import scalar_kind
from .arguments import Shape

__all__ = [
    "UPDATE", "Contraction", "Recorder", "Request", "Stage", "batched", "contract", "flops",
    "gradient", "written",
]  # fmt: skip

Names = tuple[str, ...]


class Recorder(NamedTuple):
    """A library that records an einsum: each stage as one operation, and the rest as its own."""

    form: Callable[[Any], tuple[Shape, Any]]  # an array's shape and dtype
    stage: Callable[[Stage, list[Any]], Any]
    cast: Callable[[Any, str], Any]
    module: Any  # with NumPy's `where`, `isfinite` and `clip`

    def __call__(self, request: Request, operands: Sequence[Any], update: Mapping[str, Any]) -> Any:
        """`update` has those of alpha, beta and c that are given."""
        stages, shape = _recorded(request, tuple(map(self.form, operands)))
        if not update:
            return through(stages, operands, self.stage)
        *first, last = stages
        dtype = BY_NAME[last.dtype]
        kinds = {name: _kind(name, x) for name, x in update.items() if _is_number(name, x)}
        arrays = {
            name: _layout(name, *self.form(x)) for name, x in update.items() if name not in kinds
        }
        check_update(update_of(arrays, kinds), kinds, shape, dtype)
        # alpha may be what brings the contraction into a narrow type's range.
        wide = math_type(dtype).name
        last = last if dtype is BF16 else last._replace(dtype=wide)
        x = self._updated(through([*first, last], operands, self.stage), update, wide)
        if limit := dtype.saturation:
            x = self.module.clip(x, -limit, limit)
        return self.cast(x, dtype.name)

    def _updated(self, x: Any, update: Mapping[str, Any], wide: str) -> Any:
        def scaled(x: Any, name: str) -> Any:
            """A zero drops what is not finite too, unless it is an array as alpha."""
            x = self.cast(x, wide)
            if (factor := update.get(name)) is None:
                return x
            if not (is_number := _is_number(name, factor)):
                factor = self.cast(factor, wide)
                factor = factor.reshape(()) if math.prod(factor.shape) == 1 else factor
            else:  # as one of Python's, which never widens the result
                factor = complex(factor)
                factor = (
                    factor if factor.imag else int(factor.real) if wide == "int32" else factor.real
                )
            if factor == 0 if is_number else name == "beta":
                x = self.module.where(self.module.isfinite(x) | (factor != 0), x, 0)
            return x * factor

        x = scaled(x, "alpha")
        return x + scaled(update["c"], "beta") if "c" in update else x


def _is_number(name: str, x: Any) -> bool:
    return name != "c" and (isinstance(x, numbers.Complex) or hasattr(type(x), "is_integer"))


def _kind(name: str, number: Any) -> str:
    if number != number:
        raise ValueError(f"{name} is NaN; it must be a number")
    return scalar_kind(complex(number))


def _layout(name: str, shape: Shape, dtype: Any) -> Layout:
    return Layout(as_dtype(dtype, name), tuple(shape), ())


@functools.lru_cache(maxsize=1024)
def _recorded(request: Request, forms: tuple[Any, ...]) -> tuple[tuple[Stage, ...], Shape]:
    """The stages to record, and the result's shape. Scratch can be bounded only within a stage."""
    layouts = [_layout(f"operand {i}", *form) for i, form in enumerate(forms)]
    stages = stages_for(request, layouts)
    is_bounded = request.max_workspace is not None or _needs_slicing(stages, layouts)
    return (as_one(stages, request),) if is_bounded else stages, result_shape(stages, layouts)


def _needs_slicing(stages: Sequence[Stage], operands: Sequence[Layout]) -> bool:
    """Whether an intermediate is too large to be the library's array."""
    if len(stages) == 1 or len(operands) > len(EINSUM_SLOTS):
        return False
    sizes = []

    def add(stage: Stage, shapes: list[Shape]) -> Shape:
        shape = stage.contraction.result_shape(shapes)
        sizes.append(BY_NAME[stage.dtype].nbytes(math.prod(shape)))
        return shape

    through(stages, [x.shape for x in operands], add)
    return max(sizes[:-1]) > EINSUM_BYTES


def flops(stage: Stage, shapes: Sequence[Shape]) -> int:
    """A multiplication and an addition for each term of its products."""
    layouts, counts = [Layout(F64, tuple(shape), ()) for shape in shapes], []

    def add(own: Stage, inputs: list[Layout]) -> Layout:
        first, *others = map(set, own.contraction.terms)
        if others and (first & others[0]) - {*own.contraction.result}:
            counts.append(math.prod(own.contraction.extents([x.shape for x in inputs]).values()))
        return Layout(F64, own.contraction.result_shape([x.shape for x in inputs]), ())

    if stage.options:
        through(
            stages_for(stage.request._replace(out_dtype=None, compute=None), layouts), layouts, add
        )
    else:
        add(stage, layouts)
    return 2 * sum(counts)


def _gradient_of(contraction: Contraction, position: int) -> Contraction:
    """From the result's gradient and the other operands to that of one.

    It has each label once, and none that this operand alone has: along those it is constant.
    """
    terms, result = contraction
    inputs = result, *terms[:position], *terms[position + 1 :]
    labels = [x for x in dict.fromkeys(terms[position]) if x in "".join(inputs)]
    return Contraction(inputs, "".join(labels))


def batched(contraction: Contraction, axes: Sequence[int | None]) -> Contraction:
    """With one more label: at these axes of the operands, and first in the result."""
    label = next(unused_labels(str(contraction)))
    terms = [
        term if axis is None else term[:axis] + label + term[axis:]
        for term, axis in zip(contraction.terms, axes, strict=True)
    ]
    return Contraction(tuple(terms), label + contraction.result)


@functools.lru_cache(maxsize=1024)
def _request(stage: Stage, position: int, dtype: str, inputs: Names) -> Any:
    common, compute = functools.reduce(promote, [BY_NAME[name] for name in inputs]), stage.compute
    is_real_part = common.kind == "complex" and BY_NAME[dtype].kind != "complex"
    # The forward stage's compute mode may not suit other types.
    suits = {*inputs} == {dtype} or (compute == "tf32" and promote(common, F64) is not common)
    return stage.request._replace(
        subscripts=_gradient_of(stage.contraction, position),
        optimize="auto",
        out_dtype=None if is_real_part else dtype,
        compute=compute if suits and compute else None,
    )


def gradient(
    stage: Stage, position: int, form: tuple[Shape, str], inputs: Names
) -> tuple[Request, Shape]:
    """What gives the gradient of one operand of a stage, which has this shape and type.

    Its `inputs`, of these types, are the result's gradient and the other operands. Its result takes
    the shape that is returned, and then broadcasts to the operand. It is complex if an input is.
    """
    request = _request(stage, position, form[1], inputs)
    axes = [stage.contraction.terms[position].index(label) for label in request.subscripts.result]
    return request, tuple([extent if axis in axes else 1 for axis, extent in enumerate(form[0])])
