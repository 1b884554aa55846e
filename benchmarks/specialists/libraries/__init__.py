"""Each library, as its experts would use it.

A function here takes weights, repacks them, and returns the function that is timed.
"""
