# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Replaying a call whose addresses and scalars keep recurring, as a graph.

That costs a third of `cublasLtMatmul`, and no more for several kernels than for one. They are the
very kernels with the very parameters, so the bits are the same.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport uintptr_t
from libc.string cimport memcmp, memcpy, memset

from ._driver cimport CAPTURE_RELAXED, Functions
from ._launch cimport Frame, Number

from ..problem.roles import FUNCTION_SLOTS, SLOTS

cdef enum:
    MAX_KEY = 320
    MAX_LAUNCHES = 32  # bounds the memory of one recording
    # A call scores a point each time it comes again, and loses one now and then to a stranger.
    # Recording costs as much as about 20 calls.
    RECORD_AT = 16
    TOP_SCORE = 32

cdef int NAMED = len(SLOTS), ORDINARY = NAMED - len(FUNCTION_SLOTS)
cdef bint replay_enabled = True


def enable_replay(bint enabled):
    global replay_enabled
    replay_enabled = enabled


@cython.final
@cython.no_gc
cdef class Graph(Launchable):
    cdef Driver _driver
    cdef void *_instance

    def __dealloc__(self):
        cdef int mode
        if self._instance != NULL and not self._driver.enter(&mode):
            self._driver.functions.destroy_instance(self._instance)
            self._driver.leave(mode)

    cdef int issue(self, Run *run) noexcept nogil:
        run.called = b"cuGraphLaunch"
        return run.functions.launch_graph(self._instance, run.frame.stream)


@cython.final
cdef class Recorder:
    """Remembers SETS * WAYS calls on one GPU.

    `stream` is its own to capture, and `may_capture()` says whether other threads allow that now.
    `is_confined(stream)` says that a stream has only part of the GPU, which a graph would leave.
    """

    def __init__(self, Driver driver, uintptr_t stream, may_capture, is_confined):
        self._is_confined = is_confined
        self._driver, self._stream, self._may_capture = driver, <void *>stream, may_capture
        self.forget()

    def forget(self):
        """Drop every recording."""
        memset(self._sightings, 0, sizeof(self._sightings))
        self._recordings = [None] * (SETS * WAYS)

    cdef Launchable quickest(self, Launchable steps, uint64_t serial, Run *run, char *scratch):
        """The recording of this very call of program number `serial`, or else its `steps`."""
        if not (replay_enabled and 0 < steps.launches <= MAX_LAUNCHES):
            return steps
        cdef Frame *frame = run.frame
        cdef int slots = NAMED if frame.has_function else ORDINARY
        cdef int i, capture = 0, length = 10 + slots + frame.number_count * sizeof(Number) // 8
        if frame.is_in_other_context or length > MAX_KEY:
            return steps
        cdef uint64_t key[MAX_KEY]
        cdef uint64_t digest = 0
        key[0], key[1], key[2] = serial, <uintptr_t>frame.stream, <uintptr_t>scratch
        key[3] = PyThread_get_thread_ident()  # two threads may not launch one graph at once
        memcpy(key + 4, frame.scalars, 48)
        memcpy(key + 10, frame.slots, 8 * slots)
        if frame.number_count:
            memcpy(key + 10 + slots, frame.numbers, frame.number_count * sizeof(Number))
        for i in range(length):
            if key[i]:  # most slots are empty
                digest = (digest ^ key[i] + i ^ digest >> 29) * 0x9E3779B97F4A7C15ULL
        cdef int place = self._count_sighting(digest)
        if place < 0 or run.functions.is_capturing(frame.stream, &capture) or capture:
            return steps
        recording = self._recordings[place]
        if recording is None:
            if steps.needs_capture and not self._may_capture():
                self._sightings[place].score = 1
                return steps
            graph = None if self._is_confined(<uintptr_t>frame.stream) else self._record(steps, run)
            recording = (<char *>key)[:8 * length], graph
            self._recordings[place] = recording
        cdef bytes recorded = recording[0]
        if recording[1] is None or len(recorded) != 8 * length or memcmp(
                <char *>recorded, key, 8 * length):
            return steps
        self.replays += 1
        return recording[1]

    cdef int _count_sighting(self, uint64_t digest) except -2:
        """Return the call's place if it has come often enough to replay, and else -1."""
        cdef int first = (digest >> 32) % SETS * WAYS, place
        cdef Sighting *seen = self._sightings
        for place in range(first, first + WAYS):
            if seen[place].digest == digest:
                seen[place].score += seen[place].score < TOP_SCORE
                if seen[place].score >= RECORD_AT or self._recordings[place] is not None:
                    return place
                return -1
        for place in range(first, first + WAYS):
            if seen[place].score == 0:
                break
        else:
            self._misses = self._misses * 1664525 + 1013904223
            place = first + (self._misses >> 16) % WAYS
            seen[place].score -= 1
        if seen[place].score == 0:
            seen[place] = Sighting(digest, 1)
            self._recordings[place] = None
        return -1

    cdef Launchable _record(self, Launchable steps, Run *run):
        """The launches as a graph, or None if anything fails. The GIL keeps others out."""
        cdef Functions *cuda = run.functions
        cdef Frame frame = run.frame[0]
        cdef Run aside = run[0]
        cdef Graph recorded = Graph.__new__(Graph)
        cdef void *graph = NULL
        cdef int mode, status
        recorded._driver, frame.stream, aside.frame = self._driver, self._stream, &frame
        if self._driver.enter(&mode):
            return None
        if not steps.needs_capture:
            status = cuda.create_graph(&graph, 0)
            aside.graph = graph
            status = status or steps.issue(&aside)
        elif not (status := cuda.begin_capture(self._stream, CAPTURE_RELAXED)):
            status = steps.issue(&aside)
            status |= cuda.end_capture(self._stream, &graph)
        status = status or cuda.instantiate(&recorded._instance, graph, 0)
        if graph != NULL:
            cuda.destroy_graph(graph)
        self._driver.leave(mode)
        return None if status else recorded
