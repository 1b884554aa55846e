# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Making the routine or the steps for new lengths from a recording of how others' were made."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport int64_t

from ._symbols cimport Symbol

import dataclasses
import enum

from ..core.errors import UnsupportedError


@cython.final
@cython.no_gc
cdef class _Register:
    cdef int number


@cython.final
@cython.no_gc
cdef class _Blank:
    cdef int number


@cython.final
@cython.no_gc
cdef class _Later:
    """A function of arguments that differ from length to length. Without one, a tuple of them."""

    cdef object function
    cdef tuple arguments


def later(function, *arguments):
    """`function(*arguments)`, put off until binding if any symbol is among the arguments."""
    return _template_of(function, arguments, {})


cdef object _template_of(function, arguments, dict blanks):
    cdef _Later node
    parts = tuple([_template(x, blanks) for x in arguments])
    for part in parts:
        if type(part) in (_Later, _Register, _Blank):
            node = _Later.__new__(_Later)
            node.function, node.arguments = function, parts
            return node
    return parts if function is None else function(*parts)


cdef object _template(x, dict blanks):
    cdef _Register register
    if type(x) is Symbol:
        register = _Register.__new__(_Register)
        register.number = (<Symbol>x).register
        return register
    if blanks and id(x) in blanks:
        return blanks[id(x)]
    if isinstance(x, enum.IntEnum):  # as a plain number the collector need not follow it
        return int(x)
    if type(x) is tuple or type(x) is list:
        return _template_of(None, x, blanks)
    if type(x) is dict:
        return _template_of(dict, [list(x.items())], blanks)
    if type(x).__hash__ is None and dataclasses.is_dataclass(x):  # a step
        return _template_of(type(x), vars(x).values(), blanks)
    return _template_of(type(x), x, blanks) if isinstance(x, tuple) else x  # a named tuple


cdef object _filled(template, int64_t *registers, list objects):
    if type(template) is _Register:
        return registers[(<_Register>template).number]
    if type(template) is _Blank:
        return objects[(<_Blank>template).number]
    if type(template) is not _Later:
        return template
    cdef _Later node = <_Later>template
    cdef Py_ssize_t i
    cdef tuple arguments = PyTuple_New(len(node.arguments))
    for i in range(len(arguments)):
        part = _filled(node.arguments[i], registers, objects)
        Py_INCREF(part)
        PyTuple_SET_ITEM(arguments, i, part)
    return arguments if node.function is None else node.function(*arguments)


@cython.final
@cython.no_gc
cdef class Binder:
    """`template` is what `later` gave, from the symbols of `tape`."""

    def __init__(self, Tape tape, template):
        tape.close()
        self._tape, self._template = tape, template

    cpdef object bind(self, Signature signature):
        """What the template is for this signature, or None if it would be planned otherwise."""
        cdef int64_t *registers = <int64_t *>PyMem_Malloc(8 * self._tape.length)
        if registers == NULL:
            raise MemoryError
        try:
            if self._tape.play(signature.words, registers):
                return _filled(self._template, registers, None)
        except UnsupportedError:  # cuBLASLt does not take the algorithm at this length
            return None
        finally:
            PyMem_Free(registers)


@cython.final
@cython.no_gc
cdef class Recording:
    """A value that was computed from the symbols of `tape`, to be had again for other words.

    Wherever it holds one of the objects `blanks`, the new value holds another in its place.
    """

    cdef Tape _tape
    cdef object _template
    cdef Py_ssize_t _words, _blanks

    def __init__(self, Tape tape, Py_ssize_t words, value, list blanks):
        cdef _Blank blank
        cdef dict by_identity = {}
        for number, x in enumerate(blanks):
            by_identity[id(x)] = blank = _Blank.__new__(_Blank)
            blank.number = number
        self._template = _template(value, by_identity)
        tape.close()
        self._tape, self._words, self._blanks = tape, words, len(blanks)

    def replay(self, words, make_objects):
        """The value for these words, with what `make_objects()` lists in place of the blanks; or
        None if they would take another branch."""
        assert len(words) == self._words
        cdef int64_t *given = <int64_t *>PyMem_Malloc(8 * (self._words + self._tape.length))
        if given == NULL:
            raise MemoryError
        cdef Py_ssize_t i
        try:
            for i in range(self._words):
                given[i] = words[i]
            if self._tape.play(given, given + self._words):
                objects = make_objects()
                assert len(objects) == self._blanks
                return _filled(self._template, given + self._words, objects)
        finally:
            PyMem_Free(given)
