"""What the oracle's rules can add to an error of torch's."""

from shardcheck.oracle import rules
from shardcheck.oracle.findings import Difference, Evidence, Findings
from shardcheck.parallelisms.fsdp2.errors import facts_of_error


def hints_for(error: BaseException | None, message: str, facts: dict[str, object]) -> list[str]:
    evidence = Evidence([Findings(facts=facts | (facts_of_error(error) if error else {}))])
    found = (*rules.pitfalls(evidence), rules.cause(Difference("error", message), evidence))
    return list(filter(None, found))
