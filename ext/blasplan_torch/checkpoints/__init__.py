"""Checkpoints as people download them.

`methods` lists the formats, `stored` gathers each layer's tensors, and `routing` makes a model's
tensors of them. `pretrained` has transformers make the model, and `loading` fills a given one.
"""
