# Part of _call.pyx: reading one array of any library, as quickly as that library allows.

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

# A dtype travels as its position in dtypes.ALL.
cdef tuple TYPES = dtypes.ALL
cdef dict NUMBER_OF = {t.numpy: n for n, t in enumerate(TYPES) if t.dlpack is not None}
cdef int ITEM_SIZES[32]
cdef int ITEM_ALIGNMENTS[32]
cdef int NUMBER_OF_DLPACK[16][17]  # by type code and size; 0 where there is none, else 1 more
for number, dtype in enumerate(TYPES):
    ITEM_SIZES[number] = dtype.nbytes(1)
    ITEM_ALIGNMENTS[number] = dtype.nbytes(1) // (2 if dtype.kind == "complex" else 1)
    if dtype.dlpack is not None and dtype.kind != "complex":  # those may be lazily conjugated
        NUMBER_OF_DLPACK[dtype.dlpack][dtype.nbytes(1)] = number + 1


cdef struct Array:
    char *pointer
    int dtype, device, rank, flags
    int64_t *shape
    int64_t strides[RANK]


@cython.final
cdef class Reader:
    """What is known about a type: its library, and the quickest right way to read it."""

    cdef object library, is_lazy, written, tracked, wants, empty
    cdef Exchange *exchange
    cdef StreamOf current_stream
    cdef bint has_attributes  # as a CuPy array has
    cdef bint is_upright  # no hook gives it an orientation
    cdef bint is_bare  # nor a storage: it is only an array
    cdef bint is_wrapper, is_spec

    def __init__(self, cls):
        self.library = library = libraries.library_of(cls)
        unwrap = hooks.unwrap_op.dispatch(cls)
        if hooks.apply_operand.dispatch(cls) is hooks.apply_operand.default:
            self.is_wrapper = cls is Oriented and unwrap is wrappers.unwrap_oriented
            self.is_upright = unwrap is hooks.unwrap_op.default
        if library is None:
            return
        self.is_bare = self.is_upright and hooks.stored.dispatch(cls) is hooks.stored.default
        self.is_spec = library.array_type is Spec
        self.has_attributes = library.view.__module__ == "blasplan.operands.cupy_library"
        self.is_lazy, self.written, self.empty = library.is_lazy, library.written, library.empty
        if library.interceptor is not None:
            self.tracked, self.wants = library.interceptor.tracked, library.interceptor.wants
        capsule = getattr(library.stream, "capsule", None)
        if PyCapsule_IsValid(capsule, b"intptr_t (int)"):
            self.current_stream = <StreamOf>PyCapsule_GetPointer(capsule, b"intptr_t (int)")
        capsule = getattr(cls, "__dlpack_c_exchange_api__", None)
        if capsule is not None and library.is_lazy is not None:
            self.exchange = <Exchange *>PyCapsule_GetPointer(capsule, b"dlpack_exchange_api")
            if self.exchange.major != 1 or self.exchange.describe == NULL:
                self.exchange = NULL

    cdef int read(self, x, Array *array, str name) except -1:
        array.flags = 0
        if self.exchange != NULL and self._exchanged(x, array):
            return 0
        if self.has_attributes and self._by_attributes(x, array):
            return 0
        view = self.library.view(x)
        rank = len(view.shape)
        if rank > RANK:
            raise past_limit(name, f"{rank} axes", RANK)
        array.pointer = <char *><uintptr_t>view.pointer
        array.dtype = NUMBER_OF[dtypes.as_dtype(view.dtype, name).numpy]
        array.device = libraries.device_index(view.device)
        array.rank = rank
        array.flags = CONJ * bool(view.conj) + NEG * bool(view.neg) + READONLY * bool(view.readonly)
        for axis, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            if extent > MAX_EXTENT:
                raise past_limit(name, f"an axis of {extent}", MAX_EXTENT)
            array.shape[axis] = extent
            array.strides[axis] = max(-MAX_BYTES, min(stride, MAX_BYTES))
        return 0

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
        array.dtype = NUMBER_OF_DLPACK[tensor.code][tensor.bits // 8] - 1
        array.pointer = tensor.data + tensor.byte_offset
        array.device = tensor.device_id if tensor.device_type == DL_CUDA else HOST
        array.rank = tensor.ndim
        for axis in range(tensor.ndim):
            array.shape[axis], array.strides[axis] = tensor.shape[axis], tensor.strides[axis]
            is_empty |= tensor.shape[axis] == 0
        return array.dtype >= 0 and (tensor.data != NULL or is_empty)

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


cdef object past_limit(str name, str found, int64_t limit):
    return UnsupportedError(
        Refusal.LIMIT, f"{name} has {found}, and the limit is {limit}; split or reshape it")


cdef object not_an_array(str name, x):
    if name in SCALARS:
        fix = "a number or a 0-d array"
    else:
        fix = "a NumPy, CuPy or torch array, or see blasplan.register_array_library"
    return TypeError(
        f"{name} is a {type(x).__name__}, which is not an array that blasplan knows; pass {fix}")


cdef int refuse_wrapper(str name, x) except -1:
    if hooks.unwrap_op(x)[1] is not x:
        raise TypeError(f"{name} cannot be a wrapper; pass a view such as {name}.mT")
    return 0


cdef inline Reader reader_of(x):
    reader = learnt.get(type(x))
    if reader is None:
        reader = learnt[type(x)] = Reader(type(x))
    return <Reader>reader
