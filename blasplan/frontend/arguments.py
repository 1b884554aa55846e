"""A product's arguments by kind, and what they make of its result. Compilers trace this file.

An element type is given by its name, and an extent may be a compiler's symbol.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..core.dtypes import F32, as_dtype, name_of
from ..operands.schemes import QuantScheme
from ..plan.plan import Plan
from ..problem import irregular, roles
from ..problem.arguments import Options
from ..problem.arguments import activation_name as activation_name
from ..problem.problem import Operand
from ..problem.result import result_type

Shape = tuple[int, ...]

TERMS = tuple(name for name, role in roles.ROLES.items() if role.form == "term")  # c and bias
SCALARS = tuple(name for name in roles.SCALARS if roles.ROLES[name].is_trainable)  # alpha and beta
DIFFERENTIABLE = ("a", "b", *TERMS, *SCALARS)
NUMBERS = roles.SCALARS  # those two and out_scale, in the order in which a routine takes them
INDICES, ARRAYS = roles.INDICES, tuple(roles.ROLES)
FUNCTION = "epilogue", "epilogue_args"
OPTIONS = tuple(name for name in Options._fields if name not in ("activation_grad", *FUNCTION))
PARTS = roles.PARTS  # after an operand's name, these name its values, scales and so on
dtype_name = name_of  # of a type in any library's spelling


def completed(arguments: dict[str, Any], plan: Plan | None) -> dict[str, Any]:
    """The arguments with which `matmul` means the same as this call, less those that are None."""
    kwargs = {name: value for name, value in arguments.items() if value is not None}
    if plan is not None:
        planned = {name: x for name, x in plan.options.items() if x is not None and x is not False}
        kwargs = {**planned, **kwargs}
    if "epilogue" not in kwargs and kwargs.get("epilogue_args") == ():
        del kwargs["epilogue_args"]
    return kwargs


def without_gradient(arguments: dict[str, Any]) -> list[str]:
    """The names of those with which a product cannot be differentiated."""
    known = *DIFFERENTIABLE, *INDICES, *OPTIONS, *FUNCTION
    return [name for name in arguments if name not in known]


def planned_storage(plan: Plan) -> dict[str, tuple[QuantScheme, str]]:
    """The scheme of each quantized operand of a plan, and the type that it stands for."""
    return plan._packed


def result_dtype(a: Any, b: Any, out_dtype: Any) -> str:
    """Raises what a product of these types would."""
    wanted = None if out_dtype is None else as_dtype(out_dtype, "the result")
    return result_type(as_dtype(a, "a"), as_dtype(b, "b"), wanted).name


def product_shape(a: Sequence[int], b: Sequence[int], arguments: Mapping[str, Any]) -> Shape:
    """Ahead of any gate, for operands of these shapes."""
    lengths = [
        None if (x := arguments.get(name)) is None else math.prod(x.shape) for name in INDICES
    ]
    return irregular.product_shape(Operand(tuple(a), F32), Operand(tuple(b), F32), *lengths)


def result_shape(a: Sequence[int], b: Sequence[int], arguments: Mapping[str, Any]) -> Shape:
    shape = product_shape(a, b, arguments)
    return irregular.gated_shape(shape, tuple(b)) if arguments.get("gated") else shape


def flops(a: Sequence[int], b: Sequence[int], arguments: dict[str, Any]) -> int:
    """A multiplication and an addition for each term. Groups along K share their terms."""
    shape = product_shape(a, b, arguments)
    is_split = arguments.get("offsets") is not None and len(shape) == 3
    return 2 * math.prod(shape[is_split:]) * a[-1]
