from shardcheck.protocol.children import DeviceFault, ExitCodeRead, Joined, Started
from shardcheck.protocol.journal import Call, Issued, encode
from shardcheck.protocol.messages import Report
from shardcheck.verdict.children import Children
from shardcheck.verdict.judge import Verdict


def verdict_of(children):
    return children.judge(Verdict("passed"), is_stuck=False)[0]


def test_a_mismatch_among_a_tests_processes_fails_it():
    children = Children()
    for rank, op in enumerate(("barrier", "broadcast")):
        children.take(10 + rank, Started(rank, True))
        children.take(10 + rank, Joined("store", rank, 2))
        children.take_event(
            10 + rank, encode(Issued(0, Call(op, "0", [0, 1], contract=op))).decode()
        )

    assert "different collectives: barrier and broadcast" in verdict_of(children).message


def test_a_failed_assertion_counts_unless_the_test_read_the_exit_code():
    children = Children()
    children.take(10, Started(None, True))
    children.take(10, Report("failed", "AssertionError: no", "t.py:3"))
    children.ended(10)

    assert "never reads the exit code" in verdict_of(children).text
    children.take(1, ExitCodeRead(10))
    assert verdict_of(children).outcome == "passed"


def test_a_fault_of_the_device_fails_a_test_that_passed():
    children = Children()
    children.take(10, Started(1, True))
    children.take(10, DeviceFault("Race: two writes\n  here"))

    assert verdict_of(children).text == "rank 1 failed: Race: two writes\n  here"
