"""Run by test_device_rules.py, on `sim`."""

import io
import threading
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardcheck

pytestmark = pytest.mark.world(size=1)


def ones(*shape):
    return torch.ones(*shape or (4,), device="sim")


@pytest.fixture
def side():
    return torch.sim.Stream()


def on(stream, action):
    with torch.sim.stream(stream):
        return action()


def test_a_race_fails_the_test(side):
    x = ones()
    side.wait_stream(torch.sim.current_stream())
    on(side, lambda: x.add_(1))
    x.mul(x)


def test_host_and_device_tensors_do_not_mix():
    for mix in (
        lambda: ones() + torch.ones(4),
        lambda: torch.cat([torch.ones(4), ones()]),
        lambda: torch.tensor(1.0).add_(ones().sum()),
    ):
        with pytest.raises(RuntimeError, match="two devices"):
            mix()
    with pytest.raises(TypeError, match="sim"):
        ones().numpy()
    assert (ones() * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]


@pytest.mark.world(size=2)
def test_each_rank_has_its_own_device(world):
    assert ones().device == world.device == torch.device("sim", world.rank)
    assert torch.accelerator.current_accelerator().type == "sim"


def test_layers_compute_what_they_do_on_the_host():
    model = nn.Sequential(
        nn.Conv2d(2, 3, 2),
        nn.BatchNorm2d(3),
        nn.GELU(),
        nn.Flatten(),
        nn.LayerNorm(12),
        nn.Linear(12, 2),
    )
    x = torch.randn(4, 2, 3, 3)
    expected = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))

    model.to("sim")(x.to("sim")).square().sum().backward()

    assert all(
        torch.equal(p.grad.cpu(), g) for p, g in zip(model.parameters(), expected, strict=True)
    )


def test_conjugates_and_their_negated_views_can_be_read():
    x = torch.randn(3, dtype=torch.complex64)

    assert torch.equal((x.to("sim").conj() * 2).cpu(), x.conj() * 2)
    assert torch.equal(x.to("sim").conj().imag.cpu(), -x.imag)


def test_out_arguments_and_storages_resize():
    out = torch.empty(0, device="sim")
    assert torch.add(ones(3), 1, out=out).tolist() == [2, 2, 2]
    assert out.resize_(5)[:3].tolist() == [2, 2, 2] and out[3:].isnan().all()


def test_autocast():
    layer = nn.Linear(4, 4).to("sim")
    with torch.autocast("sim", torch.bfloat16):
        hidden = layer(ones())
        assert (hidden.dtype, hidden.softmax(0).dtype) == (torch.bfloat16, torch.float32)
    hidden.sum().backward()
    assert layer.weight.grad.dtype == torch.float32


def test_generators_are_seeded_and_apart_from_the_hosts():
    host, own = torch.get_rng_state(), torch.Generator("sim")
    draws = [
        torch.randn(4, device="sim", generator=own.manual_seed(seed)).tolist() for seed in (1, 2, 1)
    ]
    state = torch.sim.get_rng_state()
    masks = [nn.functional.dropout(ones(64)).tolist() for _ in range(2)]
    torch.sim.set_rng_state(state)

    assert draws[0] == draws[2] != draws[1]
    assert nn.functional.dropout(ones(64)).tolist() == masks[0] != masks[1]
    assert torch.equal(host, torch.get_rng_state())


def test_saving_and_loading():
    torch.save({"x": ones() * 3}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))["x"]
    assert (loaded.device.type, loaded.tolist()) == ("sim", [3] * 4)


def test_an_op_that_it_cannot_run_is_named():
    with pytest.raises(NotImplementedError, match=r"sim cannot run aten::_to_sparse_csr"):
        ones(2, 2).to_sparse_csr()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_equal_the_hosts(kind):
    layer, x = kind(3, 5, 2, bidirectional=True).double(), torch.randn(4, 2, 3).double()

    def results(device):
        output = layer.to(device)(x.to(device))[0]
        return output, *torch.autograd.grad(output.square().sum(), [*layer.parameters()])

    torch.testing.assert_close(results("cpu"), results("sim"), check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["efficient", "cudnn"])
def test_the_backward_of_attention_has_the_dropout_of_its_forward(dtype):
    """With an identity for values, the output is the weights that were kept."""
    query = torch.randn(1, 1, 8, 8, device="sim", dtype=dtype)
    value = torch.eye(8, device="sim", dtype=dtype)[None, None].requires_grad_()

    kept = nn.functional.scaled_dot_product_attention(query, query, value, dropout_p=0.5)
    kept.backward(value.detach())

    assert "ScaledDotProduct" in kept.grad_fn.name() and 16 < (kept == 0).sum() < 48
    torch.testing.assert_close(value.grad, kept.detach().mT)


@pytest.mark.world(size=2)
def test_sends_and_receives_leave_nothing_behind(world):
    """Clocks with a stream for each call, and sends that were kept, made pipelines quadratic."""
    before, peer = torch.sim.memory_allocated(), 1 - world.rank
    with world.backend.timeline() as operations:
        for _ in range(200):
            dist.isend(ones(), peer) if world.rank else dist.recv(ones(), peer)
            future = dist.all_reduce(ones(), async_op=True).get_future()
            future.then(lambda done: done.value()[0].neg()).wait()

    assert len({operation.stream for operation in operations}) < 40
    assert torch.sim.memory_allocated() - before < 10 * ones().nbytes


def test_memory_is_counted_starts_as_nan_and_cannot_be_used_once_freed():
    counts = torch.accelerator if hasattr(torch.accelerator, "memory_allocated") else torch.sim
    before = counts.memory_allocated()
    counts.reset_peak_memory_stats()
    x = torch.empty(100, device="sim")
    assert counts.memory_allocated() == before + 400 and x.cpu().isnan().all()

    x.untyped_storage().resize_(0)

    assert (torch.sim.memory_allocated(), torch.sim.max_memory_allocated()) == (
        before,
        before + 400,
    )
    with pytest.raises(RuntimeError, match="aten::sin uses freed memory"):
        x.sin()


def test_histc_counts_integers_as_cudas_does():
    counts = torch.histc(torch.tensor([0, 3, 3], device="sim"), bins=4, min=0, max=4)

    assert (counts.dtype, counts.tolist()) == (torch.int64, [1, 0, 0, 2])
    assert ones().histc(2, 0, 4).tolist() == [4.0, 0.0]


ORDERINGS = {
    "wait_stream": lambda side: torch.sim.current_stream().wait_stream(side),
    "event": lambda side: side.record_event().wait(),
    "stream_synchronize": lambda side: side.synchronize(),
    "synchronize": lambda side: torch.sim.synchronize(),
    "item": lambda side: on(side, lambda: ones(1).item()),
    "third_stream": lambda side: (
        third := torch.sim.Stream(),
        third.wait_stream(side),
        third.synchronize(),
    ),
    "nothing": lambda side: None,
    "other_way": lambda side: side.wait_stream(torch.sim.current_stream()),
}


@pytest.mark.parametrize("ordering", ORDERINGS)
def test_what_orders_two_streams(side, ordering):
    x = on(side, ones)
    ORDERINGS[ordering](side)
    x.sum()

    assert bool(torch.sim.take_races()) == (ordering in ("nothing", "other_way"))


@pytest.mark.parametrize(
    ("first", "second", "races"),
    [
        (lambda x: x.sum(), lambda x: x.sum(), False),
        (lambda x: x.sum(), lambda x: x.zero_(), True),
        (lambda x: x[0].zero_(), lambda x: x[1].zero_(), False),
        (lambda x: x[:, :2].zero_(), lambda x: x[:, 2:].zero_(), False),
        (lambda x: x[:, :3].zero_(), lambda x: x[:, 2:].zero_(), True),
        (
            lambda x: nn.functional.batch_norm(ones(3, 4), x[0], x[1], training=True),
            lambda x: x[0].sum(),
            True,
        ),
    ],
    ids=["two_reads", "read_write", "rows", "columns", "shared_column", "running_statistics"],
)
def test_which_accesses_conflict(side, first, second, races):
    x = ones(4, 4)
    torch.sim.synchronize()
    on(side, lambda: first(x))
    second(x)

    assert bool(torch.sim.take_races()) == races


@pytest.mark.parametrize("fix", ["none", "record_stream", "wait"])
def test_reuse_of_a_block_that_another_stream_may_still_use(side, fix):
    x = ones()
    side.wait_stream(torch.sim.current_stream())
    on(side, x.sum)
    if fix == "record_stream":
        x.record_stream(side)
    del x
    if fix == "wait":
        torch.sim.current_stream().wait_stream(side)
    ones()

    assert ("freed block was reused" in torch.sim.take_races()) == (fix == "none")


def test_a_download_shows_only_once_the_host_has_waited():
    host = ones().to("cpu", non_blocking=True)
    assert host.is_pinned() and host.isnan().all()
    torch.sim.synchronize()
    assert host.tolist() == [1] * 4


def test_a_host_write_under_an_upload():
    host = torch.ones(4).pin_memory()
    host.to("sim", non_blocking=True)
    host.zero_()
    torch.sim.synchronize()

    assert "the host wrote to pinned memory" in torch.sim.take_races()


@pytest.mark.world(size=2)
@pytest.mark.parametrize("waits", [True, False])
def test_a_collective_is_an_access(waits):
    work = dist.all_reduce(x := ones(), async_op=True)
    if waits:
        work.wait()
    assert x.tolist() == [2] * 4

    assert ("c10d::allreduce_" in torch.sim.take_races()) != waits


@pytest.mark.world(size=2)
def test_an_asynchronous_collective_does_not_block_the_host(world):
    if world.rank:
        dist.recv(ones(), 0)
    work = dist.all_reduce(ones(), async_op=True)
    if not world.rank:
        dist.send(ones(), 1)
    assert work.wait()


@pytest.mark.world(size=2)
def test_dropout_is_replayed_and_the_devices_own_draws_are_named(world):
    def check(loss):
        model = lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3)  # noqa: E731
        shardcheck.check_parity(world, model, lambda rank: torch.randn(3, 2, 4), loss)

    check(lambda model, x: (model(x) * x).mean())
    check(lambda model, x: (model(x) * torch.empty_like(x).bernoulli_()).mean())
    check(lambda model, x: (model(x)[torch.randperm(3, device=x.device)] * x).mean())
    with pytest.raises(shardcheck.ParityError, match="randomness that cannot be replayed"):
        check(lambda model, x: (torch.dropout(model(x), 0.5, True) * x).mean())


@pytest.mark.world(size=2)
def test_what_nccl_refuses_is_refused(world):
    with pytest.raises(RuntimeError, match="NCCL refuses to receive from any source"):
        dist.recv(ones())
    with pytest.raises(ValueError, match="Cannot use a bitwise ReduceOp with NCCL"):
        dist.all_reduce(ones().int(), dist.ReduceOp.BOR)
    for group in (world.group, world.mesh(a=2, b=1).get_group("a")):
        dist.all_reduce(ones(), group=group)
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))
    dist.all_gather_object(ranks := [None, None], world.rank)
    assert ranks == [0, 1]


@pytest.mark.world(size=2)
def test_a_host_tensor_fails_the_test():
    dist.all_reduce(torch.ones(1))


@pytest.mark.world(size=2)
def test_tags_are_ignored(world):
    first, second = ones(1), ones(1) * 2
    if world.rank:
        works = [dist.isend(first, 0, tag=1), dist.isend(second, 0, tag=2)]
    else:
        works = [dist.irecv(second, 1, tag=2), dist.irecv(first, 1, tag=1)]

    assert all(work.wait() for work in works)
    assert (first.item(), second.item()) == ((1, 2) if world.rank else (2, 1))


@pytest.mark.world(size=2)
@pytest.mark.parametrize("waits", [True, False])
def test_a_future_orders_only_its_callbacks_and_those_who_wait(waits):
    future = dist.all_reduce(x := ones(), async_op=True).get_future()
    future = future.then(lambda done: done.value()[0].div_(2))
    if waits:
        future.wait()
    assert x.tolist() == [1] * 4

    assert bool(torch.sim.take_races()) != waits


@pytest.mark.world(size=2)
def test_ddp_overlaps_its_reductions_without_a_race(world):
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1, bias=False).to("sim"))
    for _ in range(3):
        model.zero_grad()
        model(ones() * world.rank).sum().backward()

    assert model.module.weight.grad.tolist() == [[0.5] * 4]


@pytest.mark.world(size=2)
def test_a_wait_can_time_out(world):
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="timed out"):
            dist.all_reduce(ones(), async_op=True).wait(timedelta(seconds=0.6))


@pytest.mark.world(size=2)
def test_sync_batch_norm_equals_batch_norm_on_the_joined_batch(world):
    whole, weights = torch.randn(5, 3, 4), torch.randn(5, 3, 4)
    own = slice(0, 2) if world.rank == 0 else slice(2, 5)
    reference = nn.BatchNorm1d(3)
    nn.init.normal_(reference.weight)
    model = nn.SyncBatchNorm(3).to("sim")
    model.load_state_dict(reference.state_dict())
    x = whole[own].to("sim").requires_grad_()

    (output := model(x)).backward(weights[own].to("sim"))
    (expected := reference(whole.requires_grad_())).backward(weights)

    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    torch.testing.assert_close(
        [output, x.grad, model.weight.grad, model.bias.grad, model.running_var],
        [
            expected[own],
            whole.grad[own],
            *(p.grad for p in reference.parameters()),
            reference.running_var,
        ],
        check_device=False,
    )


@pytest.mark.world(size=2)
def test_buffers_of_any_shape_are_gathered_and_scattered_flat(world):
    gathered, scattered = ones(2, 3, 2), ones(2, 3)

    dist.all_gather_into_tensor(gathered, ones(6) * world.rank)
    dist.reduce_scatter_tensor(scattered, gathered, dist.ReduceOp.AVG)

    assert gathered.flatten().tolist() == [0] * 6 + [1] * 6
    assert scattered.flatten().tolist() == [world.rank] * 6
    dist.group.WORLD.reduce_scatter_tensor_coalesced([flat := ones(6)], [gathered]).wait()
    assert flat.tolist() == [2 * world.rank] * 6


@pytest.mark.parametrize(("causal", "masked"), [(False, False), (True, False), (False, True)])
def test_fused_attention_equals_the_hosts(causal, masked):
    on_host = [torch.randn(2, 3, length, 4) for length in (5, 7, 7)]
    on_host += [torch.randn(2, 3, 5, 7).index_fill(2, torch.tensor(1), -torch.inf)] * masked

    def attend(tensors, kernel):
        with sdpa_kernel(kernel):
            leaves = [tensor.detach().requires_grad_() for tensor in tensors]
            output = nn.functional.scaled_dot_product_attention(*leaves, is_causal=causal)
        return output, *torch.autograd.grad(output.square().sum(), leaves)

    fused = attend([tensor.to("sim") for tensor in on_host], SDPBackend.EFFICIENT_ATTENTION)

    assert "EfficientAttention" in fused[0].grad_fn.name()
    torch.testing.assert_close(fused, attend(on_host, SDPBackend.MATH), check_device=False)


def test_a_rank_can_send_to_itself():
    sent, received = [ones() * 2, ones() * 3], [ones(), ones()]
    group = dist.group.WORLD

    works = [group.recv([received[0]], 0, 0), *(group.send([x], 0, 0) for x in sent)]
    for work in (*works, group.recv([received[1]], 0, 0)):
        work.wait()

    assert [x.tolist() for x in received] == [[2] * 4, [3] * 4]


def test_a_fused_step_takes_its_learning_rate_from_the_host():
    (parameter := nn.Parameter(ones())).grad = ones()

    torch.optim.Adam([parameter], lr=torch.tensor([0.5]), fused=True).step()

    torch.testing.assert_close(parameter.detach(), ones() / 2)


def test_memory_statistics_have_cudas_names():
    before = torch.sim.memory_stats()["active_bytes.all.current"]
    held = ones(256)

    assert torch.sim.memory_stats()["active_bytes.all.current"] == before + held.nbytes


def test_a_lazy_clone_is_a_copy():
    copy = (x := ones())._lazy_clone().add_(1)

    assert (x.sum().item(), copy.sum().item()) == (4, 8)


@pytest.mark.world(size=2)
def test_sync_batch_norm_is_checked_against_the_global_batch(world):
    check = partial(
        shardcheck.check_parity,
        world,
        lambda: nn.Sequential(nn.Linear(4, 4), nn.SyncBatchNorm(4)),
        lambda index: torch.randn(3, 4),
        lambda model, x: (model(x) - x).square().mean(),
        lambda model, mesh: nn.parallel.DistributedDataParallel(model),
    )

    check(global_batch=True)
    with pytest.raises(shardcheck.ParityError, match="pass global_batch=True"):
        check()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["mse_loss", "smooth_l1_loss"])
def test_a_mean_loss_gives_no_warning(name):
    assert getattr(torch.nn.functional, name)(ones(), ones()).item() == 0


def test_a_streams_context_can_be_entered_again(side):
    context, usual = torch.sim.stream(side), torch.sim.current_stream()
    for _ in range(2):
        with context:
            assert torch.sim.current_stream() == side
        assert torch.sim.current_stream() == usual


def test_the_default_stream_stays_the_same_inside_another():
    first = torch.sim.current_stream()
    with torch.sim.stream(torch.sim.Stream()):
        assert torch.sim.default_stream() == first != torch.sim.current_stream()


@pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="torch has no get_kernel")
@pytest.mark.world(size=2, timeout=20)
def test_a_kernel_that_is_called_directly_lets_other_threads_run_while_it_waits(world):
    store, x = dist.distributed_c10d._get_default_store(), ones()
    if world.rank:
        store.wait(["go"])
    work = dist.all_reduce(x, async_op=True)
    (timer := threading.Timer(0.2, store.set, ["go", ""])).start()

    kernel = torch.library.get_kernel(torch.ops.aten.neg.default, "PrivateUse1")
    kernel.call_boxed(torch._C._dispatch_keys(x), x)

    work.wait(), timer.join()
    assert "aten::neg" in torch.sim.take_races()  # It did not wait for the work.


@pytest.mark.world(size=3)
def test_all_to_all_takes_lists_of_unequal_tensors(world):
    def piece(sender, receiver):
        return torch.arange((sender + 2 * receiver) * 2.0).view(-1, 2) + 100 * sender

    sent = [piece(world.rank, other).to("sim") for other in range(3)]
    received = [torch.empty_like(piece(other, world.rank), device="sim") for other in range(3)]

    dist.all_to_all(received, sent, async_op=True).wait()

    assert [x.tolist() for x in received] == [piece(r, world.rank).tolist() for r in range(3)]


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("lowered", ["weights", "statistics", "both", "neither"])
@pytest.mark.parametrize("trains", [True, False])
def test_batch_norm_takes_half_precision_beside_float32(half, lowered, trains):
    def results(device, dtype, of_weights, of_statistics):
        x = torch.arange(24.0).view(4, 3, 2).sin().to(half).to(device, dtype).requires_grad_()
        weight, bias = (
            torch.full([3], v).to(device, of_weights).requires_grad_() for v in (2, 0.5)
        )
        mean, variance = (torch.full([3], v).to(device, of_statistics) for v in (0.25, 2))
        y = nn.functional.batch_norm(x, mean, variance, weight, bias, trains)
        (y * x.detach().flip(0)).sum().backward()
        assert (y.dtype, weight.grad.dtype, mean.dtype) == (dtype, of_weights, of_statistics)
        return [each.cpu().double() for each in (y, x.grad, weight.grad, bias.grad, mean, variance)]

    dtypes = (
        half if lowered in (name, "both") else torch.float32 for name in ("weights", "statistics")
    )

    exact = results("cpu", *[torch.float64] * 3)
    torch.testing.assert_close(results("sim", half, *dtypes), exact, atol=0.05, rtol=0.02)


@pytest.mark.world(size=2)
def test_float8_travels_as_it_does_over_nccl(world):
    whole = torch.empty(4, dtype=torch.float8_e4m3fn, device="sim")

    dist.all_gather_into_tensor(whole, (ones(2) + world.rank).to(whole.dtype))

    assert whole.float().tolist() == [1, 1, 2, 2]
