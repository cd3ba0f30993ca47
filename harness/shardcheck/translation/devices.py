"""What "cuda" and a device's index mean on one backend."""

import re
import unittest
from collections.abc import Callable
from typing import Any

import torch

from shardcheck.backend.interface import Backend
from shardcheck.protocol.journal import Call
from shardcheck.translation.wrapping import CudaAlias, answered
from shardcheck.world.journal import caller

_Device = torch.device  # Before a stand-in takes that name.
_NO_KERNEL = re.compile(r"^NotImplementedError: (?:Could not run '|\w+ cannot run )(\w+::\w+)")
_NO_FLEX = re.compile(r"^\w+: (FlexAttention) (does not support backward on|is only supported on)")
_NOT_BUILT = re.compile(r"^AttributeError: module 'torch._C' has no attribute '(_(cuda|nccl)_\w+)")

_CUDAS_PACKAGES = (
    "triton|flash_attn\\w*|transformer_engine|apex|amp_C|\\w+_cuda|cupy|pynvml|deep_ep"
)
_NOT_INSTALLED = re.compile(
    r"^(?:ModuleNotFoundError: No module named|FileNotFoundError: .*?:) "
    rf"'({_CUDAS_PACKAGES}|nvidia-smi|nvcc)[.']"
)
_BEYOND_THE_HOST = {
    "a call that starts CUDA": re.compile(r"^\w+: (Torch not compiled with CUDA|Found no NVIDIA)"),
    "a Triton kernel": re.compile(r"^RuntimeError: 0 active drivers"),
    "histc of integers": re.compile(r"^\w+: \"histogram_cpu\" not implemented for '(Long|Int)'"),
    "a scale for each row": re.compile(r"^RuntimeError: .*per-tensor scaling for CPU"),
}


class NoCounterpart(unittest.SkipTest):
    """The code needs something of CUDA's or NCCL's that the backend does not have."""


class Devices:
    """The devices that translated code sees. They may be more than there are."""

    def __init__(self, backend: Backend, own: torch.device, count: int, card: str) -> None:
        self.backend, self.own, self.count = backend, own, count
        self.card = card
        """What they say that they are, unless they are CUDA's."""
        self.memory: int | None = None
        """The bytes that they say they have, if not those of the `card`."""
        self.on_touch: Callable[[], object] = lambda: None
        self.type = own.type
        self.is_host = own.type == "cpu"
        self.computes_on_host = self.is_host or backend.simulated
        self.takes_triton_kernels = not self.computes_on_host
        self.stands_for_a_gpu = backend.simulated
        """Whether the code is meant for another device, as it is if it has named "cuda"."""
        self.touched = False
        """Whether a tensor was made on the device, or moved to it."""
        self.lacked = ""
        """The message of the last `NoCounterpart`, which other code may have wrapped."""
        self.changes: dict[str, None] = {}
        """What the code got in the place of what it asked for, in words."""
        self.given: dict[str, list[Any]] = {}
        """The last arguments of each function that got a stand-in answer."""
        self.on_start: Callable[[], object] = lambda: None
        """A callback for whenever the code chooses a device, which would start CUDA."""
        self.other_devices: dict[torch.device, str] = {}
        """The other devices on which tensors were put, each with the first line that did."""
        self.loaded: dict[torch.device, str] = {}
        """The same for what was unpickled there, which counts once it is read."""
        self._lacks = backend.missing()
        # Where a process owns one card, its index is 0 on every rank.
        self._real_count = 1 if backend.owns_one_device else backend.device_count() or 1
        self.is_shared = backend.shares_devices() and count > self._real_count
        """Whether torch's own code may be given the index of a device that is not there."""

    def note(self, made: Any) -> None:
        """A tensor that the code has made, moved or read."""
        if self.touched and not made.numel():  # FSDP2 makes one for each rank that gets no shard.
            return
        if (device := made.device).type == self.type:
            if not self.touched:
                self.touched = True
                self.on_touch()
            # Unpickling makes an empty one first.
            if device != self.own and device not in self.other_devices and made.numel():
                self.other_devices[device] = self.loaded.get(device) or caller()

    def has_stood_in(self) -> bool:
        """Whether the code has got anything of ours in the place of a GPU."""
        is_simulated = self.backend.simulated and self.touched
        return self.computes_on_host and bool(is_simulated or self.changes or answered)

    def is_capturing(self) -> bool:
        """Whether work goes into a CUDA graph, and so has no results yet."""
        return self.type == "cuda" and self.touched and torch.cuda.is_current_stream_capturing()

    def translate(self, device: Any) -> Any:
        """A name stays a name, and anything that is no device stays as it is."""
        if type(device) is int and device >= 0:
            return self.own if self.is_host else device % self._real_count
        if type(device) is _Device:
            return _Device(self._name(device.type, device.index))
        if isinstance(device, str):
            kind, colon, index = device.partition(":")
            if index.isdecimal() or not colon:
                return self._name(kind, int(index) if colon else None)
        return device

    def _name(self, kind: str, index: int | None) -> str:
        if kind == "cuda" != self.type:
            self.changes[f'"cuda" meant {self.type}'] = None
            self.stands_for_a_gpu = self.computes_on_host
        if kind in ("cuda", self.type):
            kind, index = self.type, None if self.is_host else index and index % self._real_count
        return kind if index is None else f"{kind}:{index}"

    def alias(self, own: str, cudas: str) -> CudaAlias:
        """Code may know a real device by its own name, and knows a simulated one only as CUDA."""
        return CudaAlias(cudas, own) if self.backend.simulated else CudaAlias(own, cudas)

    def refuse_what_is_lacking(self, call: Call) -> None:
        """gloo would raise on some of these, and give a wrong result for others."""
        if call.op != "reduce_scatter" and self.backend.collectives == "gloo":
            reductions = ["PREMUL_SUM"]  # gloo has AVG for the others.
        else:
            reductions = ["PREMUL_SUM", "AVG"]
        if len(call.members) == 1:
            reductions = ["PREMUL_SUM"]  # With one rank, the sum is the average.
        for name in reductions:
            if name in call.options and f"reduce_{name.lower()}" in self._lacks:
                raise self.no_counterpart(f"{call.op} with ReduceOp.{name}")
        needs = "send_recv" if call.op in ("send", "recv") else call.needs
        if needs in self._lacks:
            raise self.no_counterpart(f"{call.op}, as {self._lacks[needs]},")

    def lack_behind(self, error: str) -> str:
        """The lack that caused this error, if any. A real device's missing kernel is a fault."""
        if self.lacked and self.lacked in error:
            return self.lacked
        found = self.computes_on_host and (_NO_KERNEL.search(error) or _NO_FLEX.search(error))
        found = found or (self.type != "cuda" and _NOT_BUILT.search(error))
        found = found or (self.computes_on_host and _NOT_INSTALLED.search(error))
        for name, pattern in _BEYOND_THE_HOST.items() if self.computes_on_host else ():
            if pattern.search(error):
                return str(self.no_counterpart(name))
        return str(self.no_counterpart(found[1])) if found else ""

    def no_counterpart(self, name: str) -> NoCounterpart:
        self.lacked = f"{name} has no counterpart on {self.backend}"
        return NoCounterpart(self.lacked)
