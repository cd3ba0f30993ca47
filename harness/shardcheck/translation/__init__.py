"""Lets code that names "cuda" and "nccl" run on any backend. It lasts for the life of a process."""

from shardcheck.translation.compilers import translate_compilers
from shardcheck.translation.cuda import answer_for_cuda
from shardcheck.translation.devices import Devices, NoCounterpart
from shardcheck.translation.groups import translate_groups
from shardcheck.translation.tensors import translate_tensors

__all__ = ["Devices", "NoCounterpart", "translate"]


def translate(devices: Devices) -> None:
    """Call it once, after the backend is loaded and before the user's code is imported."""
    translate_tensors(devices)
    answer_for_cuda(devices)
    translate_groups(devices)
    translate_compilers(devices)
