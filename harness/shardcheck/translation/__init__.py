"""Lets code that names "cuda" and "nccl" run on any backend. It lasts for the life of a process."""

from shardcheck.integrations import INTEGRATIONS
from shardcheck.translation.compilers import translate_compilers
from shardcheck.translation.cuda import answer_for_cuda
from shardcheck.translation.devices import Devices, NoCounterpart
from shardcheck.translation.groups import translate_groups
from shardcheck.translation.stand_ins import stand_in_answers
from shardcheck.translation.tensors import translate_tensors

__all__ = ["Devices", "NoCounterpart", "translate"]


def translate(devices: Devices, is_script: bool = False) -> None:
    """Call it once, after the backend is loaded and before the user's code is imported."""
    translate_tensors(devices, is_script)
    answer_for_cuda(devices, stand_in_answers(devices, is_script), is_script)
    for integration in INTEGRATIONS:
        integration.translate(devices)
    translate_groups(devices, is_script)
    translate_compilers(devices)
