"""A machine as the planner sees it: what its driver says, and its row of gpus.toml.

Each step estimates its own time from this, in microseconds: close enough to rank strategies.
"""

import functools
import tomllib
from importlib import resources
from typing import Any, Literal, NamedTuple

Feature = Literal[
    "mma", "fp8", "pdl", "tma", "clusters", "wgmma", "fp64_mma", "block_scaling", "microscaling"
]
# The H100, against which speeds are given.
_SMS, _KILOHERTZ, _BANDWIDTH = 132, 1_980_000, 3.0e6


@functools.cache
def _table(name: str) -> dict[str, Any]:
    return tomllib.loads((resources.files(__package__) / f"{name}.toml").read_text("utf-8"))


@functools.cache
def _row(capability: tuple[int, int]) -> dict[str, Any]:
    rows = {tuple(map(int, x.split("."))): row for x, row in _table("gpus")["capabilities"].items()}
    row = rows[max(first for first in rows if first <= capability)]
    return {**row, "rates": _table(f"rates/{row['rates']}")}


class Machine(NamedTuple):
    is_gpu: bool
    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = _SMS
    bandwidth: float = _BANDWIDTH  # bytes a microsecond
    speed: float = 1.0  # arithmetic, against an H100
    double_speed: float = 1.0  # likewise for float64
    tensor_share: float = 1.0  # of the speed that its architecture's tensor cores have
    is_estimating: bool = True  # not while a route is followed, as nothing is ranked then

    def has(self, feature: Feature) -> bool:
        return feature in _row(self.capability)["features"]

    @property
    def rates(self) -> dict[str, dict[str, float]]:
        return _row(self.capability)["rates"]  # type: ignore[no-any-return]

    @property
    def launch(self) -> float:
        return self.rates["launch"]["kernel"]

    @property
    def sm_speed(self) -> float:
        """The arithmetic of one SM, against one of an H100."""
        return self.speed * _SMS / self.multiprocessors

    @property
    def tensor_speed(self) -> float:
        """Likewise for its 16-bit tensor cores."""
        return self.sm_speed * self.tensor_share * float(_row(self.capability)["tensor_speed"])

    @property
    def has_fast_doubles(self) -> bool:
        return self.double_speed > self.speed / 2

    @property
    def shared_memory(self) -> int:
        """The bytes that an SM has for its blocks, each of which takes 1 KiB more."""
        return int(_row(self.capability)["shared_kib"]) << 10


def gpu(
    name: str, capability: tuple[int, int], sms: int, kilohertz: int, peak: float, ratio: int
) -> Machine:
    """From what the driver says. `peak` is its bandwidth or 0, and `ratio` FP32's over FP64's.

    The factors on traffic also stand for instructions, such as unaligned loads. So memory is not
    taken to have outgrown arithmetic since the H100, as an H200's has.
    """
    speed = sms * kilohertz / (_SMS * _KILOHERTZ)
    bandwidth = min(0.9 * peak or _BANDWIDTH, _BANDWIDTH * max(speed, 1))
    models = _table("gpus")["models"]
    model: dict[str, Any] = next(
        (models[x] for x in name.replace("-", " ").split() if x in models), {}
    )
    double_speed = speed * 2 / max(ratio, model.get("float64_ratio", 0))
    return Machine(
        True, capability, sms, bandwidth, speed, double_speed, model.get("tensor_share", 1)
    )


def bound(power: float, *times: float) -> float:
    """The largest rules, but times that are alike do not quite hide behind each other."""
    return float(sum([time**power for time in times]) ** (1 / power))
