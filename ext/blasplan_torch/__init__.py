"""torch tensors as blasplan operands. It loads by itself when blasplan first meets a tensor."""

import operator
from collections.abc import Callable
from typing import Any

import torch

import blasplan as bp
from blasplan.frontend import Shortcuts, register_tracer

from . import _private, eager, einsum, formulas
from . import mixture as mixture  # which registers how `experts` routes and sums tensors
from . import weights as weights  # which gives quantized tensors their operators
from .accelerate import accelerate, report
from .accelerate.experts import offer_experts
from .checkpoints.loading import load_checkpoint
from .checkpoints.pretrained import from_pretrained
from .checkpoints.saving.hooks import serve_save_pretrained
from .compile import fused as fused  # which defines Inductor's operators, and imports `pickles`
from .enabling import enabled
from .loss import linear_cross_entropy
from .nn.adapters import serve_peft
from .nn.linear import Linear
from .tensors import memory, reading, subclasses
from .tensors.operands import METHODS

__all__ = [
    "Linear", "accelerate", "enabled", "from_pretrained", "linear_cross_entropy", "load_checkpoint",
    "report",
]  # fmt: skip


class _Tracer:
    """It imports late, because the compiler takes seconds to import."""

    def product(self, a: Any, b: Any, arguments: Any, plan: Any) -> Any:
        from .compile.products import product

        return product(a, b, arguments, plan)

    def contraction(self, request: Any, operands: Any, arguments: Any) -> Any:
        from .compile.contractions import contraction

        return contraction(request, operands, arguments)

    def grouped(self, a: Any, b: Any, arguments: Any, plan: Any) -> Any:
        from .compile.lists import lists

        return lists(a, b, arguments, plan)

    def experts(self, arrays: Any, options: Any) -> Any:
        from .compile.products import experts

        return experts(arrays, options)

    def conversion(self, x: Any, *scheme: Any) -> Any:
        from .compile.conversions import conversion

        return conversion(x, *scheme)

    def outside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        from .compile.tracing import outside_the_graph

        return outside_the_graph(function, args, kwargs)

    def methods(self, x: Any) -> Any:
        return METHODS if isinstance(x, torch.Tensor) else None


register_tracer(
    _Tracer(), is_tracing=torch.compiler.is_dynamo_compiling, is_watching=_private.frame_evaluator
)
for _function, _name in formulas.NAMED:
    bp.register_activation(_function, _name)
offer_experts()
serve_peft()
serve_save_pretrained()
# Last, so that no tensor is served by an extension whose import was cut short.
bp.register_array_library(
    torch.Tensor,
    view=reading.view,
    empty=memory.empty,
    stream=memory.current_stream,
    is_lazy=torch.Tensor.is_neg,
    written=_private.increment_versions,
    interceptor=bp.Interceptor(
        operator.attrgetter("requires_grad"),
        eager.wants,
        eager.intercept,
        eager.check,
        einsum.intercept,
        eager.intercept_lists,
    ),
    release=memory.release,
    methods=METHODS,
    shortcuts=Shortcuts(
        is_ordinary=subclasses.is_ordinary,
        bounds=_private.storage_bounds(),
        empty_strided=memory.empty_strided,
        empty_each=memory.empty_each,
        is_conj=torch.Tensor.is_conj,
    ),
)
