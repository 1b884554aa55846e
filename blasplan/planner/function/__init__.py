"""Lowering an epilogue function: what goes to memory, the stages that write it, and their order."""
