# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""One call: reading its arguments into addresses and a signature, and running a routine on them.

A call whose signature is known builds no Python description of itself.
"""

cimport cython
from libc.stdint cimport int64_t, uintptr_t

from ._launch cimport give_numbers, pack_numbers
from ._reader cimport ANY_DEVICE, DL_CUDA, HOST, Array, qualified, reader_of
from ._signature cimport NAMES, WORKSPACE, WRITTEN_SLOTS

import numbers

import numpy as np

from ..core import dtypes, limits
from ..core.errors import Refusal, UnsupportedError
from ..functions import tracing
from ..operands import foreign, hooks, libraries
from ..problem.arguments import Options, options_of
from ..problem.describe import site_of
from ..problem.roles import (
    EINSUM_SLOTS, EXACT_TYPES, EXTRAS, OPERANDS, RESULTS, ROLES, SCALARS, SLOTS, written_slots,
)

cdef enum:
    STREAM = 100  # among the slots' numbers, as are the next three
    OPTION = 101
    FUNCTION = 102
    FUNCTION_ARGUMENTS = 103
    MAX_SITES = 1024

assert SLOTS[:3] == OPERANDS

cdef int UP = SLOTS.index("up"), BIAS_UP = SLOTS.index("bias_up")
cdef int OUT = 2, AUX = SLOTS.index("aux")
cdef int SCALES = SLOTS.index("a_scales"), GLOBAL = SLOTS.index("a_global")
cdef int ZEROS = SLOTS.index("a_zeros")
cdef int ALPHA = SLOTS.index(SCALARS[0])
cdef int EXTRA = SLOTS.index(EXTRAS[0]), RESULT = SLOTS.index(RESULTS[0])
cdef int FIRST_EXACT = dtypes.ALL.index(dtypes.EXACT[0])
cdef uintptr_t SCRATCH_ALIGNMENT = limits.SCRATCH_ALIGNMENT
cdef tuple FLAGS = hooks.FLAGS
cdef tuple FOR_EINSUM = tuple([SLOTS.index(name) for name in EINSUM_SLOTS])
cdef tuple NUMBERS = (numbers.Complex, *[t.numpy.type for t in dtypes.ALL if t.kind == "float"])

cdef dict KEYWORDS = {
    **{name: slot for slot, name in enumerate(NAMES) if name in ROLES and slot >= OUT},
    "workspace": WORKSPACE,
    **dict.fromkeys(Options._fields, OPTION),
    "epilogue": FUNCTION,
    "epilogue_args": FUNCTION_ARGUMENTS,
    "stream": STREAM,
}
cdef object NO_OPTIONS = Options()
cdef int FIELDS = Options._fields.index("epilogue")  # those of a function come last
cdef dict sites = {}  # by signature


cdef object not_an_array(str name, x):
    if name in SCALARS:
        fix = "a number or a 0-d array"
    else:
        fix = ("a NumPy, CuPy, torch or JAX array, or one with __dlpack__ or "
               "__cuda_array_interface__; or see blasplan.register_array_library")
    return TypeError(
        f"{name} is a {type(x).__name__}, which is not an array that blasplan knows; pass {fix}")


cdef object mixed(str name, x, other):
    return TypeError(
        f"{name} is a {qualified(x)}, but another array is a {qualified(other)}; "
        "convert them all to one library")


cdef int refuse_wrapper(str name, x) except -1:
    if hooks.unwrap_op(x)[1] is not x:
        raise TypeError(f"{name} cannot be a wrapper; pass a view such as {name}.mT")
    return 0


cdef uintptr_t stream_handle(stream) except? 0:
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", stream)
    if isinstance(handle, bool) or not isinstance(handle, int) or handle < 0:
        raise TypeError(f"stream is {stream!r}; it must be a torch or CuPy stream, or a handle")
    return handle


@cython.no_gc
cdef class Routine:
    """What a signature leads to: a program, and the result to allocate for it.

    Of an epilogue function it has the `results` instead: what makes one object of them all, and
    the shape and the dtype of each.
    """

    def __init__(self, Program program, tuple shape, str dtype, int64_t workspace_size,
                 results=None):
        self.program, self.shape, self.dtype = program, shape, dtype
        self.workspace_size, self.results = workspace_size, results


@cython.final
@cython.no_gc
cdef class Call(Signature):
    def __cinit__(self):
        self.frame.scalars[0] = self.frame.scalars[2] = self.frame.scalars[4] = 1

    cdef int read(self, a, b, dict arguments, tuple planned) except -1:
        """`planned` holds a plan's flags for a and b, or is None."""
        self._operand(0, a, planned and planned[0])
        self._operand(1, b, planned and planned[1])
        return self._keywords(arguments, planned is not None)

    cdef int _keywords(self, dict arguments, bint is_planned) except -1:
        cdef int slot
        cdef dict options = None
        function = self.traced  # a plan's
        for name, value in arguments.items():
            slot = KEYWORDS.get(name, -1)
            if slot < 0:
                raise TypeError(f"there is no argument {name!r}; there are {', '.join(KEYWORDS)}")
            if value is None:
                continue
            if slot == OUT:
                self.out = value
                if function is None and arguments.get("epilogue") is None:
                    self._contents(OUT, value, reader_of(value))
                else:
                    self._results(value)
            elif slot == FUNCTION and not is_planned:
                function = value
            elif slot == FUNCTION_ARGUMENTS:
                self.extras = value
            elif slot == OPTION or slot == FUNCTION:
                if is_planned:
                    raise TypeError(f"{name} is fixed in a plan; give it to plan_matmul instead")
                if options is None:
                    options = {}
                options[name] = value
            elif slot == STREAM:
                self.stream = stream_handle(value)
            elif not (ALPHA <= slot < ALPHA + 3 and self._number(slot, value)):
                self._plain(slot, value)
        if function is not None:
            kinds, numbers = self._extras()
        elif self.extras is not None and not (type(self.extras) is tuple and not self.extras):
            raise ValueError("epilogue_args was given, but it needs epilogue")
        if self.stream is not None and self.device == HOST:
            raise ValueError("a stream was given, but the arrays are on the host; leave it out")
        if options is not None:
            self.options = parse_options(options)
        if self.reader is None:
            if self.exports is not None:
                self.reader, self.like = reader_of(self.exports[0]), self.exports[0]
        elif self.reader.is_deferred:
            self._check_deferred()
        if self.exports is not None and self.device == ANY_DEVICE:  # they are all empty
            self.device = libraries.device_index("cuda")
        self.finish()
        return 0 if function is None else self._trace(function, kinds, numbers, is_planned)

    cdef int _results(self, out) except -1:
        cdef int position = 0
        for x in out if isinstance(out, (tuple, list)) else (out,):
            if position == len(RESULTS):
                raise ValueError(f"out has {len(out)} arrays, which is more than a function gives")
            if not reader_of(x).is_bare and hooks.is_exotic(x):
                raise UnsupportedError(
                    Refusal.QUANTIZED, "an epilogue function cannot write a quantized out")
            self._plain(RESULT + position, x)
            position += 1
        if not position:
            raise ValueError("out is empty; give an array for each result, or leave it out")
        return 0

    cdef tuple _extras(self):
        """Read the arrays among `epilogue_args`, and give the kind and the number of each."""
        cdef int position = 0
        cdef tuple found = tracing.sorted_out(() if self.extras is None else self.extras)
        for kind in found[0]:
            if kind == "array":
                self._plain(EXTRA + position, self.extras[position])
            position += 1
        return found

    cdef int _trace(self, function, tuple kinds, tuple numbers, bint is_planned) except -1:
        library = None if self.reader is None else self.reader.library.array_type.__module__
        self.traced = tracing.trace(function, kinds, numbers, self.site, library == "torch")
        self.numbers = pack_numbers(self.traced.numbers)
        give_numbers(&self.frame, self.numbers)
        own = None if is_planned else self.traced.function
        self.options = tuple.__new__(Options, (*(self.options or NO_OPTIONS)[:FIELDS], own, kinds))
        return 0

    def site(self):
        """The shapes and types that an epilogue function is called with."""
        key = self.key()
        found = sites.get(key)
        if found is None:
            if len(sites) >= MAX_SITES:
                sites.clear()
            found = sites[key] = site_of(self.reading())
        return found

    cdef int _check_deferred(self) except -1:
        written = written_slots(self.options or Options())
        for slot, name in enumerate(NAMES):
            if self.present >> <int>slot & 1 and (name in written or slot == WORKSPACE):
                raise UnsupportedError(
                    Refusal.NO_STORAGE,
                    f"{name} would be written, but a {qualified(self.like)} is immutable; "
                    f"leave {name} out")
        if self.stream is not None:
            raise ValueError(
                f"a stream was given, but a {qualified(self.like)} has its own; leave it out")
        return 0

    cdef int _operand(self, int slot, x, planned) except -1:
        cdef Reader reader = reader_of(x)
        parent, flag = x, "N"
        if reader.is_wrapper:
            parent, flag = x.parent, x.flag
            reader = reader_of(parent)
        if not reader.is_upright or (planned is not None and planned != flag):
            flag = planned or hooks.peel(x)[0]
            parent = hooks.apply_operand(x, flag, NAMES[slot])
            self.held, reader = (self.held, parent), reader_of(parent)
            if slot == 0:
                self.applied_a = hooks.Applied(flag, parent)
            elif slot == 1:
                self.applied_b = hooks.Applied(flag, parent)
        self._contents(slot, parent, reader)
        self.trans[slot] = 0 if flag == "N" else FLAGS.index(flag)
        return 0

    cdef int _contents(self, int slot, x, Reader reader) except -1:
        if reader.is_bare:
            return self._array(slot, x, reader)
        if slot == OUT and not reader.is_upright:
            refuse_wrapper("out", x)
        found = hooks.stored(x)
        self.held = self.held, found
        if isinstance(found, hooks.Plain):
            return self._array(slot, found.array, reader_of(found.array))
        if not isinstance(found, hooks.Packed):
            raise TypeError(f"stored gave {found!r} for {NAMES[slot]}, not a Plain or a Packed")
        self._array(slot, found.values, reader_of(found.values))
        self._array(SCALES + slot, found.scales, reader_of(found.scales))
        if found.global_scale is not None:
            self._array(GLOBAL + slot, found.global_scale, reader_of(found.global_scale))
        if found.zero_points is not None:
            self._array(ZEROS + slot, found.zero_points, reader_of(found.zero_points))
        entry = NAMES[slot], (found.scheme, dtypes.as_dtype(found.dtype, NAMES[slot]))
        self.storage = (*(self.storage or ()), entry)
        return 0

    cdef int _plain(self, int slot, x) except -1:
        cdef Reader reader = reader_of(x)
        if not reader.is_bare:  # it may be an array whose hooks give its memory another meaning
            refuse_wrapper(NAMES[slot], x)
            if hooks.is_exotic(x):
                raise TypeError(
                    f"{NAMES[slot]} is quantized, but only a, b and out can be; dequantize it")
        return self._array(slot, x, reader)

    cdef bint _number(self, int slot, value) except -1:
        cdef double real, imaginary = 0
        if type(value) is float or type(value) is int:
            real = value
        elif isinstance(value, NUMBERS) or hasattr(type(value), "is_integer"):
            value = complex(value)
            real, imaginary = value.real, value.imag
        else:
            return False
        if real != real or imaginary != imaginary:
            raise ValueError(f"{NAMES[slot]} is NaN; it must be a number")
        slot -= ALPHA
        self.frame.scalars[2 * slot], self.frame.scalars[2 * slot + 1] = real, imaginary
        # A plan serves every value, so it is not made for the shortcut that a zero allows.
        self.add_number(slot, real or (2 if self.is_for_planning and slot == 0 else 0), imaginary)
        return True

    cdef int _array(self, int slot, x, Reader reader) except -1:
        if reader.library is None:
            return self._foreign(slot, x)
        if self.reader is not None and reader.library is not self.reader.library:
            # A compiler takes NumPy arrays as constants, and puts them where its own arrays are.
            if self.reader.is_deferred and isinstance(x, np.ndarray):
                return self._place(slot, x, reader, True)
            if reader.is_deferred and isinstance(self.like, np.ndarray):
                self.reader, self.device = None, ANY_DEVICE
        self._place(slot, x, reader)  # first, as another device is named before another library
        if reader.is_spec:
            self.has_spec = True
        elif self.reader is None:
            self.reader, self.like = reader, x
        elif reader.library is not self.reader.library:
            raise mixed(NAMES[slot], x, self.like)
        if reader.tracked is not None and not self.is_tracked:
            self.is_tracked = reader.tracked(x)
        if slot == AUX:
            self.aux = x
        elif reader.written is not None and WRITTEN_SLOTS >> slot & 1:
            self.outputs = (x,) if self.outputs is None else self.outputs + (x,)
        return 0

    cdef int _foreign(self, int slot, x) except -1:
        """Such an array goes with those of any one library."""
        exported = foreign.export(x, NAMES[slot])
        if exported is None:
            raise not_an_array(NAMES[slot], x)
        self.exports = (*(self.exports or ()), exported)
        return self._place(slot, exported, reader_of(exported))

    cdef int _place(self, int slot, x, Reader reader, bint is_anywhere=False) except -1:
        cdef str name = NAMES[slot]
        cdef Array array
        array.shape = self.words + self.length + 1
        reader.read(x, &array, name)
        if array.dtype >= FIRST_EXACT:
            dtypes.as_dtype(dtypes.ALL[array.dtype].name, name, EXACT_TYPES.get(name))
        if array.device != self.device and array.device != ANY_DEVICE and not is_anywhere:
            if self.device != ANY_DEVICE:
                raise ValueError(
                    f"{name} is on {libraries.device_name(array.device)}, but "
                    f"{NAMES[self.device_slot]} is on {libraries.device_name(self.device)}; "
                    "move one of them, as blasplan never does")
            self.device, self.device_slot = array.device, slot
        if slot != WORKSPACE:
            self.frame.slots[slot] = array.pointer
        cdef bint is_real = not (reader.is_spec or reader.is_deferred)
        if slot == 1 and (array.pointer == self.first[0] if is_real else
                          reader.is_deferred and x is self.like):
            self.is_repeated = True
        return self.add_array(slot, &array, is_real)

    @property
    def has_out(self):
        return self.out is not None

    @property
    def has_workspace(self):
        return self.present >> WORKSPACE != 0

    @property
    def scalars(self):
        """The Python numbers that were given, by name."""
        return {SCALARS[i]: complex(self.frame.scalars[2 * i], self.frame.scalars[2 * i + 1])
                for i in range(3) if self.scalar_kinds[i]}

    cpdef object interceptor(self):
        """The library's way to take this call over, if it wants to."""
        wants = None if self.reader is None else self.reader.wants
        if wants is None or not (wish := wants(self.is_tracked)):
            return None
        if self.exports is not None:  # its library could not follow them
            if wish == libraries.TO_WATCH:
                return None
            raise mixed("one array", self.exports[0].source, self.like)
        return self.reader.library.interceptor

    @property
    def deferred(self):
        """How its library takes calls, if they cannot run now."""
        return None if self.reader is None else self.reader.library.deferred

    cpdef uintptr_t stream_in_use(self) except? 0:
        cdef void *handle = NULL
        if self.stream is not None:
            return self.stream
        if self.device == HOST or self.reader is None:
            return 0
        if self.reader.exchange != NULL:
            self.reader.exchange.current_stream(DL_CUDA, self.device, &handle)
            return <uintptr_t>handle
        if self.reader.current_stream != NULL:
            return self.reader.current_stream(self.device)
        current = self.reader.library.stream
        if current is not None:
            return current(self.device)
        return foreign.own_stream(self.exports) if isinstance(self.like, foreign.Export) else 0

    cpdef object allocate(self, tuple shape, str dtype):
        """A new array of the call's library, on its device."""
        return self._allocate(OUT, shape, dense_strides(shape), dtype)

    cdef object _allocate(self, int slot, tuple shape, tuple strides, str dtype):
        if self.has_spec:
            raise TypeError("a Spec has no elements, so it can only be used for planning")
        if self.stream is None and self.reader.empty_strided is not None:
            result = self.reader.empty_strided(self.like, shape, strides, dtype)
        else:
            result = self.reader.empty(self.like, shape, dtype, self.stream)
        self.frame.slots[slot] = reader_of(result).address_of_new(result, self.device)
        return result

    cdef object _allocate_results(self, results):
        return [self._allocate(RESULT + i, x[0], dense_strides(x[0]), x[1])
                for i, x in enumerate(results[1])]

    cpdef object run(self, Routine routine):
        cdef uintptr_t start = <uintptr_t>self.low[WORKSPACE]
        cdef int64_t size = self.high[WORKSPACE] - self.low[WORKSPACE]
        if self.has_spec:
            raise TypeError("a Spec has no elements, so it can only be used for planning")
        assert not self.reader.is_deferred
        if self.present >> WORKSPACE:
            if size < routine.workspace_size:
                raise ValueError(
                    f"workspace has {size} bytes, but this call needs {routine.workspace_size}; "
                    "pass a larger one, or plan with a smaller max_workspace")
            self.frame.workspace = <char *>(start + (0 - start) % SCRATCH_ALIGNMENT)
        self.frame.stream = <void *>self.stream_in_use()
        result = self.out
        if result is None and routine.results is None:
            if routine.strides is None:
                routine.strides = dense_strides(routine.shape)
            result = self._allocate(OUT, routine.shape, routine.strides, routine.dtype)
        elif result is None:
            result = self._allocate_results(routine.results)
        if self.exports is None or self.device == HOST:
            routine.program.execute(&self.frame)
        else:
            foreign.before(self.exports, self.device, <uintptr_t>self.frame.stream)
            routine.program.execute(&self.frame)
            foreign.after(self.exports, self.device, <uintptr_t>self.frame.stream)
        if self.reader.written is not None:
            if self.aux is not None and not (self.options and self.options.activation_grad):
                self.outputs = (*(self.outputs or ()), self.aux)
            if self.outputs is not None:
                self.reader.written(self.outputs)
        if self.out is not None:
            return result
        if routine.results is None:
            return result if routine.shape else as_scalar(result)
        each = zip(result, routine.results[1])
        return routine.results[0]([x if form[0] else as_scalar(x) for x, form in each])


cdef object as_scalar(x):
    """A 0-d result, as NumPy gives it for two vectors."""
    return x[()] if hasattr(x, "__array_interface__") else x


cdef tuple dense_strides(tuple shape):
    cdef list strides = [1] * len(shape)
    cdef int64_t step = 1
    cdef int axis
    for axis in range(len(shape) - 1, 0, -1):
        step *= max(1, <int64_t>shape[axis])
        strides[axis - 1] = step
    return tuple(strides)


cdef object parse_options(dict given):
    for name, value in given.items():
        if type(value).__hash__ is None:
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a single value")
    return options_of(**given)


def read(a, b, dict arguments, bint is_repeated=False):
    """Read a call in order to plan it. `is_repeated` says that two Specs stand for one address."""
    cdef Call call = Call.__new__(Call)
    call.is_for_planning, call.is_repeated = True, is_repeated
    call.read(a, b, arguments, None)
    return call


def read_halves(a, b, up, bias_up, dict arguments):
    """Read a gated call whose second half lies apart."""
    cdef Call call = Call.__new__(Call)
    for slot, x in (0, a), (1, b), (UP, up):
        call._operand(slot, x, None)
    if bias_up is not None:
        call._plain(BIAS_UP, bias_up)
    call._keywords(arguments, False)
    if call.trans[UP] != call.trans[1]:
        raise UnsupportedError(Refusal.SHAPE, "gate and up have unlike wrappers")
    return call


def are_bare(operands):
    """Whether each is an array of a known library, with no wrapper and no hook."""
    for x in operands:
        if not reader_of(x).is_bare:
            return False
    return True


def read_all(arrays, dict arguments):
    """Read an einsum. It has at most as many arrays as `EINSUM_SLOTS`, and their hooks have run."""
    cdef Call call = Call.__new__(Call)
    cdef int position = 0
    assert len(arrays) <= len(FOR_EINSUM)
    for x in arrays:
        call._array(FOR_EINSUM[position], x, reader_of(x))
        position += 1
    call._keywords(arguments, False)
    return call


def read_one(a, dict arguments):
    """Read a call that has only one operand."""
    cdef Call call = Call.__new__(Call)
    call._operand(0, a, None)
    call._keywords(arguments, False)
    return call
