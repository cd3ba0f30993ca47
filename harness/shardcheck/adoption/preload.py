"""The fork server imports this: what adopting ranks need, and that asks nothing of a device."""

import torch.distributed.checkpoint.state_dict
import torch.distributed.pipelining
import torch.distributed.tensor.parallel  # noqa: F401

import shardcheck.adoption.main  # noqa: F401
from shardcheck.rank.patch_watcher import watcher

watcher.watch_new()
