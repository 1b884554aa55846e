"""What happens to a product on its way out, as an expression graph."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..core.dtypes import F64, REAL, DType
from ..problem.arguments import ACTIVATIONS
from .expressions import ACCUMULATOR, Expr, load, nodes_of, rewritten, store
from .operations import gradients, in_primitives
from .reductions import Reduction

SCALES = "a_scale", "a_global", "b_scale", "b_global"  # of the operands, where they can wait
UP = "_up"  # ends the role of a view that has the second half of a gate's columns
UP_ACCUMULATOR = Expr("accumulator", UP)
_INSTRUCTIONS = {  # of the nodes that do not take one
    **dict.fromkeys(("accumulator", "scalar", "number", "constant", "fill", "store"), 0),
    **dict.fromkeys(("exp", "fast_exp", "sigmoid", "sqrt", "rsqrt", "divide"), 6),
    **dict.fromkeys(("expm1", "log", "log1p", "tanh", "erf", "normal_cdf", "sin", "cos"), 22),
    **dict.fromkeys(("power", "remainder", "floor_divide"), 60),
}
_IN_FLOAT64 = 40  # more, for each that takes several
_MOST_INSTRUCTIONS = 3000  # in the code of one kernel
_FEW_INSTRUCTIONS, _FEW_LOADS, _FEW_REGISTERS = 80, 4, 10


@dataclass(frozen=True)
class Epilogue:
    """A store of the result is the last of its `effects`, as that may overwrite `c`."""

    math: DType  # the type of its arithmetic
    effects: tuple[Expr, ...]
    reductions: tuple[Reduction, ...] = ()  # of some of its stores

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        return nodes_of(self.effects)

    def _named(self, name: str) -> list[str]:
        return [x.args[0] for x in self.nodes if x.name == name]

    @functools.cached_property
    def loads(self) -> list[str]:
        return self._named("load")

    @functools.cached_property
    def stores(self) -> list[str]:
        return self._named("store")

    @functools.cached_property
    def roles(self) -> list[str]:
        """Of all the arrays that it names."""
        others = [x.other for x in self.reductions if x.other]
        return [*self.loads, *self.stores, *others, *["amax"] * bool(self._named("amax"))]

    @functools.cached_property
    def activation(self) -> str | None:
        """That it applies, or whose derivative it applies."""
        names = [x.name.removesuffix("_grad") for x in self.nodes]
        return next((name for name in names if name in ACTIVATIONS), None)

    @functools.cached_property
    def halved(self) -> Expr | None:
        """The value whose columns a gate halves. A product with one cannot be cut along N."""
        return next((x.args[0] for x in self.nodes if x.name == "first"), None)

    @functools.cached_property
    def is_gated(self) -> bool:
        return self.halved is not None

    @functools.cached_property
    def grouped(self) -> Expr | None:
        """The value that is 0 in what no group owns. Without one, all that is stored is 0 there."""
        return next((x for x in self.nodes if x.name == "grouped"), None)

    def ungrouped(self) -> "Epilogue":
        """For what no group owns, given an accumulator of zeros."""
        assert self.grouped
        return self._replacing({self.grouped: ACCUMULATOR})

    @functools.cached_property
    def condition(self) -> str | None:
        """The role of a scalar that is 0 if "out" has its values already."""
        wanted = nodes_of([x.args[1] for x in self.nodes if x.name == "only_if"])
        return next((x.args[0] for x in wanted if x.name == "load"), None)

    @functools.cached_property
    def factors(self) -> tuple[Expr, ...]:
        """That multiply the product before anything else happens."""
        heads = [x.args for x in self.nodes if x.name == "scale" and x.args[0] is ACCUMULATOR]
        return heads[0][1:] if heads else ()

    def _replacing(self, replacements: dict[Expr, Expr]) -> "Epilogue":
        effects = tuple([rewritten(x, replacements.get) for x in self.effects])
        return _shared(self.math, effects, self.reductions)

    def transposed(self) -> "Epilogue":
        flipped = [x.transposed() for x in self.reductions]
        return self.with_reductions(flipped) if flipped else self

    def with_reductions(self, reductions: Iterable[Reduction]) -> "Epilogue":
        effects = sorted(self.effects, key=lambda x: x.args[0] == "out")
        return _shared(self.math, tuple(effects), tuple(reductions))

    def keeping(self, roles: Collection[str]) -> "Epilogue":
        """With just these stores. Its "amax" goes with "out"."""
        kept = [x for x in self.effects if (x.args[0] if x.name == "store" else "out") in roles]
        return _shared(
            self.math, tuple(kept), tuple([x for x in self.reductions if x.role in roles])
        )

    def ending_in(self, role: str) -> "Epilogue":
        """With that store as the one to "out"."""
        effects = [store("out", x.args[1]) if x.args[0] == role else x for x in self.effects]
        reductions = [x._replace(role="out") if x.role == role else x for x in self.reductions]
        return Epilogue(self.math, tuple(effects)).with_reductions(reductions)

    @property
    def reduced_axes(self) -> list[int]:
        return sorted({x.axis for x in self.reductions})

    @property
    def stores_whole(self) -> bool:
        """Whether any of its stores is no reduction."""
        return len(self.stores) > len(self.reductions)

    @functools.cached_property
    def instructions(self) -> int:
        """About how many it takes for each element, before any reduction."""
        counts = [_INSTRUCTIONS.get(x.name, 1) for x in self.program]
        is_double = REAL.get(self.math, self.math) is F64
        return sum([count + _IN_FLOAT64 * (count > 1) if is_double else count for count in counts])

    @property
    def most_copies(self) -> int:
        """For how many elements its code may stand in a kernel, which is to compile quickly."""
        return 1 << max(0, (_MOST_INSTRUCTIONS // max(self.instructions, 1)).bit_length() - 1)

    @functools.cached_property
    def is_crowded(self) -> bool:
        """Whether it is a function that needs more registers than the largest tiles leave."""
        state = sum([x.registers for x in self.reductions]) * self.math.bits // 32
        is_long = self.instructions + 4 * state > _FEW_INSTRUCTIONS or len(self.loads) > _FEW_LOADS
        is_long |= self.is_gated and len(self.stores) > 1
        return not self.builtin and (is_long or state > _FEW_REGISTERS or len(self.reductions) > 2)

    def with_factors(self, factors: Iterable[Expr]) -> "Epilogue":
        old, new = _scaled(self.factors), _scaled(factors)
        return self if old is new else self._replacing({old: new})

    def with_scales(self, roles: Collection[str]) -> "Epilogue":
        """With just those of `SCALES` as factors that are among the `roles`."""
        others = [x for x in self.factors if x.args[0] not in SCALES]
        return self.with_factors(others + [load(role) for role in SCALES if role in roles])

    def around_gate(self) -> "tuple[Epilogue, Epilogue]":
        """One that stores both halves, and one that goes on from the first, and "up"."""
        assert self.halved is not None
        halves = {Expr("first", self.halved): ACCUMULATOR, Expr("second", self.halved): load("up")}
        rest = tuple([x for x in self.effects if self.halved not in x.args])
        second = _shared(self.math, rest, self.reductions)._replacing(halves)
        return storing(self.math, self.halved), second

    @functools.cached_property
    def program(self) -> list[Expr]:
        """The nodes as a kernel runs them: primitives, and a gate's halves side by side.

        The second half has its own accumulator, and its own view of each array.
        """
        effects = list(self.effects)
        if z := self.halved:
            saves = [store(x.args[0] + UP, _second_half(z)) for x in effects if z in x.args]
            halves = {Expr("first", z): z, Expr("second", z): _second_half(z)}
            effects = saves + [rewritten(x, halves.get) for x in effects]
        return nodes_of(map(in_primitives, effects))

    @functools.cached_property
    def builtin(self) -> "Builtin | None":
        """The arguments that give just this graph, if any do. cuBLASLt can fuse no other."""
        found = Builtin(
            self.math,
            frozenset(self.roles),
            frozenset(self._named("scalar")) - {"beta"},
            self.activation,
            "aux" in self.loads,
            self.is_gated,
            next((x.args[2] for x in self.nodes if x.name == "clamp"), None),
        )
        return found if found.epilogue() == self else None


_shared = functools.lru_cache(maxsize=4096)(Epilogue)  # so that what follows from one is kept


def storing(math: DType, x: Expr = ACCUMULATOR) -> Epilogue:
    """One that only stores `x` to "out"."""
    return _shared(math, (store("out", x),), ())


def _scaled(factors: Iterable[Expr]) -> Expr:
    factors = tuple(factors)
    return Expr("scale", ACCUMULATOR, *factors) if factors else ACCUMULATOR


def _second_half(x: Expr) -> Expr:
    def twin(y: Expr) -> Expr | None:
        if y.name == "load":
            return Expr("load", y.args[0] + UP, *y.args[1:])
        return UP_ACCUMULATOR if y is ACCUMULATOR else None

    return rewritten(x, twin)


class Builtin(NamedTuple):
    """The arguments of `matmul` that make up an epilogue."""

    math: DType
    arrays: frozenset[str] = frozenset()  # by role; those that no epilogue has are ignored
    numbers: frozenset[str] = frozenset()  # "alpha" and "out_scale", if they are Python numbers
    activation: str | None = None
    is_gradient: bool = False  # it multiplies by the activation's derivative at "aux"
    is_gated: bool = False
    limit: float | None = None  # the magnitude at which the result saturates

    def epilogue(self) -> Epilogue:
        return _built(self)


@functools.lru_cache(maxsize=1024)
def _built(arguments: Builtin) -> Epilogue:
    math, arrays, numbers, activation, is_gradient, is_gated, limit = arguments

    effects = []
    factors = [_value(name, arrays) for name in ("alpha", *SCALES) if name in arrays | numbers]
    y = with_terms(_scaled(factors), arrays)
    if activation and is_gradient:
        (y,) = gradients(Expr(activation, load("aux")), y, [load("aux")])
    elif activation:
        if "aux" in arrays:
            is_mask = activation == "relu" and not is_gated
            effects.append(store("aux", Expr("step", y) if is_mask else y))
        y = (
            gate(activation, Expr("first", y), Expr("second", y))
            if is_gated
            else Expr(activation, y)
        )
    if "amax" in arrays:
        effects.append(Expr("amax", y, False))
    if "out_scale" in arrays | numbers:
        y *= _value("out_scale", arrays)
    if limit:
        y = Expr("clamp", y, -limit, limit)
    return _shared(math, (*effects, store("out", y)), ())


def _value(name: str, arrays: Collection[str]) -> Expr:
    return load(name) if name in arrays else Expr("scalar", name)


def with_terms(y: Expr, arrays: Collection[str]) -> Expr:
    """Plus `beta * c` and the bias, where they are among these roles."""
    if "c" in arrays:
        beta = _value("beta", arrays)
        y += Expr("scale", Expr("load", "c", beta), beta)
    return y + load("bias") if "bias" in arrays else y


def gate(activation: str, first: Expr, second: Expr) -> Expr:
    return Expr(activation, first) * second
