"""What the reference and the run that follows it both keep of a step, and both switch off."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from shardcheck.compat import torch_state
from shardcheck.oracle import shards
from shardcheck.oracle.compare import dtype_name, rounding
from shardcheck.oracle.pytrees import tensors_in
from shardcheck.protocol.scripts import RunScript
from shardcheck.scripts.draws import Draws
from shardcheck.scripts.hooks import Listener, Step, Update
from shardcheck.scripts.models import Held
from shardcheck.scripts.records import Record
from shardcheck.scripts.reporter import Reporter
from shardcheck.world import World

MOST_ELEMENTS = 2**25
"""Of a step's activations, and of its dropout's inputs."""


class Observer(Listener):
    """Fills `seen` with a step's inputs, outputs and clipping norms."""

    def __init__(self, world: World, reporter: Reporter, request: RunScript) -> None:
        self.world, self.reporter, self.request = world, reporter, request
        self.draws, self.seen = Draws(reporter, request.switched_off), Record()
        self.kinds: dict[str, type] = {}
        """The class of each module that has returned."""
        self._room = MOST_ELEMENTS
        self._watch_clipping()

    def began(self, step: Step) -> None:
        torch_state.set_precision(("highest", False, []))  # TF32 would hide errors of 0.1%.
        self.step, self.seen, self._room = step, Record(), MOST_ELEMENTS
        self.draws.is_training = True

    def found(self, held: list[Held]) -> None:
        for each in held:
            self._note_dtype(each.tensor.dtype if each.tensor.requires_grad else torch.float64)
        for module in (module for model in self.step.models for module in model.names):
            if isinstance(module, nn.RNNBase) and module.dropout:
                module.dropout = 0.0
                self.draws.left_out.append(True)

    def read(self, stream: str, data: torch.Tensor) -> None:
        self.seen.inputs.setdefault(stream, []).append(_on_host(data))

    def returned(self, module: nn.Module, name: str, output: Any) -> Any:
        tensor = next((t for t in tensors_in(output) if t.is_floating_point() and t.ndim), None)
        if tensor is None or tensor.layout != torch.strided or tensor.is_nested:
            return
        self._note_dtype(tensor.dtype)
        self._room -= tensor.numel()
        if self._room < 0:
            self.reporter.note(f"a step's activations after its first {MOST_ELEMENTS:,} elements")
        elif tensor.numel():
            self.kinds[name] = type(module)
            self.seen.outputs.setdefault(name, []).append(_on_host(tensor))

    def before(self, update: Update) -> None:
        for name in self.step.dtypes:
            self._note_dtype(getattr(torch, name))
        if self.draws.left_out:
            self.reporter.note("dropout inside fused kernels, which was switched off")

    def _note_dtype(self, dtype: torch.dtype) -> None:
        self.seen.dtype = dtype_name(max(dtype, getattr(torch, self.seen.dtype), key=rounding))

    def _watch_clipping(self) -> None:
        """Clipping makes a wrong scale look right. Only the norm that it divides by can tell."""

        def watch(owner: Any, name: str, norm_of: Callable[..., Any]) -> None:
            @wraps(original := getattr(owner, name))
            def clip(first: Any = None, *args: Any, **options: Any) -> Any:
                kept = len(self.seen.norms)
                result = original(*[first] * (first is not None), *args, **options)
                limit = args[0] if args else options["max_norm"]
                norm = norm_of(result, args, options)
                is_partial = any(not p.is_replicate() for p in getattr(norm, "placements", ()))
                norm = norm.full_tensor() if isinstance(norm, DTensor) and is_partial else norm
                if math.isfinite(limit):  # Otherwise it only measures.
                    self.seen.norms[kept:] = [[float(shards.local(norm)), float(limit)]]
                return result

            setattr(owner, name, clip)

        watch(nn.utils, "clip_grad_norm_", lambda result, *_: result)
        watch(FullyShardedDataParallel, "clip_grad_norm_", lambda result, *_: result)
        watch(nn.utils, "clip_grads_with_norm_", _given_norm)


def _given_norm(result: None, args: Any, options: dict[str, Any]) -> torch.Tensor:
    return args[1] if len(args) > 1 else options["total_norm"]


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return shards.local(tensor).to("cpu", copy=True).contiguous()
