"""The settings of a file's architecture, with a record of those that nothing has read."""

from typing import Any

from ...formats.layer import one_of, positive
from .file import File

Options = dict[str, Any]  # for a configuration of transformers

_REQUIRED: Any = object()
# The tensors show what these say, or they do not concern a model's outputs.
_HARMLESS = """
    vocab_size context_length feed_forward_length expert_feed_forward_length pooling_type
    expert_shared_feed_forward_length attention.value_length attention.value_length_swa
    attention.recurrent_layers full_attention_interval rope.scaling.finetuned tensor_data_layout
    use_parallel_residual
""".split()  # noqa: SIM905
_ROTATIONS = "prism."  # of the weights, which the activations would have to follow


class Settings:
    """Their keys lack the name of the architecture, with which the file's begin."""

    def __init__(self, file: File) -> None:
        self.file, self.prefix = file, f"{file.architecture}."
        self.unread = {key for key in file.metadata if key.startswith((self.prefix, _ROTATIONS))}
        self.unread -= {self.prefix + key for key in _HARMLESS}

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key := self.prefix + key)
        if default is _REQUIRED and key not in self.file.metadata:
            raise ValueError(f"the setting {key} is missing")
        return self.file.metadata.get(key, default)

    def count(self, key: str, default: Any = _REQUIRED) -> int:
        return positive(self(key, default), self.prefix + key)

    def expect(self, key: str, value: Any) -> None:
        """A setting that the model's class has no option for."""
        one_of(self(key, value), self.prefix + key, (value,))

    @property
    def head_dim(self) -> int:
        usual = self.count("embedding_length") // self.count("attention.head_count")
        return self.count("attention.key_length", usual)

    def has(self, ending: str) -> bool:
        """Whether the name of any tensor ends so."""
        return any(name.endswith(ending) for name in self.file.tensors)

    def extent(self, ending: str, axis: int) -> int:
        for name, tensor in self.file.tensors.items():
            if name.endswith(ending):
                return tensor.shape[axis]
        raise ValueError(f"the tensor {ending} is missing from the file")

    def numbers(self, name: str) -> list[float]:
        self.extent(name, 0)
        return list(self.file.tensors[name].read().tolist())
