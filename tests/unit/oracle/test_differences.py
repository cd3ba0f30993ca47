"""From two records to a verdict, in one process."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardcheck.compat import recurrent
from shardcheck.oracle import measures, tolerance
from shardcheck.oracle.differences import could_not_fail, first_difference
from shardcheck.oracle.findings import Evidence, Measure
from shardcheck.oracle.masks import MaskReplay
from shardcheck.oracle.record import Record, Reference, settings_of, whole_parts
from shardcheck.oracle.recorder import StepRecorder
from shardcheck.oracle.tensors import buffers_of, gradients_of, parameters_of
from shardcheck.protocol.channel import decode, encode

BATCH = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def record_of(change=id, loss=lambda model, x: model(x).square().mean(), masks=None, rate=0.1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5), nn.Linear(6, 2))
    model.register_buffer("count", torch.ones(2))
    optimizer, recorder = torch.optim.SGD(model.parameters(), rate), StepRecorder()

    def values():
        return whole_parts({name: p.detach().clone() for name, p in parameters_of(model).items()})

    change(model)
    record = Record({name: p.shape for name, p in parameters_of(model).items()}, values())
    recorder.begin(record, masks and MaskReplay(masks))
    torch.manual_seed(1 if masks else 2)
    with recorder.watching(dict(model.named_modules())):
        loss(model, BATCH).backward()
    record.gradients, record.buffers = whole_parts(gradients_of(model)), buffers_of(model)
    record.settings = {n: settings_of(optimizer)[p] for n, p in parameters_of(model).items()}
    optimizer.step()
    record.updated = values()
    return record


def verdict(**options):
    reference = Reference([record_of()])
    record = record_of(masks=reference.own.masks, **options)
    found = measures.findings_of(reference, record, 0, 1, 1)
    found.measures += measures.activations(reference, record, 0)
    return first_difference(Evidence([decode(encode(found))]))


def scale_gradient(model):
    model[0].bias.register_hook(lambda gradient: gradient * 1.001)


def scale_output(model):
    model[2].forward = lambda x: nn.Linear.forward(model[2], x) * 1.001


def recomputed(preserves):
    def loss(model, x):
        output = checkpoint(model, x, use_reentrant=False, preserve_rng_state=preserves)
        return output.square().mean()

    return loss


@pytest.mark.parametrize("options", [{}, {"loss": recomputed(True)}])
def test_a_run_with_another_seed_agrees_once_it_has_the_masks(options):
    assert verdict(**options) is None


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"change": lambda m: m[0].bias.data.add_(1e-3)}, "initial value", "of 0.bias is wrong"),
        ({"change": lambda m: m[1].eval()}, "mode", "'1' is in eval mode"),
        ({"change": lambda m: setattr(m[1], "p", 0.4)}, "dropout rate", "is 0.4, and the"),
        ({"loss": recomputed(False)}, "recomputation", "when backward recomputes it"),
        ({"change": scale_output}, "activation", "output 0 of 2 is wrong"),
        ({"loss": lambda m, x: m(x).square().mean() + 1}, "loss", "the loss is wrong"),
        ({"change": scale_gradient}, "gradient", "1.001 times the reference's"),
        ({"change": lambda m: m.count.add_(1)}, "buffer", "the buffer count is wrong"),
        ({"rate": 0.2}, "update", "moved 2 times as far"),
    ],
)
def test_the_first_thing_that_differs_is_found(options, kind, words):
    found = verdict(**options)

    assert (found.kind, found.is_fault) == (kind, True) and words in found.text


def test_what_the_noise_of_a_twin_explains_is_allowed():
    own = Measure("gradient", "w", error=5e-4, allowed=1e-5, scale=1.0)
    quiet, noisy = copy.copy(own), copy.copy(own)

    tolerance.allow_for_noise([quiet], [Measure("gradient", "w", 1e-6, 1e-5, 1.0)])
    tolerance.allow_for_noise([noisy], [Measure("gradient", "w", 1e-4, 1e-5, 1.0)])

    assert (quiet.is_wrong, noisy.is_wrong) == (True, False)


@pytest.mark.parametrize("is_scalar", [False, True])
def test_a_scalar_may_be_as_noisy_as_another(is_scalar):
    errors = {"gain": 1e-6, "other gain": 1e-3, "a": 1e-6, "b": 1e-6}
    rerun = [Measure("gradient", n, e, 1e-5, 1.0, is_scalar="gain" in n) for n, e in errors.items()]
    own = Measure("gradient", "gain", 1e-3, 1e-5, 1.0, is_scalar=is_scalar)

    tolerance.allow_for_noise([own], rerun)

    assert own.is_wrong != is_scalar


def test_gradients_that_vanish_do_not_make_a_tolerance_wide():
    vanishing = [Measure("gradient", name, 0, 1e-4, 1e-6) for name in "ab"]

    assert tolerance.too_wide([*vanishing, Measure("gradient", "w", 0, 1e-3, 1.0)]) == 0
    assert tolerance.too_wide([*vanishing, Measure("gradient", "w", 0, 0.3, 1.0)]) == 0.3


def test_a_run_that_could_not_have_failed_is_no_pass():
    assert could_not_fail(True, True) is None
    assert [could_not_fail(*flags).is_fault for flags in ((0, 1), (1, 0))] == [False, False]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_recurrent_kernel_gives_the_same_layer_by_layer(kind, is_packed, monkeypatch):
    layer, x = kind(4, 3, 3, dropout=0.5, bidirectional=True), torch.randn(5, 2, 4)
    x = nn.utils.rnn.pack_padded_sequence(x, [5, 3]) if is_packed else x
    expected, rates = layer.eval()(x), []

    with StepRecorder().install():
        monkeypatch.setattr(recurrent.functional, "dropout", lambda x, p: rates.append(p) or x)
        got = layer.train()(x)
        monkeypatch.undo()

    assert rates == [0.5, 0.5]
    torch.testing.assert_close((got[0].data, got[1]), (expected[0].data, expected[1]))
