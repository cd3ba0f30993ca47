"""The faults, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Change = Callable[[Any], Any]


@dataclass
class Fault:
    op: str
    change: Change | None
    """Of its first result. With none, the kernel is missing."""
    when: Callable[[Any], bool] = lambda first_argument: True
    every: int = 1
    """It is wrong in one of so many calls."""
    blamed: str = ""
    """Its name in a report, if not the op's."""


def scaled(factor: float) -> Change:
    return lambda x: (x * factor).to(x.dtype)


def last_lost(x: Any) -> Any:
    flat = x.flatten().clone()
    flat[-1] = 0
    return flat.view(x.shape)


def tail_lost(x: Any) -> Any:
    flat = x.flatten().clone()
    flat[len(flat) - len(flat) % 4 :] = 0
    return flat.view(x.shape)


def shifted(x: Any) -> Any:
    return x.flatten().roll(1).view(x.shape)


def in_half(x: Any) -> Any:
    return x.bfloat16().to(x.dtype)


def of(dtype: str) -> Callable[[Any], bool]:
    return lambda x: str(x.dtype) == f"torch.{dtype}"


def over(elements: int) -> Callable[[Any], bool]:
    return lambda x: x.numel() > elements


def strided(x: Any) -> bool:
    return not x.is_contiguous()


def floating(x: Any) -> bool:
    return x.is_floating_point()


FAULTS = {
    # Forward.
    "tanh": Fault("aten.tanh.default", scaled(1.01)),
    "addmm-in-half": Fault("aten.addmm.default", in_half),
    "layer-norm": Fault("aten.native_layer_norm.default", lambda x: x + 0.02),
    "log-softmax": Fault("aten._log_softmax.default", last_lost),
    "silu": Fault("aten.silu.default", scaled(0.98)),
    "cat": Fault("aten.cat.default", shifted),
    "vector-norm": Fault("aten.linalg_vector_norm.default", scaled(1.05)),
    # Backward.
    "tanh-backward": Fault("aten.tanh_backward.default", scaled(-1)),
    "silu-backward": Fault("aten.silu_backward.default", scaled(1.1)),
    "layer-norm-backward": Fault("aten.native_layer_norm_backward.default", scaled(0.9)),
    "embedding-backward": Fault("aten.embedding_dense_backward.default", shifted),
    "nll-backward": Fault("aten.nll_loss_backward.default", scaled(2)),
    # The optimizer.
    "sqrt": Fault("aten.sqrt.default", scaled(1.1)),
    "foreach-sqrt": Fault("aten._foreach_sqrt.default", scaled(1.1)),
    # For a dtype.
    "mm-bfloat16": Fault("aten.mm.default", scaled(1.1), of("bfloat16")),
    "tanh-backward-bfloat16": Fault("aten.tanh_backward.default", scaled(1.25), of("bfloat16")),
    "addmm-float16": Fault("aten.addmm.default", last_lost, of("float16")),
    # For a stride or a size.
    "mm-strided": Fault("aten.mm.default", shifted, strided),
    "sum-odd": Fault("aten.sum.dim_IntList", last_lost, lambda x: x.ndim and x.size(-1) % 2),
    "tanh-large": Fault("aten.tanh.default", last_lost, over(4096)),
    "mm-large": Fault("aten.mm.default", scaled(1.01), over(8192)),
    "erfinv": Fault("aten.erfinv.default", scaled(2)),
    # Missing.
    "no-tanh-backward": Fault("aten.tanh_backward.default", None),
    "no-mm-bfloat16": Fault("aten.mm.default", None, of("bfloat16")),
    "no-all-to-all": Fault("c10d.alltoall_base_.default", None, blamed="c10d.all_to_all"),
    # Collectives.
    "all-reduce-tail": Fault("c10d.allreduce_.default", tail_lost, blamed="c10d.all_reduce"),
    "all-reduce-in-half": Fault(
        "c10d.allreduce_.default", in_half, floating, blamed="c10d.all_reduce"
    ),
    "all-gather-tail": Fault("c10d._allgather_base_.default", last_lost, blamed="c10d.all_gather"),
    "reduce-scatter-large": Fault(
        "c10d._reduce_scatter_base_.default", tail_lost, over(2**20), blamed="c10d.reduce_scatter"
    ),
    "broadcast-bfloat16": Fault(
        "c10d.broadcast_.default", shifted, of("bfloat16"), blamed="c10d.broadcast"
    ),
    # Once in a hundred calls.
    "mm-seldom": Fault("aten.mm.default", scaled(2), every=100),
    "tanh-seldom": Fault("aten.tanh.default", last_lost, every=100),
    "all-gather-seldom": Fault(
        "c10d._allgather_base_.default", last_lost, every=100, blamed="c10d.all_gather"
    ),
}
