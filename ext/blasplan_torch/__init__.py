"""torch tensors as blasplan operands. It loads by itself when blasplan first meets a tensor."""

import operator
from collections.abc import Callable
from typing import Any

import torch

import blasplan as bp
from blasplan.frontend import Shortcuts, register_tracer

from . import contractions, memory, reading, subclasses
from . import inductor as inductor  # which defines an operator
from .acceleration.accelerating import accelerate
from .acceleration.experts import offer_experts
from .acceleration.reporting import report
from .activations import ACTIVATIONS
from .checkpoints.loading import load_checkpoint
from .eager import check, intercept, wants
from .enabling import enabled
from .linear import Linear
from .methods import METHODS
from .saving import guard_save_pretrained

__all__ = ["Linear", "accelerate", "enabled", "load_checkpoint", "report"]


class _Tracer:
    """It imports late, because the compiler takes seconds to import."""

    def product(self, a: Any, b: Any, arguments: Any, plan: Any) -> Any:
        from .compiling import intercept

        return intercept(a, b, arguments, plan)

    def contraction(self, request: Any, operands: Any, arguments: Any) -> Any:
        from .compiled_contractions import intercept

        return intercept(request, operands, arguments)

    def outside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        from .compiling import outside_the_graph

        return outside_the_graph(function, args, kwargs)

    def methods(self, x: Any) -> Any:
        return METHODS if isinstance(x, torch.Tensor) else None


register_tracer(
    _Tracer(),
    is_tracing=torch.compiler.is_dynamo_compiling,
    is_watching=torch._C._dynamo.eval_frame.get_eval_frame_callback,
)
for _function, _name in ACTIVATIONS:
    bp.register_activation(_function, _name)
offer_experts()
guard_save_pretrained()
# Last, so that no tensor is served by an extension whose import was cut short.
bp.register_array_library(
    torch.Tensor,
    view=reading.view,
    empty=memory.empty,
    stream=memory.current_stream,
    is_lazy=torch.Tensor.is_neg,
    written=torch._C._increment_version,
    interceptor=bp.Interceptor(
        operator.attrgetter("requires_grad"), wants, intercept, check, contractions.intercept
    ),
    release=memory.release,
    methods=METHODS,
    shortcuts=Shortcuts(
        is_ordinary=subclasses.is_ordinary,
        bounds=reading.bounds(),
        empty_strided=memory.empty_strided,
    ),
)
