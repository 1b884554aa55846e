"""The products whose plans and tuning results each release has stored, in `data/`.

`python -m tests.released.samples RELEASE FOLDER DEVICE` stores those of the installed release.
"""

import os
import pickle
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import blasplan as bp
from blasplan import schemes as s


class Sample(NamedTuple):
    """`a @ b.mT`. The schemes are those of a, b and out. `b` has a matrix for each of `groups`."""

    a: tuple
    b: tuple
    dtype: str
    options: dict
    schemes: tuple = (None, None, None)
    has_bias: bool = False
    groups: int = 0
    gathered: int = 0  # the length of `a_index`

    @property
    def shape(self):
        batch = () if self.groups else np.broadcast_shapes(self.a[:-2], self.b[:-2])
        return (*batch, self.gathered or self.a[-2], self.b[-2] >> self.options.get("gated", 0))

    def call(self, function, device, **more):
        a, b, out = (
            bp.Spec(shape, self.dtype, device=device, scheme=scheme)
            for shape, scheme in zip((self.a, self.b, self.shape), self.schemes, strict=True)
        )
        bias = bp.Spec(self.b[-2:-1], self.dtype, device=device) if self.has_bias else None
        for name, length in ("offsets", self.groups), ("a_index", self.gathered):
            more |= {name: bp.Spec((length,), "int32", device=device)} if length else {}
        return function(a, bp.batched_transpose(b), out=out, bias=bias, **self.options, **more)


def _pinned(strategy, a, b, dtype, schemes=(None, None, None), has_bias=False, **options):
    lengths = [options.pop(name, 0) for name in ("groups", "gathered")]
    return Sample(a, b, dtype, {"strategy": strategy, **options}, schemes, has_bias, *lengths)


_Q4, _SILU_GATE = (None, s.Q4_0, None), {"activation": "silu", "gated": True}
_FIRST_PLANS = {
    "default": Sample((3, 137, 72), (3, 200, 72), "bfloat16", {"alpha": 0.5}),
    "default_long_k": Sample((16, 11528), (256, 11528), "float16", {}),
    "direct": _pinned("direct", (3, 40, 64), (3, 48, 64), "float16", has_bias=True),
    "fold": _pinned("fold", (6, 4, 1, 64), (6, 1, 96, 64), "bfloat16"),
    "pointer_array": _pinned("pointer_array", (2, 1, 16, 16), (1, 3, 16, 16), "float32"),
    "small": _pinned("small", (300, 3, 4), (300, 5, 4), "float64", activation="silu"),
    "split_k": _pinned("split_k", (3, 8, 4099), (3, 16, 4099), "float32"),
    "pad": _pinned("pad", (2, 17, 19), (2, 21, 19), "float16", max_workspace=1 << 20),
    "general": _pinned("general", (3, 16, 24), (3, 8, 24), "float32", activation="gelu_erf"),
    "scaled": _pinned("scaled", (48, 64), (32, 64), "float32", (s.FP8_ROW, s.FP8_ROW, None)),
    "blockwise": _pinned(
        "blockwise", (128, 256), (256, 256), "float32", (s.FP8_1x128, s.FP8_128x128, None)
    ),
    "dequantize": _pinned("dequantize", (5, 64), (24, 64), "float32", (None, s.Q4_0, None)),
    "quantize": _pinned("quantize", (5, 40), (64, 40), "float32", (None, None, s.Q8_0)),
}
# The stored winner of each is the second of its candidates, unless its name says "default".
_FIRST_TUNED = {
    "long_k": Sample((3, 8, 1000), (3, 16, 1000), "float32", {"activation": "silu"}),
    "dense": Sample((300, 520), (1000, 520), "bfloat16", {}, has_bias=True),
    "shared": Sample((6, 4, 3, 64), (6, 1, 100, 64), "float16", {}),
    "fp8": Sample((2, 48, 64), (2, 32, 64), "float32", {}, (s.FP8_ROW, s.FP8_ROW, None)),
}
_SECOND_PLANS = {
    "tiled": _pinned("tiled", (24, 256), (128, 256), "float16", _Q4, True),
    "tiled_one_row": _pinned("tiled", (1, 512), (256, 512), "bfloat16", _Q4),
    "tiled_groups": _pinned("tiled", (40, 256), (3, 128, 256), "bfloat16", _Q4, groups=3),
    "dense": _pinned("dense", (2, 70, 131), (2, 90, 131), "bfloat16", activation="gelu"),
    "dense_long_k": _pinned("dense", (64, 4096), (128, 4096), "float16"),
    "dense_experts": _pinned(
        "dense", (50, 64), (4, 256, 64), "bfloat16", groups=4, gathered=100, **_SILU_GATE
    ),
    "gate": _pinned("gate", (9, 24), (16, 24), "float32", has_bias=True, **_SILU_GATE),
    "gather": _pinned("gather", (9, 24), (16, 24), "float32", gathered=20),
    "ordered": _pinned("ordered", (70, 24), (3, 16, 24), "float64", groups=3),
    "medium": _pinned("medium", (300, 24, 40), (300, 33, 40), "float32"),
    "default_invariant": Sample((33, 96), (80, 96), "bfloat16", {"batch_invariant": True}),
}
_SECOND_TUNED = {
    "default": Sample((96, 256), (200, 256), "float16", {}),
    "packed": Sample((4, 1024), (512, 1024), "float16", {}, _Q4),
    "experts": Sample((300, 128), (4, 256, 128), "bfloat16", {"strategy": "dense"}, groups=4),
    "gated": Sample((200, 128), (512, 128), "bfloat16", _SILU_GATE),
    "medium": Sample((500, 24, 40), (500, 33, 40), "float32", {}),
}
PLANS = {"88c81ad": _FIRST_PLANS, "2bd56e8": _FIRST_PLANS | _SECOND_PLANS}
TUNED = {"88c81ad": _FIRST_TUNED, "2bd56e8": _FIRST_TUNED | _SECOND_TUNED}
# Each has subscripts, the operands' shapes, their type, and options.
CONTRACTIONS = {
    "einsum": ("fij,fj,fkj->fik", [(50, 4, 2), (50, 2), (50, 4, 2)], "float32", {}),
    "einsum_path": (
        "...ab,bc,cd->...ad",
        [(3, 5, 6), (6, 7), (7, 8)],
        "float16",
        {"optimize": [(1, 2), (0, 1)], "out_dtype": "float32"},
    ),
}
SCHEMES = {name: getattr(s, name) for name in s.__all__} | {
    "words": replace(s.Q4_0, store="words"),
    "e5m2": replace(s.FP8_ROW, value="float8_e5m2"),
}


def _operands():
    """Each beside what it must come back as, in plain data."""
    x = np.random.default_rng(0).normal(size=(2, 3, 128)).astype(np.float32)
    quantized = {name: bp.quantize(x, scheme) for name, scheme in SCHEMES.items()}
    return {
        "schemes": SCHEMES,
        "quantized": {name: (q, bp.dequantize(q)) for name, q in quantized.items()},
        "specs": [
            bp.Spec((4, 8), "bfloat16", strides=(1, 4), device="cuda:1", align=2),
            bp.Spec((3, 64), "float32", scheme=s.NVFP4),
        ],
        "wrapper": bp.batched_adjoint(x),
        "packed": bp.stored(quantized["Q4_0"]),
        "refusal": bp.UnsupportedError(bp.Refusal.SCHEME, "a message"),
    }


def store(release, folder, device):
    os.environ["BLASPLAN_CACHE_DIR"] = str(folder)
    plans = {name: sample.call(bp.plan_matmul, device) for name, sample in PLANS[release].items()}
    trial = next(module for name, module in sys.modules.items() if name.endswith("tuning.trial"))
    for name, sample in TUNED[release].items():
        trial.pick = lambda times, name=name: int(name != "default")
        plans[f"tuned_{name}"] = sample.call(bp.tune, device)
    for name, (subscripts, shapes, dtype, options) in CONTRACTIONS.items():
        operands = [bp.Spec(shape, dtype, device=device) for shape in shapes]
        plans[name] = bp.plan_einsum(subscripts, *operands, **options)
    for name, plan in plans.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(plan))
        (folder / f"{name}.txt").write_text(plan.explain() + "\n")
    if device == "cpu":
        (folder / "operands.pickle").write_bytes(pickle.dumps(_operands()))
    shutil.rmtree(folder / "kernels", ignore_errors=True)


if __name__ == "__main__":
    store(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
