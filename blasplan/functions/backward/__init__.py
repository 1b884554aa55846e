"""The backward pass of an epilogue function, as further epilogue functions."""
