"""The three workloads on local disk, beside every peer and the floors."""

from __future__ import annotations

from functools import partial

from benchmarks.harness import Case
from benchmarks.local import arrays, cold, reads, stores, transfers
from benchmarks.workloads import SAMPLES

_FOR_EACH_WORKLOAD = {
    "import": transfers.imports,
    "export": transfers.exports,
    "memory": transfers.peak_memory,
    "size": stores.size_on_disk,
    **{name: partial(reads.warm_passes, access=access) for name, access in reads.ACCESSES.items()},
    "cold-take": cold.batches,
    "cold-position": cold.singles,
    "cold-scan": reads.cold_scan,
}

CASES: dict[str, Case] = {
    **{
        f"{row}/{name}": partial(case, name=name)
        for name in SAMPLES
        for row, case in _FOR_EACH_WORKLOAD.items()
    },
    "gather/tensors": arrays.gather,
    "volume": arrays.volume_slices,
    "flipped-byte": stores.flipped_byte,
}
