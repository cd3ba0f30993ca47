"""`sim` gives the answers that a card gave, but for the differences that its page names."""

import json
import lzma
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch

from paths import ROOT

HERE = Path(__file__).parent
IS_AS_RECORDED = torch.__version__ >= "2.9"

SILENTLY_WRONG_ON_NCCL = [
    "reduce_scatter_tensor of a transpose",
    "reduce_scatter_tensor*: strided *",
    "reduce_scatter_tensor*: transposed *",
    "all_gather_into_tensor, coalesced: strided *",
    "all_gather_into_tensor, coalesced: transposed *",
    "all_gather into too few tensors",
    "all_to_all_single of three rows",
    "reduce: float8_e4m3fnuz",
]
FAIL_THEIR_TEST = [
    "all_reduce of a transpose on one rank",
    "send of a transpose",
    "two groups in crossed order",
    "both call *",
]
KEPT = [
    "the works of a batch",
    # Both raise, with another class.
    "reduce: float8_e8m0fnu",
    "cross_entropy with int32 labels",
    # torch put it on CUDA's list after the release that was recorded.
    "autocast: F.rms_norm(x,(4,))",
]
KEPT_OPERATORS = {
    "jiterator_*": "it compiles CUDA code",
    "torch.ops.aten._*_attention_forward": "it is the inside of a kernel of CUDA's",
    "bmm.triton_optimized": "it is a Triton kernel",
    "sparse.sampled_addmm": "sim has no compressed sparse tensors",
    "nan[ms][eu]*": "the CPU does not sum complex numbers past a NaN",
    "linalg.eig*": "a sample's gradient depends on the phase that the library chose",
    "stft": "its windows in float16 need not be powers of two",
    "scatter": "it multiplies in complex32",
    "masked.prod": "it has a backward in complex32",
}


def is_among(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def table(path):
    rows = (line.split("\t", 2) for line in path.read_text().splitlines())
    return {(name, key): value for name, key, value in rows}


def kind(answer):
    """An error counts by its class, as its wording changes between releases."""
    return answer.partition(":")[0] if answer.startswith("raises") else answer


def test_edge_cases_of_operators_and_collectives(project):
    probes = sorted(HERE.glob("probe_*.py"))
    arguments = "--world-backends=sim", "--noconftest", "--world-timeout=60"
    run = project.pytest(*probes, *arguments, ANSWERS=str(path := project.folder / "answers.tsv"))
    card, sim = table(HERE / "answers.tsv"), table(path)

    failed = [name for name, case in run.cases.items() if case.outcome != "passed"]
    assert len(failed) == 8 and all(
        is_among(name.partition("ws2-")[2][:-1], FAIL_THEIR_TEST) for name in failed
    )
    assert "strides=(1, 2)" in run["test_collective[sim-ws2-send of a transpose]"].text
    wrong = [key for key in card if is_among(key[0], SILENTLY_WRONG_ON_NCCL)]
    assert len(wrong) > 20 and [key for key in wrong if not sim[key].startswith("raises")] == []
    rest = [key for key in card if not is_among(key[0], [*KEPT, *FAIL_THEIR_TEST])]
    differing = {
        key: (card[key], sim.get(key))
        for key in rest
        if key not in wrong and kind(card[key]) != kind(sim.get(key, ""))
    }
    assert len(rest) > 900 and differing == {}


def test_dtypes_are_those_of_torchs_operator_database(tmp_path):
    """The database lists fewer where there is no card, and a card's own answer outranks it."""
    answers, summary = tmp_path / "answers.jsonl.xz", tmp_path / "summary.tsv"
    survey = [sys.executable, ROOT / "benchmarks/cuda/survey.py", "sim", answers, "--workers=1"]
    subprocess.run([*survey, "--summary", summary], check=True)
    rows = list(map(json.loads, lzma.decompress(answers.read_bytes()).splitlines()))
    listed = {
        (row[1], way): dtypes
        for row in rows
        if row[0] == "listed"
        for way, dtypes in zip(("forward", "backward"), row[2:], strict=True)
    }
    sim, card = table(summary), table(HERE / "operators.tsv")

    def agrees(key, dtype):
        runs = dtype in sim[key].split()
        return runs == (dtype in listed[key]) or runs == (dtype in card.get(key, "?").split())

    asked = [((row[1], row[0]), row[2]) for row in rows if (row[1], row[0]) in sim and row[3]]
    differing = {key[0] for key, dtype in asked if not agrees(key, dtype)}
    assert len(asked) > 10_000
    assert sorted(name for name in differing if not is_among(name, KEPT_OPERATORS)) == []


@pytest.mark.skipif(not IS_AS_RECORDED, reason="this torch does not prefer cuDNN's attention")
def test_attention_chooses_its_kernel_as_on_the_card():
    command = [sys.executable, HERE / "attention_cases.py", "sim"]

    chosen = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert chosen.splitlines() == (HERE / "attention.tsv").read_text().splitlines()
