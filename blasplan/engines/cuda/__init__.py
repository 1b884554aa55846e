"""The CUDA engine: cuBLASLt for products, and kernels of our own, through NVRTC, for the rest."""
