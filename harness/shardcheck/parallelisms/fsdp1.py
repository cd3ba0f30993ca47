"""`FullyShardedDataParallel`. Its parameters are views of flat shards, which the oracle learns."""

from contextlib import nullcontext
from functools import partial

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from shardcheck.oracle.casts import Cast, name_of
from shardcheck.oracle.kinds import Fact
from shardcheck.parallelisms.parallelism import Facts, Parallelism, ShardedModel, add_attributes


class Fsdp1(Parallelism):
    """Nested wrappers, each of which owns the parameters that no inner one does."""

    has_own_state_dict = True

    def __init__(self, subject: ShardedModel) -> None:
        super().__init__(subject)
        modules = subject.modules().items()
        self._wrappers = {m: name for m, name in modules if isinstance(m, FullyShardedDataParallel)}

    def __bool__(self) -> bool:
        return bool(self._wrappers)

    def casts(self) -> list[Cast]:
        casts, left = [], self.subject.names.of_parameters()
        for wrapper, name in reversed(self._wrappers.items()):  # Inner ones first.
            own = [each for each in left if not name or each.startswith(f"{name}.")]
            left, policy = [each for each in left if each not in own], wrapper.mixed_precision
            is_root = not any(
                f"{name}.".startswith(f"{o}.") or not o
                for o in self._wrappers.values()
                if o != name
            )
            casts_inputs = policy.cast_forward_inputs or (
                is_root and policy.cast_root_forward_inputs
            )
            reduces_in = name_of(policy.reduce_dtype)
            casts.append(
                Cast([name], own, name_of(policy.param_dtype), casts_inputs, None, reduces_in)
            )
        return casts

    def add_methods(self, model: nn.Module) -> None:
        for module in map(model.get_submodule, self._wrappers.values()):
            clip = partial(nn.utils.clip_grad_norm_, list(module.parameters()))
            add_attributes(module, module=module, no_sync=nullcontext, clip_grad_norm_=clip)

    def facts(self, step: int) -> Facts:
        yield Fact.FSDP1, True
