# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Counting what the contraction kernel does in a box, which a search asks of some sixty boxes."""

from libc.stdint cimport int64_t


cdef inline int64_t ceil_div(int64_t x, int64_t y) noexcept:
    return (x + y - 1) // y


cpdef tuple spread_by(tuple box, wishes):
    """Threads along each axis. A wish has an axis, the fewest of its indices that a thread takes,
    and the most threads in all."""
    cdef list spread = [1] * len(box)
    cdef int64_t axis, fewest, in_all, side, threads, count, others, total = 1
    for axis, fewest, in_all in wishes:
        side, threads = box[axis], spread[axis]
        others = total // threads
        count = min(side // fewest, in_all // others)
        if count > threads:
            spread[axis] = threads = ceil_div(side, ceil_div(side, count))
            total = others * threads
    return tuple(spread)


def tally(tuple shape, tuple box, list arrays, list kept, list wishes, int block, double gap):
    """For blocks of `block` threads: the bytes that are moved once, and again; the boxes and the
    blocks; a thread's loads, reads of shared memory, multiply-adds and results in a box; and the
    elements in shared memory. Each run of neighbours in memory costs `gap` bytes more."""
    cdef tuple spread = spread_by(box, wishes)
    cdef list counts = [], own = []
    cdef int64_t axis, stride, itemsize, run, side, each, threads, loaded, read, held
    cdef int64_t terms = 1, results = 1, blocks = 1, loads = 0, reads = 0, shared = 0
    cdef double size, moved, times, boxes = 1, once = 0, again = 0
    for axis in range(len(shape)):
        counts.append(ceil_div(shape[axis], box[axis]))
        own.append(ceil_div(box[axis], spread[axis]))
        terms *= <int64_t>own[axis]
        if axis:
            boxes *= <double>counts[axis]
    for axis in kept:
        blocks, results = blocks * <int64_t>counts[axis], results * <int64_t>own[axis]
    for axes, itemsize, size, is_input in arrays:
        run = 1  # the elements that lie together in its part of a box
        for axis, stride in axes:
            if stride != run:
                break
            run *= min(<int64_t>box[axis], <int64_t>shape[axis])
        moved = size * (1 + gap / (itemsize * run))
        once += moved
        if is_input:
            threads, times, loaded, read, held = 1, boxes, 1, 1, 1
            for axis, stride in axes:  # as `loading_spread` has it
                side = box[axis]
                each = ceil_div(side, block // threads)
                threads, times = threads * ceil_div(side, each), times / <double>counts[axis]
                loaded, read, held = loaded * each, read * <int64_t>own[axis], held * side
            loads, reads, shared = loads + loaded, reads + read, shared + held
            again += moved * (times - 1)
    return once, again, int(boxes), blocks, loads, reads, terms, results, shared
