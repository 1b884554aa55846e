"""A GEMM without tensor cores."""
