"""Stands in for kernels that only a GPU can compile. A dry run needs no more than their memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardcheck.backend.interface import DryDevice
from shardcheck.compat import patches
from shardcheck.compat.imports import register_post_import_hook
from shardcheck.compat.patches import Reason
from shardcheck.compat.tensors import (
    efficient_attention,
    efficient_attention_backward,
    plain_parts,
    tree_leaves,
)

_Note = Callable[[str], object]


def skip_triton_kernels(device: DryDevice, note: _Note) -> None:
    """Makes Triton kernels do nothing. Any argument may be a result that the caller allocated."""

    def launch(*args: Any, **options: Any) -> None:
        note("Triton kernels were not launched, and their FLOPs were not counted")
        for argument in tree_leaves([args, options]):
            for tensor in plain_parts(argument):
                device.assume_values(tensor)

    def adapt(jit: Any) -> None:
        patches.replace(Reason.DRY_RUN, jit.KernelInterface, "__getitem__", lambda *_: launch)

    register_post_import_hook(adapt, "triton.runtime.jit")


def _fused_attention(device: DryDevice, note: _Note) -> Callable[..., Any]:
    """An operator that allocates only its results. The compiler takes it as one kernel."""

    @torch.library.custom_op("shardcheck::attention", mutates_args=())
    def forward(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        note("FlexAttention ran as fused attention with no mask")
        output, logsumexp = efficient_attention(query, key, value)
        return output, logsumexp.contiguous()

    @torch.library.custom_op("shardcheck::attention_backward", mutates_args=())
    def backward(gradient: Tensor, inputs: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        with device.unlogged():  # That kernel has a workspace, and FlexAttention's has none.
            found = efficient_attention_backward(gradient, inputs, *results)
        return [torch.empty_like(x).copy_(each) for x, each in zip(inputs, found, strict=True)]

    @forward.register_fake
    def _(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        batch, heads, length, _ = query.shape
        output = query.new_empty(batch, length, heads, value.size(3)).transpose(1, 2)
        return output, query.new_empty(batch, heads, length, dtype=torch.float32)

    def differentiate(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        *inputs, output, logsumexp = context.saved_tensors
        return tuple(backward(gradient, inputs, [output, logsumexp]))

    backward.register_fake(lambda gradient, inputs, results: [*map(torch.empty_like, inputs)])
    forward.register_autograd(
        differentiate,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output),
    )
    return forward


def fuse_flex_attention(device: DryDevice, note: _Note) -> None:
    """Makes FlexAttention allocate as its fused kernel does.

    Without a GPU's compiler it would keep all scores, and its mask would be built whole.
    """

    def adapt(flex: Any) -> None:
        fused = _fused_attention(device, note)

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
            names = "block_mask", "scale", "enable_gqa", "return_lse"
            options = {**options, **dict(zip(names, args, strict=False))}
            output, logsumexp = fused(query, key, value)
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
