"""Calls with an epilogue function: their operator, their autograd node and their backward pass."""
