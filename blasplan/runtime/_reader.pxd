cimport cython
from libc.stdint cimport int32_t, int64_t, intptr_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef enum:
    RANK = 32
    DL_CPU = 1
    DL_CUDA = 2
    HOST = -1
    ANY_DEVICE = -2
    CONJ = 1
    NEG = 2
    READONLY = 4

# The parts of dlpack.h that the exchange API needs.
cdef struct DLTensor:
    char *data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides
    uint64_t byte_offset

cdef struct Exchange:
    uint32_t major
    uint32_t minor
    void *unused[4]
    int (*describe)(void *, DLTensor *) except -1
    int (*current_stream)(int32_t, int32_t, void **) except -1

ctypedef intptr_t (*StreamOf)(int) except? -1
ctypedef int32_t (*Bound)(void *, int64_t *) noexcept

cdef struct Array:
    char *pointer
    int dtype, device, rank, flags
    int64_t *shape
    int64_t strides[RANK]

cdef int ITEM_SIZES[32]
cdef int ITEM_ALIGNMENTS[32]


@cython.final
cdef class Reader:
    cdef object library, is_lazy, is_conj, written, tracked, wants, empty, empty_strided
    cdef Exchange *exchange
    cdef StreamOf current_stream
    cdef Bound storage_size, storage_offset
    cdef Py_ssize_t handle
    cdef bint is_exchanged, has_attributes  # the shortcut by which it is read
    cdef bint is_upright  # no hook gives it an orientation
    cdef bint is_bare  # nor a storage: it is only an array
    cdef bint is_wrapper, is_spec, is_deferred

    cdef int read(self, x, Array *array, str name) except -1
    cdef char *address_of_new(self, x, int device) except? NULL
    cdef bint _exchanged(self, x, Array *array) except -1
    cdef bint _is_in_bounds(self, x, Array *array) noexcept
    cdef bint _by_attributes(self, x, Array *array) except -1


cdef Reader reader_of(x)
cdef str qualified(x)
cdef object past_limit(str name, str found, int64_t limit)
