"""torch's private names stand in one file, which is all there is to check for a new torch."""

import ast
from pathlib import Path

import pytest

from ..torch_helpers import torch

ROOT = Path(__file__).parents[2] / "ext" / "blasplan_torch"
# Whatever a file may have in hand: a private name of any of these is torch's.
OWNERS = torch, torch._C, torch.Tensor, torch.nn.Module(), torch.autograd.forward_ad
OWNERS += torch.autograd.profiler, torch.overrides, torch.library.CustomOpDef, torch.UntypedStorage


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def root_of(node):
    return root_of(node.value) if isinstance(node, ast.Attribute) else getattr(node, "id", None)


def private_names(source):
    tree, from_torch = ast.parse(source), {"torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
                if (path[0] or path[1]) == "torch":
                    from_torch.add(alias.asname or alias.name)
                    yield from filter(is_private, path)
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute):
            names = [node.attr]
            if root_of(node) in from_torch:
                yield from filter(is_private, names)
        elif isinstance(node, ast.ClassDef):
            names = [x.name for x in node.body if isinstance(x, ast.FunctionDef)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [node.value]
        yield from (x for x in names if is_private(x) and any(hasattr(y, x) for y in OWNERS))


@pytest.mark.parametrize(
    "source",
    [
        "torch._C._is_tracing()",
        "from torch.utils._python_dispatch import TorchDispatchMode",
        "import torch._dynamo",
        "from torch.nn import functional as F; F._anything",
        "x._is_zerotensor()",
        "module._parameters",
        "vars(module)['_forward_hooks']",
        "class Layer:\n def _apply(self): ...",
    ],
)
def test_each_way_to_name_one_is_seen(source):
    assert [*private_names(source)]


def test_no_other_file_has_one():
    found = {path: {*private_names(path.read_text("utf-8"))} for path in ROOT.rglob("*.py")}
    assert len(found.pop(ROOT / "_private.py")) > 20
    assert {path.name: names for path, names in found.items() if names} == {}
