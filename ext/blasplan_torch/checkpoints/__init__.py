"""Checkpoints as people download them.

`stored` gathers each layer's tensors into a weight, and `routing` makes a model's tensors of those.
`pretrained` has transformers make the model, and `loading` fills a given one.
"""
