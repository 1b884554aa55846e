"""The kernel for large batches of middling matrices."""
