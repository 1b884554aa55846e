"""A step of LoRA with PEFT on a Llama of 1B parameters, in bfloat16 and in 4 bits, in wall time."""

import copy
from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import blasplan as bp
from blasplan_torch import accelerate

from .llama import SIZES, build
from .report import table
from .timing import medians, wall_clock


class Phase(NamedTuple):
    sequences: int
    tokens: int
    autocast: bool = False
    checkpointing: bool = False

    def __str__(self) -> str:
        options = [name for name in self._fields[2:] if getattr(self, name)]
        return ", ".join([f"{self.sequences} x {self.tokens}", *options])


_SIZES = SIZES | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
PHASES = Phase(4, 1024), Phase(1, 256), Phase(4, 1024, True), Phase(4, 1024, True, True)
_RANK, _ROUNDS = 16, 7


def contenders() -> dict[str, Any]:
    """Their weights and their adapters have the same numbers."""
    import peft

    plain = build(_SIZES | {"tie_word_embeddings": True})
    packed = accelerate(copy.deepcopy(plain), weights=bp.schemes.Q4_0)
    plain.load_state_dict(packed.state_dict())
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=_RANK, target_modules="all-linear")
    models = {}
    for name, base in ("bfloat16", plain), ("Q4_0", packed):
        torch.manual_seed(0)
        models[name] = peft.get_peft_model(base, copy.deepcopy(config)).train()
    return models


def step(model: Any, phase: Phase) -> Callable[[], list[Tensor]]:
    """It gives the gradients. The rate of learning is zero, so that the models stay alike."""
    if phase.checkpointing:  # which stays on, so that phase is the last
        model.gradient_checkpointing_enable()
    adapters = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=0, fused=True)
    torch.manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, phase[:2], device=model.device)

    def run() -> list[Tensor]:
        optimizer.zero_grad()
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=phase.autocast):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return [x.grad for x in adapters]

    return run


def checked_steps(models: dict[str, Any], phase: Phase) -> dict[str, Callable[[], object]]:
    steps = {name: step(model, phase) for name, model in models.items()}
    expected, found = (torch.cat([x.flatten() for x in run()]) for run in steps.values())
    if not (error := (found - expected).norm() / expected.norm()) < 0.1:
        raise AssertionError(f"the gradients differ by {error:.3f}")
    return dict(steps)


def run(options: Namespace) -> str:
    models, lines = contenders(), []
    for phase in PHASES:
        clocks = {name: wall_clock(x, 1000) for name, x in checked_steps(models, phase).items()}
        plain, packed = medians(clocks, _ROUNDS).values()
        lines.append((phase, plain, packed, plain / packed))
    return table(("Llama 1B, a step of LoRA", "bfloat16, ms", "Q4_0, ms", "Speed-up"), lines)
