"""The mainloop for two operands of one 16-bit type."""
