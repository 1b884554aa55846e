# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Lists of matrices: reading them, sorting their products into tables, and launching those.

Sizes may change with every call, so nothing here is kept. An entry that is in any way unusual, or
wrong, is left `alone`: it is checked, planned and run as an ordinary product.
"""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport llabs, qsort

from ._call cimport Call, mixed, not_an_array, refuse_wrapper
from ._program cimport Program
from ._reader cimport ANY_DEVICE, CONJ, ITEM_SIZES, NEG, RANK, READONLY, Array, Reader, reader_of

import numpy as np

from ..core import dtypes, limits
from ..core.errors import Refusal, UnsupportedError, name_entry
from ..operands import foreign, hooks, libraries
from ..problem.roles import SCALARS, SLOTS

cdef enum:
    A, B, OUT, C

cdef enum:  # the flags of a `Form`, after CONJ and NEG
    COLUMN_MAJOR = 8
    STRIDED = 16
    UNALIGNED = 32

cdef struct Matrix:  # with its wrappers applied, and stride 0 along an axis of length 1
    char *first
    int64_t shape[2]
    int64_t strides[2]
    int dtype, flags, trans
    bint is_packed

cdef struct Entry:
    Matrix matrices[4]
    bint is_alone
    uint32_t kind  # a byte of flags for each matrix

cdef struct Span:
    char *low
    char *high

# See gemm/lists/scheduler.cuh.
cdef struct TableMatrix:
    char *first
    int32_t strides[2]

cdef struct TableEntry:
    uint32_t m, n, k, first_tile

cdef tuple NAMES = ("a", "b", "out", "c"), FLAGS = hooks.FLAGS
cdef int TABLE = SLOTS.index("offsets"), ALPHA = SLOTS.index(SCALARS[0])
cdef int64_t ALIGNMENT = limits.ALIGNMENT
cdef uint32_t EACH = 0x01010101
cdef uint32_t SORTED_BY = (CONJ | NEG) * EACH | COLUMN_MAJOR << 8 * A | COLUMN_MAJOR << 8 * B
cdef list IS_COMPLEX = [dtype.kind == "complex" for dtype in dtypes.ALL]


cdef void *zeroed(size_t count, size_t size) except NULL:
    cdef void *memory = PyMem_Calloc(count or 1, size)
    if memory == NULL:
        raise MemoryError
    return memory


cdef int by_first_word(const void *x, const void *y) noexcept nogil:
    cdef uint64_t left = (<uint64_t *>x)[0], right = (<uint64_t *>y)[0]
    return (left > right) - (left < right)


cdef inline bint is_empty(Matrix *x) noexcept:
    return x.shape[0] == 0 or x.shape[1] == 0


cdef Span span_of(char *first, int dtype, int rank, int64_t *shape, int64_t *strides) noexcept:
    cdef Span span = Span(first, first + ITEM_SIZES[dtype])
    cdef int axis
    for axis in range(rank):
        if shape[axis] == 0:
            return Span(NULL, NULL)
        span.low += min(strides[axis], 0) * (shape[axis] - 1) * ITEM_SIZES[dtype]
        span.high += max(strides[axis], 0) * (shape[axis] - 1) * ITEM_SIZES[dtype]
    return span


cdef bint meets_any(Span span, Span *spans, Py_ssize_t count) noexcept:
    """`spans` lie apart, in rising order."""
    cdef Py_ssize_t low = 0, high = count, middle
    while low < high:
        middle = (low + high) // 2
        if spans[middle].high <= span.low:
            low = middle + 1
        else:
            high = middle
    return low < count and spans[low].low < span.high


cdef bint is_regular(Entry *entry, bint has_out, bint has_c) noexcept:
    """Whether it is certain that the product is well formed, and that a table can hold it."""
    cdef Matrix *x = entry.matrices
    cdef int64_t[2] shape = [x[A].shape[0], x[B].shape[1]]
    cdef int64_t near, far
    cdef int i, inner
    for i in range(4):
        if not is_empty(&x[i]) and (
                x[i].first == NULL or <uintptr_t>x[i].first % ITEM_SIZES[x[i].dtype]
                or max(llabs(x[i].strides[0]), llabs(x[i].strides[1])) > INT32_MAX):
            return False
    for i in range(2):
        if has_out and x[OUT].shape[i] != shape[i]:
            return False
        if has_c and x[C].shape[i] != shape[i] and x[C].shape[i] != 1:
            return False
    if has_out and not is_empty(&x[OUT]):
        inner = shape[0] == 1 or (
            shape[1] > 1 and llabs(x[OUT].strides[1]) < llabs(x[OUT].strides[0]))
        near, far = llabs(x[OUT].strides[inner]), llabs(x[OUT].strides[1 - inner])
        if (shape[inner] > 1 and not near) or (shape[1 - inner] > 1 and far < near * shape[inner]):
            return False
    return x[A].shape[1] == x[B].shape[0] and not x[OUT].flags & READONLY


cdef int leaning(Matrix *x) noexcept:
    """1 if it is row-major, -1 if it is column-major, and 0 if it may count as either."""
    if x.shape[0] < 2 or x.shape[1] < 2:
        return 0
    if x.strides[0] and x.strides[1]:
        return 1 if llabs(x.strides[1]) <= llabs(x.strides[0]) else -1
    return 1 if x.strides[1] else -1


cdef uint32_t form_of(Matrix *x, bint is_row_major) noexcept:
    """Its flags, and how it lies in memory. An axis of length 1 is given a stride that suits."""
    cdef int inner = is_row_major
    cdef uint32_t flags = x.flags & (CONJ | NEG) | COLUMN_MAJOR * (not is_row_major)
    if is_empty(x):
        return flags
    if x.shape[inner] == 1:
        x.strides[inner] = 1
    cdef int64_t starts = <int64_t>x.first | x.strides[1 - inner] * ITEM_SIZES[x.dtype]
    return flags | STRIDED * (x.strides[inner] != 1) | UNALIGNED * (starts % ALIGNMENT != 0)


cdef inline int64_t tiles_of(Entry *entry, int64_t tile_m, int64_t tile_n) noexcept:
    return (((entry.matrices[A].shape[0] + tile_m - 1) // tile_m)
            * ((entry.matrices[B].shape[1] + tile_n - 1) // tile_n))


@cython.final
cdef class Lists:
    """The arrays of one call. `out` and `c` may be None."""

    cdef Entry *_entries
    cdef uint64_t *_order  # the numbers of the entries that tables will hold, under their keys
    cdef Py_ssize_t _count, _listed, _lead
    cdef readonly list a, b, out, c  # with `Applied` for an operand that went by its hooks
    cdef readonly int device
    cdef readonly bint has_spec
    cdef Reader _reader  # of `_like`, the first real array
    cdef object _like
    cdef bint _is_tracked, _is_unread
    cdef list _held, _outputs
    cdef list _others  # further inputs, as (name, entry, low, high)

    def __cinit__(self, list a not None, list b not None, list out, list c):
        self.a, self.b, self.out, self.c = a, b, out, c
        self._count, self._lead, self.device = len(a), -1, ANY_DEVICE
        if any([x is not None and len(x) != len(a) for x in (b, out, c)]):
            raise ValueError("a list has more or fewer entries than its len() says")
        self._held, self._outputs, self._others = [], [], []
        self._entries = <Entry *>zeroed(self._count, sizeof(Entry))
        self._order = <uint64_t *>zeroed(self._count, sizeof(uint64_t))
        cdef Py_ssize_t i = 0
        cdef Entry *entry
        try:
            for i in range(self._count):
                self._read(A, a, i)
                self._read(B, b, i)
                if out is not None:
                    self._read(OUT, out, i)
                if c is not None:
                    self._read(C, c, i)
                entry = &self._entries[i]
                entry.is_alone |= not is_regular(entry, out is not None, c is not None)
                if self._lead < 0 and not entry.is_alone:
                    self._lead = i
        except Exception as error:
            name_entry(error, i)
            raise

    def __dealloc__(self):
        PyMem_Free(self._entries)
        PyMem_Free(self._order)

    def __len__(self):
        return self._count

    cdef int _read(self, int slot, list arrays, Py_ssize_t i) except -1:
        cdef Matrix *matrix = &self._entries[i].matrices[slot]
        cdef Array array
        cdef int64_t extents[RANK]
        cdef int axis, own
        cdef str name = NAMES[slot]
        x = arrays[i]
        cdef Reader reader = reader_of(x)
        if not reader.is_upright:
            x = self._unwrapped(slot, arrays, i, reader)
            reader = reader_of(x)
        array.shape = extents
        if reader.is_bare:
            self._array(name, i, x, reader, &array)
        else:
            x = self._contents(slot, i, x, &array)
        if slot == OUT:
            self._outputs.append(x)
        if array.rank != 2 and (slot != C or array.rank > 2):
            raise ValueError(
                f"{name} has rank {array.rank}, but it must be a matrix; reshape it")
        matrix.first, matrix.dtype, matrix.flags = array.pointer, array.dtype, array.flags
        if matrix.trans & 2 and IS_COMPLEX[array.dtype]:
            matrix.flags ^= CONJ
        for axis in range(2):
            own = (axis ^ matrix.trans & 1) + array.rank - 2
            matrix.shape[axis] = extents[own] if own >= 0 else 1
            if matrix.shape[axis] > 1 and not matrix.is_packed:
                matrix.strides[axis] = array.strides[own]
        return 0

    cdef object _unwrapped(self, int slot, list arrays, Py_ssize_t i, Reader reader):
        x = arrays[i]
        if slot >= OUT:
            refuse_wrapper(NAMES[slot], x)
            return x
        if reader.is_wrapper and reader_of(x.parent).is_upright:
            flag, parent = x.flag, x.parent
        else:
            flag = hooks.peel(x)[0]
            parent = hooks.apply_operand(x, flag, NAMES[slot])
            arrays[i] = hooks.Applied(flag, parent)
        self._entries[i].matrices[slot].trans = FLAGS.index(flag)
        return parent

    cdef object _contents(self, int slot, Py_ssize_t i, x, Array *array):
        """Read a container, and give its array. A quantized one keeps only its shape."""
        cdef Span span
        name, found = NAMES[slot], hooks.stored(x)
        self._held.append(found)
        if isinstance(found, hooks.Plain):
            self._array(name, i, found.array, reader_of(found.array), array)
            return found.array
        if not isinstance(found, hooks.Packed):
            raise TypeError(f"stored gave {found!r} for {name}, not a Plain or a Packed")
        if slot >= OUT:
            raise UnsupportedError(
                Refusal.QUANTIZED, f"in a list, {name} cannot be quantized; pass a plain array")
        for part in found.arrays.values():
            self._array(name, i, part, reader_of(part), array)
            span = span_of(array.pointer, array.dtype, array.rank, array.shape, array.strides)
            self._others.append((name, i, <uintptr_t>span.low, <uintptr_t>span.high))
        shape = found.shape
        array.rank = min(len(shape), RANK)
        for axis in range(array.rank):
            array.shape[axis] = shape[axis]
        self._entries[i].is_alone = self._entries[i].matrices[slot].is_packed = True
        return x

    cdef int _array(self, str name, Py_ssize_t i, x, Reader reader, Array *array) except -1:
        if reader.library is None:
            exported = foreign.export(x, name)
            if exported is None:
                raise not_an_array(name, x)
            self._held.append(exported)
            self._entries[i].is_alone = True
            reader_of(exported).read(exported, array, name)
            return self._place(name, array.device)
        reader.read(x, array, name)
        if reader is not self._reader and not self._joins(name, i, x, reader, array.device):
            return 0
        if reader.is_deferred:
            self._entries[i].is_alone, self._lead = True, i
        if reader.tracked is not None and not self._is_tracked:
            self._is_tracked = reader.tracked(x)
        return self._place(name, array.device)

    cdef bint _joins(self, str name, Py_ssize_t i, x, Reader reader, int device) except -1:
        """Check an array's library, and say whether its device counts."""
        if reader.is_spec:
            self.has_spec = True
        elif self._reader is None:
            self._reader, self._like = reader, x
        elif reader.library is self._reader.library:
            pass
        # A compiler takes NumPy arrays as constants, and puts them where its own arrays are.
        elif self._reader.is_deferred and isinstance(x, np.ndarray):
            return False
        elif reader.is_deferred and isinstance(self._like, np.ndarray):
            self._reader, self._like, self.device = reader, x, ANY_DEVICE
        else:
            self._place(name, device)  # as another device is named before another library
            raise mixed(name, x, self._like)
        return True

    cdef inline int _place(self, str name, int device) except -1:
        if self.device == ANY_DEVICE:
            self.device = device
        elif device != self.device and device != ANY_DEVICE:
            raise ValueError(
                f"{name} is on {libraries.device_name(device)}, but the arrays before it are on "
                f"{libraries.device_name(self.device)}; move one of them, as blasplan never does")
        return 0

    def types(self):
        """The names of the one type of `a` and `b`, of that of `out`, and of that of `c`."""
        cdef int[4] found = [-1, -1, -1, -1]
        cdef Py_ssize_t i
        cdef int slot, kept
        cdef Matrix *x
        for slot in range(4):
            if (slot == OUT and self.out is None) or (slot == C and self.c is None):
                continue
            kept = max(slot, B)
            for i in range(self._count):
                x = &self._entries[i].matrices[slot]
                if x.is_packed or x.dtype == found[kept]:
                    continue
                if found[kept] >= 0:
                    whose = "a and b" if slot < OUT else NAMES[slot]
                    raise name_entry(TypeError(
                        f"{NAMES[slot]} is {dtypes.ALL[x.dtype]}, but an earlier matrix is "
                        f"{dtypes.ALL[found[kept]]}; give all of {whose} one type"), i)
                found[kept] = x.dtype
        return tuple([None if found[i] < 0 else dtypes.ALL[found[i]].name for i in range(B, 4)])

    def forms(self):
        """For `a` and `b` of each entry: its rows, its columns, its flag and whether it is
        quantized, as int64."""
        cdef bytearray forms = bytearray(64 * self._count)
        cdef int64_t *words = <int64_t *><char *>forms
        cdef Py_ssize_t i
        cdef Matrix *x
        for i in range(2 * self._count):
            x = &self._entries[i // 2].matrices[i % 2]
            words[4 * i], words[4 * i + 1] = x.shape[0], x.shape[1]
            words[4 * i + 2], words[4 * i + 3] = x.trans, x.is_packed
        return bytes(forms)

    def call(self, Py_ssize_t i, dict arguments, bint is_for_planning=False):
        """One entry, read as an ordinary product with these further arguments."""
        cdef Call call = Call.__new__(Call)
        if not 0 <= i < self._count:
            raise IndexError(i)
        call.is_for_planning = is_for_planning
        own = {"out": self.out and self.out[i], "c": self.c and self.c[i]}
        call.read(self.a[i], self.b[i], arguments | own, None)
        call.is_tracked |= self._is_tracked
        if call.device == ANY_DEVICE:
            call.device = self.device
        return call

    @property
    def lead(self):
        """The entry whose call stands for all: it has their scalars, stream and interceptor."""
        return max(self._lead, 0)

    def key(self, Call lead):
        """With `types()`, all that the kernels depend on besides the kinds of their entries."""
        if lead.present >> ALPHA & 3:
            return lead.key()
        return lead.device, lead.options, lead.scalar_kinds[0], lead.scalar_kinds[1]

    cdef bint _adds_in_place(self, Py_ssize_t i) noexcept:
        cdef Matrix *c = &self._entries[i].matrices[C]
        cdef Matrix *out = &self._entries[i].matrices[OUT]
        cdef int axis
        for axis in range(2):
            if out.shape[axis] > 1 and c.strides[axis] != out.strides[axis]:
                return False
        return c.first == out.first and c.dtype == out.dtype and c.flags == out.flags

    cdef Span _span(self, Py_ssize_t i, int slot) noexcept:
        cdef Matrix *x = &self._entries[i].matrices[slot]
        if x.is_packed or (slot == C and self._adds_in_place(i)):
            return Span(NULL, NULL)
        return span_of(x.first, x.dtype, 2, x.shape, x.strides)

    def crowded(self, Call lead):
        """None if no output's span meets another span. Otherwise the arrays, as rows of int64:
        (entry, name, address, size of an element, rows, columns, and the two strides).

        A name is a position in `a`, `b`, `out`, `c`, `alpha`, `beta`.
        """
        others = [(NAMES.index(name), *rest) for name, *rest in self._others]
        others += [(4 + j, -1, <uintptr_t>lead.low[ALPHA + j], <uintptr_t>lead.high[ALPHA + j])
                   for j in range(2)]
        if not self._has_neighbours(others):
            return None
        cdef bytearray rows = bytearray(256 * self._count)
        cdef int64_t *row = <int64_t *><char *>rows
        cdef Py_ssize_t i
        cdef Matrix *x
        for i in range(4 * self._count):
            if self._span(i // 4, i % 4).high != NULL:
                x = &self._entries[i // 4].matrices[i % 4]
                row[0], row[1] = i // 4, i % 4
                row[2], row[3] = <int64_t>x.first, ITEM_SIZES[x.dtype]
                row[4], row[5], row[6], row[7] = x.shape[0], x.shape[1], x.strides[0], x.strides[1]
                row += 8
        flat = [(at, name, low, 1, 1, high - low, 0, 1) for name, at, low, high in others if high]
        return (<char *>rows)[:<char *>row - <char *>rows] + np.array(flat, np.int64).tobytes()

    cdef bint _has_neighbours(self, list others) except -1:
        cdef Span *spans = <Span *>zeroed(self._count, sizeof(Span))
        cdef Py_ssize_t i, count = 0
        try:
            for i in range(self._count):
                spans[count] = self._span(i, OUT)
                count += spans[count].high != NULL
            qsort(spans, count, sizeof(Span), by_first_word)
            for i in range(1, count):
                if spans[i].low < spans[i - 1].high:
                    return True
            for i in range(4 * self._count):
                if i % 4 != OUT and meets_any(self._span(i // 4, i % 4), spans, count):
                    return True
            for _, _, low, high in others:
                if meets_any(Span(<char *><uintptr_t>low, <char *><uintptr_t>high), spans, count):
                    return True
            return False
        finally:
            PyMem_Free(spans)

    cdef inline int64_t _k(self, Entry *entry) noexcept:
        return 0 if self._is_unread else entry.matrices[A].shape[1]

    cdef inline Entry *_entry_at(self, Py_ssize_t place) noexcept:
        return &self._entries[<uint32_t>self._order[place]]

    def sort(self, Call lead, tiling, bint is_unread):
        """Put the entries in order, longest K first, and give the numbers of those left alone.

        With no `Tiling` that is all of them. If `is_unread`, K is taken to be 0.
        """
        cdef Py_ssize_t i
        if tiling is None or lead.exports is not None:
            for i in range(self._count):
                self._entries[i].is_alone = True
            return list(range(self._count))
        cdef int64_t tile_m = tiling.m, tile_n = tiling.n, tile_k = tiling.k, tiles
        cdef double most = tiling.most_work, total = 0
        cdef Entry *entry
        self._is_unread, self._listed = is_unread, 0
        for i in range(self._count):
            entry = &self._entries[i]
            tiles = 0 if entry.is_alone else tiles_of(entry, tile_m, tile_n)
            if <double>tiles * max(self._k(entry), tile_k) > most:
                entry.is_alone = True
            elif tiles:
                self._order[self._listed] = <uint64_t>(INT32_MAX - self._k(entry)) << 32 | i
                self._listed += 1
                total += tiles * self._k(entry)
        qsort(self._order, self._listed, sizeof(uint64_t), by_first_word)
        self._cut_tail(tile_m, tile_n, total, tiling.blocks, tiling.launch_k)
        return [i for i in range(self._count) if self._entries[i].is_alone]

    cdef void _cut_tail(self, int64_t tile_m, int64_t tile_n, double rest, double blocks,
                        double launch_k) noexcept:
        """A tile with a long K may outlast all the others, where a product of its own would split
        K. As many of the longest go alone as shorten the whole. Times count indices of K."""
        cdef Py_ssize_t i, best = 0
        cdef double before = 0, shortest = 0, longest, time, work
        for i in range(self._listed + 1):
            longest = self._k(self._entry_at(i)) if i < self._listed else 0
            time = before + max(longest, rest / blocks)
            if i == 0 or time < shortest:
                best, shortest = i, time
            if i < self._listed:
                work = tiles_of(self._entry_at(i), tile_m, tile_n) * longest
                before, rest = before + launch_k + work / blocks, rest - work
        self._listed -= best
        for i in range(best):
            self._entry_at(i).is_alone = True
        for i in range(self._listed):
            self._order[i] = self._order[best + i]

    def kinds(self):
        """For each kernel that the sorted entries need: its flags, with a byte for each of `a`,
        `b`, `out` and `c`; how many entries it has; and their longest K.

        Entries that differ only in what their strides and alignment allow share the most general.
        """
        cdef Py_ssize_t i, j, count = 0
        cdef uint32_t flags[1024]  # as SORTED_BY has ten bits
        cdef int64_t sizes[1024]
        cdef int64_t longest[1024]
        cdef Entry *entry
        cdef Matrix *x
        cdef int[2] usual = [0, 0]
        for i in range(self._listed):
            for j in range(2):
                usual[j] += leaning(&self._entry_at(i).matrices[j])
        for i in range(self._listed):
            entry = self._entry_at(i)
            x = entry.matrices
            if self.out is None:
                x[OUT].shape[0], x[OUT].shape[1] = x[A].shape[0], x[B].shape[1]
                x[OUT].strides[0], x[OUT].strides[1] = x[B].shape[1], 1
            entry.kind = form_of(&x[OUT], True) << 8 * OUT
            for j in range(2):
                entry.kind |= form_of(&x[j], (leaning(&x[j]) or usual[j]) >= 0) << 8 * j
            if self.c is not None:  # which may be broadcast, and is read one element at a time
                entry.kind |= (x[C].flags & (CONJ | NEG) | STRIDED | UNALIGNED) << 8 * C
            j = 0
            while j < count and (flags[j] ^ entry.kind) & SORTED_BY:
                j += 1
            if j == count:
                flags[j], sizes[j], longest[j], count = 0, 0, self._k(entry), count + 1
            flags[j] |= entry.kind
            sizes[j] += 1
        return [(flags[j], sizes[j], longest[j]) for j in range(count)]

    def allocate(self, Call lead, str dtype):
        """A new result for each entry that is not alone, and None for the others."""
        cdef Py_ssize_t i, made = 0
        cdef Entry *entry
        cdef list shapes = [], strides = [], results = [None] * self._count
        for i in range(self._count):
            entry = &self._entries[i]
            if not entry.is_alone:
                columns = entry.matrices[B].shape[1]
                shapes.append((entry.matrices[A].shape[0], columns))
                strides.append((columns or 1, 1))
        if not shapes:
            return results
        library = lead.reader.library
        if lead.stream is None and library.shortcuts.empty_each is not None:
            new = library.shortcuts.empty_each(lead.like, shapes, strides, dtype)
        else:
            new = [library.empty(lead.like, shape, dtype, lead.stream) for shape in shapes]
        cdef Reader reader = reader_of(new[0])
        for i in range(self._count):
            entry = &self._entries[i]
            if not entry.is_alone:
                results[i], made = new[made], made + 1
                entry.matrices[OUT].first = reader.address_of_new(results[i], self.device)
        return results

    def launch(self, Call lead, tiling, list programs):
        """`programs` has the flags of each of `kinds()`, with the program that serves them."""
        cdef Py_ssize_t capacity = tiling.capacity, i, count
        cdef int64_t tile_m = tiling.m, tile_n = tiling.n
        cdef int arrays = 3 + (self.c is not None), slot
        cdef size_t size = sizeof(TableEntry) + arrays * sizeof(TableMatrix)
        cdef uint32_t *ends = <uint32_t *>zeroed(capacity, 4 + size)
        cdef uint32_t flags, tiles
        cdef TableEntry *row
        cdef Entry *entry
        cdef Matrix *x
        try:
            lead.frame.stream, lead.frame.slots[TABLE] = <void *>lead.stream_in_use(), <char *>ends
            for flags, program in programs:
                count = tiles = 0
                for i in range(self._listed):
                    entry = self._entry_at(i)
                    if (entry.kind ^ flags) & SORTED_BY:
                        continue
                    if count == capacity:
                        (<Program?>program).execute(&lead.frame)
                        count = tiles = 0
                    x = entry.matrices
                    row = <TableEntry *>(<char *>(ends + capacity) + count * size)
                    row[0] = TableEntry(x[A].shape[0], x[B].shape[1], self._k(entry), tiles)
                    for slot in range(arrays):
                        (<TableMatrix *>(row + 1))[slot].first = x[slot].first
                        (<TableMatrix *>(row + 1))[slot].strides[0] = x[slot].strides[0]
                        (<TableMatrix *>(row + 1))[slot].strides[1] = x[slot].strides[1]
                    tiles += tiles_of(entry, tile_m, tile_n)
                    ends[count], count = tiles, count + 1
                for i in range(count, capacity):
                    ends[i] = tiles
                (<Program?>program).execute(&lead.frame)
        finally:
            PyMem_Free(ends)
        if self._outputs and self._reader.written is not None:
            self._reader.written(tuple([
                self._outputs[i] for i in range(self._count) if not self._entries[i].is_alone]))


FORM_FLAGS = CONJ, NEG, COLUMN_MAJOR, STRIDED, UNALIGNED
