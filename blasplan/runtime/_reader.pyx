# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Reading one array of any library, as quickly as that library allows."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport uintptr_t

from ..core import dtypes, limits
from ..core.errors import Refusal, UnsupportedError
from ..operands import hooks, libraries, wrappers
from ..operands.spec import Spec
from ..problem.roles import EXACT_TYPES, RESULTS

assert (RANK, HOST, ANY_DEVICE) == (limits.MAX_RANK, libraries.HOST, libraries.ANY_DEVICE)

cdef int64_t MAX_EXTENT = limits.MAX_EXTENT, MAX_BYTES = limits.MAX_BYTES
cdef uintptr_t ALIGNMENT = limits.ALIGNMENT
cdef int DL_COMPLEX = dtypes.C64.dlpack
cdef dict learnt = hooks.learnt

# A dtype travels as its position in dtypes.ALL.
cdef dict NUMBER_OF = {t.numpy: n for n, t in enumerate(dtypes.ALL) if t.dlpack is not None}
cdef int NUMBER_OF_DLPACK[16][17]  # by type code and size; 0 where there is none, else 1 more
for number, dtype in enumerate(dtypes.ALL):
    ITEM_SIZES[number] = dtype.nbytes(1)
    ITEM_ALIGNMENTS[number] = dtype.nbytes(1) // (2 if dtype.kind == "complex" else 1)
    if dtype.dlpack is not None:
        NUMBER_OF_DLPACK[dtype.dlpack][dtype.nbytes(1)] = number + 1


@cython.final
cdef class Reader:
    """What is known about a type: its library, and the quickest right way to read it."""

    def __init__(self, cls):
        self.library = library = libraries.library_of(cls)
        unwrap = hooks.unwrap_op.dispatch(cls)
        if hooks.apply_operand.dispatch(cls) is hooks.apply_operand.default:
            self.is_wrapper = cls is wrappers.Oriented and unwrap is wrappers.unwrap_oriented
            self.is_upright = unwrap is hooks.unwrap_op.default
        if library is None:
            return
        self.is_bare = self.is_upright and hooks.stored.dispatch(cls) is hooks.stored.default
        self.is_spec, self.is_deferred = library.array_type is Spec, library.deferred is not None
        self.is_lazy, self.written, self.empty = library.is_lazy, library.written, library.empty
        if library.interceptor is not None:
            self.tracked, self.wants = library.interceptor.tracked, library.interceptor.wants
        self.has_attributes, capsule, is_ordinary, bounds, *_ = shortcuts = library.shortcuts
        self.empty_strided, self.is_conj = shortcuts.empty_strided, shortcuts.is_conj
        if PyCapsule_IsValid(capsule, b"intptr_t (int)"):
            self.current_stream = <StreamOf>PyCapsule_GetPointer(capsule, b"intptr_t (int)")
        capsule = getattr(cls, "__dlpack_c_exchange_api__", None)
        if capsule is not None and library.is_lazy is not None:
            self.exchange = <Exchange *>PyCapsule_GetPointer(capsule, b"dlpack_exchange_api")
            if self.exchange.major != 1 or self.exchange.describe == NULL:
                self.exchange = NULL
        self.is_exchanged = self.exchange != NULL and (is_ordinary is None or is_ordinary(cls))
        if bounds is not None:
            self.handle = bounds.handle
            self.storage_size = <Bound><uintptr_t>bounds.size
            self.storage_offset = <Bound><uintptr_t>bounds.offset

    cdef int read(self, x, Array *array, str name) except -1:
        array.flags = 0
        if self.is_exchanged and self._exchanged(x, array):
            return 0
        if self.has_attributes and self._by_attributes(x, array):
            return 0
        view = self.library.view(x)
        rank = len(view.shape)
        if rank > RANK:
            raise past_limit(name, f"{rank} axes", RANK)
        array.pointer = <char *><uintptr_t>view.pointer
        array.dtype = NUMBER_OF[dtypes.as_dtype(view.dtype, name, EXACT_TYPES.get(name)).numpy]
        array.device = libraries.device_index(view.device)
        array.rank = rank
        array.flags = CONJ * bool(view.conj) + NEG * bool(view.neg) + READONLY * bool(view.readonly)
        for axis, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            if extent > MAX_EXTENT:
                raise past_limit(name, f"an axis of {extent}", MAX_EXTENT)
            array.shape[axis] = extent
            array.strides[axis] = max(-MAX_BYTES, min(stride, MAX_BYTES))
        return 0

    cdef char *address_of_new(self, x, int device) except? NULL:
        """Of an array that the library has just allocated for a result."""
        cdef DLTensor tensor
        cdef Array array
        cdef int64_t extents[RANK]
        if self.is_exchanged and self.empty_strided is not None:  # then it is known to be plain
            self.exchange.describe(<void *>x, &tensor)
            array.pointer = tensor.data + tensor.byte_offset
            array.device = tensor.device_id if tensor.device_type == DL_CUDA else HOST
        else:
            array.shape = extents
            self.read(x, &array, RESULTS[0])  # which may have any type
        if <uintptr_t>array.pointer % ALIGNMENT or array.device != device:
            raise UnsupportedError(
                Refusal.LAYOUT,
                f"a new {qualified(x)} must be on its operands' device, and aligned to "
                f"{ALIGNMENT} bytes; pass out")
        return array.pointer

    cdef bint _exchanged(self, x, Array *array) except -1:
        cdef DLTensor tensor
        cdef int axis
        cdef bint is_empty = False
        if self.is_lazy(x):
            return False
        try:
            self.exchange.describe(<void *>x, &tensor)
        except Exception:  # the library's own `view` says better what is wrong
            return False
        if (tensor.ndim > RANK or tensor.lanes != 1 or tensor.code >= 16
                or tensor.bits % 8 or tensor.bits > 128 or (tensor.ndim and tensor.strides == NULL)
                or tensor.device_type not in (DL_CPU, DL_CUDA)):
            return False
        if tensor.code == DL_COMPLEX and self.is_conj is None:  # it may be lazily conjugated
            return False
        array.flags = CONJ if tensor.code == DL_COMPLEX and self.is_conj(x) else 0
        array.dtype = NUMBER_OF_DLPACK[tensor.code][tensor.bits // 8] - 1
        array.pointer = tensor.data + tensor.byte_offset
        array.device = tensor.device_id if tensor.device_type == DL_CUDA else HOST
        array.rank = tensor.ndim
        for axis in range(tensor.ndim):
            array.shape[axis], array.strides[axis] = tensor.shape[axis], tensor.strides[axis]
            is_empty |= tensor.shape[axis] == 0
        return array.dtype >= 0 and (is_empty or self._is_in_bounds(x, array))

    cdef bint _is_in_bounds(self, x, Array *array) noexcept:
        """Whether there is a storage, and it reaches to the array's last element."""
        cdef void *handle = <char *><void *>x + self.handle
        cdef int64_t size, offset, last = 0, item_size = ITEM_SIZES[array.dtype]
        cdef int axis
        if self.storage_size == NULL:
            return array.pointer != NULL
        if self.storage_size(handle, &size) or self.storage_offset(handle, &offset):
            return False
        for axis in range(array.rank):
            last += array.strides[axis] * (array.shape[axis] - 1)
        return (<int64_t>array.pointer != offset * item_size  # else the storage starts at NULL
                and (offset + last + 1) * item_size <= size)

    cdef bint _by_attributes(self, x, Array *array) except -1:
        cdef tuple shape = x.shape, strides = x.strides
        cdef int axis
        cdef int64_t stride
        number = NUMBER_OF.get(x.dtype)
        if number is None or len(shape) > RANK:
            return False
        data = x.data
        array.pointer, array.device = <char *><uintptr_t>data.ptr, data.device_id
        array.dtype, array.rank = number, len(shape)
        for axis in range(array.rank):
            array.shape[axis], stride = shape[axis], strides[axis]
            if stride % ITEM_SIZES[array.dtype]:
                return False
            array.strides[axis] = stride // ITEM_SIZES[array.dtype]
        return True


cdef str qualified(x):
    return f"{type(x).__module__}.{type(x).__name__}"


cdef object past_limit(str name, str found, int64_t limit):
    return UnsupportedError(
        Refusal.LIMIT, f"{name} has {found}, and the limit is {limit}; split or reshape it")


cdef Reader reader_of(x):
    reader = learnt.get(type(x))
    if reader is None:
        mark = learnt.setdefault(None, object())  # which a registration meanwhile would remove
        reader = Reader(type(x))
        if learnt.get(None) is mark:
            learnt[type(x)] = reader
    return <Reader>reader
