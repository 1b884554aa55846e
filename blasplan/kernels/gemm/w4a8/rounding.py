"""The pass that rounds activations for the W4A8 GEMM. See rounding.cuh."""

import math
from dataclasses import dataclass

import numpy as np

from ....core.dtypes import E4M3, F32
from ....core.views import round_up, with_entry
from ....steps.machine import Machine
from ...common.kernel import Kernel, array_text, memory_time
from ...common.launch import Grid, Launch, access, arrays, launch, power_of_two, striped_accesses
from ...common.source import THREADS, template
from ...host.indices import gathered_rows, integers
from ...host.memory import Array, Memory
from ...host.pieces import cut

TILE_K = 256  # that are permuted among themselves
CHUNK = 32  # of K, that one instruction multiplies


def order_of_k(k: int, run: int) -> Array:
    """Which index of K stands at each place of a padded row, for codes with this `run`."""
    tile, half, word, high, lane, place = np.indices((round_up(k, TILE_K) // TILE_K, 2, 4, 2, 4, 4))
    byte = 4 * word + np.array([0, 2, 1, 3])[place]
    within = run * high + byte if run > 1 else 2 * byte + high
    return np.asarray(TILE_K * tile + 64 * lane + 32 * half + within).ravel()


@dataclass
class RoundRows(Kernel):
    """Write the rows of "x", or those that "index" names, to "out", and their scales to "scale"."""

    kind = "round_rows"
    run_length: int  # of the weights' codes
    gathered: int | None  # the rows of "x", if there is an "index"

    def text(self) -> str:
        source, target = (array_text(self.views[role]) for role in ("x", "out"))
        return f"{'gather and ' * bool(self.gathered)}quantize: {source} -> {target}, by rows"

    def time(self, machine: Machine) -> float:
        *batch, m, k = self.shape
        return memory_time(math.prod(batch) * k * (m + 2 * min(m, self.gathered or m)), machine)

    def launch(self) -> Launch:
        views, (*rows, k) = self.views, self.shape
        sharers = 32 if k <= 32 * CHUNK else power_of_two(max(k // CHUNK, 128), THREADS)
        axes = [*reversed(range(len(self.shape))), None]
        grid = Grid(axes, [sharers, *reversed(rows)], k, self.gathered or 0)
        names = arrays(views, "x", "index", "out", "scale")
        call = template("round_rows", sharers, self.run_length, *names)
        accesses = striped_accesses(views) | {"x": access(views["x"], -1, 4)}
        return launch("gemm/w4a8/rounding", call, views, accesses, grid)

    def run(self, memory: Memory) -> None:
        k = self.shape[-1]
        order = order_of_k(k, self.run_length)
        for piece in cut(self.shape, range(len(self.shape) - 1)):
            views, shape = piece.views(self.views), piece.shape
            if self.gathered:
                index = integers(views["index"], -2, shape[-2], memory)
                source = self.views["x"].pick([-2, -1])
                x = gathered_rows(source, (self.gathered, k), index, F32, memory)
            else:
                x = memory.load(views["x"], shape, F32)
            peaks = np.fmax.reduce(np.abs(x), -1, keepdims=True, initial=0)
            scales = np.maximum(peaks / np.float32(E4M3.largest), np.finfo(x.dtype).smallest_normal)
            padded = np.zeros(with_entry(shape, -1, order.size), np.float32)
            padded[..., :k] = x * (1 / scales)
            memory.store(views["out"], padded.shape, padded[..., order])
            memory.store(views["scale"], with_entry(shape, -1, 1), scales)
