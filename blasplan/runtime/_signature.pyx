# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Everything about a call that its plan depends on, as words that are quick to make and compare.

Each array has a header, its shape and its strides. Then come pairs of words for arrays whose
spans meet, and one last word for the device, the wrappers, the kinds of the Python numbers, and
whether `b` is the transpose of `a`.
"""

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int32_t, uintptr_t

from ._reader cimport (
    ANY_DEVICE, CONJ, HOST, ITEM_ALIGNMENTS, ITEM_SIZES, NEG, RANK, READONLY, past_limit,
)
from ._symbols cimport Tape

from ..core import dtypes, limits
from ..core.errors import Refusal, UnsupportedError
from ..core.views import Layout
from ..operands.hooks import FLAGS
from ..problem.arguments import Options
from ..problem.problem import Reading
from ..problem.roles import SCALARS, SLOTS, written_slots

cdef enum:
    MAX_WRITTEN = 20  # of the slots
    MAX_WORDS = NAMED * (2 * RANK + 1) + 2 * MAX_WRITTEN * NAMED + 1
    SHARED = 1 << 21  # in the last word

assert len(SLOTS) < NAMED and len(written_slots(Options())) <= MAX_WRITTEN
NAMES, WORKSPACE = (*SLOTS, "workspace"), len(SLOTS)
WRITTEN_SLOTS = sum([<uint64_t>1 << <int>SLOTS.index(name) for name in written_slots(Options())])

cdef int64_t MAX_EXTENT = limits.MAX_EXTENT, MAX_BYTES = limits.MAX_BYTES
cdef uintptr_t ALIGNMENT = limits.ALIGNMENT
cdef tuple SCALAR_KINDS = (None, "zero", "one", "integer", "real", "complex", "faint")
# So large a block would make malloc merge its small free ones on every call.
cdef int64_t *spare_words = NULL


ctypedef fused Extent:
    int64_t
    object


cdef inline Extent longest(Extent extent, bint is_coarse):
    cdef int64_t step = 8
    while extent > step * (8 if is_coarse else 16 if step < 64 else 32):
        step *= 2
    return (extent + step - 1) // step * step


def longest_like(extent, bint is_coarse=False):
    """The longest extent of a family. An octave has eight families, and from 1024 on sixteen.

    With four, the algorithm for the longest is 3.4% slow for the others; with eight, 2%.
    It has four coarse ones. With two, a length in fifty gets a far slower kernel of cuBLASLt.
    """
    return longest[object](extent, is_coarse)


cdef int kind_of_number(double real, double imaginary) noexcept:
    if imaginary:
        return 5
    if real == 0 or real == 1:
        return 1 + <int>real
    if -2.0 ** -25 <= real <= 2.0 ** -25:  # float16 would round it to zero
        return 6
    return 3 if -2.0 ** 31 <= real < 2.0 ** 31 and real == <int32_t>real else 4


def scalar_kind(value):
    return SCALAR_KINDS[kind_of_number(value.real, value.imag)]


cdef inline (int64_t, int64_t) axis_of(int64_t *header, int back) noexcept:
    """The extent and the stride of an array's axis, counted from its last, which is 0."""
    cdef int rank = header[0] >> 16 & 255
    if back >= rank:
        return 1, 0
    return header[rank - back], header[2 * rank - back]


cdef class Signature:
    def __cinit__(self):
        global spare_words
        self.words = spare_words if spare_words else <int64_t *>PyMem_Malloc(MAX_WORDS * 8)
        spare_words = NULL
        if self.words == NULL:
            raise MemoryError
        self.device = ANY_DEVICE

    def __dealloc__(self):
        global spare_words
        PyMem_Free(spare_words)
        spare_words = self.words

    cdef int add_array(self, int slot, Array *array, bint is_real) except -1:
        """`array` has been read with its shape in place, one word past the end."""
        cdef int64_t *strides = array.shape + array.rank
        cdef int axis, size = ITEM_SIZES[array.dtype]
        cdef double count = 1, below = 0, above = 1, reach
        for axis in range(array.rank):
            if array.shape[axis] > MAX_EXTENT:
                raise past_limit(NAMES[slot], f"an axis of {array.shape[axis]}", MAX_EXTENT)
            count *= array.shape[axis]
        for axis in range(array.rank):
            strides[axis] = array.strides[axis] if count and array.shape[axis] > 1 else 0
            reach = <double>strides[axis] * (array.shape[axis] - 1)
            below, above = below + min(reach, 0), above + max(reach, 0)
        if (above - below) * size > MAX_BYTES:
            raise past_limit(NAMES[slot], f"{(above - below) * size:.3g} bytes", MAX_BYTES)
        cdef uintptr_t align = (<uintptr_t>array.pointer if count else 0) | ALIGNMENT
        align &= ~align + 1
        if count and array.pointer == NULL:
            raise UnsupportedError(
                Refusal.NO_STORAGE, f"{NAMES[slot]} has no memory behind it; pass a real array")
        if align < <uintptr_t>ITEM_ALIGNMENTS[array.dtype]:
            if array.device != HOST:
                raise UnsupportedError(
                    Refusal.LAYOUT, f"{NAMES[slot]} is not aligned to its elements; pass a copy")
            align = ITEM_ALIGNMENTS[array.dtype]  # NumPy copes, and mapped files are often so
        self.present |= <uint64_t>1 << slot
        self.first[slot] = array.pointer
        if count and is_real:
            self.low[slot] = array.pointer + <int64_t>below * size
            self.high[slot] = array.pointer + <int64_t>above * size
        if slot == WORKSPACE:
            if array.flags & READONLY or (count and (count != above or below)):
                raise ValueError("workspace must be contiguous and writable")
            return 0
        self.words[self.length] = (
            slot | array.dtype << 8 | array.rank << 16 | align << 24 | <int64_t>array.flags << 32)
        self.length += 1 + 2 * array.rank
        return 0

    cdef void add_number(self, int which, double real, double imaginary) noexcept:
        self.scalar_kinds[which] = kind_of_number(real, imaginary)

    cdef bint _shares_operands(self) noexcept:
        """Whether each matrix of b is the transpose of that of a, given that they begin alike."""
        cdef int64_t *a = self.words
        cdef int64_t *b = a + 1 + 2 * (a[0] >> 16 & 255)
        cdef int ranks[2]
        cdef int back, flip = (self.trans[0] ^ self.trans[1] ^ 1) & 1  # "T" and "C" are odd
        ranks[0], ranks[1] = a[0] >> 16 & 255, b[0] >> 16 & 255
        if self.storage is not None or (a[0] ^ b[0]) >> 8 & 255 or min(ranks[0], ranks[1]) < 2:
            return False
        for back in range(max(ranks[0], ranks[1])):
            mine, theirs = axis_of(a, back), axis_of(b, back ^ flip if back < 2 else back)
            if mine[1] != theirs[1] or (back < 2 and mine[0] != theirs[0]):
                return False
        return axis_of(a, 1 - (self.trans[0] & 1))[1] != 0

    cdef int finish(self) except -1:
        """Add each output and other array whose spans meet; planning decides if they overlap."""
        cdef uint64_t written = self.present & (WRITTEN_SLOTS | <uint64_t>1 << WORKSPACE)
        cdef int slot, other
        self.arrays_end = self.length
        for slot in range(WORKSPACE + 1 if written else 0):
            if not written >> slot & 1:
                continue
            for other in range(WORKSPACE):
                if (other == slot or self.low[slot] >= self.high[other]
                        or self.low[other] >= self.high[slot]):
                    continue
                if slot == WORKSPACE:
                    raise ValueError(f"workspace shares memory with {NAMES[other]}; part them")
                self.words[self.length] = slot | other << 8
                self.words[self.length + 1] = self.first[other] - self.first[slot]
                self.length += 2
        self.words[self.length] = (
            <int64_t>(self.device - ANY_DEVICE) << 32 | self.present >> WORKSPACE << 20
            | self.trans[0] << 16 | self.trans[1] << 12
            | self.scalar_kinds[0] << 8 | self.scalar_kinds[1] << 4 | self.scalar_kinds[2])
        if self.is_repeated and self._shares_operands():
            self.words[self.length] |= SHARED
        self.length += 1
        return 0

    cdef object _with_options(self, bytes words):
        if self.options is None and self.storage is None:
            return words
        return words, self.options, self.storage

    cpdef object key(self):
        return self._with_options((<char *>self.words)[:8 * self.length])

    cpdef object family_key(self, bint is_coarse=False):
        """Equal for calls that differ only in strides, and in extents of one family."""
        cdef bytes blurred = PyBytes_FromStringAndSize(<char *>self.words, 8 * self.length)
        cdef int64_t *words = <int64_t *><char *>blurred
        cdef int at = 0, rank, i
        while at < self.arrays_end:
            rank = self.words[at] >> 16 & 255
            for i in range(at + 1, at + 1 + rank):
                words[i], words[i + rank] = longest[int64_t](words[i], is_coarse), 0
            at += 1 + 2 * rank
        return self._with_options(blurred)

    def repeats(self):
        """The pairs of inputs, by their slots, that begin at one address."""
        cdef uint64_t inputs = self.present & ~(WRITTEN_SLOTS | <uint64_t>1 << WORKSPACE)
        cdef int slot, other
        cdef tuple pairs = ()
        for slot in range(1, WORKSPACE):
            if not inputs >> slot & 1 or self.low[slot] == NULL:
                continue
            for other in range(slot):
                if inputs >> other & 1 and self.first[other] == self.first[slot]:
                    pairs += ((NAMES[other], NAMES[slot]),)
        return pairs

    def reading(self, Tape tape=None):
        """The signature as Python objects. With a tape, extents and strides are its symbols."""
        cdef int at = 0, rank, flags, i
        cdef int64_t header
        arrays, readonly, neighbours = {}, [], []
        while at < self.arrays_end:
            header, at = self.words[at], at + 1
            name, rank, flags = NAMES[header & 255], header >> 16 & 255, header >> 32
            numbers = tuple([self.words[i] if tape is None else tape.word(i, self.words[i])
                             for i in range(at, at + 2 * rank)])
            arrays[name] = Layout(
                dtypes.ALL[header >> 8 & 255], numbers[:rank], numbers[rank:],
                header >> 24 & 255, flags & CONJ != 0, flags & NEG != 0)
            if flags & READONLY:
                readonly.append(name)
            at += 2 * rank
        for i in range(at, self.length - 1, 2):
            header = self.words[i]
            neighbours.append((NAMES[header & 255], NAMES[header >> 8], self.words[i + 1]))
        return Reading(
            self.device, arrays, tuple(readonly), (FLAGS[self.trans[0]], FLAGS[self.trans[1]]),
            dict(self.storage or ()),
            {SCALARS[i]: SCALAR_KINDS[self.scalar_kinds[i]]
             for i in range(3) if self.scalar_kinds[i]},
            tuple(neighbours), self.options or Options(),
            self.words[self.length - 1] & SHARED != 0)
