"""How plans and operands are pickled, and how those of earlier releases still load.

A pickle names `blasplan.pickles.load_2`, and holds plain data and the caller's own arrays. So no
private module has to stay where it is.
"""

import copyreg
import dataclasses
import functools
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

from .arrays.quantized import Quantized, arrays_of, require_scheme, unchecked
from .contractions import plan as einsum_plans
from .contractions.plan import EinsumPlan
from .contractions.stages import Request
from .core import errors
from .core.dtypes import BY_NAME, name_of
from .core.importing import when_imported
from .core.views import Layout
from .functions.traced import Function, Traced
from .lists.plan import GroupedPlan
from .operands.extensions import load_if_jax
from .operands.hooks import Packed, stored
from .operands.schemes import QuantScheme
from .operands.spec import Spec
from .operands.wrappers import Oriented
from .plan.cache import CacheInfo
from .plan.plan import Plan, restored
from .planner.planning import Choice
from .problem.arguments import Options
from .problem.problem import Operand, Problem
from .steps.cublaslt import Algorithm
from .steps.schedule import Leg

Fields = dict[str, Any]


def _slots(x: object) -> Fields:
    return {name: getattr(x, name) for name in x.__slots__}  # type: ignore[attr-defined]


def _with_slots(cls: type) -> Callable[..., Any]:
    def make(**fields: Any) -> Any:
        made: Any = object.__new__(cls)
        for name, value in fields.items():
            setattr(made, name, value)
        return made

    return make


def _quantized(shape: tuple[int, ...], **parts: Any) -> Any:
    """The arrays are not checked, as a loader may still be moving them."""
    packed = Packed(**parts)
    require_scheme(packed.scheme)
    load_if_jax(packed.values)
    return unchecked(arrays_of(packed), packed.scheme, name_of(packed.dtype), tuple(shape))


def _typed(x: Any) -> Fields:
    """A named tuple's fields, with its dtype by name."""
    return {
        name: getattr(v, "name", v) if "dtype" in name else v for name, v in x._asdict().items()
    }


def _untyped(cls: Any, fields: Fields) -> Any:
    return cls(**{name: BY_NAME[v] if "dtype" in name and v else v for name, v in fields.items()})


def _plan_fields(plan: Plan) -> Fields:
    problem, choice = plan._compiled.problem, plan._compiled.choice
    assert isinstance(choice.algorithms, tuple)
    described = {name: _typed(getattr(problem, name)) for name in ("a", "b", "out", "options")}
    described["arrays"] = {name: _typed(layout) for name, layout in problem.arrays}
    traced, function = plan._traced, {}
    del described["options"]["epilogue"]
    if traced:
        numbers = [[x.real, x.imag] if isinstance(x, complex) else x for x in traced.numbers]
        function = {"epilogue": (traced.function.text(), numbers, traced.fixed)}
    else:
        del described["options"]["epilogue_args"]
    return {
        **function,
        "problem": problem._asdict() | described,
        "strategy": choice.strategy,
        "variant": choice.variant,
        "algorithms": [algorithm and algorithm._asdict() for algorithm in choice.algorithms],
        "route": [tuple(leg) for leg in choice.route or ()],
        "workspaces": choice.workspaces,
        "has_out": plan._has_out,
        "scalars": {name: (x.real, x.imag) for name, x in plan._scalars.items()},
    }


def _plan(
    problem: Fields,
    algorithms: list[Fields | None],
    route: list[tuple[str, str]],
    has_out: bool,
    scalars: dict[str, tuple[float, float]],
    epilogue: tuple[str, list[Any], tuple[int, ...]] | None = None,
    **rest: Any,
) -> Plan:
    traced = None
    if epilogue:
        text, values, fixed = epilogue
        values = [complex(*x) if isinstance(x, list) else x for x in values]
        traced = Traced(Function.parse(text), tuple(values), fixed)
    described = {name: _untyped(Operand, problem[name]) for name in ("a", "b", "out")}
    described["options"] = _untyped(
        Options, problem["options"] | {"epilogue": traced and traced.function}
    )
    described["arrays"] = tuple((n, _untyped(Layout, x)) for n, x in problem["arrays"].items())
    choice = Choice(
        algorithms=tuple(None if x is None else Algorithm(**x) for x in algorithms),
        route=tuple(Leg(*leg) for leg in route),
        **rest,
    )
    numbers = {name: complex(*parts) for name, parts in scalars.items()}
    return restored(Problem(**problem | described), choice, has_out, numbers, traced=traced)


def _einsum_fields(plan: EinsumPlan) -> Fields:
    whole = plan._whole
    return {
        "request": plan._request._asdict(),
        "device": whole.device,
        "layouts": [_typed(layout) for layout in whole.operands],
        "out": whole.out and _typed(whole.out),
        **{name: _typed(layout) for name, layout in whole.update.arrays},
        "scalars": [(name, x.real, x.imag) for name, x in plan._scalars.items()],
    }


def _einsum(
    request: Fields, device: int, layouts: list[Fields], scalars: Any = (), **others: Fields | None
) -> EinsumPlan:
    operands = tuple([_untyped(Layout, layout) for layout in layouts])
    arrays = {name: _untyped(Layout, layout) for name, layout in others.items() if layout}
    numbers = {name: complex(*parts) for name, *parts in scalars}
    return einsum_plans.restored(Request(**request), device, operands, arrays, numbers)


def _grouped_fields(plan: GroupedPlan) -> Fields:
    return {x.name.lstrip("_"): getattr(plan, x.name) for x in dataclasses.fields(plan)}


def _grouped(**fields: Any) -> GroupedPlan:
    return GroupedPlan(*[fields[x.name.lstrip("_")] for x in dataclasses.fields(GroupedPlan)])


# Each kind's class, its fields, and what makes one of those again.
_KINDS: dict[str, tuple[type, Callable[[Any], Fields], Callable[..., Any]]] = {
    "plan": (Plan, _plan_fields, _plan),
    "einsum": (EinsumPlan, _einsum_fields, _einsum),
    "grouped": (GroupedPlan, _grouped_fields, _grouped),
    "scheme": (QuantScheme, dataclasses.asdict, QuantScheme),
    "spec": (Spec, _slots, _with_slots(Spec)),
    "quantized": (Quantized, lambda q: {"shape": q.shape, **stored(q)._asdict()}, _quantized),
    "packed": (Packed, Packed._asdict, Packed),
    "wrapper": (Oriented, _slots, Oriented),
}


def load_2(kind: str, fields: Fields) -> Any:
    return _KINDS[kind][2](**fields)


@functools.wraps(load_2)  # torch finds it under the name that pickles hold
def _load_weights(kind: str, fields: Fields) -> Any:
    """What `torch.load` calls by default. A plan is no mere data: loading one compiles kernels."""
    if kind not in ("quantized", "scheme"):
        raise pickle.UnpicklingError(
            f"of blasplan's objects only a Quantized and a scheme count as weights, not a {kind!r}"
        )
    return load_2(kind, fields)


def _reduce(x: Any) -> tuple[Any, ...]:
    kind = next(kind for kind, (cls, *_) in _KINDS.items() if type(x) is cls)
    return load_2, (kind, _KINDS[kind][1](x))


for _cls, *_ in _KINDS.values():
    copyreg.pickle(_cls, _reduce)
# `torch.load` imports nothing that a file names, so there is no later moment for this.
when_imported("torch.serialization", lambda module: module.add_safe_globals([_load_weights]))

# Pickles of the first form name these. Those under `operands` and `arrays` are still in place.
_FIRST_FORM: dict[str, dict[str, Any]] = {
    "arguments": {"Options": Options},
    "cache": {"CacheInfo": CacheInfo},
    "dtypes": {"_named": BY_NAME.__getitem__},
    "errors": vars(errors),
    "plan": {"_rebuild": restored, "Plan": Plan},
    "planner": {"Choice": Choice},
    "problem": {"Operand": Operand, "Problem": Problem},
    "steps": {"Algorithm": Algorithm},
    "views": {"Layout": Layout},
}
for _name, _members in _FIRST_FORM.items():
    _path = f"{__package__}.{_name}"
    _module = sys.modules.setdefault(_path, types.ModuleType(_path))
    vars(_module).update({name: x for name, x in _members.items() if not name.startswith("__")})
