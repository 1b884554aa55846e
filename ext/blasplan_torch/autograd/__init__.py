"""The derivatives of a product, and the ways in which torch is told of them."""
