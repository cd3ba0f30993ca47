"""Prints the kernel of attention that a device chooses, for each one or two departures from usual."""

import itertools
import json
import sys

import torch
from torch.nn.attention import SDPBackend

from shardcheck.compat.tensors import can_use_attention

FUSED = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
USUAL = {"dtype": "bfloat16", "width": 64, "groups": 4, "lq": 128, "lk": 128, "grad": True}
DEPARTURES = {
    "dtype": ["float16", "float32", "float64"],
    "width": [4, 20, 36, 96, 128, 160, 192, 256, 264, 512],
    "vwidth": [32, 128, 192],
    "groups": [1, 2],
    "mask": ["bool", "bias", "2d", "3d", "keys", "rows", "float32", "learned", "permuted"],
    "dropout": [0.1],
    "causal": [True],
    "lq": [1, 7, 100],
    "lk": [1, 100],
    "grad": [False],
    "dims": [3, 5],
    "stride": [2],
    "kbatch": [1],
    "det": [True],
}


def arguments(device, case):
    o = USUAL | case
    lq, lk, stride = o["lq"], o["lk"], o.get("stride", 1)

    def tensor(batch, heads, length, width):
        x = torch.empty(batch, heads, length, width * stride, device=device)
        x = x.to(getattr(torch, o["dtype"]))[..., ::stride].requires_grad_(o["grad"])
        return {3: x[0], 4: x, 5: x[None]}[o.get("dims", 4)]

    query, keys = tensor(2, 4, lq, o["width"]), (o.get("kbatch", 2), o["groups"], lk)
    mask = {
        None: lambda: None,
        "bool": lambda: query.new_ones(2, 1, lq, lk, dtype=torch.bool),
        "bias": lambda: query.new_zeros(2, 4, lq, lk),
        "2d": lambda: query.new_zeros(lq, lk),
        "3d": lambda: query.new_zeros(4, lq, lk),
        "keys": lambda: query.new_zeros(2, 1, 1, lk),
        "rows": lambda: query.new_zeros(2, 1, lq, 1),
        "float32": lambda: query.new_zeros(2, 1, lq, lk, dtype=torch.float32),
        "learned": lambda: query.new_zeros(1, 4, lq, lk).requires_grad_(),
        "permuted": lambda: query.new_zeros(1, lq, lk, 4).permute(0, 3, 1, 2),
    }[o.get("mask")]()
    key, value = tensor(*keys, o["width"]), tensor(*keys, o.get("vwidth", o["width"]))
    return query, key, value, mask, o.get("dropout", 0.0), o.get("causal", False), o["groups"] < 4


def main(device):
    if device == "sim":
        import shardcheck_sim.registration  # noqa: F401
    single = [(name, value) for name, values in DEPARTURES.items() for value in values]
    for count in range(3):
        for chosen in itertools.combinations(single, count):
            if len(case := dict(chosen)) == count:
                torch.use_deterministic_algorithms(case.get("det", False))
                *given, shares_heads = arguments(device, case)
                choice = torch._fused_sdp_choice(*given, enable_gqa=shares_heads)
                call = torch.backends.cuda.SDPAParams(*given, shares_heads)
                usable = "".join(str(int(can_use_attention(each, call))) for each in FUSED)
                print(json.dumps(case), choice, usable, sep="\t")


if __name__ == "__main__":
    main(sys.argv[1])
