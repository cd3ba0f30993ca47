"""Run the samples of torch's operator database on a device, and write down what it answers.

python benchmarks/cuda/survey.py cuda answers.jsonl.xz     # On a card, about two minutes.
python benchmarks/cuda/survey.py sim answers.jsonl.xz --workers 2

Each line is a question and its answer. The questions about an entry of the database are asked
through torch's public functions. Those about an ATen operator are asked of each operator that the
entries reach, and of the host's kernel too; `sim`'s table of special cases follows from them.
With --summary it also writes, for each entry, the dtypes in which none of its samples raised.
"""

import argparse
import json
import lzma
import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DTYPES = """float32 bfloat16 float16 float64 int64 int32 int16 int8 uint8 bool
complex64 complex128 complex32""".split()
SAMPLES = 12


def short(dtype):
    return str(dtype).removeprefix("torch.")


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def outcome(call):
    """The dtypes of what it returns, or its error."""
    try:
        return " ".join(short(tensor.dtype) for tensor in tensors_in(call())[:6])
    except Exception as error:
        return (
            f"raises {type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:200]}"
        )


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class Operators(TorchDispatchMode):
    """Asks about each ATen operator once for each set of dtypes that it is given."""

    def __init__(self, device, say, moves_arguments):
        super().__init__()
        self.device, self.say, self.moves_arguments, self.seen = device, say, moves_arguments, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        names = [argument.name for argument in op._schema.arguments]
        named = dict(zip(names, args, strict=False)) | (kwargs or {})
        given = {name: found[0] for name, value in named.items() if (found := tensors_in(value))}
        signature = " ".join(
            f"{name}:{short(tensor.dtype)}{'' if tensor.dim() else '()'}"
            for name, tensor in given.items()
        )
        is_plain = all(
            tensor.device.type == self.device and tensor.layout == torch.strided and tensor.numel()
            for tensor in tensors_in(named)
        )
        if given and is_plain and not op.is_view and (op, signature) not in self.seen:
            self.seen.add((op, signature))
            self.ask(op, named, given, signature)
        return op(*args, **(kwargs or {}))

    def ask(self, op, named, given, signature):
        def attempt(device, **changes):
            copies = {
                name: tree_map_only(
                    torch.Tensor, changes.get(name, lambda x: x.to(device, copy=True)), value
                )
                for name, value in named.items()
            }
            count = sum(not a.kwarg_only and a.name in named for a in op._schema.arguments)
            keywords = dict(list(copies.items())[count:])
            return outcome(lambda: op(*list(copies.values())[:count], **keywords))

        def both(**changes):
            on_host = {name: lambda x, f=f: f(x).cpu() for name, f in changes.items()}
            return [attempt(self.device, **changes), attempt("cpu", **on_host)]

        if self.moves_arguments:
            for name in given if len(given) > 1 else ():
                answer = attempt(self.device, **{name: torch.Tensor.cpu})
                self.say("on the host", op.name(), signature, name, answer)
            return
        self.say("operator", op.name(), signature, both())
        halves = [name for name, tensor in given.items() if tensor.dtype == torch.bfloat16]
        for name in halves if len(halves) > 1 else ():
            self.say("in float32", op.name(), signature, name, both(**{name: torch.Tensor.float}))
        with deterministic():
            self.say("deterministic operator", op.name(), signature, attempt(self.device))


def samples_of(entry, device, dtype, requires_grad=False):
    """They are made on the host, so that each device gets the same ones."""
    torch.manual_seed(0)
    samples = []
    try:
        for sample in islice(entry.sample_inputs("cpu", dtype, requires_grad), SAMPLES):
            samples.append(sample)
    except Exception:
        pass  # The database cannot make this entry's inputs in every dtype.

    def moved(value):
        if isinstance(value, torch.Tensor):
            return value.detach().to(device).requires_grad_(value.requires_grad)
        return value

    for sample in samples:
        args = tree_map_only(torch.Tensor, moved, (sample.input, *sample.args))
        kwargs = tree_map_only(torch.Tensor, moved, sample.kwargs)
        yield args, kwargs | ({"device": device} if "device" in kwargs else {})


def differentiate(entry, args, kwargs):
    outputs = [each for each in tensors_in(entry(*args, **kwargs)) if each.requires_grad]
    inputs = [each for each in tensors_in((args, kwargs)) if each.requires_grad]
    ones = [torch.ones_like(output) for output in outputs]
    return outputs and torch.autograd.grad(outputs, inputs, ones, allow_unused=True)


def survey(entry, device, say, operators):
    def ask(question, dtype, call, requires_grad=False):
        samples = samples_of(entry, device, getattr(torch, dtype), requires_grad)
        answers = [outcome(lambda a=args, k=kwargs: call(a, k)) for args, kwargs in samples]
        if not (operators and operators.moves_arguments):
            say(question, entry.full_name, dtype, answers)

    def forward(args, kwargs):
        return entry(*args, **kwargs)

    def backward(args, kwargs):
        return differentiate(entry, args, kwargs)

    def watched(call):
        def run(args, kwargs):
            with operators:
                return call(args, kwargs)

        return run if operators else call

    for dtype in DTYPES[:1] if operators and operators.moves_arguments else DTYPES:
        ask("forward", dtype, watched(forward))
        if entry.supports_autograd and dtype.startswith(("float", "bfloat", "complex")):
            ask("backward", dtype, watched(backward), True)
    for dtype in DTYPES[:2]:
        with torch.autocast(device, torch.bfloat16):
            ask("autocast", dtype, forward)
    with deterministic():
        ask("deterministic", "float32", *[backward, True] if entry.supports_autograd else [forward])


def listed_for_cuda(entry):
    backward = entry.supported_backward_dtypes("cuda") if entry.supports_autograd else ()
    return [sorted(map(short, each)) for each in (entry.supported_dtypes("cuda"), backward)]


def summary(rows):
    """A line for each entry and direction, with the dtypes that ran."""
    ran = {}
    for question, name, *rest in rows:
        if question in ("forward", "backward") and rest[1]:
            is_fine = not any(answer.startswith("raises") for answer in rest[1])
            ran.setdefault((name, question), []).extend(rest[:1] * is_fine)
    return "".join(f"{name}\t{way}\t{' '.join(ran[name, way])}\n" for name, way in sorted(ran))


def work(device, folder, names):
    """Takes the entries that no other worker has. A crash loses only the entry that caused it."""
    if device == "sim":
        import shardcheck_sim.registration  # noqa: F401
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with (folder / f"{os.getpid()}.jsonl").open("w", 1) as file:

        def say(*row):
            file.write(json.dumps(row) + "\n")

        for moves_arguments in (False, True) if device == "cuda" else (False,):
            operators = Operators(device, say, moves_arguments) if device == "cuda" else None
            for entry in op_db:
                claim = folder / f"{entry.full_name}.{moves_arguments}.taken"
                if names and entry.full_name not in names:
                    continue
                try:
                    claim.touch(exist_ok=False)
                except FileExistsError:
                    continue
                survey(entry, device, say, operators)
                torch.accelerator.synchronize()
                say("listed", entry.full_name, *listed_for_cuda(entry))
                say("finished", entry.full_name, moves_arguments, torch.__version__)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "sim"])
    parser.add_argument("answers", type=Path)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--summary", type=Path)
    parser.add_argument("--entries", nargs="*", default=[], help="default: all")
    parser.add_argument("--as-worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_worker:
        return work(options.device, options.answers, options.entries)
    deadline = time.monotonic() + options.seconds
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, options.device, folder, "--as-worker", "--entries"]
        command += options.entries
        workers, restarts = [subprocess.Popen(command) for _ in range(options.workers)], 200
        while workers and restarts and time.monotonic() < deadline:
            time.sleep(0.2)
            for ended in [worker for worker in workers if worker.poll() is not None]:
                workers.remove(ended)
                if ended.returncode:
                    workers.append(subprocess.Popen(command))
                    restarts -= 1
        for worker in workers:
            worker.kill()
            worker.wait()
        lines = {line for path in Path(folder).glob("*.jsonl") for line in path.open()}
    with lzma.open(options.answers, "wt") as file:
        file.writelines(whole := sorted(line for line in lines if line.endswith("\n")))
    if options.summary:
        options.summary.write_text(summary(map(json.loads, whole)))
    print(f"{len(lines)} answers, {200 - restarts} crashes, {len(workers)} workers cut short")


if __name__ == "__main__":
    main()
