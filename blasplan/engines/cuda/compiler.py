"""Compiling kernels with NVRTC, with a cache on disk."""

import contextlib
import functools
import hashlib
from pathlib import Path

from ... import kernels
from ...core import log
from ...core.errors import CudaError
from ...core.files import cache_folder, write_atomically
from ...kernels.common.source import Source
from .driver import INSTALL, nvrtc

_DIGEST_BYTES = 32
_TEGRA = (72, 87, 101)  # their binaries run on no other GPU


@functools.cache
def _headers() -> dict[bytes, bytes]:
    """By the names under which they are included."""
    root = Path(kernels.__file__).parent
    paths = sorted(root.rglob("*.cuh"))
    return {path.relative_to(root).as_posix().encode(): path.read_bytes() for path in paths}


@functools.cache
def _digest_of_headers() -> str:
    return hashlib.sha256(b"".join(_headers().values())).hexdigest()


@functools.cache
def _version() -> tuple[int, ...]:
    try:
        return tuple(nvrtc.nvrtcVersion()[1:])
    except (RuntimeError, OSError) as error:
        raise CudaError(f"NVRTC cannot be loaded ({error}); {INSTALL}") from error


@functools.cache
def _known_architectures() -> tuple[int, ...]:
    _version()  # says what to do if NVRTC is missing
    return tuple(nvrtc.nvrtcGetSupportedArchs()[1])


def architecture_for(source: Source, capability: tuple[int, int]) -> str:
    """The GPU's own, or else the nearest earlier one of its generation, whose binaries it runs."""
    major, minor = capability
    own, known = 10 * major + minor, _known_architectures()
    if own in known:
        return f"sm_{own}{'a' * source.arch_specific}"
    earlier = [number for number in known if 10 * major <= number < own and number not in _TEGRA]
    if earlier and not source.arch_specific:
        return f"sm_{max(earlier)}"
    fix = "use the extra [cu12]" if own < min(known) else "install a newer NVRTC"
    raise CudaError(
        "NVRTC {}.{} cannot compile ".format(*_version())
        + f"the {source.name} kernel for compute capability {major}.{minor}; {fix}"
    )


def options_for(source: Source, capability: tuple[int, int]) -> list[bytes]:
    target = f"-arch={architecture_for(source, capability)}".encode()
    exact = [] if source.may_contract else [b"-fmad=false"]
    return [target, b"-std=c++20", b"-default-device", b"-minimal", *exact]


def compiled(text: str, options: list[bytes], form: str = "CUBIN") -> tuple[bytes, str]:
    """Its cubin or its PTX, and what the compiler said."""
    names, texts = list(_headers()), list(_headers().values())
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"blasplan.cu", len(names), texts, names)

    def fetched(what: str) -> bytes:
        # Never `bytes`: Python shares those of length 1, as an empty log is, among all its code.
        found = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, found)
        return bytes(found)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        said = fetched("ProgramLog").decode()
        if status:
            raise CudaError(f"NVRTC {_version()} failed with {options[0].decode()}:\n{said}")
        return fetched(form), said
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _without_spills(source: Source, options: list[bytes]) -> bytes:
    """If its registers would spill, fewer of a kernel's blocks share an SM."""
    if source.blocks_per_sm < 2:
        return compiled(source.text(), options)[0]
    with contextlib.suppress(CudaError):  # any other error comes again at one block
        return compiled(source.text(), [*options, b"-Xptxas=-warn-spills", b"-Xptxas=-Werror"])[0]
    return _without_spills(source._replace(blocks_per_sm=source.blocks_per_sm - 1), options)


def _in_cache(text: str, suffix: str) -> Path:
    key = f"{_version()} {text} {_digest_of_headers()}"
    return cache_folder("kernels") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.{suffix}"


def _path(source: Source, capability: tuple[int, int]) -> Path:
    return _in_cache(f"{options_for(source, capability)} {source.text()}", "bin")


def marker_for(name: str) -> Path:
    """An empty file, which says that the set of kernels with this name lies beside it."""
    return _in_cache(name, "done")


def stored_binary(source: Source, capability: tuple[int, int]) -> bytes | None:
    """From the cache on disk. A file starts with its own digest, so damage is only a miss."""
    with contextlib.suppress(OSError):
        stored = _path(source, capability).read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    return None


def binary_of(source: Source, capability: tuple[int, int]) -> bytes:
    """The kernel's cubin."""
    if binary := stored_binary(source, capability):
        return binary
    start, path = log.clock(), _path(source, capability)
    binary = _without_spills(source, options_for(source, capability))
    log.report(start, "compiled the %s kernel for sm_%d%d", source.name, *capability)
    with contextlib.suppress(OSError):
        write_atomically(path, hashlib.sha256(binary).digest() + binary)
    return binary
