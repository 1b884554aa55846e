"""blasplan beside its peers. Run `python -m benchmarks` on a GPU, with torch and CuPy installed."""
