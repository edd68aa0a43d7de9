"""torch's own worker processes, and a real training job."""

import gc
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import weakref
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
from tests.loading.launching import local_environment, torchrun
from tests.support import ROOT, build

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


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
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


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_made_before_its_rank_is_known_finds_it(ds, monkeypatch, workers):
    early = DataLoader(ds, 5, num_workers=workers)
    assert len(early) == 10
    monkeypatch.setenv("WORLD_SIZE", "2")
    later = DataLoader(ds, 5)
    with pytest.raises(cs.UsageError, match="rank is unknown"):
        len(later)
    monkeypatch.setenv("RANK", "1")
    assert collated(early) == collated(later) == plain(cs.Loader(ds, 5, rank=1, world_size=2))


def test_a_loop_that_has_not_begun_follows_the_sampler(ds):
    loader = DataLoader(ds, 8, shuffle=True)
    batches = iter(loader)
    loader.sampler.set_epoch(3)
    twin = cs.Loader(ds, 8, shuffle=True)
    twin.set_epoch(3)
    assert collated(batches) == plain(twin)
    assert loader.epoch == 4


def test_it_behaves_as_torch_s_own(ds):
    loader = DataLoader(ds, 8, rank=1, world_size=3, num_workers=1, persistent_workers=True)
    assert len(loader.sampler) == 17
    assert list(loader.sampler) == [n for batch in collated(loader) for n in batch]
    assert (loader.dataset, loader.batch_size, loader.drop_last) == (ds, 8, False)
    assert collated(pickle.loads(pickle.dumps(loader))) == collated(loader)
    loader.collate_fn = len
    assert list(loader) == [8, 8, 1]


def test_persistent_workers_end_with_their_loader(ds):
    others = set(multiprocessing.active_children())
    gc.disable()
    try:
        loader = DataLoader(ds, 8, num_workers=2, persistent_workers=True)
        list(loader)
        assert len(set(multiprocessing.active_children()) - others) == 2
        del loader
        assert set(multiprocessing.active_children()) <= others
    finally:
        gc.enable()


def test_what_makes_no_tensor_is_a_list():
    samples = [
        {"png": b"p", "json": {"a": None, "b": 1, "tags": ["x"], "c": 1}, "x": np.zeros(2), "y": np.ones(2)},
        {
            "jpg": b"j",
            "json": {"a": 2, "b": 3, "tags": [], "c": "?", "d": 4},
            "x": np.zeros(3),
            "y": np.ones(2),
        },
    ]
    ds = build(cs.MemoryStorage(), samples)
    (batch,) = DataLoader(ds, 2)
    assert (batch["png"], batch["jpg"]) == ([b"p", None], [None, b"j"])
    assert batch["json"].pop("b").tolist() == [1, 3]
    assert batch["json"] == {"a": [None, 2], "tags": [["x"], []], "c": [1, "?"], "d": [None, 4]}
    assert [len(x) for x in batch["x"]] == [2, 3]
    assert batch["y"].shape == (2, 2)
    (backwards,) = DataLoader(ds[::-1], 2)
    assert (backwards["png"], backwards["json"]["a"]) == ([None, b"p"], [2, None])


def test_what_torch_collates_is_collated_alike(ds):
    def nested(sample):
        return sample["x"], {"pair": (sample["n"], 0.5), "flag": True, "scalar": np.float32(1)}

    ours = next(iter(DataLoader(ds, 4, transform=nested)))
    torch.testing.assert_close(ours, torch.utils.data.default_collate(list(map(nested, ds[:4]))))


def test_lists_are_by_sample_whatever_their_lengths():
    captions = [["a", "b"], ["c", "d"], ["e"], ["f", "g"]]
    ds = build(cs.MemoryStorage(), [{"caps": own, "json": {"box": [n, 1]}} for n, own in enumerate(captions)])
    assert [batch["caps"] for batch in DataLoader(ds, 2)] == [captions[:2], captions[2:]]
    assert next(iter(DataLoader(ds, 2)))["json"] == {"box": [[0, 1], [1, 1]]}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_holds_the_whole_state(ds, tmp_path):
    from torch.distributed import checkpoint

    options = {"shuffle": True, "bucket_by": np.arange(50) % 4}
    done = plain(islice(loader := cs.Loader(cs.mix({"a": ds}), 4, **options), 5))
    checkpoint.save({"loader": loader}, checkpoint_id=tmp_path)
    with pytest.raises(cs.UsageError, match="bucket_by is"):
        checkpoint.load({"loader": cs.Loader(ds, 4, shuffle=True)}, checkpoint_id=tmp_path)
    resumed = cs.Loader(cs.mix({"a": ds, "b": ds[:0]}), 4, shuffle=True, allow_changes=True)
    checkpoint.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert sorted(n for batch in done + plain(resumed) for n in batch) == list(range(50))


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_persistent_workers_follow_a_change_to_packed_rows(tmp_path, context):
    documents = build(tmp_path, [{"ids": [n] * 5} for n in range(1, 21)])
    state = DataLoader(cs.pack(documents, "ids", 8), 2, shuffle=True)
    done = next(iter(state))["input_ids"].ravel().tolist()
    with cs.edit(tmp_path) as writer:
        writer.delete(3)
        writer.append({"ids": [21] * 5})
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
    loader = DataLoader(cs.pack(cs.open(tmp_path), "ids", 8), 2, shuffle=True, allow_changes=True, **workers)
    next(iter(loader))
    loader.load_state_dict(state.state_dict())
    rest = [token for batch in loader for token in batch["input_ids"].ravel().tolist()]
    assert 4 not in rest
    assert sorted(t for t in done + rest if t not in (0, 4)) == sorted([1, 2, 3, *range(5, 22)] * 5)


def test_padded_tells_of_a_pad_that_a_transform_hides(ds):
    loader = DataLoader(ds[:3], 1, rank=1, world_size=2, transform=lambda sample: (sample["n"],))
    assert [loader.padded for _ in loader] == [False, True]


def own_draw(sample, rng):
    return rng.random()


def global_draws(sample):
    return random.random(), np.random.random(), torch.rand(1).item()


@pytest.mark.parametrize(
    ("draws", "workers"),
    [
        ({"random_transform": own_draw}, {"threads": 3}),
        ({"random_transform": own_draw}, {"num_workers": 2, "threads": 2}),
        ({"random_transform": own_draw}, {"num_workers": 1, "persistent_workers": True}),
        ({"transform": global_draws, "seed_globals": True}, {}),
        ({"transform": global_draws, "seed_globals": True}, {"num_workers": 2, "persistent_workers": True}),
    ],
)
def test_workers_and_threads_change_no_draw(ds, draws, workers):
    twin = cs.Loader(ds, 8, shuffle=True, **draws)
    loader = DataLoader(ds, 8, shuffle=True, collate_fn=list, **draws, **workers)
    found = np.array([draw for _ in range(2) for batch in loader for draw in batch])
    assert np.array_equal(found, [draw for _ in range(2) for batch in twin for draw in batch])
    assert len(np.unique(found)) == found.size


def test_seed_globals_leaves_the_callers_generators_alone(ds):
    def draws_after(work):
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)
        work()
        return global_draws(None)

    loader = DataLoader(ds, 8, transform=global_draws, seed_globals=True)
    assert draws_after(lambda: list(loader)) == draws_after(lambda: None)


def test_workers_give_the_same_batches_by_cost(ds):
    options = {"cost": "n", "max_cost": 100, "shuffle": True, "rank": 1, "world_size": 2}
    assert collated(DataLoader(ds, num_workers=2, **options)) == plain(cs.Loader(ds, **options))


@pytest.mark.parametrize("context", [None, "fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_mix", [False, True])
def test_a_torch_loader_on_its_batch_sampler_gives_its_batches(ds, context, is_mix):
    """That is how Accelerate skips batches."""
    data = cs.mix([ds[:9], ds[9:]]) if is_mix else ds
    workers = {"num_workers": 1, "multiprocessing_context": context} if context else {}
    transform = own_draw if context == "spawn" else lambda sample, rng: rng.random()
    loader = DataLoader(data, 8, shuffle=True, random_transform=transform, **workers)
    twin = cs.Loader(data, 8, shuffle=True, random_transform=transform)
    rebuilt = torch.utils.data.DataLoader(
        data, batch_sampler=loader.batch_sampler, collate_fn=list, **workers
    )
    batches = iter(rebuilt)
    first = next(batches)
    assert loader.state_dict()["position"] == 8
    assert [first, *batches] == list(twin)
    ended = weakref.ref(batches)
    del batches
    assert ended() is None
    assert loader.state_dict() == twin.state_dict()
    assert [batch.tolist() for batch in loader] == list(twin)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("wider", ["i4", "u2", "f4"])
def test_arrays_of_several_dtypes_keep_their_values(ds, workers, wider):
    arrays = [np.array([7], "u1"), np.array([300], wider)]
    (batch,) = DataLoader(ds[:2], 2, num_workers=workers, transform=lambda sample: arrays[sample["n"]])
    assert [array.tolist() for array in batch] == [[7], [300]]


@pytest.fixture
def example(tmp_path):
    write_shards(tmp_path / "shards")

    def run(processes, checkpoint, killed_after=None):
        """The lines that it prints."""
        command = [
            *torchrun(processes),
            ROOT / "examples/train.py",
            tmp_path / "data",
            checkpoint,
            "--epochs=6",
            f"--tars={tmp_path / 'shards'}",
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=local_environment()) as job:
            lines = list(islice(job.stdout, killed_after))
            if killed_after:
                for process in (*psutil.Process(job.pid).children(recursive=True), job):
                    os.kill(process.pid, signal.SIGKILL)
            lines += job.stdout.readlines()
        assert killed_after or job.returncode == 0
        return lines

    return run


@pytest.mark.slow
def test_the_example_trains_on_two_processes_is_killed_and_resumes_on_one(example, tmp_path):
    before = example(2, tmp_path / "checkpoint.pt", killed_after=40)
    after = example(1, tmp_path / "checkpoint.pt")
    steps = [(epoch, min(position, 1000)) for epoch in range(6) for position in range(32, 1032, 32)]
    lines = [line.split() for line in before + after]
    found = [(int(words[1]), int(words[3])) for words in lines]
    # The kill may fall between a checkpoint and its line.
    assert found in (steps, steps[: len(before)] + steps[len(before) + 1 :])
    losses = [float(words[5]) for words in lines]
    assert after
    assert np.mean(losses[-21:-1]) < 0.9 * np.mean(losses[:20])


@pytest.mark.slow
def test_the_example_ends_with_the_same_weights_after_a_kill(example, tmp_path):
    example(2, tmp_path / "unbroken.pt")
    example(2, tmp_path / "resumed.pt", killed_after=40)
    assert example(2, tmp_path / "resumed.pt")
    unbroken = torch.load(tmp_path / "unbroken.pt")["model"]
    torch.testing.assert_close(torch.load(tmp_path / "resumed.pt")["model"], unbroken, rtol=0, atol=0)
