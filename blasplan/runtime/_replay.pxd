cimport cython
from libc.stdint cimport uint64_t

from ._driver cimport Driver
from ._launch cimport Run, Launchable

cdef enum:
    SETS = 128
    WAYS = 4

cdef struct Sighting:
    uint64_t digest
    int score


@cython.final
cdef class Recorder:
    cdef Driver _driver
    cdef void *_stream
    cdef object _may_capture, _is_confined
    cdef Sighting _sightings[SETS * WAYS]
    cdef list _recordings  # for each sighting None, or its exact key and its step or None
    cdef unsigned _misses
    cdef readonly uint64_t replays

    cdef Launchable quickest(self, Launchable steps, uint64_t serial, Run *run, char *scratch)
    cdef int _count_sighting(self, uint64_t digest) except -2
    cdef Launchable _record(self, Launchable steps, Run *run)
