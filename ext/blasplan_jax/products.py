"""The primitive `blasplan_matmul`. It is planned when XLA's program is built for a platform."""

from typing import Any

import jax

import blasplan as bp
from blasplan.frontend import HOST, routines
from blasplan.frontend.arguments import INDICES, NUMBERS, completed
from blasplan.frontend.functions import CONTAINERS

from . import custom_calls
from .arrays import as_jax, new_type
from .calls import Form, aux_type, problem_from, problem_of, split
from .custom_calls import Job, Specs, bind, buffer_of, run

_BAD_VALUE = "blasplan: ValueError: "


def _result_types(*inputs: Any, form: Form) -> list[Any]:
    problem = problem_of(form, inputs)
    types = [(problem.out.shape, problem.out.dtype.name), *[aux_type(problem)] * form.keeps_aux]
    return [new_type(*x, inputs) for x in (form.epilogue.results if form.epilogue else types)]


def _make(details: Any, specs: Specs) -> routines.Routine:
    data, choice, *is_repeated = details  # which older executables lack
    return routines.for_product(problem_from(data, specs, *is_repeated), choice)


def _lower(ctx: Any, *operands: Any, device: int, form: Form) -> Any:
    slots = *form.slots, *form.outputs()
    buffers = list(map(buffer_of, slots, (*ctx.avals_in, *ctx.avals_out)))
    sources, (is_for_host, choice, is_repeated) = list(operands), form.plan or (None, None, False)
    choice = choice if is_for_host == (device == HOST) else None
    for i, slot in enumerate(form.slots):
        # A plan was made for C order, and packed values must stay in it.
        if slot in ("a", "b") and choice is None and slot not in dict(form.storage):
            sources[i], buffers[i] = custom_calls.untransposed(operands[i], buffers[i])
    if choice is None:
        is_repeated = sources[0] == sources[1]
    data = form.plain_data()
    problem = problem_from(data, custom_calls.specs_of(buffers, device), is_repeated)
    scalars = [dict(form.scalars).get(name, 1) for name in NUMBERS]
    job = Job("matmul", (data, routines.for_product(problem, choice).choice, is_repeated), scalars)
    job = job._replace(numbers=form.epilogue.numbers) if form.epilogue else job
    return custom_calls.emit(ctx, sources, job, buffers, device)


primitive = custom_calls.define("blasplan_matmul", _result_types, _lower)
custom_calls.register_maker("matmul", _make)


def multiply(a: Any, b: Any, **arguments: Any) -> Any:
    """`matmul`, for arguments that are known to be well formed."""
    form, arrays = split(a, b, arguments)
    return bind(primitive, *arrays, form=form)[0]


def intercept(a: Any, b: Any, arguments: dict[str, Any], plan: bp.Plan | None) -> Any:
    arguments = completed(arguments, plan)
    form, arrays = split(a, b, arguments)
    if any(isinstance(x, bp.Spec) for x in arrays):
        raise TypeError("a Spec has no elements, so it can only be used for planning")
    arrays = list(map(as_jax, arrays))
    if plan is not None:
        form = form._replace(plan=routines.choice_in(plan, problem_of(form, arrays)))
    is_indexed = not set(INDICES).isdisjoint(form.slots)
    results = _with_indices(form, arrays) if is_indexed else run(primitive, arrays, form=form)
    return CONTAINERS[form.epilogue.function.container](results) if form.epilogue else results[0]


def _with_indices(form: Form, arrays: list[Any]) -> Any:
    """The host checks them as it runs. An eager call waits for that, to raise as NumPy's does."""
    try:
        result, *_ = results = run(primitive, arrays, form=form)
        if (
            not isinstance(result, jax.core.Tracer)
            and next(iter(result.devices())).platform == "cpu"
        ):
            result.block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if _BAD_VALUE not in str(error):
            raise
        raise ValueError(str(error).partition(_BAD_VALUE)[2]) from None
    return results
