"""blasplan beside the kernels that people serve models with. `pip install vllm` brings them all.

A module of `libraries` is imported only by the process that measures it.
"""
