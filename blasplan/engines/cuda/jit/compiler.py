"""Compiling kernels with NVRTC, with a cache on disk."""

import contextlib
import functools
import hashlib
from importlib import resources

from ....core import log
from ....core.errors import CudaError
from ....core.files import cache_folder, write_atomically
from ..driver import INSTALL, nvrtc
from .source import Source

_DIGEST_BYTES = 32
_WARPS = "epilogue", "tensor/warps", "tensor/instructions"
_TILES = "rings", "schedule", "cluster", "transfers", "finish"
_TENSOR = *_WARPS, "groups", *(f"tensor/{name}" for name in _TILES)
_TILED = "pipeline", "copies", "scales", "codes", "decoder", "multiply", "drain"
_DENSE = "pipeline", "operands", "loaders", "multiply", "parts", "drain_sums", "drain_results"
# What each kernel is made of, besides the types, its definitions and access.cuh.
_PARTS = {
    "pass": ["epilogue"],
    "small": ["epilogue", "runs"],
    "small_general": ["epilogue"],
    "medium": [*_WARPS, "runs", "medium/panels", "medium/multiply", "medium/drain"],
    "ordered": ["epilogue", "groups"],
    "decode": ["format"],
    "vector": [*_WARPS, "format", "tensor/pairs"],
    "tiled": [*_TENSOR, "format", "tensor/pairs", *(f"tiled/{name}" for name in _TILED)],
    "dense": [*_TENSOR, *(f"dense/{name}" for name in _DENSE)],
}
_TEGRA = (72, 87, 101)  # their binaries run on no other GPU


@functools.cache
def _file(name: str) -> str:
    return (resources.files(__package__) / "kernels" / name).read_text(encoding="utf-8")


def text_of(source: Source) -> str:
    parts = [_file(f"{name}.cuh") for name in ("access", *_PARTS.get(source.kernel, ()))]
    return "\n".join(
        [_file("types.cuh"), source.definitions(), *parts, _file(f"{source.kernel}.cu")]
    )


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
        + f"the {source.kernel} kernel for compute capability {major}.{minor}; {fix}"
    )


def options_for(source: Source, capability: tuple[int, int]) -> list[bytes]:
    target = f"-arch={architecture_for(source, capability)}".encode()
    exact = [] if source.may_contract else [b"-fmad=false"]
    return [target, b"-std=c++17", b"-default-device", b"-minimal", *exact]


def _compile(text: str, options: list[bytes]) -> bytes:
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"blasplan.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CudaError(
                f"NVRTC {_version()} failed with {options[0].decode()}:\n{log.decode()}"
            )
        binary: bytes = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
        nvrtc.nvrtcGetCUBIN(program, binary)
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def binary_of(source: Source, capability: tuple[int, int]) -> bytes:
    """The kernel's cubin. A cached one starts with its own digest, so damage is only a miss."""
    text, options = text_of(source), options_for(source, capability)
    name = hashlib.sha256(f"{_version()} {options} {text}".encode()).hexdigest()[:32]
    path = cache_folder("kernels") / f"{name}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    start = log.clock()
    binary = _compile(text, options)
    log.report(start, "compiled the %s kernel for sm_%d%d", source.kernel, *capability)
    with contextlib.suppress(OSError):
        write_atomically(path, hashlib.sha256(binary).digest() + binary)
    return binary
