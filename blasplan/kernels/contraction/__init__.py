"""The kernel that contracts arrays in any layout, a box at a time.

A box has some indices of every axis. Each operand's part of it is read in that operand's own order
into shared memory, and the results are written in theirs. So no layout needs a copy.
"""
