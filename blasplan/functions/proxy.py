"""The objects on which a function is run in order to trace it, and the tape that they write."""

import functools
import numbers
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import ml_dtypes
import numpy as np

from ..core.dtypes import BY_NAME
from ..core.errors import Refusal, UnsupportedError
from ..core.views import Shape
from .traced import Function, Node
from .values import Graph, Site, Value

# Filled by spellings/, under the names that each library gives its functions and methods.
METHODS: dict[str, Any] = {}
NUMPY: dict[str, Callable[..., Any]] = {}
TORCH: dict[str, Callable[..., Any]] = {}

_LIBRARIES = frozenset(
    ["blasplan", "numpy", "torch", "cupy", "cupyx", "scipy", "jax", "blasplan_jax"]
)
_KINDS: dict[type, str] = {bool: "bool", int: "int", float: "float", complex: "complex"}
_NARROW_FLOATS = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def as_number(x: Any) -> tuple[str, complex] | None:
    """Its kind, and its value as one of Python's own types."""
    if (kind := _KINDS.get(type(x))) is None:
        if not isinstance(x, (numbers.Complex, np.bool_, *_NARROW_FLOATS)):
            return None
        if isinstance(x, numbers.Integral | np.bool_):
            x = bool(x) if isinstance(x, np.bool_) else int(x)
        else:
            x = float(x) if isinstance(x, (numbers.Real, *_NARROW_FLOATS)) else complex(x)
        kind = _KINDS[type(x)]
    return ("float", float(x)) if kind == "int" and x.bit_length() > 63 else (kind, x)


def unknown(name: str) -> TypeError:
    return TypeError(f"{name} is not an operation that an epilogue function can use")


def is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


@functools.lru_cache(maxsize=256)
def _last_value(nodes: tuple[Node, ...], kinds: tuple[str, ...], site: Site) -> Value:
    return Graph(Function(nodes, (), "tuple", len(kinds)), kinds, site).nodes[-1]


class Tape:
    """`nodes` has the position of each. Equal nodes are recorded once."""

    __slots__ = ("fixed", "is_torch", "kinds", "limit", "nodes", "numbers", "site")

    def __init__(
        self,
        nodes: dict[Node, int],
        kinds: tuple[str, ...],
        numbers: list[complex],
        site: Site | Callable[[], Site],
        is_torch: bool,
        limit: int,
    ) -> None:
        self.nodes, self.kinds, self.numbers, self.site = nodes, kinds, numbers, site
        self.is_torch, self.limit = is_torch, limit
        self.fixed: tuple[int, ...] = ()

    def add(self, node: Node) -> "Proxy":
        nodes = self.nodes
        if (position := nodes.setdefault(node, len(nodes))) >= self.limit:
            raise UnsupportedError(
                Refusal.LIMIT,
                f"an epilogue function may have {self.limit} operations, arguments and numbers; "
                "this one has more",
            )
        return Proxy(self, position)

    def position_of(self, x: Any, name: str) -> int:
        """Of an operand of the operation `name`."""
        if isinstance(x, Proxy):
            if x._tape is not self:
                raise TypeError(f"{name} was given a value of another call's epilogue function")
            return x._node
        if (number := ("float", x) if type(x) is float else as_number(x)) is None:
            if hasattr(x, "shape"):
                error = TypeError(
                    f"{name} was given an array that the epilogue function captured or made; "
                    "pass it in epilogue_args"
                )
                vars(error)["array_type"] = type(x)
                raise error
            raise TypeError(f"{name} was given a {type(x).__name__}, which is no array or number")
        nodes, numbers = self.nodes, self.numbers
        nodes["number", (), (len(numbers) - len(self.kinds), number[0])] = position = len(nodes)
        numbers.append(number[1])
        return position

    def found_site(self) -> Site:
        """Few functions need it, so it is only found on demand."""
        if not isinstance(self.site, Site):
            self.site = self.site()
        return self.site


def record(name: str, *operands: Any, parameter: Any = None) -> "Proxy":
    """One of the nodes that traced.py lists. Operands are proxies or numbers."""
    for x in operands:
        if isinstance(x, Proxy):
            tape = x._tape
            return tape.add((name, tuple([tape.position_of(y, name) for y in operands]), parameter))
    raise TypeError(f"{name} in an epilogue function needs z or one of epilogue_args")


def _dispatched(table: dict[str, Any], library: str, name: str, args: Any, kwargs: Any) -> Any:
    if (function := table.get(name)) is None:
        raise unknown(f"{library}'s {name}")
    if kwargs and kwargs.get("out") is not None:
        raise TypeError(f"{name} cannot have out in an epilogue function")
    try:
        return function(*args, **kwargs) if kwargs else function(*args)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        raise TypeError(f"{name} cannot take these arguments in an epilogue function") from error


class Proxy:
    """Stands for an array or a number. Its operators and methods are in spellings/."""

    __slots__ = ("_is_shared", "_node", "_tape")

    def __init__(self, tape: Tape, node: int) -> None:
        self._tape, self._node, self._is_shared = tape, node, False

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__":
            name = f"{name}.{method}"
        elif type(args[0]) is np.ndarray and not args[0].ndim and "?" in ufunc.types[0][-1]:
            args = args[0][()], *args[1:]  # as a NumPy scalar passes itself to a comparison
        return _dispatched(NUMPY, "NumPy", name, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _dispatched(NUMPY, "NumPy", function.__name__, args, kwargs)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        name = kernel.name.removeprefix("cupyx_scipy_special_").removeprefix("cupyx_scipy_")
        return _dispatched(NUMPY, "CuPy", name.removeprefix("cupy_"), args, kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (name := function.__name__) not in TORCH:
            name = name.strip("_") if name.startswith("__") else name
            name = name.removeprefix("special_").removeprefix("linalg_")
        return _dispatched(TORCH, "torch", name, args, kwargs)

    if TYPE_CHECKING:  # the methods and operators that spellings/ adds

        def __getattr__(self, name: str) -> Callable[..., "Proxy"]: ...

        def __add__(self, *other: Any) -> "Proxy": ...

        __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __gt__ = __lt__ = __add__
        __neg__ = __pos__ = __abs__ = __add__

    def _argument_kind(self) -> str:
        """If it is one of `epilogue_args`."""
        kinds = self._tape.kinds
        return kinds[self._node - 1] if 0 < self._node <= len(kinds) else ""

    def _value(self) -> Value:
        tape = self._tape
        return _last_value(tuple(tape.nodes)[: self._node + 1], tape.kinds, tape.found_site())

    @property
    def shape(self) -> Shape:
        return self._value().shape if self._node else self._tape.found_site().shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """That in which it is computed."""
        name = self._value().dtype.name
        return getattr(sys.modules["torch"], name) if self._tape.is_torch else BY_NAME[name].numpy

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len was given a value without axes")
        return self.shape[0]

    def _python_number(self) -> Any:
        tape, position = self._tape, self._node - 1
        if self._argument_kind() in ("", "array"):
            raise TypeError(
                "a value of an epilogue function cannot become a Python number; use NumPy's or "
                "torch's functions on it, and not those of math"
            )
        tape.fixed += (position,)
        return tape.numbers[position]

    def __float__(self) -> float:
        return float(self._python_number())

    def __int__(self) -> int:
        return int(self._python_number())

    def __index__(self) -> int:
        return range(self._python_number()).stop

    def __bool__(self) -> NoReturn:
        raise TypeError("an epilogue function cannot branch on a value; use where")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a value of an epilogue function cannot become a real array; this function is not one "
            "that it can use"
        )

    def __repr__(self) -> str:
        return f"<value {self._node} of an epilogue function>"
