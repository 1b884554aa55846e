"""Finding out from its values which activation a module is, whatever it is called."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..activations import ACTIVATIONS, FUNCTIONS
from .bytecode import global_names, is_straight
from .mixing import is_bare

_VERDICT = "_blasplan_activation"  # on the module, so that its copies have it too
_TOLERANCE = 1e-8  # some spell sqrt(2 / pi) with ten digits; the two GELUs are 5e-4 apart
_NAMES = {id(function): name for function, name in ACTIVATIONS}
_OF_ANY_MODULE = {*vars(nn.Module()), "_is_hf_initialized"}
_SIMPLE = bool, int, float, str, type(None)


def _probe() -> Tensor:
    """Dense near zero, and reaching past any bound at which a function may be clipped."""
    sizes = torch.logspace(-3, 5, 96, dtype=torch.float64, device="cpu")
    return torch.cat([sizes, -sizes])


def _values_and_slopes(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The weights show up a gradient that is in the wrong place."""
    x = x.clone().requires_grad_()
    y = function(x.clone())
    weights = torch.linspace(1, 2, y.numel(), dtype=x.dtype, device="cpu").view(y.shape)
    return torch.cat([y.detach(), torch.autograd.grad(y, x, weights)[0]], -1)


def _identify(function: Callable[[Tensor], Tensor], x: Tensor, form: Any) -> str | None:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            found = _values_and_slopes(function, x)
        except Exception:  # it is some other function, which does not take this
            return None
        for name, known in FUNCTIONS.items():
            expected = _values_and_slopes(form(known), x)
            is_alike = (found.shape, found.dtype) == (expected.shape, expected.dtype)
            if is_alike and torch.allclose(found, expected, _TOLERANCE, _TOLERANCE):
                return name
    return None


def activation_of(function: Callable[[Tensor], Tensor]) -> str | None:
    """The activation whose values and gradients a function has."""
    return _identify(function, _probe().view(2, 4, -1), lambda known: known)


def gate_of(function: Callable[[Tensor], Tensor]) -> str | None:
    """The activation with which a function gates the second half of a matrix by the first."""

    def form(known: Any) -> Any:
        return lambda x: known(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]

    gate = _probe().view(8, -1)
    return _identify(function, torch.cat([gate, gate.roll(5).flip(1)], 1), form)


def _settings(module: nn.Module) -> dict[str, Any]:
    own = vars(module).items()
    return {name: x for name, x in own if name not in _OF_ANY_MODULE and name != _VERDICT}


def _is_pure(function: Any) -> bool:
    """Whether it is torch's, or straight code over torch's functions, so a probe says it all."""
    if isinstance(function, functools.partial):
        return _is_pure(function.func)
    function = getattr(function, "__func__", function)
    if (getattr(function, "__module__", None) or "").split(".")[0] == "torch":
        return True
    if not is_straight(function):
        return False
    used = [function.__globals__.get(name) for name in global_names(function)]
    return all(inspect.ismodule(x) and x.__name__.split(".")[0] in ("torch", "math") for x in used)


def examine(module: nn.Module) -> bool:
    """Whether a module is an activation, in training and in evaluation. It keeps the verdict."""
    settings, forward = _settings(module), type(module).forward
    if module._modules or module._parameters or module._buffers or not _is_pure(forward):
        return False
    if not all(type(x) in _SIMPLE or (callable(x) and _is_pure(x)) for x in settings.values()):
        return False
    was_training, names = module.training, set()
    for is_training in (True, False):
        module.training = is_training
        names.add(activation_of(functools.partial(forward, module)))
    module.training = was_training
    if len(names) > 1 or None in names:
        return False
    vars(module)[_VERDICT] = names.pop(), settings
    return True


class _Tally(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        return func(*args, **kwargs or {})


def is_one_kernel(activation: Any) -> bool:
    """Whether a proven activation is one of torch's functions, and not spelt out in several."""
    if not isinstance(activation, nn.Module):
        return True
    x, tally = _probe(), _Tally()
    with tally:
        activation.forward(x)
    return tally.calls == 1


def proven(activation: Any, keywords: dict[str, Any] | None = None) -> str | None:
    """The name of what a call of `activation` does, if it is known, and may be left out."""
    if not isinstance(activation, nn.Module):
        if not keywords:
            return _NAMES.get(id(activation))
        is_tanh = activation is functional.gelu and keywords == {"approximate": "tanh"}
        return "gelu" if is_tanh else None
    state = activation.__dict__
    if keywords or (verdict := state.get(_VERDICT)) is None:
        return None
    return verdict[0] if verdict[1].items() <= state.items() and is_bare(activation) else None
