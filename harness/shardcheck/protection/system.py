"""The system calls for which Python 3.10 has no function, and helper processes."""

import ctypes
import json
import os
import sys
from collections.abc import Callable
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: Any) -> int:
    given = [
        os.fsencode(each)
        if isinstance(each, str)
        else ctypes.c_long(each)
        if isinstance(each, int)
        else each
        for each in arguments
    ]
    if (result := getattr(_libc, function)(*given)) < 0:
        raise OSError(number := ctypes.get_errno(), f"{function}: {os.strerror(number)}")
    return int(result)


def python_calling(function: Callable[..., object], *arguments: object) -> list[str]:
    """A command line that calls it in a fresh interpreter, which writes no file as it imports."""
    module = function.__module__
    program = (
        "import json, sys; sys.path[:], arguments = json.loads(sys.argv[1]); "
        f"import {module}; {module}.{function.__name__}(*arguments)"
    )
    return [sys.executable, "-B", "-c", program, json.dumps([sys.path, arguments])]
