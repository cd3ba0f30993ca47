"""Tries the usual mistakes of accumulation on the reference, to see if one gives what was seen."""

from functools import partial

import torch

from shardcheck.oracle.batches import Batch
from shardcheck.oracle.pytrees import map_tensors
from shardcheck.oracle.reference import Reference, gradients_of
from shardcheck.parallelisms.parallelism import Subject
from shardcheck.parity.gradients import Gradients

_MEAN_OF_MEANS = (
    "it follows the mean of the microbatches' own losses. Hint: if they have unequal numbers of "
    "tokens, a mean of means is not the mean over all; divide each sum by the batch's count."
)
_ONLY = (
    "it follows the {} microbatch alone. Hint: look for what clears or overwrites the gradients "
    "between backward passes, or reduces them too early."
)


def mistake_in_accumulating(
    subject: Subject, reference: Reference, batch: Batch, gradients: Gradients, count: int
) -> str | None:
    """For a step that has failed, since it runs the reference again. Every rank must call it."""
    name = next(iter(gradients.wrong))
    ranks = subject.world.exchange(_of_each(reference, batch, name, count))
    batches = [ranks[rank] for rank in subject.topology.leaders]
    if any(each is None for each in batches):
        return None
    each = torch.stack(batches).mean(0)
    mistakes = {
        _MEAN_OF_MEANS: each.mean(0),
        _ONLY.format("last"): each[-1],
        _ONLY.format("first"): each[0],
    }
    return next(
        (text for text, values in mistakes.items() if gradients.follows(name, values)), None
    )


def _of_each(reference: Reference, batch: Batch, name: str, count: int) -> torch.Tensor | None:
    def part(index: int, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.tensor_split(count)[index] if tensor.ndim else tensor

    gradients = []
    for index in range(count):
        try:
            reference.run(map_tensors(partial(part, index), batch.whole), batch.whole_seed)
            gradients.append(gradients_of(reference.exact)[name].clone())
        except Exception:  # The user's loss need not work on a batch that is cut in this way.
            return None
    return torch.stack(gradients)
