"""The template and the ranks never run `atexit`, so what counts on it must go with the run."""

from contextlib import AbstractContextManager
from tempfile import TemporaryDirectory
from typing import Any

from shardcheck.patching import patched


def temporary_folders_in(scratch: str) -> AbstractContextManager[None]:
    """For imports: a module may keep a `TemporaryDirectory` for the life of its process."""
    original = TemporaryDirectory.__init__

    def make(
        self: Any, suffix: Any = None, prefix: Any = None, dir: Any = None, *rest: Any, **flags: Any
    ) -> None:
        original(self, suffix, prefix, dir or scratch, *rest, **flags)

    return patched(TemporaryDirectory, "__init__", make)
