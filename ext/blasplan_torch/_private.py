"""Every private name of torch that this package uses. Check these against each new torch."""

import contextlib
import ctypes
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler
from torch.nn.modules import module as _modules
from torch.utils import _device, _python_dispatch, _pytree

from blasplan.frontend import Bounds, constant, when_imported

_C: Any = torch._C

# Who is following this thread's operations. Every product asks, so none of these is Python code.
is_any_autocast_enabled = _C._is_any_autocast_enabled
is_jit_tracing = _C._is_tracing
are_transforms_active = _C._are_functorch_transforms_active
count_dispatch_modes = _C._len_torch_dispatch_stack
has_function_modes = _C._is_torch_function_mode_enabled
FORWARD_AD, DUAL_LEVEL = vars(forward_ad), "_current_level"  # which is -1 outside forward mode
PROFILER, IS_ENABLED = vars(profiler), "_is_profiler_enabled"
frame_evaluator = _C._dynamo.eval_frame.get_eval_frame_callback

function_modes: Any = torch.overrides._get_current_function_mode_stack
DeviceMode = _device.DeviceContext
without_dispatch_modes = _python_dispatch._disable_current_modes
without_autocast = _C._DisableAutocast
without_functions = _C.DisableTorchFunction
without_subclass_functions = _C.DisableTorchFunctionSubclass
forward_mode = forward_ad._set_fwd_grad_enabled
record_function = _C._profiler._RecordFunctionFast


def is_followed() -> bool:
    """Whether a dispatch mode, a transform, forward mode or `jit.trace` needs each operation."""
    is_transformed = are_transforms_active() or forward_ad._current_level >= 0
    return bool(is_transformed or count_dispatch_modes() or is_jit_tracing())


@constant
def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_make_fx_tracing() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def is_functionalizing() -> bool:
    kinds = [transform.key() for transform in _C._functorch.get_interpreter_stack() or ()]
    return _C._functorch.TransformType.Functionalize in kinds


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def overrides_in_force() -> tuple[bool, bool]:
    """Whether a subclass's `__torch_function__` and `__torch_dispatch__` would be called."""
    is_excluded = _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Python)
    return _C._is_torch_function_enabled(), not is_excluded


# Tensors.
is_zero_tensor = operator.methodcaller("_is_zerotensor")
is_alias = _C._is_alias_of
is_transform_wrapper = _C._functorch.is_functorch_wrapped_tensor
is_batched_gradient = _C._functorch.is_legacy_batchedtensor  # as by `is_grads_batched`
unwrap_if_dead = _C._functorch.unwrap_if_dead
make_subclass = Tensor._make_subclass
disabled_torch_function = _C._disabled_torch_function_impl
increment_versions = _C._increment_version
linear = _C._nn.linear  # `functional.linear`, unless that has been patched
make_wrapper: Any = Tensor._make_wrapper_subclass
map_only: Any = _pytree.tree_map_only
flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
TO_COPY, PIN_MEMORY = torch.ops.aten._to_copy.default, torch.ops.aten._pin_memory.default
UNSAFE_VIEW, GROUPED_MM = torch.ops.aten._unsafe_view.default, torch.ops.aten._grouped_mm.default


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The inputs that an operator writes to. Collectives do not declare that of their first."""
    inputs = func._schema.arguments
    given = dict(zip([x.name for x in inputs], args, strict=False)) | kwargs
    found = [given.get(x.name) for x in inputs if x.alias_info and x.alias_info.is_write]
    is_collective = func.namespace == "c10d" and func.__name__.partition(".")[0].endswith("_")
    return _pytree.tree_leaves(args[0] if is_collective else found)


def refuse_as_data(cls: type) -> Any:
    """torch would let `x.data = y` give a plain `x` the missing memory of a `y` of this class.

    The check is registered under a key that plain tensors lack, and lasts while the result is kept.
    """
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(x: Tensor, y: Tensor) -> Any:
        is_allowed = isinstance(x, cls) or not isinstance(y, cls)
        return is_allowed and check._op_dk(_C.DispatchKey.CompositeImplicitAutograd, x, y)

    library = torch.library.Library("aten", "IMPL")
    library.impl(check, is_compatible, "PythonTLSSnapshot", allow_override=True)
    return library


# Inductor's allocators. They go around the dispatcher, and the GPU's uses the current device.
empty_on_host = _C._dynamo.guards._empty_strided_cpu
empty_on_gpu = _C._dynamo.guards._empty_strided_cuda
current_gpu: Any = getattr(_C, "_cuda_getDevice", None)  # a build for the host has none


@contextlib.contextmanager
def allocating_from(pool: Any, device: torch.device) -> Iterator[None]:
    """On this thread. The pool lasts for good: freeing a `MemPool` during a capture aborts."""
    _C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        yield
    finally:
        _C._cuda_endAllocateToPool(device.index, pool)


def version_of(x: Tensor) -> int | None:
    return None if x.is_inference() else x._version


def storage_bounds() -> Bounds:
    """torch's stable C interface, which answers in a tenth of the time that Python needs."""
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else _C.__file__)
    functions = library.aoti_torch_get_storage_size, library.aoti_torch_get_storage_offset
    # Its handle is the address of a C++ tensor: the word of the Python object that holds `_cdata`.
    x, word = empty_on_host((), (), torch.uint8), ctypes.c_size_t
    words = (word * (_C.TensorBase.__basicsize__ // ctypes.sizeof(word))).from_address(id(x))
    handle = list(words).index(x._cdata) * ctypes.sizeof(word)
    return Bounds(handle, *(word.from_buffer(function).value for function in functions))


def direct_apply(function: Any) -> Any:
    """An autograd function's `apply`, less the slow Python that only serves torch.func."""
    return super(torch.autograd.Function, function).apply


# Several ranks.
def local_tensor(x: Tensor) -> Any:
    return getattr(x, "_local_tensor", x)


def wait_for(work: Any) -> None:
    """Of an operator of c10d. NCCL gives none for a collective on the current stream."""
    if (unboxed := torch.distributed.Work.unbox(work)) is not None:
        unboxed.wait()


def hide_from_fsdp1(cls: Any) -> None:
    """It would flatten parameters of this class into plain ones. Now each rank keeps them whole."""
    cls._fsdp_flattened = True


def choose_fsdp_shards(shard: Callable[[Tensor, int, int, int], Tensor | None]) -> None:
    """FSDP2 copies each shard into `new_zeros`, which must be plain for all other callers.

    `shard(parameter, dim, rank, count)` may give a tensor to take that copy's place.
    """

    def patch(home: Any) -> None:
        initialize = home.FSDPParam._init_sharded_param

        def initialize_and_replace(self: Any, param: Tensor, *args: Any, **kwargs: Any) -> None:
            initialize(self, param, *args, **kwargs)
            mesh = self.mesh_info
            place = getattr(mesh, "shard_mesh_rank", 0), getattr(mesh, "shard_mesh_size", 1)
            if (own := shard(local_tensor(param), self.fsdp_placement.dim, *place)) is not None:
                own = own.to(self._sharded_param_data.device)  # and its first call pins it
                self._sharded_param_data = own.view(-1)
                self.sharded_param = nn.Parameter(self.to_sharded_dtensor(own), False)
                self._setattr_on_modules(self.sharded_param)

        home.FSDPParam._init_sharded_param = initialize_and_replace

    when_imported("torch.distributed.fsdp._fully_shard._fsdp_param", patch)


# The compiler.
check: Any = torch._check
_UNKNOWN_LENGTH = 1024  # stands for an extent that depends on data


def hints(values: Iterable[Any]) -> tuple[int, ...]:
    """The compiler's symbols at their present values, without a guard on any."""
    found = [x.node.hint if isinstance(x, torch.SymInt) else x for x in values]
    return tuple([_UNKNOWN_LENGTH if x is None else int(x) for x in found])


def hint(x: Any) -> Any:
    """That of one symbol. It raises if the symbol depends on data."""
    if x.node.hint is None:
        raise TypeError("a number depends on a tensor's values")
    return x.node.pytype(x.node.hint)


def guarded(x: Any) -> Any:
    """A symbol's present value, which the graph then depends on."""
    hint(x)
    return torch.fx.experimental.symbolic_shapes.guard_scalar(x)


def traced_graph() -> Any:
    """The one that the compiler is adding to."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tracer.graph


def example_of(node: Any) -> Any:
    """A fake tensor or a symbol, of one of that graph's nodes."""
    return node.meta.get("example_value")


def numpy_call(target: Any) -> tuple[str, Any]:
    """Of a node that stands for a call of NumPy's: "function" and torch's copy of it, or "method"
    and its name. Of any other: "", and what to call."""
    from torch._dynamo import utils

    if isinstance(target, utils.numpy_to_tensor_wrapper):
        return "function", target.f
    if isinstance(target, utils.numpy_method_wrapper):
        return "method", target.method
    if isinstance(target, utils.numpy_operator_wrapper):
        return "", target.op
    return "", getattr if target is utils.numpy_attr_wrapper else target


def makes_cuda_graphs() -> bool:
    """Whether the compiler will capture the frame that it is tracing."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    backend = InstructionTranslator.current_tx().output.compiler_fn
    settings: Any = getattr(backend, "get_compiler_config", dict)()
    return bool(settings and settings.get("triton.cudagraphs"))


def without_cuda_graphs(settings: dict[str, Any]) -> dict[str, Any]:
    """Arguments of `torch.compile`. A mode is short for some of Inductor's options."""
    from torch._inductor import list_mode_options

    if settings["backend"] != "inductor":
        return settings
    options = settings["options"] or list_mode_options(settings["mode"] or "default")
    return settings | {"mode": None, "options": options | {"triton.cudagraphs": False}}


def decompose_in_inductor(overload: Any, function: Callable[..., Any]) -> None:
    """This imports the compiler."""
    from torch._inductor import decomposition

    decomposition.decompositions[overload] = function
    decomposition.fast_random_decomps.cache_clear()  # its copy of that table


class _WithPasses:
    """A frame's backend. Its passes, by type of device, are Inductor's only during its call."""

    def __init__(self, backend: Any) -> None:
        self.backend, self.passes = backend, dict[str, tuple[Callable[[Any], None], Any]]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from torch._inductor.codegen import common

        common.init_backend_registration()
        table = common.custom_backend_passes
        before = {name: table[name] for name in self.passes if name in table}
        try:
            table |= {name: _following(x, *self.passes[name]) for name, x in before.items()}
            return self.backend(*args, **kwargs)
        finally:
            table |= before


def _following(earlier: Any, run: Callable[[Any], None], key: Any) -> Any:
    from torch._inductor.custom_graph_pass import CustomGraphModulePass

    class Pass(CustomGraphModulePass):
        def __call__(self, gm: Any) -> None:
            if earlier is not None:
                earlier(gm)
            run(gm)

        def uuid(self) -> Any:
            own = () if earlier is None else earlier.uuid()
            return None if own is None else (own, key)

    return Pass()


def add_graph_pass(device_type: str, run: Callable[[Any], None], key: Any, replaces: bool) -> None:
    """To the frame that is being traced, and to no other. It follows all passes on the functional
    graph, leaves Inductor's settings alone, and has its `key` in those of the caches."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output = InstructionTranslator.current_tx().output
    if not isinstance(output.compiler_fn, _WithPasses):
        output.compiler_fn = _WithPasses(output.compiler_fn)
    if replaces or device_type not in output.compiler_fn.passes:
        output.compiler_fn.passes[device_type] = run, key


def allows_rewrites() -> bool:
    """Inductor's settings may ask for no patterns or for eager rounding, and its C++ crashes on a
    list of one result."""
    from torch._inductor import config

    return bool(
        config.pattern_matcher and not (config.emulate_precision_casts or config.cpp_wrapper)
    )


def captures_graph() -> bool:
    """Whether Inductor is to make a CUDA graph of what it is compiling."""
    from torch._inductor import config

    return bool(config.triton.cudagraphs)


def may_write(node: Any) -> bool:
    """Of one in Inductor's graph."""
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def is_view(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


# Modules. Their public accessors take a microsecond each.
PARAMETERS = "_parameters"  # in a module's `__dict__`
parameters_of, buffers_of = operator.attrgetter(PARAMETERS), operator.attrgetter("_buffers")
_CALL = nn.Module._wrapped_call_impl
_BEFORE, _AFTER = _modules._global_forward_pre_hooks, _modules._global_forward_hooks
_BEFORE_BACKWARD, _BACKWARD = _modules._global_backward_pre_hooks, _modules._global_backward_hooks
GLOBAL_FORWARD_HOOKS = _BEFORE, _AFTER
forward_hooks_of = operator.attrgetter("_forward_pre_hooks", "_forward_hooks")
# The attributes that every module has, but for those that its results depend on.
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training", PARAMETERS, "_buffers", "_modules"}


def is_call_replaced(module: nn.Module) -> bool:
    return "forward" in module.__dict__ or "_compiled_call_impl" in module.__dict__


def modules_of(module: nn.Module) -> Any:
    return module._modules


def children_of(module: nn.Module, names: frozenset[str]) -> dict[str, Any]:
    """Empty if an attribute hides one of these."""
    state = module.__dict__
    return state["_modules"] if state.keys().isdisjoint(names) else {}


def weight_and_bias(module: nn.Module) -> tuple[Any, Any]:
    """None for both if either is computed as it is read, which may change a state."""
    state = module.__dict__
    own = state["_parameters"]
    weights, biases = state if "weight" in state else own, state if "bias" in state else own
    if "weight" in weights and "bias" in biases:
        return weights["weight"], biases["bias"]
    return None, None


def is_bare(module: nn.Module) -> bool:
    """Whether a call of the module is only a call of its class's `forward`, which nobody sees."""
    state = module.__dict__
    return type(module).__call__ is _CALL and not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or "_compiled_call_impl" in state
        or _BEFORE
        or _AFTER
        or _BEFORE_BACKWARD
        or _BACKWARD
    )
