"""The first commit of a split, and an import of several, when they fail."""

import pytest

import chunkstore as cs
from tests.support import Watched, write_shards


def test_a_refused_first_commit_of_a_split_leaves_no_trace():
    store = cs.MemoryStorage()
    with pytest.raises(cs.SchemaError, match="twice"), cs.create(store, split="train") as writer:
        writer.extend({"__key__": ["a"] * 5000})
    assert list(store.list()) == []


def test_a_split_whose_first_commit_was_interrupted_is_not_listed():
    def stop(operation, name):
        if operation == "create" and name.startswith("splits/"):
            raise KeyboardInterrupt

    store = cs.MemoryStorage()
    with pytest.raises(KeyboardInterrupt):
        cs.create(Watched(store, stop), split="val").close()
    with pytest.raises(cs.DatasetNotFoundError, match="none was committed"):
        cs.open(store, split="val")
    with cs.create(store, split="train"):
        pass
    assert cs.splits(store) == ["train"]
    with pytest.raises(cs.DatasetNotFoundError, match=r"no split 'val'. Pass split= with one of 'train'\."):
        cs.open(store, split="val")


@pytest.mark.parametrize("kind", ["tars", "folder"])
def test_the_same_call_finishes_an_import_of_several_splits(tmp_path, kind):
    for split in ("test", "train", "val"):
        write_shards(tmp_path / "tars" / split, 1, 4)
        for n in range(4):
            (tmp_path / "folder" / split / "cat").mkdir(parents=True, exist_ok=True)
            (tmp_path / "folder" / split / "cat" / f"{n}.jpg").write_bytes(b"%d" % n)
    run = cs.import_tars if kind == "tars" else cs.import_folder
    commits, written = [], []

    def stop(operation, name):
        if operation == "create" and name.startswith("splits/"):
            commits.append(name)
            if len(commits) == 2:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / kind, Watched(store := cs.MemoryStorage(), stop), workers=1)
    assert cs.splits(store) == ["test"]
    run(tmp_path / kind, Watched(store, lambda *step: written.append(step)), workers=1)
    assert [len(cs.open(store, split=split)) for split in cs.splits(store)] == [4, 4, 4]
    assert not [name for operation, name in written if operation == "put" and "segments/" in name]
    assert not [info for info in store.list() if "imports/" in info.name]
