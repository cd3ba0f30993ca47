"""Judging, shrinking and reproducing one call, with the host in the device's place."""

import math
import runpy
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from shardcheck.compat import dispatch
from shardcheck.protocol.triage import Checked, Finding
from shardcheck.triage import reproduction
from shardcheck.triage.attention import attention
from shardcheck.triage.calls import HOST, OperatorCall, results_of
from shardcheck.triage.checker import Operators
from shardcheck.triage.collective_cases import CollectiveCase
from shardcheck.triage.host_comparison import CannotCompare, HostResult
from shardcheck.triage.report import TriageEvidence
from shardcheck.triage.shrinking import Shrinker, replay
from shardcheck_backends.cpu import Cpu

aten = torch.ops.aten
HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def call_of(op, *args, **kwargs):
    return OperatorCall.capture(op, dispatch.by_name(op, args, kwargs), len(args), HOST)


def judged(kernel, op, *args, **kwargs):
    """What is said of a device that has this kernel."""
    call = call_of(op, *args, **kwargs)
    arguments = call.placed(HOST)
    return HostResult(call).mismatch(results_of(call.invoke(kernel, arguments), arguments))


def one_by_one(terms):
    total = torch.zeros_like(terms[0])
    for term in terms:
        total = total + term
    return total


def silu_backward(gradient, x):
    return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("length", [3, 64, 500])
@pytest.mark.parametrize("rows", [1, 40])
def test_a_device_may_round_each_step_and_sum_in_any_order(dtype, length, rows):
    for _ in range(5):
        x, y = torch.randn(rows, length).to(dtype), torch.randn(length, rows).to(dtype)

        def product(a, b):
            return one_by_one(a.T[:, :, None] * b[:, None])

        assert not judged(lambda x, _: one_by_one(x.T.flip(0)), aten.sum.dim_IntList, x, [1])
        assert not judged(product, aten.mm.default, x, y)
        assert not judged(silu_backward, aten.silu_backward.default, x, y.T)


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float32, 1.0002), (torch.float16, 1.01), (torch.bfloat16, 1.04)]
)
def test_a_small_error_of_scale_is_found(dtype, factor):
    x = torch.randn(32, 32).to(dtype)

    assert judged(lambda x: x.tanh() * factor, aten.tanh.default, x)
    assert judged(lambda a, b: a @ b * factor, aten.mm.default, x, x)


@pytest.mark.parametrize("value", [0, math.nan, math.inf])
def test_one_wrong_element_is_named(value):
    def kernel(x):
        (y := x.exp())[2, 1] = value
        return y

    found = judged(kernel, aten.exp.default, torch.rand(30, 30))

    assert "wrong in 1 of 900 elements; at [2, 1]" in found.text and "float32 allows" in found.text


def test_a_mask_hides_no_error_beside_it():
    x, mask = torch.randn(8, 8), torch.full((8, 8), -1e9).triu(1)

    assert judged(lambda x, mask: 1.01 * x + mask, aten.add.Tensor, x, mask)


def test_a_cast_must_round_to_the_nearest():
    def truncated(x, dtype):
        return (x.view(torch.int32) & -(2**16)).view(torch.float32).to(dtype)

    found = judged(truncated, aten._to_copy.default, torch.randn(9), dtype=torch.bfloat16)

    assert "no error is allowed" in found.text


def test_a_kernel_may_not_change_its_input_or_the_form_of_its_result():
    x = torch.randn(4)

    assert judged(lambda x: x.neg_().clone(), aten.neg.default, x).label == "self"
    assert "float64" in judged(lambda x: -x.double(), aten.neg.default, x).text


def test_arguments_keep_their_aliasing_strides_and_alignment():
    whole = torch.arange(100.0)
    a, b = call_of(aten.add_.Tensor, whole[35:55:2], whole[35:45]).placed(HOST).values()

    a += 100

    assert (a.stride(), a.storage_offset(), b[:2].tolist()) == ((2,), 3, [135, 36])


def test_any_of_tied_elements_may_be_picked():
    x = torch.tensor([[1.0, 5, 5, 0], [2, 2, 2, 2]])
    last, wrong = torch.tensor([2, 3]), torch.tensor([0, 3])

    assert not judged(lambda *_: last, aten.argmax.default, x, 1)
    assert not judged(lambda *_: (x.amax(1), last), aten.max.dim, x, 1)
    assert not judged(lambda *_: (x.amax(1, True), last[:, None]), aten.topk.default, x, 1)
    assert judged(lambda *_: (x.amax(1), wrong), aten.max.dim, x, 1)
    assert judged(lambda *_: wrong + 9, aten.argmax.default, x, 1)


def test_what_has_many_right_answers_is_not_checked():
    x, index = torch.randn(3), torch.tensor([1, 1, 2])
    calls = [
        call_of(aten.native_dropout.default, x, 0.5, True),
        call_of(aten.scatter.src, x, 0, index, x),
        call_of(aten.index_put.default, x, [index], x),
        call_of(aten._linalg_eigh.default, torch.eye(2)),
    ]
    for call in calls:
        with pytest.raises(CannotCompare):
            HostResult(call)

    assert judged(lambda *_: -x, aten.scatter.src, x, 0, torch.tensor([1, 0, 2]), x)


def test_garbage_in_new_memory_blames_nothing():
    x = torch.tensor([3e38, 3e38, -3e38, math.nan, 1e-42])

    assert not judged(lambda x: one_by_one(x.flip(0)), aten.sum.default, x[:3])
    assert not judged(lambda x, _: (x * 2).where(x.abs() > 1e-38, 0), aten.mul.Tensor, x, 2)


@pytest.mark.parametrize("is_causal", [False, True])
def test_plain_attention_is_the_fused_one(is_causal):
    shapes = (2, 4, 5, 8), (2, 2, 5, 8), (2, 2, 5, 8)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    wanted = functional.scaled_dot_product_attention(*inputs, is_causal=is_causal, enable_gqa=True)
    gradient = torch.randn_like(wanted)

    out, sums = attention(*inputs, is_causal=is_causal)
    gradients = attention(*inputs, is_causal=is_causal, grad_out=gradient, out=out, logsumexp=sums)

    expected = wanted, *torch.autograd.grad(wanted, inputs, gradient)
    torch.testing.assert_close((out, *gradients), expected)


def test_the_mode_sees_backward_the_optimizer_and_the_inside_of_a_kernel():
    class Listing(dispatch.Mode):
        def on_operator(self, op, args, kwargs):
            seen.append(dispatch.name_of(op))
            return op(*args, **kwargs)

    seen, layer = [], torch.nn.Linear(2, 2)
    with Listing():
        functional.silu(layer(torch.ones(2))).sum().backward()
        torch.optim.SGD(layer.parameters(), foreach=True).step()
    assert {"aten.silu_backward", "aten._foreach_add_"} <= {*seen}

    x, seen = torch.ones(1), []
    Listing().look_inside(aten._foreach_neg.default, HOST, [x])
    assert seen == ["aten.neg"]


def test_an_error_that_the_host_has_too_is_not_the_devices():
    wrong = []
    with Operators("cpu", lambda *found: wrong.append(found)), pytest.raises(RuntimeError):
        torch.ones(2, 3) @ torch.ones(2, 3)

    assert wrong == []


@pytest.fixture
def device(monkeypatch):
    """Gives replayed calls a device whose results are doubled where a condition holds."""

    def install(is_wrong):
        def on_device(call):
            arguments = call.placed(HOST)
            output = call.invoke(call.op, arguments)
            is_doubled = is_wrong(*arguments.values())
            return results_of(
                output[0] * 2 if is_doubled and type(output) is list else output * (1 + is_doubled),
                arguments,
            )

        monkeypatch.setattr(OperatorCall, "on_device", on_device)

    return install


def shrunk(call):
    shrinker = Shrinker(call, replay(call), tries=1)
    shrinker.shrink()
    return shrinker


@pytest.mark.parametrize(
    ("is_wrong", "shapes"),
    [
        (lambda a, b: True, [(1, 1), (1, 1)]),
        (lambda a, b: a.size(1) > 37, [(1, 38), (38, 1)]),
        (lambda a, b: not b.is_contiguous(), [(1, 1), (1, 2)]),
    ],
    ids=["always", "large", "strided"],
)
def test_inputs_shrink_to_the_smallest_that_fail(device, is_wrong, shapes):
    device(is_wrong)
    call = call_of(aten.mm.default, torch.randn(50, 90), torch.randn(90, 140)[:, ::2])

    assert [tuple(tensor.shape) for tensor in shrunk(call).call.tensors] == shapes


@pytest.mark.parametrize(
    "make",
    [
        lambda x: call_of(aten.add_.Tensor, x[1:, 3:], x[:-1, 3:].clone(), alpha=-math.inf),
        lambda x: call_of(aten.mul.Tensor, x[:3], x[5:8]),
        lambda x: call_of(aten.sum.dim_IntList, x.bfloat16().T, [0], dtype=torch.float32),
        lambda x: call_of(aten.index.Tensor, x, [None, torch.arange(99) % 7]),
    ],
    ids=["in place", "shared", "dtype", "indices"],
)
def test_a_reproduction_has_the_calls_inputs_and_passes_where_it_is_right(make, tmp_path):
    call = make(torch.randn(20, 30))
    label, wanted = next(iter(call.on_device().items()))
    mismatch = replace(judged(torch.exp, aten.neg.default, torch.ones(1)), label=label)
    source = reproduction.of_operator("it", Cpu("cpu"), call, mismatch, tries=1)
    (path := tmp_path / "it.py").write_text(source)

    assert runpy.run_path(str(path))["run"]("cpu").equal(wanted) and "shardcheck" not in source


def test_a_sum_over_ranks_may_round_but_not_lose_a_term():
    case = CollectiveCase("allreduce_", torch.bfloat16, [[1]] * 8, [[]] * 8, [], unit=1000)
    given = [[torch.randn(1000).bfloat16()] for _ in range(8)]
    terms = [own[0] for own in given]

    assert case.error(0, given, [one_by_one(terms)]) == ""
    assert "rank 0 is wrong" in case.error(0, given, [one_by_one(terms[1:])])


def test_an_error_or_a_silence_counts_only_if_it_ended_the_run():
    evidence = TriageEvidence()
    evidence.take(0, Finding("aten.mm", "raises", error="RuntimeError: no kernel"))
    evidence.take(1, Finding("aten.tanh", "never returns"))

    assert evidence.first("AssertionError") is None
    assert evidence.first("rank 0 failed: RuntimeError: no kernel")[0] == 0
    evidence.lost.add(1)
    assert evidence.first("a crash")[0] == 1


def test_a_run_that_ended_early_clears_no_operator():
    evidence = TriageEvidence(checked={0: Checked(operators=5)})

    assert "every operator is right" in evidence.nothing_found("")[0]
    assert "not finished" in evidence.nothing_found("", cut_short="timed out")[0]
    assert "not finished" in TriageEvidence().nothing_found("")[0]
