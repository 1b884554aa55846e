# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Integers that record what is computed from them, so that it can be repeated for other values.

Ordinary Python code runs on a `Symbol`. Its arithmetic goes on a tape, and so does the outcome of
each comparison. Any values that give the same outcomes would have led that code down the same
path, so playing the tape on them gives exactly the numbers that the code would.
"""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.object cimport Py_EQ, Py_GE, Py_GT, Py_LT, Py_NE
from libc.math cimport fabs
from libc.stdint cimport uint64_t
from libc.string cimport memset

cdef enum:
    CONSTANT, WORD, EXPECT
    ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, AND, OR, SHIFT_LEFT, SHIFT_RIGHT, BIT_LENGTH
    EQUAL, LESS

cdef double LARGEST = 2.0 ** 62
cdef uint64_t MIXER = 0x9E3779B97F4A7C15ULL


class UnrecordableError(Exception):
    """Something was done with a symbol that a tape cannot repeat."""


@cython.cdivision(False)
cdef inline bint compute(int operation, int64_t x, int64_t y, int64_t *result) noexcept:
    """As Python would. It fails where Python would raise, or go beyond 62 bits."""
    if operation == EQUAL or operation == LESS:
        result[0] = x == y if operation == EQUAL else x < y
    elif operation == ADD or operation == SUBTRACT:
        result[0] = x + y if operation == ADD else x - y
        return fabs(<double>result[0]) < LARGEST
    elif operation == MULTIPLY:
        if fabs(<double>x * y) >= LARGEST:
            return False
        result[0] = x * y
    elif operation == DIVIDE or operation == REMAINDER:
        if y == 0:
            return False
        result[0] = x // y if operation == DIVIDE else x % y
    elif operation == AND or operation == OR:
        result[0] = x & y if operation == AND else x | y
    elif operation == BIT_LENGTH:
        result[0], x = 0, -x if x < 0 else x
        while x >> result[0]:
            result[0] += 1
    elif not 0 <= y < 62:
        return False
    elif operation == SHIFT_RIGHT:
        result[0] = x >> y
    else:
        return compute(MULTIPLY, x, <int64_t>1 << y, result)
    return True


@cython.final
@cython.no_gc
cdef class Tape:
    def __dealloc__(self):
        PyMem_Free(self.code)
        PyMem_Free(self._buckets)

    def word(self, int position, int64_t value):
        """A symbol for one word of a signature, which now has this value."""
        return symbol(self, self._append(WORD, position, 0), value)

    cdef int *_bucket(self, Instruction wanted) noexcept:
        """The one that has the instruction's number, or else a free one, which has -1."""
        cdef uint64_t digest = <uint64_t>wanted.y * MIXER + wanted.x * 16 + wanted.operation
        cdef int mask = 2 * self.capacity - 1, at = digest * MIXER >> 32 & mask
        cdef Instruction *found
        while self._buckets[at] >= 0:
            found = self.code + self._buckets[at]
            if found.y == wanted.y and found.x == wanted.x and found.operation == wanted.operation:
                break
            at = (at + 1) & mask
        return self._buckets + at

    cdef int _grow(self) except -1:
        cdef int i, capacity = 2 * self.capacity or 512
        cdef void *grown = PyMem_Realloc(self.code, capacity * sizeof(Instruction))
        if grown == NULL:
            raise MemoryError
        self.code = <Instruction *>grown
        grown = PyMem_Realloc(self._buckets, 2 * capacity * sizeof(int))
        if grown == NULL:
            raise MemoryError
        self._buckets, self.capacity = <int *>grown, capacity
        memset(grown, -1, 2 * capacity * sizeof(int))
        for i in range(self.length):
            self._bucket(self.code[i])[0] = i
        return 0

    cdef int _append(self, int operation, int x, int64_t y) except -1:
        """The instruction's register. One that is on the tape already is not repeated."""
        if self._is_closed:
            raise RuntimeError("a symbol has outlived its tape")
        if self.length == self.capacity:
            self._grow()
        cdef int *bucket = self._bucket(Instruction(operation, x, y))
        if bucket[0] < 0:
            self.code[self.length], bucket[0] = Instruction(operation, x, y), self.length
            self.length += 1
        return bucket[0]

    cdef int _register(self, x) except -1:
        if type(x) is not Symbol:
            return self._append(CONSTANT, 0, x)
        if (<Symbol>x).tape is not self:
            raise RuntimeError("a symbol has outlived its tape")
        return (<Symbol>x).register

    cdef int close(self) except -1:
        """It is kept for long, so it gives back what only recording needs."""
        cdef void *shrunk = PyMem_Realloc(self.code, self.length * sizeof(Instruction))
        if shrunk != NULL:
            self.code = <Instruction *>shrunk
        PyMem_Free(self._buckets)
        self._buckets, self._is_closed = NULL, True
        return 0

    cdef bint play(self, int64_t *words, int64_t *registers) noexcept:
        """Fill the registers for a signature, unless some outcome is not the recorded one."""
        cdef Instruction step
        cdef int i
        for i in range(self.length):
            step = self.code[i]
            if step.operation == CONSTANT:
                registers[i] = step.y
            elif step.operation == WORD:
                registers[i] = words[step.x]
            elif step.operation == EXPECT:
                if registers[step.x] != step.y:
                    return False
            elif not compute(step.operation, registers[step.x], registers[step.y], registers + i):
                return False
        return True


cdef Symbol symbol(Tape tape, int register, int64_t value):
    cdef Symbol made = Symbol.__new__(Symbol)
    made.tape, made.register, made.value = tape, register, value
    return made


cdef int64_t value_of(x) except? -1:
    if type(x) is Symbol:
        return (<Symbol>x).value
    cdef int overflow = not isinstance(x, int)
    cdef int64_t value = 0 if overflow else PyLong_AsLongLongAndOverflow(x, &overflow)
    if overflow or fabs(<double>value) >= LARGEST:
        raise UnrecordableError(f"a tape cannot compute with {x!r}")
    return value


cdef Symbol record(int operation, x, y):
    cdef Tape tape = (<Symbol>(x if type(x) is Symbol else y)).tape
    cdef int64_t result
    if not compute(operation, value_of(x), value_of(y), &result):
        raise UnrecordableError(f"a tape cannot compute this from {x} and {y}")
    return symbol(tape, tape._append(operation, tape._register(x), tape._register(y)), result)


cdef int64_t expect(Symbol x) except? -1:
    """The value, which from here on the tape insists on."""
    x.tape._append(EXPECT, x.register, x.value)
    return x.value


@cython.final
@cython.no_gc
cdef class Symbol:
    """`int()` or `operator.index()` gives its value, and ties the tape to that value."""

    def __add__(self, y): return record(ADD, self, y)
    def __radd__(self, x): return record(ADD, x, self)
    def __sub__(self, y): return record(SUBTRACT, self, y)
    def __rsub__(self, x): return record(SUBTRACT, x, self)
    def __mul__(self, y): return record(MULTIPLY, self, y)
    def __rmul__(self, x): return record(MULTIPLY, x, self)
    def __floordiv__(self, y): return record(DIVIDE, self, y)
    def __rfloordiv__(self, x): return record(DIVIDE, x, self)
    def __mod__(self, y): return record(REMAINDER, self, y)
    def __rmod__(self, x): return record(REMAINDER, x, self)
    def __divmod__(self, y): return self // y, self % y
    def __rdivmod__(self, x): return x // self, x % self
    def __and__(self, y): return record(AND, self, y)
    def __rand__(self, x): return record(AND, x, self)
    def __or__(self, y): return record(OR, self, y)
    def __ror__(self, x): return record(OR, x, self)
    def __lshift__(self, y): return record(SHIFT_LEFT, self, y)
    def __rlshift__(self, x): return record(SHIFT_LEFT, x, self)
    def __rshift__(self, y): return record(SHIFT_RIGHT, self, y)
    def __rrshift__(self, x): return record(SHIFT_RIGHT, x, self)
    def __neg__(self): return 0 - self
    def __abs__(self): return -self if self < 0 else self
    def __bool__(self): return self != 0
    def __index__(self): return expect(self)
    def __int__(self): return expect(self)
    def bit_length(self): return record(BIT_LENGTH, self, 0)

    def __richcmp__(self, other, int how):
        if how == Py_EQ or how == Py_NE:
            if not isinstance(other, (Symbol, int, float)):
                return NotImplemented
            return expect(record(EQUAL, self, other)) == (how == Py_EQ)
        if how == Py_LT or how == Py_GE:
            return expect(record(LESS, self, other)) == (how == Py_LT)
        return expect(record(LESS, other, self)) == (how == Py_GT)

    def __hash__(self):
        raise UnrecordableError("a symbol as a key would outlive its tape")

    # Text is only for people, so it ties the tape to nothing.
    def __repr__(self): return repr(self.value)
    def __format__(self, form): return format(self.value, form)
