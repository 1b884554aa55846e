"""What a kernel is compiled from: a header, a call of one of its templates, and an epilogue.

Only names from blasplan's own tables, and numbers, ever reach its text.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Union

from ...core.dtypes import DType
from ...problem.roles import SCALARS
from ...steps.epilogue import UP_ACCUMULATOR, Epilogue
from ...steps.expressions import ACCUMULATOR, Expr
from ...steps.operations import PRIMITIVES, types_of

THREADS = 256  # in a block, unless a kernel says otherwise

Value = Union[str, float, DType, "Template", "Struct"]


class Template(NamedTuple):
    name: str
    args: tuple[Value, ...]


class Struct(NamedTuple):
    name: str
    fields: tuple[tuple[str, Value], ...]


def template(name: str, *args: Value) -> Template:
    """`name<args...>`. A string is a name in C++: "Args", "Epilogue", an array or an enumerator."""
    return Template(name, args)


def struct(name: str, /, **fields: Value) -> Struct:
    """`name{.field = value, ...}`, with the fields in the order of their declaration."""
    return Struct(name, tuple(fields.items()))


class Access(NamedTuple):
    """How a thread reaches its several elements of one view. See `Array` in access.cuh."""

    dtype: DType
    mode: str  # BROADCAST, STRIDED, STRIPED or VECTOR
    align: int
    conj: bool
    neg: bool


class Source(NamedTuple):
    name: str
    header: str
    call: Template
    accesses: tuple[tuple[str, Access], ...]  # by role, in the order of the arguments
    rank: int
    is_wide: bool  # its indices take 64 bits
    epilogue: Epilogue | None = None
    threads: int = THREADS
    blocks_per_sm: int = 0  # that the registers should allow, or 0 for any number
    tensor_maps: int = 0  # its further parameters
    arch_specific: bool = False  # it uses what only one architecture has, as wgmma needs sm_90a
    may_contract: bool = True  # a product and a sum into one rounding, where the compiler likes
    parameter: Value = "Args"  # the type of its first one, which starts as `Args` does
    more_headers: tuple[str, ...] = ()

    def text(self) -> str:
        return "\n".join(_lines(self))


def numbers_of(epilogue: Epilogue | None) -> list[Expr]:
    """Those of an epilogue function that end a kernel's first parameter, in order."""
    return [x for x in epilogue.program if x.name == "number"] if epilogue else []


def _cpp(value: Value) -> str:
    match value:
        case Template(name, args):
            return f"{name}<{', '.join(map(_cpp, args))}>"
        case Struct(name, fields):
            return f"{name}{{{', '.join([f'.{field} = {_cpp(x)}' for field, x in fields])}}}"
        case bool():
            return str(value).lower()
    return str(value)


def _lines(source: Source) -> Iterator[str]:
    yield from (f'#include "{name}.cuh"' for name in (source.header, *source.more_headers))
    yield "\nnamespace blasplan {\n"
    args = template("Arguments", len(source.accesses), source.rank, source.is_wide)
    if numbers := numbers_of(source.epilogue):
        args = template("WithNumbers", args, len(numbers))
    yield f"using Args = {_cpp(args)};"
    for slot, (role, (dtype, *rest)) in enumerate(source.accesses):
        yield f"using {role.upper()} = {_cpp(Template('Array', (dtype, slot, *rest)))};"  # type: ignore[arg-type]
    if source.epilogue:
        yield from _epilogue_class(source.epilogue)
    maps = [f"map{number}" for number in range(source.tensor_maps)]
    parameters = [f"{_cpp(source.parameter)} args", *[f"TensorMap {name}" for name in maps]]
    bounds = ", ".join([str(x) for x in (source.threads, source.blocks_per_sm) if x])
    yield f'\nextern "C" __global__ void __launch_bounds__({bounds}) blasplan_{source.name}('
    yield f"    {', '.join([f'const __grid_constant__ {x}' for x in parameters])}) {{"
    yield f"    {_cpp(source.call)}({', '.join(['args', *maps])});"
    yield "}\n\n} // namespace blasplan\n"


def _epilogue_class(epilogue: Epilogue) -> Iterator[str]:
    """See epilogue.cuh."""
    program = epilogue.program
    outputs = [x.args[0].upper() for x in program if x.name == "store"]
    amax = next((f"AMAX, {_cpp(x.args[1])}" for x in program if x.name == "amax"), "Absent, false")
    yield f"\nstruct Epilogue {{\n    using Math = {epilogue.math};"
    yield f"    using Result = {outputs[-1] if outputs else 'Absent'};"
    yield f"    using Outputs = ArrayList<{', '.join(outputs)}>;"
    yield f"    using Amax = blasplan::Amax<{amax}>;\n\n    template <int V>"
    yield "    static void apply(const auto &io, const Math (&x)[V], const Math (&up)[V]) {"
    names = {x: f"t{i}" for i, x in enumerate(program)} | {ACCUMULATOR: "x", UP_ACCUMULATOR: "up"}
    types, numbers = types_of(program, epilogue.math), numbers_of(epilogue)
    for x in program:
        if x.name != "accumulator":
            own = "Math" if types[x] is epilogue.math else types[x].name
            yield f"        {_statement(x, names, own, numbers)};"
    yield "    }\n};"


def _statement(x: Expr, names: dict[Expr, str], own: str, numbers: list[Expr]) -> str:
    """`own` is the name of its type."""
    name = names[x]
    match x.name, x.args:
        case "load", (role, *wanted):
            condition = "".join([f", !({names[y]}[0] == Math(0))" for y in wanted if y in names])
            return f"{own} {name}[V]; io.load({role.upper()}(), {name}{condition})"
        case "store", (role, y):
            return f"io.store({role.upper()}(), {names[y]})"
        case "amax", (y, _):
            return f"io.reduce({names[y]})"
        case "scale", _:
            return f"Math {name}[V]; scale({', '.join([names[y] for y in (x, *x.args)])})"
        case "scalar", (scalar,):
            value = f"io.scalar({SCALARS.index(scalar)})"
        case "number", _:
            value = f"io.args.template number<{own}>({numbers.index(x)})"
        case "constant", (number, _):
            value = f"{own}({_literal(number)})"
        case "cast", (y, _):
            value = f"cast<{own}>({names[y]}[j])"
        case "round", (y, dtype):
            value = f"widen(cast<{dtype.name}>({names[y]}[j]))"
        case _:
            args = [f"{names[y]}[j]" if y in names else f"{own}({float(y)})" for y in x.args]
            value = PRIMITIVES[x.name].cuda.format(*args)
    return f"ELEMENTWISE({name}) = {value}" if own == "Math" else f"TYPED({own}, {name}) = {value}"


def _literal(number: float) -> str:
    if isinstance(number, int):
        return f"{number:d}ll"
    if math.isfinite(number):
        return repr(float(number))
    return "not_a_number()" if math.isnan(number) else f"{'-' * (number < 0)}infinity()"
