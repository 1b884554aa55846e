"""Random weights in the formats that people download, laid out as their loaders leave them."""

from typing import NamedTuple

import torch
from torch import Tensor

import blasplan as bp
from blasplan import QuantScheme
from blasplan.operands.schemes import GGUF


class Format(NamedTuple):
    scheme: QuantScheme
    has_zero_points: bool = False

    @property
    def width(self) -> str:
        bits = self.scheme.value_type.bits
        return {4: "4 bits", 5: "5 and 6 bits", 6: "5 and 6 bits", 8: "8 bits"}.get(
            bits, "under 4 bits"
        )


_NAMED = "Q4_0", "MXFP4", "NVFP4", "Q8_0", "Q8_1", "INT8_ROW", "FP8_ROW", "FP8_128x128", "MXFP8"
_FORMATS = {
    **{name: Format(getattr(bp.schemes, name)) for name in _NAMED},
    **{name.replace("MXFP4", "MXFP4 of GGUF"): Format(x) for name, x in GGUF.items()},
    "GPTQ or AWQ, 4 bits": Format(QuantScheme("uint4", (1, 128), "float16", store="runs"), True),
    "NF4": Format(QuantScheme("nf4", (1, 64), "float32", store="runs")),
    "GPTQ, 8 bits": Format(QuantScheme("uint8", (1, 128), "float16"), True),
}
FORMATS = dict(sorted(_FORMATS.items(), key=lambda item: item[1].width))


def _bytes(shape: tuple[int, ...], high: int = 256) -> Tensor:
    return torch.randint(high, shape, dtype=torch.uint8, device="cuda")


def random_weights(format: Format, n: int, k: int) -> bp.Quantized:
    scheme, shape = format.scheme, (n, k)
    values, grid = _bytes(scheme.values_shape(shape)), scheme.zero_points_shape(shape)
    if scheme.value_type.is_fp8:
        values &= 0b11110111  # so that none is NaN
    sizes = torch.rand(grid, device="cuda") / 16 + 1 / 64
    if record := scheme.format.record:
        scales = _bytes(scheme.scales_shape(shape))
        for byte in {record.d, record.m if record.sign else record.d}:
            scales.view(torch.float16)[..., byte // 2] = sizes / 64
        if record.size not in (4, 8, 16):
            scales = scales.transpose(0, 1).contiguous().transpose(0, 1)
    else:
        scales = sizes.to(getattr(torch, scheme.scale))
    return bp.Quantized(
        values.view(getattr(torch, scheme.values_dtype)),
        scales,
        scheme,
        dtype="bfloat16",
        global_scale=torch.rand((), device="cuda") + 0.5 if scheme.global_scale else None,
        zero_points=_bytes(grid, 1 << scheme.value_type.bits) if format.has_zero_points else None,
    )
