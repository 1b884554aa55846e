# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""A plan's steps, ready to run: the context, the scratch and the replay around their launch."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memset

from ._driver cimport CAPTURE_RELAXED, OUT_OF_MEMORY, Driver, Functions
from ._launch cimport MAX_SLOTS, Frame, Launchable, Number, Run, give_numbers, pack_numbers
from ._replay cimport Recorder

from ..problem.roles import FUNCTION_SLOTS, SLOTS

cdef int NAMED = len(SLOTS), ORDINARY = NAMED - len(FUNCTION_SLOTS)
cdef uint64_t programs_made = 0


cdef class Program:
    cdef int execute(self, Frame *frame) except -1:
        raise NotImplementedError

    cdef int issue(self, Frame *frame, const char **called) noexcept nogil:
        """Launch on a GPU with the frame's workspace, and without replay or the GIL.

        It returns 0, or the status of the function that `called` then names.
        """
        called[0] = b"a launch of the host's program"
        return -1

    def settle(self):
        """Wait for any kernel that is still to be compiled. `issue` needs that."""

    def run(self, dict pointers, uintptr_t stream=0, scalars=(1, 1, 1), numbers=()):
        """Run on raw addresses, given by slot, with these values of alpha, beta and out_scale,
        and these numbers for an epilogue function."""
        cdef Frame frame
        cdef bytes packed = pack_numbers(numbers)
        memset(&frame, 0, sizeof(frame))
        give_numbers(&frame, packed)
        frame.stream = <void *>stream
        for name, pointer in pointers.items():
            frame.slots[SLOTS.index(name)] = <char *><uintptr_t>pointer
        for i, value in enumerate(scalars):
            frame.scalars[2 * i], frame.scalars[2 * i + 1] = value.real, value.imag
        self.execute(&frame)


cdef class HostProgram(Program):
    """Calls `interpret(pointers, scalars, workspace)`. A function's numbers follow the scalars."""

    cdef object _interpret

    def __init__(self, interpret):
        self._interpret = interpret

    cdef int execute(self, Frame *frame) except -1:
        cdef int i, count = NAMED if frame.has_function else ORDINARY
        cdef Number x
        scalars = [complex(frame.scalars[2 * i], frame.scalars[2 * i + 1]) for i in range(3)]
        for x in frame.numbers[:frame.number_count]:
            scalars.append(<object>x.whole or complex(x.real, x.imaginary))
        self._interpret(
            {SLOTS[i]: <uintptr_t>frame.slots[i] for i in range(count)}, scalars,
            <uintptr_t>frame.workspace)
        return 0


@cython.final
@cython.no_gc
cdef class Launcher:
    """What the programs of one GPU share. `scratch` does the rare, slow things in Python:

    - `pool` is the handle of a stream-ordered memory pool, or 0 on a GPU that has none;
    - `run_with(stream, size, launch)` then calls `launch(address)` with memory of its own;
    - `lend_to_capture(stream, size)` gives memory that lives as long as the graph being captured;
    - `make_room()` has idle memory given back to the driver.

    `stays_in_current()` is asked if some other context than the driver's is current. It may raise.
    """

    cdef Driver driver
    cdef Recorder recorder
    cdef void *pool
    cdef object scratch, stays_in_current

    def __init__(self, Driver driver, Recorder recorder, scratch, stays_in_current):
        self.stays_in_current = stays_in_current
        self.driver, self.recorder, self.scratch = driver, recorder, scratch
        self.pool = <void *><uintptr_t>scratch.pool


@cython.final
@cython.no_gc
cdef class CudaProgram(Program):
    """`offsets` places the slots that follow the named ones inside the scratch."""

    cdef Launcher _launcher
    cdef Launchable _steps
    cdef size_t _scratch_size
    cdef size_t *_offsets
    cdef int _buffers
    cdef uint64_t _serial

    def __init__(self, Launcher launcher, Launchable steps, size_t scratch_size, tuple offsets):
        global programs_made
        assert NAMED + len(offsets) <= MAX_SLOTS
        self._launcher, self._steps = launcher, steps
        self._scratch_size, self._buffers = scratch_size, len(offsets)
        self._offsets = <size_t *>PyMem_Malloc(self._buffers * sizeof(size_t))
        if self._offsets == NULL:
            raise MemoryError
        for i, offset in enumerate(offsets):
            self._offsets[i] = offset
        programs_made += 1
        self._serial = programs_made

    def __dealloc__(self):
        PyMem_Free(self._offsets)

    cdef int issue(self, Frame *frame, const char **called) noexcept nogil:
        cdef Run run = Run(frame, &self._launcher.driver.functions, NULL, NULL, b"cuCtxPushCurrent")
        cdef void *context
        cdef int status = run.functions.push_context(self._launcher.driver.context)
        if not status:
            self._place_buffers(frame, frame.workspace)
            status = self._steps.issue(&run)
            run.functions.pop_context(&context)
        called[0] = run.called
        return status

    cdef inline void _place_buffers(self, Frame *frame, char *scratch) noexcept nogil:
        cdef int i
        for i in range(self._buffers):
            frame.slots[NAMED + i] = scratch + self._offsets[i]

    cdef int execute(self, Frame *frame) except -1:
        cdef Driver driver = self._launcher.driver
        cdef void *context = NULL
        driver.functions.get_context(&context)
        frame.is_in_other_context = False
        if context == driver.context:
            return self._with_scratch(frame)
        if context != NULL and self._launcher.stays_in_current():
            frame.is_in_other_context = True
            return self._with_scratch(frame)
        cdef int status = driver.functions.push_context(driver.context)
        if status:
            driver.fail("cuCtxPushCurrent", status)
        try:
            return self._with_scratch(frame)
        finally:
            driver.functions.pop_context(&context)

    cdef int _with_scratch(self, Frame *frame) except -1:
        if self._scratch_size == 0:
            return self._launch(frame, NULL)
        if frame.workspace != NULL:
            return self._launch(frame, frame.workspace)
        cdef Launcher launcher = self._launcher
        cdef Functions *cuda = &launcher.driver.functions
        cdef int capture = 0, mode = CAPTURE_RELAXED
        cdef int status = cuda.is_capturing(frame.stream, &capture)
        if status:
            launcher.driver.fail("cuStreamIsCapturing", status)
        cuda.swap_capture_mode(&mode)  # so that allocating breaks no capture, on any stream
        try:
            if capture:
                return self._launch(frame, <char *><uintptr_t>launcher.scratch.lend_to_capture(
                    <uintptr_t>frame.stream, self._scratch_size))
            return self._with_pool(frame) if launcher.pool != NULL else self._without_pool(frame)
        finally:
            cuda.swap_capture_mode(&mode)

    cdef int _with_pool(self, Frame *frame) except -1:
        """Taken and returned in stream order, so no two calls that can overlap ever share it."""
        cdef Launcher launcher = self._launcher
        cdef Functions *cuda = &launcher.driver.functions
        cdef void *scratch = NULL
        cdef int status
        with nogil:
            status = cuda.allocate(&scratch, self._scratch_size, launcher.pool, frame.stream)
        if status == OUT_OF_MEMORY:
            launcher.scratch.make_room()
            status = cuda.allocate(&scratch, self._scratch_size, launcher.pool, frame.stream)
        if status:
            launcher.driver.fail(f"allocating {self._scratch_size} bytes of scratch", status)
        try:
            return self._launch(frame, <char *>scratch)
        finally:
            with nogil:
                cuda.free(scratch, frame.stream)

    cdef int _without_pool(self, Frame *frame) except -1:
        self._launcher.scratch.run_with(
            <uintptr_t>frame.stream, self._scratch_size,
            lambda address: self._launch(frame, <char *><uintptr_t>address))
        return 0

    cdef int _launch(self, Frame *frame, char *scratch) except -1:
        cdef Launcher launcher = self._launcher
        cdef Run run = Run(frame, &launcher.driver.functions, NULL, NULL, NULL)
        cdef int status
        self._place_buffers(frame, scratch)
        cdef Launchable steps = launcher.recorder.quickest(self._steps, self._serial, &run, scratch)
        with nogil:
            status = steps.issue(&run)
        if status:
            launcher.driver.fail(run.called.decode(), status)
        return 0


@cython.final
@cython.no_gc
cdef class Provisional(Program):
    """Runs `stand_in`, which gives the same bits, until the kernels of `best` have been compiled.

    `has_arrived(must_wait)` loads the kernels of one of the two, and says whether that is `best`.
    Each is a program of its own, so no recording of the one is replayed for the other.
    """

    cdef CudaProgram _best, _stand_in
    cdef object _has_arrived
    cdef bint _is_settled

    def __init__(self, CudaProgram best not None, CudaProgram stand_in not None, has_arrived):
        self._best, self._stand_in, self._has_arrived = best, stand_in, has_arrived

    def settle(self):
        self._is_settled = self._is_settled or self._has_arrived(True)

    cdef int execute(self, Frame *frame) except -1:
        cdef int capture = 0
        if not self._is_settled:
            # A graph keeps the kernel that it was given. A bad stream is for the launch to report.
            self._best._launcher.driver.functions.is_capturing(frame.stream, &capture)
            if not self._has_arrived(capture != 0):
                return self._stand_in.execute(frame)
            self._is_settled = True
        return self._best.execute(frame)

    cdef int issue(self, Frame *frame, const char **called) noexcept nogil:
        return self._best.issue(frame, called)
