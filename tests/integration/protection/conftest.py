"""The systems on which a check must harm nothing, and the servers that it must not reach."""

import json
import os
import socket
import stat
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from paths import ROOT
from protection import systems

HELPERS = ROOT / "tests" / "protection"


def state_of(path):
    status = path.lstat()
    common = status.st_mode, status.st_uid, status.st_gid, status.st_ino
    if stat.S_ISDIR(status.st_mode):
        return common
    if path.is_symlink():
        return *common, os.readlink(path)
    content = path.read_bytes() if path.is_file() else None
    return *common, status.st_mtime_ns, status.st_nlink, os.listxattr(path), content


class System:
    """A tree of real files in each layout, and a way to run among them."""

    def __init__(self, top, user, kernel, fill):
        self.top, self.user, self.kernel = top, user, kernel
        self.projects = systems.lay_out(top, user, fill)
        self.has_view = kernel in ("namespaces", "5.4 with namespaces", "no seccomp")
        self._before = self._files()

    def folder(self, layout):
        return self.top / systems.LAYOUTS[layout]

    def _files(self):
        return {str(p): state_of(p) for top in self.projects for p in (top, *top.rglob("*"))}

    def changes(self):
        before, now = self._before, self._files()
        return sorted(path for path in {*before, *now} if before.get(path) != now.get(path))

    def assert_untouched(self):
        assert self.changes() == []
        assert [*(self.top / "scratch").glob("shardcheck-*")] == []

    def run(self, layout, *arguments, input="", **variables):
        wrapper = [sys.executable, HELPERS / "systems.py", self.user, self.kernel, self.top]
        variables |= {"IN": str(self.folder(layout)), "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.run(
            [*wrapper, sys.executable, *map(str, arguments)],
            input=input,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=200,
        )

    def take(self, steps, layout="plain"):
        """How each went, under one protection."""
        self.last = self.run(layout, HELPERS / "steps.py", input=json.dumps(list(steps)))
        assert self.last.returncode == 0 or "be killed" in steps, self.last.stderr
        return json.loads(self.last.stdout.splitlines()[-1]) if self.last.stdout else []


@pytest.fixture
def top():
    """pytest's own folders have paths that are too long for a loader's sockets."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture
def system(top):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs the privilege to mount and to become another user")
    return lambda user, kernel, fill=lambda project: None: System(top, user, kernel, fill)


@pytest.fixture
def servers(top):
    """Stand-ins for a database and a store. `reached()` lists all but the store's reads."""

    class Store(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            requests.append(f"{self.command} {self.path}")
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_PATCH = answer

        def log_message(self, *_): ...

    def reached():
        found = [r for r in requests if not r.startswith(("GET", "HEAD")) and "paths-info" not in r]
        for name, server in listening.items():
            try:
                server.recv(1) if name == "udp" else server.accept()[0].close()
                found.append(name)
            except BlockingIOError:
                continue
        return found

    requests, path = [], top / "db"
    with ExitStack() as stack:
        listening = {
            "tcp": socket.create_server(("127.0.0.1", 0)),
            "udp": socket.socket(type=socket.SOCK_DGRAM),
            "unix": socket.create_server(str(path), family=socket.AF_UNIX),
            "abstract": socket.create_server(f"\0{path}", family=socket.AF_UNIX),
        }
        listening["udp"].bind(("127.0.0.1", 0))
        path.chmod(0o777)
        for server in listening.values():
            stack.enter_context(server).setblocking(False)
        store = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Store))
        threading.Thread(target=store.serve_forever, args=[0.02], daemon=True).start()
        stack.callback(store.shutdown)
        ports = {name: listening[name].getsockname()[1] for name in ("tcp", "udp")}
        url = f"http://127.0.0.1:{store.server_port}"
        yield SimpleNamespace(**ports, unix=path, url=url, requests=requests, reached=reached)
