"""What each contender's files are like: their size, and whether damage to them is noticed."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import peers
from benchmarks.files import files_in, size_of
from benchmarks.harness import Bench
from benchmarks.results import Row, check, cost_row
from benchmarks.workloads import FIELDS, make_sample


def size_on_disk(bench: Bench, name: str) -> Iterator[Row]:
    workload = bench.workload(name)
    content = int(workload.sizes.sum())
    sizes = {peer: [size_of(bench.store(peer, name)) / content] for peer in bench.contenders("in_order")}
    target = (1.3, 1.12) if name == "small" else ()
    yield cost_row(f"size on disk, {name}, uncompressed", "times the ids and values", sizes, *target)


def flipped_byte(bench: Bench) -> Iterator[Row]:
    wrong = {peer: [float(_serves_damage(bench, peer))] for peer in bench.contenders("write")}
    yield cost_row("one flipped byte in a stored image", "wrong samples returned", wrong, must=0)


def _serves_damage(bench: Bench, peer: str) -> bool:
    adapter, fields = peers.load(peer), FIELDS["images"]
    samples = [make_sample("images", position) for position in range(20)]
    image = samples[7]["jpg"]
    with bench.scratch() as folder:
        adapter.write(samples, fields, folder)
        holders = [path for path in files_in(folder) if image[1000:1032] in path.read_bytes()]
        check(len(holders) == 1, f"the image is not in exactly one of {peer}'s files")
        data = bytearray(holders[0].read_bytes())
        data[data.index(image[1000:1032])] ^= 0xFF
        holders[0].write_bytes(data)
        read = adapter.by_position(folder, fields)
        try:
            return read(7)["jpg"] != image
        except Exception:  # Each contender refuses in its own way.
            return False
