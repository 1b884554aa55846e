"""A reader for each way in which checkpoints store a quantized layer. `methods` lists them."""
