"""`Quantized`, and the functions that make the arrays that go with a product."""

from .making import dequantize, empty_aux, quantize
from .quantized import Quantized

__all__ = ["Quantized", "dequantize", "empty_aux", "quantize"]
