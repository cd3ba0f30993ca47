"""`torch.distributed.pipelining`, where `shard` returns a schedule or its stages."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from shardcheck.compat import patches, pipelining
from shardcheck.compat.patches import Reason
from shardcheck.compat.tensors import tree_leaves
from shardcheck.oracle.kinds import Fact
from shardcheck.parallelisms.parallelism import Facts, Parallelism, ShardedModel


def stages_in(returned: Any) -> list[Any]:
    """Finds the pipeline stages in what `shard` returned, also in containers and in attributes."""
    leaves = tree_leaves(returned)
    leaves += tree_leaves([getattr(leaf, "__dict__", None) for leaf in leaves])
    found = (stage for leaf in leaves for stage in pipelining.stages_of(leaf))
    return list(dict.fromkeys(found))


class Pipeline(Parallelism):
    """Checks a pipeline, in which each rank runs its stages' modules on microbatches."""

    def __init__(self, subject: ShardedModel) -> None:
        super().__init__(subject)
        self._stages = stages_in(subject.returned)
        self._divisions: Counter[Any] = Counter()

    def __bool__(self) -> bool:
        return bool(self._stages)

    @contextmanager
    def watching(self, is_at_risk: bool) -> Iterator[None]:
        def scale(original: Any, stage: Any, grad_scale_factor: int) -> None:
            self._divisions[stage] += grad_scale_factor != 1
            original(stage, grad_scale_factor)

        self._divisions.clear()
        with ExitStack() as stack:
            for kind in set(map(type, self._stages)):
                stack.push(patches.wrap(Reason.RECORD, kind, "scale_grads", scale))
            yield

    def facts(self, step: int) -> Facts:
        if (times := max(self._divisions.values(), default=0)) > 1:
            yield Fact.SCHEDULE_SCALED_AGAIN, times
