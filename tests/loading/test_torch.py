"""torch's own worker processes, and a real training job."""

import os
import signal
import subprocess
import sys
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import chunkstore as cs
from chunkstore.cli.demo_shards import write_shards
from chunkstore.torch import DataLoader
from tests.support import ROOT, build
from tools.s3_server import free_port

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*pin_memory")
SAMPLES = [{"__key__": str(n), "n": n, "x": np.full(3, n, "f4")} for n in range(50)]


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return build(tmp_path_factory.mktemp("data"), SAMPLES)


def plain(loader):
    return [[sample["n"] for sample in batch] for batch in loader]


def collated(batches):
    return [batch["n"].tolist() for batch in batches]


@settings(max_examples=15)
@given(
    st.integers(1, 50),
    st.integers(1, 8),
    st.sampled_from([False, True, "blocks"]),
    st.integers(0, 3),
    st.integers(0, 3),
    st.integers(0, 9),
)
def test_workers_change_neither_the_order_nor_the_state(ds, length, size, shuffle, workers, others, stop):
    options = {"shuffle": shuffle, "rank": length % 2, "world_size": 2}
    wanted = plain(cs.Loader(ds[:length], size, **options))
    loader, resumed = (
        DataLoader(ds[:length], size, num_workers=count, **options) for count in (workers, others)
    )
    done = collated(islice(loader, stop % len(wanted)))
    resumed.load_state_dict(loader.state_dict())
    assert done + collated(resumed) == wanted


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_persistent_workers_follow_the_epochs_of_a_remote_dataset(s3_url, context):
    remote = build(s3_url, SAMPLES)
    twin = cs.Loader(remote, 8, shuffle=True)
    wanted = [plain(twin), plain(twin)]
    options = {
        "num_workers": 2,
        "persistent_workers": True,
        "multiprocessing_context": context,
        "pin_memory": True,
    }
    loader = DataLoader(remote, batch_size=8, shuffle=True, **options)
    assert [collated(loader), collated(loader)] == wanted
    assert (len(loader), isinstance(loader, torch.utils.data.DataLoader)) == (7, True)
    assert next(iter(loader))["x"].shape == (8, 3)


def test_a_plain_dataset_works_in_torch_s_own_loader(ds):
    seen = []
    for rank in range(2):
        sampler = torch.utils.data.DistributedSampler(ds, 2, rank)
        seen += collated(torch.utils.data.DataLoader(ds, 5, sampler=sampler, num_workers=rank))
    assert sorted(n for batch in seen for n in batch) == list(range(50))


def test_the_example_trains_on_two_processes_is_killed_and_resumes_on_one(tmp_path):
    write_shards(tmp_path / "shards")
    cs.import_tars(tmp_path / "shards", tmp_path / "data")

    def start(processes):
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", ROOT / "examples/train.py"]
        command += [tmp_path / "data", tmp_path / "checkpoint.pt", "--epochs=6"]
        loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | loopback)

    with start(2) as job:
        before = [job.stdout.readline() for _ in range(40)]
        for process in (*psutil.Process(job.pid).children(recursive=True), job):
            os.kill(process.pid, signal.SIGKILL)
        before += job.stdout.readlines()
    with start(1) as job:
        after = job.stdout.readlines()
    assert job.returncode == 0
    steps = [(epoch, min(position, 1000)) for epoch in range(6) for position in range(32, 1032, 32)]
    lines = [line.split() for line in before + after]
    found = [(int(words[1]), int(words[3])) for words in lines]
    # The kill may fall between a checkpoint and its line.
    assert found in (steps, steps[: len(before)] + steps[len(before) + 1 :])
    losses = [float(words[5]) for words in lines]
    assert after
    assert np.mean(losses[-21:-1]) < 0.9 * np.mean(losses[:20])
