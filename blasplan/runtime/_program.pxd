from ._launch cimport Frame


cdef class Program:
    cdef int execute(self, Frame *frame) except -1
    cdef int issue(self, Frame *frame, const char **called) noexcept nogil
