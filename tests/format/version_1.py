"""What `tests/fixtures/format-1` holds, and how it was written. The stored copy must never be replaced."""

import tarfile
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import ml_dtypes
import numpy as np

import chunkstore as cs
from chunkstore.format import key_runs
from chunkstore.tar import scanner
from chunkstore.write import thresholds
from tests.support import NOW, make_samples, members_of, tar_bytes

FOLDER = Path(__file__).parent.parent / "fixtures" / "format-1"
IMPORTED = [*make_samples(6), {"__key__": "caf\udce9", "bin": bytes(range(256)) * 20}]
SHARD = bytearray(tar_bytes([("README", b"no sample"), *members_of(IMPORTED)], tarfile.PAX_FORMAT))
SHARD[1540] = 7  # In a value's padding.
ATTRS = {"long": "a" * 5000, "classes": ["x", "y"]}


def numbered(n):
    """The first page of `t` is so much longer than the others that it overflows its slot."""
    return {"__key__": str(n), "t": "t" * (n % 3 if n < 4096 else 1)}


TYPED = [
    {
        "__key__": f"typed-{n}",
        "int": -n,
        "float": n / 4,
        "bool": n > 1,
        "str": "é\ud800" * n,
        "meta": {"n": [n, None, b"b"]},
        "scalar": np.float16(n),
        "fixed": np.full((2, 2), n, ml_dtypes.bfloat16),
        "ragged": np.ones((n,) * n, np.complex64),
        "zeros": bytes(200_000 * n),
    }
    for n in range(4)
]
FIRST = [*IMPORTED, *TYPED, *map(numbered, range(8300))]
COMPACTED = [sample for sample in FIRST if sample["__key__"] not in {str(n) for n in range(8200, 8240, 3)}]
NEWEST = [
    {name: value for name, value in sample.items() if name != "float"}
    | ({"t": "new"} if n % 1000 == 20 else {})
    for n, sample in enumerate(COMPACTED)
    if n != 30
]
NEWEST[8].pop("int")
NEWEST.append({"__key__": "0", "int": 1})


def write(url):
    small = [(key_runs, "PART_BUCKETS", 5), (scanner, "WINDOW", 4096), (thresholds, "INLINE_BLOB", 500)]
    with ExitStack() as stack:
        for module, name, value in [*small, (thresholds, "INLINE_SEGMENTS", 300)]:
            stack.enter_context(patch.object(module, name, value))
        shard = Path(stack.enter_context(tempfile.TemporaryDirectory()), "shard.tar")
        shard.write_bytes(SHARD)
        cs.import_tars(shard, url, split="train", chunk_size=4096, attrs=ATTRS)
        with cs.edit(url, split="train", compression={"zeros": "zstd"}, chunk_size=1 << 16) as writer:
            for sample in FIRST[len(IMPORTED) :]:
                writer.append(sample)
        with cs.edit(url, split="train") as writer:
            writer.delete([str(n) for n in range(8200, 8240, 3)])
        cs.compact(url, split="train")
        cs.open(url, split="train").subset([9, 3, 9]).save_view("picked")
        cs.open(url, split="train")[10::-4].save_view("stepped")
        with cs.edit(url, split="train", on_duplicate="keep", message="all kinds of change") as writer:
            writer.update_many(range(20, 8300, 1000), {"t": ["new"] * 9})
            writer.update(8, {"int": None})
            writer.delete(30)
            writer.drop_field("float")
            writer.append(NEWEST[-1])
        cs.gc(url, split="train", older_than=NOW)
    with cs.create(url, split="val", attrs={"small": True}) as writer:
        writer.append(TYPED[1])
    with cs.edit(url, split="val") as writer:
        writer.add_field("score", [1])
    cs.revert(url, 1, split="val")
