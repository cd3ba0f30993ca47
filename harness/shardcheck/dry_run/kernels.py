"""Stands in for kernels that only a GPU can compile. A dry run needs no more than their memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardcheck.backend.interface import DryDevice
from shardcheck.compat import patches
from shardcheck.compat.imports import register_post_import_hook
from shardcheck.compat.patches import Reason
from shardcheck.compat.tensors import efficient_attention, plain_parts, tree_leaves

_Note = Callable[[str], object]


def skip_triton_kernels(device: DryDevice, note: _Note) -> None:
    """Their callers allocate the results. Any argument may be one."""

    def launch(*args: Any, **options: Any) -> None:
        note("Triton kernels were not launched, and their FLOPs were not counted")
        for argument in tree_leaves([args, options]):
            for tensor in plain_parts(argument):
                device.assume_values(tensor)

    def adapt(jit: Any) -> None:
        patches.replace(Reason.DRY_RUN, jit.KernelInterface, "__getitem__", lambda *_: launch)

    register_post_import_hook(adapt, "triton.runtime.jit")


def fuse_flex_attention(note: _Note) -> None:
    """Without a compiler it would keep all scores, and its mask would be built whole."""

    def adapt(flex: Any) -> None:
        def attend(
            original: Callable[..., Any],
            query: Tensor,
            key: Tensor,
            value: Tensor,
            score_mod: Any = None,
            *args: Any,
            **options: Any,
        ) -> Any:
            if score_mod is not None or query.is_cpu:  # A score_mod may hold trained parameters.
                return original(query, key, value, score_mod, *args, **options)
            options |= zip(("block_mask", "scale", "enable_gqa", "return_lse"), args, strict=False)
            note("FlexAttention ran as fused attention with no mask")
            output, logsumexp = efficient_attention(query, key, value)
            if wanted := options.get("return_aux"):
                return output, flex.AuxOutput(*(logsumexp if each else None for each in wanted))
            return (output, logsumexp) if options.get("return_lse") else output

        def full_mask(
            mask_mod: Any,
            B: int | None,
            H: int | None,
            Q_LEN: int,
            KV_LEN: int,
            device: Any = None,
            BLOCK_SIZE: int | tuple[int, int] = 128,
            **_: Any,
        ) -> Any:
            sides = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
            rows, columns = -(-Q_LEN // sides[0]), -(-KV_LEN // sides[1])
            where: dict[str, Any] = {"dtype": torch.int32, "device": device or "cuda"}
            counts = torch.full((B or 1, H or 1, rows), columns, **where)
            indices = torch.arange(columns, **where).repeat(*counts.shape, 1)
            return flex.BlockMask.from_kv_blocks(
                counts, indices, BLOCK_SIZE=sides, mask_mod=mask_mod, seq_lengths=(Q_LEN, KV_LEN)
            )

        patches.wrap(Reason.DRY_RUN, flex, "flex_attention", attend)
        patches.replace(Reason.DRY_RUN, flex, "create_block_mask", full_mask)

    register_post_import_hook(adapt, "torch.nn.attention.flex_attention")
