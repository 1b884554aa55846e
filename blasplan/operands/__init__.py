"""What blasplan accepts as an operand: arrays, wrappers, specs and quantized containers."""
