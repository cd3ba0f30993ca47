"""Takes steps under protection, each in a rank of its own, with no torch in the way.

Its input lists Python sources. It prints how each went: "done", "refused" or an error's name.
A step that starts with "!" is another process's, and is not protected.
"""

import errno
import json
import os
import signal
import sys
import time
from multiprocessing import Pipe

from shardcheck import protection
from shardcheck.protection import inside

PRELUDE = """
import ctypes, os, shutil, socket, subprocess, sys, tempfile, time
from pathlib import Path
def sh(command): subprocess.run(command, shell=True, check=True)
"""


def take(step, settings, results):
    os.setpgid(0, 0)
    if not step.startswith("!"):
        folder, environment = os.getcwd(), dict(os.environ, RANK="0", MASTER_PORT="1")
        protection.enter(settings, environment)
        os.environ.update(environment)
        os.chdir(folder)
        inside.start()
    names = {}
    try:
        exec(PRELUDE + step.removeprefix("!"), names)
        results.send(names.get("result", "done"))
    except Exception as error:
        results.send(errno.errorcode.get(getattr(error, "errno", None), repr(error)))


def fork_server(requests):
    while request := requests.recv():
        if not (pid := os.fork()):
            try:
                take(*request, requests)
            finally:
                os._exit(0)
        requests.recv()
        os.kill(pid, signal.SIGKILL)
        os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        requests.send(None)
    os._exit(0)


def main(steps):
    ours, theirs = Pipe()
    if not os.fork():
        ours.close()
        fork_server(theirs)
    outcomes = []
    with protection.protected([], allows_writes=False) as run:
        for step in steps:
            if step == "be killed":
                os.kill(os.getpid(), signal.SIGKILL)
            before, deadline = len(run.refused()), time.monotonic() + 60
            ours.send((step, run.settings.encode()))
            while not ours.poll(0.002) and len(run.refused()) == before:
                assert time.monotonic() < deadline, f"it hangs: {step}"
            outcomes.append("refused" if len(run.refused()) > before else ours.recv())
            ours.send("end it")
            while ours.recv() is not None:
                pass
    ours.send(None)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(json.load(sys.stdin))
