"""The static cache of a graph, and how it stands in for the dynamic one that `generate` holds."""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

_FULL, _SLIDING = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer
_ATTRIBUTES = vars(cache_utils.DynamicCache()).keys()
_SHORTEST, _DOUBLING = 256, 1024  # tokens


def is_usual(cache: Any) -> bool:
    """Whether it is one that `generate` made, of nothing but keys and values."""
    if type(cache) is not cache_utils.DynamicCache:
        return False
    layers: list[Any] = cache.layers
    return (
        vars(cache).keys() == _ATTRIBUTES  # a caller's own is marked
        and not cache.offloading
        and all(
            type(x) in (_FULL, _SLIDING)
            and type(x.keys) is type(x.values) is Tensor
            and x.keys.ndim == x.values.ndim == 4
            and not getattr(x, "record_past", False)
            for x in layers
        )
        and len({x.get_seq_length() for x in layers}) == 1
    )


def is_static(cache: Any) -> bool:
    """Whether a step changes nothing in it but its tensors. A sliding window counts on the host."""
    return (
        type(cache) is cache_utils.StaticCache
        and not cache.offloading
        and all(type(x) is cache_utils.StaticLayer for x in cache.layers)
    )


def capacity_for(length: int) -> int:
    """It depends on nothing else, so neither do the bits. Long ones have two steps an octave."""
    power = max(_SHORTEST, 1 << (length - 1).bit_length())
    return 3 * power // 4 if power > _DOUBLING and 4 * length <= 3 * power else power


def among(inputs: dict[str, Any]) -> Any:
    return next((x for x in inputs.values() if isinstance(x, cache_utils.Cache)), None)


def tensors_of(cache: Any) -> list[Tensor]:
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


def size_of(cache: Any, capacity: int) -> int:
    """In bytes, of the buffers for it."""
    return capacity * sum([x[:, :, :1].numel() * x.itemsize for x in tensors_of(cache)])


def detach(cache: Any) -> None:
    """Give it memory of its own."""
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys.clone(), layer.values.clone()


class _Layer(cache_utils.StaticLayer):  # type: ignore[no-untyped-call]
    """For one step. All layers share their position, which spares each three kernels.

    One with a sliding window has every position too, and the model's mask hides the old ones.
    """

    keys: Tensor
    values: Tensor

    def __init__(self, keys: Tensor, values: Tensor, position: Tensor, is_sliding: bool) -> None:
        super().__init__(keys.shape[2])
        self.keys, self.values, self.device, self.dtype = keys, values, keys.device, keys.dtype
        self.cumulative_length, self.is_sliding = position, is_sliding
        self.is_initialized, self.updates = True, 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.updates += 1
        index = self.cumulative_length.view(1)
        for buffer, new in (self.keys, key_states), (self.values, value_states):
            buffer.index_copy_(2, index, new.to(buffer.dtype))  # which under autocast may be wider
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.cumulative_length + self.updates if self.updates else self.cumulative_length


class _Cache(cache_utils.StaticCache):
    def __init__(self, layers: list[Any]) -> None:
        cache_utils.Cache.__init__(self, layers=layers)


class Buffers:
    """Keys and values like those of a dynamic cache, with room for `capacity` tokens."""

    def __init__(self, cache: Any, capacity: int) -> None:
        tensors = [x.new_empty(*x.shape[:2], capacity, x.shape[3]) for x in tensors_of(cache)]
        self._layers = list(zip(tensors[::2], tensors[1::2], cache.is_sliding, strict=True))
        self._tensors = tensors
        self.position = torch.zeros((), dtype=torch.long, device=tensors[0].device)

    def load(self, cache: Any) -> None:
        """The rest is cleared, as a NaN there would get through any mask."""
        end = cache.get_seq_length()
        for buffer, x in zip(self._tensors, tensors_of(cache), strict=True):
            buffer.zero_()[:, :, end - x.shape[2] : end] = x

    def show(self, cache: Any, length: int) -> None:
        """Make `cache` what it would be after so many tokens, in views of these buffers."""
        for layer, (keys, values, is_sliding) in zip(cache.layers, self._layers, strict=True):
            kept = length
            if is_sliding:
                kept, layer.cumulative_length = min(length, layer.sliding_window - 1), length
            layer.keys = keys.narrow(2, length - kept, kept)
            layer.values = values.narrow(2, length - kept, kept)

    def as_cache(self) -> Any:
        """For one step at `position`."""
        return _Cache([_Layer(k, v, self.position, sliding) for k, v, sliding in self._layers])
