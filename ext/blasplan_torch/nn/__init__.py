"""Layers: `Linear`, and modules that hold a quantized weight."""
