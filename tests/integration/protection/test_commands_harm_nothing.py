"""The commands give their verdict where people train, and stop a script at the line that would harm."""

import re

import pytest

SCRIPT = """\
import ctypes, os, shutil, socket, subprocess, sys, tempfile, threading, urllib.request
import torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
data = torch.randn(8, 2, 4, 8)[:, dist.get_rank()]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
optimizer, start = torch.optim.AdamW(model.parameters()), 0
if os.path.exists("out/last.pt"):
    weights, state, start = torch.load("out/last.pt")
    model.load_state_dict(weights), optimizer.load_state_dict(state)
def extra():
    exec(sys.argv[1], globals())
for step, batch in enumerate(torch.utils.data.DataLoader(data[start:], None, num_workers=1), start):
    model(batch).square().mean().backward()
    optimizer.step(), optimizer.zero_grad()
    if dist.get_rank() == 0:
        extra()
        os.makedirs("out", exist_ok=True)
        with tempfile.NamedTemporaryFile(delete=False) as file:
            torch.save([model.state_dict(), optimizer.state_dict(), step + 1], file.name)
        (shutil.move if "stacked" in os.getcwd() else os.replace)(file.name, "out/last.pt")
"""
OVERWRITES = "torch.save(model.state_dict(), 'best.pt')"


def fill(project):
    (project / "train.py").write_text(SCRIPT)
    (project / "best.pt").write_text("precious")


def check(system, command, extra, *options, layout="plain", **variables):
    arguments = (
        command,
        "--backend=cpu",
        "--results=/dev/null",
        "--timeout=60",
        *options,
        "train.py",
        extra,
    )
    run = system.run(layout, "-m", "shardcheck", *arguments, **variables)
    return run.returncode, run.stdout + run.stderr


@pytest.mark.parametrize(
    ("command", "user", "kernel", "layout", "extra"),
    [
        ("resume", "user", "namespaces", "secondary group", OVERWRITES),
        ("resume", "user", "namespaces", "no lower layer", ""),
        ("resume", "user", "5.4", "below 711", ""),
        ("compare", "user", "namespaces", "under root's", OVERWRITES),
        ("compare", "container's root", "namespaces", "with a volume", OVERWRITES),
        ("compare", "root", "no namespaces", "plain", ""),
    ],
)
def test_a_right_script_passes_and_leaves_nothing(system, command, user, kernel, layout, extra):
    system = system(user, kernel, fill)

    status, output = check(system, command, extra, layout=layout)

    assert status == 0 and "warning" not in output, output
    system.assert_untouched()


@pytest.mark.parametrize(
    ("kernel", "extra", "said"),
    [
        ("no namespaces", OVERWRITES, "changed .*/plain, with a comma/best.pt"),
        ("namespaces", "urllib.request.urlopen('{url}/a', b'')", r"uploaded \(POST 127.0.0.1/a"),
        ("namespaces", "dist.TCPStore('127.0.0.1', {tcp})", r"reached \S*127.0.0.1\]?:\d+"),
        (
            "5.4",
            "subprocess.run(['bash', '-c', ': > /dev/tcp/127.0.0.1/{tcp}'])",
            r"reached 127.0.0.1:\d+, in its child process bash",
        ),
    ],
)
def test_a_script_is_stopped_at_its_line(system, servers, kernel, extra, said):
    system = system("root", kernel, fill)

    status, output = check(system, "compare", extra.format(**vars(servers)), no_proxy="*")

    said = f"stopped before it {said}, at train.py:12.*--allow-writes"
    assert status == 2 and re.search(said, output), output
    assert servers.reached() == []
    system.assert_untouched()


def test_allow_writes_lets_it_send_and_change_and_keeps_what_it_only_moves(system, servers):
    system = system("root", "no namespaces", fill)
    extra = f"socket.create_connection(('127.0.0.1', {servers.tcp}))"
    extra += "; os.path.exists('best.pt') and os.rename('best.pt', 'second.pt')"

    status, output = check(system, "resume", extra, "--allow-writes")

    assert status == 0 and servers.reached() == ["tcp"], output
    assert (system.folder("plain") / "second.pt").read_text() == "precious"
    assert not (system.folder("plain") / "out").exists()


def test_with_no_means_of_protection_nothing_runs(system):
    system = system("root", "nothing", fill)

    status, output = check(system, "compare", OVERWRITES)

    assert status == 2 and re.search("no seccomp.*allows no user namespaces", output), output
    system.assert_untouched()


def test_a_full_temporary_folder_is_not_the_scripts_fault(system):
    system = system("user", "namespaces", fill)
    extra = "torch.save(torch.zeros(2**23), 'best.pt')"

    status, output = check(system, "compare", extra, ROOM_IN_TMPDIR="16M")

    assert status == 2 and re.search("no room left in .*scratch.*TMPDIR", output), output
    system.assert_untouched()
