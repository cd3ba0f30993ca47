"""A check must not replace a checkpoint in a bucket or on a hub."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

SCRIPT = """
    import sys, urllib.request, torch
    def request(method, path):
        url = f"http://127.0.0.1:{sys.argv[1]}{path}"
        if sys.argv[2] == "httpx":
            __import__("httpx2").request(method, url, trust_env=False)
        else:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            opener.open(urllib.request.Request(url, method=method))
    request("GET", "/data"), request("POST", "/paths-info")
    request(*sys.argv[3:])
    """


@pytest.fixture
def store():
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            server.methods.append(f"{self.command} {self.path}")
            self.send_response(200)
            self.end_headers()

        do_GET = do_POST = do_PUT = answer

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.methods = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "upload", ["urllib PUT /bucket/model.pt", "httpx POST /api/models/me/mine/commit/main"]
)
def test_a_script_may_read_and_is_stopped_before_it_uploads(project, store, upload):
    project.write("t.py", SCRIPT)
    script = "t.py", store.server_port, *upload.split()

    run = project.command("compare", "--backend=cpu", *script)

    run.assert_says(2, r"stopped before it uploaded \(P.* at .*\). .*--allow-writes")
    assert set(store.methods) == {"GET /data", "POST /paths-info"}


def test_allow_writes_lets_it_upload(project, store):
    project.write("t.py", SCRIPT)

    project.command("dry-run", "--allow-writes", "t.py", store.server_port, "urllib", "PUT", "/a")

    assert "PUT /a" in store.methods
