"""A whole GGUF file as a model of transformers. Only this package imports `gguf`."""
