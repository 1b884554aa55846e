"""Layers: `Linear`, and what it takes to change how other people's layers run."""
