"""The GEMM on a table of products, each with its own extents and strides."""
