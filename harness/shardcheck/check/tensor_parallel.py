"""A Hugging Face model's own plan for tensor parallelism, in torch's styles."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
)

_GATHERS = partial(ColwiseParallel, output_layouts=Replicate())
_SPLITS = partial(RowwiseParallel, input_layouts=Replicate())
_Styles = dict[str, Callable[[], ParallelStyle]]
_OF_LINEAR: _Styles = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_rep": _GATHERS,
    "colwise_gather_output": _GATHERS,
    "rowwise_rep": _SPLITS,
    "rowwise_split_input": _SPLITS,
}
_OF_OTHERS: _Styles = {
    "embedding_rowwise": _SPLITS,
    # A norm of each head. Which dimension is said to be split does not matter to it.
    "replicated_with_grad_allreduce": partial(
        SequenceParallel, sequence_dim=0, use_local_output=True
    ),
}


def plan_of(model: nn.Module) -> tuple[dict[str, ParallelStyle], set[str]]:
    """The style of each module, and the plan's styles that torch has no counterpart of.

    A module's children split an activation together, so they are all left whole if one must be.
    """
    rules = getattr(model, "tp_plan", None) or {}
    holders = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    styles, unknown, spoilt = {}, set(), set()
    for name, part in (*model.named_modules(), *model.named_parameters()):
        if rule := rules.get(re.sub(r"(?<![^.])\d+(?![^.])", "*", name)):
            known = _OF_LINEAR if isinstance(part, nn.Linear) else _OF_OTHERS
            if rule in known and isinstance(part, nn.Module):
                if all(holders[parameter] == 1 for parameter in part.parameters()):  # Not tied.
                    styles[name] = known[rule]()
            else:
                unknown.add(rule)
                spoilt.add(name.rpartition(".")[0])
    return {n: style for n, style in styles.items() if n.rpartition(".")[0] not in spoilt}, unknown
