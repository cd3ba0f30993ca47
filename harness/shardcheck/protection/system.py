"""The system calls for which Python 3.10 has no function."""

import ctypes
import os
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
