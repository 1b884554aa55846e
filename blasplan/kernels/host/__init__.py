"""What the kernels' NumPy twins are made of. They work on the same raw memory that a GPU sees."""
