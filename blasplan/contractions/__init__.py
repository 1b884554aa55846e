"""`einsum`: subscripts become stages, and each stage a product over strided views."""
