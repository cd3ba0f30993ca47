"""Lets code that names "cuda" and "nccl" run on any backend. It lasts for the life of a process."""

from importlib import import_module
from importlib.util import find_spec

from shardcheck.integrations import INTEGRATIONS
from shardcheck.translation.autocast import translate_autocast
from shardcheck.translation.compilers import translate_compilers
from shardcheck.translation.cuda import answer_for_cuda
from shardcheck.translation.devices import Devices, NoCounterpart
from shardcheck.translation.groups import translate_groups
from shardcheck.translation.libraries import answer_for_libraries
from shardcheck.translation.stand_ins import stand_in_answers
from shardcheck.translation.tensors import translate_tensors

__all__ = ["Devices", "NoCounterpart", "translate"]

_STUBS = "shardcheck_stubs"
"""A user's module, which supplies what a stand-in for CUDA lacks."""


def translate(devices: Devices, is_script: bool = False) -> None:
    """Call it once, after the backend is loaded and before the user's code is imported."""
    translate_tensors(devices, is_script)
    translate_autocast(devices)
    answer_for_cuda(devices, stand_in_answers(devices, is_script), is_script)
    if devices.type != "cuda":
        answer_for_libraries(devices)
    for integration in INTEGRATIONS:
        integration.translate(devices)
    translate_groups(devices, is_script)
    translate_compilers(devices)
    if devices.computes_on_host and find_spec(_STUBS):
        devices.changes[f"{_STUBS}.py supplied stubs"] = None
        import_module(_STUBS)
