"""Print each section's table in Markdown, with times in microseconds."""

import argparse
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import cupy
import torch
from nvmath.bindings import cublasLt

from . import calls, device, fp8, programs, sweep
from .peers import PEERS

SECTIONS = {"calls": calls, "device": device, "sweep": sweep, "fp8": fp8, "programs": programs}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--without", nargs="+", choices=list(PEERS)[1:], default=[], help="peers")
    parser.add_argument("--output", type=Path, default=Path("build"), help="for the chart and data")
    parser.add_argument("--shapes", type=int, default=180, help="in the sweep")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    parser.add_argument("--candidates", type=int, default=1, help="plans to time for each shape")
    options = parser.parse_args()
    options.peers = [name for name in PEERS if name not in options.without]
    options.output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    print(
        f"{torch.cuda.get_device_name()}, cuBLASLt {cublasLt.get_version()}, "
        f"torch {torch.__version__}, CuPy {cupy.__version__}, nvmath {version('nvmath-python')}"
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BLASPLAN_CACHE_DIR"] = folder  # so that nothing has been tuned
        for name in options.only:
            print(f"\n## {name}\n\n{SECTIONS[name].run(options)}", flush=True)


if __name__ == "__main__":
    main()
