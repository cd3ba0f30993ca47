"""pytest's log capture, with one lock for all loggers.

For each phase, pytest adds two handlers to every logger that does not propagate, and removes them.
torch has over fifty such loggers, so this is a fifth of a rank's work for an empty test.
"""

import logging
from typing import Any

import _pytest.logging

_LOCK = vars(logging)["_lock"]
_KNOWN_STATE = ("attached_loggers", "handler", "level", "orig_level")


def capture_logs_quickly() -> None:
    """A pytest that keeps other state captures in another way, and is left alone."""
    if getattr(_pytest.logging.catching_logs, "__slots__", None) == _KNOWN_STATE:
        vars(_pytest.logging)["catching_logs"] = _Capture


class _Capture:
    def __init__(self, handler: logging.Handler, level: int | None = None) -> None:
        self._handler, self._level = handler, level

    def __enter__(self) -> logging.Handler:
        root, handler = logging.getLogger(), self._handler
        with _LOCK:
            named: Any = root.manager.loggerDict.values()
            self._loggers = [root, *[log for log in named if not getattr(log, "propagate", True)]]
            for logger in self._loggers:
                if handler not in logger.handlers:
                    logger.handlers.append(handler)
        if self._level is not None:
            self._root_level = root.level
            handler.setLevel(self._level)
            root.setLevel(min(root.level, self._level))
        return handler

    def __exit__(self, *error: object) -> None:
        if self._level is not None:
            logging.getLogger().setLevel(self._root_level)
        with _LOCK:
            for logger in self._loggers:
                if self._handler in logger.handlers:  # The test may have cleared them.
                    logger.handlers.remove(self._handler)
