"""A plan in words, and as plain data."""

import contextlib
from collections.abc import Hashable
from types import SimpleNamespace

from ..core.dtypes import C64, F32
from ..core.errors import UnsupportedError
from ..core.views import extents_text
from ..engines import engine_for
from ..kernels.common.kernel import Fused
from ..operands.libraries import device_name
from ..problem.function import results_of
from ..problem.problem import Operand, Problem
from ..steps.cublaslt import Gemm
from ..steps.machine import Machine
from ..steps.schedule import Schedule
from ..steps.step import Step, time_of, walk
from .compiled import Compiled
from .estimates import estimate

_MUCH_FASTER = 1.4


def _operand(x: Operand) -> str:
    flag = "" if x.trans == "N" else f".{x.trans}"
    return f"{x.scheme or x.dtype}[{extents_text(x.shape, ',')}]{flag}"


def _size(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"


def summary(problem: Problem) -> str:
    a, b, out = map(_operand, (problem.a, problem.b, problem.out))
    if results := results_of(problem):
        out = ", ".join([f"{dtype}[{extents_text(shape, ',')}]" for shape, dtype in results[1]])
        out = f"epilogue -> {out}"
    return f"{a} @ {b} -> {out} on {device_name(problem.device)}"


def _lines(schedule: Schedule) -> list[str]:
    return [f"{'  ' * depth}{n}. {step.text()}" for depth, n, step in walk(schedule.steps, 1)]


def fingerprint(schedule: Schedule) -> Hashable:
    """Equal for two schedules that do the same."""
    return *_lines(schedule), schedule.algorithms


def _hints(problem: Problem, time: float, machine: Machine) -> list[str]:
    options = problem.options
    if not (problem.a.dtype in (F32, C64) and options.compute == "f32" and machine.has("mma")):
        return []
    hints = []
    for mode, bits in ("f16x3", 22), ("tf32", 11):
        with contextlib.suppress(UnsupportedError):
            other = estimate(problem._replace(options=options._replace(compute=mode)), machine)
            if time > _MUCH_FASTER * other:
                hints.append(
                    f'hint: compute="{mode}" would take about {other:.0f} us, and round the '
                    f"operands to {bits} significant bits"
                )
    return hints


def explain(compiled: Compiled) -> str:
    schedule, machine = compiled.schedule, engine_for(compiled.problem.device).machine
    lines = schedule_lines(schedule, machine)
    if machine.is_gpu:
        lines += _hints(compiled.problem, time_of(schedule.steps, machine), machine)
    return "\n".join([summary(compiled.problem), f"strategy: {compiled.strategy}", *lines])


def schedule_lines(schedule: Schedule, machine: Machine) -> list[str]:
    reasons = dict.fromkeys([(leg, str(why)) for leg, why in schedule.reasons])
    lines = [f"  {leg.strategy}: {why}" for leg, why in reasons]
    lines += ["steps:", *_lines(schedule)]
    buffers = ", ".join(dict.fromkeys(map(str, schedule.offsets)))
    lines.append(
        f"scratch: {_size(schedule.workspace_size)} ({buffers})" if buffers else "scratch: none"
    )
    if machine.is_gpu:
        lines.append(f"estimate: {time_of(schedule.steps, machine):.0f} us")
    return lines


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, str | int)


def _facts(step: Step, depth: int, estimate: float) -> SimpleNamespace:
    kernel, fields = (step.kernel, step._asdict()) if isinstance(step, Gemm) else (None, vars(step))
    return SimpleNamespace(
        kind=step.kind,
        depth=depth,
        estimate=estimate,
        arrays={role: (str(x.slot), x.dtype.name) for role, x in step.views.items()},
        activation=step.epilogue.activation if isinstance(step, Fused) else None,
        algorithm=kernel and kernel.algorithm and kernel.algorithm._asdict(),
        **{name: value for name, value in fields.items() if _is_plain(value)},
    )


def schedule_facts(schedule: Schedule, device: int) -> list[SimpleNamespace]:
    machine = engine_for(device).machine
    return [_facts(s, depth, s.time(machine)) for depth, _, s in walk(schedule.steps)]
