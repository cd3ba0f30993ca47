"""Which of a rank's other threads might issue a collective. While one might, a wait can end."""

import sys
import threading

from shardcheck.compat import python, tensors

_NEVER_COMMUNICATE = ("multiprocessing.", "tqdm.", "torch.utils.data.", "torch._inductor.")


def busy_threads() -> list[threading.Thread]:
    return list(filter(_may_communicate, threading.enumerate()))


def _may_communicate(thread: threading.Thread) -> bool:
    if thread is threading.current_thread() or python.is_foreign(thread):
        return False
    if thread is threading.main_thread() and tensors.in_backward():
        return False  # We are autograd's thread, and it waits for us.
    frame = sys._current_frames().get(thread.ident or 0)
    if frame and python.is_idle_executor(frame):
        return False
    return not python.thread_module(thread).startswith(_NEVER_COMMUNICATE)
