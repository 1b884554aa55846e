"""The mainloop for packed weights."""
