"""A device-side assert. It fires after its kernel has returned, and every later call then fails."""

import re

_ERROR = "device-side assert triggered"
_PRINTED = re.compile(
    r"([^/\s]+:\d+): .*?block: \[[\d,]+\], thread: \[[\d,]+\] (Assertion .* failed)"
)
"""The kernel prints this. The error that Python gets has none of it."""


def is_device_assert(error: str) -> bool:
    return _ERROR in error


def text_in(output: str) -> str:
    """The assert's own text, with its place in the kernel's source. Empty if it is not there."""
    found = _PRINTED.search(output) if "Assertion" in output else None
    return f"{found[2]} ({found[1]})" if found else ""
