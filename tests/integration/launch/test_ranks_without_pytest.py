"""Messages, and ranks that are launched with no pytest."""

import dataclasses
import socket

import pytest

from shardcheck.protocol import messages
from shardcheck.protocol.channel import Channel

CONTROLLER = """
from contextlib import closing
from functools import partial
from shardcheck.launch.fork_server import LocalForkServer
from shardcheck.launch.pools import Placement, Pools
from shardcheck.launch.probes import Probes
from shardcheck.protocol.messages import RunTest
from shardcheck.verdict.judge import judge

with closing(LocalForkServer(["shardcheck.world.recorder"])) as server:
    cpu = Probes(server, ["cpu"], print).found()["cpu"]
    pool = Pools(partial(Placement.on, server), console=None).start("script", cpu, 2, 60, 3)
    print(judge(pool.run(RunTest(), timeout=60)).text)
"""
SCRIPT = """
import torch, torch.distributed as dist
from shardcheck.protocol.messages import Report
from shardcheck.rank.join import join
from shardcheck.world.recorder import CollectiveRecorder

def main(endpoints, spec, length):
    world, _ = join(spec, endpoints.folder)
    recorder = CollectiveRecorder(endpoints.journal, world.backend)
    endpoints.channel.send(Report("passed"))
    endpoints.channel.receive()
    dist.all_reduce(torch.ones(length + world.rank))
"""


def test_ranks_start_and_are_judged_where_pytest_cannot_be_imported(project):
    for name in ("pytest", "_pytest", "pluggy"):
        project.write(f"{name}.py", "raise SystemExit('pytest was imported')")
    project.write("controller.py", CONTROLLER)
    project.write("script.py", SCRIPT)

    run = project.finish(project.start("controller"))

    assert run.output.startswith("ranks entered all_reduce with arguments that do"), run.output
    assert (
        f"all_reduce(float32[4], SUM)  at {project.line('all_reduce', 'script.py')}" in run.output
    )
    project.assert_nothing_is_left()


@pytest.fixture
def channels():
    one, other = socket.socketpair()
    with one, other:
        yield Channel(one), Channel(other)


def test_nested_messages_arrive_as_their_classes(channels):
    report = messages.Report(
        "failed", "é\n\udcff", snapshots=[messages.InlineSnapshot("t.py", 1, "", "")]
    )
    test = messages.SetUp(messages.Address("t.py", "test"), None, 1, 2.0, 4)
    sent = [messages.FromChild("job", 1, report), messages.ToChildren("job", [0], test)]

    for message in sent:
        channels[0].send(message)

    assert [channels[1].receive() for _ in sent] == sent


def test_a_users_own_values_cross_as_text(channels):
    report = dataclasses.make_dataclass("Report", ["x"])(1)  # Not ours, whatever its name.

    channels[0].send(messages.Report("passed", pytest_report={"mine": report, (1, 2): 3}))

    assert channels[1].expect(messages.Report).pytest_report == {"mine": "Report(x=1)"}


def test_a_message_of_another_kind_is_an_error(channels):
    channels[0].send(messages.Poll())

    with pytest.raises(TypeError, match=r"expected the message Hello, and got Poll\(\)"):
        channels[1].expect(messages.Hello)
