"""The mainloop for 4-bit weights and FP8 activations, and the pass that rounds those."""
