"""Format version 1 stays readable, and `docs/format.md` is enough to read it."""

import shutil
import struct
from itertools import accumulate

import msgpack
import pytest
import zstandard
from xxhash import xxh3_64_hexdigest
from xxhash import xxh3_64_intdigest as checksum

import chunkstore as cs
from tests.format import version_1 as v1
from tests.support import NOW, exact


@pytest.fixture(params=["stored", "written now"])
def folder(request, tmp_path):
    if request.param == "stored":
        return shutil.copytree(v1.FOLDER, tmp_path / "data")
    v1.write(tmp_path / "data")
    return tmp_path / "data"


def test_it_opens_whole_and_can_be_changed(folder, tmp_path):
    ds = cs.open(folder, split="train")
    assert (cs.splits(folder), ds.attrs) == (["train", "val"], v1.ATTRS)
    assert exact(list(ds)) == exact(v1.NEWEST)
    assert exact(ds.take([sample["__key__"] for sample in v1.NEWEST[12:-1]])) == exact(v1.NEWEST[12:-1])
    assert ds.indices_of("0") == [11, len(ds) - 1]
    assert exact(list(cs.open(folder, split="train", view="picked"))) == exact(
        [v1.COMPACTED[n] for n in (9, 3, 9)]
    )
    assert exact(list(cs.open(folder, split="train", view="stepped"))) == exact(v1.COMPACTED[10::-4])
    assert [(v.version, v.operation) for v in cs.history(folder, split="train")] == [
        (4, "compact"),
        (5, "edit"),
        (6, "gc"),
    ]
    assert exact(list(cs.open(folder, split="val"))) == exact(v1.TYPED[1:2])
    assert cs.open(folder, split="val", version=2)[0]["score"] == 1
    cs.restore_tars(ds, tmp_path / "back")
    assert (tmp_path / "back/shard.tar").read_bytes() == v1.SHARD
    with cs.edit(folder, split="train") as writer:
        writer.delete("typed-0")
    cs.compact(folder, split="train")
    cs.gc(folder, split="train", older_than=NOW)
    assert exact(list(cs.open(folder, split="train"))) == exact(v1.NEWEST[:7] + v1.NEWEST[8:])
    assert all(cs.verify(folder, split=split).ok for split in ("train", "val"))


class PlainReader:
    """Written from the page alone, with no code of the package's."""

    def __init__(self, root):
        self.root = root
        data = min((root / "versions").glob("9*")).read_bytes()
        assert checksum(data[:-8]) == int.from_bytes(data[-8:], "little")
        self.manifest = msgpack.unpackb(data)[0]

    def blob(self, name, offset, size, expected):
        data = (self.root / name).read_bytes()[offset : offset + size]
        assert checksum(data) == expected
        return data

    def page(self, name, table, number):
        offset, size, stride = table
        data = (self.root / name).read_bytes()[offset : offset + size]
        slot = data[number * stride :][:stride]
        expected, length, overflow = struct.unpack_from("<QQQ", slot)
        slot += data[overflow:][: max(24 + length - len(slot), 0)]
        assert checksum(slot[8:], checksum(name.encode(), offset + number * stride)) == expected
        return slot[24 : 24 + length]

    def rows(self, stored):
        _, deltas, blob = stored or (0, [], None)
        if blob:
            deltas = memoryview(zstandard.decompress(self.blob(*blob))).cast("i")
        runs, row, entry, entries = len(deltas) // 3, 0, 0, {}
        for gap, length, jump in zip(deltas[:runs], deltas[runs : 2 * runs], deltas[2 * runs :], strict=True):
            entries |= {row + gap + n: entry + jump + n for n in range(length)}
            row, entry = row + gap + length, entry + jump + length
        return entries

    def values(self, folder, slot, count, _, stored, chunk_size, compression, table, size, shape, tar=None):
        chunks = (self.root / f"segments/{folder.hex()}/{slot}/{n}" for n in range(-(-stored // chunk_size)))
        stream = b"".join(path.read_bytes() for path in ([self.root / tar[0].decode()] if tar else chunks))
        assert tar is None or tar[1:] == [len(stream), checksum(stream[:512])]
        for first in range(0, count, 4096):
            page = self.page(f"segments/{folder.hex()}/index", table, first // 4096)
            _, at, blocks, listed, _, width, _, _ = struct.unpack_from("<QQIHHBBB", page)
            form = f"<{blocks}Q{blocks * (2 if compression else 1)}I{listed}{' BH I   Q'[width]}"
            numbers, plain = struct.unpack_from(form, page, 27), b""
            lengths = zip(numbers[blocks : 2 * blocks], numbers[-listed - blocks : -listed], strict=True)
            places = iter(struct.unpack_from(f"<{blocks if tar else 0}Q", page, 27 + struct.calcsize(form)))
            for expected, (size, packed) in zip(numbers, lengths, strict=False):
                at = next(places, at)
                block, at = stream[at : at + packed], at + packed
                assert checksum(block) == expected
                plain += block if packed == size else zstandard.decompress(block)
            sizes = numbers[-listed:] * (min(4096, count - first) // listed)
            yield from (plain[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True))

    def samples(self):
        """By row number, the stored bytes of each field."""
        names, found = {0: b"__key__"} | {field[0]: field[1] for field in self.manifest["schema"]}, {}
        for *_, listed, page in self.manifest["groups"]:
            for *_, record in msgpack.unpackb(self.blob(*page)) if page else listed:
                _, base, _, count, _, layers, deleted, numbers, _ = msgpack.unpackb(record)
                samples, gone = [{} for _ in range(count)], self.rows(deleted)
                for field, rows, column in (layer for layer in layers if layer[0] in names):
                    values = column and list(self.values(*column))
                    for row, entry in self.rows(rows).items():
                        samples[row][names[field]] = values and values[entry]
                offsets = enumerate(self.rows(numbers) if numbers else range(count))
                found |= {base + offset: samples[row] for row, offset in offsets if row not in gone}
        return found

    def numbers_of(self, key):
        for base, _, _, each, parts in self.manifest["runs"]:
            part, number = divmod((checksum(key) >> 32) * each * len(parts) >> 32, each)
            page = self.page(f"keys/{parts[part][0].hex()}", parts[part][1], number)
            pairs = struct.unpack(f"<{len(page) // 12}Q{len(page) // 12}I", page)
            rows = pairs[len(pairs) // 2 :]
            yield from (
                base + row for digest, row in zip(pairs, rows, strict=False) if digest == checksum(key)
            )


def test_the_specification_is_enough_to_read_it():
    reader = PlainReader(v1.FOLDER / "splits" / xxh3_64_hexdigest(b"train"))
    samples = reader.samples()
    for found, wanted in zip(samples.values(), v1.NEWEST, strict=True):
        assert {name.decode() for name, value in found.items() if value is not None} == set(wanted)
        for name in {"__key__", "t", "txt", "bin", "zeros"} & set(wanted):
            value = wanted[name]
            assert found[name.encode()] == (
                value if isinstance(value, bytes) else value.encode("utf-8", "surrogateescape")
            )
    assert [samples[number][b"t"] for number in reader.numbers_of(b"8299")] == [b"t"]
    assert [samples[number][b"int"] for number in reader.numbers_of(b"typed-2")] == [struct.pack("<q", -2)]


def test_it_is_also_enough_for_tars_in_place():
    folder = v1.FOLDER.with_name("tars-in-place") / "index"
    found = [
        {name.decode(): value for name, value in s.items()} for s in PlainReader(folder).samples().values()
    ]
    assert found == [sample | {"__key__": sample["__key__"].encode()} for sample in cs.open(folder)]
