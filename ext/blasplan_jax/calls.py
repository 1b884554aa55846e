"""A product in two halves, as JAX wants it: a list of arrays, and all else as one constant."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import blasplan as bp
from blasplan.frontend import Oriented, peel, routines
from blasplan.frontend.arguments import ARRAYS, NUMBERS, PARTS, dtype_name
from blasplan.frontend.routines import Problem

from .custom_calls import Specs, buffer_of, specs_of

Pairs = tuple[tuple[str, Any], ...]


class Form(NamedTuple):
    """Everything about a product but its arrays."""

    slots: tuple[str, ...]  # of the arrays, in their order
    flags: tuple[str, str]
    storage: Pairs  # the scheme and the dtype of each quantized operand
    scalars: Pairs
    options: Pairs
    keeps_aux: bool = False  # then the pre-activation is a second result
    plan: tuple[bool, Any, bool] | None = None  # as `routines.choice_in` gives it

    def __str__(self) -> str:
        """As a jaxpr shows it."""
        given = [f"{name}={x}" for name, x in self.scalars + self.options]
        return f"({' '.join([''.join(self.flags), *self.slots, *given])})"

    def join(self, arrays: Sequence[Any]) -> tuple[Oriented, Oriented, dict[str, Any]]:
        """`a`, `b` and the other arguments. The operands are wrapped even if their flag is "N"."""
        by_slot, storage = dict(zip(self.slots, arrays, strict=True)), dict(self.storage)
        for name, form in storage.items():
            by_slot[name] = routines.quantized([by_slot.pop(name + x, None) for x in PARTS], *form)
        a, b = map(Oriented, self.flags, (by_slot.pop("a"), by_slot.pop("b")))
        return a, b, by_slot | dict(self.scalars + self.options)

    def plain_data(self) -> Any:
        """What planning needs of it. Of a scalar that is only its kind."""
        storage = [(name, dataclasses.astuple(x), dtype) for name, (x, dtype) in self.storage]
        kinds = [(name, routines.scalar_kind(value)) for name, value in self.scalars]
        return self.slots, self.flags, storage, kinds, self.options


def parts_of(name: str, packed: Any) -> dict[str, Any]:
    """The arrays of a quantized operand, by slot."""
    arrays = packed.values, packed.scales, packed.global_scale, packed.zero_points
    return {name + part: x for part, x in zip(PARTS, arrays, strict=True) if x is not None}


def split(a: Any, b: Any, arguments: Mapping[str, Any]) -> tuple[Form, list[Any]]:
    arrays, flags, storage, scalars, options = {}, [], [], [], {}
    for name, x in ("a", a), ("b", b):
        flag, parent = peel(x)
        flags.append(flag)
        found = bp.stored(parent)
        if isinstance(found, bp.Plain):
            arrays[name] = found.array
        else:
            arrays |= parts_of(name, found)
            storage.append((name, (found.scheme, dtype_name(found.dtype))))
    for name, x in sorted(arguments.items()):
        if x is None:
            continue
        if name not in ARRAYS:
            options[name] = x
        elif name in NUMBERS and not isinstance(x, jax.Array | np.ndarray | bp.Spec):
            scalars.append((name, number if (number := complex(x)).imag else number.real))
        else:
            arrays[name] = x
    form = Form(
        tuple(arrays),
        (flags[0], flags[1]),
        tuple(storage),
        tuple(scalars),
        routines.plain_options(**options),
    )
    return form, list(arrays.values())


def problem_from(data: Any, specs: Specs, is_repeated: bool = False) -> Problem:
    """From `Form.plain_data`. `specs` has an `aux` beyond the form's slots if that is kept."""
    slots, flags, storage, kinds, options = data
    storage = tuple((name, (bp.QuantScheme(*scheme), dtype)) for name, scheme, dtype in storage)
    a, b, arguments = Form(slots, flags, storage, (), options).join([specs[x] for x in slots])
    return routines.problem_of(a, b, arguments | {"aux": specs.get("aux")}, kinds, is_repeated)


def problem_of(form: Form, arrays: Sequence[Any]) -> Problem:
    """For arrays in C order, or their abstract values, on no device. It checks the call."""
    return _problem_of(form, tuple(map(buffer_of, form.slots, arrays)))


@functools.lru_cache(maxsize=1024)
def _problem_of(form: Form, buffers: Any) -> Problem:
    return problem_from(form.plain_data(), specs_of(buffers))


def aux_type(problem: Problem) -> tuple[tuple[int, ...], str]:
    """The shape and the dtype of the pre-activation."""
    shape, dtype = problem.out.shape, problem.out.dtype
    if problem.options.gated:
        shape = (*shape[:-1], 2 * shape[-1])
    return shape, "bfloat16" if dtype.is_fp8 else dtype.name
