"""Turn `faulthandler`'s dumps into short tracebacks."""

import linecache
import os
import re
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from traceback import TracebackException

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_LIBRARY = re.compile(r"/(site-packages|dist-packages|lib/python[\d.]+)/(?!.*shardcheck_suites)")
_HARNESS = f"{Path(__file__).parents[1]}{os.sep}"
_OURS = "(adoption|compare|dry_run|protection|resume|scripts|watch|rank|launch|compat|"
_OURS += "translation|world/(?!world))"
_RUNNER = re.compile(
    rf"^<|/runpy.py$|/multiprocessing/(spawn|process|popen_fork|pool).py$|-packages/(_pytest|pluggy)/|^{re.escape(_HARNESS)}{_OURS}"
)


@dataclass(frozen=True)
class Frame:
    """One line of a stack."""

    path: str
    line: int
    function: str

    @property
    def where(self) -> str:
        return short_path(f"{self.path}:{self.line}")


def is_harness(path: str) -> bool:
    return path.startswith(_HARNESS)


def is_runner(path: str) -> bool:
    """Whether it is code that only calls the user's."""
    return bool(_RUNNER.search(path))


def short_path(where: str) -> str:
    return where.removeprefix(os.getcwd() + os.sep)


def parse(dump: str) -> tuple[tuple[Frame, ...], ...]:
    """Parses each thread's frames, outermost first and without pytest's, the main thread first."""
    threads = []
    for block in re.split(r"^(?:Current thread|Thread) 0x.*$", dump, flags=re.MULTILINE)[:0:-1]:
        frames = [Frame(path, int(line), name) for path, line, name in _FRAME.findall(block)]
        threads.append(tuple(frame for frame in frames[::-1] if not is_runner(frame.path)))
    return tuple(filter(None, threads))


def innermost(dump: str) -> str:
    """Returns the line of the user's own code at which the main thread is."""
    return own_line(next(iter(parse(dump)), ()))


def own_line(frames: Sequence[Frame]) -> str:
    return (_own_frames(frames) or frames)[-1].where if frames else ""


def _own_frames(frames: Sequence[Frame]) -> list[Frame]:
    own = [f for f in frames if not _LIBRARY.search(f.path) and not is_harness(f.path)]
    return [frame for frame in own if not frame.path.startswith("<")]


def running_line() -> str:
    """The user's own line on this thread, or else on the main one. Empty if neither has one."""
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = [*traceback.extract_stack(main), *traceback.extract_stack()]
    return own_line(_own_frames([Frame(f.filename, f.lineno or 0, f.name) for f in stack]))


def describe(error: TracebackException) -> tuple[str, str, str]:
    """Returns an error's message, the user's line, and its traceback without our own frames."""
    error.stack[:] = [frame for frame in error.stack if not is_runner(frame.filename)]
    frames = [Frame(frame.filename, frame.lineno or 0, frame.name) for frame in error.stack]
    lines = [line for line in error.format_exception_only() if not line.startswith(" ")]
    return lines[0].strip(), own_line(frames), "".join(error.format()).rstrip()


def render(dump: str) -> list[str]:
    lines = []
    for number, frames in enumerate(parse(dump)):
        lines += ["  and in another thread:"] if number else []
        for frame in frames:
            lines.append(f"  {frame.where}: in {frame.function}")
            if source := linecache.getline(frame.path, frame.line).strip():
                lines.append(f"      {source}")
    return lines
