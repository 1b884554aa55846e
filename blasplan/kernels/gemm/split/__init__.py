"""The split-precision mainloop, which multiplies float32 on the 16-bit tensor cores."""
