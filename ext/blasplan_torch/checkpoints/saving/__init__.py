"""What `save_pretrained` does for a quantized model.

`hooks` takes the method over, `model` chooses a format, and `staging` puts the files in place.
"""
