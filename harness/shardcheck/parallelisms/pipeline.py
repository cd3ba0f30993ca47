"""`torch.distributed.pipelining`, where `shard` returns a schedule or its stages."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from shardcheck.compat import pipelining
from shardcheck.compat.patching import patched
from shardcheck.compat.tensors import tree_leaves
from shardcheck.parallelisms.parallelism import Parallelism, Subject


def stages_in(returned: Any) -> list[Any]:
    """In containers too, and in the attributes of an object of the user's."""
    leaves = tree_leaves(returned)
    leaves += tree_leaves([getattr(leaf, "__dict__", None) for leaf in leaves])
    found = (stage for leaf in leaves for stage in pipelining.stages_of(leaf))
    return list(dict.fromkeys(found))


class Pipeline(Parallelism):
    """Each rank runs its stages' modules on microbatches."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._stages = stages_in(subject.returned)
        self._divisions: Counter[Any] = Counter()

    def __bool__(self) -> bool:
        return bool(self._stages)

    @contextmanager
    def watching(self, has_hints: bool) -> Iterator[None]:
        def scale(stage: Any, original: Any, grad_scale_factor: int) -> None:
            self._divisions[stage] += grad_scale_factor != 1
            original(grad_scale_factor)

        self._divisions.clear()
        with ExitStack() as stack:
            for stage in self._stages:
                stack.enter_context(
                    patched(stage, "scale_grads", partial(scale, stage, stage.scale_grads))
                )
            yield

    def hints(self, step: int) -> Iterator[str]:
        if (times := max(self._divisions.values(), default=0)) > 1:
            yield (
                f"the schedule ran {times} times before the optimizer's step, and each time "
                "scale_grads divided all that had accumulated by the number of microbatches, the "
                "earlier gradients again. Hint: pass scale_grads=False, and scale the loss."
            )
