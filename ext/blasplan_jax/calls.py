"""A product in two halves, as JAX wants it: a list of arrays, and all else as one constant."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import blasplan as bp
from blasplan.frontend import Oriented, functions, peel, routines
from blasplan.frontend.arguments import ARRAYS, FUNCTION, NUMBERS, PARTS, Shape, dtype_name
from blasplan.frontend.functions import EXTRAS, RESULTS, Function, Traced
from blasplan.frontend.routines import Problem

from .custom_calls import Specs, buffer_of, numbers_in, specs_of

Pairs = tuple[tuple[str, Any], ...]


class Epilogue(NamedTuple):
    """An epilogue function, with the shape and the dtype of each of its results."""

    function: Function
    kinds: tuple[str, ...]  # of `epilogue_args`
    results: tuple[tuple[Shape, str], ...]
    numbers: str  # a text, in which -0.0 is not 0.0, and NaN is NaN

    @staticmethod
    def of(arguments: Mapping[str, Any], results: Any = None) -> "Epilogue":
        """`arguments` have "a" and "b". Without 64-bit types, indices are int32, as JAX's are."""
        traced, kinds = arguments["epilogue"], functions.sorted_out(arguments["epilogue_args"])[0]
        index = jax.dtypes.canonicalize_dtype(np.int64).name
        forms = results or functions.result_forms(arguments)
        results = tuple([(shape, index if x == "int64" else x) for shape, x, *_ in forms])
        return Epilogue(traced.function, kinds, results, json.dumps(traced.numbers, default=str))

    def arguments(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """It takes its own out of `arrays`, which are by slot."""
        numbers = numbers_in(self.numbers)
        extras = [
            arrays.pop(slot) if kind == "array" else None if kind == "none" else _as_kind(x, kind)
            for slot, kind, x in zip(EXTRAS, self.kinds, numbers, strict=False)
        ]
        return {"epilogue": Traced(self.function, numbers), "epilogue_args": tuple(extras)}


def _as_kind(number: Any, kind: str) -> Any:
    return {"bool": bool, "int": int, "float": float, "complex": complex}[kind](number)


class Form(NamedTuple):
    """Everything about a product but its arrays."""

    slots: tuple[str, ...]  # of the arrays, in their order
    flags: tuple[str, str]
    storage: Pairs  # the scheme and the dtype of each quantized operand
    scalars: Pairs
    options: Pairs
    keeps_aux: bool = False  # then the pre-activation is a second result
    plan: tuple[bool, Any, bool] | None = None  # as `routines.choice_in` gives it
    epilogue: Epilogue | None = None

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
        own = self.epilogue.arguments(by_slot) if self.epilogue else {}
        return a, b, by_slot | own | dict(self.scalars + self.options)

    def whole(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """All arguments, with "a" and "b" among them. Only their shapes and types will be read."""
        a, b, arguments = self.join([bp.Spec(x.shape, x.dtype) for x in arrays])
        return arguments | {"a": a, "b": b}

    def outputs(self) -> tuple[str, ...]:
        """The slots of its results."""
        if self.epilogue:
            return RESULTS[: len(self.epilogue.results)]
        return ("out", "aux")[: 1 + self.keeps_aux]

    def plain_data(self) -> Any:
        """What planning needs of it. Of a scalar that is only its kind."""
        storage = [(name, dataclasses.astuple(x), dtype) for name, (x, dtype) in self.storage]
        kinds = [(name, routines.scalar_kind(value)) for name, value in self.scalars]
        data = self.slots, self.flags, storage, kinds, self.options
        return (
            (*data, (self.epilogue.function.text(), *self.epilogue[1:3])) if self.epilogue else data
        )


def parts_of(name: str, packed: Any) -> dict[str, Any]:
    """The arrays of a quantized operand, by slot."""
    arrays = packed.values, packed.scales, packed.global_scale, packed.zero_points
    return {name + part: x for part, x in zip(PARTS, arrays, strict=True) if x is not None}


def split(
    a: Any, b: Any, arguments: Mapping[str, Any], results: Any = None
) -> tuple[Form, list[Any]]:
    """`results` are the forms of a function's, in place of those that it would have."""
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
        if x is None or name in FUNCTION:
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
    if "epilogue" in arguments:
        extras = arguments.get("epilogue_args", ())
        traced = functions.with_arguments(arguments["epilogue"], extras)
        whole = {**arguments, "a": a, "b": b, "epilogue": traced, "epilogue_args": extras}
        epilogue = Epilogue.of(whole, results)
        own = zip(EXTRAS, extras, epilogue.kinds, strict=False)
        arrays |= {slot: x for slot, x, kind in own if kind == "array"}
        form = form._replace(slots=tuple(arrays), epilogue=epilogue)
    return form, list(arrays.values())


def problem_from(data: Any, specs: Specs, is_repeated: bool = False) -> Problem:
    """From `Form.plain_data`. `specs` has an `aux` beyond the form's slots if that is kept."""
    slots, flags, storage, kinds, options, *function = data
    storage = tuple((name, (bp.QuantScheme(*scheme), dtype)) for name, scheme, dtype in storage)
    form, written = Form(slots, flags, storage, (), options), {"aux": specs.get("aux")}
    for text, own_kinds, results in function:
        zeros = [0] * (parsed := Function.parse(text)).count_numbers()
        form = form._replace(epilogue=Epilogue(parsed, own_kinds, results, json.dumps(zeros)))
        device = specs[slots[0]].device
        written["out"] = tuple([bp.Spec(*x, device=device) for x in results])  # type: ignore[assignment]
    a, b, arguments = form.join([specs[x] for x in slots])
    return routines.problem_of(a, b, arguments | written, kinds, is_repeated)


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
