"""A step that transformers compiles, over its own static cache, in a graph of ours.

The compiler's graphs have the GPU wait at each step while Dynamo evaluates its guards, which takes
about as long as a 4-bit model's kernels. Here it evaluates them only for a capture.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .. import _private
from . import caches, capture
from .graphs import Graphs, UnsuitedError
from .state import State
from .step import CONSTANTS, Output, is_prompt, why_not


class _Inputs:
    """Those of a step but for its cache. A model may have a dictionary of masks."""

    def __init__(self, inputs: dict[str, Any], cache: Any) -> None:
        self._cache_names = [name for name, x in inputs.items() if x is cache]
        others = {name: x for name, x in inputs.items() if x is not cache}
        self.leaves, self._structure = _private.flatten(others)
        if not all(type(x) is Tensor or type(x) in CONSTANTS for x in self.leaves):
            raise UnsuitedError("its inputs are not tensors, numbers and one cache")
        kinds = [(x.shape, x.dtype, x.device) if type(x) is Tensor else x for x in self.leaves]
        self.signature: Hashable = *self._cache_names, str(self._structure), *kinds

    def of(self, leaves: list[Any], cache: Any) -> dict[str, Any]:
        others: dict[str, Any] = _private.unflatten(leaves, self._structure)
        return others | dict.fromkeys(self._cache_names, cache)


class _Step:
    """For the inputs that have the signature of these. Its graph writes to the caller's cache."""

    size = 0

    def __init__(self, inputs: _Inputs) -> None:
        with torch.inference_mode(False):  # or only calls in that mode could write to them
            self.leaves = [x.clone() if type(x) is Tensor else x for x in inputs.leaves]
        self._output = Output()

    def capture(self, forward: Callable[[], Any], cache: Any, device: torch.device) -> None:
        self._graph = capture.Graph(lambda: self._output.tensors_of(forward(), cache), device)

    def replay(self, inputs: _Inputs, cache: Any) -> Any:
        for buffer, x in zip(self.leaves, inputs.leaves, strict=True):
            if type(x) is Tensor:
                buffer.copy_(x)
        return self._output.of(self._graph.replay(), cache)


class CompiledDecoding:
    """It stands for `stock`, transformers' compiled call, during one call of `generate`."""

    def __init__(self, model: Any, stock: Any, settings: dict[str, Any], graphs: Graphs) -> None:
        self._model, self._stock, self._settings, self._graphs = model, stock, settings, graphs
        self._is_replaying, self._has_compiled = True, False
        self._step: _Step | None = None

    def __call__(self, **inputs: Any) -> Any:
        if self._is_replaying and not is_prompt(inputs):
            try:
                cache = caches.among(inputs)
                return (self._later if self._step else self._first)(inputs, cache)
            except UnsuitedError as error:
                self._stop(error)
        return self._stock(**inputs)

    def _stop(self, error: UnsuitedError) -> None:
        self._is_replaying, self._graphs.reason = False, str(error)

    def _later(self, named: dict[str, Any], cache: Any) -> Any:
        inputs = _Inputs(named, cache)
        if cache is not self._cache or inputs.signature != self._signature:
            raise UnsuitedError("its inputs change from step to step")
        if self._cache_state.has_changed():
            raise UnsuitedError("its cache changes between the steps")
        if self._state.has_changed():
            raise UnsuitedError("the model changed during the call")
        assert self._step is not None
        return self._step.replay(inputs, cache)

    def _first(self, named: dict[str, Any], cache: Any) -> Any:
        model, graphs, device = self._model, self._graphs, self._model.device
        if not caches.is_static(cache):
            raise UnsuitedError("its static cache has more than keys and values of full length")
        if why := why_not(model, named):
            raise UnsuitedError(why)
        inputs = _Inputs(named, cache)
        self._cache, self._signature = cache, inputs.signature
        self._state = State(model, device)
        self._cache_state = State([vars(x) for x in (cache, *cache.layers)], device)
        graphs.follow(self._state)
        graphs.reason = None
        where = *self._cache_state.fingerprint, capture.stream_of(device)
        key = repr(self._settings), inputs.signature, where
        if step := graphs.take(key):
            output = step.replay(inputs, cache)
        else:
            output, step = self._captured(inputs)
        if step:
            graphs.give(key, step, self._state.fingerprint)
        self._step = step
        return output

    def _captured(self, inputs: _Inputs) -> tuple[Any, _Step | None]:
        """The step runs for real, and is then captured for the later ones, which runs nothing."""
        step, model = _Step(inputs), self._model
        compiled = torch.compile(model.__call__, **_private.without_cuda_graphs(self._settings))

        def forward() -> Any:
            return compiled(**inputs.of(step.leaves, self._cache))

        with capture.preparing():
            output, had_compiled, self._has_compiled = forward(), self._has_compiled, True
            if not had_compiled and self._state.has_changed():  # Dynamo marks what it traces
                return output, None
            try:
                with self._graphs.remembering_failure(model):
                    self._state.check_untouched()
                    step.capture(forward, self._cache, model.device)
            except UnsuitedError as error:
                self._stop(error)
                return output, None
        return output, step
