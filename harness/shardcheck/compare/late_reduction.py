"""For an optimizer that reduces gradients inside its own step, as a hand-written ZeRO does.

Each rank then enters the step with the gradient of its own batch. The mean of those is compared
with the reference's gradient, and the update shows whether the optimizer really reduced them.
"""

from shardcheck.compare.record import CompareRecord
from shardcheck.oracle.kinds import Kind
from shardcheck.protocol.compare import RANKS
from shardcheck.scripts.store import Store


def load_step(store: Store, number: int) -> dict[int, CompareRecord]:
    """Loads each rank's record of a step.

    If the optimizer reduces the gradients in its own step, they are averaged here.
    """
    ranks: dict[int, CompareRecord] = store.load(f"{RANKS}{number}")
    caveats = (caveat.kind for record in ranks.values() for caveat in record.caveats)
    if Kind.REDUCED_IN_THE_STEP not in caveats:
        return ranks
    for name in next(iter(ranks.values())).gradients:
        parts = [part for record in ranks.values() for part in record.gradients.get(name, ())]
        values = [part["values"] for part in parts if part["values"] is not None]
        is_replicated = all(part["bounds"] == parts[0]["bounds"] for part in parts)
        if is_replicated and len(values) == len(ranks):
            mean = sum((each.double() for each in values[1:]), values[0].double()) / len(values)
            kept = store.keep(mean.to(values[0].dtype))
            for part in parts:
                part["values"] = kept
    return ranks
