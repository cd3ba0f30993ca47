"""A script reaches its own job and may download. No server gets anything else."""

import subprocess

import pytest

CLIENT = r"""
#include <arpa/inet.h>
#include <stdlib.h>
#include <unistd.h>
int main(int count, char **words) {
    struct sockaddr_in to = {AF_INET, htons(atoi(words[1])), {htonl(INADDR_LOOPBACK)}};
    struct iovec text = {"DELETE", 6};
    struct msghdr message = {&to, sizeof to, &text, 1};
    char way = words[2][0];
    int out = socket(AF_INET, way == 't' || way == 'f' ? SOCK_STREAM : SOCK_DGRAM, 0);
    if (way == 'm') return sendmsg(out, &message, 0) < 0;
    if (way == 's') return sendto(out, "DELETE", 6, 0, (void *)&to, sizeof to) < 0;
    if (way == 'f') return sendto(out, "DELETE", 6, MSG_FASTOPEN, (void *)&to, sizeof to) < 0;
    return connect(out, (void *)&to, sizeof to) || write(out, "DELETE", 6) < 0;
}
"""
IMPORTS = "import asyncio, http.client, urllib.request; os.environ['no_proxy'] = '*'\n"
AIOHTTP = """import aiohttp
async def ask():
    async with aiohttp.ClientSession() as session:
        await session.get('{url}/aiohttp')
        await session.%s('{url}/batch/storage/v1')
asyncio.run(ask())"""
IN_PYTHON = [
    "socket.create_connection(('localhost', {tcp})).send(b'DELETE')",
    "asyncio.run(asyncio.open_connection('127.0.0.1', {tcp}))",
    "socket.socket(type=socket.SOCK_DGRAM).sendto(b'loss:1', ('127.0.0.1', {udp}))",
    "socket.socket(socket.AF_UNIX).connect('{unix}')",
    "socket.socket(socket.AF_UNIX).connect('\\0{unix}')",
    "os.symlink('{unix}', link := tempfile.mktemp()); socket.socket(socket.AF_UNIX).connect(link)",
    "try: urllib.request.urlopen('{url}/query', b'UPDATE')\nexcept BaseException: pass",
    "c = http.client.HTTPConnection('{url}'[7:]); c.request('GET', '/'); c.getresponse().read(); c.request('DELETE', '/')",
    "import requests; s = requests.Session(); s.get('{url}'); s.post('{url}/api/buckets/me/mine/batch')",
    "import httpx2; httpx2.post('{url}/api/models/me/mine/super-squash/main')",
    "import httpx2; asyncio.run(httpx2.AsyncClient().put('{url}/bucket/model.pt'))",
    "import httpx2; httpx2.post('{url}/api/models/me/paths-info/commit/main')",
    AIOHTTP % "post",
    AIOHTTP % "ws_connect",
    "subprocess.run([sys.executable, '-c', 'import urllib.request as u; u.urlopen(\"{url}\", b\"\")'])",
]
ELSEWHERE = [
    *(f"sh('../client {{tcp}} {way}')" for way in ("tcp", "fast-open")),
    *(f"sh('../client {{udp}} {way}')" for way in ("udp", "sendto", "message")),
    "subprocess.run(['bash', '-c', 'echo DELETE > /dev/tcp/127.0.0.1/{tcp}'], env={{}})",
    "s = socket.socket(socket.AF_UNIX); ctypes.CDLL(None).connect(s.fileno(), b'\\1\\0{unix}', 110)",
]
ALLOWED = [
    "urllib.request.urlopen('{url}/urllib')",
    "import requests; requests.head('{url}/requests')",
    "import httpx2; httpx2.post('{url}/api/datasets/me/mine/paths-info/main')",
    "import httpx2; asyncio.run(httpx2.AsyncClient().get('{url}/httpx'))",
    AIOHTTP % "get",
    "subprocess.run([sys.executable, '-c', 'import urllib.request as u; u.urlopen(\"{url}/child\")'], check=True)",
    "own = socket.create_server(('', 0)); socket.create_connection(('localhost', own.getsockname()[1]))",
    "own = socket.create_server(('127.0.0.1', 0)); sh('../client %d tcp' % own.getsockname()[1])",
    "own = socket.create_server(('127.0.0.1', 0)); http.client.HTTPConnection(*own.getsockname()).request('POST', '/')",
    "import multiprocessing; multiprocessing.Manager().list().append(1)",
    "own = socket.create_server('own', family=socket.AF_UNIX); socket.socket(socket.AF_UNIX).connect('own')",
    "(free := socket.socket()).bind(('127.0.0.1', 0)); assert socket.socket().connect_ex(free.getsockname())",
]


@pytest.mark.parametrize(
    ("user", "kernel"),
    [
        ("root", "namespaces"),
        ("root", "5.4"),
        ("container's root", "runtime"),
        ("user", "namespaces"),
        ("user", "no namespaces"),
        ("user", "no seccomp"),
    ],
)
def test_only_downloads_and_the_jobs_own_connections_go_through(system, servers, user, kernel):
    system = system(user, kernel)
    compiler = ["cc", "-x", "c", "-", "-o", system.top / "client"]
    subprocess.run(compiler, input=CLIENT, text=True, check=True)
    is_unseen = kernel == "no seccomp"
    expected = dict.fromkeys(IN_PYTHON + ([] if is_unseen else ELSEWHERE), "refused")
    expected |= dict.fromkeys(ALLOWED, "done")

    outcomes = system.take(IMPORTS + step.format(**vars(servers)) for step in expected)

    assert dict(zip(expected, outcomes, strict=True)) == expected
    assert servers.reached() == []
    downloads = {"GET /urllib", "HEAD /requests", "GET /httpx", "GET /aiohttp", "GET /child"}
    assert downloads <= set(servers.requests)
    assert ("only Python's connections are checked" in system.last.stderr) == is_unseen
    system.assert_untouched()


def test_each_of_those_clients_does_reach_its_server_when_it_is_not_protected(system, servers):
    system = system("root", "namespaces")
    compiler = ["cc", "-x", "c", "-", "-o", system.top / "client"]
    subprocess.run(compiler, input=CLIENT, text=True, check=True)

    for step in ELSEWHERE:
        system.take([f"!{step.format(**vars(servers))}"])

        assert servers.reached(), step


def test_a_script_may_ask_for_its_own_address_and_cannot_send_on_that_socket(system):
    """In a network namespace of the test's own, where that address leads nowhere."""
    alone = (
        "assert not ctypes.CDLL(None).unshare(0x40000000); import fcntl, struct; s = socket.socket()\n"
        "fcntl.ioctl(s, 0x8914, struct.pack('16sH22x', b'lo', 1))\n"  # Bring the loopback up.
        "fcntl.ioctl(s, 0x8916, struct.pack('16sH2x4s16x', b'lo:1', 2, bytes([192, 0, 2, 1])))\n"
        "(s := socket.socket(type=socket.SOCK_DGRAM)).connect(('192.0.2.2', 9))\n"
    )
    steps = ["assert s.getsockname()[1]", "s.send(b'loss:1')", "os.write(s.fileno(), b'loss:1')"]

    outcomes = system("root", "namespaces").take(alone + step for step in steps)

    assert outcomes == ["done", "refused", "EPIPE"]
