"""What the oracle's rules can add to an error of torch's."""

from typing import Any

from shardcheck.oracle import rules
from shardcheck.oracle.findings import Difference, Evidence, Findings
from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.parallelisms.fsdp2.errors import facts_of_error


def hints_for(error: BaseException | None, message: str, facts: dict[Fact, Any]) -> list[str]:
    evidence = Evidence([Findings(facts=facts | (facts_of_error(error) if error else {}))])
    found = (*rules.pitfalls(evidence), rules.cause(Difference(Kind.ERROR, message), evidence))
    return list(filter(None, found))
