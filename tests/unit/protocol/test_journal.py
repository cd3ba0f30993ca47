from shardcheck.protocol.journal import Call, Issued, Resumed, Waiting, decode, encode


def test_events_are_read_back_as_they_were_written():
    call = Call("all_reduce", "0", [0, 1], "float32", [[2, 3]], "SUM", where="a\nb.py:1")
    events = [Issued(0, call), Waiting(0, 1), Resumed(0)]

    assert decode(b"".join(map(encode, events)).decode()) == events
    assert str(call) == "all_reduce(float32[2, 3], SUM)"
