"""The GEMM on tensor cores. Each folder here is one of its mainloops."""
