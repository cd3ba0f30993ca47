"""Fills a record while a program runs, and gives its dropout the reference's masks."""

import math
import weakref
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Replicate
from torch.nn import functional

from shardcheck.compat import builtins, patches, pipelining, recurrent, tensors
from shardcheck.compat.patches import Reason
from shardcheck.oracle import randomness, shards
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.masks import Dropout, MaskAssembly, MaskReplay, new_mask
from shardcheck.oracle.modes import reads_mode
from shardcheck.oracle.pytrees import tensors_in
from shardcheck.oracle.record import Activation, Mask, Record
from shardcheck.oracle.tensors import distance
from shardcheck.world.journal import caller

_MOST_ELEMENTS = 2**25
"""So many elements of a step's activations are kept.

Past that, only samples of them are, for the check of recomputation.
"""
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")
_Call = Callable[..., Any]


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """The stride is odd, so that it does not stay in one column."""
    flat = tensor.reshape(-1)
    return flat[:: len(flat) // 256 | 1].clone()


class StepRecorder:
    """Tensors stay on their device until they are compared: a read would hide a race."""

    def __init__(self) -> None:
        self.seeds = randomness.MaskSeeds()
        self.on_draw: Callable[[str, torch.Tensor], torch.Tensor] = lambda name, drawn: drawn
        """Gets each other random tensor, but for initial values, and may replace it."""
        self._given: ChainMap[tuple[int, torch.Size], list[Mask]] = ChainMap()
        """The masks of this step and the last, by seed and shape, for their recomputation."""
        self.seeding: Callable[[], str] = str
        """What else a mask would depend on, if the driver has seeded the generators."""
        self.not_compared, self.changed = dict[str, None](), dict[str, None]()
        self.begin(Record())

    def begin(self, record: Record, replay: MaskReplay | MaskAssembly | None = None) -> None:
        """Starts to fill a record. With no `replay`, masks are drawn, and kept in the record."""
        self.record, self._replay, self._room = record, replay, _MOST_ELEMENTS
        self._given = ChainMap({}, self._given.maps[0])
        self._running, self._calls, self._is_trial = list[str](), Counter[str](), False
        self._copies: dict[int, tuple[weakref.ref[torch.Tensor], int, torch.Tensor]] = {}
        self._unscaled: dict[Any, torch.Tensor] = {}
        self._roots: list[Any] | None = []
        """The nodes at which backward started.

        None once a loss has gone through `autograd.grad`.
        """

    @property
    def running(self) -> str | None:
        """The innermost module."""
        return self._running[-1] if self._running else None

    def install(self) -> ExitStack:
        stack = ExitStack()

        def wrap(reason: Reason, owner: Any, name: str, around: _Call, *first: Any) -> None:
            original = getattr(owner, name)
            stack.push(patches.wrap(reason, owner, name, partial(around, *first)))
            builtins.script_as(getattr(owner, name), original)

        for owner, name, on_host in randomness.draws_on_the_host():
            wrap(Reason.RANDOM, owner, name, self._draw, name, on_host)
        for name in _DROPOUTS:
            wrap(Reason.RANDOM, functional, name, self._dropout)
        for owner, name in recurrent.KERNELS:
            wrap(Reason.RANDOM, owner, name, recurrent.layer_by_layer)
        wrap(Reason.RANDOM, functional, "scaled_dot_product_attention", self._attention)
        wrap(Reason.RECORD, torch.autograd, "backward", self._backward)
        wrap(Reason.RECORD, torch.autograd, "grad", self._grad)
        wrap(Reason.RECORD, torch.amp.GradScaler, "scale", self._scale)
        for name in ("to_local", "full_tensor"):
            wrap(Reason.RECORD, DTensor, name, self._leave_dtensor, name)
        for owner in (nn.utils, FullyShardedDataParallel):
            wrap(Reason.RECORD, owner, "clip_grad_norm_", self._clip)
        wrap(Reason.RECORD, nn.utils, "clip_grads_with_norm_", self._clip)
        return stack

    @contextmanager
    def watching(self, modules: dict[str, nn.Module]) -> Iterator[Record]:
        with self.install() as stack:
            for name, module in modules.items():
                entered, returned = partial(self.entered, name), partial(self.returned, name)
                stack.push(module.register_forward_pre_hook(entered, with_kwargs=True))
                stack.push(module.register_forward_hook(returned, always_call=True))
            yield self.record

    def entered(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if not tensors.in_backward():  # A checkpoint's recomputation is not a call.
            self._is_trial = self._is_trial if self._running else pipelining.is_inferring_shapes()
            self._running.append(name)
            if self._is_trial:
                return
            self._calls[name] += 1
            self.record.calls.append(name)
            self.record.types[name] = type(module).__name__.removeprefix("FSDP")
            if reads_mode(module):
                self.record.modes[name] = module.training
        self._keep(name, "input", (*args, *kwargs.values()))

    def returned(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if tensors.in_backward():
            self._keep(name, "output", output)
        elif name in self._running:
            while self._running.pop() != name:
                pass
            if not self._is_trial:
                self._keep(name, "output", output)

    def _keep(self, name: str, side: str, value: Any) -> None:
        for place, tensor in enumerate(tensors_in(value)):
            is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
            if is_dense and tensor.is_floating_point():
                with tensors.outside_modes():
                    is_a_term = any(p.is_partial() for p in getattr(tensor, "placements", ()))
                    kept = None if is_a_term or tensors.in_backward() else self._copy(tensor)
                    if kept is not None:
                        where = Activation(name, side, place, self._calls[name])
                        self.record.activations[where] = kept
                    self._computed(str(Activation(name, side, place, 0)), tensor, kept)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """One module's output is often the next one's input."""
        version, known = tensors.version(tensor), self._copies.get(id(tensor))
        if known and known[0]() is tensor and known[1] == version:
            return known[2]
        self._room -= tensor.numel()
        if self._room < 0:
            self.not_compared[f"a step's activations past {_MOST_ELEMENTS:,} elements"] = None
            return None
        copy = shards.local(tensor).clone()
        self._copies[id(tensor)] = weakref.ref(tensor), version, copy
        return copy

    def _computed(self, what: str, tensor: torch.Tensor, copy: torch.Tensor | None = None) -> None:
        key = what, tensor.shape
        if not tensors.in_backward():
            kept = sample(shards.local(tensor)) if copy is None else copy
            self.record.computed.setdefault(key, []).append(kept)
        elif key in self.record.computed:
            self.record.recomputed.append((key, sample(shards.local(tensor))))

    def _draw(self, name: str, on_host: _Call, original: _Call, *args: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **options)
        self.seeds.rewind()
        drawn, record, line = on_host(original, *args, **options), self.record, caller()
        if self._running or tensors.in_backward() or not name.endswith("_"):  # Not initial values.
            drawn = self.on_draw(name, drawn)
            if not (tensors.in_backward() or name == "randperm"):
                record.draws[line] = record.draws.get(line, 0) + drawn.numel()
        if (self._running or tensors.in_backward()) and not drawn.is_meta:
            self._computed(f"what is drawn at {line}", drawn)
        if isinstance(drawn, DTensor) or not (drawn.is_cpu or drawn.is_meta):
            self.changed["random numbers were drawn on the host, and a DTensor's whole"] = None
        return drawn

    def _note_rate(self, rate: float) -> None:
        if not (torch.compiler.is_compiling() or tensors.in_backward()) and self._running:
            self.record.rates.setdefault(self._running[-1], set()).update([rate] if rate else [])

    def _attention(self, original: _Call, *args: Any, **options: Any) -> Any:
        if not (args[4] if len(args) > 4 else options.get("dropout_p")):
            self._note_rate(0)
            return original(*args, **options)
        self.changed["attention with dropout ran as plain operators, not as a fused kernel"] = None
        return randomness.plain_attention(*args, **options)

    def _dropout(
        self,
        original: _Call,
        input: torch.Tensor,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
    ) -> torch.Tensor:
        self._note_rate(p if training else 0)
        if not (training and 0 < p <= 1):
            return original(input, p, training, inplace)
        kept, scale = self._kept(input, lambda x: original(x, p, True)), 1 / (1 - p) if p < 1 else 0
        return input.mul_(kept).mul_(scale) if inplace else input * kept * scale

    @torch.compiler.disable
    def _kept(self, input: torch.Tensor, dropout: Dropout) -> torch.Tensor:
        if pipelining.is_inferring_shapes() or input.is_meta:
            return torch.ones_like(input, dtype=torch.bool)
        tensors.break_graph_if_fake(input)
        with tensors.outside_modes(), torch.no_grad():
            if not isinstance(input, DTensor):
                return self._mask(input, dropout).to(input.device)
            placements = [Replicate() if p.is_partial() else p for p in input.placements]
            like = input.redistribute(placements=placements)
            kept = self._mask(like, dropout).to(input.device)
            return DTensor.from_local(
                kept, like.device_mesh, placements, shape=like.shape, stride=like.stride()
            )

    def _mask(self, input: torch.Tensor, dropout: Dropout) -> torch.Tensor:
        seed, values = self.seeds.draw(input), shards.local_shard(input)["values"]
        record, module = self.record, self._running[-1] if self._running else ""
        if tensors.in_backward() and (earlier := self._given.get((seed, values.shape))):
            return min(earlier, key=lambda mask: distance(mask.input, sample(values))).kept
        found = None
        if self._replay and values.numel() and not tensors.in_backward():
            self.changed["dropout had the same masks in both runs"] = None
            if found := self._replay.find(module, values, record.dtype):
                is_in_step = isinstance(input, DTensor) and not input.is_cpu
                own = f"{seed} {'' if is_in_step else self.seeding()}"
                record.mask_seeds.setdefault(found[1], [caller(), own])
            else:
                record.lost_mask = record.lost_mask or (caller(), len(record.activations))
        kept = found[0] if found else new_mask(values, dropout, seed)
        self._computed("the mask of a dropout", kept)
        if not tensors.in_backward():
            given = self._given.maps[0].setdefault((seed, values.shape), [])
            given.append(Mask(module, sample(values), kept))
            record.masks += [] if self._replay else [Mask(module, values, kept)]
        return kept

    def _backward(self, original: _Call, *args: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        given = dict(zip(("tensors", "grad_tensors"), args, strict=False)) | options
        roots, weights = (list(tensors_in(given.get(key))) for key in ("tensors", "grad_tensors"))
        if self._roots is not None and _is_a_loss(roots):
            loss = self._unscaled.pop(roots[0].grad_fn, roots[0].detach())
            self.record.losses.append(loss * (weights[0].detach() if weights else 1))
            self._roots.append(roots[0].grad_fn)
            self.record.lines[Kind.GRADIENT] = caller()
        return original(*args, **options)

    def _scale(self, original: _Call, scaler: Any, outputs: Any) -> Any:
        """A scaler may be enabled on one device, and not on the other."""
        scaled = original(scaler, outputs)
        if isinstance(scaled, torch.Tensor):
            self._unscaled[scaled.grad_fn] = outputs.detach()
        return scaled

    def _grad(self, original: _Call, outputs: Any, *args: Any, **options: Any) -> Any:
        """Pipelines that split backward take some of their losses this way."""
        __tracebackhide__ = True
        if not options.get("create_graph") and _is_a_loss(list(tensors_in(outputs))):
            self._roots, self.record.losses = None, []
        return original(outputs, *args, **options)

    def is_backwards_own(self, loss: torch.Tensor) -> bool:
        """Whether backward started from this loss, perhaps weighted, or as the last of several."""
        nodes, losses = list(self._roots or ()), self.record.losses
        for _ in range(4):
            if loss.grad_fn is not None and loss.grad_fn in nodes:
                return True
            nodes = [child for node in nodes if node for child, _ in node.next_functions]
        if len(losses) < 2:
            return False
        value, last = (float(shards.local(each)) for each in (loss, losses[-1]))
        return any(math.isclose(value, last * n, rel_tol=1e-6) for n in (1, len(losses)))

    def _leave_dtensor(self, name: str, original: _Call, tensor: DTensor, **options: Any) -> Any:
        local = original(tensor, **options)
        if torch.compiler.is_compiling() or not (local.grad_fn and builtins.holds_data(local)):
            return local
        mesh = tensor.device_mesh
        usual = tensor.placements if name == "to_local" else [Replicate()] * mesh.ndim
        for dim, placement in enumerate(options.get("grad_placements") or usual):
            if placement.is_replicate() and mesh.size(dim) > 1:
                ranks = dist.get_process_group_ranks(mesh.get_group(dim))
                local.register_hook(partial(self._take_as_whole, ranks, f"{name}() at {caller()}"))
        return local

    def _take_as_whole(self, ranks: list[int], where: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._calls[group := f"{ranks}"] += 1
            kept = sample(shards.local(gradient))
            self.record.taken_as_whole[f"{group} {self._calls[group]}"] = where, kept

    def _clip(self, original: _Call, *args: Any, **options: Any) -> Any:
        """Clipping makes a wrong scale look right. Only the norm that it divides by can tell."""
        norms, result = dict(self.record.norms), original(*args, **options)
        self.record.norms = norms  # FSDP1's method may have called torch's function.
        limit = args[1] if len(args) > 1 else options["max_norm"]
        if math.isfinite(limit):  # Otherwise it only measures.
            norm = (
                (args[2] if len(args) > 2 else options["total_norm"]) if result is None else result
            )
            self.clipped(norm, limit)
        return result

    def clipped(self, norm: Any, limit: float) -> None:
        norms = self.record.norms
        name = f"clipping norm {len(norms) + 1}" if norms else "the clipping norm"
        norms[name] = [number(torch.as_tensor(norm)), float(limit)]
        self.record.lines[Kind.CLIPPING_NORM] = caller()


def _is_a_loss(roots: list[torch.Tensor]) -> bool:
    if torch.compiler.is_compiling() or tensors.in_backward() or pipelining.is_inferring_shapes():
        return False
    return len(roots) == 1 and roots[0].numel() == 1 and builtins.holds_data(roots[0])


def number(tensor: torch.Tensor) -> float:
    """Returns the value of a tensor with one element.

    For a DTensor that is not replicated, all of its ranks must ask.
    """
    with torch.no_grad():
        return float((tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach())
