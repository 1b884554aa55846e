# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""From a call's signature to the routine that runs it."""

cimport cython
from cpython.object cimport PyObject, PyTypeObject, ternaryfunc

from ._call cimport Call
from ._table cimport Table

from ..core.errors import PlanMismatchError, Refusal, UnsupportedError
from ..problem.roles import SCALARS


@cython.final
cdef class Router:
    """Leads calls to routines. `miss(call)` finds those that the table neither has nor binds."""

    cdef Table _table
    cdef object _miss, _options, _traced, _extras
    cdef tuple _planned
    cdef double _defaults[6]

    def __init__(self, Table table, miss, tuple planned=None, options=None, dict defaults={},
                 traced=None, extras=None):
        """From `planned` on, these are a plan's: its flags, options, scalars, epilogue function,
        and the `epilogue_args` of a call that gives none."""
        self._traced, self._extras = traced, extras
        self._table, self._miss = table, miss
        self._planned, self._options = planned, options
        for i, name in enumerate(SCALARS):
            value = defaults.get(name, 1)
            self._defaults[2 * i], self._defaults[2 * i + 1] = value.real, value.imag

    cpdef object routine(self, Call call):
        """For a call that has been read already, and that no interceptor is to see."""
        return self._table.routine_for(call) or self._miss(call)

    def run(self, Call call):
        return call.run(self.routine(call))

    cpdef object call(self, a, b, dict arguments, plan=None):
        cdef Call call = Call.__new__(Call)
        cdef int i
        call.traced, call.extras = self._traced, self._extras
        try:
            call.read(a, b, arguments, self._planned)
        except UnsupportedError as error:
            if plan is None or error.reason is not Refusal.DTYPE:
                raise
            raise PlanMismatchError(f"the plan was made for another dtype: {error}") from None
        interceptor = call.interceptor()
        if interceptor is not None:  # it must go on with what the hooks gave
            a = a if call.applied_a is None else call.applied_a
            b = b if call.applied_b is None else call.applied_b
            if call.traced is not None and plan is None:
                arguments = arguments | {"epilogue": call.traced}
        if interceptor is not None and plan is None:
            return interceptor.call(a, b, arguments, None)
        routine = self._table.routine_for(call)
        if routine is None:
            routine = self._miss(call) if plan is None else self._miss(plan, call)
        if interceptor is not None:  # only now, as a plan must first check its arguments
            return interceptor.call(a, b, arguments, plan)
        if plan is not None:
            call.options = self._options
            for i in range(6):
                if not call.scalar_kinds[i // 2]:
                    call.frame.scalars[i] = self._defaults[i]
        return call.run(routine)


cdef extern from *:
    """
    #define frames_are_watched() \\
        (_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault)
    """
    bint frames_are_watched()  # by torch.compile, which must then see `__call__`


cdef object call_plan(plan, tuple operands, PyObject *keywords):
    arguments = {} if keywords == NULL else <dict>keywords
    if len(operands) != 2 or frames_are_watched():
        return plan.__call__(*operands, **arguments)
    return (<Router?>plan._router).call(operands[0], operands[1], arguments, plan)


def call_directly(cls):
    """Send calls of instances straight to their `_router`, which saves a tenth of a replayed call.

    The class's `__call__` must do the same. It stays, for compilers and editors to read.
    """
    (<PyTypeObject *>cls).tp_call = <ternaryfunc>call_plan
    return cls
