# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""cuBLASLt's descriptors, and the step that calls it. A new length makes both without Python."""

cimport cython
from cpython.pythread cimport (
    WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock,
    PyThread_release_lock, PyThread_type_lock,
)
from libc.stdint cimport int32_t, int64_t, uint16_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from ._driver cimport Driver, Functions, Verdict
from ._launch cimport Address, Frame, Run, Launchable, resolve

from ..core.errors import Refusal, UnsupportedError

cdef enum:  # cudaDataType_t
    FLOAT32 = 0
    FLOAT64 = 1
    COMPLEX64 = 4
    COMPLEX128 = 5
    INT32 = 10

cdef enum:
    HALF_ONE = 0x3C00
    ARGUMENTS = 7  # the addresses that cublasLtMatmul itself takes

ctypedef int (*Setter)(void *, int, void *, size_t) noexcept nogil


cdef int accepted(int status) except -1:
    if status:
        raise UnsupportedError(Refusal.DEVICE, f"this cuBLASLt cannot describe it ({status})")
    return 0


cdef int assign(Setter setter, void *target, attributes) except -1:
    cdef int64_t value  # CUDA's hosts are little-endian, so its first bytes are any shorter integer
    cdef tuple each
    for each in attributes:
        value = each[1]
        accepted(setter(target, each[0], &value, each[2]))
    return 0


@cython.final
@cython.no_gc
cdef class Descriptors:
    """An attribute is (key, value, bytes). A layout is (type, rows, columns, ld, attributes).

    `layouts` are those of A, B and D, and then of C if it has its own.
    """

    cdef Driver _driver
    cdef void *_operation
    cdef void *_layouts[4]  # of A, B, C and D
    cdef int _scale_type

    def __init__(self, Driver driver, int compute_type, int scale_type, attributes, layouts):
        cdef Functions *lt = &driver.functions
        cdef void **layout
        cdef tuple each
        cdef int i
        self._driver, self._scale_type = driver, scale_type
        accepted(lt.create_operation(&self._operation, compute_type, scale_type))
        assign(lt.set_attribute, self._operation, attributes)
        for i in range(len(layouts)):
            each, layout = layouts[i], &self._layouts[i if i < 2 else 5 - i]
            accepted(lt.create_layout(layout, each[0], each[1], each[2], each[3]))
            assign(lt.set_layout_attribute, layout[0], each[4])
        if self._layouts[2] == NULL:
            self._layouts[2] = self._layouts[3]

    def __dealloc__(self):
        cdef int i
        for i in range(4):
            if self._layouts[i] != NULL and (i != 2 or self._layouts[2] != self._layouts[3]):
                self._driver.functions.destroy_layout(self._layouts[i])
        if self._operation != NULL:
            self._driver.functions.destroy_operation(self._operation)

    @property
    def handles(self):
        """The operation, and the layouts of A, B, C and D."""
        return [<uintptr_t>self._operation, *[<uintptr_t>self._layouts[i] for i in range(4)]]

    cpdef object workspace_for(self, bytes algorithm):
        """The bytes that an algorithm would like for this very call, or None if it cannot do it."""
        cdef uint64_t opaque[8]
        cdef Verdict verdict
        cdef void **layouts = self._layouts
        cdef int mode
        assert len(algorithm) == sizeof(opaque)
        memcpy(opaque, <char *>algorithm, sizeof(opaque))
        cdef int status = self._driver.enter(&mode)
        if status:
            self._driver.fail("cuCtxPushCurrent", status)
        status = self._driver.functions.check_algorithm(
            <void *>self._driver.handle, self._operation,
            layouts[0], layouts[1], layouts[2], layouts[3], opaque, &verdict)
        self._driver.leave(mode)
        return None if status else verdict.workspace


cdef union Scalar:
    float single[2]
    double double_[2]
    int32_t integer
    uint16_t half


@cython.final
@cython.no_gc
cdef class Matmul(Launchable):
    """One cublasLtMatmul.

    `addresses` are those of A, B, C, D, the workspace, alpha and beta; any after these are
    attributes of the descriptor. A null alpha or beta comes from the host.
    Unless `most` is None, cuBLASLt must accept the algorithm, and want no more workspace than that.
    """

    cdef void *_handle
    cdef void *_operation
    cdef void **_layouts
    cdef uint64_t _algorithm[8]
    cdef size_t _workspace_size
    cdef int _scale_type
    cdef bint _host_alpha, _host_beta
    cdef PyThread_type_lock _lock

    def __init__(self, Descriptors descriptors, bytes algorithm, addresses, size_t workspace_size,
                 most, bint host_alpha, bint host_beta):
        assert len(algorithm) == sizeof(self._algorithm)
        if most is not None:
            wanted = descriptors.workspace_for(algorithm)
            if wanted is None or wanted > most:
                raise UnsupportedError(Refusal.NO_ALGORITHM, "the algorithm does not suit it")
        self._owner, self._handle = descriptors, <void *>descriptors._driver.handle
        self._operation, self._layouts = descriptors._operation, descriptors._layouts
        memcpy(self._algorithm, <char *>algorithm, sizeof(self._algorithm))
        self._set_addresses(addresses)
        self._workspace_size, self._scale_type = workspace_size, descriptors._scale_type
        self._host_alpha, self._host_beta = host_alpha, host_beta
        self.needs_capture, self.launches = True, 1
        if self._count > ARGUMENTS:  # these are stored in the descriptor, so threads take turns
            self._lock = PyThread_allocate_lock()
            if self._lock == NULL:
                raise MemoryError

    def __dealloc__(self):
        if self._lock != NULL:
            PyThread_free_lock(self._lock)

    cdef void *_scalar(self, Frame *frame, int which, bint given, Scalar *scalar) noexcept nogil:
        if self._addresses[5 + which].slot >= 0:
            return resolve(frame, &self._addresses[5 + which])
        cdef double real = frame.scalars[2 * which] if given else 1 - which
        cdef double imaginary = frame.scalars[2 * which + 1] if given else 0
        if self._scale_type == FLOAT32 or self._scale_type == COMPLEX64:
            scalar.single[0], scalar.single[1] = <float>real, <float>imaginary
        elif self._scale_type == FLOAT64 or self._scale_type == COMPLEX128:
            scalar.double_[0], scalar.double_[1] = real, imaginary
        elif self._scale_type == INT32:
            scalar.integer = <int32_t>real
        else:  # sums are in float16 only beside scalars of 0 and 1
            scalar.half = HALF_ONE if real else 0
        return scalar

    cdef int issue(self, Run *run) noexcept nogil:
        cdef Frame *frame = run.frame
        cdef Address *at = self._addresses
        cdef Scalar alpha, beta
        cdef char *pointer
        cdef int i, status = 0
        if self._lock != NULL:
            PyThread_acquire_lock(self._lock, WAIT_LOCK)
        for i in range(ARGUMENTS, self._count):
            pointer = resolve(frame, &at[i])
            status = status or run.functions.set_attribute(
                self._operation, at[i].key, &pointer, sizeof(pointer))
        status = status or run.functions.matmul(
            self._handle, self._operation, self._scalar(frame, 0, self._host_alpha, &alpha),
            resolve(frame, &at[0]), self._layouts[0], resolve(frame, &at[1]), self._layouts[1],
            self._scalar(frame, 1, self._host_beta, &beta),
            resolve(frame, &at[2]), self._layouts[2], resolve(frame, &at[3]), self._layouts[3],
            self._algorithm, resolve(frame, &at[4]), self._workspace_size, frame.stream)
        if self._lock != NULL:
            PyThread_release_lock(self._lock)
        run.called = b"cublasLtMatmul"
        return status
