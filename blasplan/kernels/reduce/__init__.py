"""What all kernels that reduce share, and the one that does nothing else."""
