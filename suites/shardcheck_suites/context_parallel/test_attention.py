"""A sequence that is split among ranks. torch's ring attention needs a fused kernel."""

import pytest
import torch
from torch.distributed.tensor.experimental import context_parallel
from torch.nn import functional

from shardcheck import assert_matches, record_collectives
from shardcheck_suites.support import internals
from shardcheck_suites.support.layouts import Layout, check_layouts
from shardcheck_suites.support.releases import known_bug

FUSED = pytest.mark.world(needs=["device_memory", "coalesced_gather"])


def share(world, whole, dim, is_balanced):
    """Balanced, a rank has one piece from the start and its mirror image from the end."""
    if not is_balanced:
        return whole.chunk(world.size, dim)[world.rank]
    pieces = whole.chunk(2 * world.size, dim)
    return torch.cat([pieces[world.rank], pieces[-1 - world.rank]], dim)


@FUSED
@pytest.mark.world(size=[2, 4])
@pytest.mark.parametrize(
    "rotation", [pytest.param("allgather", marks=pytest.mark.smoke), "alltoall"]
)
@pytest.mark.parametrize("kind", ["balanced", "causal", "full"])
def test_ring_attention_equals_attention_on_the_whole(world, rotation, kind):
    is_balanced, is_causal = kind == "balanced", kind != "full"
    wholes = [torch.randn(2, 2, 64 * world.size, 8, requires_grad=True) for _ in range(3)]
    expected = functional.scaled_dot_product_attention(*wholes, is_causal=is_causal)
    expected.backward(gradient := torch.randn_like(expected))
    buffers = [tensor.detach().to(world.device, copy=True) for tensor in (*wholes, gradient)]

    with (
        internals.ring_options(is_balanced, rotation),
        context_parallel(world.mesh(), buffers=buffers, buffer_seq_dims=[2] * 4),
        record_collectives() as trace,
    ):
        parts = [buffer.clone().requires_grad_() for buffer in buffers[:3]]
        output = functional.scaled_dot_product_attention(*parts, is_causal=is_causal)
        forward = [call.op for call in trace]
        output.backward(buffers[3])

    assert forward == (
        ["all_gather"] if rotation == "allgather" else ["all_to_all"] * (world.size - 1)
    )
    assert_matches(output, share(world, expected, 2, is_balanced), "the output")
    for name, part, whole in zip("qkv", parts, wholes, strict=True):
        assert_matches(
            part.grad, share(world, whole.grad, 2, is_balanced), f"the gradient of {name}"
        )


@pytest.mark.world(size=3, needs="coalesced_gather")
@pytest.mark.parametrize("is_balanced", [True, False], ids=["balanced", "in_runs"])
def test_buffers_are_split_in_place_and_restored(world, is_balanced):
    wholes, mesh = [torch.randn(12, 3), torch.randn(2, 12)], world.mesh()
    restored, left = buffers = [whole.to(world.device, copy=True) for whole in wholes]
    attention = functional.scaled_dot_product_attention

    with internals.ring_options(is_balanced, "allgather"):
        with context_parallel(
            mesh, buffers=buffers, buffer_seq_dims=[0, 1], no_restore_buffers={left}
        ):
            assert_matches(restored, share(world, wholes[0], 0, is_balanced), exact=True)
        [joined] = internals.context_parallel_unshard(mesh, [left], [1])

    assert_matches(restored, wholes[0], exact=True)
    assert_matches(left, share(world, wholes[1], 1, is_balanced), exact=True)
    assert_matches(joined, wholes[1], exact=True)
    assert functional.scaled_dot_product_attention is attention


@known_bug("context-with-no-buffer", IndexError)
def test_there_need_be_no_buffer(world):
    attention = functional.scaled_dot_product_attention
    with context_parallel(world.mesh()):
        assert functional.scaled_dot_product_attention is not attention


def test_buffers_that_are_described_wrongly_are_refused(world):
    x = torch.ones(4, device=world.device)
    for options in (
        {"buffer_seq_dims": []},
        {"buffer_seq_dims": [0], "no_restore_buffers": {x + 1}},
    ):
        with pytest.raises(ValueError), context_parallel(world.mesh(), buffers=[x], **options):
            pass


@pytest.mark.smoke
@pytest.mark.world(size=3, needs="coalesced_gather")
def test_gathering_keys_and_values_needs_no_fused_kernel(world):
    check_layouts(world, Layout(cp=3), has_experts=False)
