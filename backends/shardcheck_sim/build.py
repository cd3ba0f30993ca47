"""Compiles the device against the installed torch, once for each torch build and Python."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
from filelock import FileLock

from shardcheck import Unavailable

SOURCES = Path(__file__).parent / "csrc"


def library() -> Path:
    """The built library. Of several processes that start at once, one builds and the rest wait."""
    cache = os.environ.get("SHARDCHECK_CACHE") or _default_cache()
    path = Path(cache, f"sim-torch{torch.__version__}-{_fingerprint()}.so")
    if path.exists():
        return path
    command = _command()
    try:
        locked = FileLock(path.with_suffix(".lock")).acquire()
    except OSError as error:
        raise Unavailable(f"{error}; set SHARDCHECK_CACHE to a writable folder") from None
    with locked:
        if not path.exists():
            _compile(command, path)
    return path


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardcheck")


def _fingerprint() -> str:
    build = (torch.version.git_version, torch.__config__.show(), sys.implementation.cache_tag)
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    flags = os.environ.get("SHARDCHECK_CXXFLAGS")
    return hashlib.sha256(repr((build, torch.__file__, sources, flags)).encode()).hexdigest()[:16]


def _command() -> list[str]:
    compiler = shlex.split(os.environ.get("CXX", ""))
    compiler = compiler or [next(filter(shutil.which, ("g++", "clang++", "c++")), "g++")]
    if not shutil.which(compiler[0]):
        raise Unavailable(
            f"it is built on first use, and the C++ compiler {compiler[0]} was not found; "
            "install g++ or clang++, or set CXX"
        )
    homes = Path(torch.__file__).parent, Path(sys.prefix)  # conda uses the latter.
    return [
        *compiler,
        *("-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall"),
        *shlex.split(os.environ.get("SHARDCHECK_CXXFLAGS", "")),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(
            f"-isystem{home}/include{sub}"
            for home in homes
            for sub in ("", "/torch/csrc/api/include")
        ),
        *(f"-iquote{SOURCES}", "-x", "c++", "-"),
        *(f"-L{home}/lib" for home in homes),
        *("-lc10", "-ltorch_cpu"),
        *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),
    ]


def _compile(command: list[str], path: Path) -> None:
    draft, began = path.with_suffix(".draft"), time.monotonic()
    print(f"building the simulated device for torch {torch.__version__}, once (about 30 s)")
    with subprocess.Popen(
        [*command, "-o", str(draft)], stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as compiler:
        # One translation unit, because torch's headers take most of the time.
        parts = sorted(SOURCES.glob("*.cpp"))
        source: str | None = "".join(f'#include "{part.name}"\n' for part in parts)
        while True:
            try:
                errors = compiler.communicate(source, timeout=10)[1]
                break
            except subprocess.TimeoutExpired:
                source = None
                print(f"still building, {time.monotonic() - began:.0f} s")
    if compiler.returncode:
        log = path.with_suffix(".log")
        log.write_text(errors)
        cause = next((line for line in errors.splitlines() if "error" in line), errors[-300:])
        raise Unavailable(f"{command[0]} could not build it: {cause} (all of it is in {log})")
    draft.replace(path)
    print(f"built in {time.monotonic() - began:.0f} s")
