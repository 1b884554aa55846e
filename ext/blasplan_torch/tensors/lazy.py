"""Tensors whose numbers are not in memory, and are worked out for each operation that reads them.

An operation with no handler runs on a plain copy. If it writes to that, the copy is stored again.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from .. import _private
from .subclasses import BARE

Handler = Callable[..., Any]  # which may give NotImplemented
FUNCTIONS: dict[Any, Handler] = {}  # for torch's functions, above autograd
OPERATORS: dict[Any, Handler] = {}  # for its operators, below autograd


class Lazy(Tensor):
    """`dequantize` gives its numbers, and `copy_` stores new ones."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _private.without_subclass_functions():
            result = _handled(FUNCTIONS, func, args, kwargs or {})
            return func(*args, **kwargs or {}) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        result = _handled(OPERATORS, func, args, kwargs)
        if result is NotImplemented:  # in inference mode, torch leaves composite operators whole
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if torch.Tag.inplace_view in func.tags:
            raise TypeError(f"{func} would change the shape or the memory of a quantized tensor")
        return (_viewed if func.is_view else _on_copies)(func, args, kwargs)

    @classmethod
    def blank(cls, shape: Any, dtype: torch.dtype, device: torch.device, **layout: Any) -> Self:
        """Never an inference tensor, as torch could not make that a view of an ordinary one."""
        with torch.inference_mode(False):
            made: Self = _private.make_wrapper(cls, shape, dtype=dtype, device=device, **layout)
        return made

    def __setitem__(self, index: Any, value: Any) -> None:
        numbers = self.dequantize()
        numbers[index] = value
        self.copy_(numbers)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A copy. It is read-only, as a write to it would be lost."""
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False
        return array

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError("a quantized tensor has no plain memory to share; dequantize() it")

    def storage(self) -> Any:
        """safetensors asks for it."""
        raise RuntimeError(
            "a quantized tensor has no plain storage; write it with save_pretrained or torch.save, "
            "or dequantize() it"
        )


class View(Lazy):
    """Elements of a quantized tensor that make no quantized tensor, such as a row or a diagonal."""

    whole: Lazy

    def within(self, numbers: Tensor) -> Tensor:
        """Its elements, as a view of all those of `whole`."""
        flat = numbers.view(-1).view(self.dtype)
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    def dequantize(self) -> Tensor:
        return self.within(self.whole.dequantize())

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.dequantize())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def plain(x: Any) -> Any:
    return x.dequantize() if isinstance(x, Lazy) else x


def _handled(handlers: dict[Any, Handler], func: Any, args: Any, kwargs: Any) -> Any:
    return handlers[func](*args, **kwargs) if func in handlers else NotImplemented


def _viewed(func: Any, args: Any, kwargs: Any) -> Any:
    """The operator runs on a meta tensor, which tells where the elements of its results lie."""
    x, *rest = args
    whole = x.whole if type(x) is View else x.detach()
    if type(whole.values) not in BARE:  # it is being traced
        return func(x.dequantize(), *rest, **kwargs)

    def view(found: Tensor) -> View:
        layout = {"strides": found.stride(), "storage_offset": found.storage_offset()}
        made = View.blank(found.shape, found.dtype, x.device, **layout)
        made.whole = whole
        return made

    twin = torch.empty(whole.shape, dtype=whole.dtype, device="meta")
    found = func(x.within(twin) if type(x) is View else twin, *rest, **kwargs)
    return _private.map_only(Tensor, view, found)


def _on_copies(func: Any, args: Any, kwargs: Any) -> Any:
    written = [x for x in _private.written_by(func, args, kwargs) if isinstance(x, Lazy)]
    wholes: dict[int, tuple[Lazy, Tensor]] = {}
    copies: dict[int, Tensor] = {}
    for x in written:
        whole = x.whole if type(x) is View else x
        if id(whole) not in wholes:
            wholes[id(whole)] = whole, whole.dequantize()
        numbers = wholes[id(whole)][1]
        copies[id(x)] = x.within(numbers) if type(x) is View else numbers

    def read(x: Lazy) -> Tensor:
        return copies[id(x)] if id(x) in copies else x.dequantize()

    args, kwargs = _private.map_only(Lazy, read, (args, kwargs))
    result = func(*args, **kwargs)
    if any(copies[id(x)].shape != x.shape for x in written):
        raise ValueError(f"the result of {func} has not the shape of its quantized out")
    if written and func.namespace == "c10d":
        _private.wait_for(result[-1] if isinstance(result, tuple) else result)
    for whole, numbers in wholes.values():
        whole.copy_(numbers)
    originals = {id(copies[id(x)]): x for x in written}
    return _private.map_only(Tensor, lambda y: originals.get(id(y), y), result)


_library = _private.refuse_as_data(Lazy)
