"""The step that multiplies the products of one table."""

from dataclasses import dataclass, replace

import numpy as np

from ....core.views import K, M, N, View
from ...common.kernel import Fused
from ...common.launch import Launch, arrays
from ...common.source import Template, Value, template
from ...host.memory import Memory, raw_bytes
from ..panels import Panelled

TABLE = "offsets"  # the slot under which a call has its table, in host memory
AXES = {"a": (M, K), "b": (K, N), "out": (M, N), "c": (M, N)}  # in the order of a table's entry
_PARAMETER_BYTES = 32764 - 512  # that CUDA allows, less the room for a kernel's `Arguments`


def _entry_type(matrices: int) -> np.dtype[np.void]:
    """See scheduler.cuh."""
    matrix = np.dtype([("first", np.uint64), ("strides", np.int32, 2)])
    return np.dtype([("shape", np.uint32, 3), ("tile", np.uint32), ("each", matrix, matrices)])


def capacity_for(has_c: bool) -> int:
    """The entries of one table. They are even in number, so that its addresses are aligned."""
    return _PARAMETER_BYTES // (4 + _entry_type(3 + has_c).itemsize) // 2 * 2


@dataclass
class Listed(Fused):
    """Products with their own extents and strides, whose arrays lie as `views` do in all that a
    kernel compiles in. `model` is a step for one such product, and lends its mainloop."""

    kind = "list"
    model: Panelled

    @property
    def _roles(self) -> list[str]:
        return [role for role in AXES if role in self.views]

    def text(self) -> str:
        a, b = ("MN" if x.is_mn_major else "K" for x in self.model.loadings)
        return (
            f"GEMM on a list, by the {self.model.kind} mainloop: {a}-major {self.views['a'].dtype} "
            f"@ {b}-major -> {self.views['out'].dtype}{self.epilogue_text()}"
        )

    def launch(self) -> Launch:
        found, roles = self.model.launch(), self._roles
        capacity = capacity_for("c" in roles)
        table = template("ListTable", "Args", capacity, len(roles))
        args = template("EntryArguments", table, *arrays(self.views, *AXES))

        def listed(x: Value) -> Value:
            if not isinstance(x, Template):
                return args if x == "Args" else x
            own = Template(x.name, tuple(map(listed, x.args)))
            return template("ListScheduler", own) if x.name == "Scheduler" else own

        source = found.source._replace(
            name=f"{found.source.name}_list",
            call=template("gemm_list", *map(listed, found.source.call.args)),
            tensor_maps=0,
            parameter=table,
            more_headers=("gemm/lists/scheduler",),
        )
        size = capacity * (4 + _entry_type(len(roles)).itemsize)
        return found._replace(source=source, tensor_maps=(), table=(TABLE, size))

    def run(self, memory: Memory) -> None:
        roles, address = self._roles, memory.pointers[TABLE]
        capacity, entry = capacity_for("c" in roles), _entry_type(len(roles))
        ends = raw_bytes(address, 4 * capacity).view(np.uint32)
        count = int(ends.argmax()) + 1
        entries = raw_bytes(address + ends.nbytes, count * entry.itemsize).view(entry)
        columns = entries["shape"], entries["each"]["first"], entries["each"]["strides"]
        for shape, pointers, strides in zip(*[x.tolist() for x in columns], strict=True):
            views = dict(self.views)
            for role, pointer, own in zip(roles, pointers, strides, strict=True):
                memory.pointers[role], views[role] = pointer, over_product(views[role], role, *own)
            replace(self.model, shape=tuple(shape), views=views).run(memory)


def over_product(view: View, role: str, between_rows: int, between_columns: int) -> View:
    """A matrix with these strides, laid over `(M, N, K)`."""
    strides, (row, column) = [0, 0, 0], AXES[role]
    strides[row], strides[column] = between_rows, between_columns
    return view.restride(tuple(strides))
