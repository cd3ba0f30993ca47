"""The decoder under any mixture of parallelisms. A layout is plain data, so it can be drawn."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel

from shardcheck import World, check_parity, check_resume
from shardcheck_suites.support import pipelines
from shardcheck_suites.support.decoder import Block, Mixture, cross_entropy, decoder
from shardcheck_suites.support.training import BF16, ShardSGD

DIMENSIONS = ("pp", "replicate", "shard", "cp", "ep", "tp")
"""Outermost first. Ranks along `ep` are data-parallel for all but the experts."""
DATA_PARALLEL = ("replicate", "shard", "ep")


@dataclass(frozen=True)
class Layout:
    """The size of each dimension, and the options of its parallelism."""

    pp: int = 1
    replicate: int = 1
    shard: int = 1
    cp: int = 1
    ep: int = 1
    tp: int = 1
    schedule: str = "1F1B"
    rounds: int = 1
    """There are this many microbatches for each stage."""
    splits_sequence: bool = False
    splits_loss: bool = False
    reshards: bool = True
    bf16: bool = False

    def __repr__(self) -> str:
        changed = (f"{k}={v!r}" for k, v in vars(self).items() if v != getattr(Layout, k))
        return f"Layout({', '.join(changed)})"

    @property
    def mesh(self) -> dict[str, int]:
        return {name: n for name in DIMENSIONS if (n := getattr(self, name)) > 1} or {"shard": 1}

    @property
    def size(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def uses_fsdp(self) -> bool:
        return self.size > self.pp * self.tp or self.bf16

    @property
    def stages(self) -> int:
        return self.pp * pipelines.stages_per_rank(self.schedule) if self.pp > 1 else 1

    @property
    def microbatches(self) -> int:
        return self.stages * self.rounds

    def needs(self) -> list[str]:
        needs = {
            "bf16": self.bf16,
            "send_recv": self.pp > 1,
            "coalesced_gather": self.tp * self.cp > 1,
        }
        return [name for name, is_needed in needs.items() if is_needed]

    def parallelise(self, world: World, model: Any, mesh: DeviceMesh) -> Any:
        blocks = [block for block in model if isinstance(block, Block)]
        dense = self._merged(world, self.shard * self.cp * self.ep)
        sparse = self._merged(world, self.shard * self.cp, self.ep) if self.ep > 1 else dense
        # One by one: torch 2.8 would also apply the path "3.1" to the module "1".
        for path, style in self._plan(model).items() if self.tp > 1 else ():
            parallel.parallelize_module(model.get_submodule(path), dense["tp"], style)
        for block in blocks:
            block.attention.context = mesh["cp"] if self.cp > 1 else None
        parts = (
            pipelines.cut(model, self.schedule, mesh["pp"], self.stages)
            if self.pp > 1
            else {0: model}
        )
        if self.uses_fsdp:
            for part in parts.values():
                self._shard(part, dense, sparse)
        if self.pp == 1:
            return model
        return pipelines.Pipeline(
            parts, self.schedule, mesh["pp"], world.device, self.microbatches, cross_entropy
        )

    def _merged(self, world: World, fsdp: int, ep: int = 1) -> DeviceMesh:
        """The same ranks, with the dimensions over which FSDP2 shards as one."""
        sizes = {"pp": self.pp, "replicate": self.replicate, "fsdp": fsdp, "ep": ep, "tp": self.tp}
        sizes = {name: n for name, n in sizes.items() if n > 1 or name == "fsdp"}
        return init_device_mesh(world.device.type, (*sizes.values(),), mesh_dim_names=(*sizes,))

    def _shard(self, part: nn.Module, dense: DeviceMesh, sparse: DeviceMesh) -> None:
        names = ("replicate", "fsdp") if self.replicate > 1 else ("fsdp",)
        policy = BF16 if self.bf16 else MixedPrecisionPolicy()
        unit = partial(fully_shard, mp_policy=policy, reshard_after_forward=self.reshards)
        for block in (block for block in part.children() if isinstance(block, Block)):
            if isinstance(block.feed, Mixture) and self.ep > 1:
                experts = block.feed.experts
                split = distribute_tensor(experts.weight.detach(), sparse["ep"], [Shard(0)])
                experts.weight = nn.Parameter(split, experts.weight.requires_grad)
                unit(experts, mesh=sparse[names])
            unit(block, mesh=dense[names])
        unit(part, mesh=dense[names])

    def _plan(self, model: nn.Sequential) -> dict[str, Any]:
        between, whole = Shard(1) if self.splits_sequence else Replicate(), Replicate()
        rows = partial(parallel.RowwiseParallel, output_layouts=between)
        gather = {"input_layouts": between, "desired_input_layouts": whole}
        last = len(model) - 1
        plan = {
            "0": rows(input_layouts=whole),
            f"{last}.1": parallel.ColwiseParallel(
                input_layouts=between,
                output_layouts=Shard(-1) if self.splits_loss else whole,
                use_local_output=not self.splits_loss,
            ),
        }
        norms = [f"{last}.0"]
        for n in range(1, last):
            norms += [f"{n}.attention_norm", f"{n}.feed_norm"]
            plan[f"{n}.attention"] = parallel.PrepareModuleInput(**gather)
            columns = [f"{n}.attention.{name}" for name in ("query", "key", "value")]
            plan |= {name: parallel.ColwiseParallel() for name in columns}
            plan[f"{n}.attention.out"] = rows()
            if isinstance(model[n].feed, Mixture):  # Every rank runs it on the whole sequence.
                plan[f"{n}.feed"] = parallel.PrepareModuleInputOutput(
                    **gather,
                    use_local_input=True,
                    output_layouts=whole,
                    desired_output_layouts=between,
                )
            else:  # As DTensors, since the hidden width need not divide.
                plan[f"{n}.feed"] = parallel.PrepareModuleInput(**gather)
                for name in ("gate", "up"):
                    plan[f"{n}.feed.{name}"] = parallel.ColwiseParallel(use_local_output=False)
                plan[f"{n}.feed.down"] = rows()
        return plan | {name: parallel.SequenceParallel() for name in norms if self.splits_sequence}

    def run(self, world: World, target: Any, batch: Any) -> None:
        place = world.rank // (self.ep * self.tp) % self.cp
        tokens, labels = (tensor.chunk(self.cp, 1)[place].contiguous() for tensor in batch)
        with parallel.loss_parallel() if self.splits_loss and self.tp > 1 else nullcontext():
            if self.pp > 1:
                target.step((tokens, labels))
            else:
                cross_entropy(target(tokens), labels).backward()

    def arguments(self, world: World) -> dict[str, Any]:
        return {
            "shard": partial(self.parallelise, world),
            "mesh": self.mesh,
            "data_parallel": [name for name in DATA_PARALLEL if name in self.mesh],
            "run": partial(self.run, world),
        }


def _loss(model: nn.Module, batch: Any) -> torch.Tensor:
    return cross_entropy(model(batch[0]), batch[1])


def check_layouts(
    world: World,
    layout: Layout,
    resumed: Layout | None = None,
    *,
    steps: int = 2,
    hidden: int = 10,
    words: int = 13,
    has_experts: bool = True,
    recomputes: bool = False,
    frozen: str = "nothing",
    is_async: bool = False,
) -> None:
    """Train under one layout and, if there is a second, resume under that."""
    __tracebackhide__ = True
    both = (layout, resumed or layout)
    samples = math.lcm(2, *(each.microbatches for each in both))
    length = math.lcm(4, *(each.cp * each.tp for each in both))

    def model() -> nn.Module:
        depth = max(2, *(each.stages - 2 for each in both))
        heads = math.lcm(2, *(each.tp for each in both))
        experts = math.lcm(4, *(each.ep for each in both)) * has_experts
        built = decoder(depth, heads, hidden, words, experts, recomputes)
        for name, parameter in built.named_parameters():
            parameter.requires_grad_(f".{frozen}." not in f".{name}")
        return built

    def batch(index: int) -> Any:
        return tuple(torch.randint(words, (2, samples, length)))

    arguments = layout.arguments(world)
    if resumed is None:
        check_parity(
            world,
            model,
            batch,
            _loss,
            **arguments,
            optimizer=ShardSGD,
            steps=steps,
            round_trip=False,
        )
        return
    arguments |= {f"resume_{name}": value for name, value in resumed.arguments(world).items()}
    save = partial(_save, is_async)
    check_resume(
        world,
        model,
        batch,
        _loss,
        **arguments,
        save=save,
        load=_load,
        resume_size=resumed.size,
        steps=1,
    )


_BY_NAME = state_dict.StateDictOptions(flatten_optimizer_state_dict=True)
"""Otherwise the stages' optimizers would save their groups under one key."""


def _state(model: nn.Module, optimizer: Any) -> dict[str, Any]:
    weights, moments = state_dict.get_state_dict(model, optimizer, options=_BY_NAME)
    return {"model_state_dict": weights, "optim_state_dict": moments}


def _save(is_async: bool, model: nn.Module, optimizer: Any, folder: Any) -> None:
    if is_async:
        group = torch.distributed.new_group(backend="gloo")
        dcp.async_save(_state(model, optimizer), checkpoint_id=folder, process_group=group).result()
    else:
        dcp.save(_state(model, optimizer), checkpoint_id=folder)


def _load(model: nn.Module, optimizer: Any, folder: Any) -> None:
    dcp.load(state := _state(model, optimizer), checkpoint_id=folder)
    state_dict.set_state_dict(model, optimizer, **state, options=_BY_NAME)
