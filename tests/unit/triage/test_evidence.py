from itertools import permutations

import pytest

from shardcheck.protocol.triage import Finding
from shardcheck.triage.report import TriageEvidence


def reported_rank(findings, failure=""):
    evidence = TriageEvidence()
    for rank, finding in findings:
        evidence.take(rank, finding)
    return evidence.first(failure)[0]


@pytest.mark.parametrize("arrivals", [*permutations(range(3))], ids=str)
def test_the_lowest_of_the_ranks_that_found_a_fault_is_reported(arrivals):
    assert reported_rank((rank, Finding("aten.silu", "is wrong")) for rank in arrivals) == 0


def test_a_finding_that_was_shrunk_comes_before_one_that_was_cut_short():
    shrunk = Finding("aten.silu", "is wrong", shrunk="self=<float32 (1,)>")

    assert reported_rank([(0, Finding("aten.silu", "is wrong")), (1, shrunk)]) == 1


def test_an_operator_comes_before_the_collective_that_it_broke_on_another_rank():
    broken = Finding("c10d.all_reduce", "raises", error="RuntimeError: connection closed")

    findings = [(0, broken), (1, Finding("aten.silu", "is wrong"))]

    assert reported_rank(findings, failure="connection closed") == 1
