"""Imports by and of the compiled modules, which import-linter cannot see, obey its layers too."""

import re
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
CONTRACTS = SETTINGS["contracts"]
DEPTHS = {
    f"blasplan.{name}": depth
    for contract in CONTRACTS
    for depth, layer in enumerate(contract.get("layers", ()))
    for name in re.findall(r"\w+", layer)
}
BARRED = {
    name
    for contract in CONTRACTS
    for key in ("forbidden_modules", "protected_modules")
    for name in contract.get(key, ())
}
IMPORT = re.compile(r"^ *(?:from (\S+) )?c?import (\([^)]*|[^\n#]*)", re.MULTILINE)


def imports(path):
    """The full name of everything that a file imports."""
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for source, names in IMPORT.findall(path.read_text(encoding="utf-8")):
        prefix = f"{resolve_name(source, package)}." if source else ""
        yield from (prefix + name for name in re.findall(r"(?:^|,)[\s(]*([\w.]+)", names))


def depth(name):
    return DEPTHS.get(".".join(name.split(".")[:2]), 0)


def files(*suffixes):
    return sorted(path for path in ROOT.glob("blasplan/*/**/*") if path.suffix in suffixes)


def upward(path):
    own = depth(".".join(path.relative_to(ROOT).parts))
    return [
        name for name in imports(path) if name.split(".")[0] == "blasplan" and depth(name) < own
    ]


@pytest.mark.parametrize("path", files(".pyx", ".pxd", ".pxi", ".pyi"), ids=lambda path: path.name)
def test_a_compiled_module_imports_only_from_below(path):
    assert upward(path) == []
    assert BARRED.isdisjoint(name.split(".")[0] for name in imports(path))


def test_no_compiled_module_is_imported_from_below():
    assert any("blasplan.runtime._" in name for path in files(".py") for name in imports(path))
    assert [(path.name, name) for path in files(".py") for name in upward(path)] == []


def test_no_extension_imports_a_compiled_module():
    names = [name for path in ROOT.glob("ext/**/*.py") for name in imports(path)]
    assert any(name.startswith("blasplan.frontend.") for name in names)
    assert [name for name in names if name.startswith("blasplan.runtime")] == []
