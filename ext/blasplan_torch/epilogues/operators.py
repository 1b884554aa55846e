"""`blasplan::fused`, `blasplan::fused_backward`, and the autograd node that goes around them.

The compiler traces `multiply`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

import blasplan as bp
from blasplan.frontend import arguments, functions
from blasplan.frontend.arguments import DIFFERENTIABLE, FUNCTION
from blasplan.frontend.backward import saving
from blasplan.frontend.functions import CONTAINERS, EXTRAS

from .. import _private, ops
from ..autograd import gradients, transforms
from ..autograd.operators import as_batch
from ..tensors.dtypes import BY_NAME
from ..tensors.operands import Operand, needs_gradient
from . import backward, calls
from .calls import FIRST_ARRAY, Epilogue, arguments_of, parsed

_SCHEMA = f"(str function, Tensor[] arrays, {ops.LISTED}) -> Tensor[]"


def _flat(inputs: Sequence[Any], keywords: Any = ()) -> list[Any]:
    """Of an operator's inputs, from which torch may leave the defaults off."""
    named = dict(zip(("function", "arrays", *ops.INPUTS), inputs, strict=False), **dict(keywords))
    return [named["function"], *ops.in_order(named), *named["arrays"]]


def _define(name: str, run: Callable[..., Any], new: Callable[..., Any]) -> tuple[Any, Any]:
    """An operator, and a function that calls it on flat inputs. An empty tensor follows its
    results, as Inductor's C++ crashes on a list of one."""

    def padded(function: Callable[..., Any]) -> Callable[..., list[Tensor]]:
        return lambda *inputs: [*function(*_flat(inputs)), inputs[2].new_empty(0)]

    operator = torch.library.custom_op(name, padded(run), mutates_args=(), schema=_SCHEMA)
    operator.register_fake(padded(new))

    def call(*inputs: Any) -> tuple[Tensor, ...]:
        return tuple(operator(inputs[0], list(inputs[FIRST_ARRAY:]), *inputs[1:FIRST_ARRAY])[:-1])

    return operator, call


def _run(*inputs: Any) -> tuple[Tensor, ...]:
    return tuple(calls.run(arguments_of(inputs)))


def _new_results(*inputs: Any) -> list[Tensor]:
    forms = functions.result_forms(arguments_of(inputs))
    return [inputs[1].new_empty(shape, dtype=BY_NAME[dtype]) for shape, dtype, _ in forms]


def _new_gradients(*inputs: Any) -> list[Tensor]:
    return [backward.new_like(inputs[i], inputs[i].dtype) for i in parsed(inputs[0]).wanted]


_operator, _fused = _define("blasplan::fused", _run, _new_results)
_backward_operator, _fused_backward = _define(
    "blasplan::fused_backward", backward.run, _new_gradients
)


@register_flop_formula([torch.ops.blasplan.fused, torch.ops.blasplan.fused_backward], get_raw=True)
def _flops(*inputs: Any, out_val: Any = None, **named: Any) -> int:
    """The product once, and once more for each operand's gradient."""
    call = arguments_of(flat := _flat(inputs, named))
    count = 1 + len({1, 2} & {*parsed(flat[0]).wanted})
    return count * arguments.flops(call["a"].shape, call["b"].shape, call)


def _refuse(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise bp.UnsupportedError(
            bp.Refusal.GRADIENT,
            f"a call with an epilogue function has no {what}; call the function on the product",
        )

    return refuse


_refuse_second, refuse_forward = _refuse("second derivative"), _refuse("forward mode")
_refuse_batched = _refuse("is_grads_batched, though it has torch.func.jacrev")


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.inputs = [None if isinstance(x, Tensor) else x for x in inputs]
    tensors = [x if isinstance(x, Tensor) else None for x in inputs]
    ctx.save_for_backward(*tensors, *[output[i] for i in parsed(inputs[0]).saved])


def _gradients(ctx: Any, needs: Sequence[bool], grads: Sequence[Any]) -> list[Any]:
    """Of the flat inputs."""
    tensors, epilogue = ctx.saved_tensors, parsed(ctx.inputs[0])
    inputs = [y if x is None else x for x, y in zip(tensors, ctx.inputs, strict=False)]
    given = {i: gradients.in_memory(x) for i, x in enumerate(grads) if x is not None}
    wanted, call = [i for i, is_needed in enumerate(needs) if is_needed], arguments_of(inputs)
    plain = [*EXTRAS, *[name for name in DIFFERENTIABLE if isinstance(call.get(name), Tensor)]]
    if any(epilogue.names()[i] not in plain for i in wanted):
        gradients.refuse_packed()
    if any(map(_private.is_batched_gradient, given.values())):
        _refuse_batched()
    found: dict[int, Tensor] = {}
    if given:
        text = epilogue._replace(given=tuple(given), wanted=tuple(wanted)).text()
        is_followed = _private.is_followed() or torch.compiler.is_compiling()
        run = _fused_backward if is_followed or torch.is_grad_enabled() else backward.run
        run = _transformable_backward if transforms.is_active() else run
        results = run(text, *inputs[1:], *tensors[len(inputs) :], *given.values())
        found = dict(zip(wanted, results, strict=True))
    return [found.get(i) for i in range(len(inputs))]


def _backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    return tuple(_gradients(ctx, ctx.needs_input_grad, grads))


def _operator_backward(ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
    needs = ctx.needs_input_grad
    found = _gradients(ctx, [x is True for x in _flat(needs)], grads[:-1])
    return (None, found[FIRST_ARRAY:], *found[1:FIRST_ARRAY])[: len(needs)]


def _mapped(size: int, dims: Any, inputs: list[Any]) -> Any:
    """The mapped axis as a batch axis of one product, or None where it cannot be that."""
    if not (size and (batch := as_batch(size, dims[1:FIRST_ARRAY], inputs[1:FIRST_ARRAY]))):
        return None
    pairs = list(zip(inputs, dims, strict=True))
    single = arguments_of([x if dim is None else x.select(dim, 0) for x, dim in pairs])
    text = parsed(inputs[0])._replace(function=functions.batched(single, batch[1])).text()
    arrays = [x[None] if dim is None else x.movedim(dim, 0) for x, dim in pairs[FIRST_ARRAY:]]
    try:
        functions.result_forms(arguments_of(batched := [text, *batch[0], *arrays]))
    except bp.UnsupportedError:
        return None
    results = _transformable(*batched)
    own = tuple([x if len(x) == size else x[0] for x in results])
    return own, tuple([0 if len(x) == size else None for x in results])


_operator.register_autograd(
    _operator_backward, setup_context=lambda ctx, inputs, output: _save(ctx, _flat(inputs), output)
)
_backward_operator.register_autograd(_refuse_second)
_transformable = transforms.transformable(_fused, _save, _backward, refuse_forward, _mapped)
_transformable_backward = transforms.transformable(
    _fused_backward, lambda *_: None, _refuse_second, _refuse_second
)


class BlasplanFused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        _save(ctx, inputs, results := _run(*inputs))
        return results

    backward = staticmethod(_backward)


_apply = _private.direct_apply(BlasplanFused)


def transformed(*inputs: Any) -> Any:
    return _transformable(*inputs)


def wanted_in(call: dict[str, Any]) -> list[str]:
    """The names of the tensors that need a gradient."""
    named = [
        *[(x, call.get(x)) for x in DIFFERENTIABLE],
        *zip(EXTRAS, call["epilogue_args"], strict=False),
    ]
    return [name for name, x in named if needs_gradient(x)]


def text_of(call: dict[str, Any], wanted: Sequence[str]) -> str:
    """With further results, if the backward pass for these can use any."""
    traced, kinds = call["epilogue"], functions.sorted_out(call["epilogue_args"])[0]
    try:
        function, saved = saving(call, wanted) if wanted else (traced.function, ())
    except (TypeError, ValueError, bp.UnsupportedError) as error:
        traced.locate(error)
        raise
    return Epilogue(function, traced.numbers, kinds, saved).text()


def multiply(
    a: Operand,
    b: Operand,
    kwargs: dict[str, Any],
    text: str,
    arrays: Sequence[Tensor],
    is_seen: bool,
) -> Any:
    """All results. `is_seen` says that a mode or the compiler needs the operator."""
    inputs = text, *ops.in_order(ops.named_inputs(a, b, kwargs, False)), *arrays
    if transforms.is_active():
        return transformed(*inputs)
    return _fused(*inputs) if is_seen else _apply(*inputs)


def call(a: Operand, b: Operand, kwargs: dict[str, Any], is_seen: bool) -> Any:
    """What an intercepted call returns."""
    extras = tuple(kwargs.get("epilogue_args", ()))
    own = {name: x for name, x in kwargs.items() if name not in FUNCTION}
    whole = own | {"a": a, "b": b, "epilogue_args": extras}
    if "activation" in own:
        whole["activation"] = arguments.activation_name(own["activation"])
    whole["epilogue"] = traced = functions.with_arguments(kwargs["epilogue"], extras)
    arrays = [x for x in extras if isinstance(x, Tensor)]
    results = multiply(a, b, own, text_of(whole, wanted_in(whole)), arrays, is_seen)
    return CONTAINERS[traced.function.container](list(results[: len(traced.function.results)]))
