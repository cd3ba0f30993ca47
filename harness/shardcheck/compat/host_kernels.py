"""Checks by which torch refuses the host for what it could do there just as well."""

import sys

from torch.distributed.fsdp import _init_utils
from torch.nn.parallel import DistributedDataParallel

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason

_CAPTURABLE = "_get_capturable_supported_devices"


def accept_what_cuda_does() -> None:
    """Allows `SyncBatchNorm` under DDP, FSDP1's `sync_module_states`, and `capturable=True`."""
    patches.replace(
        Reason.CUDA, _init_utils, "_check_module_states_for_sync_module_states", lambda _: None
    )
    patches.replace(
        Reason.CUDA, DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None
    )
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.optim.") and hasattr(module, _CAPTURABLE):
            patches.wrap(
                Reason.CUDA,
                module,
                _CAPTURABLE,
                lambda listed, *args, **options: [*listed(*args, **options), "cpu"],
            )
