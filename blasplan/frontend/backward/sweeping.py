"""Running the sweeps of a backward pass, each a piece of the product at a time."""

import functools
import string
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...api import einsum
from ...core.dtypes import F32, DType, promote
from ...core.limits import MAX_RESULTS
from ...core.views import Shape
from ...functions.backward.derivation import Backward
from ...functions.backward.sweeps import Array, Input, Laid, Outer, Output, Sweep
from ...functions.traced import Function, Traced
from ...problem.roles import EXTRAS
from .library import Form, Library, Window, shape_in, typed
from .pieces import Cuts, Product, in_turn

# By the name of one of the product's arguments, or the position of one of a sweep's outputs
Totals = dict[str, Any]


def _reshaped(x: Any, shape: Sequence[int]) -> Any:
    return x if tuple(x.shape) == tuple(shape) else x.reshape(tuple(shape))


def _contracted(x: Any, y: Any, shape: Shape) -> Any:
    """`x * y`, summed to this shape."""
    shapes = x.shape, y.shape, shape
    labels = ["".join([string.ascii_letters[i] for i, n in enumerate(z) if n != 1]) for z in shapes]
    operands = [_reshaped(z, [n for n in z.shape if n != 1]) for z in (x, y)]
    return _reshaped(einsum("{},{}->{}".format(*labels), *operands), shape)


def _within(piece: Window, shape: Shape) -> Window:
    """Of an array that is laid along the sweep."""
    return {axis: cut for axis, cut in piece.items() if shape[axis] != 1}


class Sweeper:
    def __init__(
        self, library: Library, backward: Backward, product: Product, arguments: Mapping[str, Any]
    ) -> None:
        self._library, self._backward, self._product = library, backward, product
        self._numbers, self._extras = arguments["epilogue"].numbers, arguments["epilogue_args"]
        self._arrays = {Array("value", i): x for i, x in enumerate(self._extras, 1)}
        self._found: dict[str, Any] = {}  # the gradients of the product's own arguments
        # How many terms each gradient has.
        self._terms = Counter([x.target.array for each in backward.sweeps for x in each.outputs])

    def run(self, saved: Mapping[int, Any], grads: Mapping[int, Any]) -> dict[str, Any]:
        function, arrays = self._backward.function, self._arrays
        arrays |= {Array("result", i): x for i, x in grads.items()}
        arrays |= {Array("value", function.results[i]): x for i, x in saved.items()}
        missing = [node for node in self._backward.needed if Array("value", node) not in arrays]
        for start in range(0, len(missing), MAX_RESULTS):
            self._compute(tuple(missing[start : start + MAX_RESULTS]))
        for sweep in self._backward.sweeps:
            if sweep.function is None:
                self._add(sweep.outputs[0].target, self._input(sweep.inputs[0], sweep)({}))
            else:
                self._sweep(sweep, sweep.function, next(iter(grads.values())))
        own = {name: Array("gradient", i) for i, name in enumerate(EXTRAS[: function.arity], 1)}
        return self._found | {name: arrays[x] for name, x in own.items() if x in arrays}

    def _compute(self, nodes: tuple[int, ...]) -> None:
        """Values of the forward function."""
        function = self._backward.function._replace(results=nodes, container="tuple")
        call = {"epilogue": Traced(function, self._numbers), "epilogue_args": self._extras}
        call |= self._product.arguments | {"out_dtype": self._product.result.name}
        values = [self._backward.graph.nodes[node] for node in nodes]
        found = self._library.fused(call, [(x.shape, x.dtype.name) for x in values], None)
        self._arrays |= {Array("value", node): x for node, x in zip(nodes, found, strict=True)}

    def _laid(self, x: Laid) -> Any:
        module, array = self._library.module, self._arrays[x.array]
        if x.window:
            array = self._library.window(array, dict(x.window))
        if x.flipped:
            array = module.flip(array, x.flipped)
        if x.order:
            array = module.moveaxis(array, x.order, tuple(sorted(x.order)))
        return _reshaped(array, x.shape)

    def _add(self, target: Laid, part: Any) -> None:
        """The reverse of `_laid`."""
        library, window = self._library, dict(target.window)
        own = self._backward.graph.nodes[target.array.position].shape
        shape = shape_in(window, own)
        part = _reshaped(part, [shape[axis] for axis in target.order] or shape)
        if target.order:
            part = library.module.moveaxis(part, tuple(sorted(target.order)), target.order)
        if target.flipped:
            part = library.module.flip(part, target.flipped)
        if window:
            part = library.add(library.zeros((own, typed(part.dtype).name), part), window, part)
        known = self._arrays.get(target.array)
        self._arrays[target.array] = part if known is None else known + part

    def _input(self, x: Input, sweep: Sweep) -> Callable[[Window], Any]:
        """Gives it for a piece."""
        library = self._library
        if isinstance(x, Laid):
            array = self._laid(x)
            return lambda piece: library.window(array, _within(piece, x.shape))
        left, right, *positions = [self._input(y, sweep) for y in x if isinstance(y, Laid)]

        def spread(piece: Window) -> Any:
            shape = shape_in(piece, sweep.shape)
            if isinstance(x, Outer):
                factor = library.cast(right(piece), typed((grad := left(piece)).dtype).name)
                return _contracted(grad, factor.conj(), (*shape, 1))[..., 0]
            values, indices = [
                library.module.moveaxis(y(piece), (x.axis, -1), (-1, x.axis))[..., 0]
                for y in (left, right)
            ]
            start = library.window(positions[0](piece), {x.axis: (0, 1, 1)})
            return library.scatter(values, indices - start, x.axis, shape[x.axis])

        return spread

    def _type_of(self, output: Output, sweep: Sweep) -> DType:
        """Nothing but z's gradient is rounded to 16 bits before it is summed."""
        (role, node), graph = (output.factor or output.target).array, self._backward.graph
        if role == "z":
            return self._product.gradient_type
        if node <= len(self._extras) and self._terms[output.target.array] == 1:
            own = typed(self._extras[node - 1].dtype)
            if own.bits == 16 and output.target.shape == sweep.shape:
                return own
        return graph.real if role == "ties" else graph.nodes[node].dtype

    def _cuts(self, sweep: Sweep, types: Sequence[DType]) -> Cuts:
        """None if the function reduces nothing of z, as its results are then as large."""
        graph = self._backward.graph
        reduced = [x.operands[0] for x in graph.reductions.values()]
        if sweep.split is None or all(x.axes is None for x in reduced):
            return {}
        held = [dtype for x, dtype in zip(sweep.outputs, types, strict=True) if not x.summed]
        held += [graph.real for x in sweep.inputs if not isinstance(x, Laid)]
        return self._product.cuts(sweep.shape, sum([x.nbytes(1) for x in held]), sweep.spanned)

    def _sweep(self, sweep: Sweep, function: Function, like: Any) -> None:
        library, product = self._library, self._product
        types = [self._type_of(x, sweep) for x in sweep.outputs]
        cuts, forms = self._cuts(sweep, types), dict[str, Form]()
        for name in product.wanted if sweep.halves else ():
            x = product.arguments[name]
            is_summed = (
                self._terms[Array("z", 0)] > 1 or not cuts.keys() <= product.axes(name).keys()
            )
            dtype = promote(typed(x.dtype), F32) if is_summed else typed(x.dtype)
            forms[name] = tuple(x.shape), dtype.name
        parts = functools.partial(
            self._parts,
            sweep,
            Traced(function, (*[0] * function.arity, *self._numbers, *sweep.numbers)),
            [self._input(x, sweep) for x in sweep.inputs],
            types,
            {name: dtype for name, (_, dtype) in forms.items()},
        )
        targets = {str(i): x.target for i, x in enumerate(sweep.outputs) if i >= sweep.halves}
        forms |= {key: (x.shape, types[int(key)].name) for key, x in targets.items()}

        def add(piece: Window, totals: Totals) -> Totals:
            return {key: library.add(totals[key], *x) for key, x in parts(piece).items()}

        if cuts:
            zeros = {x: library.zeros(y, product.arguments.get(x, like)) for x, y in forms.items()}
            totals = in_turn(library, sweep.shape, cuts, add, zeros)
        else:
            totals = {key: x for key, (_, x) in parts({}).items()}
        for key, x in totals.items():
            if key in targets:
                self._add(targets[key], x)
            else:
                self._found[key] = self._found[key] + x if key in self._found else x

    def _parts(
        self,
        sweep: Sweep,
        traced: Traced,
        inputs: Sequence[Callable[[Window], Any]],
        types: Sequence[DType],
        wanted: dict[str, str],
        piece: Window,
    ) -> dict[str, tuple[Window, Any]]:
        """What one piece adds to each of the totals, and where."""
        library, product, shape = self._library, self._product, shape_in(piece, sweep.shape)
        arguments, pairs = product.within(piece), list(zip(sweep.outputs, types, strict=True))
        call = arguments | {"epilogue": traced, "epilogue_args": tuple([x(piece) for x in inputs])}
        whole = [dtype for x, dtype in pairs if not x.summed and sweep.split is not None]
        if product.needs_type(next(iter(whole), None)):
            call["out_dtype"] = product.result.name
        forms = [
            (tuple([1 if i in x.summed else n for i, n in enumerate(shape)]), dtype.name)
            for x, dtype in pairs
        ]
        results, found = library.fused(call, forms, sweep.split if sweep.halves else None), {}
        if sweep.halves:
            gradients = library.backward(arguments, results.pop(0), wanted)
            found = {name: (product.window(name, piece), x) for name, x in gradients.items()}
        for i, x in enumerate(results, sweep.halves):
            target, _, factor = sweep.outputs[i]
            own = shape_in(window := _within(piece, target.shape), target.shape)
            if factor:
                x = _contracted(x.conj()[..., None], self._input(factor, sweep)(piece), own)
            elif axes := tuple([axis for axis, n in enumerate(own) if n != x.shape[axis]]):
                x = _reshaped(x.sum(axes), own)
            found[str(i)] = window, x
        return found
