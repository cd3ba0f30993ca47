"""Runs one of the scripts: `shardcheck watch --backend sim script.py NAME [faulty]`."""

import os
import sys

import hanging_scripts  # noqa: F401
import late_scripts  # noqa: F401
import resuming_scripts  # noqa: F401
import silent_scripts  # noqa: F401
import torch
import torch.distributed as dist
from reports import REPORTS

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
REPORTS[sys.argv[1]].program("faulty" in sys.argv[2:])
dist.destroy_process_group()
