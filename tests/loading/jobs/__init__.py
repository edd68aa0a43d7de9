"""Training jobs for test_frameworks.py. Importing a framework is slow, so each runs all of its scenarios.

Each takes a folder that holds the dataset, and leaves there what every rank saw in each scenario.
It is launched twice: the first launch is killed in its second epoch, and the second begins by resuming that.
"""

import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

import numpy as np

import chunkstore as cs

EPOCHS = 3
BATCHINGS = {
    "plain": {"batch_size": 4},
    "workers": {"batch_size": 4, "num_workers": 1},
    "cost": {"cost": "length", "max_cost": 60},
}
IS_DOOMED = "DOOMED" in os.environ
KILLED_AFTER = 8
KILLED = f"killed, from {KILLED_AFTER}"
_steps = count()


def folder():
    return Path(sys.argv[1])


def draw(sample, rng):
    return {"x": np.array([sample["n"], rng.integers(1 << 30), "__pad__" in sample])}


def make_loader(batching, subset=None, **options):
    from chunkstore.torch import DataLoader

    options = {"shuffle": True, **BATCHINGS[batching], **options}
    ds = cs.open(folder() / "data")
    return DataLoader(ds.subset(subset) if subset else ds, random_transform=draw, **options)


def torch_loader(**options):
    """torch's own, for the schedule that ours must have. A framework splits it among the ranks."""
    import torch

    samples = [{"x": np.array([n, 0, 0])} for n in range(len(cs.open(folder() / "data")))]
    return torch.utils.data.DataLoader(samples, BATCHINGS["plain"]["batch_size"], **options)


def falling(optimizer, steps):
    import torch

    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(1 - step / steps, 0))


def step_of(x, optimizer):
    """What is kept of a step: its batch and its learning rate."""
    if IS_DOOMED and next(_steps) == KILLED_AFTER:
        import torch

        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        (folder() / "was killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return [x.tolist(), optimizer.param_groups[0]["lr"]]


def report(rank, seen):
    (folder() / f"rank-{rank}.json").write_text(json.dumps(seen))
