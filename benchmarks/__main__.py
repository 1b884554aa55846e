"""Print each section's tables in Markdown, with times in microseconds. Means are geometric."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from . import perplexity
from .peers import PEERS
from .sections import SECTIONS, run
from .specialists import epilogues, experts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    usual = [name for name in SECTIONS if name not in ("float32-models", "quality", "fit")]
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=usual)
    optional = list({**PEERS, **experts.SPECIALISTS, **epilogues.PEERS})[1:]
    parser.add_argument("--without", nargs="+", choices=optional, default=[], help="peers")
    parser.add_argument(
        "--patience", type=float, default=600, help="seconds for the specialists to compile"
    )
    parser.add_argument("--output", type=Path, default=Path("build"), help="for the chart and data")
    parser.add_argument("--shapes", type=int, default=180, help="in the sweep and the fit")
    parser.add_argument("--seed", type=int, default=0, help="of random shapes and lengths")
    parser.add_argument("--every-length", action="store_true", help="in layers; it takes minutes")
    parser.add_argument("--candidates", type=int, default=1, help="plans to time for each shape")
    parser.add_argument(
        "--flood", type=int, default=100_000, help="lengths to flood the cache with"
    )
    perplexity.add_options(parser)
    options = parser.parse_args()
    options.peers = [name for name in PEERS if name not in options.without]
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BLASPLAN_CACHE_DIR"] = folder  # so that nothing has been tuned
        os.environ.setdefault("TRITON_CACHE_DIR", f"{folder}/triton")  # see peers.precompile
        failed = run(options)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
