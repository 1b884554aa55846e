"""How much work a product needs, to hide what taking it over costs the host.

The compiler traces this file.
"""

from typing import Any

from blasplan.frontend import constant

LEAST_WORK = 1 << 34  # multiply-adds, which take an H100 about as long as our checks take the host


@constant
def _will_be_replayed() -> bool:
    """Whether the compiler makes CUDA graphs of this frame, in which the host's time is spared."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    backend = InstructionTranslator.current_tx().output.compiler_fn
    settings: Any = getattr(backend, "get_compiler_config", dict)()
    return bool(settings and settings.get("triton.cudagraphs"))


def is_brief_when_compiled(size: Any, least: int) -> bool:
    """No for a length that may vary: the compiler would compile again for a test of that."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(size < least) and not _will_be_replayed()
