"""`Quantized`. Compilers trace it, so what they cannot follow is kept in `untraced` functions."""

from collections.abc import Iterator
from typing import Any

from ..core.dtypes import BF16, F16, F32, F64, as_dtype, name_of
from ..core.errors import UnsupportedError
from ..core.views import Shape
from ..operands.hooks import Packed, Plain, stored
from ..operands.libraries import Methods, library_of
from ..operands.schemes import QuantScheme
from ..operands.tracing import constant, is_traced, tracer, untraced
from ..problem.storage import scales_needed
from .indexing import batch_index, full_index
from .reading import operand_of, read_one

# The values, the scales, the global scale and the zero points. The last two may be None.
Arrays = tuple[Any, Any, Any, Any]
_FLOATS = F16.name, BF16.name, F32.name, F64.name


class Quantized:
    """Quantized `values` and their `scales`, standing for an array of `shape` and `dtype`.

    Nothing is copied. `scheme` says which shapes and types the arrays must have. `zero_points`
    has one number for each block, which is taken from its values before they are scaled.
    """

    def __init__(
        self,
        values: Any,
        scales: Any,
        scheme: QuantScheme,
        *,
        dtype: Any,
        global_scale: Any = None,
        zero_points: Any = None,
    ) -> None:
        arrays = values, scales, global_scale, zero_points
        if is_traced() and _can_wait(values, scales, scheme, dtype):
            shape = scheme.logical_shape(tuple(values.shape), tuple(scales.shape))
            self._hold(arrays, scheme, _dtype_name(dtype), shape)
        else:
            self._hold(arrays, *_checked(arrays, scheme, dtype))

    def _hold(self, arrays: Arrays, scheme: QuantScheme, dtype: str, shape: Shape) -> None:
        self._arrays, self._scheme, self._dtype, self.shape = arrays, scheme, dtype, shape
        # A compiler can follow no `Packed`, so that is made when it is first asked for.
        self._packed: Packed | None = None

    def __setstate__(self, state: Any) -> None:
        """For a subclass's copies, and pickles of the first form, which hold only a `Packed`."""
        fields = state if isinstance(state, dict) else (state[0] or {}) | state[1]
        if "_arrays" not in fields:
            packed = fields["_packed"]
            self._hold(arrays_of(packed), packed.scheme, packed.dtype, fields["shape"])
        for name, value in fields.items():
            setattr(self, name, value)

    @property
    def values(self) -> Any:
        return self._arrays[0]

    @property
    def scales(self) -> Any:
        return self._arrays[1]

    @property
    def global_scale(self) -> Any:
        return self._arrays[2]

    @property
    def zero_points(self) -> Any:
        return self._arrays[3]

    @property
    def scheme(self) -> QuantScheme:
        return self._scheme

    @property
    def dtype(self) -> str:
        """The name of the type that the elements stand for. The arrays' own types differ."""
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<Quantized {self.scheme} {self.shape} {self.dtype}>"

    def __bool__(self) -> bool:
        return True  # whatever its length

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Quantized"]:
        if self.ndim < 3:
            raise TypeError(f"a quantized array of shape {self.shape} has no batch axis to iterate")
        return iter([self[i] for i in range(self.shape[0])])

    def __getitem__(self, index: Any) -> "Quantized":
        """Index the batch axes, by the rules of the arrays' library, which also decide on views."""
        batch, rank = batch_index(index, self.ndim), max(self.ndim - 2, 0)
        if not is_traced():  # a pickle's arrays are unchecked, and a part of them might pass
            _check(self)
        scheme, select = self._scheme, _methods(self.values).select
        values, scales, overall, zeros = self._arrays

        def part(x: Any) -> Any:
            return select(x, full_index(batch, rank, x.ndim))

        def grid(x: Any, shape_of: Any) -> Any:
            """It may have come without its axes of length 1."""
            return part(x if x.ndim == self.ndim else x.reshape(shape_of(self.shape)))

        if scheme.block is not None:
            scales = grid(scales, scheme.scales_shape)
            zeros = None if zeros is None else grid(zeros, scheme.zero_points_shape)
        picked = part(values)
        shape = (*picked.shape[: picked.ndim - values.ndim + rank], *self.shape[rank:])
        return unchecked((picked, scales, overall, zeros), scheme, self._dtype, shape)

    def to(
        self, device: Any = None, dtype: Any = None, *, non_blocking: bool = False
    ) -> "Quantized":
        """The same numbers on another device. Arrays that are there already are not copied.

        `dtype`, which may come in place of `device`, changes only the type that they stand for.
        NumPy arrays become CuPy's on a GPU, and CuPy arrays NumPy's on "cpu".
        """
        if dtype is None and _dtype_name(device):
            device, dtype = None, device
        name = self._dtype if dtype is None else _dtype_name(dtype)
        if name not in _FLOATS:
            raise TypeError(
                f"dtype is {dtype!r}, but a quantized array stands for one of {_FLOATS}"
            )
        arrays: Any = self._arrays
        if device is not None:
            move = _methods(self.values).move
            arrays = tuple([x if x is None else move(x, device, non_blocking) for x in arrays])
        return unchecked(arrays, self._scheme, name, self.shape)


@stored.register
def _stored(x: Quantized) -> Plain | Packed:
    if x._packed is None:
        values, scales, *optional = x._arrays
        x._packed = Packed(values, scales, x._scheme, x._dtype, *optional)
    return x._packed


def arrays_of(packed: Packed) -> Arrays:
    return packed.values, packed.scales, packed.global_scale, packed.zero_points


def unchecked(arrays: Arrays, scheme: QuantScheme, dtype: str, shape: Shape) -> Quantized:
    """A product checks its operands in any case."""
    made = Quantized.__new__(Quantized)
    made._hold(arrays, scheme, dtype, shape)
    return made


@constant
def _dtype_name(dtype: Any) -> str:
    """Empty for whatever is no dtype, such as a device or an array."""
    if dtype is None or (hasattr(dtype, "dtype") and not isinstance(dtype, type)):
        return ""
    try:
        return name_of(dtype)
    except TypeError:
        return ""


def _can_wait(values: Any, scales: Any, scheme: Any, dtype: Any) -> bool:
    """Whether the checks can be left to the product, as the arrays of a trace have no memory."""
    has_shapes = hasattr(values, "shape") and hasattr(scales, "shape")
    return has_shapes and isinstance(scheme, QuantScheme) and _dtype_name(dtype) in _FLOATS


@untraced
def _checked(arrays: Arrays, scheme: QuantScheme, dtype: Any) -> tuple[QuantScheme, str, Shape]:
    """The scheme with the scales' own type, the name of the dtype, and the shape."""
    require_scheme(scheme)
    name, (values, scales, _, zeros) = as_dtype(dtype, "the quantized array").name, arrays
    try:
        call = read_one(unchecked(arrays, scheme, name, ()))
    except (TypeError, ValueError, UnsupportedError) as error:
        held = operand_of(read_one(values)).shape  # raises if the values are at fault
        shape = scheme.logical_shape(held, tuple(getattr(scales, "shape", ())))
        needed = scales_needed(scheme, shape)
        if zeros is not None:
            needed += f", and takes zero_points of shape {scheme.zero_points_shape(shape)}"
        raise (ValueError if isinstance(error, ValueError) else TypeError)(
            f"{needed}, in the library and on the device of the values: {error}"
        ) from None
    operand = operand_of(call)
    return operand.scheme or scheme, name, operand.shape


def require_scheme(scheme: Any) -> None:
    if not isinstance(scheme, QuantScheme):
        raise TypeError(f"scheme is {scheme!r}; it must be one of blasplan.schemes")


@untraced
def _check(q: Quantized) -> None:
    if (shape := operand_of(read_one(q)).shape) != q.shape:
        raise ValueError(f"the arrays of a quantized array of {q.shape} stand for one of {shape}")


def _methods(x: Any) -> Methods:
    traced = tracer()
    found = None if traced is None else traced.methods(x)
    return _registered_methods(x) if found is None else found


@untraced
def _registered_methods(x: Any) -> Methods:
    library = library_of(type(x))
    if library is None or library.methods is None:
        raise TypeError(
            f"only NumPy, CuPy, torch and JAX arrays can be indexed or moved in a Quantized, "
            f"and its values are a {type(x).__name__}"
        )
    return library.methods
