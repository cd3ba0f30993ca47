"""The standard library's private names. `multiprocessing` uses most of them for the same ends."""

import _thread
import atexit
import os
import runpy
import subprocess
import threading
import weakref
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any


def interpreter_flags() -> list[str]:
    """The options, such as `-O` and `-X dev`, that give another interpreter this one's ways."""
    return list(subprocess._args_from_interpreter_flags())  # type: ignore[attr-defined]


def forget_exit_handlers() -> None:
    """Drops the exit handlers in a forked child, as they would remove what the parent needs."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False


def run_exit_handlers() -> None:
    """Runs the exit handlers of a process that ends by `os._exit`, as a fork must."""
    atexit._run_exitfuncs()


def run_module_as_main(name: str) -> None:
    """Runs a module as `python -m` does.

    The public function takes `__main__` away again when it returns.
    """
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def join_threads() -> None:
    """What the interpreter does first as it exits. Executors learn here that they should end."""
    threading._shutdown()  # type: ignore[attr-defined]


def start_unlisted_thread(function: Callable[[], object]) -> int:
    """One that a test which counts or joins `threading.enumerate()` does not meet."""
    return _thread.start_new_thread(function, ())


def is_foreign(thread: threading.Thread) -> bool:
    """Whether C++ started it. Python lists such a thread for ever."""
    return isinstance(thread, threading._DummyThread)


def thread_module(thread: threading.Thread) -> str:
    """The module whose code the thread was started on."""
    return getattr(getattr(thread, "_target", None) or type(thread), "__module__", None) or ""


def is_idle_executor(innermost: FrameType) -> bool:
    """Whether this is the frame in which a thread pool's worker waits for work."""
    return innermost.f_code.co_name == "_worker" and "futures" in innermost.f_code.co_filename


def path_with_our_site(environment: Mapping[str, str]) -> str:
    """The PYTHONPATH with which a new interpreter runs our `sitecustomize` before its program."""
    site = os.path.join(os.path.dirname(__file__), "site")
    others = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path != site]
    return os.pathsep.join([site, *others] if others != [""] else [site])
