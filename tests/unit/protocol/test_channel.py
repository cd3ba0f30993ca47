import socket

import pytest

from shardcheck.protocol.channel import Channel
from shardcheck.protocol.messages import Kill, Report, ToChildren


@pytest.fixture
def ends():
    with (pair := socket.socketpair())[0], pair[1]:
        yield tuple(map(Channel, pair))


def test_nested_messages_arrive_whole_and_in_order(ends):
    sent = [ToChildren("job", [0, 2], Kill()), Report("failed", "two\nlines, é" * 5000)]
    for message in sent:
        ends[0].send(message)

    assert [ends[1].receive(), ends[1].receive()] == sent


def test_another_message_than_expected_or_a_closed_end_raises(ends):
    ends[0].send(Kill())
    ends[0].close()

    with pytest.raises(TypeError, match="expected the message Report"):
        ends[1].expect(Report)
    with pytest.raises(EOFError):
        ends[1].receive()
