"""Settings of a rank's process, whether it runs tests or a script."""

import faulthandler
import os
import signal
from contextlib import suppress
from typing import NoReturn

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason

exit_now = os._exit


def prepare(stacks: int) -> None:
    _leave_a_stack_on_exit(stacks)
    with suppress(AttributeError, OSError):
        # Otherwise gloo's threads preempt each other, and a collective takes three times as long.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _leave_a_stack_on_exit(stacks: int) -> None:
    """Writes a stack at `os._exit` and SIGTERM, so that the verdict can name a line."""
    pid = os.getpid()

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == pid:
            faulthandler.dump_traceback(stacks)
        exit_now(status)

    patches.replace(Reason.EXIT, os, "_exit", exit_with_stack)
    faulthandler.register(signal.SIGTERM, stacks, chain=True)

    def disown() -> None:
        """A worker's end is not the rank's."""
        faulthandler.unregister(signal.SIGTERM)
        faulthandler.disable()

    os.register_at_fork(after_in_child=disown)
