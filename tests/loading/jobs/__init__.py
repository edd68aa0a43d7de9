"""Training jobs for test_frameworks.py. Importing a framework is slow, so each runs all of its scenarios.

Each takes a folder that holds the dataset, and leaves there what every rank saw in each scenario.
"""

import json
import sys
from pathlib import Path

import numpy as np

import chunkstore as cs

EPOCHS = 3
BATCHINGS = {
    "plain": {"batch_size": 4},
    "workers": {"batch_size": 4, "num_workers": 1},
    "cost": {"cost": "length", "max_cost": 60},
}


def folder():
    return Path(sys.argv[1])


def draw(sample, rng):
    return {"x": np.array([sample["n"], rng.integers(1 << 30), "__pad__" in sample])}


def make_loader(batching, **options):
    from chunkstore.torch import DataLoader

    options = {"shuffle": True, **BATCHINGS[batching], **options}
    return DataLoader(cs.open(folder() / "data"), random_transform=draw, **options)


def report(rank, seen):
    (folder() / f"rank-{rank}.json").write_text(json.dumps(seen))
