"""What the probes share. They assert nothing: each answer is a line of the file $ANSWERS."""

import os

import torch


def answer(world, name, probe, *arguments):
    try:
        value = probe(*arguments)
        text = str(value.tolist() if isinstance(value, torch.Tensor) else value)
        world.backend.synchronize()
    except Exception as error:
        text = f"raises {type(error).__name__}: {str(error).strip().splitlines()[0][:110]}"
    with open(os.environ["ANSWERS"], "a") as file:
        file.write(f"{name}\t{world.rank}\t{text}\n")


def after(call, tensor, *arguments, **options):
    call(tensor, *arguments, **options)
    return tensor
