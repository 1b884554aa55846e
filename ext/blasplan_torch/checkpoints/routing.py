"""Making a model's tensors from those of a checkpoint, with transformers' conversions.

Those stack, join, split and permute rows. So they are run on the numbers of a quantized weight's
rows, and the packed rows are then gathered.
"""

import copy
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

import blasplan as bp

from ..formats.layer import refuse_unread
from ..formats.methods import check_known
from ..nn.models import is_transposed
from ..tensors.quantized import Repacked, as_tensor
from ..weights.encoding import is_by_rows
from .joining import joined, matrices_of, transposed
from .naming import Names
from .stored import Stored

_NUMBER = re.compile(r"(.*\.)(\d+)(\..*)")  # an expert's is the last in its key


class Route(NamedTuple):
    """From keys of the checkpoint, each with the converter's pattern for it, to the model's."""

    sources: dict[str, str]
    converter: Any
    names: list[str]


def _in_order(key: str) -> list[Any]:
    return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", key))]


def _shape(x: Tensor | Repacked) -> tuple[int, ...]:
    return tuple(x.shape) if isinstance(x, Tensor) else (*x.weight.shape[:-1], x.in_features)


class Routes:
    def __init__(self, names: Names, stored: Mapping[str, Stored]) -> None:
        self.names, self.stored = names, dict(stored)
        self.routes: dict[str, Route] = {}  # by the first of their names
        self.unplaced: dict[str, str] = {}  # each key, and the name that it would have
        for key in sorted(stored, key=_in_order):
            name, converter, pattern = names.place(key)
            if name not in names.state:
                self.unplaced[key] = name
                continue
            refuse_unread(stored[key].unread)
            targets = converter.target_patterns if converter else [name]
            made = [name.replace(targets[0], target) for target in targets]
            self.routes.setdefault(name, Route({}, converter, made)).sources[key] = pattern
        self._drop_zero_biases()
        heeded = names.heeded((), self.unplaced.values())[1]
        # Without those that the model says to ignore.
        self.unused = {key: name for key, name in self.unplaced.items() if name in heeded}
        check_known(key for key in self.unused if not stored[key].is_quantized)
        for name, route in self.routes.items():
            self._check_experts(name, route)

    def _drop_zero_biases(self) -> None:
        """GPTQ's tools often save one for a layer that has none."""
        for key in [key for key in self.unplaced if key.endswith(".bias")]:
            owner = key.removesuffix("bias") + "weight"
            weight = self.stored.get(owner)
            if weight and weight.is_quantized and owner not in self.unplaced:
                bias: Any = self.stored.pop(key).read(torch.device("cpu"))
                if bias.any():
                    raise ValueError(f"the checkpoint has {key}, but the model's layer has no bias")
                self.stored[owner] = weight._replace(keys=(*weight.keys, key))
                del self.unplaced[key]

    def _check_experts(self, name: str, route: Route) -> None:
        numbers = defaultdict(set)
        for key, pattern in route.sources.items():
            if "*" in pattern and (match := _NUMBER.fullmatch(key)):
                numbers[match[1], match[3]].add(int(match[2]))
        for (start, end), found in numbers.items():
            if lacking := set(range(len(self.names.state[name]))) - found:
                raise ValueError(f"the tensors of {start}{min(lacking)}{end} are missing")
        for pattern in route.converter.source_patterns if numbers else ():
            if pattern not in route.sources.values():
                raise ValueError(f"the tensors {pattern} are missing for {name}")

    def unused_weights(self) -> dict[str, str]:
        return {key: name for key, name in self.unused.items() if self.stored[key].is_quantized}

    def refuse_unplaced(self, key: str) -> NoReturn:
        raise ValueError(
            f"{self.stored[key].keys[0]} is part of the quantization, "
            "but of no linear layer in the model"
        )

    def is_quantized(self, route: Route) -> bool:
        return any(self.stored[key].is_quantized for key in route.sources)

    def is_stacked(self, route: Route) -> bool:
        """Whether its converter is one that transformers lacks."""
        return route.converter in self.names.stackers

    def keys(self, route: Route) -> list[str]:
        """Those in the files."""
        return [x for key in route.sources for x in self.stored[key].keys]

    def _converted(self, route: Route, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        if route.converter is None:
            return {route.names[0]: tensors[0]}
        converter, model = copy.deepcopy(route.converter), self.names.model
        for (key, pattern), x in zip(route.sources.items(), tensors, strict=True):
            converter.add_tensor(route.names[0], key, pattern, x)
        try:
            made = converter.convert(route.names[0], model=model, config=model.config)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            keys = ", ".join([*route.sources][:4])
            raise ValueError(f"{route.names[0]} cannot be made of {keys}: {error}") from error
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}

    def _packed(self, route: Route, weights: Sequence[Repacked]) -> Mapping[str, Repacked | None]:
        """None stands for a weight that cannot stay packed."""
        first = route.names[0]
        if route.converter is None:
            return {first: weights[0]}
        operation, *others = route.converter.operations
        if type(operation).__name__ == "Transpose" and not others:
            fits = _shape(weights[0]) == self.names.state[first].shape
            is_kept = fits and getattr(operation, "check_dims", False)
            return {first: weights[0] if is_kept else transposed(weights[0])}
        # Each row as two columns, which show whether an operation keeps it whole.
        shapes = [torch.Size((*_shape(x)[:-1], 2)) for x in weights]
        sizes = [shape.numel() for shape in shapes]
        numbers = list(map(Tensor.view, torch.arange(sum(sizes)).split(sizes), shapes))
        matrices, made = [matrix for x in weights for matrix in matrices_of(x)], {}
        for name, x in self._converted(route, numbers).items():
            is_whole = x.dtype == torch.int64 and x.shape[-1] == 2 and (x.diff() == 1).all()
            made[name] = (
                joined(matrices, x[..., 0] // 2, self.names.dtype(name)) if is_whole else None
            )
        return made

    def _check_alike(self, route: Route, values: Sequence[Tensor | Repacked]) -> None:
        """Experts are of one shape, and weights whose rows are joined of one width."""
        shapes = {
            key: _shape(x)[0 if "*" in pattern else -1 :]
            for (key, pattern), x in zip(route.sources.items(), values, strict=True)
        }
        usual = Counter(shapes.values()).most_common(1)[0][0]
        for key, shape in shapes.items():
            if shape != usual:
                raise ValueError(
                    f"the tensors {sorted(self.stored[key].keys)} make a weight of shape {shape}, "
                    f"but the others in {route.names[0]} have {usual}"
                )

    def _oriented(self, name: str, weight: Repacked) -> Tensor:
        x = as_tensor(weight.weight.to(self.names.dtype(name)), *weight[1:])
        return x.mT if is_transposed(self.names.model, name) else x

    def _from_quantized(self, route: Route, values: Sequence[Any]) -> dict[str, Tensor]:
        self._check_alike(route, values)
        if all(isinstance(x, Repacked) for x in values):
            made = self._packed(route, values)
            if None not in made.values():
                return {name: self._oriented(name, x) for name, x in made.items() if x}
        warnings.warn(
            f"{route.names[0]} is dequantized, as no one scheme holds its parts of the checkpoint",
            stacklevel=2,
        )
        dtype = self.names.dtype(route.names[0])
        plain = [
            as_tensor(*x).to(dtype).dequantize() if isinstance(x, Repacked) else x.to(dtype)
            for x in values
        ]
        return self._plain(route, plain)

    def _plain(self, route: Route, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """Quantizers store a weight as `(..., out_features, in_features)`."""
        made, model = self._converted(route, tensors), self.names.model
        if not self.is_quantized(route) and not self.is_stacked(route):
            return made
        return {
            name: x.mT.contiguous() if "bias" not in name and is_transposed(model, name) else x
            for name, x in made.items()
        }

    def check_shape(self, route: Route, name: str, shape: Sequence[int]) -> None:
        if tuple(shape) != (wanted := tuple(self.names.state[name].shape)):
            keys = sorted(self.keys(route))
            found = f"the tensors {keys[:8]} make a weight of" if keys[1:] else f"{keys[0]} has"
            raise ValueError(f"{found} shape {tuple(shape)}, but the model needs {wanted}")

    def _checked(self, route: Route, made: dict[str, Tensor]) -> dict[str, Tensor]:
        for name, x in made.items():
            self.check_shape(route, name, x.shape)
        return made

    def read(self, route: Route, device: torch.device) -> dict[str, Tensor]:
        """A plain tensor has the type that it has in the files."""
        values: list[Any] = [self.stored[key].read(device) for key in route.sources]
        make = self._from_quantized if self.is_quantized(route) else self._plain
        return self._checked(route, make(route, values))

    def read_quantized(
        self, route: Route, device: torch.device, scheme: bp.QuantScheme, chosen: Mapping[str, bool]
    ) -> dict[str, Tensor]:
        """From plain tensors. Where rows share no scale, each expert is quantized as it is read."""
        dtype = self.names.dtype(route.names[0])
        tensors: Any = (self.stored[key].read(device).to(dtype) for key in route.sources)  # type: ignore[union-attr]
        is_upright = all(chosen.get(name) is False for name in route.names)
        if is_by_rows(scheme) and is_upright and all("*" in x for x in route.sources.values()):
            weights = [Repacked(bp.quantize(x, scheme), x.shape[-1]) for x in tensors]
            return self._checked(route, self._from_quantized(route, weights))
        made = self._checked(route, self._plain(route, list(tensors)))
        for name in chosen.keys() & made.keys():
            upright = made[name].mT if chosen[name] else made[name]
            made[name] = self._oriented(
                name, Repacked(bp.quantize(upright, scheme), upright.shape[-1])
            )
        return made
