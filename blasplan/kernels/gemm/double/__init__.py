"""The mainloop on the tensor cores for float64."""
