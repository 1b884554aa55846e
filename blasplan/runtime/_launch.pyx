# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Steps in the form that launches: everything is decided, and only addresses are filled in."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy, memset

from ._driver cimport KernelNode, LaunchAttribute, LaunchConfig

cdef enum:
    MAX_PARAMETER_BYTES = 32764
    MAX_STRUCTS = 8
    STRUCT_ALIGNMENT = 128  # as a tensor map wants
    CLUSTER_DIMENSION = 4  # a CUlaunchAttributeID, as is the next
    PROGRAMMATIC_STREAM_SERIALIZATION = 6

cdef enum:  # the forms in which a kernel may take a number
    FLOAT32, FLOAT64, INT64, IMAGINARY32, IMAGINARY64

cdef tuple FORMS = ("float32", "float64", "int64", "imaginary float32", "imaginary float64")

SLOT_LIMIT = MAX_SLOTS


cdef bytes pack_numbers(numbers):
    cdef bytes packed = PyBytes_FromStringAndSize(NULL, len(numbers) * sizeof(Number))
    cdef Number *number = <Number *><char *>packed
    for x in numbers:
        if isinstance(x, int):
            number[0] = Number(x, 0, x)
        else:
            number[0] = Number(x.real, x.imag, 0)
        number += 1
    return packed


cdef inline void write_number(int64_t *word, Frame *frame) noexcept nogil:
    """In place of a word that says which number is wanted there, and in which form."""
    cdef Number *number = frame.numbers + word[0] // 8
    cdef int form = word[0] % 8
    cdef double wide = number.imaginary if form > INT64 else number.real
    cdef float narrow = <float>wide
    if form == INT64:
        word[0] = number.whole
    elif form == FLOAT32 or form == IMAGINARY32:
        memcpy(word, &narrow, sizeof(narrow))
    else:
        memcpy(word, &wide, sizeof(wide))


cdef void *allocate(size_t size) except NULL:
    cdef void *memory = PyMem_Malloc(size or 1)
    if memory == NULL:
        raise MemoryError
    return memory


cdef inline size_t aligned(size_t size) noexcept nogil:
    return size + (0 - size) % STRUCT_ALIGNMENT


@cython.no_gc
cdef class Launchable:
    def __dealloc__(self):
        PyMem_Free(self._addresses)

    cdef int _set_addresses(self, object addresses) except -1:
        """Each is (slot, offset in bytes), and then a key if it has one."""
        cdef tuple each
        cdef int i
        self._count = len(addresses)
        self._addresses = <Address *>allocate(self._count * sizeof(Address))
        for i in range(self._count):
            each = addresses[i]
            self._addresses[i] = Address(each[0], each[2] if len(each) > 2 else 0, each[1])
        return 0

    cdef int issue(self, Run *run) noexcept nogil:
        """Put the work on the frame's stream, and return 0 or the status of what failed."""
        return 0


@cython.final
@cython.no_gc
cdef class Function:
    """A kernel's handle, which may be given after its launches have been made."""

    cdef public uintptr_t handle

    def __init__(self, uintptr_t handle=0):
        self.handle = handle


@cython.no_gc
cdef class KernelLaunch(Launchable):
    """A kernel of ours. Its first parameter holds the host scalars, `addresses`, then `words`.

    Each of `structs` is one more parameter, by value: its bytes, and None; or for a tensor map,
    the address that it is to describe. `grid`, `block` and `cluster` have up to three extents.

    `table` is the slot and the size of host memory, with which each call ends the first parameter.
    `numbers` stand for words in a row: the position, the index of a call's number, and its form.
    """

    cdef Function _function
    cdef LaunchConfig _config
    cdef LaunchAttribute _attributes[2]
    cdef char *_parameters  # all but what a call fills in
    cdef size_t _size
    cdef size_t _struct_starts[MAX_STRUCTS]
    cdef int _struct_count, _table_slot, _first_number, _number_count
    cdef size_t _table_size

    def __init__(self, Function function not None, grid, block, addresses, words, bint starts_early,
                 unsigned shared_bytes=0, cluster=(), structs=(), table=None, numbers=()):
        cdef LaunchAttribute *attribute = self._attributes
        cdef bytes content
        cdef int i, first_word = 6 + len(addresses)
        self._function, self.launches = function, 1
        for i in range(3):
            self._config.grid[i] = grid[i] if i < len(grid) else 1
            self._config.block[i] = block[i] if i < len(block) else 1
        if cluster:
            attribute.id = CLUSTER_DIMENSION
            for i in range(3):
                attribute.value[i] = cluster[i] if i < len(cluster) else 1
            attribute += 1
        if starts_early:
            attribute.id, attribute.value[0] = PROGRAMMATIC_STREAM_SERIALIZATION, 1
            attribute += 1
        self._config.attributes = self._attributes
        self._config.attribute_count = attribute - self._attributes
        self._config.shared_bytes = shared_bytes

        self._size, self._struct_count = 8 * (first_word + len(words)), len(structs)
        assert self._struct_count <= MAX_STRUCTS
        for i in range(self._struct_count):
            self._struct_starts[i] = aligned(self._size)
            self._size = aligned(self._size) + len(structs[i][0])
        if table is not None:
            assert not structs
            self._table_slot, self._table_size = table
            self.launches = 0  # so it is never replayed, as its addresses do not say what it does
        assert self._size + self._table_size <= MAX_PARAMETER_BYTES
        self._parameters = <char *>allocate(self._size)
        for i in range(len(words)):
            (<int64_t *>self._parameters)[first_word + i] = words[i]
        for position, index, form in numbers:
            (<int64_t *>self._parameters)[first_word + position] = 8 * index + FORMS.index(form)
        if numbers:
            self._first_number, self._number_count = first_word + numbers[0][0], len(numbers)
        for i in range(self._struct_count):
            content = structs[i][0]
            memcpy(self._parameters + self._struct_starts[i], <char *>content, len(content))
        self._set_addresses([*addresses, *[address or (-1, 0) for _, address in structs]])

    def __dealloc__(self):
        PyMem_Free(self._parameters)

    cdef int issue(self, Run *run) noexcept nogil:
        cdef char room[MAX_PARAMETER_BYTES + STRUCT_ALIGNMENT]
        cdef char *first = <char *>aligned(<size_t>room)
        cdef void *parameters[1 + MAX_STRUCTS]
        cdef int i, status, direct = self._count - self._struct_count
        memcpy(first, self._parameters, self._size)
        memcpy(first, run.frame.scalars, 48)
        for i in range(self._number_count):
            write_number(<int64_t *>first + self._first_number + i, run.frame)
        if self._table_size:
            memcpy(first + self._size, run.frame.slots[self._table_slot], self._table_size)
        for i in range(direct):
            (<char **>first)[6 + i] = resolve(run.frame, &self._addresses[i])
        parameters[0] = first
        for i in range(self._struct_count):
            parameters[1 + i] = first + self._struct_starts[i]
            if self._addresses[direct + i].slot >= 0:
                run.called = b"cuTensorMapReplaceAddress"
                status = run.functions.repoint_tensor_map(
                    parameters[1 + i], resolve(run.frame, &self._addresses[direct + i]))
                if status:
                    return status
        if run.graph != NULL:
            return self._add_node(run, parameters)
        cdef LaunchConfig config = self._config
        config.stream, run.called = run.frame.stream, b"cuLaunchKernelEx"
        return run.functions.launch(&config, <void *>self._function.handle, parameters, NULL)

    cdef int _add_node(self, Run *run, void **parameters) noexcept nogil:
        cdef KernelNode node
        cdef void *before = run.last_node
        memset(&node, 0, sizeof(node))
        node.function, node.parameters = <void *>self._function.handle, parameters
        node.grid, node.block = self._config.grid, self._config.block
        node.shared_bytes = self._config.shared_bytes
        cdef int status = run.functions.add_node(
            &run.last_node, run.graph, &before if before else NULL, before != NULL, &node)
        if status or self._attributes[0].id != CLUSTER_DIMENSION:
            return status
        return run.functions.set_node_attribute(
            run.last_node, CLUSTER_DIMENSION, self._attributes[0].value)


@cython.no_gc
cdef class Repeat(Launchable):
    """`body`, `times` over. Each of `advances` moves a slot on by its offset in between."""

    cdef void **_body
    cdef int _length
    cdef int64_t _times

    def __init__(self, body, int64_t times=1, advances=()):
        self._owner = body = tuple(body)
        self._length, self._times = len(body), times
        self._body = <void **>allocate(self._length * sizeof(void *))
        for i, step in enumerate(body):
            self._body[i] = <void *><Launchable?>step
            self.needs_capture |= (<Launchable>step).needs_capture
            self.launches += times * (<Launchable>step).launches
        self._set_addresses(advances)

    def __dealloc__(self):
        PyMem_Free(self._body)

    cdef int issue(self, Run *run) noexcept nogil:
        cdef char **slots = run.frame.slots
        cdef int64_t turn
        cdef int i, status
        for turn in range(self._times):
            for i in range(self._length):
                status = (<Launchable>self._body[i]).issue(run)
                if status:
                    return status
            for i in range(self._count):
                slots[self._addresses[i].slot] += self._addresses[i].offset
        for i in range(self._count):
            slots[self._addresses[i].slot] -= self._addresses[i].offset * self._times
        return 0
