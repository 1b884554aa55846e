"""The kernels for huge batches of tiny matrices."""
