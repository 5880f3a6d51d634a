"""Compiles `kernels.c` for this machine's CPU, once, and loads it."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

_SOURCES = Path(__file__).parent
_FLAGS = (
    *("-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    # compiles in a third of -O3's time
    *("-O2", "-ftree-vectorize", "--param=vect-epilogues-nomask=0"),
)
_PATIENCE = 300  # the compiler's time limit, in seconds


class Unavailable(Exception):
    """Something cannot run as native code. The message says why."""


_loaded: list[ctypes.CDLL] = []  # holds the library that was loaded last


def library() -> ctypes.CDLL:
    """Returns the C library, and compiles it if necessary. Raises `Unavailable` if that fails."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    _loaded[:] = [_load(os.environ.get("CC") or "cc", cache_home)]
    return _loaded[0]


def loaded_library() -> ctypes.CDLL:
    """Like `library`, but skips reading the environment variables, which would slow each call."""
    return _loaded[0] if _loaded else library()


def compiler_lack() -> str | None:
    """Returns why this process cannot load the native library, or None if it can."""
    try:
        library()
    except Unavailable as error:
        return str(error)
    return None


@cache
def _load(compiler: str, cache_home: str) -> ctypes.CDLL:
    folder = Path(os.path.expanduser(cache_home), "alf_ddp")
    is_x86 = platform.machine() == "x86_64"
    target = ["-march=native", "-mprefer-vector-width=512"] if is_x86 else ["-mcpu=native"]
    command = [*shlex.split(compiler), *_FLAGS, *target]
    # The predefined macros identify the compiler and the CPU's features. With them in the key,
    # different hosts can share one cache folder.
    macros = sorted(_compile([*command, "-dM", "-E", "-xc", os.devnull]).splitlines())
    command += ["-fopenmp-simd", "-pthread", "-shared", "-fPIC"]
    sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]"))]
    key = hashlib.sha256(repr((command, macros, sources, platform.libc_ver())).encode()).hexdigest()
    stem = f"kernels-{key[:24]}"
    loaded = _load_whole(folder, stem) or _build(command, folder, stem)
    address, number = ctypes.c_void_p, ctypes.c_int64
    loaded.run.argtypes = address, number, number, number, address
    loaded.work_for_threads.argtypes = address, number
    loaded.run.restype = loaded.work_for_threads.restype = number
    return loaded


def _file_name(stem: str, library_file: Path) -> str:
    """Returns a name with a checksum, because loading a truncated library kills the process."""
    return f"{stem}-{zlib.crc32(library_file.read_bytes()):08x}.so"


def _load_whole(folder: Path, stem: str) -> ctypes.CDLL | None:
    for path in folder.glob(f"{stem}-*.so"):
        with suppress(OSError):
            if path.name == _file_name(stem, path):
                return ctypes.CDLL(str(path))
    return None


def _build(command: list[str], cache_folder: Path, stem: str) -> ctypes.CDLL:
    try:
        cache_folder.mkdir(parents=True, exist_ok=True)
        folder, is_kept = tempfile.TemporaryDirectory(dir=cache_folder), True
    except OSError:  # as in a container whose home is read-only
        folder, is_kept = tempfile.TemporaryDirectory(), False
    with folder as name:
        built = Path(name, f"{stem}.so")
        _compile([*command, str(_SOURCES / "kernels.c"), "-o", str(built), "-lm"])
        try:
            with built.open("rb") as file:
                os.fsync(file.fileno())
            if is_kept:
                built = built.replace(cache_folder / _file_name(stem, built))
            return ctypes.CDLL(str(built))
        except OSError as error:
            raise Unavailable(f"the native kernels cannot be loaded ({error})") from error


def _compile(command: list[str]) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(
            f"the C compiler {command[0]!r} cannot be run (install gcc or clang, or set CC)"
        ) from error
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if "error" in line]
        raise Unavailable(f"the C compiler {command[0]!r} failed ({' '.join(lines[:1])[:200]})")
    return done.stdout
