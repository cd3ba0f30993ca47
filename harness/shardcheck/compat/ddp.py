"""DDP's state, and its way to join a reduction that this rank would have missed."""

import sys
import traceback

from torch.distributed.utils import _verify_param_shape_across_processes
from torch.nn.parallel import DistributedDataParallel


def has_communication_hook(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._get_ddp_logging_data().get("comm_hook"))


def reduce_zeros(wrapper: DistributedDataParallel) -> None:
    """Takes part in DDP's reduction with zeros, as `Join` does for a rank with no more batches."""
    wrapper._match_all_reduce_for_bwd_pass()
    if wrapper.find_unused_parameters:
        wrapper._match_unused_params_allreduce()


def running_wrapper() -> DistributedDataParallel | None:
    """The wrapper whose `forward` is running. No hook sees a script call that method by name."""
    return DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-any-return]


def is_under_join(wrapper: DistributedDataParallel) -> bool:
    """Whether its ranks may take unequal numbers of steps."""
    return bool(wrapper._join_config.enable)


def is_verifying() -> bool:
    """Whether the caller is inside DDP's check that all ranks have the same parameters."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code is _verify_param_shape_across_processes.__code__ for frame, _ in frames)
