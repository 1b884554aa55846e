"""The mainloop for two 8-bit operands with their scales."""
