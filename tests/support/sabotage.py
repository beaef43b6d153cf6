"""Runs the real command with a library under it broken: `sabotage.py HOW FROM_CALL ARGUMENTS...`."""

import itertools
import os
import runpy
import sys
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint

HOW, FROM_CALL = sys.argv.pop(1), int(sys.argv.pop(1))


def before(owner, name, act, when=lambda *_: True):
    original, calls = getattr(owner, name), itertools.count(1)

    def patched(*args, **kwargs):
        if when(*args) and next(calls) >= FROM_CALL:
            act()
        return original(*args, **kwargs)

    setattr(owner, name, patched)


def fail():
    raise FloatingPointError("sabotaged")


def run_out_of_memory():
    raise torch.OutOfMemoryError("sabotaged")


def hold():
    """Says that it has been reached, and waits for the test to let go."""
    Path("held").touch()
    while not Path("released").exists():
        time.sleep(0.02)


def dawdle(seconds):
    """Sleeps, and keeps the sum of all the sleeps that were asked for in a file."""
    time.sleep(seconds)
    file = Path("slept")
    earlier = float(file.read_text()) if file.exists() else 0
    file.write_text(str(earlier + seconds))


def saving(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}").endswith("checkpoint.json")  # noqa: PTH115


match HOW:
    case "backward raises":
        before(torch.Tensor, "backward", fail)
    case "memory is short":
        before(torch.nn.functional, "silu", run_out_of_memory, when=lambda x: x.requires_grad and x.shape[1] > 40)
    case "backward holds":
        before(torch.Tensor, "backward", hold)
    case "update raises":
        before(torch, "_fused_adamw_", fail)
    case "sampling raises":
        before(torch, "searchsorted", fail)
    case "sampling is slow":
        before(torch, "searchsorted", lambda: dawdle(0.2))
    case "backward is slow":
        before(torch.Tensor, "backward", lambda: dawdle(0.45))
    case "save holds":  # if the run may roll back, the first save is that of the starting weights
        before(os, "fsync", hold, when=saving)
    case "tensors' save holds":  # likewise
        before(torch.distributed.checkpoint, "save", hold)
    case "closing holds":
        before(torch, "set_num_threads", hold)
    case "start-up holds":
        before(torch.optim.AdamW, "__init__", hold)
runpy.run_module("grpo.main", run_name="__main__")
