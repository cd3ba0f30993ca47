"""What a device does at its edges."""

import pytest
import torch
import torch.nn.functional as F
from asking import after, answer
from torch import nn


def attention(x, dtype=torch.bfloat16, width=64, groups=4, **options):
    q, k = (x.new_ones(2, heads, 128, width, dtype=dtype).requires_grad_() for heads in (4, groups))
    if "attn_mask" in options:
        options["attn_mask"] = x.new_ones(2, 1, 128, 128, dtype=options["attn_mask"])
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.shape[-3:] == (4, 128, 128) and t.stride(-3) > 0) or t, lambda t: t
    ):
        F.scaled_dot_product_attention(q, k, k, enable_gqa=groups < 4, **options)
    return "keeps the scores" if any(kept) else "fused"


def deterministic(call):
    torch.use_deterministic_algorithms(True)
    try:
        return call() is None or True
    finally:
        torch.use_deterministic_algorithms(False)


def index():
    return torch.tensor([0, 1])


DEVICE = {
    "a host index into a device tensor": lambda x: x[index()].shape,
    "a device index into a host tensor": lambda x: x.cpu()[index().to(x.device)].shape,
    "index_select with a host index": lambda x: x.index_select(0, index()).shape,
    "gather with a host index": lambda x: x.gather(0, index()[None]).shape,
    "embedding of host tokens": lambda x: F.embedding(index(), x).shape,
    "cross_entropy with host labels": lambda x: F.cross_entropy(x[:2], index()).shape,
    "masked_fill with a host mask": lambda x: x.masked_fill(x.cpu() > 0, 0).shape,
    "where with a host scalar": lambda x: (
        torch.where(torch.tensor(True), x, torch.tensor(0.0)).shape
    ),
    "a device scalar plus a host tensor": lambda x: (x.sum() + torch.ones(2)).shape,
    "a host scalar, in place, plus a device scalar": lambda x: (
        torch.tensor(0.0).add_(x.sum()).shape
    ),
    "cat with an empty host tensor": lambda x: torch.cat([torch.tensor([]), x[0]]).shape,
    "stack with a host scalar": lambda x: torch.stack([x.sum(), torch.tensor(0.0)]).shape,
    "assigning a host tensor to a slice": lambda x: x.clone().__setitem__(slice(1), torch.ones(4)),
    "assigning a host tensor through an index": lambda x: x.clone().__setitem__(
        index(), torch.ones(2, 4)
    ),
    "equal to a host tensor": lambda x: torch.equal(x, x.cpu()),
    "a host generator for a device tensor": lambda x: (
        torch.randn(2, device=x.device, generator=torch.Generator()).shape
    ),
    "a device generator for a host tensor": lambda x: (
        torch.randperm(2, generator=torch.Generator(x.device)).shape
    ),
    "numpy of a device tensor": lambda x: x.numpy().shape,
    "pinning a device tensor": lambda x: x.pin_memory().shape,
    "a download that does not block is pinned": lambda x: x.to(
        "cpu", non_blocking=True
    ).is_pinned(),
    "packing with device lengths": lambda x: len(
        nn.utils.rnn.pack_padded_sequence(x[None], x.new_ones(1).long(), batch_first=True)
    ),
    "a product of integers": lambda x: (x.long() @ x.long()).dtype,
    "an inverse in half precision": lambda x: (
        torch.linalg.inv(torch.eye(2, device=x.device).half()).dtype
    ),
    "an FFT in half precision": lambda x: torch.fft.rfft(x.half()).dtype,
    "a float32 product of bfloat16": lambda x: (
        torch.mm(x.bfloat16(), x.bfloat16(), out_dtype=torch.float32).dtype
    ),
    "layer norm of bfloat16 with float32 weights": lambda x: (
        F.layer_norm(x.bfloat16(), (4,), x[0], x[0]).dtype
    ),
    "softmax from float16 to float32": lambda x: x.half().softmax(0, dtype=torch.float32).dtype,
    "cdist in bfloat16": lambda x: torch.cdist(x.bfloat16(), x.bfloat16()).dtype,
    "a GRU cell": lambda x: nn.GRUCell(4, 4).to(x.device)(x).shape,
    "backward through an LSTM in eval": lambda x: (
        nn.LSTM(4, 4).to(x.device).eval()(x)[0].sum().backward()
    ),
    "a sparse gradient": lambda x: (
        after(
            lambda e: e(index().to(x.device)).sum().backward(),
            nn.Embedding(4, 4, sparse=True).to(x.device),
        ).weight.grad.layout
    ),
    "capturable Adam": lambda x: torch.optim.Adam(
        [after(lambda p: p.sum().backward(), nn.Parameter(x.clone()))], capturable=True
    ).step(),
    "unscaling bfloat16 gradients": lambda x: torch._amp_foreach_non_finite_check_and_unscale_(
        [x.bfloat16()], x.new_zeros(1), x.new_ones(1)
    ),
    "deterministic histc": lambda x: deterministic(lambda: x.histc()),
    "deterministic cross_entropy over a sequence": lambda x: deterministic(
        lambda: F.cross_entropy(x[None], x.long()[:1])
    ),
    "attention": attention,
    "attention in float32": lambda x: attention(x, torch.float32),
    "attention in float64": lambda x: attention(x, torch.float64),
    "attention with dropout": lambda x: attention(x, dropout_p=0.1),
    "attention with a mask": lambda x: attention(x, attn_mask=torch.bool),
    "attention with a bias": lambda x: attention(x, attn_mask=torch.bfloat16),
    "attention with grouped heads": lambda x: attention(x, groups=2),
    "attention with grouped heads, in float32": lambda x: attention(x, torch.float32, groups=2),
    "attention with grouped heads and a mask": lambda x: attention(
        x, groups=2, attn_mask=torch.bool
    ),
    "attention with heads of 20, and a mask": lambda x: attention(
        x, width=20, attn_mask=torch.bool
    ),
    "attention with heads of 512": lambda x: attention(x, width=512),
}
OF_BFLOAT16 = """x.exp() x.log() x.log1p() x.pow(2) x.rsqrt() x.sum() x.mean() x.cumsum(0) x.norm() x.softmax(0) x.log_softmax(0)
x.logsumexp(0) x.var() F.softplus(x) F.gelu(x) F.layer_norm(x,(4,)) F.rms_norm(x,(4,)) F.group_norm(x,2) F.mse_loss(x,x)
F.l1_loss(x,x) F.kl_div(x,x,reduction='sum') F.cross_entropy(x,y.long()[0]) F.binary_cross_entropy(x,x) F.binary_cross_entropy_with_logits(x,x)
F.cosine_similarity(x,x) F.interpolate(x[None],scale_factor=2) F.pad(x[None],(1,1),'reflect')
torch.cdist(x,x) torch.addcmul(x,y,y) torch.dot(x[0],y[0]) torch.atan2(x,y) x.scatter_add(0,y.long(),y) torch.cat([x,y]) y@y y@y[0]
torch.einsum('ab,bc',y,y) torch.linalg.vecdot(y,y) torch.linalg.multi_dot([y,y]) F.conv_transpose1d(y[None],y[...,None])
F.grid_sample(x[None,None],y.view(1,2,4,2),align_corners=False)""".split()


def under_autocast(x, expression):
    with torch.autocast(x.device.type, torch.bfloat16):
        return eval(expression, globals(), {"x": x.bfloat16(), "y": x}).dtype


def sparse_step(x, optimizer):
    table = nn.Embedding(4, 4, sparse=True, _weight=x.clone())
    for _ in range(2):
        table(index().to(x.device)).sum().backward()
    optimizer(table.parameters(), lr=0.5).step()
    return table.weight.sum().round()


def recurrent(x, kind, dtype=None, **options):
    module = kind(4, 4, **options).to(x.device)
    with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
        output = module(x)
    output = output[0] if isinstance(output, tuple) else output
    output.sum().backward()
    return output.dtype


def fp8(x, **options):
    a = x.new_ones(32, 32).to(torch.float8_e4m3fn)
    return torch._scaled_mm(
        a,
        options.pop("b", lambda a: a.t())(a),
        *options.pop("scales", [x.new_ones(())] * 2),
        out_dtype=torch.bfloat16,
    )[0, 0]


DEVICE |= {
    **{
        f"a sparse gradient under {o.__name__}": lambda x, o=o: sparse_step(x, o)
        for o in (torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad, torch.optim.Adam)
    },
    "a sparse gradient of a bag": lambda x: (
        after(
            lambda e: e(index()[None].to(x.device)).sum().backward(),
            nn.EmbeddingBag(4, 4, sparse=True).to(x.device),
        ).weight.grad.layout
    ),
    "a product of a sparse tensor": lambda x: torch.sparse.mm(x.to_sparse(), x).sum(),
    "a sparse tensor to the host": lambda x: x.to_sparse().cpu().to_dense().sum(),
    **{
        f"{k.__name__} under autocast to {d}": lambda x, k=k, d=d: recurrent(x, k, d)
        for k in (nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell)
        for d in (None, torch.bfloat16, torch.float16)
    },
    "an LSTM with a projection": lambda x: recurrent(x, nn.LSTM, proj_size=2),
    "an LSTM in bfloat16": lambda x: (
        nn.LSTM(4, 4).to(x.device, torch.bfloat16)(x.bfloat16())[0].dtype
    ),
    "backward through a GRU in eval": lambda x: (
        nn.GRU(4, 4).to(x.device).eval()(x)[0].sum().backward()
    ),
    "bmm with out_dtype": lambda x: (
        torch.bmm(x[None].half(), x[None].half(), out_dtype=torch.float32).dtype
    ),
    "addmm with out_dtype": lambda x: (
        torch.addmm(x, x.half(), x.half(), out_dtype=torch.float32).dtype
    ),
    "baddbmm with out_dtype": lambda x: (
        torch.baddbmm(x[None], x[None].half(), x[None].half(), out_dtype=torch.float32).dtype
    ),
    "mm with a narrower out_dtype": lambda x: torch.mm(x, x, out_dtype=torch.float16).dtype,
    "a product of int8": lambda x: torch._int_mm(*[x.new_ones(32, 32, dtype=torch.int8)] * 2)[0, 0],
    "a small product of int8": lambda x: torch._int_mm(x.char(), x.char())[0, 0],
    "a product of float8": fp8,
    "a product of float8, by rows": lambda x: fp8(x, scales=[x.new_ones(32, 1), x.new_ones(1, 32)]),
    "a product of float8, row-major": lambda x: fp8(x, b=lambda a: a),
    "a grouped product": lambda x: torch._grouped_mm(
        x.new_ones(32, 16).bfloat16(),
        x.new_ones(2, 16, 16).bfloat16(),
        torch.tensor([16, 32], device=x.device).int(),
    )[0, 0],
    "adding float8": lambda x: (x.to(torch.float8_e4m3fn) + x.to(torch.float8_e4m3fn)).dtype,
    "fused Adam with a host step": lambda x: torch._fused_adam_(
        [x.clone()],
        [x],
        [x.clone()],
        [x.clone()],
        [],
        [x.new_ones(())],
        lr=torch.tensor(0.1),
        beta1=0.9,
        beta2=0.9,
        weight_decay=0,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    ),
    "foreach with a host scalar": lambda x: torch._foreach_mul([x], torch.tensor(2.0))[0].sum(),
    "batch norm of bfloat16 with float32 weights": lambda x: (
        nn.BatchNorm1d(4).to(x.device)(x.bfloat16()).dtype
    ),
    "group norm of bfloat16 with float32 weights": lambda x: (
        nn.GroupNorm(2, 4).to(x.device)(x.bfloat16()).dtype
    ),
    "RMS norm of bfloat16 with float32 weights": lambda x: (
        nn.RMSNorm(4).to(x.device)(x.bfloat16()).dtype
    ),
    "layer norm of float32 with bfloat16 weights": lambda x: (
        nn.LayerNorm(4).to(x.device, torch.bfloat16)(x).dtype
    ),
    "cross_entropy with int32 labels": lambda x: F.cross_entropy(x, x[0].int()).shape,
    "a convolution of host weights": lambda x: nn.Conv1d(4, 4, 1)(x).shape,
    "a linear layer of host weights": lambda x: nn.Linear(4, 4)(x).shape,
    "a linear layer of host input": lambda x: nn.Linear(4, 4).to(x.device)(x.cpu()).shape,
    "deterministic cumsum": lambda x: deterministic(lambda: x.cumsum(0)),
    "deterministic mm": lambda x: deterministic(lambda: x @ x),
    "deterministic bincount with weights": lambda x: deterministic(
        lambda: x[0].long().bincount(x[0])
    ),
    "deterministic bincount": lambda x: deterministic(lambda: x[0].long().bincount()),
    "deterministic median of all": lambda x: deterministic(lambda: x.median()),
    "deterministic cross_entropy over a sequence, unreduced": lambda x: deterministic(
        lambda: F.cross_entropy(x[None], x.long()[:1], reduction="none")
    ),
    "the autocast dtype by default": lambda x: torch.autocast(x.device.type).fast_dtype,
    "the state of the generator": lambda x: torch.Generator(x.device).get_state().shape,
    "tensor.type": lambda x: x.type().rpartition(".")[2],
    "sharing a device tensor": lambda x: x.clone().share_memory_().is_shared(),
    "apply_": lambda x: x.clone().apply_(abs).shape,
    "a nested tensor": lambda x: torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged).sum(),
    "an encoder in eval, with padding": lambda x: (
        torch.no_grad()(
            nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
            .to(x.device)
            .eval()
        )(x[None], src_key_padding_mask=(torch.arange(4, device=x.device) > 2)[None]).shape
    ),
    "dropout keeps a mask of": lambda x: F.dropout(x.clone().requires_grad_(), 0.5).grad_fn.name(),
}


@pytest.mark.world(size=1, timeout=120)
def test_device(world):
    for name, probe in DEVICE.items():
        answer(world, name, probe, torch.ones(4, 4, device=world.device))
    for expression in OF_BFLOAT16:
        answer(
            world,
            f"autocast: {expression}",
            under_autocast,
            torch.ones(4, 4, device=world.device),
            expression,
        )
