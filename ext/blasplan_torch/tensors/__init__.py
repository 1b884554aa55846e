"""Tensors as operands: their types, their memory, and the forms in which a call has them."""
