"""The same numbers in bfloat16."""

from functools import partial

import torch

from ..operands import Matrices, Product


def product(w: Matrices) -> Product:
    plain = w.exact().bfloat16()
    return lambda x: partial(torch.mm, x.exact().bfloat16(), plain.T)
