"""Replacing the files of a folder all together, or not at all."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def _swap(new: Path, folder: Path, old: Path, is_stale: Callable[[str], object]) -> None:
    """Files are only renamed. So one that is mapped, or linked to from a cache, stays as it is."""
    names = {path.name for path in new.iterdir()}
    for name in names:
        with open(new / name, "rb+") as file:
            os.fsync(file.fileno())
    outdated = [x for x in folder.iterdir() if x.name in names or is_stale(x.name)]
    moves = [(x, old / x.name) for x in outdated if not x.is_dir()]
    moves += [(new / name, folder / name) for name in sorted(names)]
    begun = 0
    try:
        for source, target in moves:
            begun += 1
            source.rename(target)
    except BaseException:
        for source, target in reversed(moves[:begun]):
            if not os.path.lexists(source):
                target.rename(source)
        raise
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def staged(folder: Path, is_stale: Callable[[str], object]) -> Iterator[Path]:
    """An empty folder of the same name. Its files replace their namesakes, and the stale ones."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, old = scratch / "new" / folder.resolve().name, scratch / "old"
    try:
        new.mkdir(parents=True)
        old.mkdir()
        yield new
        _swap(new, folder, old, is_stale)
    finally:
        if not any(old.glob("*")):  # or it has the only copy of what could not be put back
            shutil.rmtree(scratch, ignore_errors=True)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
