"""`grouped_matmul`: lists of matrices become tables for one kernel, and a few ordinary products."""
