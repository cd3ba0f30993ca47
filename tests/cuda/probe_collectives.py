"""What a collective library does at its edges. A probe with no answer did not end."""

import itertools
import time

import pytest
import torch
import torch.distributed as dist
from asking import after, answer

Op, LARGE = dist.ReduceOp, 2**24


def grid(w, dtype=torch.float32):
    return (torch.arange(4, device=w.device) + 10 * w.rank).view(2, 2).to(dtype)


def both_ways(w, order, count):
    """Both ranks make the same two calls, in the same order, over a link that has been used both ways."""
    for source in range(2):
        dist.send(grid(w), 1 - source) if w.rank == source else dist.recv(grid(w), source)
    w.backend.synchronize()
    sent, got = (
        torch.full((count,), 1.0 + w.rank, device=w.device),
        torch.zeros(count, device=w.device),
    )
    for work in [
        getattr(dist, name)(sent if "send" in name else got, 1 - w.rank) for name in order.split()
    ]:
        if hasattr(work, "wait"):
            work.wait()
    return got[-1]


def batched(w):
    got = torch.zeros(2, 2, device=w.device)
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv, got, 1 - w.rank), dist.P2POp(dist.isend, grid(w), 1 - w.rank)]
    ):
        work.wait()
    return got


def one_way(w, sent, got):
    return after(dist.recv, got, 0) if w.rank else after(dist.send, sent, 1)


def polled(work):
    time.sleep(1.5)
    seen = work.is_completed()
    work.wait()
    return seen


def crossed(w, async_op):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.all_reduce(grid(w), group=group)
    w.backend.synchronize()
    tensors = [grid(w), grid(w)]
    works = [
        dist.all_reduce(tensor, group=group, async_op=async_op)
        for tensor, group in zip(tensors, groups[:: 1 - 2 * w.rank], strict=False)
    ]
    [work.wait() for work in works if work]
    return tensors[0]


def extra_mib(w, call):
    whole, part = torch.zeros(2, 2**22, device=w.device), torch.zeros(2**22, device=w.device)
    parts = [each.clone() for each in whole]
    w.backend.reset_peak_memory()
    before = w.backend.memory_allocated()
    call(whole, parts, part)
    return (w.backend.peak_memory() - before) // 2**20


def uneven(w):
    parts = [torch.zeros(1 + rank, device=w.device) for rank in range(2)]
    dist.all_gather(parts, torch.ones(1 + w.rank, device=w.device))
    return torch.cat(parts)


def zeros(w, *shape, dtype=torch.float32):
    return torch.zeros(shape, device=w.device, dtype=dtype)


COLLECTIVES = {
    "all_reduce of a column": lambda w: after(lambda x: dist.all_reduce(x[:, 0]), grid(w)),
    "all_reduce of a transpose": lambda w: after(dist.all_reduce, grid(w).t()),
    "all_reduce of a transpose on one rank": lambda w: after(
        dist.all_reduce, grid(w).t() if w.rank else grid(w)
    ),
    "all_gather_into_tensor of a transpose": lambda w: after(
        dist.all_gather_into_tensor, zeros(w, 4, 2), grid(w).t()
    ),
    "all_gather_into_tensor, stacked": lambda w: after(
        dist.all_gather_into_tensor, zeros(w, 2, 2, 2), grid(w)
    ),
    "all_gather_into_tensor, flat": lambda w: after(
        dist.all_gather_into_tensor, zeros(w, 8), grid(w)
    ),
    "all_gather_into_tensor of another dtype": lambda w: after(
        dist.all_gather_into_tensor, zeros(w, 4, 2), grid(w, torch.int32)
    ),
    "all_gather into columns": lambda w: after(
        lambda x: dist.all_gather(list(x.unbind(1)), grid(w)[0]), zeros(w, 2, 2)
    ),
    "all_gather of uneven sizes": uneven,
    "reduce_scatter_tensor of a transpose": lambda w: after(
        dist.reduce_scatter_tensor, zeros(w, 1, 2), grid(w).t()
    ),
    "reduce_scatter_tensor, flat": lambda w: after(
        dist.reduce_scatter_tensor, zeros(w, 2), grid(w)
    ),
    "all_to_all_single of a transpose": lambda w: after(
        dist.all_to_all_single, zeros(w, 2, 2), grid(w).t()
    ),
    "reduce, away from the root": lambda w: after(dist.reduce, grid(w), 0),
    "send of a transpose": lambda w: one_way(w, grid(w).t(), zeros(w, 2, 2)),
    "send and recv of a column": lambda w: one_way(w, grid(w)[:, 0], zeros(w, 2, 2)[:, 0]),
    **{
        f"all_reduce {op} of {dtype}": lambda w, op=op, dtype=dtype: (
            after(dist.all_reduce, grid(w, getattr(torch, dtype)), getattr(Op, op))
            .to(torch.complex64)
            .real
        )
        for op, dtype in map(
            str.split,
            [
                "SUM bool",
                "MIN bool",
                "AVG bool",
                "SUM int16",
                "SUM uint32",
                "AVG int64",
                "SUM complex64",
                "MAX complex64",
                "SUM float8_e4m3fn",
                "PRODUCT bfloat16",
            ],
        )
    },
    "broadcast of int16": lambda w: after(dist.broadcast, grid(w, torch.int16), 0),
    "all_gather_into_tensor of float8": lambda w: after(
        dist.all_gather_into_tensor,
        zeros(w, 4, 2, dtype=torch.float8_e4m3fn),
        grid(w, torch.float8_e4m3fn),
    ).float(),
    "all_reduce of no elements": lambda w: after(dist.all_reduce, zeros(w, 0)),
    "all_reduce MAX with a NaN": lambda w: after(
        dist.all_reduce, torch.tensor([float("nan"), 1.0], device=w.device).roll(w.rank), Op.MAX
    ),
    "all_reduce of a leaf that needs a gradient": lambda w: after(
        dist.all_reduce, grid(w).requires_grad_()
    ),
    "monitored_barrier": lambda w: dist.monitored_barrier(),
    "is_completed of all_reduce": lambda w: polled(dist.all_reduce(grid(w), async_op=True)),
    "is_completed of isend and irecv": lambda w: polled(
        dist.irecv(grid(w), 0) if w.rank else dist.isend(grid(w), 1)
    ),
    "extra MiB of all_gather": lambda w: extra_mib(
        w, lambda whole, parts, part: dist.all_gather(parts, part)
    ),
    "extra MiB of reduce_scatter_tensor": lambda w: extra_mib(
        w, lambda whole, parts, part: dist.reduce_scatter_tensor(part, whole.flatten())
    ),
    "batch_isend_irecv, receive first": batched,
    "two groups in crossed order, asynchronous": lambda w: crossed(w, True),
    "two groups in crossed order": lambda w: crossed(w, False),
    **{
        f"both call {order}, {size}": lambda w, order=order, count=count: both_ways(w, order, count)
        for order, size, count in [
            ("send recv", "small", 1),
            ("send recv", "large", LARGE),
            ("isend irecv", "small", 1),
            ("isend irecv", "large", LARGE),
            ("irecv isend", "small", 1),
        ]
    },
}


def laid_out(w, layout, rows=2, dtype=torch.float32):
    values = (torch.arange(rows * 2, device=w.device) + 10 * w.rank).view(rows, 2)
    values = values.float().to(dtype)
    if layout == "transposed":
        return values.t().contiguous().t()
    if layout == "strided":
        return values.repeat_interleave(2, 1)[:, ::2]
    return values


def batch(w, got, sent):
    peer = w.size - 1 - w.rank
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv, got, peer), dist.P2POp(dist.isend, sent, peer)]
    ):
        work.wait()
    return got


def coalesced(w, call, *pairs):
    with dist._coalescing_manager():
        for pair in pairs:
            call(*pair)
    return pairs[0][0]


def each(w, make):
    return [make() for _ in range(w.size)]


CALLS = {
    "all_reduce": lambda w, o, i: after(dist.all_reduce, i()),
    "broadcast": lambda w, o, i: after(dist.broadcast, i(), 0),
    "reduce": lambda w, o, i: after(dist.reduce, i(), 0),
    "all_gather": lambda w, o, i: after(dist.all_gather, each(w, o), i())[-1],
    "all_gather_into_tensor": lambda w, o, i: after(
        dist.all_gather_into_tensor, o(2 * w.size), i()
    ),
    "reduce_scatter": lambda w, o, i: after(dist.reduce_scatter, o(), each(w, i)),
    "reduce_scatter_tensor": lambda w, o, i: after(dist.reduce_scatter_tensor, o(), i(2 * w.size)),
    "all_to_all": lambda w, o, i: after(dist.all_to_all, each(w, o), each(w, i))[-1],
    "all_to_all_single": lambda w, o, i: after(dist.all_to_all_single, o(), i()),
    "batch_isend_irecv": lambda w, o, i: batch(w, o(), i()),
    "all_reduce, coalesced": lambda w, o, i: coalesced(w, dist.all_reduce, (i(),), (i(),)),
    "all_gather_into_tensor, coalesced": lambda w, o, i: coalesced(
        w, dist.all_gather_into_tensor, (o(2 * w.size), i()), (o(2 * w.size), i())
    ),
    "reduce_scatter_tensor, coalesced": lambda w, o, i: coalesced(
        w, dist.reduce_scatter_tensor, (o(), i(2 * w.size)), (o(), i(2 * w.size))
    ),
    "gather": lambda w, o, i: after(lambda parts: dist.gather(i(), parts), each(w, o))[0],
    "scatter": lambda w, o, i: after(dist.scatter, o(), each(w, i)),
}
ONE_SIDED = ("gather", "scatter")
DTYPES = "bool int8 int16 uint16 uint32 uint64 float64 complex32 complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e8m0fnu".split()


UNKNOWN_TO_NCCL = ("int16", "uint16", "uint32", "uint64", "float8_e8m0fnu")


def shown(x):
    return (x.real if x.is_complex() else x).float()


def variant(w, call, output, input):
    def maker(options):
        more = options.get("more", 0)
        return lambda rows=2: laid_out(
            w, options.get("layout"), rows + more, getattr(torch, options.get("dtype", "float32"))
        )

    return shown(CALLS[call](w, maker(output), maker(input)))


def variants(call):
    has_output = call not in ("all_reduce", "broadcast", "reduce", "all_reduce, coalesced")
    for layout in () if call == "batch_isend_irecv" else ("transposed", "strided"):
        yield f"{layout} input", {}, {"layout": layout}
        if has_output:
            yield f"{layout} output", {"layout": layout}, {}
    # After refusing a dtype for these, NCCL's group stays open and moves no more data.
    is_fragile = "all_to_all" in call or "batch" in call
    for dtype in [name for name in DTYPES if not (is_fragile and name in UNKNOWN_TO_NCCL)]:
        yield dtype, {"dtype": dtype}, {"dtype": dtype}
    if has_output and "batch" not in call and "coalesced" not in call and call != "all_to_all":
        yield "output of float64", {"dtype": "float64"}, {}
        if "all_to_all" not in call and call not in ("all_gather", "reduce_scatter"):
            yield "longer output", {"more": 2}, {}


def reduction(w, call, op, dtype):
    op = dist._make_nccl_premul_sum(2.0) if op == "PREMUL_SUM" else getattr(Op, op)
    x = (
        (
            torch.tensor([[0, 1], [3, 100]], device=w.device)
            + w.rank * torch.tensor([[0, 1], [1, 20]], device=w.device)
        )
        .float()
        .to(getattr(torch, dtype))
    )
    if call == "reduce_scatter_tensor":
        return shown(after(dist.reduce_scatter_tensor, x[0].clone(), x, op))
    return shown(
        after(dist.all_reduce, x, op) if call == "all_reduce" else after(dist.reduce, x, 0, op)
    )


def halo(w):
    buffer = torch.arange(4.0, device=w.device) + 10 * w.rank
    batch(w, buffer[:2], buffer[2:])
    return buffer


def uneven_reduce_scatter(w):
    return after(
        dist.reduce_scatter,
        zeros(w, 1 + w.rank),
        [zeros(w, 1 + rank) + 1 + w.rank for rank in range(2)],
    )


def unwaited(w):
    x = grid(w)
    dist.all_reduce(x, async_op=True)
    w.backend.synchronize()
    return x


def unwaited_pair(w):
    x = grid(w)
    work = dist.irecv(x, 0) if w.rank else dist.isend(x, 1)
    w.backend.synchronize()
    return work and x


COLLECTIVES |= {
    "a halo exchange within one buffer": halo,
    "reduce_scatter of uneven sizes": uneven_reduce_scatter,
    "all_reduce that nobody waits for": unwaited,
    "isend and irecv that nobody waits for": unwaited_pair,
    "all_reduce of a sparse tensor": lambda w: after(
        dist.all_reduce, grid(w).to_sparse()
    ).to_dense(),
    "all_reduce of channels_last": lambda w: after(
        dist.all_reduce,
        torch.ones(1, 2, 2, 2, device=w.device).to(memory_format=torch.channels_last),
    ).sum(),
    "all_reduce of an expanded tensor": lambda w: after(dist.all_reduce, zeros(w, 1).expand(2)),
    "all_reduce of a host tensor": lambda w: after(dist.all_reduce, torch.ones(1)),
    "all_gather into tensors of another shape": lambda w: after(
        dist.all_gather, [zeros(w, 4), zeros(w, 4)], grid(w)
    )[1],
    "all_gather of a scalar into rows": lambda w: after(
        dist.all_gather, [zeros(w, 1), zeros(w, 1)], grid(w).sum()
    )[1],
    "all_gather into too few tensors": lambda w: after(
        dist.all_gather, [zeros(w, 2, 2)] * 3, grid(w)
    )[1],
    "all_gather_into_tensor in place": lambda w: after(
        lambda x: dist.all_gather_into_tensor(x, x[w.rank]), grid(w)
    ),
    "reduce_scatter_tensor in place": lambda w: after(
        lambda x: dist.reduce_scatter_tensor(x[w.rank], x), grid(w)
    ),
    "reduce_scatter from tensors of another shape": lambda w: after(
        dist.reduce_scatter, zeros(w, 4), [grid(w), grid(w)]
    ),
    "all_to_all_single with splits that do not add up": lambda w: after(
        dist.all_to_all_single, zeros(w, 2, 2), grid(w), [1, 2], [1, 2]
    ),
    "all_to_all_single, flat": lambda w: after(dist.all_to_all_single, zeros(w, 4), grid(w)),
    "all_to_all_single of three rows": lambda w: after(
        dist.all_to_all_single, zeros(w, 3), zeros(w, 3)
    ),
    "gather into tensors of another shape": lambda w: after(
        lambda parts: dist.gather(grid(w), parts if not w.rank else None),
        [zeros(w, 2, 2), zeros(w, 2, 2)],
    )[1],
    "all_reduce MIN with a NaN": lambda w: after(
        dist.all_reduce, torch.tensor([float("nan"), 1.0], device=w.device).roll(w.rank), Op.MIN
    ),
    "all_reduce MAX with a NaN, in bfloat16": lambda w: after(
        dist.all_reduce,
        torch.tensor([float("nan"), 1.0], device=w.device).roll(w.rank).bfloat16(),
        Op.MAX,
    ),
    "all_reduce AVG of large float16": lambda w: after(
        dist.all_reduce, torch.full([1], 60000.0, device=w.device).half(), Op.AVG
    ),
    "the future of reduce_scatter_tensor": lambda w: (
        dist.reduce_scatter_tensor(zeros(w, 2), grid(w), async_op=True).get_future().wait()[0]
    ),
    "the future of all_gather_into_tensor": lambda w: (
        dist.all_gather_into_tensor(zeros(w, 8), grid(w), async_op=True).get_future().wait()[0]
    ),
    "the future of isend and irecv": lambda w: (
        (dist.irecv(grid(w), 0) if w.rank else dist.isend(grid(w), 1)).get_future().wait()[0]
    ),
    "the works of a batch": lambda w: len(
        [
            work.wait()
            for work in dist.batch_isend_irecv(
                [
                    dist.P2POp(dist.irecv, grid(w), 1 - w.rank),
                    dist.P2POp(dist.isend, grid(w), 1 - w.rank),
                ]
            )
        ]
    ),
    "extra MiB of reduce_scatter": lambda w: extra_mib(
        w, lambda whole, parts, part: dist.reduce_scatter(part, parts)
    ),
    "extra MiB of all_gather_into_tensor": lambda w: extra_mib(
        w, lambda whole, parts, part: dist.all_gather_into_tensor(whole, part)
    ),
    "extra MiB of all_to_all": lambda w: extra_mib(
        w, lambda whole, parts, part: dist.all_to_all(list(whole), parts)
    ),
    "extra MiB of gather": lambda w: extra_mib(
        w, lambda whole, parts, part: dist.gather(part, None if w.rank else parts)
    ),
    "extra MiB of scatter": lambda w: extra_mib(
        w, lambda whole, parts, part: dist.scatter(part, None if w.rank else parts)
    ),
    "extra MiB of all_reduce": lambda w: extra_mib(
        w, lambda whole, parts, part: dist.all_reduce(whole)
    ),
}


@pytest.mark.world(size=2)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_collective(world, name):
    answer(world, name, COLLECTIVES[name], world)


@pytest.mark.world(size=2, timeout=40)
@pytest.mark.parametrize("call", ["all_reduce", "reduce", "reduce_scatter_tensor"])
def test_reduction(world, call):
    ops = "SUM PRODUCT MIN MAX AVG BAND PREMUL_SUM".split()
    dtypes = "bool int8 int32 float16 float64 complex64 float8_e4m3fn".split()
    for op, dtype in itertools.product(ops, dtypes):
        answer(world, f"{call} by {op} of {dtype}", reduction, world, call, op, dtype)


@pytest.mark.world(size=2, timeout=30)
@pytest.mark.parametrize("call", [call for call in CALLS if call not in ONE_SIDED])
def test_pair(world, call):
    for name, output, input in variants(call):
        answer(world, f"{call}: {name}", variant, world, call, output, input)


@pytest.mark.world(size=1, timeout=40)
@pytest.mark.parametrize("call", ONE_SIDED)
def test_alone(world, call):
    """Only the root raises, so a second rank would hang."""
    for name, output, input in variants(call):
        answer(world, f"{call} on one rank: {name}", variant, world, call, output, input)
