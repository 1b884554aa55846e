"""Our own kernels. A folder has a kernel's CUDA, its step, and any strategy that proposes it."""
