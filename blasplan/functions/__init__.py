"""Epilogue functions: tracing one into plain data, and what that data means for given shapes."""
