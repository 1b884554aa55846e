"""A straight `forward` as a graph that does just the same.

Everything that the function touches is a stand-in: its arguments, `self` and its globals. So
recording runs nothing, and the graph has no value baked in but the function's own constants.
"""

import builtins
import inspect
import operator
import types
from typing import Any

from torch import fx

from .bytecode import global_names, is_straight

_SIMPLE = bool, int, float, type(None)


class _StandIn(fx.Proxy):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_function", operator.call, (self, *args), kwargs)


class _Recorder(fx.proxy.GraphAppendingTracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _StandIn(node, self)


def read_global(scope: dict[str, Any], name: str) -> Any:
    return scope[name] if name in scope else getattr(builtins, name)


def record(forward: Any) -> fx.Graph | None:
    """The graph's arguments are the function's globals, the module, and then its own."""
    if not is_straight(forward):
        return None
    _, *parameters = inspect.signature(forward).parameters.values()
    defaults = [x.default for x in parameters if x.default is not x.empty]
    own_names = {"node", "tracer", "keys"} & set(forward.__code__.co_names)  # of a stand-in
    if own_names or not all(type(x) in _SIMPLE for x in defaults):
        return None
    graph = fx.Graph()
    recorder = _Recorder(graph)
    scope, module = (recorder.proxy(graph.placeholder(x)) for x in ("scope_", "module_"))
    inputs = [
        recorder.proxy(graph.placeholder(x.name, default_value=x.default)) for x in parameters
    ]
    stand_ins = {
        name: recorder.create_proxy("call_function", read_global, (scope, name), {})
        for name in global_names(forward)
    }
    try:
        result = types.FunctionType(forward.__code__, stand_ins)(module, *inputs)
        graph.output(recorder.create_arg(result))
    except Exception:  # it needs a real value somewhere, as to unpack a shape of any length
        return None
    return graph
