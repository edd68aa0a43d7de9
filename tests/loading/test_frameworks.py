"""Real jobs in each framework, killed and resumed from checkpoints.

Their batches must be those of the plain loader, and their learning rates those that torch's own loader gives.
"""

import json
import subprocess
import sys

import pytest

import chunkstore as cs
from tests.loading.jobs import BATCHINGS, EPOCHS, draw
from tests.loading.launching import local_environment, torchrun
from tests.support import ROOT, build
from tools.s3_server import free_port

pytestmark = pytest.mark.slow
# With batches of 4 on two ranks, the last step has one sample and one pad.
SAMPLES = 41


def run(folder, launcher, job, processes, *arguments):
    """Check each scenario of training, and give all that each rank saw."""
    ds = build(
        folder / "data", [{"__key__": str(n), "n": n, "length": 1 + n * 7 % 20} for n in range(SAMPLES)]
    )
    command = [*launcher, ROOT / f"tests/loading/jobs/{job}.py", folder, *arguments]

    def launch(**variables):
        variables |= local_environment() | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        return subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True, timeout=600)

    killed = launch(DOOMED="1")
    assert killed.returncode and (folder / "was killed").exists(), killed.stderr[-6000:]
    result = launch()
    assert result.returncode == 0, result.stderr[-6000:]
    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(processes)]
    check_training(ds, ranks)
    return ranks


def check_training(ds, ranks):
    for batching in BATCHINGS:
        check_epochs([[batch for batch, _ in seen[batching]["from 0"]] for seen in ranks])
        for rank, seen in enumerate(ranks):
            rates = [rate for _, rate in (seen[batching]["from 0"] if batching == "cost" else seen["torch"])]
            assert rates[0] > 5 * rates[-1] >= 0
            wanted = list(map(list, zip(plain_batches(ds, batching, rank, len(ranks)), rates, strict=True)))
            wrong = [
                name for name, found in seen[batching].items() if found != wanted[int(name.split()[-1]) :]
            ]
            assert not wrong, batching


def plain_batches(ds, batching, rank, processes):
    options = {name: value for name, value in BATCHINGS[batching].items() if name != "num_workers"}
    loader = cs.Loader(ds, shuffle=True, random_transform=draw, rank=rank, world_size=processes, **options)
    return [[sample["x"].tolist() for sample in batch] for _ in range(EPOCHS) for batch in loader]


def real_samples(batches):
    return [n for batch in batches for n, _, is_pad in batch if not is_pad]


def check_epochs(batches_by_rank):
    order = real_samples(batch for step in zip(*batches_by_rank, strict=True) for batch in step)
    epochs = {tuple(order[start : start + SAMPLES]) for start in range(0, len(order), SAMPLES)}
    assert [sorted(epoch) for epoch in epochs] == [list(range(SAMPLES))] * EPOCHS


@pytest.mark.parametrize("processes", [1, 2])
def test_lightning(tmp_path, processes):
    ranks = run(tmp_path, [sys.executable], "in_lightning", processes, str(processes))
    validated = real_samples(batch for seen in ranks for batch in seen["validated"])
    assert sorted(validated) == sorted(2 * list(range(SAMPLES)))
    for name in ("predicted", "predicted in a hook"):
        assert sorted(n for seen in ranks for batch in seen[name] for n, _, _ in batch) == list(
            range(SAMPLES)
        )
    for name in ("changed", "new budget"):
        assert sorted(real_samples(batch for seen in ranks for batch, _ in seen[name])) == list(
            range(SAMPLES)
        )
    assert len({str(batch) for batch, _ in ranks[0]["limited"]}) == 3 * EPOCHS
    draws = [draw for batch, _ in ranks[0]["two"] for _, draw, _ in batch[-4:]]
    assert len(draws) == len(set(draws))


def test_fabric_and_plain_torch(tmp_path):
    ranks = run(tmp_path, torchrun(2), "in_fabric", 2)
    check_training(cs.open(tmp_path / "data"), [seen["plain torch"] for seen in ranks])


def test_accelerate(tmp_path):
    for seen in run(tmp_path, torchrun(2), "in_accelerate", 2):
        assert seen["synchronized"] == [
            [False, False, False, True, False, True],
            *[[False, False, False, True, True]] * 2,
        ]
        assert sorted(n for n, _, _ in seen["gathered"]) == list(range(SAMPLES))


def test_trainer(tmp_path):
    run(tmp_path, torchrun(2), "in_trainer", 2)
