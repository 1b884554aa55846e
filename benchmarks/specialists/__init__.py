"""blasplan beside the kernels that people serve models with. `pip install vllm` brings them all,
but for `flash-kmeans` and `liger-kernel`.

A module of `libraries` is imported only by the process that measures it.
"""
