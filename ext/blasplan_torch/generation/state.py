"""What a graph takes for granted about a model, and whether that still holds."""

import itertools
import operator
import sys
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from .._private import (
    GLOBAL_FORWARD_HOOKS,
    MODULE_INTERNALS,
    forward_hooks_of,
    function_modes,
    is_call_replaced,
    version_of,
    without_subclass_functions,
)
from ..nn.subclassing import origin
from .graphs import UnsuitedError

_SCALARS = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device))
_COLLECTIONS = list, tuple, set, frozenset
_CODE = FunctionType, BuiltinFunctionType, type
# Its hooks stay for good once hidden states have been asked for, and otherwise do nothing.
_RECORDER = "transformers.utils.output_capturing"


def _switches(device: torch.device) -> list[Any]:
    """Those of torch's that choose kernels."""
    cuda, matmul = torch.backends.cuda, torch.backends.cuda.matmul
    return [
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype(),
        matmul.fp32_precision,
        matmul.allow_fp16_accumulation,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
        *map(type, function_modes()),
    ]


def _drops(module: nn.Module) -> bool:
    """Whether it has a rate of dropout."""
    is_dropout = "Dropout" in type(module).__name__
    return any(
        type(x) is float and x > 0 and (is_dropout or "drop" in name or "jitter" in name)
        for name, x in vars(module).items()
    )


class State:
    """A model or a cache as it is now. It keeps their memory alive, and its `fingerprint` does not.

    That has every attribute of the modules and of their configurations, where each tensor lies,
    and the functions of the modules' classes and files.
    """

    def __init__(self, model: nn.Module | list[Any], device: torch.device) -> None:
        self.fingerprint = _switches(device)
        self.obstacle: str | None = None  # why no graph can stand for the model
        self._device = device
        self._seen: dict[int, int] = {}
        self._containers: list[Any] = []
        self._tensors: list[Tensor] = []
        self._states: list[Tensor] = []
        self._types: dict[type, None] = {}
        self._watch_hooks(GLOBAL_FORWARD_HOOKS)
        with without_subclass_functions():  # which would slow each getter of a quantized weight
            self._add(model)
        self._add_code()
        self._empty = list(itertools.filterfalse(len, self._containers))  # as most are
        self._containers = list(filter(len, self._containers))
        self._members = list(itertools.chain.from_iterable(self._containers))
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self.storages = list(map(Tensor.untyped_storage, self._tensors))
        self._versions = list(map(version_of, self._states))

    def has_changed(self) -> bool:
        """It is quick enough to ask at every step."""
        members = itertools.chain.from_iterable(self._containers)
        return (
            any(self._empty)
            or sum(map(len, self._containers)) != len(self._members)
            or not all(map(operator.is_, members, self._members))
            or list(map(Tensor.data_ptr, self._tensors)) != self._addresses
        )

    def check_untouched(self) -> None:
        """After a step. It must not have written to any tensor but a parameter either."""
        if self.has_changed() or list(map(version_of, self._states)) != self._versions:
            raise UnsuitedError("a step changes its attributes or its buffers")

    def _add(self, x: Any) -> None:
        if type(x) in _SCALARS or isinstance(x, _CODE):
            self.fingerprint.append(x)
        elif type(x) is MethodType:  # of which each look-up makes another
            self.fingerprint.append((x.__func__, id(x.__self__)))
        elif isinstance(x, _COLLECTIONS):
            self._containers.append(x)
            self.fingerprint.append(len(x))
            for each in list(x):
                self._add(each)
        elif id(x) in self._seen:
            self.fingerprint.append(("as before", self._seen[id(x)]))
        else:
            self._seen[id(x)] = len(self.fingerprint)
            if isinstance(x, dict):
                self._add_items(x)
            elif isinstance(x, nn.Module):
                self._add_module(x)
            elif isinstance(x, Tensor):
                self._add_tensor(x)
            elif isinstance(x, PreTrainedConfig):
                self._add_items(vars(x))
            else:
                self.fingerprint.append((type(x), id(x)))

    def _add_items(self, items: dict[Any, Any], ignored: frozenset[str] = frozenset()) -> None:
        self._containers.append(items.values())
        for name in list(itertools.filterfalse(ignored.__contains__, items)):
            x = items.get(name)
            self.fingerprint.append(name if type(name) in _SCALARS else id(name))
            if type(x) in _SCALARS:
                self.fingerprint.append(x)
            elif type(x) is dict and not x:
                self._containers.append(x)
                self.fingerprint.append(dict)
            else:
                self._add(x)

    def _add_tensor(self, x: Any) -> None:
        is_parameter = isinstance(x, nn.Parameter)
        if x.device != self._device:
            self.fingerprint.append((id(x), version_of(x)))  # a graph may have its value
            if is_parameter:
                self.obstacle = "its weights are not all on one GPU"
        elif hasattr(x, "__tensor_flatten__"):
            self.fingerprint.append((type(x), x.shape, x.dtype))
            self._containers.append(vars(x).values())
            for part in [getattr(x, name) for name in x.__tensor_flatten__()[0]]:
                self._add(part)
        elif x.layout is torch.strided and x.__torch_dispatch__ is Tensor.__torch_dispatch__:
            self.fingerprint.append((x.data_ptr(), x.shape, x.stride(), x.dtype))
            self._tensors.append(x)
            self._states += [x] * (not is_parameter)
        else:
            self.obstacle = "it has a sparse tensor, or one that hides its memory"

    def _add_module(self, module: nn.Module) -> None:
        self.fingerprint.append(type(module))
        self._types[type(module)] = None
        self._watch_hooks(forward_hooks_of(module))
        if is_call_replaced(module):
            self.obstacle = "a module has a patched or compiled forward"
        if module.training and _drops(module):
            self.obstacle = "a module with dropout is in training mode"
        self._add_items(vars(module), MODULE_INTERNALS)

    def _watch_hooks(self, tables: Any) -> None:
        for hooks in tables:
            self._containers.append(hooks)
            if hooks and any((origin(x) or ("",))[0] != _RECORDER for x in hooks.values()):
                self.obstacle = "a module has a hook"

    def _add_code(self) -> None:
        classes = dict.fromkeys([base for cls in self._types for base in cls.__mro__])
        files = dict.fromkeys([sys.modules.get(cls.__module__) for cls in classes])
        for home in *classes, *filter(None, files):
            self.fingerprint += [x for x in list(vars(home).values()) if type(x) is FunctionType]
