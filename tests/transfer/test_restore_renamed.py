"""Renaming fields changes no value, so the shards still restore byte for byte."""

import random

import pytest

import chunkstore as cs
from tests.support import NOW, stored_bytes, write_tar

RENAMES = {
    "two": "a>x b>y",
    "into the freed name": "a>x b>a",
    "a swap": "a>t b>a t>b",
    "a ring": "a>t b>a c>b t>c",
    "over a dropped field": "-other a>other b>a",
}


def imported(folder, orders, size=1):
    """Every value has the same size, so only the digest tells the fields apart."""
    chance = random.Random(0)
    for shard, order in enumerate(orders):
        members = [(f"s{shard}-{n}.{field}", chance.randbytes(size)) for n in range(3) for field in order]
        write_tar(folder / f"tars/{shard}.tar", members)
    cs.import_tars(folder / "tars", store := cs.MemoryStorage(), workers=1)
    with cs.edit(store) as writer:
        writer.add_field("other", [bytes(size)] * 3 * len(orders))
    return store


def change(store, steps):
    for step in steps.split():
        with cs.edit(store) as writer:
            writer.drop_field(step[1:]) if step[0] == "-" else writer.rename_field(*step.split(">"))


def check_restores(store, folder):
    cs.restore_tars(cs.open(store), folder / "back", workers=1)
    assert stored_bytes(folder / "back") == stored_bytes(folder / "tars")


@pytest.mark.parametrize("then", ["nothing", "compact and gc", "copy"])
@pytest.mark.parametrize("renames", RENAMES)
def test_shards_restore_after_any_renames(tmp_path, renames, then):
    store = imported(tmp_path, ["abc", "cba", "b"])
    for step in RENAMES[renames].split():
        change(store, step)
        if then == "compact and gc":
            cs.compact(store)
            cs.gc(store, older_than=NOW)
    if then == "copy":
        cs.copy(cs.open(store), store := cs.MemoryStorage(), workers=1)
    check_restores(store, tmp_path)


def test_many_fields_of_one_size_restore_while_the_import_is_kept(tmp_path):
    store = imported(tmp_path, ["abcdefghij", "jihgfedcba"])
    change(store, " ".join(f"{name}>{name}2" for name in "abcdefghij"))
    check_restores(store, tmp_path)


def test_values_that_are_streamed_restore_after_a_swap(tmp_path):
    store = imported(tmp_path, ["ab"], size=9 << 20)
    change(store, RENAMES["a swap"])
    check_restores(store, tmp_path)


@pytest.mark.parametrize("loss", ["drop", "update"])
def test_another_field_of_the_same_sizes_never_stands_in(tmp_path, loss):
    store = imported(tmp_path, ["ab"], size=4)
    change(store, "a>x b>a")
    with cs.edit(store) as writer:
        writer.drop_field("x") if loss == "drop" else writer.update(0, {"x": b"four"})
    with pytest.raises(cs.ChunkstoreError, match="cannot be restored"):
        cs.restore_tars(cs.open(store), tmp_path / "back", workers=1)
    assert stored_bytes(tmp_path / "back") == b""
